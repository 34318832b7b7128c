//! The pool leaves a thread's context as it was, and knows its own from another.

use cudarc::driver::{CudaContext, result, sys};
use stratapool::prelude::*;

use crate::common::*;

/// A second context on the same device, standing in for a second GPU. It is left current.
fn second_context() -> std::sync::Arc<CudaContext> {
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, i32) -> u32;
    let mut context = std::ptr::null_mut();
    // SAFETY: this is the call's signature, which cudarc has only for some versions. The new object
    // owns the context.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        assert_eq!(driver.get::<Create>("cuCtxCreate_v2").unwrap()(&mut context, 0, 0), 0);
        CudaContext::from_raw_context(0, 0, context).unwrap()
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_thread_with_no_context_still_has_none() {
    let rig = Gpu::new();
    let streams = [rig.stream(), rig.default_stream(), rig.per_thread_stream()];
    let work = move || {
        let pool = Pool::builder().build(Cuda::open(0).unwrap()).unwrap();
        let pinned = pool.pinned().copy_of(&[1_u8, 2]).unwrap();
        for stream in &streams {
            let mut buffer = pool.device(stream).zeros(2).unwrap();
            buffer.upload(&pinned, &streams[0]).unwrap();
            assert_eq!(buffer.to_vec().unwrap(), [1, 2]);
        }
        pool.trim().unwrap();
        drop((pinned, pool));
        (result::ctx::get_current().unwrap().is_none(), streams)
    };
    assert!(std::thread::spawn(work).join().unwrap().0);
}

#[test]
#[ignore = "needs a GPU"]
fn pinned_memory_serves_another_context_and_device_memory_does_not() {
    for mode in [HeapMode::Pages, HeapMode::Segments] {
        let rig = Gpu::start(mode);
        let (pool, other) = (rig.pool(), second_context());
        let stream = other.new_stream().unwrap();
        assert_eq!(pool.device(&stream).zeros::<u8>(1).unwrap_err(), Error::WrongContext);

        let theirs = rig.builder().build(Cuda::new(&other).unwrap()).unwrap();
        let mut copy = theirs.device(&stream).zeros::<u32>(MIB).unwrap();
        let mut pinned = pool.pinned().copy_of(&stamped(MIB, 1)).unwrap();
        stream.memcpy_htod(&pinned, &mut copy).unwrap();
        pinned.write().unwrap().fill(0);
        copy.download(&mut pinned, &stream).unwrap();
        assert!(*pinned.read().unwrap() == stamped(MIB, 1));
        drop(pinned);
        pool.trim().unwrap();
        assert_eq!(result::ctx::get_current().unwrap(), Some(other.cu_ctx()));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_missing_device_is_an_error() {
    let _rig = Gpu::new();
    assert!(matches!(Cuda::open(999), Err(Error::NoDevice { ordinal: 999, count: 1.., .. })));
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_into_another_context_outlasts_the_drop_of_its_source() {
    let (rig, other) = (Gpu::new(), second_context());
    // The global pool keeps its context for good.
    let (theirs, ours) = (other.new_stream().unwrap(), rig.stream());
    theirs.pooled_zeros::<u32>(KIB).unwrap();
    let source = ours.pooled_htod(&stamped(KIB, 5)).unwrap();
    let copy = theirs.pooled_dtod(&source).unwrap();
    drop(source);
    let _next_owner = ours.pooled_zeros::<u32>(KIB).unwrap();
    rig.sync(&ours);
    assert!(copy.to_vec().unwrap() == stamped(KIB, 5));
}

#[test]
#[ignore = "needs a GPU"]
fn a_clone_stays_in_its_pool_with_its_tag() {
    let rig = Gpu::new();
    let (pool, a) = (rig.build(rig.builder().device_limit(6 * MIB)), rig.stream());
    let first = pool.device(&a).tag("weights").copy_of(&stamped(MIB / 2, 1)).unwrap();
    let clones = [first.clone(), first.try_clone().unwrap()];
    for clone in &clones {
        assert_eq!(pool.locate(clone.address()).unwrap().tag, Some("weights"));
        assert!(clone.to_vec().unwrap() == stamped(MIB / 2, 1));
    }
    assert!(first.try_clone().is_err());
}
