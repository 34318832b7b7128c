//! Which graph a stream is capturing, and when that graph is gone.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, RwLockReadGuard};

use super::api::{Api, Handle};
use crate::backend::{Call, CallLog, Capture, Graph, RawStream};
use crate::error::{Error, Result, code};
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicBool, Mutex, RwLock};
use crate::thread::ThreadId;

const NOT_CAPTURING: u32 = 0;
const ACTIVE: u32 = 1;

/// How many captures are under way, as far as a framework or the interposer has said.
static ANNOUNCED: RwLock<usize> = RwLock::new(0);

/// The thread of each that a framework has announced. It changes only with their number.
static ANNOUNCERS: Mutex<Vec<ThreadId>> = Mutex::new(Vec::new());

thread_local! {
    /// Their number, while this thread keeps it from changing. A second lock would queue behind a writer
    /// that waits for the first.
    static FROZEN: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Whose announced captures are under way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Capturers {
    Nobody,
    ThisThread,
    Others,
}

/// Whether every capture of the process is announced.
static ALL_ARE_ANNOUNCED: AtomicBool = AtomicBool::new(false);

pub(crate) fn on_interposed() {
    ALL_ARE_ANNOUNCED.store(true, Ordering::Relaxed);
}

pub(super) fn all_are_announced() -> bool {
    ALL_ARE_ANNOUNCED.load(Ordering::Relaxed)
}

/// A framework is about to begin a capture, or has ended one.
pub fn announce_capture(begins: bool) {
    change_captures(|| {
        let (mut threads, this) = (ANNOUNCERS.lock(), ThreadId::current());
        match threads.iter().position(|&thread| thread == this) {
            _ if begins => threads.push(this),
            Some(own) => _ = threads.swap_remove(own),
            // It has ended another thread's, and nothing says whose.
            None => threads.clear(),
        }
        ((), if begins { 1 } else { -1 })
    });
}

/// Makes a call that begins or ends a capture, while the pool makes none that could race with it. The call
/// also says by how much it has changed the number of captures.
pub(crate) fn change_captures<R>(call: impl FnOnce() -> (R, isize)) -> R {
    let mut count = ANNOUNCED.write();
    let (outcome, change) = call();
    *count = count.saturating_add_signed(change);
    outcome
}

pub(super) fn freeze() -> Option<RwLockReadGuard<'static, usize>> {
    FROZEN.get().is_none().then(|| ANNOUNCED.read())
}

/// Runs `step` unless an announced capture is under way. None begins meanwhile.
pub(crate) fn unless_capturing<R>(step: impl FnOnce() -> R) -> Option<R> {
    beside_captures(|capturers| (capturers == Capturers::Nobody).then(step))
}

/// Runs `step`, and no capture is announced meanwhile.
pub(crate) fn beside_captures<R>(step: impl FnOnce(Capturers) -> R) -> R {
    struct Thaw(Option<usize>);
    impl Drop for Thaw {
        fn drop(&mut self) {
            FROZEN.set(self.0);
        }
    }

    let lock = freeze();
    let count = lock.as_deref().copied().or(FROZEN.get());
    let _thaw = Thaw(FROZEN.replace(count));
    let own = || ANNOUNCERS.lock().iter().filter(|&&it| it == ThreadId::current()).count();
    step(match count {
        Some(0) => Capturers::Nobody,
        Some(count) if own() == count => Capturers::ThisThread,
        _ => Capturers::Others,
    })
}

/// The stream's `CUstreamCaptureStatus`, or `None` if another stream's capture blocks it.
fn status(api: &'static Api, stream: RawStream) -> Result<Option<u32>> {
    api.check_usable()?;
    // A default stream is that of the current context.
    let is_default = stream.handle <= RawStream::PER_THREAD;
    let (_entered, mut status) = (is_default.then(|| api.enter(stream.context)).transpose()?, 0);
    // SAFETY: the stream is alive.
    match unsafe { api.cuStreamIsCapturing(stream.handle, &mut status) } {
        Err(Error::Driver { code: code::CAPTURE_IMPLICIT, .. }) => Ok(None),
        outcome => outcome.map(|()| Some(status)),
    }
}

pub(super) fn is_running(api: &'static Api, stream: RawStream) -> Result<bool> {
    Ok(status(api, stream)? == Some(NOT_CAPTURING))
}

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
        let (mut status, mut id, mut handle) = (status(api, stream)?, 0, 0);
        if let Some(status @ ACTIVE) = &mut status {
            let (_entered, stream, none) = (api.enter(stream.context)?, stream.handle, null_mut());
            // SAFETY: the stream is alive, and the outputs that are null are optional.
            unsafe {
                api.cuStreamGetCaptureInfo_v2(stream, status, &mut id, &mut handle, none, none)
            }?;
        }
        match status {
            Some(NOT_CAPTURING) => Ok(Capture::Off),
            Some(ACTIVE) => self.watch(api, log, stream, id, handle).map(Capture::On),
            _ => Ok(Capture::Blocked),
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
