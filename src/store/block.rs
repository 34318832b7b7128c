//! The ownership of one block.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use once_cell::race::OnceBox;

use super::observer::{FreedOn, LiveBlock, OwnWork};
use super::shared::Shared;
use crate::backend::{Fence, RawStream};
use crate::cache::{BlockId, BlockInfo, BlockSpec, Cache, CacheState, FreedBlock, KeepAlive, Slot};
use crate::error::Result;
use crate::heap::{Claim, PartitionId, Zone};
use crate::order::{
    Awake, CLEAN, Cover, GRAPH_ONLY, Home, Intent, Need, Part, Tracking, Use, Uses,
};
use crate::range::{GRAIN, Placed};
use crate::residency::Residency;
use crate::stats::Allocation;

/// A block, which goes back to its cache on drop.
///
/// Counting references to the store would double the atomic operations on the fast path. Instead
/// each cache counts these handles under its own lock, and while that count is above zero:
///
/// - the table of caches is alive, held by the store or else by this cache's [`KeepAlive`];
/// - so the cache is, which only the table's drop frees;
/// - and the cache's home does not change.
pub(crate) struct RawBlock {
    slot: NonNull<Slot<Shared>>,
    home: Option<NonNull<Home>>,
    address: usize,
    /// As requested.
    len: usize,
    /// The stamp with which the block was last freed.
    inherited: u64,
    /// `None` for an empty block.
    id: Option<BlockId>,
    /// Made on the first use by a stream. It is dropped by hand, to keep that off the fast path.
    /// The `Arc` counts the handles that [share](Self::share) the block.
    extras: ManuallyDrop<OnceBox<Arc<Extras>>>,
}

/// What a block that is only allocated and freed does without.
struct Extras {
    uses: Uses,
    growth: Option<Growth>,
}

/// What a growable block may become.
#[derive(Clone)]
pub(super) struct Growth {
    pub claim: Arc<Claim>,
    /// Its `requested` is the most bytes.
    pub info: BlockInfo,
}

// SAFETY: the pointers stand for shared references to a `Slot` and a `Home`, which are `Sync`.
unsafe impl Send for RawBlock where Home: Sync {}
// SAFETY: as above.
unsafe impl Sync for RawBlock where Home: Sync {}

impl RawBlock {
    /// `state` is that of the slot's cache.
    #[inline]
    pub(super) fn empty(slot: &Slot<Shared>, state: &mut CacheState, align: usize) -> Self {
        state.on_handle_made();
        let home = state.home().map(|home| NonNull::from(&**home));
        Self {
            slot: NonNull::from(slot),
            home,
            // An empty host slice must be aligned and not null. cudarc's empty buffers are null.
            address: if home.is_some() { 0 } else { align },
            len: 0,
            inherited: CLEAN,
            id: None,
            extras: ManuallyDrop::new(OnceBox::new()),
        }
    }

    #[inline]
    pub(super) fn fill(&mut self, placed: Placed, spec: &BlockSpec) {
        self.address = placed.start;
        self.len = spec.info.requested;
        self.inherited = placed.stamp;
        self.id = Some(BlockId { zone: spec.zone, range: placed.id });
    }

    /// The same block, moved field by field. One that a slow path has returned through memory can
    /// then join the fast path's in registers.
    #[inline(always)]
    pub(crate) fn unspill(self) -> Self {
        let mut old = ManuallyDrop::new(self);
        #[expect(clippy::map_identity, reason = "it takes the id apart too")]
        let id = old.id.take().map(|BlockId { zone, range }| BlockId { zone, range });
        Self { id, extras: std::mem::take(&mut old.extras), ..*old }
    }

    /// Makes a new, empty block growable.
    pub(super) fn allow(&mut self, growth: Growth) {
        self.address = growth.claim.start;
        _ = self
            .extras
            .set(Box::new(Arc::new(Extras { uses: Uses::new(CLEAN), growth: Some(growth) })));
    }

    pub(super) fn growth(&self) -> Option<&Growth> {
        self.extras.get()?.growth.as_ref()
    }

