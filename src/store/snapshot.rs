//! What a store holds, and for whom. It is worked out from the caches, when someone asks.
#![forbid(unsafe_code)]

use super::observer::LiveBlock;
use super::tiers::Tiers;
use crate::cache::{BlockInfo, BlockSpec, Cache, CacheState};
use crate::error::{Error, OutOfMemory};
use crate::range::Extent;
use crate::stats::{Allocation, Owner, Share, Shares, UNTAGGED, Usage};

/// A forked child sees none, since their locks may be held for ever there.
pub(super) fn caches(tiers: &Tiers) -> impl Iterator<Item = &Cache> {
    (!tiers.shared.fork_epoch.is_inherited()).then(|| tiers.caches.iter()).into_iter().flatten()
}

/// The figures as they stand, without asking the driver what has finished.
pub(super) fn usage(tiers: &Tiers) -> Usage {
    let mut usage = Usage::default();
    if !tiers.shared.fork_epoch.is_inherited() {
        tiers.caches.iter().for_each(|cache| cache.lock().add_usage(&mut usage));
        tiers.heap.add_usage(&mut usage);
        let peak = tiers.shared.totals.peak().min(usage.peak_reserved_bytes);
        usage.peak_live_bytes = peak.max(usage.live_bytes);
    }
    usage
}

/// Describes the live blocks that `pick` finds in each cache.
pub(super) fn blocks<I: IntoIterator<Item = (Extent, BlockInfo)>>(
    tiers: &Tiers,
    pick: impl Fn(&mut CacheState) -> I,
) -> impl Iterator<Item = LiveBlock> {
    caches(tiers).flat_map(move |cache| {
        let mut state = cache.lock();
        let stream = state.timeline().map(|timeline| timeline.stream.raw);
        let picked = pick(&mut state).into_iter();
        picked.map(move |(extent, info)| {
            tiers.shared.describe(extent.start, extent.len, info, stream)
        })
    })
}

/// The few who hold the most.
pub(super) fn biggest_holders(tiers: &Tiers) -> Vec<Share> {
    let live: Vec<LiveBlock> = blocks(tiers, |state| state.live_blocks()).collect();
    let mut holders = holders(live.iter().map(|block| &block.allocation));
    holders.truncate(5);
    holders
}

pub(super) fn out_of_memory(tiers: &Tiers, spec: &BlockSpec, at_limit: bool) -> Error {
    Error::OutOfMemory(Box::new(OutOfMemory {
        residency: tiers.shared.residency,
        requested_bytes: if spec.info.requested > 0 { spec.info.requested } else { spec.len },
        usage: usage(tiers),
        at_limit,
        holders: biggest_holders(tiers),
    }))
}

/// The blocks by tag and owner together, the largest first. A chunk of CPU scratch counts whole.
pub(crate) fn holders<'a>(blocks: impl Iterator<Item = &'a Allocation>) -> Vec<Share> {
    let mut shares = Shares::new();
    for block in blocks {
        let bytes =
            if block.requested_bytes > 0 { block.requested_bytes } else { block.reserved_bytes };
        shares.count((block.tag, &block.owner), bytes);
    }
    shares.ranked(|(tag, owner)| {
        let tag = tag.unwrap_or(UNTAGGED);
        match owner {
            Owner::Host => tag.into(),
            Owner::Stream(_) => format!("{tag} on {owner}"),
            Owner::Worker(_) => format!("{tag} of worker {owner}"),
        }
    })
}
