//! Reads an allocation log in RMM's format; `docs/traces.md` describes what is accepted.
//!
//! ```text
//! lines    bytes -> numbered lines: gzip, encodings, line ends, the length limit
//! row      lines -> cells: separators, quotes, padding
//! header   which cell is which column
//! record   cells -> values
//! ending   whether a last line with no line end is whole
//! ledger   values -> events, each free paired with its allocation
//! ```
//!
//! Nothing here names the library or the rest of the binary, so that a fuzz target or a benchmark
//! can include this module with `#[path]`.

mod ending;
mod error;
mod header;
mod ledger;
mod lines;
mod record;
mod row;
mod summary;
#[cfg(test)]
mod tests;

use std::io::Read;

use ending::{Endings, Verdict};
use error::Cause;
pub use error::Error;
use header::Header;
use ledger::Ledger;
use lines::Lines;
use record::Record;
use row::Row;
pub use summary::{Summary, Tally};

/// The longest row, without its line end. It bounds the reader's buffers.
pub const MAX_LINE_BYTES: usize = 64 << 10;
/// The most distinct streams in one trace. A replay makes a real stream for each.
pub const MAX_STREAMS: usize = 1024;
/// The most lines above the header, blank ones aside.
pub const MAX_TITLE_LINES: usize = 100;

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
    /// The cells as written, if the trace has these columns.
    pub time: Option<&'a [u8]>,
    pub thread: Option<&'a [u8]>,
}

/// Passes each event of a trace to `visit`, in order, in memory proportional to the live blocks.
///
/// Stops at the first error, whether the trace's or `visit`'s.
pub fn read<E: From<Error>>(
    input: impl Read,
    mut visit: impl FnMut(Event<'_>) -> Result<(), E>,
) -> Result<Summary, E> {
    read_entries(input, |entry, _| match entry {
        Entry::Event(event) => visit(event),
        Entry::Failure { .. } => Ok(()),
    })
}

/// As [`read`], with all that the trace says about each event.
pub fn read_entries<E: From<Error>>(
    input: impl Read,
    mut visit: impl FnMut(Entry<'_>, &Origin<'_>) -> Result<(), E>,
) -> Result<Summary, E> {
    let mut lines = Lines::open(input)?;
    let (header, mut row) = Header::find(&mut lines)?;
    let mut endings = Endings::new(&row);
    let mut ledger = Ledger::default();
    ledger.summary.no_stream_column = !header.has_streams();

    while row.read(&mut lines)? {
        let line = row.line();
        if header.swallowed_a_row(&row) {
            return Err(Error::at(line, Cause::UnclosedQuote).into());
        }
        if row.is_blank() && row.is_terminated() {
            continue;
        }
        let record = Record::parse(&header, &row);
        if record.is_err() && header.is_repeated_by(&row) {
            ledger.summary.repeated_headers.add(line);
            continue;
        }
        if row.is_terminated() {
            endings.remember(&header, &row);
        } else {
            match endings.judge(&header, &row, &record, &ledger) {
                Verdict::Blank => break,
                Verdict::Whole => {}
                Verdict::Doubtful if !lines.gzip_was_cut() => {
                    ledger.summary.doubtful_line = Some(line);
                }
                Verdict::Doubtful | Verdict::Cut => {
                    ledger.summary.cut_at = Some(line);
                    break;
                }
            }
        }
        let record = record.map_err(|cause| Error::at(line, cause))?;
        let cell = |place: Option<usize>| Some(row.get(place?).unwrap_or_default().trim_ascii());
        let origin = Origin {
            number: ledger.summary.events + 1,
            line,
            pointer: record.pointer,
            stream: record.stream,
            time: cell(header.time),
            thread: cell(header.thread),
        };
        ledger.enter(&record, line, &mut |entry| visit(entry, &origin))?;
    }
    if lines.gzip_was_cut() {
        ledger.summary.cut_at.get_or_insert(lines.number() + 1);
    }
    Ok(ledger.summary)
}
