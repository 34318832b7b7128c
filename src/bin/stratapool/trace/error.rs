//! Why a trace cannot be read.

use std::{fmt, io};

use super::fault::Fault;
use super::format::{Column, MAX_LINE_BYTES, MAX_STREAMS, MAX_TITLE_LINES};

/// A cause, and where in the file it was met.
#[derive(Debug)]
pub struct Error {
    place: Option<String>,
    cause: Cause,
}

impl Error {
    pub(super) fn at(line: u64, cause: Cause) -> Self {
        Self::within(format!("line {line}"), cause)
    }

    pub(super) fn within(place: String, cause: Cause) -> Self {
        Self { place: Some(place), cause }
    }

    pub(super) fn of_file(cause: Cause) -> Self {
        Self { place: None, cause }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = &self.place {
            write!(f, "{place}: ")?;
        }
        self.cause.fmt(f)
    }
}

impl std::error::Error for Error {}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("cannot be read: {0}")]
    Io(io::Error),
    #[error("the gzip data is damaged: {0}")]
    Gzip(io::Error),
    #[error("this is {0}; a trace is CSV text or a PyTorch snapshot's pickle, plain or gzipped")]
    OtherFormat(&'static str),
    #[error("the file is empty")]
    Empty,
    #[error(
        "no header that names the columns Action, Pointer and Size, with at most \
         {MAX_TITLE_LINES} lines above it; an RMM log begins `Thread,Time,Action,Pointer,Size,Stream`, \
         and this is no PyTorch snapshot either"
    )]
    NoHeader,
    #[error("the header has no {0} column")]
    MissingColumn(Column),
    #[error("the header has two {0} columns")]
    RepeatedColumn(Column),
    #[error("longer than the limit of {MAX_LINE_BYTES} bytes")]
    LineTooLong,
    #[error("a quote is not closed, and takes in the rows below it")]
    UnclosedQuote,
    #[error("a quoted cell is not closed within the limit of {MAX_LINE_BYTES} bytes for a row")]
    QuoteTooLong,
    #[error("`{text}` is not a row of the table, whose cells are separated by {separator:?}")]
    NotARow { text: String, separator: char },
    #[error("the row ends before its {0} cell")]
    MissingCell(Column),
    #[error(
        "{found} cells under a header of {expected}; a cell that holds the separator needs quotes"
    )]
    ExtraCells { found: usize, expected: usize },
    #[error("{0} is empty; each row below the header must be an event")]
    EmptyCell(Column),
    #[error("{column} `{text}` {flaw}")]
    Cell { column: Column, text: String, flaw: Flaw },
    #[error("more than the limit of {MAX_STREAMS} distinct streams")]
    TooManyStreams,
    #[error("--device chooses among the GPUs of a PyTorch snapshot, and this is not one")]
    NoDevices,
    #[error(transparent)]
    Snapshot(#[from] Fault),
}

impl Cause {
    pub(super) fn cell(column: Column, cell: &[u8], flaw: Flaw) -> Self {
        match cell {
            b"" => Self::EmptyCell(column),
            _ => Self::Cell { column, text: excerpt(cell), flaw },
        }
    }

    pub(super) fn not_a_row(text: &[u8], separator: u8) -> Self {
        Self::NotARow { text: excerpt(text), separator: separator.into() }
    }
}

/// The text goes to a terminal, so control characters are escaped.
pub(super) fn excerpt(text: &[u8]) -> String {
    const SHOWN_CHARS: usize = 40;
    let text = String::from_utf8_lossy(text);
    let mut chars = text.chars();
    let shown: String = chars.by_ref().take(SHOWN_CHARS).flat_map(char::escape_debug).collect();
    if chars.next().is_some() { shown + "..." } else { shown }
}

/// What is wrong with one cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Flaw {
    #[error("is not `allocate`, `free` or `allocate failure`")]
    NotAnAction,
    #[error("is not `device`, `pinned` or `pageable`")]
    NotAResidency,
    #[error("is not hexadecimal, `0` or `(nil)`")]
    NotHexadecimal,
    #[error("is not a whole number of bytes in decimal digits")]
    NotASize,
    #[error("does not fit in 64 bits")]
    TooLarge,
    #[error(
        "is in scientific notation and has lost digits, as when a spreadsheet rounds it; \
         use the original log, or export the column with every digit"
    )]
    Rounded,
    #[error("has a thousands separator or a fraction; write bytes as plain digits")]
    Separated,
}
