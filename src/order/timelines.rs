//! One timeline for each stream, however many caches it has.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::stream::Stream;
use super::timeline::Timeline;
use crate::backend::{AnyStream, Driver, StreamKey, StreamKind};
use crate::error::Result;
use crate::policy::is_sweep_due;
use crate::process::ForkEpoch;
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicBool, AtomicUsize, Mutex};

#[derive(Default)]
pub(crate) struct Timelines {
    /// And how many were left after the last sweep.
    by_stream: Mutex<(BTreeMap<StreamKey, Weak<Timeline>>, usize)>,
    /// Whether a thread has wanted memory that another's stream had freed.
    is_shared: AtomicBool,
    waiters: Arc<AtomicUsize>,
}

/// A request is waiting for room, until this drops. Meanwhile a thread whose memory is wanted goes on fencing
/// every free, however many it makes between two looks of that request.
pub(crate) struct Waiter<'a>(&'a AtomicUsize);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Timelines {
    pub(crate) fn on_wanted_elsewhere(&self) {
        self.is_shared.store(true, Ordering::Relaxed);
    }

    pub(crate) fn waiter(&self) -> Waiter<'_> {
        self.waiters.fetch_add(1, Ordering::Relaxed);
        Waiter(&self.waiters)
    }

    pub(crate) fn of(
        &self,
        driver: &Arc<dyn Driver>,
        stream: &dyn AnyStream,
    ) -> Result<Arc<Timeline>> {
        let (timelines, after_sweep) = &mut *self.by_stream.lock();
        if let Some(timeline) = timelines.get(&stream.key()).and_then(Weak::upgrade) {
            return Ok(timeline);
        }
        let new = Timeline::new(Stream::hold(driver, stream)?, self.waiters.clone());
        let is_shared = self.is_shared.load(Ordering::Relaxed);
        let new = Arc::new(if is_shared { new.shared_from_the_start() } else { new });
        if is_sweep_due(timelines.len(), *after_sweep) {
            timelines.retain(|_, timeline| timeline.strong_count() > 0);
            *after_sweep = timelines.len();
        }
        timelines.insert(stream.key(), Arc::downgrade(&new));
        if new.stream.kind == StreamKind::PerThread && !cfg!(loom) {
            _ = LAST_FENCES.try_with(|all| {
                let mut all = all.borrow_mut();
                all.retain(|LastFence(timeline, _)| timeline.strong_count() > 0);
                all.push(LastFence(Arc::downgrade(&new), ForkEpoch::now()));
            });
        }
        Ok(new)
    }
}

thread_local!(static LAST_FENCES: RefCell<Vec<LastFence>> = const { RefCell::new(Vec::new()) });

/// Fences a per-thread stream as its thread exits, since no other thread can name that stream.
struct LastFence(Weak<Timeline>, ForkEpoch);

impl Drop for LastFence {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            self.0.upgrade().inspect(|timeline| _ = timeline.stamp_fenced());
        }
    }
}
