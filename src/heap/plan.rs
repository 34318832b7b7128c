//! Where a block goes when no one free range fits it. Pure: it only looks at extents.

use super::region::{Area, is_fixed};
use crate::policy::BASE_PAGE;
use crate::range::Extent;

/// What a new block needs.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub len: usize,
    pub align: usize,
    pub area: Area,
    /// Whether its cache has freed next to nothing so far, as while a model is being loaded.
    pub is_loading: bool,
    /// Where it must start, if it is to extend a growable block.
    pub at: Option<usize>,
}

/// Addresses for a new block, and the holes under it.
#[derive(Debug, PartialEq)]
pub(super) struct Place {
    pub block: Extent,
    /// The parts of the holes that the block needs, in base pages.
    pub missing: Vec<Extent>,
    /// Where the last of those holes ends.
    pub holes_end: usize,
}

/// How many bytes of new pages a plan may have.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    /// It moves idle pages, as far as there are any, rather than take more than this.
    pub wished: usize,
    pub most: usize,
}

/// The sizes of new pages. Both are powers of two.
#[derive(Clone, Copy)]
pub(super) struct PageSizes {
    /// The heap grows by whole steps, where the holes and the room allow.
    pub step: usize,
    pub largest: usize,
}

/// Addresses for a new block, and what it takes to back them.
#[derive(Debug, PartialEq)]
pub(crate) struct Plan {
    pub block: Extent,
    /// The pages to map, by rising address, each with the idle page that moves there unless it is new.
    pub pages: Vec<(Extent, Option<Extent>)>,
}

impl Plan {
    /// What the block leaves of the last page that is mapped for it.
    pub(crate) fn tail(&self) -> Option<Extent> {
        self.pages.last().and_then(|(last, _)| last.with_bounds(self.block.end(), last.end()))
    }

    pub(crate) fn donors(&self) -> impl Iterator<Item = Extent> {
        self.pages.iter().filter_map(|&(_, donor)| donor)
    }

    pub(super) fn new_bytes(&self) -> usize {
        self.pages.iter().filter(|(_, donor)| donor.is_none()).map(|(page, _)| page.len).sum()
    }
}

/// Sorts extents, and joins those that continue each other.
pub(crate) fn coalesce(mut extents: Vec<Extent>) -> Vec<Extent> {
    extents.sort_unstable();
    extents.dedup_by(|next, run| {
        let joins = run.continues_into(*next);
        run.len += if joins { next.len } else { 0 };
        joins
    });
    extents
}

/// The place, among `idle` memory and unmapped `holes`, that needs the fewest new pages.
///
/// A place starts where idle memory or a hole does: beside a block in use, or on a page boundary.
/// So it covers no more untouched pages than the block's length in pages, rounded up.
pub(super) fn place(
    idle: &[Extent],
    holes: impl Iterator<Item = Extent>,
    Wanted { len, align, area, at, .. }: Wanted,
) -> Option<Place> {
    let idle = idle.iter().filter(|&&extent| area.accepts(Area::of(extent))).map(|&e| (e, false));
    // Idle memory of another zone will do, but a zone grows only in its own addresses.
    let holes = holes.filter(|&hole| Area::of(hole) == area).map(|hole| (hole, true));
    let mut pieces: Vec<(Extent, bool)> = idle.chain(holes).collect();
    pieces.sort_unstable();
    pieces.dedup();

    let chains = pieces.chunk_by(|a, b| a.0.continues_into(b.0));
    let places = chains.flat_map(|chain| {
        let end = chain[chain.len() - 1].0.end();
        (0..chain.len()).filter_map(move |first| {
            let (piece, _) = chain[first];
            let block = Extent { start: piece.start.next_multiple_of(align), len, ..piece };
            let under = chain[first..].iter().take_while(move |(e, _)| e.start < block.end());
            let holes = under.filter(|(_, is_hole)| *is_hole).map(|&(hole, _)| hole);
            let fits = block.start < piece.end() && len <= end - block.start;
            (fits && at.is_none_or(|at| at == block.start)).then_some((block, holes))
        })
    });
    let needed = |block: Extent, hole: Extent| Extent {
        len: hole.len.min(block.end().next_multiple_of(BASE_PAGE) - hole.start),
        ..hole
    };
    let (block, holes) = places.min_by_key(|(block, holes)| {
        holes.clone().map(|hole| needed(*block, hole).len).sum::<usize>()
    })?;
    let holes_end = holes.clone().last().map_or(0, Extent::end);
    Some(Place { block, missing: holes.map(|hole| needed(block, hole)).collect(), holes_end })
}

/// The runs of `movable` that are clear of `block`. The shortest come first, since they are of least use
/// where they are.
pub(super) fn donor_runs(movable: Vec<Extent>, block: Extent) -> Vec<Extent> {
    let runs = coalesce(movable).into_iter().filter(|&run| !is_fixed(run));
    let mut runs: Vec<Extent> = runs.flat_map(|run| subtract(run, &[block])).collect();
    runs.sort_by_key(|run| run.len);
    runs
}

