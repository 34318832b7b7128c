//! The driver's entry points, looked up by name.
//!
//! cudarc's own bindings panic when the library or a symbol is missing, and their enums depend on the
//! CUDA version that the application picked. These do neither.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_int, c_uint, c_void};

use libloading::Library;

use crate::error::{Error, Result, code};
use crate::process::{self, ForkEpoch};
use crate::sync::unmodelled::OnceLock;

/// Any of the driver's opaque pointers, or an address.
pub(crate) type Handle = usize;

#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Location {
    pub kind: c_uint,
    pub id: c_int,
}

impl Location {
    pub const DEVICE: c_uint = 1;
    pub const HOST_NUMA: c_uint = 3;
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(crate) struct PageProperties {
    pub kind: c_uint,
    pub handle_types: c_uint,
    pub location: Location,
    pub win32_metadata: usize,
    pub compression: u8,
    pub rdma_capable: u8,
    pub reserved: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Grant {
    pub location: Location,
    pub flags: c_uint,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub(crate) struct Copy2d {
    pub from: Copy2dSide,
    pub to: Copy2dSide,
    pub width: usize,
    pub height: usize,
}

#[repr(C)]
pub(crate) struct Copy2dSide {
    pub x: usize,
    pub y: usize,
    pub kind: c_uint,
    pub host: Handle,
    pub address: Handle,
    pub array: Handle,
    pub pitch: usize,
}

macro_rules! entry_points {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {
        pub(crate) struct Api {
            fork_epoch: ForkEpoch,
            $($name: Option<unsafe extern "system" fn($($kind),*) -> c_uint>,)*
        }

        impl Api {
            fn look_up(library: &'static Library) -> Self {
                Self {
                    fork_epoch: ForkEpoch::now(),
                    // SAFETY: the signature is the one in `cuda.h`, and the library is never unloaded.
                    $($name: unsafe { library.get(stringify!($name)) }.ok().map(|symbol| *symbol),)*
                }
            }

            $(
                #[inline]
                pub(crate) unsafe fn $name(&self, $($argument: $kind),*) -> Result<()> {
                    // SAFETY: the caller keeps the driver's contract.
                    match self.$name.map_or(code::NOT_FOUND, |call| unsafe { call($($argument),*) }) {
                        0 => Ok(()),
                        code => Err(Error::Driver { call: stringify!($name), code }),
                    }
                }
            )*
        }
    };
}

entry_points! {
    cuInit(flags: c_uint);
    cuDeviceGetCount(count: &mut c_int);
    cuDeviceGetAttribute(value: &mut c_int, attribute: c_uint, device: c_int);
    cuDeviceTotalMem_v2(bytes: &mut usize, device: c_int);
    cuDeviceCanAccessPeer(possible: &mut c_int, device: c_int, peer: c_int);
    cuDeviceGetMemPool(pool: &mut Handle, device: c_int);
    cuMemPoolSetAttribute(pool: Handle, attribute: c_uint, value: &mut u64);
    cuCtxGetCurrent(context: &mut Handle);
    cuCtxSetCurrent(context: Handle);
    cuCtxEnablePeerAccess(peer: Handle, flags: c_uint);
    cuThreadExchangeStreamCaptureMode(mode: &mut c_uint);
    cuPointerGetAttributes(count: c_uint, which: &c_uint, values: &*mut c_uint, address: Handle);

    cuMemGetAllocationGranularity(bytes: &mut usize, properties: &PageProperties, option: c_uint);
    cuMemAddressReserve(start: &mut Handle, len: usize, align: usize, hint: Handle, flags: u64);
    cuMemAddressFree(start: Handle, len: usize);
    cuMemCreate(page: &mut u64, len: usize, properties: &PageProperties, flags: u64);
    cuMemRelease(page: u64);
    cuMemMap(address: Handle, len: usize, offset: usize, page: u64, flags: u64);
    cuMemSetAccess(start: Handle, len: usize, grants: *const Grant, count: usize);
    cuMemUnmap(address: Handle, len: usize);
    cuMemAlloc_v2(start: &mut Handle, len: usize);
    cuMemFree_v2(start: Handle);
    cuMemHostAlloc(start: &mut Handle, len: usize, flags: c_uint);
    cuMemFreeHost(start: Handle);
    cuMemHostRegister_v2(start: Handle, len: usize, flags: c_uint);
    cuMemHostUnregister(start: Handle);

    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventSynchronize(event: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuMemsetD8Async(address: Handle, value: u8, len: usize, stream: Handle);
    cuMemcpyAsync(to: Handle, from: Handle, len: usize, stream: Handle);
    cuMemsetD2D8Async(
        address: Handle, pitch: usize, value: u8, width: usize, height: usize, stream: Handle
    );
    cuMemcpy2DAsync_v2(copy: &Copy2d, stream: Handle);

    cuEventCreate(event: &mut Handle, flags: c_uint);
    cuEventDestroy_v2(event: Handle);
    cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle);
    cuStreamCreateWithPriority(stream: &mut Handle, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: Handle);

    cuModuleLoadData(module: &mut Handle, image: *const c_void);
    cuModuleGetFunction(kernel: &mut Handle, module: Handle, name: *const std::ffi::c_char);
    cuStreamCreate(stream: &mut Handle, flags: c_uint);
    cuStreamSynchronize(stream: Handle);
    cuLaunchKernel(
        kernel: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: Handle, arguments: *const *const c_void, extra: *const *const c_void
    );

    cuStreamIsCapturing(stream: Handle, status: &mut c_uint);
    cuStreamGetCaptureInfo_v2(
        stream: Handle, status: &mut c_uint, id: &mut u64, graph: &mut Handle,
        dependencies: *mut Handle, count: *mut usize
    );
    cuUserObjectCreate(
        object: &mut Handle, data: *const c_void, destroy: unsafe extern "system" fn(*const c_void),
        references: c_uint, flags: c_uint
    );
    cuUserObjectRelease(object: Handle, references: c_uint);
    cuGraphRetainUserObject(graph: Handle, object: Handle, references: c_uint, flags: c_uint);
}

static API: OnceLock<Result<Api>> = OnceLock::new();

impl Api {
    /// Loads and starts the driver, once.
    pub(crate) fn load() -> Result<&'static Self> {
        let api = API.get_or_init(Self::start).as_ref().map_err(Clone::clone)?;
        api.check_usable().map(|()| api)
    }

    /// The driver, if a backend has loaded it and the process is not exiting.
    #[inline]
    pub(crate) fn loaded() -> Option<&'static Self> {
        API.get()?.as_ref().ok().filter(|_| process::check_running().is_ok())
    }

    fn start() -> Result<Self> {
        // The bare name comes last, since it is often the toolkit's stub.
        let names: &[&str] =
            if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };
        // SAFETY: the driver's initialisers are safe to run.
        let library = names.iter().find_map(|&name| unsafe { Library::new(name) }.ok());
        let library = library
            .ok_or_else(|| Error::NoDriver(format!("{} cannot be loaded", names[0]).into()))?;
        let api = Self::look_up(Box::leak(Box::new(library)));
        // SAFETY: this call has no preconditions.
        match unsafe { api.cuInit(0) } {
            Ok(()) | Err(Error::Driver { code: code::NO_DEVICE, .. }) => process::watch_exit(),
            Err(error) => return Err(Error::NoDriver(error.to_string().into())),
        }
        Ok(api)
    }

