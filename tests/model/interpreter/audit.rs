//! The promises, checked against the shadow map. It judges what is legal and predicts no placement.

use std::collections::BTreeSet;

use stratapool::prelude::*;
use stratapool::{Call, OutOfMemory, Usage};

use super::faults::Log;
use super::ops::{Memory, PAGE};
use super::streams::Stream;
use super::witness::Tenant;
use super::world::World;

/// A capture's cache takes memory for small blocks in spans of up to this, and its graph holds them.
const SPAN: usize = 1 << 20;
const GRAIN: usize = 256;
/// What a device pool with no limit grows by. Such a page starts at any multiple of `PAGE`.
const LARGE_PAGE: usize = 8 << 20;

impl World {
    /// Makes a request of the right pool. `None` if it was rightly refused, or not made.
    pub fn ask<T>(
        &self,
        memory: Memory,
        stream: &Stream,
        len: usize,
        align: usize,
        request: impl FnOnce(&Pool<Sim>) -> Result<T, Error>,
    ) -> Option<T> {
        let (device, residency) = place(memory, stream);
        // A request that needs a busy segment back would sleep for a second.
        let has_segments = self.setup.mode == HeapMode::Segments
            || self.setup.combines && residency == Residency::Pinned;
        if has_segments
            && memory != Memory::Pageable
            && self.is_stuck()
            && self.usage(device, residency).reserved_bytes + len + 2 * align.max(GRAIN)
                > self.room(device, residency)
        {
            return None;
        }
        match request(&self.pools[device]) {
            Err(Error::OutOfMemory(refusal)) => {
                // A new segment is aligned to the grain only.
                let is_segment = memory == Memory::WriteCombined || self.setup.pass_through;
                let slack = if is_segment { align.saturating_sub(GRAIN) } else { 0 };
                self.judge_refusal(device, residency, (len, slack), &refusal);
                None
            }
            outcome if self.faults.log().struck => self.excuse(outcome),
            outcome => Some(outcome.expect("a valid request failed")),
        }
    }

    /// Enters a new allocation in the shadow map.
    pub fn admit(&mut self, memory: Memory, stream: &Stream, address: u64, len: usize) -> Tenant {
        let (device, residency) = place(memory, stream);
        let capture = self.capture_of(stream).filter(|_| memory == Memory::Device);
        let padded = self.pools[device].locate(address).map_or(len, |found| found.reserved_bytes);
        let (number, is_combined) = (self.next_number(), memory == Memory::WriteCombined);
        let tenant =
            Tenant { number, address, len, padded, device, residency, is_combined, capture };
        if let Some(other) = self.live.iter().find(|other| other.overlaps(&tenant)) {
            panic!("{tenant:x?} overlaps {other:x?}");
        }
        if residency == Residency::Pinned {
            self.audit_caching(tenant);
        }
        self.live.push(tenant);
        if self.has_threads && memory == Memory::Device && len < SPAN {
            self.small_past.push(Tenant { padded: SPAN, ..tenant });
        }
        self.shared.extend(capture.map(|_| tenant));
        tenant
    }

    /// Memory is write-combined or cacheable for as long as the pool has it.
    fn audit_caching(&mut self, tenant: Tenant) {
        let (past, segments_freed) = &mut self.pinned_past;
        let freed = self.sim.calls().count(Call::FreeSegment);
        if std::mem::replace(segments_freed, freed) != freed {
            past.clear();
        }
        let clash =
            past.iter().find(|t| t.overlaps(&tenant) && t.is_combined != tenant.is_combined);
        assert!(clash.is_none(), "{tenant:x?} has the memory of {clash:x?}");
        past.push(tenant);
    }

    pub fn evict(&mut self, tenant: Tenant) {
        self.live.retain(|other| other.number != tenant.number);
        let end = tenant.end().max(tenant.address + 1);
        if tenant.residency != Residency::Pageable {
            assert_eq!(self.pools[tenant.device].locate(end - 1), None, "{tenant:x?} is freed");
        }
    }

    /// No block was reused early, and each is where it should be.
    pub fn audit(&self) {
        assert_eq!(self.witness.breaches(), [""; 0]);
        assert_eq!(self.sim.misuses(), [""; 0]);
        self.pools.iter().for_each(stratapool::__validate);
        self.live
            .iter()
            .filter(|tenant| tenant.len > 0)
            .for_each(|tenant| self.audit_place(tenant));
    }

    /// The books balance, and no limit was exceeded.
    pub fn audit_books(&mut self) {
        let mut pinned = 0;
        for device in 0..self.pools.len() {
            let (stats, own) = (self.pools[device].stats(), Residency::Device { ordinal: device });
            self.audit_usage(device, own, stats.device);
            self.audit_usage(device, Residency::Pinned, stats.pinned);
            self.audit_usage(device, Residency::Pageable, stats.pageable);
            self.audit_reserved(own, stats.device.reserved_bytes);
            pinned += stats.pinned.reserved_bytes;
        }
        self.audit_reserved(Residency::Pinned, pinned);
    }

    fn audit_reserved(&self, residency: Residency, reserved: usize) {
        let held = self.sim.held_bytes(residency);
        // In pass-through mode the pool counts each segment in whole grains.
        let segments = self.sim.calls().count(Call::AllocateSegment) as usize;
        let rounding = if self.setup.pass_through { segments * (GRAIN - 1) } else { 0 };
        assert!(
            (held..=held + rounding).contains(&reserved),
            "{residency}: {reserved}, {held} held"
        );
    }

