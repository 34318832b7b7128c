//! A stream's progress, measured in epochs, so that one event can cover many frees.

use std::collections::VecDeque;
use std::sync::Arc;

use super::milestone::Milestone;
use super::stream::{Need, Stream};
use crate::backend::{Fence, RawStream, StreamKind};
use crate::error::Result;
use crate::policy::{SMALL, Unfenced};
use crate::sync::unmodelled::{AtomicBool, AtomicUsize};
use crate::sync::{AtomicU64, Mutex, Ordering};

/// The stamp of memory that no queued work can touch.
pub(crate) const CLEAN: u64 = 0;
/// The stamp of memory that only the graphs of its cache can touch.
pub(crate) const GRAPH_ONLY: u64 = 1;
/// A stuck stream keeps this many fences: its oldest one, and its newest.
const MAX_FENCES: usize = 16;

/// A free is stamped with the current epoch. Recording a fence ends the epoch, so once the fence of
/// epoch `e` has passed, no work can touch memory whose stamp is `e` or less.
#[repr(C)]
pub(crate) struct Timeline {
    epoch: AtomicU64,
    /// A free of this many bytes or more records a fence. A stream starts *lazy*, with none that do.
    /// Once it is *shared* the large ones do, and while its memory is *wanted* they all do.
    fence_from: AtomicUsize,
    pub stream: Arc<Stream>,
    /// Whether each free records a fence, because the stream cannot be reached later.
    pub eager: bool,
    /// How many more fences its thread records for memory that was wanted. One would not do: the next free
    /// could merge with that memory before the other thread has taken it.
    fences_wanted: AtomicUsize,
    /// How many of the pool's requests are [waiting](super::Waiter).
    waiters: Arc<AtomicUsize>,
    /// Whether another thread may still fence the stream once, for what was freed while it was lazy.
    may_fence_from_outside: AtomicBool,
    passed: Arc<AtomicU64>,
    /// The fences not yet seen to pass, by rising epoch.
    fences: Mutex<VecDeque<(u64, Fence)>>,
}

const LAZY: usize = usize::MAX;
const SHARED: usize = SMALL;
const WANTED: usize = 0;
const FENCES_WANTED: usize = 64;

/// What stands between memory with some stamp and a use on another stream.
#[derive(Clone)]
pub(crate) enum Cover {
    Nothing,
    Fence(Fence),
    /// Work that cannot be fenced now.
    Unreachable,
}

impl Timeline {
    pub(super) fn new(stream: Arc<Stream>, waiters: Arc<AtomicUsize>) -> Self {
        let fence_from = match stream.kind {
            StreamKind::Borrowed => 0,
            // No other thread can fence it without making all such streams wait for each other.
            StreamKind::PerThread => SHARED,
            StreamKind::Kept | StreamKind::Framework => LAZY,
        };
        Self {
            eager: stream.kind == StreamKind::Borrowed,
            fence_from: fence_from.into(),
            fences_wanted: 0.into(),
            waiters,
            may_fence_from_outside: AtomicBool::new(true),
            stream,
            epoch: AtomicU64::new(GRAPH_ONLY + 1),
            passed: Arc::new(AtomicU64::new(GRAPH_ONLY)),
            fences: Mutex::default(),
        }
    }

