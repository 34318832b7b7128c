//! `stratapool report`: one pass over a trace, in memory that follows its live blocks.
//!
//! ```text
//! clock, names   the Time, Thread and Tag cells -> numbers
//! history        the replay: what is live, and what was at each residency's peak and failures
//! summary, text  the printed result
//! sketch, page   the bounded outline of a run, and the HTML page that draws it
//! perfetto       the timeline, written as the trace is read
//! ```

mod clock;
mod history;
mod names;
mod page;
mod perfetto;
mod sketch;
mod summary;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;

use crate::engine::Engine;
use crate::failure::Failure;
use crate::options::{PoolOptions, TraceOptions};
use crate::output::Output;
use crate::{console, trace};
use history::History;
use sketch::Sketch;
use summary::Summary;

/// More than any GPU has, so that only `--limit` keeps a block of the trace out of the report.
const SIM_BYTES: usize = 1 << 40;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    trace: TraceOptions,
    /// Also write one self-contained page, to explore in a browser
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write a timeline for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
    #[command(flatten)]
    pool: PoolOptions,
    /// Print the summary as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let input = console::open(&args.trace.path)?;
    let output = |name: &Option<PathBuf>, other: Option<&Output>| {
        name.as_ref().map(|name| Output::new(name, &args.trace.path, other)).transpose()
    };
    let html = output(&args.html, None)?;
    let mut timeline = output(&args.perfetto, html.as_ref())?;
    let mut page = html.map(|html| (html, Sketch::default()));
    let mut perfetto = perfetto::Writer::default();

    let pool = args.pool.builder().build(args.pool.sim(SIM_BYTES))?;
    let mut history = History::new(Engine::new(pool)?);
    let read = trace::read_entries(input, args.trace.device, |entry, origin| {
        let Some(change) = history.apply(entry, origin)? else { return Ok(()) };
        if let Some((_, sketch)) = &mut page {
            sketch.add(&change, &history);
        }
        match &mut timeline {
            Some(timeline) => timeline.write(|out| perfetto.add(out, &change, &history)),
            None => Ok(()),
        }
    })?;

    let summary = Summary::new(&history, &read);
    console::warn(&summary.warnings);
    if let Some(timeline) = &mut timeline {
        timeline.write(|out| perfetto.finish(out, &history))?;
    }
    if let Some((mut html, sketch)) = page {
        html.write(|out| page::write(out, &args.trace.path, sketch, &history, &summary))?;
        html.commit()?;
    }
    timeline.map_or(Ok(()), Output::commit)?;
    console::print_as(args.json, &summary)?;
    Ok(console::verdict(summary.complaint))
}
