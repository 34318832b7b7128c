//! Taking idle memory off the caches, once no queued work can touch it.
//!
//! A function that takes a [`Backing`] needs it held, so that no cache is retired meanwhile. One that
//! returns a `bool` says whether some memory is still waiting for work or a graph to end.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::sync::Arc;

use super::tiers::Tiers;
use crate::backend::{StreamKind, about_to_poll};
use crate::cache::{BlockSpec, Cache, IdleRange, Pick, Spare};
use crate::error::Result;
use crate::heap::{Backing, FreeList, PartitionId, Zone};
use crate::order::{CLEAN, Cover, GRAPH_ONLY, Home, Need};
use crate::policy::{AT_WORK_WITHIN, BASE_PAGE, SMALL, Unfenced, WORTH_RECLAIMING};
use crate::sync::{Ordering, spin_until};
use crate::thread::ThreadId;

const ALL: Pick = Pick::AtLeast(0);

/// Before the heap grows: takes the finished memory of other caches, until `serve` succeeds.
pub(super) fn from_lenders<R>(
    tiers: &Tiers,
    asking: &Cache,
    spec: &BlockSpec,
    serve: impl Fn(&mut FreeList) -> Option<R>,
) -> Option<R> {
    let key = asking.lock().key();
    let lenders = tiers.lenders.some(&tiers.caches, key);
    let take = |cache: &Cache, pick| {
        cache.poll_briefly();
        let taken = from_and_then(tiers, cache, pick, Need::AvoidGrowth, &serve);
        if cache.lock().holds_little() {
            tiers.lenders.remove_if_poor(cache);
        }
        taken.ok()?.1
    };
    // Large blocks are few and hold most of the bytes, so in a tight heap the caches share them.
    if spec.zone == Zone::Main && tiers.is_tight(spec.len) {
        // A cache that alone has such blocks packs them best by itself, and needs no events for that. Its
        // lenders are marked all the same, for the sake of the next step.
        let has_rival = lenders.iter().any(|cache| cache.lock().has_large_blocks());
        let sharing = has_rival.then_some(&asking).into_iter().chain(&lenders);
        if let served @ Some(_) = sharing.clone().find_map(|cache| take(cache, Pick::Large)) {
            return served;
        }
        // A framework's fence covers the whole context, which is seldom idle.
        if asking.home().is_none_or(|home| home.stream.kind != StreamKind::Framework) {
            sharing.for_each(|cache| cache.lock().share_large_blocks());
        }
    }
    // Caches that share those also share the gaps between their small blocks.
    if spec.zone == Zone::Small && tiers.is_tight(SMALL) {
        let mut sharing = lenders.iter().filter(|cache| cache.lock().spend_shared_requests(0));
        let served = sharing.find_map(|cache| take(cache, ALL));
        if served.is_some() {
            return served;
        }
    }
    let mut offers: Vec<(&Cache, Spare)> =
        lenders.into_iter().filter_map(|it| offer(tiers, it)).collect();
    let is_plenty = offers.iter().map(|(_, spare)| spare.bytes).sum::<usize>() > WORTH_RECLAIMING;
    offers.retain(|(_, spare)| is_plenty || spare.is_abandoned);
    if offers.iter().any(|(_, spare)| spare.user != Some(ThreadId::current())) {
        spin_until(AT_WORK_WITHIN, || false);
        offers.retain(|(cache, spare)| cache.lock().total_requested() == spare.total_requested);
    }
    offers.sort_by_key(|(_, spare)| Reverse(spare.bytes));
    offers.into_iter().find_map(|(cache, spare)| take(cache, Pick::AtLeast(spare.min_len)))
}

fn offer<'a>(tiers: &Tiers, cache: &'a Cache) -> Option<(&'a Cache, Spare)> {
    let is_abandoned = cache.home().is_some_and(|home| home.is_abandoned());
    let mut state = cache.lock();
    let (spare, is_poor) = (state.spare(is_abandoned), state.holds_little());
    drop(state);
    is_poor.then(|| tiers.lenders.remove_if_poor(cache));
    Some((cache, spare?))
}

