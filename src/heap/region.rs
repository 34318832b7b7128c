//! What the heap packs into an extent's region number.

use crate::backend::Segment;
use crate::range::Extent;

/// A part of the heap whose blocks keep to themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)] // a buffer made of whole words is copied without stalls
pub(crate) enum Zone {
    Main,
    /// Small device blocks, which would otherwise lodge between large ones and split their room.
    Small,
    /// Write-combined segments, which the CPU reads slowly. They serve nothing else.
    Combined,
}

impl Zone {
    pub(crate) const ALL: [Self; 3] = [Self::Main, Self::Small, Self::Combined];

    pub(super) fn of(extent: Extent) -> Self {
        Self::ALL[(extent.region & 3) as usize]
    }

    /// Whether a request for this zone may be served from `other`.
    pub(super) fn accepts(self, other: Self) -> bool {
        (self == Self::Combined) == (other == Self::Combined)
    }

    pub(super) fn segment(self) -> Segment {
        if self == Self::Combined { Segment::WriteCombined } else { Segment::Plain }
    }
}

/// A region is one address reservation, or one fixed segment.
pub(super) fn region_id(index: usize, zone: Zone, fixed: bool) -> u32 {
    (index as u32) << 3 | u32::from(fixed) << 2 | zone as u32
}

pub(super) fn region_index(extent: Extent) -> usize {
    (extent.region >> 3) as usize
}

pub(super) fn is_fixed(extent: Extent) -> bool {
    extent.region & 4 != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `Sim` has one kind of pinned memory, so it cannot show a mix-up.
    #[test]
    fn only_the_combined_zone_is_write_combined() {
        let kinds = [Segment::Plain, Segment::Plain, Segment::WriteCombined];
        assert_eq!(Zone::ALL.map(Zone::segment), kinds);
    }
}
