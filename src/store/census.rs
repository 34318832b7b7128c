//! Who holds a store's memory. It is worked out from the live blocks, when someone asks.
#![forbid(unsafe_code)]

use std::time::Duration;

use super::Store;
use crate::range::Extent;
use crate::stats::{Allocation, Owner, Share, Shares, UNTAGGED, Usage};
use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicU64;

/// Figures that only slow paths write.
#[derive(Default)]
pub(crate) struct Counters {
    limit_waits: AtomicU64,
    limit_wait_nanos: AtomicU64,
    /// The requested bytes of all the pinned blocks that a stream has used.
    pub transferred: AtomicU64,
}

impl Counters {
    /// `first` says that the request has not waited before.
    pub(crate) fn note_wait(&self, first: bool, time: Duration) {
        self.limit_waits.fetch_add(first.into(), Ordering::Relaxed);
        self.limit_wait_nanos.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }

    pub(crate) fn waits(&self) -> (u64, Duration) {
        let nanos = self.limit_wait_nanos.load(Ordering::Relaxed);
        (self.limit_waits.load(Ordering::Relaxed), Duration::from_nanos(nanos))
    }
}

/// A live block, or a chunk of CPU scratch, which has no requested bytes of its own.
pub(crate) struct Entry {
    pub allocation: Allocation,
    /// The handle of its home stream.
    pub stream: Option<usize>,
    /// Whether it is pinned, and a stream has used it.
    pub transferred: bool,
}

impl Store {
    pub(crate) fn census(&self) -> Vec<Entry> {
        self.entries(|_| true)
    }

    pub(crate) fn locate(&self, address: u64) -> Option<Allocation> {
        let holds = |extent: Extent| (extent.start as u64..extent.end() as u64).contains(&address);
        self.entries(holds).pop().map(|entry| entry.allocation)
    }

    /// The live blocks whose extents are `wanted`. It looks at every one.
    fn entries(&self, wanted: impl Fn(Extent) -> bool) -> Vec<Entry> {
        if self.shared.fork_epoch.is_inherited() {
            return Vec::new();
        }
        let blocks = self.lanes.iter().flat_map(|lane| lane.live(&wanted));
        let entries = blocks.map(|(extent, label, stream)| Entry {
            allocation: self.shared.describe(extent.start, extent.len, label, stream),
            stream,
            transferred: label.transferred,
        });
        entries.collect()
    }

    /// Each stream lane's handle and figures. A stream has several if it has captured graphs.
    pub(crate) fn streams(&self) -> Vec<(usize, Usage)> {
        if self.shared.fork_epoch.is_inherited() {
            return Vec::new();
        }
        let streams = self.lanes.iter().filter_map(|lane| {
            let handle = lane.lock().timeline.as_ref()?.stream.raw.handle;
            let mut usage = Usage::default();
            lane.tally(&mut usage);
            usage.total_requested_bytes -=
                lane.lock().requested_before.min(usage.total_requested_bytes);
            Some((handle, usage))
        });
        streams.collect()
    }

    /// The few who hold the most.
    pub(super) fn biggest_holders(&self) -> Vec<Share> {
        let mut holders = holders(self.census().iter().map(|entry| &entry.allocation));
        holders.truncate(5);
        holders
    }

    /// Warns of the blocks that outlive the store's owner.
    pub(super) fn warn_of_leaks(&self) {
        if tracing::enabled!(tracing::Level::WARN) {
            for Share { name, live_blocks, live_bytes, .. } in self.biggest_holders() {
                let residency = self.shared.residency;
                tracing::warn!(%residency, holder = name, live_blocks, live_bytes, "live at the pool's end");
            }
        }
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
    shares.ranked(|(tag, owner)| holder_name(tag, owner))
}

pub(crate) fn holder_name(tag: Option<&str>, owner: &Owner) -> String {
    let tag = tag.unwrap_or(UNTAGGED);
    match owner {
        Owner::Host => tag.into(),
        Owner::Stream(_) => format!("{tag} on {owner}"),
        Owner::Worker(_) => format!("{tag} of worker {owner}"),
    }
}
