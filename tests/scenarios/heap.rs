//! The heap's dealings with the driver: the size of its pages, its addresses, and failures half-way.

use std::sync::atomic::{AtomicU64, Ordering};

use stratapool::prelude::*;
use stratapool::{Call, SimFault};

use crate::common::*;

fn take(pool: &Pool<Sim>, access: Access, bytes: usize) -> Result<Block<'static>, Error> {
    pool.allocate(Request::new(bytes, access))
}

/// Fails the calls of one kind whose numbers, counted from now, are `failing`.
fn fail(sim: &Sim, kind: Call, failing: std::ops::Range<u64>, fault: SimFault) {
    let seen = AtomicU64::new(0);
    sim.intercept(move |call| {
        let fails = call == kind && failing.contains(&seen.fetch_add(1, Ordering::Relaxed));
        if fails { Err(fault) } else { Ok(()) }
    });
}

#[test]
fn pages_are_2_mib_except_on_a_large_device_with_no_limit() {
    let limits = [2 * MIB, 8 * MIB, GIB, 8 * GIB, 128 * GIB, usize::MAX];
    let limited = limits.map(|limit| (128 * GIB, Some(limit), 2 * MIB));
    let unlimited =
        [(8 * GIB - 1, None, 2 * MIB), (8 * GIB, None, 8 * MIB), (128 * GIB, None, 8 * MIB)];
    for (memory, limit, device_page) in limited.into_iter().chain(unlimited) {
        let sim = Sim::with_memory(memory);
        let mut builder = Pool::builder();
        if let Some(limit) = limit {
            builder = builder.device_limit(limit).pinned_limit(limit);
        }
        let (pool, a) = (builder.build(sim.clone()).unwrap(), sim.new_stream());
        let blocks = [Access::gpu(&a), Access::Transfer].map(|kind| take(&pool, kind, 1).unwrap());

        let (pages, case) = ([device_page, 2 * MIB], format!("{memory} bytes, limit {limit:?}"));
        assert_eq!(blocks.map(|block| sim.held_bytes(block.residency())), pages, "{case}");
        assert_eq!(sim.calls().count(Call::CreatePage), 2, "{case}");
        let reported = Vec::from_iter(pool.heaps().unwrap().iter().map(|heap| heap.page_bytes));
        assert_eq!(reported, pages, "{case}");
    }
}

#[test]
fn a_limit_is_paged_from_one_page_up() {
    for (limit, mode) in [(2 * MIB - 1, HeapMode::Segments), (2 * MIB, HeapMode::Pages)] {
        let pool = Pool::builder().device_limit(limit).build(Sim::new()).unwrap();
        assert_eq!(pool.heaps().unwrap()[0].mode, mode);
    }
}

#[test]
fn a_refusal_blames_the_limit_only_if_the_device_has_room() {
    for (limit, rivals_bytes, at_limit) in [(16, 0, true), (16, 24, false), (64, 0, false)] {
        let rig = Simulated { sim: Sim::with_memory(32 * MIB), mode: HeapMode::Pages };
        let (pool, a) = (rig.build(rig.builder().device_limit(limit * MIB)), rig.stream());
        let _rivals = take(&rig.pool(), Access::gpu(&a), rivals_bytes * MIB).unwrap();
        let mut held = Vec::new();
        let figures = loop {
            match take(&pool, Access::gpu(&a), 4 * MIB) {
                Ok(block) => held.push(block),
                Err(Error::OutOfMemory(figures)) => break figures,
                Err(error) => panic!("{error}"),
            }
        };
        assert_eq!((held.len() * 4, figures.at_limit), (limit.min(32 - rivals_bytes), at_limit));
    }
}

#[test]
fn a_paged_heap_with_no_timeout_refuses_without_a_wait() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.build(rig.builder().pinned_limit(4 * MIB)), rig.stream());
    let _hold = rig.hold(&a);
    take(&pool, Access::Transfer, 4 * MIB).unwrap().free_on(&a).unwrap();
    assert!(matches!(take(&pool, Access::Transfer, MIB), Err(Error::OutOfMemory(_))));
    assert_eq!(pool.report().pinned.limit_waits, 0);
}

