//! The timer.

use std::time::{Duration, Instant};

use stratapool::Call;
use stratapool::prelude::*;

use crate::common::*;
use crate::{calls, on_every_rig};

on_every_rig!(
    timing_blocks_nothing_until_it_is_read,
    reading_does_not_wait_for_later_work,
    sections_nest_on_every_kind_of_stream,
    a_capture_is_refused_and_left_whole,
);

const MS: Duration = Duration::from_millis(1);

fn timing_blocks_nothing_until_it_is_read<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    pool.warm_up(&stream).unwrap();
    let hold = rig.hold(&stream);
    let (value, timer) = pool.time(&stream, || 7).unwrap();
    assert_eq!((value, timer.try_read()), (7, Ok(None)));
    let unread = || drop(pool.time(&stream, || ()).unwrap());
    assert_eq!(calls(pool.backend(), Call::WaitOnHost, unread), 0);
    drop((hold, pool));
    eventually("the section's end", || timer.try_read().unwrap().is_some());
    assert_eq!(timer.read().ok(), timer.try_read().unwrap());
}

fn reading_does_not_wait_for_later_work<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let ((), timer) = pool.time(&stream, || ()).unwrap();
    let _hold = rig.hold(&stream);
    assert!(timer.read().is_ok());
}

fn sections_nest_on_every_kind_of_stream<R: Rig>(rig: &R) {
    let pool = rig.pool();
    for stream in [rig.stream(), rig.default_stream(), rig.per_thread_stream()] {
        let work = || pool.device(&stream).zeros::<u8>(MIB).unwrap();
        let inner = || (work(), pool.time(&stream, work).unwrap().1);
        let ((_, inner), outer) = pool.time(&stream, inner).unwrap();
        assert!(inner.read().unwrap().elapsed <= outer.read().unwrap().elapsed);
    }
}

fn a_capture_is_refused_and_left_whole<R: Rig>(rig: &R) {
    let (pool, stream, other) = (rig.pool(), rig.stream(), rig.stream());
    let mut marker = pool.device(&stream).zeros::<u32>(1).unwrap();
    let begun = pool.time(&stream, || rig.begin_capture(&stream));
    assert!(matches!(begun, Err(Error::Unsupported(_))));
    marker.fill_zeros(&stream).unwrap();
    assert!(matches!(pool.time(&stream, || unreachable!()), Err(Error::Unsupported(_))));
    pool.time(&other, || ()).unwrap().1.read().unwrap();
    rig.end_capture(&stream);
}

/// The bounds follow from the order of events alone, so a slow machine cannot break them.
#[test]
fn earlier_work_is_not_charged_to_the_section() {
    let sim = Sim::new();
    let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim).unwrap());
    // SAFETY: the kernel touches no memory.
    let sleep = |time| unsafe { stream.launch(move |_| std::thread::sleep(time)) }.unwrap();
    let started = Instant::now();
    sleep(100 * MS);
    let timing = pool.time(&stream, || sleep(5 * MS)).unwrap().1.read().unwrap();
    assert!(timing.waited >= 100 * MS && timing.elapsed >= 5 * MS, "{timing}");
    assert!(timing.waited + timing.elapsed <= started.elapsed(), "{timing}");
}

#[test]
fn another_devices_stream_is_refused() {
    let sim = Sim::new();
    let (stream, pool) = (sim.device(1).new_stream(), Pool::builder().build(sim).unwrap());
    assert_eq!(pool.time(&stream, || ()).unwrap_err(), Error::WrongContext);
}

/// With this many streams, some would share a hardware queue with an ordinary idle one.
#[test]
#[ignore = "needs a GPU"]
fn a_5_ms_kernel_behind_a_100_ms_one_is_charged_5_ms() {
    let rig = Gpu::new();
    let pool = rig.pool();
    let streams: Vec<_> = (0..20).map(|_| rig.stream()).collect();
    pool.warm_up(&streams[0]).unwrap();
    for stream in streams.iter().chain([&rig.default_stream()]) {
        rig.spin(stream, 100 * MS);
        let timing = pool.time(stream, || rig.spin(stream, 5 * MS)).unwrap().1.read().unwrap();
        assert!((MS * 49 / 10..MS * 55 / 10).contains(&timing.elapsed), "{timing}");
        assert!((90 * MS..101 * MS).contains(&timing.waited), "{timing}");
    }
}