    /// The stamp for memory that the work queued so far may touch.
    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.epoch.load(Ordering::SeqCst)
    }

    /// For a stream that is new to a pool whose threads have wanted each other's memory.
    pub(super) fn shared_from_the_start(mut self) -> Self {
        self.share();
        *self.may_fence_from_outside.get_mut() = false;
        self
    }

    /// From now on the stream's thread fences large blocks as it frees them. The legacy stream has no
    /// such thread.
    pub(crate) fn share(&self) {
        let is_created = self.stream.raw.handle != RawStream::LEGACY;
        if self.stream.kind == StreamKind::Kept && is_created {
            self.fence_from.fetch_min(SHARED, Ordering::Relaxed);
        }
    }

    fn is_shared(&self) -> bool {
        !self.eager && self.fence_from.load(Ordering::Relaxed) != LAZY
    }

    /// Whether other threads take part in a created stream's memory.
    pub(crate) fn is_contested(&self) -> bool {
        self.stream.kind == StreamKind::Kept && self.is_shared()
    }

    /// Whether another thread is waiting for the stream's own to fence it.
    pub(crate) fn is_wanted(&self) -> bool {
        self.fences_wanted.load(Ordering::Relaxed) == FENCES_WANTED
    }

    /// Another thread than the stream's wants memory that no fence covers. Returns whether it should fence
    /// the stream from outside. If not, the stream's next free or miss records the fence.
    pub(crate) fn on_wanted(&self, unfenced: Unfenced) -> bool {
        self.share();
        if self.is_shared() {
            self.fences_wanted.store(FENCES_WANTED, Ordering::Relaxed);
            self.fence_from.store(WANTED, Ordering::Relaxed);
        }
        let is_first = self.may_fence_from_outside.load(Ordering::Relaxed);
        let goes_in = is_first || !unfenced.may_stay();
        if goes_in {
            self.stream.watch_next();
        }
        goes_in
    }

    #[inline(always)]
    pub(super) fn fences_free_of(&self, len: usize) -> bool {
        len >= self.fence_from.load(Ordering::Relaxed)
    }

    /// The stamp for a block of `len` bytes that is being freed.
    pub(crate) fn stamp_free(&self, len: usize) -> u64 {
        if self.fences_free_of(len) { self.stamp_fenced() } else { self.now() }
    }

    /// The same, with a fence right behind the work so far, if this thread can record one.
    pub(crate) fn stamp_fenced(&self) -> u64 {
        let closed = self.is_ours().then(|| self.close_epoch(Need::Free).ok().flatten());
        closed.flatten().map_or_else(|| self.now(), |(epoch, _)| epoch)
    }

    /// Whether a free on this thread may make calls on the stream.
    pub(super) fn is_ours(&self) -> bool {
        self.eager || self.stream.is_used_here()
    }

    /// The earliest fence that covers `stamp`, recorded now if there is none. A later one would also
    /// wait for work that has nothing to do with the block.
    pub(crate) fn cover(&self, stamp: u64, need: Need) -> Result<Cover> {
        let known = self.fences.lock().iter().find(|&&(epoch, _)| epoch >= stamp).cloned();
        // Read after the search, since a fence leaves the list only once `passed` has risen.
        if stamp <= self.passed() {
            return Ok(Cover::Nothing);
        }
        let found = match known {
            Some(found) => Some(found),
            None => self.close_epoch(need)?,
        };
        Ok(found.map_or(Cover::Unreachable, |(_, fence)| Cover::Fence(fence)))
    }

    /// The highest stamp that needs no new fence.
    pub(crate) fn fenced(&self) -> u64 {
        let newest = self.fences.lock().back().map_or(CLEAN, |&(epoch, _)| epoch);
        newest.max(self.passed())
    }

    /// Whether some fence has not been seen to pass.
    pub(crate) fn is_behind(&self) -> bool {
        self.fenced() > self.passed()
    }

    /// The highest stamp that is known to be clean.
    pub(crate) fn passed(&self) -> u64 {
        self.passed.load(Ordering::Acquire)
    }

    /// The highest stamp that is known to be clean, after asking the driver.
    pub(crate) fn poll(&self) -> Result<u64> {
        // If the stream has caught up, one query answers for all its fences.
        let newest = Some(self.fences.lock())
            .filter(|all| all.len() > 2)
            .and_then(|all| all.back().cloned());
        if let Some((epoch, _)) = newest.filter(|(_, fence)| fence.has_passed() == Ok(true)) {
            self.passed.fetch_max(epoch, Ordering::AcqRel);
        }
        loop {
            let oldest = self.fences.lock().front().cloned();
            let Some((epoch, fence)) = oldest else { break };
            let passed = if epoch <= self.passed() { Ok(true) } else { fence.has_passed() };
            match passed {
                Ok(false) => break,
                Ok(true) => _ = self.passed.fetch_max(epoch, Ordering::AcqRel),
                // A broken fence proves nothing, and a later one may still cover its epoch.
                Err(_) => fence.discard(),
            }
            self.fences.lock().retain(|&(other, _)| other != epoch);
            passed?;
        }
        Ok(self.passed())
    }

    /// Records `fence` in `stream`. If one of `timelines` keeps that stream, this ends its epoch.
    pub(crate) fn record_milestone<'a>(
        mut timelines: impl Iterator<Item = &'a Self>,
        stream: RawStream,
        fence: &Fence,
    ) -> Result<Milestone> {
        let own = timelines.find(|timeline| {
            timeline.stream.raw == stream
                && matches!(timeline.stream.kind, StreamKind::Kept | StreamKind::PerThread)
        });
        let place = own.map(|own| (own.end_epoch(), own.passed.clone()));
        fence.record(stream).map(|()| Milestone { fence: fence.clone(), place })
    }

    /// This comes before the record: whoever still reads the old epoch has then queued its work.
    fn end_epoch(&self) -> u64 {
        self.epoch.fetch_add(1, Ordering::SeqCst)
    }

    fn close_epoch(&self, need: Need) -> Result<Option<(u64, Fence)>> {
        let epoch = self.end_epoch();
        let Some(fence) = self.stream.fence(need, None)? else { return Ok(None) };
        if !self.eager && self.fence_from.load(Ordering::Relaxed) == WANTED {
            let one_less = |left: usize| Some(left.saturating_sub(1));
            if self.fences_wanted.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_less)
                <= Ok(1)
                && self.waiters.load(Ordering::Relaxed) == 0
            {
                self.fence_from.store(SHARED, Ordering::Relaxed);
            }
            self.may_fence_from_outside.store(false, Ordering::Relaxed);
        }
        let mut fences = self.fences.lock();
        let place = fences.partition_point(|&(other, _)| other < epoch);
        fences.insert(place, (epoch, fence.clone()));
        let surplus = fences.get(MAX_FENCES).is_some().then(|| fences.remove(1));
        drop(fences);
        drop(surplus);
        Ok(Some((epoch, fence)))
    }
}
