//! The checks on arguments that several functions share.

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};

use stratapool::__raw::{Blocks, Device};

use crate::status::{Failure, Result, Status, boundary};

/// A `cudaStream_t` or a `CUstream`.
pub type Stream = *mut c_void;

pub(crate) fn output<T>(pointer: *mut T, name: &str) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| Failure::invalid(format!("the argument `{name}` is null")))
}

pub(crate) fn ordinal(device: c_int) -> Result<usize> {
    usize::try_from(device)
        .map_err(|_| Failure::invalid(format!("bad device {device}: it is negative")))
}

/// The same for a call that needs the driver, whose absence is the first thing to report.
pub(crate) fn ordinal_to_open(device: c_int) -> Result<usize> {
    ordinal(device).or_else(|negative| Device::count().map_err(Failure::from).and(Err(negative)))
}

/// # Safety
///
/// `pointer` is null or can be written.
#[inline]
pub(crate) unsafe fn allocate(
    pointer: *mut *mut c_void,
    size: usize,
    from: impl FnOnce(&Blocks) -> Result<usize>,
) -> Status {
    boundary(|| {
        let pointer = output(pointer, "pointer")?;
        // SAFETY: the caller's promise.
        unsafe { pointer.write(null_mut()) };
        if size > 0 {
            let address = from(Blocks::get()?)?;
            // SAFETY: the caller's promise.
            unsafe { pointer.write(with_exposed_provenance_mut(address)) };
        }
        Ok(())
    })
}
