//! The peak of live bytes over many caches, without a shared write for each block.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicUsize, Ordering};

/// The sum of what a store's trackers have published, and the highest total that any has seen.
#[derive(Default)]
pub(crate) struct PeakTotals(CachePadded<(AtomicUsize, AtomicUsize)>, Option<Arc<Self>>);

impl PeakTotals {
    /// The totals of a partition, which count towards those of its store too.
    pub(crate) fn within(whole: Arc<Self>) -> Self {
        Self(CachePadded::default(), Some(whole))
    }

    #[inline]
    pub(crate) fn peak(&self) -> usize {
        self.0.1.load(Ordering::Relaxed)
    }

    /// What the peak would be with `more` live bytes.
    pub(crate) fn peak_with(&self, more: usize) -> usize {
        self.peak().max(self.0.0.load(Ordering::Relaxed) + more)
    }

    pub(crate) fn reset(&self) {
        self.0.1.store(self.0.0.load(Ordering::Relaxed), Ordering::Relaxed);
    }

    /// Raises the peak, if the published bytes and `unpublished` more exceed it.
    #[inline]
    pub(crate) fn observe(&self, unpublished: usize) {
        self.raise_peak(self.0.0.load(Ordering::Relaxed) + unpublished);
    }

    #[inline]
    fn raise_peak(&self, total: usize) {
        if total > self.peak() {
            self.0.1.fetch_max(total, Ordering::Relaxed);
        }
    }
}

/// One cache's or arena's share of the totals. What it has published is within
/// [`STEP`](Self::STEP) of its live bytes.
pub(crate) struct PeakTracker {
    /// Between these two, live bytes need no publishing, and made no new peak when last checked.
    low: usize,
    high: usize,
    published: usize,
    totals: Arc<PeakTotals>,
    /// Live bytes that are asleep take no room.
    is_asleep: bool,
}

impl PeakTracker {
    pub(crate) const STEP: usize = 4 << 20;

    pub(crate) fn new(totals: Arc<PeakTotals>) -> Self {
        Self { low: 0, high: 0, published: 0, totals, is_asleep: false }
    }

    pub(super) fn on_sleep_or_wake(&mut self, is_asleep: bool, live: usize) {
        self.is_asleep = is_asleep;
        self.publish(live);
    }

    #[inline(always)]
    pub(super) fn on_rise(&mut self, live: usize) {
        if live > self.high {
            self.check(live);
        }
    }

    #[inline(always)]
    pub(super) fn on_fall(&mut self, live: usize) {
        if live < self.low {
            self.publish(live);
        }
    }

    #[inline(never)]
    fn check(&mut self, live: usize) {
        self.report(live, if live > self.published + Self::STEP { live } else { self.published });
    }

    #[inline(never)]
    pub(crate) fn publish(&mut self, live: usize) {
        self.report(live, live);
    }

    fn report(&mut self, live: usize, published: usize) {
        let (live, published) = if self.is_asleep { (0, 0) } else { (live, published) };
        let change = published.wrapping_sub(std::mem::replace(&mut self.published, published));
        let mut headroom = Self::STEP;
        for totals in std::iter::successors(Some(&self.totals), |totals| totals.1.as_ref()) {
            let sum = match change {
                0 => totals.0.0.load(Ordering::Relaxed),
                _ => totals.0.0.fetch_add(change, Ordering::Relaxed).wrapping_add(change),
            };
            totals.raise_peak(sum - published + live);
            headroom = headroom.min(totals.peak().saturating_sub(sum));
        }
        self.low = published.saturating_sub(Self::STEP);
        self.high = published + headroom;
    }
}
