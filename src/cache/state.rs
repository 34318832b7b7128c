//! What a cache's lock protects, and the events that change it.

use std::any::Any;
use std::sync::Arc;

use super::blocks::{BlockId, BlockInfo, BlockSpec, Blocks, IdleRange};
use super::peak::{PeakTotals, PeakTracker};
use super::pending::{FreedBlock, Pending, PendingBlock, Ticket};
use super::size_class::block_len;
use crate::backend::StreamKey;
use crate::heap::Zone;
use crate::order::{CLEAN, Timeline, Wait};
use crate::policy::{Candidate, Obstacles, Unfenced};
use crate::range::{Extent, Placed};
use crate::stats::Usage;
use crate::thread::ThreadId;

/// Whom a cache serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key(StreamKey, u64);

impl Key {
    pub(crate) const VACANT: Self = Self([u64::MAX; 2], 0);

    #[inline]
    pub(crate) fn new(stream: StreamKey, capture: Option<u64>) -> Self {
        Self(stream, capture.map_or(0, |id| id + 1))
    }

    /// Never 0.
    #[inline]
    pub(super) fn hash(self) -> u64 {
        let mixed = self.0[0] ^ self.0[1].rotate_left(20) ^ self.1.rotate_left(40);
        mixed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1
    }
}

/// Whatever must last as long as a cache has handles.
pub(crate) type KeepAlive = Box<dyn Any + Send>;

/// The ranges in `blocks` add up to `live + padding + pending + withheld + idle`: see
/// [`validate`](Self::validate). What the fast path touches comes first, beside the lock.
#[repr(C)]
pub(crate) struct CacheState {
    key: Key,
    /// It changes only while `handles` is 0.
    timeline: Option<Arc<Timeline>>,
    /// How many blocks point here, empty ones included.
    handles: usize,
    counts: Counts,
    keep_alive: Option<KeepAlive>,
    blocks: Blocks,
    activity: Activity,
    pending: Pending,
    withheld_bytes: usize,
}

struct Counts {
    live: usize,
    padding: usize,
    total_requested: u64,
    peak: PeakTracker,
}

/// Who uses the cache, as far as slow paths have seen.
#[derive(Default)]
struct Activity {
    /// The thread that last missed here.
    user: Option<ThreadId>,
    /// Whether other threads had blocks here then.
    is_shared: bool,
    /// How many requests are missing here now.
    misses: usize,
    /// `total_requested`, when another cache last looked for spare memory here.
    last_seen: u64,
    /// How much of `total_requested` was for the cache's earlier streams.
    requested_before: u64,
}

/// What a cache seems not to need.
#[derive(Clone, Copy)]
pub(crate) struct Spare {
    /// In ranges of about `min_len` or more, and pending.
    pub bytes: usize,
    pub min_len: usize,
    pub user: Option<ThreadId>,
    pub total_requested: u64,
}

impl Counts {
    #[inline(always)]
    fn on_allocate(&mut self, requested: usize, len: usize) {
        self.live += requested;
        self.padding += len - requested;
        self.total_requested = self.total_requested.wrapping_add(requested as u64);
        self.peak.on_rise(self.live);
    }

    #[inline(always)]
    fn on_free(&mut self, requested: usize, len: usize) {
        self.live -= requested;
        self.padding -= len - requested;
        self.peak.on_fall(self.live);
    }
}

/// Its owner and its handles.
impl CacheState {
    pub(super) fn vacant(totals: Arc<PeakTotals>) -> Self {
        let peak = PeakTracker::new(totals);
        Self {
            key: Key::VACANT,
            timeline: None,
            handles: 0,
            counts: Counts { live: 0, padding: 0, total_requested: 0, peak },
            keep_alive: None,
            blocks: Blocks::default(),
            activity: Activity::default(),
            pending: Pending::default(),
            withheld_bytes: 0,
        }
    }

