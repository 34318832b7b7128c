//! The range allocator, judged by its unit tests' map of every grain.
#![no_main]

#[path = "../../src/range/tests/oracle.rs"]
mod oracle;
#[allow(dead_code)]
#[path = "../../src/range/mod.rs"]
mod range;

use oracle::{GRAINS, Op};

fn op(bytes: [u8; 4]) -> Op {
    let [kind, a, b, c] = bytes.map(usize::from);
    let (grains, stamp) = (b + 1, c as u64 % 9);
    match kind % 16 {
        0..3 => Op::Insert { at: 1 + (kind / 16 * 256 + a) % (GRAINS - 1), grains, stamp },
        3..9 => Op::Allocate { grains, align: 1 << (a % 14) },
        9..13 => Op::Free { pick: a, stamp },
        13 => Op::Remove { pick: a },
        14 => Op::Drain { up_to: stamp },
        _ => Op::DrainEdges,
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oracle::run(bytes.as_chunks().0.iter().copied().map(op).collect());
});
