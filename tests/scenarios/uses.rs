//! Which of a block's uses the pool must remember, which it may forget, and what they cost in calls.
//!
//! These run on `Sim` alone, where queued work has run only if something waited for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use stratapool::prelude::*;
use stratapool::{Call, SimFault, SimStream};

use crate::common::*;

const BLOCK: usize = 4 * KIB;

type Buffer = DeviceBuffer<u8, Sim>;

fn start() -> (Simulated, Pool<Sim>, [Arc<SimStream>; 3]) {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, streams) = (rig.pool(), [(); 3].map(|()| rig.stream()));
    (rig, pool, streams)
}

fn uninit(pool: &Pool<Sim>, stream: &Arc<SimStream>) -> Buffer {
    // SAFETY: no test looks at the values.
    unsafe { pool.device(stream).uninit(BLOCK) }.unwrap()
}

/// Queues a kernel, and returns a way to ask whether it has run.
fn launch(stream: &SimStream) -> impl Fn() -> bool + use<> {
    let has_run = Arc::new(AtomicBool::new(false));
    let flag = has_run.clone();
    // SAFETY: it touches no simulated memory.
    unsafe { stream.launch(move |_| flag.store(true, Ordering::Relaxed)) }.unwrap();
    move || has_run.load(Ordering::Relaxed)
}

fn read(block: &Buffer, stream: &Arc<SimStream>) -> impl Fn() -> bool + use<> {
    block.read_on(stream).address().unwrap();
    launch(stream)
}

fn write(block: &Buffer, stream: &Arc<SimStream>) -> impl Fn() -> bool + use<> {
    block.on(stream).address().unwrap();
    launch(stream)
}

fn calls(rig: &Simulated, call: Call, work: impl FnOnce()) -> u64 {
    let before = rig.sim.calls().count(call);
    work();
    rig.sim.calls().count(call) - before
}

fn pending(pool: &Pool<Sim>) -> usize {
    pool.stats().device.pending_bytes
}

#[test]
fn launches_on_one_stream_cost_no_event_at_home_and_one_for_each_kind_abroad() {
    for (user, at_the_free) in [(0, 0), (1, 2)] {
        let (rig, pool, streams) = start();
        let (block, stream) = (uninit(&pool, &streams[0]), &streams[user]);
        drop(write(&block, stream));
        let before = rig.sim.calls();
        (0..20).for_each(|_| drop((write(&block, stream), read(&block, stream))));
        assert_eq!(rig.sim.calls(), before);
        assert_eq!(calls(&rig, Call::RecordEvent, || drop(block)), at_the_free);
    }
}

#[test]
fn a_read_waits_for_a_write_that_other_reads_have_followed() {
    let (rig, pool, [a, b, c]) = start();
    let block = uninit(&pool, &a);
    let is_written = write(&block, &a);
    drop((read(&block, &a), read(&block, &b)));
    drop(read(&block, &c));
    rig.sync(&c);
    assert!(is_written());
}

#[test]
fn each_of_a_crowd_of_readers_keeps_the_block_pending() {
    const READERS: usize = 12;
    for (slowest, is_copy) in (0..READERS).flat_map(|at| [(at, false), (at, true)]) {
        let (rig, pool, [a, ..]) = start();
        let (block, mut hold) = (uninit(&pool, &a), None);
        let mut copies = Vec::from_iter((0..READERS).map(|_| uninit(&pool, &a)));
        // Each stream is dropped after its turn.
        let readers = [(); READERS].map(|()| rig.stream());
        for (at, (copy, reader)) in copies.iter_mut().zip(readers).enumerate() {
            if at == slowest {
                hold = Some(rig.hold(&reader));
            }
            match is_copy {
                true => copy.copy_from(&block, &reader).unwrap(),
                false => drop(read(&block, &reader)),
            }
            if at != slowest {
                rig.sync(&reader);
            }
        }
        drop(block);
        assert_eq!(pending(&pool), BLOCK, "reader {slowest}");
        drop(hold);
        rig.sync_all();
        assert_eq!(pending(&pool), 0);
    }
}

#[test]
fn a_write_at_home_stands_for_the_copies_abroad_that_it_waits_for() {
    let (_rig, pool, [a, b, _]) = start();
    let (mut block, mut copy) = (uninit(&pool, &a), uninit(&pool, &b));
    copy.copy_from(&block, &b).unwrap();
    block.fill_zeros(&a).unwrap();
    drop(block);
    assert_eq!(pending(&pool), 0);
}

