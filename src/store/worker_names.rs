//! The names of a pool's workers, so that a block can name one with a number.
#![forbid(unsafe_code)]

use std::sync::Arc;

use slab::Slab;

use crate::process::ForkEpoch;
use crate::sync::Mutex;

#[derive(Default)]
pub(crate) struct WorkerNames(Mutex<Slab<Arc<str>>>);

/// Keeps a name in the list until it drops. It must outlast the worker's blocks.
pub(crate) struct WorkerName {
    names: Arc<WorkerNames>,
    fork_epoch: ForkEpoch,
    /// Above 0, unless the list was inherited through a fork.
    pub number: u32,
}

impl WorkerNames {
    pub(crate) fn add(self: &Arc<Self>, name: &Arc<str>, fork_epoch: ForkEpoch) -> WorkerName {
        let number =
            if fork_epoch.is_inherited() { 0 } else { self.0.lock().insert(name.clone()) + 1 };
        WorkerName { names: self.clone(), fork_epoch, number: number as u32 }
    }

    pub(super) fn get(&self, number: u32) -> Option<Arc<str>> {
        let place = number.checked_sub(1)? as usize;
        self.0.lock().get(place).cloned()
    }
}

impl Drop for WorkerName {
    fn drop(&mut self) {
        if !self.fork_epoch.is_inherited() {
            self.names.0.lock().remove(self.number as usize - 1);
        }
    }
}
