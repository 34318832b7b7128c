//! Device memory that may be written.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, RangeBounds};

use super::{DeviceView, Span};
use crate::allocator::Held;
use crate::backend::Backend;
use crate::backend::cuda::Cuda;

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
        DeviceArray::writing(self.view.slice(range))
    }

    /// Some of the values, to write, unless the range is out of bounds.
    pub fn try_slice_mut(
        &mut self,
        range: impl RangeBounds<usize>,
    ) -> Option<DeviceArray<'_, T, B>> {
        self.view.try_slice(range).map(DeviceArray::writing)
    }

    /// The values before `mid` and the rest, both to write.
    ///
    /// # Panics
    ///
    /// If `mid` is beyond the end.
    pub fn split_at_mut(&mut self, mid: usize) -> (DeviceArray<'_, T, B>, DeviceArray<'_, T, B>) {
        let (front, back) = self.view.split_at(mid);
        (DeviceArray::writing(front), DeviceArray::writing(back))
    }

    /// The first bytes as `len` values of another type to write, if there are enough and they are
    /// aligned.
    ///
    /// # Safety
    ///
    /// The bytes are valid values of `S`, and what is written is valid for `T`.
    pub unsafe fn transmute_mut<S>(&mut self, len: usize) -> Option<DeviceArray<'_, S, B>> {
        // SAFETY: the caller's promise includes this call's.
        unsafe { self.view.transmute(len) }.map(DeviceArray::writing)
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
