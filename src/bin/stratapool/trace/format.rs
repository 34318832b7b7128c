//! The columns and the limits of a trace.

use std::fmt;

/// The longest row, without its line end. It bounds the reader's buffers.
pub const MAX_LINE_BYTES: usize = 64 << 10;
/// The most distinct streams in one trace. A replay makes a real stream for each.
pub const MAX_STREAMS: usize = 1024;
/// The most lines above the header, blank ones aside.
pub const MAX_TITLE_LINES: usize = 100;

/// The columns that are read. A variant's name is the column's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Column {
    Action,
    Pointer,
    Size,
    Stream,
    Residency,
    Tag,
}

impl Column {
    pub const REQUIRED: [Self; 3] = [Self::Action, Self::Pointer, Self::Size];
    pub const ALL: [Self; 6] =
        [Self::Action, Self::Pointer, Self::Size, Self::Stream, Self::Residency, Self::Tag];

    pub fn named(cell: &[u8]) -> Option<Self> {
        (Self::ALL.into_iter()).find(|c| cell.eq_ignore_ascii_case(c.to_string().as_bytes()))
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
