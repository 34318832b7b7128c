//! Timing by the GPU's own clock.

use std::sync::Arc;
use std::time::Duration;

use super::api::Handle;
use super::event::{CudaFence, DriverEvent, EventCache};
use crate::backend::{Event, RawStream, Stopwatch};
use crate::error::Result;
use crate::sync::unmodelled::Mutex;

/// What the stopwatches of one context share.
pub(super) struct Clock {
    events: Arc<EventCache>,
    /// A stream that never has work, so that an event on it gives the time of the call. Streams of one
    /// priority can share a hardware queue, so it has the highest.
    idle_stream: Mutex<Option<Handle>>,
}

/// When a stopwatch was started, when its stream got there, and when its stream got to the stop.
struct Marks {
    called: CudaFence,
    started: CudaFence,
    stopped: CudaFence,
}

impl Clock {
    pub(super) fn new(events: Arc<EventCache>) -> Self {
        Self { events, idle_stream: Mutex::default() }
    }

    pub(super) fn start(&self, stream: RawStream) -> Result<Box<dyn Stopwatch>> {
        const WITH_TIMING: u32 = 0;
        let _entered = self.events.context.enter()?;
        let event = || self.events.take_plain(false, WITH_TIMING);
        let marks = Marks { called: event()?, started: event()?, stopped: event()? };
        marks.called.record(RawStream::new(stream.context, self.idle_stream()?))?;
        marks.started.record(stream)?;
        Ok(Box::new(marks))
    }

    /// The context is current.
    fn idle_stream(&self) -> Result<Handle> {
        const NON_BLOCKING: u32 = 1;
        /// The driver clamps it to the device's range.
        const HIGHEST: i32 = -1000;
        let mut idle = self.idle_stream.lock();
        if let Some(stream) = *idle {
            return Ok(stream);
        }
        let (api, mut stream) = (self.events.context.api, 0);
        // SAFETY: it only writes the handle.
        unsafe { api.cuStreamCreateWithPriority(&mut stream, NON_BLOCKING, HIGHEST) }?;
        Ok(*idle.insert(stream))
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        if let Some(stream) = *self.idle_stream.get_mut()
            && !self.events.context.was_reset()
            && let Ok(_entered) = self.events.context.enter()
        {
            // SAFETY: the stream is ours. The driver lets the events that are queued on it pass first.
            _ = unsafe { self.events.context.api.cuStreamDestroy_v2(stream) };
        }
    }
}

impl Stopwatch for Marks {
    fn stop(&mut self, stream: RawStream) -> Result<()> {
        self.stopped.record(stream)
    }

    fn read(&self, wait: bool) -> Result<Option<[Duration; 2]>> {
        let _entered = self.stopped.context().enter()?;
        for mark in [&self.stopped, &self.called] {
            if wait {
                mark.wait()?;
            } else if !mark.has_passed()? {
                return Ok(None);
            }
        }
        Ok(Some([between(&self.called, &self.started)?, between(&self.started, &self.stopped)?]))
    }
}

/// Events on two streams can pass in either order, and then no time lay between them.
fn between(start: &CudaFence, end: &CudaFence) -> Result<Duration> {
    let (api, mut milliseconds) = (start.context().api, 0.0);
    let [start, end] = [start, end].map(|mark| mark.event().handle());
    // SAFETY: the events are ours, and it only writes the time.
    unsafe { api.cuEventElapsedTime(&mut milliseconds, start, end) }?;
    Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
}
