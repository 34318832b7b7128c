//! Says when the host polls for work to finish, as opposed to asking once in passing.
//!
//! A real GPU gets on with its work either way. A simulated stream runs only when something waits for
//! it, so it would keep a polling loop waiting for ever.

use std::cell::Cell;

use crate::sync::thread_local;

#[cfg(not(loom))]
thread_local!(static POLLING: Cell<bool> = const { Cell::new(false) });
#[cfg(loom)]
thread_local!(static POLLING: Cell<bool> = Cell::new(false));

/// Holds whether the thread was polling before.
#[must_use]
pub(crate) struct Polling(bool);

/// Until the guard drops, a query of an event on this thread counts as waiting for that event.
pub(crate) fn about_to_poll() -> Polling {
    Polling(POLLING.with(|polling| polling.replace(true)))
}

pub(crate) fn is_polling() -> bool {
    POLLING.with(Cell::get)
}

impl Drop for Polling {
    fn drop(&mut self) {
        POLLING.with(|polling| polling.set(self.0));
    }
}
