//! Each workload again with the first, second, ... nth call into the backend failing, once and from
//! then on. Every run must end in typed errors or success, with right bytes and balanced books.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use stratapool::prelude::*;
use stratapool::{Call, SimFault};

use crate::common::*;

type Workload = fn(&Simulated, &Pool<Sim>) -> Result<(), Error>;
/// A heap mode, and an overflow limit.
type Setup = (HeapMode, usize);

fn transfers_across_streams(rig: &Simulated, pool: &Pool<Sim>) -> Result<(), Error> {
    let (a, b) = (rig.stream(), rig.per_thread_stream());
    let mut result = pool.pinned().zeros(KIB)?;
    for seed in 0..2 {
        let (mut first, mut second) = (pool.device(&a).zeros(KIB)?, pool.device(&b).zeros(KIB)?);
        first.upload(&pool.pinned().copy_of(&stamped(KIB, seed))?, &b)?;
        second.copy_from(&first, &a)?;
        drop(first);
        pool.device(&a).zeros::<u32>(KIB)?.record_stream(&b)?;
        second.download(&mut result, &b)?;
        assert_eq!(*result.read()?, stamped(KIB, seed));
    }
    Ok(())
}

fn pressure_and_trims(rig: &Simulated, pool: &Pool<Sim>) -> Result<(), Error> {
    let (a, b) = (rig.stream(), rig.stream());
    let mut kept = Vec::new();
    for seed in 0..4 {
        let mut block = pool.device(&a).zeros(MIB / 2)?;
        block.slice_mut(..KIB).copy_from_slice(&stamped(KIB, seed), &a)?;
        kept.push((block, seed));
    }
    kept.retain(|(_, seed)| seed % 2 == 1);
    let moved = pool.device(&b).zeros::<u32>(MIB)?;
    assert_eq!(moved.slice(..KIB).to_vec()?, [0; KIB]);
    drop(moved);
    pool.trim()?;
    for (block, seed) in kept {
        assert_eq!(block.slice(..KIB).to_vec()?, stamped(KIB, seed));
    }
    Ok(())
}

fn a_capture_in_a_scope(rig: &Simulated, pool: &Pool<Sim>) -> Result<(), Error> {
    let a = rig.stream();
    let mut result = pool.device(&a).zeros(KIB)?;
    rig.begin_capture(&a);
    let captured = pool.gpu_worker("gpu", &a).scope(|scratch| {
        let mut middle = scratch.device().zeros(KIB)?;
        middle.upload(&scratch.staging().copy_of(&stamped(KIB, 4))?, &a)?;
        result.copy_from(&middle, &a)
    });
    let graph = rig.end_capture(&a);
    captured?;
    let _others = (pool.pinned().zeros::<u32>(KIB)?, pool.device(&a).zeros::<u32>(KIB)?);
    rig.replay(&graph);
    assert_eq!(result.to_vec()?, stamped(KIB, 4));
    Ok(())
}

fn memory_that_moves(rig: &Simulated, pool: &Pool<Sim>) -> Result<(), Error> {
    let (a, part) = (rig.stream(), pool.partition("moving"));
    part.wake()?;
    let mut cache = part.device(&a).growable::<u32>(2 * MIB)?;
    cache.resize(KIB)?;
    cache.copy_from_slice(&stamped(KIB, 1), &a)?;
    cache.resize(2 * MIB)?;
    let spilled = pool.device(&a).copy_of(&[5_u32])?;
    cache.resize(MIB)?;
    // Whatever fails, the contents are there after a wake that works.
    let moved = part.sleep().and(part.wake());
    rig.sim.intercept(|_| Ok(()));
    part.wake().unwrap();
    assert_eq!(cache.slice(..KIB + 1).to_vec()?, [stamped(KIB, 1), vec![0]].concat());
    assert_eq!(spilled.to_vec()?, [5]);
    moved
}

