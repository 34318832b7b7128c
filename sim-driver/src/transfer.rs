//! Copies and fills as queued work. A plain run of bytes is the case of one row.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use bytemuck::{NoUninit, bytes_of};
use stratapool::__sim::{Mark, Work, table_of};
use stratapool::SimMemory;

use crate::driver::{Driver, device_of, driver};
use crate::status::{INVALID_VALUE, Result, require};

/// The most bytes that a copy has in hand at once.
const PIECE: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct Shape {
    pub width: usize,
    pub height: usize,
}

/// One side of a copy, as a call describes it.
#[derive(Clone, Copy)]
pub struct Rows {
    pub address: usize,
    pub pitch: usize,
    /// The context that a peer copy names for this side.
    pub context: Option<usize>,
}

impl Rows {
    fn end(self, shape: Shape) -> usize {
        self.address + (shape.height - 1) * self.pitch + shape.width
    }
}

/// Rows, and the device that reaches them. Pageable memory has none.
#[derive(Clone, Copy)]
struct Side {
    rows: Rows,
    device: Option<usize>,
}

impl Side {
    /// A copy reaches any device's segment, but only the pages that are open to its own device.
    fn of(driver: &mut Driver, rows: Rows, shape: Shape, context: usize) -> Result<Self> {
        require(rows.address != 0 && rows.pitch >= shape.width, INVALID_VALUE)?;
        let mut context = rows.context.unwrap_or(context);
        if let Some((start, segment)) = driver.segment_at(rows.address) {
            require(rows.end(shape) <= start + segment.len, INVALID_VALUE)?;
            context = segment.context;
        }
        Ok(Self { rows, device: (!driver.is_pageable(rows.address)).then(|| device_of(context)) })
    }

    fn read(self, memory: &mut SimMemory, x: usize, y: usize, into: &mut [u8]) {
        let address = self.rows.address + y * self.rows.pitch + x;
        let Some(device) = self.device else {
            let from = with_exposed_provenance_mut(address);
            // SAFETY: the program passed these rows, and keeps them while the copy may read them.
            return unsafe { into.as_mut_ptr().copy_from(from, into.len()) };
        };
        table_of(memory).device = device;
        memory.read(address as u64, into);
    }

    fn write(self, memory: &mut SimMemory, x: usize, y: usize, from: &[u8]) {
        let address = self.rows.address + y * self.rows.pitch + x;
        let Some(device) = self.device else {
            let to = with_exposed_provenance_mut(address);
            // SAFETY: the program passed these rows, and keeps them while the copy may write them.
            return unsafe { from.as_ptr().copy_to(to, from.len()) };
        };
        table_of(memory).device = device;
        memory.write(address as u64, from);
    }

    /// Moves pageable rows into memory of the driver's own, which the caller must keep.
    fn stage(&mut self, Shape { width, height }: Shape) -> Vec<u8> {
        let mut staged: Vec<u8> = Vec::with_capacity(width * height);
        for y in 0..height {
            let row = with_exposed_provenance_mut(self.rows.address + y * self.rows.pitch);
            // SAFETY: the program passed these rows to the call that is under way.
            staged.extend_from_slice(unsafe { std::slice::from_raw_parts(row, width) });
        }
        (self.rows.address, self.rows.pitch) = (staged.as_ptr().expose_provenance(), width);
        staged
    }
}

/// Queues a copy. Outside a capture, pageable memory is done with when this returns.
pub fn copy(to: Rows, from: Rows, shape: Shape, stream: usize) -> Result {
    let mut driver = driver()?;
    let stream = driver.stream(stream)?;
    if shape.width == 0 || shape.height == 0 {
        return Ok(());
    }
    let to = Side::of(&mut driver, to, shape, stream.context)?;
    let mut from = Side::of(&mut driver, from, shape, stream.context)?;
    let is_staged = from.device.is_none() && driver.capture_on(stream)?.is_none();
    let staged = is_staged.then(|| from.stage(shape));
    let work = move |memory: &mut SimMemory| {
        let _kept = &staged;
        let mut piece = vec![0; shape.width.min(PIECE)];
        for y in 0..shape.height {
            for x in (0..shape.width).step_by(PIECE) {
                let piece = &mut piece[..PIECE.min(shape.width - x)];
                from.read(memory, x, y, piece);
                to.write(memory, x, y, piece);
            }
        }
    };
    match (driver.submit(stream, Some(Work::Run(Arc::new(work))))?, to.device) {
        (Mark::At(end), None) => driver.wait(&[end]).map(drop),
        _ => Ok(()),
    }
}

/// Queues a fill of rows whose width is counted in elements.
pub fn fill<T: NoUninit>(to: Rows, value: T, shape: Shape, stream: usize) -> Result {
    let mut driver = driver()?;
    let stream = driver.stream(stream)?;
    if shape.width == 0 || shape.height == 0 {
        return Ok(());
    }
    let (element, size) = (bytes_of(&value).to_vec(), size_of::<T>());
    let shape = Shape { width: shape.width * size, ..shape };
    require(to.address.is_multiple_of(size) && to.pitch.is_multiple_of(size), INVALID_VALUE)?;
    Side::of(&mut driver, to, shape, stream.context)?.device.ok_or(INVALID_VALUE)?;
    // The real driver refuses a fill that runs from one mapped host page into the next.
    if let Some((start, mapping)) = driver.mapping_at(to.address) {
        let is_on_host = driver.pages.all[&mapping.page].host.is_some();
        require(!is_on_host || to.end(shape) <= start + mapping.len, INVALID_VALUE)?;
    }
    let work = move |memory: &mut SimMemory| {
        for y in 0..shape.height {
            fill_row(memory, to.address + y * to.pitch, shape.width, &element);
        }
    };
    driver.submit(stream, Some(Work::Run(Arc::new(work)))).map(drop)
}

fn fill_row(memory: &mut SimMemory, address: usize, len: usize, element: &[u8]) {
    // The machine's own fill spends no RAM on zeros.
    if element.iter().all(|&byte| byte == element[0]) {
        return memory.fill(address as u64, len, element[0]);
    }
    let piece = element.repeat(len.min(PIECE) / element.len());
    for x in (0..len).step_by(PIECE) {
        memory.write((address + x) as u64, &piece[..PIECE.min(len - x)]);
    }
}
