//! The two ways in to device memory: an explicit pool, and the context's global one.

use std::sync::Arc;

use stratapool::cudarc::driver::CudaStream;
use stratapool::prelude::*;

/// Every buffer is uninitialised, as a peer's is. No workload reads one.
///
/// The methods are inlined, so that what is timed is a direct call of the public API.
pub trait Entry<B: Backend>: Sized + Sync {
    const NAME: &str;

    /// A pool that holds no memory.
    fn empty(backend: B) -> Result<Self, Error>;
    fn pool(&self) -> &Pool<B>;
    fn device(&self, stream: &Arc<B::Stream>, size: usize) -> Result<DeviceBuffer<u8, B>, Error>;

    #[inline(always)]
    fn pinned(&self, size: usize) -> Result<PinnedBuffer<u8, B>, Error> {
        // SAFETY: the CPU never reads it.
        unsafe { self.pool().pinned().uninit(size) }
    }

    #[inline(always)]
    fn pageable(&self, size: usize) -> Result<HostBuffer<u8>, Error> {
        // SAFETY: it is never read.
        unsafe { self.pool().host().uninit(size) }
    }
}

pub struct Explicit<B>(Pool<B>);

impl<B: Backend> Explicit<B> {
    /// A pool that holds no memory, with this limit on each kind.
    pub fn limited(backend: B, limit: Option<usize>) -> Result<Self, Error> {
        let limited =
            |builder: stratapool::Builder, bytes| builder.device_limit(bytes).pinned_limit(bytes);
        limit.into_iter().fold(Pool::builder(), limited).build(backend).map(Self)
    }
}

impl<B: Backend> Entry<B> for Explicit<B> {
    const NAME: &str = "stratapool";

    fn empty(backend: B) -> Result<Self, Error> {
        Self::limited(backend, None)
    }

    #[inline(always)]
    fn pool(&self) -> &Pool<B> {
        &self.0
    }

    #[inline(always)]
    fn device(&self, stream: &Arc<B::Stream>, size: usize) -> Result<DeviceBuffer<u8, B>, Error> {
        // SAFETY: it is never read.
        unsafe { self.0.device(stream).uninit(size) }
    }
}

pub struct Global(Pool);

impl Entry<Cuda> for Global {
    const NAME: &str = "stratapool-global";

    fn empty(backend: Cuda) -> Result<Self, Error> {
        let pool = stratapool::global(backend.context())?;
        pool.trim().map(|_| Self(pool))
    }

    #[inline(always)]
    fn pool(&self) -> &Pool {
        &self.0
    }

    #[inline(always)]
    fn device(&self, stream: &Arc<CudaStream>, size: usize) -> Result<DeviceBuffer<u8>, Error> {
        // SAFETY: it is never read.
        unsafe { stream.pooled_uninit(size) }
    }
}
