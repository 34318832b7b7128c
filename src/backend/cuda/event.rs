//! Events, in the shapes in which cudarc will record them for us.
//!
//! cudarc gives a third-party buffer two chances to act after work is queued, and each has a catch.
//!
//! - A `SyncOnDrop` guard records a `CudaEvent`, but only if its stream's context object is tracking
//!   events. So guards get the caller's handle wrapped by a *recorder*: a context object of our own
//!   that always is.
//! - A launch records the events of its arguments, but only those of cudarc's own slices. So each of
//!   our events is the read event of a *tracker*: a `CudaSlice` that spans the whole address space,
//!   a view of which can stand for any block.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtr, SyncOnDrop};

use super::api::{Api, Handle};
use super::failed;
use crate::backend::{Call, CallLog, Event, Fence, RawStream};
use crate::error::{Error, Result, code};
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicBool, AtomicU32, Mutex, OnceLock};

/// Idle events beyond this many are destroyed.
const CACHED_EVENTS: usize = 4096;

/// The events of one context.
pub(super) struct Events {
    api: &'static Api,
    log: Arc<CallLog>,
    /// `None` only while dropping, like `kit` once it is made.
    context: Option<Arc<CudaContext>>,
    kit: OnceLock<Kit>,
    idle: Mutex<Vec<Tracker>>,
    /// The code with which a guard failed to record, or 0. Nobody can tell which event that was, so
    /// from then on none is trusted.
    broken: AtomicU32,
}

struct Kit {
    /// The trackers' stream. Its context object makes events but has no stream of its own, so
    /// cudarc never makes anything wait on a tracker's behalf.
    quiet: Arc<CudaStream>,
    /// An idle stream, whose existence puts its context object, the recorder, in multi-stream mode.
    recorder: Arc<CudaStream>,
}

struct Tracker {
    /// To drop it would free address 0.
    slice: ManuallyDrop<CudaSlice<u8>>,
    event: Handle,
}

impl Events {
    pub(super) fn new(api: &'static Api, context: &Arc<CudaContext>, log: Arc<CallLog>) -> Self {
        let (kit, idle, broken) = Default::default();
        Self { api, log, context: Some(context.clone()), kit, idle, broken }
    }

    pub(super) fn context(&self) -> &Arc<CudaContext> {
        self.context.as_ref().expect("present until dropped")
    }

    pub(super) fn handle(&self) -> Handle {
        self.context().cu_ctx() as Handle
    }

    pub(super) fn take(self: Arc<Self>, for_capture: bool) -> Result<CudaFence> {
        let cached = if for_capture { None } else { self.idle.lock().pop() };
        let tracker = match cached {
            Some(tracker) => tracker,
            None => self.log.note(Call::CreateEvent, || self.new_tracker())?,
        };
        let (discarded, wrapped) = (AtomicBool::new(for_capture), OnceLock::new());
        Ok(CudaFence { tracker: Some(tracker), discarded, wrapped, events: self })
    }

    fn new_tracker(&self) -> Result<Tracker> {
        let _entered = self.api.enter(self.handle())?;
        let quiet = &self.kit()?.quiet;
        // `upgrade_device_ptr` panics if it cannot make an event, so that is tried first.
        _ = quiet.context().check_err();
        drop(quiet.context().new_event(None).map_err(failed("cuEventCreate"))?);
        // SAFETY: the slice is never read, written or freed. Its views only carry addresses.
        let upgrade = || unsafe { quiet.upgrade_device_ptr::<u8>(0, isize::MAX as usize) };
        let slice = catch_unwind(AssertUnwindSafe(upgrade))
            .map_err(|_| Error::Driver { call: "cuEventCreate", code: code::OUT_OF_MEMORY })?;
        let slice = ManuallyDrop::new(slice);
        let event =
            read_event(&slice).ok_or(Error::Unsupported("this cudarc's slices have no events"))?;
        Ok(Tracker { event: event.cu_event() as Handle, slice })
    }

    /// The context is current.
    fn kit(&self) -> Result<&Kit> {
        if let Some(kit) = self.kit.get() {
            return Ok(kit);
        }
        let twin = || -> Result<Arc<CudaContext>> {
            let real = self.context();
            // SAFETY: the context outlives every use of the twin. To drop a twin would destroy the
            // context, so one reference is leaked.
            let twin = unsafe {
                CudaContext::from_raw_context(real.ordinal(), real.cu_device(), real.cu_ctx())
            }?;
            std::mem::forget(twin.clone());
            Ok(twin)
        };
        let recorder = twin()?;
        // SAFETY: the twin has no slices. With tracking on, its first stream would sync the context.
        unsafe { recorder.disable_event_tracking() };
        let stream = recorder.new_stream().map_err(failed("cuStreamCreate"))?;
        // SAFETY: as above.
        unsafe { recorder.enable_event_tracking() };
        let kit = Kit { quiet: twin()?.default_stream(), recorder: stream };
        Ok(self.kit.get_or_init(|| kit))
    }

