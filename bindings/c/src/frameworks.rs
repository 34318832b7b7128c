//! What the Python package's hooks call. These are not in the header, and any version may change them.

use std::ffi::{c_int, c_void};

use stratapool::__raw::{Blocks, Caller, Device, announce_capture};

use crate::arguments::{Stream, allocate, ordinal, ordinal_to_open};
use crate::status::{Status, boundary};

/// As `stratapool_alloc_device`, under the contract of PyTorch's and CuPy's own pools.
///
/// # Safety
///
/// As for that function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_framework_alloc(
    pointer: *mut *mut c_void,
    size: usize,
    device: c_int,
    stream: Stream,
) -> Status {
    // SAFETY: the caller's promises.
    unsafe {
        allocate(pointer, size, |all| {
            Ok(all.device(size, ordinal_to_open(device)?, stream.addr(), Caller::Framework)?)
        })
    }
}

/// As `cuMemAlloc`: any stream may use the memory at once.
///
/// # Safety
///
/// `pointer` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_framework_alloc_idle(
    pointer: *mut *mut c_void,
    size: usize,
    device: c_int,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { allocate(pointer, size, |all| Ok(all.idle(size, ordinal_to_open(device)?, None)?)) }
}

/// As `cuMemFree`: it waits for the device. A forked child has nothing to free.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_free_when_idle(address: usize) -> Status {
    boundary(|| Blocks::get().map_or(Ok(()), |blocks| Ok(blocks.free_when_idle(address)?)))
}

/// As `stratapool_record_stream_until_free`, where a default stream is that of `device`.
///
/// # Safety
///
/// As for that function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_framework_record(
    address: usize,
    stream: Stream,
    device: c_int,
) -> Status {
    boundary(|| {
        let device = Some(ordinal(device)?);
        // SAFETY: the caller's promise.
        Ok(unsafe { Blocks::get()?.record_on(address, stream.addr(), device, true) }?)
    })
}

/// Gives a device its pool now, which lets it reach the other devices' pools.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_open(device: c_int) -> Status {
    boundary(|| Ok(Blocks::get()?.open(ordinal_to_open(device)?).map(drop)?))
}

/// Returns a device's idle memory, after waiting for its queued work.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_empty_cache(device: c_int) -> Status {
    boundary(|| {
        Blocks::get()?.deferred.release()?;
        Ok(Device::if_opened(ordinal(device)?)?.map_or(Ok(()), Device::empty_cache)?)
    })
}

/// Lets a trim have the blocks that were freed beside another thread's capture. If there are any, it waits for
/// the GPU.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_release_deferred() -> Status {
    boundary(|| Ok(Blocks::get()?.deferred.release()?))
}

/// Says quickly how much device memory is reserved. `changes` changes whenever the runs below do.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_layout(
    device: c_int,
    reserved: &mut usize,
    changes: &mut u64,
) -> Status {
    boundary(|| {
        (*reserved, *changes) = Device::if_opened(ordinal(device)?)?.map_or((0, 0), Device::layout);
        Ok(())
    })
}

/// Visits, in order, the start and the end of each run of addresses that has device memory behind it.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_runs(
    device: c_int,
    visit: extern "C" fn(*mut c_void, usize, usize),
    context: *mut c_void,
) -> Status {
    boundary(|| {
        Blocks::get()?;
        let runs = Device::if_opened(ordinal(device)?)?.into_iter().flat_map(Device::runs);
        runs.for_each(|run| visit(context, run.start, run.end));
        Ok(())
    })
}

/// The framework is about to begin a capture.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_capture_begins() {
    announce_capture(true);
}

/// The framework has ended a capture.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_capture_ended() {
    announce_capture(false);
    // A failure leaks them, and shows again in the framework's next call.
    _ = boundary(|| Ok(Blocks::get()?.deferred.release_unless_capturing()?));
}
