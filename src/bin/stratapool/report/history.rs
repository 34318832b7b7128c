//! Replays a trace, and remembers what is live and what was at each residency's peak and failures.

use stratapool::{Backend, Result, Sim};

use super::clock::Clock;
use super::names::Names;
use crate::engine::{Engine, Level, grown_to};
use crate::trace::{Allocation, Entry, Event, Origin, Residency};

/// Each kind of refusal is counted in full, but only this many are described.
const MAX_REFUSALS: usize = 100;
/// How many of a residency's recorded failures keep their blocks. The last is always among them,
/// since a program may survive all the others.
const MAX_FAILURE_MARKS: usize = 3;

#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// The row's number, from 1.
    pub event: u64,
    /// Since the first event, if the trace has times.
    pub micros: Option<u64>,
}

impl Moment {
    pub fn seconds(self) -> Option<f64> {
        self.micros.map(|micros| micros as f64 / 1e6)
    }
}

/// A block, which is live from the event `born` up to but not at the event `freed`.
#[derive(Clone, Copy, Debug)]
pub struct Life {
    pub slot: usize,
    pub size: usize,
    pub residency: Residency,
    pub born: Moment,
    pub freed: Option<Moment>,
    /// These three index the tables of the `History`.
    pub tag: usize,
    pub thread: usize,
    pub stream: usize,
    /// Where it was in the traced program.
    pub pointer: u64,
    /// Where the replay put it.
    pub address: u64,
}

/// A request that failed.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    pub at: Moment,
    pub size: u64,
    pub residency: Residency,
    pub tag: usize,
    pub live_bytes: usize,
    /// It failed in the traced program, and not in the replay.
    pub recorded: bool,
}

pub enum Change {
    Born(Life),
    Freed(Life),
    Refused(Refusal),
}

#[derive(Clone, Copy, Default)]
pub struct Account {
    pub blocks: usize,
    pub live: Level,
    pub total: u64,
}

/// One residency.
#[derive(Default)]
pub struct Kind {
    pub live: usize,
    pub reserved: usize,
    /// By the program's own allocator, if the trace says.
    traced_reserved: Option<u64>,
    pub allocations: u64,
    /// The first moment at which the most was live.
    pub peak: Mark,
    pub failures: Vec<(Refusal, Mark)>,
    pub by_tag: Vec<Account>,
    pub by_stream: Vec<Account>,
}

/// A moment whose live blocks are remembered.
#[derive(Default)]
pub struct Mark {
    pub at: Moment,
    pub live: usize,
    pub reserved: usize,
    pub traced_reserved: Option<u64>,
    /// Its blocks that have been freed since. The rest are still live, so a new mark copies nothing.
    gone: Vec<Life>,
}

pub struct History {
    pub engine: Engine<Sim>,
    pub clock: Clock,
    pub now: Moment,
    pub tags: Names,
    pub threads: Names,
    /// Each stream's handle in the trace.
    pub streams: Vec<u64>,
    /// Indexed by `Residency`.
    pub kinds: [Kind; Residency::ALL.len()],
    pub refusals: Vec<Refusal>,
    /// By the trace's slot.
    live: Vec<Option<Life>>,
    memory_calls: u64,
}

impl History {
    pub fn new(engine: Engine<Sim>) -> Self {
        let (tags, threads) =
            (Names::new("(untagged)", "(other tags)"), Names::new("(unknown)", "(others)"));
        let (clock, now, streams, kinds, refusals, live, memory_calls) = Default::default();
        Self { engine, clock, now, tags, threads, streams, kinds, refusals, live, memory_calls }
    }

    /// Nothing changes with a request for no bytes, or with the free of one that failed.
    pub fn apply(&mut self, entry: Entry<'_>, origin: &Origin<'_>) -> Result<Option<Change>> {
        if origin.number != self.now.event {
            let micros = self.clock.advance(origin.time, origin.line);
            self.now = Moment { event: origin.number, micros };
            self.kinds[Residency::Device as usize].traced_reserved = origin.reserved;
        }
        Ok(match entry {
            Entry::Failure { size, residency, tag } => {
                Some(self.refuse(size, residency, tag, true))
            }
            Entry::Event(event) => {
                self.engine.apply(event)?;
                match event {
                    Event::Allocate { allocation, .. } if allocation.size == 0 => None,
                    Event::Allocate { allocation, tag } => {
                        Some(self.allocate(allocation, tag, origin))
                    }
                    Event::Free { allocation, .. } => self.free(allocation.slot),
                }
            }
        })
    }

