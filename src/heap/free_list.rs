//! Mapped memory that no cache holds and no queued work can touch.

use super::region::Zone;
use crate::policy::LARGE_PAGE;
use crate::range::{Extent, Ranges};

#[derive(Default)]
pub(crate) struct FreeList {
    zones: [Ranges<()>; Zone::ALL.len()],
    is_prepaid: bool,
}

impl FreeList {
    pub(crate) fn take(&mut self, len: usize, align: usize, zone: Zone) -> Option<Extent> {
        let zones: &[Zone] = match zone {
            // The rest of its last page is the small zone's room to grow, and no surplus.
            Zone::Main if self.zones[Zone::Small as usize].free_bytes() >= LARGE_PAGE => {
                &[Zone::Main, Zone::Small]
            }
            Zone::Small if self.is_prepaid => &[Zone::Small, Zone::Main],
            _ => &[zone],
        };
        zones.iter().find_map(|&zone| {
            let ranges = &mut self.zones[zone as usize];
            ranges.allocate(len, align, ()).map(|placed| ranges.remove(placed.id))
        })
    }

    pub(crate) fn put(&mut self, extent: Extent) {
        self.zones[Zone::of(extent) as usize].insert(extent, 0);
    }

    /// The program has reserved memory up front, and expects any request to be served from it.
    pub(crate) fn on_prepaid(&mut self) {
        self.is_prepaid = true;
    }

    /// Takes everything, or only the memory of one zone.
    pub(crate) fn drain(&mut self, only: Option<Zone>) -> Vec<Extent> {
        let zones = Zone::ALL.into_iter().filter(|&zone| only.is_none_or(|only| only == zone));
        let drained = zones.flat_map(|zone| self.zones[zone as usize].drain(0, |_| true));
        drained.map(|(extent, _)| extent).collect()
    }

    pub(super) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.zones.iter().flat_map(|ranges| ranges.free_ranges(0)).map(|(extent, _)| extent)
    }

    pub(super) fn bytes(&self) -> usize {
        self.zones.iter().map(Ranges::free_bytes).sum()
    }
}
