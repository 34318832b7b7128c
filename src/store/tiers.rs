//! The two levels of a store's memory.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::lenders::Lenders;
use super::partitions::Partitions;
use super::shared::Shared;
use crate::cache::{Cache, Table};
use crate::heap::Heap;
use crate::order::Timelines;
use crate::policy::{self, Obstacles};
use crate::sync::unmodelled::AtomicBool;

/// What a store does when it runs short.
#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    /// How long a request may wait for anything that another thread or stream could free.
    pub timeout: Duration,
    /// How long it may wait for blocks that are freed already, if they would be enough.
    pub grace: Duration,
    pub slack: Option<f64>,
}

/// The caches, and the heap behind them. Locks are taken in the order backing, free list, lenders, cache.
pub(super) struct Tiers {
    pub shared: Arc<Shared>,
    pub caches: Table<Shared>,
    pub heap: Heap,
    pub settings: Settings,
    pub timelines: Timelines,
    pub lenders: Lenders,
    pub partitions: Partitions,
    /// Once it is set, a trim keeps nothing.
    pub is_closing: AtomicBool,
}

impl Tiers {
    pub(super) fn new(shared: Shared, heap: Heap, settings: Settings) -> Self {
        let (shared, (timelines, lenders, partitions, is_closing)) =
            (Arc::new(shared), Default::default());
        let caches = Table::new(shared.clone());
        Self { shared, caches, heap, settings, timelines, lenders, partitions, is_closing }
    }

    /// How much the heap may have before it works to avoid growth, once a block of `len` is live too.
    pub(super) fn allowance(&self, len: usize) -> usize {
        let peak = self.shared.totals.peak_with(len);
        policy::allowance(peak, self.settings.slack, self.heap.step()).min(self.heap.ceiling())
    }

    /// Whether growth for a block of `len` could exceed that.
    pub(super) fn is_tight(&self, len: usize) -> bool {
        self.heap.reserved().saturating_add(len) > self.allowance(len)
    }

    /// What keeps out a request of the cache `asking`.
    pub(super) fn obstacles(&self, asking: &Cache) -> Obstacles {
        let asking = asking.lock().key();
        let mut obstacles = Obstacles { lasting: self.heap.stuck(), ..Obstacles::default() };
        self.caches.iter().for_each(|cache| cache.lock().add_obstacles(asking, &mut obstacles));
        obstacles
    }
}
