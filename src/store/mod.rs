//! One kind of memory, shared out to streams or threads. Each of the three pools is a [`Store`].
//!
//! A request goes to its stream's or thread's [`Lane`], and a warm one ends there, under that lane's
//! lock alone. A miss climbs the ladder in [`refill`]. The answer is a [`RawBlock`], whose drop gives
//! the range back to the same lane.

mod assemble;
mod census;
mod checked;
mod class;
mod close;
mod crew;
mod gauge;
mod lane;
mod lease;
mod pending;
mod reclaim;
mod refill;
mod roster;
mod shelf;
mod staging;
mod table;
mod watched;
mod work;

use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use census::{Counters, Entry, holders};
pub(crate) use close::StoreOwner;
pub(crate) use crew::{Crew, Helpers, Job};
pub(crate) use gauge::{Gauge, Totals};
pub(crate) use lease::RawBlock;
pub(crate) use roster::{Enrolment, Roster};
pub(crate) use staging::{Lender, Staging};
pub(crate) use work::queue_fenced;

use crate::backend::{AnyStream, Capture, Driver};
use crate::error::{Error, Result};
use crate::heap::{Heap, Zone};
use crate::order::{Need, Stream, Timeline};
use crate::process::{ForkEpoch, thread_id};
use crate::range::{Extent, GRAIN};
use crate::request::Request;
use crate::residency::Residency;
use crate::stats::{Allocation, Owner, Usage};
use crate::sync::unmodelled::OnceLock;
use crate::sync::{Mutex, prepare_seats, take_seat};
use crate::watch::Watch;
use lane::Key;
use shelf::Label;
use table::Table;

/// Blocks under this size are *small*: a lane gets memory for them by the span.
const SMALL: usize = 1 << 20;
/// Threads share this many lanes of host memory, in turn.
const THREAD_LANES: u64 = 64;

pub(crate) struct Store {
    shared: Arc<Shared>,
    lanes: Table,
    pub heap: Heap,
    waiting: Waiting,
    /// The lane that last needed more than the stock had. If lanes take turns, it has the memory.
    last_taker: Mutex<Key>,
}

/// How long a request that does not fit may wait.
#[derive(Clone, Copy, Default)]
pub(crate) struct Waiting {
    /// For anything that another thread or stream could free.
    pub timeout: Duration,
    /// For blocks that are freed already, if they would be enough.
    pub grace: Duration,
}

/// What a store's lanes, and through them its leases, need of it.
pub(crate) struct Shared {
    pub residency: Residency,
    /// `None` for pageable memory.
    pub driver: Option<Arc<dyn Driver>>,
    pub fork_epoch: ForkEpoch,
    /// `fork_epoch`, or [`ForkEpoch::NEVER`] if there is a watch: one test then diverts both cases.
    gate: ForkEpoch,
    pub watch: Option<Watch>,
    /// Set only in pass-through mode.
    store: OnceLock<Weak<Store>>,
    pub totals: Totals,
    pub counters: Counters,
    pub roster: Arc<Roster>,
    /// Connected only in a device store.
    pub staging: Staging,
}

/// A valid request, as the lanes see it.
#[derive(Clone, Copy)]
struct Order {
    /// The size rounded up to its class, or to the grain.
    len: usize,
    align: usize,
    zone: Zone,
    label: Label,
}

impl Order {
    /// A copy for a call that is not inlined: see [`Label::spill`].
    #[inline(always)]
    fn spill(&self) -> Self {
        Self { label: self.label.spill(), ..*self }
    }

    #[inline(always)]
    fn of(request: &Request, zone: Zone) -> Result<Self> {
        request.validate()?;
        let label = Label {
            requested: request.size,
            tag: request.tag,
            worker: request.worker,
            transferred: false,
        };
        Ok(Self { len: class::block_len(request.size), align: request.align, zone, label })
    }
}