/// Gives a capture in a partition the scratch of that partition's other captures.
pub(super) fn from_earlier_captures(tiers: &Tiers, _: &Backing, asking: &Cache, home: &Home) {
    let partition = asking.lock().key().partition;
    let id_of = |home: &Home| home.graph.as_ref().map(|graph| graph.id);
    for cache in tiers.caches.iter().filter(|cache| cache.lock().key().partition == partition) {
        let is_earlier = |other: &Arc<Home>| id_of(other).is_some() && id_of(other) < id_of(home);
        let Some(other) = cache.home().filter(is_earlier) else { continue };
        let (is_in_order, passed) = (home.follows(&other), other.timeline.passed());
        let ranges = cache.lock().drain(ALL, if is_in_order { u64::MAX } else { passed });
        if !ranges.is_empty() {
            home.inherit_graphs(&other);
        }
        for mut range in ranges {
            // It is not clean, since a page that a graph can touch must not move.
            range.stamp =
                if range.stamp <= passed { range.stamp.min(GRAPH_ONLY) } else { range.stamp };
            asking.lock().put_back(range);
        }
    }
}

/// Takes the memory of the streams and graphs that are gone, and lets go of them.
pub(super) fn abandoned(tiers: &Tiers, _: &Backing) {
    let _polling = about_to_poll();
    tiers.caches.retire(|cache| {
        cache.home().is_some_and(|home| home.is_abandoned()) && {
            relieve(tiers, cache, Need::AvoidGrowth);
            from(tiers, cache, ALL, Need::AvoidGrowth).is_ok()
        }
    });
}

/// Takes what it can from every cache. It goes on after a failure, and reports the first.
pub(super) fn all(tiers: &Tiers, _: &Backing, need: Need) -> Result<bool> {
    let reclaim = |cache| {
        relieve(tiers, cache, need);
        from(tiers, cache, ALL, need)
    };
    let outcomes: Vec<_> = tiers.caches.iter().map(reclaim).collect();
    outcomes.into_iter().try_fold(false, |so_far, is_waiting| Ok(so_far | is_waiting?))
}

/// The same from the caches of one partition. What it cannot take stays where it is.
pub(super) fn partition(tiers: &Tiers, _: &Backing, id: PartitionId) {
    let _polling = about_to_poll();
    for cache in tiers.caches.iter().filter(|cache| cache.lock().key().partition == id) {
        relieve(tiers, cache, Need::Pressure);
        _ = from(tiers, cache, ALL, Need::AvoidGrowth);
    }
}

/// Puts the finished ranges that could give a page on the free list, from a cache and its lenders.
pub(super) fn pages(tiers: &Tiers, asking: &Cache) {
    let key = asking.lock().key();
    for cache in tiers.lenders.some(&tiers.caches, key).into_iter().chain([asking]) {
        cache.poll_briefly();
        _ = from(tiers, cache, Pick::AtLeast(BASE_PAGE), Need::AvoidGrowth);
    }
}

/// Only learns what has finished. A cache whose fences fail keeps its memory, and the others may still
/// have enough.
pub(super) fn catch_up_all(tiers: &Tiers, _: &Backing, asking: &Cache, need: Need) -> bool {
    tiers.caches.iter().fold(false, |so_far, cache| {
        relieve(tiers, cache, need);
        // The asking cache can use its own free ranges as they are.
        let pick = if cache.is(asking) { Pick::AtLeast(usize::MAX) } else { ALL };
        so_far | catch_up(tiers, cache, pick, need).is_ok_and(|progress| progress.is_waiting)
    })
}

/// Frees what it can of the blocks that are pending or withheld.
fn relieve(tiers: &Tiers, cache: &Cache, need: Need) {
    tiers.shared.observer().inspect(|observer| observer.on_reclaim(cache, need));
    cache.poll_pending(need);
}

