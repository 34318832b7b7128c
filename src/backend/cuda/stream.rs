//! What a stream's handle says about it.

use super::api::{Api, Handle};
use crate::backend::{RawStream, StreamKind};

/// 0 and 1 both name the legacy stream.
#[inline]
pub(crate) fn raw_handle(handle: Handle) -> Handle {
    handle.max(RawStream::LEGACY)
}

/// The quick check for a capture. The caller keeps the stream alive.
#[inline]
pub(crate) fn may_be_capturing(handle: Handle) -> bool {
    let mut status = 0;
    // SAFETY: the stream is alive. A failure, as for want of a context, is for the slow path.
    let check = |api: &Api| unsafe { api.cuStreamIsCapturing(handle, &mut status) }.is_err();
    handle > RawStream::LEGACY && (Api::loaded().is_none_or(check) || status != 0)
}

/// What it is worth to hold a handle without owning it.
pub(crate) fn kind_of(handle: Handle) -> StreamKind {
    match raw_handle(handle) {
        RawStream::LEGACY => StreamKind::Kept,
        RawStream::PER_THREAD => StreamKind::PerThread,
        _ => StreamKind::Borrowed,
    }
}
