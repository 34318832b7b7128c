//! One kind of memory, shared out to streams or threads. Each of the three pools is a [`Store`].
//!
//! A request goes to its stream's or thread's [`Cache`], and a warm one ends there, under that cache's
//! lock alone. Any other is a [`Miss`]. The answer is a [`RawBlock`], whose drop gives the range back to
//! the same cache.

mod block;
mod gather;
mod growable;
mod lease;
mod lenders;
mod miss;
mod observer;
mod overtake;
mod partitions;
mod patience;
mod queue;
mod reclaim;
mod shared;
mod shutdown;
mod sleep;
mod snapshot;
mod tiers;
mod trim;
mod worker_names;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use block::RawBlock;
pub(crate) use lease::{release_after, trim_all};
pub(crate) use observer::{FreedOn, LiveBlock, Observer, OwnWork, Placement};
pub(crate) use shared::Shared;
pub(crate) use sleep::Contents;
pub(crate) use snapshot::holders;
pub(crate) use tiers::Settings;
pub(crate) use worker_names::WorkerName;

use crate::backend::{AnyStream, Capture, StreamKey};
use crate::cache::{BlockId, BlockSpec, Cache, FreedBlock, Key, Pick, Slot};
use crate::error::{Error, Result};
use crate::heap::{Heap, PartitionId, Zone};
use crate::order::{Awake, Home, Need};
use crate::range::{Extent, GRAIN, Placed};
use crate::request::Request;
use crate::stats::{Allocation, Headroom, Usage};
use crate::sync::{prepare_bias, take_bias_slot};
use lease::Lease;
use miss::Miss;
use partitions::PartitionState;
use sleep::{Move, NewBackup};
use tiers::Tiers;

/// Dropping it closes the store, which its blocks may outlive. The tiers are `None` only while dropping.
pub(crate) struct Store(Option<Arc<Tiers>>, Arc<Lease>, Option<Box<Overflow>>);

/// Where a store's requests go when it has no room for them.
pub(crate) struct Overflow {
    pub store: Store,
    /// It is told why, for each request that went there.
    pub on_used: Box<dyn Fn(&Error) + Send + Sync>,
}

/// Whose cache a request goes to: a stream's in some partition, or else the thread's.
type Requester<'a> = Option<(&'a dyn AnyStream, PartitionId)>;

impl Store {
    pub(crate) fn new(shared: Shared, heap: Heap, settings: Settings) -> Self {
        prepare_bias();
        let tiers = Arc::new(Tiers::new(shared, heap, settings));
        if let Some(observer) = tiers.shared.observer() {
            let tiers = Arc::downgrade(&tiers);
            observer.on_open(Box::new(move || _ = tiers.upgrade().map(|it| trim::once(&it))));
        }
        let lease = Lease::new(&tiers);
        Self(Some(tiers), lease, None)
    }

    pub(crate) fn with_overflow(mut self, overflow: Option<Overflow>) -> Self {
        self.2 = overflow.map(Box::new);
        self
    }

    pub(crate) fn overflow(&self) -> Option<&Self> {
        self.2.as_ref().map(|overflow| &overflow.store)
    }

    pub(crate) fn lease(&self) -> Arc<Lease> {
        self.1.clone()
    }

    #[inline(always)]
    fn tiers(&self) -> &Tiers {
        self.0.as_deref().expect("present until dropped")
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.tiers().shared
    }

    pub(crate) fn heap(&self) -> &Heap {
        &self.tiers().heap
    }

    /// Host memory, from the calling thread's cache.
    #[inline(always)]
    pub(crate) fn allocate_on_thread(&self, request: &Request) -> Result<RawBlock> {
        let spec = BlockSpec::of(request)?;
        if !self.shared().is_diverted()
            && let Some(block) = self.allocate_warm(Key::of_this_thread(), &spec)
        {
            return Ok(block);
        }
        self.allocate_slowly(None, spec.spill()).map(RawBlock::unspill)
    }

