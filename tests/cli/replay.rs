//! What `replay` reports, and how it exits.

use std::fs::File;

use serde_json::Value;

use crate::{Run, replay_bytes, replay_file, stratapool, trace};

const MIB: u64 = 1 << 20;
pub const PEAKS: [(&str, u64); 3] = [
    ("gpt2-train", 13_053_261_360),
    ("llama-decode", 3_871_950_073),
    ("resnet50-train", 3_265_422_556),
];

/// A trace of `(action, pointer, MiB, stream, residency)`.
fn rows(rows: impl IntoIterator<Item = (&'static str, u64, u64, u64, &'static str)>) -> String {
    let mut text = String::from("Thread,Time,Action,Pointer,Size,Stream,Residency,Tag\n");
    for (action, pointer, mib, stream, residency) in rows {
        let size = mib * MIB;
        text += &format!("1,00:00:00.0,{action},{pointer:#x},{size},{stream:#x},{residency},t\n");
    }
    text
}

fn reserved(json: &Value) -> u64 {
    json["peak_reserved_bytes"].as_u64().unwrap()
}

fn without_a_gpu(args: &[&str]) -> Run {
    Run::of(stratapool(args).env("CUDA_VISIBLE_DEVICES", ""))
}

#[test]
fn the_traces_have_their_exact_peaks() {
    for (name, peak) in PEAKS {
        let run = replay_file(&trace(name), &[]);
        let json = run.exits(0).json();
        assert_eq!(run.stderr, "");
        assert_eq!(json["backend"], "sim");
        assert_eq!(json["failed_allocations"], 0);
        assert_eq!(json["peak_live_bytes"], peak, "{name}");
        assert!(reserved(&json) >= peak);
        assert_eq!(json.get("peak_driver_bytes"), None);
    }
}

