//! Typed requests for device memory.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::Pool;
use crate::allocator::{Allocator, Block, Held};
use crate::backend::Backend;
use crate::buffer::{DeviceArray, DeviceBuffer, PitchedArray};
use crate::error::{Error, Result};
use crate::heap::PartitionId;
use crate::request::{Access, Request};
use crate::store::RawBlock;
use crate::tag::intern;

/// Allocates device memory on one stream, from a pool or a scope: [`Pool::device`],
/// [`GpuScope::device`](crate::GpuScope::device).
///
/// ```
/// use stratapool::prelude::*;
///
/// let sim = Sim::new();
/// let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim)?);
/// let weights = pool.device(&stream).tag("weights").copy_of(&[0.5_f32, 2.0])?;
/// assert_eq!(weights.residency(), Residency::Device { ordinal: 0 });
/// # Ok::<(), Error>(())
/// ```
#[must_use]
pub struct DeviceAllocator<'p, B: Backend, A = Pool<B>> {
    pub(super) from: &'p A,
    stream: &'p Arc<B::Stream>,
    tag: Option<&'static str>,
    align: usize,
}

impl<B: Backend> Pool<B> {
    /// Device memory whose home is `stream`. Work on that stream needs no fence, so its allocations
    /// and frees are the fastest.
    #[inline]
    pub fn device<'p>(&'p self, stream: &'p Arc<B::Stream>) -> DeviceAllocator<'p, B> {
        DeviceAllocator::new(self, stream)
    }
}

impl<'p, B: Backend, A> DeviceAllocator<'p, B, A> {
    #[inline]
    pub(crate) fn new(from: &'p A, stream: &'p Arc<B::Stream>) -> Self {
        Self { from, stream, tag: None, align: 1 }
    }

    pub(super) fn growable_in<T>(
        &self,
        pool: &Pool<B>,
        partition: PartitionId,
        max_len: usize,
    ) -> Result<DeviceBuffer<T, B>> {
        let request = Request::array::<T>(max_len, Access::gpu(self.stream))?;
        let request = Request { partition, ..request.or_tag(self.tag).or_align(self.align) };
        Ok(DeviceArray::new(
            Held::Owned(pool.inner.device.allocate_growable(self.stream, &request)?),
            0,
        ))
    }

    /// Gives the allocations this [tag](Request::tag).
    #[inline]
    pub fn tag(self, tag: &str) -> Self {
        Self { tag: Some(intern(tag)), ..self }
    }

