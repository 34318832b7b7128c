//! Holding less, and giving back.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::time::Duration;

use stratapool::__raw::{Blocks, Device, Limited};

use crate::arguments::ordinal;
use crate::status::{Failure, Status, boundary};

/// Sets the most memory to reserve on a device, and gives back what exceeds it. `SIZE_MAX` means no limit.
/// If live blocks rule it out, the status is `CONFIG` and the old limit stays. It never starts the driver.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_set_device_limit(device: c_int, bytes: usize) -> Status {
    boundary(|| Ok(Device::set_limit(ordinal(device)?, Limited::Device, bytes)?))
}

/// The same for the memory that is pinned for a device.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_set_pinned_limit(device: c_int, bytes: usize) -> Status {
    boundary(|| Ok(Device::set_limit(ordinal(device)?, Limited::Pinned, bytes)?))
}

/// Once a pool holds `1 + share` times the most that was ever live, it moves pages and makes streams wait
/// for each other rather than grow. Call it before the first allocation of device or pinned memory.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_set_slack(share: f64) -> Status {
    boundary(|| {
        let bad = || Failure::invalid(format!("a slack of {share} is not 0 or more"));
        let share = Some(share).filter(|&share| share >= 0.0).ok_or_else(bad)?;
        Ok(Device::configure(|settings| settings.slack = Some(share))?)
    })
}

/// Has a background thread return the device and pinned memory that no request has needed for this long.
/// Call it before the first allocation of either.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_set_release_after(seconds: f64) -> Status {
    boundary(|| {
        let idle = Duration::try_from_secs_f64(seconds)
            .map_err(|_| Failure::invalid(format!("{seconds} is not a number of seconds")))?;
        Ok(Device::configure(|settings| settings.release_after = Some(idle))?)
    })
}

/// # Safety
///
/// `released` is null or can be written.
unsafe fn trim_to(device: c_int, kind: Limited, bytes: usize, released: *mut usize) -> Status {
    boundary(|| {
        Blocks::get()?;
        let given =
            Device::if_opened(ordinal(device)?)?.map_or(Ok(0), |it| it.trim_to(kind, bytes))?;
        if let Some(released) = NonNull::new(released) {
            // SAFETY: the caller's promise.
            unsafe { released.write(given) };
        }
        Ok(())
    })
}

/// Returns a device's idle memory until at most `bytes` are reserved, or as near as can be.
/// `*released_bytes`, unless that is null, becomes how much.
///
/// # Safety
///
/// `released_bytes` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_trim_device_to(
    device: c_int,
    bytes: usize,
    released_bytes: *mut usize,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { trim_to(device, Limited::Device, bytes, released_bytes) }
}

/// The same for the memory that is pinned for a device.
///
/// # Safety
///
/// `released_bytes` is null or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_trim_pinned_to(
    device: c_int,
    bytes: usize,
    released_bytes: *mut usize,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { trim_to(device, Limited::Pinned, bytes, released_bytes) }
}

/// Sets the peaks of live and reserved bytes to what they are now, in every pool.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_reset_peaks() -> Status {
    boundary(|| Ok(Blocks::get().map(Blocks::reset_peaks)?))
}
