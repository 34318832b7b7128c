//! One kind of memory, as pages behind a large address range, or as fixed segments.
//!
//! The heap has two halves with a lock each, so that no slow call holds up a warm request. The
//! [`FreeList`] is the mapped memory that nobody holds. [`Backing`] makes the driver calls.
#![forbid(unsafe_code)]

mod aliases;
mod backing;
mod free_list;
mod gate;
mod holes;
mod page_table;
mod plan;
mod region;
mod segments;
mod sleep;
mod supply;

pub(crate) use backing::Backing;
pub(crate) use free_list::FreeList;
pub(crate) use page_table::{Claim, DonorsWork};
pub(crate) use plan::{Plan, Room, Wanted, coalesce, subtract};
pub(crate) use region::{Area, PartitionId, Zone};
pub(crate) use sleep::SleepingPage;
pub use supply::HeapMode;
pub(crate) use supply::HeapSettings;

use crate::backend::Source;
use crate::stats::Usage;
use crate::sync::{SpinGuard, SpinLock};
use gate::Gate;
use supply::Supply;

pub(crate) struct Heap {
    supply: Supply,
    free_list: SpinLock<FreeList>,
    state: Gate<backing::State>,
}

impl Heap {
    /// Makes no call to the source.
    pub(crate) fn new(source: Box<dyn Source>, settings: HeapSettings) -> Self {
        let supply = Supply::new(source, settings);
        Self { supply, free_list: SpinLock::default(), state: Gate::default() }
    }

    /// Heaps with the same number draw on the same memory.
    pub(crate) fn origin(&self) -> usize {
        self.supply.source.origin()
    }

    pub(crate) fn holds(&self, address: usize) -> bool {
        self.supply.source.holds(address)
    }

    pub(crate) fn mode(&self) -> HeapMode {
        self.supply.mode
    }

    /// By how much the heap grows at least.
    pub(crate) fn step(&self) -> usize {
        self.supply.step()
    }

    pub(crate) fn limit(&self) -> Option<usize> {
        self.supply.limit()
    }

    /// The most that can be reserved.
    pub(crate) fn ceiling(&self) -> usize {
        self.supply.ceiling()
    }

    /// The same, after asking how much the machine's other users have left.
    pub(crate) fn ceiling_now(&self) -> usize {
        let room = self.ceiling().saturating_sub(self.reserved());
        self.reserved() + self.supply.source.shortage(room).unwrap_or(room)
    }

    pub(crate) fn reserved(&self) -> usize {
        self.supply.reserved()
    }

    /// A number that changes whenever [`Backing::runs`] does.
    pub(crate) fn changes(&self) -> u64 {
        self.supply.changes()
    }

    /// Reserved bytes that can be neither used nor returned.
    pub(crate) fn stuck(&self) -> usize {
        self.supply.stuck()
    }

    /// Adds the heap's figures, or one partition's, to those of the caches.
    pub(crate) fn add_usage(&self, usage: &mut Usage, only: Option<PartitionId>) {
        usage.cached_bytes += self.free_list().bytes(only);
        self.supply.add_usage(usage, only);
    }

    pub(crate) fn free_list(&self) -> SpinGuard<'_, FreeList> {
        self.free_list.lock()
    }

    /// Waits for any other thread that is growing or trimming the heap, until that makes way.
    pub(crate) fn backing(&self) -> Backing<'_> {
        Backing::new(&self.supply, &self.free_list, self.state.enter())
    }

    /// The same for one step of a long job, after the threads that are waiting already.
    pub(crate) fn backing_in_turn(&self) -> Backing<'_> {
        Backing::new(&self.supply, &self.free_list, self.state.enter_last())
    }

    pub(crate) fn try_backing(&self) -> Option<Backing<'_>> {
        self.state.try_enter().map(|state| Backing::new(&self.supply, &self.free_list, state))
    }
}
