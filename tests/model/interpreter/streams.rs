//! The program's streams, captures and graphs.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use stratapool::{Sim, SimGraph, SimStream};

use super::ops::{STREAMS, StreamKind};
use super::witness::{Tenant, Touch};
use super::world::World;

#[derive(Clone)]
pub struct Stream {
    pub arc: Arc<SimStream>,
    pub kind: StreamKind,
    pub device: usize,
    /// What keeps a borrowed stream alive.
    pub owner: Option<Arc<SimStream>>,
}

/// Which queue a stream means, on the thread that asked.
#[derive(Clone, Copy, PartialEq)]
pub struct Queue(usize, u64, Option<ThreadId>);

impl Stream {
    pub fn new(sim: &Sim, kind: StreamKind, device: usize) -> Self {
        let sim = sim.device(device);
        let (arc, owner) = match kind {
            StreamKind::Created => (sim.new_stream(), None),
            StreamKind::Default => (sim.default_stream(), None),
            StreamKind::PerThread => (sim.per_thread_stream(), None),
            StreamKind::Borrowed | StreamKind::Alias => {
                let owner = sim.new_stream();
                (owner.borrowed(), Some(owner))
            }
        };
        Self { arc, kind, device, owner }
    }

    pub fn queue(&self) -> Queue {
        let thread = (self.kind == StreamKind::PerThread).then(|| thread::current().id());
        Queue(self.device, self.arc.handle(), thread)
    }
}

pub struct Capture {
    pub number: u64,
    /// The stream that began it, and those that joined.
    members: Vec<(Stream, Queue)>,
    /// The homes of the other device buffers that it writes.
    pub outputs: Vec<Stream>,
}

pub struct Graph {
    graph: SimGraph,
    /// The streams whose earlier work may touch its memory.
    members: Vec<Stream>,
}

impl World {
    /// The stream in a slot, unless to use it would break a capture.
    pub fn stream(&self, slot: usize) -> Option<Stream> {
        Some(self.streams[slot].clone()).filter(|stream| !self.is_blocked(stream))
    }

    pub fn is_blocked(&self, stream: &Stream) -> bool {
        let origin = self.capture.as_ref().map(|capture| &capture.members[0].0);
        stream.kind == StreamKind::Default
            && origin.is_some_and(|o| o.kind == StreamKind::PerThread && o.device == stream.device)
    }

    /// The capture that the stream's work goes into.
    pub fn capture_of(&self, stream: &Stream) -> Option<u64> {
        let capture = self.capture.as_ref()?;
        capture.members.iter().any(|(_, queue)| *queue == stream.queue()).then_some(capture.number)
    }

    pub fn launch(&self, stream: &Stream, tenant: Tenant, touch: Touch) {
        // SAFETY: the values are bytes, and the CPU waits through the pool before it writes any.
        unsafe { stream.arc.launch(self.witness.kernel(tenant, touch)) }.unwrap();
    }

    pub fn synchronize(&mut self, slot: usize) -> Option<()> {
        let stream = self.stream(slot).filter(|stream| self.capture_of(stream).is_none())?;
        self.holds.clear();
        stream.arc.synchronize().unwrap();
        Some(())
    }

    pub fn hold(&mut self, slot: usize) -> Option<()> {
        let stream = self.stream(slot).filter(|stream| self.capture_of(stream).is_none())?;
        (!self.setup.pass_through).then(|| self.holds.push(stream.arc.hold().unwrap()))
    }

    pub fn join(&mut self, slot: usize, after: usize) -> Option<()> {
        let (stream, after) = (self.stream(slot)?, self.stream(after)?);
        match (self.capture_of(&stream), self.capture_of(&after)) {
            (None, Some(_)) if stream.kind == StreamKind::Created => {
                self.capture.as_mut()?.members.push((stream.clone(), stream.queue()));
            }
            (own, other) if own == other => {}
            _ => return None,
        }
        stream.arc.join(&after.arc).unwrap();
        Some(())
    }

    pub fn replace(&mut self, slot: usize, kind: StreamKind, device: usize) -> Option<()> {
        let next = self.streams[(slot + 1) % STREAMS].clone();
        if kind == StreamKind::Alias && next.kind == StreamKind::Created {
            self.streams[slot] =
                Stream { arc: next.arc.borrowed(), kind, owner: Some(next.arc), ..next };
        } else {
            // The old one goes first, so that the new one can get its handle.
            self.streams[slot] = next;
            self.streams[slot] = Stream::new(&self.sim, kind, device);
        }
        Some(())
    }

    pub fn begin_capture(&mut self, slot: usize) -> Option<()> {
        let can_begin =
            |stream: &Stream| stream.kind != StreamKind::Default && self.capture.is_none();
        let stream = self.stream(slot).filter(|stream| self.setup.captures && can_begin(stream))?;
        stream.arc.begin_capture().unwrap();
        let (number, queue) = (self.next_number(), stream.queue());
        self.capture =
            Some(Capture { number, members: vec![(stream, queue)], outputs: Vec::new() });
        Some(())
    }

    pub fn end_capture(&mut self) -> Option<()> {
        let is_ours = |capture: &mut Capture| capture.members[0].0.queue() == capture.members[0].1;
        let Capture { members, outputs, .. } = self.capture.take_if(is_ours)?;
        members[1..].iter().for_each(|(member, _)| members[0].0.arc.join(&member.arc).unwrap());
        let origin = &members[0].0;
        let graph = origin.arc.end_capture().expect("the pool broke the capture");
        // A replay on another thread cannot name this one's stream.
        let proxy = (origin.kind == StreamKind::PerThread)
            .then(|| Stream::new(&self.sim, StreamKind::Created, origin.device))
            .inspect(|proxy| proxy.arc.join(&origin.arc).unwrap());
        let members = members.into_iter().map(|it| it.0).chain(outputs).chain(proxy).collect();
        self.graphs.push(Graph { graph, members });
        Some(())
    }

    /// The program orders a replay after what was queued on the graph's streams.
    pub fn replay(&mut self, graph: usize, slot: usize) -> Option<()> {
        let stream = self.stream(slot).filter(|_| self.capture.is_none())?;
        let Graph { graph, members } = &self.graphs[graph.checked_rem(self.graphs.len())?];
        members.iter().for_each(|member| stream.arc.join(&member.arc).unwrap());
        // SAFETY: the CPU leaves alone the pinned memory that a graph writes or expects a value in.
        // Peeks at the rest run while the CPU is in the pool or the machine.
        unsafe { graph.launch(&stream.arc) }.unwrap();
        self.graph_may_be_queued = true;
        Some(())
    }

    pub fn drop_graph(&mut self, graph: usize) -> Option<()> {
        self.graphs.remove(graph.checked_rem(self.graphs.len())?);
        Some(())
    }
}
