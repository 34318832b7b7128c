//! Many threads and streams under a tight limit, with every block stamped and verified by kernels.
//! Beside them one thread captures graphs, one trims, one has a partition grow and sleep, and others start and exit.
//!
//! `SOAK_SECONDS` sets how long each soak lasts.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use cudarc::driver::PushKernelArg;
use stratapool::prelude::*;

use crate::common::*;

const THREADS: u64 = 16;
const STREAMS: usize = 32;
/// A little less than the threads keep live on average, in their tight seconds.
const ROOM: usize = 88 * MIB;

struct Stamped {
    buffer: DeviceBuffer<u32>,
    seed: u32,
}

/// `None` if the pool is full.
fn zeros(pool: &Pool, stream: &Stream<Gpu>, words: usize) -> Option<DeviceBuffer<u32>> {
    match pool.device(stream).zeros(words) {
        Err(Error::OutOfMemory(_)) => None,
        outcome => Some(outcome.unwrap()),
    }
}

/// Frees an ordinary block, and then captures and runs a graph that has scratch of its own.
fn capture(rig: &Gpu, pool: &Pool, stream: &Stream<Gpu>, seed: u32) {
    drop(zeros(pool, stream, 256 << (seed % 12)));
    let Some(result) = zeros(pool, stream, KIB) else { return };
    let mode = cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    stream.begin_capture(mode).unwrap();
    // SAFETY: it is stamped before it is read.
    let scratch = unsafe { pool.device(stream).uninit::<u32>(KIB) }.ok();
    let words = scratch.as_ref().unwrap_or(&result).on(stream).address().unwrap();
    rig.stamp(stream, words, KIB, seed);
    rig.blend(stream, result.on(stream).address().unwrap(), words, KIB, 0);
    drop(scratch);
    let graph = rig.end_capture(stream);
    rig.replay(&graph);
    assert!(result.to_vec().unwrap() == stamped(KIB, seed));
}

/// The whole life of a thread that uses its per-thread stream.
fn visit(rig: &Gpu, pool: &Pool, seed: u32) {
    let (stream, words) = (rig.per_thread_stream(), 16 << (seed % 14));
    let Some(buffer) = zeros(pool, &stream, words) else { return };
    rig.stamp(&stream, buffer.on(&stream).address().unwrap(), words, seed);
    assert!(buffer.to_vec().unwrap() == stamped(words, seed));
}

/// Resizes a buffer in a partition, puts that to sleep, and wakes it as soon as there is room.
fn nap(rig: &Gpu, pool: &Pool, stream: &Stream<Gpu>, seed: u32) {
    let part = pool.partition("napping");
    let mut buffer = part.device(stream).growable::<u32>(4 * MIB).unwrap();
    let words = (1 + seed as usize % 7) * MIB / 3;
    let has_room = |outcome| match outcome {
        Err(Error::OutOfMemory(_)) => false,
        outcome => outcome.map(|()| true).unwrap(),
    };
    if has_room(buffer.resize(words)) {
        rig.stamp(stream, buffer.on(stream).address().unwrap(), words, seed);
        buffer.resize(words / 2).unwrap();
        has_room(part.sleep());
        let deadline = Instant::now() + Duration::from_secs(2);
        while !has_room(part.wake()) {
            if Instant::now() > deadline {
                drop(buffer);
                return eventually("an empty partition wakes", || has_room(part.wake()));
            }
        }
        let mut expected = stamped(words / 2, seed);
        has_room(buffer.resize(words)).then(|| expected.resize(words, 0));
        assert!(buffer.to_vec().unwrap() == expected);
    }
    // A sleep holds up every thread's launches.
    std::thread::sleep(Duration::from_millis(50));
}

fn soak(rig: &Gpu, pool: &Pool, streams: &[Stream<Gpu>]) {
    let seconds = std::env::var("SOAK_SECONDS").map_or(3, |text| text.parse().unwrap());
    let (verified, refused) = churn(rig, pool, streams, seconds);
    let moves = pool.stats().device.page_moves;
    println!("{verified} blocks verified, {refused} requests refused, {moves} pages moved");
    assert!(verified > 0 && refused > 0 && moves > 0, "the pool was never under pressure");
}