#[test]
fn no_write_stands_for_work_that_it_may_not_have_waited_for() {
    type Announce = fn(&Buffer, &Arc<SimStream>);
    let ways: [Announce; 3] = [
        |block, stream| block.record_stream(stream).unwrap(),
        |block, stream| _ = block.read_on(stream).address().unwrap(),
        |block, stream| {
            drop(launch(stream));
            block.record_stream(&stream.borrowed()).unwrap();
        },
    ];
    for announce in ways {
        let (rig, pool, [a, b, _]) = start();
        let mut block = uninit(&pool, &a);
        announce(&block, &b);
        block.fill_zeros(&a).unwrap();
        drop(launch(&b));
        drop(block);
        rig.sync(&a);
        assert_eq!(pending(&pool), BLOCK);
        rig.sync(&b);
        assert_eq!(pending(&pool), 0);
    }
}

#[test]
fn the_cpu_waits_once_for_a_copy_and_each_time_for_a_recorded_stream() {
    let (rig, pool, [a, b, _]) = start();
    let mut pinned = pool.pinned().zeros(BLOCK).unwrap();
    uninit(&pool, &a).upload(&pinned, &a).unwrap();
    let waits = [(); 2].map(|()| calls(&rig, Call::WaitOnHost, || pinned.write().unwrap().fill(0)));
    assert_eq!(waits, [1, 0]);

    pinned.record_stream(&b).unwrap();
    for _ in 0..2 {
        let has_run = launch(&b);
        pinned.write().unwrap().fill(0);
        assert!(has_run());
    }
}

#[test]
fn a_new_stream_with_an_old_handle_waits_for_the_old_ones_write() {
    let (rig, pool, [a, b, _]) = start();
    let (mut block, handle, has_run) = (uninit(&pool, &a), b.handle(), launch(&b));
    block.fill_zeros(&b).unwrap();
    drop(b);
    let heir = rig.stream();
    assert_eq!(heir.handle(), handle);
    drop(read(&block, &heir));
    rig.sync(&heir);
    assert!(has_run());
}

#[test]
fn a_free_on_the_heir_of_a_borrowed_home_waits_for_the_home_too() {
    let (rig, pool, [a, ..]) = start();
    let (home, handle) = (a.borrowed(), a.handle());
    let block = pool.allocate(Request::new(BLOCK, Access::gpu(&home))).unwrap();
    let has_run = launch(&a);
    block.record_stream(&home).unwrap();
    drop(a);
    let heir = rig.stream();
    assert_eq!(heir.handle(), handle);
    block.free_on(&heir.borrowed()).unwrap();
    rig.sync(&heir);
    assert!(has_run());
}

#[test]
fn a_per_thread_block_waits_for_the_thread_that_drops_it() {
    let (rig, pool, _) = start();
    let stream = rig.per_thread_stream();
    let block = std::thread::scope(|scope| scope.spawn(|| uninit(&pool, &stream)).join().unwrap());
    drop(launch(&stream));
    drop(block);
    assert_eq!(pending(&pool), BLOCK);
    rig.sync(&stream);
    assert_eq!(pending(&pool), 0);
}

#[test]
fn a_use_by_a_thread_that_has_exited_ends_without_a_trim() {
    let (rig, pool, [a, ..]) = start();
    let (block, stream) = (uninit(&pool, &a), rig.per_thread_stream());
    std::thread::scope(|scope| scope.spawn(|| drop(read(&block, &stream))).join().unwrap());
    drop(block);
    assert_eq!(pending(&pool), BLOCK);
    rig.sync_all();
    assert_eq!(pending(&pool), 0);
}

#[test]
fn a_stream_that_the_program_holds_stays_warm_while_others_grow() {
    let (rig, pool, [a, b, _]) = start();
    // The references of other pools, living or ended, must not be counted twice.
    let [_living, ended] = [(); 2].map(|()| rig.pool()).map(|other| {
        drop(uninit(&other, &a));
        other
    });
    drop((ended, uninit(&pool, &a)));
    let grow = || drop(pool.allocate(Request::new(64 * MIB, Access::gpu(&b))).unwrap());
    assert_eq!(calls(&rig, Call::RecordEvent, grow), 0);
}

#[test]
fn a_block_whose_copy_could_not_be_fenced_is_neither_read_nor_reused() {
    let (rig, pool, [a, ..]) = start();
    let (block, mut pinned) = (uninit(&pool, &a), pool.pinned().zeros(BLOCK).unwrap());
    rig.sim.intercept(|call| match call {
        Call::RecordEvent => Err(SimFault::InvalidValue),
        _ => Ok(()),
    });
    assert!(block.download(&mut pinned, &a).is_err());
    rig.sim.intercept(|_| Ok(()));
    assert!(pinned.read().is_err());
    drop(pinned);
    assert_eq!(pool.stats().pinned.pending_bytes, BLOCK);
}

