//! What waits for what, and when work runs.

use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use crate::calls::*;

#[test]
#[ignore = "needs sim-driver"]
fn the_legacy_stream_waits_for_blocking_streams_alone() {
    let _turn = take_turn();
    enter(0);
    let [blocking, other] = [0, NON_BLOCKING].map(|flags| get("cuStreamCreate", &[flags]));
    for (held, asked, status) in [
        (blocking, 0, NOT_READY),
        (0, blocking, NOT_READY),
        (2, 1, NOT_READY),
        (other, 0, 0),
        (0, other, 0),
        (blocking, 2, 0),
    ] {
        ok("simHold", &[held]);
        assert_eq!(call("cuStreamQuery", &[asked]), status, "{held:#x}, {asked:#x}");
        ok("simRelease", &[]);
    }
    assert_eq!(ask("cuStreamGetId_ptsz", 0), ask("cuStreamGetId", 2));
    assert_eq!(ask("cuStreamGetId", 0), ask("cuStreamGetId", 1));
}

#[test]
#[ignore = "needs sim-driver"]
fn a_new_stream_gets_an_old_handle_and_a_new_id() {
    let _turn = take_turn();
    enter(0);
    let old = get("cuStreamCreate", &[0]);
    let id = ask("cuStreamGetId", old);
    ok("cuStreamDestroy_v2", &[old]);
    assert_eq!(get("cuStreamCreate", &[0]), old);
    assert_ne!(ask("cuStreamGetId", old), id);
}

#[test]
#[ignore = "needs sim-driver"]
fn a_contexts_event_covers_its_streams_and_no_others() {
    let _turn = take_turn();
    for (device, status) in [(0, NOT_READY), (1, 0)] {
        enter(device);
        ok("simHold", &[get("cuStreamCreate", &[NON_BLOCKING])]);
        let (context, event) = (enter(0), get("cuEventCreate", &[0]));
        ok("cuCtxRecordEvent", &[context, event]);
        assert_eq!(call("cuEventQuery", &[event]), status);
        ok("simRelease", &[]);
        ok("cuEventQuery", &[event]);
    }
}

#[test]
#[ignore = "needs sim-driver"]
fn a_host_function_runs_unasked_and_its_time_is_measured() {
    extern "C" fn report(sender: Box<Sender<()>>) {
        std::thread::sleep(Duration::from_millis(5));
        sender.send(()).unwrap();
    }
    let _turn = take_turn();
    enter(0);
    let ([start, end], (sender, ran)) =
        ([0; 2].map(|_| get("cuEventCreate", &[0])), channel::<()>());
    ok("cuEventRecord", &[start, 0]);
    let sender = Box::into_raw(Box::new(sender)).expose_provenance();
    ok("cuLaunchHostFunc", &[0, report as *const () as usize, sender]);
    ok("cuEventRecord", &[end, 0]);
    ran.recv_timeout(Duration::from_secs(30)).unwrap();
    ok("cuEventSynchronize", &[end]);
    assert!(f32::from_bits(get("cuEventElapsedTime", &[start, end]) as u32) >= 5.0);
}
