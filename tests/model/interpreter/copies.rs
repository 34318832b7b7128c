//! The copies and fills that the pool queues itself, in captures too. One that fails may or may not
//! have been queued, so its destination then holds no known value.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use stratapool::SimMemory;
use stratapool::prelude::*;

use super::blocks::{Buffer, Held, pattern};
use super::ops::{Memory, StreamKind};
use super::streams::Stream;
use super::witness::{Tenant, Touch};
use super::world::World;

impl World {
    pub fn zero(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick_to_write(block, slot)?;
        let Buffer::Device(buffer) = &mut self.blocks[place].buffer else { return None };
        let queued = buffer.fill_zeros(&stream.arc);
        self.blocks[place].value = self.excuse(queued).map(|()| 0);
        Some(())
    }

    pub fn transfer(&mut self, block: usize, slot: usize, home: Option<usize>) -> Option<()> {
        let (place, stream) = self.pick(block, slot)?;
        let Held { ref buffer, tenant, .. } = self.blocks[place];
        if let (Buffer::Untyped(_), _) | (Buffer::Pinned(_), None) = (buffer, home) {
            return None;
        }
        let memory = if home.is_some() { Memory::Device } else { Memory::Pinned };
        self.buffer(memory, home.unwrap_or(slot), tenant.len, false)?;
        let copy = self.blocks.len() - 1;
        let (graph, mut value) = (self.capture_of(&stream), self.value_on(place, &stream));
        if graph.is_some() {
            self.make_output(copy)?;
            let source = &mut self.blocks[place];
            source.is_frozen |= source.is_settled;
            value = value.or(source.value.filter(|_| source.is_settled));
        }
        self.pick_to_write(copy, slot)?;

        let copied = self.blocks[copy].tenant;
        let is_void = self.stand_in(&stream, [tenant, copied]);
        let copies = self.faults.log().copies;
        let [from, to] = self.blocks.get_disjoint_mut([place, copy]).unwrap();
        let queued = match (&from.buffer, &mut to.buffer) {
            (Buffer::Pinned(from), Buffer::Device(to)) => to.upload(from, &stream.arc),
            (Buffer::Device(from), Buffer::Device(to)) => to.copy_from(from, &stream.arc),
            (Buffer::Device(from), Buffer::Pinned(to)) => from.download(to, &stream.arc),
            _ => unreachable!(),
        };
        is_void.store(queued.is_err() && self.faults.log().copies == copies, Ordering::Relaxed);
        self.excuse(queued)?;
        self.blocks[copy].value = value;
        // Nothing outside a graph can check what it copies.
        if let Some(value) = value.filter(|_| graph.is_some()) {
            if let Buffer::Device(buffer) = &self.blocks[copy].buffer {
                self.excuse(buffer.read_on(&stream.arc).address())?;
            }
            self.launch(&stream, copied, Touch::Expect(value));
        }
        Some(())
    }

    /// Lets the capture write a new buffer, if the program can order replays after the buffer's home.
    fn make_output(&mut self, place: usize) -> Option<()> {
        let (capture, held) = (self.capture.as_mut()?, &mut self.blocks[place]);
        if let (Buffer::Device(_), None) = (&held.buffer, held.graph) {
            let home = Some(&held.home.0).filter(|home| home.kind != StreamKind::PerThread)?;
            capture.outputs.push(home.clone());
        }
        held.graph = Some(capture.number);
        Some(())
    }

    /// The witness cannot see a copy. So this queues a look at both its sides, which the copy's own
    /// fences cover. The flag calls that off, if no copy follows.
    fn stand_in(&self, stream: &Stream, sides: [Tenant; 2]) -> Arc<AtomicBool> {
        let looks = sides.map(|side| self.witness.kernel(side, Touch::Peek));
        let is_void = Arc::new(AtomicBool::new(false));
        let flag = is_void.clone();
        let kernel = move |memory: &mut SimMemory| {
            if !flag.load(Ordering::Relaxed) {
                looks.iter().for_each(|look| look(memory));
            }
        };
        // SAFETY: it only reads, and the CPU waits through the pool before it writes.
        unsafe { stream.arc.launch(kernel) }.unwrap();
        is_void
    }

    pub fn host_read(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick(block, slot)?;
        self.holds.clear();
        let held @ Held { tenant, value, graph, .. } = &self.blocks[place];
        let touch = value.filter(|_| graph.is_none()).map(Touch::Expect)?;
        match &held.buffer {
            Buffer::Untyped(_) => self.check_on_host(held),
            Buffer::Pinned(buffer) => {
                self.witness.host_read(*tenant, &self.excuse(buffer.read())?, touch);
            }
            Buffer::Device(buffer) => {
                let mut bytes = vec![0; tenant.len];
                let copied = buffer.copy_to_slice(&mut bytes, &stream.arc);
                self.judge_slice_copy(copied, tenant.len, &stream)?;
                self.witness.host_read(*tenant, &bytes, touch);
            }
        }
        Some(())
    }

    pub fn host_write(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick(block, slot)?;
        let new = pattern(self.next_number());
        self.holds.clear();
        let Held { buffer, tenant, graph: None, is_frozen: false, .. } = &mut self.blocks[place]
        else {
            return None;
        };
        let tenant = *tenant;
        match buffer {
            Buffer::Untyped(_) => return None,
            Buffer::Pinned(buffer) => {
                let write = |mut bytes: stratapool::PinnedWrite<u8>| {
                    self.witness.host_write(tenant, &mut bytes, new)
                };
                let written = buffer.write().map(write);
                self.excuse(written)?;
                (self.blocks[place].value, self.blocks[place].is_settled) = (Some(new), true);
            }
            Buffer::Device(buffer) => {
                let copied = buffer.copy_from_slice(&vec![new; tenant.len], &stream.arc);
                self.blocks[place].value =
                    self.judge_slice_copy(copied, tenant.len, &stream).map(|()| new);
            }
        }
        Some(())
    }

    /// A graph would outlive the slice, so a capturing stream must refuse.
    fn judge_slice_copy(
        &self,
        outcome: Result<(), Error>,
        len: usize,
        stream: &Stream,
    ) -> Option<()> {
        if len > 0 && self.capture_of(stream).is_some() {
            assert!(matches!(outcome, Err(Error::Unsupported(_))), "{outcome:?}");
            return None;
        }
        self.excuse(outcome)
    }
}
