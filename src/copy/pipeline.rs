//! Large copies between pageable memory and a device, pipelined through a ring of pinned slots.
//!
//! The driver stages such a copy on one thread, whose `memcpy` is several times slower than the bus.
//! Here each piece takes two legs, one over the bus and one by a helper thread, and many pieces are
//! under way at once. Only the calling thread calls the driver, since no other can name its
//! per-thread stream.

use super::staging::Staging;
use super::threads::{CopyThreads, HostCopy, Team};
use crate::backend::{Driver, Fence, RawStream, Rows, Shape};
use crate::error::Result;

/// Below this the driver's own copy is about as fast. From about 3 MiB on the driver's waits for the stream
/// too, so staging makes no call block that did not.
pub(crate) const WORTH_STAGING: usize = 4 << 20;
/// The least and the most that a slot holds.
const PIECE: (usize, usize) = (256 << 10, 2 << 20);
/// A helper is worth waking for this much.
const SHARE: usize = 1 << 20;
/// A download of this much would not stay in the CPU's caches.
const UNCACHEABLE: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Upload,
    Download,
}

/// A copy between pageable memory and a device, either of which may be pitched.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub direction: Direction,
    pub host: Rows,
    pub device: Rows,
    pub shape: Shape,
}

/// Makes the copy and waits for it. Returns false, having done nothing, if it is better left to the
/// driver or there is no staging to spare.
///
/// # Safety
///
/// The source may be read and the destination written, by the stream on the device's side and by any
/// thread on the host's, until this returns.
pub(super) unsafe fn copy(
    staging: &Staging,
    driver: &dyn Driver,
    stream: RawStream,
    route: Route,
) -> Result<bool> {
    let bytes = route.shape.bytes();
    if bytes < WORTH_STAGING || cfg!(loom) {
        return Ok(false);
    }
    let helpers = (bytes / SHARE).min(CopyThreads::most());
    let slots = (2 * helpers).max(4);
    let piece = (bytes / (2 * slots)).next_power_of_two().clamp(PIECE.0, PIECE.1);
    let Some(loan) = staging.borrow(slots * piece, slots * PIECE.0) else { return Ok(false) };
    let fences = (0..slots).map(|_| driver.event(stream.context, false)).collect::<Result<_>>()?;
    let (start, piece) = (loan.block.address(), loan.block.len() / slots);
    let ring = Ring { driver, stream, start, fences, tiles: Tiles::new(route.shape, piece), route };

    let unfenced = loan.block.unfenced();
    // SAFETY: the caller vouches for both ends, and the ring's memory is on loan to this call. The
    // team's drop waits for the helpers, and unless the bus is waited for, the loan is never reused.
    let outcome = unsafe { ring.run(staging.threads.gather(helpers)) };
    if outcome.is_ok() || driver.synchronize(stream).is_ok() {
        unfenced.resolve();
    }
    outcome.map(|()| true)
}

/// A shape cut into pieces that fit a slot: runs of whole rows, or parts of one that is too long.
struct Tiles {
    whole: Shape,
    tile: Shape,
    per_row: usize,
    slot: usize,
}

impl Tiles {
    fn new(whole: Shape, slot: usize) -> Self {
        let tile = Shape { width: whole.width.min(slot), height: (slot / whole.width).max(1) };
        Self { whole, tile, per_row: whole.width.div_ceil(tile.width), slot }
    }

    fn len(&self) -> usize {
        self.per_row * self.whole.height.div_ceil(self.tile.height)
    }

    /// A piece's corner and shape.
    fn get(&self, index: usize) -> (usize, usize, Shape) {
        let Self { whole, tile, per_row, .. } = *self;
        let (x, y) = (index % per_row * tile.width, index / per_row * tile.height);
        let (width, height) = (tile.width.min(whole.width - x), tile.height.min(whole.height - y));
        (x, y, Shape { width, height })
    }
}

/// Piece `i` passes through slot `i % slots`, whose fence follows its latest leg over the bus.
struct Ring<'a> {
    driver: &'a dyn Driver,
    stream: RawStream,
    start: usize,
    fences: Vec<Fence>,
    tiles: Tiles,
    route: Route,
}

impl Ring<'_> {
    /// Each step frees a slot and starts a piece in it, then moves an earlier piece on to its second
    /// leg. Three slots in four are with the helpers, which are the slower.
    ///
    /// # Safety
    ///
    /// As for [`copy`].
    unsafe fn run(&self, mut team: Team) -> Result<()> {
        let (pieces, slots) = (self.tiles.len(), self.fences.len());
        let is_upload = self.route.direction == Direction::Upload;
        let lag = if is_upload { slots - slots / 4 } else { slots / 4 };
        for step in 0..pieces + slots {
            let behind = |steps| step.checked_sub(steps).filter(|&piece| piece < pieces);
            if let Some(piece) = behind(slots) {
                self.finish(&mut team, piece, is_upload)?;
            }
            if let Some(piece) = behind(0) {
                // SAFETY: the caller vouches for both ends, and the slot has just been freed.
                unsafe { self.begin(&mut team, piece, !is_upload) }?;
            }
            if let Some(piece) = behind(lag) {
                self.finish(&mut team, piece, !is_upload)?;
                // SAFETY: as above, and the first leg has filled the slot.
                unsafe { self.begin(&mut team, piece, is_upload) }?;
            }
        }
        Ok(())
    }

    /// Starts one leg of a piece.
    ///
    /// # Safety
    ///
    /// As for [`copy`], and no other leg is using the piece's slot.
    unsafe fn begin(&self, team: &mut Team, piece: usize, on_bus: bool) -> Result<()> {
        let ((x, y, shape), place) = (self.tiles.get(piece), piece % self.fences.len());
        let slot = Rows { address: self.start + place * self.tiles.slot, pitch: shape.width };
        let end = if on_bus { self.route.device } else { self.route.host }.at(x, y);
        let is_second = on_bus == (self.route.direction == Direction::Upload);
        let (to, from) = if is_second { (end, slot) } else { (slot, end) };
        if on_bus {
            // SAFETY: the caller vouches for the device's rows and the slot.
            unsafe { self.driver.copy_rows(self.stream, to, from, shape) }?;
            return self.fences[place].record(self.stream);
        }
        let bypasses_caches = is_second && self.route.shape.bytes() >= UNCACHEABLE;
        // SAFETY: the caller vouches for the host's rows and the slot.
        unsafe { team.begin(piece, HostCopy { to, from, shape, bypasses_caches }) };
        Ok(())
    }

    fn finish(&self, team: &mut Team, piece: usize, on_bus: bool) -> Result<()> {
        if on_bus {
            return self.fences[piece % self.fences.len()].wait();
        }
        team.finish(piece);
        Ok(())
    }
}
