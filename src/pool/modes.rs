//! The variables that switch diagnosis on. Every pool reads them, so that no code has to change.
#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};
use std::sync::Once;

use super::builder::variable;
use crate::error::{Error, Result};
use crate::process::Birth;
use crate::watch::{Modes, Recorder, warn};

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
        let recorder = match (&self.trace, trace_variable()) {
            (Some(path), _) => Some(Recorder::open(path, Birth::now())?),
            (None, Some(path)) => Some(
                Recorder::open(&path, Birth::now())
                    .map_err(|error| Error::Config(format!("STRATAPOOL_TRACE: {error}").into()))?,
            ),
            (None, None) => None,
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

fn trace_variable() -> Option<PathBuf> {
    let value = std::env::var_os("STRATAPOOL_TRACE")?;
    let bare = value.to_str().map(|text| Path::new(text.trim().trim_matches(['"', '\''])));
    Some(bare.unwrap_or(value.as_ref()).to_owned()).filter(|path| !path.as_os_str().is_empty())
}

fn switch(set: Option<bool>, name: &str) -> Result<bool> {
    let parse = |text: &str| match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err(Error::Config(format!("{text:?} is not 1 or 0").into())),
    };
    set.map_or_else(|| Ok(variable(name, parse)?.unwrap_or(false)), Ok)
}
