//! The driver can crash if the pool calls it on a stream where another thread begins or ends a capture.
//! So the pool stays out of the streams that other threads use.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;

use stratapool::prelude::*;
use stratapool::{Call, SimStream};

use crate::common::*;

fn take(pool: &Pool<Sim>, stream: &Arc<SimStream>, bytes: usize) -> Result<Block<'static>, Error> {
    pool.allocate(Request::new(bytes, Access::gpu(stream)))
}

/// Runs `call` on a thread of its own, and returns how many events that thread recorded.
fn records_elsewhere(rig: &Simulated, call: impl FnOnce() + Send) -> u64 {
    let before = rig.sim.calls().count(Call::RecordEvent);
    thread::scope(|scope| scope.spawn(call).join().unwrap());
    rig.sim.calls().count(Call::RecordEvent) - before
}

#[test]
fn a_stream_is_fenced_from_outside_once_and_then_by_its_own_thread() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    let records = [(); 4].map(|()| {
        drop(take(&pool, &a, 32 * MIB).unwrap());
        records_elsewhere(&rig, || assert_eq!(pool.trim(), Ok(32 * MIB)))
    });
    assert_eq!(records, [1, 0, 0, 0]);
    rig.finish();
}

#[test]
fn small_blocks_stay_pending_until_their_thread_calls_again() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    drop(take(&pool, &a, KIB).unwrap());
    records_elsewhere(&rig, || _ = pool.trim().unwrap());
    (0..100).for_each(|_| drop(take(&pool, &a, KIB).unwrap()));
    assert_eq!(records_elsewhere(&rig, || _ = pool.trim().unwrap()), 0);
    assert_eq!(pool.stats().device.pending_bytes, 64 * KIB);
    drop(take(&pool, &a, KIB).unwrap());
    assert_eq!(records_elsewhere(&rig, || _ = pool.trim().unwrap()), 0);
    assert_eq!(pool.stats().device.reserved_bytes, 0);
    rig.finish();
}

#[test]
fn the_stream_of_a_thread_that_has_exited_keeps_nothing() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    for _ in 0..3 {
        records_elsewhere(&rig, || drop(take(&pool, &a, KIB).unwrap()));
        pool.trim().unwrap();
        assert_eq!(pool.stats().device.reserved_bytes, 0);
    }
}

#[test]
fn a_large_block_that_another_thread_drops_is_not_stranded() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a, b) = (rig.build(rig.builder().device_limit(2 * MIB)), rig.stream(), rig.stream());
    for _ in 0..3 {
        let block = take(&pool, &a, 2 * MIB).unwrap();
        records_elsewhere(&rig, || {
            drop(block);
            drop(take(&pool, &b, 2 * MIB).unwrap());
        });
    }
    rig.finish();
}

#[test]
fn the_simulator_reports_a_call_that_races_with_a_capture() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    drop(take(&pool, &a, MIB).unwrap());
    let ((go, gone), (done, ended)) = (mpsc::channel(), mpsc::channel());
    let (ended, first) = (std::sync::Mutex::new(ended), AtomicUsize::new(0));
    rig.sim.intercept(move |call| {
        if call == Call::RecordEvent && first.fetch_add(1, Relaxed) == 0 {
            go.send(()).unwrap();
            ended.lock().unwrap().recv().unwrap()
        }
        Ok(())
    });
    thread::scope(|scope| {
        scope.spawn(|| pool.trim());
        gone.recv().unwrap();
        a.begin_capture().unwrap();
        done.send(()).unwrap();
    });
    assert!(rig.sim.misuses().iter().any(|misuse| misuse.contains("raced")));
}

#[test]
fn a_stream_that_is_handed_over_warm_belongs_to_its_new_thread() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    records_elsewhere(&rig, || drop(take(&pool, &a, 32 * MIB).unwrap()));
    let records = [(); 2].map(|()| {
        drop(take(&pool, &a, 32 * MIB).unwrap());
        records_elsewhere(&rig, || _ = pool.device(&a).trim_to(32 * MIB - 1).unwrap())
    });
    assert_eq!(records, [1, 0]);
}

#[test]
fn a_busy_thread_keeps_no_long_run_of_small_blocks_from_a_request_that_needs_it() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a, b) =
        (rig.build(rig.builder().device_limit(128 * MIB)), rig.stream(), rig.stream());
    for len in [KIB, 500 * KIB] {
        drop(Vec::from_iter((0..200).map(|_| take(&pool, &a, 500 * KIB).unwrap())));
        thread::scope(|scope| {
            let large = scope.spawn(|| drop(take(&pool, &b, 64 * MIB).unwrap()));
            while !large.is_finished() {
                drop(take(&pool, &a, len).unwrap());
            }
        });
    }
}

#[test]
fn a_request_does_not_wait_beside_another_thread_for_a_gap_in_another_partition() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a, b) = (rig.build(rig.builder().device_limit(2 * MIB)), rig.stream(), rig.stream());
    let _inside = pool.partition("weights").device(&a).zeros::<u8>(MIB).unwrap();
    rig.sim.synchronize().unwrap();
    thread::scope(|scope| _ = scope.spawn(|| assert!(take(&pool, &b, 512 * KIB).is_err())));
    assert_eq!(pool.report().device.limit_waits, 0);
}
