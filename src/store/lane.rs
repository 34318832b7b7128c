//! The memory of one stream, capture or thread, and the books on it.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::class::block_len;
use super::pending::{Parked, Pending, Ticket};
use super::shelf::{Claim, Label, Role, Shelf};
use super::{Gauge, Order, RawBlock, Shared, Store};
use crate::backend::StreamKey;
use crate::heap::Zone;
use crate::order::{Milestone, Need, Timeline, Wait};
use crate::range::{Extent, Placed};
use crate::stats::Usage;
use crate::sync::{SpinGuard, SpinLock};

/// Whom a lane serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key(StreamKey, u64);

impl Default for Key {
    fn default() -> Self {
        Self::VACANT
    }
}

impl Key {
    const VACANT: Self = Self([u64::MAX; 2], 0);

    #[inline]
    pub(super) fn new(stream: StreamKey, capture: Option<u64>) -> Self {
        Self(stream, capture.map_or(0, |id| id + 1))
    }

    /// Never 0.
    #[inline]
    pub(super) fn hash(self) -> u64 {
        let mixed = self.0[0] ^ self.0[1].rotate_left(20) ^ self.1.rotate_left(40);
        mixed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1
    }
}

/// Aligned so that no two lanes share a cache line, or a pair that the CPU fetches together.
#[repr(align(128))]
pub(super) struct Lane {
    pub shared: Arc<Shared>,
    state: SpinLock<State>,
}

/// `held = live + padding + pending + idle`, where `held` is all that the shelf has ranges for.
/// What the fast path touches comes first, in the cache lines beside the lock.
#[derive(Default)]
#[repr(C)]
pub(super) struct State {
    key: Key,
    /// `None` for a thread's lane. It changes only while `leases` is 0.
    pub timeline: Option<Arc<Timeline>>,
    /// How many leases point here, empty ones included.
    pub leases: usize,
    pub live: usize,
    pub padding: usize,
    pub total_requested: u64,
    gauge: Gauge,
    /// Set when the store's owner is gone, for the last lease to drop.
    pub keep_alive: Option<Arc<Store>>,
    pub shelf: Shelf,
    /// The thread that last missed here.
    pub user: u64,
    /// Whether other threads had blocks here then.
    pub is_shared: bool,
    /// How many requests are missing here now.
    pub missing: usize,
    /// `total_requested`, when another lane last looked for spare memory here.
    pub last_seen: u64,
    /// How much of `total_requested` was for the lane's earlier streams.
    pub requested_before: u64,
    pub pending: Pending,
}

/// A free range that was taken off a lane.
#[derive(Clone, Copy)]
pub(super) struct Idle {
    pub extent: Extent,
    pub stamp: u64,
    pub zone: Zone,
}