#[test]
fn a_heap_that_is_refused_addresses_asks_for_an_eighth_as_many() {
    // From `Sim`'s 256 GiB down to the least that will do is six requests. After those, segments serve.
    for (refusals, fault, requests, is_served) in [
        (2, SimFault::OutOfMemory, 3, true),
        (5, SimFault::OutOfMemory, 6, true),
        (6, SimFault::OutOfMemory, 6, true),
        (1, SimFault::InvalidValue, 1, false),
    ] {
        let rig = Simulated::start(HeapMode::Pages);
        let (pool, a) = (rig.pool(), rig.stream());
        fail(&rig.sim, Call::ReserveAddresses, 0..refusals, fault);
        assert_eq!(take(&pool, Access::gpu(&a), 8 * MIB).is_ok(), is_served);
        assert_eq!(rig.sim.calls().count(Call::ReserveAddresses), requests);
        take(&pool, Access::gpu(&a), 24 * MIB).unwrap();
        rig.audit(&pool);
        rig.finish();
    }
}

#[test]
fn a_trim_that_fails_half_way_keeps_just_the_pages_that_are_still_mapped() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.build(rig.builder().device_limit(10 * MIB)), rig.stream());
    let start = take(&pool, Access::gpu(&a), 10 * MIB).unwrap().address();
    fail(&rig.sim, Call::UnmapPage, 2..3, SimFault::InvalidValue);
    assert!(pool.trim().is_err());
    let usage = pool.stats().device;
    assert_eq!((usage.cached_bytes, usage.reserved_bytes), (6 * MIB, 6 * MIB));

    let rest = pool.device(&a).zeros::<u8>(6 * MIB).unwrap();
    assert_eq!(rest.address(), start + 4 * MIB as u64);
    drop(rest);
    rig.sync(&a);
    assert_eq!(pool.trim(), Ok(6 * MIB));
    rig.finish();
}

#[test]
fn a_large_block_leaves_small_ones_the_rest_of_their_page_until_there_is_pressure() {
    for mode in [HeapMode::Pages, HeapMode::Segments] {
        for (memory, reserved) in [(128 * GIB, 16 * MIB), (2 * MIB, 2 * MIB)] {
            let rig = Simulated { sim: Sim::with_memory(memory), mode };
            let (pool, a) = (rig.pool(), rig.stream());
            let _both = [KIB, MIB].map(|bytes| take(&pool, Access::gpu(&a), bytes).unwrap());
            assert_eq!(pool.stats().device.reserved_bytes, reserved);
        }
    }
}

#[test]
fn large_blocks_take_over_the_pages_of_another_streams_small_ones() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    drop([512 * KIB; 128].map(|bytes| take(&pool, Access::gpu(&a), bytes).unwrap()));
    rig.sync(&a);
    let _large = take(&pool, Access::gpu(&b), 48 * MIB).unwrap();
    assert_eq!(pool.stats().device.reserved_bytes, 64 * MIB);
}

#[test]
fn a_small_block_does_not_lodge_between_large_ones() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    let [first, _small, second] =
        [3 * MIB, KIB, 3 * MIB].map(|bytes| take(&pool, Access::gpu(&a), bytes).unwrap());
    assert_eq!(second.address(), first.address() + 3 * MIB as u64);
}

#[test]
fn a_trim_keeps_one_huge_reserve_after_pressure_has_taken_another() {
    let rig = Simulated::start(HeapMode::Pages);
    let pool = rig.build(rig.builder().pinned_limit(16 * MIB));
    [8 * MIB, 4 * MIB].into_iter().for_each(|bytes| pool.pinned().reserve_huge(bytes).unwrap());
    let in_the_first = take(&pool, Access::Transfer, 8 * MIB).unwrap();
    drop((take(&pool, Access::Transfer, 8 * MIB).unwrap(), in_the_first));
    assert_eq!(rig.sim.calls().count(Call::FreeSegment), 1);
    assert_eq!(pool.trim(), Ok(8 * MIB));
    assert_eq!(pool.stats().pinned.cached_bytes, 8 * MIB);
}

#[test]
fn a_block_from_stock_starts_in_the_free_range_below_it() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    let take = |bytes| take(&pool, Access::gpu(&a), bytes).unwrap();
    let first = take(3 * MIB);
    drop(take(MIB));
    assert_eq!(take(2 * MIB).address(), first.address() + 3 * MIB as u64);
}
