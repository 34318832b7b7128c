//! Which thread this is, and whether another is still running.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::num::NonZeroU64;

use crate::sync::unmodelled::AtomicU64;
use crate::sync::{Ordering, thread_local};

const INDEX_BITS: u32 = 12;

/// The running thread that has each index, or 0. A thread that finds none free shares the first.
type Threads = [AtomicU64; if cfg!(loom) { 8 } else { 1 << INDEX_BITS }];

#[cfg(not(loom))]
static RUNNING: Threads = [const { AtomicU64::new(0) }; 1 << INDEX_BITS];
#[cfg(not(loom))]
static STARTED: AtomicU64 = AtomicU64::new(0);
#[cfg(not(loom))]
thread_local!(static CURRENT: Cell<Option<ThreadId>> = const { Cell::new(None) });

// Each run of a model must number its threads as the last did.
#[cfg(loom)]
loom::lazy_static! {
    static ref RUNNING: Threads = Threads::default();
    static ref STARTED: AtomicU64 = AtomicU64::new(0);
}
#[cfg(loom)]
thread_local!(static CURRENT: Cell<Option<ThreadId>> = Cell::new(None));

/// A number that no other thread ever has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ThreadId(NonZeroU64);

/// Gives its thread's index up.
struct Exit(ThreadId);

impl ThreadId {
    /// It is valid in thread-local destructors too.
    #[inline]
    pub(crate) fn current() -> Self {
        CURRENT.with(Cell::get).unwrap_or_else(Self::start)
    }

    #[cold]
    fn start() -> Self {
        std::thread_local!(static EXIT: Cell<Option<Exit>> = const { Cell::new(None) });
        let serial = (STARTED.fetch_add(1, Ordering::Relaxed) + 1) << INDEX_BITS;
        let claim = |&index: &usize| {
            let (place, id) = (&RUNNING[index], serial | index as u64);
            place.load(Ordering::Relaxed) == 0
                && place.compare_exchange(0, id, Ordering::AcqRel, Ordering::Relaxed).is_ok()
        };
        let index = (1..RUNNING.len()).find(claim).unwrap_or(0);
        let id = Self::from_bits(serial | index as u64).expect("serials start at 1");
        CURRENT.with(|current| current.set(Some(id)));
        // Loom's statics are gone before its threads' destructors run.
        if !cfg!(loom) {
            _ = EXIT.try_with(|exit| exit.set(Some(Exit(id))));
        }
        id
    }

    pub(crate) fn from_bits(bits: u64) -> Option<Self> {
        NonZeroU64::new(bits).map(Self)
    }

    #[inline]
    pub(crate) fn bits(self) -> u64 {
        self.0.get()
    }

    /// Threads count from 1, in the order in which they first used a pool.
    pub(crate) fn serial(self) -> u64 {
        self.bits() >> INDEX_BITS
    }

    /// A small number that passes to a new thread once this one has exited, so that what is kept for
    /// each index stays bounded however many threads come and go.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.bits() as usize % (1 << INDEX_BITS)
    }

    pub(crate) fn has_exited(self) -> bool {
        self.index() != 0 && RUNNING[self.index()].load(Ordering::Acquire) != self.bits()
    }
}

impl Drop for Exit {
    fn drop(&mut self) {
        RUNNING[self.0.index()].store(0, Ordering::Release);
    }
}
