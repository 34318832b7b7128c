//! Decides whether a last row with no line end was cut off, or was only saved that way.

use std::collections::HashSet;

use super::action::Action;
use super::error::{Cause, Flaw};
use super::format::Column;
use super::header::Header;
use super::ledger::Ledger;
use super::record::Record;
use super::row::Row;

/// These bound the evidence kept, since every row may have a tag of its own.
const MAX_ENDINGS: usize = 2048;
const MAX_ENDING_BYTES: usize = 256;

pub(super) enum Verdict {
    /// There is nothing in it.
    Blank,
    /// Treat it as any other row.
    Whole,
    /// What happened and to how many bytes is certain, but the last cell may be short.
    Doubtful,
    /// Leave it out.
    Cut,
}

/// How earlier rows ended.
pub(super) struct Endings {
    /// The number of cells in the row before.
    width: usize,
    last_cells: HashSet<Box<[u8]>>,
    /// The last cell of the row before, which spares most rows a look-up.
    previous: Vec<u8>,
}

impl Endings {
    pub fn new(header: &Row) -> Self {
        Self { width: header.len(), last_cells: HashSet::new(), previous: b"\n".to_vec() }
    }

    pub fn remember(&mut self, header: &Header, row: &Row) {
        self.width = row.len();
        let cell = last_cell(row);
        if self.last_cells.len() < MAX_ENDINGS
            && cell.len() <= MAX_ENDING_BYTES
            && cell != self.previous
            && header.last_column_of(row).is_some()
        {
            cell.clone_into(&mut self.previous);
            if !self.last_cells.contains(cell) {
                self.last_cells.insert(cell.into());
            }
        }
    }

    #[cold]
    pub fn judge(
        &self,
        header: &Header,
        row: &Row,
        record: &Result<Record<'_>, Cause>,
        ledger: &Ledger,
    ) -> Verdict {
        if row.ends_inside_quotes() || last_cell(row).ends_with(b"\0") {
            return Verdict::Cut;
        }
        if row.is_blank() {
            return Verdict::Blank;
        }
        if row.len() < self.width.min(header.len()) {
            return Verdict::Cut;
        }
        let last = match header.last_column_of(row) {
            Some(last) if !row.ends_with_closing_quote() => last,
            _ => return Verdict::Whole,
        };
        let record = match record {
            Ok(record) => record,
            Err(cause) if a_cut_explains(cause, last) => return Verdict::Cut,
            Err(_) => return Verdict::Whole,
        };
        match (last, record.action) {
            (Column::Size | Column::Pointer, Action::Free) if ledger.expects(record) => {
                Verdict::Whole
            }
            // Any first digits of a size are a size too, and the wrong one would falsify the peak.
            (Column::Size, _) | (Column::Pointer, Action::Free) => Verdict::Cut,
            (Column::Pointer, _) => Verdict::Doubtful,
            (Column::Action, _) => Verdict::Whole,
            (Column::Residency, _) if record.residency.is_some() => Verdict::Whole,
            (Column::Stream | Column::Residency | Column::Tag, _) => self.compare(last_cell(row)),
        }
    }

    /// Streams and tags repeat, so earlier rows tell a whole one from the start of one.
    fn compare(&self, cell: &[u8]) -> Verdict {
        let begins_another =
            (self.last_cells.iter()).any(|seen| seen.len() > cell.len() && seen.starts_with(cell));
        match (self.last_cells.contains(cell), begins_another) {
            (true, false) => Verdict::Whole,
            (false, true) => Verdict::Cut,
            _ => Verdict::Doubtful,
        }
    }
}

fn last_cell(row: &Row) -> &[u8] {
    row.cells().next_back().unwrap_or_default()
}

fn a_cut_explains(cause: &Cause, last: Column) -> bool {
    match *cause {
        Cause::EmptyCell(column) => column == last,
        Cause::Cell { column, flaw, .. } => {
            column == last
                && matches!(flaw, Flaw::NotAnAction | Flaw::NotAResidency | Flaw::NotHexadecimal)
        }
        _ => false,
    }
}
