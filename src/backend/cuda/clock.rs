//! Timing by the GPU's own clock.

use std::sync::Arc;
use std::time::Duration;

use super::api::{Api, Entered, Handle};
use super::event::Events;
use crate::backend::{Call, CallLog, RawStream, Stopwatch};
use crate::error::{Error, Result, code};
use crate::sync::unmodelled::Mutex;

/// Idle events beyond this many are destroyed.
const CACHED_EVENTS: usize = 3 * 256;

/// What the stopwatches of one context share.
pub(super) struct Clock {
    api: &'static Api,
    log: Arc<CallLog>,
    /// Keeps the context alive.
    events: Arc<Events>,
    /// A stream that never has work, so that an event on it gives the time of the call. Streams of one
    /// priority can share a hardware queue, so it has the highest.
    idle_stream: Mutex<Option<Handle>>,
    idle_events: Mutex<Vec<Handle>>,
}

/// Three events: when it was started, when its stream got there, and when its stream got to the stop.
struct Marks {
    clock: Arc<Clock>,
    events: Vec<Handle>,
}

impl Clock {
    pub(super) fn new(api: &'static Api, log: Arc<CallLog>, events: Arc<Events>) -> Arc<Self> {
        let (idle_stream, idle_events) = Default::default();
        Arc::new(Self { api, log, events, idle_stream, idle_events })
    }

    pub(super) fn start(self: &Arc<Self>, stream: RawStream) -> Result<Box<dyn Stopwatch>> {
        let _entered = self.enter()?;
        let mut marks = Marks { clock: self.clone(), events: Vec::with_capacity(3) };
        for _ in 0..3 {
            marks.events.push(self.event()?);
        }
        self.record(marks.events[0], self.idle_stream()?)?;
        self.record(marks.events[1], stream.handle)?;
        Ok(Box::new(marks))
    }

    fn enter(&self) -> Result<Entered> {
        self.api.enter(self.events.handle())
    }

    fn event(&self) -> Result<Handle> {
        if let Some(event) = self.idle_events.lock().pop() {
            return Ok(event);
        }
        let mut event = 0;
        // SAFETY: it only writes the handle.
        self.log.note(Call::CreateEvent, || unsafe { self.api.cuEventCreate(&mut event, 0) })?;
        Ok(event)
    }

    fn idle_stream(&self) -> Result<Handle> {
        const NON_BLOCKING: u32 = 1;
        /// The driver clamps it to the device's range.
        const HIGHEST: i32 = -1000;
        let mut idle = self.idle_stream.lock();
        if let Some(stream) = *idle {
            return Ok(stream);
        }
        let mut stream = 0;
        // SAFETY: it only writes the handle.
        unsafe { self.api.cuStreamCreateWithPriority(&mut stream, NON_BLOCKING, HIGHEST) }?;
        Ok(*idle.insert(stream))
    }

    fn record(&self, event: Handle, stream: Handle) -> Result<()> {
        // SAFETY: the event is ours, and the caller keeps the stream alive.
        self.log.note(Call::RecordEvent, || unsafe { self.api.cuEventRecord(event, stream) })
    }

    /// Events on two streams can pass in either order, and then no time lay between them.
    fn between(&self, start: Handle, end: Handle) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the events are ours, and it only writes the time.
        unsafe { self.api.cuEventElapsedTime(&mut milliseconds, start, end) }?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        let Ok(_entered) = self.enter() else { return };
        for event in self.idle_events.get_mut().drain(..) {
            // SAFETY: the event is ours, and no stopwatch has it.
            _ = unsafe { self.api.cuEventDestroy_v2(event) };
        }
        if let Some(stream) = self.idle_stream.get_mut().take() {
            // SAFETY: the stream is ours.
            _ = unsafe { self.api.cuStreamDestroy_v2(stream) };
        }
    }
}

impl Stopwatch for Marks {
    fn stop(&mut self, stream: RawStream) -> Result<()> {
        let _entered = self.clock.enter()?;
        self.clock.record(self.events[2], stream.handle)
    }

    fn read(&self, wait: bool) -> Result<Option<[Duration; 2]>> {
        let (clock, events) = (&*self.clock, &self.events);
        let _entered = clock.enter()?;
        for event in [events[2], events[0]] {
            // SAFETY: the event is ours.
            let passed = unsafe {
                if wait {
                    clock.log.note(Call::WaitOnHost, || clock.api.cuEventSynchronize(event))
                } else {
                    clock.log.note(Call::QueryEvent, || clock.api.cuEventQuery(event))
                }
            };
            match passed {
                Err(Error::Driver { code: code::NOT_READY, .. }) => return Ok(None),
                outcome => outcome?,
            }
        }
        Ok(Some([clock.between(events[0], events[1])?, clock.between(events[1], events[2])?]))
    }
}

impl Drop for Marks {
    fn drop(&mut self) {
        // In a forked child the lock below may be held for ever.
        let Ok(_entered) = self.clock.enter() else { return };
        let mut idle = self.clock.idle_events.lock();
        if idle.len() < CACHED_EVENTS {
            return idle.append(&mut self.events);
        }
        drop(idle);
        for &event in &self.events {
            // SAFETY: the event is ours. The driver lets one that is still queued pass first.
            _ = unsafe { self.clock.api.cuEventDestroy_v2(event) };
        }
    }
}
