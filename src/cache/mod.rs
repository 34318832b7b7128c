//! The memory of one stream, capture or thread, under a lock of its own.
//!
//! A cache deals in addresses and plain data. It never gets memory itself: the store gives it more on
//! a miss, and takes away what it does not need.
#![forbid(unsafe_code)]

mod blocks;
mod holders;
mod inbox;
mod key;
mod peak;
mod pending;
mod size_class;
mod state;
mod table;

use std::sync::Arc;

pub(crate) use blocks::{BlockId, BlockInfo, BlockSpec, IdleRange, Pick};
pub(crate) use key::Key;
pub(crate) use peak::{PeakTotals, PeakTracker};
pub(crate) use pending::{FreedBlock, PendingBlock};
pub(crate) use state::{CacheState, KeepAlive, Spare};
pub(crate) use table::{Slot, Table};

use crate::order::{Home, Milestone, Need, Wait};
use crate::policy::POLL_EVERY;
use crate::sync::{SpinGuard, SpinLock};
use inbox::Inbox;

/// The lock is never held across a driver call. To drop a fence can be one, so the methods here drop
/// those after they have unlocked.
#[repr(C, align(64))]
pub(crate) struct Cache {
    state: SpinLock<CacheState>,
    inbox: Inbox,
}

impl Cache {
    /// The state, with every free that was posted.
    #[inline]
    pub(crate) fn lock(&self) -> SpinGuard<'_, CacheState> {
        let mut state = self.state.lock();
        self.inbox.deliver_all(&mut state);
        state
    }

    /// `None` for a thread's cache, or a vacant one.
    pub(crate) fn home(&self) -> Option<Arc<Home>> {
        self.lock().home().cloned()
    }

    /// The store has ended. If the cache still has handles, the last of them gets what `keep_alive` makes.
    pub(crate) fn close(&self, keep_alive: impl FnOnce() -> KeepAlive) {
        self.inbox.close();
        self.lock().on_store_closed(keep_alive);
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }

    pub(crate) fn free(&self, block: FreedBlock) {
        if !block.waits.is_empty() {
            self.poll_if_due();
        }
        let _unwanted = self.lock().free_after_waits(block);
    }

    /// Takes back a block that was [withheld](CacheState::withhold).
    pub(crate) fn release(&self, block: PendingBlock) {
        let _unwanted = self.lock().release(block);
    }

    /// Frees the pending blocks whose waits are over. Under pressure it asks about each, and
    /// otherwise only until one of each queue is still busy.
    pub(crate) fn poll_pending(&self, need: Need) {
        self.poll(need, usize::MAX);
    }

    /// The same within a bounded time. Returns whether there may be more to free.
    pub(crate) fn poll_briefly(&self) -> bool {
        self.poll(Need::AvoidGrowth, 2 * POLL_EVERY)
    }

    /// Before a free that will be pending, so that finished blocks and their events do not pile up.
    pub(crate) fn poll_if_due(&self) {
        let is_due = self.lock().pending().is_poll_due();
        is_due.then(|| self.poll_briefly());
    }

    fn poll(&self, need: Need, mut most: usize) -> bool {
        let mut requeued = Vec::new();
        let mut cursor = Some((0, 0));
        // The last queue whose stream's place has been found.
        let mut scouted = None;
        while most > 0
            && let Some((ticket, waits)) = cursor.and_then(|from| self.lock().pending().peek(from))
        {
            let was_unfenced = waits.iter().any(|wait| matches!(wait, Wait::Stream(_)));
            let before = waits.len();
            let waits: Vec<Wait> = waits.into_iter().filter_map(|wait| wait.poll(need)).collect();
            let (queue, place) = ticket;
            let is_stuck = waits.first().is_some_and(|wait| wait.queue() == queue);
            cursor = if is_stuck && need == Need::AvoidGrowth {
                queue.checked_add(1).map(|next| (next, 0))
            } else {
                Some((queue, place + 1))
            };
            if waits.is_empty() {
                let unwanted = self.lock().on_waits_over(ticket);
                most = most.saturating_sub(unwanted.len());
                if scouted != Some(queue) {
                    let ahead = self.lock().pending().milestones_after(ticket);
                    let unreached = Milestone::scout(&ahead);
                    scouted = (unreached > 0).then_some(queue);
                }
            } else if waits.len() < before || was_unfenced || Wait::any_is_endless(&waits) {
                requeued.push((ticket, waits));
            }
        }
        // After the pass, so that it meets no block twice.
        for (ticket, waits) in requeued {
            let _unwanted = self.lock().on_waits_changed(ticket, waits);
        }
        most == 0
    }
}
