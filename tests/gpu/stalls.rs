//! Nothing that the pool does waits for a running kernel, or keeps another thread from launching.
//!
//! The driver's header does not promise this of its virtual memory calls, so it is kept under test.

use std::time::{Duration, Instant};

use cudarc::driver::result;
use stratapool::prelude::*;

use crate::common::*;

const KERNEL: Duration = Duration::from_millis(200);
const BOUND: Duration = Duration::from_millis(1);

/// The slowest launch of a thread that keeps launching while `work` runs beside a long kernel. The
/// best of three, since the system can take the CPU from any thread for a while.
fn worst_launch_during(rig: &Gpu, work: impl Fn() + Sync) -> Duration {
    let (busy, launching) = (rig.stream(), rig.stream());
    let once = |_| {
        rig.spin(&launching, Duration::ZERO);
        rig.spin(&busy, KERNEL);
        let worst = std::thread::scope(|scope| {
            let (worker, mut worst) = (scope.spawn(&work), Duration::ZERO);
            while !worker.is_finished() {
                let started = Instant::now();
                rig.spin(&launching, Duration::ZERO);
                worst = worst.max(started.elapsed());
                std::thread::sleep(Duration::from_micros(50));
            }
            worst
        });
        rig.sync_all();
        worst
    };
    let worst: Vec<Duration> = (0..3).map(once).collect();
    println!("worst launches: {worst:?}");
    worst.into_iter().min().unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn growing_and_trimming_delay_no_launch() {
    let rig = Gpu::new();
    let (pool, stream) = (rig.pool(), rig.stream());
    for access in [Access::Transfer, Access::gpu(&stream)] {
        let worst = worst_launch_during(&rig, || {
            let started = Instant::now();
            drop(pool.allocate(Request::new(64 * MIB, access)).unwrap());
            assert_eq!(pool.trim(), Ok(64 * MIB));
            assert!(started.elapsed() < KERNEL / 2, "the pool waited for the kernel");
        });
        assert!(worst < BOUND, "{access:?}: {worst:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_usual_calls_do_delay_launches() {
    let rig = Gpu::new();
    let worst = worst_launch_during(&rig, || {
        rig.context.bind_to_thread().unwrap();
        // SAFETY: the memory is freed once, and never used.
        unsafe { result::free_host(result::malloc_host(64 * MIB, 0).unwrap()) }.unwrap();
    });
    assert!(worst > 10 * BOUND, "{worst:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_wait_sleeps() {
    let rig = Gpu::new();
    let (pool, a) = (rig.pool(), rig.stream());
    let (buffer, mut result) =
        (pool.device(&a).zeros::<u8>(1).unwrap(), pool.pinned().zeros(1).unwrap());
    rig.spin(&a, Duration::from_millis(400));
    buffer.download(&mut result, &a).unwrap();
    let busy = || {
        let figures = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        // User and system time, in hundredths of a second.
        figures
            .rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let before = busy();
    result.read().unwrap();
    assert!(busy() - before < 20);
}
