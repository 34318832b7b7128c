//! The queued work that can touch one live block.

use std::sync::Arc;

use super::stream::{Need, Stream};
use super::timeline::{CLEAN, Cover, Timeline};
use super::wait::Wait;
use crate::backend::{AnyStream, Capture, Driver, Fence, Graph, RawStream};
use crate::error::{Error, Result, code};
use crate::sync::Mutex;

/// With this many slots, a block looks for some to drop before it adds one.
const CROWD: usize = 8;

/// Work that must be waited for is on a stream that has begun a capture since.
const CANNOT_FENCE: Error =
    Error::Driver { call: "fencing earlier work", code: code::CAPTURE_UNSUPPORTED };

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intent {
    Read,
    Write,
    /// A write by the block's only borrower. Earlier uses can then be forgotten, since this one
    /// waits for them and nobody holds their fences.
    Exclusive,
    /// The caller orders the work. The block must only outlast it.
    Unordered,
}

impl Intent {
    fn conflicts_with(self, other: Self) -> bool {
        self != Self::Unordered
            && other != Self::Unordered
            && (self, other) != (Self::Read, Self::Read)
    }
}

/// How the pool will learn that a use has finished.
#[derive(Clone, Copy)]
pub(crate) enum Proof<'a> {
    /// The caller gets a fence, and records it after the work whatever happens.
    Promised,
    /// cudarc gets a fence, and records it after the work, if the work is ever queued.
    Offered,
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
    pub proof: Proof<'a>,
}

/// The latest use of one kind on one stream. Stream order covers the earlier ones.
struct Slot {
    stream: RawStream,
    intent: Intent,
    /// The graph that the work went into, instead of running.
    capture: Option<u64>,
    mark: Mark,
}

enum Mark {
    /// Callers borrow the fence for as long as they borrow the block. So it is recorded again for
    /// each use, and dropped only by an exclusive use or with the block.
    Eager(Fence),
    /// `fence` was recorded after the latest use was announced.
    Lazy { stream: Arc<Stream>, fence: Option<Fence>, untracked: bool },
    /// A lazy use of a stream that the program has dropped since.
    Last(Fence),
}

struct State {
    slots: Vec<Slot>,
    graphs: Vec<Arc<Graph>>,
    /// The stamp with which the block's last owner freed it, until a slot covers that work too.
    inherited: u64,
    /// Some work was queued without a fence.
    lost_track: bool,
    /// The block is being freed in the order of a stream that has a slot, and not of its home.
    left_home: bool,
}

/// Orders the uses of a block across streams: a read after writes, a write after everything.
pub(crate) struct Uses(Mutex<State>);

impl Uses {
    pub(crate) fn new(inherited: u64) -> Self {
        let (slots, graphs) = Default::default();
        Self(Mutex::new(State { slots, graphs, inherited, lost_track: false, left_home: false }))
    }