    pub(super) fn bind(&mut self, key: Key, timeline: Option<Arc<Timeline>>) {
        self.key = key;
        self.blocks = if timeline.is_some() { Blocks::for_device() } else { Blocks::default() };
        self.timeline = timeline;
        self.activity =
            Activity { requested_before: self.counts.total_requested, ..Activity::default() };
    }

    /// Whether the cache is bound, and has nothing left.
    pub(super) fn is_spent(&self) -> bool {
        self.key != Key::VACANT && self.handles == 0 && self.unused_bytes() == 0
    }

    /// `pending` stays, since a poll that is under way may hold a ticket, which must not come to mean
    /// another block.
    pub(super) fn vacate(&mut self) -> Option<Arc<Timeline>> {
        self.key = Key::VACANT;
        self.blocks = Blocks::default();
        self.counts.peak.publish(0);
        self.timeline.take()
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> Key {
        self.key
    }

    #[inline(always)]
    pub(crate) fn timeline(&self) -> Option<&Arc<Timeline>> {
        self.timeline.as_ref()
    }

    pub(crate) fn is_held_by_graph(&self) -> bool {
        self.timeline.as_ref().is_some_and(|timeline| timeline.is_held_by_graph())
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.timeline.as_ref().is_some_and(|timeline| timeline.is_wanted())
    }

    #[inline(always)]
    pub(crate) fn on_handle_made(&mut self) {
        self.handles += 1;
    }

    /// The last handle gets what was kept alive for it, to drop outside the lock.
    #[inline(always)]
    pub(crate) fn on_handle_dropped(&mut self) -> Option<KeepAlive> {
        self.handles -= 1;
        if self.keep_alive.is_some() && self.handles == 0 { self.keep_alive.take() } else { None }
    }

    pub(crate) fn on_store_closed(&mut self, keep_alive: impl FnOnce() -> KeepAlive) {
        self.keep_alive = (self.handles > 0).then(keep_alive);
    }
}

/// The life of a block. Waits that are returned are no longer wanted: drop them outside the lock.
impl CacheState {
    #[inline(always)]
    pub(crate) fn allocate(&mut self, spec: &BlockSpec) -> Option<Placed> {
        let placed = self.blocks.allocate(spec)?;
        self.counts.on_allocate(spec.info.requested, spec.len);
        Some(placed)
    }

    pub(crate) fn merge_and_allocate(&mut self, spec: &BlockSpec) -> Option<Placed> {
        self.blocks.merge_stacks();
        self.allocate(spec)
    }

    /// Takes in new memory, and allocates the block at its start.
    pub(crate) fn adopt(&mut self, extent: Extent, stamp: u64, spec: &BlockSpec) -> Placed {
        let placed = self.blocks.adopt(extent, stamp, spec);
        self.counts.on_allocate(spec.info.requested, spec.len);
        self.counts.peak.publish(self.counts.live);
        placed
    }

    /// The same for memory of the free list. Where that continues the cache's top range, a block at
    /// its start would cut the top off, so the two are joined first.
    pub(crate) fn adopt_clean(&mut self, extent: Extent, spec: &BlockSpec) -> Option<Placed> {
        if !self.blocks.extends_top(spec.zone, extent) {
            return Some(self.adopt(extent, CLEAN, spec));
        }
        self.put_back(IdleRange { extent, stamp: CLEAN, zone: spec.zone });
        self.allocate(spec)
    }

    /// Frees a block that waits for nothing, and whose length is the usual one for `requested`.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: BlockId, requested: usize, stamp: u64) {
        self.blocks.free(id, requested, stamp);
        self.counts.on_free(requested, block_len(requested));
    }

    /// Frees any block.
    pub(crate) fn free_after_waits(&mut self, freed: FreedBlock) -> Vec<Wait> {
        let (extent, requested) = self.blocks.end_life(&freed.id);
        if freed.waits.is_empty() && extent.len == block_len(requested) {
            self.free(freed.id, requested, freed.stamp);
            return Vec::new();
        }
        self.counts.on_free(requested, extent.len);
        self.merge_or_queue(freed.at(extent))
    }

