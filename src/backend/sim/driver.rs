//! The simulated machine behind the traits that the pool calls.

use std::any::Any;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;
use std::sync::Arc;

use super::device::Device;
use super::inspect::SimInspector;
use super::machine::context_of;
use super::memory::SimMemory;
use super::page_table::PageTable;
use super::state::Mark;
use super::stream::SimStream;
use crate::backend::inspect::Inspector;
use crate::backend::system::System;
use crate::backend::{
    AnyStream, Call, CallLog, Capture, Driver, Event, Fence, Page, RawStream, Segment, Source,
    Stopwatch, is_polling,
};
use crate::error::{Error, Result};
use crate::residency::Residency;
use crate::sync::unmodelled::Mutex;

impl Device {
    fn memory(&self, residency: Residency) -> Box<dyn Source> {
        let capacity = self.machine.lock().table().capacity();
        let users = Mutex::new(vec![self.ordinal]);
        Box::new(Memory { device: self.clone(), residency, capacity, host: System::new(), users })
    }
}

impl Driver for Device {
    fn ordinal(&self) -> usize {
        self.ordinal
    }

    fn context(&self) -> usize {
        context_of(&self.machine, self.ordinal)
    }

    fn log(&self) -> &CallLog {
        &self.log
    }

    fn device_memory(self: Arc<Self>) -> Box<dyn Source> {
        self.memory(Residency::Device { ordinal: self.ordinal })
    }

    fn pinned_memory(self: Arc<Self>) -> Box<dyn Source> {
        self.memory(Residency::Pinned)
    }

    fn overflow_memory(self: Arc<Self>) -> Box<dyn Source> {
        self.memory(Residency::Overflow { ordinal: self.ordinal })
    }

    fn side_stream(&self) -> Result<Box<dyn AnyStream>> {
        Ok(Box::new(SimStream::create(self)))
    }

    fn inspector(self: Arc<Self>) -> Result<Box<dyn Inspector>> {
        Ok(Box::new(SimInspector::new((*self).clone())))
    }

    fn identify(&self, stream: &dyn Any) -> Result<RawStream> {
        let stream =
            stream.downcast_ref::<SimStream>().filter(|s| Arc::ptr_eq(&s.machine, &self.machine));
        stream.map(SimStream::raw).ok_or(Error::WrongContext)
    }

    fn let_go(&self, _: Box<dyn AnyStream>) {}

    fn capture(&self, stream: RawStream) -> Result<Capture> {
        self.machine.lock().capture(stream.into())
    }

    fn is_running(&self, stream: RawStream) -> Result<bool> {
        Ok(matches!(self.capture(stream)?, Capture::Off))
    }

    fn fence_context(&self, context: usize) -> Result<Option<Fence>> {
        let is_quiet = self.machine.lock().captures_under_way() == 0;
        is_quiet.then(|| self.drain(context)).transpose()
    }

    /// It does not block, since a test that holds a stream would wait for itself.
    fn drain(&self, context: usize) -> Result<Fence> {
        self.call(Call::RecordEvent, || {
            let mark = Mutex::new(self.machine.lock().mark_context(context)?);
            Ok(Arc::new(SimEvent { device: self.clone(), context, mark }) as Fence)
        })
    }

    fn wait_for_all(&self) -> Result<()> {
        self.call(Call::WaitOnHost, || self.machine.finish_all())
    }

    fn event(&self, context: usize, _: bool) -> Result<Fence> {
        let event = SimEvent { device: self.clone(), context, mark: Mutex::new(Mark::Blank) };
        self.call(Call::CreateEvent, || Ok(Arc::new(event) as Fence))
    }

    unsafe fn zero(&self, stream: RawStream, address: usize, len: usize) -> Result<()> {
        let kernel = move |memory: &mut SimMemory| memory.fill(address as u64, len, 0);
        self.call_on(stream, Call::Fill, || self.queue(stream, Arc::new(kernel)).map(drop))
    }

    unsafe fn zero_now(&self, address: usize, len: usize) -> Result<()> {
        self.call(Call::Fill, || {
            let mut state = self.machine.lock();
            state.table().device = self.ordinal;
            state.memory.fill(address as u64, len, 0);
            Ok(())
        })
    }

