use std::io::{self, Read, Write};

use flate2::{Compression, write::GzEncoder};
use proptest::prelude::*;

use super::format::{MAX_LINE_BYTES, MAX_STREAMS, MAX_TITLE_LINES};
use super::{Error, Event, Summary, read};

const RMM: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const SHORT: &str = "Action,Pointer,Size,Stream\n";
const RECORDING: &str = "\
Thread,Time,Action,Pointer,Size,Stream,Residency,Tag
1,00:00:00.000001,allocate,0x7f00a0,1000,0x55a0,device,weights
1,00:00:00.000002,allocate,0x7f00b0,2000,0x55b0,pinned,\"two\nlines, \"\"quoted\"\"\"
2,00:00:00.000003,free,0x7f00a0,1000,0x55b0,device,weights
2,00:00:00.000004,allocate,0x7f00a0,3000,0x55a0,pageable,weights
";

/// Events as `+size residency@stream tag` and `-size@stream`.
fn try_events(input: impl Read) -> Result<(Vec<String>, Summary), Error> {
    let mut events = Vec::new();
    let summary = read(input, |event| {
        events.push(match event {
            Event::Allocate { allocation: a, tag } => {
                let tag = if tag.is_empty() { "" } else { &format!(" {tag}") };
                format!("+{} {}@{}{tag}", a.size, a.residency.name(), a.stream)
            }
            Event::Free { allocation, stream } => format!("-{}@{stream}", allocation.size),
        });
        Ok::<_, Error>(())
    })?;
    Ok((events, summary))
}

#[track_caller]
fn events(text: impl AsRef<[u8]>) -> (Vec<String>, Summary) {
    try_events(text.as_ref()).unwrap()
}

