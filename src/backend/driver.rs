//! What the pool needs of a device: memory, events, captures, copies and fills.

use std::any::Any;
use std::sync::{Arc, RwLockReadGuard};
use std::time::Duration;

use super::inspect::Inspector;
use super::{AnyStream, CallLog, RawStream, Rows, Shape, is_polling};
use crate::error::{Error, Result};
use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicBool;

/// Whether a stream's work runs, or is being recorded into a graph.
pub(crate) enum Capture {
    Off,
    On(Arc<Graph>),
    /// Any call on the stream would fail, or would break another stream's capture.
    Blocked,
}

/// A graph that is, or was, being captured.
pub(crate) struct Graph {
    pub id: u64,
    going: AtomicBool,
    gone: AtomicBool,
}

impl Graph {
    pub fn new(id: u64) -> Arc<Self> {
        Arc::new(Self { id, going: false.into(), gone: false.into() })
    }

    /// Whether the graph and its executables are destroyed, and their last launch has finished.
    pub fn is_gone(&self) -> bool {
        if self.going.load(Ordering::Acquire) && is_polling() {
            self.mark_gone();
        }
        self.gone.load(Ordering::Acquire)
    }

    /// The graph is gone for whoever polls. A simulated driver has no thread to say so later.
    pub fn mark_going(&self) {
        self.going.store(true, Ordering::Release);
    }

    pub fn mark_gone(&self) {
        self.gone.store(true, Ordering::Release);
    }
}

/// An event. It goes back to its driver when the last clone drops.
pub(crate) type Fence = Arc<dyn Event>;

/// A mark in a stream, passed once the work queued before it has run.
pub(crate) trait Event: Any + Send + Sync {
    fn record(&self, stream: RawStream) -> Result<()>;
    fn has_passed(&self) -> Result<bool>;
    /// Makes the stream's later work wait for the mark. The host goes on.
    fn hold_back(&self, stream: RawStream) -> Result<()>;
    /// Blocks the host until the mark has passed.
    fn wait(&self) -> Result<()>;
    /// Keeps the event from being reused, because it may have been recorded in a capture.
    fn discard(&self) {}
}

/// Times a section of one stream's work.
pub(crate) trait Stopwatch: Send + Sync {
    /// Ends the section after the work queued so far.
    fn stop(&mut self, stream: RawStream) -> Result<()>;
    /// How long the stream took to get to the section, and then through it. `None` if it has not, and
    /// the host is not to `wait`.
    fn read(&self, wait: bool) -> Result<Option<[Duration; 2]>>;
}

/// One device of a backend. No method changes the calling thread's context or breaks a capture.
pub(crate) trait Driver: Any + Send + Sync {
    fn ordinal(&self) -> usize;
    /// The [`RawStream::context`] of this device's own streams.
    fn context(&self) -> usize;
    fn log(&self) -> &CallLog;

    fn device_memory(self: Arc<Self>) -> Box<dyn Source>;
    fn pinned_memory(self: Arc<Self>) -> Box<dyn Source>;
    /// Host pages that devices can use, and the CPU cannot.
    fn overflow_memory(self: Arc<Self>) -> Box<dyn Source>;
    /// What checked mode needs for this device's memory. It may wait for the GPU.
    fn inspector(self: Arc<Self>) -> Result<Box<dyn Inspector>>;