    /// Makes a growable block one of `spec`, out of its own range and a `piece` that continues that. What is
    /// left over is freed with `stamp`.
    pub(super) fn recut(&mut self, piece: Option<Placed>, spec: &BlockSpec, stamp: u64) {
        self.inherited = piece.iter().fold(self.inherited, |newest, piece| newest.max(piece.stamp));
        let piece = piece.map(|piece| BlockId { zone: spec.zone, range: piece.id });
        let pieces = self.id.take().into_iter().chain(piece);
        let placed = self.cache().lock().recut(pieces, spec, stamp);
        self.id = placed.map(|placed| BlockId { zone: spec.zone, range: placed.id });
        self.len = spec.info.requested;
    }

    /// Another handle to the block. The last one to drop frees it.
    pub(crate) fn share(&self) -> Self {
        let extras = OnceBox::new();
        // In a forked child the lock may be held for good, and drops only leak.
        if !self.shared().fork_epoch.is_inherited() {
            _ = extras.set(Box::new(self.extras().clone()));
            self.cache().lock().on_handle_made();
        }
        let id = self.id.as_ref().map(|id| BlockId { zone: id.zone, range: id.range.duplicate() });
        Self { id, extras: ManuallyDrop::new(extras), ..*self }
    }

    /// Whether no other handle shares the block, so that none can while this one is borrowed exclusively.
    pub(crate) fn is_sole_handle(&self) -> bool {
        let is_sole = self.extras.get().is_none_or(|extras| Arc::strong_count(extras) == 1);
        // What the other handles did comes before their drop, and so before what follows here.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        is_sole
    }

    /// The `bytes` of this block from `address` on.
    #[inline]
    pub(crate) fn part(&self, address: usize, bytes: usize) -> Part {
        if bytes >= self.len { Part::WHOLE } else { Part::new(address, bytes) }
    }

    /// Tells the store's observer, if it has one, of this new block with `front` bytes of guard.
    pub(super) fn announce(&mut self, front: usize) {
        let Some(observer) = self.shared().observer() else { return };
        match observer.on_allocate(self.cache(), self.snapshot(), front) {
            OwnWork::Nothing => {}
            OwnWork::Until(stamp) => self.inherited = stamp,
            OwnWork::Unfenced => self.lose_track(),
        }
    }

    #[inline]
    fn slot(&self) -> &Slot<Shared> {
        // SAFETY: this handle is counted, so the slot is alive.
        unsafe { self.slot.as_ref() }
    }

    #[inline]
    pub(super) fn cache(&self) -> &Cache {
        &self.slot().cache
    }

    /// `None` for host memory.
    #[inline]
    pub(crate) fn home(&self) -> Option<&Home> {
        // SAFETY: this handle is counted, so the cache still holds this home.
        self.home.map(|home| unsafe { home.as_ref() })
    }

    pub(crate) fn partition(&self) -> PartitionId {
        self.cache().lock().key().partition
    }

    /// Fails if the block is asleep, and otherwise keeps it awake for work with this intent. Unordered work
    /// only asks that the block be kept.
    #[inline]
    pub(crate) fn stay_awake(&self, intent: Intent) -> Result<Option<Awake>> {
        self.home().filter(|_| intent != Intent::Unordered).map_or(Ok(None), Home::stay_awake)
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.slot().shared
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
        self.shared().residency_at(self.home())
    }

    pub(crate) fn describe(&self) -> Allocation {
        self.snapshot().allocation
    }

    /// An empty block has no tag or worker, and a forked child cannot look them up.
    pub(super) fn snapshot(&self) -> LiveBlock {
        let id = self.id.as_ref().filter(|_| !self.shared().fork_epoch.is_inherited());
        let (len, info) = match id.and_then(|id| self.cache().lock().live_block(id)) {
            Some((extent, info)) => (extent.len, info),
            None => (
                self.len.next_multiple_of(GRAIN),
                BlockInfo { requested: self.len, ..BlockInfo::default() },
            ),
        };
        let mut block = self.shared().describe(self.address, len, info, self.home());
        block.allocation.address = self.address as u64;
        block
    }