/// Backs a place with new pages, and with as many of the `donors`, in their order, as the room demands.
pub(super) fn back(
    Place { block, missing, holes_end }: Place,
    mut donors: Vec<Extent>,
    room: Room,
    sizes: PageSizes,
) -> Option<Plan> {
    let mut short = missing.iter().map(|run| run.len).sum::<usize>().saturating_sub(room.wished);
    let mut plan = Plan { block, pages: Vec::new() };
    for (index, &run) in missing.iter().enumerate() {
        // A page may reach beyond the block, but not beyond its hole.
        let bound = if index + 1 == missing.len() { holes_end } else { run.end() };
        let mut start = run.start;
        for end in [run.end(), bound] {
            donors.retain(|&donor| {
                let moves = short > 0 && start < run.end() && start + donor.len <= end;
                if moves {
                    plan.pages.push((Extent { start, len: donor.len, ..run }, Some(donor)));
                    (start, short) = (start + donor.len, short.saturating_sub(donor.len));
                }
                !moves
            });
        }
        let left = run.end().saturating_sub(start);
        let stepped = left.next_multiple_of(sizes.step).min(bound - start);
        let has_room = stepped == left || plan.new_bytes() + stepped <= room.most;
        let end = start + if has_room { stepped } else { left };
        while start < end {
            let len = sizes.largest.min(1 << (end - start).ilog2());
            plan.pages.push((Extent { start, len, ..run }, None));
            start += len;
        }
    }
    // A step of several pages stops with the block.
    while plan.pages.pop_if(|(page, _)| page.start >= block.end()).is_some() {}
    (plan.new_bytes() <= room.most).then_some(plan)
}

/// What is left of `extent` outside `cuts`, which are sorted and do not overlap.
pub(crate) fn subtract(extent: Extent, cuts: &[Extent]) -> Vec<Extent> {
    let first = cuts.partition_point(|cut| cut.end() <= extent.start);
    let mut start = extent.start;
    let mut left = Vec::new();
    for cut in cuts[first..].iter().take_while(|cut| cut.start < extent.end()) {
        left.extend(extent.with_bounds(start, cut.start));
        start = cut.end();
    }
    left.extend(extent.with_bounds(start, extent.end()));
    left
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::Zone;

    const MIB: usize = 1 << 20;

    fn at(start: usize, end: usize) -> Extent {
        Extent { start: start * MIB, len: (end - start) * MIB, region: 0 }
    }

    fn placed(idle: &[Extent], holes: &[Extent], len: usize) -> Option<Place> {
        let area = Area { partition: 0, zone: Zone::Main };
        place(
            idle,
            holes.iter().copied(),
            Wanted { len: len * MIB, align: 1, area, is_loading: false, at: None },
        )
    }

    /// The pages, in MiB, for a block at the start of a hole. Those that move are negative.
    fn pages(len: usize, hole: usize, donors: &[usize], room: usize) -> Option<Vec<isize>> {
        let place = placed(&[], &[at(0, hole)], len)?;
        let donors = donors.iter().map(|&len| at(1000, 1000 + len)).collect();
        let room = Room { wished: room * MIB, most: room * MIB };
        let plan = back(place, donors, room, PageSizes { step: 8 * MIB, largest: 32 * MIB })?;
        let size = |(page, donor): (Extent, Option<Extent>)| {
            (page.len / MIB) as isize * if donor.is_some() { -1 } else { 1 }
        };
        Some(plan.pages.into_iter().map(size).collect())
    }

    #[test]
    fn growth_extends_the_idle_memory_at_the_top() {
        let found = placed(&[at(1, 3), at(7, 10)], &[at(10, 900)], 6).unwrap();
        assert_eq!((found.block, found.missing), (at(7, 13), vec![at(10, 14)]));
    }

    #[test]
    fn a_small_hole_between_idle_ranges_beats_the_top() {
        let found = placed(&[at(3, 6), at(8, 11)], &[at(6, 8), at(14, 900)], 8).unwrap();
        assert_eq!((found.block, found.missing), (at(3, 11), vec![at(6, 8)]));
    }

    #[test]
    fn a_block_never_spans_regions() {
        assert_eq!(placed(&[at(2, 6), Extent { region: 8, ..at(6, 10) }], &[], 6), None);
    }

    #[test]
    fn only_runs_clear_of_the_block_move() {
        let runs = donor_runs(vec![at(1, 5), at(5, 9), at(13, 20)], at(13, 16));
        assert_eq!(runs, [at(16, 20), at(1, 9)]);
    }

    #[test]
    fn new_pages_come_in_steps_as_far_as_the_hole_and_the_room_allow() {
        assert_eq!(pages(75, 900, &[], 900), Some(vec![32, 32, 16]));
        assert_eq!(pages(75, 76, &[], 900), Some(vec![32, 32, 8, 4]));
        assert_eq!(pages(75, 900, &[], 76), Some(vec![32, 32, 8, 4]));
        assert_eq!(pages(75, 900, &[], 74), None);
    }

    #[test]
    fn a_page_that_moves_may_reach_beyond_the_block_but_not_its_hole() {
        assert_eq!(pages(10, 900, &[32, 8, 2], 0), Some(vec![-8, -2]));
        assert_eq!(pages(12, 900, &[32, 8, 2], 0), Some(vec![-8, -2, -32]));
        assert_eq!(pages(12, 20, &[32, 8, 2], 0), None);
        assert_eq!(pages(12, 20, &[32, 8, 2], 2), Some(vec![-8, -2, 2]));
    }

    #[test]
    fn subtraction_keeps_what_lies_between_the_cuts() {
        let cuts = [at(0, 5), at(8, 12), at(15, 17), at(19, 30), at(40, 50)];
        assert_eq!(subtract(at(10, 20), &cuts), [at(12, 15), at(17, 19)]);
        assert_eq!(subtract(at(30, 40), &cuts), [at(30, 40)]);
    }
}
