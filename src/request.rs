//! What is asked of an allocator.

use crate::backend::StreamToken;
use crate::error::{Error, Result};
use crate::tag::intern;

/// The largest alignment that a request may have: the smallest page.
pub(crate) const MAX_ALIGN: usize = 2 << 20;

/// Who will touch the memory. This decides its [`Residency`](crate::Residency).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Access<'s> {
    /// Only the CPU. The memory is pageable.
    Cpu,
    /// The CPU, and copies to or from a GPU. The memory is pinned.
    Transfer,
    /// Work on this stream, which becomes the block's *home*. The memory is on the device.
    Gpu(StreamToken<'s>),
}

impl<'s> Access<'s> {
    /// [`Access::Gpu`] for a stream of either backend.
    #[inline]
    pub fn gpu(stream: impl Into<StreamToken<'s>>) -> Self {
        Self::Gpu(stream.into())
    }
}

/// A request for bytes from an [`Allocator`](crate::Allocator).
///
/// ```
/// use stratapool::prelude::*;
///
/// let block = HostPool::new().allocate(Request::new(1000, Access::Cpu).align(4096).tag("index"))?;
/// assert_eq!((block.len(), block.address() % 4096), (1000, 0));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'s> {
    pub(crate) size: usize,
    pub(crate) align: usize,
    pub(crate) access: Access<'s>,
    pub(crate) tag: Option<&'static str>,
    pub(crate) write_combined: bool,
    pub(crate) or_pageable: bool,
    /// The number of the worker's name, or 0.
    pub(crate) worker: u32,
    /// The number of the partition, or 0.
    pub(crate) partition: u32,
}

impl<'s> Request<'s> {
    /// Asks for `size` bytes, aligned to 256.
    #[inline]
    pub fn new(size: usize, access: Access<'s>) -> Self {
        let (write_combined, or_pageable, worker, partition) = (false, false, 0, 0);
        Self { size, align: 256, access, tag: None, write_combined, or_pageable, worker, partition }
    }

    /// Sets the alignment: a power of two, up to 2 MiB.
    #[inline]
    pub fn align(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// Names the allocation, for [`Pool::locate`](crate::Pool::locate) and reports.
    ///
    /// The process keeps one copy of each different tag until it ends. So name a model or a layer, and not
    /// each request that a server gets.
    #[inline]
    pub fn tag(self, tag: &str) -> Self {
        Self { tag: Some(intern(tag)), ..self }
    }

    /// The number of bytes asked for.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The alignment asked for.
    pub fn alignment(&self) -> usize {
        self.align
    }

    /// Who will touch the memory.
    pub fn access(&self) -> Access<'s> {
        self.access
    }

    /// Asks for `len` values of `T`.
    #[inline]
    pub(crate) fn array<T>(len: usize, access: Access<'s>) -> Result<Self> {
        match std::alloc::Layout::array::<T>(len) {
            Ok(layout) => Ok(Self::new(layout.size(), access).align(layout.align())),
            Err(_) => Err(Error::LengthOverflow { len, element_size: size_of::<T>() }),
        }
    }

    /// Gives the request `tag` unless it has its own.
    #[inline]
    pub(crate) fn or_tag(self, tag: Option<&'static str>) -> Self {
        Self { tag: self.tag.or(tag), ..self }
    }

    /// Raises the alignment to `align`. If either is bad, that one stays, for [`validate`](Self::validate).
    #[inline]
    pub(crate) fn or_align(self, align: usize) -> Self {
        let is_raised =
            self.align.is_power_of_two() && (align > self.align || !align.is_power_of_two());
        if is_raised { self.align(align) } else { self }
    }

    /// After this, rounding the size up and adding the alignment cannot overflow.
    #[inline]
    pub(crate) fn validate(&self) -> Result<()> {
        if !self.align.is_power_of_two() || self.align > MAX_ALIGN {
            Err(Error::BadAlignment(self.align))
        } else if self.size > isize::MAX as usize {
            Err(Error::LengthOverflow { len: self.size, element_size: 1 })
        } else {
            Ok(())
        }
    }
}