    /// The end of the block's padding.
    pub(crate) fn end(&self) -> usize {
        let live = self.id.as_ref().and_then(|id| self.cache().lock().live_block(id));
        live.map_or(self.address, |(extent, _)| extent.end())
    }

    /// Zeroes a new block at once if it was allocated in a capture. The work that is to fill it may never
    /// run, and the last owner's bytes would show. Returns false if earlier work that cannot be fenced may
    /// still touch it. Scratch that graphs share is left alone, since one of them may be running.
    #[inline]
    pub(crate) fn clear_if_captured(&self) -> Result<bool> {
        let is_due = |home: &&Home| {
            home.graph.is_some()
                && self.len > 0
                && (self.inherited == CLEAN || !home.shares_scratch())
        };
        let Some(home) = self.home().filter(is_due) else { return Ok(true) };
        if !self.wait_for_last_owner()? {
            return Ok(false);
        }
        // SAFETY: the block is new, and no work but the graph's can touch it, which cannot run yet.
        unsafe { home.stream.driver.zero_now(self.address, self.len) }.map(|()| true)
    }

    /// Blocks until any stream may use a new block. Returns false if the work of its last owner cannot be
    /// fenced.
    pub(crate) fn wait_for_last_owner(&self) -> Result<bool> {
        let is_due = |home: &&Home| self.inherited > home.timeline.passed();
        let Some(home) = self.home().filter(is_due) else { return Ok(true) };
        match home.timeline.cover(self.inherited, Need::Order)? {
            Cover::Nothing => Ok(true),
            Cover::Fence(fence) => fence.wait().and_then(|()| home.timeline.poll()).map(|_| true),
            Cover::Unreachable => Ok(false),
        }
    }

    /// Keeps the block from reuse until a fence on the whole of `context` has passed.
    pub(crate) fn outlast(&self, context: usize, fence: Fence) {
        let stream = RawStream::new(context, RawStream::LEGACY);
        let work = Use::unordered(stream, Tracking::Promised);
        self.uses().finish(None, &work, None, None, fence.into());
    }

    /// Keeps a block that a capture allocated from reuse, in that capture too, until its graph is gone.
    pub(crate) fn outlast_own_graph(&self) {
        if let Some(graph) = self.home().and_then(|home| home.graph.as_ref()) {
            self.uses().hold_for(graph);
        }
    }

    /// Orders work that is about to be queued: see [`Uses::begin`].
    pub(crate) fn begin(&self, next: Use) -> Result<Option<Fence>> {
        let (Some(uses), Some(driver)) = (self.tracked_uses()?, &self.shared().driver) else {
            return Ok(None);
        };
        let _awake = self.stay_awake(next.intent)?;
        if next.part.is_empty() { Ok(None) } else { uses.begin(driver, self.home(), next) }
    }

