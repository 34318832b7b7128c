//! The guards through which the CPU uses pinned memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::Values;
use crate::debug::{Debugger, Reading};
use crate::order::{Intent, Part};
use crate::store::RawBlock;
use crate::sync::{AtomicBool, Ordering};

/// The values of a [`PinnedArray`](crate::PinnedArray), to read. It derefs to `[T]`.
pub struct PinnedRead<'a, T> {
    pub(crate) block: &'a RawBlock,
    pub(crate) part: Part,
    values: Values<T>,
    /// The guard has no `Drop` of its own, which would make its borrow last to the end of its scope.
    _watch: Option<Reading>,
    borrow: PhantomData<&'a [T]>,
}

impl<'a, T> PinnedRead<'a, T> {
    /// The transfers into the values have finished, and none can start during `'a`.
    #[inline]
    pub(super) fn new(block: &'a RawBlock, values: Values<T>) -> Self {
        let _watch = Debugger::on_read(block, values.addresses());
        Self { block, part: values.part_of(block), values, _watch, borrow: PhantomData }
    }
}

impl<T> Deref for PinnedRead<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: transfers into the buffer have finished, and none can start while it is borrowed.
        unsafe { &*self.values.as_ptr() }
    }
}

/// The values of a [`PinnedArray`](crate::PinnedArray), to change. It derefs to `[T]`. If it is passed to cudarc, the next
/// deref waits for that copy.
pub struct PinnedWrite<'a, T> {
    pub(crate) block: &'a RawBlock,
    pub(crate) part: Part,
    /// What a write of the part is.
    pub(crate) write_intent: Intent,
    pub(crate) values: Values<T>,
    being_read: AtomicBool,
    being_written: AtomicBool,
    borrow: PhantomData<&'a mut [T]>,
}

impl<'a, T> PinnedWrite<'a, T> {
    /// All transfers of the values have finished, and nobody else can start one during `'a`.
    #[inline]
    pub(super) fn new(block: &'a RawBlock, values: Values<T>, write_intent: Intent) -> Self {
        let (part, (being_read, being_written)) = (values.part_of(block), Default::default());
        Self { block, part, write_intent, values, being_read, being_written, borrow: PhantomData }
    }

    pub(crate) fn note_copy(&self, intent: Intent) {
        let flag = if intent == Intent::Read { &self.being_read } else { &self.being_written };
        flag.store(true, Ordering::Relaxed);
    }

    #[inline]
    fn wait_for(&self, flag: &AtomicBool, intent: Intent) {
        if flag.load(Ordering::Acquire) {
            // Whatever fails, the copy is over: its own fence is waited for, or it had no values to copy.
            _ = self.block.wait_for_host(intent, self.part);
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
        self.wait_for(&self.being_read, self.write_intent);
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
