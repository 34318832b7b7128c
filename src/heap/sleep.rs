//! The pages of a partition that is asleep, which keep their addresses and give up their memory.

use super::backing::Backing;
use super::plan::{coalesce, subtract};
use super::region::PartitionId;
use crate::error::Result;
use crate::range::Extent;

/// One page of a partition that is asleep.
#[derive(Clone, Copy)]
pub(crate) struct SleepingPage {
    pub extent: Extent,
    pub has_memory: bool,
}

impl Backing<'_> {
    /// Takes a partition's pages out of use. They keep their memory until each is [evicted](Self::evict).
    pub(crate) fn put_to_sleep(&mut self, partition: PartitionId) {
        self.settle();
        let (pages, supply, free_list) = self.parts();
        pages.sweep(supply);
        pages.put_to_sleep(supply, partition);
        free_list.lock().on_sleep(partition);
    }

    pub(crate) fn sleeping_pages(&mut self, partition: PartitionId) -> Vec<SleepingPage> {
        let (pages, ..) = self.parts();
        let all = pages.regions_of(partition).flat_map(|region| pages.asleep_in(region));
        all.map(|(extent, has_memory)| SleepingPage { extent, has_memory }).collect()
    }

    /// Lets go of the sleeping pages that nobody holds any part of, and returns them. No work can touch them.
    pub(crate) fn forget_idle_sleepers(&mut self, partition: PartitionId) -> Vec<Extent> {
        let (pages, supply, free_list) = self.parts();
        let (runs, mut forgotten) = (free_list.lock().drain_asleep(partition), Vec::new());
        for run in coalesce(runs) {
            let mut whole: Vec<_> = pages.asleep_in(run).map(|(extent, _)| extent).collect();
            whole.retain(|&page| {
                _ = pages.evict(supply, page);
                pages.forget(page)
            });
            subtract(run, &whole).into_iter().for_each(|rest| free_list.lock().put(rest));
            forgotten.extend(whole);
        }
        forgotten
    }

    /// Returns a sleeping page's memory to the driver. No work can touch it.
    pub(crate) fn evict(&mut self, page: Extent) -> Result<()> {
        let (pages, supply, _) = self.parts();
        pages.evict(supply, page)
    }

    /// Gives a sleeping page memory, unless it has some. `None` if there is no room.
    pub(crate) fn restore(&mut self, page: SleepingPage) -> Result<Option<()>> {
        if !page.has_memory && page.extent.len > self.room(usize::MAX) {
            return Ok(None);
        }
        let (pages, supply, _) = self.parts();
        let outcome = pages.restore(supply, page.extent);
        self.unless_refused(outcome, 0)
    }

    /// Puts a partition's pages back in use. Each has memory.
    pub(crate) fn wake(&mut self, partition: PartitionId) {
        let (pages, supply, free_list) = self.parts();
        pages.wake(supply, partition);
        free_list.lock().on_wake(partition);
    }
}
