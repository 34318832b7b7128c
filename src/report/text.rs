//! Reports as text.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use bytesize::ByteSize;

use super::{HeapInfo, MemoryReport, Report};
use crate::backend::Call;
use crate::heap::HeapMode;
use crate::policy::LARGE_PAGE;
use crate::stats::{Allocation, Headroom, Share, UNTAGGED, printable};

/// A longer table ends with a count of the rest. The data has them all.
const ROWS: usize = 12;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let kinds: Vec<_> = [&self.pageable, &self.pinned, &self.device]
            .into_iter()
            .chain(&self.overflow)
            .collect();
        totals(f, &kinds)?;
        kinds.iter().try_for_each(|kind| details(f, kind))?;
        shares(f, "asleep", &self.asleep)?;
        if self.never_transferred_total_bytes > 0 {
            write!(
                f,
                "\n\nno transfer has used {} of the {} of pinned memory ever requested; \
                 what only the CPU touches can be pageable",
                ByteSize(self.never_transferred_total_bytes),
                ByteSize(self.pinned.usage.total_requested_bytes),
            )?;
            shares(f, "pinned, never transferred", &self.never_transferred)?;
        }

        let mut calls: Vec<_> = self.calls.iter().filter(|&(_, count, _)| count > 0).collect();
        calls.sort_by_key(|&(_, _, time)| Reverse(time));
        let rows = calls.iter().map(|&(call, count, time)| {
            let note = if call == Call::WaitOnHost { " (waiting for fences)" } else { "" };
            let time = if time.is_zero() { "-".into() } else { format!("{time:.1?}") };
            vec![format!("{call:?}{note}"), count.to_string(), time]
        });
        section(f, &["driver calls", "count", "time"], rows, usize::MAX)?;
        allocations(f, "leaked: live at the pool's end", &self.leaks)
    }
}

impl Display for MemoryReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        totals(f, &[self])?;
        details(f, self)
    }
}

impl Display for HeapInfo {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { residency, mode, page_bytes, reason } = self;
        match mode {
            HeapMode::Pages => write!(f, "{residency}: pages of {} ({reason})", size(*page_bytes)),
            _ => write!(f, "{residency}: segments ({reason})"),
        }
    }
}

fn totals(f: &mut Formatter<'_>, kinds: &[&MemoryReport]) -> fmt::Result {
    let titles = ["", "live", "padding", "pending", "cached", "reserved", "limit"];
    let titles = [&titles[..], &["peak live", "peak reserved", "ever requested"]].concat();
    let rows = kinds.iter().map(|MemoryReport { residency, usage: u, .. }| {
        let now =
            [u.live_bytes, u.padding_bytes, u.pending_bytes, u.cached_bytes, u.reserved_bytes];
        let mut row = vec![residency.to_string()];
        row.extend(now.map(size));
        row.push(u.limit_bytes.map_or_else(|| "none".into(), size));
        row.extend([u.peak_live_bytes, u.peak_reserved_bytes].map(size));
        row.push(ByteSize(u.total_requested_bytes).to_string());
        row
    });
    table(f, &titles, rows.collect())
}

fn details(f: &mut Formatter<'_>, kind: &MemoryReport) -> fmt::Result {
    let residency = kind.residency;
    if kind.limit_waits > 0 {
        let time = Duration::try_from_secs_f64(kind.limit_wait_seconds).unwrap_or_default();
        let (count, plural) = (kind.limit_waits, if kind.limit_waits == 1 { "" } else { "s" });
        write!(f, "\n\n{residency}: {count} request{plural} waited for room, {time:.1?} in all")?;
    }
    // A few pages are only the room that any pool has to grow. With no limit, what would fit depends on
    // the machine's other users.
    match (kind.headroom, kind.usage.limit_bytes) {
        (Some(headroom), Some(_)) if headroom.stranded > LARGE_PAGE => {
            write!(f, "\n\n{residency}: {headroom}")?
        }
        (Some(Headroom { stranded, .. }), None) if stranded > 8 * LARGE_PAGE => {
            write!(
                f,
                "\n\n{residency}: {} of the cached memory is stranded between live blocks",
                size(stranded)
            )?;
        }
        _ => {}
    }
    for (place, damage) in kind.damage.iter().enumerate() {
        write!(f, "{}\n{damage}", if place == 0 { "\n" } else { "" })?;
    }
    shares(f, &format!("{residency} by stream"), &kind.by_stream)?;
    shares(f, &format!("{residency} by worker"), &kind.by_worker)?;
    shares(f, &format!("{residency} by tag"), &kind.by_tag)?;
    allocations(f, &format!("{residency}, largest live"), &kind.largest)
}

/// It leaves out the columns that no row has a figure for.
fn shares(f: &mut Formatter<'_>, title: &str, shares: &[Share]) -> fmt::Result {
    let cells = |share: &Share| {
        [
            Some(printable(&share.name)),
            Some(share.live_blocks.to_string()),
            Some(size(share.live_bytes)),
            share.pending_bytes.map(size),
            share.cached_bytes.map(size),
            share.peak_live_bytes.map(size),
            share.total_requested_bytes.map(|bytes| ByteSize(bytes).to_string()),
        ]
    };
    let titles = [title, "blocks", "live", "pending", "cached", "peak live", "ever requested"];
    let rows: Vec<_> = shares.iter().map(cells).collect();
    let known: Vec<usize> =
        (0..titles.len()).filter(|&column| rows.iter().any(|row| row[column].is_some())).collect();
    let rows = rows.iter().map(|row| {
        known.iter().map(|&column| row[column].as_deref().unwrap_or("-").into()).collect()
    });
    section(f, &known.iter().map(|&column| titles[column]).collect::<Vec<_>>(), rows, ROWS)
}

fn allocations(f: &mut Formatter<'_>, title: &str, blocks: &[Allocation]) -> fmt::Result {
    let rows = blocks.iter().map(|block| {
        vec![
            printable(block.tag.unwrap_or(UNTAGGED)),
            size(block.requested_bytes),
            block.residency.to_string(),
            printable(&block.owner.to_string()),
            format!("{:#x}", block.address),
        ]
    });
    section(f, &[title, "size", "residency", "owner", "address"], rows, ROWS)
}

/// A table after a blank line, or nothing if it has no rows.
fn section(
    f: &mut Formatter<'_>,
    titles: &[&str],
    rows: impl ExactSizeIterator<Item = Vec<String>>,
    most: usize,
) -> fmt::Result {
    let count = rows.len();
    if count == 0 {
        return Ok(());
    }
    let indented = rows.take(most).map(|mut row| {
        row[0].insert_str(0, "  ");
        row
    });
    f.write_str("\n\n")?;
    table(f, titles, indented.collect())?;
    if count > most { write!(f, "\n  and {} more", count - most) } else { Ok(()) }
}

/// The first column is set to the left, and the others to the right.
fn table(f: &mut Formatter<'_>, titles: &[&str], mut rows: Vec<Vec<String>>) -> fmt::Result {
    rows.insert(0, titles.iter().map(|&title| title.into()).collect());
    // One long name pushes its own row out, and not the whole table.
    let width = |column: usize| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60)
    };
    let widths: Vec<usize> = (0..titles.len()).map(width).collect();
    for (line, row) in rows.iter().enumerate() {
        write!(f, "{}{:<width$}", if line > 0 { "\n" } else { "" }, row[0], width = widths[0])?;
        for (cell, width) in row.iter().zip(&widths).skip(1) {
            write!(f, "  {cell:>width$}")?;
        }
    }
    Ok(())
}

fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}
