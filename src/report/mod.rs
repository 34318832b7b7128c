//! What lives where: a pool's memory by stream, worker and tag, and where its time went.
#![forbid(unsafe_code)]

mod text;

use std::cmp::Reverse;

use crate::backend::Calls;
use crate::bump::Scratch;
use crate::debug::Debugger;
use crate::error::{Error, Result};
use crate::heap::HeapMode;
use crate::residency::Residency;
use crate::stats::{Allocation, Damage, Headroom, Owner, Share, Shares, UNTAGGED, Usage};
use crate::store::{LiveBlock, Store, holders};

/// How many of the largest allocations a report lists for each kind of memory.
const LARGEST: usize = 10;
/// The tag row for what CPU workers have bumped. An arena keeps no tags.
const SCRATCH: &str = "(CPU scratch)";

/// What a pool holds, who holds it and where its time went, from
/// [`Pool::report`](crate::Pool::report). It displays as tables.
///
/// The figures agree with each other whenever no other thread is using the pool.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Report {
    /// Ordinary host memory.
    pub pageable: MemoryReport,
    /// Page-locked host memory.
    pub pinned: MemoryReport,
    /// The GPU's memory.
    pub device: MemoryReport,
    /// Host memory that stands in for the GPU's, if the pool [may have any](crate::Builder::overflow_limit).
    pub overflow: Option<MemoryReport>,
    /// The live blocks of partitions that are asleep, by tag and owner, the largest first. They are in no
    /// figure of `device`, and their copies count as pinned memory.
    pub asleep: Vec<Share>,
    /// The live pinned blocks that no transfer has used yet, by tag and owner, the largest first.
    /// If none ever will, pageable memory would serve.
    pub never_transferred: Vec<Share>,
    /// The sum of all pinned requests, live or freed, that no transfer has used.
    pub never_transferred_total_bytes: u64,
    /// The calls of all pools on this backend. [`Call::WaitOnHost`](crate::Call::WaitOnHost) is the
    /// time spent waiting for fences.
    pub calls: Calls,
    /// In the report for [`Builder::on_end`](crate::Builder::on_end), every block that is still live,
    /// the largest first. Otherwise empty.
    pub leaks: Vec<Allocation>,
}

/// One kind of memory in a [`Report`]. Each list has the largest first.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct MemoryReport {
    /// The kind, and for a GPU's memory which GPU.
    pub residency: Residency,
    /// The totals.
    pub usage: Usage,
    /// Device memory by its home stream, workers' scratch included. A name is a handle, in hex.
    pub by_stream: Vec<Share>,
    /// Scratch by the worker's name.
    pub by_worker: Vec<Share>,
    /// All live memory by tag, with rows named `(untagged)` and `(CPU scratch)` for what has none.
    pub by_tag: Vec<Share>,
    /// The ten largest live allocations.
    pub largest: Vec<Allocation>,
    /// How many requests have had to wait for room, those that then failed included.
    pub limit_waits: u64,
    /// How long they have waited in all.
    pub limit_wait_seconds: f64,
    /// The first hundred findings of [checked mode](crate::Builder::checked), oldest first.
    pub damage: Vec<Damage>,
    #[cfg_attr(feature = "serde", serde(skip))]
    headroom: Option<Headroom>,
}

/// How a pool gets one kind of memory from the driver, from [`Pool::heaps`](crate::Pool::heaps).
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct HeapInfo {
    /// The kind of memory.
    pub residency: Residency,
    /// Never [`HeapMode::Auto`].
    pub mode: HeapMode,
    /// The step in which the heap grows.
    pub page_bytes: usize,
    /// Why it has this mode, in words.
    pub reason: String,
}

/// A store, with the figures that only its pool knows.
pub(crate) struct Subject<'a> {
    pub store: &'a Store,
    pub usage: Usage,
    pub scratch: Vec<Scratch>,
}

impl Report {
    /// The subjects are pageable, pinned and device memory.
    pub(crate) fn new(
        subjects: [Subject; 3],
        overflow: Option<Subject>,
        calls: Calls,
        at_end: bool,
    ) -> Self {
        let mut entries = subjects.each_ref().map(|subject| subject.store.live_blocks());
        let is_asleep =
            |it: &mut LiveBlock| matches!(it.allocation.residency, Residency::Asleep { .. });
        let asleep: Vec<_> = entries[2].extract_if(.., is_asleep).collect();
        let overflown =
            overflow.as_ref().map_or_else(Vec::new, |subject| subject.store.live_blocks());
        let all = entries.iter().flatten().chain(&asleep).chain(&overflown);
        let [pageable, pinned, device] =
            [0, 1, 2].map(|kind| MemoryReport::of(&subjects[kind], &entries[kind]));
        let unused = entries[1].iter().filter(|entry| !entry.transferred);
        let transferred = subjects[1].store.shared().transferred();
        Self {
            never_transferred: holders(unused.map(|entry| &entry.allocation)),
            never_transferred_total_bytes: (pinned.usage.total_requested_bytes)
                .saturating_sub(transferred),
            leaks: if at_end { largest(all, usize::MAX) } else { Vec::new() },
            pageable,
            pinned,
            device,
            overflow: overflow.map(|subject| MemoryReport::of(&subject, &overflown)),
            asleep: holders(asleep.iter().map(|entry| &entry.allocation)),
            calls,
        }
    }
}

