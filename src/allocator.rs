//! The one trait, and the block that it answers with.

use std::fmt;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::backend::{AnyStream, StreamKind, StreamToken};
use crate::copy::queue_fenced;
use crate::error::{Error, Result};
use crate::order::{Intent, Part, Tracking, Use};
use crate::request::{Access, Request};
use crate::residency::Residency;
use crate::stats::{Allocation, Owner};
use crate::store::RawBlock;

/// A source of memory whose blocks may live for `'a`: `'static` for a pool, and the scope's own
/// lifetime for scratch.
///
/// Only this crate makes blocks, so an allocator of your own wraps one of its.
///
/// ```
/// use stratapool::prelude::*;
///
/// fn workspace<'a>(from: &dyn Allocator<'a>) -> Result<Block<'a>, Error> {
///     from.allocate(Request::new(1 << 20, Access::Cpu).tag("workspace"))
/// }
///
/// let pool = HostPool::new();
/// let lasting = workspace(&pool)?;
/// pool.worker("cpu-0").scope(|scope| workspace(scope).map(drop))?;
/// assert_eq!(lasting.residency(), Residency::Pageable);
/// # Ok::<(), Error>(())
/// ```
///
/// A scope's block cannot leave it:
///
/// ```compile_fail
/// # use stratapool::prelude::*;
/// let mut worker = HostPool::new().worker("cpu-0");
/// let escaped = worker.scope(|scope| scope.allocate(Request::new(1, Access::Cpu)));
/// ```
pub trait Allocator<'a> {
    /// Allocates a block, whose contents are unspecified. An empty one reserves nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if this allocator does not serve the request's [`Access`].
    /// Otherwise [`Error::OutOfMemory`], an error that names what is wrong with the request, or the
    /// driver's own.
    fn allocate(&self, request: Request<'_>) -> Result<Block<'a>>;
}

/// So that `impl Allocator` takes a scope as its closure gets it, or a boxed `dyn Allocator`.
macro_rules! forward {
    ($($pointer:ty),*) => {$(
        impl<'a, A: Allocator<'a> + ?Sized> Allocator<'a> for $pointer {
            #[inline(always)]
            fn allocate(&self, request: Request<'_>) -> Result<Block<'a>> {
                (**self).allocate(request)
            }
        }
    )*};
}

forward!(&A, &mut A, Box<A>, Arc<A>);

/// Bytes that are yours until this drops, or for scratch until its scope ends.
///
/// The drop never waits for the GPU. Work on a device block's own stream may still be queued then.
/// For work on any other stream, and for all work on pinned memory, call
/// [`record_stream`](Self::record_stream).
///
/// ```
/// use stratapool::prelude::*;
///
/// let sim = Sim::new();
/// let (home, other) = (sim.new_stream(), sim.new_stream());
/// let pool = Pool::builder().build(sim)?;
/// let block = pool.allocate(Request::new(4096, Access::gpu(&home)))?;
///
/// let busy = other.hold()?; // stands for a kernel that is given `block.address()`
/// block.record_stream(&other)?;
/// drop(block);
/// assert_eq!(pool.stats().device.pending_bytes, 4096);
/// drop(busy);
/// other.synchronize()?;
/// assert_eq!(pool.stats().device.pending_bytes, 0);
/// # Ok::<(), Error>(())
/// ```
pub struct Block<'a>(pub(crate) Origin<'a>);

pub(crate) enum Origin<'a> {
    Pooled(Held<'a>),
    /// Some of a typed buffer's bytes.
    Part {
        block: Box<Held<'a>>,
        address: usize,
        len: usize,
    },
    /// A piece of a CPU arena's chunk.
    Bumped {
        address: usize,
        len: usize,
        padding: usize,
        tag: Option<&'static str>,
        worker: &'a Arc<str>,
    },
}

/// A block, or the use of one that a scope or a larger buffer owns.
pub(crate) enum Held<'a> {
    Owned(RawBlock),
    Lent(&'a RawBlock),
}

impl Deref for Held<'_> {
    type Target = RawBlock;

    #[inline]
    fn deref(&self) -> &RawBlock {
        match self {
            Self::Owned(block) => block,
            Self::Lent(block) => block,
        }
    }
}

impl Held<'_> {
    /// Whether nothing else can use the block while this is borrowed exclusively.
    pub(crate) fn is_sole_owner(&self) -> bool {
        matches!(self, Self::Owned(block) if block.is_sole_handle())
    }

    /// The use of the block for as long as this one could last, however long this one does.
    pub(crate) fn share(&self) -> Self {
        match self {
            Self::Owned(block) => Self::Owned(block.share()),
            Self::Lent(block) => Self::Lent(block),
        }
    }
}

impl<'a> Block<'a> {
    #[inline]
    pub(crate) fn owning(block: RawBlock) -> Self {
        Self(Origin::Pooled(Held::Owned(block)))
    }

