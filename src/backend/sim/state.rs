//! The simulated machine's queues, and the rules by which they run and capture.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::memory::SimMemory;
use super::page_table::PageTable;
use crate::backend::{Capture, Graph, RawStream};
use crate::error::{Error, Result, code};
use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicBool;

pub type Kernel = Arc<dyn Fn(&mut SimMemory) + Send + Sync>;

#[derive(Clone)]
pub enum Work {
    Run(Kernel),
    /// A kernel that lasts. It blocks its queue, and is called again, until it returns true.
    Spin(Arc<dyn Fn(&mut SimMemory) -> bool + Send + Sync>),
    /// Blocks its queue until the flag is set.
    Gate(Arc<AtomicBool>),
    After(Position),
    /// Is queued behind a copy of the graph's work, and keeps the graph until that has run.
    Launch(Arc<Recording>),
}

/// A stream as a call names it. The upper 16 bits of a context are its device's ordinal.
#[derive(Clone, Copy)]
pub struct StreamName {
    pub context: usize,
    pub handle: usize,
}

impl From<RawStream> for StreamName {
    fn from(stream: RawStream) -> Self {
        Self { context: stream.context, handle: stream.handle }
    }
}

/// A context's legacy stream and its blocking streams wait for each other without being told to.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Legacy,
    Blocking,
    NonBlocking,
}

/// A queue, and a number of pieces of work in it.
pub type Position = (u64, u64);

/// What an event stands for.
#[derive(Clone, Copy)]
pub enum Mark {
    Blank,
    At(Position),
    Captured(u64),
}

/// A graph's work, in the order in which it was captured.
pub struct Recording {
    graph: Arc<Graph>,
    work: Vec<Work>,
    is_broken: bool,
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.graph.mark_gone();
    }
}

struct Queue {
    context: usize,
    role: Role,
    work: VecDeque<Work>,
    done: u64,
    capture: Option<u64>,
    is_destroyed: bool,
}

pub struct State {
    pub(super) memory: SimMemory,
    /// A destroyed stream's queue stays until it is empty.
    queues: BTreeMap<u64, Queue>,
    /// The queue of each (context, handle, thread).
    names: BTreeMap<(usize, usize, u64), u64>,
    free_handles: Vec<usize>,
    recordings: BTreeMap<u64, Recording>,
    serial: u64,
    /// Work that has run. It may own buffers, so it is dropped outside the lock.
    spent: Vec<Work>,
}

impl State {
    pub fn new(capacity: usize) -> Self {
        let (queues, names, free_handles, recordings, spent) = Default::default();
        let memory = SimMemory(PageTable::new(capacity));
        Self { memory, queues, names, free_handles, recordings, serial: 0, spent }
    }

    pub fn table(&mut self) -> &mut PageTable {
        &mut self.memory.0
    }

    pub fn take_spent(&mut self) -> Vec<Work> {
        std::mem::take(&mut self.spent)
    }

    pub fn create_stream(&mut self, context: usize, role: Role) -> usize {
        let handle = self.free_handles.pop().unwrap_or(0x1000 + 16 * self.serial as usize);
        self.add_queue(RawStream { context, handle, thread: 0 }, role);
        handle
    }

    pub fn destroy_stream(&mut self, stream: StreamName) {
        let Some(id) = self.names.remove(&(stream.context, stream.handle, 0)) else { return };
        self.free_handles.push(stream.handle);
        self.queues.entry(id).and_modify(|queue| queue.is_destroyed = true);
        self.advance(self.end_of(id), false);
    }

    pub(super) fn live_streams(&self) -> usize {
        self.names.keys().filter(|&&(_, handle, _)| handle > RawStream::PER_THREAD).count()
    }

    fn add_queue(&mut self, RawStream { context, handle, thread }: RawStream, role: Role) -> u64 {
        self.serial += 1;
        let work = VecDeque::new();
        let queue = Queue { context, role, work, done: 0, capture: None, is_destroyed: false };
        self.queues.insert(self.serial, queue);
        self.names.insert((context, handle, thread), self.serial);
        self.serial
    }

