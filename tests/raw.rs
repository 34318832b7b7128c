//! The layer under the C library: blocks by address, and the pools that it shares with cudarc's users.
#![cfg(not(any(loom, miri)))]

use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use stratapool::__raw::{Blocks, Caller, Error};
use stratapool::cudarc::driver::{CudaContext, result, sys};
use stratapool::prelude::*;

fn free_host(address: usize) -> Result<(), Error> {
    // SAFETY: there is no stream.
    unsafe { Blocks::get()?.free(address, None) }
}

#[test]
fn every_part_of_a_block_leads_to_its_start() {
    let blocks = Blocks::get().unwrap();
    // The large ones span many of the index's shards.
    let sizes = [1, 1000, 70 << 20, 4096, (3 << 20) + 1, 40 << 20, 300];
    for (start, size) in sizes.map(|size| (blocks.pageable(size).unwrap(), size)) {
        let reserved = blocks.locate(start).unwrap().reserved_bytes;
        let start_of = |offset| blocks.locate(start + offset).map(|found| found.address as usize);
        for offset in [0, size / 2, size - 1, reserved - 1] {
            assert_eq!(start_of(offset), Some(start), "{offset} of {size}");
        }
        assert_ne!(start_of(reserved), Some(start));
        assert!(matches!(free_host(start + 1), Err(Error::UnknownPointer(_))));
        free_host(start).unwrap();
    }
    assert!(blocks.locate(0).is_none() && blocks.locate(usize::MAX).is_none());
}

#[test]
fn a_block_can_be_freed_while_another_thread_looks_it_up() {
    let (blocks, latest) = (Blocks::get().unwrap(), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        let churn = scope.spawn(|| {
            for _ in 0..20_000 {
                latest.store(blocks.pageable(777).unwrap(), Relaxed);
                free_host(latest.load(Relaxed)).unwrap();
            }
        });
        while !churn.is_finished() {
            let address = latest.load(Relaxed) as u64 + 5;
            if let Some(found) = blocks.locate(address as usize) {
                assert!(
                    (found.address..found.address + found.reserved_bytes as u64).contains(&address)
                );
            }
        }
    });
}

/// One test, since only a device's first use makes its pool.
#[test]
#[ignore = "needs a GPU"]
fn the_first_use_leaves_the_context_stack_alone_and_makes_the_global_pool() {
    let (blocks, context) = (Blocks::get().unwrap(), CudaContext::new(0).unwrap());
    // SAFETY: the context is alive, and the legacy stream always is.
    let address = unsafe {
        sys::cuCtxPushCurrent_v2(context.cu_ctx()).result().unwrap();
        let address = blocks.device(4096, 0, 0, Caller::Program).unwrap();
        Cuda::open(0).unwrap();
        sys::cuCtxPopCurrent_v2(&mut null_mut()).result().unwrap();
        address
    };
    assert_eq!(result::ctx::get_current().unwrap(), Some(context.cu_ctx()));

    let stream = context.new_stream().unwrap();
    assert_eq!(stream.clone_dtoh(&stream.pooled_htod(&[1_u8, 2]).unwrap()).unwrap(), [1, 2]);
    let pool = stratapool::global(&context).unwrap();
    assert_eq!(pool.backend().context(), &context);
    assert_eq!(pool.locate(address as u64), Some(blocks.locate(address).unwrap()));
}
