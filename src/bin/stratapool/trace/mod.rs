//! Reads an allocation log in RMM's format, or a PyTorch memory snapshot; `docs/traces.md`
//! describes what is accepted.
//!
//! ```text
//! source   a file -> its bytes: gzip, and which format they are
//! lines    bytes -> numbered lines: encodings, line ends, the length limit
//! row      lines -> cells: separators, quotes, padding
//! header   which cell is which column
//! record   cells -> values
//! ending   whether a last line with no line end is whole
//! snapshot a pickle's bytes -> the same values
//! ledger   values -> events, each free paired with its allocation
//! ```
//!
//! Nothing here names the library or the rest of the binary, so that a fuzz target or a benchmark
//! can include this module with `#[path]`.

mod action;
mod ending;
mod error;
mod event;
mod fault;
pub mod format;
mod header;
mod ledger;
mod lines;
mod record;
mod row;
mod snapshot;
mod source;
mod summary;
#[cfg(test)]
mod tests;

use std::io::Read;

use ending::{Endings, Verdict};
use error::Cause;
pub use error::Error;
pub use event::{Allocation, Entry, Event, Origin, Residency, Time};
use header::Header;
use ledger::Ledger;
use lines::Lines;
use record::Record;
use source::Source;
pub use summary::{Summary, Tally};

/// Passes each event of a trace to `visit`, in order. A log takes memory in proportion to its
/// live blocks, and a snapshot to its size.
///
/// Stops at the first error, whether the trace's or `visit`'s.
#[allow(dead_code, reason = "the benchmark, the fuzz target and the tests call it")]
pub fn read<E: From<Error>>(
    input: impl Read,
    mut visit: impl FnMut(Event<'_>) -> Result<(), E>,
) -> Result<Summary, E> {
    read_entries(input, None, |entry, _| match entry {
        Entry::Event(event) => visit(event),
        Entry::Failure { .. } => Ok(()),
    })
}

/// As [`read`], with all that the trace says about each event. `device` chooses among the GPUs
/// of a snapshot.
pub fn read_entries<E: From<Error>>(
    input: impl Read,
    device: Option<usize>,
    visit: impl FnMut(Entry<'_>, &Origin<'_>) -> Result<(), E>,
) -> Result<Summary, E> {
    let source = Source::open(input)?;
    match device {
        _ if source.is_pickle() => snapshot::read(source, device, visit),
        Some(_) => Err(Error::of_file(Cause::NoDevices).into()),
        None => read_log(Lines::new(source), visit),
    }
}

fn read_log<E: From<Error>>(
    mut lines: Lines<'_>,
    mut visit: impl FnMut(Entry<'_>, &Origin<'_>) -> Result<(), E>,
) -> Result<Summary, E> {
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
            time: cell(header.time).map(Time::Cell),
            thread: cell(header.thread),
            reserved: None,
        };
        ledger.enter(&record, line, &mut |entry| visit(entry, &origin))?;
    }
    if lines.gzip_was_cut() {
        ledger.summary.cut_at.get_or_insert(lines.number() + 1);
    }
    Ok(ledger.summary)
}
