//! The queued work that can touch one live block.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::destination::Destination;
use super::home::Home;
use super::milestone::Milestone;
use super::part::Part;
use super::stream::{Need, Stream};
use super::timeline::{CLEAN, Cover};
use super::wait::Wait;
use crate::backend::{AnyStream, Driver, Fence, Graph, RawStream, about_to_poll};
use crate::error::{Error, Result, code};
use crate::sync::Mutex;
use crate::thread::ThreadId;

/// With this many slots, a block looks for some to drop before it adds one.
const CROWD: usize = 8;

/// A block tells this many parts apart, for one kind of use on one stream. After that a new part is
/// merged with its nearest, which can only add waits. Each part may hold an event.
const PARTS: usize = 8;

/// An event that has just been recorded takes a few microseconds to pass, even on an idle stream.
const IDLE_STREAM_LATENCY: Duration = Duration::from_micros(50);

/// Work that must be waited for is on a stream that has begun a capture since.
const CANNOT_FENCE: Error =
    Error::Driver { call: "fencing earlier work", code: code::CAPTURE_UNSUPPORTED };

/// Work that must be waited for has no fence after it.
const FENCE_FAILED: Error = Error::Driver { call: "an earlier fence", code: code::INVALID_HANDLE };

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intent {
    Read,
    Write,
    /// A write of the whole block by its only borrower. Earlier uses can then be forgotten, since this one
    /// waits for them and nobody holds their fences.
    Exclusive,
    /// The caller orders the work. The block must only outlast it.
    Unordered,
}

impl Intent {
    fn as_noted(self) -> Self {
        if self == Self::Exclusive { Self::Write } else { self }
    }

    fn conflicts_with(self, other: Self) -> bool {
        self != Self::Unordered
            && other != Self::Unordered
            && (self, other) != (Self::Read, Self::Read)
    }
}

/// How the pool will learn that a use has finished.
#[derive(Clone, Copy)]
pub(crate) enum Tracking<'a> {
    /// The caller records a fence after the work, and [hands it in](Uses::finish).
    Promised,
    /// cudarc gets a fence, and records it after the work, if the work is ever queued. The function
    /// makes a fence of the kind that cudarc can record, from the arguments of [`Driver::event`].
    Offered(fn(&dyn Driver, usize, bool) -> Result<Fence>),
    /// The pool holds the stream, and fences it when it needs to.
    Lazy(&'a dyn AnyStream),
    /// The same, for a launch at home that cudarc does not track. Only the pool's own calls wait for
    /// it: a program that was written for cudarc orders it itself, and a late fence could deadlock that.
    Untracked(&'a dyn AnyStream),
    /// It will not: the launch is abroad, and cudarc does not track it.
    None,
}

/// Work that is about to be queued.
pub(crate) struct Use<'a> {
    pub stream: RawStream,
    pub intent: Intent,
    pub part: Part,
    pub tracking: Tracking<'a>,
}

impl<'a> Use<'a> {
    /// Work that the caller orders, and that the block must outlast.
    pub(crate) fn unordered(stream: RawStream, tracking: Tracking<'a>) -> Self {
        Self { stream, intent: Intent::Unordered, part: Part::WHOLE, tracking }
    }
}

/// The latest use of one kind, of one part, on one stream. Stream order covers the earlier ones.
struct Slot {
    stream: RawStream,
    intent: Intent,
    part: Part,
    /// The graph that the work went into, instead of running.
    capture: Option<u64>,
    mark: Mark,
    number: SlotNumber,
    /// The driver's id of the stream, where it has one and the pool does not hold the stream. A slot
    /// that was merged has none, since its stream has not waited for the writes in all of its part.
    stream_id: Option<u64>,
}

/// How many uses of the block were noted before a slot's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SlotNumber(u64);

enum Mark {
    /// Callers borrow the fence for as long as they borrow the block. So it is recorded again for
    /// each use, and dropped only by an exclusive use or with the block.
    Eager(Fence),
    /// The work was announced before it was queued, and a launch can be repeated. So `fence` holds for
    /// good only if it was recorded once the borrow of the block was over.
    Lazy { stream: Arc<Stream>, fence: Option<Fence>, untracked: bool, is_borrow_over: bool },
    /// A promised use, or a lazy one of a stream that the program has dropped since.
    Final(Milestone),
}

