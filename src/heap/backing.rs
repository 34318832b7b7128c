//! The slow half of the heap: getting, moving and returning memory.

use super::free_list::FreeList;
use super::page_table::PageTable;
use super::plan::{self, Plan, Wanted};
use super::region::{Zone, is_fixed};
use super::segments::Segments;
use super::supply::{HeapMode, Supply};
use crate::backend::{Driver, Fence, Segment};
use crate::error::{Error, Result};
use crate::range::{Extent, GRAIN};
use crate::sync::{Mutex, MutexGuard};

/// `reserved = mapped and spare pages + segments + stuck`: see [`Backing::validate`].
#[derive(Default)]
pub(super) struct State {
    /// Whether the heap is paged, or why not. Settled at the first growth.
    paging: Option<Result<()>>,
    pages: PageTable,
    segments: Segments,
    /// The most bytes that blocks have needed at once, as far as growth has seen.
    demand: usize,
    is_closing: bool,
}

/// The right to call the heap's source, which one thread has at a time.
pub(crate) struct Backing<'a> {
    supply: &'a Supply,
    free_list: &'a Mutex<FreeList>,
    state: MutexGuard<'a, State>,
    /// What was reserved when the driver last refused memory to the request in hand.
    refused_at: Option<usize>,
}

impl<'a> Backing<'a> {
    pub(super) fn new(
        supply: &'a Supply,
        free_list: &'a Mutex<FreeList>,
        state: MutexGuard<'a, State>,
    ) -> Self {
        Self { supply, free_list, state, refused_at: None }
    }

    /// `Ok` if the heap maps pages, or else the reason why it uses segments.
    pub(crate) fn paging(&mut self) -> Result<()> {
        if let Some(settled) = &self.state.paging {
            return settled.clone();
        }
        let supply = self.supply;
        let paging = match supply.mode {
            HeapMode::Segments => Err(Error::Unsupported("segments were asked for")),
            HeapMode::Auto if supply.ceiling() < supply.page => {
                Err(Error::Unsupported("the limit is less than one page"))
            }
            HeapMode::Auto => supply.source.check_paging(supply.page),
            HeapMode::Pages => Ok(()),
        };
        // A trial that found the memory full has said nothing about paging.
        let paging = paging.or_else(|error| if error.is_refusal() { Ok(()) } else { Err(error) });
        if let Err(reason) = &paging {
            tracing::debug!(%reason, "the heap uses fixed segments");
        }
        self.state.paging.insert(paging).clone()
    }

    pub(crate) fn is_paged(&mut self, zone: Zone) -> bool {
        zone != Zone::Combined && self.paging().is_ok()
    }

    /// Returns the highest demand so far.
    pub(crate) fn on_demand(&mut self, bytes: usize) -> usize {
        self.state.demand = self.state.demand.max(bytes);
        self.state.demand
    }

    /// From now on a trim keeps nothing.
    pub(crate) fn on_closing(&mut self) {
        self.state.is_closing = true;
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.state.is_closing
    }

