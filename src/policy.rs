//! The allocator's judgement: how much to take, whom to take it from, and whether to wait.
//!
//! Nothing here takes a lock, reads a clock or calls a driver. The constants trade speed against
//! footprint, and none of them affects correctness. The driver's costs are those of an H200. To judge
//! a change, run `tests/scenarios/footprint.rs` and the benchmark rows that are named here.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

/// The size of a page of host memory, and of the smallest page that any device maps.
pub(crate) const BASE_PAGE: usize = 2 << 20;
/// A device page costs about 40 µs to map and 35 to give back, whatever its size. Larger pages also
/// strand more memory beside each live block.
pub(crate) const LARGE_PAGE: usize = 8 << 20;
pub(crate) const HUGE_PAGE: usize = 64 << 20;

/// By how much a device's heap grows at least. Only a large device with no limit can afford what large
/// pages strand.
pub(crate) fn device_step(capacity: usize, limit: Option<usize>) -> usize {
    if limit.is_none() && capacity >= 8 << 30 { LARGE_PAGE } else { BASE_PAGE }
}

/// The largest page for a new block. An idle range between live blocks strands about a page, so pages are a
/// small part of their block, and a tiny one of all that the heap may have. What is allocated before anything
/// is freed tends to stay, so larger ones strand nothing there (`cold/grow`).
pub(crate) fn device_page(len: usize, is_loading: bool, step: usize, ceiling: usize) -> usize {
    let wished = match len {
        ..SMALL => step,
        _ if is_loading && len >= 4 * HUGE_PAGE => HUGE_PAGE,
        _ if is_loading => (len / 8).max(step),
        _ => (len / 8).min(step).max(len / 64),
    };
    1 << wished.min((ceiling / 512).max(step)).clamp(BASE_PAGE, HUGE_PAGE).ilog2()
}

/// Before growing by this much, the heap asks whether the driver has it. The question takes 5 µs.
pub(crate) const WORTH_ASKING: usize = 64 << 20;

/// The size of a new segment for a block of `len`. Where more blocks like it would leave much of each
/// segment empty, segments grow with the heap to hold several.
pub(crate) fn segment(len: usize, step: usize, reserved: usize) -> usize {
    let plain = len.next_multiple_of(step);
    if plain % len <= plain / 32 {
        return plain;
    }
    ((reserved / 16).min(64 << 20) / len * len).next_multiple_of(step).max(plain)
}

/// Blocks under this size are *small*: a cache gets memory for them by the span, and they have addresses
/// of their own, so that they do not lodge between large ones.
pub(crate) const SMALL: usize = 1 << 20;
/// A size class keeps at most this many freed blocks whole, and no more than fit in [`SMALL`] bytes.
pub(crate) const STACK_DEPTH: usize = if cfg!(loom) { 1 } else { 32 };

/// How much a cache with `live` bytes takes from the heap for a block of `len`. A span grows with the
/// cache, so that a quiet stream holds little and a busy one seldom misses. It holds a whole number of
/// such blocks.
pub(crate) fn span(len: usize, live: usize) -> usize {
    ((live / 8).clamp(64 << 10, SMALL) / len).max(1) * len
}

/// How much the heap reserves before it works to avoid growth, given the most that was live at once. By
/// default the constant part spares small programs that work.
pub(crate) fn allowance(peak: usize, slack: Option<f64>, step: usize) -> usize {
    match slack {
        Some(slack) => (peak as f64 * (1.0 + slack)) as usize,
        None => {
            // It takes more moves to clear the same room in base pages.
            let most = if step == BASE_PAGE { 48 << 20 } else { 3 * step };
            peak.saturating_add(peak / 40 + (peak / 9).clamp(3 * step, most))
        }
    }
}

/// The same for segments, whose release stalls the whole device.
pub(crate) fn segment_allowance(peak: usize) -> usize {
    peak.saturating_add(peak / 2 + 4 * BASE_PAGE)
}

