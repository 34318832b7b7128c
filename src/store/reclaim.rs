//! Taking idle memory off the caches, once no queued work can touch it.
//!
//! A function that takes a [`Backing`] needs it held, so that no cache is retired meanwhile. One that
//! returns a `bool` says whether some memory is still waiting for work or a graph to end.
#![forbid(unsafe_code)]

use std::cmp::Reverse;

use super::tiers::Tiers;
use crate::backend::{about_to_poll, is_polling};
use crate::cache::{Cache, Spare};
use crate::error::Result;
use crate::heap::Backing;
use crate::order::{CLEAN, Cover, Need, Timeline};
use crate::policy::{AT_WORK_WITHIN, TRIM_GRACE, Unfenced, WORTH_RECLAIMING};
use crate::sync::{Backoff, Ordering, spin_until};
use crate::thread::ThreadId;

/// Before the heap grows: takes the memory of streams and threads whose turn is over, until `serve`
/// succeeds.
pub(super) fn spare<R>(
    tiers: &Tiers,
    backing: &Backing,
    asking: &Cache,
    serve: impl Fn() -> Option<R>,
) -> Option<R> {
    let take = |mut offers: Vec<(&Cache, Spare)>| {
        if offers.iter().map(|(_, spare)| spare.bytes).sum::<usize>() <= WORTH_RECLAIMING {
            return None;
        }
        if offers.iter().any(|(_, spare)| spare.user != Some(ThreadId::current())) {
            spin_until(AT_WORK_WITHIN, || false);
            offers.retain(|(cache, spare)| cache.lock().total_requested() == spare.total_requested);
        }
        offers.sort_by_key(|(_, spare)| Reverse(spare.bytes));
        offers.into_iter().find_map(|(cache, spare)| {
            from(tiers, backing, cache, spare.min_len, Need::AvoidGrowth).ok().and_then(|_| serve())
        })
    };
    if let Some(served) = take(offers(tiers.on_shortage(asking).into_iter(), asking)) {
        return Some(served);
    }
    abandoned(tiers, backing);
    serve().or_else(|| {
        let offers = offers(tiers.caches.iter(), asking);
        tiers.caches.iter().for_each(|cache| cache.lock().on_looked_at());
        take(offers)
    })
}

fn offers<'a>(caches: impl Iterator<Item = &'a Cache>, asking: &Cache) -> Vec<(&'a Cache, Spare)> {
    let others = caches.filter(|cache| !cache.is(asking));
    others.filter_map(|cache| Some((cache, cache.lock().spare()?))).collect()
}

/// Takes the memory of the streams and graphs that are gone, and lets go of them.
pub(super) fn abandoned(tiers: &Tiers, backing: &Backing) {
    let _polling = about_to_poll();
    tiers.caches.retire(|cache| {
        cache.timeline().is_some_and(|timeline| timeline.is_abandoned())
            && from(tiers, backing, cache, 0, Need::AvoidGrowth).is_ok()
    });
}

/// Takes what it can from every cache. It goes on after a failure, and reports the first.
pub(super) fn all(tiers: &Tiers, backing: &Backing) -> Result<bool> {
    let reclaim = |cache| from(tiers, backing, cache, 0, Need::Pressure);
    let outcomes: Vec<_> = tiers.caches.iter().map(reclaim).collect();
    outcomes.into_iter().try_fold(false, |so_far, is_waiting| Ok(so_far | is_waiting?))
}

/// Moves a cache's clean ranges of about `min_len` or more to the free list.
pub(super) fn from(
    tiers: &Tiers,
    backing: &Backing,
    cache: &Cache,
    min_len: usize,
    need: Need,
) -> Result<bool> {
    let Progress { clean, is_waiting } = catch_up(tiers, backing, cache, min_len, need)?;
    if let Some(clean) = clean {
        // Under the free list's lock, so that the memory is never out of sight of a request.
        let mut free_list = tiers.heap.free_list();
        let drained = cache.lock().drain(min_len, clean);
        drained.into_iter().for_each(|idle| free_list.put(idle.extent));
    }
    Ok(is_waiting)
}

/// Only learns what has finished. A cache whose fences fail keeps its memory, and the others may still
/// have enough.
pub(super) fn catch_up_all(tiers: &Tiers, backing: &Backing, asking: &Cache) -> bool {
    tiers.caches.iter().fold(false, |so_far, cache| {
        // The asking cache can use its own free ranges as they are.
        let min_len = if cache.is(asking) { usize::MAX } else { 0 };
        let progress = catch_up(tiers, backing, cache, min_len, Need::Pressure);
        so_far | progress.is_ok_and(|progress| progress.is_waiting)
    })
}

struct Progress {
    /// The highest clean stamp, if the cache has ranges to give.
    clean: Option<u64>,
    is_waiting: bool,
}

/// Frees a cache's pending blocks where it can, and fences its free ranges of about `min_len` or more
/// so that they become clean.
fn catch_up(
    tiers: &Tiers,
    backing: &Backing,
    cache: &Cache,
    min_len: usize,
    need: Need,
) -> Result<Progress> {
    if let Some(observer) = tiers.shared.observer()
        && (need == Need::Pressure || is_polling())
    {
        observer.on_reclaim(cache, need);
    }
    cache.poll_pending(need);
    let mut state = cache.lock();
    let is_waiting = state.is_waiting();
    let Some(newest) = state.newest_stamp(min_len) else {
        return Ok(Progress { clean: None, is_waiting });
    };
    if state.is_held_by_graph() {
        return Ok(Progress { clean: None, is_waiting: true });
    }
    let Some(timeline) = state.timeline().cloned() else {
        return Ok(Progress { clean: Some(CLEAN), is_waiting });
    };
    drop(state);
    let mut is_hopeless = false;
    if may_fence(tiers, backing, cache, &timeline, min_len) {
        is_hopeless = matches!(timeline.cover(newest, need)?, Cover::Unreachable) && timeline.eager;
    }
    let clean = timeline.poll()?;
    Ok(Progress { clean: Some(clean), is_waiting: is_waiting || clean < newest && !is_hopeless })
}

/// Whether this thread should fence a cache's free ranges of about `min_len` or more, or else leave that
/// to the thread that uses its stream.
fn may_fence(
    tiers: &Tiers,
    backing: &Backing,
    cache: &Cache,
    timeline: &Timeline,
    min_len: usize,
) -> bool {
    if !timeline.stream.is_used_elsewhere() {
        return true;
    }
    tiers.is_shared.store(true, Ordering::Relaxed);
    let fenced = timeline.fenced();
    let unfenced = cache.lock().unfenced(min_len, fenced);
    unfenced != Unfenced::default() && (timeline.on_wanted(unfenced) || backing.is_closing())
}

/// Returns idle memory to the driver, and says how much. Queued work gets a moment to finish.
pub(super) fn trim(tiers: &Tiers) -> Result<usize> {
    let (mut released, mut backoff) = (0, Backoff::new(TRIM_GRACE));
    while trim_pass(tiers, &mut released)? && backoff.pause() {}
    Ok(released)
}

pub(super) fn trim_once(tiers: &Tiers) -> Result<bool> {
    trim_pass(tiers, &mut 0)
}

fn trim_pass(tiers: &Tiers, released: &mut usize) -> Result<bool> {
    let (mut backing, _polling) = (tiers.heap.backing(), about_to_poll());
    let before = tiers.heap.reserved();
    let is_waiting = all(tiers, &backing);
    tiers.caches.retire(|_| true);
    let trimmed = backing.trim();
    *released += before - tiers.heap.reserved();
    trimmed.and(is_waiting)
}
