//! The bump allocator behind a CPU worker. It deals in addresses only.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;

use slab::Slab;

use crate::cache::{PeakTotals, PeakTracker};
use crate::error::{Error, Result};
use crate::request::{MAX_ALIGN, Request};
use crate::stats::Usage;
use crate::store::{RawBlock, Store};
use crate::sync::{AtomicU64, AtomicUsize, Mutex, Ordering, SpinLock};

/// Blocks of this size or more are staggered.
const LARGE: usize = 64 << 10;
/// CPUs tell addresses apart by their low 12 bits first, so a copy or a loop over blocks that lie a
/// multiple of this apart meets false dependencies and shares cache sets.
const ALIASING: usize = 4096;
/// Large blocks start 17 cache lines further on each time, so 64 in a row all differ.
const STAGGER: usize = 17 * 64;
const MIN_CHUNK: usize = 16 << 10;
/// A larger chunk goes back to the pool between scopes, where any worker can have it.
const MAX_KEPT: usize = 4 << 20;
/// The cursor and floor of an arena with no chunk: not null, aligned, and above any small size.
const NOWHERE: usize = MAX_ALIGN;

/// A figure that only the arena's holder writes, and that statistics may read at any time.
#[derive(Default)]
struct Figure(AtomicUsize);

impl Figure {
    #[inline]
    fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    #[inline]
    fn set(&self, value: usize) {
        self.0.store(value, Ordering::Relaxed);
    }
}

/// The cursor moves down from a chunk's top. `used = origin - cursor` counts live bytes and padding,
/// over all chunks.
#[repr(align(128))]
pub(crate) struct Arena {
    cursor: Figure,
    /// Below this lies the slow path: the chunk's end, or a point at which to update the peak tracker.
    floor: Figure,
    padding: Figure,
    origin: Figure,
    /// How often the slow path has run in the outermost scope. If never, only the cursor must rewind.
    detours: Figure,
    /// The most that a scope has used, as far as one kept chunk could hold it.
    high_water: Figure,
    /// The bytes of all chunks.
    held: Figure,
    /// The live bytes of all the scopes that have ended.
    retired: AtomicU64,
    /// Held by the outermost scope, or by a `trim` that empties the arena.
    pub in_use: SpinLock<()>,
    cold: SpinLock<Cold>,
    totals: Arc<PeakTotals>,
    pub worker: Arc<str>,
}

struct Cold {
    chunks: Vec<Chunk>,
    /// In a pool that is recorded or checked the arena has no chunk, and each piece is a block.
    /// With each goes the arena's `detours` when it was added.
    pieces: Vec<(usize, RawBlock)>,
    /// For each live large block, the arena's `detours` when it was placed.
    large_blocks: Vec<usize>,
    peak: PeakTracker,
}

struct Chunk {
    block: RawBlock,
    top: usize,
    /// The arena's `detours` when the chunk was added.
    added_at: usize,
}

/// Where an inner scope began.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mark {
    cursor: usize,
    padding: usize,
    origin: usize,
    detours: usize,
}

impl Mark {
    #[inline]
    fn live(self) -> usize {
        self.origin - self.cursor - self.padding
    }
}

/// An open scope's copy of its arena's cursor and floor. No call is given its address, so the compiler
/// can keep it in registers, and the fast path then only writes to the arena.
#[derive(Clone)]
pub(crate) struct Bumper<'a> {
    pub arena: &'a Arena,
    cursor: Cell<usize>,
    floor: Cell<usize>,
}

impl<'a> Bumper<'a> {
    #[inline]
    pub(crate) fn new(arena: &'a Arena) -> Self {
        Self { arena, cursor: arena.cursor.get().into(), floor: arena.floor.get().into() }
    }

    /// The fast path, for `len` values of `unit` bytes. `align` is a power of two.
    #[inline(always)]
    pub(crate) fn bump(&self, len: usize, unit: usize, align: usize) -> Option<usize> {
        if len >= LARGE.div_ceil(unit.max(1)) {
            return None;
        }
        let mut start = self.cursor.get() - len * unit;
        let padding = start & (align - 1);
        if padding != 0 {
            seldom();
            start = Some(start - padding).filter(|&start| start >= self.floor.get())?;
            self.arena.padding.set(self.arena.padding.get() + padding);
        } else if start < self.floor.get() {
            return None;
        }
        self.cursor.set(start);
        self.arena.cursor.set(start);
        Some(start)
    }

    /// Catches up with the slow path.
    #[inline]
    pub(crate) fn reload(&self) {
        self.cursor.set(self.arena.cursor.get());
        self.floor.set(self.arena.floor.get());
    }
}

/// Has the compiler lay the calling branch out of the way.
#[cold]
#[inline(always)]
fn seldom() {}