#[test]
fn a_block_that_is_recorded_on_a_borrowed_stream_in_a_broken_capture_is_not_reused() {
    let (_rig, pool, [a, b, _]) = start();
    let block = uninit(&pool, &a);
    drop(launch(&b));
    b.begin_capture().unwrap();
    assert!(b.synchronize().is_err());
    assert!(block.record_stream(&b.borrowed()).is_err());
    assert!(b.end_capture().is_err());
    drop(block);
    assert_eq!(pending(&pool), BLOCK);
}

#[test]
fn a_block_stays_with_every_graph_that_uses_it() {
    for gone_first in [0, 1] {
        let (rig, pool, [a, ..]) = start();
        let block = uninit(&pool, &a);
        let mut graphs = Vec::from([(); 2].map(|()| {
            a.begin_capture().unwrap();
            drop(read(&block, &a));
            a.end_capture().unwrap()
        }));
        drop((block, graphs.remove(gone_first)));
        rig.sync_all();
        assert_eq!(pending(&pool), BLOCK);
        drop(graphs);
        assert_eq!(pending(&pool), BLOCK, "the driver tells of a graph's end only later");
        rig.sync_all();
        assert_eq!(pending(&pool), 0);
    }
}

#[test]
fn no_captured_use_stands_for_one_that_is_running() {
    for is_write in [false, true] {
        let (rig, pool, [a, b, _]) = start();
        let (mut block, mut copy) = (uninit(&pool, &a), uninit(&pool, &b));
        copy.copy_from(&block, &b).unwrap();
        b.begin_capture().unwrap();
        if is_write { block.fill_zeros(&b) } else { copy.copy_from(&block, &b) }.unwrap();
        drop((b.end_capture().unwrap(), block));
        assert_eq!(pending(&pool), BLOCK);
        rig.sync(&b);
        assert_eq!(pending(&pool), 0);
    }
}

#[test]
fn a_crowd_of_readers_in_a_capture_does_not_break_it() {
    let (rig, pool, [a, ..]) = start();
    let (block, readers) = (uninit(&pool, &a), [(); 12].map(|()| rig.stream()));
    a.begin_capture().unwrap();
    for reader in &readers {
        rig.join(reader, &a);
        uninit(&pool, reader).copy_from(&block, reader).unwrap();
    }
    readers.iter().for_each(|reader| rig.join(&a, reader));
    a.end_capture().unwrap();
    rig.finish();
}

/// `Sim` runs a graph in the order of its capture, so only the count shows a missing edge.
#[test]
fn a_captured_use_abroad_waits_for_the_last_owner_only_if_that_was_captured_too() {
    let (rig, pool, [a, b, _]) = start();
    let reused = || {
        drop(uninit(&pool, &a));
        uninit(&pool, &a)
    };
    let older = reused();
    a.begin_capture().unwrap();
    rig.join(&b, &a);
    let waits =
        [older, reused()].map(|block| calls(&rig, Call::WaitOnStream, || drop(write(&block, &b))));
    assert_eq!(waits, [0, 1]);
    rig.join(&a, &b);
    a.end_capture().unwrap();
    rig.finish();
}

#[test]
fn a_captured_write_does_not_stand_for_the_last_owners_work() {
    let (rig, pool, [a, b, _]) = start();
    let has_run = write(&uninit(&pool, &a), &a);
    let mut reused = uninit(&pool, &a);
    a.begin_capture().unwrap();
    reused.fill_zeros(&a).unwrap();
    a.end_capture().unwrap();
    drop(write(&reused, &b));
    rig.sync(&b);
    assert!(has_run());
}

#[test]
fn a_block_with_a_lasting_crowd_of_readers_still_lets_go_of_dropped_streams() {
    let (rig, pool, [a, ..]) = start();
    let (block, lasting) = (uninit(&pool, &a), [(); 12].map(|()| rig.stream()));
    lasting.iter().for_each(|reader| drop(read(&block, reader)));
    let before = rig.sim.live_streams();
    (0..50).for_each(|_| drop(read(&block, &rig.stream())));
    assert_eq!(rig.sim.live_streams(), before + 1);
}

#[test]
fn a_pool_that_never_has_to_grow_still_lets_go_of_dropped_streams() {
    let (rig, pool, [a, ..]) = start();
    pool.device(&a).reserve(64 * MIB).unwrap();
    (0..500).for_each(|_| drop(uninit(&pool, &rig.stream())));
    assert!(rig.sim.live_streams() <= 32, "{}", rig.sim.live_streams());
}

#[test]
fn a_check_waits_for_the_work_abroad_on_a_freed_block() {
    let (rig, _, [a, b, _]) = start();
    let (pool, hold) = (rig.build(rig.builder().checked(true)), rig.hold(&b));
    let has_run = read(&uninit(&pool, &a), &b);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(20));
            drop(hold);
        });
        pool.check().unwrap();
        assert!(has_run());
    });
}
