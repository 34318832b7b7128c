//! The context stack, and the end of a context.

use crate::calls::*;

#[test]
#[ignore = "needs sim-driver"]
fn setting_a_context_replaces_the_top_of_the_stack_and_null_pops_it() {
    let _turn = take_turn();
    let (second, first) = (enter(1), enter(0));
    let current = || get("cuCtxGetCurrent", &[]);
    let created = get("cuCtxCreate_v2", &[0, 0]);
    ok("cuCtxPushCurrent_v2", &[first]);
    ok("cuCtxSetCurrent", &[second]);
    assert_eq!((current(), get("cuCtxGetDevice", &[])), (second, 1));
    assert_eq!(std::thread::spawn(current).join().unwrap(), 0);
    ok("cuCtxSetCurrent", &[0]);
    assert_eq!(current(), created);
    ok("cuCtxDestroy_v2", &[created]);
    assert_eq!((get("cuCtxPopCurrent_v2", &[]), current()), (first, 0));
    assert_eq!(call("cuStreamSynchronize", &[0]), 201);
}

#[test]
#[ignore = "needs sim-driver"]
fn a_reset_destroys_what_the_context_owns_and_changes_its_id() {
    aborts("is no live event", || {
        let (context, free) = (enter(0), get("cuMemGetInfo_v2", &[]));
        let (id, event) = (ask("cuCtxGetId", context), get("cuEventCreate", &[0]));
        get("cuMemAlloc_v2", &[1 << 30]);
        assert_eq!(get("cuMemGetInfo_v2", &[]), free - (1 << 30));
        ok("cuDevicePrimaryCtxReset_v2", &[0]);
        assert_eq!(call("cuCtxSynchronize", &[]), 709);
        assert_eq!((enter(0), get("cuMemGetInfo_v2", &[])), (context, free));
        assert_ne!(ask("cuCtxGetId", context), id);
        call("cuEventQuery", &[event]);
    });
}

#[test]
#[ignore = "needs sim-driver"]
fn misuse_aborts() {
    aborts("is no live stream", || {
        enter(0);
        let stream = get("cuStreamCreate", &[0]);
        ok("cuStreamDestroy_v2", &[stream]);
        call("cuStreamSynchronize", &[stream]);
    });
    aborts("recorded in another context", || {
        enter(0);
        let event = get("cuEventCreate", &[0]);
        enter(1);
        call("cuEventRecord", &[event, 0]);
    });
    aborts("a callback may not call the driver", || {
        extern "C" fn synchronize(_: usize) {
            call("cuCtxSynchronize", &[]);
        }
        enter(0);
        ok("cuLaunchHostFunc", &[0, synchronize as *const () as usize]);
        ok("cuCtxSynchronize", &[]);
    });
    aborts("exit handler has run", || {
        extern "C" fn late() {
            call("cuCtxSynchronize", &[]);
        }
        // SAFETY: it only registers the handler.
        unsafe { libc::atexit(late) };
        enter(0);
    });
    complains("the process was forked", || {
        enter(0);
        // SAFETY: the child makes one call, which aborts it. The parent waits for it.
        unsafe {
            if libc::fork() == 0 {
                libc::_exit(call("cuCtxSynchronize", &[]) as i32);
            }
            libc::wait(&mut 0);
        }
    });
}
