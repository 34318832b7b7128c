//! The simulated machine's memory, as a kernel sees it.

use std::fmt;

use super::page_table::{PageTable, Piece};

/// A simulated machine's device and pinned memory, as work on a [`SimStream`](super::SimStream) sees
/// it. To touch an address that is not mapped, or not open to the stream's device, is a
/// [misuse](super::Sim::misuses).
pub struct SimMemory(pub(super) PageTable);

impl SimMemory {
    /// Reads `into.len()` bytes.
    pub fn read(&mut self, address: u64, into: &mut [u8]) {
        self.0.visit(address as usize, into.len(), false, |at, piece| match piece {
            Piece::Written(bytes) => into[at..at + bytes.len()].copy_from_slice(bytes),
            Piece::Blank(len) => into[at..at + len].fill(0),
        });
    }

    /// Writes `from`.
    pub fn write(&mut self, address: u64, from: &[u8]) {
        self.0.visit(address as usize, from.len(), true, |at, piece| {
            if let Piece::Written(bytes) = piece {
                bytes.copy_from_slice(&from[at..at + bytes.len()]);
            }
        });
    }

    /// Sets `len` bytes to `value`.
    pub fn fill(&mut self, address: u64, len: usize, value: u8) {
        self.0.visit(address as usize, len, value != 0, |_, piece| {
            if let Piece::Written(bytes) = piece {
                bytes.fill(value);
            }
        });
    }

    /// Copies `len` bytes between ranges that do not overlap.
    pub fn copy(&mut self, to: u64, from: u64, len: usize) {
        const STEP: usize = 1 << 20;
        let mut bytes = vec![0; len.min(STEP)];
        for at in (0..len).step_by(STEP) {
            let bytes = &mut bytes[..STEP.min(len - at)];
            self.read(from + at as u64, bytes);
            self.write(to + at as u64, bytes);
        }
    }
}

/// For work that acts as more than one device. As a method, it would be public API.
pub fn table_of(memory: &mut SimMemory) -> &mut PageTable {
    &mut memory.0
}

impl fmt::Debug for SimMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimMemory").field("held", &self.0.held).finish_non_exhaustive()
    }
}
