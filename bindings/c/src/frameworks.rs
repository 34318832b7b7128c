//! What the Python package's hooks call. These are not in the header, and any version may change them.

use std::ffi::{c_int, c_void};

use stratapool::__raw::{Caller, announce_capture};

use crate::arguments::{Stream, allocate, ordinal_to_open};
use crate::status::Status;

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

/// The framework is about to begin a capture.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_capture_begins() {
    announce_capture(true);
}

/// The framework has ended a capture.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_capture_ended() {
    announce_capture(false);
}
