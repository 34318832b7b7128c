//! Each device's global pool, and the streams that stand for the program's handles.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::error::{Error, Result};
use super::global;
use super::settings::{Limited, Settings};
use crate::backend::cuda::{Api, BareStream, Context, Cuda, Handle, kind_of};
use crate::backend::{Capture, Driver, Fence, RawStream, StreamKind};
use crate::list::GrowingList;
use crate::pool::Pool;
use crate::process::ForkEpoch;
use crate::sync::unmodelled::{Mutex, OnceLock, RwLock};

/// A device, in its primary context.
pub struct Device {
    /// The context's global pool.
    pub pool: &'static Pool,
    /// For each kind of caller, the legacy and the per-thread stream.
    defaults: [[Arc<BareStream>; 2]; 2],
    /// The pool tells streams apart by their `Arc`, and gives one its own freed blocks with no wait.
    /// So a new stream that got a destroyed one's handle must get a new `Arc`: its id shows that.
    homes: RwLock<BTreeMap<(Handle, Caller), Home>>,
    /// The home of blocks that belong to no stream of the program.
    own_stream: Mutex<Option<Arc<BareStream>>>,
}

type Home = (StreamState, Arc<BareStream>);

/// Who asks for device memory, which decides what a free covers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[expect(clippy::exhaustive_enums, reason = "it is not public API")]
pub enum Caller {
    /// As with `cudaFreeAsync`, a free comes after all work on the block in its stream's order.
    Program,
    /// PyTorch or CuPy. A free is safe only for its own stream, until the whole context has caught up.
    Framework,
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

/// A device is here again after each reset.
static DEVICES: GrowingList<Device> = GrowingList::new();
/// It is held while a device is opened.
static SETTINGS: Mutex<Settings> = Mutex::new(Settings::new());
static FIRST_USE: OnceLock<ForkEpoch> = OnceLock::new();
/// How many the driver has, once it has started.
static COUNT: OnceLock<usize> = OnceLock::new();

/// Fails in a child that was forked after the first call. One that was forked earlier starts afresh.
#[inline]
pub(super) fn check_not_forked() -> Result<()> {
    Ok(FIRST_USE.get_or_init(ForkEpoch::now).check()?)
}

/// The same for a call that does not count as a use.
fn check_not_forked_since_use() -> Result<()> {
    Ok(FIRST_USE.get().map_or(Ok(()), |first| first.check())?)
}

impl Device {
    /// Starts the driver and counts its devices. That makes no context.
    pub fn count() -> Result<usize> {
        check_not_forked()?;
        let api = Api::load()?;
        Ok(*COUNT.get_or_init(|| api.device_count()))
    }

    /// The devices that have been used since their last reset.
    pub fn opened() -> impl Iterator<Item = &'static Self> {
        DEVICES.iter().filter(|device| !device.was_reset())
    }

