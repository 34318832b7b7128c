//! Segments: memory that is allocated and mapped in one call. The driver's own pools are made of them.

use stratapool::Residency;

use crate::driver::{Driver, device_of};
use crate::objects::{Freed, Mapping, PoolUsage, Segment, SegmentKind, new_handle};
use crate::status::Result;

impl Segment {
    pub fn new(context: usize, len: usize, kind: SegmentKind) -> Self {
        Self { context, len, kind, id: new_handle(), host_flags: 0, syncs_memops: false }
    }

    pub fn pool(&self) -> Option<usize> {
        if let SegmentKind::Pooled(pool, _) = self.kind { Some(pool) } else { None }
    }

    /// Where the machine keeps it.
    pub fn residency(&self) -> Residency {
        match self.kind {
            SegmentKind::Host(_) | SegmentKind::Managed(_) | SegmentKind::Registered => {
                Residency::Pinned
            }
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
        self.shares.all.remove(&start);
        Ok(self.machine.table().unmap(start)?)
    }

    pub fn segment_at(&self, address: usize) -> Option<(usize, &Segment)> {
        self.segments.before(address).filter(|(start, segment)| address - start < segment.len)
    }

    pub fn mapping_at(&self, address: usize) -> Option<(usize, &Mapping)> {
        self.mappings.before(address).filter(|(start, mapping)| address - start < mapping.len)
    }

    pub fn is_pageable(&mut self, address: usize) -> bool {
        let range = self.reservations.before(address);
        !range.is_some_and(|(_, range)| range.contains(address, 1))
            && self.machine.table().is_pageable(address)
    }

    /// The start and length of each block of a pool that is freed, and that no work can touch.
    pub fn idle_blocks(&mut self, pool: usize) -> Vec<(usize, usize)> {
        let mut is_idle = |segment: &Segment| match &segment.kind {
            SegmentKind::Pooled(_, Some(Freed::After(end))) => self.machine.advance(*end, false),
            SegmentKind::Pooled(_, Some(Freed::InGraph(graph))) => graph.strong_count() == 0,
            _ => false,
        };
        let own = self.segments.all.iter().filter(|(_, s)| s.pool() == Some(pool));
        own.filter(|(_, segment)| is_idle(segment)).map(|(&start, s)| (start, s.len)).collect()
    }

    pub fn pool_usage(&self, pool: usize) -> PoolUsage {
        let own = self.segments.all.values().filter(|s| s.pool() == Some(pool));
        let live = own.clone().filter(|s| matches!(s.kind, SegmentKind::Pooled(_, None)));
        PoolUsage { reserved: own.map(|s| s.len).sum(), used: live.map(|s| s.len).sum() }
    }

    /// Releases idle blocks until the pool has no more than `keep` bytes.
    pub fn trim_pool(&mut self, pool: usize, keep: usize) -> Result {
        let mut reserved = self.pool_usage(pool).reserved;
        for (start, len) in self.idle_blocks(pool) {
            if reserved > keep {
                self.remove_segment(start)?;
                reserved -= len;
            }
        }
        Ok(())
    }
}
