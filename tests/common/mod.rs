//! One face for both backends, so that a test is written once and runs on `Sim` and on a GPU.
#![allow(dead_code, reason = "each test binary uses a part")]

mod gpu;
mod simulated;

use std::sync::Arc;
use std::time::{Duration, Instant};

#[allow(unused_imports)]
pub use {gpu::Gpu, simulated::Simulated};

use stratapool::prelude::*;
use stratapool::{Builder, Usage};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub type Stream<R> = Arc<<<R as Rig>::Backend as Backend>::Stream>;

/// A backend, and what a test does to it behind the pool's back. Kernels work on 32-bit words.
pub trait Rig: Sync + Sized + 'static {
    type Backend: Backend;
    /// Lets its stream go when it drops.
    type Hold: Send;
    type Graph;
    /// How much device memory the driver may take for its page tables and events.
    const DRIVERS_OWN: usize;

    fn start(mode: HeapMode) -> Self;
    fn backend(&self) -> Self::Backend;
    fn mode(&self) -> HeapMode;

    fn stream(&self) -> Stream<Self>;
    fn default_stream(&self) -> Stream<Self>;
    fn per_thread_stream(&self) -> Stream<Self>;
    /// Another name for `stream`, which does not keep it alive.
    fn borrow(&self, stream: &Stream<Self>) -> Stream<Self>;

    fn hold(&self, stream: &Stream<Self>) -> Self::Hold;
    fn sync(&self, stream: &Stream<Self>);
    fn sync_all(&self);
    fn join(&self, stream: &Stream<Self>, after: &Stream<Self>);

    /// Queues `to[i] = seed + i`.
    fn stamp(&self, stream: &Stream<Self>, to: u64, words: usize, seed: u32);
    /// Queues `to[i] = to[i] * scale + from[i]`.
    fn blend(&self, stream: &Stream<Self>, to: u64, from: u64, words: usize, scale: u32);

    /// In global mode, which is the strictest.
    fn begin_capture(&self, stream: &Stream<Self>);
    fn end_capture(&self, stream: &Stream<Self>) -> Self::Graph;
    /// On the stream that captured it.
    fn replay(&self, graph: &Self::Graph);

    /// What the backend has given out, where it can tell exactly.
    fn held(&self, residency: Residency) -> Option<usize>;
    fn free_on_device(&self) -> usize;
    /// Panics if the backend was misused, or has an error waiting.
    fn finish(&self);

    fn builder(&self) -> Builder {
        Pool::builder().heap_mode(self.mode())
    }

    fn build(&self, builder: Builder) -> Pool<Self::Backend> {
        builder.build(self.backend()).unwrap()
    }

    fn pool(&self) -> Pool<Self::Backend> {
        self.build(self.builder())
    }

    /// Checks the books of a quiet pool, the only one on this rig.
    fn audit(&self, pool: &Pool<Self::Backend>) {
        let stats = pool.stats();
        [stats.pageable, stats.pinned, stats.device, stats.overflow]
            .iter()
            .for_each(assert_balanced);
        for (usage, residency) in [
            (stats.pinned, Residency::Pinned),
            (stats.device, Residency::Device { ordinal: 0 }),
            (stats.overflow, Residency::Overflow { ordinal: 0 }),
        ] {
            if let Some(held) = self.held(residency) {
                assert_eq!(usage.reserved_bytes, held, "{residency}");
            }
        }
    }
}

pub fn assert_balanced(usage: &Usage) {
    let parts = usage.live_bytes + usage.padding_bytes + usage.pending_bytes + usage.cached_bytes;
    assert_eq!(parts, usage.reserved_bytes, "{usage:?}");
    assert!(usage.reserved_bytes <= usage.peak_reserved_bytes, "{usage:?}");
    assert!(usage.peak_reserved_bytes <= usage.limit_bytes.unwrap_or(usize::MAX), "{usage:?}");
}

/// What [`Rig::stamp`] writes.
pub fn stamped(words: usize, seed: u32) -> Vec<u32> {
    (0..words as u32).map(|i| seed.wrapping_add(i)).collect()
}

/// Waits for something that another thread does in its own time.
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Makes tests of functions that take a rig: on `Sim` and, when asked for, on a GPU, in each heap mode.
#[macro_export]
macro_rules! on_every_rig {
    ($($test:ident),* $(,)?) => {
        $crate::on_every_rig!(@ sim_pages, Simulated, Pages, cfg(test), $($test)*);
        $crate::on_every_rig!(@ sim_segments, Simulated, Segments, cfg(test), $($test)*);
        $crate::on_every_rig!(@ gpu_pages, Gpu, Pages, ignore = "needs a GPU", $($test)*);
        $crate::on_every_rig!(@ gpu_segments, Gpu, Segments, ignore = "needs a GPU", $($test)*);
    };
    (pages only: $($test:ident),* $(,)?) => {
        $crate::on_every_rig!(@ sim_pages, Simulated, Pages, cfg(test), $($test)*);
        $crate::on_every_rig!(@ gpu_pages, Gpu, Pages, ignore = "needs a GPU", $($test)*);
    };
    (@ $module:ident, $rig:ident, $mode:ident, $attribute:meta, $($test:ident)*) => {
        mod $module {
            use $crate::common::{$rig, Rig};
            $(
                #[test]
                #[$attribute]
                fn $test() {
                    let rig = $rig::start(stratapool::HeapMode::$mode);
                    super::$test(&rig);
                    rig.finish();
                }
            )*
        }
    };
}
