//! Memory that comes with an address of its own, and goes back only whole.

use slab::Slab;

use super::region::{Area, region_index};
use super::supply::Supply;
use crate::backend::Segment;
use crate::error::Result;
use crate::range::{Extent, GRAIN};

#[derive(Default)]
pub(super) struct Segments(Slab<(Extent, Segment)>);

impl Segments {
    pub(super) fn add(
        &mut self,
        supply: &Supply,
        bytes: usize,
        area: Area,
        kind: Segment,
    ) -> Result<Extent> {
        let len = bytes.next_multiple_of(GRAIN);
        let start = supply.allocate_segment(bytes, len, kind)?;
        let extent = Extent { start, len, region: area.region(self.0.vacant_key(), true) };
        supply.on_joined(extent);
        self.0.insert((extent, kind));
        Ok(extent)
    }

    /// The segment's kind, if `extent` is all of it.
    pub(super) fn whole(&self, extent: Extent) -> Option<Segment> {
        let (segment, kind) = self.0[region_index(extent)];
        (segment == extent).then_some(kind)
    }

    pub(super) fn release(&mut self, supply: &Supply, segment: Extent) -> Result<()> {
        supply.free_segment(segment, self.0[region_index(segment)].1)?;
        self.0.remove(region_index(segment));
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.0.iter().map(|(_, &(extent, _))| extent)
    }
}
