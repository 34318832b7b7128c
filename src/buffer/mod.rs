//! Typed buffers over blocks.

mod device;
mod guards;
mod host;
mod owned;
mod pinned;
mod pitched;
mod transfer;
mod transfer_rows;
mod view;

use std::marker::PhantomData;
use std::ops::Range;

pub use device::{DeviceArray, DeviceBuffer};
pub use guards::{PinnedRead, PinnedWrite};
pub use host::HostBuffer;
pub use owned::Transfer;
pub use pinned::{PinnedArray, PinnedBuffer, PinnedView};
pub use pitched::{PitchedArray, PitchedBuffer, PitchedView};
pub(crate) use view::Span;
pub use view::{DeviceView, OnStream};

use crate::order::Part;
use crate::store::RawBlock;

/// A run of values in host memory that may not be initialised yet.
pub(crate) struct Values<T> {
    address: usize,
    len: usize,
    values: PhantomData<T>,
}

impl<T> Values<T> {
    #[inline]
    pub(crate) fn new(address: usize, len: usize) -> Self {
        Self { address, len, values: PhantomData }
    }

    #[inline]
    fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.len * size_of::<T>()
    }

    #[inline]
    fn part_of(&self, block: &RawBlock) -> Part {
        block.part(self.address, self.addresses().len())
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut [T] {
        // A run with no values may come from a block of another type, at any address.
        let address = if self.len == 0 {
            self.address.next_multiple_of(align_of::<T>())
        } else {
            self.address
        };
        std::ptr::slice_from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address), self.len)
    }

    /// # Safety
    ///
    /// Nobody else uses the memory.
    #[inline]
    pub(crate) unsafe fn zero(&self) {
        // SAFETY: the memory holds `len` values, and the caller has it alone.
        unsafe { self.as_ptr().cast::<T>().write_bytes(0, self.len) }
    }

    /// # Safety
    ///
    /// Nobody else uses the memory, and `values` has the same length.
    #[inline]
    pub(crate) unsafe fn copy_from(&self, values: &[T]) {
        // SAFETY: the caller's promises rule out an overlap and an overrun.
        unsafe { self.as_ptr().cast::<T>().copy_from_nonoverlapping(values.as_ptr(), self.len) }
    }
}
