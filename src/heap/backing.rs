//! The slow half of the heap: getting, moving and returning memory.

use std::collections::BTreeMap;

use slab::Slab;

use super::aliases::Aliases;
use super::plan::{self, Plan};
use super::region::{Zone, is_fixed, region_id, region_index};
use super::{Heap, HeapMode};
use crate::backend::{Driver, Fence, Page, Segment};
use crate::error::{Error, Result};
use crate::range::{Extent, GRAIN, Ranges};
use crate::sync::{MutexGuard, Ordering};

/// Each page of a paged region is a hole, mapped or an alias, and
/// `reserved = (mapped + spare) * page + fixed regions + stuck`.
#[derive(Default)]
pub(super) struct State {
    /// Whether the heap is paged, or why not. Settled at the first growth.
    paging: Option<Result<()>>,
    regions: Slab<Extent>,
    holes: Ranges<()>,
    mapped: BTreeMap<usize, Page>,
    /// The most bytes that blocks have needed at once, as far as growth has seen.
    demand: usize,
    /// Pages made for the request in hand, and not mapped yet.
    spare: Vec<Page>,
    aliases: Aliases,
    /// Pages that are to be released once they have no alias. They count as stuck.
    doomed: Vec<Page>,
    /// The segments that the program reserved as huge pages.
    huge: Vec<Extent>,
    /// The heap is closing, so a trim keeps those no longer.
    is_closing: bool,
}

/// The right to call the heap's source, which one thread has at a time.
pub(crate) struct Backing<'a> {
    pub(super) heap: &'a Heap,
    pub(super) state: MutexGuard<'a, State>,
    /// The driver has refused memory to the request in hand.
    pub exhausted: bool,
    /// A limit on reserved bytes, for the request in hand.
    pub allowance: usize,
}

