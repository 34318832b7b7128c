//! The stream-ordered allocator, and its pools.

use std::sync::Arc;

use stratapool::__sim::Mark;

use crate::abi::{Out, entry_points};
use crate::driver::{Driver, device_of, driver};
use crate::objects::{Freed, Pool, Segment, SegmentKind};
use crate::status::{INVALID_VALUE, NOT_SUPPORTED, Result, forbid, require};

const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_MEM_CURRENT: u32 = 5;
const RESERVED_MEM_HIGH: u32 = 6;
const USED_MEM_CURRENT: u32 = 7;
const USED_MEM_HIGH: u32 = 8;

/// The start of a `CUmemPoolProps`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location_kind: u32,
    device: i32,
}

/// An idle block is reused only whole, for a request of its own size.
fn take_block(driver: &mut Driver, pool: usize, len: usize) -> Result<usize> {
    if let Some(&(start, _)) = driver.idle_blocks(pool).iter().find(|block| block.1 == len) {
        driver.segments.get(start)?.kind = SegmentKind::Pooled(pool, None);
        return Ok(start);
    }
    let ordinal = driver.pools.get(pool)?.ordinal;
    let context = driver.devices[ordinal].primary;
    let block = || Segment::new(context, len, SegmentKind::Pooled(pool, None));
    driver.add_segment(block(), None).or_else(|_| {
        driver.trim_pool(pool, 0)?;
        driver.add_segment(block(), None)
    })
}

fn allocate(start: Out<usize>, len: usize, pool: Option<usize>, stream: usize) -> Result {
    let mut driver = driver()?;
    let stream = driver.stream(stream)?;
    let pool = pool.unwrap_or(driver.devices[device_of(stream.context)].current_pool);
    driver.submit(stream, None)?;
    start.set_or_zero(if len == 0 { Ok(0) } else { take_block(&mut driver, pool, len) })?;
    let now = driver.pool_usage(pool);
    let peak = &mut driver.pools.get(pool)?.peak;
    peak.reserved = peak.reserved.max(now.reserved);
    peak.used = peak.used.max(now.used);
    Ok(())
}

entry_points! {
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(start: Out<usize>, len: usize, stream: usize) {
        allocate(start, len, None, stream)
    }

    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(
        start: Out<usize>, len: usize, pool: usize, stream: usize,
    ) {
        allocate(start, len, Some(pool), stream)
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
        let ordinal = device_of(driver.segments.get(start)?.context);
        let default_pool = driver.devices[ordinal].default_pool;
        let segment = driver.segments.get(start)?;
        let is_live = matches!(segment.kind, SegmentKind::Device | SegmentKind::Pooled(_, None));
        forbid(!is_live, "the memory is freed already, or is the host's")?;
        segment.kind = SegmentKind::Pooled(segment.pool().unwrap_or(default_pool), Some(freed));
        Ok(())
    }

    fn cuMemPoolCreate(created: Out<usize>, properties: Option<&Properties>) {
        const PINNED: u32 = 1;
        const DEVICE: u32 = 1;
        let (mut driver, properties) = (driver()?, properties.ok_or(INVALID_VALUE)?);
        require(properties.kind == PINNED, INVALID_VALUE)?;
        require(properties.location_kind == DEVICE && properties.handle_types == 0, NOT_SUPPORTED)?;
        driver.device(properties.device)?;
        created.set(driver.pools.add(Pool { ordinal: properties.device as usize, ..Pool::default() }))
    }

    /// Blocks that are live or in use outlast it, and are never released.
    fn cuMemPoolDestroy(pool: usize) {
        let mut driver = driver()?;
        let ordinal = driver.pools.get(pool)?.ordinal;
        let device = &mut driver.devices[ordinal];
        require(pool != device.default_pool, INVALID_VALUE)?;
        if device.current_pool == pool {
            device.current_pool = device.default_pool;
        }
        driver.pools.remove(pool)?;
        driver.trim_pool(pool, 0)
    }

    fn cuDeviceGetDefaultMemPool(pool: Out<usize>, device: i32) {
        pool.set(driver()?.device(device)?.default_pool)
    }

    fn cuDeviceGetMemPool(pool: Out<usize>, device: i32) {
        pool.set(driver()?.device(device)?.current_pool)
    }

    fn cuDeviceSetMemPool(device: i32, pool: usize) {
        let mut driver = driver()?;
        require(driver.pools.get(pool)?.ordinal == device as usize, INVALID_VALUE)?;
        driver.device(device).map(|device| device.current_pool = pool)
    }

    /// A peak can be set only to 0, which starts it again from the present figure.
    fn cuMemPoolSetAttribute(pool: usize, which: u32, value: *const u64) {
        let mut driver = driver()?;
        let now = driver.pool_usage(pool);
        let pool = driver.pools.get(pool)?;
        require(which >= RELEASE_THRESHOLD, NOT_SUPPORTED)?;
        // SAFETY: the caller passes these attributes as 64 bits.
        match (which, *unsafe { value.as_ref() }.ok_or(INVALID_VALUE)?) {
            (RELEASE_THRESHOLD, bytes) => pool.release_threshold = bytes,
            (RESERVED_MEM_HIGH, 0) => pool.peak.reserved = now.reserved,
            (USED_MEM_HIGH, 0) => pool.peak.used = now.used,
            _ => return Err(INVALID_VALUE.into()),
        }
        Ok(())
    }

    fn cuMemPoolGetAttribute(pool: usize, which: u32, value: Out<u64>) {
        let mut driver = driver()?;
        let now = driver.pool_usage(pool);
        let pool = driver.pools.get(pool)?;
        match which {
            RELEASE_THRESHOLD => value.set(pool.release_threshold),
            RESERVED_MEM_CURRENT => value.set(now.reserved as u64),
            RESERVED_MEM_HIGH => value.set(pool.peak.reserved as u64),
            USED_MEM_CURRENT => value.set(now.used as u64),
            USED_MEM_HIGH => value.set(pool.peak.used as u64),
            _ => Err(NOT_SUPPORTED.into()),
        }
    }

    fn cuMemPoolTrimTo(pool: usize, keep: usize) {
        let mut driver = driver()?;
        driver.pools.get(pool)?;
        driver.trim_pool(pool, keep)
    }
}