    /// A new stream that waits for no other, for work of the pool's own.
    fn side_stream(&self) -> Result<Box<dyn AnyStream>>;
    /// Names a stream of this backend, which may be another device's.
    fn identify(&self, stream: &dyn Any) -> Result<RawStream>;
    /// A number that no other stream ever has, if the driver has those. The stream is not capturing.
    fn stream_id(&self, _: RawStream) -> Option<u64> {
        None
    }
    /// Drops what may be the last reference to a stream.
    fn let_go(&self, stream: Box<dyn AnyStream>);
    /// The caller named the stream. The driver can crash if a capture there ends during this call.
    fn capture(&self, stream: RawStream) -> Result<Capture>;
    /// Whether the answer would be [`Capture::Off`]. This alone is safe on any stream at any time.
    fn is_running(&self, stream: RawStream) -> Result<bool>;
    /// No capture that the pool is told of begins or ends until the guard drops.
    fn freeze_captures(&self) -> Option<RwLockReadGuard<'static, usize>> {
        None
    }
    /// Whether it is told of them all, so that a fence on the whole context can break none.
    fn sees_all_captures(&self) -> bool {
        false
    }
    /// Fails, as unsupported for this reason, unless the stream's work runs.
    fn check_running(&self, stream: RawStream, otherwise: &'static str) -> Result<()> {
        self.is_running(stream)?.then_some(()).ok_or(Error::Unsupported(otherwise))
    }
    /// A fence after the work of all the context's streams. It would break a capture, so there is none
    /// while one is known to be under way.
    fn fence_context(&self, context: usize) -> Result<Option<Fence>>;
    /// The same as `cuMemFree` gets it: that breaks no capture, but blocks until the work has run.
    fn drain(&self, context: usize) -> Result<Fence>;
    /// Blocks until every context that has used this device's memory has run its queued work. It breaks no
    /// capture.
    fn wait_for_all(&self) -> Result<()>;
    /// An event for streams of `context`. Until it is recorded it may stand for any earlier work.
    /// One that is `for_capture` is never reused, since querying it could break a capture.
    fn event(&self, context: usize, for_capture: bool) -> Result<Fence>;

    /// Queues zeroing.
    ///
    /// # Safety
    ///
    /// The range is device memory that the stream may write until the work has run.
    unsafe fn zero(&self, stream: RawStream, address: usize, len: usize) -> Result<()>;

    /// Zeroes device memory apart from the program's streams, and waits for that.
    ///
    /// # Safety
    ///
    /// No other work can touch the range.
    unsafe fn zero_now(&self, address: usize, len: usize) -> Result<()>;

    /// Queues a copy between the memory of two contexts, whose devices need not be peers. Each side is
    /// an address and its context.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy).
    unsafe fn copy_across(
        &self,
        stream: RawStream,
        to: (usize, usize),
        from: (usize, usize),
        len: usize,
    ) -> Result<()>;

    /// Queues a copy. A source that is not [pinned](Self::is_pinned) has been read when this returns.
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
        // SAFETY: as above.
        let at_once = unsafe { self.zero_2d(stream, to, shape) };
        at_once.unwrap_or_else(|| (0..shape.height).try_for_each(row))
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
        // SAFETY: as above.
        let at_once = unsafe { self.copy_2d(stream, to, from, shape) };
        at_once.unwrap_or_else(|| shape.pairs(to, from).try_for_each(row))
    }

    /// [`zero_rows`](Self::zero_rows) in one call, or `None` if these rows must go one by one.
    unsafe fn zero_2d(&self, _: RawStream, _to: Rows, _: Shape) -> Option<Result<()>> {
        None
    }

    /// [`copy_rows`](Self::copy_rows) in one call, or `None` if these rows must go one by one.
    unsafe fn copy_2d(&self, _: RawStream, _to: Rows, _: Rows, _: Shape) -> Option<Result<()>> {
        None
    }

    /// Begins a section after the work queued so far, on one of this device's own streams.
    fn stopwatch(&self, stream: RawStream) -> Result<Box<dyn Stopwatch>>;

    /// Blocks until the stream's work has run: the last resort, where a fence has failed.
    fn synchronize(&self, stream: RawStream) -> Result<()>;

    /// Whether copies treat this host address as pinned, whoever pinned it.
    fn is_pinned(&self, address: usize) -> bool;
}

/// A page of physical memory, which has no address until it is mapped.
#[derive(Debug)]
pub(crate) struct Page(pub u64);

/// The kinds of memory that come with an address of their own, and go back only whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Segment {
    Plain,
    WriteCombined,
    /// Pinned memory by the quick route: huge pages of the system's, registered with the driver.
    Huge,
}

/// One kind of memory: a device's, pinned, or pageable. Calls may be slow, and come one at a time.
pub(crate) trait Source: Send + Sync {
    /// No request above this can ever succeed.
    fn capacity(&self) -> usize;
    /// Sources with the same number draw on the same memory.
    fn origin(&self) -> usize;
    /// How much memory is left, if that is known to be less than `bytes`.
    fn shortage(&self, _bytes: usize) -> Option<usize> {
        None
    }
    /// Whether this address is known to be in one of its segments or reserved ranges.
    fn holds(&self, _address: usize) -> bool {
        false
    }
    /// How much address space to reserve at first.
    fn address_budget(&self) -> usize;
    /// Whether pages of this size can be mapped here. The error says why not.
    fn check_paging(&self, page_size: usize) -> Result<()>;

    fn reserve_addresses(&self, len: usize, align: usize) -> Result<usize>;
    fn free_addresses(&self, start: usize, len: usize) -> Result<()>;
    fn create_page(&self, size: usize) -> Result<Page>;
    fn release_page(&self, page: Page) -> Result<()>;
    /// Maps a page, which may be mapped elsewhere too. It is of no use until it is opened.
    fn map(&self, address: usize, size: usize, page: &Page) -> Result<()>;
    /// Lets this device, and every peer, use a run of mapped pages.
    fn open(&self, start: usize, len: usize) -> Result<()>;
    /// Does not wait for queued work.
    fn unmap(&self, address: usize, size: usize) -> Result<()>;

    /// A segment's address and length are multiples of this.
    fn segment_unit(&self) -> usize {
        1
    }
    /// How many bytes the calls for segments have left with the driver for good, since this was last asked.
    fn take_lost_bytes(&self) -> usize {
        0
    }
    fn allocate_segment(&self, len: usize, kind: Segment) -> Result<usize>;
    fn free_segment(&self, start: usize, len: usize, kind: Segment) -> Result<()>;

    /// Lets another device use the pages that are opened from now on, or else every segment.
    fn add_peer(&self, _peer: &dyn Driver, _paged: bool) -> Result<()> {
        Ok(())
    }
    /// Takes that back for the pages, after the driver has refused a grant.
    fn remove_peer(&self, _peer: &dyn Driver) {}
}
