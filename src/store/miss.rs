//! What a request does when its cache has nothing that fits.
#![forbid(unsafe_code)]

use std::time::Duration;

use super::gather::{Gather, Gathered, Reach};
use super::patience::Patience;
use super::tiers::Tiers;
use super::{lease, overtake, reclaim, snapshot, trim};
use crate::backend::{Fence, about_to_poll};
use crate::cache::{BlockSpec, Cache, Pick};
use crate::error::{Error, OutOfMemory, Result};
use crate::heap::{Area, Backing, FreeList, Wanted, Zone};
use crate::order::{CLEAN, Need, Waiter};
use crate::policy::{self, SEGMENT_GRACE, TRIM_GRACE};
use crate::range::Placed;
use crate::stats::Headroom;

/// One request's slow path. [`serve`](Self::serve) has the steps in order, cheapest first.
pub(super) struct Miss<'a> {
    tiers: &'a Tiers,
    /// The caller has a handle to it, so it cannot be retired.
    cache: &'a Cache,
    spec: BlockSpec,
    area: Area,
    /// Where the block must start, if it is to extend a growable one.
    at: Option<usize>,
    /// Whether some memory was waiting for queued work or a graph, when a step last asked.
    is_work_queued: bool,
    has_trimmed_neighbours: bool,
    has_awaited_addresses: bool,
    waiter: Option<Waiter<'a>>,
}

impl<'a> Miss<'a> {
    pub(super) fn new(tiers: &'a Tiers, cache: &'a Cache, spec: BlockSpec) -> Self {
        let mut state = cache.lock();
        state.on_miss_begun();
        let area = Area { partition: state.key().partition, zone: spec.zone };
        Self {
            tiers,
            cache,
            spec,
            area,
            at: None,
            is_work_queued: false,
            has_trimmed_neighbours: false,
            has_awaited_addresses: false,
            waiter: None,
        }
    }

    pub(super) fn serve(mut self) -> Result<Placed> {
        let mut patience = self.patience();
        loop {
            self.check_size()?;
            patience.await_turn(|| self.check_awake())?;
            let _polling = patience.has_waited().then(about_to_poll);
            if let Some(placed) = self.take_idle_memory() {
                return Ok(placed);
            }
            let mut backing = self.tiers.heap.backing();
            if let Some(placed) = self.reuse_with(&backing) {
                return Ok(placed);
            }
            if let Some(memory) = self.stay_within_slack(&mut backing)? {
                return Ok(self.adopt(memory));
            }
            if let Some(memory) = self.grow(&mut backing)? {
                return Ok(self.adopt(memory));
            }
            if let fences @ [_, ..] = &*self.work_on_its_addresses(&backing) {
                drop(backing);
                fences.iter().try_for_each(|fence| fence.wait())?;
                continue;
            }
            // The limit or the driver allows no more: the request is under pressure.
            if let Some(memory) = self.take_from_all_caches(&mut backing, usize::MAX)? {
                return Ok(self.adopt(memory));
            }
            if let Some(memory) = self.replace_segments(&mut backing)? {
                return Ok(self.adopt(memory));
            }
            self.wait(backing, &mut patience)?;
        }
    }

    /// The same for the addresses where a growable block ends.
    pub(super) fn serve_at(mut self, address: usize) -> Result<Placed> {
        self.at = Some(address);
        self.serve()
    }

    /// For a request that can do without: it takes idle memory or grows, and goes no further.
    pub(super) fn serve_without_pressure(self) -> Option<Placed> {
        self.take_idle_memory().or_else(|| {
            let mut backing = self.tiers.heap.backing();
            self.reuse()
                .or_else(|| Some(self.adopt(self.gather(Reach::Edges).run(&mut backing).ok()??)))
        })
    }

