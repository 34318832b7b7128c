//! Races in the shipping code, explored by loom through the public API on `Sim`.
//!
//! ```text
//! RUSTFLAGS="--cfg loom" cargo test --test loom --target-dir target/loom
//! ```
//!
//! Each model covers every schedule with a few preemptions. `LOOM_MAX_PREEMPTIONS` sets how many.
#![cfg(loom)]

use std::sync::{Arc, Mutex};
use std::time::Duration;

use loom::sync::atomic::{AtomicUsize, Ordering};
use loom::sync::mpsc;
use loom::thread::{self, JoinHandle};
use stratapool::prelude::*;
use stratapool::{Builder, Call, SimStream};

const PAGE: usize = 2 << 20;
const SMALL: usize = 4096;
const DEVICE: Residency = Residency::Device { ordinal: 0 };

type Stream = Arc<SimStream>;

fn explore(preemptions: usize, model: fn()) {
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(preemptions);
    explorer.max_branches = 20_000;
    explorer.check(move || spawn(model).join().unwrap());
}

/// Loom's own stacks are too small to print a panic from.
fn spawn<R: Send + 'static>(task: impl FnOnce() -> R + Send + 'static) -> JoinHandle<R> {
    thread::Builder::new().stack_size(32 << 10).spawn(task).unwrap()
}

/// The machine. Loom cannot see into `Sim`, so each call whose order matters first takes a step on
/// one atomic, as it would take a lock in a real driver.
#[derive(Clone)]
struct Gpu {
    sim: Sim,
    steps: Arc<AtomicUsize>,
}

impl Gpu {
    fn with_pool(builder: Builder) -> (Self, Pool<Sim>) {
        let (sim, steps) = (Sim::with_memory(1 << 30), Arc::new(AtomicUsize::new(0)));
        let gpu = Self { sim: sim.clone(), steps: steps.clone() };
        sim.intercept(move |call| {
            if matches!(call, Call::RecordEvent | Call::UnmapPage) {
                steps.fetch_add(1, Ordering::AcqRel);
            }
            Ok(())
        });
        (gpu, builder.heap_mode(HeapMode::Pages).build(sim).unwrap())
    }

    /// Queues a kernel that writes the block's first byte.
    fn write(&self, stream: &Stream, block: &Block, value: u8) {
        let address = block.address();
        self.steps.fetch_add(1, Ordering::AcqRel);
        // SAFETY: the CPU does not touch these blocks.
        unsafe { stream.launch(move |memory| memory.fill(address, 1, value)) }.unwrap();
    }

    /// Writes the block on its stream, and only then runs all other work, which must leave it alone.
    fn assert_sole_owner(&self, stream: &Stream, block: &Block) {
        self.write(stream, block, 0xEE);
        stream.synchronize().unwrap();
        self.sim.synchronize().unwrap();
        let (address, seen) = (block.address(), Arc::new(Mutex::new([0])));
        let into = seen.clone();
        // SAFETY: it only reads.
        unsafe { stream.launch(move |memory| memory.read(address, &mut *into.lock().unwrap())) }
            .unwrap();
        stream.synchronize().unwrap();
        assert_eq!(*seen.lock().unwrap(), [0xEE], "an earlier owner's work wrote the block");
    }

    /// With every block freed, the books balance and all memory can go back.
    fn assert_all_returns(&self, pool: Pool<Sim>) {
        self.sim.synchronize().unwrap();
        let stats = pool.stats();
        for (usage, residency) in [(stats.device, DEVICE), (stats.pinned, Residency::Pinned)] {
            assert_eq!((usage.live_bytes, usage.padding_bytes), (0, 0));
            assert_eq!(usage.pending_bytes + usage.cached_bytes, usage.reserved_bytes);
            assert_eq!(usage.reserved_bytes, self.sim.held_bytes(residency));
            assert!(usage.peak_reserved_bytes <= usage.limit_bytes.unwrap_or(usize::MAX));
        }
        drop(pool);
        self.assert_holds_nothing();
    }

    fn assert_holds_nothing(&self) {
        self.sim.synchronize().unwrap();
        assert_eq!(self.sim.misuses(), [""; 0]);
        assert_eq!([DEVICE, Residency::Pinned].map(|kind| self.sim.held_bytes(kind)), [0, 0]);
    }
}

fn on_device(pool: &Pool<Sim>, stream: &Stream, len: usize) -> Block<'static> {
    pool.allocate(Request::new(len, Access::gpu(stream))).unwrap()
}

