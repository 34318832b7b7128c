//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use crate::Result;

pub const USAGE: &str = "\
usage: cargo bench --bench allocators -- [OPTION...] [FILTER...]

Prints a JSON line for each row; benches/compare.py makes tables of them.

  FILTER                   whole parts of a row's name: `churn`, `device/pair/1`
  --backend auto|cuda|sim  auto takes the GPU if there is one (default)
  --round-ms N             the time bound of one round (default: 25)
  --traces DIR             the folder of traces (default: traces)
  --list                   print the rows' names, and time nothing
  --export DIR             write the peers' inputs: the traces in a simple form, and the kernel";

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Auto,
    Cuda,
    Sim,
}

pub struct Options {
    pub filters: Vec<String>,
    pub backend: Choice,
    pub round: Duration,
    pub traces: PathBuf,
    pub export: Option<PathBuf>,
    pub list: bool,
    pub help: bool,
}

impl Options {
    pub fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self> {
        let mut options = Self {
            filters: Vec::new(),
            backend: Choice::Auto,
            round: Duration::from_millis(25),
            traces: "traces".into(),
            export: None,
            list: false,
            help: false,
        };
        while let Some(argument) = arguments.next() {
            let mut value = || arguments.next().ok_or(format!("{argument} needs a value"));
            match argument.as_str() {
                "--backend" => {
                    options.backend = match value()?.as_str() {
                        "auto" => Choice::Auto,
                        "cuda" => Choice::Cuda,
                        "sim" => Choice::Sim,
                        other => return Err(format!("no backend is called `{other}`").into()),
                    }
                }
                "--round-ms" => match value()?.parse() {
                    Ok(ms @ 1..=60_000) => options.round = Duration::from_millis(ms),
                    _ => return Err("--round-ms takes a whole number from 1 to 60000".into()),
                },
                "--traces" => options.traces = value()?.into(),
                "--export" => options.export = Some(value()?.into()),
                "--list" => options.list = true,
                "-h" | "--help" => options.help = true,
                // `cargo bench` adds it.
                "--bench" => {}
                _ if argument.starts_with('-') => {
                    return Err(format!("unknown option `{argument}`: see --help").into());
                }
                _ => options.filters.push(argument),
            }
        }
        Ok(options)
    }
}
