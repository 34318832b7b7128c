//! Stream capture.

use std::sync::Arc;

use crate::abi::{Out, entry_points};
use crate::driver::{Driver, driver};
use crate::objects::Capture;
use crate::status::*;
use crate::thread::{CAPTURE_MODE, CaptureMode};
use crate::{process, thread};

/// Gives the `CUstreamCaptureStatus`, and returns the capture if it is active.
fn describe(driver: &mut Driver, stream: usize, status: Out<u32>) -> Result<Option<u64>> {
    let stream = driver.stream(stream)?;
    let machine = &mut driver.machine;
    let queue = machine.resolve(stream)?;
    require(machine.blocking_capture(queue).is_none(), STREAM_CAPTURE_IMPLICIT)?;
    match machine.capture_of(queue) {
        None => status.set(0).map(|()| None),
        Some(capture) if machine.is_broken(capture) => status.set(2).map(|()| None),
        active => status.set(1).map(|()| active),
    }
}

/// A graph here has no nodes to name, so a program that asks for their count is refused.
fn info(stream: usize, status: Out<u32>, id: Out<u64>, graph: Out<usize>, count: usize) -> Result {
    let mut driver = driver()?;
    if let Some(capture) = describe(&mut driver, stream, status)? {
        require(count == 0, NOT_SUPPORTED)?;
        id.offer(capture);
        graph.offer(driver.captures[&capture].graph);
    }
    Ok(())
}

entry_points! {
    fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) {
        driver()?;
        let mode = mode.ok_or(INVALID_VALUE)?;
        *mode = CAPTURE_MODE.replace(CaptureMode::try_from(*mode)?) as u32;
        Ok(())
    }

    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: usize, mode: u32) {
        let mut driver = driver()?;
        let (stream, mode) = (driver.stream(stream)?, CaptureMode::try_from(mode)?);
        let (id, origin) = (driver.machine.begin_capture(stream)?, driver.machine.resolve(stream)?);
        let (graph, thread) = (driver.graphs.add(Arc::default()), thread::id());
        driver.captures.insert(id, Capture { context: stream.context, origin, thread, mode, graph });
        Ok(())
    }

    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: usize, captured: Out<usize>) {
        let mut driver = driver()?;
        let stream = driver.stream(stream)?;
        let id = driver.capture_on(stream)?.ok_or(ILLEGAL_STATE)?;
        let Capture { origin, thread, mode, graph, .. } = driver.captures[&id];
        require(driver.machine.resolve(stream)? == origin, STREAM_CAPTURE_UNMATCHED)?;
        require(thread == thread::id() || mode == CaptureMode::Relaxed, STREAM_CAPTURE_WRONG_THREAD)?;
        driver.captures.remove(&id);
        match driver.machine.end_capture(stream) {
            Ok(recording) => {
                driver.graphs.get(graph)?.recording.get_or_init(|| Arc::new(recording));
                captured.set(graph)
            }
            Err(error) => {
                driver.graphs.remove(graph)?;
                captured.offer(0);
                Err(error.into())
            }
        }
    }

    fn cuStreamIsCapturing | cuStreamIsCapturing_ptsz(stream: usize, status: Out<u32>) {
        // An allocator's fast path makes this one call without holding off another thread's exit.
        let mut driver = driver().or_else(|failure| {
            require(!process::is_exiting_on_another_thread(), DEINITIALIZED).and(Err(failure))
        })?;
        describe(&mut driver, stream, status).map(drop)
    }

    fn cuStreamGetCaptureInfo_v2 | cuStreamGetCaptureInfo_v2_ptsz(
        stream: usize, status: Out<u32>, id: Out<u64>, graph: Out<usize>,
        _nodes: usize, count: usize,
    ) {
        info(stream, status, id, graph, count)
    }

    fn cuStreamGetCaptureInfo_v3 | cuStreamGetCaptureInfo_v3_ptsz(
        stream: usize, status: Out<u32>, id: Out<u64>, graph: Out<usize>,
        _nodes: usize, _edges: usize, count: usize,
    ) {
        info(stream, status, id, graph, count)
    }
}