fn pinned(pool: &Pool<Sim>, len: usize) -> Block<'static> {
    pool.allocate(Request::new(len, Access::Transfer)).unwrap()
}

fn assert_apart(a: &Block, b: &Block) {
    let end = |block: &Block| block.address() + block.len() as u64;
    assert!(end(a) <= b.address() || end(b) <= a.address(), "{a:?} overlaps {b:?}");
}

#[test]
fn a_free_on_another_thread_against_allocation() {
    explore(3, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder());
        let stream = gpu.sim.new_stream();
        let early = [on_device(&pool, &stream, SMALL), on_device(&pool, &stream, SMALL)];
        let freeing = spawn(move || drop(early));
        let late = [on_device(&pool, &stream, SMALL), on_device(&pool, &stream, SMALL)];
        freeing.join().unwrap();
        assert_apart(&late[0], &late[1]);
        assert_eq!(pool.stats().device.live_bytes, 2 * SMALL);
        drop(late);
        gpu.assert_all_returns(pool);
    });
}

#[test]
fn a_free_of_pinned_memory_in_transfer_against_allocation() {
    explore(3, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder());
        let (busy, other) = (gpu.sim.new_stream(), gpu.sim.new_stream());
        let early = pinned(&pool, SMALL);
        early.record_stream(&busy).unwrap();
        gpu.write(&busy, &early, 1);
        let freeing = spawn(move || drop(early));
        let late = pinned(&pool, SMALL);
        freeing.join().unwrap();
        gpu.assert_sole_owner(&other, &late);
        drop(late);
        gpu.assert_all_returns(pool);
    });
}

#[test]
fn draining_a_lane_against_its_use() {
    explore(3, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder().device_limit(2 * PAGE));
        let (busy, other) = (gpu.sim.new_stream(), gpu.sim.new_stream());
        drop(on_device(&pool, &busy, 2 * PAGE));
        let using = spawn({
            let (gpu, pool) = (gpu.clone(), pool.clone());
            move || gpu.write(&busy, &on_device(&pool, &busy, PAGE), 1)
        });
        pool.trim().unwrap();
        using.join().unwrap();
        let block = on_device(&pool, &other, 2 * PAGE);
        gpu.assert_sole_owner(&other, &block);
        drop(block);
        gpu.assert_all_returns(pool);
    });
}

/// Both requests fit, wherever the idle memory is at that moment.
#[test]
fn borrowing_from_a_lane_against_its_use() {
    explore(3, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder().device_limit(2 * PAGE));
        let (lender, borrower) = (gpu.sim.new_stream(), gpu.sim.new_stream());
        gpu.write(&lender, &on_device(&pool, &lender, 2 * PAGE), 1);
        let using = spawn({
            let pool = pool.clone();
            move || on_device(&pool, &lender, PAGE)
        });
        let (borrowed, kept) = (on_device(&pool, &borrower, PAGE), using.join().unwrap());
        assert_apart(&borrowed, &kept);
        gpu.assert_sole_owner(&borrower, &borrowed);
        drop((borrowed, kept));
        gpu.assert_all_returns(pool);
    });
}

#[test]
fn the_end_of_a_pool_against_late_frees() {
    explore(3, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder());
        let streams = [gpu.sim.new_stream(), gpu.sim.new_stream()];
        let blocks = streams.each_ref().map(|stream| on_device(&pool, stream, SMALL));
        gpu.write(&streams[0], &blocks[0], 1);
        drop(streams);
        let freeing = spawn(move || drop(blocks));
        drop(pool);
        freeing.join().unwrap();
        gpu.assert_holds_nothing();
        assert_eq!(gpu.sim.live_streams(), 0);
    });
}

/// Only its own thread can name a per-thread stream, and its work outlives that thread.
#[test]
fn the_exit_of_a_thread_against_a_late_free() {
    explore(3, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder().device_limit(2 * PAGE));
        let (send, receive) = mpsc::channel();
        let exiting = spawn({
            let (gpu, pool) = (gpu.clone(), pool.clone());
            move || {
                let own = gpu.sim.per_thread_stream();
                let [sent, kept] = [(); 2].map(|()| on_device(&pool, &own, PAGE));
                gpu.write(&own, &sent, 1);
                send.send(sent).unwrap();
                drop(kept);
            }
        });
        drop(receive.recv().unwrap());
        let other = gpu.sim.new_stream();
        let block = on_device(&pool, &other, PAGE);
        exiting.join().unwrap();
        gpu.assert_sole_owner(&other, &block);
        drop(block);
        gpu.assert_all_returns(pool);
    });
}

