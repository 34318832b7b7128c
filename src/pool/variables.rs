//! Reading the `STRATAPOOL_*` variables.
#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::heap::HeapMode;
use crate::size::parse_share;

pub(super) const NO_OVERFLOW: &str =
    "an overflow limit needs pages, so not segment or pass-through mode";

/// The value of `STRATAPOOL_{name}`, unless it is empty.
pub(crate) fn variable<T>(name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
    path_variable(name, |value| parse(&value.to_string_lossy()))
}

/// The same for a value that need not be text. An error gets the variable's name.
pub(super) fn path_variable<T>(name: &str, take: impl Fn(&Path) -> Result<T>) -> Result<Option<T>> {
    let name = format!("STRATAPOOL_{name}");
    let value = PathBuf::from(std::env::var_os(&name).unwrap_or_default());
    // Files of variables often keep the quotes that a shell would take off.
    let bare =
        value.to_str().map_or(&*value, |text| text.trim().trim_matches(['"', '\'']).as_ref());
    let taken = (!bare.as_os_str().is_empty()).then(|| take(bare)).transpose();
    taken.map_err(|error| Error::Config(format!("{name}: {error}").into()))
}

/// Reads every variable but the trace's as a pool would, and builds none.
pub(crate) fn check_all() -> Result<()> {
    let check = |names: &[&str], parse: fn(&str) -> Result<()>| {
        names.iter().try_for_each(|name| variable(name, parse).map(drop))
    };
    check(&["DEVICE_LIMIT", "PINNED_LIMIT", "OVERFLOW_LIMIT"], |text| {
        parse_share(text, 0).map(drop)
    })?;
    check(&["WAIT_AT_LIMIT", "RELEASE_AFTER"], |text| parse_duration(text).map(drop))?;
    check(&["CHECKED", "PASS_THROUGH"], |text| parse_switch(text).map(drop))?;
    let has_segments = variable("HEAP_MODE", parse_mode)? == Some(HeapMode::Segments)
        || variable("PASS_THROUGH", parse_switch)? == Some(true);
    if has_segments && variable("OVERFLOW_LIMIT", |text| parse_share(text, 1 << 40))? > Some(0) {
        return Err(Error::Config(NO_OVERFLOW.into()));
    }
    check(&["SLACK"], |text| parse_slack(text).map(drop))
}

pub(crate) fn parse_switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err(Error::Config(format!("{text:?} is not 1 or 0").into())),
    }
}

pub(super) fn parse_mode(text: &str) -> Result<HeapMode> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(HeapMode::Auto),
        "pages" => Ok(HeapMode::Pages),
        "segments" => Ok(HeapMode::Segments),
        _ => Err(Error::Config(format!("{text:?} is not auto, pages or segments").into())),
    }
}

pub(super) fn parse_duration(text: &str) -> Result<Duration> {
    let lower = text.to_ascii_lowercase();
    let units = [("ms", 1e-3), ("s", 1.0), ("sec", 1.0), ("min", 60.0)];
    let seconds = units.into_iter().find_map(|(unit, seconds)| {
        Some(lower.strip_suffix(unit)?.trim_end().parse::<f64>().ok()? * seconds)
    });
    let duration =
        seconds.or((text == "0").then_some(0.0)).and_then(|s| Duration::try_from_secs_f64(s).ok());
    duration
        .ok_or_else(|| Error::Config(format!("{text:?} is not a time, such as 500ms or 2s").into()))
}

pub(super) fn parse_slack(text: &str) -> Result<f64> {
    let (number, unit) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim_end().parse::<f64>();
    check_slack(
        share.map_err(|_| {
            Error::Config(format!("{text:?} is not a share, such as 0.05 or 5%").into())
        })? / unit,
    )
}

pub(super) fn check_slack(share: f64) -> Result<f64> {
    let error = || Error::Config(format!("a slack of {share} is not 0 or more").into());
    Some(share).filter(|&share| share >= 0.0).ok_or_else(error)
}
