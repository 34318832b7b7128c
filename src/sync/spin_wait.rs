//! How a thread waits for a spin lock.

use std::time::Duration;

use super::spin_until;

/// How often a waiter tries after each pause.
const TRIES: usize = 4;

#[cold]
pub(super) fn wait_until(mut is_over: impl FnMut() -> bool) {
    for round in 0_u64.. {
        match round {
            // Pauses that grew would let new waiters pass old ones, which doubles the 99th percentile of
            // `device/at-limit`.
            0..256 => _ = spin_until(Duration::from_nanos(300), || false),
            256..360 => {
                std::thread::yield_now();
                spin_until(Duration::from_micros(8), || false);
            }
            // Yielding alone would never let a holder of lower priority run.
            _ => std::thread::sleep(Duration::from_micros(20)),
        }
        // A busy holder lets go for only a moment, which a single try would mostly miss.
        for _ in 0..TRIES {
            if is_over() {
                return;
            }
            std::hint::spin_loop();
        }
    }
}