#[derive(Default)]
struct State {
    slots: Vec<Slot>,
    noted: u64,
    /// The pool's own copies that are being queued right now.
    under_way: Vec<(Part, Intent)>,
    graphs: Vec<Arc<Graph>>,
    /// The stamp with which the block's last owner freed it, until a slot covers that work too.
    inherited: u64,
    /// Some work was queued without a fence.
    lost_track: bool,
    /// Where that was a copy into the block, its stream. No other can be ordered after it.
    stray_writer: Option<RawStream>,
    /// The block is being freed in the order of a stream that has a slot, and not of its home.
    left_home: bool,
}

/// Orders the uses of a block across streams: a read after writes, a write after everything.
pub(crate) struct Uses(Mutex<State>);

/// One of the pool's own copies is being queued, until this drops.
pub(crate) struct UnderWay<'a>(&'a Uses, (Part, Intent));

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        let under_way = &mut self.0.0.lock().under_way;
        let place = under_way.iter().position(|&other| other == self.1);
        under_way.swap_remove(place.expect("it was added"));
    }
}

impl Uses {
    pub(crate) fn new(inherited: u64) -> Self {
        Self(Mutex::new(State { inherited, ..State::default() }))
    }

    /// Makes the stream wait for the earlier uses that conflict with this one, and notes it.
    pub(crate) fn begin(
        &self,
        driver: &Arc<dyn Driver>,
        home: Option<&Home>,
        next: Use,
    ) -> Result<Option<Fence>> {
        let destination = match Destination::of(&**driver, next.stream)? {
            Some(destination) => destination,
            // The work may be queued already.
            None if next.intent == Intent::Unordered => Destination(None),
            // The driver is about to refuse it, unless another thread's capture is what blocks the
            // stream, and ends first.
            None => {
                self.0.lock().lost_track |= next.stream.handle == RawStream::LEGACY;
                return Ok(None);
            }
        };
        let capture = destination.capture();
        let mut state = self.0.lock();
        let is_offered = matches!(next.tracking, Tracking::Offered(_)) && capture.is_none();
        let stream_id = is_offered.then(|| driver.stream_id(next.stream)).flatten();
        if let Some(fence) = state.repeated_read(&next, stream_id) {
            return Ok(Some(fence));
        }
        let replaced = state.order(home, &next, &destination)?;
        let home_stream = home.map(|home| &home.stream).filter(|home| home.raw == next.stream);
        let Some(mark) = state.mark_for(driver, home_stream, &next, capture, replaced)? else {
            return Ok(None);
        };
        let fence = if let Mark::Eager(fence) = &mark { Some(fence.clone()) } else { None };
        let slot = state.note(home, &next, capture, replaced, mark);
        slot.stream_id = stream_id.filter(|_| slot.part == next.part);
        Ok(fence)
    }

