//! A limit is never exceeded, and a request that fits is served wherever the idle memory sits.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use stratapool::prelude::*;
use stratapool::{Call, Usage};

use crate::common::*;
use crate::on_every_rig;

fn take<B: Backend>(pool: &Pool<B>, access: Access, bytes: usize) -> Result<Block<'static>, Error> {
    pool.allocate(Request::new(bytes, access))
}

fn limited<R: Rig>(rig: &R, bytes: usize) -> stratapool::Builder {
    rig.builder().device_limit(bytes).pinned_limit(bytes)
}

fn sixteen_threads_never_exceed_the_limit<R: Rig>(rig: &R) {
    let pool = rig.build(limited(rig, 100 * MIB));
    let (served, refused) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let streams: Vec<_> = (0..16).map(|_| rig.stream()).collect();
    let free_before = rig.free_on_device();
    std::thread::scope(|scope| {
        for (seed, stream) in (0..).zip(&streams) {
            let (pool, served, refused) = (&pool, &served, &refused);
            scope.spawn(move || {
                let (mut random, mut held) = (fastrand::Rng::with_seed(seed), Vec::new());
                for _ in 0..200 {
                    let access = if random.bool() { Access::Transfer } else { Access::gpu(stream) };
                    let most = 1 << random.u32(8..=25);
                    match take(pool, access, random.usize(1..most)) {
                        Ok(block) => held.push((block, served.fetch_add(1, Ordering::Relaxed))),
                        Err(Error::OutOfMemory(_)) => _ = refused.fetch_add(1, Ordering::Relaxed),
                        Err(error) => panic!("{error}"),
                    }
                    if held.len() > 12 {
                        held.swap_remove(random.usize(..held.len()));
                    }
                    assert!(rig.held(Residency::Pinned).is_none_or(|held| held <= 100 * MIB));
                    let taken = free_before.saturating_sub(rig.free_on_device());
                    assert!(taken <= 100 * MIB + R::DRIVERS_OWN, "{taken} B are gone");
                }
            });
        }
    });
    assert!(served.into_inner() > 2000 && refused.into_inner() < 1200);
    rig.audit(&pool);
    drop(take(&pool, Access::Transfer, 100 * MIB).unwrap());
    drop(take(&pool, Access::gpu(&streams[0]), 100 * MIB).unwrap());
}

fn only_a_request_that_exceeds_the_limit_does_not_wait<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(limited(rig, 96 * MIB).wait_at_limit(Duration::MAX)), rig.stream());
    for access in [Access::Transfer, Access::gpu(&a)] {
        let held = take(&pool, access, 64 * MIB).unwrap();
        let error = take(&pool, access, 97 * MIB).unwrap_err();
        let figures = "requested 97.0 MiB (101711872 B), live 64.0 MiB (67108864 B), pending 0 B, cached 0 B, limit 96.0 MiB";
        assert!(error.to_string().contains(figures), "{error}");
        // The block in the way is this thread's own, and another frees it.
        std::thread::scope(|scope| {
            scope.spawn(|| (std::thread::sleep(Duration::from_millis(20)), drop(held)));
            take(&pool, access, 64 * MIB).unwrap();
        });
    }
}

fn a_request_waits_for_another_threads_free_but_not_past_its_timeout<R: Rig>(rig: &R) {
    for (timeout, frees) in [(Duration::from_secs(60), true), (Duration::from_millis(30), false)] {
        let pool = rig.build(limited(rig, 8 * MIB).wait_at_limit(timeout));
        let held = take(&pool, Access::Transfer, 6 * MIB).unwrap();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| take(&pool, Access::Transfer, 4 * MIB));
            std::thread::sleep(Duration::from_millis(20));
            let _kept = (!frees).then_some(held);
            assert_eq!(waiter.join().unwrap().is_ok(), frees);
        });
    }
}

