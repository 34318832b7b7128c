//! Each device's global pool, and the streams that stand for the program's handles.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::error::{Error, Result};
use super::global;
use crate::backend::cuda::{Api, BareStream, Context, Cuda, Handle};
use crate::backend::{Capture, Driver, RawStream};
use crate::pool::Pool;
use crate::process::ForkEpoch;
use crate::sync::unmodelled::{Mutex, OnceLock, RwLock};

/// A device, in its primary context.
pub struct Device {
    /// The context's global pool.
    pub pool: &'static Pool,
    legacy: Arc<BareStream>,
    per_thread: Arc<BareStream>,
    /// The pool tells streams apart by their `Arc`, and gives one its own freed blocks with no wait.
    /// So a new stream that got a destroyed one's handle must get a new `Arc`: its id shows that.
    homes: RwLock<BTreeMap<Handle, (StreamState, Arc<BareStream>)>>,
}

/// What the driver said of a stream at one time. It is not asked about a default stream.
#[derive(Clone, Copy)]
pub(super) struct StreamState {
    pub handle: Handle,
    /// `None` in a capture, which the question would invalidate, and where the driver has no ids.
    id: Option<u64>,
    pub is_capturing: bool,
}

impl StreamState {
    /// Whether the handle still names the stream of `earlier`, as far as can be told.
    pub(super) fn continues(self, earlier: Self) -> bool {
        self.id.is_none() || self.id == earlier.id
    }
}

/// By ordinal, once the driver has started.
static DEVICES: OnceLock<Box<[OnceLock<Device>]>> = OnceLock::new();

/// Fails in a child that was forked after the first call. One that was forked earlier starts afresh.
#[inline]
pub(super) fn check_not_forked() -> Result<()> {
    static FIRST_USE: OnceLock<ForkEpoch> = OnceLock::new();
    Ok(FIRST_USE.get_or_init(ForkEpoch::now).check()?)
}

impl Device {
    /// Starts the driver and counts its devices. That makes no context.
    pub fn count() -> Result<usize> {
        Self::slots().map(<[_]>::len)
    }

    fn slots() -> Result<&'static [OnceLock<Self>]> {
        check_not_forked()?;
        let api = Api::load()?;
        Ok(DEVICES.get_or_init(|| (0..api.device_count()).map(|_| OnceLock::new()).collect()))
    }

    /// The devices that have been used.
    pub fn opened() -> impl Iterator<Item = &'static Self> {
        DEVICES.get().into_iter().flatten().filter_map(OnceLock::get)
    }

    /// The device, if it has been used. It never starts the driver, and until that has started any
    /// ordinal will do.
    pub fn if_opened(ordinal: usize) -> Result<Option<&'static Self>> {
        let Some(slots) = DEVICES.get() else { return Ok(None) };
        let missing = || crate::error::Error::NoDevice { ordinal, count: slots.len() };
        Ok(slots.get(ordinal).ok_or_else(missing)?.get())
    }

    /// The first use of a device makes its primary context, if nobody has.
    #[inline]
    pub(super) fn get(ordinal: usize) -> Result<&'static Self> {
        let slots = Self::slots()?;
        Self::if_opened(ordinal)?.map_or_else(|| Self::open(ordinal, &slots[ordinal]), Ok)
    }

    #[cold]
    fn open(ordinal: usize, slot: &'static OnceLock<Self>) -> Result<&'static Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        let _alone = OPENING.lock();
        if let Some(device) = slot.get() {
            return Ok(device);
        }
        let context = Context::primary(ordinal)?;
        let pool = match global::find(context.handle) {
            Some(pool) => pool,
            None => global::install(Pool::builder(), Cuda::on(context.clone())?)?.0,
        };
        // `cudaDeviceEnablePeerAccess` does not reach mapped pages, and the frameworks rely on it.
        // Devices that cannot be peers are no worse off for the attempt.
        for other in Self::opened() {
            _ = pool.allow_peer(other.pool.backend());
            _ = other.pool.allow_peer(pool.backend());
        }
        let [legacy, per_thread] = [RawStream::LEGACY, RawStream::PER_THREAD]
            .map(|handle| Arc::new(BareStream { context: context.clone(), handle }));
        Ok(slot.get_or_init(|| Self { pool, legacy, per_thread, homes: RwLock::default() }))
    }

    /// The device's number.
    pub fn ordinal(&self) -> usize {
        self.context().ordinal
    }

    fn context(&self) -> &Arc<Context> {
        &self.legacy.context
    }

    fn default_stream(&self, handle: Handle) -> Option<&Arc<BareStream>> {
        let stream = if handle == RawStream::PER_THREAD { &self.per_thread } else { &self.legacy };
        (handle <= RawStream::PER_THREAD).then_some(stream)
    }

    /// # Safety
    ///
    /// The stream is alive.
    pub(super) unsafe fn state_of(&self, handle: Handle) -> Result<StreamState> {
        let mut state = StreamState { handle, id: None, is_capturing: false };
        if self.default_stream(handle).is_none() {
            match self.pool.backend().0.capture(RawStream::new(self.context().handle, handle))? {
                // SAFETY: the caller's promise, and the stream is not capturing.
                Capture::Off => state.id = unsafe { self.context().api.stream_id(handle) }?,
                Capture::On(_) => state.is_capturing = true,
                Capture::Blocked => {}
            }
        }
        Ok(state)
    }

    /// The stream to allocate on. A capture hides a stream's id, and needs none: it inherits no block
    /// that is still in use.
    ///
    /// # Safety
    ///
    /// The stream is alive, and `state` is fresh.
    pub(super) unsafe fn home(&self, state: StreamState) -> Result<Cow<'_, Arc<BareStream>>> {
        if let Some(stream) = self.default_stream(state.handle) {
            return Ok(Cow::Borrowed(stream));
        }
        if let Some((earlier, stream)) = self.homes.read().get(&state.handle)
            && state.continues(*earlier)
        {
            return Ok(Cow::Owned(stream.clone()));
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { self.stream(state.handle) }?;
        if stream.context.ordinal != self.ordinal() {
            return Err(Error::WrongDevice(stream.context.ordinal, self.ordinal()));
        }
        self.homes.write().insert(state.handle, (state, stream.clone()));
        Ok(Cow::Owned(stream))
    }

    /// A stream of any device. A default stream is this device's.
    ///
    /// # Safety
    ///
    /// The stream is alive whenever the pool uses it: in a call that is given it, and in the drop of
    /// a block whose home it is.
    pub(super) unsafe fn stream(&self, handle: Handle) -> Result<Arc<BareStream>> {
        if let Some(stream) = self.default_stream(handle) {
            return Ok(stream.clone());
        }
        let api = self.context().api;
        // SAFETY: the caller's promise.
        let context = unsafe { api.stream_context(handle) }?;
        let has_it = |device: &&Self| device.context().handle == context;
        let device = match Self::opened().find(has_it) {
            Some(device) => device,
            None => {
                Some(Self::get(api.device_of(context)?)?).filter(has_it).ok_or(Error::NotPrimary)?
            }
        };
        Ok(Arc::new(BareStream { context: device.context().clone(), handle }))
    }

    /// Returns idle memory, and forgets the streams that the pool then lets go of.
    pub fn trim(&self) -> Result<usize> {
        let released = self.pool.trim();
        self.homes.write().retain(|_, (_, stream)| Arc::strong_count(stream) > 1);
        Ok(released?)
    }
}
