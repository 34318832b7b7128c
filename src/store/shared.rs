//! What a block can reach of its store.
#![forbid(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::observer::{LiveBlock, Observer};
use super::queue::Queue;
use super::worker_names::WorkerNames;
use crate::backend::{Driver, RawStream};
use crate::cache::{BlockInfo, PeakTotals};
use crate::order::Home;
use crate::process::ForkEpoch;
use crate::residency::Residency;
use crate::stats::{Allocation, Owner};
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicU32, AtomicU64, Mutex, OnceLock};

/// The public fields never change.
pub(crate) struct Shared {
    pub residency: Residency,
    /// `None` for pageable memory.
    pub driver: Option<Arc<dyn Driver>>,
    pub fork_epoch: ForkEpoch,
    pub totals: Arc<PeakTotals>,
    pub worker_names: Arc<WorkerNames>,
    /// For `copy`, which keeps a device store's staging here.
    pub attachment: OnceLock<Box<dyn Any + Send + Sync>>,
    observer: Option<Box<dyn Observer>>,
    pub(super) queue: Queue,
    /// The number of `fork_epoch`, or that of no process while there are `diversions`.
    undiverted_in: AtomicU32,
    diversions: Mutex<usize>,
    limit_waits: AtomicU64,
    limit_wait_nanos: AtomicU64,
    transferred: AtomicU64,
}

impl Shared {
    pub(crate) fn new(
        residency: Residency,
        driver: Option<Arc<dyn Driver>>,
        worker_names: Arc<WorkerNames>,
        observer: Option<Box<dyn Observer>>,
    ) -> Self {
        let fork_epoch = ForkEpoch::now();
        let shared = Self {
            residency,
            driver,
            fork_epoch,
            totals: Arc::default(),
            worker_names,
            attachment: OnceLock::new(),
            queue: Queue::default(),
            undiverted_in: fork_epoch.number().into(),
            diversions: Mutex::default(),
            observer,
            limit_waits: AtomicU64::new(0),
            limit_wait_nanos: AtomicU64::new(0),
            transferred: AtomicU64::new(0),
        };
        shared.observer.iter().for_each(|_| shared.divert(1));
        shared
    }

    /// Whether every call must take the slow path: the store has an observer, was inherited through a fork,
    /// has requests waiting, or serves some stream from a partition. One test covers all, so that none of
    /// them costs anything while it is off.
    #[inline(always)]
    pub(super) fn is_diverted(&self) -> bool {
        self.undiverted_in.load(Ordering::Relaxed) != ForkEpoch::current_number()
    }

    /// Adds a reason for that, or with -1 takes one away.
    pub(super) fn divert(&self, change: isize) {
        let mut reasons = self.diversions.lock();
        *reasons = reasons.wrapping_add_signed(change);
        let number = if *reasons == 0 { self.fork_epoch.number() } else { u32::MAX };
        self.undiverted_in.store(number, Ordering::Relaxed);
    }

    /// A forked child has none, since the observer's locks may be held for ever there.
    pub(crate) fn observer(&self) -> Option<&dyn Observer> {
        self.observer.as_deref().filter(|_| !self.fork_epoch.is_inherited())
    }

    /// The block whose range has `len` bytes from `start`.
    pub(super) fn describe(
        &self,
        start: usize,
        len: usize,
        info: BlockInfo,
        home: Option<&Home>,
    ) -> LiveBlock {
        let stream = home.map(|home| home.stream.raw);
        let guarded =
            self.observer().and_then(|it| it.address_in(start as u64..(start + len) as u64));
        let allocation = Allocation {
            address: guarded.unwrap_or(start as u64),
            requested_bytes: info.requested,
            reserved_bytes: len,
            residency: self.residency_at(home),
            owner: self.owner(info.worker, stream),
            tag: info.tag,
        };
        LiveBlock { allocation, stream, transferred: info.transferred }
    }

    /// Where the blocks with this home are now.
    #[inline]
    pub(super) fn residency_at(&self, home: Option<&Home>) -> Residency {
        match self.residency {
            Residency::Device { ordinal } if home.is_some_and(Home::is_asleep) => {
                Residency::Asleep { ordinal }
            }
            residency => residency,
        }
    }

    pub(super) fn owner(&self, worker: u32, stream: Option<RawStream>) -> Owner {
        let stream = stream.map(|stream| Owner::Stream(stream.handle as u64));
        self.worker_names.get(worker).map(Owner::Worker).or(stream).unwrap_or(Owner::Host)
    }

    /// A request has slept for room. It counts as 1 the first time, and then as 0.
    pub(super) fn on_waited(&self, requests: u64, time: Duration) {
        self.limit_waits.fetch_add(requests, Ordering::Relaxed);
        self.limit_wait_nanos.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }

    /// How many requests have waited for room, and for how long.
    pub(crate) fn waits(&self) -> (u64, Duration) {
        let nanos = self.limit_wait_nanos.load(Ordering::Relaxed);
        (self.limit_waits.load(Ordering::Relaxed), Duration::from_nanos(nanos))
    }

    pub(super) fn on_first_transfer(&self, bytes: usize) {
        self.transferred.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// The requested bytes of all the pinned blocks that a stream has used.
    pub(crate) fn transferred(&self) -> u64 {
        self.transferred.load(Ordering::Relaxed)
    }
}