    /// Makes the stream wait for the earlier uses that conflict with this one, and notes it.
    pub(crate) fn begin(
        &self,
        driver: &Arc<dyn Driver>,
        home: Option<&Timeline>,
        next: Use,
    ) -> Result<Option<Fence>> {
        let graph = match driver.capture(next.stream)? {
            Capture::Off => None,
            Capture::On(graph) => Some(graph),
            Capture::Blocked => match (next.intent, next.proof) {
                // The work may be queued already.
                (Intent::Unordered, Proof::Lazy(_)) => None,
                (Intent::Unordered, _) => return Err(CANNOT_FENCE),
                // The driver is about to refuse it.
                _ => return Ok(None),
            },
        };
        let capture = graph.as_ref().map(|graph| graph.id);
        let at_home = home.is_some_and(|home| home.stream.raw == next.stream);
        let in_home_graph = home.and_then(|home| home.graph.as_ref()).map(|own| own.id) == capture;

        let mut state = self.0.lock();
        if let Some(graph) = graph
            && !(at_home && in_home_graph)
        {
            state.graphs.retain(|held| held.id != graph.id && !held.is_gone());
            state.graphs.push(graph);
        }
        if let Some(home) = home
            && !at_home
            && state.inherited != CLEAN
            && next.intent != Intent::Unordered
            && !matches!(next.proof, Proof::None)
        {
            let cover = match capture {
                None => home.cover(state.inherited, Need::Order)?,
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
        // A borrowed home may have been destroyed, if this use is what frees the block.
        let is_surely_home = at_home && next.intent != Intent::Unordered;
        state.wait_for_conflicts(&next, capture, is_surely_home)?;
        let covers_past = capture.is_none()
            && at_home
            && matches!(next.intent, Intent::Write | Intent::Exclusive);
        let home_stream = home.filter(|_| at_home).map(|home| &home.stream);
        let fence = state.note(driver, home_stream, next, capture)?;
        if covers_past && fence.is_some() {
            state.inherited = CLEAN;
        }
        Ok(fence)
    }

    /// Puts the block in quarantine when it is freed.
    pub(crate) fn lose_track(&self) {
        self.0.lock().lost_track = true;
    }

    pub(crate) fn leave_home(&self) {
        self.0.lock().left_home = true;
    }

    pub(crate) fn has_left_home(&self) -> bool {
        self.0.lock().left_home
    }

    /// Blocks until the CPU may use the block with `intent`. After a failure it still waits for all
    /// that it can.
    pub(crate) fn wait_on_host(&self, intent: Intent) -> Result<()> {
        let mut state = self.0.lock();
        // The pool cannot tell whether unordered work writes, and the CPU is in no stream.
        let matters = |slot: &&mut Slot| {
            slot.capture.is_none() && (intent != Intent::Read || slot.intent != Intent::Read)
        };
        let fence = |slot: &mut Slot| slot.fence()?.cloned().ok_or(CANNOT_FENCE);
        let fences: Vec<_> = state.slots.iter_mut().filter(matters).map(fence).collect();
        let lost = state
            .lost_track
            .then_some(Error::Driver { call: "an earlier fence", code: code::INVALID_HANDLE });
        drop(state);
        fences.into_iter().map(|fence| fence?.wait()).fold(lost.map_or(Ok(()), Err), Result::and)
    }

    /// Forgets the uses that have run. The caller is the only borrower, and has waited for them all.
    pub(crate) fn forget_finished(&self) {
        self.0.lock().slots.retain(|slot| !slot.is_exact());
    }

    /// What a freed block must wait for, beyond the order of its home stream.
    pub(crate) fn waits_at_free(uses: Option<&Self>, home: Option<&Timeline>) -> Vec<Wait> {
        let mut waits = Vec::new();
        if let Some(home) = home.filter(|home| home.stream.is_another_threads()) {
            match home.fence_stranger() {
                Ok(fence) => waits.extend(fence.map(|fence| Wait::Fence(home.stream.raw, fence))),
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
            Mark::Eager(fence) | Mark::Last(fence) => Wait::Fence(slot.stream, fence),
            // An earlier fence may have been recorded between the announcement and the work.
            Mark::Lazy { stream, .. } => Wait::for_stream(stream, Need::Free),
        }));
        waits
    }
}

impl State {
    /// A capturing stream cannot wait for work outside its graph, nor the other way round: the
    /// program orders a graph's launches.
    fn wait_for_conflicts(
        &mut self,
        next: &Use,
        capture: Option<u64>,
        at_home: bool,
    ) -> Result<()> {
        for slot in self.slots.iter_mut().filter(|slot| slot.capture == capture) {
            // A handle that nothing keeps alive may have passed to a new stream.
            let certain = at_home || matches!(slot.mark, Mark::Lazy { .. });
            let is_untracked = matches!(slot.mark, Mark::Lazy { untracked: true, .. });
            let is_the_programs = match next.proof {
                Proof::Promised | Proof::Lazy(_) => false,
                Proof::Offered | Proof::Untracked(_) => is_untracked,
                Proof::None => matches!(slot.mark, Mark::Lazy { .. }),
            };
            let must_wait = slot.intent.conflicts_with(next.intent) || slot.serves(next, capture);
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

    fn note(
        &mut self,
        driver: &Arc<dyn Driver>,
        home: Option<&Arc<Stream>>,
        next: Use,
        capture: Option<u64>,
    ) -> Result<Option<Fence>> {
        let place = self.slots.iter().position(|slot| slot.serves(&next, capture));
        let Use { stream, intent, proof } = next;
        let (mark, fence) = match (proof, place.map(|place| &self.slots[place])) {
            (Proof::None, _) => return Ok(None),
            (proof @ (Proof::Lazy(stream) | Proof::Untracked(stream)), slot) => {
                let stream = match (slot, home) {
                    (Some(Slot { mark: Mark::Lazy { stream, .. }, .. }), _) | (_, Some(stream)) => {
                        stream.clone()
                    }
                    _ => Stream::hold(driver, stream)?,
                };
                let untracked = matches!(proof, Proof::Untracked(_));
                (Mark::Lazy { stream, fence: None, untracked }, None)
            }
            (proof, slot) => {
                let (fence, is_current) = match slot {
                    Some(Slot { mark: Mark::Eager(fence), capture: earlier, .. }) => {
                        (fence.clone(), *earlier == capture)
                    }
                    _ => (driver.event(stream.context, capture.is_some())?, false),
                };
                // Until the caller records it, the fence must still stand for what came before,
                // unless the caller is sure to record it before anyone else can look.
                let settled = match (intent, proof) {
                    (Intent::Exclusive, Proof::Promised) => true,
                    (Intent::Exclusive, _) => is_current && self.slots.len() == 1,
                    _ => is_current,
                };
                if !settled {
                    fence.record(stream)?;
                }
                (Mark::Eager(fence.clone()), Some(fence))
            }
        };
        match place {
            Some(place) => _ = self.slots.swap_remove(place),
            None if self.slots.len() >= CROWD => self.slots.retain_mut(Slot::is_still_needed),
            None => {}
        }
        if intent == Intent::Exclusive {
            // Captured work is covered by its graph, and a capture covers no running work.
            self.slots
                .retain(|slot| !slot.is_exact() || (capture.is_some() && slot.capture.is_none()));
        }
        let intent = if intent == Intent::Exclusive { Intent::Write } else { intent };
        self.slots.push(Slot { stream, intent, capture, mark });
        Ok(fence)
    }
}

impl Slot {
    /// Whether `next` takes this slot over. Per-thread streams share eager slots now and then, so
    /// that a block which outlives many threads has a bounded number.
    fn serves(&self, next: &Use, capture: Option<u64>) -> bool {
        let fold = |raw: RawStream| RawStream { thread: raw.thread % 256, ..raw };
        let same_stream = match (&self.mark, &next.proof) {
            (Mark::Eager(_), Proof::Promised | Proof::Offered) => {
                fold(self.stream) == fold(next.stream)
            }
            (Mark::Lazy { untracked: false, .. }, Proof::Lazy(_))
            | (Mark::Lazy { untracked: true, .. }, Proof::Untracked(_)) => {
                self.stream == next.stream
            }
            _ => false,
        };
        let intent = if next.intent == Intent::Exclusive { Intent::Write } else { next.intent };
        same_stream && self.intent == intent && self.capture.is_some() == capture.is_some()
    }

    /// Whether whoever has waited for the slot's fence has waited for all its work.
    fn is_exact(&self) -> bool {
        self.intent != Intent::Unordered && !matches!(self.mark, Mark::Lazy { .. })
    }

    /// Lets go of a stream that the program has dropped, and then of the slot once its work has run.
    fn is_still_needed(&mut self) -> bool {
        if let Mark::Lazy { stream, .. } = &self.mark
            && stream.is_abandoned()
            && let Ok(Some(fence)) = stream.fence(Need::Thrift, None)
        {
            (self.mark, self.capture) = (Mark::Last(fence), None);
        }
        !matches!(&self.mark, Mark::Last(fence) if fence.has_passed() == Ok(true))
    }

    /// `None` if the stream has begun or ended a capture since, and so cannot be fenced.
    fn fence(&mut self) -> Result<Option<&Fence>> {
        match &mut self.mark {
            Mark::Eager(fence) | Mark::Last(fence) => Ok(Some(fence)),
            Mark::Lazy { stream, fence, .. } => {
                // Unordered work may be queued at any time after it is announced.
                if fence.is_none() || self.intent == Intent::Unordered {
                    *fence = stream.fence(Need::Order, self.capture)?;
                }
                Ok(fence.as_ref())
            }
        }
    }
}