/// Returns how many calls were made.
fn run(
    workload: Workload,
    (mode, overflow_bytes): Setup,
    fault: SimFault,
    failing: std::ops::Range<u64>,
) -> u64 {
    let rig = Simulated::start(mode);
    let pool = rig.build(
        rig.builder().device_limit(8 * MIB).pinned_limit(8 * MIB).overflow_limit(overflow_bytes),
    );
    let calls = Arc::new(AtomicU64::new(0));
    let losses = Arc::new(AtomicU64::new(0));
    let (counter, lost, is_faultless) = (calls.clone(), losses.clone(), failing.is_empty());
    rig.sim.intercept(move |call| {
        use Call::*;
        if !failing.contains(&counter.fetch_add(1, Ordering::Relaxed)) {
            return Ok(());
        }
        // Without one of these, some block cannot be shown idle, or some page given back.
        let is_lasting =
            matches!(call, CreateEvent | RecordEvent | QueryEvent | WaitOnStream | ReleasePage);
        if is_lasting || call == UnmapPage && overflow_bytes > 0 {
            lost.fetch_add(1, Ordering::Relaxed);
        }
        Err(fault)
    });
    let outcome = workload(&rig, &pool);
    assert!(outcome.is_ok() || !is_faultless, "{outcome:?}");
    rig.sim.intercept(|_| Ok(()));

    // What is in quarantine may leave too little for the workload, but nothing else may.
    rig.sync_all();
    if mode == HeapMode::Segments {
        // Small blocks would lodge in the large segments of the first run.
        pool.trim().unwrap();
    }
    let stats = pool.stats();
    let in_quarantine = stats.device.pending_bytes + stats.pinned.pending_bytes;
    match workload(&rig, &pool) {
        Err(Error::OutOfMemory(_)) if in_quarantine > 0 => {}
        outcome => outcome.unwrap(),
    }
    rig.sync_all();
    pool.trim().unwrap();
    rig.audit(&pool);
    for usage in [pool.stats().device, pool.stats().pinned, pool.stats().overflow] {
        // One failure costs at most the two blocks of a copy, and the pages that they touch.
        let most = losses.load(Ordering::Relaxed) as usize * (4 * MIB + overflow_bytes);
        assert!(usage.live_bytes == 0 && usage.reserved_bytes <= most, "{usage:?}");
        assert!(usage.cached_bytes == 0 || usage.pending_bytes > 0, "{usage:?}");
    }
    stratapool::__validate(&pool);
    rig.finish();
    calls.load(Ordering::Relaxed)
}

fn sweep(workload: Workload) {
    sweep_in(&[(HeapMode::Pages, 0), (HeapMode::Segments, 0)], workload);
}

fn sweep_in(setups: &[Setup], workload: Workload) {
    for &mode in setups {
        let calls = run(workload, mode, SimFault::OutOfMemory, 0..0);
        assert!(calls >= 10);
        for (nth, fault) in (0..calls)
            .flat_map(|nth| [(nth, SimFault::OutOfMemory), (nth, SimFault::IllegalAddress)])
        {
            for failing in [nth..nth + 1, nth..u64::MAX] {
                println!("{mode:?}: {fault:?} in calls {failing:?}");
                run(workload, mode, fault, failing);
            }
        }
    }
}

#[test]
fn any_call_may_fail_in_transfers() {
    sweep(transfers_across_streams);
}

#[test]
fn any_call_may_fail_under_pressure() {
    sweep(pressure_and_trims);
}

#[test]
fn any_call_may_fail_in_a_capture() {
    sweep(a_capture_in_a_scope);
}

#[test]
fn any_call_may_fail_while_memory_moves() {
    sweep_in(&[(HeapMode::Pages, 8 * MIB)], memory_that_moves);
}

#[test]
fn a_page_that_would_not_unmap_stays_on_the_books_until_it_does() {
    let rig = Simulated::start(HeapMode::Pages);
    let pool = rig.pool();
    rig.sim.intercept(|call| match call {
        Call::SetAccess | Call::UnmapPage => Err(SimFault::IllegalAddress),
        _ => Ok(()),
    });
    assert!(pool.pinned().zeros::<u8>(3 * MIB).is_err());
    assert_eq!(pool.stats().pinned.pending_bytes, 4 * MIB);
    rig.audit(&pool);

    rig.sim.intercept(|_| Ok(()));
    assert_eq!(pool.trim(), Ok(4 * MIB));
    assert_eq!(pool.stats().pinned.reserved_bytes, 0);
    rig.audit(&pool);
}
