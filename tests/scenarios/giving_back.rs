//! Trims to a size, limits that change, peaks that start again, and memory that goes back by itself.

use std::time::{Duration, Instant};

use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;

fn take<B: Backend>(pool: &Pool<B>, access: Access, bytes: usize) -> Block<'static> {
    pool.allocate(Request::new(bytes, access)).unwrap()
}

fn a_trim_to_the_usual_size_keeps_the_usual_request_warm<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    pool.device(&a).reserve(512 * MIB).unwrap();
    pool.pinned().reserve(16 * MIB).unwrap();
    drop([take(&pool, Access::gpu(&a), 8 * GIB), take(&pool, Access::Transfer, 64 * MIB)]);
    assert!(pool.device(&a).trim_to(512 * MIB).unwrap() >= 7 * GIB);
    assert!(pool.pinned().trim_to(16 * MIB).unwrap() >= 48 * MIB);
    let (stats, calls) = (pool.stats(), pool.backend().calls().memory());
    assert_eq!([stats.device.reserved_bytes, stats.pinned.reserved_bytes], [512 * MIB, 16 * MIB]);
    drop([take(&pool, Access::gpu(&a), 512 * MIB), take(&pool, Access::Transfer, 16 * MIB)]);
    assert_eq!((pool.device(&a).trim_to(GIB), pool.backend().calls().memory()), (Ok(0), calls));
}

fn a_limit_can_fall_as_far_as_live_blocks_allow_and_rise_again<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    type Kind<B> =
        (fn(&Pool<B>, usize) -> Result<(), Error>, fn(stratapool::Stats) -> stratapool::Usage);
    let kinds: [Kind<R::Backend>; 2] =
        [(Pool::set_device_limit, |all| all.device), (Pool::set_pinned_limit, |all| all.pinned)];
    for (access, (set, usage)) in [Access::gpu(&a), Access::Transfer].into_iter().zip(kinds) {
        let (_live, _) = (take(&pool, access, 32 * MIB), take(&pool, access, 64 * MIB));
        let error = set(&pool, 16 * MIB).unwrap_err().to_string();
        assert!(error.contains("cannot be 16.0 MiB: 32.0 MiB is live"), "{error}");
        assert_eq!(usage(pool.stats()).limit_bytes, None);

        set(&pool, 48 * MIB).unwrap();
        assert!(usage(pool.stats()).reserved_bytes <= 48 * MIB);
        drop(take(&pool, access, 16 * MIB));
        assert!(pool.allocate(Request::new(18 * MIB, access)).is_err());
        set(&pool, usize::MAX).unwrap();
        drop(take(&pool, access, 64 * MIB));
        assert_eq!(usage(pool.stats()).limit_bytes, None);
    }
}

fn peaks_start_again_from_what_is_there<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let accesses = [Access::gpu(&a), Access::Transfer, Access::Cpu];
    let _live = accesses.map(|access| (take(&pool, access, 1000), take(&pool, access, 64 * MIB)).0);
    pool.trim().unwrap();
    pool.reset_peaks();
    drop(accesses.map(|access| take(&pool, access, 500)));
    let stats = pool.stats();
    for usage in [stats.device, stats.pinned, stats.pageable] {
        assert_eq!(
            (usage.peak_live_bytes, usage.peak_reserved_bytes),
            (1500, usage.reserved_bytes)
        );
    }
}

fn idle_memory_goes_back_by_itself_and_what_is_in_use_stays<R: Rig>(rig: &R) {
    const IDLE: Duration = Duration::from_millis(100);
    let builder = rig.builder().heap_mode(HeapMode::Pages).release_after(IDLE);
    let (pool, a) = (rig.build(builder), rig.stream());
    let accesses = [Access::gpu(&a), Access::Transfer, Access::Cpu];
    let reserved = || {
        let stats = pool.stats();
        [stats.device, stats.pinned, stats.pageable].map(|usage| usage.reserved_bytes)
    };
    let outliers = accesses.map(|access| take(&pool, access, 128 * MIB));
    let freed_at = Instant::now();
    drop(outliers);
    // A loop that goes on using the start of that memory.
    eventually("the rest goes back", || {
        drop(accesses.map(|access| take(&pool, access, 16 * MIB)));
        let now = reserved();
        assert!(now == [128 * MIB; 3] || freed_at.elapsed() >= IDLE, "{now:?}");
        now.iter().all(|bytes| (16 * MIB..=32 * MIB).contains(bytes))
    });
    eventually("all goes back", || reserved() == [0; 3]);
}

on_every_rig!(
    a_trim_to_the_usual_size_keeps_the_usual_request_warm,
    a_limit_can_fall_as_far_as_live_blocks_allow_and_rise_again,
    peaks_start_again_from_what_is_there,
    idle_memory_goes_back_by_itself_and_what_is_in_use_stays,
);

#[test]
fn a_slack_that_is_no_share_is_refused() {
    for slack in [-0.1, f64::NAN] {
        assert!(matches!(Pool::builder().slack(slack).build(Sim::new()), Err(Error::Config(_))));
    }
}
