//! cudarc's contexts and streams, as those of the [`Cuda`] backend.

use std::any::Any;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

use super::convert::failed;
use super::peek;
use crate::backend::cuda::{self, Api, Context, Cuda, Device, Frontend, raw_handle};
use crate::backend::{Backend, BackendStream, RawStream, StreamKey, StreamKind, sealed};
use crate::error::{Error, Result};
use crate::sync::Ordering;
use crate::thread::ThreadId;

fn hold(api: &'static Api, context: &Arc<CudaContext>) -> Arc<Context> {
    let handle = context.cu_ctx() as usize;
    Context::new(api, handle, context.cu_device(), context.ordinal(), context.clone())
}

impl Cuda {
    /// The backend for a context that the program already has.
    ///
    /// # Errors
    ///
    /// If the context is lost, or the process has forked or is exiting.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let cuda = Self::on(hold(Api::load()?, context))?;
        cuda.attach(context);
        Ok(cuda)
    }

    /// The backend for a device's primary context. Unlike `CudaContext::new`, it does not panic
    /// where there is no driver, and leaves the thread's current context as it was.
    ///
    /// # Errors
    ///
    /// [`Error::NoDriver`] or [`Error::NoDevice`].
    pub fn open(ordinal: usize) -> Result<Self> {
        // cudarc binds the context, which changes nothing if that is current already.
        let primary = Context::primary(ordinal)?;
        let _entered = primary.enter()?;
        Self::new(&CudaContext::new(ordinal).map_err(failed("cuDevicePrimaryCtxRetain"))?)
    }

    /// The context, for making streams and loading kernels.
    pub fn context(&self) -> &Arc<CudaContext> {
        let frontend = self.0.frontend.get().map(|frontend| &**frontend as &dyn Any);
        frontend.and_then(<dyn Any>::downcast_ref).expect("attached before a program gets it")
    }

    /// Whether it was this very object that the backend got.
    #[inline]
    pub(super) fn is_attached_to(&self, context: &Arc<CudaContext>) -> bool {
        self.0.frontend_address.load(Ordering::Relaxed) == Arc::as_ptr(context).addr()
    }

    /// Lets the backend take cudarc's streams. `context` is its own.
    #[inline]
    pub(super) fn attach(&self, context: &Arc<CudaContext>) {
        self.0.frontend.get_or_init(|| {
            self.0.frontend_address.store(Arc::as_ptr(context).addr(), Ordering::Relaxed);
            Box::new(context.clone())
        });
    }
}

impl Backend for Cuda {
    type Stream = CudaStream;

    fn new_stream(&self) -> Result<Arc<CudaStream>> {
        self.context().new_stream().map_err(failed("cuStreamCreate"))
    }
}

impl BackendStream for CudaStream {
    fn synchronize(&self) -> Result<()> {
        CudaStream::synchronize(self).map_err(failed("cuStreamSynchronize"))
    }
}

impl Frontend for Arc<CudaContext> {
    fn identify(&self, device: &Device, stream: &dyn Any) -> Result<RawStream> {
        let stream: &CudaStream = stream.downcast_ref().ok_or(Error::WrongContext)?;
        let context = stream.context().cu_ctx() as usize;
        device.meet(context, || hold(device.api, stream.context()))?;
        Ok(RawStream::new(context, raw_handle(stream.cu_stream() as usize)))
    }
}

impl sealed::Stream for CudaStream {
    /// cudarc makes a new `Arc` each time it is asked for a default stream.
    #[inline]
    fn key(this: &Arc<Self>) -> StreamKey {
        let context = Arc::as_ptr(this.context()) as u64;
        match raw_handle(this.cu_stream() as usize) {
            RawStream::LEGACY => [context, 0],
            RawStream::PER_THREAD => [context, ThreadId::current().bits()],
            _ => [Arc::as_ptr(this) as u64, 0],
        }
    }

    #[inline]
    fn may_be_capturing(&self) -> bool {
        cuda::may_be_capturing(self.cu_stream() as usize)
    }

    fn kind(&self) -> StreamKind {
        match cuda::kind_of(self.cu_stream() as usize) {
            StreamKind::Borrowed if peek::owns_its_handle(self) => StreamKind::Kept,
            kind => kind,
        }
    }

    fn can_be_named_again(&self) -> bool {
        self.cu_stream() as usize <= RawStream::PER_THREAD && Arc::strong_count(self.context()) > 1
    }
}
