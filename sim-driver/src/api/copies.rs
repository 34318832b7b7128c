//! The many names of a copy. An address alone says what kind of memory it is.

use crate::abi::entry_points;
use crate::driver::driver;
use crate::status::{INVALID_VALUE, NOT_SUPPORTED, Result};
use crate::transfer::{Rows, Shape, copy};

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Copy2d {
    from: Side2d,
    to: Side2d,
    width: usize,
    height: usize,
}

#[repr(C)]
struct Side2d {
    x: usize,
    y: usize,
    kind: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

impl Side2d {
    fn rows(&self) -> Result<Rows> {
        const HOST: u32 = 1;
        const DEVICE: u32 = 2;
        const UNIFIED: u32 = 4;
        let base = match self.kind {
            HOST => self.host,
            DEVICE | UNIFIED => self.device,
            _ => return Err(NOT_SUPPORTED.into()),
        };
        Ok(Rows { address: base + self.y * self.pitch + self.x, pitch: self.pitch, context: None })
    }
}

fn line(address: usize, len: usize) -> Rows {
    Rows { address, pitch: len, context: None }
}

fn copy_line(to: usize, from: usize, len: usize, stream: usize) -> Result {
    copy(line(to, len), line(from, len), Shape { width: len, height: 1 }, stream)
}

fn copy_and_wait(to: usize, from: usize, len: usize) -> Result {
    copy_line(to, from, len, 0)?;
    driver()?.wait_for_null_stream()
}

entry_points! {
    fn cuMemcpyAsync | cuMemcpyAsync_ptsz(to: usize, from: usize, len: usize, stream: usize) {
        copy_line(to, from, len, stream)
    }

    fn cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz(
        to: usize, from: usize, len: usize, stream: usize,
    ) {
        copy_line(to, from, len, stream)
    }

    fn cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz(
        to: usize, from: usize, len: usize, stream: usize,
    ) {
        copy_line(to, from, len, stream)
    }

    fn cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz(
        to: usize, from: usize, len: usize, stream: usize,
    ) {
        copy_line(to, from, len, stream)
    }

    fn cuMemcpyPeerAsync | cuMemcpyPeerAsync_ptsz(
        to: usize, to_context: usize, from: usize, from_context: usize, len: usize, stream: usize,
    ) {
        let side = |address, context| -> Result<Rows> {
            driver()?.contexts.get(context)?;
            Ok(Rows { address, pitch: len, context: Some(context) })
        };
        let shape = Shape { width: len, height: 1 };
        copy(side(to, to_context)?, side(from, from_context)?, shape, stream)
    }

    fn cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(plan: Option<&Copy2d>, stream: usize) {
        let Copy2d { from, to, width, height } = plan.ok_or(INVALID_VALUE)?;
        copy(to.rows()?, from.rows()?, Shape { width: *width, height: *height }, stream)
    }

    fn cuMemcpy | cuMemcpy_ptds(to: usize, from: usize, len: usize) {
        copy_and_wait(to, from, len)
    }

    fn cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds(to: usize, from: usize, len: usize) {
        copy_and_wait(to, from, len)
    }

    fn cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds(to: usize, from: usize, len: usize) {
        copy_and_wait(to, from, len)
    }

    /// The host does not wait for a copy within device memory.
    fn cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(to: usize, from: usize, len: usize) {
        copy_line(to, from, len, 0)
    }
}
