//! Reading device memory: the part that buffers, scratch and their sub-views share.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use once_cell::race::OnceBox;

use crate::allocator::{Held, record_stream};
use crate::backend::cuda::Cuda;
use crate::backend::{Backend, RawStream};
use crate::copy::Side;
use crate::error::Result;
use crate::order::{Home, Intent, Part, Tracking, Use};
use crate::residency::Residency;
use crate::stats::Allocation;
use crate::sync::unmodelled::Mutex;

/// Some of a device block's bytes.
pub(crate) struct Span<'a> {
    pub block: Held<'a>,
    pub address: u64,
    pub bytes: usize,
    pub anchors: Anchors,
}

/// What a launch needs to stay in place for as long as it borrows a span.
#[derive(Default)]
pub(crate) struct Anchors(pub ManuallyDrop<OnceBox<AnchorList>>);

type AnchorList = Mutex<Vec<Box<dyn Any + Send + Sync>>>;

/// By hand, so that a span with none costs no call.
impl Drop for Anchors {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.get().is_some() {
            drop(std::mem::take(&mut *self.0));
        }
    }
}

impl<'a> Span<'a> {
    #[inline]
    pub(crate) fn whole(block: Held<'a>) -> Self {
        Self {
            address: block.address() as u64,
            bytes: block.len(),
            block,
            anchors: Anchors::default(),
        }
    }

    #[inline]
    pub(crate) fn within(block: Held<'a>, address: u64, bytes: usize) -> Self {
        Self { block, address, bytes, anchors: Anchors::default() }
    }

    pub(crate) fn part(&self) -> Part {
        self.block.part(self.address as usize, self.bytes)
    }

    /// Work on these bytes.
    pub(crate) fn use_on<'t>(
        &self,
        stream: RawStream,
        intent: Intent,
        tracking: Tracking<'t>,
    ) -> Use<'t> {
        Use { stream, intent, part: self.part(), tracking }
    }

    pub(crate) fn home(&self) -> &Home {
        self.block.home().expect("device memory has a home stream")
    }

    pub(crate) fn stream<S: 'static>(&self) -> &Arc<S> {
        self.home().stream.downcast().expect("a pool takes only its backend's streams")
    }

    pub(super) fn side(&self, intent: Intent) -> Side<'_> {
        Side::in_block(&self.block, self.address as usize, self.bytes, intent)
    }

    /// Starts a write through `&mut`, which also ends any launch's borrow.
    pub(crate) fn write_intent(&mut self) -> Intent {
        self.anchors = Anchors::default();
        let is_exclusive = self.part() == Part::WHOLE && self.block.is_sole_owner();
        if is_exclusive { Intent::Exclusive } else { Intent::Write }
    }
}

/// Values in device memory, to read. A [`DeviceArray`](super::DeviceArray) derefs to one, and
/// [`slice`](Self::slice) makes one of a part.
///
/// Work on a view is ordered against work on the parts that overlap it, so it must stay inside the view.
///
/// A part of a view borrows the buffer, not the view:
///
/// ```
/// # use stratapool::prelude::*;
/// # let sim = Sim::new();
/// # let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim)?);
/// let values = pool.device(&stream).copy_of(&[1, 2, 3, 4])?;
/// let middle = values.slice(1..).slice(..2);
/// assert_eq!(middle.to_vec()?, [2, 3]);
/// # Ok::<(), Error>(())
/// ```
///
/// Where a function that takes `&DeviceView` is given a whole buffer, the parts that it makes share the
/// ownership of the memory, which is freed when the last of them and the buffer have dropped. Such a part
/// does not keep the buffer from being written. The pool refuses a copy of its own that would meet such a write.
pub struct DeviceView<'a, T, B = Cuda> {
    pub(crate) span: Span<'a>,
    pub(super) len: usize,
    kind: PhantomData<fn() -> (T, B)>,
}

impl<'a, T, B: Backend> DeviceView<'a, T, B> {
    #[inline]
    pub(super) fn new(span: Span<'a>, len: usize) -> Self {
        Self { span, len, kind: PhantomData }
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size of the values.
    pub fn num_bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// The first address. Work on the home stream may use it freely, outside a capture. For any
    /// other, see [`on`](Self::on) and [`record_stream`](Self::record_stream).
    #[inline]
    pub fn address(&self) -> u64 {
        self.span.address
    }

    /// Which device the values are on.
    pub fn residency(&self) -> Residency {
        self.span.block.residency()
    }

    /// The owner, tag and sizes of the whole block.
    pub fn allocation(&self) -> Allocation {
        self.span.block.describe()
    }

    /// The home stream: the one that the block was allocated on.
    pub fn stream(&self) -> &Arc<B::Stream> {
        self.span.stream()
    }

    /// A view of all the values.
    pub fn as_view(&self) -> DeviceView<'_, T, B> {
        let Span { block, address, bytes, .. } = &self.span;
        DeviceView::new(Span::within(Held::Lent(block), *address, *bytes), self.len)
    }

