//! The operations on blocks, each as a correct program would do it.

use stratapool::OnStream;
use stratapool::prelude::*;

use super::ops::Memory;
use super::streams::{Queue, Stream};
use super::witness::{Tenant, Touch};
use super::world::World;

pub struct Held {
    buffer: Buffer,
    tenant: Tenant,
    /// What it holds once its queued work has run, if that is known.
    value: Option<u8>,
    home: (Stream, Queue),
    /// The borrowed streams that must outlast it.
    borrowed: Vec<Stream>,
}

enum Buffer {
    Untyped(Block<'static>),
    Device(DeviceBuffer<u8, Sim>),
    Pinned(PinnedBuffer<u8, Sim>),
}

/// Never 0, which is what new memory holds.
fn pattern(number: u64) -> u8 {
    (number % 255) as u8 + 1
}

impl World {
    pub fn allocate(
        &mut self,
        memory: Memory,
        slot: usize,
        len: usize,
        align: usize,
    ) -> Option<()> {
        let stream = self.stream(slot)?;
        let (block, tenant) = self.stamped(None, memory, &stream, len, align)?;
        let value = tenant.capture.is_none().then(|| pattern(tenant.number));
        self.keep(Buffer::Untyped(block), tenant, value, stream);
        Some(())
    }

    /// A block from a scope or else a pool, with its pattern written or queued.
    fn stamped<'a>(
        &mut self,
        scope: Option<&dyn Allocator<'a>>,
        memory: Memory,
        stream: &Stream,
        len: usize,
        align: usize,
    ) -> Option<(Block<'a>, Tenant)> {
        let access = match memory {
            Memory::Device => Access::gpu(&stream.arc),
            Memory::Pinned => Access::Transfer,
            Memory::Pageable => Access::Cpu,
        };
        let request = Request::new(len, access).align(align);
        let block = self.ask(memory, stream, len, align, |pool| match scope {
            Some(scope) => scope.allocate(request),
            None => pool.allocate(request),
        })?;
        let tenant = self.admit(memory, stream, block.address(), len);
        assert_eq!((block.len(), block.residency()), (len, tenant.residency));
        assert_eq!(block.address() % align as u64, 0);
        let value = pattern(tenant.number);
        match block.host_ptr() {
            Some(start) => {
                // SAFETY: the block is ours, and new.
                let bytes = unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), len) };
                self.witness.host_write(tenant, bytes, value);
            }
            None => self.launch(stream, tenant, Touch::Write(value)),
        }
        Some((block, tenant))
    }

    pub fn buffer(&mut self, pinned: bool, slot: usize, len: usize, written: bool) -> Option<()> {
        let stream = self.stream(slot)?;
        let memory = if pinned { Memory::Pinned } else { Memory::Device };
        let mut buffer = self.ask(memory, &stream, len, 256, |pool| {
            // SAFETY: the values are bytes, and the memory is mapped.
            unsafe {
                match pinned {
                    true => pool.pinned().uninit(len).map(Buffer::Pinned),
                    false => pool.device(&stream.arc).uninit(len).map(Buffer::Device),
                }
            }
        })?;
        let tenant = self.admit(memory, &stream, buffer.address(), len);
        let value = written.then(|| pattern(tenant.number));
        match (&mut buffer, value) {
            (Buffer::Pinned(buffer), Some(value)) => {
                self.witness.host_write(tenant, &mut buffer.write().unwrap(), value);
            }
            (Buffer::Device(buffer), Some(value)) => {
                buffer.on(&stream.arc).address().unwrap();
                self.launch(&stream, tenant, Touch::Write(value));
            }
            _ => {}
        }
        self.keep(buffer, tenant, value, stream);
        Some(())
    }

    fn keep(&mut self, buffer: Buffer, tenant: Tenant, value: Option<u8>, home: Stream) {
        let queue = home.queue();
        self.blocks.push(Held { buffer, tenant, value, home: (home, queue), borrowed: Vec::new() });
    }

    pub fn free(&mut self, block: usize) -> Option<()> {
        let place = block.checked_rem(self.blocks.len())?;
        if self.would_strand(&self.blocks[place]) {
            return None;
        }
        let held = self.blocks.remove(place);
        self.check_on_host(&held);
        let tenant = held.tenant;
        if held.home.0.queue() != held.home.1 {
            self.shared.push(tenant);
        }
        drop(held);
        self.evict(tenant);
        Some(())
    }

    /// A borrowed stream can be fenced only at a free, and not while it captures. The pool then keeps
    /// the memory from other streams, which is safe but is not what P7 says.
    fn would_strand(&self, Held { home: (home, _), borrowed, tenant, .. }: &Held) -> bool {
        let is_foreign = |capture| Some(capture) != tenant.capture;
        home.owner.is_some() && self.capture_of(home).is_some_and(is_foreign)
            || borrowed.iter().any(|stream| self.capture_of(stream).is_some())
    }

    fn check_on_host(&self, held: &Held) {
        if let (Buffer::Untyped(block), Some(value)) = (&held.buffer, held.value) {
            self.expect_on_host(block, held.tenant, value);
        }
    }

    fn expect_on_host(&self, block: &Block, tenant: Tenant, value: u8) {
        if let Some(start) = block.host_ptr() {
            // SAFETY: the block is live, and nothing writes it after its first pattern.
            let bytes = unsafe { std::slice::from_raw_parts(start.as_ptr(), block.len()) };
            self.witness.host_read(tenant, bytes, Touch::Expect(value));
        }
    }

    pub fn free_on(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick(block, slot).filter(|_| self.capture.is_none())?;
        let held = &self.blocks[place];
        if !matches!(held.buffer, Buffer::Untyped(_)) || !self.follow_home(held, &stream) {
            return None;
        }
        let Held { buffer: Buffer::Untyped(block), tenant, home, borrowed, .. } =
            self.blocks.remove(place)
        else {
            unreachable!()
        };
        block.free_on(&stream.arc).unwrap();
        drop((home, borrowed));
        self.shared.push(tenant);
        self.evict(tenant);
        Some(())
    }

    /// A block and a stream that is about to use it.
    fn pick(&mut self, block: usize, slot: usize) -> Option<(usize, Stream)> {
        let (place, stream) = (block.checked_rem(self.blocks.len())?, self.stream(slot)?);
        let is_captured = self.capture_of(&stream).is_some();
        let Held { tenant, home, borrowed, .. } = &mut self.blocks[place];
        borrowed.extend(stream.owner.is_some().then(|| stream.clone()));
        if is_captured || stream.queue() != home.1 || tenant.residency == Residency::Pinned {
            self.shared.push(*tenant);
        }
        (tenant.residency != Residency::Pageable).then_some((place, stream))
    }

    /// Orders the stream after an untyped block's pattern, if the program can.
    fn follow_home(
        &self,
        Held { home: (home, queue), tenant, .. }: &Held,
        stream: &Stream,
    ) -> bool {
        if tenant.residency == Residency::Pinned || stream.queue() == *queue {
            return true;
        }
        let can_join = home.queue() == *queue && self.capture.is_none();
        can_join && stream.arc.join(&home.arc).is_ok()
    }

    /// The program orders captured work, and a graph's own blocks change with each replay. So only
    /// otherwise can the model know what a buffer holds.
    fn is_ordered(&self, place: usize, stream: &Stream) -> bool {
        self.capture_of(stream).is_none() && self.blocks[place].tenant.capture.is_none()
    }

    /// As [`pick`](Self::pick), for the pool's own copies, which the model makes outside captures.
    fn pick_for_copy(&mut self, block: usize, slot: usize) -> Option<(usize, Stream)> {
        let picked = self.pick(block, slot).filter(|_| self.capture.is_none());
        picked.filter(|(place, stream)| self.is_ordered(*place, stream))
    }

    /// The pool may refuse a use whose earlier work is on a stream that is capturing now.
    fn announce(&self, on: OnStream<Sim>) -> Option<u64> {
        const CAPTURE_UNSUPPORTED: u32 = 900;
        match on.address() {
            Err(Error::Driver { code: CAPTURE_UNSUPPORTED, .. }) if self.capture.is_some() => None,
            outcome => Some(outcome.unwrap()),
        }
    }

    pub fn read(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick(block, slot)?;
        let held = &self.blocks[place];
        let touch = held
            .value
            .filter(|_| self.is_ordered(place, &stream))
            .map_or(Touch::Peek, Touch::Expect);
        match &held.buffer {
            Buffer::Untyped(block) => {
                let touch = if self.follow_home(held, &stream) { touch } else { Touch::Peek };
                self.launch(&stream, held.tenant, touch);
                let at_home = block.host_ptr().is_none() && stream.queue() == held.home.1;
                if !at_home || self.capture_of(&stream) != held.tenant.capture {
                    block.record_stream(&stream.arc).unwrap();
                }
            }
            Buffer::Device(buffer) => {
                self.announce(buffer.read_on(&stream.arc))?;
                self.launch(&stream, held.tenant, touch);
            }
            Buffer::Pinned(buffer) => {
                self.launch(&stream, held.tenant, Touch::Peek);
                buffer.record_stream(&stream.arc).unwrap();
            }
        }
        Some(())
    }

    pub fn write(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick(block, slot)?;
        let value = pattern(self.next_number());
        let Held { buffer: Buffer::Device(buffer), tenant, home, .. } = &self.blocks[place] else {
            return None;
        };
        let in_own_graph = tenant.capture.is_some()
            && (self.capture_of(&stream), stream.queue()) == (tenant.capture, home.1);
        if !self.is_ordered(place, &stream) && !in_own_graph {
            return None;
        }
        self.announce(buffer.on(&stream.arc))?;
        self.launch(&stream, *tenant, Touch::Write(value));
        self.blocks[place].value = Some(value);
        Some(())
    }

    pub fn zero(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick_for_copy(block, slot)?;
        let Held { buffer: Buffer::Device(buffer), value, .. } = &mut self.blocks[place] else {
            return None;
        };
        buffer.fill_zeros(&stream.arc).unwrap();
        *value = Some(0);
        Some(())
    }

    pub fn transfer(&mut self, block: usize, slot: usize, home: Option<usize>) -> Option<()> {
        let (place, stream) = self.pick_for_copy(block, slot)?;
        let Held { ref buffer, tenant, value, .. } = self.blocks[place];
        if let (Buffer::Untyped(_), _) | (Buffer::Pinned(_), None) = (buffer, home) {
            return None;
        }
        self.buffer(home.is_none(), home.unwrap_or(slot), tenant.len, false)?;
        let (copy, _) = self.pick(self.blocks.len() - 1, slot)?;
        // The copy's own fences cover these, and so they stand in for it among the witness's notes.
        self.launch(&stream, tenant, Touch::Peek);
        self.launch(&stream, self.blocks[copy].tenant, Touch::Peek);
        let [from, to] = self.blocks.get_disjoint_mut([place, copy]).unwrap();
        let queued = match (&from.buffer, &mut to.buffer) {
            (Buffer::Pinned(from), Buffer::Device(to)) => to.upload(from, &stream.arc),
            (Buffer::Device(from), Buffer::Device(to)) => to.copy_from(from, &stream.arc),
            (Buffer::Device(from), Buffer::Pinned(to)) => from.download(to, &stream.arc),
            _ => unreachable!(),
        };
        queued.unwrap();
        to.value = value;
        Some(())
    }

    pub fn host_read(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick_for_copy(block, slot)?;
        let Held { ref buffer, tenant, value, .. } = self.blocks[place];
        let touch = Touch::Expect(value?);
        self.holds.clear();
        match buffer {
            Buffer::Untyped(_) => self.check_on_host(&self.blocks[place]),
            Buffer::Pinned(buffer) => {
                self.witness.host_read(tenant, &buffer.read().unwrap(), touch)
            }
            Buffer::Device(buffer) => {
                let mut bytes = vec![0; tenant.len];
                buffer.copy_to_slice(&mut bytes, &stream.arc).unwrap();
                self.witness.host_read(tenant, &bytes, touch);
            }
        }
        Some(())
    }

    pub fn host_write(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick_for_copy(block, slot)?;
        let new = pattern(self.next_number());
        self.holds.clear();
        let Held { buffer, tenant, value, .. } = &mut self.blocks[place];
        match buffer {
            Buffer::Untyped(_) => return None,
            Buffer::Pinned(buffer) => {
                self.witness.host_write(*tenant, &mut buffer.write().unwrap(), new);
            }
            Buffer::Device(buffer) => {
                buffer.copy_from_slice(&vec![new; tenant.len], &stream.arc).unwrap();
            }
        }
        *value = Some(new);
        Some(())
    }

    pub fn cpu_scope(&mut self, lens: [usize; 3], align: usize) -> Option<()> {
        let stream = self.streams[0].clone();
        let mut worker = self.cpu_worker.take().unwrap_or_else(|| self.pools[0].cpu_worker("cpu"));
        let (before, memory) = (self.live.len(), Memory::Pageable);
        worker.scope(|outer| {
            let first = self.stamped(Some(outer), memory, &stream, lens[0], align).unwrap();
            outer.scope(|inner| self.stamped(Some(inner), memory, &stream, lens[1], 8).map(drop));
            self.live.pop();
            let last = self.stamped(Some(outer), memory, &stream, lens[2], 1).unwrap();
            self.audit();
            for (block, tenant) in [first, last] {
                self.expect_on_host(&block, tenant, pattern(tenant.number));
            }
        });
        self.live.truncate(before);
        self.cpu_worker = Some(worker);
        Some(())
    }

    pub fn gpu_scope(&mut self, slot: usize, lens: [usize; 3], align: usize) -> Option<()> {
        let stream = self.stream(slot)?;
        let staging = if stream.device == 0 { Memory::Pinned } else { Memory::Device };
        let before = self.live.len();
        self.pools[stream.device].gpu_worker("gpu", &stream.arc).scope(|outer| {
            let first = self.scratch(outer, Memory::Device, &stream, lens[0], align);
            let kept = self.live.len();
            outer.scope(|inner| {
                self.scratch(inner, Memory::Device, &stream, lens[1], 256);
                self.scratch(inner, staging, &stream, lens[2], align);
                self.audit();
            });
            self.live.truncate(kept);
            self.scratch(outer, staging, &stream, lens[2], 256);
            if let Some(first) = first {
                self.launch(&stream, first, Touch::Expect(pattern(first.number)));
            }
        });
        self.live.truncate(before);
        Some(())
    }

    /// A piece that the stream reads, and that is dropped long before its scope ends.
    fn scratch(
        &mut self,
        scope: &dyn Allocator,
        memory: Memory,
        stream: &Stream,
        len: usize,
        align: usize,
    ) -> Option<Tenant> {
        let (block, tenant) = self.stamped(Some(scope), memory, stream, len, align)?;
        self.launch(stream, tenant, Touch::Expect(pattern(tenant.number)));
        if memory == Memory::Pinned {
            block.record_stream(&stream.arc).unwrap();
            self.shared.push(tenant);
        }
        Some(tenant)
    }
}

impl Buffer {
    fn address(&self) -> u64 {
        match self {
            Self::Untyped(block) => block.address(),
            Self::Device(buffer) => buffer.address(),
            Self::Pinned(buffer) => buffer.address(),
        }
    }
}
