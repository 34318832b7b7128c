//! The ranges of one cache: allocated, stacked by size class, and free.

use super::holders::{HolderId, Holders};
use super::size_class::{CLASSES, LENGTHS, class_of};
use crate::error::Result;
use crate::heap::Zone;
use crate::policy::{CANDIDATES, SMALL, STACK_DEPTH};
use crate::range::{Extent, GRAIN, Placed, RangeId, Ranges};
use crate::request::Request;

/// What is known of a live block.
#[derive(Clone, Copy, Default)]
pub(crate) struct BlockInfo {
    pub requested: usize,
    pub tag: Option<&'static str>,
    /// The number of the worker's name, or 0.
    pub worker: u32,
    /// Whether the block is pinned, and a stream has used it.
    pub transferred: bool,
}

/// A valid request, as a cache sees it.
#[derive(Clone, Copy)]
pub(crate) struct BlockSpec {
    /// The size, rounded up to the grain. The block may be a little longer.
    pub len: usize,
    pub align: usize,
    pub zone: Zone,
    /// False if the caller has something else to fall back on.
    pub may_wait: bool,
    pub info: BlockInfo,
}

impl BlockInfo {
    /// A copy made field by field. To copy it whole, or pass its address, would keep it in memory on the
    /// fast path, where narrow stores followed by wide loads stall the CPU.
    #[inline(always)]
    fn spill(&self) -> Self {
        Self { ..*self }
    }
}

impl BlockSpec {
    #[inline(always)]
    pub(crate) fn of(request: &Request) -> Result<Self> {
        request.validate()?;
        let Request { size: requested, align, tag, worker, write_combined, .. } = *request;
        let zone = match requested {
            _ if write_combined => Zone::Combined,
            ..SMALL => Zone::Small,
            _ => Zone::Main,
        };
        // Blocks that all ask for twice the grain would otherwise leave slivers between them.
        let unit = if align == 2 * GRAIN { align } else { GRAIN };
        let info = BlockInfo { requested, tag, worker, transferred: false };
        Ok(Self {
            len: (requested + (unit - 1)) & !(unit - 1),
            align,
            zone,
            may_wait: !request.or_pageable,
            info,
        })
    }

    /// The size that an error names. The pool's own requests have no requested bytes.
    pub(crate) fn size(&self) -> usize {
        if self.info.requested > 0 { self.info.requested } else { self.len }
    }

    /// A copy for a call that is not inlined: see [`BlockInfo::spill`].
    #[inline(always)]
    pub(crate) fn spill(&self) -> Self {
        Self { info: self.info.spill(), ..*self }
    }
}

/// An allocated range of a cache. It cannot be copied, so a block cannot be freed twice.
pub(crate) struct BlockId {
    pub zone: Zone,
    pub range: RangeId,
}

/// A free range, on its way from or to a cache.
#[derive(Clone, Copy)]
pub(crate) struct IdleRange {
    pub extent: Extent,
    pub stamp: u64,
    pub zone: Zone,
}

/// Which of a cache's free ranges are wanted.
#[derive(Clone, Copy)]
pub(crate) enum Pick {
    /// Those of about this length or more.
    AtLeast(usize),
    /// Those of large blocks. The small ones stay on their stacks.
    Large,
}

#[derive(Clone, Copy)]
struct Live {
    requested: usize,
    holder: HolderId,
    transferred: bool,
}

/// What an allocated range is for.
enum Role {
    Live(Live),
    /// Freed, and on its class's stack.
    Stacked {
        stamp: u64,
        next: Option<BlockId>,
    },
    /// Freed, and waiting for something.
    Pending,
}

struct Stack {
    top: Option<BlockId>,
    /// How many more bytes it may hold.
    room: u32,
    /// Whether its class has seen blocks of several lengths. New ones then have the longest, so that each
    /// serves all. Until then they have no padding.
    rounds_up: bool,
}

fn capacity(class: usize) -> u32 {
    SMALL.min(STACK_DEPTH * LENGTHS[class] as usize) as u32
}

/// Freed small blocks stay whole on a stack for each class, and serve the next requests with no
/// splitting or merging. They are merged before the cache gets or gives memory.
#[repr(C)]
pub(super) struct Blocks {
    zones: [Ranges<Role>; Zone::ALL.len()],
    stacks: [Stack; CLASSES],
    holders: Holders,
    /// Free ranges that are set aside, to see whether any request needs them.
    parked: Vec<IdleRange>,
}