impl Store {
    pub(crate) fn new(
        residency: Residency,
        driver: Option<Arc<dyn Driver>>,
        heap: Heap,
        waiting: Waiting,
        roster: Arc<Roster>,
        watch: Option<Watch>,
    ) -> Self {
        prepare_seats();
        let (totals, counters, store) = Default::default();
        let (fork_epoch, staging) = (ForkEpoch::now(), Staging::default());
        let gate = if watch.is_some() { ForkEpoch::NEVER } else { fork_epoch };
        let shared = Shared {
            residency,
            driver,
            fork_epoch,
            gate,
            watch,
            store,
            totals,
            counters,
            roster,
            staging,
        };
        Self {
            shared: Arc::new(shared),
            lanes: Table::default(),
            heap,
            waiting,
            last_taker: Mutex::default(),
        }
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    /// Host memory, from the calling thread's lane.
    #[inline(always)]
    pub(crate) fn lease_to_thread(&self, request: &Request) -> Result<RawBlock> {
        let order = Order::of(request, whole_zone(request))?;
        if !self.shared.gate.is_inherited()
            && let Some(lease) = self.lanes.allocate(thread_key(), &order)
        {
            return Ok(lease);
        }
        self.lease_otherwise(None, order.spill()).map(RawBlock::unspill)
    }

    /// Device memory, from the stream's lane.
    #[inline(always)]
    pub(crate) fn lease_to_stream(
        &self,
        stream: &dyn AnyStream,
        request: &Request,
    ) -> Result<RawBlock> {
        let zone = if request.size < SMALL { Zone::Small } else { Zone::Main };
        let order = Order::of(request, zone)?;
        if !self.shared.gate.is_inherited()
            && !stream.may_be_capturing()
            && let Some(lease) = self.lanes.allocate(Key::new(stream.key(), None), &order)
        {
            return Ok(lease);
        }
        self.lease_otherwise(Some(stream), order.spill()).map(RawBlock::unspill)
    }

    #[cold]
    #[inline(never)]
    fn lease_otherwise(&self, stream: Option<&dyn AnyStream>, order: Order) -> Result<RawBlock> {
        if self.shared.gate.is_inherited() {
            self.lease_diverted(stream, order)
        } else {
            self.lease_slowly(stream, order)
        }
    }

    /// Room for an arena to carve up. It counts as padding until the arena says otherwise.
    pub(crate) fn lease_chunk(&self, request: &Request) -> Result<RawBlock> {
        let mut order = self.order(request, Zone::Main)?;
        (order.len, order.label.requested) = (request.size.next_multiple_of(GRAIN), 0);
        let warm = self.lanes.allocate(thread_key(), &order);
        warm.map_or_else(|| self.lease_slowly(None, order), Ok)
    }

    fn order(&self, request: &Request, zone: Zone) -> Result<Order> {
        self.shared.fork_epoch.check()?;
        Order::of(request, zone)
    }

    #[cold]
    fn lease_slowly(&self, stream: Option<&dyn AnyStream>, order: Order) -> Result<RawBlock> {
        let mut lease = self.join_lane(stream, &order)?;
        if order.len > 0 {
            let placed = self.refill(lease.lane(), &order)?;
            lease.fill(placed, &order);
        }
        Ok(lease)
    }

    /// An empty lease on the lane of the stream, or else of the thread. While it lasts, the lane
    /// cannot be retired.
    fn join_lane(&self, stream: Option<&dyn AnyStream>, order: &Order) -> Result<RawBlock> {
        take_seat();
        let (Some(stream), Some(driver)) = (stream, &self.shared.driver) else {
            return self.lanes.join(thread_key(), order, &self.shared, || Ok(None));
        };
        let raw = driver.identify(stream.stream())?;
        if raw.context != driver.context() {
            return Err(Error::WrongContext);
        }
        // A capture has a lane of its own, all of whose memory stays with the graph.
        let graph = match driver.capture(raw)? {
            Capture::On(graph) => Some(graph),
            Capture::Off | Capture::Blocked => None,
        };
        if self.lanes.is_due_for_sweep() {
            self.sweep_abandoned();
        }
        let key = Key::new(stream.key(), graph.as_ref().map(|graph| graph.id));
        self.lanes.join(key, order, &self.shared, || {
            Ok(Some(Arc::new(Timeline::new(Stream::hold(driver, stream)?, graph))))
        })
    }

    /// Makes sure that `bytes` are mapped and idle in one piece, where any lane can take them.
    /// `touch` sees them first.
    pub(crate) fn reserve(
        &self,
        stream: Option<&dyn AnyStream>,
        request: &Request,
        touch: impl FnOnce(Extent),
    ) -> Result<()> {
        let order = self.order(request, whole_zone(request))?;
        let lease = self.join_lane(stream, &order)?;
        if order.len > 0 && !self.passes_through() {
            self.stock_up(lease.lane(), &order, touch)?;
        }
        Ok(())
    }

    /// Adds one segment of huge pages to the stock.
    pub(crate) fn reserve_huge(&self, request: &Request) -> Result<()> {
        let order = self.order(request, Zone::Main)?;
        if order.len > 0 && !self.passes_through() { self.stock_up_huge(&order) } else { Ok(()) }
    }

    pub(crate) fn usage(&self) -> Usage {
        if !self.shared.fork_epoch.is_inherited() {
            self.lanes.iter().for_each(|lane| lane.settle(Need::AvoidGrowth));
        }
        self.tally()
    }

    /// The figures as they stand, without asking the driver what has finished.
    fn tally(&self) -> Usage {
        let mut usage = Usage::default();
        if self.shared.fork_epoch.is_inherited() {
            return usage;
        }
        self.lanes.iter().for_each(|lane| lane.tally(&mut usage));
        self.heap.tally(&mut usage);
        let peak = self.shared.totals.peak().min(usage.peak_reserved_bytes);
        usage.peak_live_bytes = peak.max(usage.live_bytes);
        usage
    }
}

impl Shared {
    fn describe(&self, start: usize, len: usize, label: Label, home: Option<usize>) -> Allocation {
        let owner = self.roster.name(label.worker).map(Owner::Worker);
        let watch = self.watch.as_ref().filter(|_| !self.fork_epoch.is_inherited());
        let guarded = watch.and_then(|watch| watch.address_in(start as u64..(start + len) as u64));
        Allocation {
            address: guarded.unwrap_or(start as u64),
            requested_bytes: label.requested,
            reserved_bytes: len,
            residency: self.residency,
            owner: owner.or(home.map(|handle| Owner::Stream(handle as u64))).unwrap_or(Owner::Host),
            tag: label.tag,
        }
    }
}

/// The zone of a request whose size plays no part in the choice.
#[inline]
fn whole_zone(request: &Request) -> Zone {
    if request.write_combined { Zone::Combined } else { Zone::Main }
}

#[inline]
fn thread_key() -> Key {
    Key::new([thread_id() % THREAD_LANES, 0], None)
}
