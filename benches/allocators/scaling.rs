//! How the time per operation grows with the number of live blocks and of streams.

use crate::Result;
use crate::entry::Entry;
use crate::machine::Machine;
use crate::sequence::{Shape, Step, checksum};
use crate::timing::{Each, Measurement, on_threads, time_passes};
use crate::workloads::{Setup, replace_among};

/// Churn among `blocks` live ones, of which `replaced`, evenly spread, are ever replaced.
pub fn live<M: Machine>(
    setup: &Setup<M>,
    entry: &impl Entry<M::Backend>,
    blocks: u32,
    replaced: u32,
) -> Result<Measurement> {
    // Small enough for a million of them to fit any GPU.
    let shape = Shape { smallest: 256, largest: 4096, slots: replaced };
    let spread_out = |step: Step| Step { slot: step.slot * (blocks / replaced), ..step };
    let steps = shape.steps().take(replaced.max(40_000) as usize).map(spread_out).collect();
    let sequences: [Vec<_>; 1] = [steps];
    let threads = on_threads(1, |team, _| {
        setup.machine.bind()?;
        let (first, stream) = (shape.steps().take(blocks as usize), &setup.streams[0]);
        replace_among(team, setup.round, first, &sequences[0], |size| entry.device(stream, size))
    })?;
    Ok(Measurement::merge(threads, checksum(&sequences)))
}

/// One thread allocates and frees a block on each stream in turn.
pub fn streams<M: Machine>(
    setup: &Setup<M>,
    entry: &impl Entry<M::Backend>,
    size: u32,
) -> Result<Measurement> {
    let turns = (0..setup.streams.len() as u32).cycle().take(40_000);
    let sequences: [Vec<_>; 1] = [turns.map(|slot| Step { slot, size }).collect()];
    let threads = on_threads(1, |team, _| {
        setup.machine.bind()?;
        let pair = |step: &Step| {
            Ok(entry.device(&setup.streams[step.slot as usize], step.size as usize).map(drop)?)
        };
        // A stream's first request is slow, and the warm-up might run out of time before the last.
        sequences[0][..setup.streams.len()].iter().try_for_each(pair)?;
        time_passes(team, setup.round, Each(&sequences[0], pair))
    })?;
    Ok(Measurement::merge(threads, checksum(&sequences)))
}
