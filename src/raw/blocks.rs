//! The blocks that a program holds by their addresses.

use std::collections::btree_map;
use std::sync::Arc;

use super::addresses::Addresses;
use super::deferred::Deferred;
use super::devices::{Caller, Device, StreamState, check_not_forked};
use super::error::{Error, Result};
use crate::allocator::{Allocator, Block, Held, Origin};
use crate::backend::RawStream;
use crate::backend::cuda::{BareStream, Capturers, Handle, beside_captures, may_be_capturing};
use crate::copy::resize;
use crate::pool::HostPool;
use crate::process::check_running;
use crate::request::{Access, Request};
use crate::residency::Residency;
use crate::stats::Allocation;
use crate::sync::Ordering;
use crate::sync::unmodelled::{AtomicU64, Mutex, OnceLock};

/// What `cudaMalloc` gives in practice. Textures need it, and PyTorch and CuPy keep to it.
pub(crate) const DEVICE_ALIGN: usize = 512;

struct Entry {
    block: Block<'static>,
    /// `None` for pageable memory.
    device: Option<&'static Device>,
    /// The stream that allocated the block, as it was then. `None` for host memory.
    home: Option<(StreamState, Caller)>,
    /// The streams to record again at the free, each with the device that a default one belongs to.
    users: Mutex<Vec<(Handle, &'static Device)>>,
    /// It is given one when it is first shared with another process.
    id: OnceLock<u64>,
}

/// A device block, told apart from those that had or will have its address.
pub(super) struct Identity {
    pub device: &'static Device,
    pub start: usize,
    pub len: usize,
    pub id: u64,
    pub residency: Residency,
}

/// Every live block of the process.
pub struct Blocks {
    /// Apart from the devices' pools, so that it needs no driver.
    pub pageable: HostPool,
    /// An entry is shared, so that no call to the driver holds a lock of the index.
    live: Addresses<Arc<Entry>>,
    /// Those that were freed beside another thread's capture.
    pub deferred: Deferred,
}

impl Blocks {
    /// Fails only in a forked child, whose blocks are its parent's.
    #[inline]
    pub fn get() -> Result<&'static Self> {
        static BLOCKS: OnceLock<Blocks> = OnceLock::new();
        check_not_forked()?;
        Ok(BLOCKS.get_or_init(|| Self {
            pageable: HostPool::new(),
            live: Addresses::new(),
            deferred: Deferred::default(),
        }))
    }