    /// Whether the driver has refused memory to the request in hand, and has got none back since.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.refused_at.is_some_and(|reserved| self.supply.reserved() >= reserved)
    }

    /// Whether it is the pool's limit that keeps the request in hand out, and not the machine.
    pub(crate) fn is_at_limit(&self) -> bool {
        !self.is_exhausted() && self.supply.limit == Some(self.supply.ceiling())
    }

    /// The most that can be reserved now.
    pub(crate) fn ceiling(&self) -> usize {
        if self.is_exhausted() { self.supply.reserved() } else { self.supply.ceiling() }
    }

    pub(crate) fn has_segments(&self) -> bool {
        !self.state.segments.is_empty()
    }

    /// How many more bytes can be had without taking them from elsewhere in the heap, and with no more
    /// than `allowance` reserved.
    fn room(&self, allowance: usize) -> usize {
        let unreserved = self.ceiling().min(allowance).saturating_sub(self.supply.reserved());
        self.state.pages.spare_pages() * self.supply.page + unreserved
    }

    /// Makes sure that a paged zone has addresses for a block of `len` bytes.
    pub(crate) fn ensure_addresses(&mut self, len: usize, zone: Zone) -> Result<()> {
        self.state.pages.sweep(self.supply);
        if !self.is_paged(zone) {
            return Ok(());
        }
        self.state.pages.ensure_addresses(self.supply, len, zone)
    }

    /// Finds a place among `idle` memory and the holes, moving `movable` pages if new ones would take
    /// the heap beyond its ceiling or `allowance`. It makes no driver call.
    pub(crate) fn plan(
        &self,
        idle: &[Extent],
        movable: Vec<Extent>,
        wanted: Wanted,
        allowance: usize,
    ) -> Option<Plan> {
        let page = self.supply.page;
        let mut plan = plan::place(idle, self.state.pages.holes(), wanted, page)?;
        let missing: usize = plan.missing.iter().map(|run| run.len).sum();
        let short = missing.saturating_sub(self.room(allowance) / page * page);
        if short > 0 {
            plan.donors = plan::donors(movable, plan.block, short, page)?;
        }
        Some(plan)
    }

    /// Backs the plan's block and its tail. Work on the donors ends with `fences`. After an error, or
    /// `None` because the driver ran out of memory, no mapping has changed.
    pub(crate) fn carry_out(&mut self, plan: &Plan, fences: Vec<Fence>) -> Result<Option<()>> {
        let outcome = self.state.pages.carry_out(self.supply, plan, fences);
        self.unless_refused(outcome)
    }

    /// A block in a new segment, if there is room for one. The rest of it goes on the free list.
    pub(crate) fn add_segment(
        &mut self,
        Wanted { len, align, zone }: Wanted,
    ) -> Result<Option<Extent>> {
        self.state.pages.release_spares(self.supply);
        let size = self.segment_size(len + align.saturating_sub(GRAIN));
        let Some(segment) = self.new_segment(size, zone, zone.segment())? else { return Ok(None) };
        let block = Extent { start: segment.start.next_multiple_of(align), len, ..segment };
        let mut free_list = self.free_list.lock();
        plan::subtract(segment, &[block]).into_iter().for_each(|rest| free_list.put(rest));
        Ok(Some(block))
    }

    /// A segment that the driver knows to be just `bytes` long, if there is room for one.
    pub(crate) fn add_exact_segment(&mut self, bytes: usize, zone: Zone) -> Result<Option<Extent>> {
        self.new_segment(bytes, zone, zone.segment())
    }

    /// Puts a new segment of huge pages on the free list, if there is room for one.
    pub(crate) fn add_huge_segment(&mut self, len: usize) -> Result<Option<Extent>> {
        let segment = self.new_segment(self.segment_size(len), Zone::Main, Segment::Huge)?;
        Ok(segment.inspect(|&segment| self.free_list.lock().put(segment)))
    }

    /// Whole pages, as far as there is room for more than `needed`.
    fn segment_size(&self, needed: usize) -> usize {
        let room = self.room(usize::MAX) / GRAIN * GRAIN;
        needed.next_multiple_of(self.supply.page).min(room).max(needed)
    }

    fn new_segment(&mut self, bytes: usize, zone: Zone, kind: Segment) -> Result<Option<Extent>> {
        if bytes.next_multiple_of(GRAIN) > self.room(usize::MAX) {
            return Ok(None);
        }
        let outcome = self.state.segments.add(self.supply, bytes, zone, kind);
        self.unless_refused(outcome)
    }

    /// Running out of memory is pressure, and anything else an error.
    fn unless_refused<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        if outcome.as_ref().is_err_and(Error::is_refusal) {
            self.refused_at = Some(self.supply.reserved());
            return Ok(None);
        }
        outcome.map(Some)
    }

    /// Returns to the driver every whole page and segment on the free list. It goes on after a failure,
    /// and reports the first.
    pub(crate) fn release_idle(&mut self) -> Result<()> {
        self.release_where(|_| true)
    }

    /// The same, but it keeps huge segments: to unregister one stalls the GPU.
    pub(crate) fn trim(&mut self) -> Result<()> {
        let is_closing = self.state.is_closing;
        self.release_where(|kind| is_closing || kind != Segment::Huge)
    }

    fn release_where(&mut self, may_go: impl Fn(Segment) -> bool) -> Result<()> {
        let (supply, State { pages, segments, .. }) = (self.supply, &mut *self.state);
        pages.sweep(supply);
        let mut free_list = self.free_list.lock();
        let mut going = Vec::new();
        for idle in free_list.drain(None) {
            let whole = if is_fixed(idle) {
                segments.whole(idle).is_some_and(&may_go).then_some(idle)
            } else {
                idle.whole_pages(supply.page)
            };
            plan::subtract(idle, whole.as_slice()).into_iter().for_each(|rest| free_list.put(rest));
            going.extend(whole);
        }
        drop(free_list);
        let keep = |extent| self.free_list.lock().put(extent);
        let outcomes = going.into_iter().map(|extent| match is_fixed(extent) {
            true => segments.release(supply, extent).inspect_err(|_| keep(extent)),
            false => pages.release(supply, extent, keep),
        });
        outcomes.fold(Ok(()), Result::and)
    }

    /// Lets another device use the heap's memory, now and later.
    pub(crate) fn add_peer(&mut self, peer: &dyn Driver) -> Result<()> {
        let (source, is_paged) = (&self.supply.source, self.paging().is_ok());
        source.add_peer(peer, is_paged)?;
        // A grant that is refused, and stayed on the list, would fail every later mapping.
        let trial = if is_paged { source.check_paging(self.supply.page) } else { Ok(()) };
        let trial = trial.or_else(|error| if error.is_refusal() { Ok(()) } else { Err(error) });
        let granted = trial.and_then(|()| self.state.pages.reopen(self.supply));
        granted.inspect_err(|_| source.remove_peer(peer))
    }

    pub(crate) fn close(&mut self) {
        self.state.pages.close(self.supply);
    }

    /// Panics unless the books are right, and each usable byte is just once in `cached` or the free list.
    pub(crate) fn validate(&self, mut cached: Vec<Extent>) {
        let usable: Vec<_> =
            self.state.pages.validate().chain(self.state.segments.extents()).collect();
        let bytes: usize = usable.iter().map(|extent| extent.len).sum();
        assert_eq!(bytes + self.supply.stuck(), self.supply.reserved());
        cached.extend(self.free_list.lock().extents());
        assert_eq!(plan::coalesce(cached), plan::coalesce(usable), "memory is lost, or held twice");
    }
}

impl Drop for Backing<'_> {
    fn drop(&mut self) {
        self.state.pages.release_spares(self.supply);
    }
}
