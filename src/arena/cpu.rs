//! Scratch for workers that never touch a GPU. It has no backend, so it cannot pin anything.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Zeroable;

use super::{Brand, OnExit};
use crate::allocator::{Allocator, Block, Origin};
use crate::backend::Backend;
use crate::buffer::Values;
use crate::bump::{Arena, Bumper, Mark};
use crate::error::{Error, Result};
use crate::pool::{HostPool, Pool};
use crate::process::ForkEpoch;
use crate::request::{Access, Request};
use crate::store::WorkerName;

/// One CPU worker's scratch arena, of pageable memory. It is `Send`, but not `Sync`.
///
/// It holds nothing until it is first used, and then settles at one chunk of its high-water mark, up to
/// 4 MiB. A scope that needs more gives that back when it ends.
///
/// ```
/// use stratapool::prelude::*;
///
/// let mut worker = HostPool::new().worker("cpu-3");
/// let sum = worker.scope(|scratch| {
///     let squares: &mut [u64] = scratch.zeros(100)?;
///     squares.iter_mut().zip(1..).for_each(|(square, n)| *square = n * n);
///     Ok::<u64, Error>(squares.iter().sum())
/// })?;
/// assert_eq!(sum, 338_350);
/// # Ok::<(), Error>(())
/// ```
///
/// Nothing leaves its scope:
///
/// ```compile_fail
/// let mut worker = stratapool::HostPool::new().worker("cpu");
/// let escaped = worker.scope(|scratch| scratch.zeros::<u8>(1).unwrap());
/// ```
pub struct CpuWorker {
    name: Arc<str>,
    active: Option<Active>,
    pool: HostPool,
    not_sync: PhantomData<Cell<()>>,
}

/// What a worker has from its first scope on.
struct Active {
    arena: Arc<Arena>,
    /// The arena's place among the pool's, unless the pool was inherited through a fork.
    place: Option<usize>,
    name: WorkerName,
    pool: HostPool,
    /// The pool's, some pointers nearer.
    fork_epoch: ForkEpoch,
}

impl HostPool {
    /// A scratch arena for one CPU worker. It holds nothing until it is first used.
    #[must_use]
    pub fn worker(&self, name: impl Into<Arc<str>>) -> CpuWorker {
        CpuWorker { name: name.into(), active: None, pool: self.clone(), not_sync: PhantomData }
    }
}

impl<B: Backend> Pool<B> {
    /// A scratch arena of pageable memory. It holds nothing until it is first used.
    #[must_use]
    pub fn cpu_worker(&self, name: impl Into<Arc<str>>) -> CpuWorker {
        self.host().worker(name)
    }
}

impl CpuWorker {
    /// The name that the worker was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs `task` with scratch that is all freed when it returns or panics.
    #[inline]
    pub fn scope<R>(&mut self, task: impl for<'s> FnOnce(&mut CpuScope<'s>) -> R) -> R {
        let Self { name, active, pool, .. } = self;
        let active = match active {
            Some(active) if !active.fork_epoch.is_inherited() => active,
            _ => Active::start(active, pool, name),
        };
        let _in_use = active.arena.in_use.lock();
        let (bumper, owner) = (Bumper::new(&active.arena), &*active);
        CpuScope { bumper, owner, brand: PhantomData }.run(None, task)
    }
}

impl Active {
    #[cold]
    fn start<'a>(slot: &'a mut Option<Self>, pool: &HostPool, name: &Arc<str>) -> &'a mut Self {
        // After a fork, a thread that was left behind may hold the old arena's locks.
        std::mem::forget(slot.take_if(|active| active.place.is_some()));
        slot.get_or_insert_with(|| {
            let shared = pool.store().shared();
            let arena = Arc::new(Arena::new(name.clone(), shared.totals.clone()));
            let place =
                (!shared.fork_epoch.is_inherited()).then(|| pool.arenas().add(arena.clone()));
            let name = shared.worker_names.add(name, shared.fork_epoch);
            Self { arena, place, name, pool: pool.clone(), fork_epoch: shared.fork_epoch }
        })
    }

    #[cold]
    fn place_array<T>(&self, len: usize) -> Result<usize> {
        self.place(Request::array::<T>(len, Access::Cpu)?)
    }

    fn place(&self, request: Request) -> Result<usize> {
        let request = Request { worker: self.name.number, ..request };
        self.arena.bump_slowly(self.pool.store(), self.pool.default_tag(), &request)
    }
}

