//! What a pool can say about itself.
#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::{HostPool, Inner, Pool};
use crate::backend::Backend;
use crate::error::Result;
use crate::report::{HeapInfo, MemoryReport, Report, Subject};
use crate::store::Store;

impl<B: Backend> Pool<B> {
    /// What lives where, who holds it, and where the time went. It waits for no GPU work.
    ///
    /// The time is about linear in the number of live blocks, so this is not for hot paths.
    ///
    /// ```
    /// use stratapool::prelude::*;
    ///
    /// let sim = Sim::new();
    /// let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim)?);
    /// let weights = pool.device(&stream).tag("weights").zeros::<f32>(1000)?;
    /// let report = pool.report();
    /// println!("{report}");
    /// let top = &report.device.by_tag[0];
    /// assert_eq!((top.name.as_str(), top.live_bytes), ("weights", 4000));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn report(&self) -> Report {
        self.inner.report(false)
    }

    /// Which heap mode device memory and pinned memory have, in that order, and why. If a heap has
    /// not grown yet, this makes its trial mapping.
    ///
    /// # Errors
    ///
    /// [`Error::Forked`](crate::Error::Forked).
    pub fn heaps(&self) -> Result<[HeapInfo; 2]> {
        Ok([HeapInfo::of(&self.inner.device)?, HeapInfo::of(&self.inner.pinned)?])
    }
}

impl HostPool {
    /// Who holds the pool's memory: see [`Pool::report`].
    pub fn report(&self) -> MemoryReport {
        MemoryReport::new(&self.subject())
    }

    fn subject(&self) -> Subject<'_> {
        let inherited = self.store().shared().birth.is_inherited();
        let scratch = if inherited { Vec::new() } else { self.arenas().scratch() };
        Subject { store: self.store(), usage: self.usage(), scratch }
    }
}

impl<B> Inner<B> {
    fn report(&self, at_end: bool) -> Report {
        fn subject(store: &Store) -> Subject<'_> {
            Subject { store, usage: store.usage(), scratch: Vec::new() }
        }
        let subjects = [self.host.subject(), subject(&self.pinned), subject(&self.device)];
        let driver = self.device.shared().driver.as_ref().expect("device memory has a driver");
        Report::new(subjects, driver.log().snapshot(), at_end)
    }
}

/// What [`Builder::on_end`](super::Builder::on_end) was given.
#[derive(Clone)]
pub(super) struct EndHook(pub Arc<dyn Fn(&Report) + Send + Sync>);

impl fmt::Debug for EndHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EndHook").finish_non_exhaustive()
    }
}

impl<B> Drop for Inner<B> {
    fn drop(&mut self) {
        if let Some(hook) = &self.on_end
            && !self.device.shared().birth.is_inherited()
        {
            hook.0(&self.report(true));
        }
    }
}
