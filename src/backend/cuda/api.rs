//! The driver's entry points, looked up by name.
//!
//! cudarc's own bindings panic when the library or a symbol is missing, and their enums depend on the
//! CUDA version that the application picked. These do neither.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

use super::library;
use crate::backend::lifetimes::Inside;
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

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub(crate) const FILE_DESCRIPTOR: c_uint = 1;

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

impl Grant {
    pub(crate) fn to(location: Location) -> Self {
        const READ_WRITE: c_uint = 3;
        Self { location, flags: READ_WRITE }
    }
}

/// `CUDA_MEMSET_NODE_PARAMS`: rows of `width` elements, each of `element` bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Fill {
    pub to: usize,
    pub pitch: usize,
    pub value: u32,
    pub element: u32,
    pub width: usize,
    pub height: usize,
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
            /// # Safety
            ///
            /// As for [`start`](Self::start).
            unsafe fn look_up(resolve: impl Fn(&str) -> Option<NonNull<c_void>>) -> Self {
                Self {
                    fork_epoch: ForkEpoch::now(),
                    // SAFETY: the address is that of the function whose signature `cuda.h` gives.
                    $($name: unsafe {
                        transmute::<
                            Option<NonNull<c_void>>,
                            Option<unsafe extern "system" fn($($kind),*) -> c_uint>,
                        >(resolve(stringify!($name)))
                    },)*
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
    cuDeviceGet(device: &mut c_int, ordinal: c_int);
    cuDeviceGetCount(count: &mut c_int);
    cuDeviceGetAttribute(value: &mut c_int, attribute: c_uint, device: c_int);
    cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    cuDeviceTotalMem_v2(bytes: &mut usize, device: c_int);
    cuDeviceCanAccessPeer(possible: &mut c_int, device: c_int, peer: c_int);
    cuDeviceGetMemPool(pool: &mut Handle, device: c_int);
    cuMemPoolSetAttribute(pool: Handle, attribute: c_uint, value: &mut u64);
    cuCtxGetCurrent(context: &mut Handle);
    cuCtxGetId(context: Handle, id: &mut u64);
    cuCtxRecordEvent(context: Handle, event: Handle);
    cuCtxGetDevice(device: &mut c_int);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: &mut Handle);
    cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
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
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuMemsetD8Async(address: Handle, value: u8, len: usize, stream: Handle);
    cuMemsetD16Async(address: Handle, value: u16, len: usize, stream: Handle);
    cuMemsetD32Async(address: Handle, value: u32, len: usize, stream: Handle);
    cuMemcpyAsync(to: Handle, from: Handle, len: usize, stream: Handle);
    cuMemcpyPeerAsync(
        to: Handle, to_context: Handle, from: Handle, from_context: Handle, len: usize, stream: Handle
    );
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

    cuCtxSynchronize();
    cuCtxGetFlags(flags: &mut c_uint);
    cuCtxSetFlags(flags: c_uint);
    cuDeviceGetDefaultMemPool(pool: &mut Handle, device: c_int);
    cuMemGetAddressRange_v2(start: &mut Handle, len: &mut usize, address: Handle);
    cuMemRetainAllocationHandle(page: &mut u64, address: Handle);
    cuMemExportToShareableHandle(file: &mut c_int, page: u64, kind: c_uint, flags: u64);
    cuMemImportFromShareableHandle(page: &mut u64, file: usize, kind: c_uint);

    cuStreamGetCtx(stream: Handle, context: &mut Handle);
    cuStreamGetCtx_v2(stream: Handle, context: &mut Handle, green_context: &mut Handle);
    cuStreamGetGreenCtx(stream: Handle, green_context: &mut Handle);
    cuStreamEndCapture(stream: Handle, graph: &mut Handle);
    cuGraphCreate(graph: &mut Handle, flags: c_uint);
    cuGraphAddMemsetNode(
        node: &mut Handle, graph: Handle, dependencies: usize, count: usize, fill: &Fill, context: Handle
    );
    cuGraphAddChildGraphNode(node: &mut Handle, graph: Handle, dependencies: usize, count: usize, child: Handle);
    cuGraphDestroy(graph: Handle);
    cuStreamQuery(stream: Handle);
    cuStreamGetId(stream: Handle, id: &mut u64);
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
        let api = API.get_or_init(Self::start_library).as_ref().map_err(Clone::clone)?;
        api.check_usable().map(|()| api)
    }

    /// The driver, if a backend has loaded it and the process is not exiting.
    #[inline]
    pub(crate) fn loaded() -> Option<&'static Self> {
        API.get()?.as_ref().ok().filter(|_| process::check_running().is_ok())
    }

    fn start_library() -> Result<Self> {
        let library = library::load()?;
        // SAFETY: the library is the driver, and is never unloaded.
        unsafe { Self::start(|name| library::resolve(library, name)) }
    }

    /// Takes every entry point from `resolve`, and starts the driver behind them.
    ///
    /// # Safety
    ///
    /// `resolve` gives the lasting address of the driver's function of that name, or `None`.
    unsafe fn start(resolve: impl Fn(&str) -> Option<NonNull<c_void>>) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        let api = unsafe { Self::look_up(resolve) };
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

    /// A number that no other stream of the process ever has. Drivers before CUDA 12.0 have none.
    ///
    /// # Safety
    ///
    /// The stream is alive, and is not capturing.
    pub(crate) unsafe fn stream_id(&self, stream: Handle) -> Result<Option<u64>> {
        let mut id = 0;
        // SAFETY: the caller's promise.
        let ask = |_| unsafe { self.cuStreamGetId(stream, &mut id) }.map(|()| id);
        self.cuStreamGetId.map(ask).transpose()
    }

    /// For a stream of a green context, this is the primary one, whose memory and events it shares.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    pub(crate) unsafe fn stream_context(&self, stream: Handle) -> Result<Handle> {
        let mut context = 0;
        // SAFETY: the caller's promise.
        let asked = unsafe {
            match self.cuStreamGetCtx_v2 {
                Some(_) => self.cuStreamGetCtx_v2(stream, &mut context, &mut 0),
                None => self.cuStreamGetCtx(stream, &mut context),
            }
        };
        asked.map(|()| context)
    }

    /// # Safety
    ///
    /// The stream is alive.
    pub(crate) unsafe fn is_of_green_context(&self, stream: Handle) -> bool {
        let mut green = 0;
        // SAFETY: the caller's promise. A driver that lacks the call has no green contexts.
        unsafe { self.cuStreamGetGreenCtx(stream, &mut green) }.is_ok() && green != 0
    }

    /// A number that changes when the context is reset. Drivers before CUDA 12.0 have none.
    #[inline]
    pub(crate) fn context_id(&self, context: Handle) -> Option<u64> {
        let mut id = 0;
        // SAFETY: it only writes the id. A context that was reset keeps its handle.
        unsafe { self.cuCtxGetId(context, &mut id) }.ok().map(|()| id)
    }

    pub(crate) fn can_be_peers(&self, device: c_int, peer: c_int) -> Result<bool> {
        let mut possible = 0;
        // SAFETY: it only writes the answer.
        unsafe { self.cuDeviceCanAccessPeer(&mut possible, device, peer) }.map(|()| possible != 0)
    }

    /// The ordinal of a live context's device.
    pub(crate) fn device_of(&'static self, context: Handle) -> Result<usize> {
        let (_entered, mut device) = (self.enter(context)?, 0);
        // SAFETY: it only writes the device.
        unsafe { self.cuCtxGetDevice(&mut device) }.map(|()| device as usize)
    }

    pub(crate) fn current_context(&self) -> Result<Handle> {
        let mut context = 0;
        // SAFETY: it only writes the handle.
        unsafe { self.cuCtxGetCurrent(&mut context) }.map(|()| context)
    }

    /// Lets this thread call the driver during another's capture, until the guard drops.
    pub(crate) fn relax(&'static self) -> Result<Entered> {
        const RELAXED: c_uint = 2;
        self.fork_epoch.check()?;
        let (_exit, mut outer_mode) = (process::delay_exit()?, RELAXED);
        // SAFETY: it changes only this thread's state.
        unsafe { self.cuThreadExchangeStreamCaptureMode(&mut outer_mode) }?;
        Ok(Entered { api: self, pushed: None, outer_mode, _exit })
    }

    /// Like [`relax`](Self::relax), and `context` is current until then. It goes on top of the
    /// thread's stack: to set it would replace the caller's context, and to set none would pop that.
    pub(crate) fn enter(&'static self, context: Handle) -> Result<Entered> {
        let mut entered = self.relax()?;
        if self.current_context()? != context {
            // SAFETY: the caller keeps the context alive.
            unsafe { self.cuCtxPushCurrent_v2(context) }?;
            entered.pushed = Some(context);
        }
        Ok(entered)
    }

    /// Drops what may call the driver in `context`, or leaks it if the driver must be left alone.
    pub(crate) fn drop_in<T>(&'static self, context: Handle, value: T) {
        let _inside = Inside::dropping();
        match self.enter(context) {
            Ok(_entered) => drop(value),
            Err(_) => std::mem::forget(value),
        }
    }
}

#[must_use]
pub(crate) struct Entered {
    api: &'static Api,
    pushed: Option<Handle>,
    outer_mode: c_uint,
    /// The driver's teardown must not meet a call that is under way.
    _exit: process::ExitDelay,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: it puts back this thread's own earlier mode.
        _ = unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut self.outer_mode) };
        // The driver has popped a context that was destroyed meanwhile.
        if self.pushed.is_some_and(|pushed| self.api.current_context() == Ok(pushed)) {
            // SAFETY: the top of the stack is what `enter` pushed.
            _ = unsafe { self.api.cuCtxPopCurrent_v2(&mut 0) };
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
