//! Taking idle memory off the lanes, once no queued work can touch it.
#![forbid(unsafe_code)]

use std::time::Duration;

use super::Store;
use super::lane::Lane;
use crate::error::Result;
use crate::heap::Backing;
use crate::order::{CLEAN, Cover, Need};
use crate::sync::{Patience, linger};

/// A lane in use keeps this much, so that a thousand quiet streams can all stay warm.
const ALLOWANCE: usize = 256 << 10;
/// Lanes in use are left alone until together they have more than this to give.
const WORTHWHILE: usize = 4 << 20;
/// Shorter ranges would only splinter the stock.
const SCRAP: usize = 32 << 10;
/// A lane that allocates within this time is at work, and would soon want its memory back.
const GLANCE: Duration = Duration::from_micros(5);
/// How long `trim` gives queued work to finish.
const TRIM_GRACE: Duration = Duration::from_millis(50);

impl Store {
    /// Before the heap grows: takes the memory of streams and threads whose turn is over.
    pub(super) fn reclaim_spare(&self, backing: &Backing, asking: &Lane) {
        self.reclaim_abandoned(backing);
        let others = self.lanes.iter().filter(|&lane| !std::ptr::eq(lane, asking));
        let spare = others.filter_map(|lane| {
            let state = lane.lock();
            let bytes = state.shelf.idle_bytes() + state.pending.bytes();
            (bytes > ALLOWANCE && !state.is_held_by_graph()).then_some((
                lane,
                bytes,
                state.total_requested,
            ))
        });
        let spare: Vec<_> = spare.collect();
        if spare.iter().map(|&(_, bytes, _)| bytes).sum::<usize>() <= WORTHWHILE {
            return;
        }
        linger(GLANCE);
        for (lane, _, total_requested) in spare {
            if lane.lock().total_requested == total_requested {
                _ = self.reclaim(lane, SCRAP, Need::Thrift, false);
            }
        }
    }

    /// Lets go of abandoned streams, unless another thread is busy with the heap.
    pub(super) fn sweep_abandoned(&self) {
        if let Some(backing) = self.heap.try_backing() {
            self.reclaim_abandoned(&backing);
        }
    }

    fn reclaim_abandoned(&self, _: &Backing) {
        self.lanes.retire(|lane| {
            let timeline = lane.lock().timeline.clone();
            let abandoned = timeline.is_some_and(|timeline| timeline.is_abandoned());
            abandoned && self.reclaim(lane, 0, Need::Thrift, true).is_ok()
        });
    }

    /// Takes what it can from every lane. Returns whether some memory is waiting for work or a graph
    /// to end. It goes on after a failure, and reports the first.
    pub(super) fn reclaim_all(&self, _: &Backing, expedite: bool) -> Result<bool> {
        let reclaim = |lane| self.reclaim(lane, 0, Need::Pressure, expedite);
        let outcomes: Vec<_> = self.lanes.iter().map(reclaim).collect();
        outcomes.into_iter().try_fold(false, |so_far, busy| Ok(so_far | busy?))
    }

    /// Moves a lane's clean ranges into stock, and fences the others so that they become clean.
    /// Returns whether any of its memory is waiting.
    pub(super) fn reclaim(
        &self,
        lane: &Lane,
        min_len: usize,
        need: Need,
        expedite: bool,
    ) -> Result<bool> {
        lane.settle(need, expedite);
        let mut state = lane.lock();
        let mut waiting = state.pending.bytes() > state.pending.quarantined_bytes();
        let Some(newest) = state.newest_idle(min_len) else { return Ok(waiting) };
        if state.is_held_by_graph() {
            return Ok(true);
        }
        let timeline = state.timeline.clone();
        drop(state);

        let mut clean = CLEAN;
        if let Some(timeline) = timeline {
            let cover = timeline.cover(newest, need)?;
            clean = timeline.poll(expedite)?;
            waiting |= clean < newest && !(matches!(cover, Cover::Unreachable) && timeline.eager);
        }
        // Under the stock's lock, so that the memory is never out of sight of a request.
        let mut stock = self.heap.stock.lock();
        let drained = lane.lock().drain(min_len, clean);
        drained.into_iter().for_each(|idle| stock.put(idle.extent));
        Ok(waiting)
    }

    /// Returns idle memory to the driver, and how much.
    pub(crate) fn trim(&self) -> Result<usize> {
        self.shared.birth.check()?;
        let (mut released, mut patience) = (0, Patience::new(TRIM_GRACE));
        loop {
            let (bytes, waiting) = self.trim_pass();
            released += bytes;
            if !(waiting? && patience.pause()) {
                return Ok(released);
            }
        }
    }

    /// Returns whether some memory is still waiting.
    pub(super) fn trim_once(&self) -> Result<bool> {
        self.trim_pass().1
    }

    fn trim_pass(&self) -> (usize, Result<bool>) {
        let mut backing = self.heap.backing();
        let before = self.heap.reserved();
        let waiting = self.reclaim_all(&backing, true);
        self.lanes.retire(|_| true);
        let released = backing.trim();
        (before - self.heap.reserved(), released.and(waiting))
    }
}
