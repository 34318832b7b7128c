//! The rig for `Sim`.

use std::sync::Arc;

use stratapool::prelude::*;
use stratapool::{SimGraph, SimHold, SimMemory, SimStream};

use super::{Rig, Stream, stamped};

pub struct Simulated {
    pub sim: Sim,
    pub mode: HeapMode,
}

impl Rig for Simulated {
    type Backend = Sim;
    type Hold = SimHold;
    type Graph = (SimGraph, Arc<SimStream>);
    const DRIVERS_OWN: usize = 0;

    fn start(mode: HeapMode) -> Self {
        Self { sim: Sim::new(), mode }
    }

    fn backend(&self) -> Sim {
        self.sim.clone()
    }

    fn mode(&self) -> HeapMode {
        self.mode
    }

    fn stream(&self) -> Stream<Self> {
        self.sim.new_stream()
    }

    fn default_stream(&self) -> Stream<Self> {
        self.sim.default_stream()
    }

    fn per_thread_stream(&self) -> Stream<Self> {
        self.sim.per_thread_stream()
    }

    fn borrow(&self, stream: &Stream<Self>) -> Stream<Self> {
        stream.borrowed()
    }

    fn hold(&self, stream: &Stream<Self>) -> SimHold {
        stream.hold().unwrap()
    }

    fn sync(&self, stream: &Stream<Self>) {
        stream.synchronize().unwrap();
    }

    fn sync_all(&self) {
        self.sim.synchronize().unwrap();
    }

    fn join(&self, stream: &Stream<Self>, after: &Stream<Self>) {
        stream.join(after).unwrap();
    }

    fn stamp(&self, stream: &Stream<Self>, to: u64, words: usize, seed: u32) {
        let kernel = move |memory: &mut SimMemory| {
            memory.write(to, bytemuck::cast_slice(&stamped(words, seed)))
        };
        // SAFETY: the test passes an address that it may use.
        unsafe { stream.launch(kernel) }.unwrap();
    }

    fn blend(&self, stream: &Stream<Self>, to: u64, from: u64, words: usize, scale: u32) {
        let kernel = move |memory: &mut SimMemory| {
            let (mut sums, mut terms) = (vec![0_u32; words], vec![0_u32; words]);
            memory.read(to, bytemuck::cast_slice_mut(&mut sums));
            memory.read(from, bytemuck::cast_slice_mut(&mut terms));
            for (sum, term) in sums.iter_mut().zip(terms) {
                *sum = sum.wrapping_mul(scale).wrapping_add(term);
            }
            memory.write(to, bytemuck::cast_slice(&sums));
        };
        // SAFETY: the test passes addresses that it may use.
        unsafe { stream.launch(kernel) }.unwrap();
    }

    fn begin_capture(&self, stream: &Stream<Self>) {
        stream.begin_capture().unwrap();
    }

    fn end_capture(&self, stream: &Stream<Self>) -> Self::Graph {
        (stream.end_capture().unwrap(), stream.clone())
    }

    fn replay(&self, (graph, stream): &Self::Graph) {
        // SAFETY: the tests wait for a replay before they read what it wrote.
        unsafe { graph.launch(stream) }.unwrap();
    }

    fn held(&self, residency: Residency) -> Option<usize> {
        Some(self.sim.held_bytes(residency))
    }

    fn free_on_device(&self) -> usize {
        usize::MAX - self.sim.held_bytes(Residency::Device { ordinal: 0 })
    }

    fn finish(&self) {
        self.sync_all();
        assert_eq!(self.sim.misuses(), [""; 0]);
    }
}
