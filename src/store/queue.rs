//! The requests that are waiting for room, which are served in the order in which they came.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::policy::STALLED;
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicBool, Condvar, Mutex};

pub(super) type Ticket = u64;

#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<State>,
    is_occupied: AtomicBool,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// How many bytes each wants.
    waiters: BTreeMap<Ticket, usize>,
    issued: Ticket,
    /// Counts frees and departures.
    changes: u64,
    /// The fewest bytes that have been in the first waiter's way, and when that was.
    progress: Option<(usize, Instant)>,
}

impl Queue {
    pub(super) fn is_occupied(&self) -> bool {
        self.is_occupied.load(Ordering::Relaxed)
    }

    pub(super) fn join(&self, len: usize) -> Ticket {
        let State { waiters, issued, .. } = &mut *self.state.lock();
        *issued += 1;
        waiters.insert(*issued, len);
        self.is_occupied.store(true, Ordering::Relaxed);
        *issued
    }

    pub(super) fn leave(&self, ticket: Ticket) {
        let mut state = self.state.lock();
        if state.is_first(ticket) {
            state.progress = None;
        }
        state.waiters.remove(&ticket);
        self.is_occupied.store(!state.waiters.is_empty(), Ordering::Relaxed);
        state.changes += 1;
        self.changed.notify_all();
    }

    pub(super) fn on_free(&self) {
        if self.is_occupied() {
            self.state.lock().changes += 1;
            self.changed.notify_all();
        }
    }

    /// A waiter has found that `in_the_way` bytes are live.
    pub(super) fn on_tried(&self, ticket: Ticket, in_the_way: usize) {
        let mut state = self.state.lock();
        if state.is_first(ticket) && state.progress.is_none_or(|(least, _)| in_the_way < least) {
            state.progress = Some((in_the_way, Instant::now()));
        }
    }

    /// Whether the waiter may try now, and a mark for [`sleep`](Self::sleep).
    pub(super) fn look(&self, ticket: Ticket) -> (bool, u64) {
        let state = self.state.lock();
        let is_stalled = state.progress.is_some_and(|(_, since)| since.elapsed() >= STALLED);
        let is_smaller = state.waiters.values().next() > state.waiters.get(&ticket);
        (state.is_first(ticket) || is_stalled && is_smaller, state.changes)
    }

    /// Sleeps until something has changed since `mark`, or for `most`.
    pub(super) fn sleep(&self, mark: u64, most: Duration) {
        let state = self.state.lock();
        if state.changes == mark {
            drop(self.changed.wait_for(state, most));
        }
    }
}

impl State {
    fn is_first(&self, ticket: Ticket) -> bool {
        self.waiters.keys().next() == Some(&ticket)
    }
}
