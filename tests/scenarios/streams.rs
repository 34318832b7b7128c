//! Blocks that cross streams, and streams that come and go.

use std::sync::Arc;

use stratapool::Call;
use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;

const WORDS: usize = KIB;

type Words<R> = DeviceBuffer<u32, <R as Rig>::Backend>;

fn uninit<R: Rig>(pool: &Pool<R::Backend>, stream: &Stream<R>, words: usize) -> Words<R> {
    // SAFETY: the tests write before they read.
    unsafe { pool.device(stream).uninit(words) }.unwrap()
}

/// A new block that work on its own stream, unseen by the pool, fills from `seed` on.
fn stamped_block<R: Rig>(
    rig: &R,
    pool: &Pool<R::Backend>,
    stream: &Stream<R>,
    seed: u32,
) -> Words<R> {
    let block = uninit::<R>(pool, stream, WORDS);
    rig.stamp(stream, block.address(), WORDS, seed);
    block
}

fn a_stream_reuses_its_own_block_at_once_and_with_no_call<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let _hold = rig.hold(&a);
    for words in [WORDS, 16 * MIB] {
        let address = uninit::<R>(&pool, &a, words).address();
        let calls = pool.backend().calls();
        assert!((0..100).all(|_| uninit::<R>(&pool, &a, words).address() == address));
        assert_eq!(pool.backend().calls(), calls);
    }
}

fn a_read_on_another_stream_sees_the_old_bytes<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    type Read<'a, R> = &'a dyn Fn(&mut Words<R>, &Words<R>);
    let ways: [Read<R>; 4] = [
        &|copy, old| copy.copy_from(old, &b).unwrap(),
        &|copy, old| rig.blend(&b, copy.address(), old.on(&b).address().unwrap(), WORDS, 0),
        &|copy, old| rig.blend(&b, copy.address(), old.read_on(&b).address().unwrap(), WORDS, 0),
        &|copy, old| {
            rig.join(&b, &a);
            old.record_stream(&b).unwrap();
            rig.blend(&b, copy.address(), old.address(), WORDS, 0);
        },
    ];
    for read in ways {
        let mut copy = pool.device(&b).zeros(WORDS).unwrap();
        let old = pool.device(&a).copy_of(&stamped(WORDS, 1)).unwrap();
        let hold = rig.hold(&b);
        read(&mut copy, &old);
        drop(old);
        assert_eq!(pool.stats().device.pending_bytes, 4 * WORDS);
        let _new = stamped_block(rig, &pool, &a, 99);
        rig.sync(&a);
        drop(hold);
        assert_eq!(copy.to_vec().unwrap(), stamped(WORDS, 1));
        assert_eq!(pool.stats().device.pending_bytes, 0);
    }
}

fn readers_of_parts_on_two_streams_protect_the_whole_block<R: Rig>(rig: &R) {
    let (pool, a, b, c) = (rig.pool(), rig.stream(), rig.stream(), rig.stream());
    for b_ends_first in [true, false] {
        let [mut front, back] =
            [&b, &c].map(|stream| pool.device(stream).zeros::<u32>(WORDS / 2).unwrap());
        let old = pool.device(&a).copy_of(&stamped(WORDS, 1)).unwrap();
        let mut holds = vec![(rig.hold(&b), &b), (rig.hold(&c), &c)];
        let (old_front, old_back) = old.split_at(WORDS / 2);
        front.copy_from(&old_front, &b).unwrap();
        rig.blend(&c, back.address(), old_back.read_on(&c).address().unwrap(), WORDS / 2, 0);
        drop(old);

        let (first, its_stream) = holds.remove(usize::from(!b_ends_first));
        drop(first);
        rig.sync(its_stream);
        assert_eq!(pool.stats().device.pending_bytes, 4 * WORDS);
        let _new = stamped_block(rig, &pool, &a, 99);
        rig.sync(&a);
        drop(holds);
        assert_eq!([front.to_vec().unwrap(), back.to_vec().unwrap()].concat(), stamped(WORDS, 1));
    }
}

fn uses_are_ordered_between_every_kind_of_stream<R: Rig>(rig: &R) {
    let lenders = [rig.stream(), rig.stream()];
    let kinds =
        |lender| [rig.default_stream(), rig.per_thread_stream(), rig.stream(), rig.borrow(lender)];
    let pool = rig.pool();
    for (a, b) in kinds(&lenders[0]).iter().flat_map(|a| kinds(&lenders[1]).map(|b| (a, b))) {
        let (mut value, mut seen) =
            (uninit::<R>(&pool, a, WORDS), pool.device(&b).zeros::<u32>(WORDS).unwrap());
        // A read after a write, and a write after a read, each behind a stream that is held.
        let hold = rig.hold(a);
        rig.stamp(a, value.on(a).address().unwrap(), WORDS, 1);
        let later_hold = rig.hold(&b);
        seen.copy_from(&value, &b).unwrap();
        value.fill_zeros(a).unwrap();
        drop(later_hold);
        drop(hold);
        assert_eq!(value.to_vec().unwrap(), [0; WORDS]);
        assert_eq!(seen.to_vec().unwrap(), stamped(WORDS, 1));
    }
}