    /// The stream's queue. As with the driver, the per-thread handle means the calling thread's.
    pub fn resolve(&mut self, stream: StreamName) -> Result<u64> {
        let stream = RawStream::new(stream.context, stream.handle);
        match (self.names.get(&(stream.context, stream.handle, stream.thread)), stream.handle) {
            (Some(&id), _) => Ok(id),
            (None, RawStream::LEGACY) => Ok(self.add_queue(stream, Role::Legacy)),
            (None, RawStream::PER_THREAD) => Ok(self.add_queue(stream, Role::Blocking)),
            (None, handle) => {
                Err(self.table().misuse(format!("the destroyed stream {handle:#x} was used")))
            }
        }
    }

    fn queue(&mut self, id: u64) -> &mut Queue {
        self.queues.get_mut(&id).expect("a named queue stays")
    }

    fn end_of(&self, id: u64) -> Position {
        (id, self.queues.get(&id).map_or(0, |queue| queue.done + queue.work.len() as u64))
    }

    /// The end of each queue whose context is `chosen`.
    pub fn ends(&self, chosen: impl Fn(usize) -> bool) -> Vec<Position> {
        let queues = self.queues.iter().filter(|(_, queue)| chosen(queue.context));
        queues.map(|(&id, _)| self.end_of(id)).collect()
    }

    /// The queues that a queue's work waits for because of its role.
    fn implicit_waits(&self, id: u64) -> Vec<u64> {
        let others = match &self.queues[&id] {
            Queue { role: Role::Legacy, context, .. } => (*context, Role::Blocking),
            Queue { role: Role::Blocking, context, .. } => (*context, Role::Legacy),
            Queue { role: Role::NonBlocking, .. } => return Vec::new(),
        };
        let queues = self.queues.iter().filter(|(_, queue)| (queue.context, queue.role) == others);
        queues.map(|(&id, _)| id).collect()
    }

    pub(super) fn capture(&mut self, stream: StreamName) -> Result<Capture> {
        let id = self.resolve(stream)?;
        Ok(match self.capture_of(id) {
            Some(capture) if self.is_broken(capture) => Capture::Blocked,
            Some(capture) => Capture::On(self.recordings[&capture].graph.clone()),
            None if self.blocking_capture(id).is_some() => Capture::Blocked,
            None => Capture::Off,
        })
    }

    pub fn capture_of(&self, queue: u64) -> Option<u64> {
        self.queues[&queue].capture
    }

    pub fn is_broken(&self, capture: u64) -> bool {
        self.recordings[&capture].is_broken
    }

    pub(super) fn captures_under_way(&self) -> u32 {
        self.recordings.len() as u32
    }

    /// The capture that makes the legacy stream unusable, if `queue` is that stream's.
    pub fn blocking_capture(&self, queue: u64) -> Option<u64> {
        let is_legacy = self.queues[&queue].role == Role::Legacy;
        let others = if is_legacy { self.implicit_waits(queue) } else { Vec::new() };
        others.into_iter().find_map(|id| self.capture_of(id))
    }

    pub fn break_capture(&mut self, capture: u64, why: &str) -> Error {
        self.recordings.entry(capture).and_modify(|recording| recording.is_broken = true);
        self.table().misuse(format!("a capture was invalidated: {why}"));
        Error::Driver { call: "a captured call", code: code::CAPTURE_INVALIDATED }
    }