    pub fn kind(&self, residency: Residency) -> &Kind {
        &self.kinds[residency as usize]
    }

    pub fn live(&self) -> impl Iterator<Item = &Life> {
        self.live.iter().flatten()
    }

    pub fn live_at<'a>(
        &'a self,
        mark: &'a Mark,
        residency: Residency,
    ) -> impl Iterator<Item = &'a Life> {
        let survived =
            move |life: &&Life| life.residency == residency && life.born.event <= mark.at.event;
        self.live().filter(survived).chain(&mark.gone)
    }

    pub fn stream_name(&self, stream: usize) -> String {
        format!("{:#x}", self.streams[stream])
    }

    fn allocate(&mut self, allocation: Allocation, tag: &str, origin: &Origin<'_>) -> Change {
        let Allocation { slot, size, residency, stream, .. } = allocation;
        self.measure_reserved(residency);
        let Some(block) = self.engine.block(slot) else {
            return self.refuse(size, residency, tag, false);
        };
        *grown_to(&mut self.streams, stream) = origin.stream;
        let life = Life {
            slot,
            size: block.len(),
            residency,
            born: self.now,
            freed: None,
            tag: self.tags.number(tag.as_bytes()),
            thread: self.threads.number(origin.thread.unwrap_or_default()),
            stream,
            pointer: origin.pointer,
            address: block.address(),
        };
        *grown_to(&mut self.live, slot) = Some(life);
        self.kinds[residency as usize].add(&life);
        Change::Born(life)
    }

    fn free(&mut self, slot: usize) -> Option<Change> {
        let life = Life { freed: Some(self.now), ..self.live.get_mut(slot)?.take()? };
        self.kinds[life.residency as usize].remove(&life);
        Some(Change::Freed(life))
    }

    fn refuse(&mut self, size: u64, residency: Residency, tag: &str, recorded: bool) -> Change {
        let (tag, live_bytes) = (self.tags.number(tag.as_bytes()), self.kind(residency).live);
        let refusal = Refusal { at: self.now, size, residency, tag, live_bytes, recorded };
        if self.refusals.len() < MAX_REFUSALS {
            self.refusals.push(refusal);
        }
        if recorded {
            self.kinds[residency as usize].mark_failure(refusal);
        }
        Change::Refused(refusal)
    }

    /// Only a request changes what is reserved. The simulated driver is asked and not the pool,
    /// whose statistics settle its streams' frees and so would change the replay.
    fn measure_reserved(&mut self, residency: Residency) {
        let (pool, kinds) = (self.engine.pool(), &mut self.kinds);
        if residency == Residency::Pageable {
            kinds[residency as usize].reserved = pool.host().usage().reserved_bytes;
            return;
        }
        let (sim, calls) = (pool.backend(), pool.backend().calls().memory());
        if std::mem::replace(&mut self.memory_calls, calls) != calls {
            let device = stratapool::Residency::Device { ordinal: 0 };
            kinds[Residency::Device as usize].reserved = sim.held_bytes(device);
            kinds[Residency::Pinned as usize].reserved =
                sim.held_bytes(stratapool::Residency::Pinned);
        }
    }
}

impl Kind {
    fn add(&mut self, life: &Life) {
        for account in self.accounts(life) {
            account.blocks += 1;
            account.live.raise(life.size);
            account.total = account.total.saturating_add(life.size as u64);
        }
        self.allocations += 1;
        self.live += life.size;
        if self.live > self.peak.live {
            self.peak = self.mark(life.born);
        }
    }

    fn mark_failure(&mut self, refusal: Refusal) {
        self.failures.truncate(MAX_FAILURE_MARKS - 1);
        self.failures.push((refusal, self.mark(refusal.at)));
    }

    fn mark(&self, at: Moment) -> Mark {
        let &Self { live, reserved, traced_reserved, .. } = self;
        Mark { at, live, reserved, traced_reserved, gone: Vec::new() }
    }

    fn remove(&mut self, life: &Life) {
        for account in self.accounts(life) {
            account.blocks -= 1;
            account.live.now -= life.size;
        }
        self.live -= life.size;
        for mark in self.failures.iter_mut().map(|(_, mark)| mark).chain([&mut self.peak]) {
            if life.born.event <= mark.at.event {
                mark.gone.push(*life);
            }
        }
    }

    fn accounts(&mut self, life: &Life) -> [&mut Account; 2] {
        [grown_to(&mut self.by_tag, life.tag), grown_to(&mut self.by_stream, life.stream)]
    }
}
