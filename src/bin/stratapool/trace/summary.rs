//! What reading a trace found, beside its events.

/// How often something odd was met, and where first. Lines are not listed: there may be millions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub count: u64,
    pub first_line: u64,
}

impl Tally {
    pub fn add(&mut self, line: u64) {
        if self.count == 0 {
            self.first_line = line;
        }
        self.count += 1;
    }
}

/// What a PyTorch snapshot says that a log does not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub device: usize,
    /// The blocks that were live when the history began. They are the first events.
    pub older_blocks: usize,
    pub older_bytes: u64,
    /// The most that PyTorch's allocator held during the history, if that is known.
    pub peak_reserved: Option<u64>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Rows read, of any action.
    pub events: u64,
    pub streams: usize,
    /// Requests that failed in the traced program.
    pub recorded_failures: Tally,
    /// Device blocks that got host memory, and that went to sleep.
    pub overflowed: Tally,
    pub slept: Tally,
    pub unknown_frees: Tally,
    /// Allocations at the address of a live block.
    pub duplicate_pointers: Tally,
    /// Frees whose size is not their allocation's.
    pub mismatched_frees: Tally,
    pub repeated_headers: Tally,
    pub no_stream_column: bool,
    /// The first line that is missing or was left out, if the file is cut off.
    pub cut_at: Option<u64>,
    /// A last line that was used, though its last cell may be short.
    pub doubtful_line: Option<u64>,
    pub snapshot: Option<Snapshot>,
}

impl Summary {
    /// An event's `line`, as a message gives it.
    pub fn place(&self, line: u64) -> String {
        format!("{} {line}", if self.snapshot.is_some() { "event" } else { "line" })
    }

    /// One sentence for each kind of thing that the user should know.
    pub fn warnings(&self) -> Vec<String> {
        let tallies = [
            (self.unknown_frees, "free of an unknown pointer, as in a log begun mid-run; skipped"),
            (
                self.duplicate_pointers,
                "allocation at a pointer that is still live; the earlier block is taken as freed",
            ),
            (
                self.mismatched_frees,
                "free with another size than its allocation; the allocation's size counts",
            ),
            (self.recorded_failures, "allocation that failed in the traced program; skipped"),
            (self.overflowed, "allocation that overflowed to the host; it counts as device memory"),
            (self.slept, "block that went to sleep; it counts as freed until it wakes"),
            (
                self.repeated_headers,
                "repeated header, as in logs that were joined; they are read as one run",
            ),
        ];
        let mut warnings = self.snapshot.as_ref().map_or_else(Vec::new, |it| it.warnings.clone());
        for (Tally { count, first_line }, what) in tallies {
            let place = self.place(first_line);
            match count {
                0 => {}
                1 => warnings.push(format!("{place}: {what}")),
                _ => warnings.push(format!("{place}: {what} ({count} in all)")),
            }
        }
        if let Some(line) = self.cut_at {
            warnings.push(format!(
                "line {line}: the file is cut off here; it was read up to its last whole line"
            ));
        }
        if let Some(line) = self.doubtful_line {
            warnings.push(format!(
                "line {line}: no line end, so its last cell may be cut off; it was read as it stands"
            ));
        }
        if self.no_stream_column {
            warnings.push("the header has no Stream column; all is taken as one stream".into());
        }
        if self.events == 0 {
            warnings.push("the trace has no events".into());
        }
        warnings
    }
}
