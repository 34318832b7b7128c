//! Mapped memory that no cache holds and no queued work can touch.

use std::collections::BTreeMap;

use super::region::{Area, PartitionId, Zone};
use crate::policy::LARGE_PAGE;
use crate::range::{Extent, Ranges};

type Zones = [Ranges<()>; Zone::ALL.len()];

#[derive(Default)]
pub(crate) struct FreeList {
    partitions: BTreeMap<PartitionId, Zones>,
    bytes: usize,
    /// How many of those no request has needed since [`restart_clock`](Self::restart_clock).
    stale_bytes: usize,
    is_prepaid: bool,
    /// The free ranges of each partition that is asleep. No memory is behind them, so they are not counted.
    asleep: BTreeMap<PartitionId, Vec<Extent>>,
}

impl FreeList {
    pub(crate) fn take(&mut self, len: usize, align: usize, area: Area) -> Option<Extent> {
        let zones = self.partitions.get_mut(&area.partition)?;
        let order: &[Zone] = match area.zone {
            // The rest of its last page is the small zone's room to grow, and no surplus.
            Zone::Main if zones[Zone::Small as usize].free_bytes() >= LARGE_PAGE => {
                &[Zone::Main, Zone::Small]
            }
            Zone::Small if self.is_prepaid => &[Zone::Small, Zone::Main],
            zone => &[zone],
        };
        let taken = order.iter().find_map(|&zone| {
            let ranges = &mut zones[zone as usize];
            ranges.allocate(len, align, ()).map(|placed| ranges.remove(placed.id))
        })?;
        self.bytes -= len;
        self.on_needed();
        Some(taken)
    }

    pub(crate) fn put(&mut self, extent: Extent) {
        let Area { partition, zone } = Area::of(extent);
        if let Some(asleep) = self.asleep.get_mut(&partition) {
            return asleep.push(extent);
        }
        self.partitions.entry(partition).or_default()[zone as usize].insert(extent, 0);
        self.bytes += extent.len;
    }

    /// The same for memory that has already been idle for a whole turn of the clock.
    pub(crate) fn put_stale(&mut self, extent: Extent) {
        self.put(extent);
        self.stale_bytes = self.bytes.min(self.stale_bytes + extent.len);
    }

    pub(super) fn on_sleep(&mut self, partition: PartitionId) {
        let zones = self.partitions.remove(&partition).into_iter().flatten();
        let drained = zones.flat_map(|mut ranges| ranges.drain(0, |_| true)).collect();
        let extents = self.hand_over(drained);
        self.asleep.insert(partition, extents);
        self.on_needed();
    }

    pub(super) fn on_wake(&mut self, partition: PartitionId) {
        self.asleep.remove(&partition).into_iter().flatten().for_each(|extent| self.put(extent));
    }

    /// Takes the free ranges of a partition that is asleep.
    pub(super) fn drain_asleep(&mut self, partition: PartitionId) -> Vec<Extent> {
        self.asleep.get_mut(&partition).map(std::mem::take).unwrap_or_default()
    }

    pub(super) fn all_asleep(&self) -> impl Iterator<Item = Extent> {
        self.asleep.values().flatten().copied()
    }

    /// A request has kept some of what it drained.
    pub(crate) fn on_needed(&mut self) {
        self.stale_bytes = self.stale_bytes.min(self.bytes);
    }

    pub(crate) fn stale_bytes(&self) -> usize {
        self.stale_bytes
    }

    pub(crate) fn restart_clock(&mut self) {
        self.stale_bytes = self.bytes;
    }

    /// The program has reserved memory up front, and expects any request to be served from it.
    pub(crate) fn on_prepaid(&mut self) {
        self.is_prepaid = true;
    }

    /// Takes the ranges of about `min_len` or more.
    pub(crate) fn drain(&mut self, min_len: usize) -> Vec<Extent> {
        let zones = self.partitions.values_mut().flatten();
        let drained = zones.flat_map(|ranges| ranges.drain(min_len, |_| true)).collect();
        self.hand_over(drained)
    }

    /// Takes the longest ranges of one area.
    pub(crate) fn drain_longest(&mut self, area: Area, count: usize) -> Vec<Extent> {
        let zones = self.partitions.entry(area.partition).or_default();
        let drained = zones[area.zone as usize].drain_longest_edges(count);
        self.hand_over(drained)
    }

    fn hand_over(&mut self, drained: Vec<(Extent, u64)>) -> Vec<Extent> {
        let extents = drained.into_iter().map(|(extent, _)| extent);
        extents.inspect(|extent| self.bytes -= extent.len).collect()
    }

    /// The ranges of about `min_len` or more.
    pub(crate) fn extents(&self, min_len: usize) -> impl Iterator<Item = Extent> {
        let zones = self.partitions.values().flatten();
        zones.flat_map(move |ranges| ranges.free_ranges(min_len)).map(|(extent, _)| extent)
    }

    pub(crate) fn longest(&self) -> usize {
        self.partitions.values().flatten().map(Ranges::longest).max().unwrap_or(0)
    }

    /// Those of one partition, or of all.
    pub(super) fn bytes(&self, only: Option<PartitionId>) -> usize {
        let Some(partition) = only else { return self.bytes };
        self.partitions.get(&partition).into_iter().flatten().map(Ranges::free_bytes).sum()
    }
}