    /// Ends a block's life, and leaves its range with the caller. Meanwhile it counts as pending.
    pub(crate) fn withhold(&mut self, freed: FreedBlock) -> PendingBlock {
        let (extent, requested) = self.blocks.end_life(&freed.id);
        self.counts.on_free(requested, extent.len);
        self.withheld_bytes += extent.len;
        freed.at(extent)
    }

    pub(super) fn release(&mut self, block: PendingBlock) -> Vec<Wait> {
        self.withheld_bytes -= block.extent.len;
        self.merge_or_queue(block)
    }

    fn merge_or_queue(&mut self, block: PendingBlock) -> Vec<Wait> {
        if !block.waits.is_empty() {
            return self.pending.push(block);
        }
        self.blocks.merge(block.id, block.stamp);
        Vec::new()
    }

    pub(super) fn pending(&self) -> &Pending {
        &self.pending
    }

    pub(super) fn on_waits_over(&mut self, ticket: Ticket) -> Vec<Vec<Wait>> {
        let merge = |block: PendingBlock| {
            self.blocks.merge(block.id, block.stamp);
            block.waits
        };
        self.pending.take_run(ticket).into_iter().map(merge).collect()
    }

    pub(super) fn on_waits_changed(&mut self, ticket: Ticket, mut waits: Vec<Wait>) -> Vec<Wait> {
        if let Some(mut block) = self.pending.take(ticket) {
            std::mem::swap(&mut block.waits, &mut waits);
            waits.extend(self.pending.push(block));
        }
        waits
    }

    /// Returns whether it is the block's first.
    pub(crate) fn on_transfer(&mut self, id: &BlockId) -> bool {
        self.blocks.get(id).is_some_and(|(_, info)| !std::mem::replace(&mut info.transferred, true))
    }
}

/// Misses, and the memory that others take.
impl CacheState {
    pub(crate) fn on_miss_begun(&mut self) {
        let Activity { user, is_shared, misses, .. } = &mut self.activity;
        *is_shared = self.counts.live > 0 && (*is_shared || *user != Some(ThreadId::current()));
        *user = Some(ThreadId::current());
        *misses += 1;
    }

    pub(crate) fn on_miss_ended(&mut self) {
        self.activity.misses -= 1;
    }

    pub(crate) fn on_looked_at(&mut self) {
        self.activity.last_seen = self.counts.total_requested;
    }

    pub(crate) fn spare(&mut self) -> Option<Spare> {
        let Counts { live, total_requested, .. } = self.counts;
        let Activity { user, misses, last_seen, .. } = self.activity;
        let is_active = total_requested != last_seen;
        let candidate = Candidate { live, unused: self.unused_bytes(), is_active };
        let min_len = candidate.shortest_spare_range()?;
        if misses > 0 || self.is_held_by_graph() {
            return None;
        }
        let idle: usize = self.blocks.idle_ranges(min_len).map(|range| range.extent.len).sum();
        let bytes = idle + self.pending_bytes();
        (bytes > 0).then_some(Spare { bytes, min_len, user, total_requested })
    }

    /// Adds what this cache puts in the way of a request that the cache `asking` makes on this thread.
    pub(crate) fn add_obstacles(&self, asking: Key, obstacles: &mut Obstacles) {
        let live = self.counts.live + self.counts.padding;
        let lost = self.pending.quarantined_bytes();
        let is_own = self.activity.user == Some(ThreadId::current()) && !self.activity.is_shared;
        let is_in_graph = self.is_held_by_graph() && self.key != asking;
        obstacles.own += lost + if is_own { live } else { 0 };
        obstacles.lasting += lost + live + if is_in_graph { self.blocks.idle_bytes() } else { 0 };
        obstacles.pending += self.pending_bytes() - lost;
        obstacles.awaits_a_thread |= self.is_wanted();
    }

    /// Whether some pending block can still become free.
    pub(crate) fn is_waiting(&self) -> bool {
        self.pending_bytes() > self.pending.quarantined_bytes()
    }

