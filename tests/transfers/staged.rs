//! Copies to and from slices.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use stratapool::prelude::*;
use stratapool::{Call, SimFault};

use crate::common::*;
use crate::{calls, on_every_rig};

on_every_rig!(
    pinned_memory_is_not_staged_again,
    a_gibibyte_goes_through_bounded_staging,
    odd_lengths_and_offsets_survive_a_round_trip,
    small_copies_pin_nothing,
    staging_keeps_to_a_share_of_the_limit,
    a_full_pinned_pool_leaves_the_copy_to_the_driver,
    a_staged_copy_keeps_its_place_among_other_uses,
    default_streams_are_staged_too,
    many_threads_share_one_budget,
    a_buffer_that_outlives_its_pool_still_copies,
);

/// Large enough to be staged.
const WORDS: usize = 24 * MIB / 4;

fn round_trip<B: Backend>(pool: &Pool<B>, stream: &std::sync::Arc<B::Stream>, seed: u32) {
    let values = stamped(WORDS, seed);
    assert!(pool.device(stream).copy_of(&values).unwrap().to_vec().unwrap() == values);
}

fn pinned_memory_is_not_staged_again<R: Rig>(rig: &R) {
    let (pool, stream, values) = (rig.pool(), rig.stream(), stamped(64 * MIB / 4, 1));
    let mut pinned = pool.pinned().copy_of(&values).unwrap();
    let mut slice = pinned.write().unwrap();
    let device = pool.device(&stream).copy_of(&slice[..]).unwrap();
    slice.fill(0);
    device.copy_to_slice(&mut slice[..], &stream).unwrap();
    assert!(*slice == values);
    assert_eq!(pool.stats().pinned.total_requested_bytes, 64 << 20);
    assert_eq!(pool.backend().calls().count(Call::Copy), 2);
}

fn a_gibibyte_goes_through_bounded_staging<R: Rig>(rig: &R) {
    let (pool, stream, mut values) = (rig.pool(), rig.stream(), stamped(GIB / 4, 0));
    let device = pool.device(&stream).copy_of(&values).unwrap();
    values.fill(u32::MAX);
    device.copy_to_slice(&mut values, &stream).unwrap();
    assert!(values.iter().zip(0..).all(|(&value, place)| value == place));
    let pinned = pool.stats().pinned;
    assert!((1..=32 * MIB).contains(&pinned.peak_reserved_bytes), "{pinned:?}");
    assert_eq!(pinned.cached_bytes, pinned.reserved_bytes);
    rig.audit(&pool);
}

fn odd_lengths_and_offsets_survive_a_round_trip<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let mut random = fastrand::Rng::with_seed(1);
    for len in [0, 1, 4 * MIB - 1, 4 * MIB, 8 * MIB + 1, 17 * MIB - 4097] {
        let (mut from, mut to) = (vec![0; len + 3], vec![7; len + 10]);
        random.fill(&mut from);
        let mut device = pool.device(&stream).zeros::<u8>(len + 2).unwrap();
        device.slice_mut(1..=len).copy_from_slice(&from[3..], &stream).unwrap();
        device.copy_to_slice(&mut to[5..len + 7], &stream).unwrap();
        assert!(to == [&[7, 7, 7, 7, 7, 0], &from[3..], &[0, 7, 7, 7]].concat(), "{len}");
    }
}

fn small_copies_pin_nothing<R: Rig>(rig: &R) {
    let (pool, stream, values) = (rig.pool(), rig.stream(), stamped(16 * KIB, 1));
    assert_eq!(pool.device(&stream).copy_of(&values).unwrap().to_vec().unwrap(), values);
    assert_eq!(pool.stats().pinned.peak_reserved_bytes, 0);
}

fn staging_keeps_to_a_share_of_the_limit<R: Rig>(rig: &R) {
    let pool = rig.build(rig.builder().pinned_limit(32 * MIB));
    round_trip(&pool, &rig.stream(), 1);
    assert!((1..=8 * MIB).contains(&pool.stats().pinned.peak_live_bytes));
    rig.audit(&pool);
}

fn a_full_pinned_pool_leaves_the_copy_to_the_driver<R: Rig>(rig: &R) {
    let builder = rig.builder().pinned_limit(64 * MIB).wait_at_limit(Duration::MAX);
    let (pool, stream) = (rig.build(builder), rig.stream());
    // Held by another thread, so an ordinary request would wait for ever.
    let fill = || pool.pinned().zeros::<u8>(64 * MIB).unwrap();
    let _all = std::thread::scope(|scope| scope.spawn(fill).join().unwrap());
    round_trip(&pool, &stream, 1);
    assert_eq!(pool.backend().calls().count(Call::Copy), 2);
}

fn a_staged_copy_keeps_its_place_among_other_uses<R: Rig>(rig: &R) {
    let (pool, home, abroad) = (rig.pool(), rig.stream(), rig.stream());
    let mut device = pool.device(&home).zeros::<u32>(WORDS).unwrap();
    let mut earlier = pool.device(&home).zeros(WORDS).unwrap();
    rig.stamp(&home, device.on(&home).address().unwrap(), WORDS, 1);
    let mut values = vec![0; WORDS];
    device.copy_to_slice(&mut values, &abroad).unwrap();
    assert!(values == stamped(WORDS, 1));

    earlier.copy_from(&device, &home).unwrap();
    device.copy_from_slice(&stamped(WORDS, 2), &abroad).unwrap();
    assert!(earlier.to_vec().unwrap() == values && device.to_vec().unwrap() == stamped(WORDS, 2));
}

