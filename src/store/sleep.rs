//! Giving a partition's memory back to the driver, and getting it again at the same addresses.
//!
//! The contents go to pinned memory a page at a time, on a stream of the pool's own. Each page is unmapped
//! or mapped while the next ones are being copied, so the bus sets the pace.

use std::collections::VecDeque;

use super::block::RawBlock;
use super::observer::{LiveBlock, Placement};
use super::partitions::{PartitionState, Slumber};
use super::tiers::Tiers;
use super::{lease, reclaim, snapshot, trim};
use crate::backend::{AnyStream, Driver, Fence, RawStream};
use crate::error::{Error, Result};
use crate::heap::SleepingPage;
use crate::range::Extent;

/// How many copies are queued ahead of the page that is being unmapped. The driver blocks at about a thousand.
const COPIES_AHEAD: usize = 64;

/// Makes pinned memory of this size for a backup.
pub(crate) type NewBackup<'a> = &'a dyn Fn(usize) -> Result<RawBlock>;

/// Whether a partition keeps its contents while it sleeps.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contents {
    Kept,
    Discarded,
}

/// One partition's way to sleep or back.
pub(super) struct Move<'a> {
    tiers: &'a Tiers,
    partition: &'a PartitionState,
    driver: &'a dyn Driver,
    stream: RawStream,
    _owner: Box<dyn AnyStream>,
}

impl<'a> Move<'a> {
    pub(super) fn new(tiers: &'a Tiers, partition: &'a PartitionState) -> Result<Self> {
        let no_pages =
            |_| Error::Unsupported("only a heap of pages can sleep, and this one has segments");
        tiers.heap.backing().paging().map_err(no_pages)?;
        let driver = tiers.shared.driver.as_deref().expect("device memory has a driver");
        let _owner = driver.side_stream()?;
        Ok(Self { tiers, partition, driver, stream: driver.identify(_owner.stream())?, _owner })
    }

    pub(super) fn sleep(&self, contents: Contents, new_backup: NewBackup) -> Result<()> {
        let mut state = self.partition.slumber.lock();
        let was_asleep = state.is_some();
        if !was_asleep {
            self.fall_asleep()?;
        }
        let slumber = state.get_or_insert_default();
        let is_discarded = slumber.is_discarded || contents == Contents::Discarded;
        let mut to_copy = Vec::new();
        if is_discarded && !self.has_guards() {
            slumber.backups.clear();
        } else {
            match self.add_backups(slumber, new_backup) {
                Ok(pages) => to_copy = pages,
                Err(error) if was_asleep => return Err(error),
                Err(error) => {
                    self.rouse(&mut state);
                    return Err(error);
                }
            }
        }
        slumber.is_discarded = is_discarded;
        (!was_asleep).then(|| self.tell_all());
        self.copy_out(slumber, &to_copy).and(self.evict_all(slumber))
    }

    /// Checked mode's guards and poison must outlast a discard.
    fn has_guards(&self) -> bool {
        self.tiers
            .shared
            .observer()
            .is_some_and(|it| matches!(it.placement(), Placement::Guarded(_)))
    }

    /// Takes the partition out of use. Its pages still have their memory. After a failure it is awake.
    fn fall_asleep(&self) -> Result<()> {
        let (tiers @ Tiers { heap, .. }, id) = (self.tiers, self.partition.id);
        // The first pass records the fences, which the second finds passed.
        reclaim::partition(tiers, &heap.backing(), id);
        self.partition.wakefulness.fall_asleep();
        self.driver.wait_for_all().inspect_err(|_| self.partition.wakefulness.wake())?;
        let mut backing = heap.backing();
        reclaim::partition(tiers, &backing, id);
        backing.put_to_sleep(id);
        backing.forget_idle_sleepers(id);
        Ok(())
    }

    /// Puts the partition back in use. Its pages have their memory and their contents.
    fn rouse(&self, state: &mut Option<Slumber>) {
        self.tiers.heap.backing().wake(self.partition.id);
        *state = None;
        self.partition.wakefulness.wake();
    }

    /// Gets room for the backups of all the pages that lack one, or of none. Returns those pages.
    fn add_backups(&self, slumber: &mut Slumber, new_backup: NewBackup) -> Result<Vec<Extent>> {
        let all = self.tiers.heap.backing().sleeping_pages(self.partition.id).into_iter();
        let lacking = all.filter(|it| it.has_memory && !slumber.backups.contains_key(&it.extent));
        let pages: Vec<_> = lacking.map(|page| page.extent).collect();
        let backups: Result<Vec<_>> = pages.iter().map(|page| new_backup(page.len)).collect();
        let backups = backups
            .map_err(|error| error.for_request_of(pages.iter().map(|page| page.len).sum()))?;
        slumber.backups.extend(pages.iter().copied().zip(backups));
        Ok(pages)
    }

    /// Copies pages to their backups, and evicts each. One that is not copied loses its backup, and stays.
    fn copy_out(&self, slumber: &mut Slumber, pages: &[Extent]) -> Result<()> {
        let (mut under_way, mut copied) = (VecDeque::<Fence>::new(), 0);
        let outcome = pages.iter().try_for_each(|&page| {
            for next in
                pages[copied + under_way.len()..].iter().take(COPIES_AHEAD - under_way.len())
            {
                let fence = self.driver.event(self.stream.context, false)?;
                let backup = &slumber.backups[next];
                backup.note_transfer();
                // SAFETY: no other work can touch either, and both stay until the stream has been waited for.
                unsafe { self.driver.copy(self.stream, backup.address(), next.start, next.len) }?;
                fence.record(self.stream)?;
                under_way.push_back(fence);
            }
            under_way.pop_front().expect("one was just queued").wait()?;
            copied += 1;
            self.tiers.heap.backing_in_turn().evict(page)
        });
        outcome.inspect_err(|_| {
            _ = self.finish(slumber);
            pages[copied..].iter().for_each(|page| _ = slumber.backups.remove(page));
        })
    }

