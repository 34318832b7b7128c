//! What `report` and `replay` make of a PyTorch memory snapshot.

use std::fs::File;

use serde_json::{Value, json};

use crate::pickles::{JOB, pickle};
use crate::report::{MARKUP, holders, report};
use crate::{Run, gzip, replay_bytes, stratapool};

const MIB: u64 = 1 << 20;
const OLDER: &str = "(older than the history)";
const MLP: &str = "modeling_llama.py:216 forward";
const MASK: &str = "modeling_llama.py:1290 _prepare_4d_causal_attention_mask_with_cache_position";

/// Addresses and sizes are in MiB.
fn entry(action: &str, address: u64, size: u64) -> Value {
    json!({"action": action, "addr": address * MIB, "size": size * MIB, "stream": 0})
}

fn block(state: &str, size: u64) -> Value {
    json!({"state": state, "size": size * MIB, "requested_size": size * MIB})
}

fn segment(device: u64, address: u64, blocks: &[Value]) -> Value {
    let total: u64 = blocks.iter().map(|block| block["size"].as_u64().unwrap()).sum();
    json!({"device": device, "address": address * MIB, "total_size": total, "blocks": blocks})
}

fn with(mut fields: Value, key: &str, value: impl Into<Value>) -> Value {
    fields[key] = value.into();
    fields
}

/// Each frame is a file and a function, at line 1.
fn stack(frames: &[(&str, &str)]) -> Value {
    frames.iter().map(|(file, name)| json!({"filename": file, "line": 1, "name": name})).collect()
}

fn snapshot(segments: &[Value], histories: &[&[Value]]) -> Vec<u8> {
    pickle(&json!({"segments": segments, "device_traces": histories}))
}

#[track_caller]
fn json_of(segments: &[Value], history: &[Value]) -> Value {
    report(snapshot(segments, &[history]), &["--json"]).exits(0).json()
}

fn tags_at_peak(json: &Value) -> Vec<(&str, u64)> {
    holders(&json["at_peak"]["device"]["by_tag"])
}

#[test]
fn a_job_has_its_tags_its_older_blocks_and_what_it_reserved() {
    let json = report(JOB, &["--json"]).exits(0).says("event 7: allocation that failed").json();
    let job = json!({
        "device": 0, "older_blocks": 3, "older_bytes": 112 * MIB,
        "pytorch_peak_reserved_bytes": 328 * MIB,
    });
    assert_eq!(json["snapshot"], job);
    assert_eq!((&json["peak_live_bytes"], &json["seconds"]), (&json!(252 * MIB), &json!(2.5)));
    let (load, gradients) = (("train.py:12 load", 64), ("backward MmBackward0", 48));
    assert_eq!(tags_at_peak(&json), [(MLP, 100), load, gradients, (MASK, 24), (OLDER, 16)]);
    let failure = &json["at_failures"][0];
    assert_eq!(holders(&failure["by_tag"]), [(MLP, 100), load, (MASK, 24), (OLDER, 16)]);
    assert_eq!(failure["pytorch_reserved_bytes"], 328 * MIB);
    assert_eq!(json["at_end"]["device"]["usage"]["live_bytes"], 104 * MIB);

    let replay = replay_bytes(JOB, &[]).exits(0).json();
    for field in ["snapshot", "events", "peak_live_bytes", "peak_reserved_bytes", "warnings"] {
        assert_eq!(replay[field], json[field], "{field}");
    }
}

#[test]
fn both_commands_compare_the_job_with_the_replay_and_read_standard_input() {
    let needed = &replay_bytes(JOB, &[]).json()["peak_reserved_bytes"];
    for args in [&["report", "-"][..], &["replay", "-", "--backend=sim"]] {
        let input = File::open("tests/cli/fixtures/job-4.pickle").unwrap();
        let text = Run::of(stratapool(args).stdin(input)).stdout;
        assert!(text.contains("the job reserved        328.0 MiB (343932928 B)"), "{text}");
        let line = text.lines().find(|line| line.contains("here it would need")).unwrap();
        assert!(line.contains(&format!("({needed} B)")), "{line}");
        assert!(line.ends_with("without the request that failed"), "{line}");
    }
    let limited = report(JOB, &["--limit=128MiB"]);
    assert!(!limited.exits(1).says("failed; event 4:").stdout.contains("would need"));
}

