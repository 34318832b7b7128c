//! Reserved addresses with no page behind them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::region::Area;
use crate::range::Extent;

/// No two holes of one region touch.
#[derive(Default)]
pub(super) struct Holes {
    by_start: BTreeMap<usize, Extent>,
    /// Each hole's area, length and start.
    by_len: BTreeSet<(u64, usize, usize)>,
}

fn key(hole: Extent) -> (u64, usize, usize) {
    (Area::of(hole).region(0, false), hole.len, hole.start)
}

impl Holes {
    pub(super) fn iter(&self) -> impl Iterator<Item = Extent> {
        self.by_start.values().copied()
    }

    pub(super) fn insert(&mut self, mut hole: Extent) {
        for neighbour in self.beside(hole) {
            self.unlist(neighbour);
            (hole.start, hole.len) = (hole.start.min(neighbour.start), hole.len + neighbour.len);
        }
        self.list(hole);
    }

    /// `part` is within one hole.
    pub(super) fn fill(&mut self, part: Extent) {
        let hole = self.at_or_below(part.start).expect("only a hole is filled");
        self.unlist(hole);
        let rest = [(hole.start, part.start), (part.end(), hole.end())];
        for (start, end) in rest {
            hole.with_bounds(start, end).into_iter().for_each(|rest| self.list(rest));
        }
    }

    /// The holes that touch either end of `extent`.
    pub(super) fn beside(&self, extent: Extent) -> impl Iterator<Item = Extent> + use<> {
        let below = self.at_or_below(extent.start).filter(|hole| hole.continues_into(extent));
        let above = self.by_start.get(&extent.end()).filter(|&&hole| extent.continues_into(hole));
        below.into_iter().chain(above.copied())
    }

    /// The holes that start among these addresses.
    pub(super) fn starting_in(&self, addresses: Range<usize>) -> impl Iterator<Item = Extent> {
        self.by_start.range(addresses).map(|(_, &hole)| hole)
    }

    /// The shortest hole of an area that has `len` bytes.
    pub(super) fn best_fit(&self, area: Area, len: usize) -> Option<Extent> {
        let area = area.region(0, false);
        let (_, _, start) = self.by_len.range((area, len, 0)..(area + 1, 0, 0)).next()?;
        Some(self.by_start[start])
    }

    fn at_or_below(&self, address: usize) -> Option<Extent> {
        self.by_start.range(..=address).next_back().map(|(_, &hole)| hole)
    }

    fn list(&mut self, hole: Extent) {
        self.by_start.insert(hole.start, hole);
        self.by_len.insert(key(hole));
    }

    fn unlist(&mut self, hole: Extent) {
        self.by_start.remove(&hole.start);
        self.by_len.remove(&key(hole));
    }
}
