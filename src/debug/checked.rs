//! Checked mode: guards round each block, and poison in it once it is freed.
//!
//! A freed block is *waiting* until no other stream or graph can touch it. Then its guards are
//! verified and it is poisoned. It *rests* until newer ones push it out, when its poison is verified
//! and the cache gets it back. Meanwhile it is pending, and pressure or a trim ends its rest.
//!
//! The steps for device memory are kernels on the home stream, so nothing here waits for the GPU
//! but [`Checking::check`].

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::damage::Checker;
use crate::backend::inspect::{Inspector, Job, Step};
use crate::backend::{RawStream, StreamKind, about_to_poll};
use crate::cache::{Cache, FreedBlock, PendingBlock};
use crate::error::Result;
use crate::order::{Awake, CLEAN, Cover, Home, Need, Wait};
use crate::stats::Allocation;
use crate::store::{FreedOn, OwnWork};
use crate::sync::spin_until;
use crate::sync::unmodelled::Mutex;

/// How much may rest on one cache. A larger block rests alone, until the next is freed.
const REST_BYTES: usize = 64 << 20;
const REST_BLOCKS: usize = 256;
/// The driver blocks a launch when about a thousand are queued. A drop stays well clear of that.
const MAX_BACKLOG: u64 = 256;
/// The program's own launches cannot be counted, but no thread queues a thousand in this time.
const TIME_TO_FILL_A_QUEUE: Duration = Duration::from_millis(1);

/// Checked mode for one store.
pub(super) struct Checked {
    checker: Arc<Checker>,
    /// By the cache's address.
    withheld: Mutex<HashMap<usize, Withheld>>,
}

/// Guards that have been painted, or will be once the cache's timeline has passed `stamp`.
#[derive(Clone, Copy)]
pub(super) struct Guards {
    job: Job,
    /// The cache's address, only to compare.
    cache: usize,
    stamp: u64,
}

/// The freed blocks that checked mode keeps from one cache.
#[derive(Default)]
struct Withheld {
    waiting: VecDeque<Suspect>,
    resting: VecDeque<Suspect>,
    resting_bytes: usize,
    /// The stamp of the latest step.
    newest: u64,
    /// When the stream was seen with no work, and whether the last look waited for that in vain.
    idle_at: Option<Instant>,
    is_behind: bool,
}

struct Suspect {
    block: PendingBlock,
    job: Job,
    /// `Retire` while it waits, and `VerifyPoison` while it rests.
    next: Step,
}

/// Who is at work on a cache, which decides what may be queued on its stream.
#[derive(Clone, Copy, PartialEq)]
enum Caller {
    /// It has the stream, and may block as any launch can.
    Request,
    /// It knows that the stream still exists.
    Free,
    Stranger,
}

enum Outcome {
    /// The step has run, or will have once the timeline has passed this stamp.
    Done(u64),
    NotNow,
    /// A capture began just then, so a graph may run the step at any time.
    Captured,
}

/// Checked mode on one cache, which the caller keeps from being retired.
pub(super) struct Checking<'a> {
    cache: &'a Cache,
    checker: &'a Checker,
    withheld: &'a Mutex<HashMap<usize, Withheld>>,
    home: Option<Arc<Home>>,
    _awake: Option<Awake>,
}

impl Checked {
    pub(super) fn new(checker: Arc<Checker>) -> Self {
        Self { checker, withheld: Mutex::default() }
    }

    pub(super) fn checker(&self) -> &Arc<Checker> {
        &self.checker
    }

    /// `None` while the cache is asleep, since there is no memory to look at.
    pub(super) fn on<'a>(&'a self, cache: &'a Cache) -> Option<Checking<'a>> {
        let (Self { checker, withheld }, home) = (self, cache.home());
        // A device cache with no home is vacant, and another thread may be about to bind it.
        let is_bound = home.is_some() || checker.inspector.is_none();
        let _awake = home.as_deref().map_or(Ok(None), Home::stay_awake).ok()?;
        is_bound.then_some(Checking { cache, checker, withheld, home, _awake })
    }
}

