//! The driver's functions that the pool stands in for, and who handles each.

use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

use super::abi::{Answer, Call, Pointer, Status};
use super::copies::{BatchOp, Copy2d, Copy3d};
use super::fills::{self, fill, line, rows};
use super::library::Original;
use super::lookup::{self, Address, Dlsym, Hook};
use super::options::Options;
use super::{allocate, captures, copies, default_pool, endings, free, ipc, queries, streams};
use crate::backend::RawStream;
use crate::backend::cuda::Fill;
use crate::backend::cuda::library::is_resolving;
use crate::backend::lifetimes::Inside;
use crate::error::code;
use crate::raw::IpcHandle;

/// Passes the table of entry points to the macro that is named.
///
/// A row has a function's name, then after `|` that of its per-thread form. An argument with no type is one
/// word, which may just be passed on. The handler after `=>` gives an [`Answer`]. A call with no handler or no
/// answer goes to the driver, and is repeated if the pool can make room for it.
#[doc(hidden)]
#[macro_export]
macro_rules! __entry_points {
    ($($then:tt)*) => { $($then)*! { call;
        cuGetProcAddress(name: *const c_char, out: Pointer<Address>, version, flags)
            => Some(lookup::get_proc_address(call, HOOKS, name, out));
        cuGetProcAddress_v2(name: *const c_char, out: Pointer<Address>, version, flags, outcome)
            => Some(lookup::get_proc_address(call, HOOKS, name, out));

        cuMemAlloc_v2(out: Pointer<usize>, len) => allocate::device(out, len);
        cuMemAllocPitch_v2(out: Pointer<usize>, pitch: Pointer<usize>, width, height, element: u32)
            => allocate::pitched(out, pitch, width, height, element);
        cuMemAllocHost_v2(out: Pointer<usize>, len) => allocate::host(out, len, 0);
        cuMemHostAlloc(out: Pointer<usize>, len, flags: u32) => allocate::host(out, len, flags);
        cuMemAllocAsync | cuMemAllocAsync_ptsz(out: Pointer<usize>, len, stream)
            => allocate::ordered(out, len, call.stream(stream));
        cuMemFree_v2(address) => free::device(address);
        cuMemFreeHost(address) => free::host(address);
        cuMemFreeAsync | cuMemFreeAsync_ptsz(address, stream) => free::ordered(address, call.stream(stream));

        cuMemGetInfo_v2(free: Pointer<usize>, total: Pointer<usize>) => queries::free_memory(call, free, total);
        cuMemGetAddressRange_v2(start: Pointer<usize>, len: Pointer<usize>, address)
            => queries::address_range(start, len, address);
        cuPointerGetAttribute(out: Pointer<u8>, which: u32, address) => queries::attribute(call, out, which, address);
        cuPointerGetAttributes(count: u32, which: Pointer<u32>, outs: Pointer<Pointer<u8>>, address)
            => queries::attributes(call, count, which, outs, address);
        cuPointerSetAttribute(value: Pointer<u8>, which: u32, address) => queries::set_attribute(value, which, address);
        cuMemHostGetFlags(out: Pointer<u32>, address) => queries::host_flags(out, address);
        cuMemHostGetDevicePointer_v2(out: Pointer<usize>, address, flags)
            => queries::device_pointer(call, out, address);
        cuMemRetainAllocationHandle(out, address) => queries::refuse(address);
        cuMemHostRegister_v2(address, len, flags) => queries::refuse(address);
        cuMemHostUnregister(address) => queries::refuse(address);

        cuMemPoolGetAttribute(pool, which: u32, value: Pointer<usize>) => default_pool::get(call, pool, which, value);
        cuMemPoolSetAttribute(pool, which: u32, value: Pointer<usize>) => default_pool::set(call, pool, which, value);
        cuMemPoolTrimTo(pool, keep) => default_pool::trim(pool, keep);
        cuDeviceSetMemPool(device, pool) => default_pool::on_replaced();
        cuMemSetMemPool(location, kind, pool) => default_pool::on_replaced();

        cuIpcGetMemHandle(out: Pointer<IpcHandle>, address) => ipc::get(out, address);
        cuIpcOpenMemHandle(out: Pointer<usize>, handle: IpcHandle, flags) => ipc::open(out, handle);
        cuIpcOpenMemHandle_v2(out: Pointer<usize>, handle: IpcHandle, flags) => ipc::open(out, handle);
        cuIpcCloseMemHandle(address) => ipc::close(address);

        cuDevicePrimaryCtxRetain(out: Pointer<usize>, device: i32) => endings::retain(call, out, device);
        cuCtxCreate_v2(out: Pointer<usize>, flags, device) => endings::start(call, out);
        cuCtxCreate_v3(out: Pointer<usize>, affinities, count, flags, device) => endings::start(call, out);
        cuCtxCreate_v4(out: Pointer<usize>, parameters, flags, device) => endings::start(call, out);
        cuCtxEnablePeerAccess(peer, flags) => endings::enable_peer(call, peer);
        cuCtxDestroy(context) => endings::end(call, Some(context));
        cuCtxDestroy_v2(context) => endings::end(call, Some(context));
        cuCtxAttach(out: Pointer<usize>, flags) => endings::attach(call, out);
        cuCtxDetach(context) => endings::detach(call, context);
        cuDevicePrimaryCtxRelease(device: i32) => endings::release(call, device);
        cuDevicePrimaryCtxRelease_v2(device: i32) => endings::release(call, device);
        cuDevicePrimaryCtxReset(device) => endings::end(call, None);
        cuDevicePrimaryCtxReset_v2(device) => endings::end(call, None);

        cuStreamDestroy(stream) => streams::destroy(stream);
        cuStreamDestroy_v2(stream) => streams::destroy(stream);
        cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream) => captures::begin(call, stream);
        cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream, mode) => captures::begin(call, stream);
        cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(stream, graph, nodes, edges, count, mode)
            => captures::begin(call, stream);
        cuStreamEndCapture | cuStreamEndCapture_ptsz(stream, graph) => captures::end(call, stream);
        cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream, event, flags) => captures::wait_for_event(call);

        cuMemcpy | cuMemcpy_ptds(to, from, len) => copies::name([to, from]);
        cuMemcpyAsync | cuMemcpyAsync_ptsz(to, from, len, stream) => copies::name([to, from]);
        cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds(to, from, len) => copies::name([from]);
        cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz(to, from, len, stream) => copies::name([from]);
        cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds(to, from, len) => copies::name([to]);
        cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz(to, from, len, stream) => copies::name([to]);
        cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(to, from, len) => copies::name([to, from]);
        cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz(to, from, len, stream) => copies::name([to, from]);
        cuMemcpyHtoA_v2 | cuMemcpyHtoA_v2_ptds(array, offset, from, len) => copies::name([from]);
        cuMemcpyHtoAAsync_v2 | cuMemcpyHtoAAsync_v2_ptsz(array, offset, from, len, stream) => copies::name([from]);
        cuMemcpyAtoH_v2 | cuMemcpyAtoH_v2_ptds(to, array, offset, len) => copies::name([to]);
        cuMemcpyAtoHAsync_v2 | cuMemcpyAtoHAsync_v2_ptsz(to, array, offset, len, stream) => copies::name([to]);
        cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds(copy: Pointer<Copy2d>) => copies::name_2d(copy);
        cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds(copy: Pointer<Copy2d>) => copies::name_2d(copy);
        cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(copy: Pointer<Copy2d>, stream) => copies::name_2d(copy);
        cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds(copy: Pointer<Copy3d>) => copies::name_3d(copy);
        cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz(copy: Pointer<Copy3d>, stream) => copies::name_3d(copy);
        cuMemcpy3DPeer | cuMemcpy3DPeer_ptds(copy: Pointer<Copy3d>) => copies::name_3d(copy);
        cuMemcpy3DPeerAsync | cuMemcpy3DPeerAsync_ptsz(copy: Pointer<Copy3d>, stream) => copies::name_3d(copy);
        cuMemcpyBatchAsync | cuMemcpyBatchAsync_ptsz(
            to: Pointer<usize>, from: Pointer<usize>, lens, count, attributes, indices, many, failed, stream
        ) => copies::name_batch(to, from, count);
        cuMemcpyBatchAsync_v2 | cuMemcpyBatchAsync_v2_ptsz(
            to: Pointer<usize>, from: Pointer<usize>, lens, count, attributes, indices, many, stream
        ) => copies::name_batch(to, from, count);
        cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_ptsz(count, all: Pointer<BatchOp>, failed, flags, stream)
            => copies::name_3d_batch(count, all);
        cuMemcpy3DBatchAsync_v2 | cuMemcpy3DBatchAsync_v2_ptsz(count, all: Pointer<BatchOp>, flags, stream)
            => copies::name_3d_batch(count, all);
        cuGraphAddMemcpyNode(out, graph, nodes, count, copy: Pointer<Copy3d>, context) => copies::name_3d(copy);
        cuGraphMemcpyNodeSetParams(node, copy: Pointer<Copy3d>) => copies::name_3d(copy);
        cuGraphExecMemcpyNodeSetParams(graph, node, copy: Pointer<Copy3d>, context) => copies::name_3d(copy);

        cuMemsetD8_v2 | cuMemsetD8_v2_ptds(to, value: u8, len) => fill(call, line(to, value, len), None);
        cuMemsetD8Async | cuMemsetD8Async_ptsz(to, value: u8, len, stream)
            => fill(call, line(to, value, len), Some(stream));
        cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds(to, pitch, value: u8, width, height)
            => fill(call, rows(to, pitch, value, width, height), None);
        cuMemsetD2D8Async | cuMemsetD2D8Async_ptsz(to, pitch, value: u8, width, height, stream)
            => fill(call, rows(to, pitch, value, width, height), Some(stream));
        cuMemsetD16_v2 | cuMemsetD16_v2_ptds(to, value: u16, len) => fill(call, line(to, value, len), None);
        cuMemsetD16Async | cuMemsetD16Async_ptsz(to, value: u16, len, stream)
            => fill(call, line(to, value, len), Some(stream));
        cuMemsetD2D16_v2 | cuMemsetD2D16_v2_ptds(to, pitch, value: u16, width, height)
            => fill(call, rows(to, pitch, value, width, height), None);
        cuMemsetD2D16Async | cuMemsetD2D16Async_ptsz(to, pitch, value: u16, width, height, stream)
            => fill(call, rows(to, pitch, value, width, height), Some(stream));
        cuMemsetD32_v2 | cuMemsetD32_v2_ptds(to, value: u32, len) => fill(call, line(to, value, len), None);
        cuMemsetD32Async | cuMemsetD32Async_ptsz(to, value: u32, len, stream)
            => fill(call, line(to, value, len), Some(stream));
        cuMemsetD2D32_v2 | cuMemsetD2D32_v2_ptds(to, pitch, value: u32, width, height)
            => fill(call, rows(to, pitch, value, width, height), None);
        cuMemsetD2D32Async | cuMemsetD2D32Async_ptsz(to, pitch, value: u32, width, height, stream)
            => fill(call, rows(to, pitch, value, width, height), Some(stream));
        cuGraphAddMemsetNode(out: Pointer<usize>, graph, nodes, count, plan: Pointer<Fill>, context)
            => fills::add_node(out, graph, (nodes, count), plan, context);

        cuMemCreate(out, len, properties, flags);
        cuMemAllocManaged(out, len, flags);
        cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(out, len, pool, stream);
        cuArrayCreate_v2(out, layout);
        cuArray3DCreate_v2(out, layout);
        cuMipmappedArrayCreate(out, layout, levels);
        cuCtxSetLimit(which, value);
        cuStreamCreate(out, flags);
        cuStreamCreateWithPriority(out, flags, priority);
        cuModuleLoad(out, path);
        cuModuleLoadData(out, image);
        cuModuleLoadDataEx(out, image, count, options, values);
        cuModuleLoadFatBinary(out, image);
        cuModuleGetFunction(out, module, name);
        cuLibraryLoadData(out, image, options, values, count, own_options, own_values, own_count);
        cuLibraryGetModule(out, library);
        cuKernelGetFunction(out, kernel);
        cuGraphInstantiate_v2(out, graph, node, log, len);
        cuGraphInstantiateWithFlags(out, graph, flags);
        cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(out, graph, parameters);
        cuGraphUpload | cuGraphUpload_ptsz(graph, stream);
        cuGraphLaunch | cuGraphLaunch_ptsz(graph, stream);
        cuLaunchKernel | cuLaunchKernel_ptsz(kernel, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra);
        cuLaunchKernelEx | cuLaunchKernelEx_ptsz(configuration, kernel, arguments, extra);
        cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
            kernel, gx, gy, gz, bx, by, bz, shared, stream, arguments
        );
    }};
}