    fn check_guards(&self) -> Result<()> {
        if let Some(Err(error)) = self.kit.get().map(|kit| kit.recorder.context().check_err()) {
            // A record into a broken capture fails too, but such events are never queried.
            if !(code::CAPTURE_UNSUPPORTED..code::TIMEOUT).contains(&(error.0 as u32)) {
                self.broken.store(error.0 as u32, Ordering::Relaxed);
            }
        }
        match self.broken.load(Ordering::Relaxed) {
            0 => Ok(()),
            code => Err(Error::Driver { call: "cuEventRecord", code }),
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let handle = self.handle();
        let (kit, context) = (self.kit.take(), self.context.take());
        let Ok(mut entered) = self.api.enter(handle) else {
            return std::mem::forget((kit, context));
        };
        self.idle.get_mut().drain(..).for_each(Tracker::destroy);
        drop(kit);
        if context.and_then(Arc::into_inner).is_some_and(|last| !last.is_primary()) {
            entered.note_destroyed(handle);
        }
    }
}

impl Tracker {
    /// The context is current.
    fn destroy(self) {
        ManuallyDrop::into_inner(self.slice).leak();
    }
}

/// The event is private, but the guard of a read names it.
fn read_event(slice: &CudaSlice<u8>) -> Option<&CudaEvent> {
    match &mut slice.device_ptr(slice.stream()).1 {
        SyncOnDrop::Record(target) => target.take().map(|(event, _)| event),
        SyncOnDrop::Sync(_) => None,
    }
}

pub(crate) struct CudaFence {
    /// `None` only while dropping.
    tracker: Option<Tracker>,
    discarded: AtomicBool,
    /// The stream of this fence's guards, as the recorder's.
    wrapped: OnceLock<Arc<CudaStream>>,
    events: Arc<Events>,
}

impl CudaFence {
    pub(crate) fn of(fence: &Fence) -> Option<&Self> {
        (&**fence as &dyn Any).downcast_ref()
    }

    /// A slice that spans the address space. A launch that reads a view of it records this fence.
    pub(crate) fn tracker(&self) -> &CudaSlice<u8> {
        &self.parts().slice
    }

    pub(crate) fn tracker_mut(&mut self) -> &mut CudaSlice<u8> {
        &mut self.tracker.as_mut().expect("present until dropped").slice
    }

    /// A guard that records this fence on drop. All of one fence's guards are for the same handle.
    pub(crate) fn guard(&self, stream: &CudaStream) -> SyncOnDrop<'_> {
        let recorder = self.events.kit.get().expect("made with the first event").recorder.context();
        // SAFETY: the wrapper is used only by guards, which borrow a stream with this handle.
        let wrapped = self
            .wrapped
            .get_or_init(|| unsafe { recorder.wrap_borrowed_stream(stream.cu_stream()) });
        SyncOnDrop::Record(read_event(self.tracker()).map(|event| (event, &**wrapped)))
    }

    fn parts(&self) -> &Tracker {
        self.tracker.as_ref().expect("present until dropped")
    }

    fn call(
        &self,
        call: Call,
        context: Handle,
        make: impl FnOnce(&Api, Handle) -> Result<()>,
    ) -> Result<()> {
        let Events { api, log, .. } = &*self.events;
        let _entered = api.enter(context)?;
        log.note(call, || make(api, self.parts().event))
    }
}

impl Event for CudaFence {
    fn record(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the event is ours, and the caller keeps the stream alive.
        self.call(Call::RecordEvent, stream.context, |api, event| unsafe {
            api.cuEventRecord(event, stream.handle)
        })
    }

    fn has_passed(&self) -> Result<bool> {
        self.events.check_guards()?;
        // SAFETY: the event is ours.
        match self.call(Call::QueryEvent, self.events.handle(), |api, event| unsafe {
            api.cuEventQuery(event)
        }) {
            Err(Error::Driver { code: code::NOT_READY, .. }) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn hold_back(&self, stream: RawStream) -> Result<()> {
        self.events.check_guards()?;
        // SAFETY: the event is ours, and the caller keeps the stream alive.
        self.call(Call::WaitOnStream, stream.context, |api, event| unsafe {
            api.cuStreamWaitEvent(stream.handle, event, 0)
        })
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the event is ours.
        let wait = |api: &Api, event| unsafe { api.cuEventSynchronize(event) };
        // In this order, so that the host is held back by every event that was recorded after all.
        self.call(Call::WaitOnHost, self.events.handle(), wait).and(self.events.check_guards())
    }

    fn discard(&self) {
        self.discarded.store(true, Ordering::Relaxed);
    }
}

impl Drop for CudaFence {
    fn drop(&mut self) {
        let Some(tracker) = self.tracker.take() else { return };
        // In a forked child the lock below may be held for ever.
        if self.events.api.check_usable().is_err() {
            return;
        }
        let mut idle = self.events.idle.lock();
        if !*self.discarded.get_mut() && idle.len() < CACHED_EVENTS {
            return idle.push(tracker);
        }
        drop(idle);
        if let Ok(_entered) = self.events.api.enter(self.events.handle()) {
            tracker.destroy();
        }
    }
}
