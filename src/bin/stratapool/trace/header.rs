//! Finds the header, and with it the separator and the place of each column.

use super::action::Action;
use super::error::{Cause, Error};
use super::format::{Column, MAX_TITLE_LINES};
use super::lines::Lines;
use super::row::Row;

const SEPARATORS: [u8; 3] = *b",;\t";

pub(super) struct Header {
    /// What each cell is; `None` for a column that is not read.
    columns: Vec<Option<Column>>,
    /// The inverse of `columns`, indexed by `Column`.
    places: [Option<usize>; Column::ALL.len()],
    /// These only label events, so nothing in them can make a trace unreadable.
    pub time: Option<usize>,
    pub thread: Option<usize>,
}

impl Header {
    /// Reads up to the header. The row returned holds it, and splits at its separator.
    pub fn find(lines: &mut Lines<'_>) -> Result<(Self, Row), Error> {
        let mut rows = Vec::from(SEPARATORS.map(Row::new));
        let mut titles = 0;
        let mut near_miss = None;
        // Each line is tried alone, so that a stray quote in a title cannot hide the header.
        while titles <= MAX_TITLE_LINES
            && let Some(line) = lines.next()?
        {
            for (index, row) in rows.iter_mut().enumerate() {
                row.split(&line);
                let header = Self::of(row);
                match (Column::REQUIRED.into_iter()).find(|&c| header.place(c).is_none()) {
                    None => {
                        (header.check()).map_err(|cause| Error::at(line.number, cause))?;
                        return Ok((header, rows.swap_remove(index)));
                    }
                    Some(missing) if header.places.iter().flatten().count() >= 2 => {
                        near_miss = Some(Error::at(line.number, Cause::MissingColumn(missing)));
                    }
                    Some(_) => {}
                }
            }
            titles += usize::from(!line.text.trim_ascii().is_empty());
        }
        Err(near_miss.unwrap_or_else(|| {
            Error::of_file(match titles {
                0 if lines.gzip_was_cut() => Cause::Gzip(std::io::ErrorKind::UnexpectedEof.into()),
                0 => Cause::Empty,
                _ => Cause::NoHeader,
            })
        }))
    }

    fn of(row: &Row) -> Self {
        let columns: Vec<_> = row.cells().map(Column::named).collect();
        let places = Column::ALL.map(|column| columns.iter().position(|&c| c == Some(column)));
        let find = |name: &[u8]| row.cells().position(|cell| cell.eq_ignore_ascii_case(name));
        Self { columns, places, time: find(b"Time"), thread: find(b"Thread") }
    }

    fn check(&self) -> Result<(), Cause> {
        for (place, &column) in self.columns.iter().enumerate() {
            if let Some(column) = column
                && self.place(column) != Some(place)
            {
                return Err(Cause::RepeatedColumn(column));
            }
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.columns.len()
    }

    pub fn place(&self, column: Column) -> Option<usize> {
        self.places[column as usize]
    }

    /// The column of a row's last cell, if it is one that is read.
    pub fn last_column_of(&self, row: &Row) -> Option<Column> {
        *self.columns.get(row.len().checked_sub(1)?)?
    }

    pub fn has_streams(&self) -> bool {
        self.place(Column::Stream).is_some()
    }

    pub fn is_repeated_by(&self, row: &Row) -> bool {
        Self::of(row).columns == self.columns
    }

    /// Whether a cell holds a line that looks like an event. A stray quote does that, and would
    /// otherwise lose events in silence.
    pub fn swallowed_a_row(&self, row: &Row) -> bool {
        let is_event = |line: &[u8]| {
            let mut cells = line.split(|&byte| byte == row.separator());
            (self.place(Column::Action).and_then(|at| cells.nth(at)))
                .is_some_and(|cell| Action::parse(cell.trim_ascii()).is_ok())
        };
        let is_line_end = |byte: &u8| matches!(byte, b'\n' | b'\r');
        row.spans_lines() && (row.cells()).any(|cell| cell.split(is_line_end).skip(1).any(is_event))
    }
}
