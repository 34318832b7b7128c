//! The ordered index of live blocks.

use std::collections::BTreeMap;

use crossbeam_utils::CachePadded;

use crate::sync::unmodelled::{Mutex, MutexGuard};

/// A prime, so that blocks at regular distances still spread over all the shards.
const SHARDS: usize = 31;
/// Addresses in one stretch of this size share a shard. It is the least that a cache takes at once,
/// so threads on different streams seldom meet.
const STRETCH: usize = 64 << 10;

/// Values by address. Each stands for a range that starts there, and no two of those overlap.
pub(crate) struct Addresses<V>([CachePadded<Mutex<BTreeMap<usize, V>>>; SHARDS]);

impl<V> Addresses<V> {
    pub(crate) fn new() -> Self {
        Self(Default::default())
    }

    /// The part of the index that has, or would have, the value at exactly `address`.
    pub(crate) fn shard(&self, address: usize) -> MutexGuard<'_, BTreeMap<usize, V>> {
        self.0[address / STRETCH % SHARDS].lock()
    }

    /// Takes out the values that are `unwanted`.
    pub(crate) fn extract(&self, unwanted: impl Fn(&V) -> bool) -> Vec<V> {
        let mut taken = Vec::new();
        for mut shard in self.shards() {
            let starts = shard.iter().filter(|(_, value)| unwanted(value)).map(|(&start, _)| start);
            taken.extend(starts.collect::<Vec<_>>().iter().filter_map(|start| shard.remove(start)));
        }
        taken
    }

    /// Locks each shard in turn.
    pub(crate) fn shards(&self) -> impl Iterator<Item = MutexGuard<'_, BTreeMap<usize, V>>> {
        self.0.iter().map(|shard| shard.lock())
    }

    /// Visits the value whose range holds `address`, with its start and under its shard's lock.
    pub(crate) fn visit<R>(
        &self,
        address: usize,
        len_of: impl Fn(&V) -> usize,
        visit: impl FnOnce(usize, &mut V) -> R,
    ) -> Option<R> {
        // The nearest stretches are the likeliest to have its start.
        for back in 0..SHARDS {
            let mut shard = self.shard(address.saturating_sub(back * STRETCH));
            if let Some((&start, value)) = shard.range_mut(..=address).next_back()
                && address - start < len_of(value)
            {
                return Some(visit(start, value));
            }
        }
        None
    }
}