    /// Device memory, from the stream's cache.
    #[inline(always)]
    pub(crate) fn allocate_on_stream(
        &self,
        stream: &dyn AnyStream,
        request: &Request,
    ) -> Result<RawBlock> {
        let (spec, partition) = (BlockSpec::of(request)?, request.partition);
        if !self.shared().is_diverted()
            && !stream.may_be_capturing()
            && let key = Key::of_stream(stream.key()).in_partition(partition)
            && let Some(block) = self.allocate_warm(key, &spec)
        {
            return Ok(block);
        }
        self.allocate_slowly(Some((stream, partition)), spec.spill()).map(RawBlock::unspill)
    }

    /// The cache for a request. Threads that contend for a stream's have one each for small blocks.
    #[inline(always)]
    fn route(&self, key: Key, zone: Zone) -> (Key, Option<&Slot<Shared>>) {
        let caches = &self.tiers().caches;
        match caches.find(key) {
            Some(slot) if slot.is_contended() && zone == Zone::Small => {
                (key.on_this_thread(), caches.find(key.on_this_thread()))
            }
            found => (key, found),
        }
    }

    #[inline(always)]
    fn allocate_warm(&self, key: Key, spec: &BlockSpec) -> Option<RawBlock> {
        let (key, Some(slot)) = self.route(key, spec.zone) else { return None };
        let mut state = slot.lock_to_allocate();
        if state.key() != key || spec.len == 0 {
            return None;
        }
        let placed = state.allocate_warm(spec)?;
        let mut block = RawBlock::empty(slot, &mut state, spec.align);
        block.fill(placed, spec);
        Some(block)
    }

    #[cold]
    #[inline(never)]
    fn allocate_slowly(&self, requester: Requester, spec: BlockSpec) -> Result<RawBlock> {
        let (requester, _awake) = self.admit(requester)?;
        let mut block = self.join_cache(requester, &spec)?;
        let mut failure = match self.fill(&mut block, spec) {
            Err(Error::OutOfMemory(failure)) => failure,
            outcome => return outcome.map(|()| block),
        };
        if let Some(Overflow { store, on_used }) = self.2.as_deref() {
            let mut stand_in = store.join_cache(requester, &spec)?;
            if store.fill(&mut stand_in, spec).is_ok() {
                on_used(&Error::OutOfMemory(failure));
                return Ok(stand_in);
            }
            failure.overflow = Some(snapshot::usage(store.tiers(), None));
        }
        if let Some(observer) = self.shared().observer() {
            observer.on_out_of_memory(&self.shared().describe(0, 0, spec.info, block.home()));
        }
        Err(Error::OutOfMemory(failure))
    }

