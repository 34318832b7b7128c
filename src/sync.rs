//! Every lock and atomic in the crate, so that `--cfg loom` can swap in the model checker's.

#[cfg(not(loom))]
mod bias;
mod locks;
#[cfg(not(loom))]
mod spin;
#[cfg(not(loom))]
mod spin_wait;

use std::time::Duration;

pub(crate) use std::sync::atomic::Ordering;

#[cfg(not(loom))]
pub(crate) use {
    bias::{prepare_bias, take_bias_slot},
    locks::{Mutex, MutexGuard},
    spin::{SpinGuard, SpinLock},
    std::sync::OnceLock,
    std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize},
    std::thread_local,
};

#[cfg(loom)]
pub(crate) use {
    loom::sync::MutexGuard,
    loom::sync::MutexGuard as SpinGuard,
    loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize},
    loom::thread_local,
    modelled::{
        Mutex, Mutex as SpinLock, OnceLock, no_bias as prepare_bias, no_bias as take_bias_slot,
    },
};

/// Primitives that loom does not see, on purpose: for statics, which it cannot model, and for the
/// backends, whose calls are single steps of a model just as a real driver's are.
pub(crate) mod unmodelled {
    pub(crate) use super::locks::{Condvar, Mutex, MutexGuard, RwLock};
    pub(crate) use std::sync::OnceLock;
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
}

/// Paces a polling loop: short sleeps at first, longer ones later, and an end.
pub(crate) struct Backoff {
    #[cfg(not(loom))]
    started: std::time::Instant,
    timeout: Duration,
    pause: Duration,
}

impl Backoff {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self {
            #[cfg(not(loom))]
            started: std::time::Instant::now(),
            timeout,
            pause: Duration::from_micros(10),
        }
    }

    pub(crate) fn ending_after(&mut self, timeout: Duration) -> &mut Self {
        self.timeout = timeout;
        self
    }

    /// Sleeps a little, or returns false if the time is up.
    pub(crate) fn pause(&mut self) -> bool {
        self.pause_with(std::thread::sleep)
    }

    /// The same, with a `sleep` that may end early.
    #[cfg(not(loom))]
    pub(crate) fn pause_with(&mut self, sleep: impl FnOnce(Duration)) -> bool {
        let waited = self.started.elapsed();
        let left = self.timeout.saturating_sub(waited);
        if left.is_zero() {
            return false;
        }
        sleep(self.pause.min(left));
        // Oversleeping then costs a small share of the wait, however long that is.
        self.pause = self.pause.max(waited / 16).min(Duration::from_millis(200));
        true
    }

    /// Loom has no clock, so there a whole second of timeout buys one turn.
    #[cfg(loom)]
    pub(crate) fn pause_with(&mut self, _: impl FnOnce(Duration)) -> bool {
        self.pause += Duration::from_secs(1);
        loom::thread::yield_now();
        self.pause < self.timeout
    }
}

/// Spins until `happens` does, and says whether that was within `time`. Loom has no clock, so there it
/// asks once.
pub(crate) fn spin_until(time: Duration, mut happens: impl FnMut() -> bool) -> bool {
    let started = std::time::Instant::now();
    while !happens() {
        if cfg!(loom) || started.elapsed() >= time {
            return false;
        }
        std::hint::spin_loop();
    }
    true
}

#[cfg(loom)]
mod modelled {
    use super::{AtomicBool, MutexGuard, Ordering};

    pub(crate) fn no_bias() {}

    #[derive(Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        pub(crate) fn lock_counting(&self, _: &super::AtomicUsize, _: usize) -> MutexGuard<'_, T> {
            self.lock()
        }

        pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            self.0.try_lock().ok()
        }
    }

    /// Shows loom the edge from initialisation to use. Writers must already exclude each other.
    pub(crate) struct OnceLock<T>(AtomicBool, std::sync::OnceLock<T>);

    impl<T> Default for OnceLock<T> {
        fn default() -> Self {
            Self(AtomicBool::new(false), std::sync::OnceLock::new())
        }
    }

    impl<T> OnceLock<T> {
        pub(crate) fn get(&self) -> Option<&T> {
            self.0.load(Ordering::Acquire).then(|| self.1.get())?
        }

        pub(crate) fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
            let value = self.1.get_or_init(make);
            self.0.store(true, Ordering::Release);
            value
        }
    }
}
