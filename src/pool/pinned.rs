//! Typed requests for pinned memory.

use std::fmt;
use std::marker::PhantomData;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::Pool;
use super::host::prefault;
use crate::allocator::{Allocator, Block};
use crate::backend::Backend;
use crate::buffer::PinnedArray;
use crate::error::{Error, Result};
use crate::request::{Access, Request};
use crate::tag::intern;

/// Allocates pinned memory from a pool or a scope: [`Pool::pinned`],
/// [`GpuScope::staging`](crate::GpuScope::staging).
///
/// ```
/// use stratapool::prelude::*;
///
/// let pool = Pool::builder().pinned_limit(4 << 20).build(Sim::new())?;
/// let batch = pool.pinned().tag("batch").zeros::<u8>(4 << 20)?;
/// let overflow = pool.pinned().or_pageable().zeros::<u8>(100)?;
/// assert_eq!((batch.residency(), overflow.residency()), (Residency::Pinned, Residency::Pageable));
/// # Ok::<(), Error>(())
/// ```
#[must_use]
pub struct PinnedAllocator<'p, B, A = Pool<B>> {
    from: &'p A,
    tag: Option<&'static str>,
    align: usize,
    write_combined: bool,
    or_pageable: bool,
    backend: PhantomData<B>,
}

impl<B: Backend> Pool<B> {
    /// Pinned host memory, for transfers.
    #[inline]
    pub fn pinned(&self) -> PinnedAllocator<'_, B> {
        PinnedAllocator::new(self)
    }
}

impl<'p, B: Backend, A> PinnedAllocator<'p, B, A> {
    #[inline]
    pub(crate) fn new(from: &'p A) -> Self {
        Self {
            from,
            tag: None,
            align: 1,
            write_combined: false,
            or_pageable: false,
            backend: PhantomData,
        }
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

    /// Asks for write-combined memory, which some buses upload faster and which the CPU reads very
    /// slowly. It comes from fixed segments of its own, under the same limit.
    pub fn write_combined(self) -> Self {
        Self { write_combined: true, ..self }
    }

    /// Gives pageable memory, where the limit or the driver refuses pinned. The buffer's residency
    /// says which it is. It works the same, but its transfers are slower and can block.
    pub fn or_pageable(self) -> Self {
        Self { or_pageable: true, ..self }
    }

    /// `len` zeroed values.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    #[inline]
    pub fn zeros<'a, T>(&self, len: usize) -> Result<PinnedArray<'a, T, B>>
    where
        T: DeviceRepr + ValidAsZeroBits,
        A: Allocator<'a>,
    {
        // SAFETY: the values are zeroed before anyone sees them, and zero is valid for `T`.
        unsafe { self.uninit(len).inspect(|buffer| buffer.values().zero()) }
    }

    /// A copy of `values`.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    #[inline]
    pub fn copy_of<'a, T: DeviceRepr>(&self, values: &[T]) -> Result<PinnedArray<'a, T, B>>
    where
        A: Allocator<'a>,
    {
        // SAFETY: the values are written before anyone sees them, and the lengths are equal.
        unsafe { self.uninit(values.len()).inspect(|buffer| buffer.values().copy_from(values)) }
    }

    /// `len` values with whatever bytes the memory held last.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    ///
    /// # Safety
    ///
    /// Each value must be written before it is read.
    #[inline(always)]
    pub unsafe fn uninit<'a, T: DeviceRepr>(&self, len: usize) -> Result<PinnedArray<'a, T, B>>
    where
        A: Allocator<'a>,
    {
        Ok(PinnedArray::new(Block::array::<T>(self, Access::Transfer, len)?, len))
    }

    #[inline]
    fn refine<'s>(&self, request: Request<'s>) -> Request<'s> {
        Request {
            write_combined: request.write_combined | self.write_combined,
            or_pageable: request.or_pageable | self.or_pageable,
            ..request.or_tag(self.tag).or_align(self.align)
        }
    }
}

impl<B: Backend> PinnedAllocator<'_, B> {
    /// Makes sure that `bytes` are pinned and cached in one piece, with their page faults taken.
    /// Any thread can use them.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let request = self.refine(Request::new(bytes, Access::Transfer));
        self.from.inner.pinned.reserve(None, &request, prefault)
    }

    /// Pins `bytes` more by the quick route, for a reserve of gigabytes: several threads fault huge
    /// pages in, on the NUMA node nearest the device, and the driver registers them in one call.
    ///
    /// To undo that waits for the whole GPU. So the memory is one segment, which [`Pool::trim`] keeps.
    /// It goes back at the pool's end, or when it is idle and a request can fit in no other way.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] for write-combined memory, or where the device cannot use registered
    /// memory in place: use [`reserve`](Self::reserve) there. Otherwise as for [`Allocator::allocate`].
    pub fn reserve_huge(&self, bytes: usize) -> Result<()> {
        if self.write_combined {
            return Err(Error::Unsupported("registered memory cannot be write-combined"));
        }
        self.from.inner.pinned.reserve_huge(&Request::new(bytes, Access::Transfer))
    }

    /// Unpins idle memory until at most `bytes` are reserved, or as near as can be, and says how much.
    ///
    /// # Errors
    ///
    /// As for [`Pool::trim`].
    pub fn trim_to(&self, bytes: usize) -> Result<usize> {
        self.from.inner.pinned.trim_to(bytes)
    }
}

impl<'a, B: Backend, A: Allocator<'a>> Allocator<'a> for PinnedAllocator<'_, B, A> {
    #[inline(always)]
    fn allocate(&self, request: Request<'_>) -> Result<Block<'a>> {
        match request.access {
            Access::Transfer => self.from.allocate(self.refine(request)),
            _ => Err(Error::Unsupported("a pinned allocator serves only Access::Transfer")),
        }
    }
}

impl<B, A> Clone for PinnedAllocator<'_, B, A> {
    fn clone(&self) -> Self {
        Self { backend: PhantomData, ..*self }
    }
}

impl<B, A> fmt::Debug for PinnedAllocator<'_, B, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedAllocator").field("tag", &self.tag).finish_non_exhaustive()
    }
}
