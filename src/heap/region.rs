//! What the heap packs into an extent's region number.

use crate::backend::Segment;
use crate::range::Extent;

/// A part of the heap whose blocks keep to themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)] // a buffer made of whole words is copied without stalls
pub(crate) enum Zone {
    Main,
    /// Small blocks, which would otherwise lodge between large ones and split their room.
    Small,
    /// Write-combined segments, which the CPU reads slowly. They serve nothing else.
    Combined,
    /// Each region is one growable block's. Its idle pages serve others only by moving.
    Growable,
}

impl Zone {
    pub(crate) const ALL: [Self; 4] = [Self::Main, Self::Small, Self::Combined, Self::Growable];

    pub(super) fn segment(self) -> Segment {
        if self == Self::Combined { Segment::WriteCombined } else { Segment::Plain }
    }
}

/// The number of a partition. 0 is the rest of the pool.
pub(crate) type PartitionId = u32;

/// One zone of one partition. Each has addresses of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Area {
    pub partition: PartitionId,
    pub zone: Zone,
}

impl Area {
    pub(crate) fn of(extent: Extent) -> Self {
        let zone = Zone::ALL[(extent.region & 3) as usize];
        Self { partition: (extent.region >> 32) as PartitionId, zone }
    }

    /// Whether a request for this area may be served from idle memory of `other`, where it lies.
    pub(super) fn accepts(self, other: Self) -> bool {
        let is_general = |zone| matches!(zone, Zone::Main | Zone::Small);
        self.partition == other.partition
            && (self.zone == other.zone || is_general(self.zone) && is_general(other.zone))
    }

    /// A region is one address reservation, or one fixed segment.
    pub(super) fn region(self, index: usize, fixed: bool) -> u64 {
        u64::from(self.partition) << 32
            | (index as u64) << 3
            | u64::from(fixed) << 2
            | self.zone as u64
    }
}

pub(super) fn region_index(extent: Extent) -> usize {
    (extent.region as u32 >> 3) as usize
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
        let kinds = [Segment::Plain, Segment::Plain, Segment::WriteCombined, Segment::Plain];
        assert_eq!(Zone::ALL.map(Zone::segment), kinds);
    }
}
