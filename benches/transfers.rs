//! The figures about transfers that no example prints.
//!
//! ```text
//! cargo bench --bench transfers [-- stagger | sizes | reserve | timer | waking]
//! ```
//!
//! All but `stagger` need a GPU.

#[path = "../examples/support/mod.rs"]
mod support;

use std::hint::black_box;
use std::process::ExitCode;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use stratapool::CpuScope;
use stratapool::prelude::*;
use support::{BarePinned, MIB, Outcome, check, median, milliseconds, percentile, timed};

type Part = (&'static str, fn() -> Outcome);

const PARTS: [Part; 5] = [
    ("stagger", stagger),
    ("sizes", sizes),
    ("reserve", reserve),
    ("timer", timer),
    ("waking", waking),
];

fn main() -> ExitCode {
    support::main(|arguments| {
        // Cargo passes `--bench` when it benchmarks, and nothing when it runs every target as a test.
        if arguments.is_empty() {
            return Ok(());
        }
        let wanted: Vec<&str> = arguments.iter().copied().filter(|&a| a != "--bench").collect();
        let names = PARTS.map(|(name, _)| name);
        if let Some(unknown) = wanted.iter().find(|name| !names.contains(name)) {
            return Err(format!("{unknown:?} is not one of {}", names.join(", ")).into());
        }
        let mut parts = PARTS.iter().filter(|(name, _)| wanted.is_empty() || wanted.contains(name));
        parts.try_for_each(|(_, run)| run().map(|()| println!()))
    })
}

/// Loops over large scratch blocks as a scope places them, and with all at one offset in a page.
fn stagger() -> Outcome {
    type Loop = fn(&mut [f32], &[&[f32]]);
    fn sum<const N: usize>(to: &mut [f32], from: &[&[f32]]) {
        let from: [&[f32]; N] = std::array::from_fn(|term| &from[term][..to.len()]);
        (0..to.len()).for_each(|i| to[i] = from.iter().map(|term| term[i]).sum());
    }
    fn block<'s>(scope: &CpuScope<'s>, len: usize, is_aligned: bool) -> Outcome<&'s mut [f32]> {
        let room = scope.zeros::<f32>(len + 1024)?;
        let skip = if is_aligned { room.as_ptr().align_offset(4096) } else { 0 };
        Ok(&mut room[skip..][..len])
    }

    println!("CPU scratch      loop        4 KiB apart, us  staggered, us   gain");
    let copy: Loop = |to, from| to.copy_from_slice(from[0]);
    let loops = [("copy", 1, copy), ("sum of 2", 2, sum::<2>), ("sum of 15", 15, sum::<15>)];
    let mut worker = HostPool::new().worker("bench");
    for bytes in [64 << 10, MIB, 16 * MIB] {
        for (name, inputs, run) in loops {
            let mut time = |is_aligned| {
                worker.scope(|scope| {
                    let to = block(scope, bytes / 4, is_aligned)?;
                    let from = (0..inputs).map(|_| Ok(&*block(scope, bytes / 4, is_aligned)?));
                    let from = from.collect::<Outcome<Vec<_>>>()?;
                    let once = || {
                        run(black_box(&mut *to), black_box(&from));
                        Ok(())
                    };
                    median((16 * MIB / bytes).max(3), once).map(|((), time)| time)
                })
            };
            // In turns, so that both meet the same disturbances.
            let turns = (0..5).map(|_| Ok((time(true)?, time(false)?)));
            let (aligned, staggered): (Vec<_>, Vec<_>) = turns.collect::<Outcome<_>>()?;
            let [aligned, staggered] =
                [aligned, staggered].map(|t| 1e3 * milliseconds(percentile(&t, 50)));
            let (size, gain) = (bytes >> 10, aligned / staggered);
            println!("{size:7} KiB      {name:10} {aligned:16.1} {staggered:14.1} {gain:5.2}x");
        }
    }
    Ok(())
}