impl Checking<'_> {
    /// Gives a new block guards, unless its stream is capturing: the graph might never run.
    pub(super) fn paint(&self, block: &Allocation, front: usize) -> (OwnWork, Option<Guards>) {
        let (len, holder) = (block.requested_bytes, self.checker.holder(block));
        let back = block.reserved_bytes - front - len;
        let job = Job { address: block.address as usize, len, front, back, holder };
        match self.run(job, Step::Paint, Caller::Request) {
            Outcome::Done(stamp) => {
                (OwnWork::Until(stamp), Some(Guards { job, cache: self.id(), stamp }))
            }
            Outcome::Captured => (OwnWork::Unfenced, None),
            Outcome::NotNow => (OwnWork::Nothing, None),
        }
    }

    /// Moves the freed blocks along, before a request.
    pub(super) fn tend(&self) {
        self.advance(Caller::Request);
    }

    /// Takes a block that is being freed.
    pub(super) fn receive(&self, block: FreedBlock, Guards { job, .. }: Guards, on: FreedOn) {
        let block = self.cache.lock().withhold(block);
        self.held(|held| held.waiting.push_front(Suspect { block, job, next: Step::Retire }));
        self.advance(if on == FreedOn::Home { Caller::Free } else { Caller::Stranger });
    }

    /// It stops at the first block that must go on waiting, which goes to the back.
    fn advance(&self, caller: Caller) {
        while let Some(mut suspect) = self.held(|held| held.waiting.pop_front()) {
            suspect.poll(Need::AvoidGrowth);
            if self.checker.is_in_audit() || !self.step(&mut suspect, caller) {
                self.put(suspect);
                break;
            }
            self.put(suspect);
        }
        while let Some(mut suspect) = self.held(Withheld::take_surplus) {
            let stays = self.checker.is_in_audit()
                || !self.step(&mut suspect, caller)
                    && self.held(|held| held.has_room_for(&suspect));
            if stays {
                self.held(|held| held.rest(suspect, VecDeque::push_front));
                break;
            }
            self.cache.release(suspect.block);
        }
        self.checker.collect();
    }

    /// Gives the cache every block that nothing can touch. One that cannot be inspected now goes
    /// without, since a request may need it.
    pub(super) fn relieve(&self, need: Need) {
        for mut suspect in self.held(Withheld::take_all) {
            suspect.poll(need);
            if self.checker.is_in_audit() || !suspect.block.waits.is_empty() {
                self.put(suspect);
                continue;
            }
            let is_idle =
                |stamp| self.home.as_ref().is_some_and(|home| self.has_passed(home, stamp));
            if !self.step(&mut suspect, Caller::Stranger) && is_idle(suspect.block.stamp) {
                _ = self.run_now(suspect.job, suspect.next);
            }
            self.cache.release(suspect.block);
        }
    }

    /// Waits for the cache's stream, and inspects its freed blocks and those of `live` that are its own.
    pub(super) fn check(&self, live: &[Guards]) -> Result<()> {
        let (suspects, newest) = self.held(|held| (held.take_all(), held.newest));
        let now = self.home.as_ref().map_or(CLEAN, |home| home.timeline.now());
        let mut outcome = self.wait_until(now).and(self.wait_until(newest)).map(drop);
        for mut suspect in suspects {
            outcome = outcome.and_then(|()| self.check_freed(&mut suspect));
            self.put(suspect);
        }
        outcome?;
        for guards in live.iter().filter(|guards| guards.cache == self.id()) {
            if self.wait_until(guards.stamp)? {
                self.run_now(guards.job, Step::VerifyGuards)?;
            }
        }
        Ok(())
    }

    fn check_freed(&self, suspect: &mut Suspect) -> Result<()> {
        let _polling = about_to_poll();
        suspect.poll(Need::Pressure);
        for wait in &suspect.block.waits {
            if let Wait::Fence(_, milestone) = wait {
                milestone.wait()?;
            }
        }
        suspect.poll(Need::Pressure);
        if suspect.block.waits.is_empty() && self.wait_until(suspect.block.stamp)? {
            // Another audit may have this block among its live ones, and reads only its guards.
            self.run_now(suspect.job, suspect.next)?;
            suspect.next = Step::VerifyPoison;
        }
        Ok(())
    }

    /// Returns false if the stream cannot be fenced now.
    fn wait_until(&self, stamp: u64) -> Result<bool> {
        let Some(home) = self.home.as_ref().filter(|home| home.graph.is_none()) else {
            return Ok(true);
        };
        match home.timeline.cover(stamp, Need::Pressure)? {
            Cover::Nothing => Ok(true),
            Cover::Fence(fence) => fence.wait().and_then(|()| home.timeline.poll()).map(|_| true),
            Cover::Unreachable => Ok(false),
        }
    }

    /// Runs or queues the block's next step, and says whether it could.
    fn step(&self, suspect: &mut Suspect, caller: Caller) -> bool {
        if !suspect.block.waits.is_empty() {
            return false;
        }
        match self.run(suspect.job, suspect.next, caller) {
            Outcome::Done(stamp) => {
                (suspect.block.stamp, suspect.next) = (stamp, Step::VerifyPoison);
                return true;
            }
            Outcome::Captured => suspect.block.waits.push(Wait::Forever),
            Outcome::NotNow => {}
        }
        false
    }

    fn run(&self, job: Job, step: Step, caller: Caller) -> Outcome {
        let (Some(inspector), Some(home)) = (&self.checker.inspector, &self.home) else {
            return self.run_now(job, step).map_or(Outcome::NotNow, |()| Outcome::Done(CLEAN));
        };
        let stream = &home.stream;
        let is_running = || stream.driver.is_running(stream.raw) == Ok(true);
        let is_named = match caller {
            Caller::Request => true,
            Caller::Free => {
                stream.kind != StreamKind::Framework
                    && (home.timeline.eager || stream.is_used_here())
            }
            // The stream may be gone, or about to capture.
            Caller::Stranger => stream.kind == StreamKind::Kept && stream.is_used_here(),
        };
        if !is_named || stream.is_another_threads() || home.graph.is_some() || !is_running() {
            return Outcome::NotNow;
        }
        if caller != Caller::Request && !self.has_room(&**inspector, stream.raw) {
            return Outcome::NotNow;
        }
        // SAFETY: the block is not reused, except in this stream's order, before the stamp has passed.
        if unsafe { inspector.run(Some(stream.raw), job, step) }.is_err() {
            return Outcome::NotNow;
        }
        if !is_running() {
            return Outcome::Captured;
        }
        let stamp = home.timeline.stamp_free(job.len);
        self.held(|held| held.newest = held.newest.max(stamp));
        Outcome::Done(stamp)
    }

    /// Whether a launch on the stream would return at once.
    fn has_room(&self, inspector: &dyn Inspector, stream: RawStream) -> bool {
        let (idle_at, is_behind) = self.held(|held| (held.idle_at, held.is_behind));
        if idle_at.is_none_or(|then| then.elapsed() > TIME_TO_FILL_A_QUEUE) {
            let time = if is_behind { Duration::ZERO } else { TIME_TO_FILL_A_QUEUE };
            let is_idle = spin_until(time, || inspector.is_idle(stream));
            self.held(|held| {
                (held.idle_at, held.is_behind) = (is_idle.then(Instant::now), !is_idle)
            });
            if !is_idle {
                return false;
            }
        }
        inspector.backlog() < MAX_BACKLOG
    }

    /// No queued work can touch the parts of the block that the step does.
    fn run_now(&self, job: Job, step: Step) -> Result<()> {
        // SAFETY: the caller has taken the block off its queue or is allocating it, or else an audit
        // keeps it from reuse and the step is for its guards, which are not the program's.
        unsafe {
            match &self.checker.inspector {
                Some(inspector) => return inspector.run(None, job, step),
                None => {
                    let findings = job.run_on_host(step);
                    self.checker.note(|| findings);
                }
            }
        }
        Ok(())
    }

    fn put(&self, suspect: Suspect) {
        match suspect.next {
            _ if Wait::any_is_endless(&suspect.block.waits) => self.cache.release(suspect.block),
            Step::Retire => self.held(|held| held.waiting.push_back(suspect)),
            _ => self.held(|held| held.rest(suspect, VecDeque::push_back)),
        }
    }

    fn held<R>(&self, change: impl FnOnce(&mut Withheld) -> R) -> R {
        change(self.withheld.lock().entry(self.id()).or_default())
    }

    fn id(&self) -> usize {
        std::ptr::from_ref(self.cache).addr()
    }

    /// At exit it gives the stream a moment.
    fn has_passed(&self, home: &Home, stamp: u64) -> bool {
        let left = self
            .checker
            .exit_deadline
            .get()
            .map(|end| end.saturating_duration_since(Instant::now()));
        left.inspect(|_| _ = home.timeline.cover(stamp, Need::Order));
        spin_until(left.unwrap_or_default(), || {
            home.timeline.poll().is_ok_and(|passed| passed >= stamp)
        })
    }
}

