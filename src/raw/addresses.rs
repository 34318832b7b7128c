//! The ordered index of live blocks.

use std::collections::BTreeMap;

use crossbeam_utils::CachePadded;

use crate::sync::unmodelled::{Mutex, MutexGuard};

/// A prime, so that blocks at regular distances still spread over all the shards.
const SHARDS: usize = 31;
/// Addresses in one stretch of this size share a shard. It is the least that a cache takes at once,
/// so threads on different streams seldom meet.
const STRETCH: usize = 64 << 10;

/// Values by address. A shard's lock is held only for one step in its tree.
pub(super) struct Addresses<V>([CachePadded<Mutex<BTreeMap<usize, V>>>; SHARDS]);

impl<V: Clone> Addresses<V> {
    pub(super) fn new() -> Self {
        Self(Default::default())
    }

    /// The part of the index that has, or would have, the value at exactly `address`.
    pub(super) fn shard(&self, address: usize) -> MutexGuard<'_, BTreeMap<usize, V>> {
        self.0[address / STRETCH % SHARDS].lock()
    }

    /// Takes out the values that are `unwanted`.
    pub(super) fn extract(&self, unwanted: impl Fn(&V) -> bool) -> Vec<V> {
        let mut taken = Vec::new();
        for shard in &self.0 {
            shard.lock().retain(|_, value| {
                let goes = unwanted(value);
                taken.extend(goes.then(|| value.clone()));
                !goes
            });
        }
        taken
    }

    /// The value at the highest address that is not above `address`.
    pub(super) fn at_or_below(&self, address: usize) -> Option<V> {
        let nearest = self.0.iter().filter_map(|shard| {
            shard.lock().range(..=address).next_back().map(|(&start, value)| (start, value.clone()))
        });
        nearest.max_by_key(|&(start, _)| start).map(|(_, value)| value)
    }
}
