//! Another thread begins or ends a capture in the middle of one of the pool's calls.

use std::sync::Mutex;

use stratapool::Call;
use stratapool::prelude::*;

use crate::common::*;

/// Runs `overtake` just before the next `call`.
fn before(rig: &Simulated, call: Call, overtake: impl FnOnce() + Send + 'static) {
    let overtake = Mutex::new(Some(overtake));
    rig.sim.intercept(move |next| {
        let due = overtake.lock().unwrap().take_if(|_| next == call);
        due.into_iter().for_each(|overtake| overtake());
        Ok(())
    });
}

/// Sevens on the device, and zeros in pinned memory.
fn start() -> (Simulated, Pool<Sim>, DeviceBuffer<u8, Sim>, PinnedBuffer<u8, Sim>) {
    let rig = Simulated::start(HeapMode::Pages);
    let pool = rig.pool();
    let sevens = pool.device(&rig.stream()).copy_of(&[7; KIB]).unwrap();
    let zeros = pool.pinned().zeros(KIB).unwrap();
    rig.sync_all();
    (rig, pool, sevens, zeros)
}

#[test]
fn a_copy_on_a_blocked_stream_is_not_queued_though_the_capture_ends() {
    let (rig, _pool, sevens, mut zeros) = start();
    let blocking = rig.per_thread_stream();
    blocking.begin_capture().unwrap();
    before(&rig, Call::Copy, move || drop(blocking.end_capture()));
    assert!(sevens.download(&mut zeros, &rig.default_stream()).is_err());
    rig.sim.intercept(|_| Ok(()));
    rig.per_thread_stream().end_capture().unwrap();
    rig.sync_all();
    assert_eq!(*zeros.read().unwrap(), [0; KIB]);
    rig.finish();
}

#[test]
fn a_copy_that_a_captures_end_sets_running_is_not_read_early() {
    let (rig, _pool, sevens, mut zeros) = start();
    let a = sevens.stream().clone();
    a.begin_capture().unwrap();
    before(&rig, Call::Copy, move || drop(a.end_capture()));
    assert!(sevens.download(&mut zeros, sevens.stream()).is_err());
    assert!(zeros.read().is_err());
    rig.finish();
}

#[test]
fn a_copy_that_a_capture_swallows_keeps_its_blocks_and_breaks_nothing() {
    let (rig, pool, mut sevens, zeros) = start();
    let (a, overtaker) = (sevens.stream().clone(), sevens.stream().clone());
    before(&rig, Call::Copy, move || overtaker.begin_capture().unwrap());
    assert!(sevens.upload(&zeros, &a).is_err());
    drop(zeros);
    assert_eq!(pool.stats().pinned.pending_bytes, KIB);
    a.end_capture().unwrap();
    rig.finish();
}

#[test]
fn a_free_on_a_borrowed_stream_that_begins_a_capture_does_not_break_it() {
    let (rig, pool, sevens, _) = start();
    let block = pool.allocate(Request::new(KIB, Access::gpu(sevens.stream()))).unwrap();
    let b = rig.stream();
    let overtaker = b.clone();
    before(&rig, Call::RecordEvent, move || overtaker.begin_capture().unwrap());
    assert!(block.free_on(&rig.borrow(&b)).is_err());
    assert_eq!(pool.stats().device.pending_bytes, KIB);
    b.end_capture().unwrap();
    rig.finish();
}

#[test]
fn a_launch_on_a_blocked_stream_keeps_its_block_if_the_capture_ends_first() {
    let (rig, pool, sevens, _) = start();
    let (legacy, blocking) = (rig.default_stream(), rig.per_thread_stream());
    blocking.begin_capture().unwrap();
    let address = sevens.on(&legacy).address().unwrap();
    blocking.end_capture().unwrap();
    rig.stamp(&legacy, address, 1, 1);
    drop(sevens);
    assert_eq!(pool.stats().device.pending_bytes, KIB);
    rig.finish();
}
