//! The rig for a real GPU. Starting it fails where there is none.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, LaunchConfig, PushKernelArg, result, sys,
};
use cudarc::nvrtc::Ptx;
use stratapool::prelude::*;

use super::{Rig, Stream};

/// A gate that stays shut this long gives up, so that a deadlock fails its test and no more.
const GATE_NANOSECONDS: u64 = 5_000_000_000;
const FLAGS: usize = 1 << 16;

/// The kernels of `kernels/basic.cu`.
pub struct Kernels {
    pub spin: CudaFunction,
    pub gate: CudaFunction,
    pub blend: CudaFunction,
    pub stamp: CudaFunction,
    pub verify: CudaFunction,
    /// Pinned words for the gates, each used once.
    flags: &'static [AtomicU32],
    next_flag: AtomicUsize,
}

impl Kernels {
    fn load() -> Self {
        let cuda = Cuda::open(0).expect("this test needs a GPU");
        let module = cuda
            .context()
            .load_module(Ptx::from_src(include_str!("../../kernels/basic.ptx")))
            .unwrap();
        // SAFETY: the memory is zeroed before it is used, and never freed.
        let flags = unsafe {
            let flags = result::malloc_host(4 * FLAGS, 0).unwrap().cast::<AtomicU32>();
            flags.write_bytes(0, FLAGS);
            std::slice::from_raw_parts(flags, FLAGS)
        };
        let [spin, gate, blend, stamp, verify] = ["spin", "gate", "blend", "stamp", "verify"]
            .map(|name| module.load_function(name).unwrap());
        Self { spin, gate, blend, stamp, verify, flags, next_flag: AtomicUsize::new(0) }
    }
}

pub struct Gpu {
    /// A context object of this rig's own, with cudarc's event tracking on.
    pub context: Arc<CudaContext>,
    pub kernels: &'static Kernels,
    cuda: Cuda,
    mode: HeapMode,
    /// Holds, captures and free-memory readings are device-wide, so rigs take turns.
    _turn: MutexGuard<'static, ()>,
}

pub struct Gate(&'static AtomicU32);

impl Drop for Gate {
    fn drop(&mut self) {
        let gave_up = self.0.swap(1, Ordering::SeqCst) == 2;
        assert!(!gave_up || std::thread::panicking(), "something waited for a held stream");
    }
}

impl Gpu {
    pub const ONE_THREAD: LaunchConfig =
        LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    pub const GRID: LaunchConfig =
        LaunchConfig { grid_dim: (32, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

    pub fn new() -> Self {
        Self::start(HeapMode::Auto)
    }

    pub fn without_tracking() -> Self {
        let rig = Self::new();
        // SAFETY: the tests order their own uses of cudarc's slices.
        unsafe { rig.context.disable_event_tracking() };
        rig
    }

    /// Keeps the stream busy for a while.
    pub fn spin(&self, stream: &Stream<Self>, time: std::time::Duration) {
        let nanoseconds = time.as_nanos() as u64;
        // SAFETY: the arguments are the kernel's.
        unsafe {
            stream.launch_builder(&self.kernels.spin).arg(&nanoseconds).launch(Self::ONE_THREAD)
        }
        .unwrap();
    }
}

impl Rig for Gpu {
    type Backend = Cuda;
    type Hold = Gate;
    type Graph = CudaGraph;
    const DRIVERS_OWN: usize = 8 << 20;

    fn start(mode: HeapMode) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        static KERNELS: OnceLock<Kernels> = OnceLock::new();
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let kernels = KERNELS.get_or_init(Kernels::load);
        let context = CudaContext::new(0).unwrap();
        Self { cuda: Cuda::new(&context).unwrap(), context, kernels, mode, _turn }
    }

    fn backend(&self) -> Cuda {
        self.cuda.clone()
    }

    fn mode(&self) -> HeapMode {
        self.mode
    }

    fn stream(&self) -> Stream<Self> {
        self.context.new_stream().unwrap()
    }

    fn default_stream(&self) -> Stream<Self> {
        self.context.default_stream()
    }

    fn per_thread_stream(&self) -> Stream<Self> {
        self.context.per_thread_stream()
    }

    fn borrow(&self, stream: &Stream<Self>) -> Stream<Self> {
        // SAFETY: the tests keep the stream until the buffers on the wrapper are dropped.
        unsafe { self.context.wrap_borrowed_stream(stream.cu_stream()) }
    }

    fn hold(&self, stream: &Stream<Self>) -> Gate {
        let flag = &self.kernels.flags[self.kernels.next_flag.fetch_add(1, Ordering::Relaxed)];
        let address = flag.as_ptr() as u64;
        let mut launch = stream.launch_builder(&self.kernels.gate);
        // SAFETY: the arguments are the kernel's, and the flag is pinned for good.
        unsafe { launch.arg(&address).arg(&GATE_NANOSECONDS).launch(Self::ONE_THREAD) }.unwrap();
        Gate(flag)
    }

    fn sync(&self, stream: &Stream<Self>) {
        stream.synchronize().unwrap();
    }

    fn sync_all(&self) {
        self.context.synchronize().unwrap();
    }

    fn join(&self, stream: &Stream<Self>, after: &Stream<Self>) {
        stream.join(after).unwrap();
    }

    fn stamp(&self, stream: &Stream<Self>, to: u64, words: usize, seed: u32) {
        let mut launch = stream.launch_builder(&self.kernels.stamp);
        // SAFETY: the arguments are the kernel's, and the test passes an address that it may use.
        unsafe { launch.arg(&to).arg(&words).arg(&seed).launch(Self::GRID) }.unwrap();
    }

    fn blend(&self, stream: &Stream<Self>, to: u64, from: u64, words: usize, scale: u32) {
        let mut launch = stream.launch_builder(&self.kernels.blend);
        launch.arg(&to).arg(&from).arg(&words).arg(&scale).arg(&0_u32).arg(&0_u64);
        // SAFETY: the arguments are the kernel's, and the test passes addresses that it may use.
        unsafe { launch.launch(Self::GRID) }.unwrap();
    }

    fn begin_capture(&self, stream: &Stream<Self>) {
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    }

    fn end_capture(&self, stream: &Stream<Self>) -> CudaGraph {
        stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap()
    }

    fn replay(&self, graph: &CudaGraph) {
        graph.launch().unwrap();
    }

    fn held(&self, _: Residency) -> Option<usize> {
        None
    }

    fn free_on_device(&self) -> usize {
        self.context.mem_get_info().unwrap().0
    }

    fn finish(&self) {
        self.sync_all();
    }
}
