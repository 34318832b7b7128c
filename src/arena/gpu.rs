//! Scratch for a worker that drives one stream.
//!
//! Each piece is a block of the pool, which the scope owns and frees when it ends. A bump pointer would
//! save a few tens of nanoseconds beside launches that take thousands. Blocks give each piece its own
//! fences and tag, and leave an idle worker holding nothing that others could use.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Brand, OnExit};
use crate::allocator::{Allocator, Block, Held, Origin};
use crate::backend::Backend;
use crate::backend::cuda::Cuda;
use crate::error::Result;
use crate::pool::{DeviceAllocator, PinnedAllocator, Pool};
use crate::request::Request;
use crate::store::{RawBlock, WorkerName};

/// One GPU worker's scratch arena, of device memory and pinned staging. It is `Send`, but not `Sync`.
///
/// A scope's end waits for nothing. Its device scratch is reused in stream order, and its staging once
/// the transfers have finished, while other memory serves.
///
/// ```
/// use stratapool::prelude::*;
///
/// let sim = Sim::new();
/// let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim)?);
/// let mut worker = pool.gpu_worker("gpu-0", &stream);
/// let mut result = pool.device(&stream).zeros::<f32>(3)?;
/// worker.scope(|scratch| {
///     let staged = scratch.staging().copy_of(&[1.0, 2.0, 3.0])?;
///     let mut input = scratch.device().zeros(3)?;
///     input.upload(&staged, &stream)?;
///     result.copy_from(&input, &stream)
/// })?;
/// assert_eq!(result.to_vec()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// Nothing leaves its scope:
///
/// ```compile_fail
/// # use stratapool::prelude::*;
/// # let sim = Sim::new();
/// # let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim).unwrap());
/// let escaped = pool.gpu_worker("gpu", &stream).scope(|s| s.device().zeros::<u8>(1).unwrap());
/// ```
pub struct GpuWorker<B: Backend = Cuda> {
    name: Arc<str>,
    stream: Arc<B::Stream>,
    blocks: BlockStack,
    /// From the first scope on.
    listed: Option<WorkerName>,
    pool: Pool<B>,
}

impl<B: Backend> Pool<B> {
    /// A scratch arena of device memory on `stream`, and of pinned staging.
    #[must_use]
    pub fn gpu_worker(&self, name: impl Into<Arc<str>>, stream: &Arc<B::Stream>) -> GpuWorker<B> {
        let (name, stream, pool) = (name.into(), stream.clone(), self.clone());
        GpuWorker { name, stream, blocks: BlockStack::default(), listed: None, pool }
    }
}

impl<B: Backend> GpuWorker<B> {
    /// The name that the worker was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The home stream of the worker's device scratch.
    pub fn stream(&self) -> &Arc<B::Stream> {
        &self.stream
    }

    /// Runs `task` with scratch that is all freed when it returns or panics.
    pub fn scope<R>(&mut self, task: impl for<'s> FnOnce(&mut GpuScope<'s, B>) -> R) -> R {
        let shared = self.pool.host().store().shared();
        self.listed.get_or_insert_with(|| shared.worker_names.add(&self.name, shared.fork_epoch));
        self.run(task)
    }

    fn run<R>(&self, task: impl for<'s> FnOnce(&mut GpuScope<'s, B>) -> R) -> R {
        let mark = self.blocks.len.get();
        // SAFETY: `task` must work for every `'s`, so nothing that borrows its blocks outlives it.
        let _rewind = OnExit(|| unsafe { self.blocks.truncate(mark) });
        task(&mut GpuScope { worker: self, brand: PhantomData })
    }
}

impl<B: Backend> fmt::Debug for GpuWorker<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuWorker").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Hands out scratch that lasts for `'s`, from [`GpuWorker::scope`]. As an [`Allocator`] it serves
/// every [`Access`](crate::Access).
///
/// The scope owns the memory and remembers its uses, so to drop or forget a piece changes nothing.
pub struct GpuScope<'s, B: Backend = Cuda> {
    worker: &'s GpuWorker<B>,
    brand: Brand<'s>,
}

impl<'s, B: Backend> GpuScope<'s, B> {
    /// Device scratch on the worker's stream.
    pub fn device(&self) -> DeviceAllocator<'_, B, Self> {
        DeviceAllocator::new(self, self.stream())
    }

    /// Pinned scratch, for transfers.
    pub fn staging(&self) -> PinnedAllocator<'_, B, Self> {
        PinnedAllocator::new(self)
    }

    /// The worker's stream.
    pub fn stream(&self) -> &'s Arc<B::Stream> {
        &self.worker.stream
    }

    /// Runs `task` in an inner scope, whose scratch is freed first. This scope's pieces stay usable,
    /// but it cannot allocate meanwhile.
    pub fn scope<R>(&mut self, task: impl for<'t> FnOnce(&mut GpuScope<'t, B>) -> R) -> R {
        self.worker.run(task)
    }
}

impl<'s, B: Backend> Allocator<'s> for GpuScope<'s, B> {
    #[inline]
    fn allocate(&self, request: Request<'_>) -> Result<Block<'s>> {
        let worker = self.worker.listed.as_ref().map_or(0, |listed| listed.number);
        let block = self.worker.pool.allocate_raw(&Request { worker, ..request })?;
        Ok(Block(Origin::Pooled(Held::Lent(self.worker.blocks.push(block)))))
    }
}

impl<B: Backend> fmt::Debug for GpuScope<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuScope").field("worker", &self.worker.name).finish_non_exhaustive()
    }
}

/// A stack of blocks that stay where they are while it grows. The first `len` cells are filled. The
/// cells are kept for later scopes, so a warm one calls no `malloc`.
#[derive(Default)]
struct BlockStack {
    cells: RefCell<Vec<NonNull<MaybeUninit<RawBlock>>>>,
    len: Cell<usize>,
}

// SAFETY: the stack owns its cells, as it would boxes, and a `RawBlock` is `Send`.
unsafe impl Send for BlockStack {}

impl BlockStack {
    fn push(&self, block: RawBlock) -> &RawBlock {
        let (mut cells, len) = (self.cells.borrow_mut(), self.len.get());
        if len == cells.len() {
            cells.push(NonNull::from(Box::leak(Box::new_uninit())));
        }
        self.len.set(len + 1);
        // SAFETY: the cell is empty, so nothing refers to it. Only `truncate` empties it again.
        unsafe { cells[len].as_mut() }.write(block)
    }

    /// # Safety
    ///
    /// Nothing refers to the blocks from `len` on.
    unsafe fn truncate(&self, len: usize) {
        for place in (len..self.len.replace(len)).rev() {
            let mut cell = self.cells.borrow()[place];
            // SAFETY: the cell was filled, and counts as empty from now on.
            unsafe { cell.as_mut().assume_init_drop() };
        }
    }
}

impl Drop for BlockStack {
    fn drop(&mut self) {
        for cell in self.cells.get_mut() {
            // SAFETY: `push` leaked this box, and every scope has ended.
            drop(unsafe { Box::from_raw(cell.as_ptr()) });
        }
    }
}
