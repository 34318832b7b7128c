//! The files that `report` writes. What the page draws is tested in `tests/browser`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use serde_json::{Value, json};

use crate::report::{MARKUP, TAGGED, TWO_LINES, report};
use crate::{Run, stratapool};

fn written(contents: &str, option: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out");
    report(contents, &[option, path.to_str().unwrap()]).exits(0);
    fs::read_to_string(path).unwrap()
}

fn data_of(page: &str) -> Value {
    let (_, rest) = page.split_once(r#"<script id="data" type="application/json">"#).unwrap();
    serde_json::from_str(rest.split_once('<').unwrap().0).unwrap()
}

fn report_in(folder: &Path, args: &[&str]) -> Run {
    Run::of(stratapool(&["report"]).args(args).current_dir(folder))
}

#[test]
fn the_page_has_tags_only_as_data_and_names_no_other_file() {
    let page = written(TAGGED, "--html");
    let tags = data_of(&page)["tags"].take();
    for tag in [MARKUP, TWO_LINES, "=1+1"] {
        assert!(tags.as_array().unwrap().contains(&json!(tag)), "{tag}");
    }
    for absent in ["<img", "<!--", "://", "href", "url(", "innerHTML"] {
        assert!(!page.contains(absent), "{absent}");
    }
}

#[test]
fn a_long_run_gives_a_bounded_page_that_keeps_a_brief_peak_whole() {
    let mut text = String::from("Action,Pointer,Size,Stream,Tag\n");
    for step in 0..60_000 {
        text += &format!("allocate,a,4096,0,step {step}\n");
        if step == 31_337 {
            text += "allocate,b,1,0,straw\nfree,b,1,0,\n";
        }
        text += "free,a,4096,0,\n";
    }
    let data = data_of(&written(&text, "--html"));
    let [blocks, samples] =
        ["blocks", "samples"].map(|list| data["kinds"][0][list].as_array().unwrap());
    assert!(blocks.len() <= 40_002 && samples.len() <= 8192);
    assert!(blocks.iter().any(|block| block[0] == 1));
    assert_eq!(samples.iter().filter(|sample| sample[2] == 4097).count(), 1);
    assert!(data["tags"].as_array().unwrap().len() < 30_000);
    assert!(data["warnings"][0].as_str().unwrap().contains("too many distinct tags"));
}

#[test]
fn the_timeline_has_a_slice_for_each_block_and_counters() {
    let timeline: Value = serde_json::from_str(&written(TAGGED, "--perfetto")).unwrap();
    let (mut open, mut slices, mut live) = (HashMap::new(), Vec::new(), Vec::new());
    for event in timeline["traceEvents"].as_array().unwrap() {
        let (name, ms) = (event["name"].as_str().unwrap(), event["ts"].as_u64().unwrap() / 1000);
        let key = (event["pid"].to_string(), event["id2"].to_string(), name);
        match event["ph"].as_str().unwrap() {
            "b" => assert_eq!(open.insert(key, ms), None),
            "e" => slices.push((open.remove(&key).unwrap(), ms, name)),
            "C" if name == "live" && event["pid"] == 1 => {
                live.push(event["args"]["bytes"].as_u64().unwrap() >> 20);
            }
            _ => {}
        }
    }
    slices.sort_unstable();
    let expected = [
        (0, 2750, "weights"),
        (250, 1750, "=1+1"),
        (500, 750, MARKUP),
        (1000, 2000, TWO_LINES),
        (1250, 2750, MARKUP),
        (2250, 2750, "(untagged)"),
        (2500, 2750, "__proto__"),
    ];
    assert_eq!((slices, open.len()), (expected.to_vec(), 0));
    assert_eq!(live, [64, 96, 64, 192, 208, 208, 80, 81, 65]);

    let empty: Value =
        serde_json::from_str(&written("Action,Pointer,Size\n", "--perfetto")).unwrap();
    assert_eq!(empty, json!({"traceEvents": []}));
}

#[test]
fn a_bad_trace_leaves_the_folder_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("in"), format!("{TAGGED}7,0:00:02,free,1,1.54E+08,0,,\n")).unwrap();
    fs::write(folder.join("old"), "kept").unwrap();
    let run = report_in(folder, &["in", "--html=old", "--perfetto=new"]);
    assert_eq!(run.exits(2).says("line 15").stdout, "");
    assert_eq!(fs::read_to_string(folder.join("old")).unwrap(), "kept");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 2);
}

#[test]
fn an_output_is_never_the_input_nor_the_other_output() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, input) = (folder.path(), folder.path().join("in"));
    fs::write(&input, TAGGED).unwrap();
    fs::hard_link(&input, folder.join("link")).unwrap();
    for (args, cause) in [
        (&["in", "--html=./in"][..], "it is the trace itself"),
        (&["in", "--perfetto=link"], "it is the trace itself"),
        (&["in", "--html=out", "--perfetto=./out"], "the same file"),
        (&["in", "--html=."], "cannot write ."),
        (&["in", "--html=missing/out"], "cannot write missing/out"),
        (&["in", "--html=-"], "name a file"),
    ] {
        report_in(folder, args).exits(2).says(cause);
    }
    let redirected = File::open(&input).unwrap();
    Run::of(stratapool(&["report", "-", "--html"]).arg(&input).stdin(redirected)).exits(2);
    assert_eq!(fs::read_to_string(&input).unwrap(), TAGGED);
    assert_eq!(fs::read_dir(folder).unwrap().count(), 2);
}

#[test]
#[cfg(unix)]
fn a_link_is_written_through_and_a_new_file_has_the_usual_permissions() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    fs::write(at("in"), TAGGED).unwrap();
    fs::write(at("old"), "").unwrap();
    std::os::unix::fs::symlink("old", at("link")).unwrap();
    report_in(folder.path(), &["in", "--html=link", "--perfetto=new"]).exits(0);
    assert!(at("link").is_symlink() && fs::read(at("old")).unwrap().starts_with(b"<!doctype"));
    assert_eq!(
        at("new").metadata().unwrap().permissions(),
        at("in").metadata().unwrap().permissions()
    );
}
