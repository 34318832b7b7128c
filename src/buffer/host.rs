//! A buffer of pageable memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::Values;
use crate::allocator::{Block, Held, Origin};
use crate::error::{Error, Result};
use crate::residency::Residency;
use crate::stats::Allocation;

/// Values in pageable memory, from a [`HostPool`](crate::HostPool). It derefs to `[T]`.
pub struct HostBuffer<T> {
    block: Held<'static>,
    len: usize,
    values: PhantomData<T>,
}

impl<T> HostBuffer<T> {
    #[inline]
    pub(crate) fn new(block: Held<'static>, len: usize) -> Self {
        Self { block, len, values: PhantomData }
    }

    #[inline]
    pub(crate) fn values(&self) -> Values<T> {
        Values::new(self.block.address(), self.len)
    }

    /// A block of pageable memory as values. `Block::from` goes the other way.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the block is not pageable or is a part of a buffer, or [`Error::Shape`]
    /// if it is not whole, aligned values. The block is then dropped.
    ///
    /// # Safety
    ///
    /// Each value is valid for `T`, or is written before it is read.
    pub unsafe fn from_block(block: Block<'static>) -> Result<Self>
    where
        T: Copy,
    {
        let bytes = block.len();
        let (block, _, len) = block.into_values::<T>()?;
        if block.residency() != Residency::Pageable || block.len() != bytes {
            return Err(Error::Unsupported("a host buffer is a whole block of pageable memory"));
        }
        Ok(Self::new(block, len))
    }

    /// The first address.
    pub fn address(&self) -> u64 {
        self.block.address() as u64
    }

    /// Always [`Residency::Pageable`].
    pub fn residency(&self) -> Residency {
        self.block.residency()
    }

    /// The buffer's owner, tag and sizes.
    pub fn allocation(&self) -> Allocation {
        self.block.describe()
    }
}

/// The same bytes, with no type.
impl<T> From<HostBuffer<T>> for Block<'static> {
    fn from(buffer: HostBuffer<T>) -> Self {
        Self(Origin::Pooled(buffer.block))
    }
}

impl<T> Deref for HostBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the buffer owns the values, and its constructor saw to their validity.
        unsafe { &*self.values().as_ptr() }
    }
}

impl<T> DerefMut for HostBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and the buffer is borrowed exclusively.
        unsafe { &mut *self.values().as_ptr() }
    }
}

impl<T> AsRef<[T]> for HostBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for HostBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<'b, T> IntoIterator for &'b HostBuffer<T> {
    type Item = &'b T;
    type IntoIter = std::slice::Iter<'b, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'b, T> IntoIterator for &'b mut HostBuffer<T> {
    type Item = &'b mut T;
    type IntoIter = std::slice::IterMut<'b, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<T> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}
