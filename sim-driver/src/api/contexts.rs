//! Contexts, and each thread's stack of them.

use stratapool::Residency;

use super::devices::allows_peers;
use crate::abi::{Out, entry_points};
use crate::driver::{Driver, Locked, device_of, driver, new_context};
use crate::objects::{Context, SegmentKind};
use crate::status::*;
use crate::thread;

/// What a context takes of its device's memory.
const OVERHEAD: usize = 16 << 20;

fn start(driver: &mut Driver, context: usize, flags: u32) -> Result {
    let residency = Residency::Device { ordinal: device_of(context) };
    let frame = driver.machine.table().create(residency, OVERHEAD)?;
    driver.controls.contexts_started += 1;
    let id = driver.controls.contexts_started.into();
    driver.contexts.all.insert(context, Context { id, flags, frame });
    Ok(())
}

/// Finishes a context's work and destroys what it owns. Pages and the device's pool outlast it.
fn stop(driver: Locked, context: usize) -> Result {
    if !driver.contexts.all.contains_key(&context) {
        return Ok(());
    }
    let ends = driver.machine.ends(|other| other == context);
    let mut driver = driver.wait(&ends)?;
    let frame = driver.contexts.remove(context)?.frame;
    driver.machine.table().release(frame);
    let device = device_of(context);
    if driver.contexts.all.keys().all(|&other| device_of(other) != device) {
        driver
            .machine
            .table()
            .segment_peers
            .retain(|&(owner, user)| ![owner, user].contains(&device));
    }
    driver.events.all.retain(|_, event| event.context != context);
    driver.modules.all.retain(|_, module| module.context != context);

    let streams = driver.streams.all.iter().filter(|(_, stream)| stream.context == context);
    let streams: Vec<usize> = streams.map(|(&handle, _)| handle).collect();
    streams.into_iter().try_for_each(|handle| driver.destroy_stream(handle))?;
    let segments = driver.segments.all.iter().filter(|(_, segment)| {
        segment.context == context && !matches!(segment.kind, SegmentKind::Pooled(..))
    });
    let segments: Vec<usize> = segments.map(|(&start, _)| start).collect();
    segments.into_iter().try_for_each(|start| driver.remove_segment(start))
}

fn create(created: Out<usize>, flags: u32, device: i32) -> Result {
    let mut driver = driver()?;
    driver.device(device)?;
    let context = new_context(device as usize);
    start(&mut driver, context, flags)?;
    thread::push_context(context);
    created.set(context)
}

fn is_primary(driver: &Driver, context: usize) -> bool {
    driver.devices.iter().any(|device| device.primary == context)
}

/// A primary context can be made current while it is not started.
fn check_handle(driver: &mut Driver, context: usize) -> Result {
    if is_primary(driver, context) { Ok(()) } else { driver.contexts.get(context).map(drop) }
}

/// The context that a call names. Null names the current one.
fn named(driver: &mut Driver, context: usize) -> Result<usize> {
    let context = match context {
        0 => thread::current_context().ok_or(INVALID_CONTEXT)?,
        _ => check_handle(driver, context).map(|()| context)?,
    };
    require(driver.contexts.all.contains_key(&context), CONTEXT_IS_DESTROYED).map(|()| context)
}

fn synchronize(context: usize) -> Result {
    let mut driver = driver()?;
    let context = named(&mut driver, context)?;
    let ends = driver.ends_of(context)?;
    driver.wait(&ends).map(drop)
}

