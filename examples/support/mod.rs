//! What the programs that measure transfers have in common.
#![allow(dead_code, reason = "each program uses a part")]

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaFunction, result};
use cudarc::nvrtc::Ptx;
use stratapool::prelude::*;

pub const MIB: usize = 1 << 20;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Runs a program, and prints its error as a sentence.
pub fn main(run: impl FnOnce(&[&str]) -> Outcome) -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build. For times that mean something, add --release.");
    }
    let Err(error) = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

/// The first GPU, current on this thread.
pub fn gpu() -> Outcome<Cuda> {
    let cuda = Cuda::open(0).map_err(|error| format!("this needs an NVIDIA GPU ({error})"))?;
    cuda.context().bind_to_thread()?;
    Ok(cuda)
}

pub fn kernels<const N: usize>(
    context: &Arc<CudaContext>,
    ptx: &str,
    names: [&str; N],
) -> Outcome<[CudaFunction; N]> {
    let module = context.load_module(Ptx::from_src(ptx))?;
    let loaded = names.iter().map(|name| module.load_function(name));
    Ok(loaded.collect::<Result<Vec<_>, _>>()?.try_into().expect("one for each name"))
}

pub fn check(holds: bool, what: &str) -> Outcome {
    if holds { Ok(()) } else { Err(format!("wrong result: {what}").into()) }
}

/// What `work` returns, and how long it took.
pub fn timed<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<(T, Duration)> {
    let started = Instant::now();
    work().map(|value| (value, started.elapsed()))
}

/// The median time of `work` after one run to warm up, and what it returned last. Dropping that is
/// not timed.
pub fn median<T>(runs: usize, mut work: impl FnMut() -> Outcome<T>) -> Outcome<(T, Duration)> {
    let (mut value, mut times) = (work()?, Vec::new());
    for _ in 0..runs {
        drop(value);
        let time;
        (value, time) = timed(&mut work)?;
        times.push(time);
    }
    Ok((value, percentile(&times, 50)))
}

pub fn percentile(times: &[Duration], percent: usize) -> Duration {
    let mut times = times.to_vec();
    times.sort_unstable();
    times[(times.len() * percent).div_ceil(100).max(1) - 1]
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn gigabytes_per_second(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / 1e9 / time.as_secs_f64()
}

/// Memory straight from `cuMemHostAlloc`, which is what a pool is measured against.
pub struct BarePinned<T>(*mut [T]);

impl<T: bytemuck::Pod> BarePinned<T> {
    /// A context must be current.
    pub fn zeros(len: usize) -> Outcome<Self> {
        // SAFETY: the driver hands out zeroed pages.
        let start = unsafe { result::malloc_host(len * size_of::<T>(), 0) }?;
        Ok(Self(std::ptr::slice_from_raw_parts_mut(start.cast(), len)))
    }

    /// Synchronise after giving this to a copy.
    pub fn values(&mut self) -> &mut [T] {
        // SAFETY: the memory is ours, and any bytes are valid for `T`.
        unsafe { &mut *self.0 }
    }
}

impl<T> Drop for BarePinned<T> {
    fn drop(&mut self) {
        // SAFETY: the memory came from `malloc_host`.
        _ = unsafe { result::free_host(self.0.cast()) };
    }
}