impl Backing<'_> {
    /// `Ok` if the heap maps pages, or else the reason why it uses segments.
    pub(crate) fn paging(&mut self) -> Result<()> {
        if let Some(settled) = &self.state.paging {
            return settled.clone();
        }
        let heap = self.heap;
        let paging = match heap.mode {
            HeapMode::Segments => Err(Error::Unsupported("segments were asked for")),
            HeapMode::Auto if heap.ceiling() < heap.page => {
                Err(Error::Unsupported("the limit is less than one page"))
            }
            HeapMode::Auto => heap.source.check_paging(heap.page),
            HeapMode::Pages => Ok(()),
        };
        // A trial that found the memory full has said nothing about paging.
        if paging.as_ref().is_err_and(Error::is_refusal) {
            self.state.paging = Some(Ok(()));
            return Ok(());
        }
        if let Err(reason) = &paging {
            tracing::debug!(%reason, "the heap uses fixed segments");
        }
        self.state.paging.insert(paging).clone()
    }

    pub(crate) fn is_paged(&mut self, zone: Zone) -> bool {
        zone != Zone::Combined && self.paging().is_ok()
    }

    /// Returns the highest demand so far.
    pub(crate) fn note_demand(&mut self, bytes: usize) -> usize {
        self.state.demand = self.state.demand.max(bytes);
        self.state.demand
    }

    /// Whether it is the pool's limit that keeps the request in hand out, and not the machine.
    pub(crate) fn is_at_limit(&self) -> bool {
        !self.exhausted && self.heap.limit == Some(self.heap.ceiling())
    }

    pub(crate) fn has_segments(&self) -> bool {
        self.state.regions.iter().any(|(_, &region)| is_fixed(region))
    }

    /// How many more bytes can be had without taking them from elsewhere in the heap.
    fn room(&self) -> usize {
        let unreserved =
            self.heap.ceiling().min(self.allowance).saturating_sub(self.heap.reserved());
        self.state.spare.len() * self.heap.page + if self.exhausted { 0 } else { unreserved }
    }

    /// Makes sure that some hole can take a block of `len` bytes.
    pub(crate) fn ensure_addresses(&mut self, len: usize, zone: Zone) -> Result<()> {
        self.sweep();
        let (page, source) = (self.heap.page, &self.heap.source);
        let needed = len.next_multiple_of(page);
        let serves = |(hole, _): (Extent, u64)| hole.len >= needed && Zone::of(hole) == zone;
        if !self.is_paged(zone) || self.state.holes.free_ranges(needed).any(serves) {
            return Ok(());
        }
        let so_far: usize = self.state.regions.iter().map(|(_, region)| region.len).sum();
        let generous = source.address_budget().max(so_far).max(needed.saturating_mul(2));
        let mut len = generous.next_multiple_of(page);
        let start = loop {
            match source.reserve_addresses(len, page) {
                Ok(start) => break start,
                Err(error) if len == needed || !error.is_refusal() => return Err(error),
                Err(_) => len = (len / 8).next_multiple_of(page).max(needed),
            }
        };
        let region = self.add_region(start, len, zone, false);
        self.state.holes.insert(region, 0);
        Ok(())
    }

    /// Finds a place among `idle` memory and the holes, moving `movable` pages if there is no room
    /// for new ones. It makes no driver call.
    pub(crate) fn plan(
        &self,
        idle: &[Extent],
        movable: Vec<Extent>,
        wanted: (usize, usize, Zone),
    ) -> Option<Plan> {
        let page = self.heap.page;
        let holes = self.state.holes.free_ranges(0).map(|(hole, _)| hole);
        let mut plan = plan::place(idle, holes, wanted, page)?;
        let missing: usize = plan.missing.iter().map(|run| run.len).sum();
        let short = missing.saturating_sub(self.room() / page * page);
        if short > 0 {
            plan.donors = plan::donors(movable, plan.block, short, page)?;
        }
        Some(plan)
    }

    /// Backs the plan's block, or changes no mapping. Work on the donors ends with `fences`.
    /// Returns false if the driver ran out of memory. The plan's tail is then the caller's too.
    pub(crate) fn carry_out(&mut self, plan: &Plan, fences: Vec<Fence>) -> Result<bool> {
        let page = self.heap.page;
        let pages_of = |runs: &[Extent]| -> Vec<Extent> {
            let starts = |run: Extent| (run.start..run.end()).step_by(page);
            let pages = |&run| starts(run).map(move |start| Extent { start, len: page, ..run });
            runs.iter().flat_map(pages).collect()
        };
        let (targets, donors) = (pages_of(&plan.missing), pages_of(&plan.donors));
        let new_pages = targets.len() - donors.len();
        while self.state.spare.len() < new_pages {
            match self.heap.source.create_page(page) {
                Ok(created) => self.state.spare.push(created),
                Err(error) => return self.refused(error).map(|()| false),
            }
            self.add_reserved(page);
        }

        let State { spare, mapped, .. } = &*self.state;
        let pages = donors.iter().map(|donor| &mapped[&donor.start]).chain(spare.iter().rev());
        let source = &self.heap.source;
        let mut done = Vec::new();
        let map = |(&target, handle): (&Extent, &Page)| {
            source.map(target.start, page, handle).map(|()| done.push((handle.0, target)))
        };
        let outcome = (targets.iter().zip(pages).try_for_each(map))
            .and_then(|()| plan.missing.iter().try_for_each(|run| source.open(run.start, run.len)));
        if let Err(error) = outcome {
            self.fill_holes(&targets[..done.len()]);
            self.state.aliases.add(done, Vec::new());
            self.sweep();
            return self.refused(error).map(|()| false);
        }

        self.fill_holes(&plan.missing);
        let State { spare, mapped, aliases, .. } = &mut *self.state;
        let old = donors.iter().map(|&donor| (mapped[&donor.start].0, donor));
        aliases.add(old.collect(), fences);
        for (index, target) in targets.into_iter().enumerate() {
            let donor = donors.get(index);
            let handle = donor.map_or_else(|| spare.pop(), |old| mapped.remove(&old.start));
            mapped.insert(target.start, handle.expect("a page for each target"));
        }
        if !donors.is_empty() {
            self.heap.page_moves.fetch_add(donors.len() as u64, Ordering::Relaxed);
            self.sweep();
        }
        tracing::debug!(new_pages, moved_pages = donors.len(), "the heap mapped pages");
        Ok(true)
    }

    /// A block in a new segment, if there is room for one. The rest of the segment goes into stock.
    pub(crate) fn add_segment(
        &mut self,
        (len, align, zone): (usize, usize, Zone),
    ) -> Result<Option<Extent>> {
        self.release_spares();
        let needed = len + align.saturating_sub(GRAIN);
        let size = needed.next_multiple_of(self.heap.page).min(self.room() / GRAIN * GRAIN);
        if size < needed {
            return Ok(None);
        }
        let start = match self.heap.source.allocate_segment(size, zone.segment()) {
            Ok(start) => start,
            Err(error) => return self.refused(error).map(|()| None),
        };
        self.add_reserved(size);
        let segment = self.add_region(start, size, zone, true);
        let block = Extent { start: start.next_multiple_of(align), len, ..segment };
        let mut stock = self.heap.stock.lock();
        plan::subtract(segment, &[block]).into_iter().for_each(|rest| stock.put(rest));
        Ok(Some(block))
    }

    /// A segment that the driver knows to be just `bytes` long, if there is room for one.
    pub(crate) fn add_exact_segment(&mut self, bytes: usize, zone: Zone) -> Result<Option<Extent>> {
        let len = bytes.next_multiple_of(GRAIN);
        if len > self.room() {
            return Ok(None);
        }
        let start = match self.heap.source.allocate_segment(bytes, zone.segment()) {
            Ok(start) => start,
            Err(error) => return self.refused(error).map(|()| None),
        };
        self.add_reserved(len);
        Ok(Some(self.add_region(start, len, zone, true)))
    }

    /// Puts a new segment of huge pages in stock, if there is room for one.
    pub(crate) fn add_huge_segment(&mut self, len: usize) -> Result<bool> {
        let size = len.next_multiple_of(self.heap.page).min(self.room() / GRAIN * GRAIN);
        if size < len {
            return Ok(false);
        }
        let start = match self.heap.source.allocate_segment(size, Segment::Huge) {
            Ok(start) => start,
            Err(error) => return self.refused(error).map(|()| false),
        };
        self.add_reserved(size);
        let segment = self.add_region(start, size, Zone::Main, true);
        self.state.huge.push(segment);
        self.heap.stock.lock().put(segment);
        Ok(true)
    }

    pub(crate) fn begin_closing(&mut self) {
        self.state.is_closing = true;
    }

    /// Returns to the driver every whole page and segment in stock. It goes on after a failure, and
    /// reports the first.
    pub(crate) fn release_idle(&mut self) -> Result<()> {
        self.release_stock(false)
    }

    /// The same, but it keeps huge segments: to unregister one stalls the GPU.
    pub(crate) fn trim(&mut self) -> Result<()> {
        self.release_stock(!self.state.is_closing)
    }

    fn release_stock(&mut self, keep_huge: bool) -> Result<()> {
        self.sweep();
        let page = self.heap.page;
        let mut stock = self.heap.stock.lock();
        let mut going = Vec::new();
        for idle in stock.drain(None) {
            let whole = if is_fixed(idle) {
                let is_kept = keep_huge && self.state.huge.contains(&idle);
                (idle == self.state.regions[region_index(idle)] && !is_kept).then_some(idle)
            } else {
                idle.whole_pages(page)
            };
            plan::subtract(idle, whole.as_slice()).into_iter().for_each(|rest| stock.put(rest));
            going.extend(whole);
        }
        drop(stock);
        let outcomes = going.into_iter().map(|extent| self.release(extent));
        outcomes.fold(Ok(()), Result::and)
    }

    fn release(&mut self, extent: Extent) -> Result<()> {
        let (page, source) = (self.heap.page, &self.heap.source);
        // What the driver would not unmap or free is still good memory, and goes back into stock.
        let restock = |extent: Extent| self.heap.stock.lock().put(extent);
        if is_fixed(extent) {
            let is_huge = self.state.huge.contains(&extent);
            let kind = if is_huge { Segment::Huge } else { Zone::of(extent).segment() };
            source.free_segment(extent.start, extent.len, kind).inspect_err(|_| restock(extent))?;
            self.state.regions.remove(region_index(extent));
            self.state.huge.retain(|&huge| huge != extent);
            self.heap.reserved.fetch_sub(extent.len, Ordering::Relaxed);
            self.exhausted = false;
            return Ok(());
        }
        let mut outcome = Ok(());
        for start in (extent.start..extent.end()).step_by(page) {
            if let Err(error) = source.unmap(start, page) {
                self.heap.stock.lock().put(Extent { start, len: extent.end() - start, ..extent });
                return Err(error);
            }
            self.state.holes.insert(Extent { start, len: page, ..extent }, 0);
            let handle = self.state.mapped.remove(&start).expect("memory in stock is mapped");
            outcome = outcome.and(self.release_page(handle));
        }
        outcome
    }

    fn release_page(&mut self, handle: Page) -> Result<()> {
        if self.state.aliases.holds(&handle) {
            self.state.doomed.push(handle);
            self.heap.stuck.fetch_add(self.heap.page, Ordering::Relaxed);
            return Ok(());
        }
        let outcome = self.heap.source.release_page(handle);
        match outcome {
            Ok(()) => self.heap.reserved.fetch_sub(self.heap.page, Ordering::Relaxed),
            Err(_) => self.heap.stuck.fetch_add(self.heap.page, Ordering::Relaxed),
        };
        self.exhausted = false;
        outcome
    }

    fn release_spares(&mut self) {
        while let Some(handle) = self.state.spare.pop() {
            self.release_or_warn(handle);
        }
    }

    fn release_or_warn(&mut self, handle: Page) {
        if let Err(error) = self.release_page(handle) {
            tracing::warn!(%error, "the driver would not take a page back");
        }
    }

    /// Lets another device use the heap's memory, now and later.
    pub(crate) fn add_peer(&mut self, peer: &dyn Driver) -> Result<()> {
        let (page, source) = (self.heap.page, &self.heap.source);
        source.add_peer(peer, self.paging().is_ok())?;
        self.state.mapped.keys().try_for_each(|&start| source.open(start, page))
    }

    /// Gives the address space back, if nothing is mapped in it.
    pub(crate) fn close(&mut self) {
        self.sweep();
        if !(self.state.mapped.is_empty() && self.state.aliases.is_empty()) {
            return;
        }
        for (hole, _) in self.state.holes.drain(0, |_| true) {
            if hole == self.state.regions[region_index(hole)] {
                _ = self.heap.source.free_addresses(hole.start, hole.len);
            }
        }
    }

    /// Unmaps the aliases that no work needs any more, and releases the pages that only they kept.
    fn sweep(&mut self) {
        let State { aliases, holes, doomed, .. } = &mut *self.state;
        aliases.sweep(&*self.heap.source).into_iter().for_each(|hole| holes.insert(hole, 0));
        // One that still has an alias is doomed again.
        for handle in std::mem::take(doomed) {
            self.heap.stuck.fetch_sub(self.heap.page, Ordering::Relaxed);
            self.release_or_warn(handle);
        }
    }

    fn fill_holes(&mut self, filled: &[Extent]) {
        let holes = &mut self.state.holes;
        for (hole, _) in holes.drain(0, |_| true) {
            plan::subtract(hole, filled).into_iter().for_each(|rest| holes.insert(rest, 0));
        }
    }

    fn add_region(&mut self, start: usize, len: usize, zone: Zone, fixed: bool) -> Extent {
        let entry = self.state.regions.vacant_entry();
        let region = region_id(entry.key(), zone, fixed);
        *entry.insert(Extent { start, len, region })
    }

    fn add_reserved(&self, bytes: usize) {
        let reserved = self.heap.reserved.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.heap.peak_reserved.fetch_max(reserved, Ordering::Relaxed);
    }

    /// Running out of memory is pressure, and anything else an error.
    fn refused(&mut self, error: Error) -> Result<()> {
        self.exhausted |= error.is_refusal();
        if error.is_refusal() { Ok(()) } else { Err(error) }
    }
}

impl Drop for Backing<'_> {
    fn drop(&mut self) {
        self.release_spares();
    }
}
