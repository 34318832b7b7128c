//! Ways in which other allocators come to hold much more than is live, or fail beside idle memory.

use std::sync::Arc;

use stratapool::prelude::*;
use stratapool::{Call, SimFault, SimStream};

use crate::common::*;
use crate::on_every_rig;

fn take<B: Backend>(pool: &Pool<B>, access: Access, bytes: usize) -> Result<Block<'static>, Error> {
    pool.allocate(Request::new(bytes, access))
}

fn on_sim(mode: HeapMode, memory: usize) -> (Simulated, Arc<SimStream>) {
    let sim = Sim::with_memory(memory);
    (Simulated { sim: sim.clone(), mode }, sim.new_stream())
}

fn a_request_waits_on_the_gpu_for_blocks_that_a_stuck_stream_uses<R: Rig>(rig: &R) {
    const WORDS: usize = 4 * MIB;
    let (pool, a, b) =
        (rig.build(rig.builder().device_limit(65 * MIB + MIB)), rig.stream(), rig.stream());
    let sum = pool.device(&b).zeros::<u32>(1).unwrap();
    let hold = rig.hold(&b);
    for seed in 1..=40 {
        // SAFETY: the word that is read is written first.
        let block = unsafe { pool.device(&a).uninit::<u32>(WORDS) }.unwrap();
        rig.stamp(&a, block.on(&a).address().unwrap(), 1, seed);
        rig.blend(&b, sum.address(), block.read_on(&b).address().unwrap(), 1, 1);
    }
    assert_eq!(pool.backend().calls().count(Call::WaitOnHost), 0);
    drop(hold);
    assert_eq!(sum.to_vec().unwrap(), [(1..=40).sum::<u32>()]);
}

fn slack_bounds_what_a_stuck_stream_keeps_and_the_default_makes_no_stream_wait<R: Rig>(rig: &R) {
    for (builder, blocks, waits) in
        [(rig.builder().slack(1.0), 6, true), (rig.builder(), 20, false)]
    {
        let (pool, a, b) = (rig.build(builder), rig.stream(), rig.stream());
        let (_hold, before) = (rig.hold(&b), pool.backend().calls().count(Call::WaitOnStream));
        let mut last = None;
        for _ in 0..20 {
            let block = take(&pool, Access::gpu(&a), 32 * MIB).unwrap();
            block.record_stream(&b).unwrap();
            last.replace(block);
        }
        assert!(pool.stats().device.peak_reserved_bytes <= blocks * 32 * MIB);
        assert_eq!(pool.backend().calls().count(Call::WaitOnStream) > before, waits);
    }
}

fn blocks_of_any_one_size_fill_a_limit<R: Rig>(rig: &R) {
    const LIMIT: usize = 256 * MIB;
    let streams = [rig.stream(), rig.stream()];
    let builder = rig.builder().heap_mode(HeapMode::Pages).device_limit(LIMIT).pinned_limit(LIMIT);
    for len in [20_000, 150_528, 350 * KIB, 513 * KIB, 1023 * KIB, MIB + 256, 3 * MIB + 256] {
        let pool = rig.build(builder.clone());
        for accesses in [streams.each_ref().map(Access::gpu), [Access::Transfer; 2]] {
            let all: Vec<_> =
                (0..).map_while(|n: usize| take(&pool, accesses[n % 2], len).ok()).collect();
            assert!(all.len() * len >= LIMIT / 100 * 97, "{} blocks of {len} B", all.len());
        }
    }
}

on_every_rig!(
    a_request_waits_on_the_gpu_for_blocks_that_a_stuck_stream_uses,
    slack_bounds_what_a_stuck_stream_keeps_and_the_default_makes_no_stream_wait,
    blocks_of_any_one_size_fill_a_limit,
);

#[test]
fn a_second_pool_gets_what_the_first_has_dropped() {
    for mode in [HeapMode::Pages, HeapMode::Segments] {
        let (rig, a) = on_sim(mode, 8 * GIB);
        let (first, second) = (rig.pool(), rig.pool());
        for access in [Access::gpu(&a), Access::Transfer] {
            drop(Vec::from_iter(std::iter::from_fn(|| take(&first, access, GIB).ok())));
            take(&second, access, 8 * MIB).unwrap();
        }
    }
}

#[test]
fn idle_segments_go_before_the_heap_grows() {
    let (rig, a) = on_sim(HeapMode::Segments, 128 * GIB);
    let (pool, paged) = (rig.pool(), rig.build(Pool::builder()));
    for len in (1..=512).map(|n| n * MIB) {
        drop(pool.device(&a).zeros::<u8>(len).unwrap());
        drop(take(&pool, Access::Transfer, len).unwrap());
        drop(
            paged.pinned().write_combined().allocate(Request::new(len, Access::Transfer)).unwrap(),
        );
    }
    for usage in [pool.stats().device, pool.stats().pinned, paged.stats().pinned] {
        assert!(usage.peak_reserved_bytes <= 1024 * MIB, "{usage:?}");
    }
}

#[test]
fn segments_hold_arrays_of_an_awkward_size_with_little_to_spare() {
    for len in [MIB + MIB / 10, 700 * KIB, 5 * MIB, 9 * MIB] {
        let (rig, a) = on_sim(HeapMode::Segments, 2000 * len / 100 * 115);
        let pool = rig.pool();
        let _all: Vec<_> = (0..2000).map(|_| take(&pool, Access::gpu(&a), len).unwrap()).collect();
    }
}

