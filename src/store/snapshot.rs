//! What a store holds, and for whom. It is worked out from the caches, when someone asks.
#![forbid(unsafe_code)]

use super::observer::LiveBlock;
use super::tiers::Tiers;
use crate::cache::{BlockInfo, Cache, CacheState, Pick};
use crate::error::OutOfMemory;
use crate::heap::{Backing, PartitionId, coalesce};
use crate::policy::{BASE_PAGE, KEPT};
use crate::range::Extent;
use crate::stats::{Allocation, Headroom, Owner, Share, Shares, UNTAGGED, Usage};

/// A forked child sees none, since their locks may be held for ever there.
pub(super) fn caches(tiers: &Tiers) -> impl Iterator<Item = &Cache> {
    (!tiers.shared.fork_epoch.is_inherited()).then(|| tiers.caches.iter()).into_iter().flatten()
}

/// The figures of one partition or of all, without asking the driver what has finished.
pub(super) fn usage(tiers: &Tiers, only: Option<PartitionId>) -> Usage {
    let mut usage = Usage::default();
    if !tiers.shared.fork_epoch.is_inherited() {
        let states = tiers.caches.iter().map(Cache::lock);
        let wanted = states.filter(|state| only.is_none_or(|only| state.key().partition == only));
        wanted.for_each(|state| state.add_usage(&mut usage));
        tiers.heap.add_usage(&mut usage, only);
        let own = only.and_then(|partition| tiers.partitions.get(partition));
        let peak = own.as_ref().map_or(&tiers.shared.totals, |it| &it.totals).peak();
        usage.peak_live_bytes = peak.min(usage.peak_reserved_bytes).max(usage.live_bytes);
    }
    usage
}

/// What the cached memory is good for, if the heap can reserve up to `ceiling`.
pub(super) fn headroom(tiers: &Tiers, backing: &Backing, ceiling: usize) -> Headroom {
    // Shorter ranges are too many to look at, and seldom add up to a page.
    let free_list = tiers.heap.free_list();
    let (mut runs, mut longest) =
        (free_list.extents(KEPT).collect::<Vec<_>>(), free_list.longest());
    drop(free_list);
    for mut state in tiers.caches.iter().map(Cache::lock).filter(|state| state.is_within_reach()) {
        runs.extend(state.idle_ranges(Pick::AtLeast(KEPT)).map(|range| range.extent));
        longest = longest.max(state.longest_idle());
    }
    // Memory that has moved since the free list was read would be here twice.
    runs.sort_unstable();
    runs.dedup_by(|next, run| next.start < run.end());
    let runs = coalesce(runs);
    let whole = backing.whole_bytes(&runs);
    let fresh = (whole + backing.room(ceiling)) / BASE_PAGE * BASE_PAGE;
    Headroom {
        stranded: usage(tiers, None).cached_bytes.saturating_sub(whole),
        largest_fit: runs.iter().map(|run| run.len).fold(longest.max(fresh), usize::max),
        largest_fresh: fresh,
    }
}

/// Describes the live blocks that `pick` finds in each cache.
pub(super) fn blocks<I: IntoIterator<Item = (Extent, BlockInfo)>>(
    tiers: &Tiers,
    pick: impl Fn(&mut CacheState) -> I,
) -> impl Iterator<Item = LiveBlock> {
    caches(tiers).flat_map(move |cache| {
        let mut state = cache.lock();
        let home = state.home().cloned();
        let picked = pick(&mut state).into_iter();
        picked.map(move |(extent, info)| {
            tiers.shared.describe(extent.start, extent.len, info, home.as_deref())
        })
    })
}

/// The few who hold the most.
pub(super) fn biggest_holders(tiers: &Tiers) -> Vec<Share> {
    let mut shares = Shares::new();
    for state in caches(tiers).map(Cache::lock).filter(|state| !state.is_asleep()) {
        let (stream, holders) = (state.home().map(|home| home.stream.raw), state.holders());
        drop(state);
        for holder in holders {
            let share = shares.of((holder.tag, tiers.shared.owner(holder.worker, stream)));
            share.live_blocks += holder.blocks;
            share.live_bytes += holder.bytes;
        }
    }
    let mut holders = shares.ranked(|(tag, owner)| name_of(tag, &owner));
    holders.truncate(5);
    holders
}

/// The caller does not hold the backing.
pub(super) fn out_of_memory(
    tiers: &Tiers,
    requested_bytes: usize,
    at_limit: bool,
    ceiling: usize,
) -> OutOfMemory {
    OutOfMemory {
        residency: tiers.shared.residency,
        requested_bytes,
        usage: usage(tiers, None),
        at_limit,
        holders: biggest_holders(tiers),
        headroom: headroom(tiers, &tiers.heap.backing(), ceiling),
        may_wait: false,
        overflow: None,
    }
}

/// The blocks by tag and owner together, the largest first. A chunk of CPU scratch counts whole.
pub(crate) fn holders<'a>(blocks: impl Iterator<Item = &'a Allocation>) -> Vec<Share> {
    let mut shares = Shares::new();
    for block in blocks {
        let bytes =
            if block.requested_bytes > 0 { block.requested_bytes } else { block.reserved_bytes };
        shares.count((block.tag, &block.owner), bytes);
    }
    shares.ranked(|(tag, owner)| name_of(tag, owner))
}

fn name_of(tag: Option<&str>, owner: &Owner) -> String {
    let tag = tag.unwrap_or(UNTAGGED);
    match owner {
        Owner::Host => tag.into(),
        Owner::Stream(_) => format!("{tag} on {owner}"),
        Owner::Worker(_) => format!("{tag} of worker {owner}"),
    }
}
