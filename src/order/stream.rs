//! A stream that the pool holds on to, and the one safe way to put a fence in it.
//!
//! The driver can crash if an event is recorded on a stream just as another thread begins or ends a
//! capture there. A program keeps its own calls on a stream apart from its captures, but it knows nothing
//! of the pool's. So a fence *from outside*, on a stream that the caller did not name, is a last resort.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{AnyStream, Capture, Driver, Fence, RawStream, StreamKind};
use crate::error::Result;
use crate::sync::unmodelled::{AtomicU32, AtomicU64, Mutex};
use crate::sync::{Ordering, spin_until};
use crate::thread::ThreadId;

/// How many references all pools together have to each stream, by the address in its `Arc`.
/// Without this, two would each take the other's for the program's, and keep the stream for ever.
static HOLDS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// To ask whether a stream is capturing is safe at any time. Once a stream has been seen to capture, the
/// next fences from outside first keep asking for [`WATCH`], and give up if they see another. So the pool
/// stays out of the streams of a program that captures often enough for the race to matter.
const WATCHES_AFTER_A_CAPTURE: u32 = 16;
const WATCH: Duration = Duration::from_micros(200);

fn address_of(stream: &dyn AnyStream) -> usize {
    std::ptr::from_ref(stream.stream()).addr()
}

/// Why a fence is wanted. This decides how far the pool goes to get one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// To spare growth.
    AvoidGrowth,
    /// To trim, or to meet a request under pressure.
    Pressure,
    /// A block of the stream is being freed.
    Free,
    /// A live block of the stream is wanted elsewhere.
    Order,
}

pub(crate) struct Stream {
    pub raw: RawStream,
    pub kind: StreamKind,
    pub driver: Arc<dyn Driver>,
    /// `None` only while dropping.
    handle: Option<Box<dyn AnyStream>>,
    /// The thread that last named the stream, as far as the pool has seen.
    user: AtomicU64,
    watches_due: AtomicU32,
}

impl Stream {
    pub(crate) fn hold(driver: &Arc<dyn Driver>, stream: &dyn AnyStream) -> Result<Arc<Self>> {
        let (raw, kind) = (driver.identify(stream.stream())?, stream.kind());
        let (handle, user) = (Some(stream.share()), ThreadId::current().bits().into());
        *HOLDS.lock().entry(address_of(stream)).or_default() += 1;
        Ok(Arc::new(Self {
            raw,
            kind,
            driver: driver.clone(),
            handle,
            user,
            watches_due: 0.into(),
        }))
    }

    pub(crate) fn handle(&self) -> &dyn AnyStream {
        self.handle.as_deref().expect("present until dropped")
    }

