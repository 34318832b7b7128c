//! What a trace says, as the reader passes it on.

/// Where a traced block lived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Residency {
    Device,
    Pinned,
    Pageable,
}

impl Residency {
    /// In the order of the discriminants, so `residency as usize` indexes an array mapped from it.
    pub const ALL: [Self; 3] = [Self::Device, Self::Pinned, Self::Pageable];

    /// The spelling in a trace.
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Pinned => "pinned",
            Self::Pageable => "pageable",
        }
    }
}

/// One allocation of the traced program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// Unique among live allocations and no greater than the most that were ever live before, so
    /// it can index a `Vec`.
    pub slot: usize,
    /// Bytes, as requested.
    pub size: u64,
    pub residency: Residency,
    /// Streams are numbered from 0 in order of first appearance.
    pub stream: usize,
    /// That stream as the trace names it.
    pub handle: u64,
    /// A snapshot has no lines, so there it is the event's number.
    pub line: u64,
}

/// What the traced program did. Every `Free` follows the `Allocate` that it repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Allocate {
        allocation: Allocation,
        /// Empty if there is none.
        tag: &'a str,
    },
    Free {
        allocation: Allocation,
        /// The stream of the free, which need not be the allocation's.
        stream: usize,
    },
}

/// An event, or a request that failed in the traced program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    Event(Event<'a>),
    Failure { size: u64, residency: Residency, tag: &'a str },
}

/// The row that an entry comes from. One row can give two entries, or none.
#[derive(Clone, Copy, Debug)]
pub struct Origin<'a> {
    /// The rows are numbered from 1, leaving out blank ones, titles and headers.
    pub number: u64,
    pub line: u64,
    pub pointer: u64,
    pub stream: u64,
    pub time: Option<Time<'a>>,
    /// The cell as written, if the trace has this column.
    pub thread: Option<&'a [u8]>,
    /// What the program's own allocator had reserved, if the trace says.
    pub reserved: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub enum Time<'a> {
    /// As written.
    Cell(&'a [u8]),
    /// Since the first event.
    Micros(u64),
}
