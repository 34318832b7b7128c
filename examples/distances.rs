//! The distances between 6,406 atoms in a periodic box: a small kernel with a 164 MB result.
//!
//! ```text
//! cargo run --release --example distances                  # every way to move the matrix
//! cargo run --release --example distances -- --cutoff 6    # move only the close pairs
//! ```
//!
//! It needs a GPU. Every result is compared with the CPU's, bit for bit.

mod support;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaFunction, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg};
use stratapool::prelude::*;
use support::{BarePinned, Outcome, check, gigabytes_per_second, median, milliseconds};

const ATOMS: u32 = 6406;
const LEN: usize = (ATOMS * ATOMS) as usize;
/// In ångströms, which makes it about as dense as water.
const SIDE: f32 = 40.0;
const RUNS: usize = 15;
const BLOCK_PER_ATOM: LaunchConfig =
    LaunchConfig { grid_dim: (ATOMS, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct Pair {
    first: u32,
    second: u32,
    distance: f32,
}

// SAFETY: it is laid out as the kernel's `Pair`.
unsafe impl DeviceRepr for Pair {}

struct Problem {
    pool: Pool,
    stream: Arc<CudaStream>,
    all_pairs: CudaFunction,
    close_pairs: CudaFunction,
    atoms: DeviceBuffer<f32>,
    /// The matrix by the CPU.
    expected: Vec<f32>,
}

fn main() -> ExitCode {
    support::main(|arguments| match arguments {
        [] => Problem::new()?.move_the_matrix(),
        ["--cutoff", text] => match text.parse::<f32>() {
            Ok(cutoff) if cutoff > 0.0 => Problem::new()?.move_close_pairs(cutoff),
            _ => Err(format!("the cutoff must be a number above 0, and {text:?} is not").into()),
        },
        _ => Err("usage: distances [--cutoff ANGSTROMS]".into()),
    })
}

impl Problem {
    fn new() -> Outcome<Self> {
        let cuda = support::gpu()?;
        println!("{ATOMS} atoms on {}; medians of {RUNS} runs", cuda.context().name()?);
        let ptx = include_str!("../kernels/distances.ptx");
        let [all_pairs, close_pairs] =
            support::kernels(cuda.context(), ptx, ["all_pairs", "close_pairs"])?;
        let (stream, pool) = (cuda.context().new_stream()?, Pool::builder().build(cuda)?);

        let mut random = fastrand::Rng::with_seed(1);
        let atoms: Vec<[f32; 3]> =
            (0..ATOMS).map(|_| std::array::from_fn(|_| random.f32() * SIDE)).collect();
        let expected = atoms.iter().flat_map(|a| atoms.iter().map(|b| distance(a, b))).collect();
        let atoms = pool.device(&stream).copy_of(atoms.as_flattened())?;
        Ok(Self { pool, stream, all_pairs, close_pairs, atoms, expected })
    }

    fn compute(&self, matrix: &mut DeviceBuffer<f32>) -> Outcome {
        let mut launch = self.stream.launch_builder(&self.all_pairs);
        launch.arg(matrix).arg(&self.atoms).arg(&ATOMS).arg(&SIDE);
        // SAFETY: the arguments are the kernel's, and the matrix has a value for each pair.
        unsafe { launch.launch(BLOCK_PER_ATOM) }?;
        Ok(())
    }

    fn move_the_matrix(&self) -> Outcome {
        let Self { pool, stream, expected, .. } = self;
        let mut matrix = pool.device(stream).zeros(LEN)?;
        let (launched, timer) = pool.time(stream, || self.compute(&mut matrix))?;
        launched?;
        println!("the kernel takes {:.3?}\n", timer.read()?.elapsed);
        let report = |way: &str, values: &[f32], time: Duration| {
            let speed = gigabytes_per_second(4 * LEN, time);
            println!("{way:52} {:7.2} ms {speed:6.1} GB/s", milliseconds(time));
            check(values == expected, way).map(|()| time.as_secs_f64())
        };

        let (values, time) = median(RUNS, || Ok(stream.clone_dtoh(&matrix)?))?;
        let fresh = report("usual: clone_dtoh", &values, time)?;
        let (values, time) = median(RUNS, || Ok(matrix.to_vec()?))?;
        report("ours:  to_vec", &values, time)?;

        let bare_copy = |to: &mut BarePinned<f32>| -> Outcome {
            stream.memcpy_dtoh(&matrix, to.values())?;
            Ok(stream.synchronize()?)
        };
        let (mut bare, time) = median(RUNS, || {
            let mut to = BarePinned::zeros(LEN)?;
            bare_copy(&mut to).map(|()| to)
        })?;
        report("usual: pin the destination on each call", bare.values(), time)?;
        bare.values().fill(0.0);
        let ((), time) = median(RUNS, || bare_copy(&mut bare))?;
        let limit =
            report("limit: a bare copy into memory that stays pinned", bare.values(), time)?;

        // The pool hands the same block out again, and it must not hold the answer already.
        drop(pool.pinned().zeros::<f32>(LEN)?);
        let (pinned, time) = median(RUNS, || {
            // SAFETY: the download writes every value.
            let mut to = unsafe { pool.pinned().uninit(LEN) }?;
            matrix.download(&mut to, stream)?;
            to.read()?;
            Ok(to)
        })?;
        let pooled =
            report("ours:  allocate pooled pinned memory, and download", &pinned.read()?, time)?;

        let mut touched = vec![-1.0; LEN];
        let ((), time) = median(RUNS, || Ok(stream.memcpy_dtoh(&matrix, &mut touched)?))?;
        let driver_down =
            report("usual: memcpy_dtoh into touched pageable memory", &touched, time)?;
        touched.fill(-1.0);
        let ((), time) = median(RUNS, || Ok(matrix.copy_to_slice(&mut touched, stream)?))?;
        let staged_down = report("ours:  copy_to_slice", &touched, time)?;

        matrix.fill_zeros(stream)?;
        let ((), time) = median(RUNS, || {
            stream.memcpy_htod(&touched, &mut matrix)?;
            Ok(stream.synchronize()?)
        })?;
        let driver_up = report("usual: memcpy_htod from pageable memory", &matrix.to_vec()?, time)?;
        matrix.fill_zeros(stream)?;
        let ((), time) = median(RUNS, || {
            matrix.copy_from_slice(&touched, stream)?;
            Ok(stream.synchronize()?)
        })?;
        let staged_up = report("ours:  copy_from_slice", &stream.clone_dtoh(&matrix)?, time)?;

        let (share, gain) = (100.0 * limit / pooled, fresh / pooled);
        println!("\npooled pinned download: {share:.1}% of the limit, {gain:.1}x clone_dtoh");
        let (down, up) = (driver_down / staged_down, driver_up / staged_up);
        println!("pageable memory: download {down:.2}x and upload {up:.2}x the driver's own copy");
        Ok(())
    }

    fn move_close_pairs(&self, cutoff: f32) -> Outcome {
        let expected = pairs_under(&self.expected, cutoff);
        let (pairs, usual) = median(RUNS, || {
            // SAFETY: the kernel writes every value.
            let mut matrix = unsafe { self.pool.device(&self.stream).uninit(LEN) }?;
            self.compute(&mut matrix)?;
            Ok(pairs_under(&self.stream.clone_dtoh(&matrix)?, cutoff))
        })?;
        check(pairs == expected, "the pairs from the whole matrix")?;

        let (pairs, ours) = median(RUNS, || self.close_pairs(cutoff))?;
        let mut pairs = pairs.read()?.to_vec();
        pairs.sort_unstable_by_key(|pair| (pair.first, pair.second));
        check(pairs == expected, "the pairs that the GPU kept")?;

        let megabytes = size_of_val(&pairs[..]) as f64 / 1e6;
        println!("{} pairs are under {cutoff} Å: {megabytes:.2} MB", pairs.len());
        println!("usual: clone_dtoh the matrix, filter on the CPU {:9.3} ms", milliseconds(usual));
        println!("ours:  filter on the GPU, download the pairs    {:9.3} ms", milliseconds(ours));
        Ok(())
    }

    /// If the guess at their number is short, the kernel says by how much and runs again.
    fn close_pairs(&self, cutoff: f32) -> Outcome<PinnedBuffer<Pair>> {
        let (device, mut room) = (self.pool.device(&self.stream), 64 * ATOMS);
        loop {
            // SAFETY: only the pairs that the kernel writes are read.
            let mut pairs = unsafe { device.uninit::<Pair>(room as usize) }?;
            let mut found = device.zeros::<u32>(1)?;
            let mut launch = self.stream.launch_builder(&self.close_pairs);
            launch.arg(&mut pairs).arg(&room).arg(&mut found);
            launch.arg(&self.atoms).arg(&ATOMS).arg(&SIDE).arg(&cutoff);
            // SAFETY: the arguments are the kernel's, and it keeps within `room`.
            unsafe { launch.launch(BLOCK_PER_ATOM) }?;
            let found = found.to_vec()?[0];
            if found <= room {
                // SAFETY: the download writes every value.
                let mut to = unsafe { self.pool.pinned().uninit(found as usize) }?;
                pairs.slice(..found as usize).download(&mut to, &self.stream)?;
                to.read()?;
                return Ok(to);
            }
            room = found;
        }
    }
}

/// To the nearest image.
fn distance(a: &[f32; 3], b: &[f32; 3]) -> f32 {
    let apart = a.iter().zip(b).map(|(a, b)| (a - b).abs()).map(|apart| apart.min(SIDE - apart));
    apart.map(|apart| apart * apart).sum::<f32>().sqrt()
}

fn pairs_under(matrix: &[f32], cutoff: f32) -> Vec<Pair> {
    let rows = (0..).zip(matrix.chunks(ATOMS as usize));
    let pairs = rows.flat_map(|(first, row)| {
        let later = (first + 1..).zip(&row[first as usize + 1..]);
        later.map(move |(second, &distance)| Pair { first, second, distance })
    });
    pairs.filter(|pair| pair.distance < cutoff).collect()
}
