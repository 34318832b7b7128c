//! A pool's configuration.

use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::Duration;

use super::modes::Choices;
use super::variables::{
    NO_OVERFLOW, check_slack, parse_duration, parse_mode, parse_slack, variable,
};
use super::{EndHook, HostPool, Inner, Pool};
use crate::backend::{Backend, Source, WholePages};
use crate::copy::Staging;
use crate::debug::warn;
use crate::error::{Error, Result};
use crate::heap::{Heap, HeapMode, HeapSettings};
use crate::policy::{BASE_PAGE, GLOBAL_GRACE};
use crate::report::Report;
use crate::residency::Residency;
use crate::size::parse_share;
use crate::store::{Overflow, Settings, Shared, Store, release_after};

/// The configuration of a [`Pool`], from [`Pool::builder`].
///
/// ```
/// use stratapool::prelude::*;
///
/// let pool = Pool::builder().pinned_limit(4 << 20).build(Sim::new())?;
/// let Err(Error::OutOfMemory(figures)) = pool.pinned().zeros::<u8>(5 << 20) else { panic!() };
/// assert!(figures.at_limit);
/// assert!(pool.pinned().zeros::<u8>(4 << 20).is_ok());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    device_limit: Option<usize>,
    pinned_limit: Option<usize>,
    overflow_limit: Option<usize>,
    heap_mode: Option<HeapMode>,
    timeout: Option<Duration>,
    slack: Option<f64>,
    release_after: Option<Duration>,
    on_end: Option<EndHook>,
    modes: Choices,
    reads_env: bool,
    grace: Duration,
}

impl Pool {
    /// Starts a pool's configuration. [`Builder::build`] decides the backend.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// The most device memory that the pool may reserve. Pages count whole. There is no limit
    /// by default.
    pub fn device_limit(self, bytes: usize) -> Self {
        Self { device_limit: Some(bytes), ..self }
    }

    /// The most memory that the pool may pin. Pages count whole. There is no limit by default.
    pub fn pinned_limit(self, bytes: usize) -> Self {
        Self { pinned_limit: Some(bytes), ..self }
    }

    /// Lets up to this much host memory stand in for device memory. A request that would fail gets that, so
    /// a job that peaks a little too high gets slower, and goes on. There is none by default.
    ///
    /// The first such request is announced on standard error, and [`Stats::overflow`](crate::Stats::overflow)
    /// counts them. Such a block stays where it is until it is freed. Each new one tries the device first.
    pub fn overflow_limit(self, bytes: usize) -> Self {
        Self { overflow_limit: Some(bytes), ..self }
    }

