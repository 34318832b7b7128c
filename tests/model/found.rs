//! Shrunk programs that once broke a promise.

use stratapool::HeapMode;

use crate::interpreter::ops::{Memory, Op, PAGE, Setup, setup};
use crate::interpreter::run;

// The slots, as a run begins.
const CREATED: usize = 0;
const BORROWED: usize = 3;
const ON_PEER: usize = 5;

/// Runs the operations on one thread, in both heap modes.
fn replay(pages: usize, ops: &[Op]) {
    let steps: Vec<_> = ops.iter().map(|&op| (0, op)).collect();
    for mode in [HeapMode::Pages, HeapMode::Segments] {
        run(Setup { pages, faults: true, ..setup([0; 3], mode) }, &steps);
    }
}

fn allocate(stream: usize, len: usize) -> Op {
    Op::Allocate { memory: Memory::Device, stream, len, align: 256 }
}

#[test]
fn busy_memory_that_a_borrowed_stream_takes_over_can_go_back_with_no_free_there() {
    let fill = [allocate(CREATED, 2 * PAGE), Op::Free { block: 0 }];
    let reserve = [Op::Reserve { memory: Memory::Device, stream: BORROWED, len: 256 }];
    let free_elsewhere = [allocate(BORROWED, 256), Op::FreeOn { block: 0, stream: CREATED }];
    replay(2, &[&fill[..], &reserve].concat());
    replay(2, &[fill, free_elsewhere].concat());
}

#[test]
fn a_peer_can_use_a_block_in_pass_through_mode() {
    let steps = [allocate(CREATED, 256), Op::Read { block: 0, stream: ON_PEER }].map(|op| (0, op));
    run(Setup { pass_through: true, ..setup([0; 3], HeapMode::Pages) }, &steps);
}

#[test]
fn a_refused_reserve_names_the_size_that_was_asked_for() {
    let reserve = Op::Reserve { memory: Memory::Device, stream: CREATED, len: 163_960 };
    replay(2, &[allocate(CREATED, 2 * PAGE), reserve]);
}
