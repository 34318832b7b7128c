//! The seam between the pool and a driver. Nothing above it calls one.
//!
//! The layers above are not generic: they see a backend as a [`Driver`], its memory as a
//! [`Source`], and its streams as [`AnyStream`]s.

mod calls;
pub(crate) mod cuda;
mod huge;
pub(crate) mod inspect;
mod rows;
pub(crate) mod sim;
mod source;
pub(crate) mod system;

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use calls::CallLog;
pub use calls::{Call, Calls};
pub(crate) use rows::{Rows, Shape};
pub(crate) use source::{Page, Segment, Source};

use crate::error::Result;
use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicBool;

/// What a [`Pool`](crate::Pool) runs on: [`Cuda`](crate::Cuda), or [`Sim`](crate::Sim) where there
/// is no GPU. The trait is sealed.
pub trait Backend: sealed::Backend + Clone + fmt::Debug + Send + Sync + 'static {
    /// The backend's streams, which the pool takes as `&Arc<Self::Stream>`.
    type Stream: sealed::Stream;

    /// The calls that pools have made through this backend and its clones.
    fn calls(&self) -> Calls {
        self.driver().log().snapshot()
    }
}

pub(crate) mod sealed {
    use super::*;

    pub trait Backend {
        fn driver(&self) -> Arc<dyn Driver>;
    }

    /// See [`AnyStream`], which is this trait for an `Arc` of unknown type.
    pub trait Stream: Sized + Send + Sync + 'static {
        fn key(this: &Arc<Self>) -> StreamKey;
        fn may_be_capturing(&self) -> bool;
        fn kind(&self) -> StreamKind;
        /// Whether the program could make a new `Arc` with this one's key.
        fn can_be_named_again(&self) -> bool;
    }
}

/// A stream of any backend, for [`Access::Gpu`](crate::Access::Gpu). It converts from a reference
/// to the stream's `Arc`.
#[derive(Clone, Copy)]
pub struct StreamToken<'s>(pub(crate) &'s dyn AnyStream);

impl<'s, S: sealed::Stream> From<&'s Arc<S>> for StreamToken<'s> {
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
pub type StreamKey = [u64; 2];

/// What holding a stream's `Arc` is worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    /// The stream lasts as long as the `Arc` does.
    Kept,
    /// Someone else may destroy the stream once the program has dropped its buffers.
    Borrowed,
    /// Only one thread can name the stream.
    PerThread,
}

/// An `Arc` of a backend's stream.
pub trait AnyStream: Any + Send + Sync {
    fn key(&self) -> StreamKey;
    /// The quick check. [`Driver::capture`] has the last word.
    fn may_be_capturing(&self) -> bool;
    /// Not quick.
    fn kind(&self) -> StreamKind;
    fn share(&self) -> Box<dyn AnyStream>;
    fn stream(&self) -> &dyn Any;
    /// Whether only `holds` references are left, and the program can make no more.
    fn is_abandoned(&self, holds: usize) -> bool;
}

impl<S: sealed::Stream> AnyStream for Arc<S> {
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
pub struct RawStream {
    pub context: usize,
    pub handle: usize,
    /// For the per-thread stream, whose it is. Otherwise 0.
    pub thread: u64,
}

impl RawStream {
    pub const LEGACY: usize = 1;
    pub const PER_THREAD: usize = 2;

    /// The stream that `handle` means on this thread.
    pub fn new(context: usize, handle: usize) -> Self {
        let thread = if handle == Self::PER_THREAD { crate::process::thread_id() } else { 0 };
        Self { context, handle, thread }
    }

    /// The context's legacy stream, which waits for every thread's per-thread stream.
    pub fn legacy(self) -> Self {
        Self::new(self.context, Self::LEGACY)
    }
}

/// Whether a stream's work runs, or is being recorded into a graph.
pub enum Capture {
    Off,
    On(Arc<Graph>),
    /// Any call on the stream would fail, or would break another stream's capture.
    Blocked,
}

/// A graph that is, or was, being captured.
pub struct Graph {
    pub id: u64,
    gone: AtomicBool,
}

impl Graph {
    pub fn new(id: u64) -> Arc<Self> {
        Arc::new(Self { id, gone: AtomicBool::new(false) })
    }

