//! Finds a cache without a lock.

use std::sync::Arc;

use super::Cache;
use super::peak::PeakTotals;
use super::state::{CacheState, Key};
use crate::error::Result;
use crate::order::Timeline;
use crate::policy;
use crate::sync::{AtomicU64, AtomicUsize, Mutex, OnceLock, Ordering, SpinLock};

const BUCKET_BITS: u32 = if cfg!(loom) { 0 } else { 9 };

type Link<S> = OnceLock<Box<Entry<S>>>;

/// A hash table whose chains only grow. A cache is never freed before its table, so readers need no
/// protection: a retired one is vacant until another key of its bucket takes it.
pub(crate) struct Table<S> {
    buckets: OnceLock<Box<[Link<S>; 1 << BUCKET_BITS]>>,
    /// Bit `b` is set if bucket `b` has a chain, so that a walk need not look at them all.
    chains: [AtomicU64; (1_usize << BUCKET_BITS).div_ceil(64)],
    /// Held to bind or retire a cache.
    editing: Mutex<()>,
    bound: AtomicUsize,
    bound_after_sweep: AtomicUsize,
    shared: Arc<S>,
    totals: Arc<PeakTotals>,
}

/// A cache beside what its store shares with all of them, so that a block needs one pointer for both.
/// It is aligned so that no two share a line of the CPU's cache, or a pair that is fetched together.
#[repr(align(128))]
pub(crate) struct Slot<S> {
    pub shared: Arc<S>,
    pub cache: Cache,
}

struct Entry<S> {
    /// The hash of the cache's key, or 0 if it is vacant. Only a hint: the key itself is under the lock.
    hash: AtomicU64,
    next: Link<S>,
    slot: Slot<S>,
}

#[inline]
fn bucket_of(hash: u64) -> usize {
    hash.checked_shr(64 - BUCKET_BITS).unwrap_or(0) as usize
}

impl<S> Table<S> {
    pub(crate) fn new(shared: Arc<S>, totals: Arc<PeakTotals>) -> Self {
        let (buckets, chains, editing, bound, bound_after_sweep) = Default::default();
        Self { buckets, chains, editing, bound, bound_after_sweep, shared, totals }
    }

    /// The cache that is probably the one for `key`.
    #[inline(always)]
    pub(crate) fn find(&self, key: Key) -> Option<&Slot<S>> {
        let hash = key.hash();
        let mut chain = self.chain(bucket_of(hash));
        Some(&chain.find(|entry| entry.hash.load(Ordering::Relaxed) == hash)?.slot)
    }

    /// Has `join` take a handle to the cache of `key`, which is bound to `timeline()` if it is new.
    pub(crate) fn join<H>(
        &self,
        key: Key,
        timeline: impl FnOnce() -> Result<Option<Arc<Timeline>>>,
        join: impl Fn(&Slot<S>, &mut CacheState) -> H,
    ) -> Result<H> {
        let (hash, bucket) = (key.hash(), bucket_of(key.hash()));
        let with_hash =
            |hash| self.chain(bucket).filter(move |e| e.hash.load(Ordering::Relaxed) == hash);
        let existing = || {
            with_hash(hash).find_map(|Entry { slot, .. }| {
                let mut state = slot.cache.lock();
                (state.key() == key).then(|| join(slot, &mut state))
            })
        };
        if let Some(handle) = existing() {
            return Ok(handle);
        }
        let timeline = timeline()?;
        let _editing = self.editing.lock();
        if let Some(handle) = existing() {
            return Ok(handle);
        }
        let entry = with_hash(0).next().unwrap_or_else(|| self.append(bucket));
        let mut state = entry.slot.cache.lock();
        state.bind(key, timeline);
        entry.hash.store(hash, Ordering::Relaxed);
        self.bound.fetch_add(1, Ordering::Relaxed);
        Ok(join(&entry.slot, &mut state))
    }

    /// Retires the empty caches that are `unwanted`, which lets go of their streams. The caller holds
    /// the heap's backing, so that no memory is on its way back to one.
    pub(crate) fn retire(&self, unwanted: impl Fn(&Cache) -> bool) {
        for entry in self.entries().filter(|entry| unwanted(&entry.slot.cache)) {
            let editing = self.editing.lock();
            let mut state = entry.slot.cache.lock();
            if state.is_spent() {
                let timeline = state.vacate();
                entry.hash.store(0, Ordering::Relaxed);
                self.bound.fetch_sub(1, Ordering::Relaxed);
                // The timeline goes last, since its drop may destroy the stream.
                drop((state, editing, timeline));
            }
        }
        self.bound_after_sweep.store(self.bound.load(Ordering::Relaxed), Ordering::Relaxed);
    }

    pub(crate) fn is_sweep_due(&self) -> bool {
        let before = self.bound_after_sweep.load(Ordering::Relaxed);
        policy::is_sweep_due(self.bound.load(Ordering::Relaxed), before)
    }

    /// Every cache, vacant ones included.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Cache> {
        self.slots().map(|slot| &slot.cache)
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = &Slot<S>> {
        self.entries().map(|entry| &entry.slot)
    }

    fn entries(&self) -> impl Iterator<Item = &Entry<S>> {
        let buckets = self.chains.iter().enumerate().flat_map(|(word, bits)| {
            let bits = bits.load(Ordering::Acquire);
            (0..64).filter(move |bit| bits >> bit & 1 != 0).map(move |bit| word * 64 + bit)
        });
        buckets.flat_map(|bucket| self.chain(bucket))
    }

    #[inline]
    fn chain(&self, bucket: usize) -> impl Iterator<Item = &Entry<S>> {
        let mut link = self.buckets.get().map(|buckets| &buckets[bucket]);
        std::iter::from_fn(move || {
            let entry = &**link?.get()?;
            link = Some(&entry.next);
            Some(entry)
        })
    }

    fn append(&self, bucket: usize) -> &Entry<S> {
        let buckets =
            self.buckets.get_or_init(|| Box::new(std::array::from_fn(|_| Link::default())));
        let end = self.chain(bucket).last().map_or(&buckets[bucket], |last| &last.next);
        let entry = end.get_or_init(|| {
            let (hash, next) = Default::default();
            let cache = Cache(SpinLock::new(CacheState::vacant(self.totals.clone())));
            Box::new(Entry { hash, next, slot: Slot { shared: self.shared.clone(), cache } })
        });
        self.chains[bucket / 64].fetch_or(1 << (bucket % 64), Ordering::Release);
        entry
    }
}
