//! What a request does when its lane has nothing that fits. It stops at the first rung that works.
//!
//! 1. The lane's own pending blocks, where their waits are over.
//! 2. The heap's stock.
//! 3. The completed memory of lanes that are not at work.
//! 4. New pages, or a new segment.
//!
//! If the limit or the driver allows no more, the request is under *pressure*.
//!
//! 5. The completed memory of all lanes, moving idle pages if it is not in one piece.
//! 6. Memory that other streams have freed but may still be using, after a wait on the GPU.
//! 7. Giving idle segments back, to make room for one of the right size.
//! 8. Waiting for more to be freed, if the pool has a timeout and that could help.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::assemble::{Grant, Reach};
use super::lane::Lane;
use super::{Order, SMALL, Store};
use crate::backend::about_to_poll;
use crate::error::{Error, OutOfMemory, Result};
use crate::heap::Backing;
use crate::order::{CLEAN, Need};
use crate::process::thread_id;
use crate::range::{Extent, GRAIN, Placed};
use crate::residency::Residency;
use crate::sync::Backoff;

/// A lane takes memory for small blocks in spans of an eighth of what it has live, within these.
const SPAN: (usize, usize) = (64 << 10, 1 << 20);
/// A segment cannot move, so a request that needs one back gives its work this long to finish.
const SEGMENT_GRACE: Duration = Duration::from_secs(1);
/// How far beyond the most that it has needed the pinned heap grows before it moves pages.
const PINNED_SLACK_PERCENT: usize = 15;

/// The bytes that keep a request out.
struct InTheWay {
    /// Those that nobody will free while this thread waits.
    own: usize,
    /// Those that the end of all queued work would not free.
    all: usize,
    /// Those that it would.
    pending: usize,
}

impl Store {
    pub(super) fn refill(&self, lane: &Lane, order: &Order) -> Result<Placed> {
        let mut state = lane.lock();
        state.is_shared = state.live > 0 && (state.is_shared || state.user != thread_id());
        (state.user, state.missing) = (thread_id(), state.missing + 1);
        drop(state);
        let placed = self.climb(lane, order);
        lane.lock().missing -= 1;
        placed
    }

    fn climb(&self, lane: &Lane, order: &Order) -> Result<Placed> {
        if order.len > self.heap.ceiling() {
            return Err(self.out_of_memory(order, self.heap.limit.is_some_and(|l| order.len > l)));
        }
        let mut backoff = Backoff::new(self.waiting.timeout);
        let mut grace = None;
        let mut waiting = false;
        loop {
            let _polling = waiting.then(about_to_poll);
            lane.settle(Need::AvoidGrowth);
            if let Some(placed) = self.reuse(lane, order) {
                return Ok(placed);
            }
            let mut backing = self.heap.backing();
            if let Some(placed) = self.reclaim_spare(&backing, lane, || self.reuse(lane, order)) {
                return Ok(placed);
            }
            let (grant, busy) = match self.expand(&mut backing, lane, order)? {
                Some(grant) => (Some(grant), false),
                None => self.under_pressure(&mut backing, lane, order)?,
            };
            if let Some((extent, stamp)) = grant {
                return Ok(lane.lock().adopt(extent, stamp, order, &self.shared));
            }

            let at_limit = backing.is_at_limit();
            let ceiling =
                if backing.exhausted { self.heap.reserved() } else { self.heap.ceiling() };
            let for_segments = if backing.has_segments() { SEGMENT_GRACE } else { Duration::ZERO };
            drop(backing);
            let grace =
                grace.get_or_insert_with(|| Backoff::new(self.waiting.grace.max(for_segments)));
            let InTheWay { own, all, .. } = self.in_the_way(lane);
            let (first, paused) = (!waiting, Instant::now());
            waiting = order.len + own <= ceiling && backoff.pause()
                || busy && order.len + all <= ceiling && grace.pause();
            if !waiting {
                return Err(self.out_of_memory(order, at_limit));
            }
            self.shared.counters.note_wait(first, paused.elapsed());
        }
    }

    /// For a request that can do without: it takes completed memory or grows, and goes no further.
    pub(super) fn refill_without_pressure(&self, lane: &Lane, order: &Order) -> Option<Placed> {
        lane.settle(Need::AvoidGrowth);
        self.reuse(lane, order).or_else(|| {
            let mut backing = self.heap.backing();
            self.reclaim_spare(&backing, lane, || self.reuse(lane, order)).or_else(|| {
                let (extent, stamp) =
                    self.grow(&mut backing, lane, order.len, order, Reach::Edges).ok()??;
                Some(lane.lock().adopt(extent, stamp, order, &self.shared))
            })
        })
    }

    /// Rungs 1 and 2, which make no slow call and wait for none.
    fn reuse(&self, lane: &Lane, order: &Order) -> Option<Placed> {
        let mut state = lane.lock();
        state.shelf.flush();
        if let Some(placed) = state.allocate(order, &self.shared) {
            return Some(placed);
        }
        drop(state);
        let span = self.span(lane, order);
        // A planner holds the stock while it has this lane's ranges on loan.
        let mut stock = self.heap.stock.lock();
        let mut state = lane.lock();
        state.allocate(order, &self.shared).or_else(|| {
            let extent = [span, order.len]
                .into_iter()
                .find_map(|len| stock.take(len, order.align, order.zone))?;
            let ranges = state.shelf.zone(order.zone);
            // Placed at the extent's own start, the block would cut the top off.
            if ranges.extends_top(extent) {
                ranges.insert(extent, CLEAN);
                return state.allocate(order, &self.shared);
            }
            Some(state.adopt(extent, CLEAN, order, &self.shared))
        })
    }

