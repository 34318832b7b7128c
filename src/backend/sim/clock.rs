//! Timing of simulated work, by the host's clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::device::Device;
use super::state::Work;
use crate::backend::{Driver, Fence, RawStream, Stopwatch, about_to_poll};
use crate::error::Result;
use crate::sync::unmodelled::OnceLock;

type Moment = Arc<OnceLock<Instant>>;

struct Marks {
    device: Device,
    started: Instant,
    reached: Moment,
    stopped: Moment,
    end: Fence,
}

pub(super) fn start(device: &Device, stream: RawStream) -> Result<Box<dyn Stopwatch>> {
    let end = device.event(stream.context, false)?;
    let (reached, stopped) = Default::default();
    let marks = Marks { device: device.clone(), started: Instant::now(), reached, stopped, end };
    marks.note(stream, marks.reached.clone())?;
    Ok(Box::new(marks))
}

impl Marks {
    fn note(&self, stream: RawStream, moment: Moment) -> Result<()> {
        let work = Work::Run(Arc::new(move |_| _ = moment.set(Instant::now())));
        self.device.machine.lock().submit(stream.into(), Some(work)).map(drop)
    }
}

impl Stopwatch for Marks {
    fn stop(&mut self, stream: RawStream) -> Result<()> {
        self.note(stream, self.stopped.clone())?;
        self.end.record(stream)
    }

    fn read(&self, wait: bool) -> Result<Option<[Duration; 2]>> {
        self.device.machine.fork_epoch.check()?;
        if wait {
            self.end.wait()?;
        } else {
            let _polling = about_to_poll();
            self.end.has_passed()?;
        }
        let moments = self.reached.get().zip(self.stopped.get());
        Ok(moments.map(|(&reached, &stopped)| [reached - self.started, stopped - reached]))
    }
}
