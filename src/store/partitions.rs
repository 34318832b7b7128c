//! A store's partitions, and the streams that are being served from one.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::backend::StreamKey;
use crate::cache::PeakTotals;
use crate::heap::PartitionId;
use crate::sync::unmodelled::Mutex;

#[derive(Default)]
pub(super) struct Partitions(Mutex<State>);

#[derive(Default)]
struct State {
    ids: BTreeMap<Arc<str>, PartitionId>,
    /// Those of partition 1 come first.
    totals: Vec<Arc<PeakTotals>>,
    /// The latest entry for a stream counts.
    entered: Vec<(StreamKey, PartitionId)>,
}

impl Partitions {
    /// The partition with this name, which is made if it is new.
    pub(super) fn named(&self, name: &Arc<str>, whole: &Arc<PeakTotals>) -> PartitionId {
        let State { ids, totals, .. } = &mut *self.0.lock();
        *ids.entry(name.clone()).or_insert_with(|| {
            totals.push(Arc::new(PeakTotals::within(whole.clone())));
            totals.len() as PartitionId
        })
    }

    /// `None` for what is in no partition.
    pub(super) fn totals(&self, id: PartitionId) -> Option<Arc<PeakTotals>> {
        let place = id.checked_sub(1)? as usize;
        self.0.lock().totals.get(place).cloned()
    }

    pub(super) fn reset_peaks(&self) {
        self.0.lock().totals.iter().for_each(|totals| totals.reset());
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