    /// The highest stamp of the free ranges of about `min_len` or more.
    pub(crate) fn newest_stamp(&mut self, min_len: usize) -> Option<u64> {
        self.blocks.idle_ranges(min_len).map(|range| range.stamp).max()
    }

    /// The free ranges of about `min_len` or more whose stamps are above `fenced`.
    pub(crate) fn unfenced(&mut self, min_len: usize, fenced: u64) -> Unfenced {
        let mut bytes = Unfenced::default();
        for range in self.blocks.idle_ranges(min_len).filter(|range| range.stamp > fenced) {
            *if range.zone == Zone::Small { &mut bytes.small } else { &mut bytes.large } +=
                range.extent.len;
        }
        bytes
    }

    /// Takes off the free ranges of about `min_len` or more whose stamps are at most `up_to`.
    pub(crate) fn drain(&mut self, min_len: usize, up_to: u64) -> Vec<IdleRange> {
        self.blocks.drain(min_len, up_to)
    }

    /// Takes off the free ranges of one zone that other memory could extend, as far as stamp `up_to`.
    pub(crate) fn drain_edges(&mut self, zone: Zone, up_to: u64) -> Vec<IdleRange> {
        self.blocks.drain_edges(zone, up_to)
    }

    pub(crate) fn put_back(&mut self, range: IdleRange) {
        self.blocks.insert(range);
    }
}

/// Figures.
impl CacheState {
    pub(crate) fn live_bytes(&self) -> usize {
        self.counts.live
    }

    pub(crate) fn total_requested(&self) -> u64 {
        self.counts.total_requested
    }

    fn pending_bytes(&self) -> usize {
        self.pending.bytes() + self.withheld_bytes
    }

    fn unused_bytes(&self) -> usize {
        self.blocks.idle_bytes() + self.pending_bytes()
    }

    pub(crate) fn add_usage(&self, usage: &mut Usage) {
        usage.live_bytes += self.counts.live;
        usage.padding_bytes += self.counts.padding;
        usage.pending_bytes += self.pending_bytes();
        usage.total_requested_bytes += self.counts.total_requested;
        if self.is_held_by_graph() || self.is_wanted() {
            usage.pending_bytes += self.blocks.idle_bytes();
        } else {
            usage.cached_bytes += self.blocks.idle_bytes();
        }
    }

    /// The handle of the cache's stream, and the figures since it was bound to that.
    pub(crate) fn stream_usage(&self) -> Option<(usize, Usage)> {
        let mut usage = Usage::default();
        self.add_usage(&mut usage);
        usage.total_requested_bytes -= self.activity.requested_before;
        Some((self.timeline.as_ref()?.stream.raw.handle, usage))
    }

    pub(crate) fn live_block(&mut self, id: &BlockId) -> Option<(Extent, BlockInfo)> {
        self.blocks.get(id).map(|(extent, info)| (extent, *info))
    }

    pub(crate) fn live_block_at(&mut self, address: usize) -> Option<(Extent, BlockInfo)> {
        self.blocks.live_at(address)
    }

    pub(crate) fn live_blocks(&self) -> Vec<(Extent, BlockInfo)> {
        self.blocks.live().collect()
    }

    /// Panics unless the figures agree with the ranges. Returns all the cache's memory.
    pub(crate) fn validate(&self) -> Vec<Extent> {
        let ranges = self.blocks.validate();
        let live = self.live_blocks();
        let requested: usize = live.iter().map(|(_, info)| info.requested).sum();
        let with_padding: usize = live.iter().map(|(extent, _)| extent.len).sum();
        assert_eq!((self.counts.live, self.counts.padding), (requested, with_padding - requested));
        let held: usize = ranges.iter().map(|extent| extent.len).sum();
        assert_eq!(held, with_padding + self.unused_bytes(), "a range is counted wrongly");
        assert!(self.handles >= live.len(), "a live block has no handle");
        assert!(self.key != Key::VACANT || held + self.handles == 0, "a vacant cache is in use");
        ranges
    }
}
