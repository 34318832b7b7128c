//! Transfers that own their buffers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use stratapool::prelude::*;
use stratapool::{Call, SimFault};

use crate::common::*;
use crate::waiting::{Wakes, warm_pool};
use crate::{calls, on_every_rig};

on_every_rig!(
    a_round_trip_gives_the_buffers_back,
    polling_does_not_block,
    waiting_does_not_wait_for_later_work,
    a_handed_transfer_orders_and_protects_the_other_stream,
    a_dropped_transfer_still_delivers,
    a_forgotten_transfer_only_leaks,
    forgetting_a_transfer_of_scratch_lets_nobody_race_with_it,
    a_future_wakes_only_its_latest_waker,
    many_futures_wake_as_their_own_streams_finish,
    a_dropped_future_lets_go_of_its_waker,
    lengths_are_checked_and_may_be_zero,
    a_capture_is_refused_and_left_whole,
    a_pageable_stand_in_works_the_same,
);

const WORDS: usize = 4096;

type Upload<B> = Transfer<PinnedBuffer<u32, B>, DeviceBuffer<u32, B>>;

fn upload<B: Backend>(pool: &Pool<B>, stream: &Arc<B::Stream>, seed: u32) -> Upload<B> {
    let from = pool.pinned().copy_of(&stamped(WORDS, seed)).unwrap();
    Transfer::upload(from, pool.device(stream).zeros(WORDS).unwrap(), stream).unwrap()
}

fn a_round_trip_gives_the_buffers_back<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let (mut pinned, device) = upload(&pool, &stream, 1).wait().unwrap();
    pinned.write().unwrap().fill(0);
    let (device, pinned) = Transfer::download(device, pinned, &stream).unwrap().wait().unwrap();
    assert_eq!(*pinned.read().unwrap(), stamped(WORDS, 1));
    assert_eq!(device.len(), WORDS);
}

fn polling_does_not_block<R: Rig>(rig: &R) {
    let stream = rig.stream();
    let pool = warm_pool(rig, &stream);
    let hold = rig.hold(&stream);
    let transfer = upload(&pool, &stream, 1);
    assert_eq!(transfer.is_done(), Ok(false));
    drop(hold);
    eventually("the copy", || transfer.is_done().unwrap());
}

fn waiting_does_not_wait_for_later_work<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let transfer = upload(&pool, &stream, 1);
    let hold = rig.hold(&stream);
    let (mut pinned, device) = transfer.wait().unwrap();
    pinned.write().unwrap().fill(0);
    drop(hold);
    assert_eq!(device.to_vec().unwrap(), stamped(WORDS, 1));
}

fn a_handed_transfer_orders_and_protects_the_other_stream<R: Rig>(rig: &R) {
    let (copies, compute) = (rig.stream(), rig.stream());
    let pool = warm_pool(rig, &copies);
    let result = pool.device(&compute).zeros::<u32>(WORDS).unwrap();
    let (copies_held, compute_held) = (rig.hold(&copies), rig.hold(&compute));
    let (_, input) = upload(&pool, &copies, 7).hand_to(&compute).unwrap();
    rig.blend(&compute, result.address(), input.address(), WORDS, 0);
    let address = input.address();
    drop(input);
    assert_ne!(pool.device(&copies).zeros::<u32>(WORDS).unwrap().address(), address);
    drop((compute_held, copies_held));
    assert_eq!(result.to_vec().unwrap(), stamped(WORDS, 7));
}

fn a_dropped_transfer_still_delivers<R: Rig>(rig: &R) {
    let stream = rig.stream();
    let pool = warm_pool(rig, &stream);
    let mut device = pool.device(&stream).zeros::<u32>(WORDS).unwrap();
    let hold = rig.hold(&stream);
    let from = pool.pinned().copy_of(&stamped(WORDS, 3)).unwrap();
    let transfer = Transfer::upload(from, device.as_view_mut(), &stream).unwrap();
    assert_eq!(calls(pool.backend(), Call::WaitOnHost, || drop(transfer)), 0);
    let _next = pool.pinned().zeros::<u32>(WORDS).unwrap();
    drop(hold);
    assert_eq!(device.to_vec().unwrap(), stamped(WORDS, 3));
}

fn a_forgotten_transfer_only_leaks<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    std::mem::forget(upload(&pool, &stream, 1));
    rig.sync(&stream);
    pool.trim().unwrap();
    let stats = pool.stats();
    assert_eq!((stats.pinned.live_bytes, stats.device.live_bytes), (4 * WORDS, 4 * WORDS));
    rig.audit(&pool);
}

fn forgetting_a_transfer_of_scratch_lets_nobody_race_with_it<R: Rig>(rig: &R) {
    let stream = rig.stream();
    let pool = warm_pool(rig, &stream);
    let hold = rig.hold(&stream);
    pool.gpu_worker("worker", &stream).scope(|scratch| {
        let from = scratch.device().zeros::<u32>(WORDS).unwrap();
        let to = scratch.staging().zeros(WORDS).unwrap();
        std::mem::forget(Transfer::download(from, to, &stream).unwrap());
    });
    let next = pool.pinned().copy_of(&stamped(WORDS, 9)).unwrap();
    drop(hold);
    rig.sync(&stream);
    assert_eq!(*next.read().unwrap(), stamped(WORDS, 9));
}

