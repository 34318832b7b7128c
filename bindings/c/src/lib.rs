//! The C interface of stratapool's global pools. `include/stratapool.h` is generated from this crate,
//! so the comments on what is exported are written for C's readers.
//!
//! It only checks arguments, catches panics and names errors. The work is that of `stratapool`'s raw
//! layer.

mod arguments;
mod figures;
/// cbindgen:ignore
mod frameworks;
mod moving;
/// cbindgen:ignore
mod private_pools;
mod settings;
/// cbindgen:ignore
#[cfg(target_os = "linux")]
mod sharing;
mod status;

use std::ffi::{c_char, c_int, c_void};
use std::ptr::NonNull;

pub use arguments::Stream;
use arguments::{allocate, ordinal, ordinal_to_open, output};
pub use figures::{Allocation, Residency, Stats, Usage};
pub use status::Status;
use status::{Failure, Result, boundary};
use stratapool::__raw::{Blocks, Caller, Device};

/// For `stratapool_stats`: the sum over all devices.
pub const ALL_DEVICES: c_int = -1;

/// # Safety
///
/// The stream is alive.
#[inline]
unsafe fn free(address: usize, stream: Option<usize>) -> Status {
    boundary(|| match (address != 0).then(Blocks::get) {
        // SAFETY: the caller's promise.
        Some(Ok(blocks)) => Ok(unsafe { blocks.free(address, stream) }?),
        // A forked child's blocks are its parent's, so it has nothing to free.
        None | Some(Err(_)) => Ok(()),
    })
}

/// # Safety
///
/// As for [`Blocks::record`].
unsafe fn record(pointer: *const c_void, stream: Stream, until_free: bool) -> Status {
    boundary(|| match pointer.addr() {
        0 => Ok(()),
        // SAFETY: the caller's promise.
        address => Ok(unsafe { Blocks::get()?.record(address, stream.addr(), until_free) }?),
    })
}

/// Those of one device, if it has been used, or of all.
fn stats_of(device: c_int) -> Result<Vec<stratapool::Stats>> {
    let of = |device: &Device| device.pool.stats();
    Ok(match device {
        ALL_DEVICES => Device::opened().map(of).collect(),
        _ => Device::if_opened(ordinal(device)?)?.into_iter().map(of).collect(),
    })
}

fn report() -> Result<String> {
    let pageable = Blocks::get()?.pageable.report();
    let of_device =
        |d: &Device| format!("the pool of device {}\n{}\n", d.ordinal(), d.pool.report());
    let mut parts: Vec<String> = Device::opened().map(of_device).collect();
    if pageable.usage.total_requested_bytes > 0 {
        parts.push(format!("the pool of pageable memory\n{pageable}\n"));
    }
    Ok(if parts.is_empty() { "nothing has been allocated\n".into() } else { parts.join("\n") })
}

/// Allocates device memory in the order of `stream`, as `cudaMallocAsync` does, aligned to 512.
///
/// `*pointer` becomes null on failure, and for a size of 0, which always succeeds.
///
/// # Safety
///
/// `pointer` is null or can be written. `stream` is a default stream, or a live one of the device's
/// primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_alloc_device(
    pointer: *mut *mut c_void,
    size: usize,
    device: c_int,
    stream: Stream,
) -> Status {
    // SAFETY: the caller's promises.
    unsafe {
        allocate(pointer, size, |all| {
            Ok(all.device(size, ordinal_to_open(device)?, stream.addr(), Caller::Program)?)
        })
    }
}

/// Allocates pinned host memory, aligned to 256. It counts towards the pool of `device`, and every
/// device can use it.
///
/// # Safety
///
/// `pointer` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_alloc_pinned(
    pointer: *mut *mut c_void,
    size: usize,
    device: c_int,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { allocate(pointer, size, |all| Ok(all.pinned(size, ordinal_to_open(device)?)?)) }
}

/// Allocates ordinary host memory, aligned to 256. It needs no driver.
///
/// # Safety
///
/// `pointer` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_alloc_pageable(
    pointer: *mut *mut c_void,
    size: usize,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { allocate(pointer, size, |all| Ok(all.pageable(size)?)) }
}

/// Frees device memory in the order of `stream`, as `cudaFreeAsync` does. It never waits.
///
/// Work on the block in any other stream must be ordered before this point of `stream`, or recorded.
/// The stream that the block was allocated on may have been destroyed. A null pointer is ignored.
///
/// # Safety
///
/// `stream` is alive. A default stream means that of the block's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_free_device(pointer: *mut c_void, stream: Stream) -> Status {
    // SAFETY: the caller's promise.
    unsafe { free(pointer.addr(), Some(stream.addr())) }
}

