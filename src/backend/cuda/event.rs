//! The driver's events, cached, and the fence that each of them makes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::api::{Api, Handle};
use super::context::Context;
use crate::backend::{Call, CallLog, Event, RawStream};
use crate::error::{Error, Result, code};
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicBool, Mutex};

/// Idle events beyond this many are destroyed.
const CACHED_EVENTS: usize = 4096;
/// A wait spins for this many microseconds, and then sleeps for a 256th of its time so far, up to the
/// longest. An event made with `CU_EVENT_BLOCKING_SYNC` wakes its thread 50 to 200 late.
const SPIN: u64 = 300;
const LONGEST_SLEEP: u64 = 500;

/// An event of the driver's, whoever made it. To drop one leaks it.
pub(crate) trait DriverEvent: Send + Sync + 'static {
    fn handle(&self) -> Handle;
    /// Fails if someone else was to record the event, and may not have.
    fn check(&self) -> Result<()> {
        Ok(())
    }
    /// The event's context is current.
    fn destroy(self, api: &Api);
}

pub(crate) struct PlainEvent(Handle);

impl DriverEvent for PlainEvent {
    fn handle(&self) -> Handle {
        self.0
    }

    fn destroy(self, api: &Api) {
        // SAFETY: the event is ours. The driver lets one that is still queued pass first.
        _ = unsafe { api.cuEventDestroy_v2(self.0) };
    }
}

/// The idle events of one kind in one context.
pub(crate) struct EventCache<E: DriverEvent = PlainEvent> {
    pub context: Arc<Context>,
    log: Arc<CallLog>,
    idle: Mutex<Vec<E>>,
}

impl<E: DriverEvent> EventCache<E> {
    pub(crate) fn new(context: &Arc<Context>, log: &Arc<CallLog>) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), log: log.clone(), idle: Mutex::default() })
    }

    /// An idle event, or else one that `create` makes with the context current. One that is
    /// `for_capture` is always new, and is not reused.
    pub(crate) fn take(
        self: &Arc<Self>,
        for_capture: bool,
        create: impl FnOnce() -> Result<E>,
    ) -> Result<CudaFence<E>> {
        let cached = if for_capture { None } else { self.idle.lock().pop() };
        let create = || {
            let _entered = self.context.enter()?;
            self.log.note(Call::CreateEvent, create)
        };
        let event = cached.map_or_else(create, Ok)?;
        Ok(CudaFence { event: Some(event), discarded: for_capture.into(), cache: self.clone() })
    }

    /// Makes a call on an event in the context of `stream`, or with none in that of the events. An event
    /// that a reset has destroyed counts as passed.
    fn call(
        &self,
        call: Call,
        stream: Option<RawStream>,
        make: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.context.was_reset() {
            return Ok(());
        }
        let context = stream.map_or(self.context.handle, |stream| stream.context);
        let _entered = self.context.api.enter(context)?;
        self.log.note(call, make)
    }
}

impl EventCache {
    /// `flags` are those of `cuEventCreate`, and the same for all of a cache's events.
    pub(super) fn take_plain(self: &Arc<Self>, for_capture: bool, flags: u32) -> Result<CudaFence> {
        let mut event = 0;
        self.take(for_capture, || {
            // No call is made on the events of a context that has ended.
            if self.context.was_reset() {
                return Ok(PlainEvent(0));
            }
            // SAFETY: it only writes the handle.
            unsafe { self.context.api.cuEventCreate(&mut event, flags) }.map(|()| PlainEvent(event))
        })
    }
}

impl<E: DriverEvent> Drop for EventCache<E> {
    fn drop(&mut self) {
        if !self.context.was_reset()
            && let Ok(_entered) = self.context.enter()
        {
            self.idle.get_mut().drain(..).for_each(|event| event.destroy(self.context.api));
        }
    }
}

/// An event that goes back to its cache on drop.
pub(crate) struct CudaFence<E: DriverEvent = PlainEvent> {
    /// `None` only while dropping.
    event: Option<E>,
    discarded: AtomicBool,
    cache: Arc<EventCache<E>>,
}

impl<E: DriverEvent> CudaFence<E> {
    pub(crate) fn event(&self) -> &E {
        self.event.as_ref().expect("present until dropped")
    }

    pub(crate) fn event_mut(&mut self) -> &mut E {
        self.event.as_mut().expect("present until dropped")
    }

    /// Records the event after the work of all its context's streams. Drivers before CUDA 12.5 cannot.
    pub(super) fn record_context(&self) -> Result<()> {
        let Context { api, handle, .. } = self.context();
        // SAFETY: the event is ours, and is the context's.
        let record = || unsafe { api.cuCtxRecordEvent(*handle, self.event().handle()) };
        self.cache.call(Call::RecordEvent, None, record)
    }

    pub(super) fn context(&self) -> &Context {
        &self.cache.context
    }
}

impl<E: DriverEvent> Event for CudaFence<E> {
    fn record(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the event is ours, and the caller keeps the stream alive.
        self.cache.call(Call::RecordEvent, Some(stream), || unsafe {
            self.context().api.cuEventRecord(self.event().handle(), stream.handle)
        })
    }

    fn has_passed(&self) -> Result<bool> {
        self.event().check()?;
        // SAFETY: the event is ours.
        let query = || unsafe { self.context().api.cuEventQuery(self.event().handle()) };
        match self.cache.call(Call::QueryEvent, None, query) {
            Err(Error::Driver { code: code::NOT_READY, .. }) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn hold_back(&self, stream: RawStream) -> Result<()> {
        self.event().check()?;
        // SAFETY: the event is ours, and the caller keeps the stream alive.
        self.cache.call(Call::WaitOnStream, Some(stream), || unsafe {
            self.context().api.cuStreamWaitEvent(stream.handle, self.event().handle(), 0)
        })
    }

    fn wait(&self) -> Result<()> {
        // The driver's own wait spins on an event like this, and cudarc's cannot be made otherwise.
        let wait = || {
            let started = Instant::now();
            loop {
                // SAFETY: the event is ours.
                match unsafe { self.context().api.cuEventQuery(self.event().handle()) } {
                    Err(Error::Driver { code: code::NOT_READY, .. }) => {}
                    outcome => return outcome,
                }
                if let waited @ SPIN.. = started.elapsed().as_micros() as u64 {
                    std::thread::sleep(Duration::from_micros((waited / 256).min(LONGEST_SLEEP)));
                }
            }
        };
        // In this order, so that the host is held back by every event that was recorded after all.
        self.cache.call(Call::WaitOnHost, None, wait).and(self.event().check())
    }

    fn discard(&self) {
        self.discarded.store(true, Ordering::Relaxed);
    }
}

impl<E: DriverEvent> Drop for CudaFence<E> {
    fn drop(&mut self) {
        let EventCache { context, idle, .. } = &*self.cache;
        // In a forked child the lock below may be held for ever.
        let (Some(event), Ok(())) = (self.event.take(), context.api.check_usable()) else { return };
        let mut idle = idle.lock();
        if !*self.discarded.get_mut() && idle.len() < CACHED_EVENTS {
            return idle.push(event);
        }
        drop(idle);
        if !context.was_reset()
            && let Ok(_entered) = context.enter()
        {
            event.destroy(context.api);
        }
    }
}
