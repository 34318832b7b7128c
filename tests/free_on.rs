//! `Block::free_on`: a free in the order of another stream than the block's home.

mod common;

use common::*;
use stratapool::prelude::*;

fn the_block_waits_for_the_stream_that_freed_it<R: Rig>(rig: &R) {
    let (pool, home, other) = (rig.pool(), rig.stream(), rig.stream());
    let borrowed_home = rig.borrow(&home);
    for (home, freer, runs) in [
        (&home, &other, &other),
        (&borrowed_home, &rig.borrow(&other), &other),
        (&borrowed_home, &borrowed_home, &home),
    ] {
        let block = pool.allocate(Request::new(2 * MIB, Access::gpu(home))).unwrap();
        let hold = rig.hold(runs);
        block.free_on(freer).unwrap();
        assert_eq!(pool.stats().device.pending_bytes, 2 * MIB);
        drop(hold);
        rig.sync(runs);
        assert_eq!(pool.stats().device.pending_bytes, 0);
    }
    rig.audit(&pool);
}

fn a_borrowed_home_may_be_gone<R: Rig>(rig: &R) {
    let (pool, home, other) = (rig.pool(), rig.stream(), rig.stream());
    let borrowed = rig.borrow(&home);
    let allocate = || pool.allocate(Request::new(2 * MIB, Access::gpu(&borrowed))).unwrap();
    // The second block inherits the first one's stamp.
    drop(allocate());
    let block = allocate();
    drop(home);
    block.free_on(&other).unwrap();
    rig.sync_all();
    pool.trim().unwrap();
    assert_eq!(pool.stats().device.reserved_bytes, 0);
}

on_every_rig!(the_block_waits_for_the_stream_that_freed_it, a_borrowed_home_may_be_gone);
