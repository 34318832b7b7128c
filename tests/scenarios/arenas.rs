//! Scratch: when it is freed, what an arena keeps, and what it costs.

use std::panic::{AssertUnwindSafe, catch_unwind};

use stratapool::prelude::*;
use stratapool::{CpuScope, Owner};

use crate::common::*;
use crate::on_every_rig;

/// Scratch of mixed sizes, each piece filled and checked.
fn task(scope: &CpuScope, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let pieces: Vec<&mut [u8]> = (0..40)
        .map(|n| scope.copy_of(&vec![n; 1 + random.usize(..1 << (n % 19))]).unwrap())
        .collect();
    assert!((0..).zip(&pieces).all(|(n, piece)| piece.iter().all(|&byte| byte == n)));
}

#[test]
fn a_cpu_arena_settles_at_its_high_water_mark() {
    let pool = HostPool::new();
    let mut worker = pool.worker("cpu");
    worker.scope(|_| ());
    assert_eq!(pool.usage().reserved_bytes, 0);
    (0..20).for_each(|seed| worker.scope(|scope| task(scope, seed)));
    worker.scope(|scope| task(scope, 0));

    let settled = pool.usage();
    let chunk =
        worker.scope(|scope| pool.locate(scope.zeros::<u8>(1).unwrap().as_ptr() as u64).unwrap());
    assert_eq!(chunk.owner, Owner::Worker("cpu".into()));
    assert!(
        (settled.peak_live_bytes..settled.peak_live_bytes + 64 * KIB)
            .contains(&chunk.reserved_bytes)
    );
    for seed in 0..20 {
        worker.scope(|scope| {
            task(scope, seed);
            assert_eq!(
                pool.locate(scope.zeros::<u8>(1).unwrap().as_ptr() as u64).as_ref(),
                Some(&chunk)
            );
            assert_balanced(&pool.usage());
        });
    }
    assert_eq!((pool.usage().reserved_bytes, pool.usage().live_bytes), (settled.reserved_bytes, 0));
}

#[test]
fn trim_empties_an_idle_arena_and_leaves_a_busy_one() {
    let pool = HostPool::new();
    let mut worker = pool.worker("cpu");
    worker.scope(|scope| {
        let kept = scope.copy_of(&[5_u8; 1000]).unwrap();
        assert_eq!(pool.trim(), Ok(0));
        assert_eq!(*kept, [5; 1000]);
    });
    assert_eq!(pool.trim(), Ok(2 * MIB));
    worker.scope(|scope| task(scope, 1));
    drop(worker);
    assert_eq!(pool.usage().cached_bytes, pool.usage().reserved_bytes);
}

#[test]
fn an_inner_scope_frees_only_its_own_scratch() {
    let pool = HostPool::new();
    pool.worker("cpu").scope(|outer| {
        let kept = outer.copy_of(&[1_u64; 100]).unwrap();
        for seed in 0..10 {
            outer.scope(|inner| {
                task(inner, seed);
                inner.scope(|innermost| task(innermost, seed + 1));
            });
            assert_eq!(pool.usage().live_bytes, 800);
        }
        task(outer, 3);
        assert_eq!(*kept, [1; 100]);
    });
    assert_balanced(&pool.usage());
}

#[test]
fn a_panic_ends_a_scope() {
    let sim = Sim::new();
    let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim).unwrap());
    let (mut cpu, mut gpu) = (pool.cpu_worker("cpu"), pool.gpu_worker("gpu", &stream));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        cpu.scope(|host| {
            gpu.scope(|scratch| {
                std::mem::forget((
                    host.zeros::<u8>(MIB),
                    scratch.device().zeros::<u8>(9),
                    scratch.staging().zeros::<u8>(9),
                ));
                std::panic::resume_unwind(Box::new(()));
            })
        })
    }));
    assert!(outcome.is_err());
    let stats = pool.stats();
    assert_eq!([stats.pageable, stats.pinned, stats.device].map(|usage| usage.live_bytes), [0; 3]);
    assert_eq!(
        [stats.pageable, stats.pinned, stats.device].map(|usage| usage.peak_live_bytes),
        [MIB, 9, 9]
    );
    cpu.scope(|scope| task(scope, 0));
}

