//! Pinned memory: its size, its return, and the transfers that the CPU must not race with.

use std::sync::Mutex;
use std::sync::mpsc;
use std::time::Duration;

use stratapool::prelude::*;
use stratapool::{Call, SimFault};

use crate::common::*;
use crate::on_every_rig;

const PAGE: usize = 2 * MIB;

fn pin<B: Backend>(pool: &Pool<B>, bytes: usize) -> Result<Block<'static>, Error> {
    pool.allocate(Request::new(bytes, Access::Transfer))
}

fn pinning_reserves_at_most_a_page_more_than_asked<R: Rig>(rig: &R) {
    let pool = rig.pool();
    let mut held = Vec::new();
    for bytes in [65 * MIB, GIB + 1] {
        let before = pool.stats().pinned.reserved_bytes;
        held.push(pin(&pool, bytes).unwrap());
        assert!(pool.stats().pinned.reserved_bytes - before <= bytes + PAGE);
    }
}

fn trim_returns_what_was_dropped<R: Rig>(rig: &R) {
    let pool = rig.pool();
    drop(pin(&pool, GIB).unwrap());
    assert_eq!(pool.stats().pinned.cached_bytes, GIB);
    assert_eq!(pool.trim(), Ok(GIB));
    assert_eq!(pool.stats().pinned.reserved_bytes, 0);
    let calls = pool.backend().calls();
    assert!(calls.count(Call::ReleasePage) == 512 || calls.count(Call::FreeSegment) == 1);
    rig.audit(&pool);
}

/// Uploads and drops 16 MiB buffers until the pool has 256 MiB pending.
fn fill_with_pending<R: Rig>(
    pool: &Pool<R::Backend>,
    stream: &Stream<R>,
    target: &mut DeviceBuffer<u8, R::Backend>,
) {
    for _ in 0..16 {
        target.upload(&pool.pinned().zeros(16 * MIB).unwrap(), stream).unwrap();
    }
    assert_eq!(pool.stats().pinned.pending_bytes, 256 * MIB);
}

fn past_the_limit_a_request_fails_until_the_stream_runs<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(rig.builder().pinned_limit(256 * MIB)), rig.stream());
    let mut target = pool.device(&a).zeros(16 * MIB).unwrap();
    let hold = rig.hold(&a);
    fill_with_pending::<R>(&pool, &a, &mut target);
    let Err(Error::OutOfMemory(figures)) = pin(&pool, 16 * MIB) else { panic!("over the limit") };
    assert_eq!((figures.usage.pending_bytes, figures.at_limit), (256 * MIB, true));
    drop(hold);
    rig.sync(&a);
    pin(&pool, 16 * MIB).unwrap();
    rig.audit(&pool);
}

fn past_the_limit_a_request_waits_until_the_stream_runs<R: Rig>(rig: &R) {
    let pool =
        rig.build(rig.builder().pinned_limit(256 * MIB).wait_at_limit(Duration::from_secs(60)));
    let a = rig.stream();
    let mut target = pool.device(&a).zeros(16 * MIB).unwrap();
    let hold = rig.hold(&a);
    fill_with_pending::<R>(&pool, &a, &mut target);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| pin(&pool, 16 * MIB));
        std::thread::sleep(Duration::from_millis(50));
        assert!(!waiter.is_finished());
        drop(hold);
        waiter.join().unwrap().unwrap();
    });
    rig.audit(&pool);
}

fn a_stuck_stream_holds_back_only_its_own_blocks<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let [mut on_a, mut on_b] = [&a, &b].map(|stream| pool.device(stream).zeros::<u8>(MIB).unwrap());
    let _hold = rig.hold(&a);
    on_a.upload(&pool.pinned().zeros(MIB).unwrap(), &a).unwrap();
    for _ in 0..1000 {
        on_b.upload(&pool.pinned().zeros(MIB).unwrap(), &b).unwrap();
        rig.sync(&b);
    }
    let usage = pool.stats().pinned;
    assert_eq!((usage.peak_reserved_bytes, usage.pending_bytes), (2 * MIB, MIB));
}

