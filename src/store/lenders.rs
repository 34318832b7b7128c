//! The caches that hold enough to be worth a look when another runs short.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use super::shared::Shared;
use crate::cache::{Cache, Key, Table};
use crate::policy::CANDIDATES;
use crate::sync::SpinLock;

/// A cache joins after a miss, which is the only way for it to get memory. It leaves when it is found to
/// hold little. The second field is where the last look stopped.
#[derive(Default)]
pub(super) struct Lenders(SpinLock<(BTreeSet<Key>, Option<Key>)>);

impl Lenders {
    pub(super) fn add(&self, key: Key) {
        self.0.lock().0.insert(key);
    }

    /// Some of the caches beside that of `asking`, in its partition. If there are many, they take turns.
    pub(super) fn some<'a>(&self, caches: &'a Table<Shared>, asking: Key) -> Vec<&'a Cache> {
        let (keys, last) = &mut *self.0.lock();
        let from = last.unwrap_or(Key::VACANT);
        let in_turn = keys.range((Excluded(from), Unbounded)).chain(keys.range(..=from));
        let picked: Vec<Key> = in_turn.take(CANDIDATES).copied().collect();
        *last = if keys.len() > CANDIDATES { picked.last().copied() } else { Some(asking) };
        let find = |key: Key| {
            let cache = caches.find(key).map(|slot| &slot.cache);
            cache.is_none().then(|| keys.remove(&key));
            cache.filter(|_| key != asking && key.partition == asking.partition)
        };
        picked.into_iter().filter_map(find).collect()
    }

    pub(super) fn remove_if_poor(&self, cache: &Cache) {
        let (mut keys, mut state) = (self.0.lock(), cache.lock());
        if state.holds_little() {
            state.on_unlisted();
            keys.0.remove(&state.key());
        }
    }
}
