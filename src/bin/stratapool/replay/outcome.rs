//! The result of a replay, as JSON and as text.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;

use crate::engine::Engine;
use crate::job::Job;
use crate::machine::Machine;
use crate::trace::{Residency, Summary};

/// Scripts read these names, and `docs/traces.md` defines each.
#[derive(Serialize)]
pub struct Outcome {
    backend: &'static str,
    #[serde(skip)]
    why_no_gpu: Option<stratapool::Error>,
    events: u64,
    streams: usize,
    allocations: u64,
    failed_allocations: u64,
    #[serde(flatten)]
    total: Peaks,
    #[serde(skip_serializing_if = "Option::is_none")]
    peak_driver_bytes: Option<usize>,
    page_moves: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    driver_seconds: Option<f64>,
    final_live_bytes: usize,
    residencies: BTreeMap<&'static str, Peaks>,
    first_failure: Option<String>,
    recorded_failures: u64,
    unknown_frees: u64,
    duplicate_pointers: u64,
    mismatched_frees: u64,
    cut_off: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    snapshot: Option<Job>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
struct Peaks {
    peak_live_bytes: usize,
    peak_reserved_bytes: usize,
}

impl Outcome {
    pub fn new<M: Machine>(
        engine: &Engine<M>,
        summary: &Summary,
        why_no_gpu: Option<stratapool::Error>,
    ) -> Self {
        let (figures, usage) = (engine.figures(), engine.usage());
        let peaks = |residency: Residency| Peaks {
            peak_live_bytes: figures.live_in[residency as usize].peak,
            peak_reserved_bytes: usage[residency as usize].peak_reserved_bytes,
        };
        let calls = engine.pool().backend().calls();
        let for_memory = calls.iter().filter(|(call, ..)| call.manages_memory());
        let in_driver: Duration = for_memory.map(|(_, _, time)| time).sum();
        Self {
            backend: M::NAME,
            why_no_gpu,
            events: summary.events,
            streams: summary.streams,
            allocations: figures.allocations,
            failed_allocations: figures.failed_allocations,
            total: Peaks {
                peak_live_bytes: figures.live.peak,
                peak_reserved_bytes: usage.iter().map(|usage| usage.peak_reserved_bytes).sum(),
            },
            peak_driver_bytes: engine.peak_driver_bytes(),
            page_moves: usage.iter().map(|usage| usage.page_moves).sum(),
            driver_seconds: engine.peak_driver_bytes().map(|_| in_driver.as_secs_f64()),
            final_live_bytes: figures.live.now,
            residencies: Residency::ALL.map(|r| (r.name(), peaks(r))).into(),
            first_failure: figures.first_reason(summary),
            recorded_failures: summary.recorded_failures.count,
            unknown_frees: summary.unknown_frees.count,
            duplicate_pointers: summary.duplicate_pointers.count,
            mismatched_frees: summary.mismatched_frees.count,
            cut_off: summary.cut_at.is_some(),
            snapshot: Job::of(summary, figures),
            warnings: summary.warnings(),
        }
    }

    /// One figure, and its parts unless it is all device memory.
    fn write_peak(
        &self,
        f: &mut fmt::Formatter<'_>,
        label: &str,
        figure: fn(&Peaks) -> usize,
    ) -> fmt::Result {
        write_bytes(f, label, figure(&self.total))?;
        let used = || self.residencies.iter().filter(|(_, peaks)| figure(peaks) > 0);
        if used().all(|(&name, _)| name == Residency::Device.name()) {
            return Ok(());
        }
        used().try_for_each(|(name, peaks)| write_bytes(f, &format!("  {name}"), figure(peaks)))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:LABEL_WIDTH$}{}", "backend", self.backend)?;
        if let Some(why) = &self.why_no_gpu {
            write!(f, " ({why})")?;
        }
        write_line(f, "events", self.events)?;
        write_line(f, "streams", self.streams)?;
        let (all, failed) = (self.allocations, self.failed_allocations);
        write_line(f, "allocations", format_args!("{all}, of which {failed} failed"))?;
        self.write_peak(f, "peak live", |peaks| peaks.peak_live_bytes)?;
        self.write_peak(f, "peak reserved", |peaks| peaks.peak_reserved_bytes)?;
        if self.total.peak_live_bytes > 0 {
            let ratio = self.total.peak_reserved_bytes as f64 / self.total.peak_live_bytes as f64;
            write_line(f, "reserved / live", format_args!("{ratio:.3}"))?;
        }
        if let Some(bytes) = self.peak_driver_bytes {
            write_bytes(f, "peak by driver", bytes)?;
        }
        if self.page_moves > 0 {
            write_line(f, "page moves", self.page_moves)?;
        }
        write_bytes(f, "live at the end", self.final_live_bytes)?;
        let needed = self.total.peak_reserved_bytes;
        self.snapshot.iter().try_for_each(|job| write!(f, "\n\n{}", job.beside(needed)))
    }
}

const LABEL_WIDTH: usize = 17;

fn write_line(f: &mut fmt::Formatter<'_>, label: &str, value: impl fmt::Display) -> fmt::Result {
    write!(f, "\n{label:LABEL_WIDTH$}{value}")
}

fn write_bytes(f: &mut fmt::Formatter<'_>, label: &str, bytes: usize) -> fmt::Result {
    match bytes {
        0..1024 => write_line(f, label, format_args!("{bytes} B")),
        _ => write_line(f, label, format_args!("{} ({bytes} B)", ByteSize(bytes as u64))),
    }
}
