//! The blocks that C holds by their addresses.

use std::ffi::c_int;
use std::sync::OnceLock;

use dashmap::DashMap;
use rustc_hash::FxBuildHasher;
use stratapool::{Access, Allocator, Block, HostPool, Request};

use crate::devices::Device;
use crate::driver::{Capture, Driver, Handle};
use crate::process;
use crate::status::{Failure, Result, Status};

/// What `cudaMalloc` gives in practice. Textures need it, and PyTorch and CuPy keep to it.
const DEVICE_ALIGN: usize = 512;

struct Entry {
    block: Block<'static>,
    /// `None` for pageable memory.
    device: Option<&'static Device>,
    /// `None` for host memory.
    home: Option<Handle>,
    /// Tells the home from a later stream with its handle, where the driver could say.
    home_id: Option<u64>,
    /// Whether it was allocated in a capture, and so belongs to a graph.
    captured: bool,
    /// The streams to record again at the free.
    users: Vec<Handle>,
}

pub(crate) struct Blocks {
    /// Apart from the devices' pools, so that it needs no driver.
    pub pageable: HostPool,
    live: DashMap<usize, Entry, FxBuildHasher>,
}

fn unknown(address: usize) -> Failure {
    let text = format!(
        "{address:#x} is not the start of a live block: it was not allocated here, or is freed already"
    );
    Failure::new(Status::UnknownPointer, text)
}

impl Blocks {
    #[inline]
    pub(crate) fn get() -> Result<&'static Self> {
        static BLOCKS: OnceLock<Blocks> = OnceLock::new();
        process::check_not_forked()?;
        Ok(BLOCKS.get_or_init(|| {
            process::watch_forks();
            Self { pageable: HostPool::new(), live: DashMap::default() }
        }))
    }

    fn keep(&self, entry: Entry) -> usize {
        let address = entry.block.address() as usize;
        self.live.insert(address, entry);
        address
    }

    /// # Safety
    ///
    /// The stream is alive.
    pub(crate) unsafe fn device(&self, size: usize, ordinal: c_int, home: Handle) -> Result<usize> {
        let device = Device::get(ordinal)?;
        let allocate = |stream: &_| {
            Ok(device.pool.allocate(Request::new(size, Access::gpu(stream)).align(DEVICE_ALIGN))?)
        };
        // SAFETY: the caller's promise.
        let capture = unsafe { Driver::get()?.capture(home) }?;
        // SAFETY: as above.
        let home_id = unsafe { Driver::get()?.id(home, capture) }?;
        // SAFETY: as above.
        let block = unsafe { device.with_home(home, home_id, allocate) }?;
        let captured = capture == Capture::Active;
        Ok(self.keep(Entry {
            home: Some(home),
            home_id,
            captured,
            ..Entry::new(block, Some(device))
        }))
    }

    pub(crate) fn pinned(&self, size: usize, ordinal: c_int) -> Result<usize> {
        let device = Device::get(ordinal)?;
        let block = device.pool.allocate(Request::new(size, Access::Transfer))?;
        Ok(self.keep(Entry::new(block, Some(device))))
    }

    pub(crate) fn pageable(&self, size: usize) -> Result<usize> {
        Ok(self.keep(Entry::new(self.pageable.allocate(Request::new(size, Access::Cpu))?, None)))
    }

    /// # Safety
    ///
    /// The stream is alive, and with `until_free` stays so until the block is freed.
    pub(crate) unsafe fn record(
        &self,
        address: usize,
        user: Handle,
        until_free: bool,
    ) -> Result<()> {
        let mut entry = self.live.get_mut(&address).ok_or_else(|| unknown(address))?;
        if entry.device.is_none() {
            return Ok(());
        }
        process::check_driver_usable()?;
        if until_free && !entry.users.contains(&user) {
            entry.users.push(user);
        }
        // Also now, in case the stream is capturing and will have finished by the free.
        // SAFETY: the caller's promise.
        unsafe { entry.record(user) }
    }

    /// `stream` is `None` for a block of host memory.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    pub(crate) unsafe fn free(&self, address: usize, stream: Option<Handle>) -> Result<()> {
        let same_kind = |_: &usize, entry: &Entry| entry.home.is_some() == stream.is_some();
        let Some((_, entry)) = self.live.remove_if(&address, same_kind) else {
            let entry = self.live.get(&address).ok_or_else(|| unknown(address))?;
            let call = if entry.home.is_some() { "device" } else { "host" };
            let text = format!("{address:#x} is {call} memory: use stratapool_free_{call}");
            return Err(Failure::invalid(text));
        };
        if entry.device.is_some() && process::check_driver_usable().is_err() {
            std::mem::forget(entry);
            return Ok(());
        }
        // SAFETY: the caller's promise, and that of each call to `record`.
        unsafe { entry.free(stream) }
    }
}

impl Entry {
    fn new(block: Block<'static>, device: Option<&'static Device>) -> Self {
        Self { block, device, home: None, home_id: None, captured: false, users: Vec::new() }
    }

    /// # Safety
    ///
    /// The stream is alive.
    unsafe fn record(&self, user: Handle) -> Result<()> {
        let Some(device) = self.device else { return Ok(()) };
        // SAFETY: the caller's promise.
        Ok(self.block.record_stream(&unsafe { device.stream(user) }?)?)
    }

    /// A block whose last use cannot be fenced is leaked, since nothing would show when it is idle.
    ///
    /// # Safety
    ///
    /// The stream and the block's users are alive.
    unsafe fn free(self, stream: Option<Handle>) -> Result<()> {
        // SAFETY: the caller's promise.
        let prepare = || unsafe {
            self.users.iter().try_for_each(|&user| self.record(user))?;
            let (Some(device), Some(stream)) = (self.device, stream) else { return Ok(None) };
            if self.home != Some(stream) {
                return device.stream(stream).map(Some);
            }
            // Only the core, which enters the context, can tell whether this one is capturing.
            if stream == Handle::PER_THREAD {
                return self.record(stream).map(|()| None);
            }
            let capture = Driver::get()?.capture(stream)?;
            let id = Driver::get()?.id(stream, capture)?;
            if id.is_some() && id != self.home_id {
                return device.stream(stream).map(Some);
            }
            // A block that is older than a capture may have been used in it, so that graph holds it.
            // An ordinary one must also wait for its stream's next fence. A graph's block need not,
            // and its lane might never get one.
            match capture {
                Capture::Active if self.captured => device.stream(stream).map(Some),
                Capture::Active => self.record(stream).map(|()| None),
                Capture::Off | Capture::Invalidated => Ok(None),
            }
        };
        match prepare() {
            Ok(Some(stream)) => Ok(self.block.free_on(&stream)?),
            Ok(None) => Ok(()),
            Err(failure) => {
                std::mem::forget(self.block);
                Err(failure)
            }
        }
    }
}
