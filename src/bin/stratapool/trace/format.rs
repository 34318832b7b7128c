//! The columns and the limits of a trace.

use std::fmt;

/// The longest row, without its line end. It bounds the reader's buffers.
pub const MAX_LINE_BYTES: usize = 64 << 10;
/// The most distinct streams in one trace. A replay makes a real stream for each.
pub const MAX_STREAMS: usize = 1024;
/// The most lines above the header, blank ones aside.
pub const MAX_TITLE_LINES: usize = 100;

/// The most memory for a snapshot's values, which are all held at once.
pub const MAX_SNAPSHOT_BYTES: u64 = 8 << 30;
/// The most that a gzipped snapshot may grow by, once it is past `FREE_EXPANSION_BYTES`.
pub const MAX_EXPANSION: u64 = 500;
pub const FREE_EXPANSION_BYTES: u64 = 16 << 20;
pub const MAX_STRING_BYTES: u64 = 16 << 20;
/// The most lists and dicts that a pickle may be filling at once. A snapshot has up to eight.
pub const MAX_MARKS: usize = 1000;
/// The most values that wait for their list or dict. PyTorch's C++ writer has a whole history wait.
pub const MAX_STACK: usize = 1 << 25;
/// The most dicts that are read: history entries, segments, blocks and distinct frames.
pub const MAX_RECORDS: u64 = 1 << 25;
/// How many items may be read for each value or reference in a pickle. A snapshot needs one.
pub const MAX_VISITS_PER_VALUE: u64 = 32;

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
