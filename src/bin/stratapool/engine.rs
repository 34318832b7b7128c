//! Plays a trace's events through a pool, on one thread and with no work on its streams.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use stratapool::{Access, Allocator, Block, Error, Owner, Pool, Request, Result, Share, Usage};

use crate::machine::{DriverGauge, Machine};
use crate::trace::{Allocation, Event, Residency, Summary};

/// Bytes as requested. The pool's own peak is exact only for one stream, so these are kept here.
#[derive(Clone, Copy, Debug, Default)]
pub struct Level {
    pub now: usize,
    pub peak: usize,
}

impl Level {
    pub fn raise(&mut self, bytes: usize) {
        self.now += bytes;
        self.peak = self.peak.max(self.now);
    }
}

/// What the replay has come to so far.
#[derive(Debug, Default)]
pub struct Figures {
    /// Requests made, the failed ones included.
    pub allocations: u64,
    pub failed_allocations: u64,
    /// The line of the first request that failed, and the pool's reason.
    pub first_failure: Option<(u64, Error)>,
    pub live: Level,
    /// Indexed by `Residency`.
    pub live_in: [Level; Residency::ALL.len()],
}

impl Figures {
    /// What to tell the user, if the pool refused any request.
    pub fn complaint(&self, read: &Summary) -> Option<String> {
        let (failed, all) = (self.failed_allocations, self.allocations);
        Some(format!("{failed} of {all} allocations failed; {}", self.first_reason(read)?))
    }

    /// Where the first request that failed is in the trace, and why it failed.
    pub fn first_reason(&self, read: &Summary) -> Option<String> {
        let (line, error) = self.first_failure.as_ref()?;
        Some(format!("{}: {error}", read.place(*line)))
    }
}

/// A stream's handle in the trace, and in the replay.
#[derive(Clone, Copy)]
pub struct Handles {
    pub traced: u64,
    pub stand_in: u64,
}

pub struct Engine<M: Machine> {
    /// By the trace's slot. A request that failed leaves `None`, so that its free does nothing.
    /// These drop before the pool, which can then end on this thread.
    blocks: Vec<Option<Block<'static>>>,
    pool: Pool<M>,
    /// By the trace's number. Each is made when device memory first needs it.
    streams: Vec<Option<Arc<M::Stream>>>,
    /// By the same number.
    handles: Vec<Option<Handles>>,
    driver: Option<DriverGauge>,
    figures: Figures,
}

impl<M: Machine> Engine<M> {
    pub fn new(pool: Pool<M>) -> Result<Self> {
        let driver = DriverGauge::start(pool.backend())?;
        let (blocks, streams, handles, figures) = Default::default();
        Ok(Self { blocks, pool, streams, handles, driver, figures })
    }