    /// The devices as they were before each reset.
    pub(super) fn former() -> impl Iterator<Item = &'static Self> {
        DEVICES.iter().filter(|device| device.was_reset())
    }

    /// The device, if it has been used. It never starts the driver, and until that has started any
    /// ordinal will do.
    #[inline]
    pub fn if_opened(ordinal: usize) -> Result<Option<&'static Self>> {
        if let Some(&count) = COUNT.get().filter(|&&count| ordinal >= count) {
            return Err(crate::error::Error::NoDevice { ordinal, count }.into());
        }
        Ok(DEVICES.iter().find(|device| device.ordinal() == ordinal && !device.was_reset()))
    }

    /// The first use of a device makes its primary context, if nobody has, and then calls `on_open`.
    #[inline]
    pub(super) fn get(ordinal: usize, on_open: impl FnOnce()) -> Result<&'static Self> {
        Self::count()?;
        Self::if_opened(ordinal)?.map_or_else(|| Self::open(ordinal).inspect(|_| on_open()), Ok)
    }

    #[cold]
    fn open(ordinal: usize) -> Result<&'static Self> {
        let settings = SETTINGS.lock();
        if let Some(device) = Self::if_opened(ordinal)? {
            return Ok(device);
        }
        let context = Context::primary(ordinal)?;
        let pool = match global::find(context.handle, |_| false) {
            Some(pool) => pool,
            None => global::install(settings.builder_for(ordinal), Cuda::on(context.clone())?)?.0,
        };
        // `cudaDeviceEnablePeerAccess` does not reach mapped pages, and the frameworks rely on it.
        // Devices that cannot be peers are no worse off for the attempt.
        for other in Self::opened() {
            _ = pool.allow_peer(other.pool.backend());
            _ = other.pool.allow_peer(pool.backend());
        }
        let defaults = [Caller::Program, Caller::Framework].map(|caller| {
            [RawStream::LEGACY, RawStream::PER_THREAD].map(|handle| bare(&context, handle, caller))
        });
        let new = || Self {
            pool,
            defaults: defaults.clone(),
            homes: RwLock::default(),
            own_stream: Mutex::default(),
        };
        Ok(DEVICES.find_or_add(|device| device.context().is(&context), new))
    }

    /// Changes a device's limit, now and after any reset. It never starts the driver.
    pub fn set_limit(ordinal: usize, kind: Limited, bytes: usize) -> Result<()> {
        check_not_forked_since_use()?;
        let mut settings = SETTINGS.lock();
        if let Some(device) = Self::if_opened(ordinal)? {
            // The change may wait for the GPU, and other devices may be opened meanwhile.
            drop(settings);
            match kind {
                Limited::Device => device.pool.set_device_limit(bytes)?,
                Limited::Pinned => device.pool.set_pinned_limit(bytes)?,
            }
            settings = SETTINGS.lock();
        }
        settings.limits.insert((ordinal, kind), bytes);
        Ok(())
    }

    /// Changes how every device's pool will be built, unless one has been.
    pub fn configure(change: impl FnOnce(&mut Settings)) -> Result<()> {
        check_not_forked_since_use()?;
        let mut settings = SETTINGS.lock();
        if Self::opened().next().is_some() {
            let text =
                "this setting must come before the first allocation of device or pinned memory";
            return Err(crate::error::Error::Config(text.into()).into());
        }
        change(&mut settings);
        Ok(())
    }

    /// Returns idle memory of one kind until at most `bytes` are reserved, and says how much.
    pub fn trim_to(&self, kind: Limited, bytes: usize) -> Result<usize> {
        Ok(match kind {
            Limited::Device => self.pool.device_store().trim_to(bytes),
            Limited::Pinned => self.pool.pinned().trim_to(bytes),
        }?)
    }

    /// Waits for the queued work if there is idle device memory, and returns that, as a framework's own
    /// pool does with `cudaFree`.
    pub fn empty_cache(&self) -> Result<()> {
        let usage = self.pool.device_store().usage();
        if usage.cached_bytes + usage.pending_bytes > 0 {
            self.wait_until_idle()?;
            self.trim_to(Limited::Device, 0)?;
        }
        Ok(())
    }

    /// The device memory that is reserved, and a number that changes whenever [`runs`](Self::runs) does.
    #[inline]
    pub fn layout(&self) -> (usize, u64) {
        let heap = self.pool.device_store().heap();
        (heap.reserved(), heap.changes())
    }

    /// The runs of addresses that have device memory behind them, in order.
    pub fn runs(&self) -> Vec<Range<usize>> {
        let runs = self.pool.device_store().heap().backing().runs();
        runs.into_iter().map(|run| run.start..run.end()).collect()
    }

    /// A fence after all that is queued, unless that could break a capture.
    pub(super) fn fence(&self) -> Result<Option<Fence>> {
        Ok(self.pool.backend().0.fence_context(self.context().handle)?)
    }

    /// Blocks until all that is queued has run. It breaks no capture.
    pub(super) fn wait_until_idle(&self) -> Result<()> {
        Ok(match self.fence()? {
            Some(fence) => fence.wait(),
            None => self.pool.backend().0.drain(self.context().handle).map(drop),
        }?)
    }

    pub(super) fn own_stream(&self) -> Result<Arc<BareStream>> {
        const NON_BLOCKING: u32 = 1;
        let mut own = self.own_stream.lock();
        if let Some(stream) = &*own {
            return Ok(stream.clone());
        }
        let (context, _entered, mut handle) = (self.context(), self.context().enter()?, 0);
        // SAFETY: it only writes the handle. The stream ends with its context.
        unsafe { context.api.cuStreamCreate(&mut handle, NON_BLOCKING) }?;
        Ok(own.insert(BareStream::new(context, handle, StreamKind::Kept)).clone())
    }

    #[inline]
    pub(super) fn was_reset(&self) -> bool {
        self.context().was_reset()
    }

    /// The device's number.
    pub fn ordinal(&self) -> usize {
        self.context().ordinal
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.defaults[0][0].context
    }

    fn default_stream(&self, handle: Handle, caller: Caller) -> Option<&Arc<BareStream>> {
        self.defaults[caller as usize].get(handle.saturating_sub(RawStream::LEGACY))
    }

    /// # Safety
    ///
    /// The stream is alive.
    pub(super) unsafe fn is_capturing(&self, handle: Handle) -> Result<bool> {
        let stream = RawStream::new(self.context().handle, handle);
        Ok(handle > RawStream::LEGACY && !self.pool.backend().0.is_running(stream)?)
    }

    /// # Safety
    ///
    /// The stream is alive.
    pub(super) unsafe fn state_of(&self, handle: Handle) -> Result<StreamState> {
        let mut state = StreamState { handle, id: None, is_capturing: false };
        if handle > RawStream::PER_THREAD {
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
    pub(super) unsafe fn home(
        &self,
        state: StreamState,
        caller: Caller,
    ) -> Result<Cow<'_, Arc<BareStream>>> {
        if let Some(stream) = self.default_stream(state.handle, caller) {
            return Ok(Cow::Borrowed(stream));
        }
        if let Some((earlier, stream)) = self.homes.read().get(&(state.handle, caller))
            && state.continues(*earlier)
        {
            return Ok(Cow::Owned(stream.clone()));
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { self.stream(state.handle) }?;
        if stream.context.ordinal != self.ordinal() {
            return Err(Error::WrongDevice(stream.context.ordinal, self.ordinal()));
        }
        let stream = bare(&stream.context, state.handle, caller);
        self.homes.write().insert((state.handle, caller), (state, stream.clone()));
        Ok(Cow::Owned(stream))
    }

    /// A stream of any device. A default stream is this device's.
    ///
    /// # Safety
    ///
    /// The stream is alive whenever the pool uses it: in a call that is given it, and in the drop of
    /// a block whose home it is.
    pub(super) unsafe fn stream(&self, handle: Handle) -> Result<Arc<BareStream>> {
        if let Some(stream) = self.default_stream(handle, Caller::Program) {
            return Ok(stream.clone());
        }
        let api = self.context().api;
        // SAFETY: the caller's promise.
        let context = unsafe { api.stream_context(handle) }?;
        let has_it = |device: &&Self| device.context().handle == context;
        let device = match Self::opened().find(has_it) {
            Some(device) => device,
            None => Some(Self::get(api.device_of(context)?, || ())?)
                .filter(has_it)
                .ok_or(Error::NotPrimary)?,
        };
        Ok(bare(device.context(), handle, Caller::Program))
    }

    /// The same, for a use that gets its event at once. The legacy stream's would otherwise come with the
    /// block's drop, when another thread may have begun a capture that it breaks.
    ///
    /// # Safety
    ///
    /// As for [`stream`](Self::stream).
    pub(super) unsafe fn stream_to_fence_now(&self, handle: Handle) -> Result<Arc<BareStream>> {
        let legacy = RawStream::new(self.context().handle, RawStream::LEGACY);
        if handle <= RawStream::LEGACY && self.pool.backend().0.is_running(legacy)? {
            return Ok(BareStream::new(self.context(), legacy.handle, StreamKind::Borrowed));
        }
        // SAFETY: the caller's promise.
        unsafe { self.stream(handle) }
    }

    /// Returns idle memory, and forgets the streams that the pool then lets go of.
    pub fn trim(&self) -> Result<usize> {
        let released = self.pool.trim();
        self.homes.write().retain(|_, (_, stream)| Arc::strong_count(stream) > 1);
        Ok(released?)
    }
}

fn bare(context: &Arc<Context>, handle: Handle, caller: Caller) -> Arc<BareStream> {
    let kind = if caller == Caller::Framework { StreamKind::Framework } else { kind_of(handle) };
    BareStream::new(context, handle, kind)
}