    unsafe fn copy_across(
        &self,
        stream: RawStream,
        to: (usize, usize),
        from: (usize, usize),
        len: usize,
    ) -> Result<()> {
        let kernel = move |memory: &mut SimMemory| {
            let mut bytes = vec![0; len];
            memory.0.device = from.1 >> 48;
            memory.read(from.0 as u64, &mut bytes);
            memory.0.device = to.1 >> 48;
            memory.write(to.0 as u64, &bytes);
        };
        self.call_on(stream, Call::Copy, || self.queue(stream, Arc::new(kernel)).map(drop))
    }

    unsafe fn copy(&self, stream: RawStream, to: usize, from: usize, len: usize) -> Result<()> {
        self.call_on(stream, Call::Copy, || {
            let is_pageable = |address| self.machine.lock().table().is_pageable(address);
            if is_pageable(from) {
                // SAFETY: the caller vouches for the range. The driver stages it in the same way.
                let staged =
                    unsafe { slice::from_raw_parts(with_exposed_provenance::<u8>(from), len) }
                        .to_vec();
                self.queue(stream, Arc::new(move |memory| memory.write(to as u64, &staged)))
                    .map(drop)
            } else if is_pageable(to) {
                // A real driver often waits here, but does not promise to.
                let kernel = move |memory: &mut SimMemory| {
                    // SAFETY: the caller vouches for the range until the work has run.
                    let into =
                        unsafe { slice::from_raw_parts_mut(with_exposed_provenance_mut(to), len) };
                    memory.read(from as u64, into);
                };
                self.queue(stream, Arc::new(kernel)).map(drop)
            } else {
                self.queue(stream, Arc::new(move |memory| memory.copy(to as u64, from as u64, len)))
                    .map(drop)
            }
        })
    }

    fn stopwatch(&self, stream: RawStream) -> Result<Box<dyn Stopwatch>> {
        super::clock::start(self, stream)
    }

    /// A real one fails only when the context is lost, and its work with it. So the hook has no say.
    fn synchronize(&self, stream: RawStream) -> Result<()> {
        let mark = self.machine.lock().submit(stream.into(), None)?;
        self.log.note(Call::WaitOnHost, || self.machine.wait_for(mark))
    }

    fn is_pinned(&self, address: usize) -> bool {
        !self.machine.lock().table().is_pageable(address)
    }
}

struct SimEvent {
    device: Device,
    context: usize,
    mark: Mutex<Mark>,
}

impl Event for SimEvent {
    fn record(&self, stream: RawStream) -> Result<()> {
        self.device.call_on(stream, Call::RecordEvent, || {
            let mut state = self.device.machine.lock();
            if stream.context != self.context {
                return Err(state
                    .table()
                    .misuse("an event was recorded in another context".into()));
            }
            *self.mark.lock() = state.submit(stream.into(), None)?;
            Ok(())
        })
    }

    fn has_passed(&self) -> Result<bool> {
        let mark = *self.mark.lock();
        if let (Mark::At(position), true) = (mark, is_polling()) {
            self.device.machine.expedite(position);
        }
        self.device.call(Call::QueryEvent, || {
            let mut state = self.device.machine.lock();
            match *self.mark.lock() {
                Mark::Blank => Ok(true),
                Mark::At(position) => Ok(state.advance(position, false)),
                Mark::Captured(capture, _) => {
                    Err(state.break_capture(capture, "its event was queried"))
                }
            }
        })
    }

    fn hold_back(&self, stream: RawStream) -> Result<()> {
        let mark = *self.mark.lock();
        self.device.call_on(stream, Call::WaitOnStream, || {
            self.device.machine.lock().hold_back(stream.into(), mark)
        })
    }

    fn wait(&self) -> Result<()> {
        let mark = *self.mark.lock();
        self.device.call(Call::WaitOnHost, || self.device.machine.wait_for(mark))
    }
}

struct Memory {
    device: Device,
    residency: Residency,
    capacity: usize,
    /// The real memory behind pinned addresses.
    host: System,
    users: Mutex<Vec<usize>>,
}

