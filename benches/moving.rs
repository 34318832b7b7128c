//! The figures about memory that moves. It needs a GPU with 20 GiB free, and as much host memory to pin.
//!
//! ```text
//! cargo bench --bench moving
//! ```

#[path = "../examples/support/mod.rs"]
mod support;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{
    CudaFunction, CudaStream, DevicePtr, DevicePtrMut, HostSlice, LaunchConfig, PushKernelArg,
};
use stratapool::prelude::*;
use support::{MIB, Outcome, check, gigabytes_per_second, median, milliseconds, percentile, timed};

const GIB: usize = 1 << 30;
const PAGE: usize = 2 * MIB;

fn main() -> ExitCode {
    support::main(|_| {
        let cuda = support::gpu()?;
        growth(&cuda).and_then(|()| halves(&cuda)).and_then(|()| sleep(&cuda))
    })
}

/// Each growth by one page, by where the page comes from.
fn growth(cuda: &Cuda) -> Outcome {
    const PAGES: usize = 512;
    let stream = cuda.new_stream()?;
    println!("growing by 2 MiB, us      median   99th percentile");
    for source in ["the driver", "idle memory", "its own tail"] {
        let pool = Pool::builder().device_limit(2 * GIB).build(cuda.clone())?;
        let mut buffer = pool.device(&stream).growable::<u8>(GIB)?;
        match source {
            "idle memory" => pool.device(&stream).reserve(2 * GIB)?,
            "its own tail" => buffer.resize(GIB).and(buffer.resize(0))?,
            _ => {}
        }
        let grow = |pages| Ok(timed(|| Ok(buffer.resize(pages * PAGE)?))?.1);
        let times = (1..=PAGES).map(grow).collect::<Outcome<Vec<_>>>()?;
        let [median, tail] = [50, 99].map(|rank| 1e3 * milliseconds(percentile(&times, rank)));
        println!("from {source:16} {median:10.1} {tail:17.1}");
    }
    Ok(())
}

/// Kernels on one half of a buffer while the other is downloaded, with cudarc's event tracking off.
fn halves(cuda: &Cuda) -> Outcome {
    const HALF: usize = 128 * MIB;
    fn swap(
        (hot, cold): (&mut impl DevicePtrMut<u8>, &impl DevicePtr<u8>),
        host: &mut impl HostSlice<u8>,
        [compute, copies]: &[Arc<CudaStream>; 2],
        spin: &CudaFunction,
    ) -> Outcome<Duration> {
        let rounds = || {
            for _ in 0..10 {
                let _in_use = hot.device_ptr_mut(compute);
                // SAFETY: the argument is the kernel's.
                unsafe {
                    compute
                        .launch_builder(spin)
                        .arg(&2_500_000_u64)
                        .launch(LaunchConfig::for_num_elems(1))
                }?;
                drop(_in_use);
                copies.memcpy_dtoh(cold, host)?;
            }
            Ok(compute.context().synchronize()?)
        };
        Ok(median(5, rounds)?.1)
    }
    let context = cuda.context();
    // SAFETY: the halves are disjoint, and each round ends with a wait.
    unsafe { context.disable_event_tracking() };
    let [spin] = support::kernels(context, include_str!("../kernels/basic.ptx"), ["spin"])?;
    let (pool, streams) =
        (Pool::builder().build(cuda.clone())?, [cuda.new_stream()?, cuda.new_stream()?]);
    let mut host = pool.pinned().zeros::<u8>(HALF)?;
    let (mut theirs, mut ours) =
        (streams[0].alloc_zeros(2 * HALF)?, pool.device(&streams[0]).zeros(2 * HALF)?);
    context.synchronize()?;
    let ((mut their_hot, their_cold), (mut hot, cold)) =
        (theirs.split_at_mut(HALF), ours.split_at_mut(HALF));
    let theirs = swap((&mut their_hot, &their_cold), &mut host, &streams, &spin)?;
    let ours = swap((&mut hot, &cold), &mut host, &streams, &spin)?;
    println!("\n25 ms of kernels on one half beside ten downloads of the other");
    println!("CudaSlice {theirs:.1?}, DeviceBuffer {ours:.1?}\n");
    Ok(())
}

/// 16 GiB in blocks of 256 MiB, beside bare copies of them.
fn sleep(cuda: &Cuda) -> Outcome {
    const BYTES: usize = 16 * GIB;
    const BLOCK: usize = 256 * MIB;
    let (stream, pool) = (cuda.new_stream()?, Pool::builder().build(cuda.clone())?);
    pool.pinned().reserve_huge(BYTES)?;
    let part = pool.partition("model");
    let mut blocks = (0..BYTES / BLOCK)
        .map(|_| part.device(&stream).zeros::<u8>(BLOCK))
        .collect::<Result<Vec<_>, _>>()?;
    // SAFETY: the download comes first.
    let mut host = unsafe { pool.pinned().uninit::<u8>(BYTES) }?;
    let mut bare = |is_download| {
        let copy = |(block, mut host): (&mut DeviceBuffer<u8>, PinnedArray<u8>)| match is_download {
            true => block.download(&mut host, &stream),
            false => block.upload(&host, &stream),
        };
        let all = |(at, block)| copy((block, host.slice_mut(at * BLOCK..(at + 1) * BLOCK)));
        timed(|| {
            Ok(blocks.iter_mut().enumerate().try_for_each(all).map(|()| stream.synchronize())??)
        })
    };
    let bare = [bare(true)?.1, bare(false)?.1];
    drop(host);
    blocks[7].slice_mut(..3).copy_from_slice(&[1, 2, 3], &stream)?;

    let free = || cuda.context().mem_get_info().map(|(free, _)| free);
    let (mut times, mut returned) = ([Vec::new(), Vec::new()], 0);
    for _ in 0..3 {
        let before = free()?;
        times[0].push(timed(|| Ok(part.sleep()?))?.1);
        returned = free()? - before;
        times[1].push(timed(|| Ok(part.wake()?))?.1);
    }
    check(blocks[7].slice(..4).to_vec()? == [1, 2, 3, 0], "the contents after a wake")?;
    println!("16 GiB        ms    GB/s   of a bare copy's speed");
    for ((name, times), bare) in ["sleep", "wake"].into_iter().zip(times).zip(bare) {
        let time = percentile(&times, 50);
        let (speed, share) =
            (gigabytes_per_second(BYTES, time), 100.0 * bare.div_duration_f64(time));
        println!("{name:8} {:7.0} {speed:7.1} {share:7.0}%", milliseconds(time));
    }
    println!("{:.2}% of the bytes went back to the driver", 100.0 * returned as f64 / BYTES as f64);
    Ok(())
}
