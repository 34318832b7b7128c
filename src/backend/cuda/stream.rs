//! What a stream's handle says about it, and a stream that is no more than its handle.

use std::sync::Arc;

use super::api::{Api, Handle};
use super::context::Context;
use crate::backend::{RawStream, StreamKey, StreamKind, sealed};
use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicBool;

/// A stream that the program owns, and names to the pool by its handle, which is not 0.
pub(crate) struct BareStream {
    pub context: Arc<Context>,
    pub handle: Handle,
    pub kind: StreamKind,
    /// Whether the program has destroyed the stream, as far as it knows, and left that to the last `Arc`.
    is_ours: AtomicBool,
}

impl BareStream {
    pub(crate) fn new(context: &Arc<Context>, handle: Handle, kind: StreamKind) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), handle, kind, is_ours: false.into() })
    }

    pub(crate) fn destroy_on_drop(&self) {
        self.is_ours.store(true, Ordering::Relaxed);
    }
}

impl Drop for BareStream {
    fn drop(&mut self) {
        if *self.is_ours.get_mut()
            && !self.context.was_reset()
            && let Ok(_entered) = self.context.enter()
        {
            // SAFETY: nobody else has the handle. The driver lets the stream's work finish.
            _ = unsafe { self.context.api.cuStreamDestroy_v2(self.handle) };
        }
    }
}

impl sealed::Stream for BareStream {
    fn key(this: &Arc<Self>) -> StreamKey {
        [Arc::as_ptr(this) as u64, RawStream::new(this.context.handle, this.handle).thread_bits()]
    }

    fn may_be_capturing(&self) -> bool {
        may_be_capturing(self.handle)
    }

    fn kind(&self) -> StreamKind {
        self.kind
    }
}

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
