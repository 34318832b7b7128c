//! The peak of live bytes over many lanes, without a shared write for each block.

use crossbeam_utils::CachePadded;

use crate::sync::{AtomicUsize, Ordering};

/// The sum of what a store's gauges have published, and the highest total that any has seen.
#[derive(Default)]
pub(crate) struct Totals(CachePadded<(AtomicUsize, AtomicUsize)>);

impl Totals {
    pub(crate) fn peak(&self) -> usize {
        self.0.1.load(Ordering::Relaxed)
    }

    /// Raises the peak, if the published bytes and `unpublished` more exceed it.
    #[inline]
    pub(crate) fn observe(&self, unpublished: isize) {
        let (sum, peak) = &*self.0;
        let total = sum.load(Ordering::Relaxed).wrapping_add_signed(unpublished);
        if total > peak.load(Ordering::Relaxed) {
            peak.fetch_max(total, Ordering::Relaxed);
        }
    }
}

/// One lane's or arena's share of the totals. It knows its own live bytes exactly, and each other
/// gauge's to within [`Gauge::STEP`].
#[derive(Default)]
pub(crate) struct Gauge {
    published: usize,
}

impl Gauge {
    pub(crate) const STEP: usize = 4 << 20;

    #[inline]
    pub(crate) fn rose_to(&mut self, live: usize, totals: &Totals) {
        totals.observe(live.wrapping_sub(self.published) as isize);
        if live > self.published + Self::STEP {
            self.publish(live, totals);
        }
    }

    #[inline]
    pub(crate) fn fell_to(&mut self, live: usize, totals: &Totals) {
        if live + Self::STEP < self.published {
            self.publish(live, totals);
        }
    }

    #[inline]
    pub(crate) fn publish(&mut self, live: usize, totals: &Totals) {
        if live != self.published {
            totals.0.0.fetch_add(live.wrapping_sub(self.published), Ordering::Relaxed);
            self.published = live;
        }
    }
}
