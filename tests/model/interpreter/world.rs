//! The machine, the pools, and all that the program holds of them.

use std::collections::HashMap;
use std::time::Duration;

use stratapool::SimHold;
use stratapool::prelude::*;

use super::blocks::Held;
use super::faults::Faults;
use super::ops::{Memory, Op, PAGE, STREAMS, Setup, StreamKind};
use super::streams::{Capture, Graph, Stream};
use super::witness::{Tenant, Witness};

pub struct World {
    /// First, so that nothing waits for a held stream while a panic drops the rest.
    pub holds: Vec<SimHold>,
    pub blocks: Vec<Held>,
    /// The live allocations, scratch included.
    pub live: Vec<Tenant>,
    /// The allocations that other streams or graphs have used, and that may be pending once freed.
    pub shared: Vec<Tenant>,
    /// The small device allocations so far, if there are several threads. A stream's own thread keeps
    /// those until it next calls the pool.
    pub small_past: Vec<Tenant>,
    pub has_threads: bool,
    /// The pinned allocations since a segment last went back, and how many had gone back by then.
    pub pinned_past: (Vec<Tenant>, u64),
    pub capture: Option<Capture>,
    pub graphs: Vec<Graph>,
    pub graph_may_be_queued: bool,
    pub streams: [Stream; STREAMS],
    pub cpu_worker: Option<CpuWorker>,
    /// One for each device. The program asks only the first for host memory.
    pub pools: [Pool<Sim>; 2],
    /// The limits that the program has changed, by pool and residency.
    pub limits: HashMap<(usize, Residency), usize>,
    pub sim: Sim,
    pub setup: Setup,
    pub witness: Witness,
    pub faults: Faults,
    numbers: u64,
}

impl World {
    pub fn new(setup: Setup) -> Self {
        use StreamKind::*;
        let bytes = setup.pages * PAGE;
        let sim = if setup.machine_is_small { Sim::with_memory(bytes) } else { Sim::new() };
        let mut builder = Pool::builder()
            .heap_mode(setup.mode)
            .checked(setup.checked)
            .pass_through(setup.pass_through);
        if !setup.machine_is_small && !setup.is_unlimited {
            builder = builder.device_limit(bytes).pinned_limit(bytes);
        }
        if setup.has_no_slack {
            builder = builder.slack(0.0);
        }
        if setup.waits {
            builder = builder.wait_at_limit(Duration::from_micros(500));
        }
        let pools = [0, 1].map(|device| {
            let pool = builder.clone().build(sim.device(device)).unwrap();
            pool.allow_peer(&sim.device(1 - device)).unwrap();
            pool
        });
        let streams =
            [(Created, 0), (Created, 0), (PerThread, 0), (Borrowed, 0), (Default, 0), (Created, 1)];
        Self {
            holds: Vec::new(),
            blocks: Vec::new(),
            live: Vec::new(),
            shared: Vec::new(),
            small_past: Vec::new(),
            has_threads: false,
            pinned_past: (Vec::new(), 0),
            capture: None,
            graphs: Vec::new(),
            graph_may_be_queued: false,
            streams: streams.map(|(kind, device)| Stream::new(&sim, kind, device)),
            cpu_worker: None,
            pools,
            limits: HashMap::new(),
            faults: Faults::of(&sim),
            sim,
            setup,
            witness: Witness::default(),
            numbers: 0,
        }
    }

    pub fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub fn step(&mut self, op: Op) {
        self.faults.log().struck = false;
        self.apply(op);
        self.audit();
        if !self.setup.audits_late {
            self.audit_books();
        }
    }

