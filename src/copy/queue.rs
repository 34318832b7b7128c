//! Queuing one copy or fill: its order among the uses of its blocks, and its route.

use std::sync::Arc;

use super::fenced::queue_fenced;
use super::pipeline::{self, Direction, Route};
use super::staging::Staging;
use crate::backend::sealed::Stream;
use crate::backend::{Driver, Fence, RawStream, Rows, Shape};
use crate::error::Result;
use crate::order::{Intent, Part};
use crate::residency::Residency;
use crate::store::{RawBlock, Shared};

const NEVER_ENDS: &str = "a captured copy does not run, so nothing can wait for it";

/// One end of a copy.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    rows: Rows,
    /// The block that the pool keeps until the copy has run. `None` for host memory that is borrowed
    /// only for the call.
    block: Option<(&'a RawBlock, Intent, Part)>,
}

impl<'a> Side<'a> {
    /// The `bytes` from `address` on, which lie in `block`.
    pub(crate) fn in_block(
        block: &'a RawBlock,
        address: usize,
        bytes: usize,
        intent: Intent,
    ) -> Self {
        let is_pageable = block.residency() == Residency::Pageable;
        Self {
            block: (!is_pageable).then_some((block, intent, block.part(address, bytes))),
            ..Self::slice(address)
        }
    }

    pub(crate) fn slice(address: usize) -> Self {
        Self { rows: Rows { address, pitch: 0 }, block: None }
    }

    /// For a copy of more than one row.
    pub(crate) fn pitch(self, pitch: usize) -> Self {
        Self { rows: Rows { pitch, ..self.rows }, ..self }
    }
}

/// The context that a block's memory belongs to, if it is on a device.
fn device_context(block: &RawBlock) -> Option<usize> {
    block.home().map(|home| home.stream.raw.context)
}

/// Waits for the whole stream when it drops: after a fence has failed, or in a panic.
struct LastResort<'a>(&'a dyn Driver, RawStream);

impl Drop for LastResort<'_> {
    fn drop(&mut self) {
        _ = self.0.synchronize(self.1);
    }
}

/// A stream that is about to get work.
pub(crate) struct Queue<'a, S> {
    driver: &'a dyn Driver,
    device: &'a Shared,
    stream: &'a Arc<S>,
    raw: RawStream,
}

impl<'a, S: Stream> Queue<'a, S> {
    pub(crate) fn new(device_side: &'a RawBlock, stream: &'a Arc<S>) -> Result<Self> {
        let device = device_side.shared();
        device.fork_epoch.check()?;
        let driver = device.driver.as_deref().expect("device memory has a driver");
        Ok(Self { driver, device, stream, raw: driver.identify(&**stream)? })
    }

    /// # Safety
    ///
    /// The side is device memory that has rows of this shape, and is borrowed exclusively.
    pub(crate) unsafe fn zero(&self, to: Side, shape: Shape) -> Result<()> {
        // SAFETY: the caller vouches for the rows, and the pool keeps them until the work has run.
        let zero = || unsafe { self.driver.zero_rows(self.raw, to.rows, shape) };
        if shape.bytes() == 0 { Ok(()) } else { self.using([to], zero) }
    }

    /// # Safety
    ///
    /// Both sides have rows of this shape, and the destination is borrowed exclusively. A side that
    /// is not on a device is paired with one that is.
    pub(crate) unsafe fn copy(&self, to: Side, from: Side, mut shape: Shape) -> Result<()> {
        if shape.bytes() == 0 {
            return Ok(());
        }
        if to.rows.pitch == shape.width && from.rows.pitch == shape.width {
            shape = Shape::line(shape.bytes());
        }
        // SAFETY: the caller vouches for the rows, and each side is kept by the pool or waited for.
        let direct = || unsafe { self.driver.copy_rows(self.raw, to.rows, from.rows, shape) };
        let (direction, host, device) = match (to.block, from.block) {
            (_, None) => (Direction::Upload, from.rows, to),
            (None, _) => (Direction::Download, to.rows, from),
            (Some((to_block, ..)), Some((from_block, ..))) => {
                let contexts = device_context(to_block).zip(device_context(from_block));
                return match contexts.filter(|&pair| pair != (self.raw.context, self.raw.context)) {
                    None => self.using([from, to], direct),
                    // Unless the devices are peers, no other call copies mapped pages correctly.
                    Some((to_context, from_context)) => self.using([from, to], || {
                        shape.pairs(to.rows, from.rows).try_for_each(|(to, from)| {
                            let (to, from) = ((to, to_context), (from, from_context));
                            // SAFETY: as above.
                            unsafe { self.driver.copy_across(self.raw, to, from, shape.width) }
                        })
                    }),
                };
            }
        };
        self.check_running("a graph can copy only to and from pinned buffers")?;
        let is_pinned = self.driver.is_pinned(host.address);
        let route = Route { direction, host, device: device.rows, shape };
        self.using([device], || {
            let (staging, driver, stream) = (Staging::of(self.device), self.driver, self.raw);
            // SAFETY: the caller vouches for the rows, and the stream is ordered after their other uses.
            if !is_pinned && unsafe { pipeline::copy(staging, driver, stream, route) }? {
                return Ok(());
            }
            // Only a pageable source is sure to be done with when the driver's call returns.
            if !is_pinned && direction == Direction::Upload {
                return direct();
            }
            let fence = driver.event(stream.context, false)?;
            let last_resort = LastResort(driver, stream);
            let outcome = direct();
            let waited = self.record(&fence).and_then(|()| fence.wait());
            outcome.and(waited.map(|()| std::mem::forget(last_resort)))
        })
    }

    /// A fence for the host to query, to [record](Self::record) once the work is queued.
    pub(crate) fn fence(&self) -> Result<Fence> {
        self.check_running(NEVER_ENDS)?;
        self.driver.event(self.raw.context, false)
    }

    pub(crate) fn record(&self, fence: &Fence) -> Result<()> {
        let recorded = fence.record(self.raw);
        // Another thread may have begun a capture meanwhile.
        self.check_running(NEVER_ENDS).inspect_err(|_| fence.discard()).and(recorded)
    }

    fn check_running(&self, otherwise: &'static str) -> Result<()> {
        self.driver.check_running(self.raw, otherwise)
    }

    /// Queues `work` after the conflicting uses of the sides' blocks, and notes it as one of each.
    fn using<const N: usize>(
        &self,
        sides: [Side; N],
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let blocks = sides.map(|side| side.block);
        let drivers =
            blocks.iter().flatten().filter_map(|(block, ..)| block.shared().driver.as_ref());
        for driver in drivers.filter(|driver| driver.context() != self.raw.context) {
            // The block's own driver must learn that another context uses its memory.
            driver.identify(&**self.stream)?;
        }
        queue_fenced(self.driver, self.raw, blocks, work)
    }
}
