//! Forks and exit: after either, the driver and this library's locks must be left alone.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use stratapool::Error;

static FORKED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);

/// Call this before making anything that a child could inherit. A child forked earlier starts afresh.
pub(crate) fn watch_forks() {
    extern "C" fn forked() {
        FORKED.store(true, Ordering::Relaxed);
    }
    static HOOK: Once = Once::new();
    // SAFETY: the handler only touches an atomic.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forked)) });
}

/// Call this after the driver has started, so that the handler runs before the driver's own.
pub(crate) fn watch_exit() {
    extern "C" fn exiting() {
        EXITING.store(true, Ordering::Relaxed);
    }
    static HOOK: Once = Once::new();
    // SAFETY: the handler only touches an atomic, and the library is never unloaded.
    HOOK.call_once(|| _ = unsafe { libc::atexit(exiting) });
}

#[inline]
pub(crate) fn check_not_forked() -> Result<(), Error> {
    if FORKED.load(Ordering::Relaxed) { Err(Error::Forked) } else { Ok(()) }
}

#[inline]
pub(crate) fn check_driver_usable() -> Result<(), Error> {
    check_not_forked()?;
    if EXITING.load(Ordering::Relaxed) { Err(Error::Exiting) } else { Ok(()) }
}
