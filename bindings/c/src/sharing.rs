//! Device memory in other processes, for the Python package alone. `native/internal.h` there declares these.

use std::ffi::c_int;

use stratapool::__raw::{Blocks, IpcHandle};

use crate::arguments::ordinal_to_open;
use crate::status::{Failure, Status, boundary};

/// Writes the handle of the block that holds `address`, and the address's offset from where that opens. The
/// status is `UNSUPPORTED` in a segment: ask the driver for the handle of `address - offset`.
///
/// # Safety
///
/// `handle` has room for 64 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_framework_share(
    address: usize,
    handle: *mut IpcHandle,
    offset: &mut usize,
) -> Status {
    boundary(|| {
        let shared = Blocks::get()?.share(address)?;
        *offset = shared.offset;
        let in_segment = || Failure::new(Status::Unsupported, "the driver shares segments");
        // SAFETY: the caller's promise.
        unsafe { handle.write_unaligned(shared.handle.ok_or_else(in_segment)?) };
        Ok(())
    })
}

/// Maps another process's block. The status is `UNSUPPORTED` for a handle of the driver's.
///
/// # Safety
///
/// `handle` has 64 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stratapool_framework_open_shared(
    handle: *const IpcHandle,
    device: c_int,
    address: &mut usize,
) -> Status {
    boundary(|| {
        // SAFETY: the caller's promise, and any bytes make a handle.
        let handle = unsafe { handle.read_unaligned() };
        if handle.is_foreign() {
            return Err(Failure::new(Status::Unsupported, "the handle is the driver's"));
        }
        *address = Blocks::get()?.open_shared(handle, ordinal_to_open(device)?)?;
        Ok(())
    })
}

/// Waits for the device, and unmaps the block. A forked child has none to unmap.
#[unsafe(no_mangle)]
pub extern "C" fn stratapool_framework_close_shared(address: usize) -> Status {
    boundary(|| Blocks::get().map_or(Ok(()), |blocks| Ok(blocks.close_shared(address)?)))
}