/// Copies of touched pageable memory, by the driver and by the pool's choice of route.
fn sizes() -> Outcome {
    let cuda = support::gpu()?;
    let (stream, pool) = (cuda.context().new_stream()?, Pool::builder().build(cuda)?);
    println!(
        "pageable, us  memcpy_htod  copy_from_slice   gain  memcpy_dtoh  copy_to_slice   gain"
    );
    for kibibytes in [4, 64, 1 << 10, 2 << 10, 4 << 10, 8 << 10, 16 << 10, 64 << 10, 1 << 20] {
        let len = kibibytes * 256;
        let (from, mut to): (Vec<u32>, _) = ((0..len as u32).collect(), vec![1; len]);
        let mut device = pool.device(&stream).zeros(len)?;
        let time = |copy: &mut dyn FnMut() -> Outcome| {
            let run = |_| {
                // Long enough for the pool's threads to fall asleep, as they would in a program.
                thread::sleep(Duration::from_millis(1));
                Ok(timed(|| copy().and_then(|()| Ok(stream.synchronize()?)))?.1)
            };
            let times = (0..(64 * MIB / len).clamp(5, 41)).map(run).collect::<Outcome<Vec<_>>>();
            times.map(|times| 1e3 * milliseconds(percentile(&times, 50)))
        };
        let up = time(&mut || Ok(device.copy_from_slice(&from, &stream)?))?;
        let down = time(&mut || Ok(device.copy_to_slice(&mut to, &stream)?))?;
        check(to == from, "a round trip")?;
        let usual_up = time(&mut || Ok(stream.memcpy_htod(&from, &mut device)?))?;
        let usual_down = time(&mut || Ok(stream.memcpy_dtoh(&device, &mut to)?))?;
        let (gain_up, gain_down) = (usual_up / up, usual_down / down);
        print!("{kibibytes:8} KiB {usual_up:12.1} {up:16.1} {gain_up:5.2}x");
        println!(" {usual_down:12.1} {down:14.1} {gain_down:5.2}x");
    }
    Ok(())
}

fn reserve() -> Outcome {
    const BYTES: usize = 4 << 30;
    let cuda = support::gpu()?;
    let time = |reserve: fn(&Pool) -> Result<(), Error>| {
        let pool = Pool::builder().build(cuda.clone())?;
        timed(|| Ok(reserve(&pool)?)).map(|((), time)| milliseconds(time))
    };
    println!("pinning 4 GiB, ms  cuMemHostAlloc  reserve_huge   gain");
    for run in 1..=3 {
        let usual = milliseconds(timed(|| BarePinned::<u8>::zeros(BYTES))?.1);
        let huge = time(|pool| pool.pinned().reserve_huge(BYTES))?;
        println!("run {run} {usual:27.0} {huge:13.0} {:5.1}x", usual / huge);
    }
    println!("reserve, in pages: {:.0} ms", time(|pool| pool.pinned().reserve(BYTES))?);
    Ok(())
}

/// A 5 ms kernel behind a 100 ms one, by the host's clock and by the timer.
fn timer() -> Outcome {
    let cuda = support::gpu()?;
    let [kernel] =
        support::kernels(cuda.context(), include_str!("../kernels/basic.ptx"), ["spin"])?;
    let (stream, pool) = (cuda.context().new_stream()?, Pool::builder().build(cuda)?);
    let spin = |milliseconds: u64| -> Outcome {
        let (nanoseconds, one) = (milliseconds * 1_000_000, (1, 1, 1));
        let config = LaunchConfig { grid_dim: one, block_dim: one, shared_mem_bytes: 0 };
        // SAFETY: the argument is the kernel's.
        unsafe { stream.launch_builder(&kernel).arg(&nanoseconds).launch(config) }?;
        Ok(())
    };
    let sync = || -> Outcome { Ok(stream.synchronize()?) };
    pool.warm_up(&stream)?;

    println!("a 5 ms kernel behind a 100 ms one");
    spin(100)?;
    println!("host clock, no wait:    {:.3?}", timed(|| spin(5))?.1);
    sync().and_then(|()| spin(100))?;
    println!("host clock, wait after: {:.3?}", timed(|| spin(5).and_then(|()| sync()))?.1);
    spin(100)?;
    let (launched, timer) = pool.time(&stream, || spin(5))?;
    launched?;
    println!("Pool::time:             {}", timer.read()?);
    let (_, cost) = median(101, || Ok(pool.time(&stream, || ())?))?;
    println!("a section costs the host {cost:.1?}");
    Ok(())
}

/// How much later an awaited transfer is seen to end than one that is waited for.
fn waking() -> Outcome {
    let cuda = support::gpu()?;
    let (stream, pool) = (cuda.context().new_stream()?, Pool::builder().build(cuda)?);
    println!("an upload, us      wait   await");
    for bytes in [4 << 10, 4 * MIB, 256 * MIB] {
        let mut buffers =
            Some((pool.pinned().zeros::<u8>(bytes)?, pool.device(&stream).zeros(bytes)?));
        let mut time = |awaits: bool| -> Outcome<Duration> {
            let run = || {
                let (from, to) = buffers.take().expect("each run puts them back");
                let upload = Transfer::upload(from, to, &stream)?;
                buffers = Some(if awaits { block_on(upload) } else { upload.wait() }?);
                Ok(())
            };
            median(31, run).map(|((), time)| time)
        };
        let [waited, awaited] = [time(false)?, time(true)?].map(|time| 1e3 * milliseconds(time));
        println!("{:9} KiB {waited:9.0} {awaited:7.0}", bytes >> 10);
    }
    Ok(())
}

fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) =
        (Waker::from(Arc::new(Unpark(thread::current()))), std::pin::pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
