//! One kind of memory, as pages behind a large address range, or as fixed segments.
//!
//! The heap has two halves with a lock each, so that no slow call holds up a warm request. The
//! [`FreeList`] is the mapped memory that nobody holds. [`Backing`] makes the driver calls.
#![forbid(unsafe_code)]

mod aliases;
mod backing;
mod free_list;
mod page_table;
mod plan;
mod region;
mod segments;
mod supply;

pub(crate) use backing::Backing;
pub(crate) use free_list::FreeList;
pub(crate) use plan::{Plan, Wanted, subtract};
pub(crate) use region::Zone;
pub use supply::HeapMode;

use crate::backend::Source;
use crate::stats::Usage;
use crate::sync::{Mutex, MutexGuard};
use supply::Supply;

pub(crate) struct Heap {
    supply: Supply,
    free_list: Mutex<FreeList>,
    state: Mutex<backing::State>,
}

impl Heap {
    /// Makes no call to the source.
    pub(crate) fn new(
        source: Box<dyn Source>,
        mode: HeapMode,
        page: usize,
        limit: Option<usize>,
    ) -> Self {
        let supply = Supply::new(source, mode, page, limit);
        Self { supply, free_list: Mutex::default(), state: Mutex::default() }
    }

    pub(crate) fn mode(&self) -> HeapMode {
        self.supply.mode
    }

    pub(crate) fn page(&self) -> usize {
        self.supply.page
    }

    pub(crate) fn limit(&self) -> Option<usize> {
        self.supply.limit
    }

    /// The most that can be reserved.
    pub(crate) fn ceiling(&self) -> usize {
        self.supply.ceiling()
    }

    pub(crate) fn reserved(&self) -> usize {
        self.supply.reserved()
    }

    /// Reserved bytes that can be neither used nor returned.
    pub(crate) fn stuck(&self) -> usize {
        self.supply.stuck()
    }

    /// Adds the heap's figures to those of the caches.
    pub(crate) fn add_usage(&self, usage: &mut Usage) {
        usage.cached_bytes += self.free_list().bytes();
        self.supply.add_usage(usage);
    }

    pub(crate) fn free_list(&self) -> MutexGuard<'_, FreeList> {
        self.free_list.lock()
    }

    /// Waits for any other thread that is growing or trimming the heap.
    pub(crate) fn backing(&self) -> Backing<'_> {
        Backing::new(&self.supply, &self.free_list, self.state.lock())
    }

    pub(crate) fn try_backing(&self) -> Option<Backing<'_>> {
        self.state.try_lock().map(|state| Backing::new(&self.supply, &self.free_list, state))
    }
}
