//! The ownership of one block.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::class::block_len;
use super::lane::{Lane, State};
use super::pending::Parked;
use super::shelf::{Claim, Label};
use super::{Order, Shared, Store, close};
use crate::backend::Fence;
use crate::error::Result;
use crate::heap::Zone;
use crate::order::{CLEAN, GRAPH_ONLY, Intent, Timeline, Use, Uses, Wait};
use crate::range::Placed;
use crate::request::{Access, Request};
use crate::residency::Residency;
use crate::stats::Allocation;
use crate::sync::Ordering;

/// A block, which goes back to its lane on drop.
///
/// Counting references to the store would double the atomic operations on the fast path. Instead
/// each lane counts its leases under its own lock, and while that count is above zero:
///
/// - the store is alive, held by its owner or else by the lane's `keep_alive`;
/// - so the lane is, which only the store's drop frees;
/// - and the lane's timeline does not change.
pub(crate) struct RawBlock {
    lane: NonNull<Lane>,
    timeline: Option<NonNull<Timeline>>,
    address: usize,
    /// As requested.
    len: usize,
    /// The stamp with which the block was last freed.
    inherited: u64,
    /// `None` for an empty block.
    claim: Option<Claim>,
    /// Made on the first use by a stream. It is dropped by hand, to keep that off the fast path.
    uses: ManuallyDrop<OnceBox<Uses>>,
}

/// A block that its lease has let go of, and what can still touch it.
pub(super) struct Freed {
    pub claim: Claim,
    pub waits: Vec<Wait>,
    pub stamp: u64,
    /// Whether it is freed in the order of its home stream, if it has one.
    pub at_home: bool,
}

// SAFETY: the pointers stand for shared references to a `Lane` and a `Timeline`, which are `Sync`.
unsafe impl Send for RawBlock where Timeline: Sync {}
// SAFETY: as above.
unsafe impl Sync for RawBlock where Timeline: Sync {}

impl RawBlock {
    /// `state` is that of `lane`.
    #[inline]
    pub(super) fn empty(lane: &Lane, state: &mut State, order: &Order) -> Self {
        state.leases += 1;
        Self {
            lane: NonNull::from(lane),
            timeline: state.timeline.as_deref().map(NonNull::from),
            // An empty host slice must be aligned and not null. cudarc's empty buffers are null.
            address: if state.timeline.is_some() { 0 } else { order.align },
            len: 0,
            inherited: CLEAN,
            claim: None,
            uses: ManuallyDrop::new(OnceBox::new()),
        }
    }

    #[inline]
    pub(super) fn fill(&mut self, placed: Placed, order: &Order) {
        (self.address, self.len) = (placed.start, order.label.requested);
        self.inherited = placed.stamp;
        self.claim = Some(Claim { zone: order.zone, id: placed.id });
    }

    /// The same lease, moved field by field. One that a slow path has returned through memory can
    /// then join the fast path's in registers.
    #[inline(always)]
    pub(crate) fn unspill(self) -> Self {
        let mut old = ManuallyDrop::new(self);
        #[expect(clippy::map_identity, reason = "it takes the claim apart too")]
        let claim = old.claim.take().map(|Claim { zone, id }| Claim { zone, id });
        Self { claim, uses: std::mem::take(&mut old.uses), ..*old }
    }

    /// An empty lease, which keeps `lane` from being retired.
    pub(super) fn on(lane: &Lane) -> Self {
        let nothing = Order::of(&Request::new(0, Access::Cpu), Zone::Main).expect("it is valid");
        Self::empty(lane, &mut lane.lock(), &nothing)
    }

    /// Starts the block this far into its range.
    pub(super) fn skip(&mut self, bytes: usize) {
        self.address += bytes;
    }

    /// Says that the pool's own work on the range ends with `stamp`.
    pub(super) fn inherit(&mut self, stamp: u64) {
        self.inherited = stamp;
    }

    #[inline]
    pub(super) fn lane(&self) -> &Lane {
        // SAFETY: this lease is counted, so the lane is alive.
        unsafe { self.lane.as_ref() }
    }

    /// The timeline of a device block's own stream.
    #[inline]
    pub(crate) fn home(&self) -> Option<&Timeline> {
        // SAFETY: this lease is counted, so the lane still holds this timeline.
        self.timeline.map(|timeline| unsafe { timeline.as_ref() })
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.lane().shared
    }

    #[inline]
    pub(crate) fn address(&self) -> usize {
        self.address
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn residency(&self) -> Residency {
        self.shared().residency
    }

    /// An empty block has no tag or worker, and a forked child cannot look them up.
    pub(crate) fn describe(&self) -> Allocation {
        let claim = self.claim.as_ref().filter(|_| !self.shared().fork_epoch.is_inherited());
        let known = claim.and_then(|claim| {
            let mut state = self.lane().lock();
            state.shelf.get_mut(claim).map(|(extent, label)| (extent.len, *label))
        });
        let unknown = (
            block_len(self.len),
            Label { requested: self.len, tag: None, worker: 0, transferred: false },
        );
        let (len, label) = known.unwrap_or(unknown);
        self.shared().describe(
            self.address,
            len,
            label,
            self.home().map(|home| home.stream.raw.handle),
        )
    }

    /// Orders work that is about to be queued: see [`Uses::begin`].
    pub(crate) fn begin(&self, next: Use) -> Result<Option<Fence>> {
        let (Some(uses), Some(driver)) = (self.tracked_uses()?, &self.shared().driver) else {
            return Ok(None);
        };
        uses.begin(driver, self.home(), next)
    }

    /// `None` if work on the block needs no order: it is empty, or pageable, which a copy is done with
    /// when its call returns.
    pub(super) fn tracked_uses(&self) -> Result<Option<&Uses>> {
        self.shared().fork_epoch.check()?;
        Ok((self.shared().driver.is_some() && self.claim.is_some()).then(|| self.uses()))
    }

    /// Says that work may have been queued with no fence after it.
    pub(crate) fn lose_track(&self) {
        if !self.shared().fork_epoch.is_inherited() {
            self.uses().lose_track();
        }
    }

    /// Loses track of the block when the guard drops, as in a panic, unless it is resolved first.
    pub(crate) fn unfenced(&self) -> Unfenced<'_> {
        Unfenced(self)
    }