fn a_future_wakes_only_its_latest_waker<R: Rig>(rig: &R) {
    let stream = rig.stream();
    let pool = warm_pool(rig, &stream);
    let hold = rig.hold(&stream);
    let mut transfer = upload(&pool, &stream, 5);
    let (first, latest) = (Arc::<Wakes>::default(), Arc::<Wakes>::default());
    assert!(first.poll(&mut transfer).is_pending() && latest.poll(&mut transfer).is_pending());
    eventually("the first waker's release", || Arc::strong_count(&first) == 1);
    assert_eq!(latest.count(), 0);
    drop(hold);
    // An executor may move a task to a thread that has no context.
    let finish = || latest.finish(&mut transfer).unwrap();
    let (_, device) = std::thread::scope(|scope| scope.spawn(finish).join().unwrap());
    assert_eq!(device.to_vec().unwrap(), stamped(WORDS, 5));
    assert_eq!((first.count(), latest.count()), (0, 1));
}

fn many_futures_wake_as_their_own_streams_finish<R: Rig>(rig: &R) {
    let (slow, quick) = (rig.stream(), rig.stream());
    let pool = warm_pool(rig, &slow);
    let (slow_held, quick_held) = (rig.hold(&slow), rig.hold(&quick));
    let start = |stream| {
        let (mut transfer, wakes) = (upload(&pool, stream, 0), Arc::<Wakes>::default());
        assert!(wakes.poll(&mut transfer).is_pending());
        (transfer, wakes)
    };
    let [mut late, mut early] = [&slow, &quick].map(|s| [s; 20].map(start));
    drop(quick_held);
    early.iter_mut().for_each(|(transfer, wakes)| drop(wakes.finish(transfer).unwrap()));
    assert!(late.iter().all(|(_, wakes)| wakes.count() == 0));
    drop(slow_held);
    late.iter_mut().for_each(|(transfer, wakes)| drop(wakes.finish(transfer).unwrap()));
}

fn a_dropped_future_lets_go_of_its_waker<R: Rig>(rig: &R) {
    let stream = rig.stream();
    let pool = warm_pool(rig, &stream);
    let _hold = rig.hold(&stream);
    let (mut transfer, wakes) = (upload(&pool, &stream, 0), Arc::<Wakes>::default());
    assert!(wakes.poll(&mut transfer).is_pending());
    drop(transfer);
    eventually("the waker's release", || Arc::strong_count(&wakes) == 1);
    assert_eq!(wakes.count(), 0);
}

fn lengths_are_checked_and_may_be_zero<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let pinned = |len| pool.pinned().zeros::<u8>(len).unwrap();
    let device = |len| pool.device(&stream).zeros::<u8>(len).unwrap();
    let short = Transfer::upload(pinned(3), device(4), &stream).unwrap_err();
    assert!(matches!(short, Error::LengthMismatch { from: 3, to: 4, .. }));
    let long = Transfer::download(device(4), pinned(5), &stream).unwrap_err();
    assert!(matches!(long, Error::LengthMismatch { from: 4, to: 5, .. }));
    let (empty, _) = Transfer::upload(pinned(0), device(0), &stream).unwrap().wait().unwrap();
    assert!(empty.is_empty());
}

fn a_capture_is_refused_and_left_whole<R: Rig>(rig: &R) {
    let (pool, stream, capturing) = (rig.pool(), rig.stream(), rig.stream());
    let (from, to) = upload(&pool, &stream, 1).wait().unwrap();
    let (handed, waited) = (upload(&pool, &stream, 2), upload(&pool, &stream, 3));
    let mut marker = pool.device(&capturing).zeros::<u32>(1).unwrap();
    rig.begin_capture(&capturing);
    marker.fill_zeros(&capturing).unwrap();
    assert!(matches!(Transfer::upload(from, to, &capturing), Err(Error::Unsupported(_))));
    assert!(matches!(handed.hand_to(&capturing), Err(Error::Unsupported(_))));
    waited.wait().unwrap();
    rig.end_capture(&capturing);
}

fn a_pageable_stand_in_works_the_same<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.build(rig.builder().pinned_limit(0)), rig.stream());
    let host = pool.pinned().or_pageable();
    let (from, to) = (host.copy_of(&[1, 2]).unwrap(), pool.device(&stream).zeros(2).unwrap());
    let (_, device) = Transfer::upload(from, to, &stream).unwrap().wait().unwrap();
    let download = Transfer::download(device, host.zeros(2).unwrap(), &stream).unwrap();
    let (_, back) = download.wait().unwrap();
    assert_eq!((back.residency(), &*back.read().unwrap()), (Residency::Pageable, &[1, 2][..]));
}

#[test]
fn a_fault_wakes_the_future_with_its_error() {
    let sim = Sim::new();
    let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim.clone()).unwrap());
    let _hold = stream.hold().unwrap();
    let (mut transfer, wakes) = (upload(&pool, &stream, 0), Arc::<Wakes>::default());
    assert!(wakes.poll(&mut transfer).is_pending());
    sim.intercept(|_| Err(SimFault::IllegalAddress));
    assert!(matches!(wakes.finish(&mut transfer), Err(Error::Driver { code: 700, .. })));
}

#[test]
fn a_waker_that_panics_strands_no_other_future() {
    struct Broken;
    impl Wake for Broken {
        fn wake(self: Arc<Self>) {
            panic!("this executor is broken, on purpose");
        }
    }
    let sim = Sim::new();
    let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim).unwrap());
    let hold = stream.hold().unwrap();
    let (mut first, mut second) = (upload(&pool, &stream, 0), upload(&pool, &stream, 0));
    let (broken, wakes) = (Waker::from(Arc::new(Broken)), Arc::<Wakes>::default());
    assert!(Pin::new(&mut first).poll(&mut Context::from_waker(&broken)).is_pending());
    assert!(wakes.poll(&mut second).is_pending());
    drop(hold);
    wakes.finish(&mut second).unwrap();
}
