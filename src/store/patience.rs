//! How one request waits for room.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::queue::Ticket;
use super::shared::Shared;
use crate::error::Result;
use crate::sync::Backoff;

pub(super) struct Patience<'a> {
    shared: &'a Shared,
    len: usize,
    timeout: Duration,
    /// It starts with the first wait.
    clock: Option<Backoff>,
    /// Its place in the queue, and what it last saw there.
    place: Option<(Ticket, u64)>,
    has_waited: bool,
}

impl<'a> Patience<'a> {
    /// A request that may wait goes behind those that are waiting already.
    pub(super) fn new(shared: &'a Shared, len: usize, timeout: Duration) -> Self {
        let mut new = Self { shared, len, timeout, clock: None, place: None, has_waited: false };
        if shared.queue.is_occupied() {
            new.join();
        }
        new
    }

    fn join(&mut self) {
        // Loom cannot see the queue.
        if self.place.is_none() && !self.timeout.is_zero() && !cfg!(loom) {
            self.shared.divert(1);
            self.place = Some((self.shared.queue.join(self.len), u64::MAX));
        }
    }

    pub(super) fn has_waited(&self) -> bool {
        self.has_waited
    }

    /// Sleeps until it is the request's turn to try, or its time is up: then it has one last try. After each
    /// wait, `check` can end the request.
    pub(super) fn await_turn(&mut self, check: impl Fn() -> Result<()>) -> Result<()> {
        loop {
            self.has_waited.then(&check).transpose()?;
            let Some((ticket, mark)) = &mut self.place else { return Ok(()) };
            let is_due;
            (is_due, *mark) = self.shared.queue.look(*ticket);
            if is_due || !self.sleep(Duration::ZERO) {
                return Ok(());
            }
        }
    }

    /// After a try that found `in_the_way` bytes live: sleeps a little, or returns false if both the
    /// timeout and the `grace` are over.
    pub(super) fn pause(&mut self, in_the_way: usize, grace: Duration) -> bool {
        self.join();
        self.place.inspect(|&(ticket, _)| self.shared.queue.on_tried(ticket, in_the_way));
        self.sleep(grace)
    }

    fn sleep(&mut self, grace: Duration) -> bool {
        let (queue, place, started) = (&self.shared.queue, self.place, Instant::now());
        let clock = self.clock.get_or_insert_with(|| Backoff::new(Duration::ZERO));
        let has_slept =
            clock.ending_after(self.timeout.max(grace)).pause_with(|time| match place {
                Some((_, mark)) => queue.sleep(mark, time),
                None => std::thread::sleep(time),
            });
        if has_slept {
            let requests = u64::from(!std::mem::replace(&mut self.has_waited, true));
            self.shared.on_waited(requests, started.elapsed());
        }
        has_slept
    }
}

impl Drop for Patience<'_> {
    fn drop(&mut self) {
        if let Some((ticket, _)) = self.place {
            self.shared.queue.leave(ticket);
            self.shared.divert(-1);
        }
    }
}
