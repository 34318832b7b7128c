//! What the environment asks of the interposer.

use std::time::Duration;

use super::library::api;
use crate::backend::cuda::{Api, can_share_pages, on_interposed};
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
    /// Why device memory is left to the driver, if it is.
    pub host_only: Option<&'static str>,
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
            host_only: switch("HOST_ONLY")?.then_some("as was asked"),
            fork_epoch: ForkEpoch::now(),
        })
    }

    /// `None` if every call goes to the driver: before that has started, after a bad variable, and in a
    /// child that was forked since.
    #[inline]
    pub(super) fn get() -> Option<&'static Self> {
        if OPTIONS.get().is_none() {
            let api = api()?;
            OPTIONS.get_or_init(|| or_warn(Self::read()).map(|options| options.fit_to(api)));
        }
        Self::if_read()
    }

    /// The same, without a look at the driver.
    #[inline]
    pub(super) fn if_read() -> Option<&'static Self> {
        OPTIONS.get()?.as_ref().filter(|options| !options.fork_epoch.is_inherited())
    }

    fn fit_to(self, api: &Api) -> Self {
        on_interposed();
        let devices = 0..api.device_count() as i32;
        // Between devices that are not peers, most of the driver's calls do not copy mapped pages correctly.
        let has_stranger =
            |a| devices.clone().any(|b| a != b && api.can_be_peers(a, b) != Ok(true));
        let why = |device| match can_share_pages(api, device) {
            true => has_stranger(device).then_some("since some devices cannot be peers"),
            false => Some("since a device cannot share mapped pages"),
        };
        Self { host_only: self.host_only.or_else(|| devices.clone().find_map(why)), ..self }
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