/// How many pages may move just to keep the heap small, where no slack was set. Moves that never die down
/// mean that the heap should grow. So it earns them by growing, and then only at a trickle.
#[derive(Default)]
pub(crate) struct MoveBudget {
    earned: usize,
    spent: usize,
    last_paid: Option<Instant>,
}

impl MoveBudget {
    const AT_FIRST: usize = 256;
    /// A move takes about 60 µs, so these cost a program 0.3% of its time.
    const EVERY: Duration = Duration::from_millis(20);

    /// Returns false if the budget is spent. The search for pages counts as a move.
    pub(crate) fn try_spend(&mut self, now: Instant) -> bool {
        let last_paid = self.last_paid.get_or_insert(now);
        let due = ((now - *last_paid).as_millis() / Self::EVERY.as_millis()) as usize;
        if due > 0 {
            *last_paid = now;
            self.earned += due.min(Self::AT_FIRST);
        }
        let has_some = self.spent < Self::AT_FIRST + self.earned;
        self.spent += usize::from(has_some);
        has_some
    }

    /// Moves under pressure are not the program's choice, so they leave no debt.
    pub(crate) fn on_mapped(&mut self, new_pages: usize, moved_pages: usize) {
        self.earned += new_pages;
        self.spent = (self.spent + moved_pages).min(Self::AT_FIRST + self.earned);
    }
}

/// Growth looks at this many of the longest free ranges for one to extend, and a miss at this many other
/// caches. So neither gets slower as the pool fills.
pub(crate) const CANDIDATES: usize = 32;
/// A cache keeps this much whatever others need, short of pressure, so that a thousand quiet streams can
/// all stay warm (`streams/small/1000`).
pub(crate) const KEPT: usize = 256 << 10;
/// When caches that hold large blocks have made the heap grow beyond its allowance, each hands its finished
/// ones to the free list before it takes another. That packs them as one stream would, and costs an event
/// and a query each time. It stops after this many requests, and much sooner if its work is not finishing.
pub(crate) const SHARED_REQUESTS: u32 = 1 << 17;
pub(crate) const COST_OF_A_BUSY_TRY: u32 = 64;
/// A free polls its cache's pending blocks after this many more have come, and one poll frees at most
/// twice as many. That bounds both the events in use and the time of a call.
pub(crate) const POLL_EVERY: usize = 256;
/// Once threads have waited for a cache's lock this often, each gets a cache of its own for small blocks.
pub(crate) const CONTENDED: usize = 32;

/// Caches that are in use are left alone until together they have more than this to give.
pub(crate) const WORTH_RECLAIMING: usize = 4 << 20;

/// The idle bytes of another thread's stream that no fence covers, from small blocks and from large.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Unfenced {
    pub small: usize,
    pub large: usize,
}

impl Unfenced {
    /// Whether they are so few that they may stay until that thread fences them.
    pub(crate) fn may_stay(self) -> bool {
        self.large == 0 && self.small <= WORTH_RECLAIMING
    }
}

/// A cache that allocates within this time is at work, and would soon want its memory back.
pub(crate) const AT_WORK_WITHIN: Duration = Duration::from_micros(5);

/// A cache, as another one sees it before the heap grows.
pub(crate) struct Candidate {
    pub live: usize,
    /// Idle or pending.
    pub unused: usize,
    /// Whether it has allocated since the last such look.
    pub is_active: bool,
}

impl Candidate {
    /// The shortest free range that the cache should give up, unless it should keep them all.
    ///
    /// In a cache that is mostly full, shorter ranges are the gaps that its own churn leaves and fills, and
    /// to take them would splinter both caches (`device/churn/16`).
    pub(crate) fn shortest_spare_range(&self) -> Option<usize> {
        let len = match self.is_active {
            _ if self.unused >= self.live / 4 * 3 => 0,
            true => 64 << 20,
            false => (self.live / 16).clamp(32 << 10, 16 << 20),
        };
        (self.unused > KEPT).then_some(len)
    }
}

/// Whether to look for the caches of streams that the program has dropped. A sweep visits every cache,
/// so it waits until their number has doubled.
pub(crate) fn is_sweep_due(caches: usize, after_last_sweep: usize) -> bool {
    caches >= 2 * after_last_sweep + 4
}