#[test]
fn the_traces_reserve_no_more_than_expandable_segments_do_and_fit_a_tight_limit() {
    // PyTorch's peak reserved bytes, on the runs that were recorded.
    let shipped = PEAKS.into_iter().zip([1.071, 1.052, 1.024]);
    let shipped = shipped.map(|((name, peak), ratio)| (name, (peak as f64 * ratio) as u64));
    let others = [
        ("footprint/bert-train", 10_815_012_864),
        ("footprint/convnext-train", 4_588_568_576),
        ("footprint/densenet-train", 2_355_101_696),
        ("footprint/gpt2-beam", 2_441_084_928),
        ("footprint/llama-ckpt", 10_450_108_416),
        ("footprint/llama-sample", 3_487_563_776),
        ("footprint/resnet-infer", 1_323_302_912),
        ("footprint/t5-train", 8_705_277_952),
        ("footprint/vgg-train", 4_812_963_840),
        ("footprint/vit-train", 5_825_888_256),
    ];
    for (name, expandable) in shipped.chain(others) {
        let json = replay_file(&trace(name), &[]).exits(0).json();
        assert!(reserved(&json) <= expandable + expandable / 100, "{name}: {json}");
        let peak = json["peak_live_bytes"].as_u64().unwrap();
        assert!(reserved(&json) <= peak + peak / 20 + (64 << 20), "{name}: {json}");
        assert!(json["page_moves"].as_u64() < Some(1000), "{name}: {json}");

        let limit = peak + peak / 50 + (64 << 20);
        let json = replay_file(&trace(name), &["--limit", &limit.to_string()]).exits(0).json();
        assert!(reserved(&json) <= limit, "{json}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_traces_replay_on_a_gpu() {
    for (name, peak) in PEAKS {
        let run = Run::of(&mut stratapool(&["replay", &trace(name), "--backend=cuda", "--json"]));
        let json = run.exits(0).json();
        assert_eq!(json["backend"], "cuda");
        assert_eq!(json["peak_live_bytes"], peak, "{name}");
        // Other programs on the GPU move the driver's figure either way.
        assert!(json["peak_driver_bytes"].as_u64().unwrap() > peak / 2, "{json}");
    }
}

#[test]
fn text_is_the_default_and_a_dash_is_standard_input() {
    let input = File::open(trace("resnet50-train")).unwrap();
    let run = Run::of(stratapool(&["replay", "-", "--backend", "sim"]).stdin(input));
    assert!(run.exits(0).stdout.contains("peak live        3.0 GiB (3265422556 B)\n"));
}

#[test]
fn with_no_gpu_auto_is_sim_and_cuda_is_refused() {
    let path = trace("resnet50-train");
    let auto = without_a_gpu(&["replay", &path]);
    assert!(auto.exits(0).stdout.starts_with("backend          sim (no CUDA d"), "{}", auto.stdout);
    let cuda = without_a_gpu(&["replay", &path, "--backend", "cuda"]);
    cuda.exits(2).says("--backend cuda needs a GPU").says("no CUDA d");
    assert_eq!(cuda.stdout, "");
}

#[test]
fn a_limit_below_the_peak_fails_allocations_and_is_kept() {
    let run = replay_file(&trace("resnet50-train"), &["--limit", "3GiB"]);
    let json = run.exits(1).says("out of memory on device 0").json();
    assert!(json["failed_allocations"].as_u64().unwrap() > 0);
    assert!(reserved(&json) <= 3 << 30);
    assert_eq!(json["unknown_frees"], 0);
}

#[test]
fn the_limit_is_for_device_and_pinned_memory_each() {
    let text = rows([
        ("allocate", 1, 48, 0, "device"),
        ("allocate", 2, 48, 0, "pinned"),
        ("allocate", 3, 100, 0, "pageable"),
        ("allocate", 4, 32, 0, "pinned"),
        ("allocate", 5, 32, 0, ""),
        ("free", 4, 32, 0, "pinned"),
        ("free", 1, 48, 0, "device"),
        ("allocate", 6, 60, 0, "device"),
    ]);
    let run = replay_bytes(text, &["--limit", &(64 * MIB).to_string()]);
    let json =
        run.exits(1).says("2 of 6 allocations failed; line 5: out of memory on pinned").json();
    assert_eq!(json["peak_live_bytes"], 208 * MIB);
    for (residency, mib) in [("device", 60), ("pinned", 48), ("pageable", 100)] {
        assert_eq!(json["residencies"][residency]["peak_live_bytes"], mib * MIB);
    }
}

#[test]
fn the_peak_is_of_the_sum_and_not_the_sum_of_peaks() {
    let text = rows([
        ("allocate", 1, 3, 1, "device"),
        ("allocate", 2, 2, 2, "device"),
        ("free", 1, 3, 1, "device"),
        ("allocate", 3, 1, 0, "pinned"),
    ]);
    assert_eq!(replay_bytes(text, &[]).exits(0).json()["peak_live_bytes"], 5 * MIB);
}

#[test]
fn a_block_freed_on_another_stream_is_reused() {
    let pair = [("allocate", 1, 64, 1, "device"), ("free", 1, 64, 2, "device")];
    let run = replay_bytes(rows(pair.repeat(100)), &[]);
    let json = run.exits(0).json();
    assert_eq!((&json["streams"], &json["peak_live_bytes"]), (&2.into(), &(64 * MIB).into()));
    assert!(reserved(&json) <= 128 * MIB, "{json}");
    assert_eq!(run.stderr, "");
}

#[test]
fn a_request_beyond_the_machine_fails_and_the_rest_go_on() {
    for residency in ["device", "pinned", "pageable"] {
        for size in [1 << 60, u64::MAX] {
            let text = format!(
                "Action,Pointer,Size,Stream,Residency\n\
                 allocate,a,{size},0,{residency}\nallocate,b,8,0,{residency}\n"
            );
            let json = replay_bytes(text, &[]).exits(1).says("line 2").json();
            assert_eq!(
                (&json["failed_allocations"], &json["peak_live_bytes"]),
                (&1.into(), &8.into())
            );
        }
    }
}

#[test]
fn a_large_limit_makes_a_large_simulated_gpu() {
    let text = rows([("allocate", 1, 130 << 10, 0, "device")]);
    replay_bytes(&text, &[]).exits(1).says("the machine has no more");
    replay_bytes(&text, &["--limit", "140GiB"]).exits(0);
}

#[test]
fn only_pages_can_join_what_separate_frees_left() {
    let text = rows([
        ("allocate", 1, 256, 0, "device"),
        ("allocate", 2, 256, 0, "device"),
        ("free", 1, 256, 0, "device"),
        ("allocate", 3, 8, 0, "device"),
        ("free", 2, 256, 0, "device"),
        ("allocate", 4, 480, 0, "device"),
    ]);
    replay_bytes(&text, &["--limit=512MiB", "--heap-mode=pages"]).exits(0);
    replay_bytes(&text, &["--limit=512MiB", "--heap-mode=segments"]).exits(1).says("line 7");
    replay_bytes(&text, &["--heap-mode=slabs"]).exits(2).says("auto, pages, segments");
}

#[test]
fn a_header_alone_is_an_empty_replay() {
    let json = replay_bytes(rows([]), &[]).exits(0).says("no events").json();
    assert_eq!((&json["allocations"], reserved(&json)), (&0.into(), 0));
}

#[test]
fn bad_input_exits_with_2_and_no_result() {
    let path = trace("resnet50-train");
    let failing_then_bad = rows([("allocate", 1, 8, 0, "device"), ("resize", 1, 8, 0, "device")]);
    for (run, cause) in [
        (replay_file("missing.csv", &[]), "cannot open missing.csv"),
        (replay_file("traces", &[]), "cannot open traces"),
        (replay_file("Cargo.toml", &[]), "no header"),
        (replay_file(&path, &["--limit", "lots"]), "\"lots\" is not a size"),
        (replay_file(&path, &["--limit", "-1"]), "\"-1\" is not a size"),
        (without_a_gpu(&["replay", &path, "--backend", "rocm"]), "auto, sim, cuda"),
        (without_a_gpu(&["replay"]), "<TRACE>"),
        (replay_bytes("", &[]), "the file is empty"),
        (replay_bytes(failing_then_bad, &["--limit", "0"]), "line 3: Action `resize`"),
    ] {
        assert_eq!(run.exits(2).says(cause).stdout, "");
    }
}

#[test]
fn a_failure_names_the_traces_own_streams() {
    let log = "Thread,Time,Action,Pointer,Size,Stream\n\
        1,00:00:00.000001,allocate,0x1000,3000000,0xabc0\n\
        1,00:00:00.000002,allocate,0x9000000,3000000,0xabc0\n";
    let run = replay_bytes(log, &["--limit", "4MiB"]);
    assert!(format!("{}{}", run.stdout, run.stderr).contains("0xabc0"), "{}", run.stderr);
}

#[test]
fn overflow_counts_as_device_memory_and_a_sleeping_block_as_none() {
    let log = "Action,Pointer,Size,Stream,Residency\n\
        allocate,0x1000,300,0,device\nfree,0x1000,300,0,device\nallocate,0x1000,300,0,asleep\n\
        allocate,0x2000,400,0,device\nallocate,0x3000,100,0,Overflow\nfree,0x1000,300,0,asleep\n";
    let run = replay_bytes(log, &[]);
    run.exits(0)
        .says("line 4: block that went to sleep")
        .says("line 6: allocation that overflowed");
    assert_eq!(
        (run.json()["peak_live_bytes"].as_u64(), run.stderr.lines().count()),
        (Some(500), 2)
    );
}
