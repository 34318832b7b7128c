//! The peak of live bytes over many lanes, without a shared write for each block.

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicUsize, Ordering};

/// The sum of what a store's gauges have published, and the highest total that any has seen.
#[derive(Default)]
pub(crate) struct Totals(CachePadded<(AtomicUsize, AtomicUsize)>);

impl Totals {
    #[inline]
    pub(crate) fn peak(&self) -> usize {
        self.0.1.load(Ordering::Relaxed)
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

/// One lane's or arena's share of the totals. What it has published is within [`Gauge::STEP`] of its
/// live bytes.
#[derive(Default)]
pub(crate) struct Gauge {
    /// Between these two, live bytes need no publishing, and made no new peak when last checked.
    low: usize,
    high: usize,
    published: usize,
}

impl Gauge {
    pub(crate) const STEP: usize = 4 << 20;

    #[inline(always)]
    pub(crate) fn rose_to(&mut self, live: usize, totals: &Totals) {
        if live > self.high {
            self.check(live, totals);
        }
    }

    #[inline(always)]
    pub(crate) fn fell_to(&mut self, live: usize, totals: &Totals) {
        if live < self.low {
            self.publish(live, totals);
        }
    }

    #[inline(never)]
    fn check(&mut self, live: usize, totals: &Totals) {
        self.report(
            live,
            if live > self.published + Self::STEP { live } else { self.published },
            totals,
        );
    }

    #[inline(never)]
    pub(crate) fn publish(&mut self, live: usize, totals: &Totals) {
        self.report(live, live, totals);
    }

    fn report(&mut self, live: usize, published: usize, totals: &Totals) {
        let (sum, peak) = &*totals.0;
        let change = published.wrapping_sub(std::mem::replace(&mut self.published, published));
        let sum = match change {
            0 => sum.load(Ordering::Relaxed),
            _ => sum.fetch_add(change, Ordering::Relaxed).wrapping_add(change),
        };
        totals.raise_peak(sum - published + live);
        self.low = published.saturating_sub(Self::STEP);
        self.high = published + peak.load(Ordering::Relaxed).saturating_sub(sum).min(Self::STEP);
    }
}