impl Suspect {
    fn poll(&mut self, need: Need) {
        let waits = std::mem::take(&mut self.block.waits);
        self.block.waits = waits.into_iter().filter_map(|wait| wait.poll(need)).collect();
    }
}

impl Withheld {
    fn rest(&mut self, suspect: Suspect, push: fn(&mut VecDeque<Suspect>, Suspect)) {
        self.resting_bytes += suspect.block.extent.len;
        push(&mut self.resting, suspect);
    }

    fn take_surplus(&mut self) -> Option<Suspect> {
        let count = self.resting.len();
        let is_full = count > REST_BLOCKS || count > 1 && self.resting_bytes > REST_BYTES;
        let oldest = if is_full { self.resting.pop_front() } else { None };
        oldest.inspect(|suspect| self.resting_bytes -= suspect.block.extent.len)
    }

    /// A block whose poison cannot be verified now may stay on, within twice the usual bounds.
    fn has_room_for(&self, suspect: &Suspect) -> bool {
        suspect.block.waits.is_empty()
            && self.resting.len() < 2 * REST_BLOCKS
            && self.resting_bytes + suspect.block.extent.len <= 2 * REST_BYTES
    }

    fn take_all(&mut self) -> Vec<Suspect> {
        self.resting_bytes = 0;
        self.resting.drain(..).chain(self.waiting.drain(..)).collect()
    }
}
