//! Copies and fills of pitched rows.

use std::sync::Arc;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::{PinnedArray, PitchedArray, PitchedView};
use crate::backend::{Backend, Shape};
use crate::copy::{Queue, Side};
use crate::error::{Error, Result};
use crate::order::Intent;

impl<T: DeviceRepr, B: Backend> PitchedArray<'_, T, B> {
    /// Queues zeroing on `stream`.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn fill_zeros(&mut self, stream: &Arc<B::Stream>) -> Result<()>
    where
        T: ValidAsZeroBits,
    {
        let intent = self.write_intent();
        // SAFETY: the shape is the array's own, and the array is borrowed exclusively.
        unsafe { Queue::new(&self.bytes.span.block, stream)?.zero(self.side(intent), self.shape()) }
    }

    /// As [`DeviceArray::upload`](super::DeviceArray::upload), from rows that start `stride` **values**
    /// apart. The last needs no padding, and anything after it is ignored.
    ///
    /// # Errors
    ///
    /// [`Error::Shape`] if the rows would overlap or do not fit, or the driver's failure.
    pub fn upload(
        &mut self,
        from: &PinnedArray<T, B>,
        stride: usize,
        stream: &Arc<B::Stream>,
    ) -> Result<()> {
        let from = from.side(Intent::Read).pitch(self.host_pitch(from.len(), stride)?);
        let intent = self.write_intent();
        // SAFETY: the source has the rows, and the destination is borrowed exclusively.
        unsafe { self.copy(self.side(intent), from, stream) }
    }

    /// Queues a copy from device memory on `stream`. The pitches may differ.
    ///
    /// # Errors
    ///
    /// [`Error::Shape`] if the widths or heights differ, or the driver's failure.
    pub fn copy_from(&mut self, from: &PitchedView<T, B>, stream: &Arc<B::Stream>) -> Result<()> {
        let size = |view: &PitchedView<T, B>| (view.width(), view.height());
        if size(from) != size(self) {
            let text = |(width, height)| format!("{width}x{height}");
            let (from, to) = (text(size(from)), text(size(self)));
            return Err(Error::Shape(
                format!("the source is {from} and the destination {to}").into(),
            ));
        }
        let intent = self.write_intent();
        // SAFETY: the shapes are equal, and the destination is borrowed exclusively.
        unsafe { self.copy(self.side(intent), from.side(Intent::Read), stream) }
    }

    /// As [`DeviceArray::copy_from_slice`](super::DeviceArray::copy_from_slice), from rows that start
    /// `stride` **values** apart.
    ///
    /// # Errors
    ///
    /// As for [`upload`](Self::upload). [`Error::Unsupported`] in a capture.
    pub fn copy_from_slice(
        &mut self,
        from: &[T],
        stride: usize,
        stream: &Arc<B::Stream>,
    ) -> Result<()> {
        let pitch = self.host_pitch(from.len(), stride)?;
        let from = Side::slice(from.as_ptr().expose_provenance()).pitch(pitch);
        let intent = self.write_intent();
        // SAFETY: the source has the rows, and the destination is borrowed exclusively.
        unsafe { self.copy(self.side(intent), from, stream) }
    }

    fn write_intent(&mut self) -> Intent {
        self.view.bytes.view.span.write_intent()
    }
}

impl<T: DeviceRepr, B: Backend> PitchedView<'_, T, B> {
    /// As [`DeviceView::download`](super::DeviceView::download), into rows that start `stride`
    /// **values** apart. What lies between and after them is left as it is.
    ///
    /// # Errors
    ///
    /// As for [`PitchedArray::upload`].
    pub fn download(
        &self,
        to: &mut PinnedArray<T, B>,
        stride: usize,
        stream: &Arc<B::Stream>,
    ) -> Result<()> {
        let to = to.side(to.write_intent()).pitch(self.host_pitch(to.len(), stride)?);
        // SAFETY: the destination has the rows, and is borrowed exclusively.
        unsafe { self.copy(to, self.side(Intent::Read), stream) }
    }

    /// As [`DeviceView::copy_to_slice`](super::DeviceView::copy_to_slice), into rows that start
    /// `stride` **values** apart. What lies between and after them is left as it is.
    ///
    /// # Errors
    ///
    /// As for [`PitchedArray::copy_from_slice`].
    pub fn copy_to_slice(
        &self,
        to: &mut [T],
        stride: usize,
        stream: &Arc<B::Stream>,
    ) -> Result<()> {
        let pitch = self.host_pitch(to.len(), stride)?;
        let to = Side::slice(to.as_mut_ptr().expose_provenance()).pitch(pitch);
        // SAFETY: the destination has the rows, and is borrowed exclusively.
        unsafe { self.copy(to, self.side(Intent::Read), stream) }
    }

    /// The rows with no padding, once the work that writes them has run. The copy is on the home
    /// stream.
    ///
    /// # Errors
    ///
    /// As for [`PitchedArray::copy_from_slice`].
    pub fn to_vec(&self) -> Result<Vec<T>> {
        // Only values with no size can be this many.
        let too_many = Error::LengthOverflow { len: self.height(), element_size: self.width() };
        let len = self.width().checked_mul(self.height()).ok_or(too_many)?;
        let mut values = Vec::<T>::with_capacity(len);
        let to = Side::slice(values.as_mut_ptr().expose_provenance()).pitch(self.shape().width);
        // SAFETY: the vector is ours and has room for the values, and the copy writes them all.
        unsafe {
            self.copy(to, self.side(Intent::Read), self.stream())?;
            values.set_len(len);
        }
        Ok(values)
    }

    fn shape(&self) -> Shape {
        Shape { width: self.width() * size_of::<T>(), height: self.height() }
    }

    fn side(&self, intent: Intent) -> Side<'_> {
        self.bytes.span.side(intent).pitch(self.pitch())
    }

    /// The pitch of rows like this view's in `len` values, if they fit.
    fn host_pitch(&self, len: usize, stride: usize) -> Result<usize> {
        let (width, height) = (self.width(), self.height());
        let needed = match (width, height) {
            (0, _) | (_, 0) => Some(0),
            _ => (height - 1).checked_mul(stride).and_then(|above| above.checked_add(width)),
        };
        let fault = if stride < width {
            format!("rows of {width} values cannot start {stride} apart")
        } else if needed.is_none_or(|needed| needed > len) {
            format!("{height} rows of {width} values, {stride} apart, do not fit in {len}")
        } else {
            // With a second row, the stride is less than `len`. With none, the pitch is not used.
            return Ok(stride.min(len) * size_of::<T>());
        };
        Err(Error::Shape(fault.into()))
    }

    /// # Safety
    ///
    /// One side is this view, the other has rows like it, and the destination is borrowed exclusively.
    unsafe fn copy(&self, to: Side, from: Side, stream: &Arc<B::Stream>) -> Result<()> {
        // SAFETY: the caller's promises include this call's.
        unsafe { Queue::new(&self.bytes.span.block, stream)?.copy(to, from, self.shape()) }
    }
}
