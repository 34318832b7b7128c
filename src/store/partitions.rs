//! A store's partitions, and the streams that are being served from one.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use super::block::RawBlock;
use crate::backend::StreamKey;
use crate::cache::PeakTotals;
use crate::heap::PartitionId;
use crate::order::Wakefulness;
use crate::range::Extent;
use crate::sync::unmodelled::Mutex;

#[derive(Default)]
pub(super) struct Partitions(Mutex<State>);

#[derive(Default)]
struct State {
    ids: BTreeMap<Arc<str>, PartitionId>,
    /// Partition 1 comes first.
    all: Vec<Arc<PartitionState>>,
    /// The latest entry for a stream counts.
    entered: Vec<(StreamKey, PartitionId)>,
}

pub(super) struct PartitionState {
    pub id: PartitionId,
    pub totals: Arc<PeakTotals>,
    pub wakefulness: Arc<Wakefulness>,
    /// `None` while it is awake. Whoever moves its memory holds this, and takes the backing after it.
    pub slumber: Mutex<Option<Slumber>>,
}

/// What the pages of a sleeping partition are to hold when it wakes.
#[derive(Default)]
pub(super) struct Slumber {
    /// A page with none still has its own memory and contents, unless they are discarded.
    pub backups: BTreeMap<Extent, RawBlock>,
    pub is_discarded: bool,
}

impl Partitions {
    /// The partition with this name, which is made if it is new.
    pub(super) fn named(&self, name: &Arc<str>, whole: &Arc<PeakTotals>) -> PartitionId {
        let State { ids, all, .. } = &mut *self.0.lock();
        *ids.entry(name.clone()).or_insert_with(|| {
            let (id, totals) =
                (all.len() as PartitionId + 1, Arc::new(PeakTotals::within(whole.clone())));
            let (wakefulness, slumber) = Default::default();
            all.push(Arc::new(PartitionState { id, totals, wakefulness, slumber }));
            id
        })
    }

    /// `None` for what is in no partition.
    pub(super) fn get(&self, id: PartitionId) -> Option<Arc<PartitionState>> {
        let place = id.checked_sub(1)? as usize;
        self.0.lock().all.get(place).cloned()
    }

    pub(super) fn asleep(&self) -> Vec<Arc<PartitionState>> {
        self.0.lock().all.iter().filter(|it| it.wakefulness.is_asleep()).cloned().collect()
    }

    pub(super) fn reset_peaks(&self) {
        self.0.lock().all.iter().for_each(|partition| partition.totals.reset());
    }

    pub(super) fn enter(&self, stream: StreamKey, id: PartitionId) {
        self.0.lock().entered.push((stream, id));
    }

    pub(super) fn leave(&self, stream: StreamKey, id: PartitionId) {
        let entered = &mut self.0.lock().entered;
        let place = entered.iter().rposition(|&entry| entry == (stream, id));
        entered.remove(place.expect("it has entered"));
    }

    /// 0 if the stream has entered none.
    pub(super) fn of(&self, stream: StreamKey) -> PartitionId {
        self.0.lock().entered.iter().rfind(|&&(key, _)| key == stream).map_or(0, |&(_, id)| id)
    }
}
