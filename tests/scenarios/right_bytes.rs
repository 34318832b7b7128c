//! Correct programs that could read another owner's bytes, or lose memory for good.

use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;

fn zeros_in_a_capture_that_has_not_run_are_zeros<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(rig.builder().device_limit(2 * MIB)), rig.stream());
    drop(pool.device(&a).copy_of(&vec![0xAB_u8; 2 * MIB]).unwrap());
    rig.begin_capture(&a);
    let flat = pool.device(&a).zeros::<u8>(MIB).unwrap();
    let rows = pool.device(&a).pitched_zeros::<u8>(100, 100).unwrap();
    drop(rig.end_capture(&a));
    assert!(flat.to_vec().unwrap().iter().chain(&rows.to_vec().unwrap()).all(|&byte| byte == 0));
}

fn zeros_in_a_capture_pass_over_memory_that_cannot_be_cleared<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(rig.builder().slack(0.05)), rig.stream());
    let take = || pool.allocate(Request::new(8 * MIB, Access::gpu(&a))).unwrap();
    drop(take());
    rig.begin_capture(&a);
    let dropped_elsewhere = take();
    std::thread::scope(|scope| _ = scope.spawn(|| drop(dropped_elsewhere)));
    let zeros = pool.device(&a).zeros::<u8>(8 * MIB);
    drop(rig.end_capture(&a));
    assert!(zeros.unwrap().to_vec().unwrap() == vec![0; 8 * MIB]);
}

fn a_download_waits_for_a_launch_that_was_announced_before_another<R: Rig>(rig: &R) {
    let (pool, [a, b, c]) = (rig.pool(), [(); 3].map(|()| rig.stream()));
    let buffer = pool.device(&a).zeros::<u32>(KIB).unwrap();
    let mut result = pool.pinned().zeros(KIB).unwrap();
    let address = buffer.on(&a).address().unwrap();
    buffer.read_on(&b).address().unwrap();
    let hold = rig.hold(&a);
    rig.stamp(&a, address, KIB, 7);
    buffer.download(&mut result, &c).unwrap();
    drop(hold);
    assert!(*result.read().unwrap() == stamped(KIB, 7));
}

fn a_first_use_abroad_waits_for_no_work_that_came_after_the_free<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let _warm = pool.pinned().zeros::<u32>(KIB).unwrap();
    let first = pool.device(&a).zeros::<u32>(KIB).unwrap();
    rig.stamp(&b, first.address(), 0, 0);
    drop(first);
    let _hold = rig.hold(&a);
    // SAFETY: it is written before it is read.
    let mut next = unsafe { pool.device(&a).uninit::<u32>(KIB) }.unwrap();
    next.fill_zeros(&b).unwrap();
    rig.sync(&b);
}

fn a_block_freed_while_a_borrowed_stream_captures_comes_back<R: Rig>(rig: &R) {
    let (pool, a, owner) = (rig.pool(), rig.stream(), rig.stream());
    let b = rig.borrow(&owner);
    let [at_home, abroad] = [&b, &a].map(|home| pool.device(home).zeros::<u32>(MIB).unwrap());
    rig.stamp(&b, abroad.on(&b).address().unwrap(), MIB, 1);
    rig.begin_capture(&b);
    drop((at_home, abroad));
    drop(rig.end_capture(&b));
    rig.sync_all();
    eventually("all goes back", || {
        pool.trim().unwrap();
        pool.stats().device.reserved_bytes == 0
    });
}

on_every_rig!(
    zeros_in_a_capture_that_has_not_run_are_zeros,
    zeros_in_a_capture_pass_over_memory_that_cannot_be_cleared,
    a_download_waits_for_a_launch_that_was_announced_before_another,
    a_first_use_abroad_waits_for_no_work_that_came_after_the_free,
    a_block_freed_while_a_borrowed_stream_captures_comes_back,
);

#[test]
fn a_refused_peer_leaves_the_pool_growing_and_copies_working() {
    let (sim, other) = (Sim::new(), 1);
    stratapool::__sim::refuse_peers(&sim.device(other));
    let [here, there] = [0, other].map(|ordinal| {
        (Pool::builder().build(sim.device(ordinal)).unwrap(), sim.device(ordinal).new_stream())
    });
    let source = here.0.device(&here.1).copy_of(&stamped(KIB, 3)).unwrap();
    assert!(here.0.allow_peer(&sim.device(other)).is_err());
    here.0.device(&here.1).zeros::<u8>(64 * MIB).unwrap();
    let mut copy = there.0.device(&there.1).zeros::<u32>(KIB).unwrap();
    copy.copy_from(&source, &there.1).unwrap();
    drop(source);
    let _next_owner = here.0.device(&here.1).zeros::<u32>(KIB).unwrap();
    here.1.synchronize().unwrap();
    assert_eq!(copy.to_vec().unwrap(), stamped(KIB, 3));
    assert_eq!(sim.misuses(), [""; 0]);
}

#[test]
fn the_simulator_refuses_an_unjoined_capture_and_swaps_a_graphs_branches() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let word = pool.device(&a).zeros::<u32>(1).unwrap();
    let race = || {
        a.begin_capture().unwrap();
        b.join(&a).unwrap();
        rig.stamp(&a, word.address(), 1, 1);
        rig.stamp(&b, word.address(), 1, 2);
    };
    race();
    a.join(&b).unwrap();
    let graph = rig.end_capture(&a);
    let mut winners = [(); 2].map(|()| {
        rig.replay(&graph);
        word.to_vec().unwrap()[0]
    });
    winners.sort_unstable();
    assert_eq!(winners, [1, 2]);
    race();
    assert!(a.end_capture().is_err());
    assert_eq!(rig.sim.misuses(), ["a capture ended with a stream that was not joined"]);
}
