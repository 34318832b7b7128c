//! A stream that the pool holds on to, and the one safe way to put a fence in it.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::backend::{AnyStream, Capture, Driver, Fence, RawStream, StreamKind};
use crate::error::Result;
use crate::process::{Heartbeat, thread_id};
use crate::sync::unmodelled::Mutex;

/// How many references all pools together have to each stream, by the address in its `Arc`.
/// Without this, two would each take the other's for the program's, and keep the stream for ever.
static HOLDS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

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
    pub driver: Arc<dyn Driver>,
    /// `None` only while dropping.
    handle: Option<Box<dyn AnyStream>>,
    /// For the per-thread stream, its thread's.
    heartbeat: Option<Heartbeat>,
}

impl Stream {
    pub(crate) fn hold(driver: &Arc<dyn Driver>, stream: &dyn AnyStream) -> Result<Arc<Self>> {
        let raw = driver.identify(stream.stream())?;
        let heartbeat = (raw.thread != 0).then(Heartbeat::of_this_thread);
        let handle = Some(stream.share());
        *HOLDS.lock().entry(address_of(stream)).or_default() += 1;
        Ok(Arc::new(Self { raw, driver: driver.clone(), handle, heartbeat }))
    }

    pub(crate) fn handle(&self) -> &dyn AnyStream {
        self.handle.as_deref().expect("present until dropped")
    }

    pub(crate) fn downcast<S: 'static>(&self) -> Option<&Arc<S>> {
        (self.handle() as &dyn Any).downcast_ref()
    }

    /// Whether the program can no longer queue work on the stream through this reference.
    pub(crate) fn is_abandoned(&self) -> bool {
        let holds = HOLDS.lock();
        self.thread_has_exited() || self.handle().is_abandoned(holds[&address_of(self.handle())])
    }

    fn thread_has_exited(&self) -> bool {
        self.heartbeat.as_ref().is_some_and(Heartbeat::has_stopped)
    }

    /// Whether this is the per-thread stream of some other thread.
    pub(crate) fn is_another_threads(&self) -> bool {
        self.raw.thread != 0 && self.raw.thread != thread_id()
    }

    /// A fence after all the work queued so far, or `None` if there cannot be one now. The stream
    /// must be recording the graph `capture`, or none.
    pub(crate) fn fence(&self, need: Need, capture: Option<u64>) -> Result<Option<Fence>> {
        let mut target = self.raw;
        if self.is_another_threads() {
            // The detour makes every thread's per-thread stream wait for the others.
            if matches!(need, Need::AvoidGrowth | Need::Free) && !self.thread_has_exited() {
                return Ok(None);
            }
            target = target.legacy();
        } else if matches!(need, Need::AvoidGrowth | Need::Pressure)
            && self.handle().kind() == StreamKind::Borrowed
        {
            return Ok(None);
        }
        fence_on(&*self.driver, target, capture)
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

/// Another thread may begin a capture at any moment, and to query an event that was recorded in one
/// would break it. So this checks again afterwards, and throws such an event away.
pub(super) fn fence_on(
    driver: &dyn Driver,
    stream: RawStream,
    capture: Option<u64>,
) -> Result<Option<Fence>> {
    let as_expected = || {
        driver.capture(stream).map(|state| match state {
            Capture::Off => capture.is_none(),
            Capture::On(graph) => capture == Some(graph.id),
            Capture::Blocked => false,
        })
    };
    if !as_expected()? {
        return Ok(None);
    }
    let fence = driver.event(stream.context, capture.is_some())?;
    let recorded = fence.record(stream);
    if !as_expected()? {
        fence.discard();
        return Ok(None);
    }
    recorded.map(|()| Some(fence))
}
