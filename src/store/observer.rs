//! How the debugging modes see a store's blocks come and go.
#![forbid(unsafe_code)]

use std::any::Any;
use std::ops::Range;

use crate::backend::RawStream;
use crate::cache::{Cache, FreedBlock};
use crate::order::Need;
use crate::stats::{Allocation, Share};

/// A live block, or a chunk of CPU scratch, which has no requested bytes of its own.
#[derive(Clone)]
pub(crate) struct LiveBlock {
    pub allocation: Allocation,
    /// Its home.
    pub stream: Option<RawStream>,
    /// Whether it is pinned, and a stream has used it.
    pub transferred: bool,
}

/// Where an observer wants blocks to be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Placement {
    Usual,
    /// With at least this many bytes of padding on either side.
    Guarded(usize),
    /// In a segment of just the requested size.
    OwnSegment,
}

/// What an observer has queued on a new block.
pub(crate) enum OwnWork {
    Nothing,
    /// It ends with this stamp.
    Until(u64),
    /// Nothing will show when it ends.
    Unfenced,
}

/// In whose order a block is freed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FreedOn {
    /// That of its home stream, if it has one.
    Home,
    /// That of another stream, so its home may be gone.
    OtherStream,
}

/// A store that has one sends every request and every free down a slow path. No lock is held during
/// these calls unless that is said, and the cache cannot be retired meanwhile.
pub(crate) trait Observer: Any + Send + Sync {
    fn placement(&self) -> Placement;
    /// `trim` returns the store's idle memory to the driver, without waiting for work.
    fn on_open(&self, trim: Box<dyn Fn() + Send + Sync>);
    fn on_request(&self, cache: &Cache);
    /// The block has `front` bytes of guard before it.
    fn on_allocate(&self, cache: &Cache, block: LiveBlock, front: usize) -> OwnWork;
    /// A live block has another size or residency now. If it is empty, it is as good as freed.
    fn on_changed(&self, block: LiveBlock);
    fn on_out_of_memory(&self, wanted: &LiveBlock);
    /// A stream or the CPU is about to use the block at `address`.
    fn on_use(&self, address: u64);
    /// The observer gives the block to its cache, now or later.
    fn on_free(&self, cache: &Cache, address: u64, block: FreedBlock, on: FreedOn);
    /// The memory that the observer withholds is wanted. The heap's backing is held.
    fn on_reclaim(&self, cache: &Cache, need: Need);
    /// After the trim at the store's end.
    fn on_close(&self, leaks: &[Share]);
    /// The address that the program has of the block in `extent`.
    fn address_in(&self, extent: Range<u64>) -> Option<u64>;
}
