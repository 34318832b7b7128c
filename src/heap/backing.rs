//! The slow half of the heap: getting, moving and returning memory.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::free_list::FreeList;
use super::gate::Pass;
use super::page_table::{Claim, DonorsWork, PageTable};
use super::plan::{self, Plan, Room, Wanted};
use super::region::{Area, PartitionId, Zone, is_fixed};
use super::segments::Segments;
use super::supply::{HeapMode, Supply};
use crate::backend::{Driver, Fence, Segment};
use crate::error::{Error, Result};
use crate::policy::{self, BASE_PAGE, MoveBudget, WORTH_ASKING};
use crate::range::{Extent, GRAIN};
use crate::sync::SpinLock;

/// `reserved = mapped pages + segments + stuck`: see [`Backing::validate`].
#[derive(Default)]
pub(super) struct State {
    /// Whether the heap is paged, or why not. Settled at the first growth.
    paging: Option<Result<()>>,
    pages: PageTable,
    segments: Segments,
    /// Those that have still to be let into segments. That changes their whole context, so it waits for one.
    peers: Vec<Arc<dyn Driver>>,
    /// The new pages that growth under way has still to make.
    promised: usize,
    moves: MoveBudget,
}

/// How much of the idle memory is to go back.
enum Goal {
    Keep(usize),
    AtMost(usize),
}

/// The right to call the heap's source, which one thread has at a time.
pub(crate) struct Backing<'a> {
    supply: &'a Supply,
    free_list: &'a SpinLock<FreeList>,
    state: Pass<'a, State>,
    /// The most that the driver would let the heap reserve, if it has refused the request in hand.
    refused_beyond: Option<usize>,
    released: usize,
}

impl<'a> Backing<'a> {
    pub(super) fn new(
        supply: &'a Supply,
        free_list: &'a SpinLock<FreeList>,
        state: Pass<'a, State>,
    ) -> Self {
        Self { supply, free_list, state, refused_beyond: None, released: 0 }
    }