/// Returns how many blocks were verified, and how many requests refused.
fn churn(rig: &Gpu, pool: &Pool, streams: &[Stream<Gpu>], seconds: u64) -> (u64, u64) {
    let end = Instant::now() + Duration::from_secs(seconds);
    let wrong = pool.device(&streams[0]).zeros::<u64>(1).unwrap();
    rig.sync_all();
    // Any thread may finish what another began.
    let shelf = Mutex::new(Vec::new());
    let work = |seed| {
        let (mut random, mut verified, mut refused) = (fastrand::Rng::with_seed(seed), 0, 0);
        while Instant::now() < end {
            let [home, writer, reader] = [(); 3].map(|()| &streams[random.usize(..STREAMS)]);
            // Every other second the blocks fit with ease, and so far more of them pass.
            let is_tight = (end - Instant::now()).as_secs().is_multiple_of(2);
            let most = 1 << random.u32(4..=if is_tight { 22 } else { 20 });
            let (words, seed) = (1 + random.usize(..most), random.u32(..));
            // SAFETY: it is stamped before it is read.
            match unsafe { pool.device(home).uninit::<u32>(words) } {
                Ok(mut buffer) => {
                    let writer = if random.bool() { home } else { writer };
                    match (words < 64 * KIB && random.bool())
                        .then(|| pool.pinned().copy_of(&stamped(words, seed)))
                    {
                        Some(Ok(staged)) => buffer.upload(&staged, writer).unwrap(),
                        _ => rig.stamp(writer, buffer.on(writer).address().unwrap(), words, seed),
                    }
                    shelf.lock().unwrap().push(Stamped { buffer, seed });
                }
                Err(Error::OutOfMemory(_)) => refused += 1,
                Err(error) => panic!("{error}"),
            }
            let mut blocks = shelf.lock().unwrap();
            let pick = (blocks.len() > 100).then(|| random.usize(..blocks.len()));
            let Some(Stamped { buffer, seed }) = pick.map(|pick| blocks.swap_remove(pick)) else {
                continue;
            };
            drop(blocks);

            let reader = if random.bool() { buffer.stream() } else { reader };
            let (len, counter, nanoseconds) = (buffer.len(), wrong.address(), random.u64(..50_000));
            let mut launch = reader.launch_builder(&rig.kernels.verify);
            launch.arg(buffer.read_on(reader)).arg(&len).arg(&seed).arg(&counter).arg(&nanoseconds);
            // SAFETY: the arguments are the kernel's.
            unsafe { launch.launch(Gpu::GRID) }.unwrap();
            verified += 1;
        }
        (verified, refused)
    };
    let counts = std::thread::scope(|scope| {
        let until_the_end = |step: &dyn Fn(u32)| {
            (0..).take_while(|_| Instant::now() < end).for_each(step);
        };
        scope.spawn(move || {
            let own = rig.stream();
            until_the_end(&|seed| capture(rig, pool, &own, seed));
        });
        scope.spawn(move || {
            until_the_end(&|_| {
                pool.trim().unwrap();
                std::thread::sleep(Duration::from_millis(20));
            });
        });
        scope.spawn(move || {
            until_the_end(&|seed| scope.spawn(move || visit(rig, pool, seed)).join().unwrap());
        });
        scope.spawn(move || {
            let own = rig.stream();
            until_the_end(&|seed| nap(rig, pool, &own, seed));
        });
        let threads: Vec<_> = (0..THREADS).map(|seed| scope.spawn(move || work(seed))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1))
    });
    rig.sync_all();
    assert_eq!(wrong.to_vec().unwrap(), [0], "wrong words");
    rig.audit(pool);
    counts
}

/// The driver takes device memory for its first streams, graphs and events, and keeps it. A pool that is
/// gone afterwards has it do so now.
fn warm_streams(rig: &Gpu) -> Vec<Stream<Gpu>> {
    let streams: Vec<_> = (0..STREAMS).map(|_| rig.stream()).collect();
    let pool = rig.pool();
    churn(rig, &pool, &streams, 1);
    give_back(&pool);
    streams
}

fn give_back(pool: &Pool) {
    let held =
        |stats: stratapool::Stats| stats.device.reserved_bytes + stats.overflow.reserved_bytes;
    eventually("all goes back", || pool.trim().is_ok() && held(pool.stats()) == 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_tight_limit_corrupts_nothing_and_trim_gives_everything_back() {
    let rig = Gpu::new();
    let streams = warm_streams(&rig);
    let free = || rig.context.mem_get_info().unwrap().0;
    let before = free();
    let builder =
        Pool::builder().device_limit(ROOM).pinned_limit(32 * MIB).overflow_limit(16 * MIB);
    let pool = rig.build(builder.wait_at_limit(Duration::from_millis(5)));
    soak(&rig, &pool, &streams);
    let overflowed = pool.stats().overflow.total_requested_bytes;
    assert!(overflowed > 0, "nothing overflowed");
    give_back(&pool);
    println!("{overflowed} B overflowed. The driver had {before} B free, and has {}", free());
    assert!(free() + 4 * MIB >= before, "the driver keeps a page or two for tables and events");
}

#[test]
#[ignore = "needs a GPU"]
fn a_device_filled_to_its_last_page_corrupts_nothing() {
    let rig = Gpu::new();
    let (streams, pool) = (warm_streams(&rig), rig.pool());
    let take = |bytes| pool.allocate(Request::new(bytes, Access::gpu(&streams[0]))).ok();
    let room = take(ROOM).unwrap();
    let ballast: Vec<Block> = [GIB, 8 * MIB]
        .into_iter()
        .flat_map(|bytes| std::iter::from_fn(move || take(bytes)))
        .collect();
    assert!(rig.context.mem_get_info().unwrap().0 < 64 * MIB);
    drop(room);
    soak(&rig, &pool, &streams);
    drop(ballast);
}
