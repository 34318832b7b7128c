//! The geometry of a copy. A plain run of bytes is the case of one row.

/// Where rows lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rows {
    pub address: usize,
    /// The bytes from the start of one row to the start of the next.
    pub pitch: usize,
}

/// How many rows there are, and the bytes of each that count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub width: usize,
    pub height: usize,
}

impl Rows {
    /// The same rows, from byte `x` of row `y` on.
    pub fn at(self, x: usize, y: usize) -> Self {
        Self { address: self.address + y * self.pitch + x, ..self }
    }
}

impl Shape {
    pub fn line(width: usize) -> Self {
        Self { width, height: 1 }
    }

    pub fn bytes(self) -> usize {
        self.width * self.height
    }

    /// The addresses of each row on both sides.
    pub fn pairs(self, to: Rows, from: Rows) -> impl Iterator<Item = (usize, usize)> {
        (0..self.height).map(move |y| (to.at(0, y).address, from.at(0, y).address))
    }
}
