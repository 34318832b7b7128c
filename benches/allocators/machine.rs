//! What the workloads need of a backend beside memory: streams, and a kernel to queue on them.

use std::sync::Arc;

use stratapool::SimStream;
use stratapool::cudarc::driver::{CudaStream, result, sys};
use stratapool::prelude::*;

use crate::Result;

pub const TOUCH_PTX: &str = include_str!("../touch.ptx");

pub type Stream<M> = Arc<<<M as Machine>::Backend as Backend>::Stream>;

pub trait Machine: Sync {
    type Backend: Backend;
    const NAME: &str;

    fn backend(&self) -> Self::Backend;
    fn new_stream(&self) -> Result<Stream<Self>>;
    fn per_thread_stream(&self) -> Stream<Self>;
    /// How much of the device's memory is in use, by the driver's account.
    fn bytes_in_use(&self) -> Result<usize>;
    /// Readies the calling thread, as `cudaSetDevice` does for the peers.
    fn bind(&self) -> Result<()>;
    fn synchronize(&self, stream: &Stream<Self>) -> Result<()>;
    /// Queues a kernel that writes the first four bytes, given their bare address.
    ///
    /// # Safety
    ///
    /// The buffer has four bytes or more, and `stream` is its home.
    unsafe fn touch(&self, stream: &Stream<Self>, address: u64) -> Result<()>;
}

pub struct Gpu {
    cuda: Cuda,
    /// A `CUfunction`, whose module is never unloaded.
    touch: usize,
}

impl Gpu {
    pub fn new(cuda: Cuda) -> Result<Self> {
        cuda.context().bind_to_thread()?;
        let ptx = std::ffi::CString::new(TOUCH_PTX)?;
        // SAFETY: the text ends with a NUL, and a context is current.
        let module = unsafe { result::module::load_data(ptx.as_ptr().cast()) }?;
        // SAFETY: the module was just loaded.
        let touch = unsafe { result::module::get_function(module, c"touch".into()) }?;
        Ok(Self { cuda, touch: touch as usize })
    }
}

impl Machine for Gpu {
    type Backend = Cuda;
    const NAME: &str = "cuda";

    fn backend(&self) -> Cuda {
        self.cuda.clone()
    }

    fn new_stream(&self) -> Result<Arc<CudaStream>> {
        Ok(self.cuda.context().new_stream()?)
    }

    fn per_thread_stream(&self) -> Arc<CudaStream> {
        self.cuda.context().per_thread_stream()
    }

    fn bytes_in_use(&self) -> Result<usize> {
        Ok(self.cuda.context().mem_get_info().map(|(free, total)| total - free)?)
    }

    fn bind(&self) -> Result<()> {
        Ok(self.cuda.context().bind_to_thread()?)
    }

    fn synchronize(&self, stream: &Arc<CudaStream>) -> Result<()> {
        Ok(stream.synchronize()?)
    }

    unsafe fn touch(&self, stream: &Arc<CudaStream>, mut address: u64) -> Result<()> {
        let (touch, one) = (self.touch as sys::CUfunction, (1, 1, 1));
        let arguments = &mut [(&raw mut address).cast()];
        // SAFETY: the kernel takes one pointer, and the caller vouches for it.
        Ok(unsafe { result::launch_kernel(touch, one, one, 0, stream.cu_stream(), arguments) }?)
    }
}

impl Machine for Sim {
    type Backend = Self;
    const NAME: &str = "sim";

    fn backend(&self) -> Self {
        self.clone()
    }

    fn new_stream(&self) -> Result<Arc<SimStream>> {
        Ok(Sim::new_stream(self))
    }

    fn per_thread_stream(&self) -> Arc<SimStream> {
        Sim::per_thread_stream(self)
    }

    fn bytes_in_use(&self) -> Result<usize> {
        Ok(self.held_bytes(Residency::Device { ordinal: 0 }))
    }

    fn bind(&self) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self, stream: &Arc<SimStream>) -> Result<()> {
        Ok(stream.synchronize()?)
    }

    unsafe fn touch(&self, stream: &Arc<SimStream>, address: u64) -> Result<()> {
        // SAFETY: it writes only bytes of device memory, which the caller vouches for.
        Ok(unsafe { stream.launch(move |memory| memory.fill(address, 4, 1)) }?)
    }
}
