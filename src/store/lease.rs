//! Ways to trim a store without owning it: for another store on the same memory, and for a timer.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::tiers::Tiers;
use super::trim;
use crate::process::{PerProcess, before_exit};
use crate::sync::unmodelled::Mutex;

/// A heap's origin, and its store's lease.
type Listing = (usize, Weak<Lease>);

/// Every store that has a driver.
static LEASES: PerProcess<Mutex<Vec<Listing>>> = PerProcess::new();

/// A store's end waits for whoever is using its lease, and then nobody can.
pub(crate) struct Lease(Mutex<Option<Arc<Tiers>>>);

impl Lease {
    pub(super) fn new(tiers: &Arc<Tiers>) -> Arc<Self> {
        let lease = Arc::new(Self(Mutex::new(Some(tiers.clone()))));
        if tiers.shared.driver.is_some() && !cfg!(loom) {
            let mut leases = LEASES.get().lock();
            leases.retain(|(_, lease)| lease.strong_count() > 0);
            leases.push((tiers.heap.origin(), Arc::downgrade(&lease)));
        }
        lease
    }

    pub(super) fn end(&self) {
        *self.0.lock() = None;
    }

    /// `None` once the store has ended, or the process is exiting.
    fn with<R>(&self, step: impl FnOnce(&Tiers) -> R) -> Option<R> {
        before_exit(|| self.0.lock().as_deref().map(step)).ok()?
    }
}

/// Trims the other stores that draw on the same memory, and says whether that gave any back.
pub(super) fn trim_neighbours(own: &Tiers) -> bool {
    let (origin, leases) = (own.heap.origin(), LEASES.get().lock().clone());
    let neighbours = leases.iter().filter(|(other, _)| *other == origin);
    let trim =
        |other: &Tiers| !std::ptr::eq(other, own) && trim::to(other, 0).is_ok_and(|it| it > 0);
    let trimmed = neighbours.filter_map(|(_, lease)| lease.upgrade()?.with(trim));
    trimmed.filter(|&has_given| has_given).count() > 0
}

/// Starts a thread that returns what has been idle for `period`, until the stores have ended.
pub(crate) fn release_after(period: Duration, leases: [Arc<Lease>; 3]) -> std::io::Result<()> {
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