    /// No call is safe in a forked child, or once the process has begun to exit.
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.fork_epoch.check()?;
        process::check_running()
    }

    pub(crate) fn device_count(&self) -> usize {
        let mut count = 0;
        // SAFETY: it only writes the count. It fails where `cuInit` found no device.
        _ = unsafe { self.cuDeviceGetCount(&mut count) };
        count as usize
    }

    /// `None` if this driver does not know the attribute.
    pub(crate) fn attribute(&self, attribute: c_uint, device: c_int) -> Option<c_int> {
        let mut value = 0;
        // SAFETY: it only writes the value.
        unsafe { self.cuDeviceGetAttribute(&mut value, attribute, device) }.ok().map(|()| value)
    }

    /// Makes `context` current, and lets this thread call the driver during another's capture, until
    /// the guard drops. That also undoes any binding that cudarc does meanwhile.
    pub(crate) fn enter(&'static self, context: Handle) -> Result<Entered> {
        const RELAXED: c_uint = 2;
        self.fork_epoch.check()?;
        let _exit = process::delay_exit()?;
        let (mut outer_context, mut outer_mode) = (0, RELAXED);
        // SAFETY: these change only this thread's state. The caller keeps the context alive.
        unsafe {
            self.cuCtxGetCurrent(&mut outer_context)?;
            self.cuThreadExchangeStreamCaptureMode(&mut outer_mode)?;
            let entered = Entered { api: self, outer_context, outer_mode, _exit };
            if outer_context != context {
                self.cuCtxSetCurrent(context)?;
            }
            Ok(entered)
        }
    }
}

#[must_use]
pub(crate) struct Entered {
    api: &'static Api,
    outer_context: Handle,
    outer_mode: c_uint,
    /// The driver's teardown must not meet a call that is under way.
    _exit: process::ExitDelay,
}

impl Entered {
    /// A destroyed context must not be made current again.
    pub(crate) fn note_destroyed(&mut self, context: Handle) {
        if self.outer_context == context {
            self.outer_context = 0;
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        let mut current = 0;
        // SAFETY: these put back this thread's own earlier state.
        unsafe {
            _ = self.api.cuThreadExchangeStreamCaptureMode(&mut self.outer_mode);
            if self.api.cuCtxGetCurrent(&mut current).is_err() || current != self.outer_context {
                _ = self.api.cuCtxSetCurrent(self.outer_context);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemAccessDesc, CUmemAllocationProp, CUmemLocation};

    use super::*;

    macro_rules! same_layout {
        ($ours:ty, $theirs:ty $(, $($our:ident).+ = $($their:ident).+)*) => {
            assert_eq!(std::alloc::Layout::new::<$ours>(), std::alloc::Layout::new::<$theirs>());
            $(assert_eq!(offset_of!($ours, $($our).+), offset_of!($theirs, $($their).+));)*
        };
    }

    /// cudarc's types are generated from `cuda.h`.
    #[test]
    fn structs_are_laid_out_as_in_the_header() {
        same_layout! { Location, CUmemLocation, kind = type_ }
        same_layout! { Grant, CUmemAccessDesc, location = location, flags = flags }
        same_layout! {
            PageProperties, CUmemAllocationProp, kind = type_, handle_types = requestedHandleTypes,
            location = location, win32_metadata = win32HandleMetaData,
            compression = allocFlags.compressionType, rdma_capable = allocFlags.gpuDirectRDMACapable
        }
        same_layout! {
            Copy2d, CUDA_MEMCPY2D, width = WidthInBytes, height = Height,
            from.x = srcXInBytes, from.y = srcY, from.kind = srcMemoryType, from.host = srcHost,
            from.address = srcDevice, from.array = srcArray, from.pitch = srcPitch,
            to.x = dstXInBytes, to.kind = dstMemoryType, to.address = dstDevice, to.pitch = dstPitch
        }
    }
}
