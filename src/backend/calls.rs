//! The count and cost of calls into a driver.

use std::time::{Duration, Instant};

use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicU64;

macro_rules! calls {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A kind of call into a driver. The capture check, which is on the fast path, is not one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
        #[non_exhaustive]
        pub enum Call {
            $($(#[$doc])* $name,)*
        }

        const ALL: &[Call] = &[$(Call::$name,)*];
    };
}

calls! {
    /// Reserving address space.
    ReserveAddresses,
    /// Giving address space back.
    FreeAddresses,
    /// Getting a page of device or pinned memory.
    CreatePage,
    /// Giving a page back.
    ReleasePage,
    /// Mapping a page.
    MapPage,
    /// Letting devices use mapped pages.
    SetAccess,
    /// Unmapping a page.
    UnmapPage,
    /// Getting a fixed segment: `cuMemAlloc`, `cuMemHostAlloc` or `cuMemHostRegister`.
    AllocateSegment,
    /// Giving a segment back, which waits for the whole GPU.
    FreeSegment,
    /// Blocking the host until an event has passed.
    WaitOnHost,
    /// Making an event.
    CreateEvent,
    /// Recording an event.
    RecordEvent,
    /// Asking whether an event has passed.
    QueryEvent,
    /// Making a stream wait for an event.
    WaitOnStream,
    /// Asking to be told when a graph is gone.
    WatchGraph,
    /// Queuing a fill.
    Fill,
    /// Queuing a copy.
    Copy,
    /// Queuing one of checked mode's kernels.
    Inspect,
}

impl Call {
    /// Whether the call gets, maps or returns memory. A warm pool makes none of these.
    pub fn manages_memory(self) -> bool {
        self <= Self::FreeSegment
    }
}

/// How often each kind of [`Call`] was made, from [`Backend::calls`](super::Backend::calls).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Calls([(u64, Duration); ALL.len()]);

impl Calls {
    /// The number of calls of one kind, failed ones included.
    pub fn count(&self, call: Call) -> u64 {
        self.0[call as usize].0
    }

    /// The number of calls of all kinds.
    pub fn total(&self) -> u64 {
        self.iter().map(|(_, count, _)| count).sum()
    }

    /// The number of calls that [manage memory](Call::manages_memory).
    pub fn memory(&self) -> u64 {
        self.iter().filter(|(call, ..)| call.manages_memory()).map(|(_, count, _)| count).sum()
    }

    /// Each kind, with its count and the time spent in it. Calls that take well under a
    /// microsecond are not timed, since that would cost a good part of what they do.
    pub fn iter(&self) -> impl Iterator<Item = (Call, u64, Duration)> {
        ALL.iter().zip(self.0).map(|(&call, (count, time))| (call, count, time))
    }
}

#[derive(Default)]
pub(crate) struct CallLog([(AtomicU64, AtomicU64); ALL.len()]);

impl CallLog {
    pub fn note<R>(&self, call: Call, make: impl FnOnce() -> R) -> R {
        let (count, nanos) = &self.0[call as usize];
        count.fetch_add(1, Ordering::Relaxed);
        let quick = matches!(call, Call::RecordEvent | Call::QueryEvent | Call::WaitOnStream);
        let started = (!quick).then(Instant::now);
        let result = make();
        if let Some(started) = started {
            nanos.fetch_add(started.elapsed().as_nanos() as u64, Ordering::Relaxed);
        }
        result
    }

    pub fn snapshot(&self) -> Calls {
        Calls(self.0.each_ref().map(|(count, nanos)| {
            (count.load(Ordering::Relaxed), Duration::from_nanos(nanos.load(Ordering::Relaxed)))
        }))
    }
}