fn default_streams_are_staged_too<R: Rig>(rig: &R) {
    for stream in [rig.default_stream(), rig.per_thread_stream()] {
        let pool = rig.pool();
        let device = pool.device(&stream).zeros::<u32>(WORDS).unwrap();
        rig.stamp(&stream, device.address(), WORDS, 4);
        assert!(device.to_vec().unwrap() == stamped(WORDS, 4));
        assert!(pool.stats().pinned.total_requested_bytes > 0);
    }
}

fn many_threads_share_one_budget<R: Rig>(rig: &R) {
    let pool = &rig.build(rig.builder().pinned_limit(64 * MIB));
    std::thread::scope(|scope| {
        for seed in 0..8 {
            scope.spawn(move || round_trip(pool, &rig.stream(), seed << 24));
        }
    });
    let pinned = pool.stats().pinned;
    assert_eq!((pinned.live_bytes, pinned.pending_bytes), (0, 0));
    rig.audit(pool);
}

fn a_buffer_that_outlives_its_pool_still_copies<R: Rig>(rig: &R) {
    let values = stamped(WORDS, 1);
    let device = rig.pool().device(&rig.stream()).copy_of(&values).unwrap();
    assert!(device.to_vec().unwrap() == values);
}

#[test]
fn copies_that_wait_for_their_streams_hold_no_more_than_the_budget() {
    let sim = Sim::new();
    let pool = &Pool::builder().pinned_limit(32 * MIB).build(sim.clone()).unwrap();
    let streams: Vec<_> = (0..12).map(|_| sim.new_stream()).collect();
    let holds: Vec<_> = streams.iter().map(|stream| stream.hold().unwrap()).collect();
    std::thread::scope(|scope| {
        for stream in &streams {
            scope
                .spawn(|| pool.device(stream).zeros::<u32>(WORDS).unwrap().to_vec().unwrap().len());
        }
        eventually("every copy's start", || {
            let waiting = sim.calls().count(Call::WaitOnHost);
            waiting > 0 && pool.stats().device.live_bytes == 12 * 4 * WORDS
        });
        let live = pool.stats().pinned.live_bytes;
        drop(holds);
        assert!((1..=8 * MIB).contains(&live), "{live}");
    });
}

#[test]
fn a_driver_that_will_not_pin_leaves_the_copy_to_itself() {
    for fault in [SimFault::OutOfMemory, SimFault::InvalidValue] {
        let sim = Sim::new();
        let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim.clone()).unwrap());
        pool.device(&stream).reserve(4 * WORDS).unwrap();
        sim.intercept(move |call| if call.manages_memory() { Err(fault) } else { Ok(()) });
        round_trip(&pool, &stream, 1);
        assert_eq!(pool.stats().pinned.reserved_bytes, 0);
    }
}

/// Staging that a failed copy's queued pieces can still write must not be handed out.
#[test]
fn a_failure_in_mid_copy_leaves_no_piece_under_way() {
    let failing = [Call::Copy, Call::RecordEvent, Call::WaitOnHost];
    for (call, is_lasting) in failing.into_iter().flat_map(|call| [(call, false), (call, true)]) {
        let sim = Sim::new();
        let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim.clone()).unwrap());
        let device = pool.device(&stream).copy_of(&stamped(WORDS, 1)).unwrap();
        let (staging, seen) = (pool.stats().pinned.peak_live_bytes, AtomicUsize::new(0));
        sim.intercept(move |made| {
            let count = if made == call { seen.fetch_add(1, SeqCst) } else { 0 };
            if count == 3 || count > 3 && is_lasting { Err(SimFault::InvalidValue) } else { Ok(()) }
        });
        assert!(matches!(device.to_vec(), Err(Error::Driver { code: 1, .. })), "{call:?}");
        sim.intercept(|_| Ok(()));

        let next = pool.pinned().zeros::<u8>(staging).unwrap();
        sim.synchronize().unwrap();
        assert!(next.read().unwrap().iter().all(|&byte| byte == 0), "{call:?}");
        assert!(device.to_vec().unwrap() == stamped(WORDS, 1));
        assert_eq!(sim.misuses(), [""; 0]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_drop_in_stages_a_pageable_upload_and_does_not_wait_for_a_pinned_one() {
    let rig = Gpu::new();
    let (pool, stream) = (stratapool::global(&rig.context).unwrap(), rig.stream());
    let values = stamped(WORDS, 1);
    let copies = calls(pool.backend(), Call::Copy, || drop(stream.pooled_htod(&values).unwrap()));
    assert!(copies > 1, "{copies}");
    assert!(stream.pooled_htod(&values).unwrap().to_vec().unwrap() == values);

    let pinned = pool.pinned().copy_of(&values).unwrap();
    let hold = rig.hold(&stream);
    let uploaded = stream.pooled_htod(&pinned).unwrap();
    drop(hold);
    assert!(uploaded.to_vec().unwrap() == values);
}
