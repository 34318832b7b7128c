//! A stream of any backend, as the program holds it and as the driver names it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::thread::ThreadId;

/// A stream of any backend, for [`Access::Gpu`](crate::Access::Gpu). It converts from a reference
/// to the stream's `Arc`.
#[derive(Clone, Copy)]
pub struct StreamToken<'s>(pub(crate) &'s dyn AnyStream);

impl<'s, S: Stream> From<&'s Arc<S>> for StreamToken<'s> {
    #[inline]
    fn from(stream: &'s Arc<S>) -> Self {
        Self(stream)
    }
}

impl fmt::Debug for StreamToken<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamToken").finish_non_exhaustive()
    }
}

/// Identifies a stream for as long as the pool holds its `Arc`. A handle alone would not: drivers
/// reuse them, and the per-thread stream has the same one on every thread.
pub(crate) type StreamKey = [u64; 2];

/// What holding a stream's `Arc` is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamKind {
    /// The stream lasts as long as the `Arc` does.
    Kept,
    /// Someone else may destroy the stream once the program has dropped its buffers.
    Borrowed,
    /// Only one thread can name the stream.
    PerThread,
    /// It is PyTorch's or CuPy's. They give a freed block only to its own stream, so their programs may
    /// still be using it on any other, unrecorded. Only a fence on the whole context covers that.
    Framework,
}

/// See [`AnyStream`], which is this trait for an `Arc` of unknown type.
pub(crate) trait Stream: Sized + Send + Sync + 'static {
    fn key(this: &Arc<Self>) -> StreamKey;
    fn may_be_capturing(&self) -> bool;
    fn kind(&self) -> StreamKind;
    /// Whether the program could make a new `Arc` with this one's key.
    fn can_be_named_again(&self) -> bool {
        false
    }
}

/// An `Arc` of a backend's stream.
pub(crate) trait AnyStream: Any + Send + Sync {
    fn key(&self) -> StreamKey;
    /// The quick check. [`Driver::capture`](crate::backend::Driver::capture) has the last word.
    fn may_be_capturing(&self) -> bool;
    /// Not quick.
    fn kind(&self) -> StreamKind;
    fn share(&self) -> Box<dyn AnyStream>;
    fn stream(&self) -> &dyn Any;
    /// Whether only `holds` references are left, and the program can make no more.
    fn is_abandoned(&self, holds: usize) -> bool;
}

impl<S: Stream> AnyStream for Arc<S> {
    #[inline]
    fn key(&self) -> StreamKey {
        S::key(self)
    }

    #[inline]
    fn may_be_capturing(&self) -> bool {
        S::may_be_capturing(self)
    }

    fn kind(&self) -> StreamKind {
        S::kind(self)
    }

    fn share(&self) -> Box<dyn AnyStream> {
        Box::new(self.clone())
    }

    fn stream(&self) -> &dyn Any {
        &**self
    }

    fn is_abandoned(&self, holds: usize) -> bool {
        Arc::strong_count(self) <= holds && !self.can_be_named_again()
    }
}

/// A stream as the driver names it. It keeps nothing alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawStream {
    pub context: usize,
    pub handle: usize,
    /// For the per-thread stream, whose it is.
    pub thread: Option<ThreadId>,
}

impl RawStream {
    pub const LEGACY: usize = 1;
    pub const PER_THREAD: usize = 2;

    /// The stream that `handle` means on this thread.
    pub fn new(context: usize, handle: usize) -> Self {
        let thread = (handle == Self::PER_THREAD).then(ThreadId::current);
        Self { context, handle, thread }
    }

    /// Tells the per-thread streams apart. It is 0 for any other stream.
    #[inline]
    pub fn thread_bits(self) -> u64 {
        self.thread.map_or(0, ThreadId::bits)
    }

    /// The context's legacy stream, which waits for every thread's per-thread stream.
    pub fn legacy(self) -> Self {
        Self::new(self.context, Self::LEGACY)
    }
}