    /// `Ok` if the heap maps pages, or else the reason why it uses segments.
    pub(crate) fn paging(&mut self) -> Result<()> {
        if let Some(settled) = &self.state.paging {
            return settled.clone();
        }
        let supply = self.supply;
        let paging = match supply.mode {
            HeapMode::Segments => Err(Error::Unsupported("segments were asked for")),
            HeapMode::Auto if supply.ceiling() < BASE_PAGE => {
                Err(Error::Unsupported("the limit is less than one page"))
            }
            HeapMode::Auto => supply.source.check_paging(BASE_PAGE),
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

    /// Whether pages may move now just to keep the heap small.
    pub(crate) fn may_move(&mut self) -> bool {
        self.state.moves.try_spend(Instant::now())
    }

    /// Waits until no other thread has paused in the middle of a growth or a trim. Until then some memory
    /// is out of sight.
    pub(crate) fn settle(&mut self) {
        self.state.settle();
    }

    /// Whether the driver has refused memory to the request in hand.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.refused_beyond.is_some()
    }

    /// Whether it is the pool's limit that keeps the request in hand out, and not the machine.
    pub(crate) fn is_at_limit(&self) -> bool {
        self.supply.limit() == Some(self.ceiling())
    }

    /// The most that can be reserved now.
    pub(crate) fn ceiling(&self) -> usize {
        self.supply.ceiling().min(self.refused_beyond.unwrap_or(usize::MAX))
    }

    /// Takes effect only if no more than `bytes` are reserved, and says whether it has.
    pub(crate) fn set_limit(&mut self, bytes: usize) -> bool {
        let fits = self.supply.reserved() + self.state.promised <= bytes;
        fits.then(|| self.supply.set_limit(bytes)).is_some()
    }

    pub(crate) fn reset_peaks(&mut self) {
        self.supply.reset_peaks();
    }

    /// How much this holder has returned to the driver.
    pub(crate) fn released(&self) -> usize {
        self.released
    }

    pub(crate) fn has_segments(&self) -> bool {
        !self.state.segments.is_empty()
    }

    /// How many more bytes can be had with no more than `allowance` reserved.
    pub(crate) fn room(&self, allowance: usize) -> usize {
        self.ceiling().min(allowance).saturating_sub(self.supply.reserved() + self.state.promised)
    }

    /// Makes sure that there are addresses for a block, and says whether pages can back it. If the driver
    /// has no addresses to give, segments must.
    pub(crate) fn ensure_addresses(
        &mut self,
        Wanted { len, area, at, .. }: Wanted,
    ) -> Result<bool> {
        self.state.pages.sweep(self.supply);
        if at.is_some() || !self.is_paged(area.zone) {
            return Ok(at.is_some());
        }
        match self.state.pages.ensure_addresses(self.supply, len, area) {
            Err(error) if error.is_refusal() && !self.state.pages.has_addresses() => {
                self.state.paging = Some(Err(error));
                Ok(false)
            }
            Err(error) if error.is_refusal() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Addresses for a block that may grow to `len` bytes. The heap is paged.
    pub(crate) fn claim(&mut self, len: usize, partition: PartitionId) -> Result<Arc<Claim>> {
        self.state.pages.claim(self.supply, len, partition)
    }

    /// What must pass before pages that have moved away from these addresses leave them.
    pub(crate) fn fences_in(&self, addresses: Range<usize>) -> Vec<Fence> {
        self.state.pages.fences_in(addresses)
    }

    /// Whether the limit and, as far as it says, the driver allow this much more.
    pub(crate) fn has_room_for(&mut self, bytes: usize) -> bool {
        bytes <= self.room(usize::MAX) && !self.is_short_of(bytes)
    }

    fn is_short_of(&mut self, bytes: usize) -> bool {
        let free = (bytes >= WORTH_ASKING).then(|| self.supply.source.shortage(bytes)).flatten();
        free.inspect(|free| self.refused_beyond = Some(self.supply.reserved() + free)).is_some()
    }

    /// The parts that put pages to sleep and wake them.
    pub(super) fn parts(&mut self) -> (&mut PageTable, &Supply, &SpinLock<FreeList>) {
        (&mut self.state.pages, self.supply, self.free_list)
    }

    /// Finds a place among `idle` memory and the holes, moving `movable` pages there as `room` demands.
    /// It makes no driver call.
    pub(crate) fn plan(
        &self,
        idle: &[Extent],
        movable: &[Extent],
        wanted: Wanted,
        room: Room,
    ) -> Option<Plan> {
        self.state.pages.plan(idle, movable, wanted, room, self.supply.page_sizes(wanted))
    }

    /// How much of these idle `runs` is whole pages or whole segments, which could serve any request.
    pub(crate) fn whole_bytes(&self, runs: &[Extent]) -> usize {
        runs.iter().flat_map(|&run| self.whole_parts(run)).map(|part| part.len).sum()
    }

    fn whole_parts(&self, run: Extent) -> Vec<Extent> {
        match is_fixed(run) {
            true => self.state.segments.whole(run).map(|_| run).into_iter().collect(),
            false => self.state.pages.pages_in(run).collect(),
        }
    }

    /// Backs the plan's block and its tail. After an error, or
    /// `None` because the driver ran out of memory, no mapping has changed.
    pub(crate) fn carry_out(&mut self, plan: &Plan, work: DonorsWork) -> Result<Option<()>> {
        let (supply, mut to_make, moves) = (self.supply, plan.new_bytes(), plan.donors().count());
        if self.is_short_of(to_make) {
            return Ok(None);
        }
        let mut mapping = self.state.pages.begin(plan);
        // Each page is mapped, and then each is opened.
        for (step, &(page, donor)) in plan.pages.iter().chain(&plan.pages).enumerate() {
            // What was lent for a move must not be out of its cache when another thread comes in.
            if moves == 0 {
                self.state.promised += to_make;
                self.state.make_way();
                self.state.promised -= to_make;
            }
            let outcome = if step < plan.pages.len() {
                to_make -= if donor.is_none() { page.len } else { 0 };
                self.state.pages.map_next(supply, &mut mapping)
            } else {
                supply.source.open(page.start, page.len)
            };
            if let Err(error) = outcome {
                let had = self.state.pages.undo(supply, mapping);
                // A smaller page may still be there.
                let left = (had + page.len - BASE_PAGE).min(plan.new_bytes().saturating_sub(1));
                return self.unless_refused(Err(error), left);
            }
        }
        self.state.pages.commit(supply, mapping, work);
        self.state.moves.on_mapped(plan.pages.len() - moves, moves);
        Ok(Some(()))
    }

    /// A block in a new segment, if there is room for one. The rest of it goes on the free list.
    pub(crate) fn add_segment(
        &mut self,
        Wanted { len, align, area, .. }: Wanted,
    ) -> Result<Option<Extent>> {
        let (unit, kind) = (self.supply.source.segment_unit(), area.zone.segment());
        let needed = (len + align.saturating_sub(unit.max(GRAIN))).next_multiple_of(unit);
        let size = policy::segment(needed, self.supply.step(), self.supply.reserved());
        let size = self.within_room(size, needed);
        let mut segment = self.new_segment(size, area, kind)?;
        if segment.is_none() && size > needed {
            segment = self.new_segment(needed, area, kind)?;
        }
        let Some(segment) = segment else { return Ok(None) };
        let block = Extent { start: segment.start.next_multiple_of(align), len, ..segment };
        let mut free_list = self.free_list.lock();
        plan::subtract(segment, &[block]).into_iter().for_each(|rest| free_list.put(rest));
        Ok(Some(block))
    }

    /// A segment that the driver knows to be just `bytes` long, if there is room for one.
    pub(crate) fn add_exact_segment(&mut self, bytes: usize, area: Area) -> Result<Option<Extent>> {
        self.new_segment(bytes, area, area.zone.segment())
    }

    /// Puts a new segment of huge pages on the free list, if there is room for one.
    pub(crate) fn add_huge_segment(&mut self, len: usize) -> Result<Option<Extent>> {
        let size = self.within_room(len.next_multiple_of(BASE_PAGE), len);
        let segment =
            self.new_segment(size, Area { partition: 0, zone: Zone::Main }, Segment::Huge)?;
        Ok(segment.inspect(|&segment| self.free_list.lock().put(segment)))
    }

    fn within_room(&self, size: usize, needed: usize) -> usize {
        let unit = self.supply.source.segment_unit().max(GRAIN);
        size.min(self.room(usize::MAX) / unit * unit).max(needed)
    }

    fn new_segment(&mut self, bytes: usize, area: Area, kind: Segment) -> Result<Option<Extent>> {
        if bytes.next_multiple_of(GRAIN) > self.room(usize::MAX) {
            return Ok(None);
        }
        self.open_segments()?;
        let outcome = self.state.segments.add(self.supply, bytes, area, kind);
        self.unless_refused(outcome, bytes - 1)
    }

    /// Running out of memory is pressure, and anything else an error. The driver had at most `left` bytes.
    pub(super) fn unless_refused<T>(
        &mut self,
        outcome: Result<T>,
        left: usize,
    ) -> Result<Option<T>> {
        if outcome.as_ref().is_err_and(Error::is_refusal) {
            self.refused_beyond = Some(self.supply.reserved() + left);
            return Ok(None);
        }
        outcome.map(Some)
    }

    /// Returns the segments on the free list to the driver. It keeps the huge ones, which the program asked for.
    pub(crate) fn release_segments(&mut self) -> Result<()> {
        self.release_where(Goal::Keep(0), |kind| kind.is_some_and(|kind| kind != Segment::Huge))
    }

    /// Returns to the driver every whole page and segment on the free list.
    pub(crate) fn release_idle(&mut self) -> Result<()> {
        self.release_where(Goal::Keep(0), |_| true)
    }

    /// The same, until no more than `target` is reserved. It keeps huge segments: to unregister one
    /// stalls the GPU.
    pub(crate) fn trim_to(&mut self, target: usize) -> Result<()> {
        self.release_where(Goal::Keep(target), |kind| kind != Some(Segment::Huge))
    }

    /// The same for no more than `bytes`.
    pub(crate) fn trim_by(&mut self, bytes: usize) -> Result<()> {
        self.release_where(Goal::AtMost(bytes), |kind| kind != Some(Segment::Huge))
    }

    /// The shortest runs go first, and each from its end, so that what stays is in one piece. It goes on
    /// after a failure, and reports the first.
    fn release_where(
        &mut self,
        goal: Goal,
        may_go: impl Fn(Option<Segment>) -> bool,
    ) -> Result<()> {
        let (supply, before) = (self.supply, self.supply.reserved());
        self.state.pages.sweep(supply);
        self.released += before - supply.reserved();
        let mut free_list = self.free_list.lock();
        let (mut runs, mut going) = (free_list.drain(0), Vec::new());
        let (mut surplus, may_exceed) = match goal {
            Goal::Keep(target) => (supply.reserved().saturating_sub(target), true),
            Goal::AtMost(bytes) => (bytes, false),
        };
        // A segment goes whole, so the longest that does not exceed the surplus is the best start.
        runs.sort_unstable_by_key(|&run| match is_fixed(run) && run.len <= surplus {
            true => (0, usize::MAX - run.len),
            false => (1, run.len),
        });
        for run in runs {
            let mut parts = self.whole_parts(run);
            let mut end = parts.len();
            let kind = if is_fixed(run) { self.state.segments.whole(run) } else { None };
            while end > 0
                && surplus > 0
                && (may_exceed || parts[end - 1].len <= surplus)
                && may_go(kind)
            {
                end -= 1;
                surplus = surplus.saturating_sub(parts[end].len);
            }
            let parts = parts.split_off(end);
            plan::subtract(run, &parts).into_iter().for_each(|rest| free_list.put(rest));
            going.push(parts);
        }
        drop(free_list);
        let outcome = going.iter().map(|parts| self.release(parts)).fold(Ok(()), Result::and);
        self.state.pages.free_unclaimed(supply);
        outcome
    }

    /// Once the driver would not unmap one of these, the rest stay too, and are still good memory.
    fn release(&mut self, parts: &[Extent]) -> Result<()> {
        let mut outcome = Ok(());
        for (place, &part) in parts.iter().enumerate() {
            self.state.make_way();
            let (supply, State { pages, segments, .. }) = (self.supply, &mut *self.state);
            let keep =
                |_: &Error| parts[place..].iter().for_each(|&it| self.free_list.lock().put(it));
            let before = supply.reserved();
            if is_fixed(part) {
                segments.release(supply, part).inspect_err(keep)?;
            } else {
                let page = pages.unmap(supply, part).inspect_err(keep)?;
                outcome = outcome.and(pages.release(supply, page, part.len));
            }
            self.released += before - supply.reserved();
        }
        outcome
    }

    /// Lets another device use the heap's memory, now and later.
    pub(crate) fn add_peer(&mut self, peer: Arc<dyn Driver>) -> Result<()> {
        self.open_pages_to(&*peer)?;
        self.state.peers.push(peer);
        if self.has_segments() || self.paging().is_err() { self.open_segments() } else { Ok(()) }
    }

    /// The same for its pages alone.
    pub(crate) fn open_pages_to(&mut self, peer: &dyn Driver) -> Result<()> {
        self.settle();
        if self.paging().is_err() {
            return Ok(());
        }
        let source = &self.supply.source;
        source.add_peer(peer, true)?;
        // A grant that is refused, and stayed on the list, would fail every later mapping.
        let trial = source.check_paging(BASE_PAGE);
        let trial = trial.or_else(|error| if error.is_refusal() { Ok(()) } else { Err(error) });
        let granted = trial.and_then(|()| self.state.pages.reopen(self.supply));
        granted.inspect_err(|_| source.remove_peer(peer))
    }

    /// A peer that the driver refuses fails one call, and is forgotten.
    fn open_segments(&mut self) -> Result<()> {
        while let Some(peer) = self.state.peers.pop() {
            self.supply.source.add_peer(&*peer, false)?;
        }
        Ok(())
    }

    pub(crate) fn close(&mut self) {
        self.state.pages.close(self.supply);
    }

    /// The runs of addresses that have memory behind them, in order.
    pub(crate) fn runs(&self) -> Vec<Extent> {
        plan::coalesce(self.state.pages.mapped().chain(self.state.segments.extents()).collect())
    }

    /// Panics unless the books are right, and each usable byte is just once in `cached` or the free list.
    pub(crate) fn validate(&self, mut cached: Vec<Extent>) {
        let [mut usable, asleep] = self.state.pages.validate();
        usable.extend(self.state.segments.extents());
        let bytes: usize = usable.iter().map(|extent| extent.len).sum();
        assert_eq!(bytes + self.supply.stuck(), self.supply.reserved());
        let free_list = self.free_list.lock();
        cached.extend(free_list.extents(0).chain(free_list.all_asleep()));
        usable.extend(asleep);
        assert_eq!(plan::coalesce(cached), plan::coalesce(usable), "memory is lost, or held twice");
    }
}
