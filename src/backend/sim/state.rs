//! The simulated machine's queues, and the rules by which they run and capture.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::graph::Nodes;
use super::memory::SimMemory;
use super::page_table::PageTable;
use crate::backend::{Capture, Graph, RawStream, about_to_poll};
use crate::error::{Error, Result, code};
use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicBool;
use crate::thread::ThreadId;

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
    /// A capture, and a node of it.
    Captured(u64, usize),
}

/// A capture that is under way.
struct Capturing {
    graph: Arc<Graph>,
    nodes: Nodes<Work>,
    is_broken: bool,
}

/// A graph's work, in two legal orders. Its launches take them in turn.
pub struct Recording {
    graph: Arc<Graph>,
    orders: [Vec<Work>; 2],
    is_second_next: AtomicBool,
}

impl Recording {
    fn next_order(&self) -> &[Work] {
        &self.orders[usize::from(self.is_second_next.fetch_xor(true, Ordering::Relaxed))]
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.graph.mark_going();
    }
}

struct Queue {
    context: usize,
    role: Role,
    work: VecDeque<Work>,
    done: u64,
    capture: Option<u64>,
    /// In a capture, the node that the next work follows.
    node: usize,
    /// The thread that last began or ended a capture here, and the machine's serial number then.
    last_change: Option<(ThreadId, u64)>,
    is_destroyed: bool,
}

pub struct State {
    pub(super) memory: SimMemory,
    /// A destroyed stream's queue stays until it is empty.
    queues: BTreeMap<u64, Queue>,
    /// The queue of each (context, handle, thread).
    names: BTreeMap<(usize, usize, Option<ThreadId>), u64>,
    free_handles: Vec<usize>,
    recordings: BTreeMap<u64, Capturing>,
    /// The graphs that are not gone yet.
    graphs: Vec<Arc<Graph>>,
    serial: u64,
    /// Work that has run. It may own buffers, so it is dropped outside the lock.
    spent: Vec<Work>,
}

impl State {
    pub fn new(capacity: usize) -> Self {
        let (queues, names, free_handles, recordings, graphs, spent) = Default::default();
        let memory = SimMemory(PageTable::new(capacity));
        Self { memory, queues, names, free_handles, recordings, graphs, serial: 0, spent }
    }

    pub fn table(&mut self) -> &mut PageTable {
        &mut self.memory.0
    }

    pub fn take_spent(&mut self) -> Vec<Work> {
        std::mem::take(&mut self.spent)
    }

    pub fn create_stream(&mut self, context: usize, role: Role) -> usize {
        let handle = self.free_handles.pop().unwrap_or(0x1000 + 16 * self.serial as usize);
        self.add_queue(RawStream::new(context, handle), role);
        handle
    }

