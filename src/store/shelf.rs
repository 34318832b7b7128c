//! The ranges of one lane: allocated, recently freed, and free.
#![forbid(unsafe_code)]

use super::{Order, SMALL};
use crate::heap::Zone;
use crate::range::{Extent, GRAIN, Placed, RangeId, Ranges};

/// What is known of a live block.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub requested: usize,
    pub tag: Option<&'static str>,
    /// The worker's number in the pool's roster, or 0.
    pub worker: u32,
    /// Whether the block is pinned, and a stream has used it.
    pub transferred: bool,
}

impl Label {
    /// A copy made field by field. To copy it whole, or pass its address, would keep it in memory on the
    /// fast path, where narrow stores followed by wide loads stall the CPU.
    #[inline(always)]
    pub(super) fn spill(&self) -> Self {
        Self { ..*self }
    }
}

/// An allocated range of a shelf.
pub(super) struct Claim {
    pub zone: Zone,
    pub id: RangeId,
}

const RECENT: usize = if cfg!(loom) { 2 } else { 32 };

/// Programs ask for the same few sizes again and again. So the small block freed last of each size
/// stays whole, and serves the next request for just that size with no splitting or merging. There
/// are no size classes: nothing is rounded beyond the grain.
#[derive(Default)]
pub(super) struct Shelf {
    /// A range that is allocated here, but has no label, is recent or pending.
    zones: [Ranges<Option<Label>>; Zone::ALL.len()],
    recent: [Option<Recent>; RECENT],
}

struct Recent {
    claim: Claim,
    start: usize,
    len: usize,
    stamp: u64,
}

#[inline]
fn recent_slot(len: usize) -> usize {
    // Fibonacci hashing, since the common sizes are powers of two.
    ((len / GRAIN) as u32).wrapping_mul(0x9E37_79B1) as usize >> (32 - RECENT.ilog2())
}

impl Shelf {
    #[inline(always)]
    pub(super) fn allocate(&mut self, order: &Order) -> Option<Placed> {
        let Order { len, align, zone, ref label } = *order;
        let fits =
            |r: &mut Recent| r.len == len && r.claim.zone == zone && r.start & (align - 1) == 0;
        let Some(Recent { claim, start, stamp, .. }) = self.recent[recent_slot(len)].take_if(fits)
        else {
            return self.split_off(len, align, zone, &label.spill());
        };
        *self.label_mut(&claim) = Some(label.spill());
        Some(Placed { id: claim.id, start, stamp })
    }

    #[inline(never)]
    fn split_off(&mut self, len: usize, align: usize, zone: Zone, label: &Label) -> Option<Placed> {
        self.zones[zone as usize].allocate(len, align, Some(*label))
    }

    /// Takes the label off a block, and returns it with the block's extent.
    #[inline(always)]
    pub(super) fn unlabel(&mut self, claim: &Claim) -> (Extent, usize) {
        let requested = self.label_mut(claim).take().map_or(0, |label| label.requested);
        (self.extent(claim), requested)
    }

    #[inline(always)]
    pub(super) fn free(&mut self, claim: Claim, Extent { start, len, .. }: Extent, stamp: u64) {
        if len >= SMALL {
            return self.merge(claim, stamp);
        }
        if let Some(older) = self.recent[recent_slot(len)].take() {
            self.merge(older.claim, older.stamp);
        }
        self.recent[recent_slot(len)] = Some(Recent { claim, start, len, stamp });
    }

    #[inline(never)]
    pub(super) fn merge(&mut self, claim: Claim, stamp: u64) {
        self.zones[claim.zone as usize].free(claim.id, stamp);
    }

    /// Merges the recent blocks into the free ranges.
    pub(super) fn flush(&mut self) {
        for slot in 0..RECENT {
            if let Some(Recent { claim, stamp, .. }) = self.recent[slot].take() {
                self.merge(claim, stamp);
            }
        }
    }

    pub(super) fn idle_bytes(&self) -> usize {
        let recent: usize = self.recent.iter().flatten().map(|recent| recent.len).sum();
        recent + self.zones.iter().map(Ranges::free_bytes).sum::<usize>()
    }

    pub(super) fn free_ranges(
        &self,
        zone: Zone,
        min_len: usize,
    ) -> impl Iterator<Item = (Extent, u64)> {
        self.zones[zone as usize].free_ranges(min_len)
    }

    pub(super) fn zone(&mut self, zone: Zone) -> &mut Ranges<Option<Label>> {
        &mut self.zones[zone as usize]
    }

    #[inline]
    pub(super) fn extent(&self, claim: &Claim) -> Extent {
        self.zones[claim.zone as usize].extent(&claim.id)
    }

    #[inline]
    pub(super) fn label_mut(&mut self, claim: &Claim) -> &mut Option<Label> {
        self.zones[claim.zone as usize].value_mut(&claim.id)
    }

    pub(super) fn live(&self) -> impl Iterator<Item = (Extent, &Label)> {
        let used = self.zones.iter().flat_map(Ranges::used);
        used.filter_map(|(extent, label)| Some((extent, label.as_ref()?)))
    }
}
