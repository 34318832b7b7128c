//! `adopt!` puts cudarc's own allocations on the global pools.
#![cfg(interposes)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaContext, result, sys};
use stratapool::prelude::*;

stratapool::adopt!();

const MIB: usize = 1 << 20;

/// The tests share one global pool, whose figures they read.
fn start() -> (MutexGuard<'static, ()>, Arc<CudaContext>) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    (turn, CudaContext::new(0).unwrap())
}

fn stats(context: &Arc<CudaContext>) -> stratapool::Stats {
    stratapool::global(context).unwrap().stats()
}

/// Runs the calling test again in a new process, where no global pool exists yet, and there runs `body`.
fn in_a_new_process(variables: &[(&str, &str)], body: impl FnOnce()) {
    const MARK: &str = "ADOPT_TEST_IS_ALONE";
    if std::env::var_os(MARK).is_some() {
        return body();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args([&test, "--exact", "--ignored"]).env(MARK, "1").envs(variables.iter().copied());
    let output = command.output().unwrap();
    let [said, complained] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && said.contains("1 passed"), "{said}{complained}");
}

#[test]
fn other_look_ups_work_as_before() {
    // SAFETY: the library's initialisers are safe to run, and this is the function's signature.
    unsafe {
        let library = libloading::Library::new("libm.so.6").unwrap();
        assert_eq!(library.get::<extern "C" fn(f64) -> f64>("cos").unwrap()(0.0), 1.0);
        assert!(library.get::<usize>("cuMemAlloc_v2").is_err());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn plain_slices_come_from_the_global_pool() {
    let (_turn, context) = start();
    let numbers: Vec<u32> = (0..1000).collect();
    for stream in
        [context.default_stream(), context.per_thread_stream(), context.new_stream().unwrap()]
    {
        let slice = stream.clone_htod(&numbers).unwrap();
        let copy = slice.clone();
        assert_eq!(stats(&context).device.live_bytes, 8000);
        drop(slice);
        assert_eq!(stream.clone_dtoh(&copy).unwrap(), numbers);
        drop(copy);
        assert_eq!(stats(&context).device.live_bytes, 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn pinned_slices_come_from_the_global_pool() {
    let (_turn, context) = start();
    let stream = context.new_stream().unwrap();
    // SAFETY: every value is written before it is read.
    let mut pinned = unsafe { context.alloc_pinned::<u8>(MIB) }.unwrap();
    pinned.as_mut_slice().unwrap().fill(7);
    assert_eq!(stats(&context).pinned.live_bytes, MIB);
    let slice = stream.clone_htod(&pinned).unwrap();
    drop(pinned);
    assert_eq!(stats(&context).pinned.live_bytes, 0);
    assert!(stream.clone_dtoh(&slice).unwrap() == [7; MIB]);
}

#[test]
#[ignore = "needs a GPU"]
fn classic_allocations_share_the_pool_with_pooled_buffers() {
    let (_turn, context) = start();
    let pooled = context.default_stream().pooled_zeros::<u8>(100).unwrap();
    // SAFETY: the context is current, and nothing uses the memory.
    unsafe {
        let address = result::malloc_sync(MIB).unwrap();
        assert_eq!(stats(&context).device.live_bytes, MIB + pooled.len());
        result::free_sync(address).unwrap();
    }
    assert_eq!(stats(&context).device.live_bytes, pooled.len());
}

#[test]
#[ignore = "needs a GPU"]
fn a_slice_outlasts_its_thread_and_its_stream() {
    let (_turn, context) = start();
    let shared = context.clone();
    let work = move || shared.new_stream().unwrap().clone_htod(&[1_u8, 2, 3]).unwrap();
    let slice = std::thread::spawn(work).join().unwrap();
    assert_eq!(stats(&context).device.live_bytes, 3);
    assert_eq!(context.default_stream().clone_dtoh(&slice).unwrap(), [1, 2, 3]);
    drop(slice);
    let pool = stratapool::global(&context).unwrap();
    context.synchronize().unwrap();
    pool.trim().unwrap();
    assert_eq!(pool.stats().device.reserved_bytes, 0);
}

fn check_limit_of_64_mib(context: &Arc<CudaContext>) {
    let stream = context.default_stream();
    let _fits = stream.alloc_zeros::<u8>(40 * MIB).unwrap();
    let refusal = stream.alloc_zeros::<u8>(40 * MIB).unwrap_err();
    assert_eq!(refusal.0, sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY);
    assert_eq!(stats(context).device.live_bytes, 40 * MIB);
}

#[test]
#[ignore = "needs a GPU"]
fn build_global_configures_it_before_the_first_allocation() {
    in_a_new_process(&[], || {
        let context = CudaContext::new(0).unwrap();
        Pool::builder().device_limit(64 * MIB).build_global(&context).unwrap();
        check_limit_of_64_mib(&context);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn variables_configure_it_and_build_global_is_too_late_after_an_allocation() {
    in_a_new_process(&[("STRATAPOOL_DEVICE_LIMIT", "64MiB")], || {
        let context = CudaContext::new(0).unwrap();
        check_limit_of_64_mib(&context);
        assert!(matches!(Pool::builder().build_global(&context), Err(Error::Config(_))));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn it_works_again_after_the_last_context_object_is_dropped() {
    in_a_new_process(&[], || {
        let round_trip = |context: &Arc<CudaContext>| {
            let stream = context.default_stream();
            let slice = stream.clone_htod(&[4_u8, 5]).unwrap();
            assert_eq!(stream.clone_dtoh(&slice).unwrap(), [4, 5]);
            slice
        };
        round_trip(&CudaContext::new(0).unwrap());
        let context = CudaContext::new(0).unwrap();
        let _slice = round_trip(&context);
        assert_eq!(stats(&context).device.live_bytes, 2);
    });
}

/// Cargo's build of the library that `stratapool run` preloads, or else the copy in the GPU bundle.
#[cfg(feature = "cli")]
fn preloaded_library() -> std::path::PathBuf {
    let built = std::path::Path::new(env!("CARGO_BIN_EXE_stratapool-preload"));
    let bundled = std::env::current_exe().unwrap().with_file_name("../bin/stratapool-preload");
    if built.exists() { built.into() } else { bundled }
}

#[test]
#[ignore = "needs a GPU"]
#[cfg(feature = "cli")]
fn the_binarys_own_pool_serves_it_under_the_preloaded_library_too() {
    in_a_new_process(&[("LD_PRELOAD", preloaded_library().to_str().unwrap())], || {
        let mappings = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(mappings.contains("stratapool-preload"));
        plain_slices_come_from_the_global_pool();
        pinned_slices_come_from_the_global_pool();
        a_slice_outlasts_its_thread_and_its_stream();
    });
}
