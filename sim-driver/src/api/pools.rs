//! The stream-ordered allocator, with each device's default pool.

use std::sync::Arc;

use stratapool::__sim::Mark;

use crate::abi::{Out, entry_points};
use crate::driver::{Driver, device_of, driver};
use crate::objects::{Freed, Segment, SegmentKind};
use crate::status::{INVALID_VALUE, NOT_SUPPORTED, Result, forbid, require};

const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_MEM_CURRENT: u32 = 5;
const USED_MEM_CURRENT: u32 = 7;

fn owner(driver: &Driver, pool: usize) -> Result<usize> {
    Ok(driver.devices.iter().position(|device| device.pool == pool).ok_or(INVALID_VALUE)?)
}

/// An idle block is reused only whole, for a request of its own size.
fn allocate(driver: &mut Driver, context: usize, len: usize) -> Result<usize> {
    let ordinal = device_of(context);
    if let Some(&(start, _)) = driver.idle_blocks(ordinal).iter().find(|block| block.1 == len) {
        driver.segments.get(start)?.kind = SegmentKind::Pooled(None);
        return Ok(start);
    }
    let block = || Segment { context, len, kind: SegmentKind::Pooled(None) };
    driver.add_segment(block(), None).or_else(|_| {
        driver.trim_pool(ordinal, 0)?;
        driver.add_segment(block(), None)
    })
}

entry_points! {
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(start: Out<usize>, len: usize, stream: usize) {
        let mut driver = driver()?;
        let stream = driver.stream(stream)?;
        driver.submit(stream, None)?;
        start.set(if len == 0 { 0 } else { allocate(&mut driver, stream.context, len)? })
    }

    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(start: usize, stream: usize) {
        let mut driver = driver()?;
        let stream = driver.stream(stream)?;
        if start == 0 {
            return Ok(());
        }
        let freed = match driver.submit(stream, None)? {
            Mark::At(end) => Freed::After(end),
            Mark::Captured(capture, _) => {
                let graph = driver.captures[&capture].graph;
                Freed::InGraph(Arc::downgrade(driver.graphs.get(graph)?))
            }
            Mark::Blank => unreachable!("only an event that was never recorded is blank"),
        };
        let kind = &mut driver.segments.get(start)?.kind;
        let is_live = matches!(kind, SegmentKind::Device | SegmentKind::Pooled(None));
        forbid(!is_live, "the memory is freed already, or is the host's")?;
        *kind = SegmentKind::Pooled(Some(freed));
        Ok(())
    }

    fn cuDeviceGetDefaultMemPool(pool: Out<usize>, device: i32) {
        pool.set(driver()?.device(device)?.pool)
    }

    fn cuDeviceGetMemPool(pool: Out<usize>, device: i32) {
        pool.set(driver()?.device(device)?.pool)
    }

    fn cuMemPoolSetAttribute(pool: usize, which: u32, value: *const u64) {
        let mut driver = driver()?;
        let ordinal = owner(&driver, pool)?;
        require(which == RELEASE_THRESHOLD, NOT_SUPPORTED)?;
        // SAFETY: the caller passes this attribute as 64 bits.
        driver.devices[ordinal].release_threshold = *unsafe { value.as_ref() }.ok_or(INVALID_VALUE)?;
        Ok(())
    }

    fn cuMemPoolGetAttribute(pool: usize, which: u32, value: Out<u64>) {
        let driver = driver()?;
        let ordinal = owner(&driver, pool)?;
        let [reserved, used] = driver.pool_usage(ordinal);
        match which {
            RELEASE_THRESHOLD => value.set(driver.devices[ordinal].release_threshold),
            RESERVED_MEM_CURRENT => value.set(reserved as u64),
            USED_MEM_CURRENT => value.set(used as u64),
            _ => Err(NOT_SUPPORTED.into()),
        }
    }

    fn cuMemPoolTrimTo(pool: usize, keep: usize) {
        let mut driver = driver()?;
        let ordinal = owner(&driver, pool)?;
        driver.trim_pool(ordinal, keep)
    }
}
