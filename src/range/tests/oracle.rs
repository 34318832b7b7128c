//! A map of every grain, which judges a placement without predicting it. A fuzz target includes it.

use crate::range::{Extent, GRAIN, RangeId, Ranges};

pub const GRAINS: usize = 600;
/// Where the second region starts.
const BORDER: usize = 250;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Grain {
    Absent,
    Free(u64),
    Used,
}

#[derive(Clone, Debug)]
pub enum Op {
    Insert { at: usize, grains: usize, stamp: u64 },
    Allocate { grains: usize, align: usize },
    Free { pick: usize, stamp: u64 },
    Remove { pick: usize },
    Drain { up_to: u64 },
    DrainEdges,
}

fn grains_of(extent: Extent) -> std::ops::Range<usize> {
    extent.start / GRAIN..extent.end() / GRAIN
}

/// The maximal free runs of the map, each with its highest stamp.
fn free_runs(map: &[Grain]) -> Vec<(Extent, u64)> {
    let mut runs: Vec<(Extent, u64)> = Vec::new();
    for (at, &grain) in map.iter().enumerate() {
        let Grain::Free(stamp) = grain else { continue };
        let extent = Extent { start: at * GRAIN, len: GRAIN, region: u64::from(at >= BORDER) };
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

pub fn run(ops: Vec<Op>) {
    run_on(Ranges::new(false), ops.clone());
    run_on(Ranges::new(true), ops);
}

fn run_on(mut ranges: Ranges<usize>, ops: Vec<Op>) {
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
        let used: Vec<Extent> = ranges.used().map(|(extent, _)| extent).collect();
        for address in (held.len() % 7..=GRAINS).step_by(7).map(|grain| grain * GRAIN + grain % 3) {
            let holder = used.iter().find(|extent| (extent.start..extent.end()).contains(&address));
            assert_eq!(ranges.used_at(address).map(|(extent, _)| extent), holder.copied());
        }

        let (drained, expected): (_, Vec<_>) = match op {
            Op::Insert { at, grains, stamp } => {
                let end = (at + grains).min(if at < BORDER { BORDER } else { GRAINS });
                let len = map[at..end].iter().take_while(|&&g| g == Grain::Absent).count();
                if len > 0 {
                    let region = u64::from(at >= BORDER);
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
                let extent = ranges.get_mut(&placed.id).0;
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
                map[grains_of(ranges.get_mut(&id).0)].fill(Grain::Free(stamp));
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
