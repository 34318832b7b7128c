//! Which bytes of a block a use touches.

/// A range of addresses in one block. Uses of parts that do not overlap need no order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Part {
    start: usize,
    end: usize,
}

impl Part {
    pub(crate) const WHOLE: Self = Self { start: 0, end: usize::MAX };

    pub(crate) fn new(address: usize, bytes: usize) -> Self {
        Self { start: address, end: address + bytes }
    }

    pub(crate) fn is_empty(self) -> bool {
        self.start == self.end
    }

    pub(super) fn len(self) -> usize {
        self.end - self.start
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < self.end.min(other.end)
    }

    pub(super) fn contains(self, other: Self) -> bool {
        self.hull(other) == self
    }

    /// The smallest part that contains both.
    pub(super) fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}
