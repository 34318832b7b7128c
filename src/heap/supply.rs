//! A heap's source of memory, and the books on what it has given.

use std::collections::BTreeMap;

use super::plan::{PageSizes, Wanted};
use super::region::{Area, PartitionId, Zone};
use crate::backend::{Page, Segment, Source};
use crate::error::Result;
use crate::policy::{self, BASE_PAGE};
use crate::range::Extent;
use crate::stats::Usage;
use crate::sync::unmodelled::{self, Mutex};
use crate::sync::{AtomicU64, AtomicUsize, Ordering};

/// How a pool gets device and pinned memory from the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum HeapMode {
    /// Pages where a trial mapping works and the limit holds at least one, otherwise segments.
    #[default]
    Auto,
    /// Pages mapped into one address range. Growing and trimming wait for no GPU work, and idle
    /// pages can move to where they are needed.
    Pages,
    /// Fixed segments from `cuMemAlloc` and `cuMemHostAlloc`, as legacy IPC handles need. Memory
    /// goes back only as whole segments, and the driver waits for the whole GPU when it does.
    Segments,
}

/// What a heap is made with.
pub(crate) struct HeapSettings {
    pub mode: HeapMode,
    pub limit: Option<usize>,
    /// Whether the memory is a device's, whose pages cost the same to map at any size.
    pub is_device: bool,
}

/// Any thread may read the figures. Only the holder of the heap's backing calls what changes them.
pub(super) struct Supply {
    pub source: Box<dyn Source>,
    pub mode: HeapMode,
    is_device: bool,
    /// `usize::MAX` unless it `is_limited`.
    limit: unmodelled::AtomicUsize,
    is_limited: unmodelled::AtomicBool,
    reserved: AtomicUsize,
    peak_reserved: AtomicUsize,
    /// Reserved bytes that the driver would not take back, or would not unmap.
    stuck: AtomicUsize,
    page_moves: AtomicU64,
    /// How often memory has come to some addresses or left them.
    changes: unmodelled::AtomicU64,
    /// What each partition has reserved now, and at its peak.
    partitions: Mutex<BTreeMap<PartitionId, (usize, usize)>>,
}

impl Supply {
    pub(super) fn new(source: Box<dyn Source>, settings: HeapSettings) -> Self {
        let HeapSettings { mode, limit, is_device } = settings;
        let (reserved, peak_reserved, stuck, page_moves, partitions) = Default::default();
        let (is_limited, limit) = (limit.is_some().into(), limit.unwrap_or(usize::MAX).into());
        Self {
            source,
            mode,
            is_device,
            limit,
            is_limited,
            reserved,
            peak_reserved,
            stuck,
            page_moves,
            changes: 0.into(),
            partitions,
        }
    }

    pub(super) fn limit(&self) -> Option<usize> {
        self.is_limited.load(Ordering::Relaxed).then(|| self.limit.load(Ordering::Relaxed))
    }

    pub(super) fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Ordering::Relaxed);
        self.is_limited.store(bytes != usize::MAX, Ordering::Relaxed);
    }

    pub(super) fn ceiling(&self) -> usize {
        self.limit.load(Ordering::Relaxed).min(self.source.capacity())
    }

    /// By how much the heap grows at least.
    pub(super) fn step(&self) -> usize {
        match self.is_device {
            true => policy::device_step(self.source.capacity(), self.limit()),
            false => BASE_PAGE,
        }
    }

    pub(super) fn page_sizes(&self, wanted: Wanted) -> PageSizes {
        let step = self.step();
        let len = if wanted.area.zone == Zone::Small { 0 } else { wanted.len };
        let on_device = policy::device_page(len, wanted.is_loading, step, self.ceiling());
        PageSizes { step, largest: if self.is_device { on_device } else { step } }
    }

    pub(super) fn reserved(&self) -> usize {
        self.reserved.load(Ordering::Relaxed)
    }

    pub(super) fn changes(&self) -> u64 {
        self.changes.load(Ordering::Relaxed)
    }

    pub(super) fn stuck(&self) -> usize {
        self.stuck.load(Ordering::Relaxed)
    }

    /// The figures of one partition, or of the whole heap.
    pub(super) fn add_usage(&self, usage: &mut Usage, only: Option<PartitionId>) {
        usage.limit_bytes = self.limit();
        if let Some(partition) = only {
            let figures = self.partitions.lock().get(&partition).copied().unwrap_or_default();
            (usage.reserved_bytes, usage.peak_reserved_bytes) = figures;
            return;
        }
        usage.pending_bytes += self.stuck();
        usage.reserved_bytes = self.reserved();
        usage.peak_reserved_bytes = self.peak_reserved.load(Ordering::Relaxed);
        usage.page_moves = self.page_moves.load(Ordering::Relaxed);
    }

    pub(super) fn reset_peaks(&self) {
        self.peak_reserved.store(self.reserved(), Ordering::Relaxed);
        self.partitions.lock().values_mut().for_each(|(now, peak)| *peak = *now);
    }

    pub(super) fn create_page(&self, len: usize) -> Result<Page> {
        self.source.create_page(len).inspect(|_| self.on_reserved(len))
    }

    /// A page that the driver refuses is stuck for good.
    pub(super) fn release_page(&self, page: Page, len: usize) -> Result<()> {
        self.source.release_page(page).inspect_err(|_| self.on_stuck(len))?;
        self.reserved.fetch_sub(len, Ordering::Relaxed);
        Ok(())
    }

    /// The driver is asked for `bytes`, which count as `len`.
    pub(super) fn allocate_segment(
        &self,
        bytes: usize,
        len: usize,
        kind: Segment,
    ) -> Result<usize> {
        let outcome = self.source.allocate_segment(bytes, kind);
        self.count_losses();
        outcome.inspect(|_| self.on_reserved(len))
    }

    pub(super) fn free_segment(&self, segment: Extent, kind: Segment) -> Result<()> {
        self.source.free_segment(segment.start, segment.len, kind)?;
        self.reserved.fetch_sub(segment.len, Ordering::Relaxed);
        self.on_left(segment);
        self.count_losses();
        Ok(())
    }

    fn count_losses(&self) {
        if let lost @ 1.. = self.source.take_lost_bytes() {
            self.on_reserved(lost);
            self.on_stuck(lost);
        }
    }

    pub(super) fn on_stuck(&self, len: usize) {
        self.stuck.fetch_add(len, Ordering::Relaxed);
    }

    pub(super) fn on_unstuck(&self, len: usize) {
        self.stuck.fetch_sub(len, Ordering::Relaxed);
    }

    /// A page or a segment has become part of the partition that has these addresses.
    pub(super) fn on_joined(&self, memory: Extent) {
        self.changes.fetch_add(1, Ordering::Relaxed);
        let mut partitions = self.partitions.lock();
        let (now, peak) = partitions.entry(Area::of(memory).partition).or_default();
        *now += memory.len;
        *peak = (*peak).max(*now);
    }

    pub(super) fn on_left(&self, memory: Extent) {
        self.changes.fetch_add(1, Ordering::Relaxed);
        self.partitions.lock().entry(Area::of(memory).partition).or_default().0 -= memory.len;
    }

    pub(super) fn on_moved_from(&self, page: Extent) {
        self.on_left(page);
        self.page_moves.fetch_add(1, Ordering::Relaxed);
    }

    fn on_reserved(&self, bytes: usize) {
        let reserved = self.reserved.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.peak_reserved.fetch_max(reserved, Ordering::Relaxed);
    }
}
