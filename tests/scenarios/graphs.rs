//! A graph keeps its memory, and the pool never breaks a capture.

use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;

const WORDS: usize = KIB;

/// Fills a hundred new blocks, runs `meanwhile`, and sees that they are as they were.
fn churn_survives<R: Rig>(
    rig: &R,
    pool: &Pool<R::Backend>,
    stream: &Stream<R>,
    meanwhile: impl FnOnce(),
) {
    let blocks: Vec<_> =
        (0..100).map(|seed| pool.device(stream).copy_of(&stamped(WORDS, seed)).unwrap()).collect();
    meanwhile();
    for (seed, block) in (0..).zip(&blocks) {
        assert_eq!(block.to_vec().unwrap(), stamped(WORDS, seed));
    }
    rig.sync(stream);
}

fn returns_everything<R: Rig>(rig: &R, pool: &Pool<R::Backend>) {
    rig.sync_all();
    eventually("the graph's memory returns", || {
        pool.trim().is_ok() && pool.stats().device.reserved_bytes == 0
    });
    assert_eq!(pool.stats().pinned.reserved_bytes, 0);
}

fn a_graph_keeps_what_was_allocated_in_its_capture<R: Rig>(rig: &R) {
    let lender = rig.stream();
    for a in [rig.stream(), rig.borrow(&lender), rig.per_thread_stream()] {
        let pool = rig.pool();
        let sum = pool.device(&a).zeros::<u32>(WORDS).unwrap();
        rig.begin_capture(&a);
        let mut addresses = Vec::new();
        for seed in [10, 20] {
            let term = pool.device(&a).zeros::<u32>(WORDS).unwrap();
            rig.stamp(&a, term.address(), WORDS, seed);
            rig.blend(&a, sum.on(&a).address().unwrap(), term.address(), WORDS, 1);
            addresses.push(term.address());
        }
        let graph = rig.end_capture(&a);
        assert_eq!(addresses[0], addresses[1], "a capture reuses its own blocks");

        pool.trim().unwrap();
        assert!(pool.stats().device.pending_bytes >= 4 * WORDS);
        churn_survives(rig, &pool, &a, || (0..2).for_each(|_| rig.replay(&graph)));
        assert_eq!(
            sum.to_vec().unwrap(),
            (0..WORDS as u32).map(|i| 60 + 4 * i).collect::<Vec<_>>()
        );
        rig.audit(&pool);
        drop((graph, sum));
        returns_everything(rig, &pool);
    }
}

fn a_graph_keeps_older_buffers_that_it_uses<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let old = pool.device(&a).copy_of(&stamped(WORDS, 500)).unwrap();
    let pinned = pool.pinned().copy_of(&stamped(WORDS, 700)).unwrap();
    let mut both = pool.device(&a).zeros::<u32>(2 * WORDS).unwrap();
    rig.begin_capture(&a);
    both.slice_mut(..WORDS).copy_from(&old, &a).unwrap();
    both.slice_mut(WORDS..).upload(&pinned, &a).unwrap();
    assert!(matches!(both.to_vec(), Err(Error::Unsupported(_))));
    drop(old);
    let graph = rig.end_capture(&a);
    drop(pinned);

    let _next = pool.pinned().zeros::<u32>(WORDS).unwrap();
    churn_survives(rig, &pool, &a, || rig.replay(&graph));
    assert_eq!(both.to_vec().unwrap(), [stamped(WORDS, 500), stamped(WORDS, 700)].concat());
    drop((graph, both, _next));
    returns_everything(rig, &pool);
}

fn the_streams_of_one_capture_are_ordered<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let mut result = pool.device(&a).zeros::<u32>(WORDS).unwrap();
    rig.begin_capture(&a);
    rig.join(&b, &a);
    drop(pool.device(&a).zeros::<u32>(WORDS).unwrap());
    // SAFETY: it is written before it is read.
    let middle = unsafe { pool.device(&a).uninit::<u32>(WORDS) }.unwrap();
    rig.stamp(&b, middle.on(&b).address().unwrap(), WORDS, 3);
    result.copy_from(&middle, &a).unwrap();
    let address = middle.address();
    drop(middle);
    assert_ne!(pool.device(&a).zeros::<u32>(WORDS).unwrap().address(), address);
    rig.join(&a, &b);
    let graph = rig.end_capture(&a);

    rig.replay(&graph);
    assert_eq!(result.to_vec().unwrap(), stamped(WORDS, 3));
    drop((graph, result));
    returns_everything(rig, &pool);
}

