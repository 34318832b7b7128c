//! What a store keeps while it is recorded or checked, or passes requests through.
//!
//! A store with a [`Watch`] sends every request and every free down a slow path of its own. One
//! without pays nothing: the test that chooses the path is the one that notices a fork.

mod damage;
mod recorder;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use damage::Checker;
pub(crate) use recorder::Recorder;

use crate::backend::Driver;
use crate::backend::inspect::Job;
use crate::error::Result;
use crate::residency::Residency;
use crate::stats::{Allocation, Owner, Shares, UNTAGGED};
use crate::sync::unmodelled::Mutex;
use recorder::Action;

/// Which of the modes a pool has.
#[derive(Clone, Default)]
pub(crate) struct Modes {
    pub recorder: Option<Arc<Recorder>>,
    pub checked: bool,
    pub pass_through: bool,
}

pub(crate) struct Watch {
    recorder: Option<Arc<Recorder>>,
    pub checker: Option<Arc<Checker>>,
    pub passes_through: bool,
    ledger: Mutex<Ledger>,
}

/// A live block.
#[derive(Clone)]
pub(crate) struct Watched {
    pub allocation: Allocation,
    /// The handle of its home stream.
    pub stream: Option<usize>,
    pub guards: Option<Guards>,
}

/// Guards that have been painted, or will be once the lane's timeline has passed `stamp`.
#[derive(Clone, Copy)]
pub(crate) struct Guards {
    pub job: Job,
    /// The lane's address, only to compare.
    pub lane: usize,
    pub stamp: u64,
}

#[derive(Default)]
struct Ledger {
    live: BTreeMap<u64, Watched>,
    tags: BTreeMap<&'static str, History>,
    workers: BTreeMap<Arc<str>, History>,
    streams: BTreeMap<usize, History>,
}

#[derive(Clone, Copy, Default)]
struct History {
    live: usize,
    peak: usize,
    total: u64,
}

impl Modes {
    /// The watch for one store, if it needs one. Pageable memory has no driver to pass requests to,
    /// and guards would hide an overrun from the sanitizer that pass-through mode is for.
    pub(crate) fn watch(
        &self,
        residency: Residency,
        driver: Option<&Arc<dyn Driver>>,
    ) -> Result<Option<Watch>> {
        let passes_through = self.pass_through && driver.is_some();
        let checked = self.checked && !passes_through;
        let on_device = driver.filter(|_| checked && matches!(residency, Residency::Device { .. }));
        let inspector = on_device.map(|driver| driver.clone().inspector()).transpose()?;
        let checker = checked.then(|| Checker::new(residency, inspector));
        let wanted = checked || passes_through || self.recorder.is_some();
        let (recorder, ledger) = (self.recorder.clone(), Mutex::default());
        Ok(wanted.then_some(Watch { recorder, checker, passes_through, ledger }))
    }
}

impl Watch {
    /// Call it once the block is allocated, and [`leave`](Self::leave) before it is freed. Then no
    /// two blocks of a recording overlap.
    pub(crate) fn enter(&self, block: Watched) {
        let (mut ledger, bytes) = (self.ledger.lock(), block.allocation.requested_bytes);
        ledger.update(&block, |history| {
            history.live += bytes;
            history.peak = history.peak.max(history.live);
            history.total += bytes as u64;
        });
        self.record(Action::Allocate, &block.allocation, block.stream);
        ledger.live.insert(block.allocation.address, block);
    }

    pub(crate) fn leave(&self, address: u64) -> Option<Watched> {
        let mut ledger = self.ledger.lock();
        let block = ledger.live.remove(&address)?;
        ledger.update(&block, |history| history.live -= block.allocation.requested_bytes);
        self.record(Action::Free, &block.allocation, block.stream);
        Some(block)
    }

    /// The program may not survive the failure, so the rows so far go to the file.
    pub(crate) fn note_failure(&self, wanted: &Allocation, stream: Option<usize>) {
        self.record(Action::Failure, wanted, stream);
        self.flush();
    }

    fn record(&self, action: Action, block: &Allocation, stream: Option<usize>) {
        self.recorder.iter().for_each(|recorder| recorder.record(action, block, stream));
    }

    pub(crate) fn flush(&self) {
        self.recorder.iter().for_each(|recorder| recorder.flush());
        self.checker.iter().for_each(|checker| checker.collect());
    }

    /// The address that the program has of the block in `extent`, which may start with a guard.
    pub(crate) fn address_in(&self, extent: Range<u64>) -> Option<u64> {
        self.ledger.lock().live.range(extent).next().map(|(&address, _)| address)
    }

    pub(crate) fn guards(&self) -> Vec<Guards> {
        self.ledger.lock().live.values().filter_map(|block| block.guards).collect()
    }

    /// Adds the peaks and the totals, which only a watch knows.
    pub(crate) fn add_history(
        &self,
        streams: &mut Shares<usize>,
        workers: &mut Shares<Arc<str>>,
        tags: &mut Shares<&'static str>,
    ) {
        fn add<K: Ord + Clone>(from: &BTreeMap<K, History>, to: &mut Shares<K>) {
            for (key, history) in from {
                let share = to.of(key.clone());
                share.peak_live_bytes = Some(history.peak);
                share.total_requested_bytes = Some(history.total);
            }
        }
        let ledger = self.ledger.lock();
        add(&ledger.streams, streams);
        add(&ledger.workers, workers);
        add(&ledger.tags, tags);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.flush();
    }
}

impl Ledger {
    fn update(&mut self, block: &Watched, change: impl Fn(&mut History)) {
        change(history(&mut self.tags, block.allocation.tag.unwrap_or(UNTAGGED)));
        if let Owner::Worker(name) = &block.allocation.owner {
            change(history(&mut self.workers, name.clone()));
        }
        if let Some(handle) = block.stream {
            change(history(&mut self.streams, handle));
        }
    }
}

/// A program may name a new worker for every task. So once there are many, those that have nothing
/// live are forgotten whenever their number reaches a power of two.
fn history<K: Ord>(all: &mut BTreeMap<K, History>, key: K) -> &mut History {
    if all.len() >= 4096 && all.len().is_power_of_two() && !all.contains_key(&key) {
        all.retain(|_, history| history.live > 0);
    }
    all.entry(key).or_default()
}

/// These modes are switched on to be heard, also in programs that have no `tracing` subscriber.
/// Unlike `eprintln!`, this cannot panic.
pub(crate) fn warn(message: fmt::Arguments) {
    _ = std::io::stderr().write_all(format!("stratapool: {message}\n").as_bytes());
}
