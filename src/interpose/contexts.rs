//! The program's contexts, each with its global pool.

use std::cell::Cell;
use std::sync::Arc;

use super::library::api;
use super::options::{builder, is_set, or_warn};
use crate::backend::cuda::{Api, BareStream, Context, Cuda, Handle, kind_of};
use crate::backend::{Driver, RawStream, StreamKind};
use crate::error::Result;
use crate::pool::Pool;
use crate::raw::global;
use crate::store::Store;
use crate::sync::Ordering::Relaxed;
use crate::sync::unmodelled::{AtomicUsize, Mutex, OnceLock, RwLock};

/// A context of the program's. Nothing here keeps it alive, and this outlasts it.
pub(super) struct Owner {
    pub context: Arc<Context>,
    cuda: Cuda,
    /// It is made at the first allocation, so that the program can still configure it.
    opened: OnceLock<Option<Opened>>,
    /// The other contexts that have asked for access to this one's memory.
    visitors: RwLock<Vec<&'static Owner>>,
    /// How many captures are under way here. Whoever synchronises the context holds it, since that would
    /// invalidate one.
    captures: RwLock<usize>,
    /// How many more calls of `cuCtxDetach` the context will outlast.
    attached: AtomicUsize,
}

pub(super) struct Opened {
    pub pool: &'static Pool,
    /// The home of the blocks that belong to no stream. The program never sees it.
    pub own_stream: Arc<BareStream>,
    /// The legacy and the per-thread stream.
    pub default_streams: [Arc<BareStream>; 2],
}

static LIVE: RwLock<Vec<&'static Owner>> = RwLock::new(Vec::new());
/// Every pool so far. It is held while a pool or a context is added, so that no grant is missed.
static POOLS: Mutex<Vec<&'static Pool>> = Mutex::new(Vec::new());

