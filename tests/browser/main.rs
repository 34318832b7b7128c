//! The report's page in a real browser: `cargo test --features cli --test browser -- --ignored`.
//!
//! `user.js` and one script are added to the end of a page. They work it as a reader would, and
//! leave what they saw in the document, which Chromium prints.
#![cfg(unix)]

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::{Value, json};

const TAGGED: &str = include_str!("../cli/fixtures/tagged.csv");
const MARKUP: &str = "</script><img src=x onerror=document.title='run'>";
const BROWSERS: [&str; 3] = ["chromium", "chromium-browser", "google-chrome"];
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --window-size=1300,1000 --dump-dom";

/// What `script` returns on the page of `trace`.
fn explore(trace: impl AsRef<[u8]>, script: &str) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let (input, page) = (folder.path().join("run.csv"), folder.path().join("run.html"));
    fs::write(&input, trace).unwrap();
    let mut report = Command::new(env!("CARGO_BIN_EXE_stratapool"));
    let made = report.arg("report").arg(input).arg("--html").arg(&page).output().unwrap();
    assert!(made.status.success(), "{made:?}");
    let watcher = "<head><script>errors = []; onerror = (error) => errors.push(error)</script>";
    let html = fs::read_to_string(&page).unwrap().replacen("<head>", watcher, 1);
    let user = include_str!("user.js");
    fs::write(&page, format!("{html}<script>{{ {user}\nleave(() => {{ {script} }}) }}</script>"))
        .unwrap();

    let path = std::env::var_os("PATH").unwrap_or_default();
    let places = std::env::split_paths(&path).flat_map(|at| BROWSERS.map(|name| at.join(name)));
    let browser = { places }.find(|file| file.is_file()).expect("no Chromium is on PATH");
    let is_root = folder.path().metadata().unwrap().uid() == 0;
    let output = Command::new(browser)
        .args(FLAGS.split_whitespace())
        .args(is_root.then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", folder.path().join("profile").display()))
        .arg(format!("file://{}", page.display()))
        .output()
        .unwrap();
    let document = String::from_utf8(output.stdout).unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    let (_, seen) = document.split_once("<output>").expect(&complaints);
    let mut seen: Value = serde_json::from_str(seen.split_once('<').unwrap().0).unwrap();
    assert_eq!(seen["errors"], json!([]));
    seen["result"].take()
}

#[track_caller]
fn assert_has(text: &Value, part: &str) {
    assert!(text.as_str().unwrap().contains(part), "{text}");
}

#[test]
#[ignore = "needs Chromium"]
fn a_real_trace_is_drawn_and_can_be_zoomed() {
    let seen = explore(
        fs::read("traces/gpt2-train.csv.gz").unwrap(),
        "const first = { moment: text('moment-figures'), holders: column('holders', 0) };
         const colours = ['timeline', 'heap'].map(colourCount);
         drag('timeline', 0.6, 0.7);
         const zoomed = [0.1, 0.9].map((x) => +/event (.*?) /.exec(hover('timeline', x, 0.01))[1].replace(',', ''));
         byId('reset').click();
         byId('to-end').click();
         return { ...first, colours, zoomed, end: text('moment-figures'), oldest: hover('timeline', 0.5, 1 - 23 / byId('timeline').clientHeight) };",
    );
    assert_has(&seen["moment"], "event 26,966 · 3.059 s · 12.16 GiB live in 772 blocks");
    assert_eq!(seen["holders"][0], "1.463 GiB each");
    assert!((0..2).all(|canvas| seen["colours"][canvas].as_u64().unwrap() > 50), "{seen}");
    let [from, to] = [0, 1].map(|end| seen["zoomed"][end].as_u64().unwrap());
    assert!(23_000 < from && from + 3000 < to && to < 30_000, "{seen}");
    assert_has(&seen["end"], "65 MiB live in 3 blocks");
    assert_has(&seen["oldest"], "147.2 MiB (154,389,504 B)");
}

#[test]
#[ignore = "needs Chromium"]
fn tags_stay_text_while_the_reader_filters_and_picks() {
    let seen = explore(
        TAGGED,
        "const seen = { peak: column('holders', 0) };
         enter('addresses', 'pointer');
         seen.highest = hover('heap', 0.99, 0.99);
         enter('filter', 'IMG <20MiB');
         seen.filtered = column('blocks', 1);
         byId('reset').click();
         byId('holders').rows[2].click();
         seen.alone = column('blocks', 0);
         byId('reset').click();
         enter('axis', 'time');
         drag('timeline', 0.27, 0.27);
         seen.picked = column('blocks', 1);
         byId('notices').querySelector('button').click();
         seen.failure = text('moment-figures');
         byId('kinds').children[1].click();
         return { ...seen, pinned: column('holders', 0), images: document.images.length, title: document.title };",
    );
    assert_eq!(seen["peak"], json!(["<!--<script> {{data}} \"a\",\\u{a}b", "weights", MARKUP]));
    assert_has(&seen["highest"], MARKUP);
    assert_has(&seen["highest"], "0xffffffffffffff00");
    assert_eq!(seen["filtered"], json!(["16 MiB"]));
    assert_eq!(seen["alone"], json!(["weights"]));
    assert_eq!(seen["picked"], json!(["64 MiB", "32 MiB"]));
    assert_has(&seen["failure"], "event 7 · 1.5 s · 208 MiB live in 3 blocks");
    assert_eq!(seen["pinned"], json!(["=1+1"]));
    assert_eq!(seen["images"], 0);
    assert_eq!(seen["title"], "run.csv · stratapool report");
}

#[test]
#[ignore = "needs Chromium"]
fn a_page_says_what_it_leaves_out() {
    let pairs = "allocate,b,4096\nfree,b,4096\n".repeat(50_000);
    let long = format!("Action,Pointer,Size\nallocate,a,1024\n{pairs}");
    let seen =
        explore(long, "return [text('rest'), text('moment-figures'), byId('axis').disabled]");
    assert_has(&seen[0], "blocks too small or brief to keep");
    assert_has(&seen[1], "event 2 · 5 KiB live in 2 blocks");
    assert_eq!(seen[2], true);
    assert_has(
        &explore("Action,Pointer,Size\n", "return text('notices')"),
        "Nothing was allocated",
    );
}

#[test]
#[ignore = "needs Chromium"]
fn a_long_tag_is_shown_whole() {
    let tag = format!("model.py:12 {}end", "layer_".repeat(60));
    let seen = explore(
        format!("Action,Pointer,Size,Stream,Tag\nallocate,a,4096,0,{tag}\n"),
        "const overflow = (id) => byId(id).offsetWidth - byId(id).parentNode.clientWidth;
         return ['holders', 'blocks'].map((id) => [column(id, 0), clipped(id), overflow(id)]);",
    );
    assert_eq!(seen, json!([[[tag], [], 0], [[tag], [], 0]]));
}

#[test]
#[ignore = "needs Chromium"]
fn a_snapshot_shows_what_pytorch_reserved() {
    let seen = explore(
        include_bytes!("../cli/fixtures/job-4.pickle"),
        "return [text('about'), text('kinds'), column('holders', 0)[0], clipped('holders')]",
    );
    assert_has(&seen[0], "3 blocks older than the history");
    assert_has(&seen[1], "PyTorch reserved\n328 MiB");
    assert_eq!((&seen[2], &seen[3]), (&json!("modeling_llama.py:216 forward"), &json!([])));
}
