//! Forks and exit: the moments after which the driver must be left alone.

use std::sync::Once;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use once_cell::race::OnceBox;

use crate::error::{Error, Result};
use crate::sync::unmodelled::{AtomicBool, AtomicU32};
use crate::sync::{Backoff, Ordering};
use crate::thread::ThreadId;

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
/// How many steps are calling the driver, so that exit can wait for them. Threads count apart.
static IN_DRIVER: [CachePadded<AtomicU32>; 32] =
    [const { CachePadded::new(AtomicU32::new(0)) }; 32];

#[must_use]
pub(crate) struct ExitDelay(&'static AtomicU32);

impl Drop for ExitDelay {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}

/// The process in which something was made.
///
/// A forked child inherits pools whose locks may be held by threads that it does not have, and
/// whose driver it may not call. It must not touch them at all.
#[derive(Clone, Copy)]
pub(crate) struct ForkEpoch(u32);

impl ForkEpoch {
    pub(crate) fn number(self) -> u32 {
        self.0
    }

    #[inline(always)]
    pub(crate) fn current_number() -> u32 {
        FORKS.load(Ordering::Relaxed)
    }

    pub(crate) fn is_in_fork(self) -> bool {
        self.0 != 0
    }

    pub(crate) fn now() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn forked() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            static HOOK: Once = Once::new();
            // SAFETY: the handler only touches an atomic, which is async-signal-safe.
            HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forked)) });
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }
}

/// A static that a forked child gets afresh, since another thread may have held its locks.
pub(crate) struct PerProcess<T>(OnceBox<(ForkEpoch, T, Self)>);

impl<T: Default> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceBox::new())
    }

    pub(crate) fn get(&self) -> &T {
        let fresh = || Box::new((ForkEpoch::now(), T::default(), Self::new()));
        let (fork_epoch, value, next) = self.0.get_or_init(fresh);
        if fork_epoch.is_inherited() { next.get() } else { value }
    }
}

/// Has `handler` run at exit, before those that were registered earlier.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    atexit(handler);
}

/// Notices the process's exit. Call it after the driver has started: exit handlers run in reverse
/// order, so ours then runs before the driver's.
pub(crate) fn watch_exit() {
    extern "C" fn exiting() {
        EXITING.store(true, Ordering::SeqCst);
        let mut backoff = Backoff::new(Duration::from_secs(2));
        let is_busy = || IN_DRIVER.iter().any(|steps| steps.load(Ordering::SeqCst) > 0);
        while FORKS.load(Ordering::Relaxed) == 0 && is_busy() && backoff.pause() {}
    }
    static HOOK: Once = Once::new();
    HOOK.call_once(|| at_exit(exiting));
}

#[inline]
pub(crate) fn check_running() -> Result<()> {
    if EXITING.load(Ordering::SeqCst) { Err(Error::Exiting) } else { Ok(()) }
}

/// Makes the process's exit wait, for up to two seconds, until the guard drops.
pub(crate) fn delay_exit() -> Result<ExitDelay> {
    let steps = &*IN_DRIVER[ThreadId::current().index() % IN_DRIVER.len()];
    steps.fetch_add(1, Ordering::SeqCst);
    let delay = ExitDelay(steps);
    check_running().map(|()| delay)
}

/// Runs a step that calls the driver, unless the process is exiting. Exit waits for it.
pub(crate) fn before_exit<R>(step: impl FnOnce() -> R) -> Result<R> {
    delay_exit().map(|_delay| step())
}

/// Linux lets each of a thread's sleeps last 50 µs longer than was asked, unless it is told otherwise.
pub(crate) fn sleep_precisely() {
    // SAFETY: the call takes no pointer, and affects only this thread.
    #[cfg(all(target_os = "linux", not(miri)))]
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong);
    }
}