impl Memory {
    fn call<R>(&self, call: Call, make: impl FnOnce(&mut PageTable) -> Result<R>) -> Result<R> {
        self.device.call(call, || make(self.device.machine.lock().table()))
    }

    fn is_pinned(&self) -> bool {
        self.residency == Residency::Pinned
    }

    fn addresses(&self, memory: &mut PageTable, len: usize, align: usize) -> Result<usize> {
        if self.is_pinned() {
            self.host.reserve_addresses(len, align)
        } else {
            Ok(memory.device_addresses(len, align))
        }
    }
}

impl Source for Memory {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn origin(&self) -> usize {
        match self.residency {
            Residency::Device { .. } => self.device.context(),
            _ => !Arc::as_ptr(&self.device.machine).addr(),
        }
    }

    fn shortage(&self, bytes: usize) -> Option<usize> {
        let held = self.device.machine.lock().table().held(self.residency);
        Some(self.capacity.saturating_sub(held)).filter(|&free| free < bytes)
    }

    fn address_budget(&self) -> usize {
        if self.is_pinned() { 8 << 30 } else { 256 << 30 }
    }

    fn check_paging(&self, page_size: usize) -> Result<()> {
        if self.is_pinned() {
            return self.host.check_paging(page_size);
        }
        self.device.machine.lock().table().check_grants(&self.users.lock())
    }

    fn reserve_addresses(&self, len: usize, align: usize) -> Result<usize> {
        self.call(Call::ReserveAddresses, |memory| self.addresses(memory, len, align))
    }

    fn free_addresses(&self, start: usize, len: usize) -> Result<()> {
        self.call(Call::FreeAddresses, |_| self.host.free_addresses(start, len))
    }

    fn create_page(&self, size: usize) -> Result<Page> {
        self.call(Call::CreatePage, |memory| memory.create(self.residency, size))
            .map(|frame| Page(frame as u64))
    }

    fn release_page(&self, page: Page) -> Result<()> {
        self.call(Call::ReleasePage, |memory| {
            memory.release(page.0 as usize);
            Ok(())
        })
    }

    fn map(&self, address: usize, _: usize, page: &Page) -> Result<()> {
        self.call(Call::MapPage, |memory| memory.map(address, page.0 as usize, false))
    }

    fn open(&self, start: usize, len: usize) -> Result<()> {
        self.call(Call::SetAccess, |memory| {
            let users = self.users.lock();
            memory.check_grants(&users).map(|()| memory.open(start, len, &users))
        })
    }

    fn unmap(&self, address: usize, size: usize) -> Result<()> {
        self.call(Call::UnmapPage, |memory| memory.unmap(address))?;
        if self.is_pinned() { self.host.unmap(address, size) } else { Ok(()) }
    }

    fn allocate_segment(&self, len: usize, _: Segment) -> Result<usize> {
        self.call(Call::AllocateSegment, |memory| {
            let frame = memory.create(self.residency, len)?;
            let start = self.addresses(memory, len, 256);
            let mapped = start.and_then(|start| memory.map(start, frame, true).map(|()| start));
            memory.release(frame);
            mapped
        })
    }

    fn free_segment(&self, start: usize, len: usize, _: Segment) -> Result<()> {
        self.call(Call::FreeSegment, |memory| memory.unmap(start))?;
        self.host.free_addresses(start, len)
    }

    fn add_peer(&self, peer: &dyn Driver, paged: bool) -> Result<()> {
        let machine = &self.device.machine;
        let peer = (peer as &dyn Any)
            .downcast_ref::<Device>()
            .filter(|peer| Arc::ptr_eq(&peer.machine, machine));
        let peer = peer.ok_or(Error::WrongContext)?.ordinal;
        if paged {
            self.users.lock().push(peer);
        } else {
            let mut state = machine.lock();
            state.table().check_grants(&[self.device.ordinal, peer])?;
            state.table().segment_peers.insert((self.device.ordinal, peer));
        }
        Ok(())
    }

    fn remove_peer(&self, peer: &dyn Driver) {
        let is_own = peer.ordinal() == self.device.ordinal;
        self.users.lock().retain(|&user| is_own || user != peer.ordinal());
    }
}
