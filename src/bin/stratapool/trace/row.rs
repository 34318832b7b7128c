//! Splits lines into cells.
//!
//! `csv_core` is driven a cell at a time because the `csv` reader neither bounds a row, nor allows
//! a space before a quote, nor tells whether the last row had its line end.

use std::ops::Range;

use csv_core::{ReadFieldResult, ReaderBuilder};

use super::error::{Cause, Error};
use super::format::MAX_LINE_BYTES;
use super::lines::{Line, Lines};

/// A full line and its CRLF.
const MAX_ROW_BYTES: usize = MAX_LINE_BYTES + 2;

/// The current row. Its buffers serve every row of a trace.
pub(super) struct Row {
    parser: csv_core::Reader,
    separator: u8,
    /// The cells' contents. It is longer than any row, so the parser never finds it full.
    text: Box<[u8]>,
    used: usize,
    cells: Vec<Range<usize>>,
    /// Where the contents begin of a quoted cell that has not been closed yet.
    open_quote: Option<usize>,
    last_is_quoted: bool,
    lines: Range<u64>,
    terminated: bool,
}

impl Row {
    pub fn new(separator: u8) -> Self {
        Self {
            parser: ReaderBuilder::new().delimiter(separator).build(),
            separator,
            text: vec![0; MAX_ROW_BYTES + 1].into(),
            used: 0,
            cells: Vec::new(),
            open_quote: None,
            last_is_quoted: false,
            lines: 0..0,
            terminated: true,
        }
    }

    /// Reads the next row, which a quoted line break may spread over lines. False at the end.
    pub fn read(&mut self, lines: &mut Lines<'_>) -> Result<bool, Error> {
        let Some(line) = lines.next()? else {
            return Ok(false);
        };
        let mut length = line.text.len();
        self.split(&line);
        while let Some(start) = self.open_quote {
            let Some(line) = lines.next()? else {
                self.cells.push(start..self.used);
                self.terminated = false;
                break;
            };
            length += line.text.len();
            if length > MAX_ROW_BYTES {
                return Err(Error::at(self.line(), Cause::QuoteTooLong));
            }
            self.extend(&line);
        }
        Ok(true)
    }

    /// Starts a row from one line.
    pub fn split(&mut self, line: &Line<'_>) {
        self.cells.clear();
        self.open_quote = None;
        self.lines = line.number..line.number + 1;
        self.terminated = line.terminated;
        if memchr::memchr(b'"', line.text).is_none() {
            return self.split_plain(line.text);
        }
        self.parser.reset();
        self.used = 0;
        self.extend(line);
    }

    /// Most lines have no quote, and the parser would be a third of a replay's time.
    fn split_plain(&mut self, line: &[u8]) {
        self.last_is_quoted = false;
        self.text[..line.len()].copy_from_slice(line);
        let mut start = 0;
        for end in memchr::memchr_iter(self.separator, line).chain([line.len()]) {
            let cell = line[start..end].trim_ascii_start();
            let first = end - cell.len();
            self.cells.push(first..first + cell.trim_ascii_end().len());
            start = end + 1;
        }
    }

    fn extend(&mut self, line: &Line<'_>) {
        self.lines.end = line.number + 1;
        self.terminated = line.terminated;
        let separator = self.separator;
        let is_padding = |byte: &&u8| matches!(**byte, b' ' | b'\t') && **byte != separator;
        let mut rest = line.text;
        loop {
            let start = self.open_quote.unwrap_or(self.used);
            if self.open_quote.is_none() {
                rest = &rest[rest.iter().take_while(is_padding).count()..];
                self.open_quote = rest.starts_with(b"\"").then_some(start);
            }
            let (result, read, written) = self.parser.read_field(rest, &mut self.text[self.used..]);
            self.used += written;
            let ReadFieldResult::Field { record_end } = result else {
                // The line ends inside quotes.
                return;
            };
            // The parser takes padding after a cell, even after its closing quote, as contents.
            let raw = &rest[..read.saturating_sub(1)];
            let padding = raw.iter().rev().take_while(is_padding).count();
            self.cells.push(start..self.used - padding);
            self.last_is_quoted = self.open_quote.take().is_some();
            if record_end {
                return;
            }
            rest = &rest[read..];
        }
    }

    /// The line that the row begins on.
    pub fn line(&self) -> u64 {
        self.lines.start
    }

    pub fn len(&self) -> usize {
        self.cells.len()
    }

    /// A cell, with any white space that its quotes enclose.
    pub fn get(&self, index: usize) -> Option<&[u8]> {
        Some(&self.text[self.cells.get(index)?.clone()])
    }

    /// The cells, with no white space round them.
    pub fn cells(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        (self.cells.iter()).map(|cell| self.text[cell.clone()].trim_ascii())
    }

    pub fn separator(&self) -> u8 {
        self.separator
    }

    pub fn is_blank(&self) -> bool {
        self.cells().all(<[u8]>::is_empty)
    }

    pub fn spans_lines(&self) -> bool {
        self.lines.end - self.lines.start > 1
    }

    /// False only for a last row that the file ends in.
    pub fn is_terminated(&self) -> bool {
        self.terminated
    }

    pub fn ends_inside_quotes(&self) -> bool {
        self.open_quote.is_some()
    }

    pub fn ends_with_closing_quote(&self) -> bool {
        self.last_is_quoted && !self.ends_inside_quotes()
    }
}
