//! The backend for real GPUs.

mod api;
mod capture;
mod clock;
mod convert;
mod event;
mod inspect;
mod memory;
pub(crate) mod peek;
mod rows;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

pub(crate) use event::CudaFence;

use super::inspect::Inspector;
use super::{
    AnyStream, Backend, Call, CallLog, Capture, Driver, Fence, RawStream, Rows, Shape, Source,
    Stopwatch, StreamKey, StreamKind, sealed,
};
use crate::error::{Error, Result};
use crate::process::thread_id;
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicBool, Mutex};
use api::{Api, Entered};
use convert::failed;
use event::Events;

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
pub struct Cuda(Arc<Device>);

impl Cuda {
    /// The backend for a context that the program already has.
    ///
    /// # Errors
    ///
    /// If the context is lost, or the process has forked or is exiting.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let (api, log) = (Api::load()?, Arc::<CallLog>::default());
        let mut capacity = 0;
        // SAFETY: it only writes the size.
        unsafe { api.cuDeviceTotalMem_v2(&mut capacity, context.cu_device()) }?;
        let events = Arc::new(Events::new(api, context, log.clone()));
        let clock = clock::Clock::new(api, log.clone(), events.clone());
        let (spare_kits, peers, has_peers, graphs) = Default::default();
        Ok(Self(Arc::new(Device {
            api,
            capacity,
            log,
            clock,
            events,
            peers,
            has_peers,
            graphs,
            spare_kits,
        })))
    }

    /// The backend for a device's primary context. Unlike `CudaContext::new`, it does not panic
    /// where there is no driver, and leaves the thread's current context as it was.
    ///
    /// # Errors
    ///
    /// [`Error::NoDriver`] or [`Error::NoDevice`].
    pub fn open(ordinal: usize) -> Result<Self> {
        let api = Api::load()?;
        let count = api.device_count();
        if ordinal >= count {
            return Err(Error::NoDevice { ordinal, count });
        }
        let _restore = api.enter(0)?;
        let context = CudaContext::new(ordinal).map_err(failed("cuDevicePrimaryCtxRetain"))?;
        Self::new(&context)
    }

    /// The context, for making streams and loading kernels.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.0.events.context()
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
        let _entered = self.0.enter()?;
        let mut pool = 0;
        // SAFETY: the pool is the device's current one, and the attribute is a 64-bit integer.
        unsafe {
            self.0.api.cuDeviceGetMemPool(&mut pool, self.context().cu_device())?;
            self.0.api.cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, &mut (bytes as u64))
        }
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cuda").field("ordinal", &self.0.ordinal()).finish_non_exhaustive()
    }
}

impl Backend for Cuda {
    type Stream = CudaStream;
}

impl sealed::Backend for Cuda {
    fn driver(&self) -> Arc<dyn Driver> {
        self.0.clone()
    }
}

/// 0 and 1 both name the legacy stream.
#[inline]
pub(crate) fn raw_handle(handle: usize) -> usize {
    handle.max(RawStream::LEGACY)
}

impl sealed::Stream for CudaStream {
    /// cudarc makes a new `Arc` each time it is asked for a default stream.
    #[inline]
    fn key(this: &Arc<Self>) -> StreamKey {
        let context = Arc::as_ptr(this.context()) as u64;
        match raw_handle(this.cu_stream() as usize) {
            RawStream::LEGACY => [context, 0],
            RawStream::PER_THREAD => [context, thread_id()],
            _ => [Arc::as_ptr(this) as u64, 0],
        }
    }

    #[inline]
    fn may_be_capturing(&self) -> bool {
        let handle = raw_handle(self.cu_stream() as usize);
        let mut status = 0;
        // SAFETY: the stream is alive. A failure, as for want of a context, is for the slow path.
        let check = |api: &Api| unsafe { api.cuStreamIsCapturing(handle, &mut status) }.is_err();
        handle != RawStream::LEGACY && (Api::loaded().is_none_or(check) || status != 0)
    }

    fn kind(&self) -> StreamKind {
        match raw_handle(self.cu_stream() as usize) {
            RawStream::LEGACY => StreamKind::Kept,
            RawStream::PER_THREAD => StreamKind::PerThread,
            _ if peek::owns_its_handle(self) => StreamKind::Kept,
            _ => StreamKind::Borrowed,
        }
    }

