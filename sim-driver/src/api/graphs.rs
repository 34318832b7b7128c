//! Captured graphs, their executables, and the user objects that they keep alive.

use std::sync::Arc;

use stratapool::__sim::Work;

use crate::abi::{Out, entry_points};
use crate::driver::{Driver, driver};
use crate::objects::UserObject;
use crate::status::{ILLEGAL_STATE, INVALID_VALUE, Result, forbid, require};
use crate::thread::Callback;

/// New references to a user object.
fn share(driver: &mut Driver, object: usize, count: u32) -> Result<Vec<Arc<UserObject>>> {
    Ok(vec![driver.user_objects.get(object)?[0].clone(); count as usize])
}

/// References that the program gives up. With the last of them goes its right to the handle.
fn take(driver: &mut Driver, object: usize, count: u32) -> Result<Vec<Arc<UserObject>>> {
    let references = driver.user_objects.get(object)?;
    forbid(references.len() < count as usize, "a user object has too few references")?;
    match references.len() - count as usize {
        0 => driver.user_objects.remove(object),
        left => Ok(references.split_off(left)),
    }
}

entry_points! {
    fn cuGraphInstantiateWithFlags(created: Out<usize>, graph: usize, _flags: u64) {
        let mut driver = driver()?;
        let graph = driver.graphs.get(graph)?.clone();
        require(graph.recording.get().is_some(), ILLEGAL_STATE)?;
        created.set(driver.executables.add(graph))
    }

    fn cuGraphLaunch | cuGraphLaunch_ptsz(executable: usize, stream: usize) {
        let mut driver = driver()?;
        let (graph, stream) = (driver.executables.get(executable)?.clone(), driver.stream(stream)?);
        driver.submit(stream, graph.recording.get().cloned().map(Work::Launch))?;
        let keep_until_run = Work::Run(Arc::new(move |_| _ = Arc::strong_count(&graph)));
        driver.submit(stream, Some(keep_until_run)).map(drop)
    }

    fn cuGraphExecDestroy(executable: usize) {
        driver()?.executables.remove(executable).map(drop)
    }

    fn cuGraphDestroy(graph: usize) {
        let graph = driver()?.graphs.remove(graph)?;
        forbid(graph.recording.get().is_none(), "the graph is still being captured")
    }

    fn cuUserObjectCreate(
        created: Out<usize>, data: usize, destroy: Option<extern "C" fn(usize)>, references: u32,
        flags: u32,
    ) {
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        let mut driver = driver()?;
        require(references > 0 && flags == NO_DESTRUCTOR_SYNC, INVALID_VALUE)?;
        let object = Arc::new(UserObject(Callback(destroy.ok_or(INVALID_VALUE)?, data)));
        created.set(driver.user_objects.add(vec![object; references as usize]))
    }

    fn cuUserObjectRetain(object: usize, count: u32) {
        let mut driver = driver()?;
        let more = share(&mut driver, object, count)?;
        driver.user_objects.get(object).map(|references| references.extend(more))
    }

    fn cuUserObjectRelease(object: usize, count: u32) {
        take(&mut *driver()?, object, count).map(drop)
    }

    fn cuGraphRetainUserObject(graph: usize, object: usize, count: u32, flags: u32) {
        const MOVE: u32 = 1;
        let mut driver = driver()?;
        let get = if flags & MOVE == 0 { share } else { take };
        let references = get(&mut driver, object, count)?;
        driver.graphs.get(graph).map(|graph| graph.objects.lock().unwrap().extend(references))
    }
}