    /// Allocates `len` values of `T` for a typed buffer.
    #[inline(always)]
    pub(crate) fn array<T>(
        from: &impl Allocator<'a>,
        access: Access,
        len: usize,
    ) -> Result<Held<'a>> {
        from.allocate(Request::array::<T>(len, access)?)?.into_held()
    }

    /// The `len` bytes of `block` from `address` on.
    pub(crate) fn part_of(block: Held<'a>, address: usize, len: usize) -> Self {
        Self(if len == block.len() {
            Origin::Pooled(block)
        } else {
            Origin::Part { block: Box::new(block), address, len }
        })
    }

    /// The block that this one lies in, its own address, and how many values of `T` it holds.
    pub(crate) fn into_values<T>(self) -> Result<(Held<'a>, usize, usize)> {
        let (address, bytes, size) = (self.address() as usize, self.len(), size_of::<T>());
        if bytes > 0 && !(bytes.is_multiple_of(size) && address.is_multiple_of(align_of::<T>())) {
            let name = std::any::type_name::<T>();
            let fault =
                format!("{bytes} bytes at {address:#x} are not whole, aligned values of {name}");
            return Err(Error::Shape(fault.into()));
        }
        let block = match self.0 {
            Origin::Part { block, .. } => *block,
            _ => self.into_held()?,
        };
        Ok((block, address, bytes.checked_div(size).unwrap_or(0)))
    }

    /// Every new typed buffer starts here.
    #[inline(always)]
    pub(crate) fn into_held(self) -> Result<Held<'a>> {
        match self.0 {
            Origin::Pooled(held) => Ok(held),
            Origin::Part { .. } => Err(Error::Unsupported("the block is only a part of one")),
            Origin::Bumped { .. } => Err(Error::Unsupported("CPU scratch is handed out as slices")),
        }
    }

    /// The block's first address, in the space that the CPU and the GPUs share.
    #[inline]
    pub fn address(&self) -> u64 {
        match &self.0 {
            Origin::Pooled(block) => block.address() as u64,
            Origin::Part { address, .. } | Origin::Bumped { address, .. } => *address as u64,
        }
    }

    /// A pointer for the CPU, unless the block is on a device.
    #[inline]
    pub fn host_ptr(&self) -> Option<NonNull<u8>> {
        NonNull::new(std::ptr::with_exposed_provenance_mut(self.address() as usize))
            .filter(|_| self.residency().is_for_cpu())
    }

    /// The size that was asked for.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Origin::Pooled(block) => block.len(),
            Origin::Part { len, .. } | Origin::Bumped { len, .. } => *len,
        }
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the block lives.
    #[inline]
    pub fn residency(&self) -> Residency {
        match &self.0 {
            Origin::Pooled(block) => block.residency(),
            Origin::Part { block, .. } => block.residency(),
            Origin::Bumped { .. } => Residency::Pageable,
        }
    }

    /// The block's owner, tag and sizes.
    pub fn allocation(&self) -> Allocation {
        match self.0 {
            Origin::Pooled(ref block) => block.describe(),
            Origin::Part { ref block, .. } => block.describe(),
            Origin::Bumped { address, len, padding, tag, worker } => Allocation {
                address: address as u64,
                requested_bytes: len,
                reserved_bytes: len + padding,
                residency: Residency::Pageable,
                owner: Owner::Worker(worker.clone()),
                tag,
            },
        }
    }

    /// Keeps the block from reuse until the work that `stream` has queued when it is freed has run,
    /// or until the graph that `stream` is capturing is gone. It orders nothing.
    ///
    /// The pool cannot reach a borrowed stream later, so for one of those call this after queuing
    /// the work. It does nothing for pageable memory.
    ///
    /// # Errors
    ///
    /// If the stream is another backend's. Also if the driver fails, and the block is then never reused.
    pub fn record_stream<'s>(&self, stream: impl Into<StreamToken<'s>>) -> Result<()> {
        match &self.0 {
            Origin::Pooled(block) => record_stream(block, stream.into().0),
            Origin::Part { block, .. } => record_stream(block, stream.into().0),
            Origin::Bumped { .. } => Ok(()),
        }
    }

    /// Frees the block in the order of `stream` instead of its home's, as `cuMemFreeAsync` does. Any
    /// work on it at home must be over, or ordered before this point of `stream`.
    ///
    /// A drop records an event on a borrowed home. This does not, so that stream may be gone.
    ///
    /// # Errors
    ///
    /// As for [`record_stream`](Self::record_stream). The block is then never reused.
    pub fn free_on<'s>(self, stream: impl Into<StreamToken<'s>>) -> Result<()> {
        let recorded = self.record_stream(stream);
        if let Origin::Pooled(block) = &self.0
            && block.is_sole_owner()
        {
            block.leave_home();
            if recorded.is_err() {
                block.lose_track();
            }
        }
        recorded
    }
}

pub(crate) fn record_stream(block: &RawBlock, stream: &dyn AnyStream) -> Result<()> {
    let Some(driver) = &block.shared().driver else { return Ok(()) };
    let raw = driver.identify(stream.stream())?;
    let recorded = match stream.kind() {
        StreamKind::Borrowed => {
            queue_fenced(&**driver, raw, [Some((block, Intent::Unordered, Part::WHOLE))], || Ok(()))
        }
        _ => block.begin(Use::unordered(raw, Tracking::Lazy(stream))).map(drop),
    };
    recorded.inspect_err(|_| block.lose_track())
}

impl fmt::Debug for Block<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("address", &format_args!("{:#x}", self.address()))
            .field("len", &self.len())
            .field("residency", &self.residency())
            .finish()
    }
}
