//! Each device's global pool, and the cudarc streams that stand for the program's handles.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use dashmap::DashMap;
use rustc_hash::FxBuildHasher;
use stratapool::cudarc::driver::{CudaContext, CudaStream};
use stratapool::{Cuda, Pool};

use crate::driver::{Driver, Handle};
use crate::status::{Failure, Result, Status};

pub(crate) struct Device {
    pub pool: Pool,
    legacy: Arc<CudaStream>,
    per_thread: Arc<CudaStream>,
    /// The pool tells streams apart by their `Arc`, and gives one its own freed blocks with no wait.
    /// So a new stream that got a destroyed one's handle must get a new `Arc`: its id shows that.
    homes: DashMap<Handle, (Option<u64>, Arc<CudaStream>), FxBuildHasher>,
}

static DEVICES: OnceLock<Box<[OnceLock<Device>]>> = OnceLock::new();
static OPENING: Mutex<()> = Mutex::new(());

/// The devices that have been used.
pub(crate) fn opened() -> impl Iterator<Item = &'static Device> {
    DEVICES.get().into_iter().flatten().filter_map(OnceLock::get)
}

/// Checks a device's number, as far as that can be done without starting the driver.
pub(crate) fn index(ordinal: c_int) -> Result<usize> {
    let index = usize::try_from(ordinal)
        .map_err(|_| Failure::invalid(format!("bad device {ordinal}: it is negative")))?;
    match Driver::if_started().map(|driver| driver.device_count) {
        Some(count) if index >= count => {
            let text = format!("no CUDA device {ordinal}: the driver sees {count}");
            Err(Failure::new(Status::NoDevice, text))
        }
        _ => Ok(index),
    }
}

impl Device {
    /// The first use of a device makes its primary context, if nobody has.
    #[inline]
    pub(crate) fn get(ordinal: c_int) -> Result<&'static Self> {
        let count = Driver::get()?.device_count;
        let index = index(ordinal)?;
        let slot = &DEVICES.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect())[index];
        slot.get().map_or_else(|| Self::open(index, slot), Ok)
    }

    #[cold]
    fn open(index: usize, slot: &'static OnceLock<Self>) -> Result<&'static Self> {
        let _alone = OPENING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = slot.get() {
            return Ok(device);
        }
        let context = Cuda::open(index)?.context().clone();
        let pool = stratapool::global(&context)?;
        // `cudaDeviceEnablePeerAccess` does not reach mapped pages, and the frameworks rely on it.
        // Devices that cannot be peers are no worse off for the attempt.
        for other in opened() {
            _ = pool.allow_peer(other.pool.backend());
            _ = other.pool.allow_peer(pool.backend());
        }
        let (legacy, per_thread) = (context.default_stream(), context.per_thread_stream());
        Ok(slot.get_or_init(|| Self { pool, legacy, per_thread, homes: DashMap::default() }))
    }

    fn context(&self) -> &Arc<CudaContext> {
        self.legacy.context()
    }

    pub(crate) fn ordinal(&self) -> usize {
        self.context().ordinal()
    }

    fn default_stream(&self, handle: Handle) -> &Arc<CudaStream> {
        if handle == Handle::PER_THREAD { &self.per_thread } else { &self.legacy }
    }

    /// Calls `allocate` with the stream that stands for `handle` as a home of blocks.
    ///
    /// # Safety
    ///
    /// The stream is alive, and `id` is its own.
    #[inline]
    pub(crate) unsafe fn with_home<T>(
        &self,
        handle: Handle,
        id: Option<u64>,
        allocate: impl FnOnce(&Arc<CudaStream>) -> Result<T>,
    ) -> Result<T> {
        if handle.is_default() {
            return allocate(self.default_stream(handle));
        }
        // A capture hides the id, and needs none: it inherits no block that is still in use.
        let known = self.homes.get(&handle).filter(|home| id.is_none() || home.0 == id);
        if let Some(stream) = known.map(|home| home.1.clone()) {
            return allocate(&stream);
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { self.stream(handle) }?;
        if stream.context().ordinal() != self.ordinal() {
            let (its, asked) = (stream.context().ordinal(), self.ordinal());
            return Err(Failure::invalid(format!("the stream is on device {its}, not {asked}")));
        }
        self.homes.insert(handle, (id, stream.clone()));
        allocate(&stream)
    }

    /// A stream of any device, for use during this call. A default stream is this device's.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    pub(crate) unsafe fn stream(&self, handle: Handle) -> Result<Arc<CudaStream>> {
        if handle.is_default() {
            return Ok(self.default_stream(handle).clone());
        }
        let driver = Driver::get()?;
        // SAFETY: the caller's promise.
        let context = unsafe { driver.context(handle) }?;
        let has_it = |device: &&Self| device.context().cu_ctx() as usize == context;
        let device = match opened().find(has_it) {
            Some(device) => Some(device),
            // SAFETY: the context of a live stream is alive.
            None => Some(Self::get(unsafe { driver.device_of(context) }?)?).filter(has_it),
        };
        let device = device.ok_or_else(|| {
            Failure::invalid("the stream does not belong to its device's primary context")
        })?;
        // SAFETY: the stream is this context's. The pool uses a borrowed handle only in a call that
        // is given it, and in the drop of a block whose home it is, which `blocks` allows only when
        // the free names the same handle.
        Ok(unsafe { device.context().wrap_borrowed_stream(handle.0 as _) })
    }

    /// Returns idle memory, and forgets the streams that the pool then lets go of.
    pub(crate) fn trim(&self) -> Result<usize> {
        let released = self.pool.trim();
        self.homes.retain(|_, (_, stream)| Arc::strong_count(stream) > 1);
        Ok(released?)
    }
}
