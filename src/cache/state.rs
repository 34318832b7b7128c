//! What a cache's lock protects, and the events that change it.

use std::any::Any;
use std::sync::Arc;

use super::blocks::{BlockId, BlockInfo, BlockSpec, Blocks, IdleRange, Pick};
use super::holders::Holder;
use super::key::Key;
use super::peak::{PeakTotals, PeakTracker};
use super::pending::{FreedBlock, Pending, PendingBlock, Ticket};
use crate::heap::Zone;
use crate::order::{CLEAN, Home, Wait};
use crate::policy::{Candidate, KEPT, Obstacles, SHARED_REQUESTS};
use crate::range::{Extent, Placed};
use crate::stats::Usage;
use crate::thread::ThreadId;

/// Whatever must last as long as a cache has handles.
pub(crate) type KeepAlive = Box<dyn Any + Send>;

/// The ranges in `blocks` add up to `live + padding + pending + withheld + idle`: see
/// [`validate`](Self::validate). What the fast path touches comes first, beside the lock.
#[repr(C)]
pub(crate) struct CacheState {
    key: Key,
    /// It changes only while `handles` is 0.
    home: Option<Arc<Home>>,
    /// How many blocks point here, empty ones included.
    handles: usize,
    /// For how many more requests its large blocks come from the free list first.
    shared_requests: u32,
    /// The thread that last allocated here.
    last_thread: u64,
    counts: Counts,
    keep_alive: Option<KeepAlive>,
    /// Frees that other threads have posted. `None` until one has.
    pub(super) arrivals: Option<Box<Arrivals>>,
    blocks: Blocks,
    activity: Activity,
    pending: Pending,
    withheld_bytes: usize,
}

/// What has been taken out of a cache's inbox.
#[derive(Default)]
pub(super) struct Arrivals {
    /// Each block, and its stamp. It is live until it is taken from here.
    pub blocks: Vec<(BlockId, u64)>,
    pub requests: u32,
}

struct Counts {
    blocks: usize,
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
    /// Whether the store lists the cache among those that may have memory to spare.
    is_listed: bool,
    /// How many requests are missing here now.
    misses: usize,
    /// `total_requested`, when another cache last looked for spare memory here.
    last_seen: u64,
    /// The same, when idle memory was last aged.
    last_aged: u64,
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
    pub is_abandoned: bool,
}

impl Counts {
    #[inline(always)]
    fn on_allocate(&mut self, requested: usize, len: usize) {
        self.blocks += 1;
        self.live += requested;
        self.padding += len - requested;
        self.total_requested = self.total_requested.wrapping_add(requested as u64);
        self.peak.on_rise(self.live);
    }