    /// A new segment that the driver knows to be just `bytes` long. To trim is the only way to make room.
    pub(super) fn serve_from_own_segment(self, bytes: usize) -> Result<Placed> {
        let (heap, mut patience) = (&self.tiers.heap, self.patience());
        loop {
            self.check_size()?;
            patience.await_turn(|| self.check_awake())?;
            let mut backing = heap.backing();
            if let Some(extent) = backing.add_exact_segment(bytes, self.area)? {
                return Ok(self.adopt(Gathered { extent, stamp: CLEAN }));
            }
            let (at_limit, ceiling, before) =
                (backing.is_at_limit(), backing.ceiling(), heap.reserved());
            drop(backing);
            let grace =
                if trim::once(self.tiers)? { self.tiers.settings.grace } else { Duration::ZERO };
            if heap.reserved() >= before && !patience.pause(before, grace) {
                return Err(self.failure(at_limit, ceiling).into_error());
            }
        }
    }

    fn patience(&self) -> Patience<'a> {
        let timeout = if self.spec.may_wait { self.tiers.settings.timeout } else { Duration::ZERO };
        Patience::new(&self.tiers.shared, self.spec.len, timeout)
    }

    /// No wait could help a request that exceeds the limit or the machine.
    fn check_size(&self) -> Result<()> {
        let (heap, len) = (&self.tiers.heap, self.spec.len);
        if len <= heap.ceiling() {
            return Ok(());
        }
        let at_limit = heap.limit().is_some_and(|limit| len > limit);
        Err(self.failure(at_limit, heap.ceiling_now()).into_error())
    }

    /// A partition that is falling asleep waits for this request to end.
    fn check_awake(&self) -> Result<()> {
        if self.cache.lock().is_asleep() { Err(Error::Asleep) } else { Ok(()) }
    }

    fn failure(&self, at_limit: bool, ceiling: usize) -> OutOfMemory {
        let figures = snapshot::out_of_memory(self.tiers, self.spec.size(), at_limit, ceiling);
        OutOfMemory { may_wait: self.spec.may_wait, ..figures }
    }

    /// The cache's own memory, the free list, and the finished memory of other caches. This makes no slow
    /// call, and waits for none.
    fn take_idle_memory(&self) -> Option<Placed> {
        if let Some(home) = self.cache.home().filter(|home| home.timeline.is_wanted()) {
            home.timeline.stamp_fenced();
        }
        if self.at.is_some() {
            self.tiers.is_tight(self.spec.len).then(|| reclaim::pages(self.tiers, self.cache));
            return None;
        }
        let is_sharing = self.area.zone == Zone::Main && self.cache.lock().spend_shared_requests(1);
        if let Some(placed) = is_sharing.then(|| self.share_large_blocks()).flatten() {
            return Some(placed);
        }
        loop {
            let may_be_more = self.cache.poll_briefly();
            match self.reuse() {
                None if may_be_more => {}
                None => {
                    let serve = |free_list: &mut _| self.reuse_from(free_list);
                    return reclaim::from_lenders(self.tiers, self.cache, &self.spec, serve);
                }
                placed => return placed,
            }
        }
    }

    /// Hands the cache's finished large ranges to the free list, and takes the best fit from there.
    fn share_large_blocks(&self) -> Option<Placed> {
        self.cache.poll_briefly();
        let serve = |free_list: &mut _| self.reuse_from(free_list);
        let (is_busy, served) =
            reclaim::from_and_then(self.tiers, self.cache, Pick::Large, Need::AvoidGrowth, serve)
                .unwrap_or((true, None));
        if is_busy {
            self.cache.lock().spend_shared_requests(policy::COST_OF_A_BUSY_TRY);
        }
        served
    }

    fn reuse(&self) -> Option<Placed> {
        self.at.is_none().then_some(())?;
        let own = self.cache.lock().merge_and_allocate(&self.spec);
        own.or_else(|| self.reuse_from(&mut self.tiers.heap.free_list()))
    }

    /// The cache comes first again: a planner holds the free list while it has its ranges, which may be back now.
    fn reuse_from(&self, free_list: &mut FreeList) -> Option<Placed> {
        let (BlockSpec { len, align, .. }, mut state) = (self.spec, self.cache.lock());
        state.allocate(&self.spec).or_else(|| {
            let sizes = [policy::span(len, state.live_bytes()), len];
            let extent = sizes.into_iter().find_map(|len| free_list.take(len, align, self.area))?;
            state.adopt_clean(extent, &self.spec)
        })
    }

    /// What whoever had the backing before has left, and what streams and graphs that are gone have. A
    /// capture in a partition also gets the scratch of those before it.
    fn reuse_with(&self, backing: &Backing) -> Option<Placed> {
        if let Some(home) =
            self.cache.home().filter(|it| it.graph.is_some() && self.area.partition != 0)
        {
            reclaim::from_earlier_captures(self.tiers, backing, self.cache, &home);
        }
        self.reuse().or_else(|| {
            (self.tiers.caches.len() <= policy::CANDIDATES)
                .then(|| reclaim::abandoned(self.tiers, backing))?;
            self.reuse()
        })
    }

    /// If the program has set a slack, and growth would exceed it, this acts as at a limit.
    fn stay_within_slack(&mut self, backing: &mut Backing) -> Result<Option<Gathered>> {
        let (tiers, len) = (self.tiers, self.spec.len);
        // A capture can wait for nothing.
        let is_capture = || self.cache.home().is_some_and(|home| home.graph.is_some());
        if tiers.settings.slack.is_none() || !tiers.is_tight(len) || is_capture() {
            return Ok(None);
        }
        self.take_from_all_caches(backing, tiers.allowance(len).max(tiers.heap.reserved()))
    }

    /// New pages, or a new segment. Where that would take the heap well beyond the most that was ever live,
    /// the cache's idle pages move there instead, or idle segments go back first.
    fn grow(&self, backing: &mut Backing) -> Result<Option<Gathered>> {
        let (tiers @ Tiers { shared, heap, settings, .. }, len) = (self.tiers, self.spec.len);
        let mut gather = self.gather(if self.at.is_some() { Reach::Pages } else { Reach::Edges });
        gather.wanted.len = policy::span(len, self.cache.lock().live_bytes());
        if shared.driver.is_none() || !tiers.is_tight(len) {
            return gather.run(backing);
        }
        if backing.is_paged(self.area.zone) {
            // Moves are the only way for idle memory to reach a growable block.
            if settings.slack.is_some() || self.at.is_some() || backing.may_move() {
                (gather.reach, gather.wished) = (Reach::Pages, tiers.allowance(len));
            }
        } else if settings.slack.is_some()
            || heap.reserved() + len > policy::segment_allowance(shared.totals.peak_with(len))
        {
            let _polling = about_to_poll();
            _ = reclaim::all(tiers, backing, Need::AvoidGrowth);
            if let Some(memory) = (Gather { most: 0, ..gather }).run(backing)? {
                return Ok(Some(memory));
            }
            backing.release_segments()?;
        }
        gather.run(backing)
    }

    /// Pressure may have moved the pages after a growable block while work was queued on them. Their addresses
    /// cannot be mapped again until it has run. This gives those fences once.
    fn work_on_its_addresses(&mut self, backing: &Backing) -> Vec<Fence> {
        let at = self.at.filter(|_| !self.has_awaited_addresses);
        let fences = at.map_or_else(Vec::new, |at| backing.fences_in(at..at + self.spec.len));
        self.has_awaited_addresses |= !fences.is_empty();
        fences
    }

    /// Idle memory wherever it is, moving pages if it is not in one piece, with no more than `most` reserved.
    /// Last come what other streams have freed but may still be using, and pending blocks. For those this
    /// stream then waits on the GPU.
    fn take_from_all_caches(
        &mut self,
        backing: &mut Backing,
        most: usize,
    ) -> Result<Option<Gathered>> {
        backing.settle();
        let need = if most == usize::MAX { Need::Pressure } else { Need::AvoidGrowth };
        self.is_work_queued = reclaim::catch_up_all(self.tiers, backing, self.cache, need);
        let obstacles = self.tiers.obstacles(self.cache);
        if !obstacles.will_yield_to_work(self.spec.len, backing.ceiling().min(most)) {
            return Ok(None);
        }
        let gather = |reach| Gather { wished: most, most, ..self.gather(reach) };
        for reach in [Reach::Pages, Reach::Own, Reach::Completed, Reach::Everyone] {
            if let Some(memory) = gather(reach).run(backing)? {
                return Ok(Some(memory));
            }
        }
        for count in (0..).map(|round: u32| 1 << round.min(20)) {
            if !overtake::pending(self.tiers, backing, self.cache, count)? {
                break;
            }
            if let Some(memory) = gather(Reach::Everyone).run(backing)? {
                return Ok(Some(memory));
            }
        }
        Ok(None)
    }

    /// Gives idle segments back, to make room for one of the right size. The same goes for idle pages
    /// that do not fit the holes after a growable block.
    fn replace_segments(&mut self, backing: &mut Backing) -> Result<Option<Gathered>> {
        if !backing.has_segments() && backing.is_paged(self.spec.zone) && self.at.is_none()
            || !self
                .tiers
                .obstacles(self.cache)
                .will_yield_to_work(self.spec.len, backing.ceiling())
        {
            return Ok(None);
        }
        self.is_work_queued = reclaim::all(self.tiers, backing, Need::Pressure).unwrap_or(false);
        backing.release_idle()?;
        self.gather(Reach::Everyone).run(backing)
    }

    /// Has other pools give back what the driver lacks. Or else sleeps a little, if more could be freed
    /// meanwhile and the pool allows the time. Otherwise the request has failed.
    fn wait(&mut self, backing: Backing, patience: &mut Patience) -> Result<()> {
        let (at_limit, ceiling) = (backing.is_at_limit(), backing.ceiling());
        let (has_segments, is_exhausted) = (backing.has_segments(), backing.is_exhausted());
        drop(backing);
        if is_exhausted
            && self.spec.may_wait
            && !std::mem::replace(&mut self.has_trimmed_neighbours, true)
            && lease::trim_neighbours(self.tiers)
        {
            return Ok(());
        }
        let obstacles = self.tiers.obstacles(self.cache);
        self.waiter.get_or_insert_with(|| self.tiers.timelines.waiter());
        let is_hopeful =
            self.is_work_queued && obstacles.will_yield_to_work(self.spec.len, ceiling);
        let grace = match (has_segments && obstacles.awaits_work, obstacles.awaits_a_thread) {
            _ if !is_hopeful || !self.spec.may_wait => Duration::ZERO,
            (true, _) => self.tiers.settings.grace.max(SEGMENT_GRACE),
            (false, true) => self.tiers.settings.grace.max(TRIM_GRACE),
            (false, false) => self.tiers.settings.grace,
        };
        if patience.pause(obstacles.lasting, grace) {
            return Ok(());
        }
        // A busy thread can fence its idle memory just after this one has looked, and hide it again with its
        // next free. A gap between blocks is less of a sign, since it may be another partition's.
        let failure = self.failure(at_limit, ceiling);
        let Headroom { largest_fit, largest_fresh, .. } = failure.headroom;
        let fits_now = self.spec.len <= if is_hopeful { largest_fit } else { largest_fresh };
        let is_overtaken = self.spec.may_wait && fits_now && obstacles.has_other_threads;
        (is_overtaken && patience.pause(obstacles.lasting, TRIM_GRACE))
            .then_some(())
            .ok_or_else(|| failure.into_error())
    }

    fn gather(&self, reach: Reach) -> Gather<'a> {
        let (BlockSpec { len, align, .. }, is_loading) =
            (self.spec, self.cache.lock().is_loading());
        let wanted = Wanted { len, align, area: self.area, is_loading, at: self.at };
        Gather {
            tiers: self.tiers,
            asking: self.cache,
            wanted,
            reach,
            wished: usize::MAX,
            most: usize::MAX,
        }
    }

    fn adopt(&self, Gathered { extent, stamp }: Gathered) -> Placed {
        self.cache.lock().adopt(extent, stamp, &self.spec)
    }
}

impl Drop for Miss<'_> {
    fn drop(&mut self) {
        let mut state = self.cache.lock();
        let newly_listed = state.on_miss_ended().then(|| state.key());
        drop(state);
        newly_listed.into_iter().for_each(|key| self.tiers.lenders.add(key));
    }
}
