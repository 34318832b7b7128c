//! The live blocks of a store that is being debugged, and what each holder has had.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::checked::Guards;
use crate::stats::{Owner, Shares, UNTAGGED};
use crate::store::LiveBlock;

#[derive(Default)]
pub(crate) struct Ledger {
    live: BTreeMap<u64, (LiveBlock, Option<Guards>)>,
    tags: BTreeMap<&'static str, History>,
    workers: BTreeMap<Arc<str>, History>,
    streams: BTreeMap<usize, History>,
}

#[derive(Clone, Copy, Default)]
struct History {
    live: usize,
    peak: usize,
    total: u64,
}

impl Ledger {
    /// `old_bytes` of it were asked for before, if it has only changed.
    pub(super) fn on_allocate(
        &mut self,
        block: LiveBlock,
        guards: Option<Guards>,
        old_bytes: usize,
    ) {
        let bytes = block.allocation.requested_bytes;
        self.update(&block, |history| {
            history.live += bytes;
            history.peak = history.peak.max(history.live);
            history.total += bytes.saturating_sub(old_bytes) as u64;
        });
        self.live.insert(block.allocation.address, (block, guards));
    }

    pub(super) fn on_free(&mut self, address: u64) -> Option<(LiveBlock, Option<Guards>)> {
        let (block, guards) = self.live.remove(&address)?;
        self.update(&block, |history| history.live -= block.allocation.requested_bytes);
        Some((block, guards))
    }

    pub(super) fn address_in(&self, extent: Range<u64>) -> Option<u64> {
        self.live.range(extent).next().map(|(&address, _)| address)
    }

    pub(super) fn guards(&self) -> Vec<Guards> {
        self.live.values().filter_map(|&(_, guards)| guards).collect()
    }

    /// Adds the peaks and the totals, which only a ledger knows.
    pub(crate) fn add_history(
        &self,
        streams: &mut Shares<usize>,
        workers: &mut Shares<Arc<str>>,
        tags: &mut Shares<&'static str>,
    ) {
        fn add<K: Ord + Clone>(from: &BTreeMap<K, History>, to: &mut Shares<K>) {
            for (key, history) in from {
                let share = to.of(key.clone());
                share.peak_live_bytes = Some(history.peak);
                share.total_requested_bytes = Some(history.total);
            }
        }
        add(&self.streams, streams);
        add(&self.workers, workers);
        add(&self.tags, tags);
    }

    fn update(&mut self, block: &LiveBlock, change: impl Fn(&mut History)) {
        change(history(&mut self.tags, block.allocation.tag.unwrap_or(UNTAGGED)));
        if let Owner::Worker(name) = &block.allocation.owner {
            change(history(&mut self.workers, name.clone()));
        }
        if let Some(stream) = block.stream {
            change(history(&mut self.streams, stream.handle));
        }
    }
}

/// A program may name a new worker for every task. So once there are many, those that have nothing
/// live are forgotten whenever their number reaches a power of two.
fn history<K: Ord>(all: &mut BTreeMap<K, History>, key: K) -> &mut History {
    if all.len() >= 4096 && all.len().is_power_of_two() && !all.contains_key(&key) {
        all.retain(|_, history| history.live > 0);
    }
    all.entry(key).or_default()
}
