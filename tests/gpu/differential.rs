//! Random multi-stream programs, run on `CudaSlice` and on pooled buffers, with slow kernels to open
//! the races. Each must give the bytes that running it in order on the CPU does.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, LaunchArgs, PushKernelArg};
use stratapool::prelude::*;

use crate::common::*;

const WORDS: usize = 512;
const BUFFERS: usize = 6;
const STREAMS: usize = 5;
const PROGRAMS: u64 = 25;

#[derive(Clone, Copy)]
enum Step {
    /// Drops the buffer, and puts a new one in its place.
    Replace {
        seed: u32,
    },
    Zero,
    Copy {
        from: usize,
    },
    Blend {
        from: usize,
        scale: u32,
        microseconds: u64,
    },
}

struct Op {
    stream: usize,
    to: usize,
    step: Step,
}

impl Op {
    fn reads(&self) -> Option<usize> {
        match self.step {
            Step::Copy { from } | Step::Blend { from, .. } => Some(from),
            Step::Replace { .. } | Step::Zero => None,
        }
    }
}

/// cudarc remembers only a slice's last reader. So in a program that is correct there, the reads
/// between two writes are all on one stream.
fn program(seed: u64) -> Vec<Op> {
    let (mut random, mut readers) = (fastrand::Rng::with_seed(seed), [None; BUFFERS]);
    let next = |_| {
        let to = random.usize(..BUFFERS);
        let from = (to + random.usize(1..BUFFERS)) % BUFFERS;
        let step = match random.u8(..16) {
            0..4 => Step::Replace { seed: random.u32(..) },
            4 => Step::Zero,
            5..7 => Step::Copy { from },
            _ => Step::Blend { from, scale: random.u32(..) | 1, microseconds: random.u64(..300) },
        };
        let mut op = Op { stream: random.usize(..STREAMS), to, step };
        if let Some(from) = op.reads() {
            op.stream = *readers[from].get_or_insert(op.stream);
        }
        readers[to] = None;
        op
    };
    (0..80).map(next).collect()
}

fn on_the_cpu(program: &[Op]) -> Vec<Vec<u32>> {
    let mut buffers = vec![vec![0_u32; WORDS]; BUFFERS];
    for op in program {
        buffers[op.to] = match op.step {
            Step::Replace { seed } => stamped(WORDS, seed),
            Step::Zero => vec![0; WORDS],
            Step::Copy { from } => buffers[from].clone(),
            Step::Blend { from, scale, .. } => {
                let pairs = buffers[op.to].iter().zip(&buffers[from]);
                pairs
                    .map(|(to, from)| to.wrapping_mul(scale).wrapping_add(*from).wrapping_add(1))
                    .collect()
            }
        };
    }
    buffers
}

type Push<'p, M> = &'p dyn for<'a> Fn(&mut LaunchArgs<'a>, &'a mut M, &'a M, &'a Arc<CudaStream>);

fn on_the_gpu<M: DevicePtr<u32> + DevicePtrMut<u32>>(
    rig: &Gpu,
    program: &[Op],
    upload: impl Fn(&Arc<CudaStream>, &[u32]) -> M,
    push: Push<M>,
) -> Vec<Vec<u32>> {
    let lender = rig.stream();
    let streams = [
        rig.stream(),
        rig.stream(),
        rig.borrow(&lender),
        rig.default_stream(),
        rig.per_thread_stream(),
    ];
    let mut buffers: Vec<M> =
        (0..BUFFERS).map(|at| upload(&streams[at % STREAMS], &[0; WORDS])).collect();
    for op in program {
        let stream = &streams[op.stream];
        match op.step {
            Step::Replace { seed } => {
                drop(buffers.remove(op.to));
                buffers.insert(op.to, upload(stream, &stamped(WORDS, seed)));
            }
            Step::Zero => stream.memset_zeros(&mut buffers[op.to]).unwrap(),
            Step::Copy { from } => {
                let [to, from] = buffers.get_disjoint_mut([op.to, from]).unwrap();
                stream.memcpy_dtod(from, to).unwrap();
            }
            Step::Blend { from, scale, microseconds } => {
                let [to, from] = buffers.get_disjoint_mut([op.to, from]).unwrap();
                let (mut launch, nanoseconds) =
                    (stream.launch_builder(&rig.kernels.blend), microseconds * 1000);
                push(&mut launch, to, from, stream);
                launch.arg(&WORDS).arg(&scale).arg(&1_u32).arg(&nanoseconds);
                // SAFETY: the arguments are the kernel's, and both buffers have that many words.
                unsafe { launch.launch(Gpu::GRID) }.unwrap();
            }
        }
    }
    let results = buffers.iter().map(|buffer| streams[0].clone_dtoh(buffer).unwrap()).collect();
    rig.sync_all();
    results
}

/// How many programs give wrong bytes.
fn failures<M: DevicePtr<u32> + DevicePtrMut<u32>>(
    rig: &Gpu,
    upload: impl Fn(&Arc<CudaStream>, &[u32]) -> M,
    push: Push<M>,
) -> usize {
    let programs = (0..PROGRAMS).map(program);
    programs
        .filter(|program| on_the_gpu(rig, program, &upload, push) != on_the_cpu(program))
        .count()
}

fn pooled(stream: &Arc<CudaStream>, values: &[u32]) -> DeviceBuffer<u32> {
    stream.pooled_htod(values).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn pooled_buffers_give_the_same_bytes_as_cuda_slices() {
    let rig = Gpu::new();
    let stock = |stream: &Arc<CudaStream>, values: &[u32]| stream.clone_htod(values).unwrap();
    assert_eq!(
        failures::<CudaSlice<u32>>(&rig, stock, &|launch, to, from, _| _ =
            launch.arg(to).arg(from)),
        0
    );
    assert_eq!(failures(&rig, pooled, &|launch, to, from, _| _ = launch.arg(to).arg(from)), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn on_orders_launches_with_tracking_on_or_off() {
    for start in [Gpu::new, Gpu::without_tracking] {
        let rig = start();
        assert_eq!(
            failures(&rig, pooled, &|launch, to, from, s| _ =
                launch.arg(to.on(s)).arg(from.read_on(s))),
            0
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_programs_fail_where_launches_go_past_the_pools_fences() {
    let rig = Gpu::new();
    let bare = |buffer: &DeviceBuffer<u32>| &*Box::leak(Box::new(buffer.address()));
    let wrong =
        failures(&rig, pooled, &|launch, to, from, _| _ = launch.arg(bare(to)).arg(bare(from)));
    assert!(wrong > PROGRAMS as usize / 2, "only {wrong} programs have a race to show");
}
