//! `stratapool replay`.

mod outcome;

use std::path::PathBuf;
use std::process::ExitCode;

use stratapool::{Cuda, Pool, Sim};

use crate::engine::Engine;
use crate::machine::Machine;
use crate::{Failure, console, trace};
use outcome::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// An allocation log in RMM's format, plain or gzipped, or - for standard input
    trace: PathBuf,
    /// What to allocate from
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    backend: Choice,
    /// The most device memory, and the most pinned memory, to reserve: bytes, or 12GiB and the like
    #[arg(long, value_name = "SIZE", value_parser = stratapool::parse_size)]
    #[arg(allow_negative_numbers = true)]
    limit: Option<usize>,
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

/// A simulated GPU has room for the limit, so that a trace from a larger one can be replayed.
fn sim(args: &Args) -> Sim {
    const USUAL_BYTES: usize = 128 << 30;
    Sim::with_memory(args.limit.unwrap_or(0).max(USUAL_BYTES))
}

fn replay_on(
    machine: impl Machine,
    why_no_gpu: Option<stratapool::Error>,
    args: &Args,
) -> Result<ExitCode, Failure> {
    let builder = match args.limit {
        Some(limit) => Pool::builder().device_limit(limit).pinned_limit(limit),
        None => Pool::builder(),
    };
    let mut engine = Engine::new(builder.build(machine)?)?;
    let input = console::open(&args.trace)?;
    let summary = trace::read(input, |event| engine.apply(event).map_err(Failure::Pool))?;

    let outcome = Outcome::new(&engine, &summary, why_no_gpu);
    for warning in &outcome.warnings {
        console::complain("warning", warning);
    }
    if args.json {
        let json = serde_json::to_string_pretty(&outcome);
        console::print(json.map_err(|error| Failure::Output(error.into()))?)?;
    } else {
        console::print(&outcome)?;
    }
    Ok(match &outcome.first_failure {
        None => ExitCode::SUCCESS,
        Some(first) => {
            let (failed, all) = (outcome.failed_allocations, outcome.allocations);
            console::complain("error", format!("{failed} of {all} allocations failed; {first}"));
            ExitCode::FAILURE
        }
    })
}