    /// Says that the block's uses cover all work on it, so that its free need not look at its home.
    pub(crate) fn leave_home(&self) {
        if !self.shared().fork_epoch.is_inherited() {
            self.uses().leave_home();
        }
    }

    /// Blocks until the CPU may use the block with `intent`.
    #[inline]
    pub(crate) fn wait_for_host(&self, intent: Intent) -> Result<()> {
        self.shared().fork_epoch.check()?;
        let Some(uses) = self.uses.get() else { return Ok(()) };
        uses.wait_on_host(intent)?;
        if intent == Intent::Exclusive {
            uses.forget_finished();
        }
        Ok(())
    }

    fn uses(&self) -> &Uses {
        self.uses.get_or_init(|| {
            if self.residency() == Residency::Pinned {
                self.note_transfer();
            }
            Box::new(Uses::new(self.inherited))
        })
    }

    pub(super) fn note_transfer(&self) {
        if let Some(claim) = &self.claim
            && let Some((_, label)) = self.lane().lock().shelf.get_mut(claim)
            && !std::mem::replace(&mut label.transferred, true)
        {
            self.shared().counters.transferred.fetch_add(self.len as u64, Ordering::Relaxed);
        }
    }

    /// Ends the lease under the lane's lock. Once that is released, another thread may free the lane.
    #[inline(always)]
    fn give_back(&mut self, put: impl FnOnce(&mut State, Claim, &Shared)) -> Option<Arc<Store>> {
        let claim = self.claim.take();
        let lane = self.lane();
        let mut state = lane.lock();
        if let Some(claim) = claim {
            put(&mut state, claim, &lane.shared);
        }
        state.leases -= 1;
        if state.keep_alive.is_some() && state.leases == 0 { state.keep_alive.take() } else { None }
    }

    pub(super) fn has_left_home(&self) -> bool {
        self.uses.get().is_some_and(Uses::has_left_home)
    }

    /// Leaves the lease empty.
    #[inline]
    pub(super) fn surrender(&mut self) -> Option<Freed> {
        let at_home = !self.has_left_home();
        let uses = std::mem::take(&mut *self.uses);
        let claim = self.claim.take()?;
        let home = self.home().filter(|_| at_home);
        let waits = Uses::waits_at_free(uses.get(), home);
        // Work that the lane's own graph has captured has no slot.
        let inherited = self.home().map_or(CLEAN, |_| self.inherited.max(GRAPH_ONLY));
        let stamp = home.map_or(inherited, Timeline::stamp_free);
        Some(Freed { claim, waits, stamp, at_home })
    }

    /// The free of a block that streams have used, or whose own stream cannot be fenced later.
    #[inline(never)]
    pub(super) fn give_back_fenced(&mut self) -> Option<Arc<Store>> {
        let Some(Freed { claim, mut waits, stamp, .. }) = self.surrender() else {
            return self.give_back(|_, _, _| ());
        };
        self.claim = Some(claim);
        let requested = self.len;
        self.give_back(|state, claim, shared| {
            let extent = state.count_out(&claim, shared);
            if waits.is_empty() && extent.len == block_len(requested) {
                state.shelf.free(claim, requested, stamp);
            } else if waits.is_empty() {
                state.shelf.merge(claim, stamp);
            } else {
                let parked =
                    Parked { claim, len: extent.len, stamp, waits: std::mem::take(&mut waits) };
                waits = state.pending.push(parked);
            }
        })
    }
}

#[must_use]
pub(crate) struct Unfenced<'a>(&'a RawBlock);

impl Unfenced<'_> {
    /// The work is fenced, or over.
    pub(crate) fn resolve(self) {
        std::mem::forget(self);
    }
}

impl Drop for Unfenced<'_> {
    fn drop(&mut self) {
        self.0.lose_track();
    }
}

impl Drop for RawBlock {
    #[inline(always)]
    fn drop(&mut self) {
        if self.shared().gate.is_inherited() {
            return self.drop_diverted();
        }
        let is_fenced = self.uses.get().is_some() || self.home().is_some_and(|home| home.eager);
        // An arena's chunk has a range but no length.
        let orphaned = if is_fenced || self.len == 0 {
            self.give_back_fenced()
        } else {
            let stamp = self.home().map_or(CLEAN, Timeline::now);
            let requested = self.len;
            self.give_back(|state, claim, shared| state.free(claim, requested, stamp, shared))
        };
        if let Some(store) = orphaned {
            close::release_after_drop(store);
        }
    }
}
