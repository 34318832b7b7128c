//! Streams.

use stratapool::__sim::{Position, Role};

use crate::abi::{Out, entry_points};
use crate::driver::{Driver, driver};
use crate::objects::Stream;
use crate::status::{INVALID_VALUE, NOT_READY, Result, require};

fn create(created: Out<usize>, flags: u32) -> Result {
    let mut driver = driver()?;
    let role = *[Role::Blocking, Role::NonBlocking].get(flags as usize).ok_or(INVALID_VALUE)?;
    let context = driver.context()?;
    let handle = driver.machine.create_stream(context, role);
    driver.streams.all.insert(handle, Stream { context, flags });
    created.set(handle)
}

fn end_of(driver: &mut Driver, stream: usize) -> Result<Vec<Position>> {
    let stream = driver.stream(stream)?;
    let mark = driver.submit(stream, None)?;
    driver.positions(&[mark])
}

entry_points! {
    fn cuStreamCreate(created: Out<usize>, flags: u32) {
        create(created, flags)
    }

    fn cuStreamCreateWithPriority(created: Out<usize>, flags: u32, _priority: i32) {
        create(created, flags)
    }

    fn cuStreamDestroy_v2(stream: usize) {
        driver()?.destroy_stream(stream)
    }

    fn cuStreamGetCtx | cuStreamGetCtx_ptsz(stream: usize, context: Out<usize>) {
        context.set(driver()?.stream(stream)?.context)
    }

    fn cuStreamGetCtx_v2 | cuStreamGetCtx_v2_ptsz(
        stream: usize, context: Out<usize>, green_context: Out<usize>,
    ) {
        green_context.offer(0);
        context.set(driver()?.stream(stream)?.context)
    }

    fn cuStreamGetFlags | cuStreamGetFlags_ptsz(stream: usize, flags: Out<u32>) {
        let mut driver = driver()?;
        driver.stream(stream)?;
        flags.set(driver.streams.all.get(&stream).map_or(0, |stream| stream.flags))
    }

    fn cuStreamGetId | cuStreamGetId_ptsz(stream: usize, id: Out<u64>) {
        let mut driver = driver()?;
        let stream = driver.stream(stream)?;
        let own = driver.capture_on(stream)?;
        driver.refuse_during("its stream's id was asked for", |capture, _| Some(capture) == own)?;
        id.set(driver.machine.resolve(stream)?)
    }

    fn cuStreamQuery | cuStreamQuery_ptsz(stream: usize) {
        let mut driver = driver()?;
        let end = end_of(&mut driver, stream)?;
        require(driver.run(&end)?, NOT_READY)
    }

    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: usize) {
        let mut driver = driver()?;
        let end = end_of(&mut driver, stream)?;
        driver.wait(&end).map(drop)
    }

    fn cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: usize, event: usize, _flags: u32) {
        let mut driver = driver()?;
        let stream = driver.stream(stream)?;
        driver.submit(stream, None)?;
        let marks = driver.events.get(event)?.marks.clone();
        Ok(marks.into_iter().try_for_each(|mark| driver.machine.hold_back(stream, mark))?)
    }
}
