//! What the environment asks of the interposer.

use std::time::Duration;

use super::library::api;
use crate::debug::warn;
use crate::error::Result;
use crate::pool::variables::{check_all, parse_switch, variable};
use crate::pool::{Builder, Pool};
use crate::process::ForkEpoch;
use crate::sync::unmodelled::OnceLock;

/// The driver gives freed memory back at once, and other processes may count on that.
const RELEASE_AFTER: Duration = Duration::from_secs(3);

pub(super) struct Options {
    pub no_wait: bool,
    pub pin_on_use: bool,
    pub report: bool,
    host_only: bool,
    fork_epoch: ForkEpoch,
}

static OPTIONS: OnceLock<Option<Options>> = OnceLock::new();

impl Options {
    pub(super) fn read() -> Result<Self> {
        check_all()?;
        let switch = |name| variable(name, parse_switch).map(Option::unwrap_or_default);
        Ok(Self {
            no_wait: switch("NO_WAIT")?,
            pin_on_use: switch("PIN_ON_USE")?,
            report: switch("REPORT")?,
            host_only: switch("HOST_ONLY")?,
            fork_epoch: ForkEpoch::now(),
        })
    }

    /// `None` if every call goes to the driver: before that has started, after a bad variable, and in a
    /// child that was forked since.
    #[inline]
    pub(super) fn get() -> Option<&'static Self> {
        if OPTIONS.get().is_none() {
            api()?;
            OPTIONS.get_or_init(|| or_warn(Self::read()));
        }
        Self::if_read()
    }

    /// The same, without a look at the driver.
    #[inline]
    pub(super) fn if_read() -> Option<&'static Self> {
        OPTIONS.get()?.as_ref().filter(|options| !options.fork_epoch.is_inherited())
    }

    /// Why device memory is left to the driver, if it is.
    pub(super) fn why_host_only(&self) -> Option<&'static str> {
        // Between such devices, most of the driver's calls do not copy mapped pages correctly.
        static ARE_STRANGERS: OnceLock<bool> = OnceLock::new();
        let are_strangers = || {
            let count = api().map_or(0, |api| api.device_count() as i32);
            let are_peers = |a, b| api().is_some_and(|api| api.can_be_peers(a, b) == Ok(true));
            (0..count).any(|a| (0..count).any(|b| a != b && !are_peers(a, b)))
        };
        match self.host_only {
            true => Some("as was asked"),
            false => ARE_STRANGERS
                .get_or_init(are_strangers)
                .then_some("since some devices cannot be peers"),
        }
    }
}

pub(super) fn is_set(name: &str) -> bool {
    variable(name, |_| Ok(())) != Ok(None)
}

pub(super) fn builder() -> Builder {
    match is_set("RELEASE_AFTER") {
        true => Pool::builder(),
        false => Pool::builder().release_after(RELEASE_AFTER),
    }
}

/// A mistake in the settings must not take the program down.
pub(super) fn or_warn<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| warn(format_args!("{error}; the driver serves this program"))).ok()
}
