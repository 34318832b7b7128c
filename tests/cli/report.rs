//! The summary that `report` prints.

use std::io::Write;

use serde_json::{Value, json};
use stratapool::prelude::*;

use crate::replay::PEAKS;
use crate::{Run, gzip, replay_file, stratapool, trace};

pub const TAGGED: &str = include_str!("fixtures/tagged.csv");
pub const MARKUP: &str = "</script><img src=x onerror=document.title='run'>";
pub const TWO_LINES: &str = "<!--<script> {{data}} \"a\",\nb";
const MIB: u64 = 1 << 20;

pub fn report(contents: impl AsRef<[u8]>, options: &[&str]) -> Run {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    Run::of(stratapool(&["report"]).arg(file.path()).args(options))
}

/// Each holder's name and MiB.
pub fn holders(list: &Value) -> Vec<(&str, u64)> {
    let holders = list.as_array().unwrap().iter();
    holders
        .map(|h| (h["name"].as_str().unwrap(), h["live_bytes"].as_u64().unwrap() / MIB))
        .collect()
}

#[test]
fn the_traces_have_the_figures_of_their_replay() {
    for (name, peak) in PEAKS {
        let json = Run::of(&mut stratapool(&["report", &trace(name), "--json"])).exits(0).json();
        let replay = replay_file(&trace(name), &[]).json();
        for field in ["events", "allocations", "peak_live_bytes", "peak_reserved_bytes"] {
            assert_eq!(json[field], replay[field], "{field} of {name}");
        }
        assert_eq!(json["at_peak"]["device"]["by_tag"][0]["live_bytes"], peak);
        assert_eq!(json["at_end"]["device"]["usage"]["live_bytes"], replay["final_live_bytes"]);
    }
}

#[test]
fn each_residency_has_its_own_peak_and_its_holders() {
    let json = report(TAGGED, &["--json"]).exits(0).json();
    let peak = &json["at_peak"]["device"];
    assert_eq!((&peak["event"], &peak["seconds"]), (&json!(6), &json!(1.25)));
    assert_eq!(holders(&peak["by_tag"]), [(TWO_LINES, 128), ("weights", 64), (MARKUP, 16)]);
    assert_eq!(holders(&peak["by_stream"]), [("0xa0", 192), ("0xb0", 16)]);
    assert_eq!(holders(&peak["by_thread"]), [("7", 192), ("8", 16)]);
    assert_eq!(peak["largest"][0]["freed"], json!({"event": 9, "seconds": 2.0}));
    assert_eq!(peak["largest"][1]["freed"], Value::Null);
    assert_eq!(peak["largest"][2]["pointer"], "0xffffffffffffff00");
    assert_eq!(holders(&json["at_peak"]["pinned"]["by_tag"]), [("=1+1", 8)]);
    assert_eq!(json["at_peak"]["pageable"]["event"], 10);
    for name in ["device", "pinned", "pageable"] {
        let (peak, end) = (&json["at_peak"][name], &json["at_end"][name]);
        assert_eq!(peak["reserved_bytes"], end["usage"]["peak_reserved_bytes"], "{name}");
    }
    assert_eq!(holders(&json["at_end"]["device"]["by_stream"]), [("0xa0", 65), ("0xb0", 0)]);
    let failure = json!({
        "event": 7, "seconds": 1.5, "residency": "device", "tag": "scores",
        "requested_bytes": 1024 * MIB, "live_bytes": 208 * MIB, "recorded": true,
    });
    assert_eq!(json["failures"], json!([failure]));
}