    /// The first use of a device opens it.
    pub fn open(&self, ordinal: usize) -> Result<&'static Device> {
        Device::get(ordinal, || self.forget_former_devices())
    }

    pub(super) fn keep(
        &self,
        block: Block<'static>,
        device: Option<&'static Device>,
        home: Option<(StreamState, Caller)>,
    ) -> usize {
        let address = block.address() as usize;
        let entry =
            Arc::new(Entry { block, device, home, users: Mutex::default(), id: OnceLock::new() });
        self.live.shard(address).insert(address, entry);
        address
    }

    /// Allocates device memory in the order of `stream`. No size here may be 0.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    pub unsafe fn device(
        &self,
        size: usize,
        ordinal: usize,
        stream: Handle,
        caller: Caller,
    ) -> Result<usize> {
        let device = self.open(ordinal)?;
        // SAFETY: the caller's promise.
        let state = unsafe { device.state_of(stream) }?;
        // SAFETY: as above, and the block is dropped at home only by a free that names this stream.
        let home = unsafe { device.home(state, caller) }?;
        let request = Request::new(size, Access::gpu(&*home)).align(DEVICE_ALIGN);
        let block = self.deferred.yielding_to(|| device.pool.allocate(request))?;
        Ok(self.keep(block, Some(device), Some((state, caller))))
    }

    /// Allocates device memory that any stream may use at once, as that of `cuMemAlloc`. No graph holds it.
    pub fn idle(&self, size: usize, ordinal: usize, partition: Option<&str>) -> Result<usize> {
        let device = self.open(ordinal)?;
        let home = device.own_stream()?;
        let request = Request::new(size, Access::gpu(&home)).align(DEVICE_ALIGN);
        let block = self.deferred.yielding_to(|| match partition {
            Some(name) => device.pool.partition(name).allocate(request),
            None => device.pool.allocate(request),
        })?;
        if let Origin::Pooled(held) = &block.0
            && !held.wait_for_last_owner()?
        {
            let text = "the work of the memory's last owner cannot be waited for";
            return Err(crate::error::Error::Unsupported(text).into());
        }
        // SAFETY: the stream lasts as long as its context.
        let state = unsafe { device.state_of(home.handle) }?;
        Ok(self.keep(block, Some(device), Some((state, Caller::Framework))))
    }

    /// Frees a device block after waiting for all that is queued on its device, as `cuMemFree` does.
    pub fn free_when_idle(&self, address: usize) -> Result<()> {
        let device = self.live.shard(address).get(&address).and_then(|entry| entry.device);
        let device = device.filter(|device| !device.was_reset() && check_running().is_ok());
        device.map_or(Ok(()), Device::wait_until_idle)?;
        // SAFETY: the legacy stream is always alive.
        unsafe { self.free(address, Some(RawStream::LEGACY)) }
    }

    /// The device block that holds `address`.
    pub(super) fn identify(&self, address: usize) -> Option<Identity> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let identify = |start, entry: &mut Arc<Entry>| {
            let id = *entry.id.get_or_init(|| IDS.fetch_add(1, Ordering::Relaxed));
            let device = entry.home.and(entry.device)?;
            Some(Identity {
                device,
                start,
                len: entry.block.len(),
                id,
                residency: entry.block.residency(),
            })
        };
        self.live.visit(address, |entry| entry.block.len(), identify)?
    }

    /// Allocates pinned memory from a device's pool.
    pub fn pinned(&self, size: usize, ordinal: usize) -> Result<usize> {
        let device = self.open(ordinal)?;
        let request = Request::new(size, Access::Transfer);
        let block = self.deferred.yielding_to(|| device.pool.allocate(request))?;
        Ok(self.keep(block, Some(device), None))
    }

    /// A reset frees all of a device's blocks, but leaves their pages to the pool.
    fn forget_former_devices(&self) {
        if Device::former().next().is_some() {
            drop(self.live.extract(|entry| entry.device.is_some_and(Device::was_reset)));
            Device::former().for_each(|device| _ = device.trim());
        }
    }

    /// Returns the idle memory of every pool, and says how much of each.
    pub fn trim(&self) -> Vec<Result<usize>> {
        self.forget_former_devices();
        let pageable = self.pageable.trim().map_err(Into::into);
        Device::opened().map(Device::trim).chain([pageable]).collect()
    }

    /// Sets every pool's peaks to what it has now.
    pub fn reset_peaks(&self) {
        self.pageable.store().reset_peaks();
        Device::opened().for_each(|device| device.pool.reset_peaks());
    }

    /// Allocates ordinary host memory.
    pub fn pageable(&self, size: usize) -> Result<usize> {
        Ok(self.keep(self.pageable.allocate(Request::new(size, Access::Cpu))?, None, None))
    }

    /// The block that holds `address`, in its requested bytes or its padding.
    pub fn locate(&self, address: usize) -> Option<Allocation> {
        let len_of = |entry: &Arc<Entry>| match &entry.block.0 {
            Origin::Pooled(held) => held.end() - held.address(),
            _ => entry.block.len(),
        };
        self.live.visit(address, len_of, |_, entry| entry.block.allocation())
    }

    /// Keeps a block from reuse until what `user` has queued so far, or `until_free`, has run.
    ///
    /// # Safety
    ///
    /// The stream is alive, and with `until_free` stays so until the block is freed.
    pub unsafe fn record(&self, address: usize, user: Handle, until_free: bool) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.record_on(address, user, None, until_free) }
    }

    /// The same where a default stream is that of the device `ordinal`, and not of the block's.
    ///
    /// # Safety
    ///
    /// As for [`record`](Self::record).
    pub unsafe fn record_on(
        &self,
        address: usize,
        user: Handle,
        ordinal: Option<usize>,
        until_free: bool,
    ) -> Result<()> {
        let entry = self.live.shard(address).get(&address).cloned();
        let entry = entry.ok_or(Error::UnknownPointer(address))?;
        let Some(device) = entry.device.filter(|device| !device.was_reset()) else { return Ok(()) };
        check_running()?;
        let device = ordinal.map_or(Ok(device), |ordinal| self.open(ordinal))?;
        let mut users = entry.users.lock();
        if until_free && !users.iter().any(|&(it, of)| it == user && std::ptr::eq(of, device)) {
            users.push((user, device));
        }
        // The legacy stream cannot capture, and a use noted now would be fenced only in the block's drop.
        if until_free && user <= RawStream::LEGACY {
            return Ok(());
        }
        // Also now, in case the stream is capturing and will have finished by the free.
        // SAFETY: the caller's promise.
        unsafe { entry.record(device, user) }
    }

    /// Frees a block in the order of `stream`, which is `None` for host memory. A block whose last use
    /// cannot be fenced is leaked, since nothing would show when it is idle.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    pub unsafe fn free(&self, address: usize, stream: Option<Handle>) -> Result<()> {
        let mut entry = self.take(address, stream.is_some())?;
        let Some(device) = entry.device.filter(|device| !device.was_reset()) else { return Ok(()) };
        if check_running().is_err() {
            std::mem::forget(entry);
            return Ok(());
        }
        let has_users = !entry.users.get_mut().is_empty();
        if entry.home.map_or(has_users, |(_, caller)| caller == Caller::Framework) {
            // SAFETY: the caller's promise, and that of each call to `record`.
            return unsafe { self.free_on_any_thread(entry, device, stream) };
        }
        // SAFETY: as above.
        match unsafe { entry.prepare_free(device, stream) } {
            Ok(Some(stream)) => Ok(entry.block.free_on(&stream)?),
            Ok(None) => Ok(()),
            Err(error) => {
                std::mem::forget(entry.block);
                Err(error)
            }
        }
    }

    /// A framework's own free makes no call, so any thread may make it at any time. This one must not touch
    /// a stream on which another thread is beginning or ending a capture.
    ///
    /// # Safety
    ///
    /// The stream and the block's users are alive.
    unsafe fn free_on_any_thread(
        &self,
        mut entry: Entry,
        device: &'static Device,
        stream: Option<Handle>,
    ) -> Result<()> {
        // The block comes back, to be dropped outside the lock.
        let freed = beside_captures(|capturers| {
            // SAFETY: the caller's promise.
            match unsafe { entry.record_last_uses(device, stream, capturers) } {
                Ok(true) => Ok(Some(entry.block)),
                Ok(false) => {
                    self.deferred.push(entry.block);
                    Ok(None)
                }
                Err(error) => {
                    std::mem::forget(entry.block);
                    Err(error)
                }
            }
        });
        freed.map(drop)
    }

    /// Changes the size of a growable block. Meanwhile no other call knows the block.
    ///
    /// # Safety
    ///
    /// The stream that allocated it, and those that it is recorded on until its free, are alive.
    pub unsafe fn resize(&self, address: usize, len: usize) -> Result<()> {
        let mut entry = self.take(address, true)?;
        let users = entry.users.get_mut().clone();
        // SAFETY: the caller's promise.
        let record = |_| users.iter().try_for_each(|&(user, of)| unsafe { entry.record(of, user) });
        let outcome = entry.device.map_or(Ok(()), record).and_then(|()| match &mut entry.block.0 {
            Origin::Pooled(Held::Owned(block)) => self.deferred.yielding_to(|| resize(block, len)),
            _ => unreachable!("the index owns whole blocks"),
        });
        self.live.shard(address).insert(address, Arc::new(entry));
        outcome
    }

    /// Takes a block out of the index, if it is of the kind that the caller says.
    fn take(&self, address: usize, is_on_device: bool) -> Result<Entry> {
        let mut entry = match self.live.shard(address).entry(address) {
            btree_map::Entry::Vacant(_) => return Err(Error::UnknownPointer(address)),
            btree_map::Entry::Occupied(found) if found.get().home.is_some() == is_on_device => {
                found.remove()
            }
            _ => {
                return Err(Error::WrongKind(
                    address,
                    if is_on_device { "host" } else { "device" },
                ));
            }
        };
        // Another thread may be in the middle of a look-up.
        loop {
            match Arc::try_unwrap(entry) {
                Ok(entry) => return Ok(entry),
                Err(shared) => entry = shared,
            }
            std::thread::yield_now();
        }
    }
}

