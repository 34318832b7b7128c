//! What a request does when its cache has nothing that fits.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::gather::{Gather, Gathered, Reach};
use super::tiers::Tiers;
use super::{reclaim, snapshot};
use crate::backend::about_to_poll;
use crate::cache::{BlockSpec, Cache};
use crate::error::{Error, Result};
use crate::heap::{Backing, Wanted};
use crate::order::{CLEAN, Need};
use crate::policy::{self, SEGMENT_GRACE, TRIM_GRACE};
use crate::range::{GRAIN, Placed};
use crate::residency::Residency;
use crate::sync::Backoff;

/// One request's slow path. [`serve`](Self::serve) has the steps in order, cheapest first.
pub(super) struct Miss<'a> {
    tiers: &'a Tiers,
    /// The caller has a handle to it, so it cannot be retired.
    cache: &'a Cache,
    spec: BlockSpec,
    /// Whether some memory was waiting for queued work or a graph, when a step last asked.
    is_work_queued: bool,
    /// Each deadline starts when it is first needed.
    timeout: Option<Backoff>,
    grace: Option<Backoff>,
    has_waited: bool,
}

impl<'a> Miss<'a> {
    pub(super) fn new(tiers: &'a Tiers, cache: &'a Cache, spec: BlockSpec) -> Self {
        cache.lock().on_miss_begun();
        Self {
            tiers,
            cache,
            spec,
            is_work_queued: false,
            timeout: None,
            grace: None,
            has_waited: false,
        }
    }

    pub(super) fn serve(mut self) -> Result<Placed> {
        let (heap, len) = (&self.tiers.heap, self.spec.len);
        if len > heap.ceiling() {
            return Err(self.out_of_memory(heap.limit().is_some_and(|limit| len > limit)));
        }
        loop {
            let _polling = self.has_waited.then(about_to_poll);
            self.cache.poll_pending(Need::AvoidGrowth);
            if let Some(home) = self.cache.timeline().filter(|home| home.is_wanted()) {
                home.stamp_fenced();
            }
            if let Some(placed) = self.reuse() {
                return Ok(placed);
            }
            let mut backing = heap.backing();
            if let Some(placed) = self.take_from_quiet_caches(&backing) {
                return Ok(placed);
            }
            if let Some(memory) = self.grow(&mut backing)? {
                return Ok(self.adopt(memory));
            }
            // The limit or the driver allows no more: the request is under pressure.
            if self.could_fit(&backing) {
                if let Some(memory) = self.take_from_all_caches(&mut backing)? {
                    return Ok(self.adopt(memory));
                }
                if let Some(memory) = self.replace_segments(&mut backing)? {
                    return Ok(self.adopt(memory));
                }
            }
            self.wait(backing)?;
        }
    }

    /// For a request that can do without: it takes idle memory or grows, and goes no further.
    pub(super) fn serve_without_pressure(self) -> Option<Placed> {
        self.cache.poll_pending(Need::AvoidGrowth);
        self.reuse().or_else(|| {
            let mut backing = self.tiers.heap.backing();
            self.take_from_quiet_caches(&backing)
                .or_else(|| Some(self.adopt(self.gather(Reach::Edges).run(&mut backing).ok()??)))
        })
    }

    /// A new segment that the driver knows to be just `bytes` long. To trim is the only way to make room.
    pub(super) fn serve_from_own_segment(mut self, bytes: usize) -> Result<Placed> {
        let Tiers { heap, waiting, .. } = self.tiers;
        let mut backoff = Backoff::new(waiting.timeout.max(waiting.grace));
        loop {
            let mut backing = heap.backing();
            if let Some(extent) = backing.add_exact_segment(bytes, self.spec.zone)? {
                return Ok(self.adopt(Gathered { extent, stamp: CLEAN }));
            }
            let at_limit = backing.is_at_limit();
            drop(backing);
            let (before, paused) = (heap.reserved(), Instant::now());
            let is_hopeful = reclaim::trim_once(self.tiers)? || !waiting.timeout.is_zero();
            if heap.reserved() >= before {
                if self.spec.len > heap.ceiling() || !is_hopeful || !backoff.pause() {
                    return Err(self.out_of_memory(at_limit));
                }
                self.on_paused_since(paused);
            }
        }
    }

    /// The cache's own memory, and then the free list. This makes no slow call and waits for none.
    fn reuse(&self) -> Option<Placed> {
        let BlockSpec { len, align, zone, .. } = self.spec;
        if let Some(placed) = self.cache.lock().merge_and_allocate(&self.spec) {
            return Some(placed);
        }
        // A planner holds the free list while it has this cache's ranges, which may be back now.
        let mut free_list = self.tiers.heap.free_list();
        let mut state = self.cache.lock();
        state.allocate(&self.spec).or_else(|| {
            let sizes = [policy::span(len, state.live_bytes()), len];
            let extent = sizes.into_iter().find_map(|len| free_list.take(len, align, zone))?;
            state.adopt_clean(extent, &self.spec)
        })
    }