    fn audit_usage(&mut self, device: usize, residency: Residency, usage: Usage) {
        let Usage { live_bytes, padding_bytes, pending_bytes, cached_bytes, .. } = usage;
        let is_here = |tenant: &Tenant| (tenant.device, tenant.residency) == (device, residency);
        let live: usize = self.live.iter().filter(|t| is_here(t)).map(|t| t.len).sum();
        assert_eq!(live_bytes, live, "{residency}: {usage:?}");
        let sum = live_bytes + padding_bytes + pending_bytes + cached_bytes;
        assert_eq!(sum, usage.reserved_bytes, "{residency}: {usage:?}");
        assert!(usage.reserved_bytes <= usage.peak_reserved_bytes, "{residency}: {usage:?}");
        if residency != Residency::Pageable {
            let most = self.limit(device, residency);
            assert!(usage.peak_reserved_bytes <= most, "{residency}: {usage:?}");
        }
        if pending_bytes == 0 {
            let is_live = |tenant: &Tenant| self.live.iter().any(|t| t.number == tenant.number);
            self.shared.retain(|tenant| !is_here(tenant) || is_live(tenant));
        }
    }

    fn audit_place(&self, tenant: &Tenant) {
        let found = self.pools[tenant.device].locate(tenant.end() - 1);
        let found = found.unwrap_or_else(|| panic!("{tenant:x?} cannot be located"));
        assert_eq!(found.residency, tenant.residency);
        assert!(found.address <= tenant.address, "{tenant:x?} is not within {found:x?}");
        let is_chunk = found.residency == Residency::Pageable && found.requested_bytes == 0;
        if !is_chunk {
            assert_eq!((found.address, found.requested_bytes), (tenant.address, tenant.len));
        }
    }

    /// A request that fits is served.
    fn judge_refusal(
        &self,
        device: usize,
        residency: Residency,
        (len, slack): (usize, usize),
        refusal: &OutOfMemory,
    ) {
        assert_eq!((refusal.residency, refusal.requested_bytes), (residency, len));
        assert_ne!(residency, Residency::Pageable, "{refusal}");
        let may_be_pending = refusal.usage.pending_bytes > 0;
        if let Some((taken, unit)) = self.most_taken(device, residency, may_be_pending) {
            let fits = taken + (len + slack).next_multiple_of(unit) <= self.room(device, residency);
            assert!(!fits, "it fits beside {taken} B, and yet: {refusal}");
        }
    }

    /// The most that live and pending blocks keep from others, and the unit in which the rest can be had.
    /// Guards take room too, and in a capture what cannot be fenced is out of reach, so it is not always known.
    pub fn most_taken(
        &self,
        device: usize,
        residency: Residency,
        may_be_pending: bool,
    ) -> Option<(usize, usize)> {
        let Log { struck, may_have_lost_memory, has_lacked_addresses, .. } = *self.faults.log();
        let is_paged =
            self.setup.mode == HeapMode::Pages && !self.setup.checked && !has_lacked_addresses;
        let is_excused = struck || may_have_lost_memory || self.capture.is_some();
        if is_excused || !(is_paged || self.setup.pass_through) {
            return None;
        }
        let small = self.small_past.iter().filter(|_| !self.setup.pass_through);
        let pending = self.shared.iter().chain(small).filter(|_| may_be_pending);
        let tenants = self.live.iter().chain(pending);
        let here = tenants.filter(|t| (t.device, t.residency) == (device, residency) && t.len > 0);
        if self.setup.pass_through {
            let blocks: BTreeSet<_> = here.map(|t| (t.number, t.padded)).collect();
            return Some((blocks.iter().map(|t| t.1).sum(), GRAIN));
        }
        // A write-combined block keeps a whole segment, of a size that the program is not told.
        if here.clone().any(|tenant| tenant.is_combined) {
            return None;
        }
        let began_large = self.setup.is_unlimited && residency != Residency::Pinned;
        let beyond = if began_large { LARGE_PAGE / PAGE - 1 } else { 0 } as u64;
        let touched = here.flat_map(|tenant| {
            let end = tenant.address + tenant.padded.max(tenant.capture.map_or(0, |_| SPAN)) as u64;
            tenant.address / PAGE as u64 - beyond..end.div_ceil(PAGE as u64) + beyond
        });
        Some((touched.collect::<BTreeSet<_>>().len() * PAGE, PAGE))
    }

    pub fn usage(&self, device: usize, residency: Residency) -> Usage {
        let stats = self.pools[device].stats();
        if residency == Residency::Pinned { stats.pinned } else { stats.device }
    }

    /// The most that a pool can reserve. The other may have pinned some of a small machine.
    fn room(&self, device: usize, residency: Residency) -> usize {
        let is_shared = self.setup.machine_is_small && residency == Residency::Pinned;
        let taken = if is_shared { self.usage(1 - device, residency).reserved_bytes } else { 0 };
        self.limit(device, residency).min(self.machine() - taken)
    }

    /// The most that a pool may reserve, with the machine to itself.
    fn limit(&self, device: usize, residency: Residency) -> usize {
        self.limits.get(&(device, residency)).copied().unwrap_or(self.setup.pages * PAGE)
    }

    fn machine(&self) -> usize {
        if self.setup.machine_is_small { self.setup.pages * PAGE } else { usize::MAX }
    }
}

/// Which pool serves a request, and with what.
pub fn place(memory: Memory, stream: &Stream) -> (usize, Residency) {
    match memory {
        Memory::Device => (stream.device, Residency::Device { ordinal: stream.device }),
        Memory::Pinned | Memory::WriteCombined => (0, Residency::Pinned),
        Memory::Pageable => (0, Residency::Pageable),
    }
}
