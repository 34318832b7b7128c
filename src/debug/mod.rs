//! Recording, checked mode and pass-through mode: the [`Observer`] of a store that has any of them on.

mod checked;
mod damage;
mod ledger;
mod pass_through;
mod readers;
mod recorder;
mod warn;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use damage::Checker;
pub(crate) use readers::Reading;
pub(crate) use recorder::Recorder;
pub(crate) use warn::warn;

use crate::backend::Driver;
use crate::cache::{Cache, FreedBlock};
use crate::error::Result;
use crate::order::Need;
use crate::range::GRAIN;
use crate::residency::Residency;
use crate::stats::Share;
use crate::store::{FreedOn, LiveBlock, Observer, OwnWork, Placement, RawBlock, Store};
use crate::sync::unmodelled::{Mutex, MutexGuard, OnceLock};
use checked::Checked;
use ledger::Ledger;
use readers::Readers;
use recorder::Action;

/// Which of the modes a pool has.
#[derive(Clone, Default)]
pub(crate) struct Modes {
    pub recorder: Option<Arc<Recorder>>,
    pub checked: bool,
    pub pass_through: bool,
}

pub(crate) struct Debugger {
    residency: Residency,
    placement: Placement,
    recorder: Option<Arc<Recorder>>,
    checked: Option<Checked>,
    /// For pinned memory in checked mode.
    readers: Option<Arc<Readers>>,
    /// Rows are recorded under its lock, after a block is allocated and before it is freed. So no two
    /// blocks of a recording overlap.
    ledger: Mutex<Ledger>,
    trim: OnceLock<Arc<dyn Fn() + Send + Sync>>,
}

impl Modes {
    /// The observer for one store, if it needs one. Pageable memory has no driver to pass requests to,
    /// and guards would hide an overrun from the sanitizer that pass-through mode is for.
    pub(crate) fn observer(
        &self,
        residency: Residency,
        driver: Option<&Arc<dyn Driver>>,
    ) -> Result<Option<Box<dyn Observer>>> {
        let (placement, checked) = if self.pass_through && driver.is_some() {
            (Placement::OwnSegment, None)
        } else if self.checked {
            let on_device = driver.filter(|_| !residency.is_for_cpu());
            let inspector = on_device.map(|driver| driver.clone().inspector()).transpose()?;
            (Placement::Guarded(GRAIN), Some(Checked::new(Checker::new(residency, inspector))))
        } else if self.recorder.is_some() {
            (Placement::Usual, None)
        } else {
            return Ok(None);
        };
        let (recorder, (ledger, trim)) = (self.recorder.clone(), Default::default());
        let pinned = checked.as_ref().filter(|_| residency == Residency::Pinned);
        let readers = pinned.map(|checked| Readers::new(checked.checker().clone()));
        Ok(Some(Box::new(Debugger {
            residency,
            placement,
            recorder,
            checked,
            readers,
            ledger,
            trim,
        })))
    }
}

