//! One pool for each context, and the calls that stand in for cudarc's allocating ones.

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DeviceRepr, HostSlice, SyncOnDrop, ValidAsZeroBits,
};

use crate::allocator::Held;
use crate::backend::cuda::Cuda;
use crate::backend::sealed::Stream;
use crate::buffer::{DeviceBuffer, PinnedBuffer};
use crate::copy::{Staging, WORTH_STAGING};
use crate::error::{Error, Result};
use crate::pool::{Builder, Pool};
use crate::raw::global::{find, install};
use crate::request::{Access, Request};

#[inline(always)]
fn pool_of(context: &Arc<CudaContext>) -> Result<&'static Pool> {
    let pool = match find(context.cu_ctx() as usize, |cuda| cuda.is_attached_to(context)) {
        Some(pool) => pool,
        None => install(Pool::builder(), Cuda::new(context)?)?.0,
    };
    // The raw layer may have made it, without cudarc.
    pool.backend().attach(context);
    Ok(pool)
}

/// The global pool of a context, made on first use.
///
/// It is configured by [`Builder::build_global`] and by the variables of [`Builder::with_env`]. It
/// lasts, and keeps the context alive, until the process ends.
///
/// # Errors
///
/// [`Error::Config`], naming a variable whose value cannot be used.
pub fn global(context: &Arc<CudaContext>) -> Result<Pool> {
    pool_of(context).cloned()
}

impl Builder {
    /// Makes the [`global`] pool of a context. The environment fills in what this does not set.
    ///
    /// Unless [`wait_at_limit`](Self::wait_at_limit) says otherwise, a request to a global pool waits
    /// up to 10 s for blocks that are freed but still in use, if they would be enough.
    ///
    /// # Errors
    ///
    /// [`Error::Config`], if the pool has been made already or a variable's value cannot be used.
    pub fn build_global(self, context: &Arc<CudaContext>) -> Result<Pool> {
        // A pool that is built in vain would still empty its trace's file, and call its hook.
        let is_first = find(context.cu_ctx() as usize, |_| false).is_none();
        match is_first.then(|| install(self, Cuda::new(context)?)).transpose()? {
            Some((pool, true)) => Ok(pool.clone()),
            _ => Err(Error::Config(
                "the context's global pool is in use already: configure it before its first use"
                    .into(),
            )),
        }
    }
}

/// cudarc's allocating calls, served by the [`global`] pool of the stream's context. The trait is
/// sealed.
///
/// ```no_run
/// use stratapool::cudarc::driver::{CudaContext, DriverError};
/// use stratapool::prelude::*;
///
/// let stream = CudaContext::new(0)?.default_stream();
/// let input = stream.pooled_htod(&[1.0_f32, 2.0])?; // was clone_htod
/// let mut output = stream.pooled_zeros::<f32>(2)?; // was alloc_zeros
/// stream.memcpy_dtod(&input, &mut output)?;
/// assert_eq!(*stream.pooled_dtoh(&output)?.read()?, [1.0, 2.0]); // was clone_dtoh
/// # Ok::<(), DriverError>(())
/// ```
///
/// # Errors
///
/// Each fails as [`global`] or [`Allocator::allocate`](crate::Allocator::allocate) does, or with the
/// copy's error.
#[expect(clippy::missing_errors_doc, reason = "one section serves them all")]
pub trait PooledStream: sealed::Sealed {
    /// For `alloc`.
    ///
    /// # Safety
    ///
    /// Each value must be written before it is read.
    unsafe fn pooled_uninit<T: DeviceRepr>(&self, len: usize) -> Result<DeviceBuffer<T>>;

    /// For `alloc_zeros`.
    fn pooled_zeros<T: DeviceRepr + ValidAsZeroBits>(&self, len: usize) -> Result<DeviceBuffer<T>>;

    /// For `clone_htod`. A large slice of pageable memory goes through pinned staging, as in
    /// [`copy_from_slice`](crate::DeviceArray::copy_from_slice).
    fn pooled_htod<T: DeviceRepr, Src: HostSlice<T> + ?Sized>(
        &self,
        from: &Src,
    ) -> Result<DeviceBuffer<T>>;

    /// For `clone_dtod`.
    fn pooled_dtod<T: DeviceRepr, Src: DevicePtr<T>>(&self, from: &Src) -> Result<DeviceBuffer<T>>;

    /// For `clone_dtoh`. It returns at once, and [`read`](crate::PinnedArray::read) waits for the
    /// copy. Where no more memory can be pinned, the buffer is pageable and this call waits instead.
    fn pooled_dtoh<T: DeviceRepr, Src: DevicePtr<T>>(&self, from: &Src) -> Result<PinnedBuffer<T>>;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for std::sync::Arc<cudarc::driver::CudaStream> {}
}

