//! Errors to and from cudarc's.

use cudarc::driver::{CudaStream, DriverError, sys};

use crate::error::Error;
use crate::store::RawBlock;

/// Leaves a failure for cudarc's next call, and keeps the block from reuse.
pub(super) fn defer(error: Error, block: &RawBlock, stream: &CudaStream) {
    // No work can touch a block that is asleep.
    (error != Error::Asleep).then(|| block.lose_track());
    stream.context().record_err::<()>(Err(error.into()));
}

/// Names the call behind one of cudarc's errors.
pub(super) fn failed(call: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| Error::Driver { call, code: error.0 as u32 }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        failed("a cudarc call")(error)
    }
}

/// Keeps the cause as far as a `CUresult` can say it.
impl From<Error> for DriverError {
    fn from(error: Error) -> Self {
        use sys::CUresult::*;
        // Only codes that every supported version of cudarc's enum has.
        let known = [
            CUDA_ERROR_INVALID_VALUE,
            CUDA_ERROR_OUT_OF_MEMORY,
            CUDA_ERROR_NOT_INITIALIZED,
            CUDA_ERROR_DEINITIALIZED,
            CUDA_ERROR_NO_DEVICE,
            CUDA_ERROR_INVALID_DEVICE,
            CUDA_ERROR_INVALID_IMAGE,
            CUDA_ERROR_INVALID_CONTEXT,
            CUDA_ERROR_NO_BINARY_FOR_GPU,
            CUDA_ERROR_INVALID_PTX,
            CUDA_ERROR_NVLINK_UNCORRECTABLE,
            CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
            CUDA_ERROR_OPERATING_SYSTEM,
            CUDA_ERROR_ILLEGAL_STATE,
            CUDA_ERROR_NOT_READY,
            CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
            CUDA_ERROR_PEER_ACCESS_NOT_ENABLED,
            CUDA_ERROR_TOO_MANY_PEERS,
            CUDA_ERROR_ECC_UNCORRECTABLE,
            CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
            CUDA_ERROR_INVALID_HANDLE,
            CUDA_ERROR_NOT_FOUND,
            CUDA_ERROR_ILLEGAL_ADDRESS,
            CUDA_ERROR_LAUNCH_TIMEOUT,
            CUDA_ERROR_CONTEXT_IS_DESTROYED,
            CUDA_ERROR_ASSERT,
            CUDA_ERROR_HARDWARE_STACK_ERROR,
            CUDA_ERROR_ILLEGAL_INSTRUCTION,
            CUDA_ERROR_MISALIGNED_ADDRESS,
            CUDA_ERROR_INVALID_ADDRESS_SPACE,
            CUDA_ERROR_INVALID_PC,
            CUDA_ERROR_LAUNCH_FAILED,
            CUDA_ERROR_NOT_PERMITTED,
            CUDA_ERROR_NOT_SUPPORTED,
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            CUDA_ERROR_STREAM_CAPTURE_MERGE,
            CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
            CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
            CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
            CUDA_ERROR_CAPTURED_EVENT,
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
            CUDA_ERROR_TIMEOUT,
        ];
        let found = known.into_iter().find(|&known| known as u32 == error.status());
        Self(found.unwrap_or(CUDA_ERROR_UNKNOWN))
    }
}
