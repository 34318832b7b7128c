//! Our side of the comparison with other allocators, on the public API. See `../README.md`.

mod cliffs;
mod cold;
mod entry;
mod machine;
mod options;
mod replay;
mod rows;
mod runner;
mod scaling;
mod scratch;
mod sequence;
mod timing;
#[allow(unused, reason = "the replay command needs more of it")]
#[path = "../../src/bin/stratapool/trace/mod.rs"]
mod trace;
mod workloads;

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use stratapool::{Cuda, Sim};

use entry::{Explicit, Global};
use machine::{Gpu, TOUCH_PTX};
use options::{Choice, Options, USAGE};
use rows::{Pattern, Row, Workload};
use runner::Runner;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

fn main() -> ExitCode {
    match run() {
        Ok(0) => ExitCode::SUCCESS,
        Ok(failures) => {
            eprintln!("error: {failures} of the rows failed");
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}

/// Returns how many rows failed.
fn run() -> Result<usize> {
    let options = Options::parse(std::env::args().skip(1))?;
    if options.help {
        println!("{USAGE}");
        return Ok(0);
    }
    let rows = rows::select(&options.filters, &options.traces)?;
    if let Some(folder) = &options.export {
        export(&rows, folder).map_err(|error| format!("{}: {error}", folder.display()))?;
    }
    if options.list {
        rows.iter().try_for_each(|row| writeln!(io::stdout(), "{}", row.name))?;
        return Ok(0);
    }
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build: it exercises the rows, but its times mean nothing.");
    }
    match (options.backend != Choice::Sim).then(|| Cuda::open(0)) {
        Some(Ok(cuda)) => return on_gpu(Runner::new(Gpu::new(cuda)?, options.round)?, &rows),
        Some(Err(error)) if options.backend == Choice::Cuda => return Err(error.into()),
        Some(Err(error)) => eprintln!("No GPU: {error}"),
        None => {}
    }
    eprintln!("Running on the simulated backend. These times say nothing about a GPU.");
    let mut runner = Runner::new(Sim::new(), options.round)?;
    rows.iter().try_for_each(|row| runner.run::<Explicit<Sim>>(row))?;
    Ok(runner.failures)
}

fn on_gpu(mut runner: Runner<Gpu>, rows: &[Row]) -> Result<usize> {
    for row in rows {
        runner.run::<Explicit<Cuda>>(row)?;
        // The two differ only in how a device request finds its pool.
        let has_own_pool = matches!(row.workload, Workload::Device(Pattern::AtLimit, _));
        if matches!(row.workload, Workload::Device(..) | Workload::Replay(_)) && !has_own_pool {
            runner.run::<Global>(row)?;
        }
    }
    Ok(runner.failures)
}

fn export(rows: &[Row], folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    for row in rows {
        if let Workload::Replay(trace) = &row.workload {
            let name = row.name.trim_start_matches("replay/");
            fs::write(folder.join(format!("{name}.events")), trace.export())?;
        }
    }
    fs::write(folder.join("touch.ptx"), TOUCH_PTX)
}