impl Arena {
    pub(crate) fn new(worker: Arc<str>, totals: Arc<PeakTotals>) -> Self {
        let (cursor, floor, padding, origin, detours, high_water, held, retired, in_use) =
            Default::default();
        let (chunks, pieces, large_blocks) = Default::default();
        let cold = SpinLock::new(Cold {
            chunks,
            pieces,
            large_blocks,
            peak: PeakTracker::new(totals.clone()),
        });
        let arena = Self {
            cursor,
            floor,
            padding,
            origin,
            detours,
            high_water,
            held,
            retired,
            in_use,
            cold,
            totals,
            worker,
        };
        arena.aim(NOWHERE, NOWHERE, NOWHERE);
        arena
    }

    #[inline]
    pub(crate) fn used(&self) -> usize {
        self.origin.get().wrapping_sub(self.cursor.get())
    }

    /// It wraps if it is read while the arena is busy.
    #[inline]
    fn live(&self) -> usize {
        self.used().wrapping_sub(self.padding.get())
    }

    /// A new chunk gets `pool_tag`, since it will serve other requests too.
    #[cold]
    pub(crate) fn bump_slowly(
        &self,
        store: &Store,
        pool_tag: Option<&'static str>,
        request: &Request,
    ) -> Result<usize> {
        request.validate()?;
        let Request { size, align, .. } = *request;
        if size == 0 {
            return Ok(align);
        }
        store.shared().fork_epoch.check()?;
        let mut cold = self.cold.lock();
        self.detours.set(self.detours.get() + 1);
        if store.shared().observer().is_some() {
            let piece = store.allocate_on_thread(&request.or_tag(pool_tag))?;
            let address = piece.address();
            cold.pieces.push((self.detours.get(), piece));
            return Ok(address);
        }
        let offset =
            (size >= LARGE).then(|| (cold.large_blocks.len() * STAGGER % ALIASING) & !(align - 1));
        let below = |cursor: usize| {
            let start = cursor.checked_sub(size + offset.unwrap_or(0))? & !(align - 1);
            Some(offset.map_or(start, |offset| start / ALIASING * ALIASING + offset))
        };
        let fitting = |cold: &Cold, cursor| {
            below(cursor)
                .filter(|&start| cold.chunks.last().is_some_and(|c| start >= c.block.address()))
        };
        let start = match fitting(&cold, self.cursor.get()) {
            Some(start) => start,
            None => {
                let chunk = self.new_chunk(store, &Request { tag: pool_tag, ..*request })?;
                self.aim(chunk.top, chunk.top, chunk.top + self.used());
                cold.chunks.push(chunk);
                fitting(&cold, self.cursor.get()).expect("the chunk was sized for it")
            }
        };
        self.padding.set(self.padding.get() + (self.cursor.get() - start - size));
        cold.large_blocks.extend(offset.map(|_| self.detours.get()));
        self.aim(start, cold.floor_below(start), self.origin.get());
        cold.peak.publish(self.live());
        Ok(start)
    }

    /// A chunk for the rest of the high-water mark, or failing that for the request alone.
    fn new_chunk(&self, store: &Store, request: &Request) -> Result<Chunk> {
        let needed = request.size + request.align + ALIASING;
        let expected = self.high_water.get().saturating_sub(self.used());
        let chunk = |size: usize| {
            let size = size.next_multiple_of(ALIASING).min(isize::MAX as usize);
            let block = store.allocate_chunk(&Request { size, align: ALIASING, ..*request })?;
            self.held.set(self.held.get() + size);
            Ok(Chunk { top: block.address() + size, block, added_at: self.detours.get() })
        };
        let chunk = |size| chunk(size).map_err(|error: Error| error.for_request_of(request.size));
        chunk(needed.max(expected).max(self.held.get() / 4).max(MIN_CHUNK))
            .or_else(|_| chunk(needed))
    }

    #[inline]
    pub(crate) fn mark(&self) -> Mark {
        Mark {
            cursor: self.cursor.get(),
            padding: self.padding.get(),
            origin: self.origin.get(),
            detours: self.detours.get(),
        }
    }

    /// Frees everything since `mark`, or with none, everything.
    #[inline(always)]
    pub(crate) fn rewind(&self, mark: Option<&Mark>) {
        if mark.is_some() || self.detours.get() != 0 {
            return self.rewind_slowly(mark);
        }
        // One chunk was enough, and the peak tracker has published nothing.
        let top = self.origin.get();
        let live = top - self.cursor.get() - self.padding.get();
        self.cursor.set(top);
        self.padding.set(0);
        self.retire(live);
        self.totals.observe(live);
    }

    #[inline]
    fn retire(&self, bytes: usize) {
        let retired = self.retired.load(Ordering::Relaxed).wrapping_add(bytes as u64);
        self.retired.store(retired, Ordering::Relaxed);
    }