impl MemoryReport {
    pub(crate) fn new(subject: &Subject) -> Self {
        Self::of(subject, &subject.store.live_blocks())
    }

    fn of(Subject { store, usage, scratch }: &Subject, entries: &[LiveBlock]) -> Self {
        let (mut streams, mut workers, mut tags) = (Shares::new(), Shares::new(), Shares::new());
        for LiveBlock { allocation, stream, .. } in entries {
            let bytes = allocation.requested_bytes;
            tags.count(
                if bytes == 0 { SCRATCH } else { allocation.tag.unwrap_or(UNTAGGED) },
                bytes,
            );
            if let Some(stream) = *stream {
                streams.count(stream.handle, bytes);
            }
            if let Owner::Worker(name) = &allocation.owner {
                workers.count(name.clone(), bytes);
            }
        }
        for (handle, cache) in store.streams() {
            let share = streams.of(handle);
            *share.pending_bytes.get_or_insert(0) += cache.pending_bytes;
            *share.cached_bytes.get_or_insert(0) += cache.cached_bytes;
            *share.total_requested_bytes.get_or_insert(0) += cache.total_requested_bytes;
        }
        for arena in scratch.iter().filter(|arena| arena.total_requested > 0) {
            let share = workers.of(arena.worker.clone());
            share.live_bytes += arena.live;
            *share.cached_bytes.get_or_insert(0) += arena.cached;
            *share.total_requested_bytes.get_or_insert(0) += arena.total_requested;
            tags.of(SCRATCH).live_bytes += arena.live;
        }
        let shared = store.shared();
        let debugger = Debugger::of(store);
        if let Some(debugger) = debugger {
            debugger.ledger().add_history(&mut streams, &mut workers, &mut tags);
        }
        let checker = debugger.and_then(Debugger::checker);
        let (limit_waits, waited) = shared.waits();
        Self {
            residency: shared.residency,
            usage: *usage,
            by_stream: streams.ranked(|handle| format!("{handle:#x}")),
            by_worker: workers.ranked(|name| name.to_string()),
            by_tag: tags.ranked(String::from),
            largest: largest(entries.iter(), LARGEST),
            limit_waits,
            limit_wait_seconds: waited.as_secs_f64(),
            damage: checker.map_or_else(Vec::new, |checker| checker.all()),
            headroom: store.headroom(),
        }
    }
}

fn largest<'a>(entries: impl Iterator<Item = &'a LiveBlock>, count: usize) -> Vec<Allocation> {
    let blocks = entries.map(|entry| &entry.allocation).filter(|block| block.requested_bytes > 0);
    let mut blocks: Vec<&Allocation> = blocks.collect();
    blocks.sort_unstable_by_key(|block| (Reverse(block.requested_bytes), block.address));
    blocks.into_iter().take(count).cloned().collect()
}

impl HeapInfo {
    pub(crate) fn of(store: &Store) -> Result<Self> {
        store.shared().fork_epoch.check()?;
        let paging = match store.passes_through() {
            true => Err(Error::Unsupported("pass-through mode gives each request its own")),
            false => store.heap().backing().paging(),
        };
        let reason = match &paging {
            Ok(()) if store.heap().mode() == HeapMode::Pages => "pages were asked for".into(),
            Ok(()) => "the driver can map pages of this memory".into(),
            Err(Error::Unsupported(why)) => (*why).into(),
            Err(error) => format!("a trial mapping failed: {error}"),
        };
        Ok(Self {
            residency: store.shared().residency,
            mode: if paging.is_ok() { HeapMode::Pages } else { HeapMode::Segments },
            page_bytes: store.heap().step(),
            reason,
        })
    }
}

/// A list of `{call, count, seconds}`, for the kinds of call that were made.
#[cfg(feature = "serde")]
impl serde::Serialize for Calls {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(serde::Serialize)]
        struct Row {
            call: crate::backend::Call,
            count: u64,
            seconds: f64,
        }
        let made = self.iter().filter(|&(_, count, _)| count > 0);
        let rows = made.map(|(call, count, time)| Row { call, count, seconds: time.as_secs_f64() });
        rows.collect::<Vec<_>>().serialize(serializer)
    }
}