/// How long `trim` gives queued work to finish, and a request gives a thread to fence its stream.
pub(crate) const TRIM_GRACE: Duration = Duration::from_millis(50);
/// Long enough for a fence on an idle stream to pass.
pub(crate) const GENTLE_GRACE: Duration = Duration::from_micros(500);
/// A segment cannot move, so a request that needs one back gives its work this long to finish.
pub(crate) const SEGMENT_GRACE: Duration = Duration::from_secs(1);
/// A program on plain cudarc gets freed memory back whatever is still queued, so a request to a global
/// pool gives queued work this long.
pub(crate) const GLOBAL_GRACE: Duration = Duration::from_secs(10);

/// Once the first waiter has seen no progress for this long, smaller requests may pass it. Their threads
/// may hold what it is waiting for.
pub(crate) const STALLED: Duration = Duration::from_millis(100);

/// The bytes that keep a request out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Obstacles {
    /// Those that the end of all queued work would not free.
    pub lasting: usize,
    /// Whether some freed memory is behind a fence that has not passed.
    pub awaits_work: bool,
    /// Whether some idle memory is out of reach until the thread of its stream fences it, or exits.
    pub awaits_a_thread: bool,
    /// Whether some cache's stream is another thread's.
    pub has_other_threads: bool,
}

impl Obstacles {
    /// Whether `len` bytes will fit once the queued work has run.
    pub(crate) fn will_yield_to_work(self, len: usize, ceiling: usize) -> bool {
        len + self.lasting <= ceiling
    }
}

/// The most pinned memory that a pool's copies borrow at once. It leaves the program most of a limit.
pub(crate) fn staging_budget(pinned_ceiling: usize) -> usize {
    (pinned_ceiling / 4).min(64 << 20)
}

/// With `--pin-on-use`, smaller requests are pinned at once, since each registration is a slow call.
pub(crate) const WORTH_LEAVING_PAGEABLE: usize = 256 << 10;
/// How much of what was pinned in place stays so after its free.
pub(crate) const MOST_SPARE_PINNED: usize = 1 << 30;

/// With `--no-wait`, a free waits after all once more than this is pending. A program that frees behind a long
/// kernel could otherwise take all the memory there is.
pub(crate) fn most_deferred(peak: usize) -> usize {
    peak.max(2 * BACKLOG_CHECKED_EVERY)
}
pub(crate) const BACKLOG_CHECKED_EVERY: usize = 256 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_span_grows_with_its_cache_and_holds_its_block() {
        assert_eq!([0, 4 * MIB, 900 * MIB].map(|live| span(256, live)), [MIB / 16, MIB / 2, MIB]);
        assert_eq!([MIB / 2, 3 * MIB].map(|len| span(len, 0)), [MIB / 2, 3 * MIB]);
        assert_eq!(span(300 << 10, 900 * MIB), 900 << 10);
    }

    #[test]
    fn moves_run_out_and_come_back_with_growth_or_time() {
        let (mut budget, now) = (MoveBudget::default(), Instant::now());
        let spend =
            |budget: &mut MoveBudget, now| (0..).take_while(|_| budget.try_spend(now)).count();
        assert_eq!(spend(&mut budget, now), MoveBudget::AT_FIRST);
        budget.on_mapped(0, 5000);
        budget.on_mapped(10, 0);
        assert_eq!(spend(&mut budget, now), 10);
        assert_eq!(spend(&mut budget, now + Duration::from_secs(1)), 50);
    }

    #[test]
    fn a_cache_gives_up_less_the_busier_it_is() {
        let shortest =
            |live, unused, is_active| Candidate { live, unused, is_active }.shortest_spare_range();
        assert_eq!(shortest(0, MIB / 4, false), None);
        assert_eq!(shortest(32 * MIB, 32 * MIB, true), Some(0));
        assert_eq!(shortest(32 * MIB, 8 * MIB, false), Some(2 * MIB));
        assert_eq!(shortest(32 * MIB, 8 * MIB, true), Some(64 * MIB));
    }
}