    fn span(&self, lane: &Lane, order: &Order) -> usize {
        if order.len >= SMALL {
            return order.len;
        }
        (lane.lock().live / 8).clamp(SPAN.0, SPAN.1).next_multiple_of(GRAIN).max(order.len)
    }

    /// Rung 4. Pinned memory is scarce, and to move a page costs a quarter of pinning a new one. So a
    /// large pinned block that would take the heap far beyond the most that it has needed moves pages.
    fn expand(&self, backing: &mut Backing, lane: &Lane, order: &Order) -> Result<Option<Grant>> {
        let page = self.heap.page;
        if self.shared.residency == Residency::Pinned
            && order.len >= page
            && backing.is_paged(order.zone)
        {
            let InTheWay { all, pending, .. } = self.in_the_way(lane);
            let most =
                backing.note_demand((all + pending + order.len).max(self.shared.totals.peak()));
            backing.allowance = most + most / 100 * PINNED_SLACK_PERCENT + page;
            let grant = self.grow(backing, lane, order.len, order, Reach::Own);
            backing.allowance = usize::MAX;
            if !matches!(grant, Ok(None)) {
                return grant;
            }
        }
        self.grow(backing, lane, self.span(lane, order), order, Reach::Edges)
    }

    /// Rungs 5 to 7. Also returns whether some memory is waiting for queued work or a graph.
    fn under_pressure(
        &self,
        backing: &mut Backing,
        lane: &Lane,
        order: &Order,
    ) -> Result<(Option<Grant>, bool)> {
        let busy = self.catch_up_all(backing, lane);
        if order.len + self.in_the_way(lane).all > self.heap.ceiling() {
            return Ok((None, busy));
        }
        let grant = self.squeeze(backing, lane, order)?;
        if grant.is_some() || !backing.has_segments() && backing.is_paged(order.zone) {
            return Ok((grant, busy));
        }
        let busy = self.reclaim_all(backing).unwrap_or(false);
        backing.release_idle()?;
        Ok((self.grow(backing, lane, order.len, order, Reach::Everyone)?, busy))
    }

    /// Rungs 5 and 6.
    fn squeeze(&self, backing: &mut Backing, lane: &Lane, order: &Order) -> Result<Option<Grant>> {
        for reach in [Reach::Own, Reach::Completed, Reach::Everyone] {
            // The first try may be the one to learn that the driver has run out.
            let was_exhausted = backing.exhausted;
            let mut grant = self.grow(backing, lane, order.len, order, reach)?;
            if grant.is_none() && backing.exhausted != was_exhausted {
                grant = self.grow(backing, lane, order.len, order, reach)?;
            }
            if grant.is_some() {
                return Ok(grant);
            }
        }
        Ok(None)
    }

    /// Gets memory as a request would, and leaves it in stock.
    pub(super) fn stock_up(
        &self,
        lane: &Lane,
        order: &Order,
        touch: impl FnOnce(Extent),
    ) -> Result<()> {
        let name_request = |error: Error| error.for_request_of(order.label.requested);
        let order = Order { label: super::Label { requested: 0, ..order.label }, ..*order };
        let Placed { id, stamp, .. } = self.refill(lane, &order).map_err(name_request)?;
        let claim = super::shelf::Claim { zone: order.zone, id };
        let extent = lane.lock().count_out(&claim, &self.shared);
        touch(extent);
        lane.lock().shelf.merge(claim, stamp);
        self.heap.stock.lock().prepaid = true;
        let _backing = self.heap.backing();
        self.reclaim(lane, 0, Need::AvoidGrowth).map(drop)
    }

    /// If there is no room for the segment, idle memory makes way.
    pub(super) fn stock_up_huge(&self, order: &Order) -> Result<()> {
        let mut backing = self.heap.backing();
        if !backing.add_huge_segment(order.len)? {
            if order.len <= self.heap.ceiling() {
                self.reclaim_all(&backing)?;
                backing.trim()?;
            }
            if !backing.add_huge_segment(order.len)? {
                return Err(self.out_of_memory(order, backing.is_at_limit()));
            }
        }
        self.heap.stock.lock().prepaid = true;
        Ok(())
    }

    fn in_the_way(&self, asking: &Lane) -> InTheWay {
        let mut bytes = InTheWay { own: self.heap.stuck(), all: self.heap.stuck(), pending: 0 };
        for lane in self.lanes.iter() {
            let state = lane.lock();
            let (live, lost) = (state.live + state.padding, state.pending.quarantined_bytes());
            let in_graph = state.is_held_by_graph() && !std::ptr::eq(lane, asking);
            bytes.own +=
                lost + if state.user == thread_id() && !state.is_shared { live } else { 0 };
            bytes.all += lost + live + if in_graph { state.shelf.idle_bytes() } else { 0 };
            bytes.pending += state.pending.bytes() - lost;
        }
        bytes
    }

    pub(super) fn out_of_memory(&self, order: &Order, at_limit: bool) -> Error {
        let requested_bytes =
            if order.label.requested > 0 { order.label.requested } else { order.len };
        let (residency, usage, holders) =
            (self.shared.residency, self.tally(), self.biggest_holders());
        Error::OutOfMemory(Box::new(OutOfMemory {
            residency,
            requested_bytes,
            usage,
            at_limit,
            holders,
        }))
    }
}