impl Lane {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { state: SpinLock::default(), shared }
    }

    #[inline]
    pub(super) fn lock(&self) -> SpinGuard<'_, State> {
        self.state.lock()
    }

    /// The fast path.
    #[inline(always)]
    pub(super) fn allocate(&self, key: Key, order: &Order) -> Option<RawBlock> {
        let mut state = self.lock();
        if state.key != key || order.len == 0 {
            return None;
        }
        let placed = state.allocate(order, &self.shared)?;
        let mut lease = RawBlock::empty(self, &mut state, order);
        lease.fill(placed, order);
        Some(lease)
    }

    /// An empty lease, if this is the lane for `key`.
    pub(super) fn join(&self, key: Key, order: &Order) -> Option<RawBlock> {
        let mut state = self.lock();
        (state.key == key).then(|| RawBlock::empty(self, &mut state, order))
    }

    /// Puts a vacant lane to use.
    pub(super) fn bind(
        &self,
        key: Key,
        timeline: Option<Arc<Timeline>>,
        order: &Order,
    ) -> RawBlock {
        let mut state = self.lock();
        state.shelf = Shelf::new(timeline.is_some());
        (state.key, state.timeline) = (key, timeline);
        state.requested_before = state.total_requested;
        RawBlock::empty(self, &mut state, order)
    }

    /// Makes the lane vacant, if it has nothing left, and returns its old state.
    pub(super) fn vacate(&self) -> Option<State> {
        let mut state = self.lock();
        let busy = state.leases > 0 || state.shelf.idle_bytes() + state.pending.bytes() > 0;
        if busy || state.key == Key::VACANT {
            return None;
        }
        state.gauge.publish(0, &self.shared.totals);
        // A poll that is under way may hold a ticket, which must not come to mean another block.
        let pending = std::mem::take(&mut state.pending);
        let fresh = State { total_requested: state.total_requested, pending, ..State::default() };
        Some(std::mem::replace(&mut *state, fresh))
    }

    /// Frees the pending blocks whose waits are over. Under pressure it asks about each, and
    /// otherwise only until one of each queue is still busy.
    pub(super) fn settle(&self, need: Need) {
        let mut requeued = Vec::new();
        let mut cursor = Some((0, 0));
        // The last queue whose stream's place has been found.
        let mut scouted = None;
        while let Some((ticket, waits)) = cursor.and_then(|from| self.lock().pending.peek(from)) {
            let was_unfenced = waits.iter().any(|wait| matches!(wait, Wait::Stream(_)));
            let before = waits.len();
            let waits: Vec<Wait> = waits.into_iter().filter_map(|w| w.poll(need)).collect();
            let (queue, place) = ticket;
            let stuck = waits.first().is_some_and(|wait| wait.queue() == queue);
            cursor = if stuck && need == Need::AvoidGrowth {
                queue.checked_add(1).map(|next| (next, 0))
            } else {
                Some((queue, place + 1))
            };
            let lost = waits.iter().any(|wait| matches!(wait, Wait::Forever));
            if waits.is_empty() {
                self.release_run(ticket);
                if scouted != Some(queue) {
                    let ahead = self.lock().pending.milestones_after(ticket);
                    let unreached = Milestone::scout(&ahead);
                    scouted = (unreached > 0).then_some(queue);
                }
            } else if waits.len() < before || was_unfenced || lost {
                requeued.push((ticket, waits));
            }
        }
        // After the pass, so that it meets no block twice.
        for (ticket, mut waits) in requeued {
            let mut state = self.lock();
            if let Some(mut block) = state.pending.take(ticket) {
                std::mem::swap(&mut block.waits, &mut waits);
                let refused = state.pending.push(block);
                drop(state);
                drop(refused);
            }
        }
    }

    fn release_run(&self, ticket: Ticket) {
        let mut state = self.lock();
        let run = state.pending.take_run(ticket);
        let release = |Parked { claim, stamp, waits, .. }| {
            state.shelf.merge(claim, stamp);
            waits
        };
        let waits: Vec<_> = run.into_iter().map(release).collect();
        // To drop a fence can call the driver.
        drop(state);
        drop(waits);
    }

    pub(super) fn tally(&self, usage: &mut Usage) {
        let state = self.lock();
        usage.live_bytes += state.live;
        usage.padding_bytes += state.padding;
        usage.pending_bytes += state.pending.bytes();
        usage.total_requested_bytes += state.total_requested;
        if state.is_held_by_graph() {
            usage.pending_bytes += state.shelf.idle_bytes();
        } else {
            usage.cached_bytes += state.shelf.idle_bytes();
        }
    }

    /// The `wanted` live blocks, each with its stream's handle.
    pub(super) fn live(
        &self,
        wanted: impl Fn(Extent) -> bool,
    ) -> Vec<(Extent, Label, Option<usize>)> {
        let state = self.lock();
        let handle = state.timeline.as_ref().map(|timeline| timeline.stream.raw.handle);
        let live = state.shelf.live().filter(|&(extent, _)| wanted(extent));
        live.map(|(extent, &label)| (extent, label, handle)).collect()
    }
}