fn a_request_waits_for_another_thread_on_the_same_stream<R: Rig>(rig: &R) {
    let (pool, a) =
        (rig.build(limited(rig, 8 * MIB).wait_at_limit(Duration::from_secs(60))), rig.stream());
    let held = take(&pool, Access::gpu(&a), 6 * MIB).unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| take(&pool, Access::gpu(&a), 4 * MIB));
        std::thread::sleep(Duration::from_millis(20));
        drop(held);
        waiter.join().unwrap().unwrap();
    });
}

fn a_busy_streams_cache_serves_another_after_a_wait_on_the_gpu<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.build(limited(rig, 16 * MIB)), rig.stream(), rig.stream());
    let old = take(&pool, Access::gpu(&a), 16 * MIB).unwrap();
    let hold = rig.hold(&a);
    rig.stamp(&a, old.address(), KIB, 1);
    drop(old);
    // SAFETY: the part that is read is written first.
    let new = unsafe { pool.device(&b).uninit::<u32>(4 * MIB) }.unwrap();
    rig.stamp(&b, new.address(), KIB, 2);
    assert_eq!(pool.backend().calls().count(Call::WaitOnHost), 0);
    drop(hold);
    rig.sync(&b);
    assert_eq!(new.slice(..KIB).to_vec().unwrap(), stamped(KIB, 2));
}

fn other_threads_caches_serve_a_request_under_pressure<R: Rig>(rig: &R) {
    let pool = rig.build(limited(rig, 16 * MIB));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                (1..40).map(|n| take(&pool, Access::Transfer, n * KIB).unwrap()).collect::<Vec<_>>()
            });
        }
    });
    take(&pool, Access::Transfer, 16 * MIB).unwrap();
    rig.audit(&pool);
}

fn idle_pages_between_live_blocks_serve_one_large_block<R: Rig>(rig: &R) {
    type Pick = fn(stratapool::Stats) -> Usage;
    let (a, b) = (rig.stream(), rig.stream());
    let usages: [(Access, Access, Pick); 3] = [
        (Access::Transfer, Access::Transfer, |stats| stats.pinned),
        (Access::gpu(&a), Access::gpu(&a), |stats| stats.device),
        (Access::gpu(&a), Access::gpu(&b), |stats| stats.device),
    ];
    for (first, second, usage) in usages {
        let pool = rig.build(limited(rig, 32 * MIB));
        let mut blocks: Vec<_> =
            (0..8).map(|_| Some(take(&pool, first, 4 * MIB).unwrap())).collect();
        blocks.iter_mut().step_by(2).for_each(|block| *block = None);
        let _large = take(&pool, second, 16 * MIB).unwrap();
        assert_eq!(usage(pool.stats()).page_moves > 0, rig.mode() == HeapMode::Pages);
        assert!(take(&pool, second, 1).is_err());
        rig.audit(&pool);
    }
}

fn pages_move_from_under_queued_work_without_a_wait_on_the_host<R: Rig>(rig: &R) {
    let pool = rig.build(limited(rig, 20 * MIB).heap_mode(HeapMode::Pages));
    let (a, b) = (rig.stream(), rig.stream());
    for asker in [&a, &b] {
        let words = |stream, len| pool.device(stream).zeros::<u32>(len).unwrap();
        let [first, _wall, second, witness, _top] = [MIB; 5].map(|len| words(&a, len));
        let hold = rig.hold(&a);
        rig.stamp(&a, first.address(), MIB, 1);
        rig.stamp(&a, second.address(), MIB, 2);
        rig.blend(&a, witness.address(), second.address(), MIB, 0);
        drop((first, second));

        let joined = words(asker, 2 * MIB);
        drop(hold);
        assert!(joined.to_vec().unwrap().iter().all(|&word| word == 0));
        assert!(witness.to_vec().unwrap() == stamped(MIB, 2));
    }
    assert!(pool.stats().device.page_moves >= 2);
    rig.audit(&pool);
}

