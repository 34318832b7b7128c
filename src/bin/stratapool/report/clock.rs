//! Turns the times of day in a trace into the time since its first event.

use crate::trace::{Tally, Time};

const SECOND: u64 = 1_000_000;
const DAY: u64 = 86_400 * SECOND;

#[derive(Default)]
pub struct Clock {
    /// The time of day at `elapsed`.
    latest: Option<u64>,
    elapsed: u64,
    /// The first event had no time, so none has: a timeline cannot change its unit half-way.
    stopped: bool,
    unreadable: Tally,
}

impl Clock {
    /// The microseconds since the first event. They never fall, though threads log out of order.
    pub fn advance(&mut self, time: Option<Time<'_>>, line: u64) -> Option<u64> {
        let cell = match time {
            Some(Time::Micros(micros)) => return Some(micros),
            Some(Time::Cell(cell)) => Some(cell),
            None => None,
        };
        if self.stopped {
            return None;
        }
        let Some(time) = cell.and_then(time_of_day) else {
            if cell.is_some() {
                self.unreadable.add(line);
            }
            self.stopped = self.latest.is_none();
            return self.latest.map(|_| self.elapsed);
        };
        // The nearer way round the dial, so that midnight is a step forwards.
        let step = self.latest.map_or(0, |latest| (time + DAY - latest) % DAY);
        if step < DAY / 2 {
            self.elapsed += step;
            self.latest = Some(time);
        }
        Some(self.elapsed)
    }

    pub fn warning(&self) -> Option<String> {
        let Tally { count, first_line } = self.unreadable;
        let outcome = match self.stopped {
            true => "the report counts events and gives no times".into(),
            false => format!("the time before it is used ({count} in all)"),
        };
        (count > 0)
            .then(|| format!("line {first_line}: Time is not like 09:17:43.637953; {outcome}"))
    }
}

/// `[date ]H:MM:SS[.fraction][Z]`, in microseconds. A spreadsheet's `17:43.6` has lost its hour.
fn time_of_day(cell: &[u8]) -> Option<u64> {
    let cell = cell.strip_suffix(b"Z").unwrap_or(cell);
    let time = &cell[memchr::memrchr2(b' ', b'T', cell).map_or(0, |at| at + 1)..];
    let (hour, rest) = time.split_at(memchr::memchr(b':', time).filter(|at| (1..=2).contains(at))?);
    let &[b':', m1, m2, b':', s1, s2, ref fraction @ ..] = rest else { return None };
    let micros = match fraction {
        [] => 0,
        [b'.' | b',', digits @ ..] if digits.iter().all(u8::is_ascii_digit) => {
            let digits = &digits[..digits.len().min(6)];
            number(digits)? * 10u64.pow(6 - digits.len() as u32)
        }
        _ => return None,
    };
    let (hour, minute, second) = (number(hour)?, number(&[m1, m2])?, number(&[s1, s2])?);
    (hour < 24 && minute < 60 && second <= 60)
        .then_some(((hour * 60 + minute) * 60 + second) * SECOND + micros)
}

fn number(digits: &[u8]) -> Option<u64> {
    let add =
        |value: u64, &digit: &u8| Some(value * 10 + u64::from(char::from(digit).to_digit(10)?));
    digits.iter().try_fold(0, add)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run<const N: usize>(cells: [&str; N]) -> ([Option<u64>; N], Option<String>) {
        let mut clock = Clock::default();
        (cells.map(|cell| clock.advance(Some(Time::Cell(cell.as_bytes())), 7)), clock.warning())
    }

    #[test]
    fn time_passes_midnight_and_never_runs_backwards() {
        let cells = ["23:59:59.5", "0:00:00", "23:59:59,9", "2026-01-02T00:00:01.000002999Z"];
        assert_eq!(run(cells), ([0, 500_000, 500_000, 1_500_002].map(Some), None));
    }

    #[test]
    fn an_unreadable_time_is_never_guessed() {
        for cell in ["17:43.6", "0.3873", "", "9:17:43 PM", "24:00:00", "09:17:43.1x"] {
            let (times, warning) = run([cell, "09:17:43"]);
            assert_eq!(times, [None, None], "{cell}");
            assert!(warning.unwrap().contains("gives no times"));
            let (times, warning) = run(["09:17:43", cell, "09:17:44"]);
            assert_eq!(times, [0, 0, SECOND].map(Some), "{cell}");
            assert!(warning.unwrap().contains("(1 in all)"));
        }
    }
}
