//! The simulated machine's queues, and the rules by which they run and capture.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{SimFault, SimMemory};
use crate::backend::{Call, Capture, Graph, RawStream};
use crate::error::{Error, Result, code};
use crate::process::ForkEpoch;
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicBool, AtomicU32, Condvar, Mutex, MutexGuard, RwLock};

/// A host that waits this long for a held stream is taken to be deadlocked.
const DEADLOCK: Duration = Duration::from_secs(60);

type Hook = dyn Fn(Call) -> Result<(), SimFault> + Send + Sync;
pub(super) type Kernel = Arc<dyn Fn(&mut SimMemory) + Send + Sync>;

pub(super) enum Work {
    Run(Kernel),
    /// Blocks its queue until the flag is set.
    Gate(Arc<AtomicBool>),
    After(Position),
    Launch(Arc<Recording>),
}

/// A queue, and a number of pieces of work in it.
pub(super) type Position = (u64, u64);

/// What an event stands for.
#[derive(Clone, Copy)]
pub(super) enum Mark {
    Blank,
    At(Position),
    Captured(u64),
}

/// A graph's work, in the order in which it was captured.
pub(super) struct Recording {
    graph: Arc<Graph>,
    kernels: Vec<Kernel>,
    is_broken: bool,
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.graph.mark_gone();
    }
}

#[derive(Default)]
struct Queue {
    device: usize,
    work: VecDeque<Work>,
    done: u64,
    capture: Option<u64>,
    is_destroyed: bool,
}

pub(super) struct Machine {
    state: Mutex<State>,
    pub gate_opened: Condvar,
    pub hook: RwLock<Option<Arc<Hook>>>,
    /// How many captures are under way, for the check on the fast path.
    pub captures: AtomicU32,
    pub fork_epoch: ForkEpoch,
}

pub(super) struct State {
    pub memory: SimMemory,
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

impl Machine {
    pub(super) fn new(capacity: usize) -> Self {
        let (queues, names, free_handles, recordings, spent) = Default::default();
        let memory = SimMemory::new(capacity);
        let state =
            Mutex::new(State { memory, queues, names, free_handles, recordings, serial: 0, spent });
        let (gate_opened, hook, captures) = Default::default();
        Self { state, gate_opened, hook, captures, fork_epoch: ForkEpoch::now() }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Runs the work before a position, as far as no gate stops it.
    pub(super) fn expedite(&self, position: Position) {
        let mut state = self.lock();
        state.advance(position, true);
        Self::unlock(state);
    }

    pub(super) fn wait_for(&self, mark: Mark) -> Result<()> {
        match mark {
            Mark::Blank => Ok(()),
            Mark::At(position) => self.finish(position),
            Mark::Captured(capture) => {
                Err(self.lock().break_capture(capture, "the host waited for it"))
            }
        }
    }

    /// Runs the work before a position, waiting at gates.
    fn finish(&self, position: Position) -> Result<()> {
        let deadline = Instant::now() + DEADLOCK;
        let mut state = self.lock();
        while !state.advance(position, true) {
            if self.gate_opened.wait_until(&mut state, deadline).timed_out() {
                state.memory.misuse("the host waited for a stream that stayed held".into());
                return Err(Error::Driver { call: "waiting", code: code::TIMEOUT });
            }
        }
        Self::unlock(state);
        Ok(())
    }

    pub(super) fn finish_all(&self) -> Result<()> {
        let ends: Vec<Position> = {
            let state = self.lock();
            state.queues.keys().map(|&id| state.end_of(id)).collect()
        };
        ends.into_iter().try_for_each(|end| self.finish(end))
    }

    fn unlock(mut state: MutexGuard<State>) {
        let spent = std::mem::take(&mut state.spent);
        drop(state);
        drop(spent);
    }
}

/// A device's context is its ordinal, off the address of its machine.
pub(super) fn context_of(machine: &Arc<Machine>, ordinal: usize) -> usize {
    ordinal << 48 | if cfg!(loom) { 1 } else { Arc::as_ptr(machine).addr() }
}

impl State {
    pub(super) fn create_stream(&mut self, context: usize) -> usize {
        let handle = self.free_handles.pop().unwrap_or(0x1000 + 16 * self.serial as usize);
        self.add_queue(RawStream { context, handle, thread: 0 });
        handle
    }

    pub(super) fn destroy_stream(&mut self, stream: RawStream) {
        let Some(id) = self.names.remove(&(stream.context, stream.handle, 0)) else { return };
        self.free_handles.push(stream.handle);
        self.queues.entry(id).and_modify(|queue| queue.is_destroyed = true);
        self.advance(self.end_of(id), false);
    }

    pub(super) fn live_streams(&self) -> usize {
        self.names.keys().filter(|&&(_, handle, _)| handle > RawStream::PER_THREAD).count()
    }

    fn add_queue(&mut self, stream: RawStream) -> u64 {
        self.serial += 1;
        self.queues.insert(self.serial, Queue { device: stream.context >> 48, ..Queue::default() });
        self.names.insert((stream.context, stream.handle, stream.thread), self.serial);
        self.serial
    }

    /// As with the driver, the per-thread handle means the calling thread's stream.
    fn resolve(&mut self, stream: RawStream) -> Result<u64> {
        let stream = RawStream::new(stream.context, stream.handle);
        match self.names.get(&(stream.context, stream.handle, stream.thread)) {
            Some(&id) => Ok(id),
            None if stream.handle <= RawStream::PER_THREAD => Ok(self.add_queue(stream)),
            None => Err(self
                .memory
                .misuse(format!("the destroyed stream {:#x} was used", stream.handle))),
        }
    }

    fn queue(&mut self, id: u64) -> &mut Queue {
        self.queues.get_mut(&id).expect("a named queue stays")
    }