impl Default for Blocks {
    fn default() -> Self {
        let empty = |class| Stack { top: None, room: capacity(class), rounds_up: false };
        let (zones, holders, parked) = Default::default();
        Self { zones, stacks: std::array::from_fn(empty), holders, parked }
    }
}

impl Blocks {
    /// A device's caches spare their top ranges, which keeps growth down. Pinned memory would move more
    /// pages for it.
    pub(super) fn for_device() -> Self {
        Self { zones: Zone::ALL.map(|_| Ranges::new(true)), ..Self::default() }
    }

    #[inline(always)]
    fn live_for(&mut self, info: &BlockInfo) -> Live {
        let holder = self.holders.id_of(info.tag, info.worker);
        Live { requested: info.requested, holder, transferred: false }
    }

    #[inline(always)]
    pub(super) fn allocate(&mut self, spec: &BlockSpec) -> Option<Placed> {
        let live = self.live_for(&spec.info);
        let placed = match self.pop(spec, live) {
            Some(placed) => placed,
            None => self.split_off(spec.len, spec.align, spec.zone, live)?,
        };
        self.holders.on_allocate(live.holder, live.requested, placed.len);
        Some(placed)
    }

    #[inline(always)]
    fn pop(&mut self, spec: &BlockSpec, live: Live) -> Option<Placed> {
        let stack = &mut self.stacks[class_of(spec.len)?.0];
        let top = stack.top.as_ref().filter(|top| top.zone == spec.zone)?;
        let (Extent { start, len, .. }, role) = self.zones[spec.zone as usize].get_mut(&top.range);
        if len < spec.len || start & (spec.align - 1) != 0 {
            return None;
        }
        let Role::Stacked { stamp, ref mut next } = *role else { unreachable!("on a stack") };
        let id = std::mem::replace(&mut stack.top, next.take())?.range;
        stack.room += len as u32;
        *role = Role::Live(live);
        Some(Placed { id, start, len, stamp })
    }

    #[inline(never)]
    fn split_off(&mut self, len: usize, align: usize, zone: Zone, live: Live) -> Option<Placed> {
        let mut rounded = len;
        if let Some((class, longest)) = class_of(len).filter(|_| zone != Zone::Main) {
            self.stacks[class].rounds_up |= self.merge_top(class);
            rounded = if self.stacks[class].rounds_up { longest } else { len };
        }
        let cut = |blocks: &mut Self| {
            let ranges = &mut blocks.zones[zone as usize];
            match ranges.allocate(rounded, align, Role::Live(live)) {
                None if rounded > len => ranges.allocate(len, align, Role::Live(live)),
                placed => placed,
            }
        };
        match cut(self) {
            // Sizes that take turns in room for only the largest come here for ever, so it is not a miss.
            None if zone != Zone::Main => {
                self.merge_stacks();
                cut(self)
            }
            placed => placed,
        }
    }

    pub(super) fn adopt(&mut self, extent: Extent, stamp: u64, spec: &BlockSpec) -> Placed {
        let live = self.live_for(&spec.info);
        self.holders.on_allocate(live.holder, live.requested, spec.len);
        let ranges = &mut self.zones[spec.zone as usize];
        let block = Extent { len: spec.len, ..extent };
        let id = ranges.insert_used(block, Role::Live(live));
        if let Some(rest) = extent.with_bounds(block.end(), extent.end()) {
            ranges.insert(rest, stamp);
        }
        Placed { id, start: block.start, len: block.len, stamp }
    }

    /// Makes a live block pending, and returns its extent and its size as requested.
    pub(super) fn end_life(&mut self, id: &BlockId) -> (Extent, usize) {
        let (extent, role) = self.zones[id.zone as usize].get_mut(&id.range);
        let Role::Live(live) = std::mem::replace(role, Role::Pending) else {
            unreachable!("a block is freed once")
        };
        self.holders.on_free(live.holder, live.requested, extent.len);
        (extent, live.requested)
    }