fn a_first_use_abroad_waits_for_the_last_owners_work<R: Rig>(rig: &R) {
    let (pool, lender, b) = (rig.pool(), rig.stream(), rig.stream());
    for a in [lender.clone(), rig.borrow(&lender)] {
        let hold = rig.hold(&a);
        let address = stamped_block(rig, &pool, &a, 1).address();
        let reused = uninit::<R>(&pool, &a, WORDS);
        assert_eq!(reused.address(), address);
        reused.record_stream(&a).unwrap();
        rig.stamp(&b, reused.on(&b).address().unwrap(), WORDS, 2);
        drop(hold);
        rig.sync(&b);
        assert_eq!(reused.to_vec().unwrap(), stamped(WORDS, 2));
    }
}

fn a_use_abroad_does_not_wait_for_unrelated_later_work<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    drop(stamped_block(rig, &pool, &a, 1));
    let (source, mut copy) =
        (pool.device(&a).zeros::<u32>(WORDS).unwrap(), uninit::<R>(&pool, &b, WORDS));
    let _hold = rig.hold(&a);
    copy.copy_from(&source, &b).unwrap();
    assert_eq!(copy.to_vec().unwrap(), [0; WORDS]);
}

fn a_new_stream_with_an_old_handle_gets_no_busy_block<R: Rig>(rig: &R) {
    // cudarc synchronises the context when it makes what is then its only stream.
    let _other = rig.stream();
    for is_borrowed in [false, true] {
        let (pool, a) = (rig.pool(), rig.stream());
        let name = if is_borrowed { rig.borrow(&a) } else { a.clone() };
        let hold = rig.hold(&a);
        let late = uninit::<R>(&pool, &name, 4 * MIB);
        rig.stamp(&a, late.address(), WORDS, 1);
        drop((late, name, a));

        let b = rig.stream();
        let name = if is_borrowed { rig.borrow(&b) } else { b.clone() };
        let new = uninit::<R>(&pool, &name, 4 * MIB);
        rig.stamp(&b, new.address(), WORDS, 2);
        rig.sync(&b);
        drop(hold);
        rig.sync_all();
        assert_eq!(new.slice(..WORDS).to_vec().unwrap(), stamped(WORDS, 2));
    }
}

fn streams_that_come_and_go_leave_nothing_behind<R: Rig>(rig: &R) {
    let pools = [rig.pool(), rig.pool()];
    let lasting = pools[0].device(&rig.stream()).zeros::<u32>(WORDS).unwrap();
    let mut streams = Vec::new();
    for round in 0..10_000 {
        let stream = rig.stream();
        streams.push(Arc::downgrade(&stream));
        for pool in &pools {
            drop(pool.device(&stream).zeros::<u8>(MIB).unwrap());
        }
        if round % 8 == 0 {
            lasting.read_on(&stream).address().unwrap();
            rig.sync(&stream);
        }
    }
    assert!(streams.iter().filter(|stream| stream.strong_count() > 0).count() <= 32);
    assert!(pools.iter().all(|pool| pool.stats().device.peak_reserved_bytes <= 64 * MIB));

    drop(lasting);
    rig.sync_all();
    pools.iter().for_each(|pool| _ = pool.trim().unwrap());
    assert!(streams.iter().all(|stream| stream.strong_count() == 0));
}

fn borrowed_streams_that_come_and_go_are_never_called_once_dead<R: Rig>(rig: &R) {
    let pool = rig.pool();
    for _ in 0..1000 {
        let stream = rig.stream();
        drop(pool.device(&rig.borrow(&stream)).zeros::<u8>(MIB).unwrap());
    }
    assert!(pool.stats().device.peak_reserved_bytes <= 64 * MIB);
    rig.sync_all();
    pool.trim().unwrap();
    assert_eq!(pool.stats().device.reserved_bytes, 0);
}