fn write_combined_memory_serves_only_those_who_ask<R: Rig>(rig: &R) {
    let pool = rig.build(rig.builder().pinned_limit(8 * MIB));
    let combined = pool.pinned().write_combined().zeros::<u8>(4 * MIB).unwrap();
    let addresses = combined.address()..combined.address() + 4 * MIB as u64;
    drop(combined);
    let plain = pool.pinned().copy_of(&vec![1_u32; MIB]).unwrap();
    assert!(!addresses.contains(&plain.address()));
    assert_eq!(plain.read().unwrap().iter().sum::<u32>(), MIB as u32);

    // The two kinds share the limit, and each makes room for the other.
    drop(plain);
    drop(pool.pinned().zeros::<u8>(8 * MIB).unwrap());
    drop(pool.pinned().write_combined().zeros::<u8>(8 * MIB).unwrap());
    rig.audit(&pool);
}

fn dropping_an_uploads_source_neither_waits_nor_releases<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let (mut target, source) =
        (pool.device(&a).zeros::<u8>(MIB).unwrap(), pool.pinned().zeros(MIB).unwrap());
    let _hold = rig.hold(&a);
    target.upload(&source, &a).unwrap();
    let calls = pool.backend().calls();
    drop(source);
    assert_eq!(pool.backend().calls(), calls);
}

fn a_dropped_source_keeps_its_bytes_until_the_upload_has_run<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let mut target = pool.device(&a).zeros::<u8>(4 * KIB).unwrap();
    let hold = rig.hold(&a);
    target.upload(&pool.pinned().copy_of(&[0xAA; 4 * KIB]).unwrap(), &a).unwrap();
    let _next = pool.pinned().copy_of(&[0xBB_u8; 4 * KIB]).unwrap();
    drop(hold);
    assert_eq!(target.to_vec().unwrap(), [0xAA; 4 * KIB]);
}

fn read_waits_for_downloads_and_write_for_uploads_too<R: Rig>(rig: &R) {
    for stream in [rig.default_stream(), rig.stream()] {
        let pool = rig.pool();
        let mut on_device = pool.device(&stream).zeros::<u32>(KIB).unwrap();
        let mut pinned = pool.pinned().zeros(KIB).unwrap();
        rig.stamp(&stream, on_device.on(&stream).address().unwrap(), KIB, 5);
        on_device.download(&mut pinned, &stream).unwrap();
        assert_eq!(*pinned.read().unwrap(), stamped(KIB, 5));

        pinned.write().unwrap().fill(1);
        let hold = rig.hold(&stream);
        on_device.upload(&pinned, &stream).unwrap();
        assert_eq!(pinned.read().unwrap()[0], 1, "an upload does not keep a reader waiting");
        drop(hold);
        pinned.write().unwrap().fill(2);
        assert_eq!(on_device.to_vec().unwrap(), [1; KIB]);
    }
}

fn a_borrowed_slice_of_pinned_memory_is_done_with_when_its_copy_returns<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let mut pinned = pool.pinned().copy_of(&vec![7_u8; 8 * MIB]).unwrap();
    let on_device = pool.device(&a).copy_of(&pinned.read().unwrap()).unwrap();
    let mut values = pinned.write().unwrap();
    values.fill(0);
    on_device.copy_to_slice(&mut values, &a).unwrap();
    assert!(values.iter().all(|&value| value == 7));
}

fn copies_check_their_lengths<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let (mut four, mut five) =
        (pool.device(&a).zeros::<u16>(4).unwrap(), pool.pinned().zeros(5).unwrap());
    assert!(matches!(four.upload(&five, &a), Err(Error::LengthMismatch { from: 5, to: 4, .. })));
    assert!(matches!(
        four.download(&mut five, &a),
        Err(Error::LengthMismatch { from: 4, to: 5, .. })
    ));
    assert!(matches!(four.copy_from_slice(&[0; 3], &a), Err(Error::LengthMismatch { .. })));
    assert!(matches!(four.copy_to_slice(&mut [0; 5], &a), Err(Error::LengthMismatch { .. })));
    assert!(matches!(
        pool.device(&a).zeros::<u64>(usize::MAX / 4),
        Err(Error::LengthOverflow { .. })
    ));
    assert_eq!(pool.device(&a).copy_of::<u16>(&[]).unwrap().to_vec().unwrap(), [0; 0]);
}

fn zeros_are_zero_in_reused_memory<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let ones = vec![!0_u32; 1000];
    drop((
        pool.host().copy_of(&ones),
        pool.pinned().copy_of(&ones),
        pool.device(&a).copy_of(&ones),
    ));
    assert_eq!(*pool.host().zeros::<u32>(1000).unwrap(), [0; 1000]);
    assert_eq!(*pool.pinned().zeros::<u32>(1000).unwrap().read().unwrap(), [0; 1000]);
    assert_eq!(pool.device(&a).zeros::<u32>(1000).unwrap().to_vec().unwrap(), [0; 1000]);
}