#[test]
fn every_protocol_reads_the_same_plain_or_gzipped() {
    let expected = report(JOB, &[]).stdout;
    for protocol in 2..=5 {
        let file = std::fs::read(format!("tests/cli/fixtures/job-{protocol}.pickle")).unwrap();
        assert_eq!(report(&file, &[]).exits(0).stdout, expected);
        assert_eq!(report(gzip(&file), &[]).exits(0).stdout, expected);
    }
    assert_eq!(report(JOB.repeat(2), &[]).says("the rest is not read").stdout, expected);
}

#[test]
fn a_snapshot_with_no_history_says_how_to_record_one() {
    let segments = [segment(0, 2, &[block("active_allocated", 2)])];
    for contents in [
        snapshot(&segments, &[&[], &[]]),
        snapshot(&segments, &[&[entry("snapshot", 0, 0)]]),
        pickle(&json!({"segments": segments})),
        pickle(&json!(segments)),
    ] {
        report(&contents, &[]).exits(2).says("no history").says("_record_memory_history()");
        replay_bytes(&contents, &[]).exits(2).says("no history");
    }
    let last_only = snapshot(&segments, &[&[entry("alloc", 2, 2)]]);
    report(last_only, &[]).exits(0).says("the history has one entry");
}

#[test]
fn a_block_is_held_until_its_streams_have_finished_with_it() {
    let history = [
        entry("alloc", 0, 4),
        entry("free_requested", 0, 4),
        with(entry("alloc", 4, 2), "stream", -16),
        entry("free_completed", 0, 4),
        entry("free_requested", 6, 1),
    ];
    let segments = [segment(
        0,
        0,
        &[block("inactive", 4), block("active_allocated", 2), block("active_pending_free", 1)],
    )];
    let json = json_of(&segments, &history);
    let streams = holders(&json["at_peak"]["device"]["by_stream"]);
    assert_eq!(streams, [("0x0", 5), ("0xfffffffffffffff0", 2)]);
    assert_eq!((&json["seconds"], &json["warnings"]), (&Value::Null, &json!([])));

    let never_completed = [&history[..3], &history[4..]].concat();
    let json = json_of(&segments, &never_completed);
    assert_eq!(json["peak_live_bytes"], 5 * MIB);
    assert_eq!(json["at_end"]["device"]["usage"]["live_bytes"], 2 * MIB);
}

#[test]
fn what_was_reserved_is_counted_back_from_the_end() {
    let history = [
        entry("segment_unmap", 20, 30),
        entry("segment_map", 20, 8),
        entry("alloc", 20, 8),
        entry("defragment", 0, 0),
    ];
    let blocks = [block("inactive", 10), block("active_allocated", 8)];
    let json = json_of(&[with(segment(0, 10, &blocks), "segment_pool_id", [1, 0])], &history);
    assert_eq!(json["snapshot"]["pytorch_peak_reserved_bytes"], 40 * MIB);
    assert_eq!(json["at_peak"]["device"]["pytorch_reserved_bytes"], 18 * MIB);
    assert!(json["warnings"][0].as_str().unwrap().starts_with("18.0 MiB is in private pools"));
    assert!(json["warnings"][1].as_str().unwrap().contains("`defragment`"));
}

#[test]
fn one_device_is_read_and_the_others_are_named() {
    let segments = [1, 4, 2].into_iter().zip(0..);
    let segments: Vec<_> = segments
        .map(|(size, device)| segment(device, 8, &[block("active_allocated", size)]))
        .collect();
    let (small, large) = ([entry("alloc", 8, 1)], [entry("alloc", 8, 4)]);
    let calm = snapshot(&segments, &[&small, &large]);
    let run = report(&calm, &["--json"]);
    let json = run.says("this is device 1 alone; --device can choose device 0").json();
    assert_eq!(json["peak_live_bytes"], 4 * MIB);
    assert_eq!(replay_bytes(&calm, &["--device=0"]).exits(0).json()["peak_live_bytes"], MIB);
    report(&calm, &["--device=2"]).exits(2).says("no history for device 2, only for devices 0, 1");

    let failed = snapshot(&segments, &[&small, &large, &[entry("oom", 0, 64)]]);
    let text = report(failed, &[]).stdout;
    assert!(text.contains("snapshot of device 2") && text.contains("device 2 by tag"), "{text}");
    report("Action,Pointer,Size\n", &["--device=0"]).exits(2).says("this is not one");
}

