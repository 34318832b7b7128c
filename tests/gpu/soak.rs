//! Many threads and streams under a tight limit, with every block stamped and verified by kernels.
//!
//! `SOAK_SECONDS` sets how long each soak lasts.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use cudarc::driver::PushKernelArg;
use stratapool::prelude::*;

use crate::common::*;

const THREADS: u64 = 16;
const STREAMS: usize = 32;

struct Stamped {
    buffer: DeviceBuffer<u32>,
    seed: u32,
}

fn soak(rig: &Gpu, pool: &Pool, streams: &[Stream<Gpu>]) {
    let seconds = std::env::var("SOAK_SECONDS").map_or(3, |text| text.parse().unwrap());
    let end = Instant::now() + Duration::from_secs(seconds);
    let wrong = pool.device(&streams[0]).zeros::<u64>(1).unwrap();
    rig.sync_all();
    // Any thread may finish what another began.
    let shelf = Mutex::new(Vec::new());
    let work = |seed| {
        let (mut random, mut verified, mut refused) = (fastrand::Rng::with_seed(seed), 0, 0);
        while Instant::now() < end {
            let [home, writer, reader] = [(); 3].map(|()| &streams[random.usize(..STREAMS)]);
            let most = 1 << random.u32(4..=22);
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
            if random.u32(..5000) == 0 {
                pool.trim().unwrap();
            }
        }
        (verified, refused)
    };
    let counts = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|seed| scope.spawn(move || work(seed))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1))
    });
    rig.sync_all();
    assert_eq!(wrong.to_vec().unwrap(), [0], "wrong words");
    rig.audit(pool);
    let moves = pool.stats().device.page_moves;
    println!("{} blocks verified, {} requests refused, {moves} pages moved", counts.0, counts.1);
    assert!(counts.0 > 0 && moves > 0, "the pool was never under pressure");
}

/// Streams that have run each kernel, so that the driver has made what it needs for them.
fn warm_streams(rig: &Gpu) -> Vec<Stream<Gpu>> {
    let streams: Vec<_> = (0..STREAMS).map(|_| rig.stream()).collect();
    streams.iter().for_each(|stream| rig.stamp(stream, 0, 0, 0));
    rig.sync_all();
    streams
}

#[test]
#[ignore = "needs a GPU"]
fn a_tight_limit_corrupts_nothing_and_trim_gives_everything_back() {
    let rig = Gpu::new();
    let streams = warm_streams(&rig);
    let free = || rig.context.mem_get_info().unwrap().0;
    let before = free();
    let builder = Pool::builder().device_limit(256 * MIB).pinned_limit(16 * MIB);
    let pool = rig.build(builder.wait_at_limit(Duration::from_millis(5)));
    soak(&rig, &pool, &streams);
    pool.trim().unwrap();
    assert_eq!(pool.stats().device.reserved_bytes, 0);
    println!("the driver had {before} B free, and has {}", free());
    assert!(free() + 4 * MIB >= before, "the driver keeps a page or two for tables and events");
}

#[test]
#[ignore = "needs a GPU"]
fn a_device_filled_to_its_last_page_corrupts_nothing() {
    let rig = Gpu::new();
    let (streams, pool) = (warm_streams(&rig), rig.pool());
    let take = |bytes| pool.allocate(Request::new(bytes, Access::gpu(&streams[0]))).ok();
    let room = take(384 * MIB).unwrap();
    let ballast: Vec<Block> = [GIB, 8 * MIB]
        .into_iter()
        .flat_map(|bytes| std::iter::from_fn(move || take(bytes)))
        .collect();
    assert!(rig.context.mem_get_info().unwrap().0 < 64 * MIB);
    drop(room);
    soak(&rig, &pool, &streams);
    drop(ballast);
}
