//! What a pool can say about itself.
#![forbid(unsafe_code)]

use super::{HostPool, Inner, Pool};
use crate::backend::Backend;
use crate::debug::Debugger;
use crate::error::{Error, Result};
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
    #[must_use = "a report is not printed until it is displayed"]
    pub fn report(&self) -> Report {
        self.inner.report(false)
    }

    /// In [checked mode](super::Builder::checked), waits for the pool's streams and then verifies
    /// every guard, and the poison of every freed block that is still held back.
    ///
    /// It does not wait for work on a live block from another stream than its home, or from a
    /// borrowed stream. Synchronise those first.
    ///
    /// ```
    /// use stratapool::prelude::*;
    ///
    /// let sim = Sim::new();
    /// let (stream, pool) = (sim.new_stream(), Pool::builder().checked(true).build(sim)?);
    /// let scores = pool.device(&stream).tag("scores").zeros::<u8>(1000)?;
    /// let address = scores.address();
    /// // SAFETY: the byte too many lands in the guard.
    /// unsafe { stream.launch(move |memory| memory.fill(address, 1001, 7)) }?;
    /// let Err(Error::Damaged(found)) = pool.check() else { panic!() };
    /// assert_eq!((found[0].allocation.tag, found[0].offset), (Some("scores"), 1000));
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Damaged`], with what has been found since the last call. [`Error::Unsupported`] if
    /// the pool is not in checked mode, or the driver's failure.
    pub fn check(&self) -> Result<()> {
        check(&self.inner.stores().collect::<Vec<_>>())
    }

    /// Which heap mode device memory and pinned memory have, in that order, and why. If a heap has
    /// not grown yet, this makes its trial mapping.
    ///
    /// # Errors
    ///
    /// [`Error::Forked`].
    pub fn heaps(&self) -> Result<Vec<HeapInfo>> {
        [&self.inner.device, &self.inner.pinned].map(HeapInfo::of).into_iter().collect()
    }
}

/// Panics unless the books of each of the pool's caches and heaps agree with their memory. No other
/// thread may be using the pool.
pub fn validate<B: Backend>(pool: &Pool<B>) {
    pool.inner.stores().for_each(Store::validate);
}

impl HostPool {
    /// Who holds the pool's memory: see [`Pool::report`].
    #[must_use = "a report is not printed until it is displayed"]
    pub fn report(&self) -> MemoryReport {
        MemoryReport::new(&self.subject())
    }

    /// Verifies the guards and the poison: see [`Pool::check`].
    ///
    /// # Errors
    ///
    /// As for that method.
    pub fn check(&self) -> Result<()> {
        check(&[self.store()])
    }

    fn subject(&self) -> Subject<'_> {
        let inherited = self.store().shared().fork_epoch.is_inherited();
        let scratch = if inherited { Vec::new() } else { self.arenas().scratch() };
        Subject { store: self.store(), usage: self.usage(), scratch }
    }
}

fn check(stores: &[&Store]) -> Result<()> {
    let checkers = stores.iter().map(|store| Debugger::check(store)).collect::<Result<Vec<_>>>()?;
    if checkers.iter().all(Option::is_none) {
        return Err(Error::Unsupported("the pool is not in checked mode"));
    }
    // Only now, so that an error above loses no finding.
    let found: Box<_> = checkers.iter().flatten().flat_map(|checker| checker.take_new()).collect();
    if found.is_empty() { Ok(()) } else { Err(Error::Damaged(found)) }
}

impl<B> Inner<B> {
    fn report(&self, at_end: bool) -> Report {
        fn subject(store: &Store) -> Subject<'_> {
            Subject { store, usage: store.usage(), scratch: Vec::new() }
        }
        let subjects = [self.host.subject(), subject(&self.pinned), subject(&self.device)];
        let driver = self.device.shared().driver.as_ref().expect("device memory has a driver");
        Report::new(subjects, self.device.overflow().map(subject), driver.log().snapshot(), at_end)
    }
}

impl<B> Drop for Inner<B> {
    fn drop(&mut self) {
        if let Some(hook) = &self.on_end
            && !self.device.shared().fork_epoch.is_inherited()
        {
            hook.0(&self.report(true));
        }
    }
}
