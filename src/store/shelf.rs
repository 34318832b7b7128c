//! The ranges of one lane: allocated, stacked by class, and free.
#![forbid(unsafe_code)]

use super::class::{CLASSES, LENGTHS, class_of};
use super::{Order, SMALL};
use crate::heap::Zone;
use crate::range::{Extent, GRAIN, Placed, RangeId, Ranges};

/// What is known of a live block.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub requested: usize,
    pub tag: Option<&'static str>,
    /// The worker's number in the pool's roster, or 0.
    pub worker: u32,
    /// Whether the block is pinned, and a stream has used it.
    pub transferred: bool,
}

impl Label {
    /// A copy made field by field. To copy it whole, or pass its address, would keep it in memory on the
    /// fast path, where narrow stores followed by wide loads stall the CPU.
    #[inline(always)]
    pub(super) fn spill(&self) -> Self {
        Self { ..*self }
    }
}

/// An allocated range of a shelf.
pub(super) struct Claim {
    pub zone: Zone,
    pub id: RangeId,
}

/// A class keeps at most this many freed blocks whole, and no more than fit in [`SMALL`] bytes.
const DEPTH: usize = if cfg!(loom) { 1 } else { 32 };

/// What an allocated range is for.
pub(super) enum Role {
    Live(Label),
    /// Freed, and on its class's stack.
    Stacked {
        stamp: u64,
        next: Option<Claim>,
    },
    /// Freed, and waiting for something.
    Pending,
}

struct Stack {
    top: Option<Claim>,
    /// How many more bytes it may hold.
    room: usize,
}

impl Stack {
    fn empty(class: usize) -> Self {
        Self { top: None, room: SMALL.min(DEPTH * LENGTHS[class] as usize) }
    }
}

/// Freed small blocks stay whole on a stack for each class, and serve the next requests with no
/// splitting or merging. They are merged before the lane asks for more memory.
#[repr(C)]
pub(super) struct Shelf {
    zones: [Ranges<Role>; Zone::ALL.len()],
    stacks: [Stack; CLASSES],
}

impl Default for Shelf {
    fn default() -> Self {
        Self::new(false)
    }
}

impl Shelf {
    /// A device's lanes spare their top ranges, which keeps growth down. Pinned memory stops growing
    /// early and moves pages instead, of which it would then move more.
    pub(super) fn new(on_device: bool) -> Self {
        let zones = Zone::ALL.map(|_| Ranges::new(on_device));
        Self { zones, stacks: std::array::from_fn(Stack::empty) }
    }

    #[inline(always)]
    pub(super) fn allocate(&mut self, order: &Order) -> Option<Placed> {
        let Order { len, align, zone, ref label } = *order;
        if align <= GRAIN
            && let Some((class, class_len)) = class_of(label.requested)
            && class_len == len
            && let stack = &mut self.stacks[class]
            && let Some(Claim { id, .. }) = stack.top.take_if(|top| top.zone == zone)
        {
            let (Extent { start, .. }, role) = self.zones[zone as usize].get_mut(&id);
            let Role::Stacked { stamp, ref mut next } = *role else { unreachable!("on a stack") };
            (stack.top, stack.room) = (next.take(), stack.room + len);
            *role = Role::Live(label.spill());
            return Some(Placed { id, start, stamp });
        }
        self.split_off(len, align, zone, &label.spill())
    }

    #[inline(never)]
    fn split_off(&mut self, len: usize, align: usize, zone: Zone, label: &Label) -> Option<Placed> {
        self.zones[zone as usize].allocate(len, align, Role::Live(label.spill()))
    }

    /// Takes the label off a block, and returns its extent and its size as requested.
    pub(super) fn unlabel(&mut self, claim: &Claim) -> (Extent, usize) {
        let (extent, role) = self.zones[claim.zone as usize].get_mut(&claim.id);
        let requested = if let Role::Live(label) = role { label.requested } else { 0 };
        *role = Role::Pending;
        (extent, requested)
    }

    /// Frees a block whose length is the usual one for `requested`.
    #[inline(always)]
    pub(super) fn free(&mut self, claim: Claim, requested: usize, stamp: u64) {
        if let Some((class, len)) = class_of(requested)
            && let stack = &mut self.stacks[class]
            && len <= stack.room
        {
            let (extent, role) = self.zones[claim.zone as usize].get_mut(&claim.id);
            debug_assert_eq!(extent.len, len);
            *role = Role::Stacked { stamp, next: stack.top.take() };
            (stack.top, stack.room) = (Some(claim), stack.room - len);
        } else {
            self.merge(claim, stamp);
        }
    }

    #[inline(never)]
    pub(super) fn merge(&mut self, claim: Claim, stamp: u64) {
        self.zones[claim.zone as usize].free(claim.id, stamp);
    }

    /// Merges the stacked blocks into the free ranges.
    pub(super) fn flush(&mut self) {
        for class in 0..CLASSES {
            let mut top = std::mem::replace(&mut self.stacks[class], Stack::empty(class)).top;
            while let Some(claim) = top {
                let (_, role) = self.zones[claim.zone as usize].get_mut(&claim.id);
                let Role::Stacked { stamp, ref mut next } = *role else {
                    unreachable!("on a stack")
                };
                top = next.take();
                self.merge(claim, stamp);
            }
        }
    }

    pub(super) fn idle_bytes(&self) -> usize {
        let of_class = |class| Stack::empty(class).room - self.stacks[class].room;
        let stacked: usize = (0..CLASSES).map(of_class).sum();
        stacked + self.zones.iter().map(Ranges::free_bytes).sum::<usize>()
    }

    pub(super) fn free_ranges(
        &self,
        zone: Zone,
        min_len: usize,
    ) -> impl Iterator<Item = (Extent, u64)> {
        self.zones[zone as usize].free_ranges(min_len)
    }

    pub(super) fn zone(&mut self, zone: Zone) -> &mut Ranges<Role> {
        &mut self.zones[zone as usize]
    }

    /// A live block's extent and label.
    pub(super) fn get_mut(&mut self, claim: &Claim) -> Option<(Extent, &mut Label)> {
        match self.zones[claim.zone as usize].get_mut(&claim.id) {
            (extent, Role::Live(label)) => Some((extent, label)),
            _ => None,
        }
    }

    pub(super) fn live(&self) -> impl Iterator<Item = (Extent, &Label)> {
        self.zones.iter().flat_map(Ranges::used).filter_map(|(extent, role)| match role {
            Role::Live(label) => Some((extent, label)),
            _ => None,
        })
    }
}
