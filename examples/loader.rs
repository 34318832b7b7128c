//! A data loader: batches of varying size pass through a limited pinned pool on a copy stream, while
//! another stream computes on the earlier ones.
//!
//! ```text
//! cargo run --release --example loader
//! ```
//!
//! It runs twice. First the producers write every word, which is slower than the bus on many machines.
//! Then they write one word in each 64 KiB, so that the copy stream is the bottleneck and the limit
//! has to hold them back. Each batch's checksum is compared with the CPU's. It needs a GPU.

mod support;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::Duration;

use cudarc::driver::{CudaFunction, CudaStream, DevicePtr, LaunchConfig, PushKernelArg};
use stratapool::prelude::*;
use support::{BarePinned, MIB, Outcome, check, gigabytes_per_second, median, milliseconds, timed};

const BATCHES: usize = 400;
const BATCH_BYTES: std::ops::Range<usize> = 4 * MIB..32 * MIB;
const PINNED_LIMIT: usize = 256 * MIB;
const STEP: Duration = Duration::from_micros(200);

struct Loader {
    cuda: Cuda,
    checksum: CudaFunction,
    spin: CudaFunction,
    /// The words of each batch.
    lens: Vec<usize>,
}

/// How the batches are made.
#[derive(Clone, Copy)]
struct Feed {
    producers: usize,
    /// One word in this many is written and summed.
    stride: usize,
}

fn main() -> ExitCode {
    support::main(|arguments| match arguments {
        [] => Loader::new()?.compare(),
        _ => Err("usage: loader".into()),
    })
}

impl Loader {
    fn new() -> Outcome<Self> {
        let cuda = support::gpu()?;
        let context = cuda.context();
        let [checksum] =
            support::kernels(context, include_str!("../kernels/loader.ptx"), ["checksum"])?;
        let [spin] = support::kernels(context, include_str!("../kernels/basic.ptx"), ["spin"])?;
        let mut random = fastrand::Rng::with_seed(5);
        let lens = (0..BATCHES).map(|_| random.usize(BATCH_BYTES) / 4).collect();
        Ok(Self { cuda, checksum, spin, lens })
    }

    fn compare(&self) -> Outcome {
        let (bytes, bus) = (4 * self.lens.iter().sum::<usize>(), self.bus_speed()?);
        let name = self.cuda.context().name()?;
        println!(
            "{BATCHES} batches, {:.1} GB in all, each with a {STEP:?} step, on {name}",
            bytes as f64 / 1e9
        );
        println!(
            "a bare pinned copy runs at {bus:.1} GB/s; the pinned limit is {} MiB",
            PINNED_LIMIT / MIB
        );
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let full = Feed { producers: (cores / 2).clamp(1, 8), stride: 1 };
        for feed in [full, Feed { producers: 1, stride: 16 << 10 }] {
            println!("\nproducers: {}, writing one word in {}", feed.producers, feed.stride);
            let expected: Vec<u64> =
                (0..BATCHES).map(|batch| self.sum_on_cpu(batch, feed)).collect();
            let report = |way: &str, (sums, time): (Vec<u64>, Duration)| {
                let speed = gigabytes_per_second(bytes, time);
                let (time, share) = (milliseconds(time), 100.0 * speed / bus);
                println!("{way:44} {time:7.1} ms {speed:5.1} GB/s {share:5.1}% of the bus");
                check(sums == expected, way)
            };
            report("usual: a Vec and clone_htod, on one stream", self.usual(feed)?)?;
            for (way, huge) in
                [("ours:  after reserve", false), ("ours:  after reserve_huge", true)]
            {
                let (outcome, note) = self.pooled(feed, huge)?;
                report(way, outcome)?;
                println!("       {note}");
            }
        }
        Ok(())
    }

    fn bus_speed(&self) -> Outcome<f64> {
        let stream = self.cuda.context().new_stream()?;
        let (mut from, mut to) =
            (BarePinned::<u8>::zeros(PINNED_LIMIT)?, stream.alloc_zeros(PINNED_LIMIT)?);
        let ((), time) = median(15, || {
            stream.memcpy_htod(from.values(), &mut to)?;
            Ok(stream.synchronize()?)
        })?;
        Ok(gigabytes_per_second(PINNED_LIMIT, time))
    }

    fn usual(&self, feed: Feed) -> Outcome<(Vec<u64>, Duration)> {
        let stream = self.cuda.context().new_stream()?;
        let sums = stream.alloc_zeros::<u64>(BATCHES)?;
        let produce = |batch: usize| {
            let mut words = vec![0; self.lens[batch]];
            fill(&mut words, batch, feed);
            Ok(words)
        };
        let consume = |batch: usize, words: Vec<u32>| {
            let input = stream.clone_htod(&words)?;
            self.step(&stream, input.device_ptr(&stream).0, sums.device_ptr(&stream).0, batch, feed)
        };
        timed(|| {
            pipeline(feed, produce, consume)?;
            Ok(stream.clone_dtoh(&sums)?)
        })
    }

