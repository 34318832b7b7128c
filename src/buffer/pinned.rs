//! A buffer of pinned memory, and its parts.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

use cudarc::driver::DeviceRepr;

use super::view::within;
use super::{PinnedRead, PinnedWrite, Values};
use crate::allocator::{Block, Held, record_stream};
use crate::backend::Backend;
use crate::backend::cuda::Cuda;
use crate::copy::{Side, passed};
use crate::error::{Error, Result};
use crate::order::{Intent, Part};
use crate::residency::Residency;
use crate::stats::Allocation;

/// Values in pinned memory that a pool gave out: a [`PinnedArray`] that may live as long as it likes.
pub type PinnedBuffer<T, B = Cuda> = PinnedArray<'static, T, B>;

/// Values in pinned memory: a [`PinnedBuffer`], or staging scratch or a part of a buffer that lives for `'a`.
///
/// Transfers run behind the program's back, so it has no `Deref`: [`read`](Self::read) and
/// [`write`](Self::write) wait for them. Dropping it waits for nothing, and the memory is reused only
/// once they have finished.
///
/// It can be passed wherever cudarc takes a `HostSlice`, and so can its guards. **Do not pass cudarc
/// a bare slice of it**, such as `&guard[..]`. cudarc takes that for pageable memory, and nobody
/// would know of the copy. Nor does the pool see a graph's launch: wait for that before `read` or
/// `write`. [Checked mode](crate::Builder::checked) reports a write that meets a read guard.
///
/// Transfers of one part do not hold up the use of another:
///
/// ```
/// use stratapool::prelude::*;
///
/// let sim = Sim::new();
/// let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim)?);
/// let mut staging = pool.pinned().copy_of(&[1, 2, 0, 0])?;
/// let mut input = pool.device(&stream).zeros(2)?;
///
/// input.upload(&staging.slice(..2), &stream)?;
/// staging.slice_mut(2..).write()?.fill(3); // does not wait for the upload
/// assert_eq!(input.to_vec()?, [1, 2]);
/// # Ok::<(), Error>(())
/// ```
pub struct PinnedArray<'a, T, B = Cuda> {
    pub(crate) block: Held<'a>,
    address: usize,
    len: usize,
    kind: PhantomData<Kind<T, B>>,
}

/// An array owns its values. A part of a buffer can be written, so `T` must not vary.
type Kind<T, B> = (T, fn(T) -> B);

impl<'a, T, B: Backend> PinnedArray<'a, T, B> {
    #[inline]
    pub(crate) fn new(block: Held<'a>, len: usize) -> Self {
        Self { address: block.address(), block, len, kind: PhantomData }
    }

    /// A block of host memory as values. `Block::from` goes the other way.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the block is on a device or is CPU scratch, or [`Error::Shape`] if it is
    /// not whole, aligned values. The block is then dropped.
    ///
    /// # Safety
    ///
    /// As for [`DeviceArray::from_block`](super::DeviceArray::from_block).
    pub unsafe fn from_block(block: Block<'a>) -> Result<Self>
    where
        T: DeviceRepr,
    {
        match block.into_values::<T>()? {
            (block, ..) if block.home().is_some() => {
                Err(Error::Unsupported("the block is on a device"))
            }
            (block, address, len) => Ok(Self { block, address, len, kind: PhantomData }),
        }
    }

    #[inline]
    pub(crate) fn values(&self) -> Values<T> {
        Values::new(self.address, self.len)
    }

    #[inline]
    pub(crate) fn part(&self) -> Part {
        self.values().part_of(&self.block)
    }

    /// What a write through `&mut` is. Unlike a device block, a pinned one is never shared, so whoever
    /// may write all of it is its only borrower.
    #[inline]
    pub(crate) fn write_intent(&self) -> Intent {
        if self.part() == Part::WHOLE { Intent::Exclusive } else { Intent::Write }
    }

    pub(super) fn side(&self, intent: Intent) -> Side<'_> {
        Side::in_block(&self.block, self.address, self.num_bytes(), intent)
    }

