//! The three pools, and the [`Pool`] that routes between them.

mod builder;
mod device;
mod diagnose;
mod host;
mod modes;
mod partition;
mod pinned;
mod timer;
pub(crate) mod variables;
mod warm;

use std::fmt;
use std::sync::Arc;

pub use builder::Builder;
pub use device::DeviceAllocator;
pub use diagnose::validate;
pub use host::HostPool;
pub use partition::{Partition, PartitionGuard};
pub use pinned::PinnedAllocator;
pub use timer::{Timer, Timing};

use crate::allocator::{Allocator, Block};
use crate::backend::Backend;
use crate::backend::cuda::Cuda;
use crate::copy::Lender;
use crate::error::{Error, Result};
use crate::report::Report;
use crate::request::{Access, Request};
use crate::stats::{Allocation, Stats};
use crate::store::{RawBlock, Store};

/// Pageable, pinned and device memory for one device. A handle is cheap to clone.
///
/// Buffers may outlive the pool. Its memory then goes back to the driver after the last of them, from
/// a thread of its own.
///
/// ```
/// use stratapool::prelude::*;
///
/// let sim = Sim::new();
/// let (stream, pool) = (sim.new_stream(), Pool::builder().device_limit(1 << 30).build(sim)?);
///
/// let mut batch = pool.pinned().zeros::<f32>(1000)?;
/// batch.write()?.fill(1.5);
/// let mut input = pool.device(&stream).zeros::<f32>(1000)?;
/// input.upload(&batch, &stream)?;
/// drop(batch); // returns at once; the memory is reused only after the upload
///
/// assert_eq!(input.to_vec()?, [1.5; 1000]);
/// assert_eq!(pool.stats().device.live_bytes, 4000);
/// # Ok::<(), Error>(())
/// ```
pub struct Pool<B = Cuda> {
    inner: Arc<Inner<B>>,
}

struct Inner<B> {
    host: HostPool,
    /// It ends before the pinned store, which has the copies of its sleeping partitions.
    device: Store,
    pinned: Store,
    backend: B,
    on_end: Option<EndHook>,
}

impl<B> Inner<B> {
    fn stores(&self) -> impl Iterator<Item = &Store> {
        let overflow = self.device.overflow();
        [&self.device].into_iter().chain(overflow).chain([&self.pinned, self.host.store()])
    }
}

impl<B: Backend> Lender for Inner<B> {
    fn device(&self) -> &Store {
        &self.device
    }

    fn pinned(&self) -> &Store {
        &self.pinned
    }
}

impl<B: Backend> Pool<B> {
    /// Pageable host memory, for what only the CPU touches.
    #[inline]
    pub fn host(&self) -> &HostPool {
        &self.inner.host
    }

    /// The backend that the pool was built on.
    pub fn backend(&self) -> &B {
        &self.inner.backend
    }

    /// What the pool holds. It first asks the driver which pending blocks have become free.
    pub fn stats(&self) -> Stats {
        let Inner { host, pinned, device, .. } = &*self.inner;
        let overflow = device.overflow().map(Store::usage).unwrap_or_default();
        Stats { pageable: host.usage(), pinned: pinned.usage(), device: device.usage(), overflow }
    }

    /// The live allocation that holds `address`, in its requested bytes or its padding.
    ///
    /// For CPU scratch that is the worker's whole chunk, with no requested bytes of its own. The
    /// amortised time is logarithmic in the number of blocks, for each stream and thread that has some.
    pub fn locate(&self, address: u64) -> Option<Allocation> {
        let Inner { host, pinned, device, .. } = &*self.inner;
        let mut stores = [device, pinned].into_iter().chain(device.overflow());
        stores.find_map(|store| store.locate(address)).or_else(|| host.locate(address))
    }

    /// Returns every idle page to the driver or the system, and says how many bytes that was.
    ///
    /// Work that can still touch freed memory gets 50 ms to finish, and what it holds after that
    /// stays. To get everything back, synchronise first. What
    /// [`reserve_huge`](PinnedAllocator::reserve_huge) pinned stays too.
    ///
    /// # Errors
    ///
    /// The driver's first failure. The rest is trimmed all the same.
    pub fn trim(&self) -> Result<usize> {
        let Inner { host, pinned, device, .. } = &*self.inner;
        let overflow = device.overflow().map_or(Ok(0), |store| store.trim_to(0));
        [device.trim_to(0), overflow, pinned.trim_to(0), host.trim()].into_iter().sum()
    }

    /// Changes the [limit on device memory](Builder::device_limit), and gives back what exceeds it.
    /// `usize::MAX` means none.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] if the pages of live blocks, or of work that has not finished within a second
    /// or the time to [wait at a limit](Builder::wait_at_limit), exceed `bytes`. The old limit then stays.
    pub fn set_device_limit(&self, bytes: usize) -> Result<()> {
        self.inner.device.set_limit(bytes)
    }

    /// The same for [pinned memory](Builder::pinned_limit).
    ///
    /// # Errors
    ///
    /// As for [`set_device_limit`](Self::set_device_limit).
    pub fn set_pinned_limit(&self, bytes: usize) -> Result<()> {
        self.inner.pinned.set_limit(bytes)
    }

    /// Sets the peaks of live and reserved bytes to what they are now, in every partition too.
    pub fn reset_peaks(&self) {
        self.inner.stores().for_each(Store::reset_peaks);
    }

    /// Lets the kernels of `peer`'s device use this pool's device memory, old and new.
    ///
    /// # Errors
    ///
    /// If the devices cannot be peers, or the driver fails.
    pub fn allow_peer(&self, peer: &B) -> Result<()> {
        self.inner.device.shared().fork_epoch.check()?;
        self.inner.device.heap().backing().add_peer(peer.driver())
    }

    pub(crate) fn device_store(&self) -> &Store {
        &self.inner.device
    }

    pub(crate) fn pinned_store(&self) -> &Store {
        &self.inner.pinned
    }

    #[inline(always)]
    pub(crate) fn allocate_raw(&self, request: &Request) -> Result<RawBlock> {
        let Inner { host, pinned, device, .. } = &*self.inner;
        match request.access {
            Access::Gpu(stream) => device.allocate_on_stream(stream.0, request),
            Access::Cpu => host.store().allocate_on_thread(request),
            Access::Transfer if request.or_pageable => {
                self.allocate_pinned_or_pageable(*request).map(RawBlock::unspill)
            }
            Access::Transfer => pinned.allocate_on_thread(request),
        }
    }

    #[inline(never)]
    fn allocate_pinned_or_pageable(&self, request: Request) -> Result<RawBlock> {
        match self.inner.pinned.allocate_on_thread(&request) {
            Err(Error::OutOfMemory(_) | Error::Driver { .. }) => self
                .host()
                .store()
                .allocate_on_thread(&Request { write_combined: false, ..request }),
            outcome => outcome,
        }
    }
}

impl<B: Backend> Allocator<'static> for Pool<B> {
    #[inline(always)]
    fn allocate(&self, request: Request<'_>) -> Result<Block<'static>> {
        self.allocate_raw(&request).map(Block::owning)
    }
}

impl<B> Clone for Pool<B> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone() }
    }
}

impl<B: fmt::Debug> fmt::Debug for Pool<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("backend", &self.inner.backend).finish_non_exhaustive()
    }
}

/// What [`Builder::on_end`] was given.
#[derive(Clone)]
struct EndHook(Arc<dyn Fn(&Report) + Send + Sync>);

impl fmt::Debug for EndHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EndHook").finish_non_exhaustive()
    }
}
