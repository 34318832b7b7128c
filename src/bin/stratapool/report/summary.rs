//! The result of a report, as data. Scripts read these names, and `docs/traces.md` defines each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use stratapool::{Allocation, MemoryReport, Owner, Share};

use super::history::{Account, History, Life, Mark, Moment, Refusal};
use crate::job::Job;
use crate::trace::{self, Residency};

/// As many as the library's report lists.
const LARGEST: usize = 10;

#[derive(Serialize)]
pub struct Summary {
    pub events: u64,
    pub streams: usize,
    pub seconds: Option<f64>,
    pub allocations: u64,
    pub failed_allocations: u64,
    pub recorded_failures: u64,
    pub peak_live_bytes: usize,
    pub peak_reserved_bytes: usize,
    /// Only the residencies that were used.
    pub at_peak: BTreeMap<&'static str, Holdings>,
    pub at_end: BTreeMap<&'static str, MemoryReport>,
    pub failures: Vec<Failed>,
    pub at_failures: Vec<AtFailure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Job>,
    pub warnings: Vec<String>,
    /// What to tell the user, if the pool refused any request.
    #[serde(skip)]
    pub complaint: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
pub struct When {
    pub event: u64,
    pub seconds: Option<f64>,
}

/// What was live at one moment.
#[derive(Serialize)]
pub struct Holdings {
    #[serde(flatten)]
    pub when: When,
    pub live_bytes: usize,
    pub live_blocks: usize,
    pub reserved_bytes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pytorch_reserved_bytes: Option<u64>,
    pub by_tag: Vec<Holder>,
    pub by_stream: Vec<Holder>,
    pub by_thread: Vec<Holder>,
    pub by_size: Vec<Holder>,
    pub largest: Vec<Block>,
}

#[derive(Serialize)]
pub struct AtFailure {
    pub residency: &'static str,
    pub tag: String,
    pub requested_bytes: u64,
    #[serde(flatten)]
    pub holdings: Holdings,
}

#[derive(Serialize)]
pub struct Holder {
    pub name: String,
    pub live_blocks: usize,
    pub live_bytes: usize,
}

#[derive(Serialize)]
pub struct Block {
    pub tag: String,
    pub requested_bytes: usize,
    pub pointer: String,
    pub stream: String,
    pub thread: String,
    pub allocated: When,
    pub freed: Option<When>,
}

#[derive(Serialize)]
pub struct Failed {
    #[serde(flatten)]
    pub when: When,
    pub residency: &'static str,
    pub tag: String,
    pub requested_bytes: u64,
    pub live_bytes: usize,
    pub recorded: bool,
}

impl Summary {
    pub fn new(history: &History, read: &trace::Summary) -> Self {
        let (figures, mut report) = (history.engine.figures(), history.engine.pool().report());
        if let Some(snapshot) = &read.snapshot {
            report.device.residency = stratapool::Residency::Device { ordinal: snapshot.device };
        }
        let at_end = [
            (Residency::Device, report.device),
            (Residency::Pinned, report.pinned),
            (Residency::Pageable, report.pageable),
        ];
        let is_used = |residency| history.kind(residency).allocations > 0;
        let at_peak = |residency| Holdings::at(&history.kind(residency).peak, residency, history);
        let mut warnings = read.warnings();
        warnings.extend(history.clock.warning());
        for (names, what) in [(&history.tags, "tags"), (&history.threads, "threads")] {
            if names.overflowed {
                warnings.push(format!("too many distinct {what}; the later ones count as one"));
            }
        }
        Self {
            events: read.events,
            streams: read.streams,
            seconds: history.now.seconds(),
            allocations: figures.allocations,
            failed_allocations: figures.failed_allocations,
            recorded_failures: read.recorded_failures.count,
            peak_live_bytes: figures.live.peak,
            peak_reserved_bytes: at_end.iter().map(|(_, end)| end.usage.peak_reserved_bytes).sum(),
            at_peak: (Residency::ALL.into_iter().filter(|&residency| is_used(residency)))
                .map(|residency| (residency.name(), at_peak(residency)))
                .collect(),
            at_end: (at_end.into_iter().filter(|&(residency, _)| is_used(residency)))
                .map(|(residency, end)| (residency.name(), as_traced(end, residency, history)))
                .collect(),
            failures: history.refusals.iter().map(|refusal| Failed::of(refusal, history)).collect(),
            at_failures: AtFailure::all(history),
            snapshot: Job::of(read, figures),
            warnings,
            complaint: figures.complaint(read),
        }
    }
}

impl From<Moment> for When {
    fn from(moment: Moment) -> Self {
        Self { event: moment.event, seconds: moment.seconds() }
    }
}

impl AtFailure {
    fn all(history: &History) -> Vec<Self> {
        let describe = |(refusal, mark): &(Refusal, Mark)| Self {
            residency: refusal.residency.name(),
            tag: history.tags.name(refusal.tag).into(),
            requested_bytes: refusal.size,
            holdings: Holdings::at(mark, refusal.residency, history),
        };
        let mut all: Vec<_> =
            history.kinds.iter().flat_map(|kind| &kind.failures).map(describe).collect();
        all.sort_by_key(|failure| failure.holdings.when.event);
        all
    }
}

impl Holdings {
    fn at(mark: &Mark, residency: Residency, history: &History) -> Self {
        let lives = largest_first(history.live_at(mark, residency));
        let tag = |tag| history.tags.name(tag).to_owned();
        let thread = |thread| history.threads.name(thread).to_owned();
        let describe = |life: &&Life| Block {
            tag: tag(life.tag),
            requested_bytes: life.size,
            pointer: format!("{:#x}", life.pointer),
            stream: history.stream_name(life.stream),
            thread: thread(life.thread),
            allocated: life.born.into(),
            freed: life.freed.map(When::from),
        };
        Self {
            when: mark.at.into(),
            live_bytes: mark.live,
            live_blocks: lives.len(),
            reserved_bytes: mark.reserved,
            pytorch_reserved_bytes: mark.traced_reserved,
            by_tag: holders(&lives, |life| life.tag, tag),
            by_stream: holders(&lives, |life| life.stream, |stream| history.stream_name(stream)),
            by_thread: holders(&lives, |life| life.thread, thread),
            by_size: holders(&lives, |life| life.size, |size| format!("{size} B")),
            largest: lives.iter().take(LARGEST).map(describe).collect(),
        }
    }
}

impl Failed {
    fn of(refusal: &Refusal, history: &History) -> Self {
        Self {
            when: refusal.at.into(),
            residency: refusal.residency.name(),
            tag: history.tags.name(refusal.tag).into(),
            requested_bytes: refusal.size,
            live_bytes: refusal.live_bytes,
            recorded: refusal.recorded,
        }
    }
}

pub fn largest_first<'a>(lives: impl Iterator<Item = &'a Life>) -> Vec<&'a Life> {
    let mut lives: Vec<_> = lives.collect();
    lives.sort_unstable_by_key(|life| (Reverse(life.size), life.born.event));
    lives
}

