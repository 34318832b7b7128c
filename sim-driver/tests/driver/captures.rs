//! What breaks a capture, and how long a graph lasts.

use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use crate::calls::*;

const GLOBAL: usize = 0;
const THREAD_LOCAL: usize = 1;
const RELAXED: usize = 2;

/// Whether a capture on a new blocking stream outlasts `meanwhile`, whose status must agree.
fn survives(mode: usize, meanwhile: impl FnOnce(usize) -> u32) -> bool {
    let stream = get("cuStreamCreate", &[0]);
    ok("cuStreamBeginCapture_v2", &[stream, mode]);
    let status = meanwhile(stream);
    let ended = call("cuStreamEndCapture", &[stream, out(&mut 0_usize)]);
    assert_eq!(ended, if status == 0 { 0 } else { 901 });
    ended == 0
}

#[test]
#[ignore = "needs sim-driver"]
fn the_modes_of_the_capture_and_of_the_caller_decide_what_is_allowed() {
    let _turn = take_turn();
    enter(0);
    let event = get("cuEventCreate", &[0]);
    let query = move |mut mode: usize| {
        ok("cuThreadExchangeStreamCaptureMode", &[out(&mut mode)]);
        let status = call("cuEventQuery", &[event]);
        ok("cuThreadExchangeStreamCaptureMode", &[out(&mut mode)]);
        status
    };
    for (capture, caller, on_its_thread, on_another) in [
        (GLOBAL, GLOBAL, false, false),
        (GLOBAL, THREAD_LOCAL, false, true),
        (GLOBAL, RELAXED, true, true),
        (THREAD_LOCAL, GLOBAL, false, true),
        (RELAXED, GLOBAL, true, true),
    ] {
        let elsewhere = |_| std::thread::spawn(move || query(caller)).join().unwrap();
        let seen = (survives(capture, |_| query(caller)), survives(capture, elsewhere));
        assert_eq!(seen, (on_its_thread, on_another), "{capture}, {caller}");
    }
}

#[test]
#[ignore = "needs sim-driver"]
fn some_calls_break_a_capture_in_every_mode() {
    let _turn = take_turn();
    let (context, event) = (enter(0), get("cuEventCreate", &[0]));
    assert!(!survives(RELAXED, |stream| call("cuStreamGetId", &[stream, out(&mut 0_u64)])));
    assert!(!survives(RELAXED, |_| call("cuCtxRecordEvent", &[context, event])));
    assert!(!survives(RELAXED, |_| call("cuEventRecord", &[event, 0])));
    assert!(survives(RELAXED, |stream| call("cuEventRecord", &[event, stream])));
    assert!(!survives(RELAXED, |stream| {
        ok("cuEventRecord", &[event, stream]);
        call("cuEventQuery", &[event])
    }));
}

#[test]
#[ignore = "needs sim-driver"]
fn a_user_object_lasts_until_its_graphs_last_launch_has_run() {
    extern "C" fn destroy(sender: Box<Sender<()>>) {
        sender.send(()).unwrap();
    }
    let (sender, gone) = channel::<()>();
    let _turn = take_turn();
    enter(0);
    let (stream, byte) = (get("cuStreamCreate", &[0]), get("cuMemAlloc_v2", &[1]));
    ok("cuStreamBeginCapture_v2", &[stream, GLOBAL]);
    ok("cuMemsetD8Async", &[byte, 7, 1, stream]);
    let graph = ask("cuStreamEndCapture", stream);
    let sender = Box::into_raw(Box::new(sender)).expose_provenance();
    let object = get("cuUserObjectCreate", &[sender, destroy as *const () as usize, 1, 1]);
    ok("cuUserObjectRetain", &[object, 1]);
    ok("cuGraphRetainUserObject", &[graph, object, 2, 1]);
    let executable = get("cuGraphInstantiateWithFlags", &[graph, 0]);
    ok("cuGraphDestroy", &[graph]);
    assert_eq!(byte_at(byte), 0);

    ok("simHold", &[stream]);
    ok("cuGraphLaunch", &[executable, stream]);
    ok("cuGraphExecDestroy", &[executable]);
    assert!(gone.try_recv().is_err());
    assert_eq!(byte_at(byte), 7);
    gone.recv_timeout(Duration::from_secs(30)).unwrap();
}
