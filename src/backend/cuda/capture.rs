//! Which graph a stream is capturing, and when that graph is gone.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use super::api::{Api, Handle};
use crate::backend::{Call, CallLog, Capture, Graph, RawStream};
use crate::error::{Error, Result, code};
use crate::sync::unmodelled::Mutex;

const NOT_CAPTURING: u32 = 0;
const ACTIVE: u32 = 1;

/// The graphs that are being watched.
#[derive(Default)]
pub(super) struct Graphs(Mutex<Vec<Arc<Graph>>>);

impl Graphs {
    pub(super) fn capture(
        &self,
        api: &'static Api,
        log: &CallLog,
        stream: RawStream,
    ) -> Result<Capture> {
        api.check_usable()?;
        // A default stream is that of the current context.
        let is_default = stream.handle <= RawStream::PER_THREAD;
        let _entered = is_default.then(|| api.enter(stream.context)).transpose()?;
        let (mut status, mut id, mut handle) = (NOT_CAPTURING, 0, 0);
        // SAFETY: the stream is alive, and the outputs that are null are optional.
        let asked = unsafe {
            api.cuStreamIsCapturing(stream.handle, &mut status).and_then(|()| match status {
                ACTIVE => api.cuStreamGetCaptureInfo_v2(
                    stream.handle,
                    &mut status,
                    &mut id,
                    &mut handle,
                    null_mut(),
                    null_mut(),
                ),
                _ => Ok(()),
            })
        };
        match (asked, status) {
            (Ok(()), NOT_CAPTURING) => Ok(Capture::Off),
            (Ok(()), ACTIVE) => self.watch(api, log, stream, id, handle).map(Capture::On),
            (Ok(()) | Err(Error::Driver { code: code::CAPTURE_IMPLICIT, .. }), _) => {
                Ok(Capture::Blocked)
            }
            (Err(error), _) => Err(error),
        }
    }

    /// The driver destroys a graph's user objects once the graph and its executables are gone and
    /// their last launch has finished.
    fn watch(
        &self,
        api: &'static Api,
        log: &CallLog,
        stream: RawStream,
        id: u64,
        handle: Handle,
    ) -> Result<Arc<Graph>> {
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        unsafe extern "system" fn destroyed(graph: *const c_void) {
            // SAFETY: this is the reference that `watch` leaked, and the driver calls this once.
            unsafe { Arc::from_raw(graph.cast::<Graph>()) }.mark_gone();
        }

        let mut graphs = self.0.lock();
        if let Some(graph) = graphs.iter().rfind(|graph| graph.id == id) {
            return Ok(graph.clone());
        }
        let (graph, _entered) = (Graph::new(id), api.enter(stream.context)?);
        log.note(Call::WatchGraph, || {
            let (mut object, data) = (0, Arc::into_raw(graph.clone()).cast());
            // SAFETY: the callback makes no CUDA call. The graph lasts as long as its capture does.
            unsafe {
                api.cuUserObjectCreate(&mut object, data, destroyed, 1, NO_DESTRUCTOR_SYNC)?;
                let retained = api.cuGraphRetainUserObject(handle, object, 1, 0);
                retained.and(api.cuUserObjectRelease(object, 1))
            }
        })?;
        graphs.retain(|graph| !graph.is_gone());
        graphs.push(graph.clone());
        Ok(graph)
    }
}
