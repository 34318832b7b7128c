//! Pinned memory on loan to copies between a device store and pageable memory.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};

use super::threads::CopyThreads;
use crate::policy;
use crate::request::{Access, Request};
use crate::store::{RawBlock, Shared, Store};
use crate::sync::{AtomicUsize, Ordering};

/// Whoever owns a device store and its pinned one. A block may be made only while the owner lives.
pub(crate) trait Lender: Send + Sync {
    fn device(&self) -> &Store;
    fn pinned(&self) -> &Store;
}

pub(crate) struct Staging {
    lender: Weak<dyn Lender>,
    lent: AtomicUsize,
    pub(super) threads: CopyThreads,
}

/// The pool does not see the block's uses, so wait for them before it drops.
pub(super) struct StagingBlock<'a> {
    pub block: RawBlock,
    _quota: Quota<'a>,
}

/// Counts some bytes as lent until it drops.
struct Quota<'a>(&'a AtomicUsize, usize);

impl Staging {
    pub(crate) fn attach(device: &Shared, lender: Weak<dyn Lender>) {
        let (lent, threads) = Default::default();
        _ = device.attachment.set(Box::new(Self { lender, lent, threads }));
    }

    /// The pool of a device store, unless it has been dropped.
    pub(crate) fn owner_of(device: &Shared) -> Option<Arc<dyn Lender>> {
        Self::of(device).lender.upgrade()
    }

    pub(super) fn of(device: &Shared) -> &Self {
        let attached = device.attachment.get().and_then(|staging| staging.downcast_ref());
        attached.expect("a device store has staging")
    }

    /// `most` bytes, or the largest half, quarter and so on that is to spare, down to `least`. It
    /// waits for no work, and makes the pool return nothing to the driver.
    pub(super) fn borrow(&self, most: usize, least: usize) -> Option<StagingBlock<'_>> {
        let lender = self.lender.upgrade()?;
        let store = lender.pinned();
        let budget = policy::staging_budget(store.heap().ceiling());
        let sizes = std::iter::successors(Some(most), |size| Some(size / 2));
        sizes.take_while(|&size| size >= least).find_map(|size| {
            let add = |lent: usize| (lent + size <= budget).then_some(lent + size);
            self.lent.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok()?;
            let _quota = Quota(&self.lent, size);
            let request = Request::new(size, Access::Transfer).tag("staging");
            Some(StagingBlock { block: store.allocate_to_spare(&request)?, _quota })
        })
    }
}

impl Drop for Quota<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}
