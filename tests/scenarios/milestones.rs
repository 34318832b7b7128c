//! What the pool's own copies cost in events, and what one event may prove about the others.

use stratapool::Call;
use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;

const BLOCK: usize = 4 * KIB;

fn pin<B: Backend>(pool: &Pool<B>, count: usize) -> Vec<PinnedBuffer<u8, B>> {
    (0..count).map(|_| pool.pinned().zeros(BLOCK).unwrap()).collect()
}

/// Uploads and drops each block. Nothing is allocated meanwhile, so nothing is polled.
fn send<B: Backend>(
    blocks: Vec<PinnedBuffer<u8, B>>,
    target: &mut DeviceBuffer<u8, B>,
    stream: &std::sync::Arc<B::Stream>,
) {
    blocks.into_iter().for_each(|block| target.upload(&block, stream).unwrap());
}

fn finished_uploads_cost_a_record_each_and_few_queries<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let (mut target, blocks) = (pool.device(&a).zeros(BLOCK).unwrap(), pin(&pool, 129));
    let counts = || {
        let calls = pool.backend().calls();
        [Call::RecordEvent, Call::WaitOnStream, Call::QueryEvent].map(|call| calls.count(call))
    };
    let [records, waits, queries] = counts();
    send(blocks, &mut target, &a);
    rig.sync(&a);
    assert_eq!(pool.stats().pinned.pending_bytes, 0);
    // The first block's query, and one for each 32 after it.
    assert_eq!(counts(), [records + 129, waits, queries + 5]);
}

fn uploads_behind_a_hold_stay_pending_and_those_before_it_do_not<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let mut target = pool.device(&a).zeros(BLOCK).unwrap();
    for (before, behind) in [(0, 40), (1, 1), (2, 40), (20, 3), (32, 1), (33, 1), (70, 70)] {
        let (early, late) = (pin(&pool, before), pin(&pool, behind));
        send(early, &mut target, &a);
        rig.sync(&a);
        let hold = rig.hold(&a);
        send(late, &mut target, &a);
        assert_eq!(pool.stats().pinned.pending_bytes, behind * BLOCK, "after {before}");
        drop(hold);
        rig.sync(&a);
        assert_eq!(pool.stats().pinned.pending_bytes, 0);
    }
}

fn progress_at_a_targets_home_proves_nothing_of_a_copy_abroad<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let [mut abroad, mut at_home] = [(); 2].map(|()| pool.device(&a).zeros(BLOCK).unwrap());
    let (early, late) = (pin(&pool, 3), pin(&pool, 3));
    let _hold = rig.hold(&b);
    send(early, &mut abroad, &b);
    send(late, &mut at_home, &a);
    rig.sync(&a);
    // Twice, since the first look may have come to B's blocks before A's.
    assert_eq!([(); 2].map(|()| pool.stats().pinned.pending_bytes), [3 * BLOCK; 2]);
}

fn blocks_dropped_in_another_order_wait_for_their_own_copies<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let (mut target, mut blocks) = (pool.device(&a).zeros(BLOCK).unwrap(), pin(&pool, 4));
    blocks[..3].iter().for_each(|block| target.upload(block, &a).unwrap());
    rig.sync(&a);
    let hold = rig.hold(&a);
    target.upload(&blocks[3], &a).unwrap();
    blocks.swap(1, 3);
    drop(blocks);
    assert!(pool.stats().pinned.pending_bytes >= BLOCK);
    // The queue stops at its first busy block, but a trim asks about each.
    pool.trim().unwrap();
    assert_eq!(pool.stats().pinned.pending_bytes, BLOCK);
    drop(hold);
}

on_every_rig! {
    finished_uploads_cost_a_record_each_and_few_queries,
    uploads_behind_a_hold_stay_pending_and_those_before_it_do_not,
    progress_at_a_targets_home_proves_nothing_of_a_copy_abroad,
    blocks_dropped_in_another_order_wait_for_their_own_copies,
}
