//! The times at which the driver must not be called.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::status::{Result, forbid};
use crate::thread;

static FORKED: AtomicBool = AtomicBool::new(false);
/// The thread that ran the driver's exit handler, or 0.
static EXITED_ON: AtomicUsize = AtomicUsize::new(0);

pub fn watch() {
    extern "C" fn forked() {
        FORKED.store(true, SeqCst);
    }
    extern "C" fn exited() {
        EXITED_ON.store(thread::id(), SeqCst);
    }
    // SAFETY: the handlers only set atomics, and the library is never unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(forked));
        libc::atexit(exited);
    }
}

pub fn check_callable() -> Result {
    forbid(FORKED.load(SeqCst), "the process was forked after the driver had started")?;
    forbid(EXITED_ON.load(SeqCst) != 0, "the driver's exit handler has run")?;
    forbid(thread::IN_CALLBACK.get(), "a callback may not call the driver")
}

pub fn is_exiting_on_another_thread() -> bool {
    ![0, thread::id()].contains(&EXITED_ON.load(SeqCst))
}
