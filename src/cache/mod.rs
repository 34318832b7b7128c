//! The memory of one stream, capture or thread, under a lock of its own.
//!
//! A cache deals in addresses and plain data. It never gets memory itself: the store gives it more on
//! a miss, and takes away what it does not need.
#![forbid(unsafe_code)]

mod blocks;
mod peak;
mod pending;
mod size_class;
mod state;
mod table;

use std::sync::Arc;

pub(crate) use blocks::{BlockId, BlockInfo, BlockSpec, IdleRange};
pub(crate) use peak::{PeakTotals, PeakTracker};
pub(crate) use pending::{FreedBlock, PendingBlock};
pub(crate) use size_class::block_len;
pub(crate) use state::{CacheState, KeepAlive, Key, Spare};
pub(crate) use table::{Slot, Table};

use crate::order::{Milestone, Need, Timeline, Wait};
use crate::sync::{SpinGuard, SpinLock};

/// The lock is never held across a driver call. To drop a fence can be one, so the methods here drop
/// those after they have unlocked.
pub(crate) struct Cache(SpinLock<CacheState>);

impl Cache {
    #[inline(always)]
    pub(crate) fn lock(&self) -> SpinGuard<'_, CacheState> {
        self.0.lock()
    }

    /// `None` for a thread's cache, or a vacant one.
    pub(crate) fn timeline(&self) -> Option<Arc<Timeline>> {
        self.lock().timeline().cloned()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }

    pub(crate) fn free(&self, block: FreedBlock) {
        let _unwanted = self.lock().free_after_waits(block);
    }

    /// Takes back a block that was [withheld](CacheState::withhold).
    pub(crate) fn release(&self, block: PendingBlock) {
        let _unwanted = self.lock().release(block);
    }

    /// Frees the pending blocks whose waits are over. Under pressure it asks about each, and
    /// otherwise only until one of each queue is still busy.
    pub(crate) fn poll_pending(&self, need: Need) {
        let mut requeued = Vec::new();
        let mut cursor = Some((0, 0));
        // The last queue whose stream's place has been found.
        let mut scouted = None;
        while let Some((ticket, waits)) = cursor.and_then(|from| self.lock().pending().peek(from)) {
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
                let _unwanted = self.lock().on_waits_over(ticket);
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
    }
}