/// Frees pinned or pageable memory. It never waits, so a transfer that may still be running must have
/// been recorded. A null pointer is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_free_host(pointer: *mut c_void) -> Status {
    // SAFETY: there is no stream.
    unsafe { free(pointer.addr(), None) }
}

/// Keeps a block from reuse until the work that `stream` has queued so far has run, or until the graph
/// that it is capturing is gone. Call it after queuing the work. It orders nothing.
///
/// `pointer` is the start of a block. A null pointer and pageable memory are ignored.
///
/// # Safety
///
/// `stream` is alive during the call. A default stream means that of the block's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_record_stream(
    pointer: *const c_void,
    stream: Stream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { record(pointer, stream, false) }
}

/// Like `stratapool_record_stream`, but covers all that `stream` queues until the block is freed, as
/// PyTorch's `record_stream` does.
///
/// # Safety
///
/// `stream` stays alive until the block is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_record_stream_until_free(
    pointer: *const c_void,
    stream: Stream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { record(pointer, stream, true) }
}

/// Describes the live block that holds `address`, anywhere inside it. The time is logarithmic in
/// the number of live blocks.
///
/// # Safety
///
/// `allocation` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_locate(
    address: *const c_void,
    allocation: *mut Allocation,
) -> Status {
    boundary(|| {
        let (allocation, address) = (output(allocation, "allocation")?, address.addr());
        let found = Blocks::get()?.locate(address).ok_or_else(|| {
            Failure::new(Status::UnknownPointer, format!("no live block holds {address:#x}"))
        })?;
        // SAFETY: the caller's promise.
        unsafe { allocation.write(found.into()) };
        Ok(())
    })
}

/// Gives the figures of one device's pool, or with `STRATAPOOL_ALL_DEVICES` their sums. Those of a
/// device that has not been used are zero. It never starts the driver.
///
/// # Safety
///
/// `stats` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_stats(device: c_int, stats: *mut Stats) -> Status {
    boundary(|| {
        let (stats, blocks) = (output(stats, "stats")?, Blocks::get()?);
        let pools = stats_of(device)?;
        let figures = Stats {
            pageable: Usage::total([blocks.pageable.usage()]),
            pinned: Usage::total(pools.iter().map(|pool| pool.pinned)),
            device: Usage::total(pools.iter().map(|pool| pool.device)),
            unused: [0; 16],
        };
        // SAFETY: the caller's promise.
        unsafe { stats.write(figures) };
        Ok(())
    })
}

/// Writes a report for people of what is where, as `snprintf` would: at most `capacity` bytes, the
/// last of them a NUL. `*length`, unless that is null, becomes the whole text's length without its NUL.
///
/// # Safety
///
/// `text` has room for `capacity` bytes. It may be null if that is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_report(
    text: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> Status {
    boundary(|| {
        let report = report()?;
        if let Some(room) = capacity.checked_sub(1) {
            let (text, fits) = (output(text, "text")?.cast::<u8>(), report.len().min(room));
            // SAFETY: the caller's promise, and `fits < capacity`.
            unsafe {
                text.as_ptr().copy_from_nonoverlapping(report.as_ptr(), fits);
                text.add(fits).write(0);
            }
        }
        if let Some(length) = NonNull::new(length) {
            // SAFETY: the caller's promise.
            unsafe { length.write(report.len()) };
        }
        Ok(())
    })
}

/// Returns all idle memory to the driver and the system. `*released_bytes`, unless that is null,
/// becomes how much. Queued work gets 50 ms to finish, so to get everything back, synchronise first.
///
/// # Safety
///
/// `released_bytes` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_trim(released_bytes: *mut usize) -> Status {
    boundary(|| {
        let outcomes = Blocks::get()?.trim();
        if let Some(released) = NonNull::new(released_bytes) {
            // SAFETY: the caller's promise.
            unsafe { released.write(outcomes.iter().flatten().sum()) };
        }
        Ok(outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?)
    })
}

/// Starts the driver and counts its devices, without making a context on any. `*count` becomes 0 on
/// failure.
///
/// # Safety
///
/// `count` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_device_count(count: *mut c_int) -> Status {
    boundary(|| {
        let (count, found) = (output(count, "count")?, Device::count());
        // SAFETY: the caller's promise.
        unsafe { count.write(found.as_ref().map_or(0, |&found| found as c_int)) };
        Ok(found.map(drop)?)
    })
}

/// Says why this thread's latest failed call failed, or is empty if none has. It is never null, and
/// lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_last_error() -> *const c_char {
    status::last_error()
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