entry_points! {
    fn cuDevicePrimaryCtxRetain(retained: Out<usize>, device: i32) {
        let mut driver = driver()?;
        let context = driver.device(device)?.primary;
        if !driver.contexts.all.contains_key(&context) {
            start(&mut driver, context, 0)?;
        }
        driver.device(device)?.retains += 1;
        retained.set(context)
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let mut driver = driver()?;
        let device = driver.device(device)?;
        forbid(device.retains == 0, "the primary context is not retained")?;
        device.retains -= 1;
        let (context, was_last) = (device.primary, device.retains == 0);
        if was_last { stop(driver, context) } else { Ok(()) }
    }

    /// The retains stay. The next one starts the context again, with a new id.
    fn cuDevicePrimaryCtxReset_v2(device: i32) {
        let mut driver = driver()?;
        let context = driver.device(device)?.primary;
        stop(driver, context)
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, is_active: Out<i32>) {
        let mut driver = driver()?;
        let context = driver.device(device)?.primary;
        flags.set(0)?;
        is_active.set(driver.contexts.all.contains_key(&context).into())
    }

    fn cuCtxCreate_v2(created: Out<usize>, flags: u32, device: i32) {
        create(created, flags, device)
    }

    fn cuCtxCreate_v3(created: Out<usize>, _limits: usize, count: i32, flags: u32, device: i32) {
        require(count == 0, NOT_SUPPORTED)?;
        create(created, flags, device)
    }

    fn cuCtxCreate_v4(created: Out<usize>, parameters: usize, flags: u32, device: i32) {
        require(parameters == 0, NOT_SUPPORTED)?;
        create(created, flags, device)
    }

    fn cuCtxDestroy_v2(context: usize) {
        let mut driver = driver()?;
        driver.contexts.get(context)?;
        forbid(is_primary(&driver, context), "a primary context cannot be destroyed")?;
        if thread::current_context() == Some(context) {
            thread::pop_context();
        }
        stop(driver, context)
    }

    fn cuCtxGetCurrent(current: Out<usize>) {
        driver()?;
        current.set(thread::current_context().unwrap_or(0))
    }

    /// Replaces the top of the stack. Null pops it.
    fn cuCtxSetCurrent(context: usize) {
        let mut driver = driver()?;
        thread::pop_context();
        if context != 0 {
            check_handle(&mut driver, context)?;
            thread::push_context(context);
        }
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        let mut driver = driver()?;
        require(context != 0, INVALID_VALUE)?;
        check_handle(&mut driver, context)?;
        thread::push_context(context);
        Ok(())
    }

    fn cuCtxPopCurrent_v2(popped: Out<usize>) {
        driver()?;
        popped.offer(thread::pop_context().ok_or(INVALID_CONTEXT)?);
        Ok(())
    }

    fn cuCtxGetDevice(device: Out<i32>) {
        device.set(device_of(named(&mut *driver()?, 0)?) as i32)
    }

    fn cuCtxGetDevice_v2(device: Out<i32>, context: usize) {
        device.set(device_of(named(&mut *driver()?, context)?) as i32)
    }

    fn cuCtxGetId(context: usize, id: Out<u64>) {
        let mut driver = driver()?;
        let context = named(&mut driver, context)?;
        id.set(driver.contexts.get(context)?.id)
    }

    fn cuCtxGetFlags(flags: Out<u32>) {
        let mut driver = driver()?;
        let context = driver.context()?;
        flags.set(driver.contexts.get(context)?.flags)
    }

    fn cuCtxSetFlags(flags: u32) {
        let mut driver = driver()?;
        let context = driver.context()?;
        driver.contexts.get(context).map(|context| context.flags = flags)
    }

    fn cuCtxSynchronize() {
        synchronize(0)
    }

    fn cuCtxSynchronize_v2(context: usize) {
        synchronize(context)
    }

    /// The machine runs every stream alike, so there is one priority.
    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        driver()?.context()?;
        least.offer(0);
        greatest.offer(0);
        Ok(())
    }

    fn cuCtxEnablePeerAccess(peer: usize, _flags: u32) {
        let mut driver = driver()?;
        let (user, owner) = (device_of(driver.context()?), device_of(named(&mut driver, peer)?));
        require(user != owner, INVALID_DEVICE)?;
        require(allows_peers(), PEER_ACCESS_UNSUPPORTED)?;
        let is_new = driver.machine.table().segment_peers.insert((owner, user));
        require(is_new, PEER_ACCESS_ALREADY_ENABLED)
    }

    fn cuCtxDisablePeerAccess(peer: usize) {
        let mut driver = driver()?;
        let (user, owner) = (device_of(driver.context()?), device_of(named(&mut driver, peer)?));
        require(driver.machine.table().segment_peers.remove(&(owner, user)), PEER_ACCESS_NOT_ENABLED)
    }
}
