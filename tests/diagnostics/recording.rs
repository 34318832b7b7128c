//! Recordings, by builder and by variable.

use std::collections::HashMap;
use std::path::Path;

use stratapool::prelude::*;

use crate::common::*;
use crate::{again, complaints};

/// The rows of a recording whose tags need no quotes.
fn rows(path: &Path) -> Vec<Vec<String>> {
    let text = std::fs::read_to_string(path).unwrap();
    let mut lines = text.lines();
    assert_eq!(lines.next(), Some("Thread,Time,Action,Pointer,Size,Stream,Residency,Tag"));
    lines.map(|line| line.split(',').map(String::from).collect()).collect()
}

fn tags(path: &Path) -> Vec<String> {
    rows(path).into_iter().map(|row| format!("{} {}", row[2], row[7])).collect()
}

/// The live peak of one residency, all of whose blocks must be freed.
fn peak(rows: &[Vec<String>], residency: &str) -> usize {
    let (mut live, mut peak) = (HashMap::new(), 0);
    for row in rows.iter().filter(|row| row[6] == residency) {
        let size: usize = row[4].parse().unwrap();
        match &*row[2] {
            "allocate" => assert_eq!(live.insert(&row[3], size), None),
            _ => assert_eq!(live.remove(&row[3]), Some(size)),
        }
        peak = peak.max(live.values().sum());
    }
    assert_eq!(live.len(), 0);
    peak
}

/// Random work on one thread and stream, and the live peaks: device, pinned and pageable.
fn work<R: Rig>(rig: &R, pool: Pool<R::Backend>) -> [usize; 3] {
    let (stream, mut random) = (rig.stream(), fastrand::Rng::with_seed(6));
    let (mut cpu, mut gpu) = (pool.cpu_worker("cpu"), pool.gpu_worker("gpu", &stream));
    let mut held = Vec::new();
    for _ in 0..300 {
        let access = [Access::gpu(&stream), Access::Transfer][random.usize(..2)];
        held.push(pool.allocate(Request::new(random.usize(..MIB), access).tag("held")).unwrap());
        if held.len() > 20 {
            held.swap_remove(random.usize(..20));
        }
        cpu.scope(|outer| {
            let kept = outer.copy_of(&[7_u8; 33]).unwrap();
            outer.scope(|inner| inner.zeros::<u64>(random.usize(..20_000)).map(drop)).unwrap();
            outer.zeros::<u8>(random.usize(..100)).unwrap();
            assert_eq!(kept, [7; 33]);
        });
        gpu.scope(|scope| scope.device().zeros::<u8>(random.usize(..MIB)).map(drop)).unwrap();
    }
    let stats = pool.stats();
    [stats.device, stats.pinned, stats.pageable].map(|usage| usage.peak_live_bytes)
}

fn a_recording_has_the_peaks_that_the_program_had<R: Rig>(rig: &R) {
    let unrecorded = work(rig, rig.pool());
    for checked in [false, true] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let recorded = work(rig, rig.build(rig.builder().trace(file.path()).checked(checked)));
        let rows = rows(file.path());
        assert_eq!(["device", "pinned", "pageable"].map(|kind| peak(&rows, kind)), recorded);
        assert_eq!(recorded, unrecorded);
    }
}

fn a_recorded_pool_knows_each_tags_peak_and_total<R: Rig>(rig: &R) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let pool = rig.build(rig.builder().trace(file.path()));
    let take = || pool.pinned().tag("frame").zeros::<u8>(1000).unwrap();
    drop((take(), take()));
    let _last = take();
    let frames = &pool.report().pinned.by_tag[0];
    let figures = (frames.live_bytes, frames.peak_live_bytes, frames.total_requested_bytes);
    assert_eq!(figures, (1000, Some(2000), Some(3000)));
}

crate::on_every_rig!(
    a_recording_has_the_peaks_that_the_program_had,
    a_recorded_pool_knows_each_tags_peak_and_total,
);

#[cfg(feature = "cli")]
#[test]
fn replay_gives_the_peaks_even_with_the_variable_still_set() {
    let (rig, file) = (Simulated::start(HeapMode::Auto), tempfile::NamedTempFile::new().unwrap());
    let peaks = work(&rig, rig.build(rig.builder().trace(file.path())));
    let before = std::fs::read(file.path()).unwrap();
    let mut replay = std::process::Command::new(env!("CARGO_BIN_EXE_stratapool"));
    replay.args(["replay", "--json"]).arg(file.path()).env("STRATAPOOL_TRACE", file.path());
    let output = replay.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap().replace(' ', "");
    for peak in peaks {
        assert!(text.contains(&format!("\"peak_live_bytes\":{peak},")), "{peak}: {text}");
    }
    assert!(std::fs::read(file.path()).unwrap() == before);
}

