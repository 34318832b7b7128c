//! A trace gives the same result however it was saved.

use crate::{Run, gzip, replay_bytes};

/// Written by RMM 26.10's `logging_resource_adaptor`, over a resource that calls `aligned_alloc`.
const RMM_LOG: &str = include_str!("fixtures/rmm-26.10.csv");

/// The log with `edit` applied to the cells of each line.
fn rewrite(separator: &str, edit: impl Fn(&mut Vec<String>)) -> String {
    let rewrite_line = |line: &str| {
        let mut cells = line.split(',').map(String::from).collect();
        edit(&mut cells);
        cells.join(separator) + "\n"
    };
    RMM_LOG.lines().map(rewrite_line).collect()
}

fn wrap(before: &str, after: &str) -> impl Fn(&mut Vec<String>) {
    move |cells| (cells.iter_mut()).for_each(|cell| *cell = format!("{before}{cell}{after}"))
}

/// Everything but the warnings, whose line numbers move.
fn figures(run: &Run) -> serde_json::Value {
    let mut json = run.json();
    json["warnings"] = json["warnings"].as_array().unwrap().len().into();
    json
}

#[test]
fn a_log_that_rmm_wrote() {
    let run = replay_bytes(RMM_LOG, &[]);
    let json = run.exits(0).json();
    assert_eq!(json["allocations"], 7);
    assert_eq!(json["failed_allocations"], 0);
    assert_eq!(json["recorded_failures"], 1);
    assert_eq!(json["unknown_frees"], 0);
    assert_eq!(json["streams"], 5);
    assert_eq!(json["peak_live_bytes"], 1000 + 4096 + 154_389_504);
    assert_eq!(json["final_live_bytes"], 1000);
    run.says("line 6: allocation that failed in the traced program");
}

#[test]
fn every_form_gives_the_figures_of_the_clean_file() {
    let (head, tail) = RMM_LOG.split_at(RMM_LOG.len() / 2);
    let tabs = rewrite("\t", |_| {});
    let utf16 = |to_bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        let text = format!("\u{feff}{tabs}");
        text.encode_utf16().flat_map(to_bytes).collect()
    };
    let odd = rewrite(";", |cells| {
        cells.reverse();
        cells.insert(2, "a;b".into());
        wrap(" \" ", "\" ")(cells);
    });
    let odd = format!("\u{feff}Run 7; \"best\n\n{odd}").replace('\n', "\r\n");
    let texts = [
        ("CRLF", RMM_LOG.replace('\n', "\r\n")),
        ("CR", RMM_LOG.replace('\n', "\r")),
        ("BOM", format!("\u{feff}{RMM_LOG}")),
        ("semicolons", rewrite(";", |_| {})),
        ("tabs", tabs.clone()),
        ("quotes", rewrite(",", wrap("\"", "\""))),
        ("spaces", rewrite(",", wrap("  ", " "))),
        ("spaces round quotes", rewrite(",", wrap(" \"", "\" "))),
        ("column order", rewrite(",", |cells| cells.reverse())),
        ("upper case", RMM_LOG.to_uppercase()),
        ("lower case", RMM_LOG.to_lowercase()),
        ("extra column", rewrite(",", |c| c.insert(3, "x".into()))),
        ("empty last column", RMM_LOG.replace('\n', ",\n")),
        ("no Thread or Time", rewrite(",", |c| drop(c.drain(..2)))),
        ("blank rows", RMM_LOG.replace('\n', "\n\n  \n,,,,,\n")),
        ("title", format!("sep=,\nSize, by \"run\n\n{RMM_LOG}")),
        ("no 0x", RMM_LOG.replace("0x", "")),
        ("no last line end", RMM_LOG.trim_end().into()),
    ];
    let binaries = [
        ("gzip", gzip(RMM_LOG)),
        ("gzip in two members", [gzip(head), gzip(tail)].concat()),
        ("UTF-16LE", utf16(u16::to_le_bytes)),
        ("UTF-16BE", utf16(u16::to_be_bytes)),
        ("many at once", gzip(odd.to_uppercase())),
    ];
    let clean = figures(replay_bytes(RMM_LOG, &[]).exits(0));
    let texts = texts.map(|(name, text)| (name, text.into_bytes()));
    for (name, bytes) in texts.into_iter().chain(binaries) {
        let run = replay_bytes(bytes, &[]);
        assert_eq!(run.code, 0, "{name}: {}", run.stderr);
        assert_eq!(figures(&run), clean, "{name}");
    }
}

#[test]
fn a_file_that_is_cut_off_replays_with_a_warning() {
    let cut = RMM_LOG.find("154389504").unwrap() + 4;
    let run = replay_bytes(&RMM_LOG[..cut], &[]);
    let json = run.exits(0).says("line 11: the file is cut off").json();
    assert_eq!(json["cut_off"], true);
    assert_eq!(json["allocations"], 5);
    assert_eq!(json["peak_live_bytes"], 1000 + 3_145_728 + 4096);

    let packed = std::fs::read(crate::trace("resnet50-train")).unwrap();
    let run = replay_bytes(&packed[..packed.len() / 2], &[]);
    let json = run.exits(0).says("the file is cut off").json();
    assert!((1000..16_135).contains(&json["events"].as_u64().unwrap()));
}

#[test]
fn a_log_begun_mid_run_replays_with_a_warning() {
    let mut lines: Vec<_> = RMM_LOG.split_inclusive('\n').collect();
    lines.drain(1..3);
    let run = replay_bytes(lines.concat(), &[]);
    run.exits(0).says("line 6: free of an unknown pointer");
    assert_eq!(run.json()["unknown_frees"], 2);
    assert_eq!(run.json()["peak_live_bytes"], 1000 + 4096 + 154_389_504);
}

#[test]
fn a_rounded_size_is_refused() {
    let run = replay_bytes(RMM_LOG.replace("154389504", "1.54E+08"), &[]);
    run.exits(2).says("line 11: Size `1.54E+08`").says("rounds");
    assert_eq!(run.stdout, "");
}