    /// A request that the pool refuses is counted. An error means that the replay cannot go on.
    pub fn apply(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::Allocate { allocation, tag } => self.allocate(allocation, tag),
            Event::Free { allocation, stream } => self.free(allocation, stream),
        }
    }

    pub fn figures(&self) -> &Figures {
        &self.figures
    }

    pub fn pool(&self) -> &Pool<M> {
        &self.pool
    }

    /// `None` until the stream has had device memory.
    pub fn handles(&self, stream: usize) -> Option<Handles> {
        *self.handles.get(stream)?
    }

    /// The live block in a slot, unless its request failed.
    pub fn block(&self, slot: usize) -> Option<&Block<'static>> {
        self.blocks.get(slot)?.as_ref()
    }

    /// What the pool holds, indexed by `Residency`.
    pub fn usage(&self) -> [Usage; Residency::ALL.len()] {
        let stats = self.pool.stats();
        Residency::ALL.map(|residency| match residency {
            Residency::Device => stats.device,
            Residency::Pinned => stats.pinned,
            Residency::Pageable => stats.pageable,
        })
    }

    /// The most device memory that the driver says was taken, if there is a driver.
    pub fn peak_driver_bytes(&self) -> Option<usize> {
        self.driver.as_ref().map(DriverGauge::peak_bytes)
    }

    fn allocate(&mut self, allocation: Allocation, tag: &str) -> Result<()> {
        let Allocation { slot, size, residency, stream, handle, line } = allocation;
        let machine = self.pool.backend();
        let access = match residency {
            Residency::Device => Access::gpu(stream_for(&mut self.streams, stream, machine)?),
            Residency::Pinned => Access::Transfer,
            Residency::Pageable => Access::Cpu,
        };
        // The library builds only where `usize` has 64 bits.
        let request = Request::new(size as usize, access);
        let request = Tags::intern(tag).map_or(request, |tag| request.tag(tag));
        self.figures.allocations += 1;
        match self.pool.allocate(request) {
            Ok(block) => {
                self.figures.live.raise(block.len());
                self.figures.live_in[residency as usize].raise(block.len());
                if residency == Residency::Device
                    && let names @ None = grown_to(&mut self.handles, stream)
                    && let Owner::Stream(stand_in) = block.allocation().owner
                {
                    *names = Some(Handles { traced: handle, stand_in });
                }
                *grown_to(&mut self.blocks, slot) = Some(block);
            }
            Err(error) => {
                self.figures.failed_allocations += 1;
                if self.figures.first_failure.is_none() {
                    self.figures.first_failure = Some((line, self.in_the_traces_names(error)));
                }
            }
        }
        // A free never moves memory to or from the driver, so this sees every change.
        self.driver.as_mut().map_or(Ok(()), |driver| driver.sample(machine))
    }

    fn in_the_traces_names(&self, mut error: Error) -> Error {
        let Error::OutOfMemory(figures) = &mut error else { return error };
        for Share { name, .. } in &mut figures.holders {
            let renamed = self.handles.iter().flatten().find_map(|handles| {
                let tag = name.strip_suffix(&Owner::Stream(handles.stand_in).to_string())?;
                Some(format!("{tag}{}", Owner::Stream(handles.traced)))
            });
            *name = renamed.unwrap_or_else(|| name.clone());
        }
        error
    }

    fn free(&mut self, allocation: Allocation, stream: usize) -> Result<()> {
        let Some(block) = self.blocks.get_mut(allocation.slot).and_then(Option::take) else {
            return Ok(());
        };
        self.figures.live.now -= block.len();
        self.figures.live_in[allocation.residency as usize].now -= block.len();
        // RMM frees in the order of the stream that it is given, as `cuMemFreeAsync` does.
        if allocation.residency == Residency::Device && stream != allocation.stream {
            block.free_on(stream_for(&mut self.streams, stream, self.pool.backend())?)?;
        }
        Ok(())
    }
}

fn stream_for<'s, M: Machine>(
    streams: &'s mut Vec<Option<Arc<M::Stream>>>,
    number: usize,
    machine: &M,
) -> Result<&'s Arc<M::Stream>> {
    Ok(match grown_to(streams, number) {
        Some(stream) => stream,
        vacant => vacant.insert(machine.create_stream()?),
    })
}

pub fn grown_to<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if table.len() <= index {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}

/// The pool takes tags as `&'static str`, so the process keeps each distinct one, within a budget.
#[derive(Default)]
struct Tags {
    known: HashSet<&'static str>,
    bytes: usize,
}

impl Tags {
    const BUDGET_BYTES: usize = 256 << 10;

    /// `None` for no tag, and for a new one once the budget is spent.
    fn intern(tag: &str) -> Option<&'static str> {
        static TAGS: LazyLock<Mutex<Tags>> = LazyLock::new(Mutex::default);
        if tag.is_empty() {
            return None;
        }
        let Self { known, bytes } = &mut *TAGS.lock().unwrap_or_else(PoisonError::into_inner);
        if !known.contains(tag) && *bytes + tag.len() <= Self::BUDGET_BYTES {
            *bytes += tag.len();
            known.insert(String::from(tag).leak());
        }
        known.get(tag).copied()
    }
}
