//! Memory that moves while its address stays: growable blocks, partitions that sleep, and overflow.

use std::ffi::{CStr, c_char, c_int, c_void};

use stratapool::__raw::{self as raw, Blocks, Device};
use stratapool::Partition;

use crate::arguments::{Stream, allocate, ordinal_to_open, output};
use crate::figures::Usage;
use crate::status::{Failure, Result, Status, boundary};

/// Lets up to this much host memory stand in for each device's. A request that would fail gets that, and its
/// kernels and copies run at the speed of the bus. Call it before the first allocation of device or pinned
/// memory.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_set_overflow_limit(bytes: usize) -> Status {
    boundary(|| Ok(Device::configure(|settings| settings.overflow_limit = Some(bytes))?))
}

/// What the overflow of one device holds, or that of `STRATAPOOL_ALL_DEVICES`.
///
/// # Safety
///
/// `usage` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_overflow_usage(device: c_int, usage: *mut Usage) -> Status {
    boundary(|| {
        let (usage, _) = (output(usage, "usage")?, Blocks::get()?);
        let total = Usage::total(crate::stats_of(device)?.iter().map(|pool| pool.overflow));
        // SAFETY: the caller's promise.
        unsafe { usage.write(total) };
        Ok(())
    })
}

/// Makes an empty block of device memory that `stratapool_resize` can grow to `max_size`. It is freed with
/// `stratapool_free_device`. `*pointer` becomes null on failure, and for a `max_size` of 0.
///
/// # Safety
///
/// As for `stratapool_alloc_device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_alloc_growable(
    pointer: *mut *mut c_void,
    max_size: usize,
    device: c_int,
    stream: Stream,
) -> Status {
    // SAFETY: the caller's promises.
    unsafe {
        allocate(pointer, max_size, |all| {
            Ok(all.growable(max_size, ordinal_to_open(device)?, stream.addr())?)
        })
    }
}

/// Changes the size of a growable block, in the order of the stream that allocated it. Its address stays, and
/// new bytes are zeros. After a failure it is as it was: past its maximum, the status is `CONFIG`.
///
/// # Safety
///
/// That stream still exists, and no other call names the block meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_resize(pointer: *mut c_void, size: usize) -> Status {
    boundary(|| {
        // SAFETY: the caller's promise.
        match unsafe { Blocks::get()?.resize(pointer.addr(), size) } {
            Err(raw::Error::WrongKind(..)) => {
                Err(Failure::invalid("host memory cannot be resized"))
            }
            outcome => Ok(outcome?),
        }
    })
}

/// # Safety
///
/// `name` is null or ends with a zero.
unsafe fn text<'a>(name: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(output(name.cast_mut(), "name")?.as_ptr()) };
    name.to_str().map_err(|_| Failure::invalid("the partition's name is not UTF-8"))
}

/// # Safety
///
/// As for [`text`].
unsafe fn with_partition(
    name: *const c_char,
    device: c_int,
    call: impl Fn(&Partition) -> stratapool::Result<()>,
) -> Status {
    boundary(|| {
        let all = Blocks::get()?;
        // SAFETY: the caller's promise.
        let partition = all.partition(unsafe { text(name) }?, ordinal_to_open(device)?)?;
        Ok(all.deferred.yielding_to(|| call(&partition))?)
    })
}

/// Until `stratapool_partition_leave`, the device memory that `stream` allocates comes from the partition with
/// this name, which has pages of its own. Calls can be nested, and the latest counts.
///
/// # Safety
///
/// `name` is null or ends with a zero. `stream` is as for `stratapool_alloc_device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_partition_enter(
    name: *const c_char,
    device: c_int,
    stream: Stream,
) -> Status {
    boundary(|| {
        // SAFETY: the caller's promises.
        Ok(unsafe { Blocks::get()?.enter(text(name)?, ordinal_to_open(device)?, stream.addr()) }?)
    })
}

/// Undoes one call of `stratapool_partition_enter` that had the same arguments.
///
/// # Safety
///
/// `name` is null or ends with a zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_partition_leave(
    name: *const c_char,
    device: c_int,
    stream: Stream,
) -> Status {
    boundary(|| {
        // SAFETY: the caller's promise.
        Ok(Blocks::get()?.leave(unsafe { text(name) }?, ordinal_to_open(device)?, stream.addr())?)
    })
}

/// Waits for the device, copies a partition's contents to pinned memory, and gives its device memory back to
/// the driver. Until it wakes, to allocate in it fails with `ASLEEP`, and **no work may use its blocks**.
///
/// # Safety
///
/// `name` is null or ends with a zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_partition_sleep(name: *const c_char, device: c_int) -> Status {
    // SAFETY: the caller's promise.
    unsafe { with_partition(name, device, |partition| partition.sleep()) }
}

/// The same with no copy: its blocks wake as zeros.
///
/// # Safety
///
/// `name` is null or ends with a zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_partition_discard(
    name: *const c_char,
    device: c_int,
) -> Status {
    // SAFETY: the caller's promise. Its blocks have no types.
    unsafe { with_partition(name, device, |partition| partition.discard()) }
}

/// Gets a partition's memory again, at the same addresses, and returns once its contents are there. After a
/// failure it still sleeps, and has lost nothing.
///
/// # Safety
///
/// `name` is null or ends with a zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_partition_wake(name: *const c_char, device: c_int) -> Status {
    // SAFETY: the caller's promise.
    unsafe { with_partition(name, device, |partition| partition.wake()) }
}

/// What a partition holds of the device's memory, which is nothing while it sleeps.
///
/// # Safety
///
/// `name` is null or ends with a zero, and `usage` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_partition_usage(
    name: *const c_char,
    device: c_int,
    usage: *mut Usage,
) -> Status {
    boundary(|| {
        // SAFETY: the caller's promises.
        unsafe {
            let partition = Blocks::get()?.partition(text(name)?, ordinal_to_open(device)?)?;
            output(usage, "usage")?.write(Usage::total([partition.usage()]));
        }
        Ok(())
    })
}