#[test]
fn a_request_beyond_what_the_device_has_free_takes_nothing() {
    let (rig, a) = on_sim(HeapMode::Pages, 80 * GIB);
    let (_rivals, pool) = (take(&rig.pool(), Access::gpu(&a), 40 * GIB).unwrap(), rig.pool());
    let made = rig.sim.calls().count(Call::CreatePage);
    let error = take(&pool, Access::gpu(&a), 50 * GIB).unwrap_err().to_string();
    assert!(error.contains("the largest request that would fit is 40.0 GiB"), "{error}");
    assert_eq!(
        (pool.stats().device.peak_reserved_bytes, rig.sim.calls().count(Call::CreatePage)),
        (0, made)
    );
    take(&pool, Access::gpu(&a), 40 * GIB).unwrap();
}

#[test]
fn segments_serve_where_the_driver_has_no_addresses() {
    let (rig, a) = on_sim(HeapMode::Auto, GIB);
    let pool = rig.pool();
    rig.sim.intercept(|call| {
        if call == Call::ReserveAddresses { Err(SimFault::OutOfMemory) } else { Ok(()) }
    });
    let staged = pool.pinned().copy_of(&[3_u8; 9]).unwrap();
    let mut buffer = pool.device(&a).zeros(9).unwrap();
    buffer.upload(&staged, &a).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [3; 9]);
    assert!(pool.heaps().unwrap().iter().all(|heap| heap.mode == HeapMode::Segments));
}

#[test]
fn the_error_and_the_report_say_what_is_stranded_and_what_would_fit() {
    let (rig, a) = on_sim(HeapMode::Pages, GIB);
    let pool = rig.build(rig.builder().device_limit(256 * MIB));
    let mut all: Vec<_> =
        std::iter::from_fn(|| take(&pool, Access::gpu(&a), 64 * KIB).ok()).collect();
    all.retain(|block| block.address() % (2 * MIB as u64) == 0);
    let error = take(&pool, Access::gpu(&a), 2 * MIB).unwrap_err().to_string();
    let figures = "248.0 MiB of the cached memory is stranded between live blocks, and the largest request \
                   that would fit is 1.9 MiB (2031616 B)";
    assert!(
        error.contains(figures) && error.contains("free the blocks that lie between"),
        "{error}"
    );
    assert!(pool.report().to_string().contains(figures));
    take(&pool, Access::gpu(&a), 2_031_616).unwrap();
}

#[test]
fn the_gaps_of_a_stream_that_is_not_used_again_serve_others() {
    for (len, limit) in
        [256, 4 * KIB, 100 * KIB].into_iter().flat_map(|len| [(len, 16 * MIB), (len, GIB)])
    {
        let (rig, a) = on_sim(HeapMode::Pages, GIB);
        let (pool, b, count) =
            (rig.build(rig.builder().device_limit(limit)), rig.stream(), 15 * MIB / len);
        let mut kept: Vec<_> =
            (0..count).map(|_| Some(take(&pool, Access::gpu(&a), len).unwrap())).collect();
        kept.iter_mut().step_by(2).for_each(|block| *block = None);
        let _others: Vec<_> =
            (0..count / 2).map(|_| take(&pool, Access::gpu(&b), len).unwrap()).collect();
        assert!(pool.stats().device.reserved_bytes <= 16 * MIB, "{len} B: {}", pool.stats());
    }
}

#[test]
fn small_pinned_blocks_keep_no_large_ones_from_going_back() {
    let (rig, mut random) = (Simulated::start(HeapMode::Pages), fastrand::Rng::with_seed(5));
    let pool = rig.build(rig.builder().pinned_limit(64 * MIB));
    let mut request = || {
        let _temporaries =
            [(); 4].map(|()| take(&pool, Access::Transfer, KIB << random.u32(..14)).unwrap());
        take(&pool, Access::Transfer, 256).unwrap()
    };
    let kept = Vec::from_iter(
        (0..3000).map(|_| std::thread::scope(|s| s.spawn(&mut request).join().unwrap())),
    );
    pool.trim().unwrap();
    assert!(
        pool.stats().pinned.reserved_bytes <= 6 * MIB,
        "{} blocks: {}",
        kept.len(),
        pool.stats()
    );
}

#[test]
fn streams_with_blocks_of_any_size_pack_them_nearly_as_one_would() {
    let (rig, mut random) = (Simulated::start(HeapMode::Pages), fastrand::Rng::with_seed(1));
    let (pool, streams) = (rig.pool(), [(); 8].map(|()| rig.stream()));
    let mut slots = [const { None }; 256];
    for _ in 0..50_000 {
        let (slot, len) = (random.usize(..256), (256.0 * 2_f64.powf(18.0 * random.f64())) as usize);
        slots[slot] = None;
        slots[slot] = Some(take(&pool, Access::gpu(&streams[random.usize(..8)]), len).unwrap());
    }
    let usage = pool.stats().device;
    assert!(usage.peak_reserved_bytes <= usage.peak_live_bytes / 10 * 14, "{usage:?}");
}

#[test]
fn a_worker_that_once_had_a_huge_scope_takes_little_for_a_tiny_one() {
    let pool = HostPool::new();
    let mut workers = [(); 4].map(|()| pool.worker("cpu"));
    for worker in &mut workers {
        // SAFETY: nothing is read.
        worker.scope(|scratch| _ = unsafe { scratch.uninit::<u8>(256 * MIB) }.unwrap());
    }
    fn nest(workers: &mut [CpuWorker]) {
        let [first, rest @ ..] = workers else { return };
        first.scope(|scratch| (scratch.zeros::<u8>(64).unwrap().len(), nest(rest)));
    }
    nest(&mut workers);
    assert!(pool.usage().peak_reserved_bytes <= 260 * MIB, "{:?}", pool.usage());
}
