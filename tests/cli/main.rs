//! The `stratapool` binary, run as a user runs it.

mod forms;
mod info;
mod outputs;
mod pickles;
mod replay;
mod report;
mod snapshots;

use std::io::Write;
use std::path::Path;
use std::process::Command;

use flate2::{Compression, write::GzEncoder};

struct Run {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Run {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code().expect("it was not killed by a signal"),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    fn exits(&self, code: i32) -> &Self {
        assert_eq!(self.code, code, "{}", self.stderr);
        self
    }

    #[track_caller]
    fn says(&self, complaint: &str) -> &Self {
        assert!(self.stderr.contains(complaint), "{}", self.stderr);
        self
    }

    #[track_caller]
    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// Cargo's build of the binary, or else the copy in the GPU bundle.
fn stratapool(args: &[&str]) -> Command {
    let built = Path::new(env!("CARGO_BIN_EXE_stratapool"));
    let bundled = std::env::current_exe().unwrap().with_file_name("../bin/stratapool");
    let mut command = Command::new(if built.exists() { built } else { &bundled });
    command.args(args);
    command
}

/// Relative to the package's root, where Cargo runs tests.
fn trace(name: &str) -> String {
    format!("traces/{name}.csv.gz")
}

/// Replays a file on `Sim`, for JSON.
fn replay_file(path: &str, options: &[&str]) -> Run {
    Run::of(stratapool(&["replay", path, "--backend", "sim", "--json"]).args(options))
}

/// The same for a file with these contents, and a name that says nothing about them.
fn replay_bytes(contents: impl AsRef<[u8]>, options: &[&str]) -> Run {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    replay_file(file.path().to_str().unwrap(), options)
}

fn gzip(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_ref()).unwrap();
    encoder.finish().unwrap()
}
