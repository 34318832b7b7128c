//! Whether a partition may be used, and who is in the middle of doing so.

use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::sync::unmodelled::{AtomicBool, AtomicUsize};
use crate::sync::{Backoff, Ordering::SeqCst};

#[derive(Default)]
pub(crate) struct Wakefulness {
    is_asleep: AtomicBool,
    users: AtomicUsize,
}

/// The partition's memory stays where it is until this drops. A thread may hold several.
pub(crate) struct Awake(Arc<Wakefulness>);

impl Wakefulness {
    pub(crate) fn is_asleep(&self) -> bool {
        self.is_asleep.load(SeqCst)
    }

    pub(crate) fn stay_awake(self: &Arc<Self>) -> Result<Awake> {
        self.users.fetch_add(1, SeqCst);
        Some(Awake(self.clone())).filter(|_| !self.is_asleep()).ok_or(Error::Asleep)
    }

    /// Refuses new users, and waits for the present ones.
    pub(crate) fn fall_asleep(&self) {
        self.is_asleep.store(true, SeqCst);
        let mut backoff = Backoff::new(Duration::MAX);
        while self.users.load(SeqCst) > 0 && backoff.pause() {}
    }

    pub(crate) fn wake(&self) {
        self.is_asleep.store(false, SeqCst);
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, SeqCst);
    }
}