    #[inline(always)]
    fn on_free(&mut self, requested: usize, len: usize) {
        self.blocks -= 1;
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
            home: None,
            handles: 0,
            last_thread: 0,
            shared_requests: 0,
            counts: Counts { blocks: 0, live: 0, padding: 0, total_requested: 0, peak },
            keep_alive: None,
            arrivals: None,
            blocks: Blocks::default(),
            activity: Activity::default(),
            pending: Pending::default(),
            withheld_bytes: 0,
        }
    }

    pub(super) fn bind(&mut self, key: Key, home: Option<Arc<Home>>, totals: Arc<PeakTotals>) {
        self.key = key;
        self.blocks = if home.is_some() { Blocks::for_device() } else { Blocks::default() };
        self.home = home;
        self.last_thread = 0;
        self.shared_requests = 0;
        self.counts.peak = PeakTracker::new(totals);
        self.activity =
            Activity { requested_before: self.counts.total_requested, ..Activity::default() };
    }

    /// Whether the cache is bound, and has nothing left.
    pub(super) fn is_spent(&self) -> bool {
        self.key != Key::VACANT && self.handles == 0 && self.unused_bytes() == 0
    }

    /// `pending` stays, since a poll that is under way may hold a ticket, which must not come to mean
    /// another block.
    pub(super) fn vacate(&mut self) -> Option<Arc<Home>> {
        self.key = Key::VACANT;
        self.blocks = Blocks::default();
        self.counts.peak.publish(0);
        self.home.take()
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> Key {
        self.key
    }

    #[inline(always)]
    pub(crate) fn home(&self) -> Option<&Arc<Home>> {
        self.home.as_ref()
    }

    /// A cache can be retired and bound again whenever its lock is let go.
    pub(crate) fn still_has(&self, home: Option<&Arc<Home>>) -> bool {
        self.home().map(Arc::as_ptr) == home.map(Arc::as_ptr)
    }

    pub(crate) fn is_held_by_graph(&self) -> bool {
        self.home.as_ref().is_some_and(|home| home.is_held_by_graph())
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.home.as_ref().is_some_and(|home| home.timeline.is_wanted())
    }

    /// Whether its partition is. Its ranges then have no memory, and count for nothing.
    pub(crate) fn is_asleep(&self) -> bool {
        self.home.as_ref().is_some_and(|home| home.is_asleep())
    }

    /// Its partition has just done one or the other.
    pub(crate) fn on_sleep_or_wake(&mut self) {
        self.last_thread = 0;
        self.counts.peak.on_sleep_or_wake(self.is_asleep(), self.counts.live);
    }

    /// Whether its free ranges could serve other caches now.
    pub(crate) fn is_within_reach(&self) -> bool {
        !self.is_asleep() && !self.is_held_by_graph() && !self.is_wanted()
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
        self.counts.on_allocate(spec.info.requested, placed.len);
        Some(placed)
    }

    /// The same, unless the request should look at the free list first.
    #[inline(always)]
    pub(crate) fn allocate_warm(&mut self, spec: &BlockSpec) -> Option<Placed> {
        if self.last_thread != ThreadId::current().bits() {
            self.on_new_thread()?;
        }
        if spec.zone == Zone::Main && self.shared_requests > 0 { None } else { self.allocate(spec) }
    }

    /// A stream that is handed to another thread may never miss there. While the cache is asleep every
    /// thread is new and gets `None`, so that the warm path need not ask.
    #[cold]
    fn on_new_thread(&mut self) -> Option<()> {
        self.home.iter().for_each(|home| home.stream.on_named());
        (!self.is_asleep()).then(|| self.last_thread = ThreadId::current().bits())
    }

    pub(crate) fn merge_and_allocate(&mut self, spec: &BlockSpec) -> Option<Placed> {
        if spec.zone != Zone::Main || self.home.is_none() {
            self.blocks.merge_stacks();
        }
        self.allocate(spec).or_else(|| {
            self.blocks.unpark_for(spec);
            self.allocate(spec)
        })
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

    /// Joins live blocks that continue each other, and cuts one of `spec` from the start. The rest is free,
    /// with `stamp`.
    pub(crate) fn recut(
        &mut self,
        pieces: impl Iterator<Item = BlockId>,
        spec: &BlockSpec,
        stamp: u64,
    ) -> Option<Placed> {
        let mut requested_before = 0;
        let take = |id| {
            let (extent, requested) = self.blocks.end_life(&id);
            self.counts.on_free(requested, extent.len);
            self.blocks.remove(id);
            requested_before += requested;
            extent
        };
        let extent = pieces.map(take).reduce(|a, b| Extent { len: a.len + b.len, ..a })?;
        if spec.len == 0 {
            self.put_back(IdleRange { extent, stamp, zone: spec.zone });
            return None;
        }
        let placed = self.adopt(extent, stamp, spec);
        self.counts.total_requested -= requested_before.min(spec.info.requested) as u64;
        Some(placed)
    }

    /// Frees a block that waits for nothing.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: BlockId, stamp: u64) {
        let (requested, len) = self.blocks.free(id, stamp);
        self.counts.on_free(requested, len);
    }

    /// Frees any block.
    pub(crate) fn free_after_waits(&mut self, freed: FreedBlock) -> Vec<Wait> {
        if freed.waits.is_empty() {
            self.free(freed.id, freed.stamp);
            return Vec::new();
        }
        let block = self.withhold(freed);
        self.release(block)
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
        if !block.waits.is_empty() {
            return self.pending.push(block);
        }
        self.blocks.merge(block.id, block.stamp);
        Vec::new()
    }

    /// Withholds up to `count` pending blocks that wait only for fences, as far as stamp `up_to`.
    pub(crate) fn withhold_fenced(&mut self, count: usize, up_to: u64) -> Vec<PendingBlock> {
        let blocks = self.pending.take_fenced(count, up_to);
        self.withheld_bytes += blocks.iter().map(|block| block.extent.len).sum::<usize>();
        blocks
    }

    /// The range of a withheld block leaves the cache. Returns its waits too.
    pub(crate) fn give_away(&mut self, block: PendingBlock) -> (IdleRange, Vec<Wait>) {
        let PendingBlock { id, extent, stamp, waits } = block;
        let range = IdleRange { extent, stamp, zone: id.zone };
        self.withheld_bytes -= extent.len;
        self.blocks.remove(id);
        (range, waits)
    }

    pub(super) fn pending(&mut self) -> &mut Pending {
        &mut self.pending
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
        self.blocks.on_transfer(id)
    }
}