    /// Frees a live block. Returns its size as requested, and its length.
    #[inline(always)]
    pub(super) fn free(&mut self, id: BlockId, stamp: u64) -> (usize, usize) {
        let (Extent { len, .. }, role) = self.zones[id.zone as usize].get_mut(&id.range);
        let Role::Live(Live { requested, holder, .. }) = *role else {
            unreachable!("a block is freed once")
        };
        self.holders.on_free(holder, requested, len);
        if let Some((class, _)) = class_of(len)
            && let stack = &mut self.stacks[class]
            && len as u32 <= stack.room
        {
            *role = Role::Stacked { stamp, next: stack.top.take() };
            stack.top = Some(id);
            stack.room -= len as u32;
        } else {
            self.merge(id, stamp);
        }
        (requested, len)
    }

    /// The range of a pending block is no longer this cache's.
    pub(super) fn remove(&mut self, id: BlockId) {
        self.zones[id.zone as usize].remove(id.range);
    }

    #[inline(never)]
    pub(super) fn merge(&mut self, id: BlockId, stamp: u64) {
        self.zones[id.zone as usize].free(id.range, stamp);
    }

    /// Returns false if the stack is empty.
    #[inline]
    fn merge_top(&mut self, class: usize) -> bool {
        let stack = &mut self.stacks[class];
        let Some(id) = stack.top.take() else { return false };
        let (extent, role) = self.zones[id.zone as usize].get_mut(&id.range);
        let Role::Stacked { stamp, ref mut next } = *role else { unreachable!("on a stack") };
        stack.top = next.take();
        stack.room += extent.len as u32;
        self.merge(id, stamp);
        true
    }

    pub(super) fn merge_stacks(&mut self) {
        (0..CLASSES).for_each(|class| while self.merge_top(class) {});
    }

    fn stacked_bytes(&self) -> usize {
        (0..CLASSES).map(|class| (capacity(class) - self.stacks[class].room) as usize).sum()
    }

    pub(super) fn idle_bytes(&self) -> usize {
        let parked: usize = self.parked.iter().map(|range| range.extent.len).sum();
        self.stacked_bytes() + parked + self.zones.iter().map(Ranges::free_bytes).sum::<usize>()
    }

    /// Puts in view all the free ranges that `pick` could mean. Returns their zones and least length.
    fn prepare(&mut self, pick: Pick) -> (&'static [Zone], usize) {
        self.unpark();
        match pick {
            Pick::Large => (&[Zone::Main], 0),
            Pick::AtLeast(len) => {
                self.merge_stacks();
                (&Zone::ALL, len)
            }
        }
    }

    pub(super) fn idle_ranges(&mut self, pick: Pick) -> impl Iterator<Item = IdleRange> {
        let ((zones, min_len), all) = (self.prepare(pick), &self.zones);
        zones.iter().flat_map(move |&zone| in_zone(zone, all[zone as usize].free_ranges(min_len)))
    }

    pub(super) fn drain(&mut self, pick: Pick, up_to: u64) -> Vec<IdleRange> {
        let (zones, min_len) = self.prepare(pick);
        let drain = |&zone: &Zone| {
            in_zone(zone, self.zones[zone as usize].drain(min_len, |stamp| stamp <= up_to))
        };
        zones.iter().flat_map(drain).collect()
    }

    pub(super) fn drain_edges(&mut self, zone: Zone, up_to: u64) -> Vec<IdleRange> {
        in_zone(zone, self.zones[zone as usize].drain_edges(|stamp| stamp <= up_to)).collect()
    }

    pub(super) fn drain_longest_edges(&mut self, zone: Zone) -> Vec<IdleRange> {
        self.unpark();
        in_zone(zone, self.zones[zone as usize].drain_longest_edges(CANDIDATES)).collect()
    }

    pub(super) fn has_ranges(&self, zone: Zone) -> bool {
        !self.zones[zone as usize].is_empty()
    }

    pub(super) fn longest_idle(&self) -> usize {
        self.zones.iter().map(Ranges::longest).max().unwrap_or(0)
    }

    /// Sets the picked ranges aside, and returns those that were so already, as far as stamp `up_to`.
    pub(super) fn park(&mut self, pick: Pick, up_to: u64) -> Vec<IdleRange> {
        let stale = self.parked.extract_if(.., |range| range.stamp <= up_to).collect();
        let still_busy = std::mem::take(&mut self.parked);
        self.parked = self.drain(pick, u64::MAX);
        self.parked.extend(still_busy);
        stale
    }