macro_rules! define {
    ($call:ident; $($name:ident $(| $per_thread:ident)? ($($list:tt)*) $(=> $handler:expr)?;)*) => {
        $(define!(@forms $call, $name $($per_thread)?, ($($list)*), {$($handler)?});)*

        static HOOKS: &[Hook] = &[$(
            Hook { original: &$name::ORIGINAL, replacement: $name as _ },
            $(Hook { original: &$per_thread::ORIGINAL, replacement: $per_thread as _ },)?
        )*];
    };
    (@forms $call:ident, $name:ident $($per_thread:ident)?, $arguments:tt, $handler:tt) => {
        define!(@one $call, $name, LEGACY, $arguments, $handler);
        $(define!(@one $call, $per_thread, PER_THREAD, $arguments, $handler);)?
    };
    (
        @one $call:ident, $name:ident, $null_stream:ident,
        ($($argument:ident $(: $kind:ty)?),*), {$($handler:expr)?}
    ) => {
        mod $name {
            pub(super) static ORIGINAL: super::Original = super::Original::named(stringify!($name));
        }

        /// # Safety
        ///
        /// As for the driver's function of this name.
        pub unsafe extern "C" fn $name($($argument: define!(@type $($kind)?)),*) -> Status {
            type Function = unsafe extern "C" fn($(define!(@type $($kind)?)),*) -> Status;
            let Some(original) = $name::ORIGINAL.address() else { return code::NOT_FOUND };
            // SAFETY: the table has the function's signature, and the arguments are the caller's own.
            let driver = || unsafe { transmute::<NonNull<c_void>, Function>(original)($($argument),*) };
            let $call = &Call { driver, null_stream: RawStream::$null_stream, inside: None.into() };
            let handle = || None $(.or_else(|| {
                $call.inside.set(Some(Inside::holding_contexts()));
                let answer = $handler;
                $call.inside.take();
                answer
            }))?;
            dispatch($call, stringify!($name), handle)
        }
    };
    (@type) => { usize };
    (@type $kind:ty) => { $kind };
}