on_every_rig!(
    pinning_reserves_at_most_a_page_more_than_asked,
    trim_returns_what_was_dropped,
    past_the_limit_a_request_fails_until_the_stream_runs,
    past_the_limit_a_request_waits_until_the_stream_runs,
    a_stuck_stream_holds_back_only_its_own_blocks,
    write_combined_memory_serves_only_those_who_ask,
    dropping_an_uploads_source_neither_waits_nor_releases,
    a_dropped_source_keeps_its_bytes_until_the_upload_has_run,
    read_waits_for_downloads_and_write_for_uploads_too,
    a_borrowed_slice_of_pinned_memory_is_done_with_when_its_copy_returns,
    copies_check_their_lengths,
    zeros_are_zero_in_reused_memory,
);

#[test]
fn a_slow_pin_holds_up_no_warm_request() {
    let sim = Sim::new();
    let pool = Pool::builder().pinned_limit(16 * GIB).build(sim.clone()).unwrap();
    assert_eq!(sim.calls().total(), 0, "building calls nothing");
    pool.pinned().reserve(4 * MIB).unwrap();

    let (entered, is_inside) = mpsc::channel();
    let (release, released) = mpsc::channel::<()>();
    let released = Mutex::new(released);
    sim.intercept(move |call| {
        if call == Call::CreatePage {
            _ = entered.send(());
            _ = released.lock().unwrap().recv_timeout(Duration::from_secs(10));
        }
        Ok(())
    });
    let cached = pin(&pool, 4 * KIB).unwrap();
    let spare = pin(&pool, 3 * MIB).unwrap();
    let _wall = pin(&pool, 100 * KIB).unwrap();
    drop((cached, spare));
    std::thread::scope(|scope| {
        let slow = scope.spawn(|| pin(&pool, 64 * MIB));
        is_inside.recv().unwrap();
        drop((pin(&pool, 4 * KIB).unwrap(), pin(&pool, 2 * MIB).unwrap(), pool.stats()));
        assert!(
            !slow.is_finished() && is_inside.try_recv().is_err(),
            "the first pin is still under way"
        );
        drop(release);
    });
}

#[test]
fn a_refused_pin_falls_back_only_where_that_was_allowed() {
    for mode in [HeapMode::Pages, HeapMode::Segments] {
        for fault in [SimFault::OutOfMemory, SimFault::InvalidValue] {
            let rig = Simulated::start(mode);
            let (pool, a) = (rig.pool(), rig.stream());
            let mut on_device = pool.device(&a).zeros::<u8>(3).unwrap();
            let pins = |call| matches!(call, Call::CreatePage | Call::AllocateSegment);
            rig.sim.intercept(move |call| if pins(call) { Err(fault) } else { Ok(()) });

            let mut preferred = pool.pinned().or_pageable().copy_of(&[1, 2, 3]).unwrap();
            assert_eq!(preferred.residency(), Residency::Pageable);
            on_device.upload(&preferred, &a).unwrap();
            preferred.write().unwrap().fill(0);
            on_device.download(&mut preferred, &a).unwrap();
            assert_eq!(*preferred.read().unwrap(), [1, 2, 3]);
            match (fault, pin(&pool, 3).unwrap_err()) {
                (SimFault::OutOfMemory, Error::OutOfMemory(figures)) => assert!(!figures.at_limit),
                (SimFault::InvalidValue, error) => {
                    assert!(error.to_string().contains("invalid value"))
                }
                (_, error) => panic!("{error}"),
            }

            rig.sim.intercept(|_| Ok(()));
            assert_eq!(
                pool.pinned().or_pageable().zeros::<u8>(3).unwrap().residency(),
                Residency::Pinned
            );
            rig.audit(&pool);
        }
    }
}

#[test]
fn a_slice_of_pinned_memory_is_done_with_even_if_the_wait_for_its_copy_fails() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    let (on_device, mut pinned) =
        (pool.device(&a).copy_of(&[7_u8; 4]).unwrap(), pool.pinned().zeros(4).unwrap());
    rig.sim.intercept(
        |call| if call == Call::WaitOnHost { Err(SimFault::InvalidValue) } else { Ok(()) },
    );
    assert!(on_device.copy_to_slice(&mut pinned.write().unwrap(), &a).is_err());
    drop(pinned);
    let next = pool.pinned().zeros::<u8>(4).unwrap();
    rig.sync_all();
    assert_eq!(*next.read().unwrap(), [0; 4]);
}
