//! `stratapool replay`.

mod outcome;

use std::process::ExitCode;

use stratapool::{Cuda, Sim};

use crate::engine::Engine;
use crate::failure::Failure;
use crate::machine::Machine;
use crate::options::{PoolOptions, TraceOptions};
use crate::trace::Entry;
use crate::{console, trace};
use outcome::Outcome;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    trace: TraceOptions,
    /// What to allocate from
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    backend: Choice,
    #[command(flatten)]
    pool: PoolOptions,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Choice {
    /// cuda if a GPU opens, and otherwise sim
    #[default]
    Auto,
    /// A simulated GPU, which needs neither a driver nor the memory
    Sim,
    /// The first GPU
    Cuda,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    match args.backend {
        Choice::Sim => replay_on(sim(args), None, args),
        Choice::Cuda => replay_on(Cuda::open(0).map_err(Failure::NoGpu)?, None, args),
        Choice::Auto => match Cuda::open(0) {
            Ok(cuda) => replay_on(cuda, None, args),
            Err(why) => replay_on(sim(args), Some(why), args),
        },
    }
}

fn sim(args: &Args) -> Sim {
    args.pool.sim(128 << 30)
}

fn replay_on(
    machine: impl Machine,
    why_no_gpu: Option<stratapool::Error>,
    args: &Args,
) -> Result<ExitCode, Failure> {
    let mut engine = Engine::new(args.pool.builder().build(machine)?)?;
    let input = console::open(&args.trace.path)?;
    let summary = trace::read_entries(input, args.trace.device, |entry, _| match entry {
        Entry::Event(event) => engine.apply(event).map_err(Failure::Pool),
        Entry::Failure { .. } => Ok(()),
    })?;

    let outcome = Outcome::new(&engine, &summary, why_no_gpu);
    console::warn(&outcome.warnings);
    console::print_as(args.json, &outcome)?;
    Ok(console::verdict(engine.figures().complaint(&summary)))
}