/// Moves those of a cache's picked ranges that are clean to the free list.
pub(super) fn from(tiers: &Tiers, cache: &Cache, pick: Pick, need: Need) -> Result<bool> {
    from_and_then(tiers, cache, pick, need, |_| Some(())).map(|(is_waiting, _)| is_waiting)
}

/// The same, and if the cache has such ranges, `serve` gets the free list before it is unlocked. Threads that share
/// large blocks mostly wait for that lock, and for the list to reach their core (`device/at-limit`).
pub(super) fn from_and_then<R>(
    tiers: &Tiers,
    cache: &Cache,
    pick: Pick,
    need: Need,
    serve: impl FnOnce(&mut FreeList) -> Option<R>,
) -> Result<(bool, Option<R>)> {
    let Progress { clean, home, is_waiting } = catch_up(tiers, cache, pick, need)?;
    let Some(clean) = clean else { return Ok((is_waiting, None)) };
    // Under the free list's lock, so that the memory is never out of sight of a request.
    let mut free_list = tiers.heap.free_list();
    let mut state = cache.lock();
    let is_same = state.still_has(home.as_ref()) && !state.is_held_by_graph();
    let drained = if is_same { state.drain(pick, clean) } else { Vec::new() };
    drop(state);
    drained.iter().for_each(|idle| free_list.put(idle.extent));
    let served = serve(&mut free_list);
    // Before `home`, whose drop can call the driver.
    drop(free_list);
    Ok((is_waiting, served))
}

struct Progress {
    /// The highest clean stamp, if the cache has ranges to give.
    clean: Option<u64>,
    home: Option<Arc<Home>>,
    is_waiting: bool,
}

/// Fences a cache's picked ranges, so that they become clean.
fn catch_up(tiers: &Tiers, cache: &Cache, pick: Pick, need: Need) -> Result<Progress> {
    let mut state = cache.lock();
    let (is_waiting, home) = (state.is_waiting(), state.home().cloned());
    let Some(newest) = state.idle_ranges(pick).map(|range| range.stamp).max() else {
        return Ok(Progress { clean: None, home, is_waiting });
    };
    if state.is_held_by_graph() {
        return Ok(Progress { clean: None, home, is_waiting: true });
    }
    let Some(timeline) = home.as_ref().map(|home| &home.timeline) else {
        return Ok(Progress { clean: Some(CLEAN), home, is_waiting });
    };
    drop(state);
    let (mut clean, mut is_hopeless) = (timeline.passed(), false);
    if newest > clean {
        let unfenced = |fenced| unfenced(cache.lock().idle_ranges(pick), fenced);
        if home.as_ref().is_some_and(|home| may_fence(tiers, home, unfenced)) {
            is_hopeless =
                matches!(timeline.cover(newest, need)?, Cover::Unreachable) && timeline.eager;
        }
        clean = timeline.poll()?;
    }
    Ok(Progress {
        clean: Some(clean),
        is_waiting: is_waiting || clean < newest && !is_hopeless,
        home,
    })
}

/// Whether this thread should fence a cache's memory, or else leave that to the thread that uses its stream.
pub(super) fn may_fence(
    tiers: &Tiers,
    home: &Home,
    unfenced: impl FnOnce(u64) -> Unfenced,
) -> bool {
    if !home.stream.is_used_elsewhere() {
        return true;
    }
    tiers.timelines.on_wanted_elsewhere();
    let unfenced = unfenced(home.timeline.fenced());
    unfenced != Unfenced::default()
        && (home.timeline.on_wanted(unfenced) || tiers.is_closing.load(Ordering::Relaxed))
}

/// The bytes of those ranges whose stamps are above `fenced`.
pub(super) fn unfenced(ranges: impl Iterator<Item = IdleRange>, fenced: u64) -> Unfenced {
    let mut bytes = Unfenced::default();
    for range in ranges.filter(|range| range.stamp > fenced) {
        *if range.zone == Zone::Small { &mut bytes.small } else { &mut bytes.large } +=
            range.extent.len;
    }
    bytes
}
