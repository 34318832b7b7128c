//! The stream of a cache's blocks, and the graphs that can touch them.

use std::sync::Arc;

use super::stream::{Stream, fence_on};
use super::timeline::{GRAPH_ONLY, Timeline};
use super::wakefulness::{Awake, Wakefulness};
use crate::backend::{Capture, Fence, Graph, RawStream};
use crate::error::Result;
use crate::sync::unmodelled::Mutex;
use crate::thread::ThreadId;

pub(crate) struct Home {
    pub timeline: Arc<Timeline>,
    /// A free on any other thread than this needs care. It is 0 if none does, and no thread's in a capture.
    only_lazy_on: u64,
    /// The timeline's.
    pub stream: Arc<Stream>,
    /// The graph that the stream was capturing, if the cache belongs to a capture.
    pub graph: Option<Arc<Graph>>,
    /// The earlier graphs of its partition, whose scratch the capture has taken over.
    earlier_graphs: Mutex<Vec<Arc<Graph>>>,
    /// That of the cache's partition, if it is in one.
    wakefulness: Option<Arc<Wakefulness>>,
}

impl Home {
    pub(crate) fn new(
        timeline: Arc<Timeline>,
        graph: Option<Arc<Graph>>,
        wakefulness: Option<Arc<Wakefulness>>,
    ) -> Self {
        let stream = timeline.stream.clone();
        graph.iter().for_each(|_| stream.on_capture_seen());
        let only_lazy_on = if graph.is_some() { u64::MAX } else { stream.raw.thread_bits() };
        Self {
            timeline,
            only_lazy_on,
            stream,
            graph,
            earlier_graphs: Mutex::default(),
            wakefulness,
        }
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.wakefulness.as_ref().is_some_and(|it| it.is_asleep())
    }

    /// Fails if the cache's partition is asleep, and otherwise keeps it awake.
    #[inline]
    pub(crate) fn stay_awake(&self) -> Result<Option<Awake>> {
        self.wakefulness.as_ref().map(Wakefulness::stay_awake).transpose()
    }

    /// Whether a free of `len` bytes on this thread can simply be stamped with the current epoch.
    #[inline(always)]
    pub(crate) fn frees_lazily(&self, len: usize) -> bool {
        !self.timeline.fences_free_of(len)
            && (self.only_lazy_on == 0 || self.only_lazy_on == ThreadId::current().bits())
    }

    /// The stamp for a block that is being freed, and that came with the stamp `inherited`.
    pub(crate) fn stamp_free(&self, len: usize, inherited: u64) -> u64 {
        match self.graph {
            None => self.timeline.stamp_free(len),
            Some(_) if self.is_capturing_its_graph() => inherited.max(GRAPH_ONLY),
            // Its thread may never name the stream again.
            Some(_) => self.timeline.stamp_fenced(),
        }
    }

    /// A thread that drops a block of another thread's per-thread stream may have used it on its own,
    /// which is where cudarc would free it.
    pub(super) fn fence_stranger(&self) -> Result<Option<Fence>> {
        let RawStream { context, handle, .. } = self.stream.raw;
        fence_on(&*self.stream.driver, RawStream::new(context, handle), None)
    }

    fn is_capturing_its_graph(&self) -> bool {
        let Stream { driver, raw, .. } = &*self.stream;
        let is_own = |graph: &Graph| self.graph.as_ref().is_some_and(|own| own.id == graph.id);
        self.timeline.is_ours()
            && matches!(driver.capture(*raw), Ok(Capture::On(graph)) if is_own(&graph))
    }

    /// Whether work that is queued here from now on runs after that of `other` anyway. A capture hides
    /// whether a borrowed handle has passed to a new stream.
    pub(crate) fn follows(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline)
            && !(self.timeline.eager && self.graph.is_some())
    }

    /// The capture is about to take memory of another capture, whose graphs can then touch its own.
    pub(crate) fn inherit_graphs(&self, other: &Self) {
        let theirs = other.earlier_graphs.lock().clone();
        let mut graphs = self.earlier_graphs.lock();
        graphs.extend(theirs.into_iter().chain(other.graph.clone()).filter(|it| !it.is_gone()));
        graphs.sort_unstable_by_key(|graph| graph.id);
        graphs.dedup_by_key(|graph| graph.id);
    }

    pub(crate) fn shares_scratch(&self) -> bool {
        self.earlier_graphs.lock().iter().any(|graph| !graph.is_gone())
    }

    /// Whether a graph can still touch any of the cache's memory.
    pub(crate) fn is_held_by_graph(&self) -> bool {
        self.graph.as_ref().is_some_and(|graph| !graph.is_gone() || self.shares_scratch())
    }

    /// Whether nothing will be allocated here again.
    pub(crate) fn is_abandoned(&self) -> bool {
        if self.graph.is_some() { !self.is_held_by_graph() } else { self.stream.is_abandoned() }
    }
}
