//! How little the pool reserves beyond what is live. Placement is the same on every backend.

use std::collections::VecDeque;

use stratapool::prelude::*;

use crate::common::*;

#[test]
fn streams_that_take_turns_share_one_working_set() {
    for size in [64 * KIB, 3 * MIB, 48 * MIB] {
        let rig = Simulated::start(HeapMode::Pages);
        let (pool, streams) = (rig.pool(), [(); 8].map(|()| rig.stream()));
        for stream in streams.iter().cycle().take(24) {
            let blocks: Vec<_> = (0..192 * MIB / size)
                .map(|_| pool.device(stream).zeros::<u8>(size).unwrap())
                .collect();
            drop(blocks);
            rig.sync(stream);
        }
        let usage = pool.stats().device;
        assert!(usage.peak_reserved_bytes <= 200 * MIB && usage.page_moves == 0, "{usage:?}");
        assert!(usage.peak_live_bytes.abs_diff(192 * MIB) <= 7 * 4 * MIB, "{usage:?}");
    }
}

#[test]
fn threads_that_take_turns_share_one_working_set() {
    let pool = Simulated::start(HeapMode::Pages).pool();
    for _ in 0..100 {
        let turn = || {
            [Access::Cpu, Access::Transfer]
                .map(|access| pool.allocate(Request::new(32 * MIB, access)).is_ok())
        };
        assert_eq!(std::thread::scope(|scope| scope.spawn(turn).join().unwrap()), [true; 2]);
    }
    let stats = pool.stats();
    assert_eq!(
        [stats.pageable, stats.pinned].map(|usage| usage.peak_reserved_bytes),
        [32 * MIB; 2]
    );
}

#[test]
fn pinned_batches_of_varying_size_reserve_little_more_than_their_peak() {
    for (in_flight, seed) in
        [1, 2, 3, 4, 8, 16].into_iter().flat_map(|depth| (0..4).map(move |seed| (depth, seed)))
    {
        let pool = Simulated::start(HeapMode::Pages).pool();
        let (mut random, mut batches) = (fastrand::Rng::with_seed(seed), VecDeque::new());
        for _ in 0..500 {
            if batches.len() == in_flight {
                batches.pop_front();
            }
            batches.push_back(
                pool.allocate(Request::new(random.usize(MIB / 2..64 * MIB), Access::Transfer))
                    .unwrap(),
            );
        }
        let usage = pool.stats().pinned;
        let peak = usage.peak_live_bytes;
        let most = (peak * 115 / 100 + 2 * MIB).min(peak * 105 / 100 + 64 * MIB);
        assert!(usage.peak_reserved_bytes <= most, "{in_flight} in flight: {usage:?}");
        let moved = usage.page_moves * 2 * MIB as u64;
        assert!(moved < usage.total_requested_bytes / 25, "{in_flight} in flight: {usage:?}");
    }
}

#[test]
fn the_peak_of_one_stream_is_exact() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    let (mut random, mut blocks, mut peak) = (fastrand::Rng::with_seed(3), Vec::new(), 0);
    for _ in 0..2000 {
        blocks.push(pool.allocate(Request::new(random.usize(..3 * MIB), Access::gpu(&a))).unwrap());
        peak = blocks.iter().map(Block::len).sum::<usize>().max(peak);
        blocks.retain(|_| random.u8(..20) != 0);
    }
    assert_eq!(pool.stats().device.peak_live_bytes, peak);
}