#[test]
fn waiting_at_the_limit_against_a_release() {
    explore(3, || {
        // Under loom a second of the timeout is one more try.
        let builder = Pool::builder().pinned_limit(PAGE).wait_at_limit(Duration::from_secs(8));
        let (gpu, pool) = Gpu::with_pool(builder);
        let all = pinned(&pool, PAGE);
        let waiting = spawn({
            let pool = pool.clone();
            move || drop(pinned(&pool, PAGE))
        });
        drop(all);
        waiting.join().unwrap();
        gpu.assert_all_returns(pool);
    });
}

#[test]
fn a_trim_against_growth() {
    explore(3, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder().device_limit(2 * PAGE));
        let stream = gpu.sim.new_stream();
        pool.device(&stream).reserve(PAGE).unwrap();
        let trimming = spawn({
            let pool = pool.clone();
            move || pool.trim().unwrap()
        });
        let blocks = [(); 2].map(|()| on_device(&pool, &stream, PAGE));
        assert!(trimming.join().unwrap() <= PAGE);
        assert_apart(&blocks[0], &blocks[1]);
        assert_eq!(gpu.sim.held_bytes(DEVICE), 2 * PAGE);
        blocks.iter().for_each(|block| gpu.assert_sole_owner(&stream, block));
        drop(blocks);
        gpu.assert_all_returns(pool);
    });
}

/// A fence that was recorded before a block's last work must not be taken to cover its free.
#[test]
fn a_fence_against_a_free() {
    explore(3, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder().device_limit(2 * PAGE));
        let (busy, other) = (gpu.sim.new_stream(), gpu.sim.new_stream());
        let [idle, used] = [(); 2].map(|()| on_device(&pool, &busy, PAGE));
        drop(idle);
        let freeing = spawn({
            let gpu = gpu.clone();
            move || {
                gpu.write(&busy, &used, 1);
                drop(used);
            }
        });
        let first = on_device(&pool, &other, PAGE);
        freeing.join().unwrap();
        let second = on_device(&pool, &other, PAGE);
        gpu.write(&other, &first, 0);
        let was_used = if first.address() > second.address() { &first } else { &second };
        gpu.assert_sole_owner(&other, was_used);
        drop((first, second));
        gpu.assert_all_returns(pool);
    });
}

/// The retired cache's place goes to another stream, while its first stream comes back to it.
#[test]
fn retiring_a_lane_against_joining_it() {
    explore(3, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder());
        let (returning, new) = (gpu.sim.new_stream(), gpu.sim.new_stream());
        drop(on_device(&pool, &returning, 0));
        let joining = spawn({
            let (pool, returning) = (pool.clone(), returning.clone());
            move || on_device(&pool, &returning, 0)
        });
        pool.trim().unwrap();
        let blocks = [on_device(&pool, &new, 0), joining.join().unwrap()];
        for (block, stream) in blocks.iter().zip([&new, &returning]) {
            assert_eq!(block.allocation().owner, stratapool::Owner::Stream(stream.handle()));
        }
        drop(blocks);
        gpu.assert_all_returns(pool);
    });
}

/// Memory that one request is taking from a cache must not be out of the other's sight.
#[test]
fn two_requests_against_each_other_for_a_third_lanes_memory() {
    explore(1, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder().pinned_limit(2 * PAGE));
        drop(pinned(&pool, 2 * PAGE));
        let asking = [SMALL, PAGE].map(|len| {
            let pool = pool.clone();
            spawn(move || pinned(&pool, len))
        });
        let blocks = asking.map(|thread| thread.join().unwrap());
        assert_apart(&blocks[0], &blocks[1]);
        drop(blocks);
        gpu.assert_all_returns(pool);
    });
}

/// What a poll has learnt of one pending block must not free a later one, after the cache's retirement.
#[test]
fn polling_pending_blocks_against_a_trim() {
    explore(3, || {
        let (gpu, pool) = Gpu::with_pool(Pool::builder().pinned_limit(PAGE));
        let stream = gpu.sim.new_stream();
        let used = |value| {
            let block = pinned(&pool, SMALL);
            block.record_stream(&stream).unwrap();
            gpu.write(&stream, &block, value);
        };
        used(1);
        stream.synchronize().unwrap();
        let polling = spawn({
            let pool = pool.clone();
            move || pool.stats()
        });
        pool.trim().unwrap();
        used(2);
        polling.join().unwrap();
        let (other, block) = (gpu.sim.new_stream(), pinned(&pool, SMALL));
        gpu.assert_sole_owner(&other, &block);
        drop(block);
        gpu.assert_all_returns(pool);
    });
}
