//! Copies that are queued, and then get no fence: the driver refuses it, or a panic comes first.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use stratapool::prelude::*;
use stratapool::{Call, SimFault, SimStream};

use crate::common::*;

fn start(len: usize) -> (Sim, Pool<Sim>, Arc<SimStream>, DeviceBuffer<u8, Sim>) {
    let sim = Sim::new();
    let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim.clone()).unwrap());
    let sevens = pool.device(&stream).copy_of(&vec![7; len]).unwrap();
    (sim, pool, stream, sevens)
}

/// Has `fault` decide the first record of an event after the next copy.
fn after_a_copy(sim: &Sim, fault: fn() -> Result<(), SimFault>) {
    let step = AtomicUsize::new(0);
    let advance = move |from| step.compare_exchange(from, from + 1, SeqCst, SeqCst).is_ok();
    sim.intercept(move |call| match call {
        Call::Copy if advance(0) => Ok(()),
        Call::RecordEvent if advance(1) => fault(),
        _ => Ok(()),
    });
}

fn panic_in(sim: &Sim, copy: impl FnOnce() -> Result<(), Error>) {
    after_a_copy(sim, || resume_unwind(Box::new(())));
    assert!(catch_unwind(AssertUnwindSafe(copy)).is_err());
}

fn assert_late_copies_hit_nobody(sim: &Sim, pool: &Pool<Sim>, len: usize) {
    let next = pool.pinned().zeros::<u8>(len).unwrap();
    sim.synchronize().unwrap();
    assert!(next.read().unwrap().iter().all(|&byte| byte == 0));
    assert_eq!(pool.stats().pinned.pending_bytes, len);
    assert_eq!(sim.misuses(), [""; 0]);
}

#[test]
fn a_panic_in_a_download_quarantines_its_destination() {
    let (sim, pool, stream, sevens) = start(KIB);
    let mut pinned = pool.pinned().zeros(KIB).unwrap();
    panic_in(&sim, || sevens.download(&mut pinned, &stream));
    assert!(pinned.read().is_err());
    drop(pinned);
    assert_late_copies_hit_nobody(&sim, &pool, KIB);
}

#[test]
fn a_panic_in_a_staged_copy_quarantines_its_staging() {
    let (sim, pool, _stream, sevens) = start(8 * MIB);
    let staging = pool.stats().pinned.peak_live_bytes;
    panic_in(&sim, || sevens.to_vec().map(drop));
    assert_late_copies_hit_nobody(&sim, &pool, staging);
}

#[test]
fn pinned_memory_cannot_be_read_or_written_beside_an_unfenced_copy() {
    let (sim, pool, stream, sevens) = start(KIB);
    let mut pinned = pool.pinned().zeros(KIB).unwrap();
    after_a_copy(&sim, || Err(SimFault::InvalidValue));
    assert!(sevens.download(&mut pinned, &stream).is_err());
    assert!(matches!(pinned.read(), Err(Error::Driver { .. })));
    assert!(matches!(pinned.write(), Err(Error::Driver { .. })));
    drop(pinned);
    assert_late_copies_hit_nobody(&sim, &pool, KIB);
}

#[test]
fn no_other_stream_writes_what_a_copy_with_no_fence_may_still_overwrite() {
    let (sim, pool, stream, sevens) = start(KIB);
    let (mut copy, other) = (pool.device(&stream).zeros::<u8>(KIB).unwrap(), sim.new_stream());
    after_a_copy(&sim, || Err(SimFault::InvalidValue));
    assert!(copy.copy_from(&sevens, &other).is_err());
    let waits = Arc::new(AtomicUsize::new(0));
    let seen = waits.clone();
    sim.intercept(move |call| {
        seen.fetch_add(usize::from(call == Call::WaitOnStream), SeqCst);
        Ok(())
    });
    assert!(matches!(copy.fill_zeros(&sim.new_stream()), Err(Error::Driver { code: 400, .. })));
    assert!(waits.load(SeqCst) > 0, "cudarc would go on, and must follow the earlier work");
    copy.fill_zeros(&other).unwrap();
}

#[test]
fn a_panic_in_a_copy_to_a_slice_of_pinned_memory_still_waits_for_it() {
    let (sim, pool, stream, sevens) = start(KIB);
    let mut pinned = pool.pinned().zeros(KIB).unwrap();
    let mut slice = pinned.write().unwrap();
    panic_in(&sim, || sevens.copy_to_slice(&mut slice, &stream));
    slice.fill(1);
    sim.synchronize().unwrap();
    assert!(*slice == [1; KIB], "the copy ran after the call had ended");
}
