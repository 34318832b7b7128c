//! The two levels of a store's memory.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::shared::Shared;
use crate::cache::{Cache, Key, Table};
use crate::heap::Heap;
use crate::policy::Obstacles;
use crate::sync::Mutex;
use crate::sync::unmodelled::AtomicBool;

/// How long a request that does not fit may wait.
#[derive(Clone, Copy, Default)]
pub(crate) struct Waiting {
    /// For anything that another thread or stream could free.
    pub timeout: Duration,
    /// For blocks that are freed already, if they would be enough.
    pub grace: Duration,
}

/// The caches, and the heap behind them. Locks are taken in the order backing, free list, cache.
pub(super) struct Tiers {
    pub shared: Arc<Shared>,
    pub caches: Table<Shared>,
    pub heap: Heap,
    pub waiting: Waiting,
    /// Whether a thread has wanted memory that another's stream had freed.
    pub is_shared: AtomicBool,
    last_taker: Mutex<Key>,
}

impl Tiers {
    pub(super) fn new(shared: Shared, heap: Heap, waiting: Waiting) -> Self {
        let shared = Arc::new(shared);
        let caches = Table::new(shared.clone(), shared.totals.clone());
        Self {
            shared,
            caches,
            heap,
            waiting,
            is_shared: false.into(),
            last_taker: Mutex::new(Key::VACANT),
        }
    }

    /// Notes that a cache needs more than the free list has, and returns the last one that did. If
    /// caches take turns, that one has the memory.
    pub(super) fn on_shortage(&self, cache: &Cache) -> Option<&Cache> {
        let key = cache.lock().key();
        let last = std::mem::replace(&mut *self.last_taker.lock(), key);
        self.caches.find(last).map(|slot| &slot.cache)
    }

    /// What keeps out a request that the cache `asking` makes on this thread.
    pub(super) fn obstacles(&self, asking: &Cache) -> Obstacles {
        let (asking, stuck) = (asking.lock().key(), self.heap.stuck());
        let mut obstacles = Obstacles { own: stuck, lasting: stuck, ..Obstacles::default() };
        self.caches.iter().for_each(|cache| cache.lock().add_obstacles(asking, &mut obstacles));
        obstacles
    }
}
