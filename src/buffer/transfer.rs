//! Copies and fills that the pool queues itself, on any backend.

use std::sync::Arc;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::{DeviceArray, DeviceView, PinnedArray};
use crate::backend::{Backend, Shape};
use crate::copy::{Queue, Side};
use crate::error::{Error, Result};
use crate::order::Intent;

impl<T: DeviceRepr, B: Backend> DeviceArray<'_, T, B> {
    /// Queues zeroing on `stream`.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn fill_zeros(&mut self, stream: &Arc<B::Stream>) -> Result<()>
    where
        T: ValidAsZeroBits,
    {
        let (intent, shape) = (self.view.span.write_intent(), Shape::line(self.num_bytes()));
        // SAFETY: the shape is the array's own, and the array is borrowed exclusively.
        unsafe { Queue::new(&self.span.block, stream)?.zero(self.span.side(intent), shape) }
    }

    /// Queues a copy from pinned memory on `stream`, and returns at once. Either buffer may be dropped
    /// or used straight away: the pool orders what follows.
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`], or the driver's failure.
    pub fn upload(&mut self, from: &PinnedArray<T, B>, stream: &Arc<B::Stream>) -> Result<()> {
        same_length(from.len(), self.len())?;
        let intent = self.view.span.write_intent();
        let (to, from) = (self.span.side(intent), from.side(Intent::Read));
        // SAFETY: the lengths are equal, and the destination is borrowed exclusively.
        unsafe { self.copy(to, from, stream) }
    }

    /// Queues a copy from device memory on `stream`.
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`], or the driver's failure.
    pub fn copy_from(&mut self, from: &DeviceView<T, B>, stream: &Arc<B::Stream>) -> Result<()> {
        same_length(from.len(), self.len())?;
        let intent = self.view.span.write_intent();
        let (to, from) = (self.span.side(intent), from.span.side(Intent::Read));
        // SAFETY: the lengths are equal, and the destination is borrowed exclusively.
        unsafe { self.copy(to, from, stream) }
    }

    /// Copies from any host memory on `stream`, and returns once the slice is no longer needed.
    ///
    /// A large slice of pageable memory goes through the pool's pinned staging, on several threads,
    /// and the call then waits for the stream. Memory that is pinned already is copied directly.
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`], or the driver's failure. [`Error::Unsupported`] in a capture, since
    /// the graph would outlive the slice.
    pub fn copy_from_slice(&mut self, from: &[T], stream: &Arc<B::Stream>) -> Result<()> {
        same_length(from.len(), self.len())?;
        let intent = self.view.span.write_intent();
        let from = Side::slice(from.as_ptr().expose_provenance());
        // SAFETY: the lengths are equal, and the destination is borrowed exclusively.
        unsafe { self.copy(self.span.side(intent), from, stream) }
    }
}

impl<T: DeviceRepr, B: Backend> DeviceView<'_, T, B> {
    /// Queues a copy into pinned memory on `stream`, and returns at once. [`PinnedArray::read`] waits
    /// for it.
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`], or the driver's failure.
    pub fn download(&self, to: &mut PinnedArray<T, B>, stream: &Arc<B::Stream>) -> Result<()> {
        same_length(self.len(), to.len())?;
        let (to, from) = (to.side(to.write_intent()), self.span.side(Intent::Read));
        // SAFETY: the lengths are equal, and the destination is borrowed exclusively.
        unsafe { self.copy(to, from, stream) }
    }

    /// Copies into any host memory on `stream`, and returns once the values are there. It takes the
    /// same routes as [`DeviceArray::copy_from_slice`].
    ///
    /// # Errors
    ///
    /// As for [`DeviceArray::copy_from_slice`].
    pub fn copy_to_slice(&self, to: &mut [T], stream: &Arc<B::Stream>) -> Result<()> {
        same_length(self.len(), to.len())?;
        let to = Side::slice(to.as_mut_ptr().expose_provenance());
        // SAFETY: the lengths are equal, and the destination is borrowed exclusively.
        unsafe { self.copy(to, self.span.side(Intent::Read), stream) }
    }

    /// The values, once the work that writes them has run. The copy is on the home stream.
    ///
    /// # Errors
    ///
    /// As for [`DeviceArray::copy_from_slice`].
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = Vec::<T>::with_capacity(self.len());
        let to = Side::slice(values.as_mut_ptr().expose_provenance());
        // SAFETY: the vector is ours and has room for the values, and the copy writes them all.
        unsafe {
            self.copy(to, self.span.side(Intent::Read), self.stream())?;
            values.set_len(self.len());
        }
        Ok(values)
    }

    /// # Safety
    ///
    /// One side is this view, the other is as long, and the destination is borrowed exclusively.
    unsafe fn copy(&self, to: Side, from: Side, stream: &Arc<B::Stream>) -> Result<()> {
        // SAFETY: the caller's promises include this call's.
        unsafe {
            Queue::new(&self.span.block, stream)?.copy(to, from, Shape::line(self.num_bytes()))
        }
    }
}

/// As [`DeviceView::to_vec`].
impl<T: DeviceRepr, B: Backend> TryFrom<DeviceArray<'_, T, B>> for Vec<T> {
    type Error = Error;

    fn try_from(array: DeviceArray<'_, T, B>) -> Result<Self> {
        array.to_vec()
    }
}

pub(super) fn same_length(from: usize, to: usize) -> Result<()> {
    if from == to { Ok(()) } else { Err(Error::LengthMismatch { from, to }) }
}
