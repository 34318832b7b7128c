//! A copy under way, which owns both its buffers.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use cudarc::driver::DeviceRepr;

use super::{DeviceArray, DeviceView, PinnedArray, PinnedView};
use crate::backend::{Backend, Fence, StreamToken, about_to_poll};
use crate::copy::{Queue, WakeUp};
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::order::{Tracking, Use};
use crate::store::RawBlock;

/// An upload or a download that is under way. It owns its source `S` and its destination `D`, and
/// gives them back, in that order, when it is [waited for](Self::wait), awaited, or
/// [handed to a stream](Self::hand_to).
///
/// To drop it waits for nothing: the copy goes on, and the pool reuses the memory after it. To forget
/// it only leaks. As a future it works with any executor.
///
/// ```
/// use stratapool::prelude::*;
///
/// let sim = Sim::new();
/// let (copies, compute) = (sim.new_stream(), sim.new_stream());
/// let pool = Pool::builder().build(sim)?;
///
/// let (batch, input) = (pool.pinned().copy_of(&[1, 2, 3])?, pool.device(&copies).zeros(3)?);
/// let (_, input) = Transfer::upload(batch, input, &copies)?.hand_to(&compute)?;
/// // Kernels on `compute` go here. The host has not waited.
/// let (_, result) = Transfer::download(input, pool.pinned().zeros(3)?, &compute)?.wait()?;
/// assert_eq!(*result.read()?, [1, 2, 3]);
/// # Ok::<(), Error>(())
/// ```
#[must_use = "to drop a transfer drops both its buffers"]
pub struct Transfer<S, D> {
    /// `None` once the future has given them back.
    buffers: Option<(S, D)>,
    device_side: fn(&(S, D)) -> &RawBlock,
    fence: Fence,
    wake_up: Option<WakeUp>,
}

/// What an upload can own as its source.
trait PinnedSource<T, B> {
    fn array(&self) -> &PinnedArray<'_, T, B>;
}

/// What a download can own as its source.
trait DeviceSource<T, B> {
    fn view(&self) -> &DeviceView<'_, T, B>;
}

/// Each of the types derefs to the target.
macro_rules! sources {
    ($source:ident, $method:ident, $target:ident: $($type:ty),*) => {$(
        impl<T, B> $source<T, B> for $type {
            fn $method(&self) -> &$target<'_, T, B> {
                self
            }
        }
    )*};
}

sources!(PinnedSource, array, PinnedArray: PinnedArray<'_, T, B>, PinnedView<'_, T, B>, Arc<PinnedArray<'_, T, B>>);
sources!(DeviceSource, view, DeviceView: DeviceView<'_, T, B>, DeviceArray<'_, T, B>, Arc<DeviceArray<'_, T, B>>);

#[expect(private_bounds, reason = "the documentation lists the sources")]
impl<'d, T: DeviceRepr, B: Backend, S: PinnedSource<T, B>> Transfer<S, DeviceArray<'d, T, B>> {
    /// Queues a copy to the device on `stream`, from a [`PinnedArray`], an `Arc` of one, or a [`PinnedView`].
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`], [`Error::Unsupported`] in a capture, or the driver's failure. The
    /// buffers are then dropped.
    pub fn upload(from: S, mut to: DeviceArray<'d, T, B>, stream: &Arc<B::Stream>) -> Result<Self> {
        let fence = Queue::new(&to.span.block, stream)?.fence()?;
        to.upload(from.array(), stream)?;
        Queue::new(&to.span.block, stream)?.record(&fence)?;
        Ok(Self::new((from, to), |(_, to)| &to.span.block, fence))
    }
}

#[expect(private_bounds, reason = "the documentation lists the sources")]
impl<'h, T: DeviceRepr, B: Backend, S: DeviceSource<T, B>> Transfer<S, PinnedArray<'h, T, B>> {
    /// Queues a copy from the device on `stream`, from a [`DeviceArray`], an `Arc` of one, or a [`DeviceView`].
    ///
    /// # Errors
    ///
    /// As for [`upload`](Self::upload).
    pub fn download(
        from: S,
        mut to: PinnedArray<'h, T, B>,
        stream: &Arc<B::Stream>,
    ) -> Result<Self> {
        let queue = Queue::new(&from.view().span.block, stream)?;
        let fence = queue.fence()?;
        from.view().download(&mut to, stream)?;
        queue.record(&fence)?;
        Ok(Self::new((from, to), |(from, _)| &from.view().span.block, fence))
    }
}

impl<S, D> Transfer<S, D> {
    fn new(buffers: (S, D), device_side: fn(&(S, D)) -> &RawBlock, fence: Fence) -> Self {
        Self { buffers: Some(buffers), device_side, fence, wake_up: None }
    }

    /// Whether the copy has finished. It does not block.
    ///
    /// # Errors
    ///
    /// If the driver cannot say.
    pub fn is_done(&self) -> Result<bool> {
        let Some(buffers) = &self.buffers else { return Ok(true) };
        (self.device_side)(buffers).shared().fork_epoch.check()?;
        let _polling = about_to_poll();
        self.fence.has_passed()
    }

    /// Blocks until the copy has finished, but not for the stream's later work.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    ///
    /// # Panics
    ///
    /// If the transfer has been awaited to its end already.
    pub fn wait(mut self) -> Result<(S, D)> {
        let buffers = self.take();
        self.fence.wait().map(|()| buffers)
    }

    /// Makes the later work of `stream` wait for the copy, and returns at once. That work may use the
    /// device buffer's bare address, as after [`record_stream`](crate::DeviceView::record_stream).
    /// A borrowed stream must then outlive that buffer.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the stream is capturing, [`Error::WrongContext`] if it is another
    /// backend's, or the driver's failure.
    ///
    /// # Panics
    ///
    /// As for [`wait`](Self::wait).
    pub fn hand_to<'s>(mut self, stream: impl Into<StreamToken<'s>>) -> Result<(S, D)> {
        let (buffers, StreamToken(stream)) = (self.take(), stream.into());
        let block = (self.device_side)(&buffers);
        block.shared().fork_epoch.check()?;
        let driver = block.shared().driver.as_ref().expect("device memory has a driver");
        let raw = driver.identify(stream.stream())?;
        driver.check_running(raw, "a graph cannot wait for a transfer outside it")?;
        self.fence.hold_back(raw)?;
        // The work comes after this call, so even a borrowed stream is fenced only at the free.
        block.begin(Use::unordered(raw, Tracking::Lazy(stream)))?;
        Ok(buffers)
    }

    fn take(&mut self) -> (S, D) {
        self.wake_up = None;
        self.buffers.take().expect("the transfer has given its buffers back already")
    }
}

/// Nothing points into the buffers' handles.
impl<S, D> Unpin for Transfer<S, D> {}

impl<S, D> Future for Transfer<S, D> {
    type Output = Result<(S, D)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.is_done() {
            Ok(false) => {
                self.wake_up = Some(WakeUp::new(self.fence.clone(), context.waker().clone()));
                Poll::Pending
            }
            outcome => {
                let buffers = self.take();
                Poll::Ready(outcome.map(|_| buffers))
            }
        }
    }
}

impl<S: fmt::Debug, D: fmt::Debug> fmt::Debug for Transfer<S, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("buffers", &self.buffers).finish_non_exhaustive()
    }
}
