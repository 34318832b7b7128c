//! Warm-up, and the reserve of huge pages.

use stratapool::prelude::*;
use stratapool::{Call, SimFault};

use crate::common::*;
use crate::{calls, on_every_rig};

on_every_rig!(
    a_warm_pool_serves_frames_on_three_threads_with_no_memory_call,
    warm_up_needs_no_pinned_memory,
    a_huge_reserve_is_one_segment_of_pinned_memory,
    trim_keeps_a_huge_reserve_and_the_pools_end_does_not,
    a_huge_reserve_keeps_to_the_limit,
    an_idle_huge_reserve_makes_way_for_a_request_that_needs_its_room,
);

/// Captures on one thread, processes on another, and gives the download to this one.
fn frame<R: Rig>(pool: &Pool<R::Backend>, stream: &Stream<R>, value: u8) {
    const SIZE: (usize, usize) = (648, 488);
    let capture = || pool.pinned().copy_of(&vec![value; SIZE.0 * SIZE.1]).unwrap();
    let pixels = std::thread::scope(|scope| scope.spawn(capture).join().unwrap());
    let process = || {
        pool.gpu_worker("matching", stream).scope(|scratch| {
            let image = || scratch.device().pitched_zeros::<u8>(SIZE.0, SIZE.1).unwrap();
            let mut first = image();
            first.upload(&pixels, SIZE.0, stream).unwrap();
            let last = (0..11).fold(first, |before, _| {
                let mut next = image();
                next.copy_from(&before, stream).unwrap();
                next
            });
            let mut corner = pool.pinned().zeros(1).unwrap();
            last.region(SIZE.0 - 1.., SIZE.1 - 1..).download(&mut corner, 1, stream).unwrap();
            corner
        })
    };
    let corner = std::thread::scope(|scope| scope.spawn(process).join().unwrap());
    assert_eq!(*corner.read().unwrap(), [value]);
}

fn warm_pool<R: Rig>(rig: &R, stream: &Stream<R>) -> Pool<R::Backend> {
    let pool = rig.pool();
    pool.device(stream).reserve(16 * MIB).unwrap();
    pool.pinned().reserve(8 * MIB).unwrap();
    let reserved = pool.backend().calls().memory();
    pool.warm_up(stream).unwrap();
    assert_eq!(pool.backend().calls().memory(), reserved);
    pool
}

fn a_warm_pool_serves_frames_on_three_threads_with_no_memory_call<R: Rig>(rig: &R) {
    let stream = rig.stream();
    let pool = warm_pool(rig, &stream);
    let (before, stats) = (pool.backend().calls().memory(), pool.stats());
    assert_eq!((stats.device.live_bytes, stats.pinned.live_bytes), (0, 0));
    (1..=10).for_each(|value| frame::<R>(&pool, &stream, value));
    assert_eq!(pool.backend().calls().memory(), before);
}

#[test]
#[ignore = "needs a GPU"]
fn a_warm_pool_makes_no_events() {
    let rig = Gpu::new();
    let stream = rig.stream();
    let pool = warm_pool(&rig, &stream);
    let timed_frame = || drop(pool.time(&stream, || frame::<Gpu>(&pool, &stream, 1)).unwrap());
    assert_eq!(calls(pool.backend(), Call::CreateEvent, timed_frame), 0);
}

fn warm_up_needs_no_pinned_memory<R: Rig>(rig: &R) {
    let pool = rig.build(rig.builder().pinned_limit(0));
    assert_eq!(pool.warm_up(&rig.stream()), Ok(()));
}

fn a_huge_reserve_is_one_segment_of_pinned_memory<R: Rig>(rig: &R) {
    let (pool, stream, words) = (rig.pool(), rig.stream(), 8 * MIB);
    pool.pinned().reserve_huge(0).unwrap();
    pool.pinned().reserve_huge(63 * MIB).unwrap();
    let made = pool.backend().calls();
    assert_eq!((made.memory(), made.count(Call::AllocateSegment)), (1, 1));

    let (mut large, small) =
        (pool.pinned().zeros(words).unwrap(), pool.pinned().zeros::<u32>(9).unwrap());
    let device = pool.device(&stream).zeros::<u32>(words).unwrap();
    rig.stamp(&stream, device.address(), words, 1);
    // Only a copy into pinned memory can be queued behind a held stream.
    let hold = rig.hold(&stream);
    device.download(&mut large, &stream).unwrap();
    drop(hold);
    assert!(*large.read().unwrap() == stamped(words, 1));
    rig.stamp(&stream, small.address(), 9, 5);
    rig.sync(&stream);
    assert_eq!(*small.read().unwrap(), stamped(9, 5));
    assert_eq!(pool.stats().pinned.reserved_bytes, 64 * MIB);
    rig.audit(&pool);
}

fn trim_keeps_a_huge_reserve_and_the_pools_end_does_not<R: Rig>(rig: &R) {
    let (pool, backend) = (rig.pool(), rig.backend());
    pool.pinned().reserve_huge(16 * MIB).unwrap();
    drop([16 * MIB, 4 * MIB].map(|len| pool.pinned().zeros::<u8>(len).unwrap()));
    assert_eq!(pool.trim(), Ok(4 * MIB));
    assert_eq!(pool.stats().pinned.cached_bytes, 16 * MIB);
    rig.audit(&pool);

    let (last, freed) =
        (pool.pinned().zeros::<u8>(1).unwrap(), backend.calls().count(Call::FreeSegment));
    drop((pool, last));
    eventually("the release", || backend.calls().count(Call::FreeSegment) == freed + 1);
    eventually("the backend's books", || rig.held(Residency::Pinned).unwrap_or(0) == 0);
}

fn a_huge_reserve_keeps_to_the_limit<R: Rig>(rig: &R) {
    let pool = rig.build(rig.builder().pinned_limit(32 * MIB));
    let live = pool.pinned().zeros::<u8>(20 * MIB).unwrap();
    for bytes in [14 * MIB, 33 * MIB, isize::MAX as usize] {
        let Err(Error::OutOfMemory(figures)) = pool.pinned().reserve_huge(bytes) else { panic!() };
        assert_eq!((figures.requested_bytes, figures.at_limit), (bytes, true));
    }
    drop(live);
    pool.pinned().reserve_huge(32 * MIB).unwrap();
    let combined = pool.pinned().write_combined().reserve_huge(MIB);
    assert!(matches!(combined, Err(Error::Unsupported(_))));
    rig.audit(&pool);
}

fn an_idle_huge_reserve_makes_way_for_a_request_that_needs_its_room<R: Rig>(rig: &R) {
    let pool = rig.build(rig.builder().pinned_limit(32 * MIB));
    pool.pinned().reserve_huge(20 * MIB).unwrap();
    assert_eq!(pool.pinned().zeros::<u8>(30 * MIB).unwrap().residency(), Residency::Pinned);
    rig.audit(&pool);
}

#[test]
fn a_refused_registration_leaves_the_pool_usable() {
    let sim = Sim::new();
    let pool = Pool::builder().build(sim.clone()).unwrap();
    sim.intercept(|_| Err(SimFault::OutOfMemory));
    assert!(matches!(pool.pinned().reserve_huge(MIB), Err(Error::OutOfMemory(_))));
    sim.intercept(|_| Ok(()));
    assert_eq!(calls(&sim, Call::AllocateSegment, || pool.pinned().reserve_huge(MIB).unwrap()), 1);
    assert_eq!(pool.stats().pinned.reserved_bytes, 2 * MIB);
}
