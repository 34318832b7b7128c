//! Events, in the shapes in which cudarc will record them for us.
//!
//! cudarc gives a third-party buffer two chances to act after work is queued, and each has a catch.
//!
//! - A `SyncOnDrop` guard records a `CudaEvent`, but only if its stream's context object is tracking
//!   events. So guards get the caller's handle wrapped by a *recorder*: a context object of our own
//!   that always is.
//! - A launch records the events of its arguments, but only those of cudarc's own slices. So each such
//!   fence is the read event of a *tracker*: a `CudaSlice` that spans the whole address space, a view
//!   of which can stand for any block.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtr, SyncOnDrop};

use super::convert::failed;
use crate::backend::cuda::{Api, Context, CudaFence, Device, DriverEvent, EventCache, Handle};
use crate::backend::{Driver, Fence};
use crate::error::{Error, Result, code};
use crate::order::Tracking;
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicU32, OnceLock};

/// The tracking of work after which cudarc records the fence.
pub(super) const OFFERED: Tracking = Tracking::Offered(new_fence);

/// As [`Driver::event`], but the fence has a tracker.
pub(super) fn new_fence(driver: &dyn Driver, context: Handle, for_capture: bool) -> Result<Fence> {
    let device = Device::of(driver)?;
    let events = device.events_of(context)?;
    if events.of_frontend.get().is_none() {
        let context = &events.plain.context;
        let trackers: Trackers = (Twins::new(context)?, EventCache::new(context, &device.log));
        _ = events.of_frontend.set(Box::new(trackers));
    }
    let trackers = events.of_frontend.get().and_then(|any| any.downcast_ref::<Trackers>());
    let (twins, cache) = trackers.expect("only this function sets it");
    let mut fence = cache.take(for_capture, || Tracker::new(twins))?;
    // The last fence on this event may have been for another stream.
    fence.event_mut().wrapped.take();
    Ok(Arc::new(fence))
}

type Trackers = (Arc<Twins>, Arc<EventCache<Tracker>>);

/// Two context objects of our own for one context.
struct Twins {
    context: Arc<Context>,
    /// The trackers' stream. Its context object makes events but has no stream of its own, so
    /// cudarc never makes anything wait on a tracker's behalf.
    quiet: Arc<CudaStream>,
    recorder: Arc<CudaContext>,
    /// An idle stream, whose existence puts the recorder in multi-stream mode.
    idle_stream: Option<Arc<CudaStream>>,
    /// The code with which a guard failed to record, or 0. Nobody can tell which event that was, so
    /// from then on no tracker's is trusted.
    broken: AtomicU32,
}

impl Twins {
    fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        let _entered = context.enter()?;
        let twin = || -> Result<Arc<CudaContext>> {
            // SAFETY: the context outlives every use of the twin. To drop a twin would destroy the
            // context, so one reference is leaked.
            let twin = unsafe {
                CudaContext::from_raw_context(context.ordinal, context.device, context.handle as _)
            }?;
            std::mem::forget(twin.clone());
            Ok(twin)
        };
        let (quiet, recorder) = (twin()?.default_stream(), twin()?);
        // SAFETY: the twin has no slices. With tracking on, its first stream would sync the context.
        unsafe { recorder.disable_event_tracking() };
        let idle_stream = Some(recorder.new_stream().map_err(failed("cuStreamCreate"))?);
        // SAFETY: as above.
        unsafe { recorder.enable_event_tracking() };
        let (context, broken) = (context.clone(), AtomicU32::new(0));
        Ok(Arc::new(Self { context, quiet, recorder, idle_stream, broken }))
    }
}

impl Drop for Twins {
    fn drop(&mut self) {
        self.context.api.drop_in(self.context.handle, self.idle_stream.take());
    }
}

pub(super) struct Tracker {
    /// It spans the address space, and a launch that reads a view of it records the event. To drop it
    /// would free address 0.
    pub slice: ManuallyDrop<CudaSlice<u8>>,
    event: Handle,
    /// The stream of the fence's guards, as the recorder's.
    wrapped: OnceLock<Arc<CudaStream>>,
    twins: Arc<Twins>,
}

impl Tracker {
    /// The context is current.
    fn new(twins: &Arc<Twins>) -> Result<Self> {
        let quiet = &twins.quiet;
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
        let event = event.cu_event() as Handle;
        Ok(Self { slice, event, wrapped: OnceLock::new(), twins: twins.clone() })
    }

    pub(super) fn of(fence: &Fence) -> Result<&Self> {
        (&**fence as &dyn Any).downcast_ref().map(CudaFence::event).ok_or(Error::WrongContext)
    }

    /// Fails if the fence is shared.
    pub(super) fn of_mut(fence: &mut Fence) -> Result<&mut Self> {
        let fence = Arc::get_mut(fence).and_then(|fence| (fence as &mut dyn Any).downcast_mut());
        fence.map(CudaFence::event_mut).ok_or(Error::WrongContext)
    }

    /// A guard that records the event on drop. All of one fence's guards are for the same handle.
    pub(super) fn guard(&self, stream: &CudaStream) -> SyncOnDrop<'_> {
        // SAFETY: the wrapper is used only by guards, which borrow a stream with this handle.
        let wrap = || unsafe { self.twins.recorder.wrap_borrowed_stream(stream.cu_stream()) };
        let wrapped = &**self.wrapped.get_or_init(wrap);
        SyncOnDrop::Record(read_event(&self.slice).map(|event| (event, wrapped)))
    }
}

impl DriverEvent for Tracker {
    fn handle(&self) -> Handle {
        self.event
    }

    fn check(&self) -> Result<()> {
        let Twins { recorder, broken, .. } = &*self.twins;
        // A record into a broken capture fails too, but such events are never queried.
        if let Err(error) = recorder.check_err()
            && !(code::CAPTURE_UNSUPPORTED..code::TIMEOUT).contains(&(error.0 as u32))
        {
            broken.store(error.0 as u32, Ordering::Relaxed);
        }
        match broken.load(Ordering::Relaxed) {
            0 => Ok(()),
            code => Err(Error::Driver { call: "cuEventRecord", code }),
        }
    }

    fn destroy(self, _: &Api) {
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
