//! The many names of a fill.

use bytemuck::NoUninit;
use stratapool::Residency;

use crate::abi::entry_points;
use crate::driver::driver;
use crate::status::Result;
use crate::transfer::{Rows, Shape, fill};

fn rows(address: usize, pitch: usize) -> Rows {
    Rows { address, pitch, context: None }
}

fn fill_line<T: NoUninit>(to: usize, value: T, len: usize, stream: usize) -> Result {
    fill(rows(to, len * size_of::<T>()), value, Shape { width: len, height: 1 }, stream)
}

/// The forms that name no stream wait for a fill of the host's memory, but not for one of a device's.
fn wait_if_on_host(address: usize) -> Result {
    let driver = driver()?;
    let of_segment = driver.segment_at(address).map(|(_, segment)| segment.residency());
    let of_page = driver.mapping_at(address).map(|(_, it)| driver.pages.all[&it.page].residency);
    match of_segment.or(of_page) {
        Some(Residency::Pinned) => driver.wait_for_null_stream(),
        _ => Ok(()),
    }
}

entry_points! {
    fn cuMemsetD8_v2 | cuMemsetD8_v2_ptds(to: usize, value: u8, len: usize) {
        fill_line(to, value, len, 0).and_then(|()| wait_if_on_host(to))
    }

    fn cuMemsetD8Async | cuMemsetD8Async_ptsz(to: usize, value: u8, len: usize, stream: usize) {
        fill_line(to, value, len, stream)
    }

    fn cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds(
        to: usize, pitch: usize, value: u8, width: usize, height: usize,
    ) {
        fill(rows(to, pitch), value, Shape { width, height }, 0).and_then(|()| wait_if_on_host(to))
    }

    fn cuMemsetD2D8Async | cuMemsetD2D8Async_ptsz(
        to: usize, pitch: usize, value: u8, width: usize, height: usize, stream: usize,
    ) {
        fill(rows(to, pitch), value, Shape { width, height }, stream)
    }

    fn cuMemsetD16_v2 | cuMemsetD16_v2_ptds(to: usize, value: u16, len: usize) {
        fill_line(to, value, len, 0).and_then(|()| wait_if_on_host(to))
    }

    fn cuMemsetD16Async | cuMemsetD16Async_ptsz(to: usize, value: u16, len: usize, stream: usize) {
        fill_line(to, value, len, stream)
    }

    fn cuMemsetD2D16_v2 | cuMemsetD2D16_v2_ptds(
        to: usize, pitch: usize, value: u16, width: usize, height: usize,
    ) {
        fill(rows(to, pitch), value, Shape { width, height }, 0).and_then(|()| wait_if_on_host(to))
    }

    fn cuMemsetD2D16Async | cuMemsetD2D16Async_ptsz(
        to: usize, pitch: usize, value: u16, width: usize, height: usize, stream: usize,
    ) {
        fill(rows(to, pitch), value, Shape { width, height }, stream)
    }

    fn cuMemsetD32_v2 | cuMemsetD32_v2_ptds(to: usize, value: u32, len: usize) {
        fill_line(to, value, len, 0).and_then(|()| wait_if_on_host(to))
    }

    fn cuMemsetD32Async | cuMemsetD32Async_ptsz(to: usize, value: u32, len: usize, stream: usize) {
        fill_line(to, value, len, stream)
    }

    fn cuMemsetD2D32_v2 | cuMemsetD2D32_v2_ptds(
        to: usize, pitch: usize, value: u32, width: usize, height: usize,
    ) {
        fill(rows(to, pitch), value, Shape { width, height }, 0).and_then(|()| wait_if_on_host(to))
    }

    fn cuMemsetD2D32Async | cuMemsetD2D32Async_ptsz(
        to: usize, pitch: usize, value: u32, width: usize, height: usize, stream: usize,
    ) {
        fill(rows(to, pitch), value, Shape { width, height }, stream)
    }
}
