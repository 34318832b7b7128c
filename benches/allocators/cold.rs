//! 8 GiB from the driver, and back. `../peers/cold.h` is its twin.

use crate::Result;
use crate::entry::{Entry, Explicit};
use crate::machine::Machine;
use crate::timing::{Measurement, Probe, ROUNDS, Sampler};
use crate::workloads::Setup;

const BLOCKS: usize = 32;
const BLOCK: usize = 256 << 20;

#[derive(Clone, Copy)]
pub enum Phase {
    Grow,
    Trim,
}

pub fn cold<M: Machine>(
    setup: &Setup<M>,
    phase: Phase,
    limit: Option<usize>,
) -> Result<Measurement> {
    let (entry, stream) = (Explicit::limited(setup.machine.backend(), limit)?, &setup.streams[0]);
    let mut samplers = [(); 2].map(|()| Sampler::new(ROUNDS));
    for _ in 0..ROUNDS {
        let grow =
            || (0..BLOCKS).map(|_| entry.device(stream, BLOCK)).collect::<Result<Vec<_>, _>>();
        drop(samplers[Phase::Grow as usize].time(grow)?);
        setup.machine.synchronize(stream)?;
        samplers[Phase::Trim as usize].time(|| entry.pool().trim())?;
    }
    Ok(Measurement::of_samples(samplers.into_iter().nth(phase as usize).expect("a phase")))
}
