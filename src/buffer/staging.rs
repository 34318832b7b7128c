//! Large copies between pageable memory and a device, pipelined through a ring of pinned slots.
//!
//! The driver stages such a copy on one thread, whose `memcpy` is several times slower than the bus.
//! Here each piece takes two legs, one over the bus and one by a helper thread, and many pieces are
//! under way at once. Only the calling thread calls the driver, since no other can name its
//! per-thread stream.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Scope};

use crate::backend::{Driver, Fence, RawStream, Rows, Shape};
use crate::error::Result;
use crate::store::Staging;
use crate::sync::unmodelled::OnceLock;

/// Below this the driver's own copy is the faster.
const WORTHWHILE: usize = 4 << 20;
/// The least and the most that a slot holds.
const PIECE: (usize, usize) = (256 << 10, 2 << 20);
const MAX_HELPERS: usize = 8;
/// A helper is worth starting for this much.
const SHARE: usize = 1 << 20;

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

/// One leg of one piece.
#[derive(Clone, Copy)]
struct Leg {
    to: Rows,
    from: Rows,
    shape: Shape,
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
    if bytes < WORTHWHILE || cfg!(loom) {
        return Ok(false);
    }
    let helpers = (bytes / SHARE).min(spare_cores());
    let slots = (2 * helpers).max(4);
    let piece = (bytes / (2 * slots)).next_power_of_two().clamp(PIECE.0, PIECE.1);
    let Some(loan) = staging.borrow(slots * piece, slots * PIECE.0) else { return Ok(false) };
    let fences = (0..slots).map(|_| driver.event(stream.context, false)).collect::<Result<_>>()?;
    let (start, piece) = (loan.block.address(), loan.block.len() / slots);
    let ring = Ring { driver, stream, start, fences, tiles: Tiles::new(route.shape, piece), route };

    // SAFETY: the caller vouches for both ends, and the ring's memory is on loan to this call. The
    // scope joins the helpers, and the bus is waited for on every path.
    let outcome = thread::scope(|scope| unsafe { ring.run(&Crew::start(scope, helpers)) });
    let last = &ring.fences[0];
    if outcome.is_err() && last.record(stream).and_then(|()| last.wait()).is_err() {
        loan.block.lose_track();
    }
    outcome.map(|()| true)
}

/// The calling thread spins while it waits for the bus, so it needs a core to itself.
fn spare_cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    let cores = *CORES.get_or_init(|| thread::available_parallelism().map_or(1, usize::from));
    (cores - 1).min(MAX_HELPERS)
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
    unsafe fn run(&self, crew: &Crew) -> Result<()> {
        let (pieces, slots) = (self.tiles.len(), self.fences.len());
        let is_upload = self.route.direction == Direction::Upload;
        let lag = if is_upload { slots - slots / 4 } else { slots / 4 };
        let begin = |piece: usize, on_bus: bool| {
            let Leg { to, from, shape } = self.leg(piece, on_bus);
            if on_bus {
                // SAFETY: the caller vouches for the device's rows, and the slot is this piece's.
                unsafe { self.driver.copy_rows(self.stream, to, from, shape) }?;
                return self.fences[piece % slots].record(self.stream);
            }
            // SAFETY: the caller vouches for the host's rows, and the slot is this piece's.
            unsafe { crew.begin(piece, Leg { to, from, shape }) };
            Ok(())
        };
        let finish = |piece: usize, on_bus: bool| {
            if on_bus {
                return self.fences[piece % slots].wait();
            }
            crew.finish(piece);
            Ok(())
        };
        for step in 0..pieces + slots {
            let behind = |steps| step.checked_sub(steps).filter(|&piece| piece < pieces);
            if let Some(piece) = behind(slots) {
                finish(piece, is_upload)?;
            }
            if let Some(piece) = behind(0) {
                begin(piece, !is_upload)?;
            }
            if let Some(piece) = behind(lag) {
                finish(piece, !is_upload)?;
                begin(piece, is_upload)?;
            }
        }
        Ok(())
    }

    fn leg(&self, piece: usize, on_bus: bool) -> Leg {
        let (x, y, shape) = self.tiles.get(piece);
        let address = self.start + piece % self.fences.len() * self.tiles.slot;
        let slot = Rows { address, pitch: shape.width };
        let end = if on_bus { self.route.device } else { self.route.host }.at(x, y);
        if on_bus == (self.route.direction == Direction::Upload) {
            Leg { to: end, from: slot, shape }
        } else {
            Leg { to: slot, from: end, shape }
        }
    }
}

/// Threads that take the host's legs in turn, until this drops. With none, the caller does.
struct Crew(Vec<(Sender<Leg>, Receiver<()>)>);

impl Crew {
    fn start<'s>(scope: &'s Scope<'s, '_>, helpers: usize) -> Self {
        let helper = |_| {
            let ((legs, inbox), (outbox, done)) = (channel::<Leg>(), channel());
            let work = move || {
                for leg in inbox {
                    // SAFETY: whoever sent the leg vouched for it.
                    unsafe { leg.copy() };
                    _ = outbox.send(());
                }
            };
            let builder = thread::Builder::new().name("stratapool-copy".into());
            builder.spawn_scoped(scope, work).ok().map(|_| (legs, done))
        };
        Self((0..helpers).map_while(helper).collect())
    }

    /// # Safety
    ///
    /// As for [`Leg::copy`], until the piece is finished or the crew's scope ends.
    unsafe fn begin(&self, piece: usize, leg: Leg) {
        match piece.checked_rem(self.0.len()) {
            Some(turn) => self.0[turn].0.send(leg).expect("helpers outlast the crew"),
            // SAFETY: the caller's promise is the same.
            None => unsafe { leg.copy() },
        }
    }

    /// Pieces are finished in the order in which they began.
    fn finish(&self, piece: usize) {
        if let Some(turn) = piece.checked_rem(self.0.len()) {
            self.0[turn].1.recv().expect("helpers outlast the crew");
        }
    }
}

impl Leg {
    /// # Safety
    ///
    /// Both sides are host memory, and nobody else writes the one or uses the other.
    unsafe fn copy(self) {
        for (to, from) in self.shape.pairs(self.to, self.from) {
            let to = std::ptr::with_exposed_provenance_mut::<u8>(to);
            let from = std::ptr::with_exposed_provenance::<u8>(from);
            // SAFETY: the caller vouches for the rows.
            unsafe { to.copy_from_nonoverlapping(from, self.shape.width) }
        }
    }
}
