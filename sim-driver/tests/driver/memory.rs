//! Pages, peers, registration and the driver's own pool.

use crate::calls::*;

const PAGE: usize = 2 << 20;
const DEVICE: u32 = 1;
const HOST_NUMA: u32 = 3;

fn create_page(kind: u32) -> usize {
    get("cuMemCreate", &[PAGE, pointer(&[1, 0, kind, 0, 0, 0, 0, 0])])
}

/// Maps a page at a new address, and opens it to device 0.
fn map(page: usize) -> usize {
    let start = get("cuMemAddressReserve", &[PAGE]);
    ok("cuMemMap", &[start, PAGE, 0, page]);
    ok("cuMemSetAccess", &[start, PAGE, pointer(&[DEVICE, 0, 3]), 1]);
    start
}

#[test]
#[ignore = "needs sim-driver"]
fn a_page_keeps_its_contents_when_it_moves() {
    let _turn = take_turn();
    enter(0);
    for page in [DEVICE, HOST_NUMA].map(create_page) {
        let old = map(page);
        ok("cuMemsetD8_v2", &[old + 5, 7, 1]);
        let new = map(page);
        ok("cuMemRelease", &[page]);
        ok("cuCtxSynchronize", &[]);
        ok("cuMemUnmap", &[old, PAGE]);
        assert_eq!([byte_at(new + 4), byte_at(new + 5)], [0, 7]);
    }
}

#[test]
#[ignore = "needs sim-driver"]
fn work_on_a_page_that_is_unmapped_or_not_granted_loses_the_context() {
    complains("device 0 touched", || {
        enter(0);
        let start = map(create_page(DEVICE));
        ok("simHold", &[0]);
        ok("cuMemsetD8_v2", &[start, 7, 1]);
        ok("cuMemUnmap", &[start, PAGE]);
        assert_eq!([0; 2].map(|_| call("cuCtxSynchronize", &[])), [700; 2]);
    });
    complains("device 1 touched", || {
        let (first, from) = (enter(0), map(create_page(DEVICE)));
        ok("cuMemsetD8_v2", &[from, 7, 1]);
        ok("cuCtxSynchronize", &[]);
        let (second, to) = (enter(1), get("cuMemAlloc_v2", &[1]));
        ok("cuMemcpyPeerAsync", &[to, second, from, first, 1, 0]);
        assert_eq!(byte_at(to), 7);
        ok("cuMemcpyAsync", &[to, from, 1, 0]);
        assert_eq!(call("cuCtxSynchronize", &[]), 700);
    });
}

#[test]
#[ignore = "needs sim-driver"]
fn neighbouring_host_pages_do_not_act_as_one_allocation() {
    let _turn = take_turn();
    enter(0);
    let first = get("cuMemAddressReserve", &[2 * PAGE]);
    let second = first + PAGE;
    for start in [first, second] {
        ok("cuMemMap", &[start, PAGE, 0, create_page(HOST_NUMA)]);
    }
    ok("cuMemSetAccess", &[first, 2 * PAGE, pointer(&[DEVICE, 0, 3]), 1]);
    assert_eq!([1, 2].map(|len| call("cuMemsetD8_v2", &[second - 1, 7, len])), [0, 1]);
    assert_eq!(get("cuMemHostGetDevicePointer_v2", &[second + 5]), second);
}

#[test]
#[ignore = "needs sim-driver"]
fn registrations_do_not_overlap_and_no_copy_spans_two() {
    let _turn = take_turn();
    enter(0);
    let (bytes, to) = (vec![7_u8; 2 * PAGE], get("cuMemAlloc_v2", &[2]));
    let halves = [pointer(&bytes[..]), pointer(&bytes[PAGE..])];
    halves.iter().for_each(|&half| ok("cuMemHostRegister_v2", &[half, PAGE]));
    assert_eq!(call("cuMemHostRegister_v2", &[halves[0] + 1, 1]), 712);
    assert_eq!(call("cuMemcpyAsync", &[to, halves[1] - 1, 2, 0]), 1);
    ok("cuMemcpyAsync", &[to, halves[1], 2, 0]);
    halves.iter().for_each(|&half| ok("cuMemHostUnregister", &[half]));
    assert_eq!(byte_at(to), 7);
}

#[test]
#[ignore = "needs sim-driver"]
fn the_drivers_pool_frees_in_stream_order() {
    let _turn = take_turn();
    enter(1);
    let (pool, block) =
        (get("cuDeviceGetDefaultMemPool", &[1]), get("cuMemAllocAsync", &[PAGE, 0]));
    let reserved_after_a_trim = || {
        let mut bytes = 0_usize;
        ok("cuMemPoolTrimTo", &[pool, 0]);
        ok("cuMemPoolGetAttribute", &[pool, 5, out(&mut bytes)]);
        bytes
    };
    ok("simHold", &[0]);
    ok("cuMemFreeAsync", &[block, 0]);
    assert_eq!(reserved_after_a_trim(), PAGE);
    ok("simRelease", &[]);
    assert_eq!(reserved_after_a_trim(), 0);
}

#[test]
#[ignore = "needs sim-driver"]
fn a_mapped_page_is_no_classic_allocation() {
    const CONTEXT: usize = 1;
    const SYNC_MEMOPS: usize = 6;
    let _turn = take_turn();
    let context = enter(0);
    let page = create_page(DEVICE);
    let (mapped, classic) = (map(page), get("cuMemAlloc_v2", &[1]));
    let each = [mapped, classic];
    assert_eq!(each.map(|at| get("cuPointerGetAttribute", &[CONTEXT, at])), [0, context]);
    let set = |at| call("cuPointerSetAttribute", &[pointer(&1), SYNC_MEMOPS, at]);
    assert_eq!(each.map(set), [801, 0]);
    assert_eq!(each.map(|at| call("cuIpcGetMemHandle", &[out(&mut [0_u64; 8]), at])), [1, 0]);
    ok("cuMemFree_v2", &[classic]);
    ok("cuMemRelease", &[page]);
    assert_eq!(get("cuMemRetainAllocationHandle", &[mapped + 1]), page);
}

#[test]
#[ignore = "needs sim-driver"]
fn an_exported_page_has_the_same_bytes_where_it_is_imported() {
    const DESCRIPTOR: usize = 1;
    let _turn = take_turn();
    enter(0);
    let refused = [out(&mut 0), create_page(DEVICE), DESCRIPTOR];
    assert_eq!(call("cuMemExportToShareableHandle", &refused), 1);
    let page = get("cuMemCreate", &[PAGE, pointer(&[1, DESCRIPTOR as u32, DEVICE, 0, 0, 0, 0, 0])]);
    let own = map(page);
    ok("cuMemsetD8_v2", &[own, 7, 1]);
    let descriptor = get("cuMemExportToShareableHandle", &[page, DESCRIPTOR]);
    let imported = map(get("cuMemImportFromShareableHandle", &[descriptor, DESCRIPTOR]));
    ok("cuCtxSynchronize", &[]);
    ok("cuMemsetD8_v2", &[imported + 1, 8, 1]);
    ok("cuCtxSynchronize", &[]);
    assert_eq!([byte_at(imported), byte_at(own + 1)], [7, 8]);
}