fn each_threads_per_thread_stream_is_its_own<R: Rig>(rig: &R) {
    #[derive(PartialEq)]
    enum Freed {
        AtHome,
        Elsewhere,
        AfterExit,
    }
    for freed in [Freed::AtHome, Freed::Elsewhere, Freed::AfterExit] {
        let (pool, stream) = (rig.pool(), rig.per_thread_stream());
        let (sender, receiver) = std::sync::mpsc::channel();
        let (done, is_done) = std::sync::mpsc::channel::<()>();
        std::thread::scope(|scope| {
            let (pool, stream, freed) = (&pool, &stream, &freed);
            let other = scope.spawn(move || {
                let busy = uninit::<R>(pool, stream, 4 * MIB);
                let hold = rig.hold(stream);
                rig.stamp(stream, busy.address(), WORDS, 1);
                sender.send((hold, (*freed != Freed::AtHome).then_some(busy))).unwrap();
                _ = is_done.recv();
            });
            let (hold, busy) = receiver.recv().unwrap();
            let running = (*freed != Freed::AfterExit).then_some(done);
            if running.is_none() {
                other.join().unwrap();
            }
            drop(busy);

            let new = uninit::<R>(pool, stream, 4 * MIB);
            rig.stamp(stream, new.address(), WORDS, 2);
            if *freed != Freed::AfterExit {
                rig.sync(stream);
            }
            drop(hold);
            rig.sync_all();
            assert_eq!(new.slice(..WORDS).to_vec().unwrap(), stamped(WORDS, 2));
        });
        pool.trim().unwrap();
        assert_eq!(pool.stats().device.reserved_bytes, 0);
    }
}

fn a_busy_stream_makes_others_grow_rather_than_wait<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let _hold = rig.hold(&a);
    drop(uninit::<R>(&pool, &a, 4 * MIB));
    let _other = uninit::<R>(&pool, &b, 4 * MIB);
    assert_eq!(pool.stats().device.reserved_bytes, 32 * MIB);
    assert_eq!(pool.backend().calls().count(Call::WaitOnStream), 0);
}

fn a_transfer_handed_to_a_borrowed_stream_outlasts_its_later_work<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let (from, to) = (pool.pinned().zeros(WORDS).unwrap(), uninit::<R>(&pool, &a, WORDS));
    let transfer = Transfer::upload(from, to, &a).unwrap();
    let (_, buffer) = transfer.hand_to(&rig.borrow(&b)).unwrap();
    rig.sync(&b);
    let _hold = rig.hold(&b);
    drop(buffer);
    assert_eq!(pool.stats().device.pending_bytes, 4 * WORDS);
}

fn a_buffer_outlives_its_pool<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let (buffer, pinned) =
        (pool.device(&a).copy_of(&[1, 2, 3]).unwrap(), pool.pinned().copy_of(&[4]).unwrap());
    drop(pool);
    assert_eq!((buffer.to_vec().unwrap(), pinned.read().unwrap()[0]), (vec![1, 2, 3], 4));

    let returned = || {
        [Call::FreeAddresses, Call::FreeSegment]
            .map(|call| rig.backend().calls().count(call))
            .iter()
            .sum::<u64>()
    };
    let (before, hold) = (returned(), rig.hold(&a));
    rig.stamp(&a, buffer.address(), 3, 0);
    drop(buffer);
    std::thread::sleep(std::time::Duration::from_millis(20));
    assert_eq!(returned(), before, "the work has not run");
    drop((hold, pinned));
    eventually("the memory goes back", || returned() == before + 2);
}

on_every_rig!(
    a_stream_reuses_its_own_block_at_once_and_with_no_call,
    a_read_on_another_stream_sees_the_old_bytes,
    readers_of_parts_on_two_streams_protect_the_whole_block,
    uses_are_ordered_between_every_kind_of_stream,
    a_first_use_abroad_waits_for_the_last_owners_work,
    a_use_abroad_does_not_wait_for_unrelated_later_work,
    a_new_stream_with_an_old_handle_gets_no_busy_block,
    streams_that_come_and_go_leave_nothing_behind,
    borrowed_streams_that_come_and_go_are_never_called_once_dead,
    each_threads_per_thread_stream_is_its_own,
    a_busy_stream_makes_others_grow_rather_than_wait,
    a_transfer_handed_to_a_borrowed_stream_outlasts_its_later_work,
    a_buffer_outlives_its_pool,
);

/// Without this, the tests above could pass on a `Sim` that showed no race.
#[test]
fn sim_shows_a_use_that_the_pool_was_not_told_of() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let copy = pool.device(&b).zeros::<u32>(WORDS).unwrap();
    rig.blend(&b, copy.address(), stamped_block(&rig, &pool, &a, 1).address(), WORDS, 0);
    let new = stamped_block(&rig, &pool, &a, 99);
    rig.sync(&a);
    assert_eq!(copy.to_vec().unwrap(), stamped(WORDS, 99));

    drop((new, copy, pool));
    let (dead, handle) = (b.borrowed(), b.handle());
    drop(b);
    assert!(dead.synchronize().is_err());
    assert_eq!(rig.stream().handle(), handle);
    assert!(rig.sim.misuses().iter().any(|misuse| misuse.contains("destroyed stream")));
}
