//! Runs of addresses.

/// Every address and length is a multiple of this: the alignment that CUDA promises.
pub(crate) const GRAIN: usize = 256;

/// A run of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Extent {
    pub start: usize,
    pub len: usize,
    /// Extents of different regions never merge, even where they touch.
    pub region: u64,
}

impl Extent {
    pub(crate) fn end(self) -> usize {
        self.start + self.len
    }

    /// The addresses from `start` to `end` in the same region, if there are any.
    pub(crate) fn with_bounds(self, start: usize, end: usize) -> Option<Self> {
        (start < end).then(|| Self { start, len: end - start, ..self })
    }

    /// Whether `next` carries on where this extent stops.
    pub(crate) fn continues_into(self, next: Self) -> bool {
        self.end() == next.start && self.region == next.region
    }
}
