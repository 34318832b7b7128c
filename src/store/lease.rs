//! Ways to trim a store without owning it: for another store on the same memory, and for a timer.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::tiers::Tiers;
use super::trim;
use crate::backend::lifetimes::Inside;
use crate::process::{PerProcess, before_exit};
use crate::sync::unmodelled::Mutex;

/// Every store that has a driver.
static LEASES: PerProcess<Mutex<Vec<Weak<Lease>>>> = PerProcess::new();

/// A store's end waits for whoever is using its lease, and then nobody can.
pub(crate) struct Lease(Mutex<Option<Arc<Tiers>>>);

impl Lease {
    pub(super) fn new(tiers: &Arc<Tiers>) -> Arc<Self> {
        let lease = Arc::new(Self(Mutex::new(Some(tiers.clone()))));
        if tiers.shared.driver.is_some() && !cfg!(loom) {
            let mut leases = LEASES.get().lock();
            leases.retain(|lease| lease.strong_count() > 0);
            leases.push(Arc::downgrade(&lease));
        }
        lease
    }

    pub(super) fn end(&self) {
        *self.0.lock() = None;
    }

    /// `None` once the store has ended, or the process is exiting.
    fn with<R>(&self, step: impl FnOnce(&Tiers) -> R) -> Option<R> {
        let _inside = Inside::holding_contexts();
        before_exit(|| self.0.lock().as_deref().map(step)).ok()?
    }
}

/// Trims the other stores that draw on the same memory, and says whether that gave any back.
pub(super) fn trim_neighbours(own: &Tiers) -> bool {
    trim_where(|other| !std::ptr::eq(other, own) && other.heap.origin() == own.heap.origin())
}

/// The same for every store that has a driver.
pub(crate) fn trim_all() -> bool {
    trim_where(|_| true)
}

fn trim_where(is_picked: impl Fn(&Tiers) -> bool) -> bool {
    let leases = LEASES.get().lock().clone();
    let trim = |tiers: &Tiers| is_picked(tiers) && trim::to(tiers, 0).is_ok_and(|it| it > 0);
    let trimmed = leases.iter().filter_map(|lease| lease.upgrade()?.with(trim));
    trimmed.filter(|&has_given| has_given).count() > 0
}

/// Starts a thread that returns what has been idle for `period`, until the stores have ended.
pub(crate) fn release_after(period: Duration, leases: Vec<Arc<Lease>>) -> std::io::Result<()> {
    const SHORTEST: Duration = Duration::from_millis(1);
    // So that the thread notices the stores' end within a second.
    const LONGEST_SLEEP: Duration = Duration::from_secs(1);
    let release = move || {
        let mut left = period;
        while leases.iter().any(|lease| lease.with(|_| ()).is_some()) {
            let sleep = left.clamp(SHORTEST, LONGEST_SLEEP);
            std::thread::sleep(sleep);
            left = left.saturating_sub(sleep);
            if left.is_zero() {
                leases.iter().for_each(|lease| _ = lease.with(trim::stale));
                left = period;
            }
        }
    };
    std::thread::Builder::new().name("stratapool-idle".into()).spawn(release).map(drop)
}
