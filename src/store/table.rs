//! Finds a lane without a lock.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::lane::{Key, Lane};
use super::{Order, RawBlock, Shared};
use crate::error::Result;
use crate::order::Timeline;
use crate::sync::{AtomicU64, AtomicUsize, Mutex, OnceLock, Ordering};

const BUCKET_BITS: u32 = if cfg!(loom) { 0 } else { 9 };
/// A sweep for abandoned streams is due when the lanes in use have doubled, and this many more.
const SWEEP_SLACK: usize = 4;

type Link = OnceLock<Box<Entry>>;

/// A hash table whose chains only grow. A lane is never freed before its store, so readers need no
/// protection: a retired one is vacant until another key of its bucket takes it.
#[derive(Default)]
pub(super) struct Table {
    buckets: OnceLock<Box<[Link; 1 << BUCKET_BITS]>>,
    /// Bit `b` is set if bucket `b` has a chain, so that a walk need not look at them all.
    chains: [AtomicU64; (1_usize << BUCKET_BITS).div_ceil(64)],
    /// Held to bind or retire a lane.
    editing: Mutex<()>,
    bound: AtomicUsize,
    bound_after_sweep: AtomicUsize,
}

struct Entry {
    /// The hash of the lane's key, or 0 if it is vacant. A hint: the lane checks the key itself.
    hash: AtomicU64,
    next: Link,
    lane: Lane,
}

#[inline]
fn bucket_of(hash: u64) -> usize {
    hash.checked_shr(64 - BUCKET_BITS).unwrap_or(0) as usize
}

impl Table {
    #[inline(always)]
    pub(super) fn allocate(&self, key: Key, order: &Order) -> Option<RawBlock> {
        self.find(key)?.allocate(key, order)
    }

    /// The lane that is probably the one for `key`.
    #[inline(always)]
    pub(super) fn find(&self, key: Key) -> Option<&Lane> {
        let hash = key.hash();
        let mut chain = self.chain(bucket_of(hash));
        Some(&chain.find(|entry| entry.hash.load(Ordering::Relaxed) == hash)?.lane)
    }

    /// An empty lease on the lane of `key`, which is bound to `timeline()` if it is new.
    pub(super) fn join(
        &self,
        key: Key,
        order: &Order,
        shared: &Arc<Shared>,
        timeline: impl FnOnce() -> Result<Option<Arc<Timeline>>>,
    ) -> Result<RawBlock> {
        let (hash, bucket) = (key.hash(), bucket_of(key.hash()));
        let with_hash =
            |hash| self.chain(bucket).filter(move |e| e.hash.load(Ordering::Relaxed) == hash);
        let existing = || with_hash(hash).find_map(|entry| entry.lane.join(key, order));
        if let Some(lease) = existing() {
            return Ok(lease);
        }
        let timeline = timeline()?;
        let _editing = self.editing.lock();
        if let Some(lease) = existing() {
            return Ok(lease);
        }
        let entry = with_hash(0).next().unwrap_or_else(|| self.append(bucket, shared));
        let lease = entry.lane.bind(key, timeline, order);
        entry.hash.store(hash, Ordering::Relaxed);
        self.bound.fetch_add(1, Ordering::Relaxed);
        Ok(lease)
    }

    /// Retires the empty lanes that are `unwanted`, which lets go of their streams. The caller holds
    /// the heap's backing, so that no memory is on its way back to one.
    pub(super) fn retire(&self, unwanted: impl Fn(&Lane) -> bool) {
        for entry in self.entries().filter(|entry| unwanted(&entry.lane)) {
            let editing = self.editing.lock();
            if let Some(remains) = entry.lane.vacate() {
                entry.hash.store(0, Ordering::Relaxed);
                self.bound.fetch_sub(1, Ordering::Relaxed);
                // Dropping them may destroy the stream.
                drop(editing);
                drop(remains);
            }
        }
        self.bound_after_sweep.store(self.bound.load(Ordering::Relaxed), Ordering::Relaxed);
    }

    pub(super) fn is_due_for_sweep(&self) -> bool {
        let allowed = 2 * self.bound_after_sweep.load(Ordering::Relaxed) + SWEEP_SLACK;
        self.bound.load(Ordering::Relaxed) >= allowed
    }

    /// Every lane, vacant ones included.
    pub(super) fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.entries().map(|entry| &entry.lane)
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        let buckets = self.chains.iter().enumerate().flat_map(|(word, bits)| {
            let bits = bits.load(Ordering::Acquire);
            (0..64).filter(move |bit| bits >> bit & 1 != 0).map(move |bit| word * 64 + bit)
        });
        buckets.flat_map(|bucket| self.chain(bucket))
    }

    #[inline]
    fn chain(&self, bucket: usize) -> impl Iterator<Item = &Entry> {
        let mut link = self.buckets.get().map(|buckets| &buckets[bucket]);
        std::iter::from_fn(move || {
            let entry = &**link?.get()?;
            link = Some(&entry.next);
            Some(entry)
        })
    }

    fn append(&self, bucket: usize, shared: &Arc<Shared>) -> &Entry {
        let buckets =
            self.buckets.get_or_init(|| Box::new(std::array::from_fn(|_| Link::default())));
        let end = self.chain(bucket).last().map_or(&buckets[bucket], |last| &last.next);
        let entry = end.get_or_init(|| {
            let (hash, next) = Default::default();
            Box::new(Entry { hash, next, lane: Lane::new(shared.clone()) })
        });
        self.chains[bucket / 64].fetch_or(1 << (bucket % 64), Ordering::Release);
        entry
    }
}