#[track_caller]
fn assert_refused(input: impl Read, expected: &str) {
    let message = try_events(input).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

fn gzip(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_recording_gives_its_events() {
    let (events, summary) = events(RECORDING);
    let expected = [
        "+1000 device@0 weights",
        "+2000 pinned@1 two\nlines, \"quoted\"",
        "-1000@1",
        "+3000 pageable@0 weights",
    ];
    assert_eq!(events, expected);
    assert_eq!((summary.events, summary.streams), (4, 2));
    assert!(summary.warnings().is_empty());
}

#[test]
fn tags_lose_only_their_guard_and_their_padding() {
    for (cell, tag) in [
        ("'=1+1", "=1+1"),
        ("'+a", "+a"),
        ("'-a", "-a"),
        ("'@a", "@a"),
        ("''a", "'a"),
        ("'\ta", "\ta"),
        ("\"'\ra\r\nb\"", "\ra\r\nb"),
        ("'tis", "'tis"),
        ("=1+1", "=1+1"),
        ("  a b  ", "a b"),
        ("  \" a, b \"  ", " a, b "),
        ("5\" disk", "5\" disk"),
        ("größe", "größe"),
    ] {
        let (events, _) = events(format!("Action,Tag,Pointer,Size\nallocate,{cell},1,8\n"));
        assert_eq!(events, [format!("+8 device@0 {tag}")]);
    }
    let (events, _) = events(b"Action,Pointer,Size,Tag\nallocate,1,8,gr\xf6\xdfe\n");
    assert_eq!(events, ["+8 device@0 gr\u{fffd}\u{fffd}e"]);
}

#[test]
fn sizes_are_taken_only_when_exact() {
    let trace = |size: &str| format!("{SHORT}allocate,1,\"{size}\",0\n");
    for (cell, size) in [
        ("18446744073709551615", u64::MAX),
        ("0012", 12),
        ("12.0", 12),
        ("12,00", 12),
        ("4096.000", 4096),
        ("1.54389504E+08", 154_389_504),
        ("3.072000e3", 3072),
    ] {
        assert_eq!(events(trace(cell)).0, [format!("+{size} device@0")]);
    }
    for (cell, cause) in [
        ("1.54E+08", "is in scientific notation"),
        ("1,54E+08", "is in scientific notation"),
        ("1e6", "is in scientific notation"),
        ("4.000", "has a thousands separator"),
        ("3,072", "has a thousands separator"),
        ("154,389,504", "has a thousands separator"),
        ("3 072", "has a thousands separator"),
        ("1.5", "is not a whole number"),
        ("-8", "is not a whole number"),
        ("0x100", "is not a whole number"),
        ("4 KiB", "is not a whole number"),
        ("18446744073709551616", "does not fit"),
    ] {
        let expected = format!("line 2: Size `{cell}` {cause}");
        assert_refused(trace(cell).as_bytes(), &expected);
    }
}

#[test]
fn a_bad_row_is_named_with_its_cause() {
    for (row, cause) in [
        ("1,t,realloc,1,8,0", "Action `realloc` is not"),
        ("1,t,\x1b[2J,1,8,0", "Action `\\u{1b}[2J` is not"),
        ("1,t,free,0xg,8,0", "Pointer `0xg` is not hexadecimal"),
        ("1,t,free,7.00E+14,8,0", "Pointer `7.00E+14` is in scien"),
        ("1,t,free,1,8,main", "Stream `main` is not hexadecimal"),
        ("1,t,free,1,,0", "Size is empty"),
        ("1,t,free,1,8,", "Stream is empty"),
        ("1,t,free,1,8", "the row ends before its Stream cell"),
        ("1;t;free;1;8;0", "`1;t;free;1;8;0` is not a row"),
        ("1,t,free,1,3,072,0", "7 cells under a header of 6"),
    ] {
        for end in ["\n", "\r\n", "\r"] {
            let text = format!("title\n{RMM}\n{row}\n").replace('\n', end);
            assert_refused(text.as_bytes(), &format!("line 4: {cause}"));
        }
    }
    let text = RECORDING.replace("pageable", "managed");
    assert_refused(text.as_bytes(), "line 6: Residency `managed` is not");
}

#[test]
fn a_bad_file_is_named_with_its_cause() {
    let mut damaged = gzip(RECORDING);
    let checksum = damaged.len() - 8;
    damaged[checksum] ^= 1;
    for (bytes, cause) in [
        (&b""[..], "the file is empty"),
        (b"1,t,allocate,1,8,0\n", "no header"),
        (b"Action,Pointer,Size (MB)\n", "line 1: the header has no Size"),
        (b"Action,Pointer,Size,size\n", "line 1: the header has two Size"),
        (b"PK\x03\x04", "workbook"),
        (&damaged, "the gzip data is damaged"),
    ] {
        assert_refused(bytes, cause);
    }
}

#[test]
fn a_stray_quote_does_not_hide_rows() {
    for last in ["free,1,8,0,b\n", "free,1,8,0,b\"\n"] {
        let text = format!("Action,Pointer,Size,Stream,Tag\nallocate,1,8,0,\"a\n{last}");
        assert_refused(text.as_bytes(), "line 2: a quote is not closed");
    }
}

#[test]
fn endless_input_is_refused_at_a_limit() {
    assert_refused(io::repeat(0), "line 1: longer than the limit");
    let line = RMM.as_bytes().chain(io::repeat(b'7'));
    assert_refused(line, "line 2: longer than the limit");
    let quote = RMM.as_bytes().chain(&b"\""[..]).chain(io::repeat(b'\n'));
    assert_refused(quote, "line 2: a quoted cell is not closed");
}

#[test]
fn limits_are_exact() {
    let row = "allocate,1,8,0";
    let padded = |length| format!("{SHORT}{row}{}\r\n", " ".repeat(length - row.len()));
    assert_eq!(events(padded(MAX_LINE_BYTES)).1.events, 1);
    assert_refused(padded(MAX_LINE_BYTES + 1).as_bytes(), "line 2: longer");

    let streams = |count| {
        let rows = (0..count).map(|stream| format!("free,0,0,{stream:x}\n"));
        SHORT.to_owned() + &rows.collect::<String>()
    };
    assert_eq!(events(streams(MAX_STREAMS)).1.streams, MAX_STREAMS);
    let expected = format!("line {}: more than the limit", MAX_STREAMS + 2);
    assert_refused(streams(MAX_STREAMS + 1).as_bytes(), &expected);

    let titles = |count| "title\n\n".repeat(count) + RECORDING;
    assert_eq!(events(titles(MAX_TITLE_LINES)).1.events, 4);
    assert_refused(titles(MAX_TITLE_LINES + 1).as_bytes(), "no header");
}

#[test]
fn rows_that_do_not_pair_are_counted() {
    let (events, summary) = events(format!(
        "{SHORT}free,a,1,0\nallocate,a,2,0\nallocate,a,3,1\nfree,a,4,0\nfree,a,3,0\n\
         allocate failure,(nil),5,0\nallocate,0,6,0\nfree,(nil),0,0\n{SHORT}"
    ));
    assert_eq!(events, ["+2 device@0", "-2@0", "+3 device@1", "-3@0"]);
    let tallies = [
        summary.unknown_frees,
        summary.duplicate_pointers,
        summary.mismatched_frees,
        summary.recorded_failures,
        summary.repeated_headers,
    ];
    let expected = [(2, 2), (1, 4), (1, 5), (2, 7), (1, 10)];
    assert_eq!(tallies.map(|t| (t.count, t.first_line)), expected);
    assert_eq!(summary.warnings().len(), 5);
}

#[test]
fn an_empty_block_does_not_disturb_a_block_at_its_address() {
    let (events, summary) = events(format!("{SHORT}allocate,a,8,0\nallocate,a,0,0\nfree,a,0,0\n"));
    assert_eq!(events, ["+8 device@0", "+0 device@0", "-0@0"]);
    assert!(summary.warnings().is_empty());
}

#[test]
fn each_residency_has_its_own_addresses() {
    let (events, summary) = events(
        "Action,Pointer,Size,Stream,Residency\nallocate,a,1,0,\nallocate,a,2,,Pinned\n\
         free,a,1,0,device\nfree,a,2,0\n",
    );
    assert_eq!(events, ["+1 device@0", "+2 pinned@0", "-1@0", "-2@0"]);
    assert!(summary.warnings().is_empty());
}

#[test]
fn a_recording_cut_anywhere_reads_up_to_its_last_whole_line() {
    let (all, _) = events(RECORDING);
    let row_ends: Vec<_> = (RECORDING.match_indices('\n').map(|(at, _)| at))
        .filter(|&at| !RECORDING[..at].ends_with("two"))
        .collect();
    for cut in row_ends[1] + 1..RECORDING.len() {
        let (events, summary) = events(&RECORDING[..cut]);
        let whole = row_ends[1..].iter().filter(|&&end| end <= cut).count();
        // A cut between the two quotes of `""` leaves what looks like a closing quote.
        let (kept, lost) = RECORDING.split_at(cut);
        if lost.starts_with('"') && kept.contains('"') && kept.matches('"').count() % 2 == 0 {
            assert_eq!(events.len(), whole + 1);
            continue;
        }
        let between_rows = row_ends.contains(&cut) || row_ends.contains(&(cut - 1));
        assert_eq!(events, all[..whole], "cut at {cut}");
        assert_eq!(summary.cut_at.is_none(), between_rows, "cut at {cut}");
    }
}

#[test]
fn gzip_cut_anywhere_gives_what_it_holds_and_a_warning() {
    let rows = (1..200).map(|n| format!("allocate,{:x},{},0x0\n", n * 7919, n * 104_729));
    let text = SHORT.to_owned() + &rows.collect::<String>();
    let (all, _) = events(&text);
    let packed = gzip(text);
    let mut before = 0;
    for cut in 100..packed.len() {
        let (events, summary) = events(&packed[..cut]);
        assert!(events.len() >= before, "cut at {cut}");
        assert_eq!(events, all[..events.len()]);
        assert_eq!(summary.cut_at, Some(events.len() as u64 + 2));
        before = events.len();
    }
    assert_eq!(before, all.len());
}

#[test]
fn a_tail_of_zeros_is_a_cut() {
    for zeros in [1, 3 * MAX_LINE_BYTES] {
        for rest in ["", "2,00:00:00.000005,free,0x7f00a0,3000,0x55a0,pageable,w"] {
            let (_, summary) = events(format!("{RECORDING}{rest}{}", "\0".repeat(zeros)));
            assert_eq!((summary.events, summary.cut_at), (4, Some(7)));
        }
    }
}

#[test]
fn a_last_line_without_its_end_is_judged_by_its_last_cell() {
    let (whole, doubtful, cut) = ((2, None, None), (2, Some(3), None), (1, None, Some(3)));
    let stream = "Action,Pointer,Size,Stream\nallocate,ab,80,0x55a0\n";
    let size = "Action,Pointer,Stream,Size\nallocate,ab,0,80\n";
    let pointer = "Action,Size,Stream,Pointer\nallocate,80,0,ab\n";
    let residency = "Action,Pointer,Size,Residency\nallocate,ab,80,device\n";
    let unread = "Action,Pointer,Size,Thread\nallocate,ab,80,17\n";
    for (start, last, expected) in [
        (stream, "allocate,cd,8,0x55a0", whole),
        (stream, "allocate,cd,8,0x66b0", doubtful),
        (stream, "allocate,cd,8,0x55", cut),
        (stream, "allocate,cd,8,0x", cut),
        (stream, "allocate,cd,8", cut),
        (size, "free,ab,0,80", whole),
        (size, "free,ab,0,8", cut),
        (size, "allocate,cd,0,80", cut),
        (size, "allocate,cd,0,\"80\"", whole),
        (pointer, "free,80,0,ab", whole),
        (pointer, "free,80,0,a", cut),
        (pointer, "allocate,8,0,cd", doubtful),
        (residency, "allocate,cd,8,pinned", whole),
        (residency, "allocate,cd,8,pin", cut),
        (residency, "allocate,cd,8,", cut),
        (unread, "allocate,cd,8,1", whole),
    ] {
        let (_, s) = events(format!("{start}{last}"));
        assert_eq!((s.events, s.doubtful_line, s.cut_at), expected, "{last}");
    }
    for text in
        [format!("{stream}allocate,cd,1.54E+08,0x55a0"), format!("{size}allocate,cd,0,1.54E+08")]
    {
        assert_refused(text.as_bytes(), "line 3: Size `1.54E+08`");
    }
}

#[test]
fn input_may_arrive_a_byte_at_a_time() {
    struct Trickle<'a>(&'a [u8]);
    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.by_ref().take(1).read(buffer)
        }
    }
    let text = format!("\u{feff}{RECORDING}2,t,free,1,1,0\n").replace('\n', "\r\n");
    for bytes in [gzip(&text), text.clone().into()] {
        assert_eq!(try_events(Trickle(&bytes)).unwrap(), events(&text));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    /// Whatever is made of a damaged file, the events keep the promises of `Event` and `slot`.
    #[test]
    fn damage_never_breaks_the_pairing(
        edits in prop::collection::vec(
            (any::<prop::sample::Index>(), prop::sample::select(&b"\",\r\n \t\0\xef0a"[..])),
            0..6,
        ),
    ) {
        let mut bytes = RECORDING.repeat(3).into_bytes();
        for (at, byte) in edits {
            *at.get_mut(&mut bytes) = byte;
        }
        let (mut live, mut most) = (std::collections::HashMap::new(), 0);
        let _refused_or_read = read(&bytes[..], |event| {
            match event {
                Event::Allocate { allocation, .. } => {
                    assert!(allocation.slot <= most);
                    assert_eq!(live.insert(allocation.slot, allocation), None);
                    most = most.max(live.len());
                }
                Event::Free { allocation, .. } => {
                    assert_eq!(live.remove(&allocation.slot), Some(allocation));
                }
            }
            Ok::<_, Error>(())
        });
    }
}
