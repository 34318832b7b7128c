//! Frees from other threads, which wait here so that they need not take a busy cache's lock.

use crossbeam_utils::CachePadded;

use super::blocks::BlockId;
use super::state::{Arrivals, CacheState};
use crate::sync::unmodelled::AtomicBool;
use crate::sync::{Ordering, SpinLock};

/// Posted blocks still count as live, so there are never many.
const CAPACITY: usize = 128;
/// The cache's own thread looks in after this many requests. Each look costs both threads a miss in the
/// CPU's cache.
const LOOK_EVERY: u32 = 32;

/// A posted block keeps its handle, and so keeps the cache alive.
#[derive(Default)]
pub(super) struct Inbox(CachePadded<(AtomicBool, SpinLock<Posted>)>);

#[derive(Default)]
struct Posted {
    blocks: Vec<(BlockId, u64)>,
    is_closed: bool,
}

impl Inbox {
    /// Gives the block back if the inbox is full, or nobody would empty it.
    pub(super) fn post(&self, id: BlockId, stamp: u64) -> Result<(), BlockId> {
        let (has_mail, posted) = &*self.0;
        let mut posted = posted.lock();
        if posted.is_closed || posted.blocks.len() == CAPACITY {
            return Err(id);
        }
        posted.blocks.push((id, stamp));
        has_mail.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn close(&self) {
        self.0.1.lock().is_closed = true;
    }

    /// Frees two blocks for each request, so that no request pays for a whole batch.
    #[inline(never)]
    pub(super) fn deliver_some(&self, state: &mut CacheState) {
        let Some(arrivals) = &mut state.arrivals else { return };
        arrivals.requests += 1;
        if arrivals.requests >= LOOK_EVERY && arrivals.blocks.is_empty() {
            self.collect(arrivals);
        }
        deliver(state, 2);
    }

    #[inline]
    pub(super) fn deliver_all(&self, state: &mut CacheState) {
        if self.0.0.load(Ordering::Relaxed) {
            self.collect(state.arrivals.get_or_insert_default());
        }
        deliver(state, usize::MAX);
    }

    fn collect(&self, arrivals: &mut Arrivals) {
        let (has_mail, posted) = &*self.0;
        arrivals.requests = 0;
        if has_mail.load(Ordering::Relaxed) {
            let mut posted = posted.lock();
            arrivals.blocks.append(&mut posted.blocks);
            has_mail.store(false, Ordering::Relaxed);
        }
    }
}

#[inline]
fn deliver(state: &mut CacheState, most: usize) {
    for _ in 0..most {
        let Some((id, stamp)) = state.arrivals.as_mut().and_then(|it| it.blocks.pop()) else {
            return;
        };
        state.free(id, stamp);
        // The inbox is emptied before the store's end gives the cache anything to keep alive.
        let keep_alive = state.on_handle_dropped();
        debug_assert!(keep_alive.is_none());
    }
}