impl State {
    #[inline(always)]
    pub(super) fn allocate(&mut self, order: &Order, shared: &Shared) -> Option<Placed> {
        let placed = self.shelf.allocate(order)?;
        self.count_in(order, shared);
        Some(placed)
    }

    /// Takes in new memory, at whose start the ordered block then lies.
    pub(super) fn adopt(
        &mut self,
        extent: Extent,
        stamp: u64,
        order: &Order,
        shared: &Shared,
    ) -> Placed {
        let ranges = self.shelf.zone(order.zone);
        let block = Extent { len: order.len, ..extent };
        let id = ranges.insert_used(block, Role::Live(order.label));
        if let Some(rest) = extent.with_bounds(block.end(), extent.end()) {
            ranges.insert(rest, stamp);
        }
        self.count_in(order, shared);
        self.gauge.publish(self.live, &shared.totals);
        Placed { id, start: block.start, stamp }
    }

    #[inline(always)]
    fn count_in(&mut self, order: &Order, shared: &Shared) {
        self.live += order.label.requested;
        self.padding += order.len - order.label.requested;
        self.total_requested = self.total_requested.wrapping_add(order.label.requested as u64);
        self.gauge.rose_to(self.live, &shared.totals);
    }

    /// Frees a block whose length is the usual one for `requested`.
    #[inline(always)]
    pub(super) fn free(&mut self, claim: Claim, requested: usize, stamp: u64, shared: &Shared) {
        self.shelf.free(claim, requested, stamp);
        self.discount(requested, block_len(requested), shared);
    }

    /// Ends any block's life, and returns its extent. The caller frees its range.
    pub(super) fn count_out(&mut self, claim: &Claim, shared: &Shared) -> Extent {
        let (extent, requested) = self.shelf.unlabel(claim);
        self.discount(requested, extent.len, shared);
        extent
    }

    #[inline(always)]
    fn discount(&mut self, requested: usize, len: usize, shared: &Shared) {
        self.live -= requested;
        self.padding -= len - requested;
        self.gauge.fell_to(self.live, &shared.totals);
    }

    pub(super) fn key(&self) -> Key {
        self.key
    }

    pub(super) fn is_held_by_graph(&self) -> bool {
        self.timeline.as_ref().is_some_and(|timeline| timeline.is_held_by_graph())
    }

    /// The highest stamp and the total length of the free ranges of about `min_len` or more.
    pub(super) fn survey(&mut self, min_len: usize) -> Option<(u64, usize)> {
        self.shelf.flush();
        let free = Zone::ALL.into_iter().flat_map(|zone| self.shelf.free_ranges(zone, min_len));
        free.map(|(extent, stamp)| (stamp, extent.len)).reduce(|a, b| (a.0.max(b.0), a.1 + b.1))
    }

    /// Takes off the free ranges of about `min_len` or more whose stamps are at most `up_to`.
    pub(super) fn drain(&mut self, min_len: usize, up_to: u64) -> Vec<Idle> {
        self.shelf.flush();
        let of_zone =
            |zone| tagged(self.shelf.zone(zone).drain(min_len, |stamp| stamp <= up_to), zone);
        Zone::ALL.into_iter().flat_map(of_zone).collect()
    }

    /// Takes off the free ranges of one zone that other memory could extend, as far as stamp `up_to`.
    pub(super) fn drain_edges(&mut self, zone: Zone, up_to: u64) -> Vec<Idle> {
        tagged(self.shelf.zone(zone).drain_edges(|stamp| stamp <= up_to), zone).collect()
    }

    pub(super) fn put_back(&mut self, idle: Idle) {
        self.shelf.zone(idle.zone).insert(idle.extent, idle.stamp);
    }
}

fn tagged(ranges: Vec<(Extent, u64)>, zone: Zone) -> impl Iterator<Item = Idle> {
    ranges.into_iter().map(move |(extent, stamp)| Idle { extent, stamp, zone })
}
