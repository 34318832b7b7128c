//! Reads the values in a row's cells.

use std::borrow::Cow;

use super::action::Action;
use super::error::{Cause, Flaw};
use super::event::Residency;
use super::format::Column;
use super::header::Header;
use super::row::Row;

/// One row, as written.
pub(super) struct Record<'a> {
    pub action: Action,
    pub pointer: u64,
    pub size: u64,
    pub stream: u64,
    pub residency: Option<Residency>,
    pub away: Option<Away>,
    pub tag: Cow<'a, str>,
}

/// Where a device block's memory was, if it was not on the device.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Away {
    Overflow,
    Asleep,
}

impl<'a> Record<'a> {
    pub fn parse(header: &Header, row: &'a Row) -> Result<Self, Cause> {
        let (found, expected) = (row.len(), header.len());
        if let (1, Some(text)) = (found, row.get(0)) {
            return Err(Cause::not_a_row(text, row.separator()));
        }
        if found > expected && row.cells().skip(expected).any(|cell| !cell.is_empty()) {
            return Err(Cause::ExtraCells { found, expected });
        }
        let cells = Cells { header, row };
        let action = cells.parse(Column::Action, Action::parse)?;
        let pointer = cells.parse(Column::Pointer, |cell| match (cell, action) {
            (b"", Action::Failure) => Ok(0),
            _ => handle(cell),
        })?;
        let size = cells.parse(Column::Size, size)?;
        let away = cells.get(Column::Residency).and_then(away);
        let residency = match cells.get(Column::Residency) {
            Some(_) if away.is_some() => Some(Residency::Device),
            Some(_) => cells.parse(Column::Residency, residency)?,
            None => None,
        };
        let on_host = matches!(residency, Some(Residency::Pinned | Residency::Pageable));
        let stream = if header.has_streams() {
            cells.parse(Column::Stream, |cell| match cell {
                b"" if on_host => Ok(0),
                _ => handle(cell),
            })?
        } else {
            0
        };
        Ok(Self {
            action,
            pointer,
            size,
            stream,
            residency,
            away,
            tag: cells.get(Column::Tag).map(tag).unwrap_or_default(),
        })
    }
}

struct Cells<'h, 'a> {
    header: &'h Header,
    row: &'a Row,
}

impl<'a> Cells<'_, 'a> {
    fn get(&self, column: Column) -> Option<&'a [u8]> {
        self.row.get(self.header.place(column)?)
    }

    fn parse<T>(
        &self,
        column: Column,
        parse: impl FnOnce(&[u8]) -> Result<T, Flaw>,
    ) -> Result<T, Cause> {
        let Some(cell) = self.get(column).map(<[u8]>::trim_ascii) else {
            return Err(Cause::MissingCell(column));
        };
        parse(cell).map_err(|flaw| Cause::cell(column, cell, flaw))
    }
}

fn away(cell: &[u8]) -> Option<Away> {
    let names: [(&[u8], _); 2] = [(b"overflow", Away::Overflow), (b"asleep", Away::Asleep)];
    names.into_iter().find(|(name, _)| cell.eq_ignore_ascii_case(name)).map(|(_, away)| away)
}

fn residency(cell: &[u8]) -> Result<Option<Residency>, Flaw> {
    if cell.is_empty() {
        return Ok(None);
    }
    let known =
        (Residency::ALL.into_iter()).find(|r| cell.eq_ignore_ascii_case(r.name().as_bytes()));
    known.map(Some).ok_or(Flaw::NotAResidency)
}

/// Takes off the apostrophe with which a recording keeps a spreadsheet from running a tag.
fn tag(cell: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(match cell {
        [b'\'', b'=' | b'+' | b'-' | b'@' | b'\'' | b'\t' | b'\r', ..] => &cell[1..],
        _ => cell,
    })
}

/// A pointer or a stream.
fn handle(cell: &[u8]) -> Result<u64, Flaw> {
    match cell {
        [b'0', b'x' | b'X', digits @ ..] => number(digits, 16, Flaw::NotHexadecimal),
        _ if cell.eq_ignore_ascii_case(b"(nil)") => Ok(0),
        // A spreadsheet takes a handle such as `7e14` or `140000000000` for a decimal number.
        _ => number(cell, 16, Flaw::NotHexadecimal).map_err(|flaw| match Decimal::parse(cell) {
            Some(decimal) if decimal.exponent.is_some() && flaw != Flaw::TooLarge => Flaw::Rounded,
            _ => flaw,
        }),
    }
}

fn size(cell: &[u8]) -> Result<u64, Flaw> {
    match number(cell, 10, Flaw::NotASize) {
        Err(Flaw::NotASize) => reformatted_size(cell),
        result => result,
    }
}

/// A size that has been through a spreadsheet or a data frame is taken only if it is surely exact.
#[cold]
fn reformatted_size(cell: &[u8]) -> Result<u64, Flaw> {
    if let Some(decimal) = Decimal::parse(cell) {
        return decimal.exact();
    }
    let is_separator = |c| matches!(c, ',' | '.' | '\'' | '_') || char::is_whitespace(c);
    let text = String::from_utf8_lossy(cell);
    let grouped = (text.split(is_separator)).all(|group| are_digits(group.as_bytes()));
    Err(if grouped { Flaw::Separated } else { Flaw::NotASize })
}

fn number(digits: &[u8], radix: u32, malformed: Flaw) -> Result<u64, Flaw> {
    if digits.is_empty() {
        return Err(malformed);
    }
    digits.iter().try_fold(0u64, |value, &byte| {
        let digit = char::from(byte).to_digit(radix).ok_or(malformed)?;
        (value.checked_mul(radix.into()))
            .and_then(|value| value.checked_add(digit.into()))
            .ok_or(Flaw::TooLarge)
    })
}

fn are_digits(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(u8::is_ascii_digit)
}

/// `whole[.fraction][E[+]exponent]`, with a point or a comma.
struct Decimal<'a> {
    whole: &'a [u8],
    fraction: &'a [u8],
    exponent: Option<usize>,
}

impl<'a> Decimal<'a> {
    fn parse(cell: &'a [u8]) -> Option<Self> {
        let text = str::from_utf8(cell).ok()?;
        let (mantissa, exponent) = match text.split_once(['e', 'E']) {
            Some((mantissa, exponent)) => (mantissa, Some(exponent.parse().ok()?)),
            None => (text, None),
        };
        let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
        let (whole, fraction) = (whole.as_bytes(), fraction.as_bytes());
        (are_digits(whole) && (fraction.is_empty() || are_digits(fraction))).then_some(Self {
            whole,
            fraction,
            exponent,
        })
    }

    fn exact(&self) -> Result<u64, Flaw> {
        // `4.000` is 4 in one country and 4000 in the next.
        if self.exponent.is_none() && self.whole.len() <= 3 && self.fraction.len() == 3 {
            return Err(Flaw::Separated);
        }
        let (units, below_one) =
            (self.fraction.split_at_checked(self.exponent.unwrap_or(0))).ok_or(Flaw::Rounded)?;
        if below_one.iter().any(|&digit| digit != b'0') {
            return Err(Flaw::NotASize);
        }
        number(&[self.whole, units].concat(), 10, Flaw::NotASize)
    }
}
