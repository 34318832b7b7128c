//! A command's input, its result and its complaints.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::failure::Failure;

/// Opens a file, or standard input for `-`. A terminal shows how much has been read, until the
/// reader is dropped.
pub fn open(path: &Path) -> Result<Box<dyn Read>, Failure> {
    if path == Path::new("-") {
        return Ok(with_progress(io::stdin().lock(), None));
    }
    let refuse = |error| Failure::Open { path: path.into(), error };
    let file = File::open(path).map_err(refuse)?;
    let metadata = file.metadata().map_err(refuse)?;
    if metadata.is_dir() {
        return Err(refuse(ErrorKind::IsADirectory.into()));
    }
    Ok(with_progress(file, metadata.is_file().then_some(metadata.len())))
}

fn with_progress(input: impl Read + 'static, length: Option<u64>) -> Box<dyn Read> {
    let (bar, template) = match length {
        Some(length) => {
            (ProgressBar::new(length), "{wide_bar} {bytes} of {total_bytes}, {eta} left")
        }
        None => (ProgressBar::new_spinner(), "{spinner} {bytes} read in {elapsed}"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    Box::new(bar.with_style(style).with_finish(ProgressFinish::AndClear).wrap_read(input))
}

/// Prints a result as JSON or as text.
pub fn print_as(json: bool, result: &(impl Display + Serialize)) -> Result<(), Failure> {
    if !json {
        return print(result);
    }
    print(serde_json::to_string_pretty(result).map_err(|error| Failure::Output(error.into()))?)
}

/// Prints a result. A reader that has gone, as `head` does, is no failure.
fn print(result: impl Display) -> Result<(), Failure> {
    match writeln!(io::stdout().lock(), "{result}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::Output(error)),
        _ => Ok(()),
    }
}

/// Writes to standard error. If that fails there is nowhere left to say so.
pub fn complain(level: &str, message: impl Display) {
    let _ = writeln!(io::stderr().lock(), "{level}: {message}");
}

pub fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| complain("warning", warning));
}

/// The exit code of a command that has printed its result.
pub fn verdict(complaint: Option<String>) -> ExitCode {
    complaint.map_or(ExitCode::SUCCESS, |complaint| {
        complain("error", complaint);
        ExitCode::FAILURE
    })
}
