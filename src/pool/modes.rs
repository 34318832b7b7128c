//! The variables that switch diagnosis on. Every pool reads them, so that no code has to change.
#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};
use std::sync::Once;

use super::variables::{parse_switch, path_variable, variable};
use crate::debug::{Modes, Recorder, warn};
use crate::error::Result;
use crate::process::ForkEpoch;

/// What a builder was told. The environment fills in the rest.
#[derive(Clone, Debug, Default)]
pub(super) struct Choices {
    pub trace: Option<PathBuf>,
    pub checked: Option<bool>,
    pub pass_through: Option<bool>,
}

impl Choices {
    pub(super) fn resolve(&self) -> Result<Modes> {
        let checked = switch(self.checked, "CHECKED")?;
        let pass_through = switch(self.pass_through, "PASS_THROUGH")?;
        // Last, so that a pool which cannot be built empties no file.
        let open = |path: &Path| Recorder::open(path, ForkEpoch::now());
        let recorder = match &self.trace {
            Some(path) => Some(open(path)?),
            None => path_variable("TRACE", open)?,
        };
        Ok(Modes { recorder, checked, pass_through })
    }

    /// For a host pool, whose constructor cannot fail.
    pub(super) fn from_env_or_none() -> Modes {
        Self::default().resolve().unwrap_or_else(|error| {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| warn(format_args!("{error}; host pools run without diagnosis")));
            Modes::default()
        })
    }
}

fn switch(set: Option<bool>, name: &str) -> Result<bool> {
    set.map_or_else(|| Ok(variable(name, parse_switch)?.unwrap_or(false)), Ok)
}
