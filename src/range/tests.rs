//! The range allocator against its oracle, and its extents, bins and table.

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
fn the_lowest_of_the_tightest_ranges_serves() {
    let mut ranges = Ranges::default();
    for (at, grains) in [(1, 4000), (5000, 1001), (7000, 1003), (9000, 999), (11_000, 1001)] {
        ranges.insert(Extent { start: at * GRAIN, len: grains * GRAIN, region: 0 }, 0);
    }
    assert_eq!(ranges.allocate(1000 * GRAIN, 1, ()).unwrap().start, 5000 * GRAIN);
}

#[test]
fn the_top_serves_last_wherever_it_moves() {
    let at =
        |at: usize, grains: usize| Extent { start: at * GRAIN, len: grains * GRAIN, region: 0 };
    let place = |ranges: &mut Ranges<()>, grains: usize| {
        let placed = ranges.allocate(grains * GRAIN, 1, ()).unwrap();
        ranges.free(placed.id, 0);
        placed.start / GRAIN
    };
    let mut ranges = Ranges::new(true);
    ranges.insert(at(100, 50), 0);
    ranges.insert(at(200, 10), 0);
    assert_eq!(place(&mut ranges, 10), 100);

    let above = ranges.insert_used(at(210, 1), ());
    assert_eq!(place(&mut ranges, 10), 200);
    ranges.remove(above);
    assert_eq!(place(&mut ranges, 10), 100);

    ranges.insert(at(300, 80), 0);
    assert_eq!([10, 50, 51].map(|grains| place(&mut ranges, grains)), [200, 100, 300]);
    ranges.drain(80 * GRAIN, |_| true);
    assert_eq!(place(&mut ranges, 10), 100);
}

#[test]
fn only_what_follows_a_free_top_extends_it() {
    let at = |at: usize, region| Extent { start: at * GRAIN, len: GRAIN, region };
    let mut ranges = Ranges::new(true);
    assert!(!ranges.extends_top(at(11, 0)));
    ranges.insert(at(10, 0), 0);
    let others = [at(11, 0), at(12, 0), at(9, 0), at(11, 1)];
    assert_eq!(others.map(|extent| ranges.extends_top(extent)), [true, false, false, false]);
    ranges.allocate(GRAIN, 1, ()).unwrap();
    assert!(!ranges.extends_top(at(11, 0)) && !ranges.extends_top(at(10, 0)));
}

#[test]
fn a_part_of_an_extent_keeps_its_region_and_is_never_empty() {
    let at = |start, end| Extent { start, len: end - start, region: 7 };
    assert_eq!(at(100, 900).with_bounds(300, 500), Some(at(300, 500)));
    assert_eq!(at(100, 900).with_bounds(300, 300), None);
    assert_eq!(at(100, 900).with_bounds(500, 300), None);
}

/// More spare room would break the cost of a block's books, and less would make growth quadratic.
#[test]
fn the_table_of_nodes_grows_by_quarters() {
    let mut ranges = Ranges::default();
    ranges.insert(Extent { start: GRAIN, len: 1 << 30, region: 0 }, 0);
    let mut growths = 0;
    for _ in 0..20_000 {
        let before = ranges.nodes.capacity();
        ranges.allocate(GRAIN, 1, ()).unwrap();
        growths += usize::from(ranges.nodes.capacity() != before);
        assert!(ranges.nodes.capacity() <= ranges.nodes.len() * 5 / 4 + 8);
    }
    assert!(growths <= 40, "{growths}");
}
