//! `DevicePtr` and `HostSlice`: copies, fills and libraries, which name their stream.

use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, HostSlice, SyncOnDrop,
};

use super::defer;
use crate::backend::cuda::CudaFence;
use crate::backend::sealed::Stream;
use crate::buffer::{DeviceArray, DeviceView, HostBuffer, PinnedArray, PinnedRead, PinnedWrite};
use crate::error::{Error, Result};
use crate::order::{Intent, Proof, Use};
use crate::store::Lease;

/// Orders `stream` after the block's conflicting uses. The guard records this one.
fn guard<'a>(block: &'a Lease, stream: &'a CudaStream, intent: Intent) -> SyncOnDrop<'a> {
    let begin = || -> Result<Option<&'a CudaFence>> {
        let Some(driver) = &block.shared().driver else { return Ok(None) };
        let raw = driver.identify(stream)?;
        let fence = block.begin(Use { stream: raw, intent, proof: Proof::Offered })?;
        // SAFETY: the block keeps the fence until it is next borrowed exclusively, or dropped.
        Ok(fence
            .as_ref()
            .and_then(CudaFence::of)
            .map(|fence| unsafe { &*std::ptr::from_ref(fence) }))
    };
    match begin() {
        Ok(Some(fence)) => fence.guard(stream),
        Ok(None) => SyncOnDrop::Sync(None),
        Err(error) => {
            defer(error, block, stream);
            // cudarc queues the work all the same, and the CPU must not meet it.
            let is_on_host = block.home().is_none() && !block.shared().birth.is_inherited();
            SyncOnDrop::Sync((is_on_host && !stream.may_be_capturing()).then_some(stream))
        }
    }
}

impl<T> DeviceView<'_, T> {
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
        (self.address(), guard(&self.span.block, stream, Intent::Read))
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
        (self.address(), guard(&self.span.block, stream, intent))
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
        // SAFETY: the caller uses the slice only on the stream, which waits for the writes.
        (unsafe { &*self.values().as_ptr() }, guard(&self.block, stream, Intent::Read))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        // SAFETY: the caller uses the slice only on the stream, which waits for all uses.
        (unsafe { &mut *self.values().as_ptr() }, guard(&self.block, stream, Intent::Exclusive))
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
        (self, guard(self.block, stream, Intent::Read))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        stream
            .context()
            .record_err::<()>(Err(Error::Unsupported("a read guard is not a destination").into()));
        (&mut [], SyncOnDrop::Sync(None))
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
        // SAFETY: the caller uses the slice only on the stream, which waits for the writes.
        (unsafe { &*self.values.as_ptr() }, guard(self.block, stream, Intent::Read))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        self.note_copy(Intent::Write);
        // SAFETY: the caller uses the slice only on the stream, which waits for all uses.
        (unsafe { &mut *self.values.as_ptr() }, guard(self.block, stream, Intent::Exclusive))
    }
}

/// The driver is done with pageable memory when a copy's call returns.
impl<T> HostSlice<T> for HostBuffer<T> {
    fn len(&self) -> usize {
        (**self).len()
    }

    unsafe fn stream_synced_slice<'a>(&'a self, _: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        (self, SyncOnDrop::Sync(None))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        _: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        (self, SyncOnDrop::Sync(None))
    }
}