    /// `None` if work on the block needs no order: it is empty, or pageable, which a copy is done with
    /// when its call returns.
    pub(crate) fn tracked_uses(&self) -> Result<Option<&Uses>> {
        self.on_use()?;
        Ok((self.shared().driver.is_some() && self.id.is_some()).then(|| self.uses()))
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

    /// Blocks until the CPU may use `part` with `intent`.
    #[inline]
    pub(crate) fn wait_for_host(&self, intent: Intent, part: Part) -> Result<()> {
        let Some(uses) = self.uses_so_far()? else { return Ok(()) };
        uses.wait_on_host(intent, part)?;
        if intent == Intent::Exclusive {
            uses.forget_finished();
        }
        Ok(())
    }

    /// What the CPU must wait for, if any stream has used the block.
    #[inline]
    pub(crate) fn uses_so_far(&self) -> Result<Option<&Uses>> {
        self.on_use().map(|()| self.extras.get().map(|extras| &extras.uses))
    }

    #[inline]
    fn on_use(&self) -> Result<()> {
        if self.shared().is_diverted() {
            self.shared().fork_epoch.check()?;
            self.shared().observer().inspect(|observer| observer.on_use(self.address as u64));
        }
        Ok(())
    }

    pub(super) fn uses(&self) -> &Uses {
        &self.extras().uses
    }

    fn extras(&self) -> &Arc<Extras> {
        self.extras.get_or_init(|| {
            if self.residency() == Residency::Pinned {
                self.note_transfer();
            }
            Box::new(Arc::new(Extras { uses: Uses::new(self.inherited), growth: None }))
        })
    }

    pub(super) fn note_transfer(&self) {
        if self.id.as_ref().is_some_and(|id| self.cache().lock().on_transfer(id)) {
            self.shared().on_first_transfer(self.len);
        }
    }

    /// Ends the handle under the cache's lock. Once that is released, another thread may free the cache.
    #[inline(always)]
    fn give_back(&self, put: impl FnOnce(&mut CacheState)) -> Option<KeepAlive> {
        let mut state = self.slot().lock_to_free();
        put(&mut state);
        state.on_handle_dropped()
    }

    fn freed_on(&self) -> FreedOn {
        let has_left_home = self.extras.get().is_some_and(|it| it.uses.has_left_home());
        if has_left_home { FreedOn::OtherStream } else { FreedOn::Home }
    }

    /// Leaves the handle empty, and fences what it must. `None` if there is nothing for it to free.
    #[inline]
    fn surrender(&mut self) -> Option<FreedBlock> {
        let at_home = self.freed_on() == FreedOn::Home;
        let extras = std::mem::take(&mut *self.extras).get().cloned();
        let id = self.id.take()?;
        let uses = match extras {
            Some(shared) => Some(Arc::into_inner(shared)?.uses),
            None => None,
        };
        let home = self.home().filter(|_| at_home);
        let pays_for_events =
            |home: &Home| uses.as_ref().is_some_and(|uses| uses.has_event_on(home.stream.raw));
        let is_precise = home.is_some_and(pays_for_events);
        let waits = Uses::waits_at_free(uses.as_ref(), home);
        let stamp = match home {
            // The next owner may start on another stream, and should then wait for no later work.
            Some(home) if is_precise && home.graph.is_none() => home.timeline.stamp_fenced(),
            Some(home) => home.stamp_free(self.len, self.inherited),
            // Work that the cache's own graph has captured has no slot.
            None => self.home().map_or(CLEAN, |_| self.inherited.max(GRAPH_ONLY)),
        };
        Some(FreedBlock { id, waits, stamp })
    }

    /// The drop of a block that streams have used, or whose free is fenced.
    #[inline(never)]
    fn drop_fenced(&mut self) -> Option<KeepAlive> {
        let (freed, mut unwanted) = (self.surrender(), None);
        if freed.as_ref().is_some_and(|freed| !freed.waits.is_empty()) {
            self.cache().poll_if_due();
        }
        self.give_back(|state| unwanted = freed.map(|freed| state.free_after_waits(freed)))
    }

    /// The drop of a block that no stream but its home has used.
    #[inline(always)]
    fn drop_lazily(&mut self) -> Option<KeepAlive> {
        let (mut id, stamp) =
            (self.id.take(), self.home().map_or(CLEAN, |home| home.timeline.now()));
        if self.slot().is_contended()
            && let Some(small) = id.take_if(|id| id.zone == Zone::Small)
        {
            id = Some(self.slot().post(small, stamp).err()?);
        }
        self.give_back(|state| {
            if let Some(id) = id {
                state.free(id, stamp);
            }
        })
    }

    /// The drop of a block whose store [is diverted](Shared::is_diverted).
    #[cold]
    fn drop_diverted(&mut self) -> Option<KeepAlive> {
        self.shared().fork_epoch.check().ok()?;
        let on = self.freed_on();
        match (self.surrender(), self.shared().observer()) {
            (Some(freed), Some(observer)) => {
                observer.on_free(self.cache(), self.address as u64, freed, on);
            }
            (Some(freed), None) => self.cache().free(freed),
            (None, _) => return self.give_back(|_| ()),
        }
        self.shared().queue.on_free();
        self.give_back(|_| ())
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
        let _keep_alive = if self.shared().is_diverted() {
            self.drop_diverted()
        } else if self.extras.get().is_none()
            && self.home().is_none_or(|it| it.frees_lazily(self.len))
        {
            self.drop_lazily()
        } else {
            self.drop_fenced()
        };
    }
}