    fn can_be_named_again(&self) -> bool {
        self.cu_stream() as usize <= RawStream::PER_THREAD && Arc::strong_count(self.context()) > 1
    }
}

pub(crate) struct Device {
    api: &'static Api,
    capacity: usize,
    log: Arc<CallLog>,
    clock: Arc<clock::Clock>,
    events: Arc<Events>,
    /// The other contexts whose streams have used this one's blocks. An event must belong to the
    /// context of its stream.
    peers: Mutex<Vec<Arc<Events>>>,
    has_peers: AtomicBool,
    graphs: capture::Graphs,
    spare_kits: Mutex<Vec<inspect::Kit>>,
}

impl Device {
    fn enter(&self) -> Result<Entered> {
        self.api.enter(self.context())
    }

    fn meet(&self, other: &Arc<CudaContext>) -> Result<()> {
        self.api.check_usable()?;
        let mut peers = self.peers.lock();
        if peers.iter().all(|peer| peer.context() != other) {
            peers.push(Arc::new(Events::new(self.api, other, self.log.clone())));
            self.has_peers.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Whether a stream of another context may be using `driver`'s memory.
    pub(crate) fn has_peers(driver: &dyn Driver) -> bool {
        let device = (driver as &dyn Any).downcast_ref::<Self>();
        device.is_some_and(|device| device.has_peers.load(Ordering::Acquire))
    }

    fn events_of(&self, context: usize) -> Result<Arc<Events>> {
        if context == self.context() {
            return Ok(self.events.clone());
        }
        let peers = self.peers.lock();
        peers.iter().find(|peer| peer.handle() == context).cloned().ok_or(Error::WrongContext)
    }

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
        self.events.context().ordinal()
    }

    fn context(&self) -> usize {
        self.events.handle()
    }

    fn log(&self) -> &CallLog {
        &self.log
    }

    fn device_memory(self: Arc<Self>) -> Box<dyn Source> {
        Box::new(memory::Memory::on_device(self))
    }

    fn pinned_memory(self: Arc<Self>) -> Box<dyn Source> {
        Box::new(memory::Memory::on_host(self))
    }

    fn inspector(self: Arc<Self>) -> Result<Box<dyn Inspector>> {
        Ok(Box::new(inspect::CudaInspector::new(self)?))
    }

    fn identify(&self, stream: &dyn Any) -> Result<RawStream> {
        let stream: &CudaStream = stream.downcast_ref().ok_or(Error::WrongContext)?;
        let context = stream.context().cu_ctx() as usize;
        if context != self.context() {
            self.meet(stream.context())?;
        }
        Ok(RawStream::new(context, raw_handle(stream.cu_stream() as usize)))
    }

    fn let_go(&self, stream: Box<dyn AnyStream>) {
        match self.enter() {
            Ok(_entered) => drop(stream),
            Err(_) => std::mem::forget(stream),
        }
    }

    fn capture(&self, stream: RawStream) -> Result<Capture> {
        self.graphs.capture(self, stream)
    }

    fn event(&self, context: usize, for_capture: bool) -> Result<Fence> {
        Ok(Arc::new(self.events_of(context)?.take(for_capture)?))
    }

    unsafe fn zero(&self, stream: RawStream, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.queue(Call::Fill, stream, || unsafe {
            self.api.cuMemsetD8Async(address, 0, len, stream.handle)
        })
    }

    unsafe fn copy(&self, stream: RawStream, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.queue(Call::Copy, stream, || unsafe {
            self.api.cuMemcpyAsync(to, from, len, stream.handle)
        })
    }

    unsafe fn zero_rows(&self, stream: RawStream, to: Rows, shape: Shape) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.zero_2d(stream, to, shape) }
    }

    unsafe fn copy_rows(
        &self,
        stream: RawStream,
        to: Rows,
        from: Rows,
        shape: Shape,
    ) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.copy_2d(stream, to, from, shape) }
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
        self.enter().and_then(ask).is_err() || kind != 0
    }
}