#[test]
fn cpu_scratch_refuses_what_cannot_be() {
    HostPool::new().worker("cpu").scope(|scope| {
        assert!(matches!(scope.zeros::<u64>(usize::MAX / 4), Err(Error::LengthOverflow { .. })));
        assert!(matches!(scope.zeros::<u8>(1 << 50), Err(Error::OutOfMemory(_))));
        assert_eq!(scope.zeros::<()>(usize::MAX).unwrap().len(), usize::MAX);
        assert!(
            scope.zeros::<u8>(1).is_ok() && scope.zeros::<u128>(0).unwrap().as_ptr().is_aligned()
        );
    });
}

#[test]
fn the_peak_counts_workers_that_overlap() {
    let pool = HostPool::new();
    let (mut first, mut second) = (pool.worker("first"), pool.worker("second"));
    first.scope(|outer| {
        (0..1000).for_each(|_| _ = outer.zeros::<u8>(20_000).unwrap());
        second.scope(|inner| _ = inner.zeros::<u8>(30_000_000).unwrap());
    });
    assert!((50_000_000 - 4 * MIB..=50_000_000).contains(&pool.usage().peak_live_bytes));
}

fn forgotten_scratch_is_still_protected_and_freed<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let mut worker = pool.gpu_worker("gpu", &a);
    let mut seen = pool.device(&b).zeros::<u32>(2 * KIB).unwrap();
    let hold = rig.hold(&b);
    worker.scope(|scratch| {
        let staged = scratch.staging().copy_of(&stamped(KIB, 1)).unwrap();
        let on_device = scratch.device().copy_of(&stamped(KIB, 2)).unwrap();
        let (mut front, mut back) = seen.split_at_mut(KIB);
        front.upload(&staged, &b).unwrap();
        back.copy_from(&on_device, &b).unwrap();
        std::mem::forget((staged, on_device));
    });
    assert_eq!((pool.stats().pinned.live_bytes, pool.stats().pinned.pending_bytes), (0, 4 * KIB));
    worker.scope(|scratch| {
        scratch.staging().zeros::<u32>(KIB).unwrap();
        scratch.scope(|inner| drop(inner.device().zeros::<u32>(KIB).unwrap()));
    });
    rig.sync(&a);
    drop(hold);
    assert_eq!(seen.to_vec().unwrap(), [stamped(KIB, 1), stamped(KIB, 2)].concat());
}

fn a_device_scope_rewinds_in_stream_order<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let (mut worker, sum) =
        (pool.gpu_worker("gpu", &a), pool.device(&a).zeros::<u32>(MIB).unwrap());
    let hold = rig.hold(&a);
    for seed in 0..20 {
        worker.scope(|scratch| {
            let term = scratch.device().zeros::<u32>(MIB).unwrap();
            rig.stamp(&a, term.address(), MIB, seed);
            rig.blend(&a, sum.address(), term.address(), 4, 1);
        });
    }
    assert_eq!(pool.stats().device.peak_reserved_bytes, 8 * MIB);
    drop(hold);
    assert_eq!(sum.slice(..4).to_vec().unwrap(), [190, 210, 230, 250]);
}

#[test]
fn inner_scopes_of_workers_that_are_gone_add_nothing_to_the_peak() {
    let pool = HostPool::new();
    for _ in 0..20 {
        let mut worker = pool.worker("cpu");
        // The last round is warm, so only its inner scope leaves the fast path.
        for _ in 0..4 {
            worker.scope(|outer| {
                outer.zeros::<u8>(60_000).unwrap();
                outer.scope(|_| ());
            });
        }
    }
    assert_eq!(pool.usage().peak_live_bytes, 60_000);
}

on_every_rig!(
    forgotten_scratch_is_still_protected_and_freed,
    a_device_scope_rewinds_in_stream_order
);