    pub(crate) fn downcast<S: 'static>(&self) -> Option<&Arc<S>> {
        (self.handle() as &dyn Any).downcast_ref()
    }

    /// The calling thread has passed the stream to the pool.
    pub(crate) fn on_named(&self) {
        if !self.is_used_here() {
            self.user.store(ThreadId::current().bits(), Ordering::Relaxed);
        }
    }

    pub(crate) fn is_used_here(&self) -> bool {
        self.user.load(Ordering::Relaxed) == ThreadId::current().bits()
    }

    /// Whether it is another thread's stream, on which that may begin a capture at any moment.
    pub(crate) fn is_used_elsewhere(&self) -> bool {
        let user = ThreadId::from_bits(self.user.load(Ordering::Relaxed));
        matches!(self.kind, StreamKind::Kept | StreamKind::PerThread)
            && self.raw.handle != RawStream::LEGACY
            && !(self.is_used_here()
                || user.is_some_and(ThreadId::has_exited)
                || self.is_abandoned())
    }

    /// Whether the program can no longer queue work on the stream through this reference.
    pub(crate) fn is_abandoned(&self) -> bool {
        let holds = HOLDS.lock();
        self.thread_has_exited() || self.handle().is_abandoned(holds[&address_of(self.handle())])
    }

    fn thread_has_exited(&self) -> bool {
        self.raw.thread.is_some_and(ThreadId::has_exited)
    }

    /// Whether this is the per-thread stream of some other thread.
    pub(crate) fn is_another_threads(&self) -> bool {
        self.raw.thread.is_some_and(|thread| thread != ThreadId::current())
    }

    /// A fence after all the work queued so far, or `None` if there cannot be one now. The stream
    /// must be recording the graph `capture`, or none.
    pub(crate) fn fence(&self, need: Need, capture: Option<u64>) -> Result<Option<Fence>> {
        let (driver, context) = (&*self.driver, self.raw.context);
        let target = match (self.kind, need) {
            (StreamKind::Framework, Need::Free) => return Ok(None),
            (StreamKind::Framework, _) => match driver.fence_context(context)? {
                None if need == Need::Pressure => return driver.drain(context).map(Some),
                fence => return Ok(fence),
            },
            // The stream may have been destroyed.
            (StreamKind::Borrowed, Need::AvoidGrowth) => return Ok(None),
            (StreamKind::Borrowed, Need::Pressure) => return driver.drain(context).map(Some),
            _ if !self.is_another_threads() => self.raw,
            // The way round by the legacy stream makes every thread's per-thread stream wait.
            (_, Need::AvoidGrowth | Need::Free) if !self.thread_has_exited() => return Ok(None),
            _ => self.raw.legacy(),
        };
        // A drop is a call on the stream, as that of cudarc's own buffers is.
        let is_named =
            need == Need::Free && (self.kind == StreamKind::Borrowed || self.is_used_here());
        if is_named || capture.is_some() {
            return fence_on(driver, target, capture);
        }
        let is_legacy = target.handle == RawStream::LEGACY;
        // An event there makes the blocking streams wait for each other, where the program never did.
        if is_legacy && need == Need::AvoidGrowth && driver.sees_all_captures() {
            return driver.fence_context(context);
        }
        if (is_legacy || !self.is_used_here()) && self.meets_a_capture(target) {
            return Ok(None);
        }
        let _frozen = driver.freeze_captures();
        fence_on(driver, target, None)
    }

    /// Has the next fence from outside watch the stream, though no capture has been seen.
    pub(crate) fn watch_next(&self) {
        self.watches_due.fetch_max(1, Ordering::Relaxed);
    }

    pub(super) fn on_capture_seen(&self) {
        self.watches_due.store(WATCHES_AFTER_A_CAPTURE, Ordering::Relaxed);
    }

    fn meets_a_capture(&self, target: RawStream) -> bool {
        let take_one = |due: u32| due.checked_sub(1);
        let due = self.watches_due.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one);
        let time = if due.is_ok() { WATCH } else { Duration::ZERO };
        let has_met = spin_until(time, || self.driver.is_running(target) == Ok(false));
        has_met.then(|| self.on_capture_seen()).is_some()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Some(handle) = self.handle.take() else { return };
        let mut holds = HOLDS.lock();
        match holds.get_mut(&address_of(&*handle)) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = holds.remove(&address_of(&*handle)),
        }
        drop(holds);
        self.driver.let_go(handle);
    }
}

/// To query an event that was recorded in a capture would break that. So this checks again afterwards,
/// and throws away an event that a capture has overtaken.
pub(super) fn fence_on(
    driver: &dyn Driver,
    stream: RawStream,
    capture: Option<u64>,
) -> Result<Option<Fence>> {
    let as_expected = || match capture {
        None => driver.is_running(stream),
        Some(id) => Ok(matches!(driver.capture(stream)?, Capture::On(graph) if graph.id == id)),
    };
    let fence = driver.event(stream.context, capture.is_some())?;
    if !as_expected()? {
        return Ok(None);
    }
    let recorded = fence.record(stream);
    if !as_expected()? {
        fence.discard();
        return Ok(None);
    }
    recorded.map(|()| Some(fence))
}
