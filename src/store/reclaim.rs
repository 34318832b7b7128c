//! Taking idle memory off the lanes, once no queued work can touch it.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::time::Duration;

use super::Store;
use super::lane::{Lane, State};
use crate::backend::{about_to_poll, is_polling};
use crate::error::Result;
use crate::heap::Backing;
use crate::order::{CLEAN, Cover, Need};
use crate::process::thread_id;
use crate::sync::{Backoff, linger};

/// A lane in use keeps this much, so that a thousand quiet streams can all stay warm.
const ALLOWANCE: usize = 256 << 10;
/// Lanes in use are left alone until together they have more than this to give.
const WORTHWHILE: usize = 4 << 20;
/// A lane gives only ranges of a sixteenth of its live bytes or more, within these bounds. Shorter ones
/// are the gaps that its own churn leaves and fills, and to take them would splinter both lanes.
const SPARE_RANGE: (usize, usize) = (32 << 10, 16 << 20);
/// The same, for a lane that has allocated since the last look and has a fifth of its memory live.
const CHURN_RANGE: usize = 64 << 20;
/// A lane that allocates within this time is at work, and would soon want its memory back.
const GLANCE: Duration = Duration::from_micros(5);
/// How long `trim` gives queued work to finish.
const TRIM_GRACE: Duration = Duration::from_millis(50);

/// What a lane seems not to need.
struct Spare<'a> {
    lane: &'a Lane,
    /// In ranges of about `min_len` or more, and pending.
    bytes: usize,
    min_len: usize,
    user: u64,
    total_requested: u64,
}

impl<'a> Spare<'a> {
    fn of(lane: &'a Lane) -> Option<Self> {
        let mut state = lane.lock();
        let unused = state.shelf.idle_bytes() + state.pending.bytes();
        if unused <= ALLOWANCE || state.missing > 0 || state.is_held_by_graph() {
            return None;
        }
        let is_churning = state.total_requested != state.last_seen && unused / 4 < state.live;
        let min_len = if is_churning {
            CHURN_RANGE
        } else {
            (state.live / 16).clamp(SPARE_RANGE.0, SPARE_RANGE.1)
        };
        let bytes = state.survey(min_len).map_or(0, |(_, bytes)| bytes) + state.pending.bytes();
        let State { user, total_requested, .. } = *state;
        (bytes > 0).then_some(Self { lane, bytes, min_len, user, total_requested })
    }
}

impl Store {
    /// Before the heap grows: takes the memory of streams and threads whose turn is over, until `serve`
    /// succeeds.
    pub(super) fn reclaim_spare<R>(
        &self,
        backing: &Backing,
        asking: &Lane,
        serve: impl Fn() -> Option<R>,
    ) -> Option<R> {
        // Whoever had the backing before may have left enough.
        if let Some(served) = serve() {
            return Some(served);
        }
        let key = asking.lock().key();
        let last_taker = std::mem::replace(&mut *self.last_taker.lock(), key);
        let is_other = |lane: &&Lane| !std::ptr::eq(*lane, asking);
        let likely = self.lanes.find(last_taker).filter(is_other).and_then(Spare::of);
        self.take_spare(likely.into_iter().collect(), &serve).or_else(|| {
            self.reclaim_abandoned(backing);
            serve().or_else(|| {
                let spare = self.lanes.iter().filter(is_other).filter_map(Spare::of).collect();
                self.lanes
                    .iter()
                    .map(Lane::lock)
                    .for_each(|mut state| state.last_seen = state.total_requested);
                self.take_spare(spare, &serve)
            })
        })
    }

    fn take_spare<R>(&self, mut spare: Vec<Spare>, serve: impl Fn() -> Option<R>) -> Option<R> {
        if spare.iter().map(|spare| spare.bytes).sum::<usize>() <= WORTHWHILE {
            return None;
        }
        if spare.iter().any(|spare| spare.user != thread_id()) {
            linger(GLANCE);
            spare.retain(|spare| spare.lane.lock().total_requested == spare.total_requested);
        }
        spare.sort_by_key(|spare| Reverse(spare.bytes));
        spare.into_iter().find_map(|Spare { lane, min_len, .. }| {
            self.reclaim(lane, min_len, Need::AvoidGrowth).ok().and_then(|_| serve())
        })
    }

