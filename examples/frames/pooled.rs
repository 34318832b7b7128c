//! Our way: a warm pool, pitched scratch, and a download that the output thread waits for.

use stratapool::prelude::*;

use crate::matcher::{Matcher, Plane, decode};
use crate::scene::{HEIGHT, PATTERN, STRIDE, Scene, WIDTH};
use crate::support::{MIB, Outcome};
use crate::{Run, pipeline};

pub fn run(scene: &Scene, matcher: &Matcher, cuda: Cuda) -> Outcome<Run> {
    let (stream, pool) = (&matcher.stream, Pool::builder().build(cuda.clone())?);
    pool.device(stream).reserve(32 * MIB)?;
    pool.pinned().reserve(8 * MIB)?;
    pool.warm_up(stream)?;

    let mut pattern = pool.device(stream).pitched_zeros(PATTERN, PATTERN)?;
    pattern.copy_from_slice(&scene.pattern, WIDTH, stream)?;
    let mut worker = pool.gpu_worker("matching", stream);
    pipeline(
        scene,
        || cuda.calls().memory(),
        |pixels| Ok(pool.pinned().copy_of(pixels)?),
        |pixels| {
            let best = pool.device(stream).zeros::<u64>(1)?;
            worker.scope(|scratch| {
                // SAFETY: the upload writes every pixel.
                let mut frame = unsafe { scratch.device().pitched_uninit(WIDTH, HEIGHT) }?;
                frame.upload(&pixels, STRIDE, stream)?;
                let allocate = |width, height| {
                    // SAFETY: each kernel writes every pixel of its image.
                    let image = unsafe { scratch.device().pitched_uninit::<i32>(width, height) }?;
                    Ok(Plane::of(&image))
                };
                let (frame, pattern) = (Plane::of(&frame), Plane::of(&pattern));
                // SAFETY: the images are of the right kinds. The scope owns them, and the pool reuses
                // them only in stream order.
                unsafe { matcher.search(frame, pattern, best.address(), allocate) }
            })?;
            Ok(Transfer::download(best, pool.pinned().zeros(1)?, stream)?)
        },
        |download| Ok(decode(download.wait()?.1.read()?[0])),
    )
}