    /// A view of some of the values.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        self.try_slice(range).expect("the range is out of bounds")
    }

    /// A view of some of the values, unless the range is out of bounds.
    pub fn try_slice(&self, range: impl RangeBounds<usize>) -> Option<Self> {
        within(range, self.len).map(|range| self.part(range.start * size_of::<T>(), range.len()))
    }

    /// Views of the values before `mid`, and of the rest.
    ///
    /// # Panics
    ///
    /// If `mid` is beyond the end.
    pub fn split_at(&self, mid: usize) -> (Self, Self) {
        (self.slice(..mid), self.slice(mid..))
    }

    /// Views of the values before `mid` and of the rest, unless `mid` is beyond the end.
    pub fn try_split_at(&self, mid: usize) -> Option<(Self, Self)> {
        self.try_slice(..mid).zip(self.try_slice(mid..))
    }

    /// Views of `size` values each.
    ///
    /// # Panics
    ///
    /// If `size` is 0 or does not divide the length, as cudarc's does.
    pub fn chunks_exact(&self, size: usize) -> impl Iterator<Item = Self> + use<'a, T, B> {
        assert!(
            size > 0 && self.len.is_multiple_of(size),
            "{} values are not chunks of {size}",
            self.len
        );
        let all = self.slice(..);
        (0..self.len).step_by(size).map(move |start| all.slice(start..start + size))
    }

    /// The first bytes as `len` values of another type, if there are enough and they are aligned.
    ///
    /// # Safety
    ///
    /// The bytes are valid values of `S`.
    pub unsafe fn transmute<S>(&self, len: usize) -> Option<DeviceView<'a, S, B>> {
        let fits = len.checked_mul(size_of::<S>())? <= self.num_bytes();
        (fits && self.address().is_multiple_of(align_of::<S>() as u64)).then(|| self.part(0, len))
    }

    fn part<S>(&self, offset: usize, len: usize) -> DeviceView<'a, S, B> {
        let (address, bytes) = (self.span.address + offset as u64, len * size_of::<S>());
        DeviceView::new(Span::within(self.span.block.share(), address, bytes), len)
    }

    /// The values as an argument of work on `stream` that may read and write them. The work then runs
    /// after every earlier use, and before every later one, whether or not cudarc tracks events.
    ///
    /// On the home stream this records no event, which makes it the fastest way to launch. On
    /// another, the pool holds the stream, so a borrowed one must stay alive as long as the block.
    pub fn on<'s>(&'s self, stream: &'s Arc<B::Stream>) -> OnStream<'s, B> {
        OnStream { span: &self.span, stream, intent: Intent::Write }
    }

    /// Like [`on`](Self::on), for work that only reads. Readers on several streams run side by side.
    pub fn read_on<'s>(&'s self, stream: &'s Arc<B::Stream>) -> OnStream<'s, B> {
        OnStream { span: &self.span, stream, intent: Intent::Read }
    }

    /// Tells the pool that work on `stream` uses the block's address: see
    /// [`Block::record_stream`](crate::Block::record_stream).
    ///
    /// # Errors
    ///
    /// As for that method.
    pub fn record_stream(&self, stream: &Arc<B::Stream>) -> Result<()> {
        record_stream(&self.span.block, stream)
    }
}

/// The range, if it lies within `0..len`.
pub(super) fn within(range: impl RangeBounds<usize>, len: usize) -> Option<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(start) => start.checked_add(1)?,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.checked_add(1)?,
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    (start <= end && end <= len).then_some(start..end)
}

impl<T, B> fmt::Debug for DeviceView<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceView")
            .field("address", &format_args!("{:#x}", self.span.address))
            .field("len", &self.len)
            .finish()
    }
}

/// Device memory and the stream that is about to use it, from [`DeviceView::on`]. Pass it to a
/// launch's `.arg()`, or take its [`address`](Self::address).
#[must_use = "nothing is ordered until this is passed to `.arg()`, or its address is taken"]
pub struct OnStream<'a, B: Backend = Cuda> {
    pub(crate) span: &'a Span<'a>,
    pub(crate) stream: &'a Arc<B::Stream>,
    pub(crate) intent: Intent,
}

impl<B: Backend> OnStream<'_, B> {
    /// Orders the stream after the earlier uses, and gives the address for the work. Queue that before
    /// the buffer's next use.
    ///
    /// # Errors
    ///
    /// If the stream is another backend's, or the driver fails.
    pub fn address(self) -> Result<u64> {
        let stream = self.span.home().stream.driver.identify(&**self.stream)?;
        self.span.block.begin(self.span.use_on(
            stream,
            self.intent,
            Tracking::Lazy(self.stream),
        ))?;
        Ok(self.span.address)
    }
}

impl<B: Backend> fmt::Debug for OnStream<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnStream").finish_non_exhaustive()
    }
}
