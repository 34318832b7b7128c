//! A report's summary as text, in the style of the library's.

use std::fmt::{self, Display, Formatter};

use bytesize::ByteSize;

use super::summary::{AtFailure, Holder, Holdings, Summary, When};
use crate::trace::Residency;

/// A longer table ends with a count of the rest.
const ROWS: usize = 10;
const MAX_NAME_CHARS: usize = 60;

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", count(self.events, "event"), count(self.streams as u64, "stream"))?;
        if let Some(seconds) = self.seconds {
            write!(f, " in {seconds:.3} s")?;
        }
        for (label, bytes) in
            [("peak live", self.peak_live_bytes), ("peak reserved", self.peak_reserved_bytes)]
        {
            write!(f, "\n{label:15}{} ({bytes} B)", size(bytes))?;
        }
        f.write_str(", replayed on a simulated GPU")?;
        if let Some(job) = &self.snapshot {
            write!(f, "\n\n{}", job.beside(self.peak_reserved_bytes))?;
        }

        let failures = self.failures.iter().map(|failed| {
            vec![
                printable(&failed.tag),
                ByteSize(failed.requested_bytes).to_string(),
                failed.residency.into(),
                size(failed.live_bytes),
                failed.when.to_string(),
                if failed.recorded { "the program" } else { "the replay" }.into(),
            ]
        });
        let titles = ["failed requests", "size", "residency", "live then", "at", "failed in"];
        table(f, &titles, failures, (self.failed_allocations + self.recorded_failures) as usize)?;
        for AtFailure { residency, tag, requested_bytes, holdings } in &self.at_failures {
            let (request, tag) = (ByteSize(*requested_bytes), printable(tag));
            write!(f, "\n\n== {residency} memory when {request} for {tag} failed: {holdings}")?;
            let least = ByteSize((holdings.live_bytes as u64).saturating_add(*requested_bytes));
            write!(f, "\n\nto get past this request, it needs at least {least}")?;
        }

        for name in Residency::ALL.map(Residency::name) {
            if let (Some(peak), Some(end)) = (self.at_peak.get(name), self.at_end.get(name)) {
                write!(f, "\n\n== {name} memory at its peak: {peak}")?;
                write!(f, "\n\n== {name} memory at the end\n\n{end}")?;
            }
        }
        Ok(())
    }
}

impl Display for Holdings {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (live, reserved) = (size(self.live_bytes), size(self.reserved_bytes));
        let blocks = count(self.live_blocks as u64, "block");
        write!(f, "{}\n\n{live} live in {blocks}, {reserved} reserved", self.when)?;
        if let Some(bytes) = self.pytorch_reserved_bytes {
            write!(f, " here and {} by PyTorch", ByteSize(bytes))?;
        }
        let row = |name: String, holder: &Holder| {
            let share = 100.0 * holder.live_bytes as f64 / self.live_bytes as f64;
            vec![
                name,
                holder.live_blocks.to_string(),
                size(holder.live_bytes),
                format!("{share:.1}%"),
            ]
        };
        let named: fn(&Holder) -> String = |holder| printable(&holder.name);
        let sized =
            |holder: &Holder| format!("{} each", size(holder.live_bytes / holder.live_blocks));
        // One row would only repeat the total, but a tag also says what the memory is.
        for (title, holders, name, fewest) in [
            ("by tag", &self.by_tag, named, 1),
            ("by stream", &self.by_stream, named, 2),
            ("by thread", &self.by_thread, named, 2),
            ("by block size", &self.by_size, sized, 2),
        ] {
            if holders.len() >= fewest {
                let rows = holders.iter().map(|holder| row(name(holder), holder));
                table(f, &[title, "blocks", "live", "share"], rows, holders.len())?;
            }
        }
        let largest = self.largest.iter().map(|block| {
            vec![
                printable(&block.tag),
                size(block.requested_bytes),
                block.pointer.clone(),
                block.allocated.to_string(),
                block.freed.map_or_else(|| "never".into(), |when| when.to_string()),
            ]
        });
        table(f, &["largest", "size", "address", "allocated", "freed"], largest, 0)
    }
}

impl Display for When {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "event {}", self.event)?;
        self.seconds.map_or(Ok(()), |seconds| write!(f, " ({seconds:.3} s)"))
    }
}

/// A table after a blank line, or nothing if it has no rows. It would be whole with `all` rows.
fn table(
    f: &mut Formatter<'_>,
    titles: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
    all: usize,
) -> fmt::Result {
    let mut lines = vec![titles.iter().map(|&title| String::from(title)).collect::<Vec<_>>()];
    for mut row in rows.take(ROWS) {
        row[0].insert_str(0, "  ");
        lines.push(row);
    }
    if lines.len() == 1 {
        return Ok(());
    }
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<usize> = (0..titles.len()).filter_map(width).collect();
    f.write_str("\n")?;
    for line in &lines {
        write!(f, "\n{:<1$}", line[0], widths[0])?;
        (line.iter().zip(&widths).skip(1))
            .try_for_each(|(cell, width)| write!(f, "  {cell:>width$}"))?;
    }
    if all > ROWS { write!(f, "\n  and {} more", all - ROWS) } else { Ok(()) }
}

/// A name that cannot break a line, steer a terminal or push a table off the screen.
fn printable(name: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let shown = |c: char| if steers(c) { c.escape_default().collect() } else { c.to_string() };
    let mut chars = name.chars();
    let start: String = chars.by_ref().take(MAX_NAME_CHARS).map(shown).collect();
    start + if chars.next().is_some() { "..." } else { "" }
}

fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}
