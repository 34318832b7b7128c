//! Copies and fills that the pool queues itself, on any backend.

use std::sync::Arc;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::{DeviceArray, DeviceView, PinnedArray, Span};
use crate::backend::sealed::Stream;
use crate::backend::{Backend, Capture, Driver, RawStream};
use crate::error::{Error, Result};
use crate::order::{Intent, Use};
use crate::request::Residency;
use crate::store::Lease;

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
        let (intent, bytes) = (self.view.span.write_intent(), self.num_bytes());
        let queue = Queue::new(&self.span, stream)?;
        // SAFETY: the pool keeps the block until the work has run, and the array is borrowed exclusively.
        let zero = || unsafe { queue.driver.zero(queue.raw, self.address() as usize, bytes) };
        if bytes == 0 { Ok(()) } else { queue.using(&self.span.block, intent, zero) }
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
        let (to, from) = (Side::device(self, intent), Side::pinned(from, Intent::Read));
        Queue::new(&self.span, stream)?.copy(to, from, self.num_bytes())
    }

    /// Queues a copy from device memory on `stream`.
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`], or the driver's failure.
    pub fn copy_from(&mut self, from: &DeviceView<T, B>, stream: &Arc<B::Stream>) -> Result<()> {
        same_length(from.len(), self.len())?;
        let intent = self.view.span.write_intent();
        let (to, from) = (Side::device(self, intent), Side::device(from, Intent::Read));
        Queue::new(&self.span, stream)?.copy(to, from, self.num_bytes())
    }

    /// Copies from any host memory on `stream`, and returns once the slice is no longer needed.
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`], or the driver's failure. [`Error::Unsupported`] in a capture, since
    /// the graph would outlive the slice.
    pub fn copy_from_slice(&mut self, from: &[T], stream: &Arc<B::Stream>) -> Result<()> {
        same_length(from.len(), self.len())?;
        let intent = self.view.span.write_intent();
        let from = Side::Slice(from.as_ptr().expose_provenance());
        Queue::new(&self.span, stream)?.copy(Side::device(self, intent), from, self.num_bytes())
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
        let (to, from) = (Side::pinned(to, Intent::Exclusive), Side::device(self, Intent::Read));
        Queue::new(&self.span, stream)?.copy(to, from, self.num_bytes())
    }

    /// Copies into any host memory on `stream`, and returns once the values are there.
    ///
    /// # Errors
    ///
    /// As for [`DeviceArray::copy_from_slice`].
    pub fn copy_to_slice(&self, to: &mut [T], stream: &Arc<B::Stream>) -> Result<()> {
        same_length(self.len(), to.len())?;
        self.copy_to_address(to.as_mut_ptr().expose_provenance(), stream)
    }

    /// The values, once the work that writes them has run. The copy is on the home stream.
    ///
    /// # Errors
    ///
    /// As for [`DeviceArray::copy_from_slice`].
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = Vec::<T>::with_capacity(self.len());
        self.copy_to_address(values.as_mut_ptr().expose_provenance(), self.stream())?;
        // SAFETY: the copy has written them all.
        unsafe { values.set_len(self.len()) };
        Ok(values)
    }

    fn copy_to_address(&self, to: usize, stream: &Arc<B::Stream>) -> Result<()> {
        Queue::new(&self.span, stream)?.copy(
            Side::Slice(to),
            Side::device(self, Intent::Read),
            self.num_bytes(),
        )
    }
}

fn same_length(from: usize, to: usize) -> Result<()> {
    if from == to { Ok(()) } else { Err(Error::LengthMismatch { from, to }) }
}

/// One end of a copy.
#[derive(Clone, Copy)]
enum Side<'a> {
    /// An address in a block that the pool keeps until the copy has run.
    Pooled(&'a Lease, usize, Intent),
    /// Host memory that is borrowed only for the call.
    Slice(usize),
}

impl<'a> Side<'a> {
    fn device<T, B>(view: &'a DeviceView<T, B>, intent: Intent) -> Self {
        Self::Pooled(&view.span.block, view.span.address as usize, intent)
    }

    fn pinned<T, B>(array: &'a PinnedArray<T, B>, intent: Intent) -> Self {
        match array.block.residency() {
            Residency::Pageable => Self::Slice(array.block.address()),
            _ => Self::Pooled(&array.block, array.block.address(), intent),
        }
    }

    fn address(self) -> usize {
        let (Self::Pooled(_, address, _) | Self::Slice(address)) = self;
        address
    }
}

/// A stream that is about to get work.
struct Queue<'a, S> {
    driver: &'a dyn Driver,
    stream: &'a Arc<S>,
    raw: RawStream,
}

impl<'a, S: Stream> Queue<'a, S> {
    fn new(device_side: &'a Span, stream: &'a Arc<S>) -> Result<Self> {
        device_side.block.shared().birth.check()?;
        let driver = &*device_side.home().stream.driver;
        Ok(Self { driver, stream, raw: driver.identify(&**stream)? })
    }

    /// Queues `work` after the block's conflicting uses, and notes it as one.
    fn using(
        &self,
        block: &Lease,
        intent: Intent,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if let Some(driver) = &block.shared().driver
            && driver.context() != self.raw.context
        {
            // The block's own driver must learn of the stream's context, to make events for it.
            driver.identify(&**self.stream)?;
        }
        let proof = block.proof_for(self.raw, || self.stream.is_alone());
        let fence = block.begin(Use { stream: self.raw, intent, proof })?;
        let outcome = work();
        let recorded = fence.map_or(Ok(()), |fence| fence.record(self.raw));
        outcome.and(recorded.inspect_err(|_| block.lose_track()))
    }

    fn with_side(&self, side: Side, work: impl FnOnce() -> Result<()>) -> Result<()> {
        match side {
            Side::Pooled(block, _, intent) => self.using(block, intent, work),
            Side::Slice(_) if !matches!(self.driver.capture(self.raw)?, Capture::Off) => {
                Err(Error::Unsupported("a graph can copy only to and from pinned buffers"))
            }
            // The driver is done with pageable memory when its call returns, but not with pinned.
            Side::Slice(address) if self.driver.is_pinned(address) => {
                let fence = self.driver.event(self.raw.context, false)?;
                let outcome = work();
                outcome.and(fence.record(self.raw).and_then(|()| fence.wait()))
            }
            Side::Slice(_) => work(),
        }
    }

    fn copy(&self, to: Side, from: Side, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: both sides have `bytes` bytes, the destination is borrowed exclusively, and each is
        // either kept by the pool or waited for.
        let copy = || unsafe { self.driver.copy(self.raw, to.address(), from.address(), bytes) };
        self.with_side(from, || self.with_side(to, copy))
    }
}
