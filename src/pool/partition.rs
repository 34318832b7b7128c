//! Named parts of a pool's device memory.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::{DeviceAllocator, Pool};
use crate::allocator::{Allocator, Block};
use crate::backend::cuda::Cuda;
use crate::backend::{AnyStream, Backend, StreamKey};
use crate::buffer::DeviceBuffer;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::heap::PartitionId;
use crate::request::{Access, Request};
use crate::stats::Usage;
use crate::store::{Contents, RawBlock};

/// A named part of a pool's device memory, from [`Pool::partition`]. A handle is cheap to clone.
///
/// Its blocks share no page with any others, and count towards the pool's limit and figures.
///
/// Graphs that are captured in one partition share their scratch: a capture reuses the blocks that earlier
/// ones have freed. So **do not run two of them at once, and read one's results before you run the next**.
///
/// ```
/// use stratapool::prelude::*;
///
/// let sim = Sim::new();
/// let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim)?);
/// let decode = pool.partition("decode");
/// let mut graphs = Vec::new();
/// for batch in 1..=8 {
///     stream.begin_capture()?;
///     drop(decode.device(&stream).zeros::<u8>(batch << 23)?);
///     graphs.push(stream.end_capture()?);
/// }
/// assert_eq!(decode.usage().reserved_bytes, 8 << 23); // the largest, and not the sum
/// # Ok::<(), Error>(())
/// ```
pub struct Partition<B = Cuda> {
    pool: Pool<B>,
    name: Arc<str>,
    id: PartitionId,
}

/// While it lasts, the pool serves a stream from a partition: see [`Partition::enter`].
#[must_use = "the stream leaves the partition when this drops"]
pub struct PartitionGuard<B: Backend = Cuda> {
    partition: Partition<B>,
    key: StreamKey,
    /// So that the key stays its own.
    _stream: Box<dyn AnyStream>,
}

impl<B: Backend> Pool<B> {
    /// The partition with this name. It holds nothing until it is used.
    pub fn partition(&self, name: impl Into<Arc<str>>) -> Partition<B> {
        let name = name.into();
        Partition { pool: self.clone(), id: self.inner.device.partition(&name), name }
    }
}

impl<B: Backend> Partition<B> {
    /// Device memory of this partition, whose home is `stream`.
    #[inline]
    pub fn device<'p>(&'p self, stream: &'p Arc<B::Stream>) -> DeviceAllocator<'p, B, Self> {
        DeviceAllocator::new(self, stream)
    }

    /// Until the guard drops, the pool serves `stream` from this partition, on any thread. That is for code
    /// which knows only the pool. Of several guards on one stream, the newest counts.
    pub fn enter(&self, stream: &Arc<B::Stream>) -> PartitionGuard<B> {
        self.enter_any(stream)
    }

    pub(crate) fn enter_any(&self, stream: &dyn AnyStream) -> PartitionGuard<B> {
        self.pool.inner.device.enter(stream.key(), self.id);
        PartitionGuard { partition: self.clone(), key: stream.key(), _stream: stream.share() }
    }

    /// What the partition holds of the device's memory, which is nothing while it sleeps. The limit is the
    /// whole pool's.
    pub fn usage(&self) -> Usage {
        self.pool.inner.device.usage_of(Some(self.id))
    }

    /// Copies the partition's contents to pinned memory, and gives its device memory back to the driver,
    /// graph scratch included. It first waits for all the device's queued work.
    ///
    /// Until [`wake`](Self::wake), to allocate in it or to use one of its buffers fails with [`Error::Asleep`].
    /// The pool cannot stop work on an address that it has given out already. So **from this call on, launch no
    /// graph on it, and use no address, `cuda_view` or launch argument that was taken before**, on any thread.
    ///
    /// ```
    /// use stratapool::prelude::*;
    ///
    /// let sim = Sim::new();
    /// let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim)?);
    /// let model = pool.partition("model");
    /// let weights = model.device(&stream).copy_of(&[1, 2, 3])?;
    ///
    /// model.sleep()?;
    /// assert_eq!((pool.stats().device.reserved_bytes, weights.to_vec()), (0, Err(Error::Asleep)));
    /// model.wake()?;
    /// assert_eq!(weights.to_vec()?, [1, 2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] in [segment mode](crate::HeapMode::Segments), or [`Error::OutOfMemory`] if the
    /// copy does not fit in pinned memory. The partition is then awake. If the driver fails later on, it
    /// sleeps with some of its memory still held. Either way nothing is lost.
    pub fn sleep(&self) -> Result<()> {
        self.pool.inner.device.sleep(self.id, Contents::Kept, &|len| self.new_backup(len))
    }

    /// As [`sleep`](Self::sleep), but it keeps no copy: the buffers wake as zeros, apart from any
    /// in the [overflow](crate::Builder::overflow_limit).
    ///
    /// # Errors
    ///
    /// As for `sleep`.
    ///
    /// # Safety
    ///
    /// Zero bytes are valid for the type of every buffer in the partition, or its values are written before
    /// they are next read.
    pub unsafe fn discard(&self) -> Result<()> {
        self.pool.inner.device.sleep(self.id, Contents::Discarded, &|len| self.new_backup(len))
    }

    fn new_backup(&self, len: usize) -> Result<RawBlock> {
        let tag = format!("copy of {}", self.name);
        self.pool.allocate_raw(&Request::new(len, Access::Transfer).tag(&tag))
    }

    /// Gets the partition's memory again, at the same addresses, and returns once its contents are there. So
    /// graphs that were captured before it slept still run. It does nothing if the partition is awake.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`], or the driver's failure. The partition then still sleeps, with its contents.
    pub fn wake(&self) -> Result<()> {
        self.pool.inner.device.wake(self.id)
    }
}

impl<B: Backend> DeviceAllocator<'_, B, Partition<B>> {
    /// A [growable](DeviceAllocator::growable) buffer in the partition.
    ///
    /// # Errors
    ///
    /// As for the pool's.
    pub fn growable<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        max_len: usize,
    ) -> Result<DeviceBuffer<T, B>> {
        self.growable_in(&self.from.pool, self.from.id, max_len)
    }
}

/// Host memory comes from the pool itself.
impl<B: Backend> Allocator<'static> for Partition<B> {
    #[inline(always)]
    fn allocate(&self, request: Request<'_>) -> Result<Block<'static>> {
        self.pool.allocate(Request { partition: self.id, ..request })
    }
}

impl<B: Backend> Drop for PartitionGuard<B> {
    fn drop(&mut self) {
        self.partition.pool.inner.device.leave(self.key, self.partition.id);
    }
}

impl<B> Clone for Partition<B> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), name: self.name.clone(), id: self.id }
    }
}

impl<B> fmt::Debug for Partition<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Partition").field(&self.name).finish()
    }
}

impl<B: Backend> fmt::Debug for PartitionGuard<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PartitionGuard").field(&self.partition.name).finish()
    }
}
