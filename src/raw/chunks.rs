//! Best fit within fixed chunks, where a block can also be asked for by its address.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The requests that a chunk serves. Small blocks keep apart, since they would split the room of large ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane {
    pub stream: usize,
    pub is_small: bool,
}

#[derive(Clone, Copy)]
struct Piece {
    end: usize,
    /// The start of its chunk.
    chunk: usize,
    is_free: bool,
}

/// The pieces tile the chunks, and no two free ones of a chunk touch.
#[derive(Default)]
pub(super) struct Chunks {
    /// Each one's lane and end, by its start.
    chunks: BTreeMap<usize, (Lane, usize)>,
    pieces: BTreeMap<usize, Piece>,
    /// The lane, length and start of each free piece.
    free: BTreeSet<(Lane, usize, usize)>,
}

impl Chunks {
    /// Adds a chunk whose first `taken` bytes are a block.
    pub(super) fn add(&mut self, lane: Lane, Range { start, end }: Range<usize>, taken: usize) {
        self.chunks.insert(start, (lane, end));
        self.insert(start, Piece { end, chunk: start, is_free: true });
        self.claim(start..start + taken);
    }

    pub(super) fn take(&mut self, lane: Lane, len: usize) -> Option<usize> {
        let &(.., start) = self.free.range((lane, len, 0)..).next().filter(|it| it.0 == lane)?;
        self.claim(start..start + len).map(|()| start)
    }

    /// `None` unless the whole range is free.
    pub(super) fn claim(&mut self, Range { start, end }: Range<usize>) -> Option<()> {
        let nearest = self.pieces.range(..=start).next_back();
        let (&first, &piece) = nearest.filter(|(_, it)| it.is_free && end <= it.end)?;
        self.remove(first);
        self.insert(first, Piece { end: start, ..piece });
        self.insert(start, Piece { end, is_free: false, ..piece });
        self.insert(end, piece);
        Some(())
    }

    /// Where the block or the free range that holds `address` starts, or else that address.
    pub(super) fn piece_start(&self, address: usize) -> usize {
        let nearest = self.pieces.range(..=address).next_back();
        nearest.filter(|(_, it)| address < it.end).map_or(address, |(&start, _)| start)
    }

    /// `None` unless a block starts there.
    pub(super) fn give_back(&mut self, mut start: usize) -> Option<()> {
        let Piece { mut end, chunk, .. } = *self.pieces.get(&start).filter(|it| !it.is_free)?;
        let joins = |piece: &Piece| piece.is_free && piece.chunk == chunk;
        self.remove(start);
        if let Some(&next) = self.pieces.get(&end).filter(|it| joins(it)) {
            self.remove(end);
            end = next.end;
        }
        if let Some((&before, _)) = self.pieces.range(..start).next_back().filter(|it| joins(it.1))
        {
            self.remove(before);
            start = before;
        }
        self.insert(start, Piece { end, chunk, is_free: true });
        Some(())
    }

    /// Takes out some chunk that is all free, and returns its start.
    pub(super) fn remove_unused(&mut self) -> Option<usize> {
        let (&start, _) = self
            .chunks
            .iter()
            .find(|&(&start, &(lane, end))| self.free.contains(&(lane, end - start, start)))?;
        self.remove(start);
        self.chunks.remove(&start);
        Some(start)
    }

    fn key(&self, start: usize, piece: Piece) -> (Lane, usize, usize) {
        (self.chunks[&piece.chunk].0, piece.end - start, start)
    }

    fn insert(&mut self, start: usize, piece: Piece) {
        if start < piece.end {
            self.pieces.insert(start, piece);
            self.free.extend(piece.is_free.then(|| self.key(start, piece)));
        }
    }

    fn remove(&mut self, start: usize) {
        if let Some(piece) = self.pieces.remove(&start) {
            self.free.remove(&self.key(start, piece));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LANE: Lane = Lane { stream: 1, is_small: false };

    #[test]
    fn the_tightest_range_of_the_lane_serves() {
        let mut chunks = Chunks::default();
        chunks.add(LANE, 0..100, 10);
        chunks.add(LANE, 100..150, 10);
        chunks.add(Lane { stream: 2, ..LANE }, 200..900, 1);
        assert_eq!([30, 30, 61].map(|len| chunks.take(LANE, len)), [Some(110), Some(10), None]);
    }

    #[test]
    fn free_ranges_merge_within_a_chunk_and_no_further() {
        let mut chunks = Chunks::default();
        chunks.add(LANE, 0..30, 10);
        chunks.add(LANE, 30..60, 30);
        assert_eq!([10, 10].map(|len| chunks.take(LANE, len)), [Some(10), Some(20)]);
        assert_eq!([0, 20, 30].map(|start| chunks.give_back(start)), [Some(()); 3]);
        assert_eq!([chunks.give_back(20), chunks.give_back(11)], [None; 2]);
        assert_eq!([chunks.remove_unused(), chunks.remove_unused()], [Some(30), None]);
        chunks.add(LANE, 30..60, 30);
        assert_eq!([10, 30].map(|start| chunks.give_back(start)), [Some(()); 2]);
        assert_eq!([31, 30, 30].map(|len| chunks.take(LANE, len)), [None, Some(0), Some(30)]);
    }

    #[test]
    fn a_claim_needs_its_whole_range() {
        let mut chunks = Chunks::default();
        chunks.add(LANE, 0..100, 10);
        assert_eq!(chunks.claim(40..60), Some(()));
        assert_eq!([5..15, 30..41, 90..101, 200..201].map(|it| chunks.claim(it)), [None; 4]);
        assert_eq!([40, 30, 1].map(|len| chunks.take(LANE, len)), [Some(60), Some(10), None]);
    }
}