    /// Returns the memory of each page whose contents are safe, or not wanted.
    fn evict_all(&self, slumber: &Slumber) -> Result<()> {
        let pages = self.tiers.heap.backing().sleeping_pages(self.partition.id).into_iter();
        let is_wanted = !slumber.is_discarded || self.has_guards();
        let going = pages
            .filter(|it| it.has_memory && (!is_wanted || slumber.backups.contains_key(&it.extent)));
        going
            .map(|page| self.tiers.heap.backing_in_turn().evict(page.extent))
            .fold(Ok(()), Result::and)
    }

    /// Waits for the stream. If even that fails, no backup is ever reused.
    fn finish(&self, slumber: &Slumber) -> Result<()> {
        self.driver
            .synchronize(self.stream)
            .inspect_err(|_| slumber.backups.values().for_each(RawBlock::lose_track))
    }

    pub(super) fn wake(&self) -> Result<()> {
        let (tiers @ Tiers { heap, .. }, id) = (self.tiers, self.partition.id);
        let mut state = self.partition.slumber.lock();
        let Some(slumber) = &mut *state else { return Ok(()) };
        let mut backing = heap.backing();
        reclaim::partition(tiers, &backing, id);
        backing.forget_idle_sleepers(id).iter().for_each(|page| _ = slumber.backups.remove(page));
        drop(backing);

        match self.refill(slumber, |needed| {
            trim::to(tiers, heap.ceiling().saturating_sub(needed).max(1)).map(drop)
        }) {
            Err(Error::OutOfMemory(_)) => self.refill(slumber, |_| self.take_all_idle_memory()),
            outcome => outcome,
        }?;
        self.rouse(&mut state);
        self.tell_all();
        Ok(())
    }

    fn take_all_idle_memory(&self) -> Result<()> {
        if trim::once(self.tiers)? {
            self.driver.wait_for_all()?;
            trim::to(self.tiers, 0)?;
        }
        lease::trim_neighbours(self.tiers);
        Ok(())
    }

    /// Gives every page its memory and its contents, once `make_room` has been told how much is needed. After
    /// a failure the pages have gone back.
    fn refill(&self, slumber: &Slumber, make_room: impl FnOnce(usize) -> Result<()>) -> Result<()> {
        let heap = &self.tiers.heap;
        let pages = heap.backing().sleeping_pages(self.partition.id);
        let needed = pages.iter().filter(|it| !it.has_memory).map(|it| it.extent.len).sum();
        make_room(needed)?;
        let mut refusal = None;
        let mut admit = |page: Option<SleepingPage>| {
            let mut backing = heap.backing_in_turn();
            let fits = match page {
                Some(page) => backing.restore(page)?.is_some(),
                None => backing.has_room_for(needed),
            };
            refusal = (!fits).then(|| (backing.is_at_limit(), backing.ceiling()));
            Ok::<_, Error>(fits)
        };
        let mut fill_all = || {
            let mut fits = admit(None)?;
            for &page in &pages {
                fits = fits && admit(Some(page))?;
                fits.then(|| self.fill(slumber, page.extent)).transpose()?;
            }
            (fits && slumber.is_discarded && self.has_guards())
                .then(|| self.zero_live_blocks())
                .transpose()
        };
        let filled = fill_all();
        self.finish(slumber)?;
        if filled.is_err() || refusal.is_some() {
            _ = self.evict_all(slumber);
        }
        filled?;
        refusal.map_or(Ok(()), |(at_limit, ceiling)| {
            Err(snapshot::out_of_memory(self.tiers, needed, at_limit, ceiling).into_error())
        })
    }

    fn fill(&self, slumber: &Slumber, Extent { start, len, region }: Extent) -> Result<()> {
        match slumber.backups.get(&Extent { start, len, region }) {
            // SAFETY: no other work can touch either, and both stay until the stream has been waited for.
            Some(backup) => unsafe { self.driver.copy(self.stream, start, backup.address(), len) },
            // SAFETY: as above.
            None if slumber.is_discarded && !self.has_guards() => unsafe {
                self.driver.zero(self.stream, start, len)
            },
            None => Ok(()),
        }
    }

    fn zero_live_blocks(&self) -> Result<()> {
        self.live_blocks().map(|block| block.allocation).try_for_each(|block| {
            // SAFETY: every page has its memory, and no other work can touch it.
            unsafe { self.driver.zero(self.stream, block.address as usize, block.requested_bytes) }
        })
    }

    fn live_blocks(&self) -> impl Iterator<Item = LiveBlock> {
        let id = self.partition.id;
        snapshot::blocks(self.tiers, move |state| {
            if state.key().partition == id { state.live_blocks() } else { Vec::new() }
        })
    }

    /// Tells the partition's caches and the observer where its blocks are now.
    fn tell_all(&self) {
        let states = self.tiers.caches.iter().map(|cache| cache.lock());
        states
            .filter(|state| state.key().partition == self.partition.id)
            .for_each(|mut state| state.on_sleep_or_wake());
        if let Some(observer) = self.tiers.shared.observer() {
            self.live_blocks().for_each(|block| observer.on_changed(block));
        }
    }
}