fn nothing_that_the_pool_does_breaks_a_capture<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let result = pool.device(&a).zeros::<u32>(WORDS).unwrap();
    let older = [&a, &b].map(|home| pool.device(home).zeros::<u32>(4 * MIB).unwrap());
    older.iter().for_each(|buffer| rig.stamp(&a, buffer.on(&a).address().unwrap(), WORDS, 0));

    rig.begin_capture(&a);
    rig.stamp(&a, result.on(&a).address().unwrap(), WORDS, 8);
    drop(older);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut grown = pool.device(&b).zeros::<u8>(64 * MIB).unwrap();
            let mut pinned = pool.pinned().zeros(64 * MIB).unwrap();
            grown.upload(&pinned, &b).unwrap();
            pinned.write().unwrap().fill(1);
            drop((grown, pinned));
            pool.stats();
            pool.trim().unwrap();
        });
    });
    let graph = rig.end_capture(&a);
    rig.replay(&graph);
    assert_eq!(result.to_vec().unwrap(), stamped(WORDS, 8));
    drop((graph, result));
    returns_everything(rig, &pool);
}

fn captures_that_begin_at_any_moment_survive<R: Rig>(rig: &R) {
    let pool = rig.build(Pool::builder().device_limit(64 * MIB));
    let (a, b) = (rig.stream(), rig.stream());
    std::thread::scope(|scope| {
        let capturer = scope.spawn(|| {
            for _ in 0..300 {
                drop(pool.device(&a).zeros::<u8>(8 * MIB).unwrap());
                rig.begin_capture(&a);
                std::thread::yield_now();
                drop(rig.end_capture(&a));
            }
        });
        while !capturer.is_finished() {
            drop(pool.device(&b).zeros::<u8>(8 * MIB).unwrap());
            pool.trim().unwrap();
        }
    });
    returns_everything(rig, &pool);
}

fn under_pressure_a_capture_takes_its_own_streams_cache<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(rig.builder().device_limit(8 * MIB)), rig.stream());
    drop(pool.device(&a).zeros::<u8>(8 * MIB).unwrap());
    rig.begin_capture(&a);
    drop(pool.device(&a).zeros::<u8>(8 * MIB).unwrap());
    let graph = rig.end_capture(&a);
    assert!(matches!(pool.device(&a).zeros::<u8>(1), Err(Error::OutOfMemory(_))));
    drop(graph);
    returns_everything(rig, &pool);
}

fn a_use_that_a_capture_keeps_from_being_ordered_is_refused<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let (written, mut pinned) =
        (pool.device(&a).zeros::<u32>(WORDS).unwrap(), pool.pinned().zeros(WORDS).unwrap());
    rig.stamp(&a, written.on(&a).address().unwrap(), WORDS, 1);
    rig.begin_capture(&a);
    assert!(written.download(&mut pinned, &b).unwrap_err().to_string().contains("capture"));
    drop(rig.end_capture(&a));
    written.download(&mut pinned, &b).unwrap();
    assert_eq!(*pinned.read().unwrap(), stamped(WORDS, 1));
}

fn pages_that_a_capture_freed_on_its_stream_never_move<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(Pool::builder().device_limit(6 * MIB)), rig.stream());
    rig.begin_capture(&a);
    let take = |bytes| pool.allocate(Request::new(bytes, Access::gpu(&a)));
    let [first, _wall, last] = [2 * MIB; 3].map(|bytes| take(bytes).unwrap());
    rig.stamp(&a, first.address(), WORDS, 1);
    [first, last].into_iter().for_each(|block| block.free_on(&a).unwrap());
    assert!(matches!(take(4 * MIB), Err(Error::OutOfMemory(_))));
    rig.replay(&rig.end_capture(&a));
}

on_every_rig!(
    a_use_that_a_capture_keeps_from_being_ordered_is_refused,
    pages_that_a_capture_freed_on_its_stream_never_move,
    a_graph_keeps_what_was_allocated_in_its_capture,
    a_graph_keeps_older_buffers_that_it_uses,
    the_streams_of_one_capture_are_ordered,
    nothing_that_the_pool_does_breaks_a_capture,
    captures_that_begin_at_any_moment_survive,
    under_pressure_a_capture_takes_its_own_streams_cache,
);

#[test]
fn work_on_a_stream_that_a_capture_blocks_is_still_waited_for() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, legacy, blocking) = (rig.pool(), rig.default_stream(), rig.per_thread_stream());
    let block = pool.device(&rig.stream()).zeros::<u32>(WORDS).unwrap();
    rig.stamp(&legacy, block.address(), WORDS, 1);
    rig.begin_capture(&blocking);
    block.record_stream(&legacy).unwrap();
    drop(block);
    drop(rig.end_capture(&blocking));
    assert_eq!(pool.stats().device.pending_bytes, 4 * WORDS);
    rig.sync(&legacy);
    assert_eq!(pool.stats().device.pending_bytes, 0);
    rig.finish();
}

#[test]
fn a_fence_that_a_capture_overtakes_is_never_queried() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    drop(pool.allocate(Request::new(8 * MIB, Access::gpu(&a))).unwrap());
    let overtaker = a.clone();
    rig.sim.intercept(move |call| {
        if call == stratapool::Call::RecordEvent {
            overtaker.begin_capture().unwrap();
        }
        Ok(())
    });
    assert_eq!(pool.trim(), Ok(0));
    rig.sim.intercept(|_| Ok(()));
    a.end_capture().unwrap();
    assert_eq!(pool.trim(), Ok(8 * MIB));
    rig.finish();
}
