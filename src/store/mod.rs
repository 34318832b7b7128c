//! One kind of memory, shared out to streams or threads. Each of the three pools is a [`Store`].
//!
//! A request goes to its stream's or thread's [`Cache`], and a warm one ends there, under that cache's
//! lock alone. Any other is a [`Miss`]. The answer is a [`RawBlock`], whose drop gives the range back to
//! the same cache.

mod block;
mod gather;
mod miss;
mod observer;
mod reclaim;
mod shared;
mod shutdown;
mod snapshot;
mod tiers;
mod worker_names;

use std::sync::Arc;

pub(crate) use block::RawBlock;
pub(crate) use observer::{FreedOn, LiveBlock, Observer, OwnWork, Placement};
pub(crate) use shared::Shared;
pub(crate) use snapshot::holders;
pub(crate) use tiers::Waiting;
pub(crate) use worker_names::WorkerName;

use crate::backend::{AnyStream, Capture};
use crate::cache::{BlockId, BlockSpec, Cache, FreedBlock, Key};
use crate::error::{Error, Result};
use crate::heap::{Heap, Zone};
use crate::order::{Need, Stream, Timeline};
use crate::policy::SMALL;
use crate::range::{Extent, GRAIN, Placed};
use crate::request::Request;
use crate::stats::{Allocation, Usage};
use crate::sync::{Ordering, prepare_bias, take_bias_slot};
use crate::thread::ThreadId;
use miss::Miss;
use tiers::Tiers;

/// Dropping it closes the store, which its blocks may outlive. `None` only while dropping.
pub(crate) struct Store(Option<Arc<Tiers>>);

impl Store {
    pub(crate) fn new(shared: Shared, heap: Heap, waiting: Waiting) -> Self {
        prepare_bias();
        let tiers = Arc::new(Tiers::new(shared, heap, waiting));
        if let Some(observer) = tiers.shared.observer() {
            let tiers = Arc::downgrade(&tiers);
            observer
                .on_open(Box::new(move || _ = tiers.upgrade().map(|it| reclaim::trim_once(&it))));
        }
        Self(Some(tiers))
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
        let spec = BlockSpec::of(request, whole_zone(request))?;
        if !self.shared().is_diverted()
            && let Some(block) = self.allocate_warm(thread_key(), &spec)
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
        let zone = if request.size < SMALL { Zone::Small } else { Zone::Main };
        let spec = BlockSpec::of(request, zone)?;
        if !self.shared().is_diverted()
            && !stream.may_be_capturing()
            && let Some(block) = self.allocate_warm(Key::new(stream.key(), None), &spec)
        {
            return Ok(block);
        }
        self.allocate_slowly(Some(stream), spec.spill()).map(RawBlock::unspill)
    }

    #[inline(always)]
    fn allocate_warm(&self, key: Key, spec: &BlockSpec) -> Option<RawBlock> {
        let slot = self.tiers().caches.find(key)?;
        let mut state = slot.cache.lock();
        if state.key() != key || spec.len == 0 {
            return None;
        }
        let placed = state.allocate(spec)?;
        let mut block = RawBlock::empty(slot, &mut state, spec.align);
        block.fill(placed, spec);
        Some(block)
    }