impl Debugger {
    pub(crate) fn of(store: &Store) -> Option<&Self> {
        (store.shared().observer()? as &dyn Any).downcast_ref()
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    /// Who has the findings, in checked mode.
    pub(crate) fn checker(&self) -> Option<&Checker> {
        self.checked.as_ref().map(|checked| &**checked.checker())
    }

    /// Inspects every block of a store that is in checked mode.
    pub(crate) fn check(store: &Store) -> Result<Option<&Checker>> {
        store.shared().fork_epoch.check()?;
        let Some(this @ Self { checked: Some(checked), .. }) = Self::of(store) else {
            return Ok(None);
        };
        this.readers.iter().for_each(|readers| readers.verify_all());
        let _audit = checked.checker().audit();
        let live = this.ledger().guards();
        store.for_each_cache(|cache| checked.on(cache).map_or(Ok(()), |it| it.check(&live)))?;
        Ok(this.checker())
    }

    /// Watches the part of a block that the CPU is about to read, if it is pinned and in checked mode.
    #[inline]
    pub(crate) fn on_read(block: &RawBlock, part: Range<usize>) -> Option<Reading> {
        let this: &Self = (block.shared().observer()? as &dyn Any).downcast_ref()?;
        let readers = this.readers.as_ref().filter(|_| !part.is_empty())?;
        // SAFETY: the memory is pinned, and `on_free` ends the watch.
        Some(unsafe { readers.watch(block.describe(), part) })
    }

    fn record(&self, action: Action, block: &LiveBlock) {
        self.recorder.iter().for_each(|it| it.record(action, &block.allocation, block.stream));
    }

    fn flush(&self) {
        self.recorder.iter().for_each(|recorder| recorder.flush());
        self.checker().into_iter().for_each(Checker::collect);
    }

    fn checking<'a>(&'a self, cache: &'a Cache) -> Option<checked::Checking<'a>> {
        self.checked.as_ref()?.on(cache)
    }
}

impl Observer for Debugger {
    fn placement(&self) -> Placement {
        self.placement
    }

    fn on_open(&self, trim: Box<dyn Fn() + Send + Sync>) {
        let trim = self.trim.get_or_init(|| trim.into());
        self.checker().inspect(|checker| _ = checker.last_look.set(trim.clone()));
    }

    fn on_request(&self, cache: &Cache) {
        self.checking(cache).inspect(|checking| checking.tend());
    }

    fn on_allocate(&self, cache: &Cache, block: LiveBlock, front: usize) -> OwnWork {
        let (work, guards) = match self.checking(cache).filter(|_| front > 0) {
            Some(checking) => checking.paint(&block.allocation, front),
            None => (OwnWork::Nothing, None),
        };
        let mut ledger = self.ledger();
        self.record(Action::Allocate, &block);
        ledger.on_allocate(block, guards, 0);
        work
    }

    fn on_changed(&self, block: LiveBlock) {
        let mut ledger = self.ledger();
        let Some((before, guards)) = ledger.on_free(block.allocation.address) else { return };
        self.record(Action::Free, &before);
        if block.allocation.requested_bytes > 0 {
            self.record(Action::Allocate, &block);
            ledger.on_allocate(block, guards, before.allocation.requested_bytes);
        }
    }

    /// The program may not survive the failure, so the rows so far go to the file.
    fn on_out_of_memory(&self, wanted: &LiveBlock) {
        self.record(Action::Failure, wanted);
        self.flush();
    }

    fn on_use(&self, address: u64) {
        self.readers.iter().for_each(|readers| readers.forget(address));
    }

    fn on_free(&self, cache: &Cache, address: u64, mut block: FreedBlock, on: FreedOn) {
        self.on_use(address);
        let mut ledger = self.ledger();
        let known = ledger.on_free(address).inspect(|(live, _)| self.record(Action::Free, live));
        drop(ledger);
        if let Some((guards, checking)) =
            known.and_then(|(_, guards)| guards).zip(self.checking(cache))
        {
            return checking.receive(block, guards, on);
        }
        let goes_back = self.placement == Placement::OwnSegment
            && pass_through::await_work(cache, &mut block, on);
        cache.free(block);
        self.trim.get().filter(|_| goes_back).inspect(|trim| trim());
    }

    fn on_reclaim(&self, cache: &Cache, need: Need) {
        self.checking(cache).inspect(|checking| checking.relieve(need));
    }

    fn on_close(&self, leaks: &[Share]) {
        self.flush();
        for holder in leaks.iter().filter(|_| self.placement != Placement::Usual) {
            let residency = self.residency;
            warn(format_args!("leaked: live in {residency} memory at the pool's end: {holder}"));
        }
    }

    fn address_in(&self, extent: Range<u64>) -> Option<u64> {
        self.ledger().address_in(extent)
    }
}

impl Drop for Debugger {
    fn drop(&mut self) {
        self.flush();
    }
}