/// Misses, and the memory that others take.
impl CacheState {
    pub(crate) fn on_miss_begun(&mut self) {
        self.activity.user = Some(ThreadId::current());
        self.activity.misses += 1;
    }

    /// Returns whether the store should now list the cache.
    pub(crate) fn on_miss_ended(&mut self) -> bool {
        self.activity.misses -= 1;
        let is_new = !self.activity.is_listed && !self.holds_little();
        self.activity.is_listed |= is_new;
        is_new
    }

    /// Live, pending or freed, apart from those that are set aside to age.
    pub(crate) fn has_large_blocks(&self) -> bool {
        self.blocks.has_ranges(Zone::Main)
    }

    pub(crate) fn share_large_blocks(&mut self) {
        self.shared_requests = SHARED_REQUESTS;
    }

    /// Returns whether the cache shares its large blocks, and counts that down by `cost`.
    pub(crate) fn spend_shared_requests(&mut self, cost: u32) -> bool {
        let left = self.shared_requests;
        self.shared_requests = left.saturating_sub(cost);
        left > 0
    }

    /// Whether it has freed next to nothing since it was bound.
    pub(crate) fn is_loading(&self) -> bool {
        let requested = self.counts.total_requested - self.activity.requested_before;
        requested - self.counts.live as u64 <= KEPT as u64
    }

    pub(crate) fn holds_little(&self) -> bool {
        self.counts.live <= KEPT
            && self.counts.live + self.counts.padding + self.unused_bytes() <= KEPT
    }

    pub(crate) fn on_unlisted(&mut self) {
        self.activity.is_listed = false;
    }

    /// What another cache that is short of memory may have.
    pub(crate) fn spare(&mut self, is_abandoned: bool) -> Option<Spare> {
        let Counts { live, total_requested, .. } = self.counts;
        let Activity { user, misses, .. } = self.activity;
        let is_active =
            std::mem::replace(&mut self.activity.last_seen, total_requested) != total_requested;
        let candidate = Candidate { live, unused: self.unused_bytes(), is_active };
        let min_len = if is_abandoned { 0 } else { candidate.shortest_spare_range()? };
        if misses > 0 || self.is_held_by_graph() {
            return None;
        }
        let ranges = self.blocks.idle_ranges(Pick::AtLeast(min_len));
        let idle: usize = ranges.map(|range| range.extent.len).sum();
        let bytes = idle + self.pending_bytes();
        (bytes > 0).then_some(Spare { bytes, min_len, user, total_requested, is_abandoned })
    }