    /// The memory of streams and threads whose turn is over, as far as no work can touch it.
    fn take_from_quiet_caches(&self, backing: &Backing) -> Option<Placed> {
        // Whoever had the backing before may have left enough.
        self.reuse().or_else(|| reclaim::spare(self.tiers, backing, self.cache, || self.reuse()))
    }

    /// New pages, or a new segment. A large pinned block that would take the heap far beyond the most
    /// that it has needed moves its cache's idle pages instead.
    fn grow(&self, backing: &mut Backing) -> Result<Option<Gathered>> {
        let (Tiers { shared, heap, .. }, BlockSpec { len, zone, .. }) = (self.tiers, self.spec);
        if shared.residency == Residency::Pinned && len >= heap.page() && backing.is_paged(zone) {
            let held = self.tiers.obstacles(self.cache);
            let demand = (held.lasting + held.pending + len).max(shared.totals.peak());
            let allowance = policy::pinned_allowance(backing.on_demand(demand));
            if let Some(memory) = (Gather { allowance, ..self.gather(Reach::Own) }).run(backing)? {
                return Ok(Some(memory));
            }
        }
        let mut gather = self.gather(Reach::Edges);
        gather.wanted.len = policy::span(len, self.cache.lock().live_bytes());
        gather.run(backing)
    }

    /// Learns what has finished on every stream, and says whether the live blocks leave room.
    fn could_fit(&mut self, backing: &Backing) -> bool {
        self.is_work_queued = reclaim::catch_up_all(self.tiers, backing, self.cache);
        let obstacles = self.tiers.obstacles(self.cache);
        obstacles.will_yield_to_work(self.spec.len, self.tiers.heap.ceiling())
    }

    /// Idle memory wherever it is, moving pages if it is not in one piece. Last comes what other streams
    /// have freed but may still be using, for which this one then waits on the GPU.
    fn take_from_all_caches(&self, backing: &mut Backing) -> Result<Option<Gathered>> {
        for reach in [Reach::Own, Reach::Completed, Reach::Everyone] {
            // The first try may be the one to learn that the driver has run out.
            let was_exhausted = backing.is_exhausted();
            let mut memory = self.gather(reach).run(backing)?;
            if memory.is_none() && backing.is_exhausted() != was_exhausted {
                memory = self.gather(reach).run(backing)?;
            }
            if memory.is_some() {
                return Ok(memory);
            }
        }
        Ok(None)
    }

    /// Gives idle segments back, to make room for one of the right size.
    fn replace_segments(&mut self, backing: &mut Backing) -> Result<Option<Gathered>> {
        if !backing.has_segments() && backing.is_paged(self.spec.zone) {
            return Ok(None);
        }
        self.is_work_queued = reclaim::all(self.tiers, backing).unwrap_or(false);
        backing.release_idle()?;
        self.gather(Reach::Everyone).run(backing)
    }

    /// Sleeps a little, if more could be freed meanwhile and the pool allows the time. Otherwise the
    /// request has failed.
    fn wait(&mut self, backing: Backing) -> Result<()> {
        let (waiting, len) = (self.tiers.waiting, self.spec.len);
        let (at_limit, ceiling) = (backing.is_at_limit(), backing.ceiling());
        let has_segments = backing.has_segments();
        drop(backing);
        let obstacles = self.tiers.obstacles(self.cache);
        let grace = waiting.grace.max(match (has_segments, obstacles.awaits_a_thread) {
            (true, _) => SEGMENT_GRACE,
            (false, true) => TRIM_GRACE,
            (false, false) => Duration::ZERO,
        });
        let deadlines = [
            obstacles
                .could_yield_to_frees(len, ceiling)
                .then_some(self.timeout.get_or_insert_with(|| Backoff::new(waiting.timeout))),
            (self.is_work_queued && obstacles.will_yield_to_work(len, ceiling)).then_some(
                self.grace.get_or_insert_with(|| Backoff::new(grace)).extended_to(grace),
            ),
        ];
        let paused = Instant::now();
        if !deadlines.into_iter().flatten().any(Backoff::pause) {
            return Err(self.out_of_memory(at_limit));
        }
        self.on_paused_since(paused);
        Ok(())
    }

    fn on_paused_since(&mut self, paused: Instant) {
        let requests = u64::from(!std::mem::replace(&mut self.has_waited, true));
        self.tiers.shared.on_waited(requests, paused.elapsed());
    }

    fn gather(&self, reach: Reach) -> Gather<'a> {
        let BlockSpec { len, align, zone, .. } = self.spec;
        debug_assert!(len.is_multiple_of(GRAIN));
        let (wanted, allowance) = (Wanted { len, align, zone }, usize::MAX);
        Gather { tiers: self.tiers, asking: self.cache, wanted, reach, allowance }
    }

    fn adopt(&self, Gathered { extent, stamp }: Gathered) -> Placed {
        self.cache.lock().adopt(extent, stamp, &self.spec)
    }

    fn out_of_memory(&self, at_limit: bool) -> Error {
        snapshot::out_of_memory(self.tiers, &self.spec, at_limit)
    }
}

impl Drop for Miss<'_> {
    fn drop(&mut self) {
        self.cache.lock().on_miss_ended();
    }
}
