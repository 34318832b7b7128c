//! Named parts of a pool, and the graphs that share scratch in one.

use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;

fn graphs_in_one_partition_share_their_scratch<R: Rig>(rig: &R) {
    let (pool, streams) =
        (rig.build(rig.builder().heap_mode(HeapMode::Pages)), [rig.stream(), rig.stream()]);
    let part = pool.partition("decode");
    let results = pool.device(&streams[0]).zeros::<u32>(11).unwrap();
    rig.sync_all();
    let capture = |n: usize| {
        let stream = &streams[n % 2];
        let _entered = part.enter(stream);
        rig.begin_capture(stream);
        for len in [KIB, (n * 7 % 11 + 1) * 4 * MIB] {
            // SAFETY: the word that is read is written first.
            let scratch = unsafe { pool.device(stream).uninit::<u32>(len) }.unwrap();
            rig.stamp(stream, scratch.address(), 1, n as u32);
            rig.blend(stream, results.address() + 4 * n as u64, scratch.address(), 1, 1);
        }
        rig.end_capture(stream)
    };
    let mut graphs: Vec<_> = (0..11).map(capture).collect();
    assert!(part.usage().peak_reserved_bytes <= 11 * 16 * MIB + 8 * MIB, "{:?}", part.usage());

    // The first graph alone still holds its scratch.
    graphs.iter().rev().for_each(|graph| (rig.replay(graph), rig.sync_all()).0);
    graphs.truncate(1);
    pool.trim().unwrap();
    rig.replay(&graphs[0]);
    rig.sync_all();
    assert_eq!(results.to_vec().unwrap(), Vec::from_iter((0..11).map(|n| 2 * n)));
    drop(graphs);
    eventually("all goes back", || pool.trim().is_ok() && part.usage().reserved_bytes == 0);
}

fn a_later_capture_moves_no_page_from_under_an_earlier_graph<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let part = pool.partition("graphs");
    let zeros = |bytes| part.device(&a).zeros::<u8>(bytes).unwrap();
    rig.begin_capture(&a);
    let (_, _output) = (zeros(64 * MIB), zeros(2 * MIB));
    let first = rig.end_capture(&a);
    rig.begin_capture(&a);
    drop(zeros(128 * MIB));
    let _second = rig.end_capture(&a);
    rig.replay(&first);
    assert_eq!(pool.stats().device.page_moves, 0);
}

fn a_partition_has_pages_and_figures_of_its_own_under_the_pools_limit<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(rig.builder().device_limit(8 * MIB)), rig.stream());
    let part = pool.partition("cache");
    let outside = pool.device(&a).zeros::<u8>(100).unwrap();
    let inside = pool.partition(String::from("cache")).device(&a).zeros::<u8>(300).unwrap();
    assert!(outside.address().abs_diff(inside.address()) >= 2 * MIB as u64);
    let usage = part.usage();
    assert_balanced(&usage);
    assert_eq!(
        (usage.live_bytes, usage.peak_live_bytes, usage.reserved_bytes),
        (300, 300, 2 * MIB)
    );
    assert_eq!(
        (pool.stats().device.live_bytes, pool.locate(inside.address())),
        (400, Some(inside.allocation()))
    );

    // Idle memory passes either way.
    for _ in 0..2 {
        drop(part.device(&a).zeros::<u8>(4 * MIB).unwrap());
        drop(pool.device(&a).zeros::<u8>(4 * MIB).unwrap());
    }
    assert!(part.device(&a).zeros::<u8>(6 * MIB).is_err());
    rig.audit(&pool);
}

fn a_guard_covers_its_stream_until_it_drops_and_the_newest_counts<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let parts = ["outer", "inner"].map(|name| pool.partition(name));
    let take = |stream, len| pool.device(stream).zeros::<u8>(len).unwrap();
    drop(take(&a, 1));
    let (outer, inner) = (parts[0].enter(&a), parts[1].enter(&a));
    let mut held = vec![take(&a, 1), take(&b, 10)];
    drop(inner);
    held.push(take(&a, 100));
    drop(outer);
    held.push(take(&a, 1000));
    assert_eq!(parts.map(|part| part.usage().live_bytes), [100, 1]);
}

on_every_rig!(
    graphs_in_one_partition_share_their_scratch,
    a_later_capture_moves_no_page_from_under_an_earlier_graph,
    a_partition_has_pages_and_figures_of_its_own_under_the_pools_limit,
    a_guard_covers_its_stream_until_it_drops_and_the_newest_counts,
);
