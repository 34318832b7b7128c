//! One kind of memory, as pages behind a large address range, or as fixed segments.
//!
//! The heap has two halves with a lock each, so that no slow call holds up a warm request. [`Stock`]
//! is the mapped memory that nobody holds. [`Backing`] makes the driver calls.
#![forbid(unsafe_code)]

mod aliases;
mod backing;
mod plan;
mod region;

pub(crate) use backing::Backing;
pub(crate) use plan::{Plan, subtract};
pub(crate) use region::Zone;

use crate::backend::Source;
use crate::range::{Extent, Ranges};
use crate::sync::{AtomicU64, AtomicUsize, Mutex, MutexGuard, Ordering};

/// The size of a page of host memory, and of the smallest page that any device maps.
pub(crate) const BASE_PAGE: usize = 2 << 20;
/// Larger pages map four times as fast, and the GPU copies within them a tenth faster. They also
/// strand more memory beside each live block, so only a large device with no limit has them.
pub(crate) const LARGE_PAGE: usize = 8 << 20;

/// How a pool gets device and pinned memory from the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum HeapMode {
    /// Pages where a trial mapping works and the limit holds at least one, otherwise segments.
    #[default]
    Auto,
    /// Pages mapped into one address range. Growing and trimming stall no other thread, and idle
    /// pages can move to where they are needed.
    Pages,
    /// Fixed segments from `cuMemAlloc` and `cuMemHostAlloc`, as legacy IPC handles need. Memory
    /// goes back only as whole segments, and the driver waits for the whole GPU when it does.
    Segments,
}

pub(crate) struct Heap {
    source: Box<dyn Source>,
    pub mode: HeapMode,
    pub page: usize,
    pub limit: Option<usize>,
    pub stock: Mutex<Stock>,
    state: Mutex<backing::State>,
    /// Written only under the lock of `state`, like the three below.
    reserved: AtomicUsize,
    peak_reserved: AtomicUsize,
    /// Reserved bytes that the driver would not take back, or would not unmap.
    stuck: AtomicUsize,
    page_moves: AtomicU64,
}

impl Heap {
    /// Makes no call to the source.
    pub(crate) fn new(
        source: Box<dyn Source>,
        mode: HeapMode,
        page: usize,
        limit: Option<usize>,
    ) -> Self {
        let (stock, state, reserved, peak_reserved, stuck, page_moves) = Default::default();
        Self { source, mode, page, limit, stock, state, reserved, peak_reserved, stuck, page_moves }
    }

    /// The most that can be reserved.
    pub(crate) fn ceiling(&self) -> usize {
        self.limit.unwrap_or(usize::MAX).min(self.source.capacity())
    }

    pub(crate) fn reserved(&self) -> usize {
        self.reserved.load(Ordering::Relaxed)
    }

    pub(crate) fn stuck(&self) -> usize {
        self.stuck.load(Ordering::Relaxed)
    }

    /// Adds the heap's figures to those of the lanes.
    pub(crate) fn tally(&self, usage: &mut crate::stats::Usage) {
        usage.cached_bytes += self.stock.lock().bytes();
        usage.pending_bytes += self.stuck();
        usage.reserved_bytes = self.reserved();
        usage.peak_reserved_bytes = self.peak_reserved.load(Ordering::Relaxed);
        usage.page_moves = self.page_moves.load(Ordering::Relaxed);
        usage.limit_bytes = self.limit;
    }

    /// Waits for any other thread that is growing or trimming the heap.
    pub(crate) fn backing(&self) -> Backing<'_> {
        self.with_state(self.state.lock())
    }

    pub(crate) fn try_backing(&self) -> Option<Backing<'_>> {
        self.state.try_lock().map(|state| self.with_state(state))
    }

    fn with_state<'a>(&'a self, state: MutexGuard<'a, backing::State>) -> Backing<'a> {
        Backing { heap: self, state, exhausted: false, allowance: usize::MAX }
    }
}

/// Mapped memory that no lane holds and no queued work can touch.
#[derive(Default)]
pub(crate) struct Stock {
    zones: [Ranges<()>; Zone::ALL.len()],
    /// The program has reserved memory up front, and expects any request to be served from it.
    pub prepaid: bool,
}

impl Stock {
    pub(crate) fn take(&mut self, len: usize, align: usize, zone: Zone) -> Option<Extent> {
        let zones: &[Zone] = match zone {
            // The rest of its last page is the small zone's room to grow, and no surplus.
            Zone::Main if self.zones[Zone::Small as usize].free_bytes() >= LARGE_PAGE => {
                &[Zone::Main, Zone::Small]
            }
            Zone::Small if self.prepaid => &[Zone::Small, Zone::Main],
            _ => &[zone],
        };
        zones.iter().find_map(|&zone| {
            let ranges = &mut self.zones[zone as usize];
            ranges.allocate(len, align, ()).map(|placed| ranges.remove(placed.id))
        })
    }

    pub(crate) fn put(&mut self, extent: Extent) {
        self.zones[Zone::of(extent) as usize].insert(extent, 0);
    }

    /// Takes everything, or only the memory of one zone.
    pub(crate) fn drain(&mut self, only: Option<Zone>) -> Vec<Extent> {
        let zones = Zone::ALL.into_iter().filter(|&zone| only.is_none_or(|only| only == zone));
        let drained = zones.flat_map(|zone| self.zones[zone as usize].drain(0, |_| true));
        drained.map(|(extent, _)| extent).collect()
    }

    fn bytes(&self) -> usize {
        self.zones.iter().map(Ranges::free_bytes).sum()
    }
}