    fn pooled(&self, feed: Feed, huge: bool) -> Outcome<((Vec<u64>, Duration), String)> {
        let (copies, compute) =
            (self.cuda.context().new_stream()?, self.cuda.context().new_stream()?);
        let pool =
            Pool::builder().pinned_limit(PINNED_LIMIT).wait_at_limit(Duration::from_secs(10));
        let pool = pool.build(self.cuda.clone())?;
        if huge {
            pool.pinned().reserve_huge(PINNED_LIMIT)
        } else {
            pool.pinned().reserve(PINNED_LIMIT)
        }?;
        pool.device(&copies).reserve(3 * PINNED_LIMIT)?;
        pool.warm_up(&copies)?;
        let sums = pool.device(&compute).zeros::<u64>(BATCHES)?;

        let held_back = AtomicU64::new(0);
        // A producer queues its own upload and drops the pinned buffer. That leaves the buffer pending,
        // which is what a request at the limit waits for.
        let produce = |batch: usize| {
            let len = self.lens[batch];
            // SAFETY: the kernel reads only the words that `fill` writes.
            let (mut words, wait) = timed(|| Ok(unsafe { pool.pinned().uninit(len) }?))?;
            held_back.fetch_add(wait.as_micros() as u64, Relaxed);
            fill(&mut words.write()?, batch, feed);
            // SAFETY: the upload writes every word.
            let input = unsafe { pool.device(&copies).uninit(len) }?;
            let (_, input) = Transfer::upload(words, input, &copies)?.hand_to(&compute)?;
            Ok(input)
        };
        let consume = |batch: usize, input: DeviceBuffer<u32>| {
            self.step(&compute, input.address(), sums.address(), batch, feed)
        };
        let outcome = timed(|| {
            pipeline(feed, produce, consume)?;
            Ok(sums.to_vec()?)
        })?;

        let pinned = pool.stats().pinned;
        check(pinned.peak_reserved_bytes <= PINNED_LIMIT, "the limit")?;
        let note = format!(
            "each producer was held back for {:.1} ms; at most {} MiB pinned; {} pages moved",
            held_back.into_inner() as f64 / 1e3 / feed.producers as f64,
            pinned.peak_reserved_bytes / MIB,
            pinned.page_moves,
        );
        Ok((outcome, note))
    }

    /// Queues the batch's checksum, and the rest of a training step as a kernel that only takes time.
    fn step(
        &self,
        stream: &Arc<CudaStream>,
        input: u64,
        sums: u64,
        batch: usize,
        feed: Feed,
    ) -> Outcome {
        let grid = |blocks, threads| LaunchConfig {
            grid_dim: (blocks, 1, 1),
            block_dim: (threads, 1, 1),
            shared_mem_bytes: 0,
        };
        let (sum, nanoseconds) = (sums + 8 * batch as u64, STEP.as_nanos() as u64);
        let mut launch = stream.launch_builder(&self.checksum);
        launch.arg(&sum).arg(&input).arg(&self.lens[batch]).arg(&feed.stride);
        // SAFETY: the arguments are the kernels', and both buffers are freed in this stream's order.
        unsafe {
            launch.launch(grid(512, 256))?;
            stream.launch_builder(&self.spin).arg(&nanoseconds).launch(grid(1, 1))?;
        }
        Ok(())
    }

    fn sum_on_cpu(&self, batch: usize, feed: Feed) -> u64 {
        let places = (0..self.lens[batch]).step_by(feed.stride);
        places
            .map(|place| u64::from(word(batch, place)) * (place as u64 + 1))
            .fold(0, u64::wrapping_add)
    }
}

fn word(batch: usize, place: usize) -> u32 {
    (batch as u32).wrapping_mul(0x9E37_79B9) ^ place as u32
}

fn fill(words: &mut [u32], batch: usize, feed: Feed) {
    let write = |(place, to): (usize, &mut u32)| *to = word(batch, place);
    // Without the step, the loop is vectorised.
    match feed.stride {
        1 => words.iter_mut().enumerate().for_each(write),
        stride => words.iter_mut().enumerate().step_by(stride).for_each(write),
    }
}

/// Produces every batch on the feed's threads, and consumes them on this one as they come.
fn pipeline<Batch: Send>(
    feed: Feed,
    produce: impl Fn(usize) -> Outcome<Batch> + Sync,
    consume: impl Fn(usize, Batch) -> Outcome,
) -> Outcome {
    let (next, produce) = (&AtomicUsize::new(0), &produce);
    thread::scope(|scope| {
        let (sender, ready) = sync_channel(2);
        for sender in vec![sender; feed.producers] {
            let batches = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            let mut batches = batches.take_while(|&batch| batch < BATCHES);
            scope.spawn(move || {
                batches.try_for_each(|batch| sender.send((batch, produce(batch))).ok())
            });
        }
        ready.into_iter().try_for_each(|(batch, made)| consume(batch, made?))
    })
}