    pub(super) fn parked(&self) -> &[IdleRange] {
        &self.parked
    }

    fn unpark(&mut self) {
        std::mem::take(&mut self.parked).into_iter().for_each(|range| self.insert(range));
    }

    /// Brings back just enough of a parked range for a block. If none is long enough, all come back.
    pub(super) fn unpark_for(&mut self, spec: &BlockSpec) {
        let len = spec.len + spec.align.saturating_sub(GRAIN);
        let has_more = |range: &&mut IdleRange| range.zone == spec.zone && range.extent.len > len;
        let Some(range) = self.parked.iter_mut().find(has_more) else { return self.unpark() };
        let front = IdleRange { extent: Extent { len, ..range.extent }, ..*range };
        (range.extent.start, range.extent.len) = (front.extent.end(), range.extent.len - len);
        self.insert(front);
    }

    pub(super) fn insert(&mut self, IdleRange { extent, stamp, zone }: IdleRange) {
        self.zones[zone as usize].insert(extent, stamp);
    }

    pub(super) fn extends_top(&self, zone: Zone, extent: Extent) -> bool {
        self.zones[zone as usize].extends_top(extent)
    }

    /// `None` unless the block is live.
    pub(super) fn get(&mut self, id: &BlockId) -> Option<(Extent, BlockInfo)> {
        let (extent, role) = self.zones[id.zone as usize].get_mut(&id.range);
        if_live(&self.holders, (extent, role))
    }

    /// Returns whether it is the live block's first.
    pub(super) fn on_transfer(&mut self, id: &BlockId) -> bool {
        match self.zones[id.zone as usize].get_mut(&id.range) {
            (_, Role::Live(live)) => !std::mem::replace(&mut live.transferred, true),
            _ => false,
        }
    }

    pub(super) fn live_at(&mut self, address: usize) -> Option<(Extent, BlockInfo)> {
        if_live(&self.holders, self.zones.iter_mut().find_map(|ranges| ranges.used_at(address))?)
    }

    pub(super) fn live(&self) -> impl Iterator<Item = (Extent, BlockInfo)> {
        self.zones.iter().flat_map(Ranges::used).filter_map(|used| if_live(&self.holders, used))
    }

    pub(super) fn holders(&self) -> &Holders {
        &self.holders
    }

    /// Panics unless the stacks count just the blocks that are on them. Returns every range.
    pub(super) fn validate(&self) -> Vec<Extent> {
        let used = || self.zones.iter().flat_map(Ranges::used);
        let stacked = used().filter(|(_, role)| matches!(role, Role::Stacked { .. }));
        assert_eq!(stacked.map(|(extent, _)| extent.len).sum::<usize>(), self.stacked_bytes());
        let free = self.zones.iter().flat_map(|ranges| ranges.free_ranges(0));
        let idle = free.map(|(extent, _)| extent).chain(self.parked.iter().map(|it| it.extent));
        used().map(|(extent, _)| extent).chain(idle).collect()
    }
}

fn if_live(holders: &Holders, (extent, role): (Extent, &Role)) -> Option<(Extent, BlockInfo)> {
    let &Role::Live(Live { requested, holder, transferred }) = role else { return None };
    let holder = holders.get(holder);
    Some((extent, BlockInfo { requested, tag: holder.tag, worker: holder.worker, transferred }))
}

fn in_zone(
    zone: Zone,
    ranges: impl IntoIterator<Item = (Extent, u64)>,
) -> impl Iterator<Item = IdleRange> {
    ranges.into_iter().map(move |(extent, stamp)| IdleRange { extent, stamp, zone })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::Access;

    #[test]
    fn small_sizes_take_turns_in_room_for_the_largest() {
        let mut blocks = Blocks::for_device();
        let extent = Extent { start: 1 << 30, len: 7 << 14, region: 0 };
        blocks.insert(IdleRange { extent, stamp: 0, zone: Zone::Small });
        for size in (1..=7).cycle().take(21) {
            let spec = BlockSpec::of(&Request::new(size << 14, Access::Cpu)).unwrap();
            let placed = blocks.allocate(&spec).expect("nothing is live");
            blocks.free(BlockId { zone: spec.zone, range: placed.id }, 0);
        }
    }
}