    /// Starts the allocations on a multiple of `align` bytes: a power of two, up to 2 MiB. Without it, they
    /// start on a multiple of 256.
    #[inline]
    pub fn align(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// `len` values, zeroed in stream order.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    pub fn zeros<'a, T>(&self, len: usize) -> Result<DeviceArray<'a, T, B>>
    where
        T: DeviceRepr + ValidAsZeroBits,
        A: Allocator<'a>,
    {
        // SAFETY: the values are zeroed before anything can read them.
        let mut buffer = cleared(|| unsafe { self.uninit(len) }, |buffer| &buffer.span.block)?;
        buffer.fill_zeros(self.stream).map(|()| buffer)
    }

    /// A copy of `values`: see [`DeviceArray::copy_from_slice`].
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`] and that method.
    pub fn copy_of<'a, T: DeviceRepr>(&self, values: &[T]) -> Result<DeviceArray<'a, T, B>>
    where
        A: Allocator<'a>,
    {
        // SAFETY: the values are written before anything can read them.
        let mut buffer = unsafe { self.uninit(values.len()) }?;
        buffer.copy_from_slice(values, self.stream).map(|()| buffer)
    }

    /// `len` values with whatever bytes the memory held last. Warm, this queues nothing, takes only this
    /// stream's lock, and asks the driver only whether the stream is capturing.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    ///
    /// # Safety
    ///
    /// Each value must be written before it is read.
    #[inline(always)]
    pub unsafe fn uninit<'a, T: DeviceRepr>(&self, len: usize) -> Result<DeviceArray<'a, T, B>>
    where
        A: Allocator<'a>,
    {
        Ok(DeviceArray::new(Block::array::<T>(self, Access::gpu(self.stream), len)?, len))
    }

    /// `height` rows of `width` values, zeroed in stream order. Each row is aligned for a texture.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    pub fn pitched_zeros<'a, T>(
        &self,
        width: usize,
        height: usize,
    ) -> Result<PitchedArray<'a, T, B>>
    where
        T: DeviceRepr + ValidAsZeroBits,
        A: Allocator<'a>,
    {
        // SAFETY: the values are zeroed before anything can read them.
        let uninit = || unsafe { self.pitched_uninit(width, height) };
        let mut rows = cleared(uninit, |rows| &rows.view.bytes.span.block)?;
        // A plain fill, of the padding too, is the faster.
        rows.view.bytes.fill_zeros(self.stream).map(|()| rows)
    }

    /// `height` rows of `width` values, with whatever bytes the memory held last.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    ///
    /// # Safety
    ///
    /// Each value must be written before it is read.
    #[inline]
    pub unsafe fn pitched_uninit<'a, T: DeviceRepr>(
        &self,
        width: usize,
        height: usize,
    ) -> Result<PitchedArray<'a, T, B>>
    where
        A: Allocator<'a>,
    {
        PitchedArray::allocate(self, Access::gpu(self.stream), (width, height))
    }
}

/// A new buffer that holds zeros already, if a capture is to fill it.
#[inline]
fn cleared<T>(allocate: impl Fn() -> Result<T>, block: impl Fn(&T) -> &RawBlock) -> Result<T> {
    let mut passed_over = Vec::new();
    loop {
        match allocate()? {
            buffer if block(&buffer).clear_if_captured()? => return Ok(buffer),
            busy => passed_over.push(busy),
        }
    }
}

impl<B: Backend> DeviceAllocator<'_, B> {
    /// An empty buffer that can be [resized](DeviceArray::resize) in place, up to `max_len` values. It has
    /// addresses for them all, and holds only the pages that its length needs.
    ///
    /// ```
    /// use stratapool::prelude::*;
    ///
    /// let sim = Sim::new();
    /// let (stream, pool) = (sim.new_stream(), Pool::builder().device_limit(1 << 30).build(sim)?);
    /// let mut cache = pool.device(&stream).growable::<u8>(4 << 30)?;
    /// let address = cache.address();
    /// cache.resize(512 << 20)?;
    /// cache.resize(600 << 20)?; // a copy would need 1,112 MiB
    /// assert_eq!((cache.address(), pool.stats().device.reserved_bytes), (address, 600 << 20));
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] in a capture or in [segment mode](crate::HeapMode::Segments). Otherwise as for
    /// [`Allocator::allocate`].
    pub fn growable<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        max_len: usize,
    ) -> Result<DeviceBuffer<T, B>> {
        self.growable_in(self.from, 0, max_len)
    }

    /// Makes sure that `bytes` are mapped and cached in one piece. Any stream can use them.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let request = Request::new(bytes, Access::gpu(self.stream));
        self.from.inner.device.reserve(Some(self.stream), &request, |_| ())
    }

    /// Returns idle device memory to the driver until at most `bytes` are reserved, or as near as can be,
    /// and says how much. It covers every stream. What stays is in one piece where it can be.
    ///
    /// # Errors
    ///
    /// As for [`Pool::trim`].
    pub fn trim_to(&self, bytes: usize) -> Result<usize> {
        self.from.inner.device.trim_to(bytes)
    }
}

/// The request's own stream is the one that counts.
impl<'a, B: Backend, A: Allocator<'a>> Allocator<'a> for DeviceAllocator<'_, B, A> {
    #[inline(always)]
    fn allocate(&self, request: Request<'_>) -> Result<Block<'a>> {
        match request.access {
            Access::Gpu(_) => self.from.allocate(request.or_tag(self.tag).or_align(self.align)),
            _ => Err(Error::Unsupported("a device allocator serves only Access::Gpu")),
        }
    }
}

impl<B: Backend, A> Clone for DeviceAllocator<'_, B, A> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<B: Backend, A> fmt::Debug for DeviceAllocator<'_, B, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceAllocator").field("tag", &self.tag).finish_non_exhaustive()
    }
}
