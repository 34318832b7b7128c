//! The kernels of one frame. They are the same whoever allocates the images.

use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg};
use stratapool::prelude::*;

use crate::scene::{HEIGHT, Match, PATTERN, WIDTH};
use crate::support::{self, Outcome};

/// An image, as the kernels take it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Plane {
    pub address: u64,
    pub pitch: usize,
    pub width: u32,
    pub height: u32,
}

// SAFETY: it is laid out as the kernels' `Plane`.
unsafe impl DeviceRepr for Plane {}

impl Plane {
    /// Work on an image's home stream may use its bare address.
    pub fn of<T>(image: &PitchedView<T>) -> Self {
        let (width, height) = (image.width() as u32, image.height() as u32);
        Self { address: image.address(), pitch: image.pitch(), width, height }
    }
}

pub struct Matcher {
    pub stream: Arc<CudaStream>,
    kernels: [CudaFunction; 8],
    pattern_energy: i32,
}

impl Matcher {
    pub fn new(cuda: &Cuda, pattern_energy: i32) -> Outcome<Self> {
        let names = [
            "widen",
            "filter",
            "magnitude",
            "square",
            "window",
            "correlate",
            "difference",
            "least",
        ];
        let kernels =
            support::kernels(cuda.context(), include_str!("../../kernels/frames.ptx"), names)?;
        Ok(Self { stream: cuda.context().new_stream()?, kernels, pattern_energy })
    }

    /// Queues the search, with eleven more images from `allocate`. It leaves in `best` what
    /// [`decode`] takes.
    ///
    /// # Safety
    ///
    /// `frame` holds bytes, the other images 32-bit integers, and `best` one zeroed 64-bit word. They
    /// all last until the work has run.
    pub unsafe fn search(
        &self,
        frame: Plane,
        pattern: Plane,
        best: u64,
        mut allocate: impl FnMut(usize, usize) -> Outcome<Plane>,
    ) -> Outcome {
        let [widen, filter, magnitude, square, window, correlate, difference, least] =
            &self.kernels;
        let mut step =
            |kernel, (width, height), from: &[Plane], numbers: &[i32]| -> Outcome<Plane> {
                let to = allocate(width, height)?;
                let mut launch = self.stream.launch_builder(kernel);
                launch.arg(&to);
                from.iter().for_each(|plane| _ = launch.arg(plane));
                numbers.iter().for_each(|number| _ = launch.arg(number));
                // SAFETY: each step below passes its kernel's arguments, and images that are large enough.
                unsafe { launch.launch(thread_per_pixel(to)) }?;
                Ok(to)
            };
        let (whole, places) = ((WIDTH, HEIGHT), (WIDTH - PATTERN + 1, HEIGHT - PATTERN + 1));
        let wide = step(widen, whole, &[frame], &[])?;
        let blurred = step(filter, whole, &[wide], &[1, 0, 1, 2])?;
        let smooth = step(filter, whole, &[blurred], &[0, 1, 1, 2])?;
        let across = step(filter, whole, &[smooth], &[1, 0, -1, 0])?;
        let down = step(filter, whole, &[smooth], &[0, 1, -1, 0])?;
        let edges = step(magnitude, whole, &[across, down], &[])?;
        let squares = step(square, whole, &[edges], &[])?;
        let runs = step(window, (places.0, HEIGHT), &[squares], &[1, 0, PATTERN as i32])?;
        let energy = step(window, places, &[runs], &[0, 1, PATTERN as i32])?;
        let correlation = step(correlate, places, &[edges, pattern], &[])?;
        let scores = step(difference, places, &[energy, correlation], &[self.pattern_energy])?;

        let mut launch = self.stream.launch_builder(least);
        // SAFETY: the arguments are the kernel's.
        unsafe { launch.arg(&scores).arg(&best).launch(thread_per_pixel(scores)) }?;
        Ok(())
    }
}

pub fn decode(best: u64) -> Match {
    let key = !best;
    Match {
        difference: (key >> 32) as u32,
        y: usize::from((key >> 16) as u16),
        x: usize::from(key as u16),
    }
}

fn thread_per_pixel(plane: Plane) -> LaunchConfig {
    let grid_dim = (plane.width.div_ceil(32), plane.height.div_ceil(8), 1);
    LaunchConfig { grid_dim, block_dim: (32, 8, 1), shared_mem_bytes: 0 }
}