    /// Whether the graph and its executables are destroyed, and their last launch has finished.
    pub fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Acquire)
    }

    pub fn mark_gone(&self) {
        self.gone.store(true, Ordering::Release);
    }
}

/// An event. It goes back to its driver when the last clone drops.
pub type Fence = Arc<dyn Event>;

/// A mark in a stream, passed once the work queued before it has run.
pub trait Event: Any + Send + Sync {
    fn record(&self, stream: RawStream) -> Result<()>;
    fn has_passed(&self) -> Result<bool>;
    /// Makes the stream's later work wait for the mark. The host goes on.
    fn hold_back(&self, stream: RawStream) -> Result<()>;
    /// Blocks the host until the mark has passed.
    fn wait(&self) -> Result<()>;
    /// Says that the host is about to poll for the mark. Only a simulated stream needs telling.
    fn expedite(&self) {}
    /// Keeps the event from being reused, because it may have been recorded in a capture.
    fn discard(&self) {}
}

/// Times a section of one stream's work.
pub trait Stopwatch: Send + Sync {
    /// Ends the section after the work queued so far.
    fn stop(&mut self, stream: RawStream) -> Result<()>;
    /// How long the stream took to get to the section, and then through it. `None` if it has not, and
    /// the host is not to `wait`.
    fn read(&self, wait: bool) -> Result<Option<[Duration; 2]>>;
}

/// One device of a backend. No method changes the calling thread's context or breaks a capture.
pub trait Driver: Any + Send + Sync {
    fn ordinal(&self) -> usize;
    /// The [`RawStream::context`] of this device's own streams.
    fn context(&self) -> usize;
    fn log(&self) -> &CallLog;

    fn device_memory(self: Arc<Self>) -> Box<dyn Source>;
    fn pinned_memory(self: Arc<Self>) -> Box<dyn Source>;
    /// What checked mode needs for this device's memory. It may wait for the GPU.
    fn inspector(self: Arc<Self>) -> Result<Box<dyn inspect::Inspector>>;

    /// Names a stream of this backend, which may be another device's.
    fn identify(&self, stream: &dyn Any) -> Result<RawStream>;
    /// Drops what may be the last reference to a stream.
    fn let_go(&self, stream: Box<dyn AnyStream>);
    fn capture(&self, stream: RawStream) -> Result<Capture>;
    /// An event for streams of `context`. Until it is recorded it may stand for any earlier work.
    /// One that is `for_capture` is never reused, since querying it could break a capture.
    fn event(&self, context: usize, for_capture: bool) -> Result<Fence>;

    /// Queues zeroing.
    ///
    /// # Safety
    ///
    /// The range is device memory that the stream may write until the work has run.
    unsafe fn zero(&self, stream: RawStream, address: usize, len: usize) -> Result<()>;

    /// Queues a copy. Pageable memory is done with when this returns.
    ///
    /// # Safety
    ///
    /// The stream may read the one range and write the other until the work has run.
    unsafe fn copy(&self, stream: RawStream, to: usize, from: usize, len: usize) -> Result<()>;

    /// Queues zeroing of rows, and not of what lies between them.
    ///
    /// # Safety
    ///
    /// As for [`zero`](Self::zero), for each row.
    unsafe fn zero_rows(&self, stream: RawStream, to: Rows, shape: Shape) -> Result<()> {
        // SAFETY: the caller vouches for each row.
        let row = |y| unsafe { self.zero(stream, to.at(0, y).address, shape.width) };
        (0..shape.height).try_for_each(row)
    }

    /// Queues a copy of rows, and not of what lies between them.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), for each row.
    unsafe fn copy_rows(
        &self,
        stream: RawStream,
        to: Rows,
        from: Rows,
        shape: Shape,
    ) -> Result<()> {
        // SAFETY: the caller vouches for each row.
        let row = |(to, from)| unsafe { self.copy(stream, to, from, shape.width) };
        shape.pairs(to, from).try_for_each(row)
    }

    /// Begins a section after the work queued so far, on one of this device's own streams.
    fn stopwatch(&self, stream: RawStream) -> Result<Box<dyn Stopwatch>>;

    /// Blocks until the stream's work has run: the last resort, where a fence has failed.
    fn synchronize(&self, stream: RawStream) -> Result<()>;

    /// Whether copies treat this host address as pinned, whoever pinned it.
    fn is_pinned(&self, address: usize) -> bool;
}