    /// `None` if the operation did nothing.
    fn apply(&mut self, op: Op) -> Option<()> {
        match op {
            Op::Allocate { memory, stream, len, align } => {
                self.allocate(self.in_place_of(memory), stream, len, align)
            }
            Op::Buffer { memory, stream, len, written } => {
                self.buffer(self.in_place_of(memory), stream, len, written)
            }
            Op::Free { block } => self.free(block),
            Op::FreeOn { block, stream } => self.free_on(block, stream),
            Op::Read { block, stream } => self.read(block, stream),
            Op::Write { block, stream } => self.write(block, stream),
            Op::Zero { block, stream } => self.zero(block, stream),
            Op::Transfer { block, stream, home } => self.transfer(block, stream, home),
            Op::HostRead { block, stream } => self.host_read(block, stream),
            Op::HostWrite { block, stream } => self.host_write(block, stream),
            Op::Scope { stream: Some(stream), lens, align } => self.gpu_scope(stream, lens, align),
            Op::Scope { stream: None, lens, align } => self.cpu_scope(lens, align),
            Op::Synchronize { stream } => self.synchronize(stream),
            Op::Join { stream, after } => self.join(stream, after),
            Op::Hold { stream } => self.hold(stream),
            Op::Release => self.holds.pop().map(drop),
            Op::Replace { stream, kind, device } => self.replace(stream, kind, device),
            Op::BeginCapture { stream } => self.begin_capture(stream),
            Op::EndCapture | Op::Exit => self.end_capture(),
            Op::Replay { graph, stream } => self.replay(graph, stream),
            Op::DropGraph { graph } => self.drop_graph(graph),
            Op::Reserve { memory, stream, len } => {
                self.reserve(self.in_place_of(memory), stream, len)
            }
            Op::Trim { device, patient } => {
                (patient || !self.is_stuck()).then(|| _ = self.excuse(self.pools[device].trim()))
            }
            Op::TrimTo { memory, stream, bytes } => self.trim_to(memory, stream, bytes),
            Op::Limit { memory, stream, pages } => self.set_limit(memory, stream, pages * PAGE),
            Op::Fail(outage) => self.setup.faults.then(|| self.faults.log().outage = Some(outage)),
        }
    }

    fn in_place_of(&self, memory: Memory) -> Memory {
        if memory == Memory::WriteCombined && !self.setup.combines {
            Memory::Pinned
        } else {
            memory
        }
    }

    /// Whether some memory may stay busy however long the pool waits.
    pub fn is_stuck(&self) -> bool {
        !self.holds.is_empty()
            || self.capture.is_some()
            || !self.graphs.is_empty()
            || self.graph_may_be_queued
    }

    fn reserve(&mut self, memory: Memory, slot: usize, len: usize) -> Option<()> {
        let stream = self.stream(slot).filter(|stream| self.capture_of(stream).is_none())?;
        self.ask(memory, &stream, len, 256, |pool| match memory {
            Memory::Device => pool.device(&stream.arc).reserve(len),
            Memory::Pinned => pool.pinned().reserve(len),
            Memory::WriteCombined => pool.pinned().write_combined().reserve(len),
            Memory::Pageable => pool.host().reserve(len),
        })
    }

    /// Reads and frees every block and lets all work run. Then a trim must leave nothing
    /// but what an outage has put in quarantine.
    pub fn finish(&mut self) {
        self.holds.clear();
        while !self.blocks.is_empty() {
            self.read(0, 0);
            self.step(Op::Free { block: 0 });
        }
        (0..self.graphs.len()).for_each(|graph| _ = self.replay(graph, 1));
        self.graphs.clear();
        self.faults.log().outage = None;
        let is_exact = !self.faults.log().may_have_lost_memory;
        self.sim.synchronize().unwrap();
        for pool in &self.pools {
            if self.setup.checked {
                pool.check().unwrap();
            }
            pool.trim().unwrap();
            let stats = pool.stats();
            let left = [
                // A borrowed stream keeps, as cached memory, what it could not fence at a free.
                (stats.device, !is_exact),
                (stats.pinned, !is_exact && stats.pinned.pending_bytes > 0),
                (stats.pageable, false),
            ];
            let is_empty =
                left.iter().all(|(usage, excused)| *excused || usage.reserved_bytes == 0);
            assert!(is_empty, "a trim of an idle pool left memory:\n{stats}");
        }
        self.audit();
        self.audit_books();
        self.streams = [0; STREAMS].map(|_| Stream::new(&self.sim, StreamKind::Default, 0));
        assert!(!is_exact || self.sim.live_streams() == 0, "an empty pool kept a stream");
    }
}
