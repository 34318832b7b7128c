//! Giving memory back to the driver: on request, for a new limit, or because it has long been idle.
#![forbid(unsafe_code)]

use std::time::Duration;

use bytesize::ByteSize;

use super::tiers::Tiers;
use super::{reclaim, snapshot};
use crate::backend::about_to_poll;
use crate::cache::Cache;
use crate::error::{Error, Result};
use crate::heap::Backing;
use crate::order::{CLEAN, Need};
use crate::policy::{BASE_PAGE, GENTLE_GRACE, SEGMENT_GRACE, TRIM_GRACE};
use crate::sync::{Backoff, Ordering};

/// Returns idle memory until at most `target` is reserved, and says how much. Queued work gets a moment to
/// finish.
pub(super) fn to(tiers: &Tiers, target: usize) -> Result<usize> {
    within(tiers, target, TRIM_GRACE, Need::Pressure)
}

/// The same where nobody asked for it: it takes only what has finished, and makes no stream wait.
pub(super) fn gently(tiers: &Tiers, target: usize) -> Result<usize> {
    within(tiers, target, GENTLE_GRACE, Need::AvoidGrowth)
}

fn within(tiers: &Tiers, target: usize, grace: Duration, need: Need) -> Result<usize> {
    let (mut released, mut backoff) = (0, Backoff::new(grace));
    loop {
        let mut backing = tiers.heap.backing();
        let is_waiting = pass(tiers, &mut backing, target, need)?;
        released += backing.released();
        drop(backing);
        if !is_waiting || target > 0 && tiers.heap.reserved() <= target || !backoff.pause() {
            return Ok(released);
        }
    }
}

/// Returns what is idle now, and says whether more is waiting for work to end.
pub(super) fn once(tiers: &Tiers) -> Result<bool> {
    pass(tiers, &mut tiers.heap.backing(), 0, Need::Pressure)
}

fn pass(tiers: &Tiers, backing: &mut Backing, target: usize, need: Need) -> Result<bool> {
    if target > 0 && tiers.heap.reserved() <= target {
        return Ok(false);
    }
    let _polling = about_to_poll();
    let is_waiting = reclaim::all(tiers, backing, need);
    tiers.caches.retire(|_| true);
    forget_idle_sleepers(tiers, backing);
    let is_closing = tiers.is_closing.load(Ordering::Relaxed);
    let trimmed = if is_closing { backing.release_idle() } else { backing.trim_to(target) };
    trimmed.and(is_waiting)
}

/// Drops the copies of the sleeping pages that have been freed, unless their partition is on the move.
fn forget_idle_sleepers(tiers: &Tiers, backing: &mut Backing) {
    for partition in tiers.partitions.asleep() {
        if let Some(Some(slumber)) = partition.slumber.try_lock().as_deref_mut() {
            backing
                .forget_idle_sleepers(partition.id)
                .iter()
                .for_each(|page| _ = slumber.backups.remove(page));
        }
    }
}

/// The old limit stays unless the heap can get down to the new one.
pub(super) fn set_limit(tiers: &Tiers, bytes: usize) -> Result<()> {
    let mut backoff = Backoff::new(SEGMENT_GRACE.max(tiers.settings.timeout));
    loop {
        let mut backing = tiers.heap.backing();
        backing.settle();
        let live: usize = snapshot::usage(tiers, None).live_bytes;
        let is_waiting = live <= bytes && pass(tiers, &mut backing, bytes, Need::Pressure)?;
        if backing.set_limit(bytes) {
            tiers.shared.queue.on_free();
            return Ok(());
        }
        drop(backing);
        if !is_waiting || !backoff.pause() {
            let [limit, live, held] =
                [bytes, live, tiers.heap.reserved()].map(|it| ByteSize(it as u64));
            let residency = tiers.shared.residency;
            return Err(Error::Config(
                format!("the limit on {residency} cannot be {limit}: {live} is live, and {held} is reserved").into(),
            ));
        }
    }
}

/// Returns the memory that no request has needed since the last call.
pub(super) fn stale(tiers: &Tiers) -> Result<()> {
    let (mut backing, _polling) = (tiers.heap.backing(), about_to_poll());
    tiers.caches.iter().for_each(|cache| _ = age(tiers, cache));
    tiers.caches.retire(|cache| cache.home().is_some_and(|home| home.is_abandoned()));
    forget_idle_sleepers(tiers, &mut backing);
    let stale = tiers.heap.free_list().stale_bytes();
    let trimmed = backing.trim_by(stale);
    tiers.heap.free_list().restart_clock();
    trimmed
}

fn age(tiers: &Tiers, cache: &Cache) -> Result<()> {
    cache.poll_pending(Need::AvoidGrowth);
    let home = cache.home();
    let passed = home.as_ref().map_or(Ok(CLEAN), |home| home.timeline.poll())?;
    let (mut free_list, mut state) = (tiers.heap.free_list(), cache.lock());
    if state.is_held_by_graph() || !state.still_has(home.as_ref()) {
        return Ok(());
    }
    state.age(BASE_PAGE, passed).into_iter().for_each(|idle| free_list.put_stale(idle.extent));
    let ageing = state.ageing().to_vec();
    drop((state, free_list));
    if let Some((home, newest)) = home.zip(ageing.iter().map(|range| range.stamp).max())
        && reclaim::may_fence(tiers, &home, |fenced| reclaim::unfenced(ageing.into_iter(), fenced))
    {
        home.stream.watch_next();
        home.timeline.cover(newest, Need::AvoidGrowth)?;
    }
    Ok(())
}