fn holders(
    lives: &[&Life],
    key: fn(&Life) -> usize,
    name: impl Fn(usize) -> String,
) -> Vec<Holder> {
    let mut holders = BTreeMap::new();
    for life in lives {
        let new = |&key: &usize| Holder { name: name(key), live_blocks: 0, live_bytes: 0 };
        let holder = holders.entry(key(life)).or_insert_with_key(new);
        holder.live_blocks += 1;
        holder.live_bytes += life.size;
    }
    let mut holders: Vec<Holder> = holders.into_values().collect();
    holders.sort_by_key(|holder| Reverse(holder.live_bytes));
    holders
}

/// The replay's own report, with the trace's pointers and streams in place of the replay's, and
/// with the peaks and totals that a pool keeps only while it records.
fn as_traced(mut report: MemoryReport, residency: Residency, history: &History) -> MemoryReport {
    let kind = history.kind(residency);
    report.usage.peak_live_bytes = kind.peak.live;
    report.by_tag = shares(&kind.by_tag, |tag| named(history.tags.name(tag).into()));
    if residency == Residency::Device {
        report.by_stream = shares(&kind.by_stream, |stream| {
            let mut share = named(history.stream_name(stream));
            let stand_in = history.engine.handles(stream).map(|it| format!("{:#x}", it.stand_in));
            if let Some(own) =
                report.by_stream.iter().find(|own| Some(&own.name) == stand_in.as_ref())
            {
                (share.pending_bytes, share.cached_bytes) = (own.pending_bytes, own.cached_bytes);
            }
            share
        });
    }
    let describe = |life: &Life| -> Option<Allocation> {
        let mut allocation = history.engine.block(life.slot)?.allocation();
        allocation.address = life.pointer;
        allocation.residency = report.residency;
        if let Owner::Stream(handle) = &mut allocation.owner {
            *handle = history.streams[life.stream];
        }
        Some(allocation)
    };
    let lives = largest_first(history.live().filter(|life| life.residency == residency));
    report.largest = lives.into_iter().take(LARGEST).filter_map(describe).collect();
    report
}

fn named(name: String) -> Share {
    let mut share = Share::default();
    share.name = name;
    share
}

fn shares(accounts: &[Account], start: impl Fn(usize) -> Share) -> Vec<Share> {
    let share = |(number, account): (usize, &Account)| {
        let mut share = start(number);
        share.live_blocks = account.blocks;
        share.live_bytes = account.live.now;
        share.peak_live_bytes = Some(account.live.peak);
        share.total_requested_bytes = Some(account.total);
        share
    };
    let used = accounts.iter().enumerate().filter(|(_, account)| account.total > 0);
    let mut shares: Vec<Share> = used.map(share).collect();
    shares.sort_by_key(|share| Reverse((share.live_bytes, share.peak_live_bytes)));
    shares
}