    #[cold]
    #[inline(never)]
    fn allocate_slowly(&self, stream: Option<&dyn AnyStream>, spec: BlockSpec) -> Result<RawBlock> {
        let mut block = self.join_cache(stream, spec.align)?;
        match self.shared().observer() {
            _ if spec.len == 0 => {}
            Some(observer) => self.fill_observed(&mut block, spec, observer)?,
            None => block.fill(Miss::new(self.tiers(), block.cache(), spec).serve()?, &spec),
        }
        Ok(block)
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
            let warm = cache.lock().allocate(&spec);
            warm.map_or_else(|| Miss::new(tiers, cache, spec).serve(), Ok)
        };
        let placed = placed.inspect_err(|error| {
            if let Error::OutOfMemory(_) = error {
                observer.on_out_of_memory(&tiers.shared.describe(0, 0, spec.info, block.stream()));
            }
        })?;
        let start = (placed.start + front).next_multiple_of(spec.align);
        block.fill(Placed { start, ..placed }, &spec);
        block.announce(front);
        Ok(())
    }

    /// Room for an arena to carve up. It counts as padding until the arena says otherwise.
    pub(crate) fn allocate_chunk(&self, request: &Request) -> Result<RawBlock> {
        self.shared().fork_epoch.check()?;
        let mut spec = BlockSpec::of(request, Zone::Main)?;
        spec.len = request.size.next_multiple_of(GRAIN);
        spec.info.requested = 0;
        self.allocate_warm(thread_key(), &spec).map_or_else(|| self.allocate_slowly(None, spec), Ok)
    }

    /// Host memory for the pool's own transfers, if there is some to spare. It waits for no work, and
    /// returns nothing to the driver.
    pub(crate) fn allocate_to_spare(&self, request: &Request) -> Option<RawBlock> {
        let spec = BlockSpec::of(request, Zone::Main).ok().filter(|_| !self.passes_through())?;
        self.shared().fork_epoch.check().ok()?;
        let mut block = self.allocate_warm(thread_key(), &spec).or_else(|| {
            let mut block = self.join_cache(None, spec.align).ok()?;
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
    fn join_cache(&self, stream: Option<&dyn AnyStream>, align: usize) -> Result<RawBlock> {
        let tiers @ Tiers { shared, caches, heap, .. } = self.tiers();
        shared.fork_epoch.check()?;
        take_bias_slot();
        let empty = |slot: &_, state: &mut _| RawBlock::empty(slot, state, align);
        let (Some(stream), Some(driver)) = (stream, &shared.driver) else {
            return caches.join(thread_key(), || Ok(None), empty);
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
        let key = Key::new(stream.key(), graph.as_ref().map(|graph| graph.id));
        let timeline = || {
            let new = Timeline::new(Stream::hold(driver, stream)?, graph);
            let is_shared = tiers.is_shared.load(Ordering::Relaxed);
            Ok(Some(Arc::new(if is_shared { new.shared_from_the_start() } else { new })))
        };
        let block = caches.join(key, timeline, empty)?;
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
        let mut spec = BlockSpec::of(request, whole_zone(request))?;
        let handle = self.join_cache(stream, spec.align)?;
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
        reclaim::from(tiers, &tiers.heap.backing(), cache, 0, Need::AvoidGrowth).map(drop)
    }

    /// Adds one segment of huge pages to the free list. If there is no room, idle memory makes way.
    pub(crate) fn reserve_huge(&self, request: &Request) -> Result<()> {
        let tiers = self.tiers();
        tiers.shared.fork_epoch.check()?;
        let spec = BlockSpec::of(request, Zone::Main)?;
        if spec.len == 0 || self.passes_through() {
            return Ok(());
        }
        let mut backing = tiers.heap.backing();
        if backing.add_huge_segment(spec.len)?.is_none() {
            if spec.len <= tiers.heap.ceiling() {
                reclaim::all(tiers, &backing)?;
                backing.trim()?;
            }
            if backing.add_huge_segment(spec.len)?.is_none() {
                return Err(snapshot::out_of_memory(tiers, &spec, backing.is_at_limit()));
            }
        }
        tiers.heap.free_list().on_prepaid();
        Ok(())
    }

    /// Returns idle memory to the driver, and says how much.
    pub(crate) fn trim(&self) -> Result<usize> {
        self.shared().fork_epoch.check()?;
        reclaim::trim(self.tiers())
    }

    pub(crate) fn passes_through(&self) -> bool {
        self.shared().observer().is_some_and(|it| it.placement() == Placement::OwnSegment)
    }

    /// The figures, after asking the driver which pending blocks have become free.
    pub(crate) fn usage(&self) -> Usage {
        snapshot::caches(self.tiers()).for_each(|cache| cache.poll_pending(Need::AvoidGrowth));
        snapshot::usage(self.tiers())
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
        self.0.take().into_iter().for_each(shutdown::close);
    }
}

/// The zone of a request whose size plays no part in the choice.
#[inline]
fn whole_zone(request: &Request) -> Zone {
    if request.write_combined { Zone::Combined } else { Zone::Main }
}

#[inline]
fn thread_key() -> Key {
    Key::new([ThreadId::current().index() as u64, 0], None)
}
