//! The figures that only the report needs. They are kept only if one was asked for.

use std::time::{Duration, Instant};

use super::options::Options;
use crate::error::Error;
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicU64, Mutex};

#[derive(Clone, Copy)]
pub(super) enum Count {
    DeviceBlocks,
    PinnedBlocks,
    OrderedBlocks,
    /// The sum of the requests for pinned memory.
    PinnedBytes,
    /// The part of that which a copy or a query named.
    NamedBytes,
    /// The part that could have started pageable, and was never named.
    SparableBytes,
    Failures,
    NanosInCalls,
    NanosInWaits,
}

const COUNTED: usize = Count::NanosInWaits as usize + 1;
static COUNTS: [AtomicU64; COUNTED] = [const { AtomicU64::new(0) }; COUNTED];
pub(super) static LAST_FAILURE: Mutex<Option<Error>> = Mutex::new(None);

pub(super) fn is_kept() -> bool {
    Options::if_read().is_some_and(|options| options.report)
}

impl Count {
    #[inline]
    pub(super) fn add(self, amount: usize) {
        is_kept().then(|| COUNTS[self as usize].fetch_add(amount as u64, Ordering::Relaxed));
    }

    pub(super) fn remove(self, amount: usize) {
        self.add(amount.wrapping_neg());
    }

    pub(super) fn get(self) -> u64 {
        COUNTS[self as usize].load(Ordering::Relaxed)
    }

    pub(super) fn as_time(self) -> Duration {
        Duration::from_nanos(self.get())
    }

    /// Adds the time that `step` takes.
    #[inline]
    pub(super) fn timing<R>(self, step: impl FnOnce() -> R) -> R {
        let (started, outcome) = (is_kept().then(Instant::now), step());
        started.inspect(|started| self.add(started.elapsed().as_nanos() as usize));
        outcome
    }
}
