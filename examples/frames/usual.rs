//! The usual way: `cuMemAllocPitch` and `cuMemFree` for each image of each frame.

use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::{CudaStream, DevicePtr, sys};

use crate::matcher::{Matcher, Plane, decode};
use crate::scene::{HEIGHT, PATTERN, STRIDE, Scene, WIDTH};
use crate::support::Outcome;
use crate::{Run, pipeline};

static MEMORY_CALLS: AtomicU64 = AtomicU64::new(0);

struct Image(Plane);

impl Image {
    fn new<T>(width: usize, height: usize) -> Outcome<Self> {
        let (mut address, mut pitch, bytes) = (0, 0, width * size_of::<T>());
        MEMORY_CALLS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: it only writes the address and the pitch.
        unsafe { sys::cuMemAllocPitch_v2(&mut address, &mut pitch, bytes, height, 4) }.result()?;
        Ok(Self(Plane { address, pitch, width: width as u32, height: height as u32 }))
    }

    fn copy_of<T>(
        rows: &[T],
        stride: usize,
        (width, height): (usize, usize),
        stream: &CudaStream,
    ) -> Outcome<Self> {
        assert!(rows.len() >= (height - 1) * stride + width);
        let image = Self::new::<T>(width, height)?;
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: rows.as_ptr().cast(),
            srcDevice: 0,
            srcArray: std::ptr::null_mut(),
            srcPitch: stride * size_of::<T>(),
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: std::ptr::null_mut(),
            dstDevice: image.0.address,
            dstArray: std::ptr::null_mut(),
            dstPitch: image.0.pitch,
            WidthInBytes: width * size_of::<T>(),
            Height: height,
        };
        // SAFETY: both sides have the rows, and the driver is done with pageable memory on return.
        unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream.cu_stream()) }.result()?;
        Ok(image)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        MEMORY_CALLS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the memory is ours, and the driver waits for the work on it.
        _ = unsafe { sys::cuMemFree_v2(self.0.address) };
    }
}

pub fn run(scene: &Scene, matcher: &Matcher) -> Outcome<Run> {
    let stream = &matcher.stream;
    let pattern = Image::copy_of(&scene.pattern, WIDTH, (PATTERN, PATTERN), stream)?;
    let mut best = stream.alloc_zeros::<u64>(1)?;
    pipeline(
        scene,
        || MEMORY_CALLS.load(Ordering::Relaxed),
        |pixels| Ok(pixels.to_vec()),
        |pixels| {
            stream.memset_zeros(&mut best)?;
            let frame = Image::copy_of(&pixels, STRIDE, (WIDTH, HEIGHT), stream)?;
            let mut images = Vec::new();
            let allocate = |width, height| {
                images.push(Image::new::<i32>(width, height)?);
                Ok(images[images.len() - 1].0)
            };
            // SAFETY: the images are of the right kinds, and the download below waits for the work.
            unsafe { matcher.search(frame.0, pattern.0, best.device_ptr(stream).0, allocate) }?;
            Ok(stream.clone_dtoh(&best)?)
        },
        |best| Ok(decode(best[0])),
    )
}
