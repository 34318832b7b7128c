//! The life of a process: its variables, its threads' ends, its forks and its exit.
//!
//! Each case that needs a process of its own runs this binary again, for that one test.

mod common;

use std::cell::RefCell;
use std::pin::Pin;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use common::*;
use stratapool::prelude::*;

const CHILD: &str = "STRATAPOOL_TEST_CHILD";

/// Runs the calling test again in a new process, where [`is_child`] holds.
fn again() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let name = std::thread::current().name().unwrap().to_owned();
    command.args([&name, "--exact", "--include-ignored", "--nocapture"]).env(CHILD, "1");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

fn printed_by(child: std::process::Child) -> String {
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{}: {text}", output.status);
    text
}

#[test]
fn variables_configure_a_pool_and_bad_ones_are_named() {
    if is_child() {
        let built = Pool::builder().pinned_limit(5).with_env().build(Sim::with_memory(1000));
        let limits =
            built.map(|pool| [pool.stats().device.limit_bytes, pool.stats().pinned.limit_bytes]);
        assert_eq!(Pool::builder().build(Sim::new()).unwrap().stats().device.limit_bytes, None);
        if let Ok(pool) = Pool::builder().pinned_limit(2 * MIB).with_env().build(Sim::new()) {
            let take = || pool.allocate(Request::new(2 * MIB, Access::Transfer));
            let _held = std::thread::scope(|scope| scope.spawn(take).join().unwrap()).unwrap();
            let began = std::time::Instant::now();
            take().unwrap_err();
            let waits = pool.report().pinned.limit_waits;
            assert!(began.elapsed().as_millis() >= u128::from(waits) * 50);
            let segments = pool.backend().calls().count(stratapool::Call::AllocateSegment);
            println!("waits: {waits}, segments: {segments}");
        }
        return println!("{:?}", limits.map_err(|error| error.to_string()));
    }
    for (name, value, expected) in [
        ("DEVICE_LIMIT", "8GiB", "Ok([Some(8589934592), Some(5)])"),
        ("DEVICE_LIMIT", "'8 gb'\r", "Ok([Some(8000000000), Some(5)])"),
        ("DEVICE_LIMIT", "50%", "Ok([Some(500), Some(5)])"),
        ("DEVICE_LIMIT", "", "Ok([None, Some(5)])"),
        ("PINNED_LIMIT", "1GiB", "Ok([None, Some(5)])"),
        ("WAIT_AT_LIMIT", "0.05 S", "waits: 1"),
        ("WAIT_AT_LIMIT", "", "waits: 0"),
        ("HEAP_MODE", "Segments", "segments: 1"),
        ("HEAP_MODE", "pages", "segments: 0"),
        ("DEVICE_LIMIT", "lots", "STRATAPOOL_DEVICE_LIMIT: \\\"lots\\\" is not a size"),
        ("WAIT_AT_LIMIT", "500", "STRATAPOOL_WAIT_AT_LIMIT: \\\"500\\\" is not a time"),
        ("HEAP_MODE", "fast", "STRATAPOOL_HEAP_MODE: \\\"fast\\\" is not auto"),
    ] {
        let text = printed_by(again().env(format!("STRATAPOOL_{name}"), value).spawn().unwrap());
        assert!(text.contains(expected), "{name}={value}: {text}");
    }
}

#[test]
fn a_missing_driver_or_device_is_an_error_and_not_a_panic() {
    if is_child() {
        let error = Cuda::open(0).unwrap_err();
        assert!(matches!(error, Error::NoDriver(_) | Error::NoDevice { count: 0, .. }));
        return println!("{error}");
    }
    assert!(
        printed_by(again().env("CUDA_VISIBLE_DEVICES", "").spawn().unwrap()).contains("no CUDA d")
    );
}

#[test]
#[ignore = "needs a GPU"]
fn the_global_pool_takes_its_limits_from_code_and_then_from_variables() {
    if !is_child() {
        let limits = [("STRATAPOOL_DEVICE_LIMIT", "1GiB"), ("STRATAPOOL_PINNED_LIMIT", "2 MiB")];
        return assert!(printed_by(again().envs(limits).spawn().unwrap()).contains("1 passed"));
    }
    let rig = Gpu::new();
    let stats = Pool::builder().device_limit(8 * MIB).build_global(&rig.context).unwrap().stats();
    assert_eq!(
        [stats.device.limit_bytes, stats.pinned.limit_bytes],
        [Some(8 * MIB), Some(2 * MIB)]
    );

    // A block that is freed but still in use abroad is waited for, as the driver's pool would.
    let (a, b) = (rig.stream(), rig.stream());
    let mut first = a.pooled_zeros::<u8>(8 * MIB).unwrap();
    rig.spin(&b, std::time::Duration::from_millis(50));
    b.memset_zeros(&mut first).unwrap();
    drop(first);
    let second = a.pooled_zeros::<u8>(8 * MIB).unwrap();
    assert_eq!(a.pooled_dtoh(&second).unwrap().residency(), Residency::Pageable);
    assert!(matches!(a.pooled_zeros::<u8>(1), Err(Error::OutOfMemory(_))));
}

