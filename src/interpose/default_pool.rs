//! What the driver's default pool would hold, had it served the stream-ordered requests.

use std::ffi::c_int;

use super::abi::{Answer, Call, Pointer, Status};
use super::contexts::{self, Owner};
use super::library::api;
use crate::backend::cuda::Handle;
use crate::list::GrowingList;
use crate::sync::Ordering::Relaxed;
use crate::sync::unmodelled::{AtomicBool, AtomicUsize};

const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED_NOW: u32 = 7;
const USED_HIGH: u32 = 8;

/// Whether the program has ever given a device another pool than its default one.
static WAS_REPLACED: AtomicBool = AtomicBool::new(false);
/// Whether a capture has allocated since the last one ended.
static GRAPH_ALLOCATES: AtomicBool = AtomicBool::new(false);
static FIGURES: GrowingList<(c_int, DefaultPool)> = GrowingList::new();

/// One device's. Its blocks outlast a reset, so it belongs to no context.
#[derive(Default)]
pub(super) struct DefaultPool {
    used: AtomicUsize,
    /// The most that was used since the last trim, and since each of the two figures was reset.
    since_trim: AtomicUsize,
    used_high: AtomicUsize,
    reserved_high: AtomicUsize,
    release_threshold: AtomicUsize,
}

impl DefaultPool {
    #[inline]
    pub(super) fn of(device: c_int) -> &'static Self {
        &FIGURES.find_or_add(|(own, _)| *own == device, || (device, Self::default())).1
    }

    /// Whether `cuMemAllocAsync` means this pool, and not one that the program has made.
    pub(super) fn is_current(owner: &Owner) -> bool {
        let (context, mut current) = (&owner.context, 0);
        !WAS_REPLACED.load(Relaxed) || {
            // SAFETY: it only writes the handle.
            _ = unsafe { context.api.cuDeviceGetMemPool(&mut current, context.device) };
            handle(context.device) == Some(current)
        }
    }

    pub(super) fn on_allocate(&self, len: usize) {
        let used = self.used.fetch_add(len, Relaxed) + len;
        for high in [&self.since_trim, &self.used_high, &self.reserved_high] {
            (high.load(Relaxed) < used).then(|| high.fetch_max(used, Relaxed));
        }
    }

    pub(super) fn on_free(&self, len: usize) {
        self.used.fetch_sub(len, Relaxed);
    }

    /// The idle bytes that it would keep.
    pub(super) fn idle(&self) -> usize {
        let kept = self.since_trim.load(Relaxed).min(self.release_threshold.load(Relaxed));
        kept.saturating_sub(self.used.load(Relaxed))
    }

    fn reserved(&self) -> usize {
        self.used.load(Relaxed) + self.idle()
    }
}

pub(super) fn handle(device: c_int) -> Option<Handle> {
    let mut pool = 0;
    // SAFETY: it only writes the handle.
    unsafe { api()?.cuDeviceGetDefaultMemPool(&mut pool, device) }.ok().map(|()| pool)
}

/// The device whose default pool this is. To ask the driver about others could start them.
fn device_of(pool: Handle) -> Option<c_int> {
    let live = contexts::live().into_iter().map(|owner| owner.context.device);
    live.chain(FIGURES.iter().map(|(device, _)| *device))
        .find(|&device| handle(device) == Some(pool))
}

pub(super) fn on_graph_allocates() -> Answer {
    GRAPH_ALLOCATES.store(true, Relaxed);
    None
}

/// The driver is about to take memory of its own for a graph, and its pool would have made room by then.
pub(super) fn on_graph_captured(owner: &Owner) {
    if let Some(opened) = owner.opened().filter(|_| GRAPH_ALLOCATES.swap(false, Relaxed)) {
        let (store, kept) =
            (opened.pool.device_store(), DefaultPool::of(owner.context.device).idle());
        _ = store.trim_gently(if kept == 0 { 0 } else { store.usage().live_bytes + kept });
    }
}

pub(super) fn on_replaced() -> Answer {
    WAS_REPLACED.store(true, Relaxed);
    None
}

pub(super) fn get(
    call: &Call<impl Fn() -> Status>,
    pool: Handle,
    which: u32,
    value: Pointer<usize>,
) -> Answer {
    let figures = DefaultPool::of(device_of(pool)?);
    let ours = match which {
        RESERVED_NOW => figures.reserved(),
        RESERVED_HIGH => figures.reserved_high.load(Relaxed),
        USED_NOW => figures.used.load(Relaxed),
        USED_HIGH => figures.used_high.load(Relaxed),
        _ => return None,
    };
    Some(call.then(|| value.set(value.get().unwrap_or(0) + ours)))
}

pub(super) fn set(
    call: &Call<impl Fn() -> Status>,
    pool: Handle,
    which: u32,
    value: Pointer<usize>,
) -> Answer {
    let figures = DefaultPool::of(device_of(pool)?);
    Some(call.then(|| match which {
        RELEASE_THRESHOLD => figures.release_threshold.store(value.get().unwrap_or(0), Relaxed),
        RESERVED_HIGH => figures.reserved_high.store(figures.reserved(), Relaxed),
        USED_HIGH => figures.used_high.store(figures.used.load(Relaxed), Relaxed),
        _ => {}
    }))
}

pub(super) fn trim(pool: Handle, keep: usize) -> Answer {
    let device = device_of(pool)?;
    let figures = DefaultPool::of(device);
    let used = figures.used.load(Relaxed);
    figures.since_trim.fetch_min(keep.max(used), Relaxed);
    let owners = contexts::live().into_iter().filter(|owner| owner.context.device == device);
    for store in owners.filter_map(|owner| Some(owner.opened()?.pool.device_store())) {
        let others = store.usage().live_bytes.saturating_sub(used);
        _ = store.trim_to(if keep == 0 { 0 } else { keep.saturating_add(others) });
    }
    None
}
