//! Pass-through mode shows each block to the driver, and so to a sanitizer.

use stratapool::Call;
use stratapool::prelude::*;

use crate::again;
use crate::common::*;

fn each_request_is_a_driver_allocation<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.build(rig.builder().pass_through(true)), rig.stream());
    let count = |call| rig.backend().calls().count(call);
    pool.device(&stream).reserve(MIB).unwrap();
    for round in 1..=5 {
        let staged = pool.pinned().copy_of(&stamped(256, round)).unwrap();
        let mut block = pool.device(&stream).zeros::<u32>(256).unwrap();
        block.upload(&staged, &stream).unwrap();
        rig.audit(&pool);
        drop(staged);
        assert_eq!(block.to_vec().unwrap(), stamped(256, round));
        drop(block);
        let calls = [Call::AllocateSegment, Call::FreeSegment, Call::CreatePage].map(count);
        assert_eq!(calls, [2 * u64::from(round), 2 * u64::from(round), 0]);
    }
    let aligned = pool.allocate(Request::new(8, Access::gpu(&stream)).align(MIB)).unwrap();
    assert_eq!(aligned.address() % MIB as u64, 0);
    assert_eq!(pool.locate(aligned.address()), Some(aligned.allocation()));
    rig.stamp(&stream, aligned.address(), 2, 0);
    assert!(pool.heaps().unwrap()[0].reason.contains("pass-through"));
}

fn limits_hold_and_blocks_may_outlive_the_pool<R: Rig>(rig: &R) {
    let pool = rig.build(rig.builder().pass_through(true).device_limit(MIB));
    let stream = rig.stream();
    let all = pool.device(&stream).zeros::<u8>(MIB).unwrap();
    let refused = pool.device(&stream).zeros::<u8>(1);
    assert!(matches!(refused, Err(Error::OutOfMemory(figures)) if figures.at_limit));
    drop(all);
    let last = pool.device(&stream).zeros::<u8>(MIB).unwrap();
    drop(pool);
    drop(last);
    assert_eq!(rig.backend().calls().count(Call::FreeSegment), 2);
}

crate::on_every_rig!(
    each_request_is_a_driver_allocation,
    limits_hold_and_blocks_may_outlive_the_pool
);

/// Writes just past a block of 1,000 B.
fn overrun<R: Rig>(rig: &R, pool: &Pool<R::Backend>) {
    let stream = rig.stream();
    let block = pool.device(&stream).zeros::<u8>(1000).unwrap();
    rig.stamp(&stream, block.address() + 1000, 1, 0);
}

#[test]
fn the_simulator_sees_an_overrun_that_a_pool_hides() {
    for pass_through in [false, true] {
        let rig = Simulated::start(HeapMode::Auto);
        overrun(&rig, &rig.build(rig.builder().pass_through(pass_through)));
        rig.sync_all();
        assert_eq!(rig.sim.misuses().len(), usize::from(pass_through));
    }
}

#[test]
#[ignore = "needs a GPU and compute-sanitizer"]
fn compute_sanitizer_sees_an_overrun_that_a_pool_hides() {
    let Some(mut child) = again(&["compute-sanitizer", "--report-api-errors", "no"]) else {
        let rig = Gpu::new();
        return overrun(&rig, &rig.pool());
    };
    let mut run = |switch| {
        let output = child.env("STRATAPOOL_PASS_THROUGH", switch).output().unwrap();
        String::from_utf8_lossy(&output.stdout).into_owned()
    };
    let (pooled, passed) = (run("0"), run("1"));
    println!("{passed}");
    assert!(pooled.contains("ERROR SUMMARY: 0 errors"), "{pooled}");
    assert!(passed.contains("Invalid __global__ write"));
    assert!(passed.replace(',', "").contains("of size 1000 bytes"));
}
