//! `DevicePtr` and `HostSlice`: copies, fills and libraries, which name their stream.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, SyncOnDrop,
};

use super::convert::defer;
use super::tracker::{OFFERED, Tracker};
use crate::allocator::Held;
use crate::backend::sealed::Stream;
use crate::buffer::{
    DeviceArray, DeviceView, HostBuffer, PinnedArray, PinnedRead, PinnedView, PinnedWrite, Span,
};
use crate::error::{Error, Result};
use crate::order::{Intent, Part, Use};
use crate::store::RawBlock;

const NO_GUARD: SyncOnDrop = SyncOnDrop::Sync(None);

/// The driver has read a pageable source when a copy's call returns, but need not have written a destination.
fn pageable_guard(stream: &CudaStream, intent: Intent) -> SyncOnDrop<'_> {
    SyncOnDrop::Sync((intent != Intent::Read && !stream.may_be_capturing()).then_some(stream))
}

/// Orders `stream` after the block's conflicting uses. The guard records this one.
fn try_guard<'a>(
    (block, part): (&'a RawBlock, Part),
    stream: &'a CudaStream,
    intent: Intent,
) -> Result<SyncOnDrop<'a>> {
    let Some(driver) = &block.shared().driver else { return Ok(pageable_guard(stream, intent)) };
    let raw = driver.identify(stream)?;
    let fence = block.begin(Use { stream: raw, intent, part, tracking: OFFERED })?;
    let Some(fence) = fence else { return Ok(NO_GUARD) };
    // SAFETY: the block keeps the fence until it is next borrowed exclusively, or dropped.
    Ok(unsafe { &*std::ptr::from_ref(Tracker::of(&fence)?) }.guard(stream))
}

/// The address of a span of `block`, and its guard. cudarc goes on after a failure, so a span that is asleep
/// has the null address, which the driver refuses.
fn pointer<'a>(
    block: &'a RawBlock,
    span: &Span,
    stream: &'a CudaStream,
    intent: Intent,
) -> (CUdeviceptr, SyncOnDrop<'a>) {
    match try_guard((block, span.part()), stream, intent) {
        Ok(guard) => (span.address, guard),
        Err(error) => {
            let address = if error == Error::Asleep { 0 } else { span.address };
            defer(error, block, stream);
            (address, NO_GUARD)
        }
    }
}

/// The address of a span that borrows its block, and a guard that outlasts the span.
fn lent_pointer<'a>(
    span: &Span<'a>,
    stream: &'a CudaStream,
    intent: Intent,
) -> (CUdeviceptr, SyncOnDrop<'a>) {
    let Held::Lent(block) = span.block else {
        panic!("the address would outlive its memory: call `as_view` or `as_view_mut` first")
    };
    pointer(block, span, stream, intent)
}

/// What a copy into read-only memory gets: no values, and an error in cudarc's next call.
fn no_destination<'a, T>(stream: &CudaStream) -> (&'a mut [T], SyncOnDrop<'a>) {
    let error = Error::Unsupported("read-only pinned memory is not a destination");
    stream.context().record_err::<()>(Err(error.into()));
    (&mut [], NO_GUARD)
}

/// The values for a copy, and its guard. After a failure there are no values: cudarc makes the copy
/// all the same, and the CPU must not meet it. A guard that synchronised would not do, since cudarc
/// gives up on that when it finds the deferred error.
fn lend<'a, T>(
    values: *mut [T],
    (block, part): (&'a RawBlock, Part),
    stream: &'a CudaStream,
    intent: Intent,
) -> (*mut [T], SyncOnDrop<'a>) {
    match try_guard((block, part), stream, intent) {
        Ok(guard) => (values, guard),
        Err(error) => {
            defer(error, block, stream);
            (std::ptr::slice_from_raw_parts_mut(values.cast(), 0), NO_GUARD)
        }
    }
}

