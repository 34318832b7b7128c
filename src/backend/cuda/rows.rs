//! Copies and fills of pitched rows.

use super::Device;
use super::api::{Copy2d, Copy2dSide};
use crate::backend::{Call, Driver, RawStream, Rows, Shape};
use crate::error::Result;

/// The most that any device takes. Beyond it, rows go one by one.
const MAX_PITCH: usize = i32::MAX as usize;

impl Device {
    /// # Safety
    ///
    /// As for [`Driver::zero_rows`].
    pub(super) unsafe fn zero_2d(&self, stream: RawStream, to: Rows, shape: Shape) -> Result<()> {
        let Shape { width, height } = shape;
        if height == 1 || to.pitch > MAX_PITCH {
            // SAFETY: the caller vouches for each row.
            return (0..height)
                .try_for_each(|y| unsafe { self.zero(stream, to.at(0, y).address, width) });
        }
        // SAFETY: the caller vouches for the rows.
        self.queue(Call::Fill, stream, || unsafe {
            self.api.cuMemsetD2D8Async(to.address, to.pitch, 0, width, height, stream.handle)
        })
    }

    /// # Safety
    ///
    /// As for [`Driver::copy_rows`].
    pub(super) unsafe fn copy_2d(
        &self,
        stream: RawStream,
        to: Rows,
        from: Rows,
        shape: Shape,
    ) -> Result<()> {
        let Shape { width, height } = shape;
        if height == 1 || to.pitch.max(from.pitch) > MAX_PITCH {
            // SAFETY: the caller vouches for each row.
            let row = |(to, from)| unsafe { self.copy(stream, to, from, width) };
            return shape.pairs(to, from).try_for_each(row);
        }
        let copy = Copy2d { from: side(from), to: side(to), width, height };
        // SAFETY: the caller vouches for the rows.
        self.queue(Call::Copy, stream, || unsafe {
            self.api.cuMemcpy2DAsync_v2(&copy, stream.handle)
        })
    }
}

/// The driver tells from the address what kind of memory it is.
fn side(Rows { address, pitch }: Rows) -> Copy2dSide {
    const UNIFIED: u32 = 4;
    Copy2dSide { x: 0, y: 0, kind: UNIFIED, host: 0, address, array: 0, pitch }
}