    /// Lets a request that does not fit wait this long for queued work to finish, or for other
    /// threads to free memory. By default it waits only for memory that is freed already and
    /// would be enough: see `docs/memory.md`.
    ///
    /// Waiting requests are served in the order in which they came. One that exceeds the limit itself
    /// still fails at once.
    pub fn wait_at_limit(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Once the pool holds `1 + share` times the most that was ever live, it acts as at a limit wherever
    /// that avoids growth: it moves pages, and makes one stream wait for another on the GPU. If that is not
    /// enough it grows, so this never causes an error. It covers device and pinned memory.
    ///
    /// By default the pool aims at 2.5% and a few pages, but makes no stream wait, and grows if the moves do not die down.
    pub fn slack(self, share: f64) -> Self {
        Self { slack: Some(share), ..self }
    }

    /// Has a background thread return the memory that no request has needed for this long. That takes up
    /// to twice the time. By default memory stays until a trim.
    pub fn release_after(self, idle: Duration) -> Self {
        Self { release_after: Some(idle), ..self }
    }

    /// How the pool gets device and pinned memory from the driver.
    pub fn heap_mode(self, mode: HeapMode) -> Self {
        Self { heap_mode: Some(mode), ..self }
    }

    /// Records every allocation and free in a file that `stratapool replay` reads, as
    /// `STRATAPOOL_TRACE=file` does for every pool.
    ///
    /// A process empties the file when it first opens it, and its pools then share it. `%p` stands
    /// for the process's id. A forked child, or a process that finds another one recording there,
    /// writes `name.{id}.csv` instead.
    pub fn trace(mut self, file: impl Into<PathBuf>) -> Self {
        self.modes.trace = Some(file.into());
        self
    }

    /// Puts guards round each block and poison in freed ones, as `STRATAPOOL_CHECKED=1` does for
    /// every pool. Damage goes to standard error as it is found, and [`Pool::check`] returns it.
    ///
    /// The guards count as padding, and freed blocks stay pending for a while. Building the pool
    /// loads a kernel, which can wait for the GPU.
    pub fn checked(mut self, on: bool) -> Self {
        self.modes.checked = Some(on);
        self
    }

    /// Makes each request for device or pinned memory a driver allocation of just its size, so that
    /// `compute-sanitizer` sees it, as `STRATAPOOL_PASS_THROUGH=1` does for every pool.
    ///
    /// **A drop then waits for the GPU.** That memory gets no guards, even in checked mode.
    pub fn pass_through(mut self, on: bool) -> Self {
        self.modes.pass_through = Some(on);
        self
    }

    /// Has `hook` called with a last report when the pool's last handle drops, on that thread. Its
    /// [`leaks`](Report::leaks) are the blocks that are still live. A global pool has no end.
    pub fn on_end(self, hook: impl Fn(&Report) + Send + Sync + 'static) -> Self {
        Self { on_end: Some(EndHook(Arc::new(hook))), ..self }
    }

    /// Takes what the code does not set from the environment, as the global pools always do.
    ///
    /// | variable | sets | examples |
    /// | --- | --- | --- |
    /// | `STRATAPOOL_DEVICE_LIMIT` | [`device_limit`](Self::device_limit) | `8GiB`, `8 gb`, `50%` of the device |
    /// | `STRATAPOOL_PINNED_LIMIT` | [`pinned_limit`](Self::pinned_limit) | `512MiB`, `25%` of the machine |
    /// | `STRATAPOOL_OVERFLOW_LIMIT` | [`overflow_limit`](Self::overflow_limit) | `2GiB`, `10%` of the machine |
    /// | `STRATAPOOL_WAIT_AT_LIMIT` | [`wait_at_limit`](Self::wait_at_limit) | `500ms`, `2 s` |
    /// | `STRATAPOOL_SLACK` | [`slack`](Self::slack) | `0.05`, `5%` |
    /// | `STRATAPOOL_RELEASE_AFTER` | [`release_after`](Self::release_after) | `10s` |
    /// | `STRATAPOOL_HEAP_MODE` | [`heap_mode`](Self::heap_mode) | `auto`, `pages`, `segments` |
    ///
    /// An empty variable counts as unset. The variables for [`trace`](Self::trace),
    /// [`checked`](Self::checked) and [`pass_through`](Self::pass_through) are read without this.
    pub fn with_env(self) -> Self {
        Self { reads_env: true, ..self }
    }

    pub(crate) fn for_global(self) -> Self {
        Self { grace: GLOBAL_GRACE, ..self.with_env() }
    }

    /// Makes the pool. It reserves nothing until it is used.
    ///
    /// # Errors
    ///
    /// [`Error::Config`], naming a variable whose value cannot be used or a file that cannot be
    /// recorded to. In checked mode, the driver's failure to load the kernel.
    pub fn build<B: Backend>(self, backend: B) -> Result<Pool<B>> {
        let driver = backend.driver();
        let (device, pinned) = (driver.clone().device_memory(), driver.clone().pinned_memory());
        let device_limit = self.setting(self.device_limit, "DEVICE_LIMIT", |text| {
            parse_share(text, device.capacity())
        })?;
        let pinned_limit = self.setting(self.pinned_limit, "PINNED_LIMIT", |text| {
            parse_share(text, pinned.capacity())
        })?;
        let overflow_limit = self
            .setting(self.overflow_limit, "OVERFLOW_LIMIT", |text| {
                parse_share(text, pinned.capacity())
            })?
            .filter(|&limit| limit > 0);
        let mode = self.setting(self.heap_mode, "HEAP_MODE", parse_mode)?.unwrap_or_default();
        let timeout = self.setting(self.timeout, "WAIT_AT_LIMIT", parse_duration)?;
        let settings = Settings {
            timeout: timeout.unwrap_or_default(),
            grace: if timeout.is_some() { Duration::ZERO } else { self.grace },
            slack: self.setting(self.slack, "SLACK", parse_slack)?.map(check_slack).transpose()?,
        };
        let idle = self.setting(self.release_after, "RELEASE_AFTER", parse_duration)?;

        let modes = self.modes.resolve()?;
        // Each block is then a segment, and peers are let into those in another way than into pages.
        let mode = if modes.pass_through { HeapMode::Segments } else { mode };
        if overflow_limit.is_some() && mode == HeapMode::Segments {
            return Err(Error::Config(NO_OVERFLOW.into()));
        }
        let host = HostPool::with_modes(&modes);
        let store = |residency, source: Box<dyn Source>, limit, mode, settings| {
            let names = host.store().shared().worker_names.clone();
            let observer = modes.observer(residency, Some(&driver))?;
            let shared = Shared::new(residency, Some(driver.clone()), names, observer);
            let heap = HeapSettings {
                mode,
                limit,
                is_device: matches!(residency, Residency::Device { .. }),
            };
            Ok::<_, Error>(Store::new(shared, Heap::new(source, heap), settings))
        };
        let ordinal = driver.ordinal();
        let overflow = overflow_limit.map(|limit| {
            let source = Box::new(WholePages::new(driver.clone().overflow_memory(), BASE_PAGE));
            // A request that comes here has done its waiting.
            let settings = Settings { timeout: Duration::ZERO, ..settings };
            let store = store(
                Residency::Overflow { ordinal },
                source,
                Some(limit),
                HeapMode::Segments,
                settings,
            )?;
            Ok::<_, Error>(Overflow { store, on_used: announcer() })
        });
        let device = store(Residency::Device { ordinal }, device, device_limit, mode, settings)?;
        let device = device.with_overflow(overflow.transpose()?);
        let pinned = store(Residency::Pinned, pinned, pinned_limit, mode, settings)?;
        let inner = Arc::new(Inner { host, pinned, device, backend, on_end: self.on_end });
        if let Some(idle) = idle {
            release_after(idle, inner.stores().map(Store::lease).collect()).map_err(|error| {
                Error::Config(format!("release_after cannot start its thread: {error}").into())
            })?;
        }
        for store in [&inner.device].into_iter().chain(inner.device.overflow()) {
            Staging::attach(store.shared(), Arc::<Inner<B>>::downgrade(&inner));
        }
        Ok(Pool { inner })
    }

    /// What the code set, or else what `STRATAPOOL_{name}` does.
    fn setting<T>(
        &self,
        set: Option<T>,
        name: &str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        if set.is_some() || !self.reads_env { Ok(set) } else { variable(name, parse) }
    }
}

/// Says, the first time, that a request has gone to the overflow.
fn announcer() -> Box<dyn Fn(&Error) + Send + Sync> {
    let first = Once::new();
    Box::new(move |why| {
        first.call_once(|| {
            warn(format_args!(
                "host memory now stands in for the device's, which is much slower: {why}"
            ))
        });
    })
}