thread_local! {
    static KEPT: RefCell<Vec<Box<dyn std::any::Any>>> = const { RefCell::new(Vec::new()) };
}

/// Allocates and frees when it drops.
struct Busybody<R: Rig>(Pool<R::Backend>, Stream<R>);

impl<R: Rig> Drop for Busybody<R> {
    fn drop(&mut self) {
        _ = (
            self.0.device(&self.1).zeros::<u8>(9),
            self.0.pinned().zeros::<u8>(9),
            self.0.host().zeros::<u8>(9),
        );
    }
}

/// Leaves cached, live and pending blocks, and arenas, for this thread's destructors to drop.
fn leave_things_behind<R: Rig>(rig: &R, pool: &Pool<R::Backend>) {
    for stream in [rig.stream(), rig.per_thread_stream()] {
        let (mut cpu, mut gpu) = (pool.cpu_worker("cpu"), pool.gpu_worker("gpu", &stream));
        let mut live = pool.device(&stream).zeros::<u8>(MIB).unwrap();
        cpu.scope(|scratch| scratch.zeros::<u8>(KIB).map(drop)).unwrap();
        gpu.scope(|scratch| live.upload(&scratch.staging().zeros(MIB)?, &stream)).unwrap();
        live.record_stream(&rig.default_stream()).unwrap();
        let things =
            (cpu, gpu, live, pool.pinned().zeros::<u8>(1), Busybody::<R>(pool.clone(), stream));
        KEPT.with_borrow_mut(|kept| kept.push(Box::new(things)));
    }
}

fn thread_local_destructors_and_panics_free_everything<R: Rig>(rig: &R) {
    let pool = rig.pool();
    std::thread::scope(|scope| {
        let dying = scope.spawn(|| {
            leave_things_behind(rig, &pool);
            let _unwound = (
                pool.device(&rig.stream()).zeros::<u8>(1),
                Busybody::<R>(pool.clone(), rig.stream()),
            );
            std::panic::resume_unwind(Box::new(()));
        });
        assert!(dying.join().is_err());
    });
    rig.sync_all();
    pool.trim().unwrap();
    let stats = pool.stats();
    assert_eq!(
        [stats.pageable, stats.pinned, stats.device].map(|usage| usage.reserved_bytes),
        [0; 3]
    );
}

/// Whether `body` returns true in a forked child. A hang there counts as false.
#[cfg(unix)]
fn holds_in_a_fork(body: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child leaves through `_exit`, and takes no lock that another thread could hold.
    // The parent waits for its own child.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(20);
            let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            libc::_exit((!held.unwrap_or(false)).into());
        }
        (libc::waitpid(child, &mut status, 0), status) == (child, 0)
    }
}

#[cfg(unix)]
fn a_forked_child_calls_no_driver<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let (buffer, pinned) = (
        pool.device(&stream).copy_of(&[1_u8, 2]).unwrap(),
        pool.pinned().copy_of(&[3_u8]).unwrap(),
    );
    let (worker, calls) = (pool.gpu_worker("gpu", &stream), pool.backend().calls());
    let mut things = Some((buffer, pinned, worker, pool));
    assert!(holds_in_a_fork(|| {
        let (buffer, pinned, mut worker, pool) = things.take().unwrap();
        let knows = buffer.residency() == Residency::Device { ordinal: 0 }
            && buffer.allocation().requested_bytes == 2;
        let refusals = [
            buffer.to_vec().err(),
            pinned.read().err(),
            pool.device(&stream).zeros::<u8>(1).err(),
            worker.scope(|scratch| scratch.staging().zeros::<u8>(1).err()),
            pool.trim().err(),
        ];
        let backend = pool.backend().clone();
        drop((buffer, pinned, worker, pool));
        knows
            && refusals.iter().all(|refusal| *refusal == Some(Error::Forked))
            && backend.calls() == calls
            && HostPool::new().zeros::<u8>(1).is_ok()
    }));
    let (buffer, pinned, ..) = things.unwrap();
    assert_eq!((buffer.to_vec().unwrap(), pinned.read().unwrap()[0]), (vec![1, 2], 3));
}

/// A trim holds an idle arena's lock for a moment, and a fork at that moment leaves it held for good.
#[test]
#[cfg(unix)]
fn an_inherited_cpu_worker_refuses_and_does_not_hang() {
    let pool = HostPool::new();
    let (mut worker, is_over) = (pool.worker("cpu"), AtomicBool::new(false));
    let mut scratch = || worker.scope(|scratch| scratch.zeros::<u8>(1).map(drop));
    scratch().unwrap();
    // With no trim yet, the arena has a chunk that it could serve from.
    assert!(holds_in_a_fork(|| scratch() == Err(Error::Forked)));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                pool.trim().unwrap();
            }
        });
        let all_refuse = (0..100).all(|_| holds_in_a_fork(|| scratch() == Err(Error::Forked)));
        is_over.store(true, Ordering::Relaxed);
        assert!(all_refuse);
    });
    scratch().unwrap();
}

