//! What the pool asks of `malloc` and of the driver: nothing when warm, and little for its books.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use stratapool::prelude::*;

const MIB: usize = 1 << 20;

#[global_allocator]
static HEAP: Counting = Counting;

struct Counting;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Tally {
    calls: u64,
    /// Allocated and not freed.
    bytes: isize,
}

// Per thread, since other tests run beside these.
thread_local!(static TALLY: Cell<Tally> = const { Cell::new(Tally { calls: 0, bytes: 0 }) });

fn count(change: isize) {
    let Tally { calls, bytes } = TALLY.get();
    TALLY.set(Tally { calls: calls + 1, bytes: bytes + change });
}

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are this call's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

fn cost_of<R>(work: impl FnOnce() -> R) -> (Tally, R) {
    let before = TALLY.get();
    let result = work();
    let after = TALLY.get();
    (Tally { calls: after.calls - before.calls, bytes: after.bytes - before.bytes }, result)
}

/// After a few rounds, `round` calls neither `malloc` nor the driver.
fn assert_free_when_warm(sim: &Sim, what: &str, mut round: impl FnMut()) {
    let (cold, ()) = cost_of(|| (0..4).for_each(|_| round()));
    assert!(cold.calls > 0, "{what}: the count saw no cold start");
    let calls = sim.calls().total();
    let (warm, ()) = cost_of(|| (0..200).for_each(|_| round()));
    assert_eq!((warm.calls, sim.calls().total() - calls), (0, 0), "{what}: malloc, driver");
}

fn each_pool(test: impl Fn(&Sim, &Pool<Sim>)) {
    for mode in [HeapMode::Pages, HeapMode::Segments] {
        let sim = Sim::new();
        test(&sim, &Pool::builder().heap_mode(mode).build(sim.clone()).unwrap());
    }
}

const LENS: [&[usize]; 5] = [&[1], &[4096], &[MIB - 1], &[48 * MIB], &[300, 5 * MIB, 70_000, 300]];

/// Holds blocks of all these lengths at once.
fn nested<T>(lens: &[usize], allocate: &impl Fn(usize) -> T) {
    if let [len, rest @ ..] = lens {
        let _block = allocate(*len);
        nested(rest, allocate);
    }
}

#[test]
fn warm_device_blocks_cost_no_call() {
    for (lens, is_default) in LENS.into_iter().flat_map(|lens| [(lens, false), (lens, true)]) {
        each_pool(|sim, pool| {
            let stream = if is_default { sim.default_stream() } else { sim.new_stream() };
            // SAFETY: nothing reads the values.
            let allocate = |len| unsafe { pool.device(&stream).uninit::<u8>(len) }.unwrap();
            assert_free_when_warm(sim, &format!("{lens:?}"), || nested(lens, &allocate));
        });
    }
}

#[test]
fn warm_pinned_blocks_cost_no_call() {
    for lens in LENS {
        each_pool(|sim, pool| {
            // SAFETY: nothing reads the values.
            let allocate = |len| unsafe { pool.pinned().uninit::<u8>(len) }.unwrap();
            assert_free_when_warm(sim, &format!("{lens:?}"), || nested(lens, &allocate));
        });
    }
}

#[test]
fn a_warm_cpu_scope_costs_no_call() {
    for lens in LENS {
        each_pool(|sim, pool| {
            let mut worker = pool.cpu_worker("cpu");
            let piece = |scope: &stratapool::CpuScope, len| {
                drop(scope.allocate(Request::new(len, Access::Cpu)).unwrap());
            };
            assert_free_when_warm(sim, &format!("{lens:?}"), || {
                worker.scope(|outer| {
                    lens.iter().for_each(|&len| piece(outer, len));
                    outer.scope(|inner| lens.iter().for_each(|&len| piece(inner, len)));
                });
            });
        });
    }
}

#[test]
fn a_warm_gpu_scope_costs_no_call() {
    for lens in LENS {
        each_pool(|sim, pool| {
            let mut worker = pool.gpu_worker("gpu", &sim.new_stream());
            let pieces = |scope: &stratapool::GpuScope<Sim>, len| {
                for access in [Access::gpu(scope.stream()), Access::Transfer] {
                    drop(scope.allocate(Request::new(len, access)).unwrap());
                }
            };
            assert_free_when_warm(sim, &format!("{lens:?}"), || {
                worker.scope(|outer| {
                    lens.iter().for_each(|&len| pieces(outer, len));
                    outer.scope(|inner| lens.iter().for_each(|&len| pieces(inner, len)));
                });
            });
        });
    }
}

#[test]
fn an_unused_worker_costs_under_512_bytes() {
    const WORKERS: usize = 100_000;
    let sim = Sim::new();
    let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim.clone()).unwrap());
    let names = || (0..WORKERS).map(|n| format!("worker-{n}"));
    let (cpu, _kept) = cost_of(|| Vec::from_iter(names().map(|name| pool.cpu_worker(name))));
    let (gpu, _kept) = cost_of(|| Vec::from_iter(names().map(|n| pool.gpu_worker(n, &stream))));
    let each = [cpu, gpu].map(|cost| cost.bytes as usize / WORKERS);
    println!("bytes for each CPU and GPU worker: {each:?}");
    assert!(each.iter().all(|bytes| (1..512).contains(bytes)), "{each:?}");
    assert_eq!((pool.stats(), sim.calls().total()), Default::default());
}

/// The handles, which are the program's, are not counted.
#[test]
fn the_books_cost_under_128_bytes_for_each_live_block() {
    const BLOCKS: usize = 1_000_000;
    let sim = Sim::new();
    let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim).unwrap());
    let mut blocks = Vec::with_capacity(BLOCKS);
    for access in [Access::gpu(&stream), Access::Transfer, Access::Cpu] {
        let allocate = |n: usize| pool.allocate(Request::new(1 + n % 700, access)).unwrap();
        let (cost, ()) = cost_of(|| blocks.extend((0..BLOCKS).map(allocate)));
        let each = cost.bytes as usize / BLOCKS;
        println!(
            "bytes for each block of {access:?}: {each}, and {} for its handle",
            size_of::<Block>()
        );
        assert!((1..128).contains(&each), "{access:?}: {each}");
        blocks.clear();
    }
}