    /// Adds what this cache puts in the way of a request of the cache `asking`.
    pub(crate) fn add_obstacles(&self, asking: Key, obstacles: &mut Obstacles) {
        if self.is_asleep() {
            return;
        }
        let live = self.counts.live + self.counts.padding;
        let lost = self.pending.quarantined_bytes();
        let is_in_graph = self.is_held_by_graph() && self.key != asking;
        obstacles.lasting += lost + live + if is_in_graph { self.blocks.idle_bytes() } else { 0 };
        let is_behind = |home: &Arc<Home>| home.timeline.is_behind();
        obstacles.awaits_work |=
            self.is_waiting() || is_in_graph || self.home.as_ref().is_some_and(is_behind);
        obstacles.awaits_a_thread |= self.is_wanted();
        obstacles.has_other_threads |=
            self.home.as_ref().is_some_and(|home| home.stream.is_used_elsewhere());
    }

    /// Whether some pending block can still become free.
    pub(crate) fn is_waiting(&self) -> bool {
        self.pending_bytes() > self.pending.quarantined_bytes()
    }

    pub(crate) fn idle_ranges(&mut self, pick: Pick) -> impl Iterator<Item = IdleRange> {
        self.blocks.idle_ranges(pick)
    }

    pub(crate) fn longest_idle(&self) -> usize {
        self.blocks.longest_idle()
    }

    /// Takes off the picked ranges whose stamps are at most `up_to`.
    pub(crate) fn drain(&mut self, pick: Pick, up_to: u64) -> Vec<IdleRange> {
        self.blocks.drain(pick, up_to)
    }

    /// Takes off the longest free ranges of one zone that other memory could extend.
    pub(crate) fn drain_longest_edges(&mut self, zone: Zone) -> Vec<IdleRange> {
        self.blocks.drain_longest_edges(zone)
    }

    /// Takes off the ranges that no request has needed since the last call, as far as stamp `up_to`. A
    /// cache that is in use gives only those of `min_len` or more.
    pub(crate) fn age(&mut self, min_len: usize, up_to: u64) -> Vec<IdleRange> {
        let total = self.counts.total_requested;
        let is_active = std::mem::replace(&mut self.activity.last_aged, total) != total;
        let is_empty = self.counts.blocks == 0;
        let pick = Pick::AtLeast(if is_active && !is_empty { min_len } else { 0 });
        self.blocks.park(pick, up_to)
    }

    /// Those that the next such call may take.
    pub(crate) fn ageing(&self) -> &[IdleRange] {
        self.blocks.parked()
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

    pub(crate) fn holders(&self) -> Vec<Holder> {
        self.blocks.holders().all(self.counts.blocks, self.counts.live)
    }

    pub(crate) fn publish_live_bytes(&mut self) {
        self.counts.peak.publish(self.counts.live);
    }

    fn pending_bytes(&self) -> usize {
        self.pending.bytes() + self.withheld_bytes
    }

    fn unused_bytes(&self) -> usize {
        self.blocks.idle_bytes() + self.pending_bytes()
    }

    pub(crate) fn add_usage(&self, usage: &mut Usage) {
        usage.total_requested_bytes += self.counts.total_requested;
        if self.is_asleep() {
            return;
        }
        usage.live_bytes += self.counts.live;
        usage.padding_bytes += self.counts.padding;
        usage.pending_bytes += self.pending_bytes();
        if !self.is_within_reach() {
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
        Some((self.home.as_ref()?.stream.raw.handle, usage))
    }

    pub(crate) fn live_block(&mut self, id: &BlockId) -> Option<(Extent, BlockInfo)> {
        self.blocks.get(id)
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
        assert_eq!(self.holders().iter().map(|holder| holder.blocks).sum::<usize>(), live.len());
        assert!(self.handles >= live.len(), "a live block has no handle");
        assert!(self.key != Key::VACANT || held + self.handles == 0, "a vacant cache is in use");
        ranges
    }
}
