//! The classic allocations, host registration, and what an address is.

use stratapool::Residency;

use crate::abi::{Out, entry_points};
use crate::driver::{Driver, device_of, driver};
use crate::host::Addresses;
use crate::objects::{Segment, SegmentKind};
use crate::status::*;

fn add(len: usize, kind: SegmentKind, address: Option<usize>) -> Result<usize> {
    let mut driver = driver()?;
    let context = driver.context()?;
    driver.check_capture_mode()?;
    require(len > 0, INVALID_VALUE)?;
    if let Some(start) = address {
        let last = driver.segments.before(start + len - 1);
        let overlaps = last.is_some_and(|(at, segment)| at + segment.len > start);
        require(!overlaps && driver.is_pageable(start), HOST_MEMORY_ALREADY_REGISTERED)?;
    }
    driver.add_segment(Segment { context, len, kind }, address)
}

fn allocate_host(start: Out<usize>, len: usize) -> Result {
    let range = Addresses::reserve(len, 1)?;
    let address = range.start;
    range.open(address, len)?;
    start.set(add(len, SegmentKind::Host(range), Some(address))?)
}

/// Waits for the segment's device first, as the real calls do.
fn free(start: usize, is_its_call: fn(&SegmentKind) -> bool) -> Result {
    let mut driver = driver()?;
    if start == 0 {
        return Ok(());
    }
    driver.check_capture_mode()?;
    let segment = driver.segments.get(start)?;
    forbid(!is_its_call(&segment.kind), "this call cannot free that memory")?;
    let device = device_of(segment.context);
    let ends = driver.machine.ends(|context| device_of(context) == device);
    driver.wait(&ends)?.remove_segment(start)
}

/// Where an address is, and the start and length of its segment or mapping.
fn locate(driver: &Driver, address: usize) -> Option<(Residency, usize, usize)> {
    let mapping = driver.mappings.before(address).filter(|(at, m)| address - at < m.page.len);
    let segment = driver.segment_at(address).map(|(at, s)| (s.residency(), at, s.len));
    segment.or(mapping.map(|(at, mapping)| (mapping.page.residency, at, mapping.page.len)))
}

/// One of the `CUpointer_attribute`s that are 32 bits wide. Each is 0 for an unknown address.
fn attribute(driver: &Driver, which: u32, address: usize) -> Result<u32> {
    const MEMORY_TYPE: u32 = 2;
    const DEVICE_ORDINAL: u32 = 9;
    match (which, locate(driver, address).map(|(residency, ..)| residency)) {
        (MEMORY_TYPE, Some(Residency::Pinned)) => Ok(1),
        (MEMORY_TYPE, Some(_)) => Ok(2),
        (DEVICE_ORDINAL, Some(Residency::Device { ordinal })) => Ok(ordinal as u32),
        (MEMORY_TYPE | DEVICE_ORDINAL, _) => Ok(0),
        _ => Err(NOT_SUPPORTED.into()),
    }
}

entry_points! {
    fn cuMemAlloc_v2(start: Out<usize>, len: usize) {
        start.set(add(len, SegmentKind::Device, None)?)
    }

    fn cuMemAllocPitch_v2(
        start: Out<usize>, pitch: Out<usize>, width: usize, height: usize, _element_bytes: u32,
    ) {
        let padded = width.checked_next_multiple_of(512).ok_or(OUT_OF_MEMORY)?;
        pitch.set(padded)?;
        start.set(add(padded.saturating_mul(height), SegmentKind::Device, None)?)
    }

    fn cuMemFree_v2(start: usize) {
        free(start, |kind| matches!(kind, SegmentKind::Device | SegmentKind::Pooled(None)))
    }

    fn cuMemHostAlloc(start: Out<usize>, len: usize, _flags: u32) {
        allocate_host(start, len)
    }

    fn cuMemAllocHost_v2(start: Out<usize>, len: usize) {
        allocate_host(start, len)
    }

    fn cuMemFreeHost(start: usize) {
        free(start, |kind| matches!(kind, SegmentKind::Host(_)))
    }

    fn cuMemHostRegister_v2(start: usize, len: usize, _flags: u32) {
        require(start != 0, INVALID_VALUE)?;
        add(len, SegmentKind::Registered, Some(start)).map(drop)
    }

    fn cuMemHostUnregister(start: usize) {
        free(start, |kind| matches!(kind, SegmentKind::Registered))
    }

    fn cuMemHostGetDevicePointer_v2(on_device: Out<usize>, address: usize, _flags: u32) {
        let found = locate(&*driver()?, address);
        require(matches!(found, Some((Residency::Pinned, ..))), INVALID_VALUE)?;
        on_device.set(address)
    }

    fn cuMemGetAddressRange_v2(start: Out<usize>, len: Out<usize>, address: usize) {
        let found = locate(&*driver()?, address).ok_or(NOT_FOUND)?;
        start.offer(found.1);
        len.offer(found.2);
        Ok(())
    }

    fn cuPointerGetAttributes(count: u32, which: *const u32, values: *mut Out<u32>, address: usize) {
        let driver = driver()?;
        require(!which.is_null() && !values.is_null(), INVALID_VALUE)?;
        (0..count as usize).try_for_each(|at| {
            // SAFETY: the caller passes `count` of each.
            let (which, value) = unsafe { (which.add(at).read(), values.add(at).read()) };
            value.set(attribute(&driver, which, address)?)
        })
    }
}
