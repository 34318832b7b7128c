//! The range allocator against a map of every grain, which judges a placement without predicting it.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const GRAINS: usize = 600;
/// Where the second region starts.
const BORDER: usize = 250;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Grain {
    Absent,
    Free(u64),
    Used,
}

#[derive(Clone, Debug)]
enum Op {
    Insert { at: usize, grains: usize, stamp: u64 },
    Allocate { grains: usize, align: usize },
    Free { pick: usize, stamp: u64 },
    Remove { pick: usize },
    Drain { up_to: u64 },
    DrainEdges,
}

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

fn grains_of(extent: Extent) -> std::ops::Range<usize> {
    extent.start / GRAIN..extent.end() / GRAIN
}

/// The maximal free runs of the map, each with its highest stamp.
fn free_runs(map: &[Grain]) -> Vec<(Extent, u64)> {
    let mut runs: Vec<(Extent, u64)> = Vec::new();
    for (at, &grain) in map.iter().enumerate() {
        let Grain::Free(stamp) = grain else { continue };
        let extent = Extent { start: at * GRAIN, len: GRAIN, region: u32::from(at >= BORDER) };
        match runs.last_mut() {
            Some((run, highest)) if run.continues_into(extent) => {
                run.len += GRAIN;
                *highest = stamp.max(*highest);
            }
            _ => runs.push((extent, stamp)),
        }
    }
    runs
}

fn sorted(mut ranges: Vec<(Extent, u64)>) -> Vec<(Extent, u64)> {
    ranges.sort();
    ranges
}

fn run(ops: Vec<Op>) {
    let mut ranges = Ranges::<usize>::default();
    let mut map = [Grain::Absent; GRAINS + 1];
    let mut held: Vec<RangeId> = Vec::new();
    for op in ops {
        let runs = free_runs(&map);
        // A run's stamp stays with all its parts when it is split.
        runs.iter().for_each(|&(run, stamp)| map[grains_of(run)].fill(Grain::Free(stamp)));
        assert_eq!(sorted(ranges.free_ranges(0).collect()), runs);
        assert_eq!(ranges.free_bytes(), runs.iter().map(|(run, _)| run.len).sum::<usize>());
        assert_eq!(ranges.used().count(), held.len());
        assert!(ranges.used().all(|(extent, &len)| extent.len == len));

        let (drained, expected): (_, Vec<_>) = match op {
            Op::Insert { at, grains, stamp } => {
                let end = (at + grains).min(if at < BORDER { BORDER } else { GRAINS });
                let len = map[at..end].iter().take_while(|&&g| g == Grain::Absent).count();
                if len > 0 {
                    let region = u32::from(at >= BORDER);
                    ranges.insert(Extent { start: at * GRAIN, len: len * GRAIN, region }, stamp);
                    map[at..at + len].fill(Grain::Free(stamp));
                }
                continue;
            }
            Op::Allocate { grains, align } => {
                let len = grains * GRAIN;
                let Some(placed) = ranges.allocate(len, align, len) else {
                    let roomy = (len + align.saturating_sub(GRAIN)) * 33 / 32;
                    assert!(runs.iter().all(|(run, _)| run.len < roomy), "a clear fit was missed");
                    continue;
                };
                let extent = ranges.extent(&placed.id);
                assert_eq!(
                    (extent.start, extent.len, placed.start % align),
                    (placed.start, len, 0)
                );
                assert!(map[grains_of(extent)].iter().all(|&g| g == Grain::Free(placed.stamp)));
                assert_eq!(extent.start < BORDER * GRAIN, extent.end() <= BORDER * GRAIN);
                map[grains_of(extent)].fill(Grain::Used);
                held.push(placed.id);
                continue;
            }
            Op::Free { .. } | Op::Remove { .. } if held.is_empty() => continue,
            Op::Free { pick, stamp } => {
                let id = held.swap_remove(pick % held.len());
                map[grains_of(ranges.extent(&id))].fill(Grain::Free(stamp));
                ranges.free(id, stamp);
                continue;
            }
            Op::Remove { pick } => {
                let id = held.swap_remove(pick % held.len());
                map[grains_of(ranges.remove(id))].fill(Grain::Absent);
                continue;
            }
            Op::Drain { up_to } => (
                ranges.drain(0, |stamp| stamp <= up_to),
                runs.into_iter().filter(|&(_, stamp)| stamp <= up_to).collect(),
            ),
            Op::DrainEdges => {
                let at_edge = |&(run, _): &(Extent, u64)| {
                    let grains = grains_of(run);
                    [map[grains.start - 1], map[grains.end]].contains(&Grain::Absent)
                };
                (ranges.drain_edges(|_| true), runs.into_iter().filter(at_edge).collect())
            }
        };
        assert_eq!(sorted(drained), expected);
        expected.iter().for_each(|&(run, _)| map[grains_of(run)].fill(Grain::Absent));
    }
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
