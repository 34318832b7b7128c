//! Allocate, launch and drop: the loop that a cudarc program has, on its own slices and on the pool.

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use stratapool::cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, LaunchArgs, LaunchConfig, PushKernelArg,
};
use stratapool::cudarc::nvrtc::Ptx;
use stratapool::prelude::*;

type Outcome<T> = Result<T, Box<dyn Error>>;
type Step = fn(&Arc<CudaStream>, &CudaFunction) -> Outcome<()>;

const WORDS: usize = 1024;
const ROUNDS: usize = 9;

struct Contender {
    name: &'static str,
    tracks_events: bool,
    /// What the driver's pool may keep.
    threshold: usize,
    step: Step,
}

const CONTENDERS: [Contender; 6] = [
    Contender { name: "cudarc", tracks_events: true, threshold: 0, step: on_a_slice },
    Contender {
        name: "cudarc, tracking off, threshold raised",
        tracks_events: false,
        threshold: usize::MAX,
        step: on_a_slice,
    },
    Contender {
        name: "stratapool, `.arg(&mut buffer)`",
        tracks_events: true,
        threshold: 0,
        step: on_the_pool,
    },
    Contender {
        name: "the same, tracking off",
        tracks_events: false,
        threshold: 0,
        step: on_the_pool,
    },
    Contender {
        name: "stratapool, `.arg(buffer.on(&stream))`",
        tracks_events: true,
        threshold: 0,
        step: on_its_stream,
    },
    Contender { name: "the launch alone", tracks_events: true, threshold: 0, step: on_nothing },
];

fn finish(launch: &mut LaunchArgs, words: &'static usize) -> Outcome<()> {
    let config = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: the arguments are those of `stamp`, and the buffer has that many words.
    unsafe { launch.arg(words).arg(&0_u32).launch(config) }?;
    Ok(())
}

fn on_a_slice(stream: &Arc<CudaStream>, kernel: &CudaFunction) -> Outcome<()> {
    // SAFETY: it is only written.
    let mut slice = unsafe { stream.alloc::<u32>(WORDS) }?;
    finish(stream.launch_builder(kernel).arg(&mut slice), &WORDS)
}

fn on_the_pool(stream: &Arc<CudaStream>, kernel: &CudaFunction) -> Outcome<()> {
    // SAFETY: it is only written.
    let mut buffer = unsafe { stream.pooled_uninit::<u32>(WORDS) }?;
    finish(stream.launch_builder(kernel).arg(&mut buffer), &WORDS)
}

fn on_its_stream(stream: &Arc<CudaStream>, kernel: &CudaFunction) -> Outcome<()> {
    // SAFETY: it is only written.
    let buffer = unsafe { stream.pooled_uninit::<u32>(WORDS) }?;
    finish(stream.launch_builder(kernel).arg(buffer.on(stream)), &WORDS)
}

fn on_nothing(stream: &Arc<CudaStream>, kernel: &CudaFunction) -> Outcome<()> {
    finish(stream.launch_builder(kernel).arg(&0_u64), &0)
}

/// Nanoseconds for each step, the wait for the last included.
fn time(
    cuda: &Cuda,
    kernel: &CudaFunction,
    contender: &Contender,
    (is_created, syncs): (bool, bool),
) -> Outcome<f64> {
    let context = CudaContext::new(0)?;
    if !contender.tracks_events {
        // SAFETY: there is only one stream.
        unsafe { context.disable_event_tracking() };
    }
    cuda.keep_driver_pool(contender.threshold)?;
    let stream = if is_created { context.new_stream()? } else { context.default_stream() };
    let run = |steps: u32| -> Outcome<f64> {
        let started = Instant::now();
        for _ in 0..steps {
            (contender.step)(&stream, kernel)?;
            if syncs {
                stream.synchronize()?;
            }
        }
        stream.synchronize()?;
        Ok(started.elapsed().as_nanos() as f64 / f64::from(steps))
    };
    run(50)?;
    run(if syncs { 200 } else { 3000 })
}

fn main() -> Outcome<()> {
    let cuda = Cuda::open(0)?;
    let module = cuda.context().load_module(Ptx::from_src(include_str!("../kernels/basic.ptx")))?;
    let kernel = module.load_function("stamp")?;
    println!(
        "{}: ns for each allocate, launch and drop, the median of {ROUNDS} rounds\n",
        cuda.context().name()?
    );
    println!(
        "| | default stream | created stream | created, with a sync each time |\n| --- | ---: | ---: | ---: |"
    );

    // The contenders take turns within each round, so that drift touches them all alike.
    let columns = [(false, false), (true, false), (true, true)];
    let mut times = CONTENDERS.map(|_| columns.map(|_| Vec::new()));
    for _ in 0..ROUNDS {
        for (contender, row) in CONTENDERS.iter().zip(&mut times) {
            for (&column, cell) in columns.iter().zip(row) {
                cell.push(time(&cuda, &kernel, contender, column)?);
            }
        }
    }
    for (contender, row) in CONTENDERS.iter().zip(times) {
        let medians = row.map(|mut cell| {
            format!("{:.0}", cell.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1)
        });
        println!("| {} | {} |", contender.name, medians.join(" | "));
    }
    Ok(())
}
