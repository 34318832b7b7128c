//! The ranges of one cache: allocated, stacked by size class, and free.

use super::size_class::{CLASSES, LENGTHS, block_len, class_of};
use crate::error::Result;
use crate::heap::Zone;
use crate::policy::{SMALL, STACK_DEPTH};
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
    /// The size rounded up to its class, or to the grain.
    pub len: usize,
    pub align: usize,
    pub zone: Zone,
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
    pub(crate) fn of(request: &Request, zone: Zone) -> Result<Self> {
        request.validate()?;
        let Request { size: requested, align, tag, worker, .. } = *request;
        let info = BlockInfo { requested, tag, worker, transferred: false };
        Ok(Self { len: block_len(requested), align, zone, info })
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

/// What an allocated range is for.
enum Role {
    Live(BlockInfo),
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
    room: usize,
}

impl Stack {
    fn empty(class: usize) -> Self {
        Self { top: None, room: SMALL.min(STACK_DEPTH * LENGTHS[class] as usize) }
    }
}

/// Freed small blocks stay whole on a stack for each class, and serve the next requests with no
/// splitting or merging. They are merged before the cache gets or gives memory.
#[repr(C)]
pub(super) struct Blocks {
    zones: [Ranges<Role>; Zone::ALL.len()],
    stacks: [Stack; CLASSES],
}

impl Default for Blocks {
    fn default() -> Self {
        Self { zones: Default::default(), stacks: std::array::from_fn(Stack::empty) }
    }
}

impl Blocks {
    /// A device's caches spare their top ranges, which keeps growth down. Pinned memory stops growing
    /// early and moves pages instead, of which it would then move more.
    pub(super) fn for_device() -> Self {
        Self { zones: Zone::ALL.map(|_| Ranges::new(true)), ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn allocate(&mut self, spec: &BlockSpec) -> Option<Placed> {
        let BlockSpec { len, align, zone, ref info } = *spec;
        if align <= GRAIN
            && let Some((class, class_len)) = class_of(info.requested)
            && class_len == len
            && let stack = &mut self.stacks[class]
            && let Some(BlockId { range: id, .. }) = stack.top.take_if(|top| top.zone == zone)
        {
            let (Extent { start, .. }, role) = self.zones[zone as usize].get_mut(&id);
            let Role::Stacked { stamp, ref mut next } = *role else { unreachable!("on a stack") };
            stack.top = next.take();
            stack.room += len;
            *role = Role::Live(info.spill());
            return Some(Placed { id, start, stamp });
        }
        self.split_off(len, align, zone, &info.spill())
    }

    #[inline(never)]
    fn split_off(
        &mut self,
        len: usize,
        align: usize,
        zone: Zone,
        info: &BlockInfo,
    ) -> Option<Placed> {
        self.zones[zone as usize].allocate(len, align, Role::Live(info.spill()))
    }

    pub(super) fn adopt(&mut self, extent: Extent, stamp: u64, spec: &BlockSpec) -> Placed {
        let ranges = &mut self.zones[spec.zone as usize];
        let block = Extent { len: spec.len, ..extent };
        let id = ranges.insert_used(block, Role::Live(spec.info));
        if let Some(rest) = extent.with_bounds(block.end(), extent.end()) {
            ranges.insert(rest, stamp);
        }
        Placed { id, start: block.start, stamp }
    }

    /// Makes a live block pending, and returns its extent and its size as requested.
    pub(super) fn end_life(&mut self, id: &BlockId) -> (Extent, usize) {
        let (extent, role) = self.zones[id.zone as usize].get_mut(&id.range);
        let Role::Live(info) = std::mem::replace(role, Role::Pending) else {
            unreachable!("a block is freed once")
        };
        (extent, info.requested)
    }

    /// Frees a block whose length is the usual one for `requested`.
    #[inline(always)]
    pub(super) fn free(&mut self, id: BlockId, requested: usize, stamp: u64) {
        if let Some((class, len)) = class_of(requested)
            && let stack = &mut self.stacks[class]
            && len <= stack.room
        {
            let (extent, role) = self.zones[id.zone as usize].get_mut(&id.range);
            debug_assert_eq!(extent.len, len);
            *role = Role::Stacked { stamp, next: stack.top.take() };
            stack.top = Some(id);
            stack.room -= len;
        } else {
            self.merge(id, stamp);
        }
    }

    #[inline(never)]
    pub(super) fn merge(&mut self, id: BlockId, stamp: u64) {
        self.zones[id.zone as usize].free(id.range, stamp);
    }

    pub(super) fn merge_stacks(&mut self) {
        for class in 0..CLASSES {
            let mut top = std::mem::replace(&mut self.stacks[class], Stack::empty(class)).top;
            while let Some(id) = top {
                let (_, role) = self.zones[id.zone as usize].get_mut(&id.range);
                let Role::Stacked { stamp, ref mut next } = *role else {
                    unreachable!("on a stack")
                };
                top = next.take();
                self.merge(id, stamp);
            }
        }
    }

    fn stacked_bytes(&self) -> usize {
        (0..CLASSES).map(|class| Stack::empty(class).room - self.stacks[class].room).sum()
    }

    pub(super) fn idle_bytes(&self) -> usize {
        self.stacked_bytes() + self.zones.iter().map(Ranges::free_bytes).sum::<usize>()
    }

    /// Those of about `min_len` or more.
    pub(super) fn idle_ranges(&mut self, min_len: usize) -> impl Iterator<Item = IdleRange> {
        self.merge_stacks();
        let zones = Zone::ALL.into_iter().zip(&self.zones);
        zones.flat_map(move |(zone, ranges)| in_zone(zone, ranges.free_ranges(min_len)))
    }

    pub(super) fn drain(&mut self, min_len: usize, up_to: u64) -> Vec<IdleRange> {
        self.merge_stacks();
        let zones = Zone::ALL.into_iter().zip(&mut self.zones);
        zones
            .flat_map(|(zone, ranges)| in_zone(zone, ranges.drain(min_len, |s| s <= up_to)))
            .collect()
    }

    pub(super) fn drain_edges(&mut self, zone: Zone, up_to: u64) -> Vec<IdleRange> {
        in_zone(zone, self.zones[zone as usize].drain_edges(|stamp| stamp <= up_to)).collect()
    }

    pub(super) fn insert(&mut self, IdleRange { extent, stamp, zone }: IdleRange) {
        self.zones[zone as usize].insert(extent, stamp);
    }

    pub(super) fn extends_top(&self, zone: Zone, extent: Extent) -> bool {
        self.zones[zone as usize].extends_top(extent)
    }

    /// `None` unless the block is live.
    pub(super) fn get(&mut self, id: &BlockId) -> Option<(Extent, &mut BlockInfo)> {
        match self.zones[id.zone as usize].get_mut(&id.range) {
            (extent, Role::Live(info)) => Some((extent, info)),
            _ => None,
        }
    }

    pub(super) fn live_at(&mut self, address: usize) -> Option<(Extent, BlockInfo)> {
        self.zones.iter_mut().find_map(|ranges| ranges.used_at(address)).and_then(if_live)
    }

    pub(super) fn live(&self) -> impl Iterator<Item = (Extent, BlockInfo)> {
        self.zones.iter().flat_map(Ranges::used).filter_map(if_live)
    }

    /// Panics unless the stacks count just the blocks that are on them. Returns every range.
    pub(super) fn validate(&self) -> Vec<Extent> {
        let used = || self.zones.iter().flat_map(Ranges::used);
        let stacked = used().filter(|(_, role)| matches!(role, Role::Stacked { .. }));
        assert_eq!(stacked.map(|(extent, _)| extent.len).sum::<usize>(), self.stacked_bytes());
        let free = self.zones.iter().flat_map(|ranges| ranges.free_ranges(0));
        used().map(|(extent, _)| extent).chain(free.map(|(extent, _)| extent)).collect()
    }
}

fn if_live((extent, role): (Extent, &Role)) -> Option<(Extent, BlockInfo)> {
    if let Role::Live(info) = role { Some((extent, *info)) } else { None }
}

fn in_zone(
    zone: Zone,
    ranges: impl IntoIterator<Item = (Extent, u64)>,
) -> impl Iterator<Item = IdleRange> {
    ranges.into_iter().map(move |(extent, stamp)| IdleRange { extent, stamp, zone })
}
