//! Pickles that are no snapshot, are damaged, or would run code or exhaust the machine.

use serde_json::{Value, json};

use crate::gzip;
use crate::report::report;

pub const JOB: &[u8] = include_bytes!("fixtures/job-4.pickle");

/// With nothing shared, and each list filled in one step, as PyTorch's C++ writer does.
pub fn pickle(value: &Value) -> Vec<u8> {
    [b"\x80\x02", &spell(value)[..], b"."].concat()
}

fn spell(value: &Value) -> Vec<u8> {
    let filled = |start: &[u8], items: Vec<u8>, end: &[u8]| [start, &items, end].concat();
    match value {
        Value::Null => b"N".into(),
        Value::Bool(truth) => vec![if *truth { 0x88 } else { 0x89 }],
        Value::Number(number) => {
            [b"\x8a\x09", &number.as_i128().unwrap().to_le_bytes()[..9]].concat()
        }
        Value::String(string) => text(string),
        Value::Array(items) => filled(b"](", items.iter().flat_map(spell).collect(), b"e"),
        Value::Object(fields) => {
            let pairs = fields.iter().flat_map(|(key, value)| [text(key), spell(value)].concat());
            filled(b"}(", pairs.collect(), b"u")
        }
    }
}

fn text(string: &str) -> Vec<u8> {
    [b"X", &(string.len() as u32).to_le_bytes()[..], string.as_bytes()].concat()
}

/// The pickle of `value`, with instructions in place of its string `@`.
fn spliced(value: &Value, instructions: &[u8]) -> Vec<u8> {
    let (whole, gap) = (pickle(value), text("@"));
    let at = whole.windows(gap.len()).position(|bytes| bytes == gap).unwrap();
    [&whole[..at], instructions, &whole[at + gap.len()..]].concat()
}

/// A list that has one value `count` times, shared under the number `key`.
fn repeated(value: &[u8], key: u8, count: usize) -> Vec<u8> {
    [b"](", value, &[b'q', key], &[b'h', key].repeat(count - 1), b"e"].concat()
}

#[track_caller]
fn assert_refused(contents: impl AsRef<[u8]>, cause: &str) {
    assert_eq!(report(contents, &[]).exits(2).says(cause).stdout, "");
}

#[test]
fn what_would_import_or_call_is_named_and_not_run() {
    let folder = tempfile::tempdir().unwrap();
    let witness = folder.path().join("made");
    let argument = text(witness.to_str().unwrap());
    let on_stack = [text("os"), text("mkdir"), vec![0x93]].concat();
    for import in [&b"cos\nmkdir\n"[..], &on_stack] {
        let call = [b"\x80\x04", import, &argument, b"\x85R."].concat();
        assert_refused(&call, "would import `os.mkdir`");
        assert_refused(gzip(&call), "nothing in it was run");
    }
    assert!(!witness.exists());
    for (opcode, name) in [(b'R', "REDUCE"), (b'b', "BUILD"), (0x81, "NEWOBJ"), (b'Q', "PERSID")] {
        assert_refused([0x80, 2, b'N', b'N', opcode, b'.'], name);
    }
    assert_refused(b"\x80\x02c\x1b[2J\nx\n.", "`\\u{1b}[2J.x`");
}

#[test]
fn a_file_that_is_cut_or_damaged_says_so() {
    let packed = gzip(JOB);
    for length in [1, 2, 11, JOB.len() / 2, JOB.len() - 1] {
        assert_refused(&JOB[..length], "the snapshot is cut off");
    }
    for length in [packed.len() / 2, packed.len() - 1] {
        assert_refused(&packed[..length], "the snapshot is cut off");
    }
    let mut checksum = packed.clone();
    checksum[packed.len() - 6] ^= 1;
    assert_refused(checksum, "the gzip data is damaged");
    for (instructions, cause) in [
        (&b"\0"[..], "byte 2: the snapshot is damaged: 0x00 is no instruction"),
        (b"h\x07.", "refers to a value that it does not hold"),
        (b"Nr\xff\xff\xff\xff.", "out of sequence"),
        (b"N(.", "lacks the value"),
        (b"]e.", "lacks the value"),
        (b"NNa.", "what is not a list"),
        (b"]NNs.", "what is not a dict"),
        (b"}(Nu.", "a key has no value"),
    ] {
        assert_refused([b"\x80\x04", instructions].concat(), cause);
    }
}

#[test]
fn another_kind_of_file_is_named() {
    assert_refused(pickle(&json!({"weights": [1, 2]})), "not a PyTorch memory snapshot");
    assert_refused(b"\x80\x06N.", "protocol 6");
    assert_refused("(dp0\nVsegments\np1\n(lp2\ns.", "protocol 0");
    assert_refused(gzip(r#"{"segments": []}"#), "a snapshot as JSON");
    assert_refused(gzip(gzip(JOB)), "gzipped twice");
    assert_refused("PK\x03\x04", "torch.save");
}

#[test]
fn a_wrong_field_is_named_with_its_place() {
    let history = |entry| pickle(&json!({"segments": [], "device_traces": [[], [entry]]}));
    let cause = "device_traces[1][0]: the snapshot is damaged: `addr` is missing";
    assert_refused(history(json!({"action": "alloc", "size": 8})), cause);
    assert_refused(history(json!({"action": "oom", "size": -8})), "`size` is not a whole number");
    assert_refused(history(json!(7)), "this is not a dict");
    assert_refused(history(json!({"action": "oom", "size": 8, "frames": 7})), "frames of event 1");
    assert_refused(pickle(&json!({"segments": [{}]})), "segments[0]: the snapshot is damaged");
    assert_refused(pickle(&json!({"device_traces": []})), "`segments` is missing");
}

#[test]
fn input_past_a_limit_is_refused() {
    assert_refused([&b"\x80\x04"[..], &[b'('; 1001]].concat(), "deeper than the limit of 1000");
    assert_refused(b"\x80\x04\x8d\0\0\0\0\0\x01\0\0", "string longer than the limit");

    let dropped = gzip([text(&"a".repeat(1 << 20)), b"0".into()].concat());
    assert_refused([gzip(b"\x80\x04"), dropped.repeat(20)].concat(), "500 times its size");

    let entry = spell(&json!({"action": "alloc", "addr": 8, "size": 8}));
    let lists = repeated(&repeated(&entry, 0, 20_000), 1, 20_000);
    let squared = spliced(&json!({"segments": [], "device_traces": "@"}), &lists);
    assert_refused(squared, "refers to the same lists or dicts more often");
}

#[test]
fn shared_deep_and_cyclic_values_cost_only_their_bytes() {
    let alloc = json!({"action": "alloc", "addr": 8, "size": 8});
    let snapshot = json!({"segments": [], "device_traces": [[alloc]], "extra": "@"});
    let doubled = [&b"]"[..], &b"2\x86".repeat(200_000)].concat();
    for extra in [&doubled[..], b"]2a"] {
        assert_eq!(report(spliced(&snapshot, extra), &["--json"]).exits(0).json()["events"], 1);
    }

    let native = spell(&json!({"filename": "??", "line": 0, "name": "f".repeat(1 << 20)}));
    let failure = json!({"action": "oom", "size": 8, "frames": "@"});
    let failure = spliced(&failure, &repeated(&native, 0, 50_000));
    let history = repeated(&failure[2..failure.len() - 1], 1, 50_000);
    let snapshot = spliced(&json!({"segments": [], "device_traces": ["@"]}), &history);
    assert_eq!(report(snapshot, &["--json"]).exits(0).json()["recorded_failures"], 50_000);
}
