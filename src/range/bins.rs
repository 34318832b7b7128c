//! The two-level index of free lists: 32 bins for each doubling of size.

use super::extent::GRAIN;

/// Node 0 is the gap at address 0, which is on no list, so its index can mean "none".
pub(super) const NIL: u32 = 0;

const ROW_BITS: u32 = 5;
const ROW: usize = 1 << ROW_BITS;

/// The bin of a free range. The ranges of one bin differ in length by under 1/32.
#[inline]
pub(super) fn bin_of(len: usize) -> usize {
    let grains = len / GRAIN;
    let shift = (grains | ROW).ilog2() - ROW_BITS;
    ((shift as usize) << ROW_BITS) + (grains >> shift)
}

/// Bit `r` of `occupied` is set iff `rows[r].occupied != 0`, whose bit `c` is set iff
/// `rows[r].heads[c] != NIL`.
#[derive(Default)]
pub(super) struct Bins {
    occupied: u64,
    rows: Vec<Row>,
}

#[derive(Clone)]
struct Row {
    occupied: u32,
    heads: [u32; ROW],
}

impl Bins {
    #[inline]
    pub(super) fn head(&self, bin: usize) -> u32 {
        self.rows.get(bin / ROW).map_or(NIL, |row| row.heads[bin % ROW])
    }

    /// Makes `node` the head of `bin`, and returns the old head.
    #[inline]
    pub(super) fn push(&mut self, bin: usize, node: u32) -> u32 {
        if bin / ROW >= self.rows.len() {
            self.grow(bin / ROW + 1);
        }
        let row = &mut self.rows[bin / ROW];
        self.occupied |= 1 << (bin / ROW);
        row.occupied |= 1 << (bin % ROW);
        std::mem::replace(&mut row.heads[bin % ROW], node)
    }

    /// Replaces the head of `bin` with its successor, `next`.
    #[inline]
    pub(super) fn pop(&mut self, bin: usize, next: u32) {
        let row = &mut self.rows[bin / ROW];
        row.heads[bin % ROW] = next;
        row.occupied &= !(u32::from(next == NIL) << (bin % ROW));
        self.occupied &= !(u64::from(row.occupied == 0) << (bin / ROW));
    }

    /// The first bin from `bin` upwards that holds anything.
    #[inline]
    pub(super) fn first_from(&self, bin: usize) -> Option<usize> {
        let here = self.rows.get(bin / ROW)?.occupied >> (bin % ROW);
        if here != 0 {
            return Some(bin + here.trailing_zeros() as usize);
        }
        let row = (self.occupied & (!1 << (bin / ROW))).trailing_zeros() as usize;
        Some(row * ROW + self.rows.get(row)?.occupied.trailing_zeros() as usize)
    }

    pub(super) fn occupied_downwards(&self) -> impl Iterator<Item = usize> {
        let rows = self.rows.iter().enumerate().rev().filter(|(_, row)| row.occupied != 0);
        rows.flat_map(|(number, row)| {
            let columns = (0..ROW).rev().filter(|column| row.occupied >> column & 1 != 0);
            columns.map(move |column| number * ROW + column)
        })
    }

    #[cold]
    fn grow(&mut self, rows: usize) {
        self.rows.resize(rows, Row { occupied: 0, heads: [NIL; ROW] });
    }
}
