//! Why a command has no result.

use std::io;
use std::path::PathBuf;

use crate::trace;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot open {}: {error}", path.display())]
    Open { path: PathBuf, error: io::Error },
    #[error("cannot write {}: {error}", path.display())]
    Write { path: PathBuf, error: io::Error },
    #[error(transparent)]
    Trace(#[from] trace::Error),
    #[error("--backend cuda needs a GPU (--backend sim does not): {0}")]
    NoGpu(stratapool::Error),
    #[error(transparent)]
    Pool(#[from] stratapool::Error),
    #[cfg(interposes)]
    #[error("{0}")]
    Setting(String),
    #[cfg(interposes)]
    #[error("{} is missing: `cargo build --features cli` and `cargo install` put it beside this command", .0.display())]
    NoLibrary(PathBuf),
    #[error("cannot write the result: {0}")]
    Output(io::Error),
}