__entry_points!(define);

#[inline(always)]
fn dispatch(
    call: &Call<impl Fn() -> Status>,
    name: &str,
    handle: impl FnOnce() -> Answer,
) -> Status {
    // Functions are looked up before the driver has started.
    if !name.starts_with("cuGetProcAddress") && Options::get().is_none() {
        return call.forward();
    }
    handle().unwrap_or_else(|| endings::forward_making_room(call))
}

/// # Safety
///
/// `name` is a C string.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the caller's promise.
    let name =
        Some(unsafe { CStr::from_ptr(name) }.to_bytes()).filter(|it| it.starts_with(b"cu"))?;
    HOOKS.iter().find(|hook| hook.original.name.as_bytes() == name)
}

/// The function to which our `dlsym` jumps. The C library's must not be called instead: what it finds depends on
/// who its caller is.
///
/// # Safety
///
/// As for `dlsym`.
pub unsafe extern "C" fn choose_dlsym(handle: Address, name: *const c_char) -> Dlsym {
    unsafe extern "C" fn for_a_hook(handle: Address, name: *const c_char) -> Address {
        // SAFETY: these are the arguments of `dlsym`.
        unsafe { lookup::dlsym(hook_named(name).expect("it has been found before"), handle, name) }
    }
    // SAFETY: the caller's promise.
    let is_hooked = handle != libc::RTLD_NEXT && unsafe { hook_named(name) }.is_some();
    if is_hooked && !is_resolving() { for_a_hook } else { lookup::next_dlsym() }
}