impl PooledStream for Arc<CudaStream> {
    #[inline(always)]
    unsafe fn pooled_uninit<T: DeviceRepr>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        // SAFETY: the caller's promise is the same.
        unsafe { pool_of(self.context())?.device(self).uninit(len) }
    }

    fn pooled_zeros<T: DeviceRepr + ValidAsZeroBits>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        pool_of(self.context())?.device(self).zeros(len)
    }

    fn pooled_htod<T: DeviceRepr, Src: HostSlice<T> + ?Sized>(
        &self,
        from: &Src,
    ) -> Result<DeviceBuffer<T>> {
        // SAFETY: the copy writes every value, or the buffer is dropped.
        let mut to = unsafe { self.pooled_uninit(from.len()) }?;
        to.span.block.clear_if_captured()?;
        // SAFETY: the values are used only on this stream, or by the CPU if they need no guard.
        let (values, guard) = unsafe { from.stream_synced_slice(self) };
        self.context().bind_to_thread()?;
        if values.len() != to.len() {
            return Err(Error::LengthMismatch { from: values.len(), to: to.len() });
        }
        // A source with a guard may be ready only in stream order.
        if matches!(guard, SyncOnDrop::Sync(None)) && gains_from_staging(values, &to) {
            to.copy_from_slice(values, self)?;
        } else {
            self.memcpy_htod(values, &mut to)?;
        }
        unless_deferred(self, to)
    }

    fn pooled_dtod<T: DeviceRepr, Src: DevicePtr<T>>(&self, from: &Src) -> Result<DeviceBuffer<T>> {
        // SAFETY: the copy writes every value.
        copy_into(unsafe { self.pooled_uninit(from.len()) }?, from)
    }

    fn pooled_dtoh<T: DeviceRepr, Src: DevicePtr<T>>(&self, from: &Src) -> Result<PinnedBuffer<T>> {
        // SAFETY: the copy writes every value before `read` returns.
        let mut to = unsafe { pool_of(self.context())?.pinned().or_pageable().uninit(from.len()) }?;
        self.context().bind_to_thread()?;
        if Stream::may_be_capturing(&**self) {
            // SAFETY: nobody else has the buffer. A captured copy does not run, so without this the
            // last owner's bytes would show.
            unsafe { to.values().zero() };
        }
        self.memcpy_dtoh(from, &mut to)?;
        unless_deferred(self, to)
    }
}

/// Fills a new buffer on its home stream.
fn copy_into<T: DeviceRepr>(
    mut to: DeviceBuffer<T>,
    from: &impl DevicePtr<T>,
) -> Result<DeviceBuffer<T>> {
    let stream = to.stream().clone();
    to.span.block.clear_if_captured()?;
    // Between contexts, cudarc tells the source of a read on the source's own stream, where the copy does
    // not run. A pooled source can be told the truth, and its guard shows by the pool's context object.
    let is_pooled = || {
        matches!(from.device_ptr(from.stream()).1,
        SyncOnDrop::Record(Some((_, guarded))) if !Arc::ptr_eq(guarded.context(), from.stream().context()))
    };
    let is_across = from.stream().context() != stream.context();
    let guard = (is_across && is_pooled()).then(|| from.device_ptr(&stream));
    stream.memcpy_dtod(from, &mut to)?;
    drop(guard);
    unless_deferred(&stream, to)
}

/// Whether the pool's copy is the faster, and blocks no more than cudarc's. That one waits for the
/// stream too if the source is large and pageable, but not if it is pinned or the copy is captured.
fn gains_from_staging<T>(values: &[T], to: &DeviceBuffer<T>) -> bool {
    size_of_val(values) >= WORTH_STAGING
        && !Stream::may_be_capturing(&**to.stream())
        && !to.span.home().stream.driver.is_pinned(values.as_ptr().addr())
}

/// A copy that could not be ordered has left its error in the context, and its result is not to be used.
fn unless_deferred<R>(stream: &CudaStream, result: R) -> Result<R> {
    stream.context().check_err()?;
    Ok(result)
}

impl<T: DeviceRepr> DeviceBuffer<T> {
    /// A copy in the same pool and with the same tag, made on the home stream. If that pool has been
    /// dropped, the copy is in the global one. It has the default alignment.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`](crate::Allocator::allocate).
    pub fn try_clone(&self) -> Result<Self> {
        let (stream, len) = (self.stream(), self.len());
        let request = Request::array::<T>(len, Access::gpu(stream))?.or_tag(self.allocation().tag);
        let block = match Staging::owner_of(self.span.block.shared()) {
            Some(pool) => {
                pool.device().shared().fork_epoch.check()?;
                let request = Request { partition: self.span.block.partition(), ..request };
                pool.device().allocate_on_stream(stream, &request)?
            }
            None => pool_of(stream.context())?.allocate_raw(&request)?,
        };
        copy_into(DeviceBuffer::new(Held::Owned(block), len), self)
    }
}

/// As [`try_clone`](DeviceBuffer::try_clone). Like `CudaSlice`'s, it panics if that fails.
impl<T: DeviceRepr> Clone for DeviceBuffer<T> {
    fn clone(&self) -> Self {
        self.try_clone().unwrap_or_else(|error| panic!("cannot clone a device buffer: {error}"))
    }
}