impl Drop for CpuWorker {
    fn drop(&mut self) {
        if let Some(Active { place: Some(place), .. }) = self.active
            && !self.pool.store().shared().fork_epoch.is_inherited()
        {
            self.pool.arenas().remove(place);
        }
    }
}

impl fmt::Debug for CpuWorker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuWorker").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Hands out pageable scratch that lasts for `'s`, from [`CpuWorker::scope`].
///
/// Up to 64 blocks of 64 KiB or more each start at a different offset within a 4 KiB page, as far as
/// their alignment allows, because loops over blocks that share one can be much slower.
pub struct CpuScope<'s> {
    bumper: Bumper<'s>,
    owner: &'s Active,
    brand: Brand<'s>,
}

impl<'s> CpuScope<'s> {
    /// `len` zeroed values.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    #[inline]
    pub fn zeros<T: Copy + Zeroable>(&self, len: usize) -> Result<&'s mut [T]> {
        let values = self.values(len)?;
        // SAFETY: the memory is the caller's alone until the scope ends, and zero is valid for `T`.
        unsafe {
            values.zero();
            Ok(&mut *values.as_ptr())
        }
    }

    /// A copy of `values`.
    ///
    /// # Errors
    ///
    /// As for [`Allocator::allocate`].
    #[inline]
    pub fn copy_of<T: Copy>(&self, values: &[T]) -> Result<&'s mut [T]> {
        let copy = self.values(values.len())?;
        // SAFETY: the memory is the caller's alone until the scope ends, and the lengths are equal.
        unsafe {
            copy.copy_from(values);
            Ok(&mut *copy.as_ptr())
        }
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
    #[inline]
    pub unsafe fn uninit<T: Copy>(&self, len: usize) -> Result<&'s mut [T]> {
        // SAFETY: the memory is the caller's alone until the scope ends.
        Ok(unsafe { &mut *self.values(len)?.as_ptr() })
    }

    /// Runs `task` in an inner scope, whose scratch is freed first. This scope's slices stay usable,
    /// but it cannot allocate meanwhile.
    ///
    /// ```compile_fail
    /// stratapool::HostPool::new().worker("cpu").scope(|outer| {
    ///     outer.scope(|_inner| outer.zeros::<u8>(1).is_ok());
    /// });
    /// ```
    #[inline]
    pub fn scope<R>(&mut self, task: impl for<'t> FnOnce(&mut CpuScope<'t>) -> R) -> R {
        CpuScope { bumper: self.bumper.clone(), owner: self.owner, brand: PhantomData }
            .run(Some(&self.bumper.arena.mark()), task)
    }

    #[inline(always)]
    fn run<R>(mut self, mark: Option<&Mark>, task: impl FnOnce(&mut Self) -> R) -> R {
        let arena = self.bumper.arena;
        // Only for a panic, since the compiler would not inline the fast rewind into a destructor.
        let unwinding = OnExit(move || arena.rewind_slowly(mark));
        let result = task(&mut self);
        std::mem::forget(unwinding);
        arena.rewind(mark);
        result
    }

    #[inline(always)]
    fn values<T>(&self, len: usize) -> Result<Values<T>> {
        let address = match self.bumper.bump(len, size_of::<T>(), align_of::<T>()) {
            Some(address) => address,
            None => self.detour(|owner| owner.place_array::<T>(len))?,
        };
        Ok(Values::new(address, len))
    }

    #[inline(always)]
    fn detour(&self, place: impl FnOnce(&Active) -> Result<usize>) -> Result<usize> {
        let address = place(self.owner)?;
        self.bumper.reload();
        Ok(address)
    }
}

impl<'s> Allocator<'s> for CpuScope<'s> {
    #[inline]
    fn allocate(&self, request: Request<'_>) -> Result<Block<'s>> {
        if !matches!(request.access, Access::Cpu) {
            return Err(Error::Unsupported("a CPU worker's scope serves only Access::Cpu"));
        }
        request.validate()?;
        let Request { size: len, align, tag, .. } = request.or_tag(self.owner.pool.default_tag());
        let arena = self.bumper.arena;
        let before = arena.used();
        let address = match len {
            0 => align,
            _ => (self.bumper.bump(len, 1, align))
                .map_or_else(|| self.detour(|owner| owner.place(request)), Ok)?,
        };
        let padding = (arena.used() - before).saturating_sub(len);
        Ok(Block(Origin::Bumped { address, len, padding, tag, worker: &arena.worker }))
    }
}

impl fmt::Debug for CpuScope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuScope")
            .field("worker", &self.bumper.arena.worker)
            .finish_non_exhaustive()
    }
}