    /// Queues or captures `work`, if there is any, and returns what an event after it would stand for.
    pub fn submit(&mut self, stream: StreamName, work: Option<Work>) -> Result<Mark> {
        let id = self.resolve(stream)?;
        if let Some(capture) = self.blocking_capture(id) {
            return Err(self.break_capture(capture, "the legacy stream was used"));
        }
        if let Some(capture) = self.queues[&id].capture {
            let captured = &mut self.recordings.get_mut(&capture).expect("under way").work;
            match work {
                None => {}
                Some(kernel @ (Work::Run(_) | Work::Spin(_))) => captured.push(kernel),
                Some(Work::Launch(inner)) => captured.extend_from_slice(&inner.work),
                Some(_) => {
                    return Err(self.break_capture(capture, "it waited for something outside"));
                }
            }
            return Ok(Mark::Captured(capture));
        }
        let busy =
            self.implicit_waits(id).into_iter().filter(|id| !self.queues[id].work.is_empty());
        let mut before: Vec<Work> = busy.map(|other| Work::After(self.end_of(other))).collect();
        if let Some(Work::Launch(graph)) = &work {
            before.extend_from_slice(&graph.work);
        }
        self.queue(id).work.extend(before.into_iter().chain(work));
        Ok(Mark::At(self.end_of(id)))
    }

    pub fn hold_back(&mut self, stream: StreamName, mark: Mark) -> Result<()> {
        let id = self.resolve(stream)?;
        match (mark, self.queues[&id].capture) {
            (Mark::Blank, _) => Ok(()),
            (Mark::At(position), _) => self.submit(stream, Some(Work::After(position))).map(drop),
            (Mark::Captured(capture), Some(own)) if capture == own => Ok(()),
            (Mark::Captured(capture), None) if self.recordings.contains_key(&capture) => {
                self.queue(id).capture = Some(capture);
                Ok(())
            }
            (Mark::Captured(capture), own) => Err(self
                .break_capture(own.unwrap_or(capture), "another capture's event was waited for")),
        }
    }

    pub fn begin_capture(&mut self, stream: StreamName) -> Result<u64> {
        let id = self.resolve(stream)?;
        if stream.handle == RawStream::LEGACY || self.queues[&id].capture.is_some() {
            return Err(Error::Driver { call: "begin_capture", code: code::CAPTURE_UNSUPPORTED });
        }
        self.serial += 1;
        let recording =
            Recording { graph: Graph::new(self.serial), work: Vec::new(), is_broken: false };
        self.recordings.insert(self.serial, recording);
        self.queue(id).capture = Some(self.serial);
        Ok(self.serial)
    }

    /// Ends the capture on every stream that joined it.
    pub fn end_capture(&mut self, stream: StreamName) -> Result<Recording> {
        let id = self.resolve(stream)?;
        let recording =
            self.queues[&id].capture.and_then(|capture| self.recordings.remove(&capture));
        let recording =
            recording.ok_or(Error::Driver { call: "end_capture", code: code::INVALID_VALUE })?;
        let joined =
            self.queues.values_mut().filter(|queue| queue.capture == Some(recording.graph.id));
        joined.for_each(|queue| queue.capture = None);
        if recording.is_broken {
            self.spent.push(Work::Launch(Arc::new(recording)));
            return Err(Error::Driver { call: "end_capture", code: code::CAPTURE_INVALIDATED });
        }
        Ok(recording)
    }

    /// Whether the position has been reached. Unless `run` is set, only waits that are over pass.
    pub fn advance(&mut self, (id, target): Position, run: bool) -> bool {
        while let Some(queue) = self.queues.get(&id).filter(|queue| queue.done < target) {
            self.memory.0.device = queue.context >> 48;
            match &queue.work[0] {
                Work::Gate(open) if open.load(Ordering::SeqCst) => {}
                &Work::After(other) => {
                    if !self.advance(other, run) {
                        return false;
                    }
                }
                Work::Run(kernel) if run => kernel(&mut self.memory),
                Work::Spin(kernel) if run && kernel(&mut self.memory) => {}
                Work::Launch(_) if run => {}
                _ => return false,
            }
            let queue = self.queue(id);
            queue.done += 1;
            let work = queue.work.pop_front();
            self.spent.extend(work.filter(|work| !matches!(work, Work::Gate(_) | Work::After(_))));
        }
        if self.queues.get(&id).is_some_and(|queue| queue.is_destroyed && queue.work.is_empty()) {
            self.queues.remove(&id);
        }
        true
    }
}
