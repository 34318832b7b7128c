//! A lock whose holder can let the waiters through in the middle of a long job.
//!
//! The driver is no fairer than a plain lock: a small call waits tens of milliseconds beside a thread that
//! maps page after page. So the long job has to stand still meanwhile.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use crate::sync::unmodelled::AtomicUsize;
use crate::sync::{Backoff, Mutex, MutexGuard, Ordering};

/// How long a job runs before it makes way, and the longest that it gives the waiters to wake.
const TURN: Duration = Duration::from_micros(500);

#[derive(Default)]
pub(super) struct Gate<T> {
    value: Mutex<T>,
    waiting: AtomicUsize,
    /// How many jobs have made way, and are not back yet.
    paused: AtomicUsize,
    /// How many holders wait for those. No job makes way again meanwhile.
    settling: AtomicUsize,
}

pub(super) struct Pass<'a, T> {
    gate: &'a Gate<T>,
    /// `None` only while the lock is let go.
    guard: Option<MutexGuard<'a, T>>,
    since: Instant,
    /// Whether the holder has seen the whole heap, and relies on that.
    is_settled: bool,
}

impl<T> Gate<T> {
    pub(super) fn enter(&self) -> Pass<'_, T> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let guard = self.value.lock();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        self.pass(guard)
    }

    /// For a long job of many short steps: whoever waits already goes first.
    pub(super) fn enter_last(&self) -> Pass<'_, T> {
        let mut backoff = Backoff::new(TURN);
        while !cfg!(loom) && self.waiting.load(Ordering::Relaxed) > 0 && backoff.pause() {}
        self.enter()
    }

    pub(super) fn try_enter(&self) -> Option<Pass<'_, T>> {
        self.value.try_lock().map(|guard| self.pass(guard))
    }

    fn pass<'a>(&'a self, guard: MutexGuard<'a, T>) -> Pass<'a, T> {
        Pass { gate: self, guard: Some(guard), since: Instant::now(), is_settled: false }
    }
}

impl<T> Pass<'_, T> {
    /// Lets the waiters through, if the holder has had its turn.
    pub(super) fn make_way(&mut self) {
        let Gate { waiting, paused, settling, .. } = self.gate;
        let is_wanted = || waiting.load(Ordering::Relaxed) > 0;
        if cfg!(loom)
            || self.is_settled
            || !is_wanted()
            || settling.load(Ordering::Relaxed) > 0
            || self.since.elapsed() < TURN
        {
            return;
        }
        self.let_go_while(paused, TURN, is_wanted);
        self.since = Instant::now();
    }

    /// Waits until no job is paused. From then on the holder keeps the lock.
    pub(super) fn settle(&mut self) {
        let Gate { paused, settling, .. } = self.gate;
        let is_paused = || paused.load(Ordering::Relaxed) > 0;
        while is_paused() {
            self.let_go_while(settling, Duration::MAX, is_paused);
        }
        self.is_settled = true;
    }

    fn let_go_while(&mut self, count: &AtomicUsize, most: Duration, goes_on: impl Fn() -> bool) {
        count.fetch_add(1, Ordering::Relaxed);
        self.guard = None;
        let mut backoff = Backoff::new(most);
        while goes_on() && backoff.pause() {}
        self.guard = Some(self.gate.value.lock());
        count.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<T> Deref for Pass<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl<T> DerefMut for Pass<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.guard.as_mut().expect("the lock is held")
    }
}