#[test]
#[cfg(unix)]
fn a_forked_child_wakes_its_own_futures_and_not_its_parents() {
    struct Flag(AtomicBool);

    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::SeqCst);
        }
    }

    // Alone, since the threads of other tests may hold locks that the child's threads need.
    if !is_child() {
        return assert!(printed_by(again().spawn().unwrap()).contains("1 passed"));
    }
    // Starts a transfer that is pending, and gives the step that lets it finish and be woken.
    let start = || {
        let (sim, flag) = (Sim::new(), Arc::new(Flag(false.into())));
        let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim.clone()).unwrap());
        let (from, to) = (pool.pinned().zeros::<u8>(1), pool.device(&stream).zeros(1));
        let hold = stream.hold().unwrap();
        let mut transfer = Transfer::upload(from.unwrap(), to.unwrap(), &stream).unwrap();
        let waker = Waker::from(flag.clone());
        assert!(Pin::new(&mut transfer).poll(&mut Context::from_waker(&waker)).is_pending());
        let queries = || sim.calls().count(stratapool::Call::QueryEvent);
        let own = queries();
        eventually("the waker thread's start", || queries() > own);
        (flag.clone(), move || {
            drop(hold);
            eventually("the wake", || flag.0.load(Ordering::SeqCst));
            transfer.is_done() == Ok(true)
        })
    };
    // The parent's thread is at work, in and out of its lock, during every fork.
    let (parents, finish) = start();
    for _ in 0..100 {
        assert!(holds_in_a_fork(|| start().1() && !parents.0.load(Ordering::SeqCst)));
    }
    assert!(finish());
}

#[cfg(unix)]
on_every_rig!(thread_local_destructors_and_panics_free_everything, a_forked_child_calls_no_driver);

fn processes_exit_cleanly<R: Rig>(count: usize) {
    if !is_child() {
        // More hardware queues only make a context slower to start.
        let start = || again().env_remove("CUDA_DEVICE_MAX_CONNECTIONS").spawn().unwrap();
        for _ in 0..count / 10 {
            let children: Vec<_> = (0..10).map(|_| start()).collect();
            children.into_iter().for_each(|child| assert!(printed_by(child).contains("leaving")));
        }
        return;
    }
    // SAFETY: it only sets a timer, which turns a hang into a death.
    unsafe { libc::alarm(20) };
    let rig: &R = Box::leak(Box::new(R::start(HeapMode::Auto)));
    let (pool, stream) = (rig.pool(), rig.stream());
    leave_things_behind(rig, &pool);
    // One pool is closing in the background, and another thread is still using a second.
    let orphan = rig.pool().device(&stream).zeros::<u8>(256 * MIB).unwrap();
    drop(orphan);
    std::thread::spawn(move || {
        loop {
            _ = (pool.device(&stream).zeros::<u8>(16 * MIB), pool.trim());
        }
    });
    std::thread::sleep(std::time::Duration::from_micros(u64::from(std::process::id() % 20) * 100));
    println!("leaving");
    std::process::exit(0);
}

#[test]
fn a_hundred_processes_exit_with_memory_in_every_state() {
    processes_exit_cleanly::<Simulated>(100);
}

#[test]
#[ignore = "needs a GPU"]
fn a_hundred_gpu_processes_exit_with_memory_in_every_state() {
    processes_exit_cleanly::<Gpu>(100);
}

#[test]
#[ignore = "needs a GPU"]
fn a_lost_context_gives_errors_and_no_hang() {
    if !is_child() {
        return assert!(printed_by(again().spawn().unwrap()).contains("1 passed"));
    }
    let rig = Gpu::new();
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let (mut buffer, mut pinned) =
        (pool.device(&a).zeros::<u32>(KIB).unwrap(), pool.pinned().zeros(KIB).unwrap());
    rig.spin(&b, std::time::Duration::from_millis(20));
    rig.stamp(&b, 8, KIB, 0);
    buffer.download(&mut pinned, &b).unwrap();

    let error = pinned.read().unwrap_err();
    assert!(error.to_string().contains("illegal address"), "{error}");
    assert!(buffer.fill_zeros(&a).is_err() && b.memset_zeros(&mut buffer).is_err());
    assert!(pool.device(&a).zeros::<u8>(GIB).is_err());
    drop((buffer, pinned));
    assert_eq!(pool.stats().pinned.pending_bytes, 4 * KIB);
    assert!(pool.host().zeros::<u8>(1).is_ok());
    _ = pool.trim();
}

#[test]
#[cfg(target_os = "linux")]
fn one_pageable_byte_takes_few_addresses() {
    if !is_child() {
        return assert!(printed_by(again().spawn().unwrap()).contains("1 passed"));
    }
    let addresses = || {
        let figures = std::fs::read_to_string("/proc/self/statm").unwrap();
        figures.split(' ').next().unwrap().parse::<usize>().unwrap() * 4 * KIB
    };
    let (pool, before) = (HostPool::new(), addresses());
    let _byte = pool.zeros::<u8>(1).unwrap();
    assert!(addresses() - before <= 16 * MIB);
}
