//! The range allocator against its oracle, and its bins.

mod oracle;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use oracle::{GRAINS, Op, run};

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        4 => (1..GRAINS, 1..200_usize, 0..9_u64)
            .prop_map(|(at, grains, stamp)| Op::Insert { at, grains, stamp }),
        12 => (prop_oneof![1..6_usize, 1..150_usize], 0..14_u32)
            .prop_map(|(grains, shift)| Op::Allocate { grains, align: 1 << shift }),
        8 => (0..99_usize, 0..9_u64).prop_map(|(pick, stamp)| Op::Free { pick, stamp }),
        1 => (0..99_usize).prop_map(|pick| Op::Remove { pick }),
        1 => (0..9_u64).prop_map(|up_to| Op::Drain { up_to }),
        1 => Just(Op::DrainEdges),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_step_agrees_with_the_map(ops in prop::collection::vec(op(), 1..200)) {
        run(ops);
    }
}

#[test]
fn bins_rise_with_length_and_stay_narrow() {
    let mut lowest = GRAIN;
    for len in (2..100_000).map(|grains| grains * GRAIN) {
        match bin_of(len) - bin_of(len - GRAIN) {
            0 => assert!(len - lowest < lowest / 32),
            1 => lowest = len,
            step => panic!("{step} bins between neighbouring lengths"),
        }
    }
    assert!(bin_of(usize::MAX) + 1 < 64 * 32, "the top bitmap has 64 rows");
}

#[test]
fn the_tightest_range_serves() {
    let mut ranges = Ranges::default();
    for (at, grains) in [(1, 4000), (5000, 1001), (7000, 1003), (9000, 999)] {
        ranges.insert(Extent { start: at * GRAIN, len: grains * GRAIN, region: 0 }, 0);
    }
    assert_eq!(ranges.allocate(1000 * GRAIN, 1, ()).unwrap().start, 5000 * GRAIN);
}
