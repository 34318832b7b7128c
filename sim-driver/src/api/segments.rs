//! The classic allocations, and host registration.

use crate::abi::{Out, entry_points};
use crate::driver::{device_of, driver};
use crate::host::Addresses;
use crate::objects::{Segment, SegmentKind};
use crate::status::*;

fn add(len: usize, kind: SegmentKind, address: Option<usize>, host_flags: u32) -> Result<usize> {
    let mut driver = driver()?;
    let context = driver.context()?;
    driver.check_capture_mode()?;
    require(len > 0, INVALID_VALUE)?;
    if let Some(start) = address {
        let last = driver.segments.before(start + len - 1);
        let overlaps = last.is_some_and(|(at, segment)| at + segment.len > start);
        require(!overlaps && driver.is_pageable(start), HOST_MEMORY_ALREADY_REGISTERED)?;
    }
    driver.add_segment(Segment { host_flags, ..Segment::new(context, len, kind) }, address)
}

fn allocate_for_cpu(len: usize, kind: fn(Addresses) -> SegmentKind, flags: u32) -> Result<usize> {
    let range = Addresses::reserve(len, 1)?;
    let address = range.start;
    range.open(address, len)?;
    add(len, kind(range), Some(address), flags)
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

entry_points! {
    fn cuMemAlloc_v2(start: Out<usize>, len: usize) {
        start.set_or_zero(add(len, SegmentKind::Device, None, 0))
    }

    fn cuMemAllocPitch_v2(
        start: Out<usize>, pitch: Out<usize>, width: usize, height: usize, element_bytes: u32,
    ) {
        require([4, 8, 16].contains(&element_bytes), INVALID_VALUE)?;
        let padded = width.checked_next_multiple_of(512).ok_or(OUT_OF_MEMORY)?;
        pitch.set(padded)?;
        start.set_or_zero(add(padded.saturating_mul(height), SegmentKind::Device, None, 0))
    }

    fn cuMemFree_v2(start: usize) {
        use SegmentKind::{Device, Managed, Pooled};
        free(start, |kind| matches!(kind, Device | Managed(_) | Pooled(_, None)))
    }

    fn cuMemHostAlloc(start: Out<usize>, len: usize, flags: u32) {
        require(flags < 8, INVALID_VALUE)?;
        start.set_or_zero(allocate_for_cpu(len, SegmentKind::Host, flags))
    }

    fn cuMemAllocHost_v2(start: Out<usize>, len: usize) {
        start.set_or_zero(allocate_for_cpu(len, SegmentKind::Host, 0))
    }

    /// It stays in the host's memory.
    fn cuMemAllocManaged(start: Out<usize>, len: usize, flags: u32) {
        require(flags == 1 || flags == 2, INVALID_VALUE)?;
        start.set_or_zero(allocate_for_cpu(len, SegmentKind::Managed, 0))
    }

    fn cuMemFreeHost(start: usize) {
        free(start, |kind| matches!(kind, SegmentKind::Host(_)))
    }

    fn cuMemHostRegister_v2(start: usize, len: usize, flags: u32) {
        let is_allocated = |(_, it): (usize, &Segment)| matches!(it.kind, SegmentKind::Host(_));
        require(start != 0 && !driver()?.segment_at(start).is_some_and(is_allocated), INVALID_VALUE)?;
        add(len, SegmentKind::Registered, Some(start), flags & 3).map(drop)
    }

    fn cuMemHostUnregister(start: usize) {
        free(start, |kind| matches!(kind, SegmentKind::Registered))
    }
}
