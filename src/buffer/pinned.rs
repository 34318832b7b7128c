//! A buffer of pinned memory, and the guards through which the CPU uses it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::Values;
use crate::allocator::{Held, record_stream};
use crate::backend::Backend;
use crate::backend::cuda::Cuda;
use crate::copy::Side;
use crate::debug::{Debugger, Reading};
use crate::error::Result;
use crate::order::Intent;
use crate::residency::Residency;
use crate::stats::Allocation;
use crate::store::RawBlock;
use crate::sync::{AtomicBool, Ordering};

/// Values in pinned memory that a pool gave out: a [`PinnedArray`] that may live as long as it likes.
pub type PinnedBuffer<T, B = Cuda> = PinnedArray<'static, T, B>;

/// Values in pinned memory: a [`PinnedBuffer`], or staging scratch that lives for `'a`.
///
/// Transfers run behind the program's back, so it has no `Deref`: [`read`](Self::read) and
/// [`write`](Self::write) wait for them. Dropping it waits for nothing, and the memory is reused only
/// once they have finished.
///
/// It can be passed wherever cudarc takes a `HostSlice`, and so can its guards. **Do not pass cudarc
/// a bare slice of it**, such as `&guard[..]`. cudarc takes that for pageable memory, and nobody
/// would know of the copy. Nor does the pool see a graph's launch: wait for that before `read` or
/// `write`. [Checked mode](crate::Builder::checked) reports a write that meets a read guard.
pub struct PinnedArray<'a, T, B = Cuda> {
    pub(crate) block: Held<'a>,
    len: usize,
    kind: PhantomData<(T, fn() -> B)>,
}

impl<'a, T, B: Backend> PinnedArray<'a, T, B> {
    #[inline]
    pub(crate) fn new(block: Held<'a>, len: usize) -> Self {
        Self { block, len, kind: PhantomData }
    }

    #[inline]
    pub(crate) fn values(&self) -> Values<T> {
        Values::new(self.block.address(), self.len)
    }

    pub(super) fn side(&self, intent: Intent) -> Side<'_> {
        Side::in_block(&self.block, self.block.address(), intent)
    }

    /// Waits for the transfers into the buffer, and gives its values.
    ///
    /// # Errors
    ///
    /// If the driver cannot say that they have finished.
    #[inline]
    pub fn read(&self) -> Result<PinnedRead<'_, T>> {
        self.block.wait_for_host(Intent::Read)?;
        let _watch = Debugger::on_read(&self.block);
        Ok(PinnedRead { block: &self.block, values: self.values(), _watch, borrow: PhantomData })
    }

    /// Waits for the transfers into and out of the buffer, and gives its values to change.
    ///
    /// # Errors
    ///
    /// If the driver cannot say that they have finished.
    #[inline]
    pub fn write(&mut self) -> Result<PinnedWrite<'_, T>> {
        // Unlike device memory, pinned memory is never split, so even a lent block has one borrower.
        self.block.wait_for_host(Intent::Exclusive)?;
        let (being_read, being_written) = Default::default();
        Ok(PinnedWrite {
            block: &self.block,
            values: self.values(),
            being_read,
            being_written,
            borrow: PhantomData,
        })
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size of the values.
    pub fn num_bytes(&self) -> usize {
        self.block.len()
    }

    /// The first address. The pool sees no work that is given it: see
    /// [`record_stream`](Self::record_stream).
    pub fn address(&self) -> u64 {
        self.block.address() as u64
    }

    /// [`Residency::Pinned`], unless the request [allowed](crate::PinnedAllocator::or_pageable)
    /// pageable memory and got it.
    pub fn residency(&self) -> Residency {
        self.block.residency()
    }

    /// The buffer's owner, tag and sizes.
    pub fn allocation(&self) -> Allocation {
        self.block.describe()
    }

    /// Tells the pool that work on `stream` uses the buffer's address: see
    /// [`Block::record_stream`](crate::Block::record_stream). From now on [`read`](Self::read) and
    /// [`write`](Self::write) wait for all that is queued there.
    ///
    /// # Errors
    ///
    /// As for that method.
    pub fn record_stream(&self, stream: &Arc<B::Stream>) -> Result<()> {
        record_stream(&self.block, stream)
    }
}

impl<T, B> fmt::Debug for PinnedArray<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let residency = self.block.residency();
        f.debug_struct("PinnedArray")
            .field("len", &self.len)
            .field("residency", &residency)
            .finish()
    }
}

/// The values of a [`PinnedArray`], to read. It derefs to `[T]`.
pub struct PinnedRead<'a, T> {
    pub(crate) block: &'a RawBlock,
    values: Values<T>,
    /// The guard has no `Drop` of its own, which would make its borrow last to the end of its scope.
    _watch: Option<Reading>,
    borrow: PhantomData<&'a [T]>,
}

impl<T> Deref for PinnedRead<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: transfers into the buffer have finished, and none can start while it is borrowed.
        unsafe { &*self.values.as_ptr() }
    }
}

/// The values of a [`PinnedArray`], to change. It derefs to `[T]`. If it is passed to cudarc, the next
/// deref waits for that copy.
pub struct PinnedWrite<'a, T> {
    pub(crate) block: &'a RawBlock,
    pub(crate) values: Values<T>,
    being_read: AtomicBool,
    being_written: AtomicBool,
    borrow: PhantomData<&'a mut [T]>,
}

impl<T> PinnedWrite<'_, T> {
    pub(crate) fn note_copy(&self, intent: Intent) {
        let flag = if intent == Intent::Read { &self.being_read } else { &self.being_written };
        flag.store(true, Ordering::Relaxed);
    }

    #[inline]
    fn wait_for(&self, flag: &AtomicBool, intent: Intent) {
        if flag.load(Ordering::Acquire) {
            // Whatever fails, the copy is over: its own fence is waited for, or it had no values to copy.
            _ = self.block.wait_for_host(intent);
            flag.store(false, Ordering::Release);
        }
    }
}

impl<T> Deref for PinnedWrite<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.wait_for(&self.being_written, Intent::Read);
        // SAFETY: transfers into the buffer have finished, and to start one takes `&mut self`.
        unsafe { &*self.values.as_ptr() }
    }
}

impl<T> DerefMut for PinnedWrite<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        self.wait_for(&self.being_written, Intent::Read);
        self.wait_for(&self.being_read, Intent::Exclusive);
        // SAFETY: all transfers have finished, and none can start while this borrow lasts.
        unsafe { &mut *self.values.as_ptr() }
    }
}

impl<T: fmt::Debug> fmt::Debug for PinnedRead<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for PinnedWrite<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