fn the_rest_of_a_moved_page_waits_for_the_work_on_it<R: Rig>(rig: &R) {
    let pool = rig.build(limited(rig, 8 * MIB).heap_mode(HeapMode::Pages));
    let (a, b) = (rig.stream(), rig.stream());
    let words = |stream, bytes| pool.device(stream).zeros::<u32>(bytes / 4).unwrap();
    let [first, _wall, second, _top] = [2 * MIB; 4].map(|bytes| words(&a, bytes));
    let hold = rig.hold(&a);
    for block in [first, second] {
        rig.stamp(&a, block.address(), block.len(), 1);
    }
    let (_joined, rest) = (words(&a, 3 * MIB), words(&b, MIB));
    drop(hold);
    rig.sync(&b);
    rig.sync(&a);
    assert!(rest.to_vec().unwrap().iter().all(|&word| word == 0));
}

fn reserved_memory_serves_any_size_on_any_stream_or_thread<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    pool.device(&a).reserve(32 * MIB).unwrap();
    pool.pinned().reserve(32 * MIB).unwrap();
    pool.host().reserve(32 * MIB).unwrap();
    let (calls, before) = (pool.backend().calls().memory(), pool.stats());
    assert_eq!((before.device.cached_bytes, before.device.peak_live_bytes), (32 * MIB, 0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for access in [Access::gpu(&b), Access::Transfer, Access::Cpu] {
                drop(
                    [100, 8 * MIB, 300 * KIB, 20 * MIB]
                        .map(|bytes| take(&pool, access, bytes).unwrap()),
                );
            }
        });
    });
    assert_eq!(pool.backend().calls().memory(), calls);
    assert_eq!(pool.stats().pageable.reserved_bytes, before.pageable.reserved_bytes);
}

fn a_limit_under_one_page_is_usable<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(limited(rig, 10_000).heap_mode(HeapMode::Auto)), rig.stream());
    for access in [Access::Transfer, Access::gpu(&a)] {
        let _both = [take(&pool, access, 4000).unwrap(), take(&pool, access, 4000).unwrap()];
        assert!(take(&pool, access, 4000).is_err());
    }
    rig.audit(&pool);
}

on_every_rig!(
    sixteen_threads_never_exceed_the_limit,
    only_a_request_that_exceeds_the_limit_does_not_wait,
    a_request_waits_for_another_threads_free_but_not_past_its_timeout,
    a_request_waits_for_another_thread_on_the_same_stream,
    a_busy_streams_cache_serves_another_after_a_wait_on_the_gpu,
    other_threads_caches_serve_a_request_under_pressure,
    idle_pages_between_live_blocks_serve_one_large_block,
    pages_move_from_under_queued_work_without_a_wait_on_the_host,
    the_rest_of_a_moved_page_waits_for_the_work_on_it,
    reserved_memory_serves_any_size_on_any_stream_or_thread,
    a_limit_under_one_page_is_usable,
);

#[test]
fn a_full_device_is_pressure_too() {
    for mode in [HeapMode::Pages, HeapMode::Segments] {
        let rig = Simulated { sim: Sim::with_memory(48 * MIB), mode };
        let (pool, rival, a) = (rig.pool(), rig.pool(), rig.stream());
        let access = Access::gpu(&a);
        let _taken = take(&rival, access, 12 * MIB).unwrap();
        let mut blocks: Vec<_> =
            (0..8).map(|_| Some(take(&pool, access, 4 * MIB).unwrap())).collect();
        blocks.iter_mut().step_by(2).for_each(|block| *block = None);

        let Err(Error::OutOfMemory(figures)) = take(&pool, access, 22 * MIB) else {
            panic!("it fits")
        };
        assert!(!figures.at_limit && figures.usage.limit_bytes.is_none());
        assert_balanced(&pool.stats().device);
        take(&pool, access, 20 * MIB).unwrap();
        rig.finish();
    }
}