impl<'a, T> DeviceArray<'a, T> {
    /// As [`DeviceView::view_ptr`].
    pub fn view_ptr(self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.view.view_ptr(stream)
    }

    /// As [`DeviceView::view_ptr`], for work that writes.
    pub fn view_ptr_mut(self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        lent_pointer(&self.span, stream, Intent::Write)
    }
}

impl<'a, T> DeviceView<'a, T> {
    /// As `DevicePtr::device_ptr`, but the guard borrows the buffer and not the view, so a function can
    /// return it.
    ///
    /// # Panics
    ///
    /// If this owns its memory, as a whole [`DeviceBuffer`](crate::DeviceBuffer) does. Call
    /// [`as_view`](Self::as_view) on that first.
    pub fn view_ptr(self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        lent_pointer(&self.span, stream, Intent::Read)
    }

    /// The context of the home stream.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream().context()
    }

    /// The device's ordinal.
    pub fn ordinal(&self) -> usize {
        self.context().ordinal()
    }
}

impl<T> DeviceSlice<T> for DeviceView<'_, T> {
    fn len(&self) -> usize {
        self.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream()
    }
}

impl<T> DevicePtr<T> for DeviceView<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        pointer(&self.span.block, &self.span, stream, Intent::Read)
    }
}

impl<T> DeviceSlice<T> for DeviceArray<'_, T> {
    fn len(&self) -> usize {
        self.view.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.view.stream()
    }
}

impl<T> DevicePtr<T> for DeviceArray<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.view.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for DeviceArray<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let intent = self.view.span.write_intent();
        pointer(&self.span.block, &self.span, stream, intent)
    }
}

impl<T> HostSlice<T> for PinnedArray<'_, T> {
    fn len(&self) -> usize {
        self.len()
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        let (values, guard) =
            lend(self.values().as_ptr(), (&self.block, self.part()), stream, Intent::Read);
        // SAFETY: the caller uses the slice only on the stream, which waits for the writes.
        (unsafe { &*values }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        let (values, guard) =
            lend(self.values().as_ptr(), (&self.block, self.part()), stream, self.write_intent());
        // SAFETY: the caller uses the slice only on the stream, which waits for all uses.
        (unsafe { &mut *values }, guard)
    }
}

/// A source only. A copy into it copies nothing, and leaves an error for cudarc's next call.
impl<T> HostSlice<T> for PinnedRead<'_, T> {
    fn len(&self) -> usize {
        (**self).len()
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        let all = std::ptr::from_ref::<[T]>(self).cast_mut();
        let (values, guard) = lend(all, (self.block, self.part), stream, Intent::Read);
        (&self[..values.len()], guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        no_destination(stream)
    }
}

/// A source only, as a [`PinnedRead`] is.
impl<T> HostSlice<T> for PinnedView<'_, T> {
    fn len(&self) -> usize {
        (**self).len()
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        // SAFETY: the caller's promise is the same.
        unsafe { (**self).stream_synced_slice(stream) }
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        no_destination(stream)
    }
}

impl<T> HostSlice<T> for PinnedWrite<'_, T> {
    fn len(&self) -> usize {
        self.values.as_ptr().len()
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        self.note_copy(Intent::Read);
        let (values, guard) =
            lend(self.values.as_ptr(), (self.block, self.part), stream, Intent::Read);
        // SAFETY: the caller uses the slice only on the stream, which waits for the writes.
        (unsafe { &*values }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        self.note_copy(Intent::Write);
        let (values, guard) =
            lend(self.values.as_ptr(), (self.block, self.part), stream, self.write_intent);
        // SAFETY: the caller uses the slice only on the stream, which waits for all uses.
        (unsafe { &mut *values }, guard)
    }
}

impl<T> HostSlice<T> for HostBuffer<T> {
    fn len(&self) -> usize {
        (**self).len()
    }

    unsafe fn stream_synced_slice<'a>(&'a self, _: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        (self, NO_GUARD)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        (self, pageable_guard(stream, Intent::Exclusive))
    }
}