    pub fn destroy_stream(&mut self, stream: StreamName) {
        let Some(id) = self.names.remove(&(stream.context, stream.handle, None)) else { return };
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
        let (capture, last_change) = (None, None);
        let queue = Queue {
            context,
            role,
            work,
            done: 0,
            capture,
            node: 0,
            last_change,
            is_destroyed: false,
        };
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
            let work = match work {
                None => Vec::new(),
                Some(kernel @ (Work::Run(_) | Work::Spin(_))) => vec![kernel],
                Some(Work::Launch(inner)) => inner.next_order().to_vec(),
                Some(_) => {
                    return Err(self.break_capture(capture, "it waited for something outside"));
                }
            };
            work.into_iter().for_each(|work| self.add_node(id, Some(work), None));
            return Ok(Mark::Captured(capture, self.queues[&id].node));
        }
        let busy =
            self.implicit_waits(id).into_iter().filter(|id| !self.queues[id].work.is_empty());
        let mut before: Vec<Work> = busy.map(|other| Work::After(self.end_of(other))).collect();
        if let Some(Work::Launch(graph)) = &work {
            before.extend_from_slice(graph.next_order());
        }
        self.queue(id).work.extend(before.into_iter().chain(work));
        Ok(Mark::At(self.end_of(id)))
    }

    fn add_node(&mut self, id: u64, work: Option<Work>, also_after: Option<usize>) {
        let Queue { capture, node, .. } = self.queues[&id];
        let recording = capture.and_then(|capture| self.recordings.get_mut(&capture));
        let after = [node].into_iter().chain(also_after).collect();
        self.queue(id).node = recording.expect("under way").nodes.add(work, after);
    }

    /// What an event would stand for after the work of all a context's streams.
    pub(super) fn mark_context(&mut self, context: usize) -> Result<Mark> {
        let ends = self.ends(|other| other == context);
        let stream = StreamName { context, handle: self.create_stream(context, Role::NonBlocking) };
        let mark = ends
            .into_iter()
            .try_fold(Mark::Blank, |_, end| self.submit(stream, Some(Work::After(end))));
        self.destroy_stream(stream);
        mark
    }

    /// A moment, for [`check_race`](Self::check_race).
    pub(super) fn now(&self) -> u64 {
        self.serial
    }

    /// A real driver can crash if another thread has begun or ended a capture on the stream `since` a
    /// call on it began.
    pub(super) fn check_race(&mut self, stream: StreamName, since: u64) {
        let name = RawStream::new(stream.context, stream.handle);
        let Some(&id) = self.names.get(&(name.context, name.handle, name.thread)) else { return };
        let is_race = |(thread, moment)| thread != ThreadId::current() && moment > since;
        let mut queues = vec![id];
        queues.extend(
            (name.handle == RawStream::LEGACY)
                .then(|| self.implicit_waits(id))
                .into_iter()
                .flatten(),
        );
        if queues.iter().any(|id| self.queues[id].last_change.is_some_and(is_race)) {
            self.table().misuse(format!(
                "a call on the stream {:#x} raced with the beginning or end of a capture",
                stream.handle
            ));
        }
    }

    /// The driver reports a graph's end some time later. Here that is when the host next waits.
    pub(super) fn release_graphs(&mut self) {
        let _polling = about_to_poll();
        self.graphs.retain(|graph| !graph.is_gone());
    }

    pub fn hold_back(&mut self, stream: StreamName, mark: Mark) -> Result<()> {
        let id = self.resolve(stream)?;
        match (mark, self.queues[&id].capture) {
            (Mark::Blank, _) => Ok(()),
            (Mark::At(position), _) => self.submit(stream, Some(Work::After(position))).map(drop),
            (Mark::Captured(capture, node), Some(own)) if capture == own => {
                self.add_node(id, None, Some(node));
                Ok(())
            }
            (Mark::Captured(capture, node), None) if self.recordings.contains_key(&capture) => {
                let queue = self.queue(id);
                (queue.capture, queue.node) = (Some(capture), node);
                Ok(())
            }
            (Mark::Captured(capture, _), own) => Err(self
                .break_capture(own.unwrap_or(capture), "another capture's event was waited for")),
        }
    }

    pub fn begin_capture(&mut self, stream: StreamName) -> Result<u64> {
        let id = self.resolve(stream)?;
        if stream.handle == RawStream::LEGACY || self.queues[&id].capture.is_some() {
            return Err(Error::Driver { call: "begin_capture", code: code::CAPTURE_UNSUPPORTED });
        }
        self.serial += 1;
        let (serial, graph) = (self.serial, Graph::new(self.serial));
        self.recordings.insert(serial, Capturing { graph, nodes: Nodes::new(), is_broken: false });
        let queue = self.queue(id);
        (queue.capture, queue.node) = (Some(serial), 0);
        queue.last_change = Some((ThreadId::current(), serial));
        Ok(serial)
    }

    /// Ends the capture on every stream that joined it. Their work must have been joined again.
    pub fn end_capture(&mut self, stream: StreamName) -> Result<Recording> {
        let id = self.resolve(stream)?;
        let failure = |code| Error::Driver { call: "end_capture", code };
        let ended = self.queues[&id].capture.and_then(|capture| self.recordings.remove(&capture));
        let Capturing { graph, nodes, is_broken } = ended.ok_or(failure(code::INVALID_VALUE))?;
        self.serial += 1;
        for queue in self.queues.values_mut().filter(|queue| queue.capture == Some(graph.id)) {
            (queue.capture, queue.last_change) = (None, Some((ThreadId::current(), self.serial)));
        }
        self.graphs.retain(|graph| !graph.is_gone());
        self.graphs.push(graph.clone());
        let swapped = nodes.branches_swapped(self.queues[&id].node);
        let is_joined = swapped.is_some();
        let orders = [swapped.unwrap_or_default(), nodes.as_captured()];
        let recording = Recording { graph, orders, is_second_next: false.into() };
        if is_joined && !is_broken {
            return Ok(recording);
        }
        self.spent.push(Work::Launch(Arc::new(recording)));
        if is_broken {
            return Err(failure(code::CAPTURE_INVALIDATED));
        }
        self.table().misuse("a capture ended with a stream that was not joined".into());
        Err(failure(code::CAPTURE_UNJOINED))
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
