//! Many threads at a limit, on one stream, or beside a long call: who is served, and with how many calls.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use stratapool::Call;
use stratapool::prelude::*;

use crate::common::*;

fn take(pool: &Pool<Sim>, access: Access, bytes: usize) -> Block<'static> {
    pool.allocate(Request::new(bytes, access)).unwrap()
}

fn patient(limit: usize) -> Pool<Sim> {
    let builder = Pool::builder().pinned_limit(limit).wait_at_limit(Duration::from_secs(60));
    builder.build(Sim::new()).unwrap()
}

#[test]
fn waiters_are_served_in_order_and_a_free_does_not_let_its_thread_jump_the_queue() {
    let (pool, order) = (patient(2 * MIB), Mutex::new(Vec::new()));
    let serve = |who| {
        let _block = take(&pool, Access::Transfer, 2 * MIB);
        order.lock().unwrap().push(who);
    };
    let first = take(&pool, Access::Transfer, 2 * MIB);
    thread::scope(|scope| {
        for who in 1..=6 {
            scope.spawn(move || serve(who));
            eventually("it waits", || pool.report().pinned.limit_waits == who);
        }
        drop(first);
        serve(7);
    });
    assert_eq!(*order.lock().unwrap(), [1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn a_thread_that_holds_what_the_first_waiter_wants_is_not_stuck_behind_it() {
    let pool = patient(8 * MIB);
    let held = take(&pool, Access::Transfer, 4 * MIB);
    thread::scope(|scope| {
        scope.spawn(|| drop(take(&pool, Access::Transfer, 8 * MIB)));
        eventually("it waits", || pool.report().pinned.limit_waits == 1);
        drop((take(&pool, Access::Transfer, 2 * MIB), held));
    });
    assert!(pool.report().pinned.limit_wait_seconds < 30.0);
}

#[test]
fn a_request_that_can_be_pageable_does_not_wait() {
    let pool = patient(2 * MIB);
    let _held = take(&pool, Access::Transfer, 2 * MIB);
    assert_eq!(
        pool.pinned().or_pageable().zeros::<u8>(9).unwrap().residency(),
        Residency::Pageable
    );
    assert_eq!(pool.report().pinned.limit_waits, 0);
}

#[test]
#[ignore = "needs a GPU"]
fn finished_downloads_do_not_pile_up_beside_a_large_idle_block() {
    let rig = Gpu::new();
    let (pool, a) = (rig.pool(), rig.stream());
    pool.pinned().reserve(64 * MIB).unwrap();
    let source = pool.device(&a).zeros::<u8>(256).unwrap();
    for _ in 0..20_000 {
        let mut result = pool.pinned().zeros(256).unwrap();
        source.download(&mut result, &a).unwrap();
        result.read().unwrap();
    }
    assert!(pool.backend().calls().count(Call::CreateEvent) < 600);
}

#[test]
fn a_small_miss_is_served_in_the_middle_of_a_long_growth_or_trim() {
    for slow_call in [Call::CreatePage, Call::UnmapPage] {
        let rig = Simulated::start(HeapMode::Pages);
        let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
        let (calls, is_served) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        let (counted, served) = (calls.clone(), is_served.clone());
        rig.sim.intercept(move |call| {
            if call == slow_call && !served.load(Relaxed) {
                counted.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_millis(5));
            }
            Ok(())
        });
        thread::scope(|scope| {
            scope.spawn(|| (drop(take(&pool, Access::gpu(&a), 32 * GIB)), pool.trim().unwrap()));
            eventually("it has begun", || calls.load(Relaxed) > 0);
            take(&pool, Access::gpu(&b), KIB);
            is_served.store(true, Relaxed);
        });
        assert!(calls.load(Relaxed) < 500, "of 512 pages");
        stratapool::__validate(&pool);
    }
}

#[test]
fn threads_on_one_stream_and_threads_that_free_for_others_keep_the_books() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    let survivors = thread::scope(|scope| {
        let pairs = [Access::gpu(&a), Access::gpu(&a), Access::Transfer].map(|access| {
            let ((send, receive), pool) = (mpsc::sync_channel(64), &pool);
            scope.spawn(move || {
                (0..100_000).for_each(|n| send.send(take(pool, access, 1 + n % 9000)).unwrap())
            });
            scope.spawn(move || receive.into_iter().last().unwrap())
        });
        pairs.map(|consumer| consumer.join().unwrap())
    });
    stratapool::__validate(&pool);
    let stats = pool.stats();
    assert_eq!([stats.device.live_bytes, stats.pinned.live_bytes], [2 * 1000, 1000]);
    drop((pool, survivors));
    let held = || {
        [Residency::Pinned, Residency::Device { ordinal: 0 }].map(|kind| rig.sim.held_bytes(kind))
    };
    eventually("all goes back", || held() == [0, 0]);
}

#[test]
fn large_blocks_cost_no_events_where_other_caches_have_only_small_ones() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let _on_another_stream = take(&pool, Access::gpu(&b), 800 * KIB);
    let take = |bytes| take(&pool, Access::gpu(&a), bytes);
    // Threads that contend get caches of their own, and keep enough there to be asked for memory.
    let contend = || {
        (0..300_000).for_each(|_| drop(take(KIB)));
        [(); 8].map(|()| take(100 * KIB))
    };
    let _small = thread::scope(|s| [(); 8].map(|()| s.spawn(contend)).map(|it| it.join().unwrap()));

    let (mut random, mut large) = (fastrand::Rng::with_seed(1), [(); 48].map(|()| take(MIB)));
    let mut churn = |requests| {
        (0..requests).for_each(|_| large[random.usize(..48)] = take(random.usize(MIB..16 * MIB)));
        rig.sim.calls().count(Call::RecordEvent)
    };
    let (settled, later) = (churn(5000), churn(5000));
    assert!(later - settled < 250, "{} events", later - settled);
}

#[test]
fn small_frees_on_the_per_thread_stream_record_one_event_when_the_thread_exits() {
    let rig = Simulated::start(HeapMode::Pages);
    let pool = rig.pool();
    let work =
        || (0..100).for_each(|_| drop(take(&pool, Access::gpu(&rig.per_thread_stream()), KIB)));
    thread::scope(|scope| scope.spawn(work).join().unwrap());
    pool.trim().unwrap();
    assert_eq!(
        (rig.sim.calls().count(Call::RecordEvent), pool.stats().device.reserved_bytes),
        (1, 0)
    );
}