    /// Finds the partition of a stream that has entered one, and keeps the request's partition awake.
    fn admit<'a>(&self, requester: Requester<'a>) -> Result<(Requester<'a>, Option<Awake>)> {
        let Tiers { shared, partitions, .. } = self.tiers();
        shared.fork_epoch.check()?;
        let Some((stream, mut partition)) = requester else { return Ok((None, None)) };
        if partition == 0 && shared.is_diverted() {
            partition = partitions.of(stream.key());
        }
        let awake = partitions.get(partition).map(|it| it.wakefulness.stay_awake()).transpose()?;
        Ok((Some((stream, partition)), awake))
    }

    fn fill(&self, block: &mut RawBlock, spec: BlockSpec) -> Result<()> {
        match self.shared().observer() {
            _ if spec.len == 0 => {}
            Some(observer) => self.fill_observed(block, spec, observer)?,
            None => block.fill(self.place(block.cache(), spec)?, &spec),
        }
        Ok(())
    }

    /// A request that was diverted may still be warm, but must not pass those that are waiting.
    fn place(&self, cache: &Cache, spec: BlockSpec) -> Result<Placed> {
        let may_be_warm = !self.shared().queue.is_occupied();
        let warm = may_be_warm.then(|| cache.lock().allocate_warm(&spec)).flatten();
        warm.map_or_else(|| Miss::new(self.tiers(), cache, spec).serve(), Ok)
    }

    fn fill_observed(
        &self,
        block: &mut RawBlock,
        mut spec: BlockSpec,
        observer: &dyn Observer,
    ) -> Result<()> {
        let (tiers, cache) = (self.tiers(), block.cache());
        observer.on_request(cache);
        let mut front = 0;
        if let Placement::Guarded(least) = observer.placement() {
            front = spec.align.max(least);
            spec.len += front + least;
        }
        let placed = if observer.placement() == Placement::OwnSegment {
            let bytes = spec.info.requested + spec.align.saturating_sub(GRAIN);
            spec.len = bytes.next_multiple_of(GRAIN);
            Miss::new(tiers, cache, spec).serve_from_own_segment(bytes)
        } else {
            self.place(cache, spec)
        }?;
        let start = (placed.start + front).next_multiple_of(spec.align);
        block.fill(Placed { start, ..placed }, &spec);
        block.announce(front);
        Ok(())
    }

    /// An empty block that can be [resized](Self::resize) up to the request's size.
    pub(crate) fn allocate_growable(
        &self,
        stream: &dyn AnyStream,
        request: &Request,
    ) -> Result<RawBlock> {
        let spec = whole(request)?;
        let (requester, _awake) = self.admit(Some((stream, request.partition)))?;
        let mut block = self.join_cache(requester, &spec)?;
        growable::allow(self.tiers(), &mut block, spec.info).map(|()| block)
    }

    /// See [`growable::resize`]. The block is this store's, and has no other handle.
    pub(crate) fn resize(
        &self,
        block: &mut RawBlock,
        len: usize,
        fill: impl FnOnce(&RawBlock, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        self.shared().fork_epoch.check()?;
        growable::resize(self.tiers(), block, len, fill)
    }

    /// Room for an arena to carve up. It counts as padding until the arena says otherwise.
    pub(crate) fn allocate_chunk(&self, request: &Request) -> Result<RawBlock> {
        self.shared().fork_epoch.check()?;
        let mut spec = whole(request)?;
        spec.info.requested = 0;
        self.allocate_warm(Key::of_this_thread(), &spec)
            .map_or_else(|| self.allocate_slowly(None, spec), Ok)
    }

    /// Host memory for the pool's own transfers, if there is some to spare. It waits for no work, and
    /// returns nothing to the driver.
    pub(crate) fn allocate_to_spare(&self, request: &Request) -> Option<RawBlock> {
        let spec = whole(request).ok().filter(|_| !self.passes_through())?;
        self.shared().fork_epoch.check().ok()?;
        let mut block = self.allocate_warm(Key::of_this_thread(), &spec).or_else(|| {
            let mut block = self.join_cache(None, &spec).ok()?;
            let placed = Miss::new(self.tiers(), block.cache(), spec).serve_without_pressure()?;
            block.fill(placed, &spec);
            Some(block)
        })?;
        block.note_transfer();
        block.announce(0);
        Some(block)
    }

    /// An empty block of the cache of the stream, or else of the thread. While it lasts, the cache
    /// cannot be retired.
    fn join_cache(&self, requester: Requester, spec: &BlockSpec) -> Result<RawBlock> {
        let tiers @ Tiers { shared, caches, heap, partitions, .. } = self.tiers();
        take_bias_slot();
        let empty = |slot: &_, state: &mut _| RawBlock::empty(slot, state, spec.align);
        let (Some((stream, partition)), Some(driver)) = (requester, &shared.driver) else {
            return caches.join(Key::of_this_thread(), || Ok((None, shared.totals.clone())), empty);
        };
        let raw = driver.identify(stream.stream())?;
        if raw.context != driver.context() {
            return Err(Error::WrongContext);
        }
        // A capture has a cache of its own, all of whose memory stays with the graph.
        let graph = match driver.capture(raw)? {
            Capture::On(graph) => Some(graph),
            Capture::Off | Capture::Blocked => None,
        };
        if caches.is_sweep_due()
            && let Some(backing) = heap.try_backing()
        {
            reclaim::abandoned(tiers, &backing);
        }
        let key = Key::of_stream(stream.key()).in_partition(partition);
        let key =
            graph.as_ref().map_or_else(|| self.route(key, spec.zone).0, |it| key.in_capture(it.id));
        let binding = || {
            let partition = partitions.get(partition);
            let wakefulness = partition.as_ref().map(|it| it.wakefulness.clone());
            let home = Home::new(tiers.timelines.of(driver, stream)?, graph, wakefulness);
            let totals = partition.as_ref().map_or(&shared.totals, |it| &it.totals).clone();
            Ok((Some(Arc::new(home)), totals))
        };
        let block = caches.join(key, binding, empty)?;
        block.home().inspect(|home| home.stream.on_named());
        Ok(block)
    }

    /// Makes sure that the request's bytes are mapped and idle in one piece, where any cache can take
    /// them. `touch` sees them first.
    pub(crate) fn reserve(
        &self,
        stream: Option<&dyn AnyStream>,
        request: &Request,
        touch: impl FnOnce(Extent),
    ) -> Result<()> {
        let mut spec = whole(request)?;
        let (requester, _awake) = self.admit(stream.map(|stream| (stream, request.partition)))?;
        let handle = self.join_cache(requester, &spec)?;
        if spec.len == 0 || self.passes_through() {
            return Ok(());
        }
        spec.info.requested = 0;
        let (tiers, cache) = (self.tiers(), handle.cache());
        let placed = Miss::new(tiers, cache, spec).serve();
        let Placed { id, stamp, .. } =
            placed.map_err(|error| error.for_request_of(request.size))?;
        let id = BlockId { zone: spec.zone, range: id };
        let block = cache.lock().withhold(FreedBlock { id, stamp, waits: Vec::new() });
        touch(block.extent);
        cache.release(block);
        tiers.heap.free_list().on_prepaid();
        cache.poll_pending(Need::AvoidGrowth);
        reclaim::from(tiers, cache, Pick::AtLeast(0), Need::AvoidGrowth).map(drop)
    }

    /// Adds one segment of huge pages to the free list. If there is no room, idle memory makes way.
    pub(crate) fn reserve_huge(&self, request: &Request) -> Result<()> {
        let tiers = self.tiers();
        tiers.shared.fork_epoch.check()?;
        let spec = whole(request)?;
        if spec.len == 0 || self.passes_through() {
            return Ok(());
        }
        let mut backing = tiers.heap.backing();
        if backing.add_huge_segment(spec.len)?.is_none() {
            if spec.len <= tiers.heap.ceiling() {
                backing.settle();
                reclaim::all(tiers, &backing, Need::Pressure)?;
                backing.trim_to(0)?;
            }
            if backing.add_huge_segment(spec.len)?.is_none() {
                let (at_limit, ceiling) = (backing.is_at_limit(), backing.ceiling());
                drop(backing);
                return Err(
                    snapshot::out_of_memory(tiers, spec.size(), at_limit, ceiling).into_error()
                );
            }
        }
        tiers.heap.free_list().on_prepaid();
        Ok(())
    }

    /// Returns idle memory to the driver until at most `target` is reserved, and says how much.
    pub(crate) fn trim_to(&self, target: usize) -> Result<usize> {
        self.shared().fork_epoch.check()?;
        trim::to(self.tiers(), target)
    }

    /// The same for what is idle already. It holds up neither the caller nor a stream.
    pub(crate) fn trim_gently(&self, target: usize) -> Result<usize> {
        trim::gently(self.tiers(), target)
    }

    /// For a store whose context has ended. Once no block is left, its addresses go back too.
    pub(crate) fn retire(&self) {
        self.overflow().into_iter().for_each(Self::retire);
        _ = self.trim_to(0);
        let mut backing = self.heap().backing();
        backing.settle();
        if self.heap().reserved() == 0 {
            backing.close();
            drop(backing);
            self.1.end();
        }
    }

    pub(crate) fn set_limit(&self, bytes: usize) -> Result<()> {
        self.shared().fork_epoch.check()?;
        trim::set_limit(self.tiers(), bytes)
    }

    pub(crate) fn reset_peaks(&self) {
        let tiers = self.tiers();
        if !tiers.shared.fork_epoch.is_inherited() {
            // Each cache's share must be exact before, and it must learn the new peak after.
            let publish =
                || tiers.caches.iter().for_each(|cache| cache.lock().publish_live_bytes());
            publish();
            tiers.shared.totals.reset();
            tiers.partitions.reset_peaks();
            tiers.heap.backing().reset_peaks();
            publish();
        }
    }

    /// The partition with this name. A forked child gets none, and can allocate nothing anyway.
    pub(crate) fn partition(&self, name: &Arc<str>) -> PartitionId {
        let Tiers { shared, partitions, .. } = self.tiers();
        if shared.fork_epoch.is_inherited() { 0 } else { partitions.named(name, &shared.totals) }
    }

    /// Serves a stream from a partition, until [`leave`](Self::leave).
    pub(crate) fn enter(&self, stream: StreamKey, partition: PartitionId) {
        if !self.shared().fork_epoch.is_inherited() {
            self.tiers().partitions.enter(stream, partition);
            self.shared().divert(1);
        }
    }

    pub(crate) fn leave(&self, stream: StreamKey, partition: PartitionId) {
        if !self.shared().fork_epoch.is_inherited() {
            self.tiers().partitions.leave(stream, partition);
            self.shared().divert(-1);
        }
    }

    /// Gives a partition's memory back to the driver.
    pub(crate) fn sleep(
        &self,
        partition: PartitionId,
        contents: Contents,
        new_backup: NewBackup,
    ) -> Result<()> {
        Move::new(self.tiers(), &*self.partition_state(partition)?)?.sleep(contents, new_backup)
    }

    pub(crate) fn wake(&self, partition: PartitionId) -> Result<()> {
        Move::new(self.tiers(), &*self.partition_state(partition)?)?.wake()
    }

    fn partition_state(&self, id: PartitionId) -> Result<Arc<PartitionState>> {
        self.shared().fork_epoch.check()?;
        Ok(self.tiers().partitions.get(id).expect("only a forked child's partition has no number"))
    }

    pub(crate) fn passes_through(&self) -> bool {
        self.shared().observer().is_some_and(|it| it.placement() == Placement::OwnSegment)
    }

    /// The figures, after asking the driver which pending blocks have become free.
    pub(crate) fn usage(&self) -> Usage {
        self.usage_of(None)
    }

    /// The same for one partition, or for all.
    pub(crate) fn usage_of(&self, only: Option<PartitionId>) -> Usage {
        snapshot::caches(self.tiers()).for_each(|cache| cache.poll_pending(Need::AvoidGrowth));
        snapshot::usage(self.tiers(), only)
    }

    /// `None` while another thread is growing or trimming the heap.
    pub(crate) fn headroom(&self) -> Option<Headroom> {
        let tiers = Some(self.tiers()).filter(|tiers| !tiers.shared.fork_epoch.is_inherited())?;
        Some(snapshot::headroom(tiers, &tiers.heap.try_backing()?, usize::MAX))
    }

    /// Each stream's handle and figures. A stream appears again for each graph that it has captured.
    pub(crate) fn streams(&self) -> impl Iterator<Item = (usize, Usage)> {
        snapshot::caches(self.tiers()).filter_map(|cache| cache.lock().stream_usage())
    }

    pub(crate) fn live_blocks(&self) -> Vec<LiveBlock> {
        snapshot::blocks(self.tiers(), |state| state.live_blocks()).collect()
    }

    pub(crate) fn locate(&self, address: u64) -> Option<Allocation> {
        let mut found =
            snapshot::blocks(self.tiers(), |state| state.live_block_at(address as usize));
        found.next().map(|block| block.allocation)
    }

    /// Visits each cache, which cannot be retired meanwhile.
    pub(crate) fn for_each_cache(&self, mut visit: impl FnMut(&Cache) -> Result<()>) -> Result<()> {
        self.tiers().caches.slots().try_for_each(|slot| {
            let handle = RawBlock::empty(slot, &mut slot.cache.lock(), GRAIN);
            visit(handle.cache())
        })
    }

    /// Panics unless every cache and the heap are consistent, and agree. Nobody else uses the store.
    pub(crate) fn validate(&self) {
        let Tiers { caches, heap, .. } = self.tiers();
        heap.backing().validate(caches.iter().flat_map(|cache| cache.lock().validate()).collect());
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let Some(tiers) = self.0.take() else { return };
        if tiers.shared.fork_epoch.is_inherited() {
            return std::mem::forget(tiers);
        }
        self.1.end();
        shutdown::close(tiers);
    }
}

/// A request that goes among the large blocks, whatever its size.
fn whole(request: &Request) -> Result<BlockSpec> {
    let spec = BlockSpec::of(request)?;
    Ok(BlockSpec { zone: if spec.zone == Zone::Small { Zone::Main } else { spec.zone }, ..spec })
}
