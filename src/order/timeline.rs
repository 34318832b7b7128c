//! A stream's progress, measured in epochs, so that one event can cover many frees.

use std::collections::VecDeque;
use std::sync::Arc;

use super::milestone::Milestone;
use super::stream::{Need, Stream, fence_on};
use crate::backend::{Capture, Fence, Graph, RawStream, StreamKind};
use crate::error::Result;
use crate::sync::{AtomicU64, Mutex, Ordering};

/// The stamp of memory that no queued work can touch.
pub(crate) const CLEAN: u64 = 0;
/// The stamp of memory that only the timeline's graph can touch.
pub(crate) const GRAPH_ONLY: u64 = 1;
/// A stuck stream keeps this many fences: its oldest, and its newest.
const MAX_FENCES: usize = 16;

/// A free is stamped with the current epoch. Recording a fence ends the epoch, so once the fence of
/// epoch `e` has passed, no work can touch memory whose stamp is `e` or less.
pub(crate) struct Timeline {
    pub stream: Arc<Stream>,
    /// The graph that the stream was capturing, if the timeline belongs to a capture.
    pub graph: Option<Arc<Graph>>,
    /// Whether each free records a fence, because the stream cannot be reached later.
    pub eager: bool,
    epoch: AtomicU64,
    passed: Arc<AtomicU64>,
    /// The fences not yet seen to pass, by rising epoch.
    fences: Mutex<VecDeque<(u64, Fence)>>,
}

/// What stands between memory with some stamp and a use on another stream.
pub(crate) enum Cover {
    Nothing,
    Fence(Fence),
    /// Work that cannot be fenced now.
    Unreachable,
}

impl Timeline {
    pub(crate) fn new(stream: Arc<Stream>, graph: Option<Arc<Graph>>) -> Self {
        Self {
            eager: stream.handle().kind() != StreamKind::Kept,
            stream,
            graph,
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

    /// The stamp for a block that is being freed.
    pub(crate) fn stamp_free(&self) -> u64 {
        if !self.eager {
            return self.now();
        }
        if let Ok(Some((epoch, _))) = self.close_epoch(Need::Free) {
            return epoch;
        }
        if self.is_capturing_its_graph() { GRAPH_ONLY } else { self.now() }
    }

    /// A thread that drops a block of another thread's per-thread stream may have used it on its own,
    /// which is where cudarc would free it.
    pub(super) fn fence_stranger(&self) -> Result<Option<Fence>> {
        let RawStream { context, handle, .. } = self.stream.raw;
        fence_on(&*self.stream.driver, RawStream::new(context, handle), None)
    }

    fn is_capturing_its_graph(&self) -> bool {
        let Some(own) = &self.graph else { return false };
        let state = self.stream.driver.capture(self.stream.raw);
        !self.stream.is_another_threads()
            && matches!(state, Ok(Capture::On(graph)) if graph.id == own.id)
    }

    /// Whether a graph can still touch any of the timeline's memory.
    pub(crate) fn is_held_by_graph(&self) -> bool {
        self.graph.as_ref().is_some_and(|graph| !graph.is_gone())
    }

    /// Whether nothing will be allocated on this timeline again.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.graph.as_ref().map_or_else(|| self.stream.is_abandoned(), |graph| graph.is_gone())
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

    /// The highest stamp that is known to be clean.
    pub(crate) fn passed(&self) -> u64 {
        self.passed.load(Ordering::Acquire)
    }

    /// The highest stamp that is known to be clean, after asking the driver.
    pub(crate) fn poll(&self) -> Result<u64> {
        loop {
            let oldest = self.fences.lock().front().cloned();
            let Some((epoch, fence)) = oldest else { break };
            let passed = fence.has_passed();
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
        let own = timelines.find(|timeline| timeline.stream.raw == stream && !timeline.eager);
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
        let mut fences = self.fences.lock();
        let place = fences.partition_point(|&(other, _)| other < epoch);
        fences.insert(place, (epoch, fence.clone()));
        let surplus = fences.get(MAX_FENCES).is_some().then(|| fences.remove(MAX_FENCES - 1));
        drop(fences);
        drop(surplus);
        Ok(Some((epoch, fence)))
    }
}
