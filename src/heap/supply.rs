//! A heap's source of memory, and the books on what it has given.

use crate::backend::{Page, Segment, Source};
use crate::error::Result;
use crate::stats::Usage;
use crate::sync::{AtomicU64, AtomicUsize, Ordering};

/// How a pool gets device and pinned memory from the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum HeapMode {
    /// Pages where a trial mapping works and the limit holds at least one, otherwise segments.
    #[default]
    Auto,
    /// Pages mapped into one address range. Growing and trimming stall no other thread, and idle
    /// pages can move to where they are needed.
    Pages,
    /// Fixed segments from `cuMemAlloc` and `cuMemHostAlloc`, as legacy IPC handles need. Memory
    /// goes back only as whole segments, and the driver waits for the whole GPU when it does.
    Segments,
}

/// Any thread may read the figures. Only the holder of the heap's backing calls what changes them.
pub(super) struct Supply {
    pub source: Box<dyn Source>,
    pub mode: HeapMode,
    pub page: usize,
    pub limit: Option<usize>,
    reserved: AtomicUsize,
    peak_reserved: AtomicUsize,
    /// Reserved bytes that the driver would not take back, or would not unmap.
    stuck: AtomicUsize,
    page_moves: AtomicU64,
}

impl Supply {
    pub(super) fn new(
        source: Box<dyn Source>,
        mode: HeapMode,
        page: usize,
        limit: Option<usize>,
    ) -> Self {
        let (reserved, peak_reserved, stuck, page_moves) = Default::default();
        Self { source, mode, page, limit, reserved, peak_reserved, stuck, page_moves }
    }

    pub(super) fn ceiling(&self) -> usize {
        self.limit.unwrap_or(usize::MAX).min(self.source.capacity())
    }

    pub(super) fn reserved(&self) -> usize {
        self.reserved.load(Ordering::Relaxed)
    }

    pub(super) fn stuck(&self) -> usize {
        self.stuck.load(Ordering::Relaxed)
    }

    pub(super) fn add_usage(&self, usage: &mut Usage) {
        usage.pending_bytes += self.stuck();
        usage.reserved_bytes = self.reserved();
        usage.peak_reserved_bytes = self.peak_reserved.load(Ordering::Relaxed);
        usage.page_moves = self.page_moves.load(Ordering::Relaxed);
        usage.limit_bytes = self.limit;
    }

    pub(super) fn create_page(&self) -> Result<Page> {
        self.source.create_page(self.page).inspect(|_| self.on_reserved(self.page))
    }

    /// A page that the driver refuses is stuck for good.
    pub(super) fn release_page(&self, page: Page) -> Result<()> {
        self.source.release_page(page).inspect_err(|_| self.on_page_stuck())?;
        self.reserved.fetch_sub(self.page, Ordering::Relaxed);
        Ok(())
    }

    /// The driver is asked for `bytes`, which count as `len`.
    pub(super) fn allocate_segment(
        &self,
        bytes: usize,
        len: usize,
        kind: Segment,
    ) -> Result<usize> {
        self.source.allocate_segment(bytes, kind).inspect(|_| self.on_reserved(len))
    }

    pub(super) fn free_segment(&self, start: usize, len: usize, kind: Segment) -> Result<()> {
        self.source.free_segment(start, len, kind)?;
        self.reserved.fetch_sub(len, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn on_page_stuck(&self) {
        self.stuck.fetch_add(self.page, Ordering::Relaxed);
    }

    pub(super) fn on_page_unstuck(&self) {
        self.stuck.fetch_sub(self.page, Ordering::Relaxed);
    }

    pub(super) fn on_pages_moved(&self, count: usize) {
        self.page_moves.fetch_add(count as u64, Ordering::Relaxed);
    }

    fn on_reserved(&self, bytes: usize) {
        let reserved = self.reserved.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.peak_reserved.fetch_max(reserved, Ordering::Relaxed);
    }
}
