//! The public handle of the backend, and the calls that a pool makes through it.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, RwLockReadGuard};

use super::api::{Copy2d, Copy2dSide};
use super::capture::{self, unless_capturing};
use super::context::Context;
use super::device::Device;
use super::inspect::CudaInspector;
use super::memory::Memory;
use super::stream::BareStream;
use crate::backend::inspect::Inspector;
use crate::backend::{
    AnyStream, Call, CallLog, Capture, Driver, Fence, RawStream, Rows, Shape, Source, Stopwatch,
    StreamKind, sealed,
};
use crate::error::{Error, Result, code};

/// The most that any device takes in a call for many rows.
const MAX_PITCH: usize = i32::MAX as usize;
const NO_TIMING: u32 = 2;

/// The backend for one context of a real GPU. The driver is loaded at run time.
///
/// ```no_run
/// use stratapool::prelude::*;
///
/// let cuda = Cuda::open(0)?;
/// let stream = cuda.context().new_stream()?;
/// let pool = Pool::builder().device_limit(8 << 30).build(cuda)?;
/// let weights = pool.device(&stream).zeros::<f32>(1 << 20)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Cuda(pub(crate) Arc<Device>);

impl Cuda {
    pub(crate) fn on(context: Arc<Context>) -> Result<Self> {
        Ok(Self(Arc::new(Device::new(context)?)))
    }

    /// Lets the driver's own pool keep up to `bytes` that it is not using, where it would keep none.
    ///
    /// This speeds up the `CudaSlice`s that cannot be replaced, such as those inside a dependency.
    /// That memory is the driver's: no [`Pool`](crate::Pool) counts it or can use it.
    ///
    /// # Errors
    ///
    /// If the device has no driver pool.
    pub fn keep_driver_pool(&self, bytes: usize) -> Result<()> {
        const RELEASE_THRESHOLD: u32 = 4;
        let _entered = self.0.context.enter()?;
        let mut pool = 0;
        // SAFETY: the pool is the device's current one, and the attribute is a 64-bit integer.
        unsafe {
            self.0.api.cuDeviceGetMemPool(&mut pool, self.0.context.device)?;
            self.0.api.cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, &mut (bytes as u64))
        }
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cuda").field("ordinal", &self.0.ordinal()).finish_non_exhaustive()
    }
}

impl sealed::Backend for Cuda {
    fn driver(&self) -> Arc<dyn Driver> {
        self.0.clone()
    }
}

impl Device {
    fn queue(
        &self,
        call: Call,
        stream: RawStream,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _entered = self.api.enter(stream.context)?;
        self.log.note(call, work)
    }
}

impl Driver for Device {
    fn ordinal(&self) -> usize {
        self.context.ordinal
    }

    fn context(&self) -> usize {
        self.context.handle
    }

    fn log(&self) -> &CallLog {
        &self.log
    }

    fn device_memory(self: Arc<Self>) -> Box<dyn Source> {
        Box::new(Memory::on_device(self))
    }

    fn pinned_memory(self: Arc<Self>) -> Box<dyn Source> {
        Box::new(Memory::on_host(self))
    }

    fn overflow_memory(self: Arc<Self>) -> Box<dyn Source> {
        Box::new(Memory::on_host_for_devices(self))
    }

    fn side_stream(&self) -> Result<Box<dyn AnyStream>> {
        const NON_BLOCKING: u32 = 1;
        let (_entered, mut handle) = (self.context.enter()?, 0);
        // SAFETY: it only writes the handle.
        unsafe { self.api.cuStreamCreate(&mut handle, NON_BLOCKING) }?;
        let stream = BareStream::new(&self.context, handle, StreamKind::Kept);
        stream.destroy_on_drop();
        Ok(Box::new(stream))
    }

    fn inspector(self: Arc<Self>) -> Result<Box<dyn Inspector>> {
        Ok(Box::new(CudaInspector::new(&self.context, &self.log, &self.spare_kits)?))
    }

    fn identify(&self, stream: &dyn Any) -> Result<RawStream> {
        if self.context.was_reset() {
            return Err(Error::Driver { call: "using a pool", code: code::CONTEXT_IS_DESTROYED });
        }
        let Some(BareStream { context, handle, .. }) = stream.downcast_ref() else {
            return self.frontend.get().ok_or(Error::WrongContext)?.identify(self, stream);
        };
        self.meet(context.handle, || context.clone())?;
        Ok(RawStream::new(context.handle, *handle))
    }

    fn stream_id(&self, stream: RawStream) -> Option<u64> {
        let handle = Some(stream.handle).filter(|&handle| handle > RawStream::PER_THREAD)?;
        // SAFETY: the caller named the stream, and it is not capturing.
        unsafe { self.api.stream_id(handle) }.ok()?
    }

    fn let_go(&self, stream: Box<dyn AnyStream>) {
        match self.identify(stream.stream()) {
            Ok(raw) => self.api.drop_in(raw.context, stream),
            Err(_) => std::mem::forget(stream),
        }
    }

    fn capture(&self, stream: RawStream) -> Result<Capture> {
        if self.context.was_reset() {
            return Ok(Capture::Off);
        }
        self.graphs.capture(self.api, &self.log, stream)
    }

