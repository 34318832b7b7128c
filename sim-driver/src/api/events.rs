//! Events, and the time between them, by the host's clock.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use stratapool::__sim::{Mark, Position, Work};

use crate::abi::{Out, entry_points};
use crate::driver::{Driver, driver};
use crate::objects::Event;
use crate::status::{INVALID_HANDLE, NOT_READY, OUT_OF_MEMORY, Result, forbid, require};

fn positions(driver: &mut Driver, event: usize) -> Result<Vec<Position>> {
    let marks = driver.events.get(event)?.marks.clone();
    driver.positions(&marks)
}

fn to_record(driver: &mut Driver, event: usize, context: usize) -> Result<&mut Event> {
    require(!std::mem::take(&mut driver.controls.fails_next_record), OUT_OF_MEMORY)?;
    let event = driver.events.get(event)?;
    forbid(event.context != context, "an event was recorded in another context").map(|()| event)
}

fn record(event: usize, stream: usize) -> Result {
    let mut driver = driver()?;
    let stream = driver.stream(stream)?;
    let is_timed = to_record(&mut driver, event, stream.context)?.is_timed;
    let mut mark = driver.submit(stream, None)?;
    let reached = is_timed.then(Arc::<OnceLock<Instant>>::default);
    if let (Some(reached), Mark::At(end)) = (reached.clone(), mark) {
        if driver.machine.advance(end, false) {
            reached.get_or_init(Instant::now);
        } else {
            let note = Work::Run(Arc::new(move |_| _ = reached.get_or_init(Instant::now)));
            mark = driver.submit(stream, Some(note))?;
        }
    }
    let event = driver.events.get(event)?;
    (event.marks, event.reached) = (vec![mark], reached);
    Ok(())
}

fn elapsed(milliseconds: Out<f32>, start: usize, end: usize) -> Result {
    let mut driver = driver()?;
    let mut time_of = |event| -> Result<Instant> {
        let positions = positions(&mut driver, event)?;
        driver.run(&positions)?;
        let reached = driver.events.get(event)?.reached.as_ref().ok_or(INVALID_HANDLE)?;
        Ok(*reached.get().ok_or(NOT_READY)?)
    };
    let (start, end) = (time_of(start)?, time_of(end)?);
    // A difference of instants stops at zero, and the driver's does not.
    milliseconds.set(1e3 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
}

entry_points! {
    fn cuEventCreate(created: Out<usize>, flags: u32) {
        const DISABLE_TIMING: u32 = 2;
        let mut driver = driver()?;
        let (context, is_timed) = (driver.context()?, flags & DISABLE_TIMING == 0);
        created.set(driver.events.add(Event { context, is_timed, marks: vec![], reached: None }))
    }

    fn cuEventDestroy_v2(event: usize) {
        driver()?.events.remove(event).map(drop)
    }

    fn cuEventRecord | cuEventRecord_ptsz(event: usize, stream: usize) {
        record(event, stream)
    }

    fn cuCtxRecordEvent(context: usize, event: usize) {
        let mut driver = driver()?;
        driver.check_fault()?;
        let marks = driver.ends_of(context)?.into_iter().map(Mark::At).collect();
        let event = to_record(&mut driver, event, context)?;
        (event.marks, event.reached) = (marks, None);
        Ok(())
    }

    fn cuEventQuery(event: usize) {
        let mut driver = driver()?;
        let positions = positions(&mut driver, event)?;
        require(driver.run(&positions)?, NOT_READY)
    }

    fn cuEventSynchronize(event: usize) {
        let mut driver = driver()?;
        let positions = positions(&mut driver, event)?;
        driver.wait(&positions).map(drop)
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) {
        elapsed(milliseconds, start, end)
    }

    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: usize, end: usize) {
        elapsed(milliseconds, start, end)
    }
}