#[test]
fn a_stack_with_none_of_the_programs_code_is_tagged_by_the_next_best() {
    let empty = ("??", "at::_ops::empty_memory_format::call(T)");
    let add = ("??", "at::_ops::add_Tensor::call(T)");
    let engine = ("??", "torch::autograd::Engine::evaluate_function(T)");
    let custom = ("??", "torch::autograd::PyNode::apply(T)");
    let adam = ("/site-packages/torch/optim/adam.py", "step");
    let thread = ("/usr/lib/python3.12/threading.py", "run");
    let stacks = [
        &[empty, adam, ("hook.py", "f"), custom, engine][..],
        &[empty, adam, thread, add, custom, engine],
        &[empty, add, engine],
        &[empty, add],
        &[],
    ];
    let alloc = |(frames, n): (_, u64)| with(entry("alloc", 8 * n, 6 - n), "frames", stack(frames));
    let json = json_of(&[], &stacks.into_iter().zip(1..).map(alloc).collect::<Vec<_>>());
    let names = ["hook.py:1 f", "adam.py:1 step", "backward", "aten::add_Tensor", "(untagged)"];
    assert_eq!(tags_at_peak(&json), names.into_iter().zip((1..=5).rev()).collect::<Vec<_>>());
}

#[test]
fn stacks_that_only_the_final_blocks_have_are_used() {
    let kept = with(block("active_allocated", 2), "frames", stack(&[("a.py", "kept")]));
    let request = json!({"real_size": MIB, "frames": stack(&[("a.py", "old")])});
    let of_version_2_0 =
        json!({"state": "active_allocated", "size": 2 * MIB, "history": [request]});
    let history = [entry("alloc", 8, 1), entry("free", 8, 1), entry("alloc", 8, 2)];
    let json = json_of(&[segment(0, 8, &[kept, of_version_2_0])], &history);
    assert_eq!(tags_at_peak(&json), [("a.py:1 kept", 2), ("a.py:1 old", 1)]);
}

#[test]
fn an_older_block_takes_the_stack_of_its_free_only_if_that_is_its_allocations() {
    let json = |file: &[u8]| report(file, &["--json"]).exits(0).json();
    let own = json(JOB);
    assert!(!own.to_string().contains("train.py:40"), "{own}");
    let inherited = json(include_bytes!("fixtures/context-alloc.pickle"));
    assert_eq!(tags_at_peak(&inherited), [("train.py:12 load", 8), (MLP, 4)]);
}

#[test]
fn a_profile_has_no_reserved_figure_and_its_cpu_is_no_device() {
    let frames = stack(&[("none", "<built-in method randn>"), ("none", "net.py(9): forward")]);
    let alloc =
        |size| with(with(entry("alloc", 8, size), "category", "input"), "frames", frames.clone());
    let span = segment(0, 8, &[block("active_allocated", 2), block("inactive", 900)]);
    let json = report(snapshot(&[span], &[&[alloc(2)], &[alloc(64)]]), &["--json"]).json();
    assert_eq!(tags_at_peak(&json), [("net.py:9 forward", 2)]);
    assert_eq!(json["snapshot"]["pytorch_peak_reserved_bytes"], Value::Null);
    assert!(!json["warnings"].to_string().contains("--device"));
}

#[test]
fn a_frame_stays_text() {
    let frames = stack(&[("\x1b[2J.py", MARKUP)]);
    let history =
        ["alloc", "oom"].map(|action| with(entry(action, 8, 1), "frames", frames.clone()));
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("page.html");
    let run = report(snapshot(&[], &[&history]), &["--html", page.to_str().unwrap()]);
    assert!(run.exits(0).stdout.contains("\\u{1b}[2J.py:1") && !run.stdout.contains('\x1b'));
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.contains("onerror") && !page.contains("<img"));
}
