//! The GPU worker's rounds: stage, upload, run a long kernel, download, check.

use std::sync::Arc;
use std::time::Instant;

use stratapool::cudarc::driver::{
    CudaFunction, CudaStream, LaunchArgs, LaunchConfig, PushKernelArg,
};
use stratapool::cudarc::nvrtc::Ptx;
use stratapool::prelude::*;
use stratapool::{SimMemory, SimStream};

use crate::tasks::{self, Ledger};
use crate::{KERNEL_TIME, Outcome};

const WORDS: usize = 1 << 20;
const OFFSET: u32 = 7;

pub trait Device {
    type Backend: Backend;
    const IS_REAL: bool;

    fn backend(&self) -> Self::Backend;
    fn stream(&self) -> &Arc<<Self::Backend as Backend>::Stream>;
    /// Queues `to[i] = from[i] + OFFSET`.
    fn launch(
        &self,
        to: &mut DeviceArray<u32, Self::Backend>,
        from: &DeviceView<u32, Self::Backend>,
    ) -> Outcome<()>;
}

fn stage(round: u32, input: &mut [u32]) {
    (0..).zip(input).for_each(|(i, word)| *word = round + i);
}

fn check(round: u32, output: &[u32]) -> Outcome<()> {
    let is_right = (0..).zip(output).all(|(i, &word)| word == round + i + OFFSET);
    if is_right { Ok(()) } else { Err(format!("kernel {round} gave a wrong result").into()) }
}

/// The scope ends, and its scratch is freed, while the kernel is still running.
pub fn pooled_round<D: Device>(
    device: &D,
    pool: &Pool<D::Backend>,
    worker: &mut GpuWorker<D::Backend>,
    round: u32,
    ledger: &mut Ledger,
    launched: &dyn Fn(),
) -> Outcome<()> {
    let stream = device.stream();
    let mut result = ledger.allocate(|| pool.pinned().tag("result").zeros(WORDS))?;
    let ended = worker.scope(|scratch| -> Outcome<Instant> {
        let mut staged = ledger.allocate(|| scratch.staging().zeros(WORDS))?;
        let mut input = ledger.allocate(|| scratch.device().zeros(WORDS))?;
        let mut output = ledger.allocate(|| scratch.device().zeros(WORDS))?;
        stage(round, &mut staged.write()?);
        input.upload(&staged, stream)?;
        device.launch(&mut output, &input)?;
        output.download(&mut result, stream)?;
        launched();
        Ok(Instant::now())
    })?;
    ledger.end_task(ended.elapsed());
    check(round, &result.read()?)
}

pub struct Simulated(Sim, Arc<SimStream>);

impl Simulated {
    pub fn new() -> Self {
        let sim = Sim::new();
        let stream = sim.new_stream();
        Self(sim, stream)
    }
}

impl Device for Simulated {
    type Backend = Sim;
    const IS_REAL: bool = false;

    fn backend(&self) -> Sim {
        self.0.clone()
    }

    fn stream(&self) -> &Arc<SimStream> {
        &self.1
    }

    fn launch(&self, to: &mut DeviceArray<u32, Sim>, from: &DeviceView<u32, Sim>) -> Outcome<()> {
        let (to, from) = (to.on(&self.1).address()?, from.read_on(&self.1).address()?);
        let kernel = move |memory: &mut SimMemory| {
            let mut words = vec![0_u32; WORDS];
            memory.read(from, bytemuck::cast_slice_mut(&mut words));
            words.iter_mut().for_each(|word| *word += OFFSET);
            memory.write(to, bytemuck::cast_slice(&words));
        };
        // SAFETY: the kernel touches only device memory, which the pool has ordered.
        Ok(unsafe { self.1.launch(kernel) }?)
    }
}

pub struct Gpu {
    cuda: Cuda,
    stream: Arc<CudaStream>,
    blend: CudaFunction,
}

impl Gpu {
    pub fn new(cuda: Cuda) -> Outcome<Self> {
        let module =
            cuda.context().load_module(Ptx::from_src(include_str!("../../kernels/basic.ptx")))?;
        Ok(Self {
            stream: cuda.context().new_stream()?,
            blend: module.load_function("blend")?,
            cuda,
        })
    }

    /// Adds the rest of the arguments to the two buffers, and launches.
    fn finish_launch(launch: &mut LaunchArgs) -> Outcome<()> {
        const NANOSECONDS: u64 = KERNEL_TIME.as_nanos() as u64;
        let config =
            LaunchConfig { grid_dim: (64, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the arguments are the kernel's, and both buffers have that many words.
        unsafe { launch.arg(&WORDS).arg(&0_u32).arg(&OFFSET).arg(&NANOSECONDS).launch(config) }?;
        Ok(())
    }

    /// A CPU task whose scratch is pinned by the driver.
    pub fn driver_task(&self, task: u64, ledger: &mut Ledger) -> Outcome<()> {
        // SAFETY: a task writes its scratch before it reads it.
        let pin = |len| unsafe { self.cuda.context().alloc_pinned_with_flags(len, 0) };
        let pieces = tasks::sizes(task).map(|len| ledger.allocate(|| pin(len)));
        let mut pieces = pieces.collect::<Result<Vec<_>, _>>()?;
        tasks::compute(
            task,
            pieces.iter_mut().map(|piece| piece.as_mut_slice()).collect::<Result<_, _>>()?,
        )?;
        let ended = Instant::now();
        drop(pieces);
        ledger.end_task(ended.elapsed());
        Ok(())
    }

    /// [`pooled_round`] on cudarc's own allocations.
    pub fn driver_round(
        &self,
        round: u32,
        ledger: &mut Ledger,
        launched: &dyn Fn(),
    ) -> Outcome<()> {
        // SAFETY: both are written before they are read.
        let pin = || unsafe { self.cuda.context().alloc_pinned_with_flags::<u32>(WORDS, 0) };
        let (mut result, mut staged) = (ledger.allocate(pin)?, ledger.allocate(pin)?);
        let mut input = ledger.allocate(|| self.stream.alloc_zeros::<u32>(WORDS))?;
        let mut output = ledger.allocate(|| self.stream.alloc_zeros::<u32>(WORDS))?;
        stage(round, staged.as_mut_slice()?);
        self.stream.memcpy_htod(&staged, &mut input)?;
        Self::finish_launch(self.stream.launch_builder(&self.blend).arg(&mut output).arg(&input))?;
        self.stream.memcpy_dtoh(&output, &mut result)?;
        launched();
        let ended = Instant::now();
        drop((staged, input, output));
        ledger.end_task(ended.elapsed());
        check(round, result.as_slice()?)
    }
}

impl Device for Gpu {
    type Backend = Cuda;
    const IS_REAL: bool = true;

    fn backend(&self) -> Cuda {
        self.cuda.clone()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    fn launch(&self, to: &mut DeviceArray<u32>, from: &DeviceView<u32>) -> Outcome<()> {
        Self::finish_launch(self.stream.launch_builder(&self.blend).arg(to).arg(from))
    }
}
