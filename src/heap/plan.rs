//! Where a block goes when no one free range fits it. Pure: it only looks at extents.

use super::region::{Zone, is_fixed};
use crate::range::Extent;

/// What a new block needs.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub len: usize,
    pub align: usize,
    pub zone: Zone,
}

/// Addresses for a new block, and what it takes to back them.
#[derive(Debug, PartialEq)]
pub(crate) struct Plan {
    pub block: Extent,
    /// The runs of pages under the block that are not mapped.
    pub missing: Vec<Extent>,
    /// Idle pages elsewhere that must move there.
    pub donors: Vec<Extent>,
}

impl Plan {
    /// What the block leaves of the last page that is mapped for it.
    pub(crate) fn tail(&self) -> Option<Extent> {
        self.missing.last().and_then(|last| last.with_bounds(self.block.end(), last.end()))
    }
}

/// Sorts extents, and joins those that continue each other.
pub(super) fn coalesce(mut extents: Vec<Extent>) -> Vec<Extent> {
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
    Wanted { len, align, zone }: Wanted,
    page: usize,
) -> Option<Plan> {
    let idle = idle.iter().filter(|&&extent| zone.accepts(Zone::of(extent))).map(|&e| (e, false));
    // Idle memory of any zone will do, but a zone grows only in its own addresses.
    let holes = holes.filter(|&hole| Zone::of(hole) == zone).map(|hole| (hole, true));
    let mut pieces: Vec<(Extent, bool)> = idle.chain(holes).collect();
    pieces.sort_unstable();

    let chains = pieces.chunk_by(|a, b| a.0.continues_into(b.0));
    let places = chains.flat_map(|chain| {
        let end = chain[chain.len() - 1].0.end();
        (0..chain.len()).filter_map(move |first| {
            let (piece, _) = chain[first];
            let block = Extent { start: piece.start.next_multiple_of(align), len, ..piece };
            (block.start < piece.end() && len <= end - block.start).then(|| {
                let under = chain[first..].iter().take_while(move |(e, _)| e.start < block.end());
                let page_end = block.end().next_multiple_of(page);
                let missing = under.filter(|(_, is_hole)| *is_hole);
                (
                    block,
                    missing.filter_map(move |(e, _)| e.with_bounds(e.start, e.end().min(page_end))),
                )
            })
        })
    });
    let cost = |missing: &mut dyn Iterator<Item = Extent>| missing.map(|e| e.len).sum::<usize>();
    let (block, missing) = places.min_by_key(|(_, missing)| cost(&mut missing.clone()))?;
    Some(Plan { block, missing: missing.collect(), donors: Vec::new() })
}

/// `bytes` of whole pages out of `movable`, away from `block`. The shortest runs go first, since
/// they are of least use where they are.
pub(super) fn donors(
    movable: Vec<Extent>,
    block: Extent,
    mut bytes: usize,
    page: usize,
) -> Option<Vec<Extent>> {
    let runs = coalesce(movable).into_iter().filter(|&run| !is_fixed(run));
    let runs = runs.flat_map(|run| subtract(run, &[block]));
    let mut runs: Vec<Extent> = runs.filter_map(|run| run.whole_pages(page)).collect();
    runs.sort_by_key(|run| run.len);
    let mut chosen = Vec::new();
    for run in runs {
        let len = run.len.min(bytes);
        chosen.extend(run.with_bounds(run.end() - len, run.end()));
        bytes -= len;
    }
    (bytes == 0).then_some(chosen)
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

    const PAGE: usize = 100;

    fn at(start: usize, end: usize) -> Extent {
        Extent { start, len: end - start, region: 0 }
    }

    fn plan(idle: &[Extent], holes: &[Extent], len: usize) -> Option<(Extent, Vec<Extent>)> {
        let plan =
            place(idle, holes.iter().copied(), Wanted { len, align: 1, zone: Zone::Main }, PAGE)?;
        Some((plan.block, plan.missing))
    }

    #[test]
    fn growth_extends_the_idle_memory_at_the_top() {
        let found = plan(&[at(110, 190), at(350, 500)], &[at(500, 9000)], 300);
        assert_eq!(found, Some((at(350, 650), vec![at(500, 700)])));
    }

    #[test]
    fn a_small_hole_between_idle_ranges_beats_the_top() {
        let found = plan(&[at(150, 300), at(400, 560)], &[at(300, 400), at(700, 9000)], 400);
        assert_eq!(found, Some((at(150, 550), vec![at(300, 400)])));
    }

    #[test]
    fn a_block_never_spans_regions() {
        let other = Extent { region: 8, ..at(300, 500) };
        assert_eq!(plan(&[at(100, 300), other], &[], 300), None);
    }

    #[test]
    fn only_whole_pages_clear_of_the_block_move() {
        let idle = vec![at(50, 260), at(260, 420), at(650, 1000)];
        let block = at(650, 810);
        assert_eq!(donors(idle.clone(), block, 200, PAGE), Some(vec![at(900, 1000), at(300, 400)]));
        assert_eq!(donors(idle, block, 500, PAGE), None);
    }

    #[test]
    fn subtraction_keeps_what_lies_between_the_cuts() {
        let cuts = [at(0, 5), at(8, 12), at(15, 17), at(19, 30), at(40, 50)];
        assert_eq!(subtract(at(10, 20), &cuts), [at(12, 15), at(17, 19)]);
        assert_eq!(subtract(at(30, 40), &cuts), [at(30, 40)]);
    }
}