    #[cold]
    pub(crate) fn rewind_slowly(&self, mark: Option<&Mark>) {
        let (outermost, mark, live) =
            (mark.is_none(), mark.copied().unwrap_or_default(), self.live());
        self.retire(live - mark.live());
        self.padding.set(mark.padding);
        let mut cold = self.cold.lock();
        while cold.pieces.pop_if(|(added_at, _)| *added_at > mark.detours).is_some() {}
        cold.peak.publish(live);
        cold.peak.publish(mark.live());
        // In one chunk, the blocks at each seam could need this much more padding.
        let seams = cold.chunks.len().saturating_sub(1) * ALIASING;
        self.high_water.set(self.high_water.get().max(self.used() + seams).min(MAX_KEPT));

        let suffices = |chunk: &Chunk| (self.high_water.get()..=MAX_KEPT).contains(&chunk.len());
        let older = cold.large_blocks.partition_point(|&placed_at| placed_at <= mark.detours);
        cold.large_blocks.truncate(older);
        let keep = if outermost {
            usize::from(cold.chunks.first().is_some_and(suffices))
        } else {
            cold.chunks.partition_point(|chunk| chunk.added_at <= mark.detours)
        };
        self.keep_chunks(&mut cold, keep);
        let top = cold.chunks.first().map_or(NOWHERE, |chunk| chunk.top);
        let (cursor, origin) = if outermost { (top, top) } else { (mark.cursor, mark.origin) };
        if outermost {
            self.detours.set(0);
            cold.chunks.iter_mut().for_each(|chunk| chunk.added_at = 0);
        } else {
            // The peak tracker has published, which the outermost scope must take back.
            self.detours.set(self.detours.get() + 1);
        }
        self.aim(cursor, cold.floor_below(cursor), origin);
    }

    /// Gives back the chunk of an arena that is in no scope, and forgets its high-water mark.
    pub(crate) fn empty(&self) {
        if let Some(_idle) = self.in_use.try_lock() {
            self.keep_chunks(&mut self.cold.lock(), 0);
            self.aim(NOWHERE, NOWHERE, NOWHERE);
            self.high_water.set(0);
        }
    }

    fn keep_chunks(&self, cold: &mut Cold, count: usize) {
        cold.chunks.truncate(count);
        self.held.set(cold.chunks.iter().map(Chunk::len).sum());
    }

    fn aim(&self, cursor: usize, floor: usize, origin: usize) {
        self.cursor.set(cursor);
        self.floor.set(floor);
        self.origin.set(origin);
    }

    fn total_requested(&self) -> u64 {
        self.retired.load(Ordering::Relaxed) + self.live().min(self.held.get()) as u64
    }
}

impl Chunk {
    fn len(&self) -> usize {
        self.top - self.block.address()
    }
}

impl Cold {
    fn floor_below(&self, cursor: usize) -> usize {
        let floor =
            |chunk: &Chunk| chunk.block.address().max(cursor.saturating_sub(PeakTracker::STEP));
        self.chunks.last().map_or(NOWHERE, floor)
    }
}

/// What one CPU worker's arena holds.
pub(crate) struct Scratch {
    pub worker: Arc<str>,
    pub live: usize,
    pub cached: usize,
    pub total_requested: u64,
}

/// The arenas of one pool, for its statistics and its `trim`.
#[derive(Default)]
pub(crate) struct Arenas(Mutex<Registry>);

#[derive(Default)]
struct Registry {
    arenas: Slab<Arc<Arena>>,
    /// What the workers that are gone had requested.
    total_requested: u64,
}

impl Arenas {
    pub(crate) fn add(&self, arena: Arc<Arena>) -> usize {
        self.0.lock().arenas.insert(arena)
    }

    pub(crate) fn remove(&self, place: usize) {
        let mut registry = self.0.lock();
        registry.total_requested += registry.arenas.remove(place).total_requested();
    }

    pub(crate) fn empty_the_idle(&self) {
        self.0.lock().arenas.iter().for_each(|(_, arena)| arena.empty());
    }

    pub(crate) fn scratch(&self) -> Vec<Scratch> {
        let figures = |(_, arena): (usize, &Arc<Arena>)| Scratch {
            worker: arena.worker.clone(),
            live: arena.live().min(arena.held.get()),
            cached: arena.held.get().saturating_sub(arena.used()),
            total_requested: arena.total_requested(),
        };
        self.0.lock().arenas.iter().map(figures).collect()
    }

    /// The store counts a chunk as padding. This says what it really holds.
    pub(crate) fn tally(&self, usage: &mut Usage) {
        let registry = self.0.lock();
        usage.total_requested_bytes += registry.total_requested;
        for (_, arena) in &registry.arenas {
            // Bounded, since a busy arena's figures are read at different moments.
            let held = arena.held.get().min(usage.padding_bytes);
            let used = arena.used().min(held);
            let live = arena.live().min(used);
            usage.live_bytes += live;
            usage.padding_bytes -= held - (used - live);
            usage.cached_bytes += held - used;
            usage.total_requested_bytes += arena.total_requested();
        }
        usage.peak_live_bytes = usage.peak_live_bytes.max(usage.live_bytes);
    }
}
