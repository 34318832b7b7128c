//! Pooled buffers in cudarc's own copies, where the driver fails a call or holds a stream.

use std::sync::{Arc, MutexGuard};

use stratapool::Call;
use stratapool::cudarc::driver::{CudaContext, CudaStream, sys};
use stratapool::prelude::*;

use crate::calls::{ok, take_turn};

/// Enough to be staged.
const LARGE: usize = 8 << 20;

struct Rig {
    stream: Arc<CudaStream>,
    pool: Pool,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    fn new() -> Self {
        let _turn = take_turn();
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        Self { pool: stratapool::global(stream.context()).unwrap(), stream, _turn }
    }

    fn hold(&self) {
        ok("simHold", &[self.stream.cu_stream() as usize]);
    }

    /// cudarc's copies are not counted.
    fn own_copies(&self) -> u64 {
        self.pool.backend().calls().count(Call::Copy)
    }

    fn is_busy(&self) -> bool {
        !self.stream.record_event(None).unwrap().is_complete()
    }
}

#[test]
#[ignore = "needs sim-driver"]
fn a_copy_that_cannot_be_fenced_leaves_pinned_memory_alone_and_says_so() {
    let rig = Rig::new();
    let mut sevens = rig.stream.clone_htod(&[7_u8; 4]).unwrap();
    let mut pinned = rig.pool.pinned().zeros::<u8>(4).unwrap();
    let mut guard = pinned.write().unwrap();
    for is_download in [true, false] {
        rig.hold();
        ok("simFailNextRecord", &[]);
        match is_download {
            true => rig.stream.memcpy_dtoh(&sevens, &mut guard).unwrap(),
            false => rig.stream.memcpy_htod(&guard, &mut sevens).unwrap(),
        }
        guard.fill(1);
        ok("simRelease", &[]);
        assert!(rig.stream.context().check_err().is_err());
        assert_eq!(*guard, [1; 4], "the download ran after the CPU's write");
        assert_eq!(rig.stream.clone_dtoh(&sevens).unwrap(), [7; 4], "the upload saw that write");
    }
    assert!(pinned.read().is_err());
}

#[test]
#[ignore = "needs sim-driver"]
fn a_copy_that_cannot_be_fenced_gives_no_buffer() {
    let rig = Rig::new();
    let pinned = rig.pool.pinned().zeros::<u8>(4).unwrap();
    ok("simFailNextRecord", &[]);
    assert!(matches!(rig.stream.pooled_htod(&pinned), Err(Error::Driver { code: 2, .. })));

    let on_device = rig.stream.pooled_htod(&[7_u8; 4]).unwrap();
    ok("simFailNextRecord", &[]);
    assert!(matches!(rig.stream.pooled_dtoh(&on_device), Err(Error::Driver { code: 2, .. })));
}

#[test]
#[ignore = "needs sim-driver"]
fn only_a_large_pageable_upload_is_staged() {
    let rig = Rig::new();
    for (len, is_staged) in [(0, false), (1 << 20, false), (LARGE + 1, true)] {
        let values: Vec<u8> = (0..251).cycle().take(len).collect();
        let before = rig.own_copies();
        let uploaded = rig.stream.pooled_htod(&values).unwrap();
        assert_eq!(rig.own_copies() > before, is_staged, "{len}");
        assert!(rig.stream.clone_dtoh(&uploaded).unwrap() == values, "{len}");
    }
}

#[test]
#[ignore = "needs sim-driver"]
fn a_large_pinned_upload_does_not_wait_for_its_stream() {
    let rig = Rig::new();
    let pinned = rig.pool.pinned().copy_of(&vec![7_u8; LARGE]).unwrap();
    let guard = pinned.read().unwrap();
    rig.hold();
    let uploads = [rig.stream.pooled_htod(&pinned), rig.stream.pooled_htod(&guard[..])];
    assert!(rig.is_busy());
    for uploaded in uploads {
        assert!(rig.stream.clone_dtoh(&uploaded.unwrap()).unwrap() == *guard);
    }
}

#[test]
#[ignore = "needs sim-driver"]
fn a_large_upload_in_a_capture_is_left_to_cudarc() {
    let (rig, values) = (Rig::new(), vec![7_u8; LARGE]);
    let before = rig.own_copies();
    rig.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    rig.stream.pooled_htod(&values).unwrap();
    assert_eq!(rig.own_copies(), before);
    rig.stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap();
}
