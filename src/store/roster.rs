//! The names of a pool's workers, so that a block's label can name one with a number.
#![forbid(unsafe_code)]

use std::sync::Arc;

use slab::Slab;

use crate::process::ForkEpoch;
use crate::sync::Mutex;

#[derive(Default)]
pub(crate) struct Roster(Mutex<Slab<Arc<str>>>);

/// A worker's place in the roster, until this drops. It must outlast the worker's blocks.
pub(crate) struct Enrolment {
    roster: Arc<Roster>,
    fork_epoch: ForkEpoch,
    /// Above 0, unless the roster was inherited through a fork.
    pub number: u32,
}

impl Roster {
    pub(crate) fn enrol(self: &Arc<Self>, name: &Arc<str>, fork_epoch: ForkEpoch) -> Enrolment {
        let number =
            if fork_epoch.is_inherited() { 0 } else { self.0.lock().insert(name.clone()) + 1 };
        Enrolment { roster: self.clone(), fork_epoch, number: number as u32 }
    }

    pub(super) fn name(&self, number: u32) -> Option<Arc<str>> {
        let place = number.checked_sub(1)? as usize;
        self.0.lock().get(place).cloned()
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        if !self.fork_epoch.is_inherited() {
            self.roster.0.lock().remove(self.number as usize - 1);
        }
    }
}
