//! The requests and frees of a store that has a [`Watch`], and pass-through mode.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::checked::Checking;
use super::{Order, RawBlock, Store, close};
use crate::backend::AnyStream;
use crate::error::{Error, Result};
use crate::order::{CLEAN, Cover, Intent, Need};
use crate::range::GRAIN;
use crate::sync::Backoff;
use crate::watch::{Watch, Watched, warn};

/// The least size of a guard.
const GUARD: usize = GRAIN;
/// How long a free in pass-through mode gives the fence of an idle stream to pass.
const FENCE_GRACE: Duration = Duration::from_millis(50);

impl Store {
    /// A request to a store that is watched, or was inherited through a fork.
    #[cold]
    pub(super) fn lease_diverted(
        &self,
        stream: Option<&dyn AnyStream>,
        order: Order,
    ) -> Result<RawBlock> {
        self.shared.fork_epoch.check()?;
        let mut lease = self.join_lane(stream, &order)?;
        let Some(watch) = self.shared.watch.as_ref().filter(|_| order.len > 0) else {
            return Ok(lease);
        };
        let stream = lease.home().map(|home| home.stream.raw.handle);
        let front = self.place(watch, &mut lease, order).inspect_err(|error| {
            if let Error::OutOfMemory(_) = error {
                watch.note_failure(&self.shared.describe(0, 0, order.label, stream), stream);
            }
        })?;
        // Described first: the watch does not know the block yet, and takes it to start with its range.
        let mut allocation = lease.describe();
        allocation.address += front as u64;
        lease.skip(front);
        let guards = Checking::of(lease.lane()).and_then(|it| it.paint(&lease, &allocation, front));
        if let Some(guards) = guards {
            lease.inherit(guards.stamp);
        }
        watch.enter(Watched { allocation, stream, guards });
        Ok(lease)
    }

    /// Fills an empty lease, and returns how far into its range the block starts.
    fn place(&self, watch: &Watch, lease: &mut RawBlock, mut order: Order) -> Result<usize> {
        if watch.passes_through {
            return self.pass_through(lease, order);
        }
        let mut front = 0;
        if let Some(checking) = Checking::of(lease.lane()) {
            checking.tend();
            front = order.align.max(GUARD);
            order.len += front + GUARD;
        }
        let warm = lease.lane().lock().allocate(&order, &self.shared);
        let placed = warm.map_or_else(|| self.refill(lease.lane(), &order), Ok)?;
        lease.fill(placed, &order);
        Ok(front)
    }

    /// A segment of just the requested size, so that a sanitizer knows where the block ends.
    fn pass_through(&self, lease: &mut RawBlock, order: Order) -> Result<usize> {
        let bytes = order.label.requested + order.align.saturating_sub(GRAIN);
        let order = Order { len: bytes.next_multiple_of(GRAIN), ..order };
        let mut backoff = Backoff::new(self.waiting.timeout.max(self.waiting.grace));
        for attempt in 0.. {
            let mut backing = self.heap.backing();
            if let Some(extent) = backing.add_exact_segment(bytes, order.zone)? {
                let placed = lease.lane().lock().adopt(extent, CLEAN, &order, &self.shared);
                lease.fill(placed, &order);
                return Ok(extent.start.next_multiple_of(order.align) - extent.start);
            }
            let at_limit = backing.is_at_limit();
            drop(backing);
            let (before, paused) = (self.heap.reserved(), Instant::now());
            let busy = self.trim_once()?;
            if self.heap.reserved() >= before {
                let hopeful = busy || !self.waiting.timeout.is_zero();
                if order.len > self.heap.ceiling() || !hopeful || !backoff.pause() {
                    return Err(self.out_of_memory(&order, at_limit));
                }
                self.shared.counters.note_wait(attempt == 0, paused.elapsed());
            }
        }
        unreachable!("the attempts do not run out")
    }

    /// Puts a block that the pool took for its own use on the books, with no guards.
    pub(super) fn watch_own(&self, lease: &RawBlock) {
        if let Some(watch) = &self.shared.watch {
            watch.enter(Watched { allocation: lease.describe(), stream: None, guards: None });
        }
    }

    pub(crate) fn passes_through(&self) -> bool {
        self.shared.watch.as_ref().is_some_and(|watch| watch.passes_through)
    }

    /// After the trim at a store's end.
    pub(super) fn end_watch(&self) {
        let Some(watch) = &self.shared.watch else { return };
        watch.flush();
        if watch.checker.is_some() || watch.passes_through {
            for holder in self.biggest_holders() {
                let residency = self.shared.residency;
                warn(format_args!(
                    "leaked: live in {residency} memory at the pool's end: {holder}"
                ));
            }
        }
    }
}

impl RawBlock {
    /// The drop of a lease whose store is watched, or was inherited through a fork.
    #[cold]
    pub(super) fn drop_diverted(&mut self) {
        if self.shared().fork_epoch.is_inherited() {
            return;
        }
        let watch = self.shared().watch.as_ref().filter(|_| self.len() > 0);
        let block = watch.and_then(|watch| watch.leave(self.address() as u64));
        let passes_through = watch.is_some_and(|watch| watch.passes_through);
        if let Some(guards) = block.and_then(|block| block.guards)
            && let Some(freed) = self.surrender()
            && let Some(checking) = Checking::of(self.lane())
        {
            checking.receive(freed, guards.job);
        }
        let store = self.shared().store.get().and_then(Weak::upgrade);
        let to_trim = store.filter(|_| passes_through && self.await_work());
        let orphaned = self.give_back_fenced();
        if let Some(store) = &to_trim {
            let (before, mut backoff) = (store.heap.reserved(), Backoff::new(FENCE_GRACE));
            while store.trim_once() == Ok(true)
                && store.heap.reserved() >= before
                && backoff.pause()
            {}
        }
        [to_trim, orphaned].into_iter().flatten().for_each(close::release_after_drop);
    }

    /// Waits for the work on the block, and says whether the driver may be called to free it.
    fn await_work(&self) -> bool {
        if self.wait_for_host(Intent::Write).is_err() {
            return false;
        }
        let Some(home) = self.home().filter(|_| !self.has_left_home()) else { return true };
        match home.cover(home.now(), Need::Order) {
            Ok(Cover::Fence(fence)) => fence.wait().is_ok(),
            Ok(Cover::Nothing) => true,
            Ok(Cover::Unreachable) | Err(_) => false,
        }
    }
}

/// Lets the frees of a store that passes requests through reach its heap.
pub(super) fn introduce(store: &Arc<Store>) {
    if store.passes_through() {
        _ = store.shared.store.set(Arc::downgrade(store));
    }
}
