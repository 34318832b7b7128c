//! What `info` says, with and without a GPU.

use std::process::Command;

use crate::{Run, stratapool};

fn info(options: &[&str]) -> Command {
    let mut command = stratapool(&["info"]);
    command.args(options).env_remove("STRATAPOOL_HEAP_MODE").env_remove("STRATAPOOL_PASS_THROUGH");
    command
}

#[test]
fn with_no_gpu_it_says_why_and_succeeds() {
    let text = Run::of(info(&[]).env("CUDA_VISIBLE_DEVICES", ""));
    assert!(text.exits(0).stdout.contains("\nno CUDA d"), "{}", text.stdout);
    let json = Run::of(info(&["--json"]).env("CUDA_VISIBLE_DEVICES", "")).exits(0).json();
    assert_eq!(json["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(json["devices"], serde_json::json!([]));
    assert!(json["why_no_gpu"].as_str().unwrap().starts_with("no CUDA d"));
}

#[test]
fn it_lists_the_variables_and_leaves_a_recording_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "kept").unwrap();
    let json = Run::of(info(&["--json"]).env("STRATAPOOL_TRACE", file.path())).exits(0).json();
    assert_eq!(json["variables"]["STRATAPOOL_TRACE"], file.path().to_str().unwrap());
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "kept");
}

#[test]
fn a_variable_that_a_pool_would_refuse_is_an_error() {
    Run::of(info(&[]).env("STRATAPOOL_HEAP_MODE", "slabs")).exits(2).says("STRATAPOOL_HEAP_MODE");
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_is_described_with_its_heap_modes() {
    let json = Run::of(&mut info(&["--json"])).exits(0).json();
    let (gpu, version) = (&json["devices"][0], json["driver_version"].as_str().unwrap());
    assert!(version.parse::<f64>().unwrap() >= 11.0, "{json}");
    let [free, total] = ["free_bytes", "total_bytes"].map(|name| gpu[name].as_u64().unwrap());
    assert!(0 < free && free < total, "{json}");
    assert_eq!(gpu["heaps"][0]["mode"], "pages", "{json}");

    let text = Run::of(&mut info(&[]));
    println!("{}", text.exits(0).stdout);
    assert!(text.stdout.contains(&format!("GPU 0: {}, ", gpu["name"].as_str().unwrap())));
    for heap in gpu["heaps"].as_array().unwrap() {
        assert!(text.stdout.contains(&format!("({})", heap["reason"].as_str().unwrap())));
    }

    let json = Run::of(info(&["--json"]).env("STRATAPOOL_HEAP_MODE", "segments")).exits(0).json();
    for heap in [0, 1] {
        assert_eq!(json["devices"][0]["heaps"][heap]["mode"], "segments", "{json}");
    }
}