    /// Lets go of abandoned streams, unless another thread is busy with the heap.
    pub(super) fn sweep_abandoned(&self) {
        if let Some(backing) = self.heap.try_backing() {
            self.reclaim_abandoned(&backing);
        }
    }

    fn reclaim_abandoned(&self, _: &Backing) {
        let _polling = about_to_poll();
        self.lanes.retire(|lane| {
            let timeline = lane.lock().timeline.clone();
            let abandoned = timeline.is_some_and(|timeline| timeline.is_abandoned());
            abandoned && self.reclaim(lane, 0, Need::AvoidGrowth).is_ok()
        });
    }

    /// Takes what it can from every lane. Returns whether some memory is waiting for work or a graph
    /// to end. It goes on after a failure, and reports the first.
    pub(super) fn reclaim_all(&self, _: &Backing) -> Result<bool> {
        let reclaim = |lane| self.reclaim(lane, 0, Need::Pressure);
        let outcomes: Vec<_> = self.lanes.iter().map(reclaim).collect();
        outcomes.into_iter().try_fold(false, |so_far, busy| Ok(so_far | busy?))
    }

    /// Learns what has finished on the lanes, and returns whether some of their memory is still waiting.
    /// A lane whose fences fail keeps its memory, and the others may still have enough.
    pub(super) fn catch_up_all(&self, _: &Backing, asking: &Lane) -> bool {
        // The asking lane can use its own free ranges as they are.
        let min_len = |lane| if std::ptr::eq(lane, asking) { usize::MAX } else { 0 };
        let outcomes = self.lanes.iter().map(|lane| catch_up(lane, min_len(lane), Need::Pressure));
        outcomes.filter(|outcome| matches!(outcome, Ok((_, true)))).count() > 0
    }

    /// Moves a lane's clean ranges into stock. Returns whether any of its memory is waiting.
    pub(super) fn reclaim(&self, lane: &Lane, min_len: usize, need: Need) -> Result<bool> {
        let (clean, waiting) = catch_up(lane, min_len, need)?;
        if let Some(clean) = clean {
            // Under the stock's lock, so that the memory is never out of sight of a request.
            let mut stock = self.heap.stock.lock();
            let drained = lane.lock().drain(min_len, clean);
            drained.into_iter().for_each(|idle| stock.put(idle.extent));
        }
        Ok(waiting)
    }

    /// Returns idle memory to the driver, and how much.
    pub(crate) fn trim(&self) -> Result<usize> {
        self.shared.fork_epoch.check()?;
        let (mut released, mut backoff) = (0, Backoff::new(TRIM_GRACE));
        loop {
            let (bytes, waiting) = self.trim_pass();
            released += bytes;
            if !(waiting? && backoff.pause()) {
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
        let polling = about_to_poll();
        let waiting = self.reclaim_all(&backing);
        drop(polling);
        self.lanes.retire(|_| true);
        let released = backing.trim();
        (before - self.heap.reserved(), released.and(waiting))
    }
}

/// Frees a lane's pending blocks where it can, and fences its free ranges of about `min_len` or more so
/// that they become clean. Returns the highest clean stamp, if the lane has such ranges to give, and
/// whether any of its memory is waiting.
fn catch_up(lane: &Lane, min_len: usize, need: Need) -> Result<(Option<u64>, bool)> {
    if need == Need::Pressure || is_polling() {
        super::checked::relieve(lane, need);
    }
    lane.settle(need);
    let mut state = lane.lock();
    let waiting = state.pending.bytes() > state.pending.quarantined_bytes();
    let Some((newest, _)) = state.survey(min_len) else { return Ok((None, waiting)) };
    if state.is_held_by_graph() {
        return Ok((None, true));
    }
    let Some(timeline) = state.timeline.clone() else { return Ok((Some(CLEAN), waiting)) };
    drop(state);
    let is_hopeless = matches!(timeline.cover(newest, need)?, Cover::Unreachable) && timeline.eager;
    let clean = timeline.poll()?;
    Ok((Some(clean), waiting || clean < newest && !is_hopeless))
}
