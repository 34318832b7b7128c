//! The operations on blocks, each as a correct program would do it.

use stratapool::prelude::*;

use super::ops::Memory;
use super::streams::{Queue, Stream};
use super::witness::{Tenant, Touch};
use super::world::World;

pub struct Held {
    pub buffer: Buffer,
    pub tenant: Tenant,
    /// What it holds once its queued work has run, if that is known.
    pub value: Option<u8>,
    /// The capture that writes it. The program orders a graph's launches, so the value is then known
    /// only within that graph, and nothing else writes it.
    pub graph: Option<u64>,
    /// Whether the CPU wrote the value, which is therefore there already.
    pub is_settled: bool,
    /// Whether a graph expects the value, which must therefore stay.
    pub is_frozen: bool,
    pub home: (Stream, Queue),
    /// The borrowed streams that must outlast it.
    borrowed: Vec<Stream>,
}

pub enum Buffer {
    Untyped(Block<'static>),
    Device(DeviceBuffer<u8, Sim>),
    Pinned(PinnedBuffer<u8, Sim>),
}

/// Never 0, which is what new memory holds.
pub fn pattern(number: u64) -> u8 {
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
        self.keep(Buffer::Untyped(block), tenant, Some(pattern(tenant.number)), stream);
        Some(())
    }

    /// A block from a scope or else a pool, with its pattern written or queued.
    pub fn stamped<'a>(
        &mut self,
        scope: Option<&dyn Allocator<'a>>,
        memory: Memory,
        stream: &Stream,
        len: usize,
        align: usize,
    ) -> Option<(Block<'a>, Tenant)> {
        let access = match memory {
            Memory::Device => Access::gpu(&stream.arc),
            Memory::Pinned | Memory::WriteCombined => Access::Transfer,
            Memory::Pageable => Access::Cpu,
        };
        let request = Request::new(len, access).align(align);
        let block = self.ask(memory, stream, len, align, |pool| match scope {
            Some(scope) => scope.allocate(request),
            None if memory == Memory::WriteCombined => {
                pool.pinned().write_combined().allocate(request)
            }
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

    pub fn buffer(&mut self, memory: Memory, slot: usize, len: usize, written: bool) -> Option<()> {
        let stream = self.stream(slot)?;
        let mut buffer = self.ask(memory, &stream, len, 256, |pool| {
            // SAFETY: the values are bytes, and the memory is mapped.
            unsafe {
                match memory {
                    Memory::Device => pool.device(&stream.arc).uninit(len).map(Buffer::Device),
                    Memory::WriteCombined => {
                        pool.pinned().write_combined().uninit(len).map(Buffer::Pinned)
                    }
                    _ => pool.pinned().uninit(len).map(Buffer::Pinned),
                }
            }
        })?;
        let tenant = self.admit(memory, &stream, buffer.address(), len);
        let mut value = written.then(|| pattern(tenant.number));
        match (&mut buffer, value) {
            (Buffer::Pinned(buffer), Some(value)) => {
                self.witness.host_write(tenant, &mut buffer.write().unwrap(), value);
            }
            (Buffer::Device(buffer), Some(new)) => {
                match self.excuse(buffer.on(&stream.arc).address()) {
                    Some(_) => self.launch(&stream, tenant, Touch::Write(new)),
                    None => value = None,
                }
            }
            _ => {}
        }
        self.keep(buffer, tenant, value, stream);
        Some(())
    }

    fn keep(&mut self, buffer: Buffer, tenant: Tenant, value: Option<u8>, home: Stream) {
        let queue = home.queue();
        self.blocks.push(Held {
            buffer,
            tenant,
            value,
            graph: tenant.capture,
            is_settled: value.is_some() && tenant.residency == Residency::Pinned,
            is_frozen: false,
            home: (home, queue),
            borrowed: Vec::new(),
        });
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
    /// the memory from other streams, which is safe, but may refuse a request that fits.
    fn would_strand(&self, Held { home: (home, _), borrowed, tenant, .. }: &Held) -> bool {
        let is_foreign = |capture| Some(capture) != tenant.capture;
        home.owner.is_some() && self.capture_of(home).is_some_and(is_foreign)
            || borrowed.iter().any(|stream| self.capture_of(stream).is_some())
    }

    pub fn check_on_host(&self, held: &Held) {
        if let (Buffer::Untyped(block), Some(value)) = (&held.buffer, held.value) {
            self.expect_on_host(block, held.tenant, value);
        }
    }

    pub fn expect_on_host(&self, block: &Block, tenant: Tenant, value: u8) {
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
        self.excuse(block.free_on(&stream.arc));
        drop((home, borrowed));
        self.shared.push(tenant);
        self.evict(tenant);
        Some(())
    }

    /// A block and a stream that is about to use it.
    pub fn pick(&mut self, block: usize, slot: usize) -> Option<(usize, Stream)> {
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

    /// What the stream's next work finds in a block, if that is known.
    pub fn value_on(&self, place: usize, stream: &Stream) -> Option<u8> {
        let Held { value, graph, .. } = self.blocks[place];
        value.filter(|_| graph == self.capture_of(stream))
    }

    /// As [`pick`](Self::pick), for work that writes the block.
    pub fn pick_to_write(&mut self, block: usize, slot: usize) -> Option<(usize, Stream)> {
        let (place, stream) = self.pick(block, slot)?;
        let Held { graph, is_frozen, .. } = self.blocks[place];
        (graph == self.capture_of(&stream) && !is_frozen).then_some((place, stream))
    }

    pub fn read(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick(block, slot)?;
        let held = &self.blocks[place];
        let touch = self.value_on(place, &stream).map_or(Touch::Peek, Touch::Expect);
        match &held.buffer {
            Buffer::Untyped(block) => {
                let touch = if self.follow_home(held, &stream) { touch } else { Touch::Peek };
                self.launch(&stream, held.tenant, touch);
                let at_home = block.host_ptr().is_none() && stream.queue() == held.home.1;
                if !at_home || self.capture_of(&stream) != held.tenant.capture {
                    self.excuse(block.record_stream(&stream.arc));
                }
            }
            Buffer::Device(buffer) => {
                self.excuse(buffer.read_on(&stream.arc).address())?;
                self.launch(&stream, held.tenant, touch);
            }
            Buffer::Pinned(buffer) => {
                self.launch(&stream, held.tenant, Touch::Peek);
                self.excuse(buffer.record_stream(&stream.arc));
            }
        }
        Some(())
    }

    pub fn write(&mut self, block: usize, slot: usize) -> Option<()> {
        let (place, stream) = self.pick_to_write(block, slot)?;
        let value = pattern(self.next_number());
        let Held { buffer: Buffer::Device(buffer), tenant, .. } = &self.blocks[place] else {
            return None;
        };
        self.excuse(buffer.on(&stream.arc).address())?;
        self.launch(&stream, *tenant, Touch::Write(value));
        self.blocks[place].value = Some(value);
        Some(())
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
