//! Pooled buffers in cudarc's copies, fills and launches.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaStream, DevicePtrMut, DriverError, LaunchArgs, PushKernelArg, sys};
use stratapool::prelude::*;

use crate::common::*;

const WORDS: usize = KIB;

/// Launches `blend` with no delay: `to = to * scale + from`.
macro_rules! blend {
    ($rig:expr, $stream:expr, $to:expr, $from:expr, $words:expr, $scale:expr) => {
        finish($stream.launch_builder(&$rig.kernels.blend).arg($to).arg($from), &$words, &$scale)
    };
}

fn finish<'a>(
    launch: &mut LaunchArgs<'a>,
    words: &'a usize,
    scale: &'a u32,
) -> Result<(), DriverError> {
    // SAFETY: the arguments are the kernel's, and both buffers have that many words.
    unsafe { launch.arg(words).arg(scale).arg(&0_u32).arg(&0_u64).launch(Gpu::GRID) }.map(drop)
}

fn on_each_stream(test: impl Fn(&Gpu, &Arc<CudaStream>) -> Result<(), DriverError>) {
    for start in [Gpu::new, Gpu::without_tracking] {
        let rig = start();
        test(&rig, &rig.default_stream()).unwrap();
        test(&rig, &rig.per_thread_stream()).unwrap();
        let created = rig.stream();
        for stream in [created.clone(), rig.borrow(&created), rig.default_stream()] {
            test(&rig, &stream).unwrap();
        }
        rig.finish();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_copy_and_fill_takes_buffers_and_their_parts() {
    on_each_stream(|_, stream| {
        let mut buffer = stream.pooled_htod(&[1_u32, 2, 3, 4, 5, 6])?;
        assert_eq!(stream.clone_dtoh(&buffer.slice(1..3))?, [2, 3]);
        let mut theirs = stream.clone_dtod(&buffer)?;
        stream.memset_zeros(&mut buffer.slice_mut(..2))?;
        stream.memcpy_htod(&[7], &mut buffer.slice_mut(5..))?;
        let (mut front, back) = buffer.split_at_mut(4);
        stream.memcpy_dtod(&back, &mut front.slice_mut(1..3))?;
        assert_eq!(*stream.pooled_dtoh(&buffer)?.read()?, [0, 5, 7, 4, 5, 7]);

        stream.memcpy_dtod(&buffer.slice(..1), &mut theirs)?;
        stream.memcpy_dtod(&theirs, &mut buffer)?;
        let mut plain = [0; 6];
        stream.memcpy_dtoh(&buffer.clone(), &mut plain)?;
        assert_eq!(plain, [0, 2, 3, 4, 5, 6]);
        assert_eq!(*stream.pooled_dtoh(&stream.pooled_dtod(&theirs)?)?.read()?, plain);
        // SAFETY: any bytes are valid `u8`s.
        let bytes = unsafe { buffer.transmute::<u8>(5) }.unwrap();
        assert_eq!(stream.clone_dtoh(&bytes)?, [0, 0, 0, 0, 2]);

        let mut empty = stream.pooled_zeros::<u32>(0)?;
        stream.memset_zeros(&mut empty)?;
        assert!(stream.pooled_dtoh(&stream.pooled_htod::<u32, [u32]>(&[])?)?.read()?.is_empty());
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn pinned_buffers_and_their_guards_are_host_slices() {
    on_each_stream(|rig, stream| {
        let pool = stratapool::global(&rig.context)?;
        let slow = || rig.spin(stream, Duration::from_millis(5));
        let (mut pinned, mut on_device) =
            (pool.pinned().copy_of(&[1_u32; 4])?, stream.pooled_zeros(4)?);
        slow();
        stream.memcpy_htod(&pinned.read()?, &mut on_device)?;
        let mut values = pinned.write()?;
        values.fill(2);
        slow();
        stream.memcpy_htod(&values, &mut on_device.slice_mut(..))?;
        values.fill(3);
        slow();
        stream.memcpy_dtoh(&on_device, &mut values)?;
        assert_eq!(*values, [2; 4]);

        assert_eq!(stream.clone_dtoh(&stream.clone_htod(&pinned)?)?, [2; 4]);
        let mut pageable = pool.host().zeros(4)?;
        stream.memcpy_dtoh(&stream.pooled_htod(&pinned)?, &mut pageable)?;
        assert_eq!(*pageable, [2; 4]);

        stream.memcpy_dtoh(&stream.pooled_zeros(4)?, &mut pinned.read()?)?;
        assert!(stream.synchronize().is_err(), "a read guard is no destination");
        assert_eq!(*pinned.read()?, [2; 4]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_download_behind_a_slow_kernel_reads_its_result() {
    on_each_stream(|rig, stream| {
        let (mut to, from) =
            (stream.pooled_zeros::<u32>(WORDS)?, stream.pooled_htod(&stamped(WORDS, 9))?);
        rig.spin(stream, Duration::from_millis(20));
        blend!(rig, stream, &mut to, &from, WORDS, 0)?;
        assert_eq!(*stream.pooled_dtoh(&to)?.read()?, stamped(WORDS, 9));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn launches_take_buffers_parts_and_scratch() {
    on_each_stream(|rig, stream| {
        let mut sums = stream.pooled_zeros::<u32>(4)?;
        let terms = stream.pooled_htod(&[1_u32, 2, 3, 4])?;
        blend!(rig, stream, &mut sums, &terms, 4, 1)?;
        blend!(rig, stream, &mut sums.slice_mut(2..), &terms.slice(1..), 2, 10)?;
        let (mut front, back) = sums.split_at_mut(2);
        blend!(rig, stream, &mut front, &back, 1, 100)?;
        blend!(rig, stream, sums.on(stream), terms.read_on(stream), 4, 1)?;
        stratapool::global(&rig.context)?.gpu_worker("gpu", stream).scope(|scratch| {
            let mut doubled = scratch.device().zeros(4)?;
            stream.memcpy_htod(&scratch.staging().copy_of(&[1000_u32; 4])?, &mut doubled)?;
            blend!(rig, stream, &mut doubled, &terms, 4, 2)?;
            blend!(rig, stream, &mut sums, &doubled, 4, 1)
        })?;
        blend!(
            rig,
            stream,
            &mut sums.cuda_view_mut(stream)?,
            &terms.slice(3..).cuda_view(stream)?,
            1,
            1
        )?;
        assert_eq!(stream.clone_dtoh(&sums)?, [2138, 2006, 2038, 2051]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_plain_argument_on_another_stream_is_ordered_and_protected() -> Result<(), DriverError> {
    let rig = Gpu::new();
    let (pool, a, b, c) = (rig.pool(), rig.stream(), rig.stream(), rig.stream());
    let source = pool.device(&a).copy_of(&stamped(WORDS, 1))?;
    let [mut middle, mut on_b, mut on_c] =
        [&a, &b, &c].map(|s| pool.device(s).zeros::<u32>(WORDS).unwrap());
    let (hold_a, hold_b) = (rig.hold(&a), rig.hold(&b));
    blend!(rig, a, &mut middle, &source, WORDS, 0)?;
    blend!(rig, b, &mut on_b, &middle, WORDS, 0)?;
    blend!(rig, c, &mut on_c, &middle.slice(..), WORDS, 0)?;
    drop(middle);
    drop(hold_a);
    c.synchronize()?;

    let _next = pool.device(&a).zeros::<u32>(WORDS)?;
    a.synchronize()?;
    drop(hold_b);
    assert_eq!(
        [b.clone_dtoh(&on_b)?, c.clone_dtoh(&on_c)?],
        [stamped(WORDS, 1), stamped(WORDS, 1)]
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_program_that_cudarc_does_not_deadlock_still_runs() -> Result<(), DriverError> {
    for start in [Gpu::new, Gpu::without_tracking] {
        let rig = start();
        let (a, b) = (rig.stream(), rig.stream());
        let (mut made, mut copy) = (a.pooled_zeros::<u32>(WORDS)?, b.pooled_zeros::<u32>(WORDS)?);
        blend!(rig, a, &mut made, &a.pooled_htod(&stamped(WORDS, 1))?, WORDS, 0)?;
        a.synchronize()?;
        let _hold = rig.hold(&a);
        assert_eq!(b.clone_dtoh(&made)?, stamped(WORDS, 1));
        blend!(rig, b, &mut copy, &made, WORDS, 0)?;
        assert_eq!(b.clone_dtoh(&copy)?, stamped(WORDS, 1));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn plain_arguments_work_in_a_capture_and_after_it() -> Result<(), DriverError> {
    for start in [Gpu::new, Gpu::without_tracking] {
        let rig = start();
        let (pool, a, other) = (rig.pool(), rig.stream(), rig.stream());
        let mut sum = pool.device(&a).zeros::<u32>(WORDS)?;
        let older = pool.device(&other).copy_of(&stamped(WORDS, 0))?;
        rig.sync_all();
        rig.begin_capture(&a);
        let mut middle = pool.device(&a).zeros::<u32>(WORDS)?;
        blend!(rig, a, &mut middle, &older, WORDS, 1)?;
        let staged = a.pooled_dtoh(&middle)?;
        a.memcpy_htod(&staged, &mut middle)?;
        blend!(rig, a, &mut sum, &middle, WORDS, 1)?;
        drop((middle, older, staged));
        let graph = rig.end_capture(&a);

        let _churn =
            [&a, &other].map(|stream| pool.device(stream).copy_of(&[!0_u32; WORDS]).unwrap());
        rig.sync_all();
        (0..3).for_each(|_| rig.replay(&graph));
        blend!(rig, a, &mut sum, &pool.device(&a).zeros::<u32>(WORDS)?, WORDS, 2)?;
        assert_eq!(a.clone_dtoh(&sum)?, (0..WORDS as u32).map(|i| 6 * i).collect::<Vec<_>>());
        rig.finish();
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_forgotten_guard_loses_no_earlier_use() -> Result<(), DriverError> {
    let rig = Gpu::new();
    let (pool, a, b, c) = (rig.pool(), rig.stream(), rig.stream(), rig.stream());
    let mut buffer = pool.device(&a).zeros::<u32>(WORDS)?;
    let _hold = rig.hold(&b);
    b.memset_zeros(&mut buffer)?;
    std::mem::forget(buffer.device_ptr_mut(&c));
    drop(buffer);
    assert_eq!(pool.stats().device.pending_bytes, 4 * WORDS);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_that_the_program_broke_can_still_be_ended() -> Result<(), DriverError> {
    let rig = Gpu::new();
    let (pool, a) = (rig.pool(), rig.stream());
    let mut buffer = pool.device(&a).copy_of(&[1_u32])?;
    rig.begin_capture(&a);
    assert!(a.synchronize().is_err() && a.memset_zeros(&mut buffer).is_err());
    assert!(a.end_capture(sys::CUgraphInstantiate_flags(0)).is_err());
    assert_eq!(a.clone_dtoh(&buffer)?, [1]);
    drop(buffer);
    assert_eq!(pool.stats().device.pending_bytes, 0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn errors_pass_through_a_function_that_returns_cudarcs() {
    let rig = Gpu::new();
    let allocate =
        |len| -> Result<_, DriverError> { Ok(rig.default_stream().pooled_zeros::<u8>(len)?) };
    assert_eq!(allocate(1 << 50).unwrap_err().0 as u32, 2);
    assert_eq!(allocate(8).unwrap().len(), 8);
    assert!(matches!(Pool::builder().build_global(&rig.context), Err(Error::Config(_))));
}

#[test]
#[ignore = "needs a GPU"]
fn the_drivers_own_pool_can_be_told_to_keep_memory() {
    let rig = Gpu::new();
    let stream = rig.stream();
    let kept_after_a_sync = |threshold| {
        rig.backend().keep_driver_pool(threshold).unwrap();
        rig.sync_all();
        let before = rig.context.mem_get_info().unwrap().0;
        drop(stream.alloc_zeros::<u8>(GIB).unwrap());
        rig.sync_all();
        before.saturating_sub(rig.context.mem_get_info().unwrap().0)
    };
    assert!(kept_after_a_sync(usize::MAX) >= GIB / 2);
    assert!(kept_after_a_sync(0) < GIB / 2);
}
