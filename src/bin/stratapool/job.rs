//! What a PyTorch snapshot says of its job, beside what the replay needed.

use bytesize::ByteSize;
use serde::Serialize;

use crate::engine::Figures;
use crate::trace::Summary;

/// Scripts read these names, and `docs/traces.md` defines each.
#[derive(Serialize)]
pub struct Job {
    device: usize,
    older_blocks: usize,
    older_bytes: u64,
    pytorch_peak_reserved_bytes: Option<u64>,
    /// A replay that went on without some blocks does not show what the job needs.
    #[serde(skip)]
    replay_is_whole: bool,
    #[serde(skip)]
    failures: u64,
}

impl Job {
    /// `None` unless a snapshot was read.
    pub fn of(read: &Summary, replay: &Figures) -> Option<Self> {
        let snapshot = read.snapshot.as_ref()?;
        Some(Self {
            device: snapshot.device,
            older_blocks: snapshot.older_blocks,
            older_bytes: snapshot.older_bytes,
            pytorch_peak_reserved_bytes: snapshot.peak_reserved,
            replay_is_whole: replay.failed_allocations == 0,
            failures: read.recorded_failures.count,
        })
    }

    /// A paragraph that compares the job with a replay that reserved `needed` bytes at its peak.
    pub fn beside(&self, needed: usize) -> String {
        let exactly = |bytes| format!("{} ({bytes} B)", ByteSize(bytes));
        let mut text = format!("PyTorch snapshot of device {}", self.device);
        if let Some(reserved) = self.pytorch_peak_reserved_bytes {
            text += &format!("\n  the job reserved        {}", exactly(reserved));
        }
        if self.replay_is_whole {
            text += &format!("\n  here it would need      {}", exactly(needed as u64));
            if let Some(reserved) = self.pytorch_peak_reserved_bytes {
                text += &format!(", {:.1}% of that", 100.0 * needed as f64 / reserved as f64);
            }
            text += match self.failures {
                0 => "",
                1 => ", without the request that failed",
                _ => ", without the requests that failed",
            };
        }
        if self.older_blocks > 0 {
            let (bytes, count) = (exactly(self.older_bytes), self.older_blocks);
            let plural = if count == 1 { "" } else { "s" };
            text += &format!("\n  older than the history  {bytes} in {count} block{plural}");
        }
        text
    }
}
