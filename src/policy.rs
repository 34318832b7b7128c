//! The allocator's judgement: how much to take, whom to take it from, and whether to wait.
//!
//! Nothing here takes a lock, reads a clock or calls a driver. The constants trade speed against
//! footprint, and none of them affects correctness. The driver's costs are those of an H200. To judge
//! a change, run `tests/scenarios/footprint.rs` and the benchmark rows that are named here.
#![forbid(unsafe_code)]

use std::time::Duration;

use crate::range::GRAIN;

/// The size of a page of host memory, and of the smallest page that any device maps.
pub(crate) const BASE_PAGE: usize = 2 << 20;
/// 4 GiB map in 24 ms with pages of this size, and in 99 ms with the smallest. Larger pages also
/// strand more memory beside each live block.
pub(crate) const LARGE_PAGE: usize = 8 << 20;

/// Only a large device with no limit can afford what large pages strand.
pub(crate) fn device_page(capacity: usize, limit: Option<usize>) -> usize {
    if limit.is_none() && capacity >= 8 << 30 { LARGE_PAGE } else { BASE_PAGE }
}

/// Blocks under this size are *small*: a cache gets memory for them by the span, and on a device
/// they have addresses of their own, so that they do not lodge between large ones.
pub(crate) const SMALL: usize = 1 << 20;
/// A size class keeps at most this many freed blocks whole, and no more than fit in [`SMALL`] bytes.
pub(crate) const STACK_DEPTH: usize = if cfg!(loom) { 1 } else { 32 };

/// How much a cache with `live` bytes takes from the heap for a block of `len`. A span grows with the
/// cache, so that a quiet stream holds little and a busy one seldom misses.
pub(crate) fn span(len: usize, live: usize) -> usize {
    (live / 8).clamp(64 << 10, SMALL).next_multiple_of(GRAIN).max(len)
}

/// How far the pinned heap grows before it moves pages instead, given the most that it has needed.
/// Pinned memory is scarce, and to move a page costs a quarter of pinning a new one (`replay/loader`).
pub(crate) fn pinned_allowance(peak_demand: usize) -> usize {
    peak_demand + peak_demand / 100 * 15 + BASE_PAGE
}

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
    /// Shorter ranges are the gaps that its own churn leaves and fills, and to take them would splinter
    /// both caches (`device/churn/16`). Each keeps a little, so that a thousand quiet streams can all
    /// stay warm (`streams/small/1000`).
    pub(crate) fn shortest_spare_range(&self) -> Option<usize> {
        let is_churning = self.is_active && self.unused / 4 < self.live;
        let len = if is_churning { 64 << 20 } else { (self.live / 16).clamp(32 << 10, 16 << 20) };
        (self.unused > 256 << 10).then_some(len)
    }
}

/// Whether to look for the caches of streams that the program has dropped. A sweep visits every cache,
/// so it waits until their number has doubled.
pub(crate) fn is_sweep_due(caches: usize, after_last_sweep: usize) -> bool {
    caches >= 2 * after_last_sweep + 4
}

/// How long `trim` gives queued work to finish, and a request gives a thread to fence its stream.
pub(crate) const TRIM_GRACE: Duration = Duration::from_millis(50);
/// A segment cannot move, so a request that needs one back gives its work this long to finish.
pub(crate) const SEGMENT_GRACE: Duration = Duration::from_secs(1);
/// A program on plain cudarc gets freed memory back whatever is still queued, so a request to a global
/// pool gives queued work this long.
pub(crate) const GLOBAL_GRACE: Duration = Duration::from_secs(10);

/// The bytes that keep a request out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Obstacles {
    /// Those that nobody will free while this thread waits.
    pub own: usize,
    /// Those that the end of all queued work would not free.
    pub lasting: usize,
    /// Those that it would.
    pub pending: usize,
    /// Whether some idle memory is out of reach until the thread of its stream fences it, or exits.
    pub awaits_a_thread: bool,
}

impl Obstacles {
    /// Whether `len` bytes would fit if other threads freed all their blocks.
    pub(crate) fn could_yield_to_frees(self, len: usize, ceiling: usize) -> bool {
        len + self.own <= ceiling
    }

    /// Whether `len` bytes will fit once the queued work has run.
    pub(crate) fn will_yield_to_work(self, len: usize, ceiling: usize) -> bool {
        len + self.lasting <= ceiling
    }
}

/// The most pinned memory that a pool's copies borrow at once. It leaves the program most of a limit.
pub(crate) fn staging_budget(pinned_ceiling: usize) -> usize {
    (pinned_ceiling / 4).min(64 << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_span_grows_with_its_cache_and_holds_its_block() {
        assert_eq!([0, 4 * MIB, 900 * MIB].map(|live| span(256, live)), [MIB / 16, MIB / 2, MIB]);
        assert_eq!([MIB / 2, 3 * MIB].map(|len| span(len, 0)), [MIB / 2, 3 * MIB]);
    }

    #[test]
    fn a_cache_gives_up_less_the_busier_it_is() {
        let shortest =
            |live, unused, is_active| Candidate { live, unused, is_active }.shortest_spare_range();
        assert_eq!(shortest(0, MIB / 4, false), None);
        assert_eq!(shortest(0, MIB, true), Some(MIB / 32));
        assert_eq!(shortest(32 * MIB, 32 * MIB, false), Some(2 * MIB));
        assert_eq!(shortest(32 * MIB, 32 * MIB, true), Some(64 * MIB));
    }
}