    fn end_of(&self, id: u64) -> Position {
        (id, self.queues.get(&id).map_or(0, |queue| queue.done + queue.work.len() as u64))
    }

    /// The queues that a stream's work waits for without being told to: the legacy stream and the
    /// per-thread streams wait for each other.
    fn implicit_waits(&self, stream: RawStream) -> Vec<u64> {
        let other = match stream.handle {
            RawStream::LEGACY => RawStream::PER_THREAD,
            RawStream::PER_THREAD => RawStream::LEGACY,
            _ => return Vec::new(),
        };
        let named =
            self.names.range((stream.context, other, 0)..=(stream.context, other, u64::MAX));
        named.map(|(_, &id)| id).collect()
    }

    pub(super) fn capture(&mut self, stream: RawStream) -> Result<Capture> {
        let id = self.resolve(stream)?;
        Ok(match self.queues[&id].capture.map(|capture| &self.recordings[&capture]) {
            Some(recording) if recording.is_broken => Capture::Blocked,
            Some(recording) => Capture::On(recording.graph.clone()),
            None if self.blocking_capture(stream).is_some() => Capture::Blocked,
            None => Capture::Off,
        })
    }

    /// The capture that makes the legacy stream unusable, if `stream` is that.
    fn blocking_capture(&self, stream: RawStream) -> Option<u64> {
        let others =
            self.implicit_waits(stream).into_iter().filter(|_| stream.handle == RawStream::LEGACY);
        others.filter_map(|id| self.queues[&id].capture).next()
    }

    pub(super) fn break_capture(&mut self, capture: u64, why: &str) -> Error {
        self.recordings.entry(capture).and_modify(|recording| recording.is_broken = true);
        self.memory.misuse(format!("a capture was invalidated: {why}"));
        Error::Driver { call: "a captured call", code: code::CAPTURE_INVALIDATED }
    }

    /// Queues or captures `work`, if there is any, and returns what an event after it would stand for.
    pub(super) fn submit(&mut self, stream: RawStream, work: Option<Work>) -> Result<Mark> {
        let id = self.resolve(stream)?;
        if let Some(capture) = self.blocking_capture(stream) {
            return Err(self.break_capture(capture, "the legacy stream was used"));
        }
        if let Some(capture) = self.queues[&id].capture {
            let kernels = &mut self.recordings.get_mut(&capture).expect("under way").kernels;
            match work {
                None => {}
                Some(Work::Run(kernel)) => kernels.push(kernel),
                Some(Work::Launch(inner)) => kernels.extend(inner.kernels.iter().cloned()),
                Some(_) => {
                    return Err(self.break_capture(capture, "it waited for something outside"));
                }
            }
            return Ok(Mark::Captured(capture));
        }
        let busy =
            self.implicit_waits(stream).into_iter().filter(|id| !self.queues[id].work.is_empty());
        let waits: Vec<Work> = busy.map(|other| Work::After(self.end_of(other))).collect();
        self.queue(id).work.extend(waits.into_iter().chain(work));
        Ok(Mark::At(self.end_of(id)))
    }

    pub(super) fn hold_back(&mut self, stream: RawStream, mark: Mark) -> Result<()> {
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

    pub(super) fn begin_capture(&mut self, stream: RawStream) -> Result<()> {
        let id = self.resolve(stream)?;
        if stream.handle == RawStream::LEGACY || self.queues[&id].capture.is_some() {
            return Err(Error::Driver { call: "begin_capture", code: code::CAPTURE_UNSUPPORTED });
        }
        self.serial += 1;
        let recording =
            Recording { graph: Graph::new(self.serial), kernels: Vec::new(), is_broken: false };
        self.recordings.insert(self.serial, recording);
        self.queue(id).capture = Some(self.serial);
        Ok(())
    }

    /// Ends the capture on every stream that joined it.
    pub(super) fn end_capture(
        &mut self,
        stream: RawStream,
        captures: &AtomicU32,
    ) -> Result<Recording> {
        let id = self.resolve(stream)?;
        let recording =
            self.queues[&id].capture.and_then(|capture| self.recordings.remove(&capture));
        let recording =
            recording.ok_or(Error::Driver { call: "end_capture", code: code::INVALID_VALUE })?;
        let joined =
            self.queues.values_mut().filter(|queue| queue.capture == Some(recording.graph.id));
        joined.for_each(|queue| queue.capture = None);
        captures.fetch_sub(1, Ordering::SeqCst);
        if recording.is_broken {
            self.spent.push(Work::Launch(Arc::new(recording)));
            return Err(Error::Driver { call: "end_capture", code: code::CAPTURE_INVALIDATED });
        }
        Ok(recording)
    }

    /// Whether the position has been reached. Unless `run` is set, only waits that are over pass.
    pub(super) fn advance(&mut self, (id, target): Position, run: bool) -> bool {
        while let Some(queue) = self.queues.get(&id).filter(|queue| queue.done < target) {
            self.memory.device = queue.device;
            match &queue.work[0] {
                Work::Gate(open) if open.load(Ordering::SeqCst) => {}
                &Work::After(other) => {
                    if !self.advance(other, run) {
                        return false;
                    }
                }
                Work::Run(kernel) if run => kernel(&mut self.memory),
                Work::Launch(graph) if run => {
                    graph.kernels.iter().for_each(|k| k(&mut self.memory))
                }
                _ => return false,
            }
            let queue = self.queue(id);
            queue.done += 1;
            let work = queue.work.pop_front();
            self.spent.extend(work.filter(|work| matches!(work, Work::Run(_) | Work::Launch(_))));
        }
        if self.queues.get(&id).is_some_and(|queue| queue.is_destroyed && queue.work.is_empty()) {
            self.queues.remove(&id);
        }
        true
    }
}
