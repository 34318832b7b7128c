//! What lets a thread take the locks that are biased to it with no atomic read-modify-write.
//!
//! Two threads that each write a flag and then read the other's need a full barrier in between, or both
//! may read stale values. Where one of them does this rarely, it can pay for both: `membarrier` runs a
//! barrier on every thread of the process. Only Linux is known to have it; elsewhere nobody gets a slot.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// A thread's public note of the one lock that it holds by bias.
#[repr(align(128))]
pub(super) struct BiasSlot {
    /// The lock's address, or 0.
    pub inside: AtomicUsize,
    is_taken: AtomicBool,
}

/// They are static so that a lock can name one for ever. A thread that finds none free does without.
static SLOTS: [BiasSlot; 256] =
    [const { BiasSlot { inside: AtomicUsize::new(0), is_taken: AtomicBool::new(false) } }; 256];
static HAS_BARRIER: AtomicBool = AtomicBool::new(false);

thread_local! {
    static MINE: Cell<Option<&'static BiasSlot>> = const { Cell::new(None) };
    static GUARD: SlotGuard = const { SlotGuard };
}

/// Gives the slot up when its thread ends. The next thread to take it inherits its biases.
struct SlotGuard;

impl Drop for SlotGuard {
    fn drop(&mut self) {
        if let Some(slot) = MINE.take() {
            slot.is_taken.store(false, Ordering::Release);
        }
    }
}

#[inline(always)]
pub(super) fn mine() -> Option<&'static BiasSlot> {
    MINE.get()
}

/// Asks the system for the barrier. The first call can take some milliseconds.
pub(crate) fn prepare_bias() {
    const REGISTER_PRIVATE_EXPEDITED: i32 = 16;
    // Nobody waits for the answer, since a forked child would wait for ever.
    static ASKED: AtomicBool = AtomicBool::new(false);
    if !ASKED.swap(true, Ordering::Relaxed) {
        HAS_BARRIER.store(membarrier(REGISTER_PRIVATE_EXPEDITED), Ordering::Relaxed);
    }
}

/// Gives this thread a slot, if there is one. The first call may `malloc`, so this belongs on a slow path.
pub(crate) fn take_bias_slot() {
    if mine().is_none() && HAS_BARRIER.load(Ordering::Relaxed) && GUARD.try_with(|_| ()).is_ok() {
        let is_won = |slot: &&BiasSlot| {
            !slot.is_taken.load(Ordering::Relaxed) && !slot.is_taken.swap(true, Ordering::Acquire)
        };
        MINE.set(SLOTS.iter().find(is_won));
    }
}

pub(super) fn has_barrier() -> bool {
    HAS_BARRIER.load(Ordering::Relaxed)
}

/// The frequent side's half of the barrier. It is a full one whenever it matters, which is while
/// another thread is in [`barrier_on_all_threads`].
#[inline(always)]
pub(super) fn light_barrier() {
    std::sync::atomic::compiler_fence(Ordering::SeqCst);
}

/// Returns once every thread has run a full barrier.
pub(super) fn barrier_on_all_threads() {
    const PRIVATE_EXPEDITED: i32 = 8;
    std::sync::atomic::fence(Ordering::SeqCst);
    if !membarrier(PRIVATE_EXPEDITED) {
        // A sandbox has been closed since. No store stays in a CPU's buffer for this long.
        HAS_BARRIER.store(false, Ordering::Relaxed);
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

#[cfg(all(target_os = "linux", not(miri)))]
fn membarrier(command: i32) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

#[cfg(not(all(target_os = "linux", not(miri))))]
fn membarrier(_: i32) -> bool {
    false
}
