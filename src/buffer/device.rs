//! Device memory that may be written.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, RangeBounds};

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::{DeviceView, Span};
use crate::allocator::{Block, Held};
use crate::backend::Backend;
use crate::backend::cuda::Cuda;
use crate::copy::resize;
use crate::error::{Error, Result};
use crate::order::Intent;

/// Values in device memory that a pool gave out: a [`DeviceArray`] that may live as long as it likes.
/// It stands in for cudarc's `CudaSlice`.
pub type DeviceBuffer<T, B = Cuda> = DeviceArray<'static, T, B>;

/// Values in device memory, to read and write: a [`DeviceBuffer`], or scratch or a part of a buffer
/// that lives for `'a`. It derefs to the [`DeviceView`] that has the methods for reading.
///
/// It can be passed wherever cudarc takes a `DevicePtr`, a `DevicePtrMut` or a kernel's argument. The
/// pool orders its uses across streams. Dropping it waits for nothing.
///
/// ```
/// use stratapool::prelude::*;
///
/// let sim = Sim::new();
/// let (a, b) = (sim.new_stream(), sim.new_stream());
/// let pool = Pool::builder().build(sim)?;
///
/// let mut values = pool.device(&a).copy_of(&[1, 2, 0, 0])?;
/// let (front, mut back) = values.split_at_mut(2);
/// back.copy_from(&front, &b)?; // runs after the upload on `a`
/// drop((front, back));
/// assert_eq!(values.to_vec()?, [1, 2, 1, 2]);
/// # Ok::<(), Error>(())
/// ```
pub struct DeviceArray<'a, T, B = Cuda> {
    pub(crate) view: DeviceView<'a, T, B>,
    /// A part of a buffer can be written, so `T` must not vary.
    invariant: PhantomData<fn(T)>,
}

impl<'a, T, B: Backend> DeviceArray<'a, T, B> {
    #[inline]
    pub(crate) fn new(block: Held<'a>, len: usize) -> Self {
        Self::writing(DeviceView::new(Span::whole(block), len))
    }

    #[inline]
    fn writing(view: DeviceView<'a, T, B>) -> Self {
        Self { view, invariant: PhantomData }
    }

    /// A block of device memory as values. `Block::from` goes the other way.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the block is not on a device, [`Error::WrongContext`] if it is another
    /// backend's, or [`Error::Shape`] if it is not whole, aligned values. The block is then dropped.
    ///
    /// # Safety
    ///
    /// Each value is valid for `T`, or is written before it is read. If the block is a part of a buffer,
    /// what is written is valid for that buffer's type. Work that was given the block's bare address has
    /// finished, or the program orders it.
    pub unsafe fn from_block(block: Block<'a>) -> Result<Self>
    where
        T: DeviceRepr,
    {
        let (block, address, len) = block.into_values::<T>()?;
        let home = block.home().ok_or(Error::Unsupported("the block is not on a device"))?;
        home.stream.downcast::<B::Stream>().ok_or(Error::WrongContext)?;
        let span = Span::within(block, address as u64, len * size_of::<T>());
        Ok(Self::writing(DeviceView::new(span, len)))
    }

    /// Changes the length of a [growable](crate::DeviceAllocator::growable) buffer. Its address stays, and new
    /// values are zeroed on its home stream. It copies nothing, and does not wait for the GPU, unless the pool ran out
    /// of memory after a shrink and took pages on which work is still queued.
    ///
    /// The pages that a shrink frees are reused after the work that is queued on the buffer. They stay with
    /// the buffer while a graph that has used it exists.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] past the buffer's maximum, [`Error::OutOfMemory`], or the driver's failure.
    /// [`Error::Unsupported`] for any other buffer, for a part of one, or in a capture. The buffer is then as
    /// it was.
    pub fn resize(&mut self, len: usize) -> Result<()>
    where
        T: DeviceRepr + ValidAsZeroBits,
    {
        let overflow = Error::LengthOverflow { len, element_size: size_of::<T>() };
        let bytes = len.checked_mul(size_of::<T>()).ok_or(overflow)?;
        let span = &mut self.view.span;
        match (span.write_intent(), &mut span.block) {
            (Intent::Exclusive, Held::Owned(block)) => resize(block, bytes)?,
            _ => {
                return Err(Error::Unsupported(
                    "only the sole owner of a whole buffer can resize it",
                ));
            }
        }
        span.bytes = bytes;
        self.view.len = len;
        Ok(())
    }

    /// The values, only to read from now on.
    pub fn into_view(self) -> DeviceView<'a, T, B> {
        self.view
    }