#[test]
fn tags_stay_text() {
    let long = &*"é".repeat(40_000).leak();
    for (tag, cell) in [
        ("plain tag", "plain tag"),
        ("=SUM(A1)", "'=SUM(A1)"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@x", "'@x"),
        ("'x", "''x"),
        ("\tx", "\"'\tx\""),
        ("\rx", "\"'\rx\""),
        (" x ", "\" x \""),
        ("=a,\"b\"\nc", "\"'=a,\"\"b\"\"\nc\""),
        (long, &long[..4096]),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let pool = Pool::builder().trace(file.path()).build(Sim::new()).unwrap();
        drop(pool.host().tag(tag).zeros::<u8>(1).unwrap());
        drop(pool);
        let text = std::fs::read_to_string(file.path()).unwrap();
        assert!(text.ends_with(&format!(",1,0x0,pageable,{cell}\n")), "{text:?}");
    }
}

#[test]
fn rows_reach_the_file_while_the_program_is_idle_and_at_a_failure() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), "an older recording\n".repeat(100)).unwrap();
    let pool = Pool::builder().trace(file.path()).pinned_limit(MIB).build(Sim::new()).unwrap();
    let _held = pool.pinned().tag("a").zeros::<u8>(1).unwrap();
    eventually("a flush", || tags(file.path()) == ["allocate a"]);
    pool.pinned().tag("b").zeros::<u8>(2 * MIB).unwrap_err();
    assert_eq!(tags(file.path()), ["allocate a", "allocate failure b"]);
}

#[test]
fn a_file_that_cannot_be_made_is_an_error_that_names_it() {
    let folder = tempfile::tempdir().unwrap();
    let built = Pool::builder().trace(folder.path().join("missing/run.csv")).build(Sim::new());
    assert!(built.unwrap_err().to_string().contains("missing/run.csv"));
}

#[test]
fn the_variable_records_every_pool_up_to_the_exit() {
    let Some(mut child) = again(&[]) else {
        drop(HostPool::new().tag("first").zeros::<u8>(1).unwrap());
        let pool = Pool::builder().build(Sim::new()).unwrap();
        let _held = pool.pinned().tag("second").zeros::<u8>(1).unwrap();
        std::process::exit(0);
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    assert_eq!(complaints(child.env("STRATAPOOL_TRACE", file.path())), "");
    assert_eq!(tags(file.path()), ["allocate first", "free first", "allocate second"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_global_pools_recording_reaches_the_file() {
    let Some(mut child) = again(&[]) else {
        let stream = Cuda::open(0).unwrap().context().default_stream();
        return drop(stream.pooled_zeros::<u8>(1000).unwrap());
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    complaints(child.env("STRATAPOOL_TRACE", file.path()));
    assert_eq!(peak(&rows(file.path()), "device"), 1000);
}

#[cfg(unix)]
#[test]
fn other_processes_and_forks_get_files_of_their_own() {
    unsafe extern "C" {
        fn fork() -> i32;
        fn wait(status: &mut i32) -> i32;
    }
    let Some(mut child) = again(&[]) else {
        let block = HostPool::new().tag("spawned").zeros::<u8>(1).unwrap();
        // SAFETY: the other threads hold no lock that the child needs.
        if unsafe { fork() } == 0 {
            drop(block);
            drop(HostPool::new().tag("forked").zeros::<u8>(1).unwrap());
            std::process::exit(0);
        }
        // SAFETY: it only writes the status.
        return assert!(unsafe { wait(&mut 0) } > 0);
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    let pool = Pool::builder().trace(&path).build(Sim::new()).unwrap();
    drop(pool.host().tag("first").zeros::<u8>(1).unwrap());
    drop(pool);
    complaints(child.env("STRATAPOOL_TRACE", &path));

    let files = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    let mut recordings: Vec<_> = files.map(|path| tags(&path).join(", ")).collect();
    recordings.sort();
    let expected = ["first", "forked", "spawned"].map(|tag| format!("allocate {tag}, free {tag}"));
    assert_eq!(recordings, expected);
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_stops_the_recording_with_one_warning() {
    // The shell caps the size of files, so that writes begin to fail in mid-run.
    let Some(mut child) = again(&["sh", "-c", "trap '' XFSZ; ulimit -f 8; exec \"$0\" \"$@\""])
    else {
        let pool = HostPool::new();
        return (0..10_000).for_each(|_| drop(pool.zeros::<u8>(1).unwrap()));
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    let said = complaints(child.env("STRATAPOOL_TRACE", file.path()));
    assert!(said.lines().count() == 1 && said.contains("has stopped"), "{said}");
    assert!(rows(file.path()).len() > 10);
}

#[test]
fn each_per_thread_stream_has_a_name_and_the_legacy_stream_has_one() {
    let (rig, folder) = (Simulated::start(HeapMode::Pages), tempfile::tempdir().unwrap());
    let path = folder.path().join("run.csv");
    let pool = rig.build(rig.builder().trace(&path));
    let take = |stream: Stream<Simulated>| drop(pool.device(&stream).zeros::<u8>(1));
    take(rig.default_stream());
    take(rig.per_thread_stream());
    std::thread::scope(|scope| _ = scope.spawn(|| take(rig.per_thread_stream())));
    drop(pool);
    let streams: Vec<_> = rows(&path).into_iter().step_by(2).map(|row| row[5].clone()).collect();
    assert!(streams[0] == "0x0" && streams[1] != streams[2], "{streams:?}");
}