    fn freeze_captures(&self) -> Option<RwLockReadGuard<'static, usize>> {
        capture::freeze()
    }

    fn sees_all_captures(&self) -> bool {
        capture::all_are_announced()
    }

    fn is_running(&self, stream: RawStream) -> Result<bool> {
        Ok(self.context.was_reset() || capture::is_running(self.api, stream)?)
    }

    fn fence_context(&self, context: usize) -> Result<Option<Fence>> {
        let fence = self.events_of(context)?.plain.take_plain(false, NO_TIMING)?;
        let legacy = RawStream::new(context, RawStream::LEGACY);
        // A capture that nobody announced shows only if it blocks the legacy stream.
        let is_quiet = || self.is_running(legacy) == Ok(true);
        let recorded = unless_capturing(|| is_quiet() && fence.record_context().is_ok());
        Ok((recorded == Some(true)).then(|| Arc::new(fence) as Fence))
    }

    fn drain(&self, context: usize) -> Result<Fence> {
        let mut token = 0;
        // SAFETY: it frees what it allocated, which nothing uses.
        self.queue(Call::WaitOnHost, RawStream::new(context, RawStream::LEGACY), || unsafe {
            self.api.cuMemHostAlloc(&mut token, 1, 0)?;
            self.api.cuMemFreeHost(token)
        })?;
        // A new event has passed.
        self.event(context, true)
    }

    fn wait_for_all(&self) -> Result<()> {
        self.contexts().try_for_each(|context| self.drain(context.handle).map(drop))
    }

    fn event(&self, context: usize, for_capture: bool) -> Result<Fence> {
        Ok(Arc::new(self.events_of(context)?.plain.take_plain(for_capture, NO_TIMING)?))
    }

    unsafe fn zero(&self, stream: RawStream, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.queue(Call::Fill, stream, || unsafe {
            self.api.cuMemsetD8Async(address, 0, len, stream.handle)
        })
    }

    unsafe fn zero_now(&self, address: usize, len: usize) -> Result<()> {
        const NON_BLOCKING: u32 = 1;
        let (api, _entered, mut stream) = (self.api, self.context.enter()?, 0);
        // SAFETY: the stream is ours, and the caller vouches for the range.
        self.log.note(Call::Fill, || unsafe {
            api.cuStreamCreate(&mut stream, NON_BLOCKING)?;
            let zeroed = api.cuMemsetD8Async(address, 0, len, stream);
            zeroed.and(api.cuStreamSynchronize(stream)).and(api.cuStreamDestroy_v2(stream))
        })
    }

    unsafe fn copy_across(
        &self,
        stream: RawStream,
        to: (usize, usize),
        from: (usize, usize),
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.queue(Call::Copy, stream, || unsafe {
            self.api.cuMemcpyPeerAsync(to.0, to.1, from.0, from.1, len, stream.handle)
        })
    }

    unsafe fn copy(&self, stream: RawStream, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.queue(Call::Copy, stream, || unsafe {
            self.api.cuMemcpyAsync(to, from, len, stream.handle)
        })
    }

    unsafe fn zero_2d(&self, stream: RawStream, to: Rows, shape: Shape) -> Option<Result<()>> {
        let Shape { width, height } = shape;
        // SAFETY: the caller vouches for the rows.
        let fill = || unsafe {
            self.api.cuMemsetD2D8Async(to.address, to.pitch, 0, width, height, stream.handle)
        };
        (height != 1 && to.pitch <= MAX_PITCH).then(|| self.queue(Call::Fill, stream, fill))
    }

    unsafe fn copy_2d(
        &self,
        stream: RawStream,
        to: Rows,
        from: Rows,
        Shape { width, height }: Shape,
    ) -> Option<Result<()>> {
        let rows = Copy2d { from: side(from), to: side(to), width, height };
        // SAFETY: the caller vouches for the rows.
        let copy = || unsafe { self.api.cuMemcpy2DAsync_v2(&rows, stream.handle) };
        let fits = height != 1 && to.pitch.max(from.pitch) <= MAX_PITCH;
        fits.then(|| self.queue(Call::Copy, stream, copy))
    }

    fn stopwatch(&self, stream: RawStream) -> Result<Box<dyn Stopwatch>> {
        self.clock.start(stream)
    }

    fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller keeps the stream alive.
        let wait = || unsafe { self.api.cuStreamSynchronize(stream.handle) };
        self.queue(Call::WaitOnHost, stream, wait)
    }

    fn is_pinned(&self, address: usize) -> bool {
        const MEMORY_TYPE: u32 = 2;
        let mut kind = 0;
        // SAFETY: there is one attribute, a 32-bit integer. Unlike the call for a single attribute,
        // this gives 0 for memory unknown to the driver, and not an error for tools to report.
        let ask = |_entered| unsafe {
            self.api.cuPointerGetAttributes(1, &MEMORY_TYPE, &(&raw mut kind), address)
        };
        // To take it for pinned is the safe guess: that only adds a wait.
        self.context.enter().and_then(ask).is_err() || kind != 0
    }
}

/// The driver tells from the address what kind of memory it is.
fn side(Rows { address, pitch }: Rows) -> Copy2dSide {
    const UNIFIED: u32 = 4;
    Copy2dSide { x: 0, y: 0, kind: UNIFIED, host: 0, address, array: 0, pitch }
}
