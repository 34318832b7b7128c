//! The pool of pageable memory. It has no backend, so it cannot pin anything or call a driver.

use std::fmt;
use std::sync::Arc;

use bytemuck::Zeroable;

use super::modes::Choices;
use crate::allocator::{Allocator, Block};
use crate::backend::system::System;
use crate::buffer::HostBuffer;
use crate::bump::Arenas;
use crate::debug::Modes;
use crate::error::{Error, Result};
use crate::heap::{Heap, HeapMode, HeapSettings};
use crate::range::Extent;
use crate::request::{Access, Request};
use crate::residency::Residency;
use crate::stats::{Allocation, Usage};
use crate::store::{Settings, Shared, Store};
use crate::tag::intern;

/// A caching pool of ordinary host memory, for what only the CPU touches. It needs no driver.
///
/// A handle is cheap to clone. [`Pool::host`](crate::Pool::host) is the one inside a full pool.
///
/// ```
/// use stratapool::prelude::*;
///
/// let pool = HostPool::new();
/// let mut counts = pool.tag("histogram").zeros::<u32>(256)?;
/// counts[7] += 1;
/// assert_eq!(pool.usage().live_bytes, 1024);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct HostPool {
    inner: Arc<Inner>,
    tag: Option<&'static str>,
    align: usize,
}

struct Inner {
    arenas: Arenas,
    store: Store,
}

impl HostPool {
    /// An empty pool. It reads the variables that [record](crate::Builder::trace) and
    /// [check](crate::Builder::checked) a pool, and warns of a value that it cannot use.
    pub fn new() -> Self {
        Self::with_modes(&Choices::from_env_or_none())
    }

    pub(super) fn with_modes(modes: &Modes) -> Self {
        let observer = modes.observer(Residency::Pageable, None).expect("only a driver can fail");
        let settings = HeapSettings { mode: HeapMode::Auto, limit: None, is_device: false };
        let heap = Heap::new(Box::new(System::new()), settings);
        let shared = Shared::new(Residency::Pageable, None, Arc::default(), observer);
        let store = Store::new(shared, heap, Settings::default());
        Self { inner: Arc::new(Inner { arenas: Arenas::default(), store }), tag: None, align: 1 }
    }

    /// A handle to the same pool that gives its allocations, and its workers', this [tag](Request::tag).
    #[must_use]
    pub fn tag(&self, tag: &str) -> Self {
        Self { tag: Some(intern(tag)), ..self.clone() }
    }

    /// A handle to the same pool that starts its own allocations, but not its workers', on a multiple of
    /// `align` bytes: a power of two, up to 2 MiB.
    #[must_use]
    pub fn align(&self, align: usize) -> Self {
        Self { align, ..self.clone() }
    }

    /// `len` zeroed values.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    #[inline]
    pub fn zeros<T: Copy + Zeroable>(&self, len: usize) -> Result<HostBuffer<T>> {
        // SAFETY: the values are zeroed before anyone sees them, and zero is valid for `T`.
        unsafe { self.uninit(len).inspect(|buffer| buffer.values().zero()) }
    }

    /// A copy of `values`.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    #[inline]
    pub fn copy_of<T: Copy>(&self, values: &[T]) -> Result<HostBuffer<T>> {
        // SAFETY: the values are written before anyone sees them, and the lengths are equal.
        unsafe { self.uninit(values.len()).inspect(|buffer| buffer.values().copy_from(values)) }
    }

    /// `len` values with whatever bytes the memory held last.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    ///
    /// # Safety
    ///
    /// Each value must be written before it is read.
    #[inline(always)]
    pub unsafe fn uninit<T: Copy>(&self, len: usize) -> Result<HostBuffer<T>> {
        Ok(HostBuffer::new(Block::array::<T>(self, Access::Cpu, len)?, len))
    }

    /// Makes sure that `bytes` are cached in one piece, with their page faults taken.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        self.store().reserve(None, &Request::new(bytes, Access::Cpu), prefault)
    }

    /// What the pool holds, its workers' scratch included.
    pub fn usage(&self) -> Usage {
        let mut usage = self.store().usage();
        if !self.store().shared().fork_epoch.is_inherited() {
            self.inner.arenas.tally(&mut usage);
        }
        usage
    }

    /// The live allocation that holds `address`: see [`Pool::locate`](crate::Pool::locate).
    pub fn locate(&self, address: u64) -> Option<Allocation> {
        self.store().locate(address)
    }

    /// Returns cached memory to the system, that of idle workers included, and says how much.
    ///
    /// # Errors
    ///
    /// [`Error::Forked`].
    pub fn trim(&self) -> Result<usize> {
        self.store().shared().fork_epoch.check()?;
        self.inner.arenas.empty_the_idle();
        self.store().trim_to(0)
    }

    #[inline]
    pub(crate) fn store(&self) -> &Store {
        &self.inner.store
    }

    pub(crate) fn arenas(&self) -> &Arenas {
        &self.inner.arenas
    }

    pub(crate) fn default_tag(&self) -> Option<&'static str> {
        self.tag
    }
}

impl Allocator<'static> for HostPool {
    #[inline(always)]
    fn allocate(&self, request: Request<'_>) -> Result<Block<'static>> {
        match request.access {
            Access::Cpu => self
                .store()
                .allocate_on_thread(&request.or_tag(self.tag).or_align(self.align))
                .map(Block::owning),
            _ => Err(Error::Unsupported("a host pool serves only Access::Cpu")),
        }
    }
}

impl Default for HostPool {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for HostPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostPool").field("tag", &self.tag).finish_non_exhaustive()
    }
}

/// Takes the CPU's first-touch faults on host memory that the caller holds.
pub(super) fn prefault(extent: Extent) {
    for address in (extent.start..extent.end()).step_by(4096) {
        // SAFETY: the memory is mapped, and nobody else has it.
        unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write_volatile(0) };
    }
}