impl Entry {
    /// # Safety
    ///
    /// The stream is alive.
    unsafe fn record(&self, device: &Device, user: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(self.block.record_stream(&unsafe { device.stream(user) }?)?)
    }

    /// # Safety
    ///
    /// The block's users are alive.
    unsafe fn record_users(&mut self) -> Result<()> {
        let mut users = std::mem::take(self.users.get_mut()).into_iter();
        // SAFETY: the caller's promise.
        users.try_for_each(|(user, device)| unsafe { self.record(device, user) })
    }

    /// For a framework's free. Returns false, and records nothing, if that could race with a capture.
    ///
    /// # Safety
    ///
    /// The stream and the block's users are alive.
    unsafe fn record_last_uses(
        &mut self,
        device: &'static Device,
        stream: Option<Handle>,
        capturers: Capturers,
    ) -> Result<bool> {
        // A graph that is being captured may have used the block. If it allocated it, it holds it anyway.
        let is_scratch = self.home.is_some_and(|(home, _)| home.is_capturing);
        let may_be_in_graph = match capturers {
            Capturers::Nobody => false,
            Capturers::ThisThread => true,
            Capturers::Others => !is_scratch,
        };
        if let Some(stream) = stream.filter(|_| may_be_in_graph)
            // SAFETY: the caller's promise.
            && unsafe { device.is_capturing(stream) }?
        {
            self.users.get_mut().push((stream, device));
        }
        let users = std::mem::take(self.users.get_mut());
        if capturers == Capturers::Others && !users.is_empty() {
            return Ok(false);
        }
        for (user, device) in users {
            // SAFETY: the caller's promise.
            self.block.record_stream(&unsafe { device.stream_to_fence_now(user) }?)?;
        }
        Ok(true)
    }

