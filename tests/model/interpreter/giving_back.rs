//! Trims to a size, and limits that change.

use stratapool::prelude::*;

use super::audit::place;
use super::ops::Memory;
use super::world::World;

impl World {
    pub fn trim_to(&mut self, memory: Memory, slot: usize, bytes: usize) -> Option<()> {
        let (device, residency) = self.shrinkable(memory, slot)?;
        let (pool, before) = (&self.pools[device], self.usage(device, residency).reserved_bytes);
        let returned = self.excuse(match residency {
            Residency::Pinned => pool.pinned().trim_to(bytes),
            _ => pool.device(&self.streams[slot].arc).trim_to(bytes),
        })?;
        let after = self.usage(device, residency).reserved_bytes;
        assert!(self.setup.pass_through || after + returned == before, "{before} less {returned}");
        assert!(before > bytes || after == before, "{before} was within {bytes} already");
        let needed = self.needed(device, residency);
        assert!(needed.is_none_or(|it| after <= bytes.max(it)), "{after} stayed for {needed:?} B");
        Some(())
    }

    pub fn set_limit(&mut self, memory: Memory, slot: usize, bytes: usize) -> Option<()> {
        let (device, residency) = self.shrinkable(memory, slot)?;
        let pool = &self.pools[device];
        let outcome = match residency {
            Residency::Pinned => pool.set_pinned_limit(bytes),
            _ => pool.set_device_limit(bytes),
        };
        if let Err(Error::Config(_)) = outcome {
            let reserved = self.usage(device, residency).reserved_bytes;
            assert!(reserved > bytes, "{reserved} is within the refused limit of {bytes}");
            let needed = self.needed(device, residency);
            assert!(needed.is_none_or(|it| it > bytes), "{needed:?} B ruled out {bytes}");
            return None;
        }
        self.excuse(outcome)?;
        pool.reset_peaks();
        self.limits.insert((device, residency), bytes);
        Some(())
    }

    /// Both calls sleep while memory is held.
    fn shrinkable(&self, memory: Memory, slot: usize) -> Option<(usize, Residency)> {
        (memory != Memory::Pageable && !self.is_stuck()).then(|| place(memory, &self.streams[slot]))
    }

    /// The most that a pool cannot give back, if that is known.
    fn needed(&self, device: usize, residency: Residency) -> Option<usize> {
        let may_be_pending = self.usage(device, residency).pending_bytes > 0;
        self.most_taken(device, residency, may_be_pending).map(|(taken, _)| taken)
    }
}