    /// As [`DeviceView::slice`], but it borrows this array, as do the next five.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> DeviceView<'_, T, B> {
        self.as_view().slice(range)
    }

    /// As [`DeviceView::try_slice`].
    pub fn try_slice(&self, range: impl RangeBounds<usize>) -> Option<DeviceView<'_, T, B>> {
        self.as_view().try_slice(range)
    }

    /// As [`DeviceView::split_at`].
    pub fn split_at(&self, mid: usize) -> (DeviceView<'_, T, B>, DeviceView<'_, T, B>) {
        self.as_view().split_at(mid)
    }

    /// As [`DeviceView::try_split_at`].
    pub fn try_split_at(&self, mid: usize) -> Option<(DeviceView<'_, T, B>, DeviceView<'_, T, B>)> {
        self.as_view().try_split_at(mid)
    }

    /// As [`DeviceView::chunks_exact`].
    pub fn chunks_exact(&self, size: usize) -> impl Iterator<Item = DeviceView<'_, T, B>> {
        self.as_view().chunks_exact(size)
    }

    /// As [`DeviceView::transmute`].
    ///
    /// # Safety
    ///
    /// The bytes are valid values of `S`.
    pub unsafe fn transmute<S>(&self, len: usize) -> Option<DeviceView<'_, S, B>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.as_view().transmute(len) }
    }

    /// All the values, to write.
    pub fn as_view_mut(&mut self) -> DeviceArray<'_, T, B> {
        self.slice_mut(..)
    }

    /// Some of the values, to write.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> DeviceArray<'_, T, B> {
        DeviceArray::writing(self.slice(range))
    }

    /// Some of the values, to write, unless the range is out of bounds.
    pub fn try_slice_mut(
        &mut self,
        range: impl RangeBounds<usize>,
    ) -> Option<DeviceArray<'_, T, B>> {
        self.try_slice(range).map(DeviceArray::writing)
    }

    /// The values before `mid` and the rest, both to write. Two streams can work on them at once.
    ///
    /// # Panics
    ///
    /// If `mid` is beyond the end.
    pub fn split_at_mut(&mut self, mid: usize) -> (DeviceArray<'_, T, B>, DeviceArray<'_, T, B>) {
        let (front, back) = self.split_at(mid);
        (DeviceArray::writing(front), DeviceArray::writing(back))
    }

    /// The values before `mid` and the rest, both to write, unless `mid` is beyond the end.
    pub fn try_split_at_mut(
        &mut self,
        mid: usize,
    ) -> Option<(DeviceArray<'_, T, B>, DeviceArray<'_, T, B>)> {
        (mid <= self.len()).then(|| self.split_at_mut(mid))
    }

    /// Parts of `size` values each, to write. Call it on [`as_view_mut`](Self::as_view_mut) to keep the
    /// buffer. Otherwise the parts own the memory together, and the last to drop frees it.
    ///
    /// # Panics
    ///
    /// If `size` is 0 or does not divide the length.
    pub fn chunks_exact_mut(self, size: usize) -> impl Iterator<Item = Self> {
        self.view.chunks_exact(size).map(Self::writing)
    }

    /// The first bytes as `len` values of another type to write, if there are enough and they are
    /// aligned.
    ///
    /// # Safety
    ///
    /// The bytes are valid values of `S`, and what is written is valid for `T`.
    pub unsafe fn transmute_mut<S>(&mut self, len: usize) -> Option<DeviceArray<'_, S, B>> {
        // SAFETY: the caller's promise includes this call's.
        unsafe { self.transmute(len) }.map(DeviceArray::writing)
    }
}

/// The same bytes, with no type. The block remembers the work that is queued on them.
impl<'a, T, B> From<DeviceArray<'a, T, B>> for Block<'a> {
    fn from(array: DeviceArray<'a, T, B>) -> Self {
        let Span { block, address, bytes, .. } = array.view.span;
        Self::part_of(block, address as usize, bytes)
    }
}

impl<'a, T, B> Deref for DeviceArray<'a, T, B> {
    type Target = DeviceView<'a, T, B>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.view
    }
}

impl<T, B> fmt::Debug for DeviceArray<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceArray").field(&self.view).finish()
    }
}