thread_local!(static LAST: Cell<Option<&'static Owner>> = const { Cell::new(None) });

impl Owner {
    #[inline]
    pub(super) fn current() -> Option<&'static Self> {
        Self::of(api()?.current_context().ok()?)
    }

    /// The context whose memory a stream uses: for one of a green context, the primary one.
    pub(super) fn of_stream(stream: Handle) -> Option<&'static Self> {
        // SAFETY: the program has named the stream.
        Self::of(unsafe { api()?.stream_context(stream) }.ok()?)
    }

    /// `None` for a context that is left to the driver: a green one, one that has ended, or any before
    /// CUDA 12.0, which cannot tell when one has.
    #[inline]
    pub(super) fn of(handle: Handle) -> Option<&'static Self> {
        LAST.get().filter(|last| last.is(handle)).or_else(|| {
            let found = Self::find(handle).or_else(|| Self::add(api()?, handle));
            found.inspect(|_| LAST.set(found))
        })
    }

    fn is(&self, handle: Handle) -> bool {
        self.context.handle == handle && !self.context.was_reset()
    }

    fn find(handle: Handle) -> Option<&'static Self> {
        LIVE.read().iter().copied().find(|owner| owner.is(handle))
    }

    #[cold]
    fn add(api: &'static Api, handle: Handle) -> Option<&'static Self> {
        let _entered = api.enter(Some(handle).filter(|&it| it != 0)?).ok()?;
        // SAFETY: the current context has that stream.
        let is_green = unsafe { api.is_of_green_context(RawStream::LEGACY) };
        api.context_id(handle).filter(|_| !is_green)?;
        let (ordinal, _adding) = (api.device_of(handle).ok()?, POOLS.lock());
        if let Some(owner) = Self::find(handle) {
            return Some(owner);
        }
        let context = Context::watched(api, handle, ordinal);
        let (cuda, (opened, visitors, captures, attached)) =
            (Cuda::on(context.clone()).ok()?, Default::default());
        let new =
            &*Box::leak(Box::new(Self { context, cuda, opened, visitors, captures, attached }));
        live().iter().filter_map(|other| other.opened()).for_each(|other| other.admit(new));
        LIVE.write().push(new);
        Some(new)
    }

    #[inline]
    pub(super) fn opened(&self) -> Option<&Opened> {
        self.opened.get()?.as_ref()
    }

    /// Whether the pool's device limit is settled, so that to open it takes no choice from the program.
    pub(super) fn is_configured(&self) -> bool {
        is_set("DEVICE_LIMIT") || global::find(self.context.handle, |_| false).is_some()
    }

    /// `None` if the pool cannot be made.
    #[cold]
    pub(super) fn open(&self) -> Option<&Opened> {
        let mut pools = POOLS.lock();
        let open = || or_warn(self.make_pool()).inspect(|opened| pools.push(opened.pool));
        self.opened.get_or_init(open).as_ref()
    }

    fn make_pool(&self) -> Result<Opened> {
        const NON_BLOCKING: u32 = 1;
        let (context, _entered, mut stream) = (&self.context, self.context.enter()?, 0);
        let pool = match global::find(context.handle, |_| false) {
            Some(pool) => pool,
            None => global::install(builder(), self.cuda.clone())?.0,
        };
        // SAFETY: it only writes the handle. The stream ends with its context.
        unsafe { context.api.cuStreamCreate(&mut stream, NON_BLOCKING) }?;
        let default = |handle| BareStream::new(context, handle, kind_of(handle));
        let opened = Opened {
            pool,
            own_stream: BareStream::new(context, stream, StreamKind::Kept),
            default_streams: [RawStream::LEGACY, RawStream::PER_THREAD].map(default),
        };
        live().into_iter().for_each(|other| opened.admit(other));
        Ok(opened)
    }

    pub(super) fn driver(&self) -> &dyn Driver {
        &*self.cuda.0
    }

    pub(super) fn on_visitor(&self, visitor: &'static Self) {
        let mut visitors = self.visitors.write();
        visitors.retain(|other| !other.context.was_reset() && !std::ptr::eq(*other, visitor));
        visitors.push(visitor);
    }

    /// The contexts whose work may touch this one's device memory. The calling thread's own may be copying it.
    pub(super) fn users(&'static self) -> impl Iterator<Item = &'static Self> {
        let caller = Self::current().filter(|caller| !std::ptr::eq(*caller, self));
        [self].into_iter().chain(caller).chain(self.visitors.read().clone())
    }

    /// Blocks until the context's work has run, and no other thread meanwhile.
    pub(super) fn wait(&self) -> Result<()> {
        if self.context.was_reset() {
            return Ok(());
        }
        let _entered = self.context.enter()?;
        let captures = self.captures.read();
        if *captures == 0 {
            // SAFETY: this call has no preconditions.
            return unsafe { self.context.api.cuCtxSynchronize() };
        }
        drop(captures);
        self.driver().drain(self.context.handle).map(drop)
    }

    pub(super) fn count_captures(&self, change: isize) {
        let mut captures = self.captures.write();
        *captures = captures.saturating_add_signed(change);
    }

    pub(super) fn on_attached(&self) {
        self.attached.fetch_add(1, Relaxed);
    }

    /// Returns whether the context outlasts that.
    pub(super) fn on_detached(&self) -> bool {
        self.attached.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
    }
}

impl Opened {
    pub(super) fn stores(&self) -> impl Iterator<Item = &Store> {
        let device = self.pool.device_store();
        [device, self.pool.pinned_store()].into_iter().chain(device.overflow())
    }

    /// Lets another device use the pool's pages. The program's own calls for peer access reach only
    /// segments, and it may copy between devices without any.
    fn admit(&self, other: &Owner) {
        if other.context.ordinal != self.own_stream.context.ordinal {
            _ = self.pool.device_store().heap().backing().open_pages_to(other.driver());
        }
    }
}

pub(super) fn live() -> Vec<&'static Owner> {
    LIVE.read().iter().copied().filter(|owner| !owner.context.was_reset()).collect()
}

pub(super) fn pools() -> Vec<&'static Pool> {
    POOLS.lock().clone()
}

/// The program has destroyed the context with this handle, or with none may have ended a primary one.
pub(super) fn on_ended(destroyed: Option<Handle>) {
    for Owner { context, .. } in LIVE.read().iter() {
        match destroyed {
            Some(handle) if handle == context.handle => context.on_destroyed(),
            Some(_) => {}
            None => _ = context.look_for_reset(),
        }
    }
}

/// Forgets the contexts that have ended since the last call, and returns them.
pub(super) fn take_ended() -> Vec<&'static Owner> {
    LIVE.write().extract_if(.., |owner| owner.context.was_reset()).collect()
}
