//! Pinned memory on loan to copies between a device store and pageable memory.
#![forbid(unsafe_code)]

use std::sync::Weak;

use super::{Helpers, RawBlock, Store, thread_key};
use crate::heap::Zone;
use crate::request::{Access, Request};
use crate::sync::{AtomicUsize, OnceLock, Ordering};

/// The most that all the copies of one pool have at once.
const BUDGET: usize = 64 << 20;
/// They also leave the program all but one part in this many of a pinned limit.
const SHARE: usize = 4;

/// Whoever owns a pinned store. A lease may begin only while the owner lives.
pub(crate) trait Lender: Send + Sync {
    fn pinned(&self) -> &Store;
}

#[derive(Default)]
pub(crate) struct Staging {
    lender: OnceLock<Weak<dyn Lender>>,
    lent: AtomicUsize,
    pub helpers: Helpers,
}

/// A block of staging. The pool does not see its uses, so wait for them before it drops.
pub(crate) struct Loan<'a> {
    pub block: RawBlock,
    _share: Share<'a>,
}

struct Share<'a>(&'a AtomicUsize, usize);

impl Staging {
    pub(crate) fn connect(&self, lender: Weak<dyn Lender>) {
        self.lender.get_or_init(|| lender);
    }

    /// `most` bytes, or the largest half, quarter and so on that is to spare, down to `least`. It
    /// waits for no work, and makes the pool return nothing to the driver.
    pub(crate) fn borrow(&self, most: usize, least: usize) -> Option<Loan<'_>> {
        let lender = self.lender.get()?.upgrade()?;
        let store = lender.pinned();
        let budget = BUDGET.min(store.heap.ceiling() / SHARE);
        let sizes = std::iter::successors(Some(most), |size| Some(size / 2));
        sizes.take_while(|&size| size >= least).find_map(|size| {
            let add = |lent: usize| (lent + size <= budget).then_some(lent + size);
            self.lent.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok()?;
            let _share = Share(&self.lent, size);
            let request = Request::new(size, Access::Transfer).tag("staging");
            Some(Loan { block: store.lease_to_spare(&request)?, _share })
        })
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Store {
    fn lease_to_spare(&self, request: &Request) -> Option<RawBlock> {
        let order = self.order(request, Zone::Main).ok().filter(|_| !self.passes_through())?;
        let lease = self.lanes.allocate(thread_key(), &order).or_else(|| {
            let mut lease = self.join_lane(None, &order).ok()?;
            lease.fill(self.refill_without_pressure(lease.lane(), &order)?, &order);
            Some(lease)
        })?;
        lease.note_transfer();
        self.watch_own(&lease);
        Some(lease)
    }
}
