//! Parts of buffers in cudarc's own calls.

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtrMut, PushKernelArg, SyncOnDrop};
use stratapool::prelude::*;

use crate::common::*;

const HALF: usize = KIB;

#[test]
#[ignore = "needs a GPU"]
fn one_half_is_swapped_out_while_kernels_run_on_the_other() {
    for start in [Gpu::new, Gpu::without_tracking] {
        let rig = start();
        let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
        let mut cache = pool.device(&a).copy_of(&stamped(2 * HALF, 0)).unwrap();
        let mut host = pool.pinned().zeros::<u32>(2 * HALF).unwrap();
        let (mut hot, cold) = cache.split_at_mut(HALF);
        let mut round = |seed| {
            rig.stamp(&a, hot.device_ptr_mut(&a).0, 0, seed);
            let mut launch = a.launch_builder(&rig.kernels.stamp);
            // SAFETY: the arguments are the kernel's.
            unsafe { launch.arg(&mut hot).arg(&HALF).arg(&seed).launch(Gpu::GRID) }.unwrap();
            b.memcpy_dtoh(&cold, &mut host.slice_mut(HALF..)).unwrap();
            assert_eq!(*host.slice(HALF..).read().unwrap(), stamped(HALF, HALF as u32));
        };
        // The first makes the streams and events that the pool needs, which may wait for the device.
        round(0);
        let hold = rig.hold(&a);
        (1..=20).for_each(round);
        drop(hold);
        assert_eq!(hot.to_vec().unwrap(), stamped(HALF, 20));
        rig.finish();
    }
}

/// Reads of one size in many places are merged, and the next one may then look like a repeat.
#[test]
#[ignore = "needs a GPU"]
fn a_read_waits_for_a_write_between_two_parts_that_its_stream_has_read() {
    let rig = Gpu::new();
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let mut values = pool.device(&a).copy_of(&[1_u32; 200]).unwrap();
    let mut host = pool.pinned().zeros::<u32>(200).unwrap();
    b.memcpy_dtod(&values.slice(..1), &mut pool.device(&b).zeros(1).unwrap()).unwrap();

    let hold = rig.hold(&a);
    a.memset_zeros(&mut values.slice_mut(1..2)).unwrap();
    for at in [20, 40, 60, 80, 100, 120, 140, 2] {
        b.memcpy_dtoh(&values.slice(at..=at), &mut host.slice_mut(at..=at)).unwrap();
    }
    b.memcpy_dtoh(&values.slice(..3), &mut host.slice_mut(..3)).unwrap();
    assert_eq!(host.slice(..3).is_ready(), Ok(false));
    drop(hold);
    assert_eq!(*host.slice(..3).read().unwrap(), [1, 0, 1]);
}

#[test]
#[ignore = "needs a GPU"]
fn cudarc_uploads_from_a_pinned_view_and_does_not_write_to_one() {
    let rig = Gpu::new();
    let (pool, stream) = (rig.pool(), rig.stream());
    let staging = pool.pinned().copy_of(&[1_u32, 2, 3]).unwrap();
    let input = stream.clone_htod(&staging.slice(1..)).unwrap();
    assert_eq!(stream.clone_dtoh(&input).unwrap(), [2, 3]);
    let copied = stream.memcpy_dtoh(&input, &mut staging.slice(..2));
    assert!(copied.and(stream.synchronize()).is_err());
    assert_eq!(*staging.read().unwrap(), [1, 2, 3]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_function_returns_the_address_of_a_part_with_its_guard() {
    fn tail<'a>(
        of: &'a mut DeviceBuffer<u32>,
        stream: &'a Arc<CudaStream>,
    ) -> (u64, SyncOnDrop<'a>) {
        of.slice_mut(2..).view_ptr_mut(stream)
    }
    let rig = Gpu::new();
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let mut values = pool.device(&a).zeros::<u32>(4).unwrap();
    let (address, guard) = tail(&mut values, &b);
    rig.spin(&b, std::time::Duration::from_millis(5));
    rig.stamp(&b, address, 2, 7);
    drop(guard);
    assert_eq!(values.to_vec().unwrap(), [0, 0, 7, 8]);
    assert_eq!(values.slice(2..).view_ptr(&a).0, address);

    let of_an_owner = std::panic::AssertUnwindSafe(|| values.view_ptr(&a).0);
    assert!(std::panic::catch_unwind(of_an_owner).is_err());
}

#[test]
#[ignore = "needs a GPU"]
fn cudarc_copies_nothing_from_a_sleeping_buffer() {
    let rig = Gpu::start(HeapMode::Pages);
    let (part, stream) = (rig.pool().partition("model"), rig.stream());
    let weights = part.device(&stream).copy_of(&[1_u32, 2]).unwrap();
    part.sleep().unwrap();
    assert_eq!(cudarc::driver::DevicePtr::device_ptr(&weights, &stream).0, 0);
    assert!(stream.context().check_err().is_err());
    part.wake().unwrap();
    assert_eq!(stream.clone_dtoh(&weights).unwrap(), [1, 2]);
}