    /// Refuses a use that conflicts with one which is still being queued, since nothing would order the two. The
    /// borrow checker rules that out, except for a view that was cut from a `&DeviceView` of a writable array.
    pub(crate) fn claim(&self, part: Part, intent: Intent) -> Result<UnderWay<'_>> {
        let under_way = &mut self.0.lock().under_way;
        if under_way.iter().any(|&(other, its)| other.overlaps(part) && its.conflicts_with(intent))
        {
            return Err(Error::Unsupported("the same bytes cannot be read and written at once"));
        }
        under_way.push((part, intent));
        Ok(UnderWay(self, (part, intent)))
    }

    /// The first half of a [promised](Tracking::Promised) use: it only makes the stream wait. Returns
    /// the slot that the use will replace.
    pub(crate) fn prepare(
        &self,
        home: Option<&Home>,
        next: &Use,
        destination: &Destination,
    ) -> Result<Option<SlotNumber>> {
        self.0.lock().order(home, next, destination)
    }

    /// The second half, once the work and then `milestone` are queued.
    pub(crate) fn finish(
        &self,
        home: Option<&Home>,
        done: &Use,
        capture: Option<u64>,
        replaced: Option<SlotNumber>,
        milestone: Milestone,
    ) {
        self.0.lock().note(home, done, capture, replaced, Mark::Final(milestone));
    }

    /// In place of the second half: the work may be queued, and its fence is not.
    pub(crate) fn on_fence_failed(&self, done: &Use) {
        if done.intent.as_noted() == Intent::Write {
            self.0.lock().stray_writer = Some(done.stream);
        }
    }

    /// Puts the block in quarantine when it is freed.
    pub(crate) fn lose_track(&self) {
        self.0.lock().lost_track = true;
    }

    pub(crate) fn hold_for(&self, graph: &Arc<Graph>) {
        self.0.lock().hold_for(graph);
    }

    pub(crate) fn leave_home(&self) {
        self.0.lock().left_home = true;
    }

    pub(crate) fn has_left_home(&self) -> bool {
        self.0.lock().left_home
    }

    /// Blocks until the CPU may use `part` with `intent`. After a failure it still waits for all that
    /// it can.
    pub(crate) fn wait_on_host(&self, intent: Intent, part: Part) -> Result<()> {
        let waits = self.host_fences(intent, part).into_iter().map(|fence| fence?.wait());
        waits.fold(Ok(()), Result::and)
    }

    /// Whether the CPU may read `part` now.
    pub(crate) fn is_readable(&self, part: Part) -> Result<bool> {
        let is_lazy = |slot: &Slot| matches!(slot.mark, Mark::Lazy { .. });
        // Each call fences a lazy use anew, so one query alone might never see it pass.
        let has_new_fences = self.0.lock().slots.iter().any(is_lazy);
        let fences: Result<Vec<_>> = self.host_fences(Intent::Read, part).into_iter().collect();
        let (_polling, start) = (about_to_poll(), Instant::now());
        for fence in fences? {
            while !fence.has_passed()? {
                if !has_new_fences || start.elapsed() > IDLE_STREAM_LATENCY {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// What must pass before the CPU may use `part` with `intent`, with an error for work that has no fence.
    pub(crate) fn host_fences(&self, intent: Intent, part: Part) -> Vec<Result<Fence>> {
        let mut state = self.0.lock();
        // The pool cannot tell whether unordered work writes, and the CPU is in no stream.
        let matters = |slot: &&mut Slot| {
            slot.capture.is_none()
                && slot.part.overlaps(part)
                && (intent != Intent::Read || slot.intent != Intent::Read)
        };
        let fence = |slot: &mut Slot| slot.fence()?.cloned().ok_or(CANNOT_FENCE);
        let lost = state.lost_track.then_some(Err(FENCE_FAILED));
        lost.into_iter().chain(state.slots.iter_mut().filter(matters).map(fence)).collect()
    }

    /// Makes the home stream wait for all work elsewhere. Returns false if some cannot be waited for, as that
    /// of a graph cannot.
    pub(crate) fn bring_home(&self, home: RawStream) -> bool {
        let (mut state, _polling) = (self.0.lock(), about_to_poll());
        let is_waited_for = |slot: &mut Slot| {
            matches!(slot.fence().map(|it| it.map(|fence| fence.hold_back(home))), Ok(Some(Ok(()))))
        };
        let is_abroad = |slot: &&mut Slot| slot.capture.is_none() && slot.stream != home;
        !state.lost_track
            && state.graphs.iter().all(|graph| graph.is_gone())
            && state.slots.iter_mut().filter(is_abroad).all(is_waited_for)
    }

    /// Forgets the uses that have run. The caller is the only borrower, and has waited for them all.
    pub(crate) fn forget_finished(&self) {
        self.0.lock().slots.retain(|slot| !slot.is_exact());
    }

    /// Whether an event has been recorded for work on the block in `stream`.
    pub(crate) fn has_event_on(&self, stream: RawStream) -> bool {
        self.0.lock().slots.iter().any(|slot| slot.stream == stream && slot.is_exact())
    }

    /// What a freed block must wait for, beyond the order of its home stream.
    pub(crate) fn waits_at_free(uses: Option<&Self>, home: Option<&Home>) -> Vec<Wait> {
        let mut waits = Vec::new();
        if let Some(home) = home.filter(|home| home.stream.is_another_threads()) {
            match home.fence_stranger() {
                Ok(fence) => waits.extend(fence.map(|f| Wait::Fence(home.stream.raw, f.into()))),
                Err(error) => waits.push(Wait::quarantine(&error)),
            }
        }
        let Some(uses) = uses else { return waits };
        let mut state = uses.0.lock();
        if state.lost_track {
            return vec![Wait::Forever];
        }
        waits.extend(state.graphs.drain(..).filter(|graph| !graph.is_gone()).map(Wait::Graph));
        let home = home.map(|home| home.stream.raw);
        let abroad = |slot: &Slot| slot.capture.is_none() && Some(slot.stream) != home;
        waits.extend(state.slots.drain(..).filter(abroad).map(|slot| match slot.mark {
            Mark::Eager(fence) => Wait::Fence(slot.stream, fence.into()),
            Mark::Final(milestone) => Wait::Fence(slot.stream, milestone),
            // An earlier fence may have been recorded between the announcement and the work.
            Mark::Lazy { stream, .. } => Wait::for_stream(stream, Need::Free),
        }));
        waits.retain(|wait| !wait.is_known_to_be_over());
        waits
    }
}

impl State {
    fn hold_for(&mut self, graph: &Arc<Graph>) {
        self.graphs.retain(|held| held.id != graph.id && !held.is_gone());
        self.graphs.push(graph.clone());
    }

    /// The fence of an earlier read on the very same stream, if no write has come since. That read has
    /// done all the waiting, as for weights that every launch reads.
    fn repeated_read(&self, next: &Use, stream_id: Option<u64>) -> Option<Fence> {
        stream_id.filter(|_| next.intent == Intent::Read)?;
        let mut nearby = self.slots.iter().filter(|slot| slot.part.overlaps(next.part));
        let reads = nearby.clone().rev().take_while(|slot| slot.intent == Intent::Read);
        let mut own = reads.filter(|slot| {
            (slot.stream_id, slot.stream, slot.part) == (stream_id, next.stream, next.part)
        });
        // A lazy write may have been announced before that read, and queued after it.
        let is_exact = nearby.all(|slot| slot.intent == Intent::Read || slot.is_exact());
        match &own.next()?.mark {
            Mark::Eager(fence) if is_exact => Some(fence.clone()),
            _ => None,
        }
    }

    /// Makes the stream wait for the block's last owner, and for the uses that conflict with `next`.
    /// Returns the slot that `next` will replace, which it has waited for too.
    fn order(
        &mut self,
        home: Option<&Home>,
        next: &Use,
        destination: &Destination,
    ) -> Result<Option<SlotNumber>> {
        let is_ordered =
            next.intent != Intent::Unordered && !matches!(next.tracking, Tracking::None);
        let capture = destination.capture();
        let at_home = home.is_some_and(|home| home.stream.raw == next.stream);
        match home {
            Some(home) if at_home => home.stream.on_named(),
            Some(home) if !self.is_fenced() && home.stream.is_used_elsewhere() => {
                home.timeline.share()
            }
            _ => {}
        }
        if next.intent == Intent::Exclusive {
            self.slots.iter_mut().for_each(Slot::on_borrow_over);
        }
        let in_home_graph = home.and_then(|home| home.graph.as_ref()).map(|own| own.id) == capture;
        if let Some(graph) = &destination.0
            && !(at_home && in_home_graph)
        {
            self.hold_for(graph);
        }
        if let Some(home) = home
            && !at_home
            && self.inherited != CLEAN
            && is_ordered
        {
            let cover = match capture {
                None => home.timeline.cover(self.inherited, Need::Order)?,
                Some(_) if in_home_graph => {
                    home.stream.fence(Need::Order, capture)?.map_or(Cover::Nothing, Cover::Fence)
                }
                Some(_) => Cover::Nothing,
            };
            match cover {
                Cover::Nothing => {}
                Cover::Fence(fence) => fence.hold_back(next.stream)?,
                Cover::Unreachable => return Err(CANNOT_FENCE),
            }
        }
        let replaced = self.slot_to_replace(next, capture);
        // A borrowed home may have been destroyed, if this use is what frees the block.
        let at_home = at_home && next.intent != Intent::Unordered;
        self.wait_for_conflicts(next, capture, at_home, replaced)?;
        // This comes last, since cudarc defers the error and queues its work all the same.
        if is_ordered && self.stray_writer.is_some_and(|writer| writer != next.stream) {
            return Err(FENCE_FAILED);
        }
        Ok(replaced)
    }

    /// One whose part lies in that of `next`, or else the nearest if there are too many.
    fn slot_to_replace(&self, next: &Use, capture: Option<u64>) -> Option<SlotNumber> {
        let alike = self.slots.iter().filter(|slot| slot.is_like(next, capture));
        let distance = |slot: &&Slot| (slot.part.hull(next.part).len(), Reverse(slot.part.len()));
        let nearest = alike.clone().min_by_key(distance)?;
        (next.part.contains(nearest.part) || alike.count() >= PARTS).then_some(nearest.number)
    }

    /// Whether a use can be ordered with the fences that there are.
    fn is_fenced(&self) -> bool {
        self.inherited == CLEAN && self.slots.iter().all(Slot::is_exact)
    }

    /// A capturing stream cannot wait for work outside its graph, nor the other way round: the
    /// program orders a graph's launches.
    fn wait_for_conflicts(
        &mut self,
        next: &Use,
        capture: Option<u64>,
        at_home: bool,
        replaced: Option<SlotNumber>,
    ) -> Result<()> {
        for slot in self.slots.iter_mut().filter(|slot| slot.capture == capture) {
            // A handle that nothing keeps alive may have passed to a new stream.
            let certain = at_home || matches!(slot.mark, Mark::Lazy { .. });
            let is_untracked = matches!(slot.mark, Mark::Lazy { untracked: true, .. });
            let is_the_programs = match next.tracking {
                Tracking::Promised | Tracking::Lazy(_) => false,
                Tracking::Offered(_) | Tracking::Untracked(_) => is_untracked,
                Tracking::None => matches!(slot.mark, Mark::Lazy { .. }),
            };
            let conflicts =
                slot.intent.conflicts_with(next.intent) && slot.part.overlaps(next.part);
            let must_wait = conflicts || Some(slot.number) == replaced;
            if !must_wait || is_the_programs || slot.stream == next.stream && certain {
                continue;
            }
            match slot.fence()? {
                Some(fence) => fence.hold_back(next.stream)?,
                None if is_untracked => {}
                None => return Err(CANNOT_FENCE),
            }
        }
        Ok(())
    }

    /// How the pool will know that a use which is not queued yet has finished.
    fn mark_for(
        &self,
        driver: &Arc<dyn Driver>,
        home: Option<&Arc<Stream>>,
        next: &Use,
        capture: Option<u64>,
        replaced: Option<SlotNumber>,
    ) -> Result<Option<Mark>> {
        let slot = self.slots.iter().find(|slot| Some(slot.number) == replaced);
        Ok(Some(match next.tracking {
            Tracking::None | Tracking::Promised => return Ok(None),
            Tracking::Lazy(stream) | Tracking::Untracked(stream) => {
                let stream = match (slot, home) {
                    (Some(Slot { mark: Mark::Lazy { stream, .. }, .. }), _) | (_, Some(stream)) => {
                        stream.clone()
                    }
                    _ => Stream::hold(driver, stream)?,
                };
                let untracked = matches!(next.tracking, Tracking::Untracked(_));
                // Nothing else can use the block before an exclusive borrow has ended.
                let is_borrow_over = next.intent == Intent::Exclusive;
                stream.on_named();
                capture.inspect(|_| stream.on_capture_seen());
                Mark::Lazy { stream, fence: None, untracked, is_borrow_over }
            }
            Tracking::Offered(new_fence) => {
                let (fence, is_current) = match slot {
                    Some(Slot { mark: Mark::Eager(fence), capture: earlier, .. }) => {
                        (fence.clone(), *earlier == capture)
                    }
                    _ => (new_fence(&**driver, next.stream.context, capture.is_some())?, false),
                };
                // Until cudarc records it, the fence must stand for the uses that this one replaces.
                if !is_current || next.intent == Intent::Exclusive && self.slots.len() > 1 {
                    fence.record(next.stream)?;
                }
                Mark::Eager(fence)
            }
        }))
    }

    /// Gives a use its slot, in place of those that it covers. Another borrower may have taken
    /// the `replaced` one over since the use was ordered.
    fn note(
        &mut self,
        home: Option<&Home>,
        next: &Use,
        capture: Option<u64>,
        replaced: Option<SlotNumber>,
        mark: Mark,
    ) -> &mut Slot {
        let mut part = next.part;
        match self.slots.iter().position(|slot| Some(slot.number) == replaced) {
            Some(at) => part = part.hull(self.slots.remove(at).part),
            None if self.slots.len() >= CROWD => self.slots.retain_mut(Slot::is_still_needed),
            None => {}
        }
        if matches!(mark, Mark::Lazy { .. }) {
            self.slots.retain(|slot| !(slot.is_like(next, capture) && part.contains(slot.part)));
        }
        if next.intent == Intent::Exclusive {
            // Captured work is covered by its graph, and a capture covers no running work.
            self.slots
                .retain(|slot| !slot.is_exact() || (capture.is_some() && slot.capture.is_none()));
        }
        let (stream, intent) = (next.stream, next.intent.as_noted());
        let is_fenced = capture.is_none() && !matches!(mark, Mark::Lazy { .. });
        let writes_all = intent == Intent::Write && next.part == Part::WHOLE;
        if is_fenced && writes_all && home.is_some_and(|h| h.stream.raw == stream) {
            self.inherited = CLEAN;
        }
        self.slots.push(Slot {
            stream,
            intent,
            part,
            capture,
            mark,
            number: SlotNumber(self.noted),
            stream_id: None,
        });
        self.noted += 1;
        self.slots.last_mut().expect("just pushed")
    }
}

impl Slot {
    /// Whether `next` could take this slot over. A per-thread stream takes the fenced slot of a thread that
    /// has exited, so that a block which outlives many threads has a bounded number.
    fn is_like(&self, next: &Use, capture: Option<u64>) -> bool {
        let fold = |raw: RawStream| (raw.context, raw.handle, raw.thread.map(ThreadId::index));
        let same_stream = match (&self.mark, &next.tracking) {
            (Mark::Eager(_), Tracking::Offered(_)) | (Mark::Final(_), Tracking::Promised) => {
                fold(self.stream) == fold(next.stream)
            }
            (Mark::Lazy { untracked: false, .. }, Tracking::Lazy(_))
            | (Mark::Lazy { untracked: true, .. }, Tracking::Untracked(_)) => {
                self.stream == next.stream
            }
            _ => false,
        };
        let same_kind = self.intent == next.intent.as_noted();
        same_stream && same_kind && self.capture.is_some() == capture.is_some()
    }

    /// Whether whoever has waited for the slot's fence has waited for all its work.
    fn is_exact(&self) -> bool {
        self.intent != Intent::Unordered && !matches!(self.mark, Mark::Lazy { .. })
    }

    /// Lets go of a stream that the program has dropped, and then of the slot once its work has run.
    fn is_still_needed(&mut self) -> bool {
        if let Mark::Lazy { stream, .. } = &self.mark
            && stream.is_abandoned()
            && let Ok(Some(fence)) = stream.fence(Need::AvoidGrowth, None)
        {
            (self.mark, self.capture) = (Mark::Final(fence.into()), None);
        }
        // To query an event that was recorded in a capture would break it.
        self.capture.is_some()
            || !matches!(&self.mark, Mark::Final(milestone) if milestone.has_passed() == Ok(true))
    }

    /// Unordered work needs no borrow, and may be queued at any time.
    fn on_borrow_over(&mut self) {
        if let Mark::Lazy { fence, is_borrow_over: is_over @ false, .. } = &mut self.mark {
            (*fence, *is_over) = (None, self.intent != Intent::Unordered);
        }
    }

    /// `None` if the stream has begun or ended a capture since, and so cannot be fenced.
    fn fence(&mut self) -> Result<Option<&Fence>> {
        match &mut self.mark {
            Mark::Eager(fence) | Mark::Final(Milestone { fence, .. }) => Ok(Some(fence)),
            Mark::Lazy { stream, fence, is_borrow_over, .. } => {
                if fence.is_none() || !*is_borrow_over {
                    *fence = stream.fence(Need::Order, self.capture)?;
                }
                Ok(fence.as_ref())
            }
        }
    }
}