    /// Waits for the transfers into the buffer, and gives its values.
    ///
    /// # Errors
    ///
    /// If the driver cannot say that they have finished.
    #[inline]
    pub fn read(&self) -> Result<PinnedRead<'_, T>> {
        self.block.wait_for_host(Intent::Read, self.part())?;
        Ok(PinnedRead::new(&self.block, self.values()))
    }

    /// Whether the transfers into the buffer have finished. It does not wait for them.
    ///
    /// # Errors
    ///
    /// If the driver cannot say.
    pub fn is_ready(&self) -> Result<bool> {
        self.block.uses_so_far()?.map_or(Ok(true), |uses| uses.is_readable(self.part()))
    }

    /// The values, if the buffer [is ready](Self::is_ready).
    ///
    /// # Errors
    ///
    /// If the driver cannot say.
    pub fn try_read(&self) -> Result<Option<PinnedRead<'_, T>>> {
        Ok(self.is_ready()?.then(|| PinnedRead::new(&self.block, self.values())))
    }

    /// [`read`](Self::read) for a task. It works with any executor.
    ///
    /// # Errors
    ///
    /// As for `read`.
    pub async fn read_async(&self) -> Result<PinnedRead<'_, T>> {
        if let Some(uses) = self.block.uses_so_far()? {
            for fence in uses.host_fences(Intent::Read, self.part()) {
                passed(fence?).await?;
            }
        }
        Ok(PinnedRead::new(&self.block, self.values()))
    }

    /// Waits for the transfers into and out of the buffer, and gives its values to change.
    ///
    /// # Errors
    ///
    /// If the driver cannot say that they have finished.
    #[inline]
    pub fn write(&mut self) -> Result<PinnedWrite<'_, T>> {
        self.block.wait_for_host(self.write_intent(), self.part())?;
        Ok(PinnedWrite::new(&self.block, self.values(), self.write_intent()))
    }

    /// Some of the values, to read or upload.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> PinnedView<'_, T, B> {
        PinnedView(self.narrow(Held::Lent(&self.block), range), PhantomData)
    }

    /// Some of the values, to write or download into.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> PinnedArray<'_, T, B> {
        self.narrow(Held::Lent(&self.block), range)
    }

    /// The values before `mid` and the rest. Each part waits only for its own transfers.
    ///
    /// # Panics
    ///
    /// If `mid` is beyond the end.
    pub fn split_at_mut(&mut self, mid: usize) -> (PinnedArray<'_, T, B>, PinnedArray<'_, T, B>) {
        let block = &*self.block;
        (self.narrow(Held::Lent(block), ..mid), self.narrow(Held::Lent(block), mid..))
    }

    fn narrow<'b>(&self, block: Held<'b>, range: impl RangeBounds<usize>) -> PinnedArray<'b, T, B> {
        let range = within(range, self.len).expect("the range is out of bounds");
        let address = self.address + range.start * size_of::<T>();
        PinnedArray { block, address, len: range.len(), kind: PhantomData }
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

    /// The first address. The pool sees no work that is given it: see
    /// [`record_stream`](Self::record_stream).
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// [`Residency::Pinned`], unless the request [allowed](crate::PinnedAllocator::or_pageable)
    /// pageable memory and got it.
    pub fn residency(&self) -> Residency {
        self.block.residency()
    }

    /// The owner, tag and sizes of the whole block.
    pub fn allocation(&self) -> Allocation {
        self.block.describe()
    }

    /// Tells the pool that work on `stream` uses the buffer's address: see
    /// [`Block::record_stream`](crate::Block::record_stream). From now on [`read`](Self::read) and
    /// [`write`](Self::write) wait for all that is queued there.
    ///
    /// # Errors
    ///
    /// As for that method.
    pub fn record_stream(&self, stream: &Arc<B::Stream>) -> Result<()> {
        record_stream(&self.block, stream)
    }
}

impl<T, B> fmt::Debug for PinnedArray<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let residency = self.block.residency();
        f.debug_struct("PinnedArray")
            .field("len", &self.len)
            .field("residency", &residency)
            .finish()
    }
}

/// The same bytes, with no type. Transfers may still be running: call [`PinnedArray::write`] first if the
/// CPU is to use the block.
impl<'a, T, B> From<PinnedArray<'a, T, B>> for Block<'a> {
    fn from(array: PinnedArray<'a, T, B>) -> Self {
        Self::part_of(array.block, array.address, array.len * size_of::<T>())
    }
}

/// Values in pinned memory that are only read, from [`PinnedArray::slice`]. It derefs to a
/// [`PinnedArray`], so it can be passed wherever a reference to one is taken.
pub struct PinnedView<'a, T, B = Cuda>(PinnedArray<'a, T, B>, PhantomData<&'a T>);

impl<T, B: Backend> PinnedView<'_, T, B> {
    /// Some of the values, for as long as the buffer is borrowed.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self(self.narrow(self.block.share(), range), PhantomData)
    }
}

impl<'a, T, B> Deref for PinnedView<'a, T, B> {
    type Target = PinnedArray<'a, T, B>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T, B> fmt::Debug for PinnedView<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PinnedView").field(&self.0).finish()
    }
}
