//! Handles by which another process opens a segment of device memory.

use std::fs::File;
use std::os::fd::AsRawFd;

use crate::abi::{Out, entry_points};
use crate::driver::{device_of, driver};
use crate::objects::{IpcHandle, Segment, SegmentKind};
use crate::sharing::describe;
use crate::status::{INVALID_CONTEXT, INVALID_VALUE, require};

const SIGNATURE: [u8; 48] = [b's'; 48];

entry_points! {
    /// The handle of an inner pointer opens at the start of its segment.
    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: usize) {
        let mut driver = driver()?;
        let (start, segment) = driver.segment_at(address).ok_or(INVALID_VALUE)?;
        require(matches!(segment.kind, SegmentKind::Device), INVALID_VALUE)?;
        let Segment { len, context, id: segment_id, .. } = *segment;
        if !driver.shares.all.contains_key(&start) {
            driver.share(start, len, device_of(context), None)?;
        }
        let descriptor = driver.shares.get(start)?.file.as_raw_fd();
        handle.set(IpcHandle { signature: SIGNATURE, process: std::process::id(), descriptor, segment_id })
    }

    /// A context that opens a handle again gets the same address.
    fn cuIpcOpenMemHandle_v2(opened: Out<usize>, handle: IpcHandle, _flags: u32) {
        let mut driver = driver()?;
        let context = driver.context()?;
        require(handle.signature == SIGNATURE, INVALID_VALUE)?;
        require(handle.process != std::process::id(), INVALID_CONTEXT)?;
        for (&start, segment) in driver.segments.all.iter_mut().filter(|(_, s)| s.context == context) {
            if let SegmentKind::Opened(known, count) = &mut segment.kind && *known == handle {
                *count += 1;
                return opened.set(start);
            }
        }
        let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
        let file = File::options().read(true).write(true).open(path).map_err(|_| INVALID_VALUE)?;
        let (len, _) = describe(&file)?;
        let start = driver.add_segment(Segment::new(context, len, SegmentKind::Opened(handle, 1)), None)?;
        driver.share(start, len, device_of(context), Some(file))?;
        opened.set(start)
    }

    fn cuIpcCloseMemHandle(start: usize) {
        let mut driver = driver()?;
        let segment = driver.segments.all.get_mut(&start).ok_or(INVALID_VALUE)?;
        let SegmentKind::Opened(_, count) = &mut segment.kind else {
            return Err(INVALID_VALUE.into());
        };
        *count -= 1;
        if *count > 0 {
            return Ok(());
        }
        let context = segment.context;
        let ends = driver.machine.ends(|other| other == context);
        driver.wait(&ends)?.remove_segment(start)
    }
}
