//! What the driver knows of a bare stream handle. A Rust program's streams carry this with them.
//!
//! The calls are looked up by name, since cudarc's panic when one is missing.

use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;

use libloading::Library;
use stratapool::{Cuda, Error};

use crate::process;
use crate::status::{Failure, Result, Status};

/// A `CUstream`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Handle(pub usize);

impl Handle {
    pub(crate) const PER_THREAD: Self = Self(2);

    /// Whether this is null, the legacy stream or the per-thread one, which every context has.
    pub(crate) fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Capture {
    Off,
    Active,
    Invalidated,
}

type Query<T> = unsafe extern "system" fn(usize, &mut T) -> c_uint;

pub(crate) struct Driver {
    pub device_count: usize,
    is_capturing: Query<c_uint>,
    context_of: Query<usize>,
    /// Since CUDA 12.0.
    id_of: Option<Query<u64>>,
    push_context: unsafe extern "system" fn(usize) -> c_uint,
    pop_context: unsafe extern "system" fn(&mut usize) -> c_uint,
    current_device: unsafe extern "system" fn(&mut c_int) -> c_uint,
}

static DRIVER: OnceLock<std::result::Result<Driver, Error>> = OnceLock::new();

fn check(call: &str, code: c_uint) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Failure::new(Status::Driver, format!("{call} failed (CUDA error {code})"))),
    }
}

impl Driver {
    /// Starts the driver, once. That makes no context.
    #[inline]
    pub(crate) fn get() -> Result<&'static Self> {
        process::check_driver_usable()?;
        Ok(DRIVER.get_or_init(Self::start).as_ref().map_err(Clone::clone)?)
    }

    pub(crate) fn if_started() -> Option<&'static Self> {
        DRIVER.get()?.as_ref().ok()
    }

    fn start() -> std::result::Result<Self, Error> {
        process::watch_forks();
        // No machine has this device, and the refusal says how many it does have.
        let device_count = match Cuda::open(usize::MAX) {
            Err(Error::NoDevice { count, .. }) => count,
            outcome => outcome.map(|_| 0)?,
        };
        process::watch_exit();
        let missing = |error: libloading::Error| Error::NoDriver(error.to_string().into());
        // SAFETY: the pool has loaded the same library already.
        let library =
            unsafe { Library::new("libcuda.so.1").or_else(|_| Library::new("libcuda.so")) };
        let library = Box::leak(Box::new(library.map_err(missing)?));
        // SAFETY: the signatures are those in `cuda.h`, and the library is never unloaded.
        unsafe {
            Ok(Self {
                device_count,
                is_capturing: *library.get("cuStreamIsCapturing").map_err(missing)?,
                context_of: *library.get("cuStreamGetCtx").map_err(missing)?,
                id_of: library.get("cuStreamGetId").ok().map(|symbol| *symbol),
                push_context: *library.get("cuCtxPushCurrent_v2").map_err(missing)?,
                pop_context: *library.get("cuCtxPopCurrent_v2").map_err(missing)?,
                current_device: *library.get("cuCtxGetDevice").map_err(missing)?,
            })
        }
    }

    /// A default stream counts as not capturing: to ask about one needs a current context.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    pub(crate) unsafe fn capture(&self, stream: Handle) -> Result<Capture> {
        let mut status = 0;
        if !stream.is_default() {
            // SAFETY: the caller's promise.
            check("cuStreamIsCapturing", unsafe { (self.is_capturing)(stream.0, &mut status) })?;
        }
        Ok(match status {
            0 => Capture::Off,
            1 => Capture::Active,
            _ => Capture::Invalidated,
        })
    }

    /// A number that no other stream of the process ever has, if this driver can tell. A default
    /// stream needs none, and to ask during a capture would invalidate it.
    ///
    /// # Safety
    ///
    /// The stream is alive, and `capture` is its state.
    pub(crate) unsafe fn id(&self, stream: Handle, capture: Capture) -> Result<Option<u64>> {
        let can_ask = capture == Capture::Off && !stream.is_default();
        let Some(id_of) = self.id_of.filter(|_| can_ask) else { return Ok(None) };
        let mut id = 0;
        // SAFETY: the caller's promise.
        check("cuStreamGetId", unsafe { id_of(stream.0, &mut id) }).map(|()| Some(id))
    }

    /// # Safety
    ///
    /// The stream is alive, and not a default one.
    pub(crate) unsafe fn context(&self, stream: Handle) -> Result<usize> {
        let mut context = 0;
        // SAFETY: the caller's promise.
        check("cuStreamGetCtx", unsafe { (self.context_of)(stream.0, &mut context) })?;
        Ok(context)
    }

    /// # Safety
    ///
    /// The context is alive.
    pub(crate) unsafe fn device_of(&self, context: usize) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: the caller's promise. The thread's own context is put back.
        unsafe {
            check("cuCtxPushCurrent", (self.push_context)(context))?;
            let asked = check("cuCtxGetDevice", (self.current_device)(&mut device));
            check("cuCtxPopCurrent", (self.pop_context)(&mut 0)).and(asked)?;
        }
        Ok(device)
    }
}