    /// Records the block's last uses. Returns the stream to free it on, or `None` if a drop will do.
    ///
    /// # Safety
    ///
    /// The stream and the block's users are alive.
    unsafe fn prepare_free(
        &mut self,
        device: &Device,
        stream: Option<Handle>,
    ) -> Result<Option<Arc<BareStream>>> {
        // SAFETY: the caller's promise.
        unsafe { self.record_users() }?;
        let Some((stream, (home, _))) = stream.zip(self.home) else { return Ok(None) };
        // SAFETY: the caller's promise.
        let now =
            (stream == home.handle).then(|| unsafe { device.state_of(stream) }).transpose()?;
        // A block that is older than a capture may have been used in it, so that graph holds it. An
        // ordinary one must also wait for its stream's next fence. A graph's block need not, and its
        // cache might never get one.
        match now.filter(|now| now.continues(home) && !(now.is_capturing && home.is_capturing)) {
            // SAFETY: the caller's promise.
            None => unsafe { device.stream(stream) }.map(Some),
            Some(now)
                if now.is_capturing
                    || stream == RawStream::PER_THREAD && may_be_capturing(stream) =>
            {
                // SAFETY: the caller's promise.
                unsafe { self.record(device, stream) }.map(|()| None)
            }
            Some(_) => Ok(None),
        }
    }
}
