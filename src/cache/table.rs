//! Finds a cache without a lock.

use std::sync::Arc;

use super::Cache;
use super::blocks::BlockId;
use super::key::Key;
use super::peak::PeakTotals;
use super::state::CacheState;
use crate::error::Result;
use crate::order::Home;
use crate::policy::{self, CONTENDED};
use crate::sync::{
    AtomicU64, AtomicUsize, Mutex, OnceLock, Ordering, SpinGuard, SpinLock, unmodelled,
};

const BUCKET_BITS: u32 = if cfg!(loom) { 0 } else { 10 };
const BRANCH_BITS: u32 = if cfg!(loom) { 0 } else { 2 };

type Link<S> = OnceLock<Box<Slot<S>>>;

/// A hash table whose buckets are trees that only grow: the next bits of a hash choose each branch. A cache
/// is never freed before its table, so readers need no protection. A retired one is vacant until another
/// key whose path it is on takes it.
pub(crate) struct Table<S> {
    buckets: OnceLock<Box<[Link<S>; 1 << BUCKET_BITS]>>,
    /// Bit `b` is set if bucket `b` has a tree, so that a walk need not look at them all.
    trees: [AtomicU64; (1_usize << BUCKET_BITS).div_ceil(64)],
    /// Held to bind or retire a cache.
    editing: Mutex<()>,
    bound: AtomicUsize,
    bound_after_sweep: AtomicUsize,
    shared: Arc<S>,
}

/// A cache beside what its store shares with all of them, so that a block needs one pointer for both.
/// What comes before the cache is seldom written, and has a line of the CPU's cache to itself.
#[repr(C, align(128))]
pub(crate) struct Slot<S> {
    /// The hash of the cache's key, or 0 if it is vacant. Only a hint: the key itself is under the lock.
    hash: AtomicU64,
    pub shared: Arc<S>,
    /// How often a warm call has waited for the lock, up to [`CONTENDED`].
    waits: AtomicUsize,
    /// As in the cache's key.
    thread: unmodelled::AtomicU32,
    pub cache: Cache,
    branches: [Link<S>; 1 << BRANCH_BITS],
}

/// The warm paths.
impl<S> Slot<S> {
    #[inline(always)]
    pub(crate) fn is_contended(&self) -> bool {
        !cfg!(loom) && self.waits.load(Ordering::Relaxed) >= CONTENDED
    }

    #[inline(always)]
    pub(crate) fn lock_to_free(&self) -> SpinGuard<'_, CacheState> {
        self.cache.state.lock_counting(&self.waits, CONTENDED)
    }

    #[inline(always)]
    pub(crate) fn lock_to_allocate(&self) -> SpinGuard<'_, CacheState> {
        let mut state = self.lock_to_free();
        if state.arrivals.is_some() {
            self.cache.inbox.deliver_some(&mut state);
        }
        state
    }

    /// Leaves a block and its handle for the cache's own thread to free, if that is another. The cache may
    /// be gone when this returns `Ok`.
    #[inline(never)]
    pub(crate) fn post(&self, id: BlockId, stamp: u64) -> Result<(), BlockId> {
        let owner = self.thread.load(Ordering::Relaxed);
        let is_remote = owner != 0 && owner != Key::of_this_thread().thread;
        if !is_remote {
            return Err(id);
        }
        // A full inbox has not been noticed yet, or its thread has gone quiet.
        self.cache.inbox.post(id, stamp).inspect_err(|_| drop(self.cache.lock()))
    }
}

/// The next `bits` of a hash, from the top, and the rest of it.
#[inline(always)]
fn split(hash: u64, bits: u32) -> (usize, u64) {
    (hash.checked_shr(64 - bits).unwrap_or(0) as usize, hash << bits)
}

impl<S> Table<S> {
    pub(crate) fn new(shared: Arc<S>) -> Self {
        let (buckets, trees, editing, bound, bound_after_sweep) = Default::default();
        Self { buckets, trees, editing, bound, bound_after_sweep, shared }
    }

    /// The cache that is probably the one for `key`.
    #[inline(always)]
    pub(crate) fn find(&self, key: Key) -> Option<&Slot<S>> {
        let hash = key.hash();
        let (bucket, mut rest) = split(hash, BUCKET_BITS);
        let mut slot = self.buckets.get()?[bucket].get()?;
        while slot.hash.load(Ordering::Relaxed) != hash {
            let branch;
            (branch, rest) = split(rest, BRANCH_BITS);
            slot = slot.branches[branch].get()?;
        }
        Some(slot)
    }

