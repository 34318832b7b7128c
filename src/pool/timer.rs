//! Timing a section of a stream's work.
#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Pool;
use crate::backend::{Backend, Stopwatch};
use crate::error::{Error, Result};

/// The times of a section that has been queued and may not have run yet, from [`Pool::time`].
#[must_use = "the section is timed for nothing unless this is read"]
pub struct Timer(Box<dyn Stopwatch>);

/// How long a section of a stream's work waited, and how long it took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Timing {
    /// From the call of [`Pool::time`] until the stream had finished its earlier work.
    pub waited: Duration,
    /// From then until the stream had finished the section. It includes any time for which the stream
    /// stood idle in between, waiting for the host or for another stream.
    pub elapsed: Duration,
}

impl<B: Backend> Pool<B> {
    /// Runs `section`, and times the work that it queues on `stream` by the GPU's clock.
    ///
    /// It waits for nothing. The [`Timer`] does, when it is read, so there is no way to get a time
    /// too early. Sections may nest.
    ///
    /// ```
    /// use stratapool::prelude::*;
    ///
    /// let sim = Sim::new();
    /// let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim)?);
    /// let (zeros, timer) = pool.time(&stream, || pool.device(&stream).zeros::<f32>(1 << 20))?;
    /// println!("{} values zeroed in {}", zeros?.len(), timer.read()?);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::WrongContext`], [`Error::Unsupported`] if the stream is capturing at either end of the
    /// section, or the driver's failure.
    pub fn time<R>(
        &self,
        stream: &Arc<B::Stream>,
        section: impl FnOnce() -> R,
    ) -> Result<(R, Timer)> {
        self.inner.device.shared().fork_epoch.check()?;
        let driver = self.backend().driver();
        let raw = driver.identify(&**stream)?;
        if raw.context != driver.context() {
            return Err(Error::WrongContext);
        }
        let check_running =
            || driver.check_running(raw, "captured work does not run: time the graph's launch");
        check_running()?;
        let mut stopwatch = driver.stopwatch(raw)?;
        let outcome = section();
        check_running()?;
        stopwatch.stop(raw)?;
        Ok((outcome, Timer(stopwatch)))
    }
}

impl Timer {
    /// Waits for the section to finish, but not for the stream's later work.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn read(&self) -> Result<Timing> {
        Ok(self.look(true)?.expect("the section has been waited for"))
    }

    /// The times, if the section has finished. It does not block.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn try_read(&self) -> Result<Option<Timing>> {
        self.look(false)
    }

    fn look(&self, wait: bool) -> Result<Option<Timing>> {
        Ok(self.0.read(wait)?.map(|[waited, elapsed]| Timing { waited, elapsed }))
    }
}

impl fmt::Debug for Timer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timer").finish_non_exhaustive()
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3?}, after waiting {:.3?} for earlier work", self.elapsed, self.waited)
    }
}
