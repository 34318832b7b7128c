//! Segments: memory that is allocated and mapped in one call. The driver's own pool is made of them.

use stratapool::Residency;

use crate::driver::{Driver, device_of};
use crate::objects::{Freed, Segment, SegmentKind};
use crate::status::Result;

impl Segment {
    pub fn residency(&self) -> Residency {
        match self.kind {
            SegmentKind::Host(_) | SegmentKind::Registered => Residency::Pinned,
            _ => Residency::Device { ordinal: device_of(self.context) },
        }
    }
}

impl Driver {
    /// Host memory comes with its address, and device memory gets one here.
    pub fn add_segment(&mut self, segment: Segment, address: Option<usize>) -> Result<usize> {
        const TEXTURE_ALIGNMENT: usize = 512;
        let table = self.machine.table();
        let frame = table.create(segment.residency(), segment.len)?;
        let start =
            address.unwrap_or_else(|| table.device_addresses(segment.len, TEXTURE_ALIGNMENT));
        table.map(start, frame, true)?;
        table.release(frame);
        self.segments.all.insert(start, segment);
        Ok(start)
    }

    pub fn remove_segment(&mut self, start: usize) -> Result {
        self.segments.remove(start)?;
        Ok(self.machine.table().unmap(start)?)
    }

    pub fn segment_at(&self, address: usize) -> Option<(usize, &Segment)> {
        self.segments.before(address).filter(|(start, segment)| address - start < segment.len)
    }

    pub fn is_pageable(&mut self, address: usize) -> bool {
        let range = self.reservations.before(address);
        !range.is_some_and(|(_, range)| range.contains(address, 1))
            && self.machine.table().is_pageable(address)
    }

    /// The start and length of each block of a device's pool that is freed, and that no work can touch.
    pub fn idle_blocks(&mut self, ordinal: usize) -> Vec<(usize, usize)> {
        let mut is_idle = |segment: &Segment| match &segment.kind {
            SegmentKind::Pooled(Some(Freed::After(end))) => self.machine.advance(*end, false),
            SegmentKind::Pooled(Some(Freed::InGraph(graph))) => graph.strong_count() == 0,
            _ => false,
        };
        let own = self.segments.all.iter().filter(|(_, s)| device_of(s.context) == ordinal);
        own.filter(|(_, segment)| is_idle(segment)).map(|(&start, s)| (start, s.len)).collect()
    }

    /// The bytes of the blocks of a device's pool, and of those among them that are not freed.
    pub fn pool_usage(&self, ordinal: usize) -> [usize; 2] {
        let own = self.segments.all.values().filter(|s| device_of(s.context) == ordinal);
        own.fold([0, 0], |[reserved, used], segment| match segment.kind {
            SegmentKind::Pooled(None) => [reserved + segment.len, used + segment.len],
            SegmentKind::Pooled(Some(_)) => [reserved + segment.len, used],
            _ => [reserved, used],
        })
    }

    /// Releases idle blocks until the pool has no more than `keep` bytes.
    pub fn trim_pool(&mut self, ordinal: usize, keep: usize) -> Result {
        let [mut reserved, _] = self.pool_usage(ordinal);
        for (start, len) in self.idle_blocks(ordinal) {
            if reserved > keep {
                self.remove_segment(start)?;
                reserved -= len;
            }
        }
        Ok(())
    }
}