    /// The links that a hash follows, up to the first empty one.
    fn path(&self, hash: u64) -> impl Iterator<Item = &Link<S>> {
        let (bucket, rest) = split(hash, BUCKET_BITS);
        let first = self.buckets.get().map(|buckets| (&buckets[bucket], rest));
        let links = std::iter::successors(first, |&(link, rest)| {
            let (branch, rest) = split(rest, BRANCH_BITS);
            Some((&link.get()?.branches[branch], rest))
        });
        links.map(|(link, _)| link)
    }

    /// Has `join` take a handle to the cache of `key`. A new one gets its home and totals from `binding`.
    pub(crate) fn join<H>(
        &self,
        key: Key,
        binding: impl FnOnce() -> Result<(Option<Arc<Home>>, Arc<PeakTotals>)>,
        join: impl Fn(&Slot<S>, &mut CacheState) -> H,
    ) -> Result<H> {
        let with_hash = |hash| {
            let slots = self.path(key.hash()).map_while(Link::get);
            slots.filter(move |slot| slot.hash.load(Ordering::Relaxed) == hash)
        };
        let existing = || {
            with_hash(key.hash()).find_map(|slot| {
                let mut state = slot.cache.lock();
                (state.key() == key).then(|| join(slot, &mut state))
            })
        };
        if let Some(handle) = existing() {
            return Ok(handle);
        }
        let (home, totals) = binding()?;
        let _editing = self.editing.lock();
        if let Some(handle) = existing() {
            return Ok(handle);
        }
        let slot = with_hash(0)
            .next()
            .map(|slot| &**slot)
            .unwrap_or_else(|| self.append(key.hash(), &totals));
        let mut state = slot.cache.lock();
        state.bind(key, home, totals);
        slot.waits.store(0, Ordering::Relaxed);
        slot.thread.store(key.thread, Ordering::Relaxed);
        slot.hash.store(key.hash(), Ordering::Relaxed);
        self.bound.fetch_add(1, Ordering::Relaxed);
        Ok(join(slot, &mut state))
    }

    /// Retires the empty caches that are `unwanted`, which lets go of their streams. The caller holds
    /// the heap's backing, so that no memory is on its way back to one.
    pub(crate) fn retire(&self, unwanted: impl Fn(&Cache) -> bool) {
        for slot in self.slots().filter(|slot| unwanted(&slot.cache)) {
            let editing = self.editing.lock();
            let mut state = slot.cache.lock();
            if state.is_spent() {
                let home = state.vacate();
                slot.hash.store(0, Ordering::Relaxed);
                self.bound.fetch_sub(1, Ordering::Relaxed);
                // The home goes last, since its drop may destroy the stream.
                drop((state, editing, home));
            }
        }
        self.bound_after_sweep.store(self.len(), Ordering::Relaxed);
    }

    /// How many caches are bound.
    pub(crate) fn len(&self) -> usize {
        self.bound.load(Ordering::Relaxed)
    }

    pub(crate) fn is_sweep_due(&self) -> bool {
        policy::is_sweep_due(self.len(), self.bound_after_sweep.load(Ordering::Relaxed))
    }

    /// Every cache, vacant ones included.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Cache> {
        self.slots().map(|slot| &slot.cache)
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = &Slot<S>> {
        let buckets = self.trees.iter().enumerate().flat_map(|(word, bits)| {
            let first = Some(bits.load(Ordering::Acquire)).filter(|&bits| bits != 0);
            let rest =
                std::iter::successors(first, |bits| Some(bits & (bits - 1)).filter(|&b| b != 0));
            rest.map(move |bits| word * 64 + bits.trailing_zeros() as usize)
        });
        let mut roots = buckets.filter_map(|bucket| self.buckets.get()?[bucket].get());
        let mut below = Vec::new();
        std::iter::from_fn(move || {
            let slot: &Slot<S> = below.pop().or_else(|| roots.next())?;
            below.extend(slot.branches.iter().filter_map(Link::get));
            Some(slot)
        })
    }

    fn append(&self, hash: u64, totals: &Arc<PeakTotals>) -> &Slot<S> {
        self.buckets.get_or_init(|| Box::new(std::array::from_fn(|_| Link::default())));
        let slot = self.path(hash).last().expect("there are buckets").get_or_init(|| {
            let (hash, waits, thread, inbox, branches) = Default::default();
            let cache = Cache { state: SpinLock::new(CacheState::vacant(totals.clone())), inbox };
            Box::new(Slot { hash, shared: self.shared.clone(), waits, thread, cache, branches })
        });
        let (bucket, _) = split(hash, BUCKET_BITS);
        self.trees[bucket / 64].fetch_or(1 << (bucket % 64), Ordering::Release);
        slot
    }
}