#[test]
fn a_recorded_failure_lists_its_own_holders_and_not_the_peaks() {
    let trace = "Action,Pointer,Size,Stream,Residency,Tag
        allocate,a,8388608,0,device,warm-up
        free,a,8388608,0,device,
        allocate,b,2097152,0,device,cache
        allocate,c,1048576,0,device,weights
        allocate,d,1048576,0,pinned,staging
        allocate failure,0,4194304,0,device,scores
        free,b,2097152,0,device,
        allocate,e,1048576,0,device,afterwards\n";
    let text = report(trace, &[]).stdout;
    let (_, rest) = text.split_once("== device memory when 4.0 MiB for scores failed").unwrap();
    let (section, _) = rest.split_once("==").unwrap();
    assert!(section.starts_with(": event 6\n\n3.0 MiB live in 2 blocks"), "{section}");
    assert!(section.contains("cache         1  2.0 MiB  66.7%"), "{section}");
    assert!(section.contains("it needs at least 7.0 MiB"), "{section}");
    let json = report(trace, &["--json"]).json();
    assert_eq!(holders(&json["at_failures"][0]["by_tag"]), [("cache", 2), ("weights", 1)]);
}

#[test]
fn the_last_of_many_failures_keeps_its_holders() {
    let step = |n| format!("allocate,{n},1048576,0,step\nallocate failure,0,{n},0,retry\n");
    let steps: String = (1..=150).map(step).collect();
    let json = report(format!("Action,Pointer,Size,Stream,Tag\n{steps}"), &["--json"]).json();
    let failures = json["at_failures"].as_array().unwrap();
    let held: Vec<_> = failures.iter().flat_map(|failure| holders(&failure["by_tag"])).collect();
    assert_eq!(held, [("step", 1), ("step", 2), ("step", 150)]);
    assert_eq!(failures[2]["requested_bytes"], 150);
}

#[test]
fn a_recording_ends_as_the_pool_that_made_it_reported() {
    let (file, sim) = (tempfile::NamedTempFile::new().unwrap(), Sim::new());
    let stream = sim.new_stream();
    let pool = Pool::builder().trace(file.path()).build(sim).unwrap();
    let allocate =
        |len, tag| pool.allocate(Request::new(len, Access::gpu(&stream)).tag(tag)).unwrap();
    let kept = [allocate(5 << 20, "weights"), allocate(3000, "=bias")];
    drop(allocate(40 << 20, "scratch"));
    let own = pool.report().device;
    // A failure writes the rows out.
    assert!(pool.allocate(Request::new(1 << 50, Access::gpu(&stream))).is_err());
    let recording = std::fs::read(&file).unwrap();
    drop(kept);
    let run = report(recording, &[]);
    assert!(run.exits(0).stdout.ends_with(&format!("{own}\n")), "{}\n\n{own}", run.stdout);
}

#[test]
fn text_cannot_be_steered_by_a_tag() {
    let run = report(TAGGED.replace("weights", "a\x1b[2Jb"), &[]);
    assert!(run.exits(0).stdout.contains("a\\u{1b}[2Jb") && !run.stdout.contains('\x1b'));
    assert!(run.stdout.contains("\"a\",\\nb"), "{}", run.stdout);
}

#[test]
fn other_forms_give_the_same_report() {
    let clean = include_str!("fixtures/rmm-26.10.csv");
    let saved = format!("\u{feff}My run\n\n{}", clean.to_uppercase().replace(',', " ; "));
    let expected = report(clean, &[]);
    assert!(expected.exits(0).stdout.contains("at its peak: event 10 (0.000 s)"));
    assert_eq!(report(gzip(saved.replace('\n', "\r\n")), &[]).exits(0).stdout, expected.stdout);
}

#[test]
fn a_time_that_a_spreadsheet_cut_is_warned_of_and_not_used() {
    let run = report("Time,Action,Pointer,Size,Stream\n17:43.6,allocate,a,8,0\n", &["--json"]);
    let json = run.exits(0).says("line 2: Time is not like").json();
    assert_eq!((&json["seconds"], &json["peak_live_bytes"]), (&Value::Null, &json!(8)));
}

#[test]
fn a_request_that_the_limit_refuses_is_listed_and_exits_with_1() {
    let json = report(TAGGED, &["--json", "--limit=128MiB"]).exits(1).says("out of memory").json();
    assert_eq!(
        (&json["failures"][0]["event"], &json["failures"][0]["recorded"]),
        (&json!(5), &json!(false))
    );
    assert_eq!(json["at_peak"]["device"]["live_bytes"], 96 * MIB);
}
