//! Reports, leaks, and the holders that an out-of-memory error names.

use std::sync::mpsc;
use std::time::Duration;

use stratapool::prelude::*;
use stratapool::{Call, Share};

use crate::common::*;

pub fn live(shares: &[Share]) -> Vec<(&str, usize, usize)> {
    shares.iter().map(|share| (&*share.name, share.live_blocks, share.live_bytes)).collect()
}

fn memory_is_listed_by_stream_worker_and_tag<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    for _ in 0..10 {
        drop(pool.device(&a).zeros::<u8>(4 * MIB).unwrap());
    }
    let weights = pool.device(&a).tag("weights").zeros::<u8>(3 * MIB).unwrap();
    let _more = pool.device(&b).tag("weights").zeros::<u8>(1000).unwrap();
    let _plain = pool.device(&b).zeros::<u8>(7).unwrap();
    let report = pool.gpu_worker("gpu-0", &b).scope(|gpu| {
        gpu.device().tag("tmp").zeros::<u8>(5000).unwrap();
        pool.cpu_worker("cpu-0").scope(|cpu| {
            cpu.zeros::<u8>(300).unwrap();
            pool.report()
        })
    });

    let device = &report.device;
    let tags = [("weights", 2, 3 * MIB + 1000), ("tmp", 1, 5000), ("(untagged)", 1, 7)];
    assert_eq!(live(&device.by_tag), tags);
    assert_eq!(live(&device.by_worker), [("gpu-0", 1, 5000)]);
    let streams: Vec<_> =
        device.by_stream.iter().map(|s| (s.live_bytes, s.total_requested_bytes)).collect();
    assert_eq!(streams, [(3 * MIB, Some(43 << 20)), (6007, Some(6007))]);
    assert_eq!(device.largest[0], weights.allocation());
    assert!((4 * MIB..=8 * MIB).contains(&device.usage.peak_live_bytes));
    assert_eq!(live(&report.pageable.by_worker), [("cpu-0", 1, 300)]);
    assert_eq!(live(&report.pageable.by_tag), [("(CPU scratch)", 1, 300)]);
    assert_eq!(report.calls.count(Call::Fill), 14);
    assert_eq!(report.leaks, []);

    let text = report.to_string();
    println!("{text}");
    for word in ["ever requested", "device 0 by stream", "weights", "gpu-0", "cpu-0", "Fill"] {
        assert!(text.contains(word), "{word}");
    }
}

fn memory_that_waits_for_another_stream_is_pending<R: Rig>(rig: &R) {
    let (pool, home, abroad) = (rig.pool(), rig.stream(), rig.stream());
    let block = pool.allocate(Request::new(MIB, Access::gpu(&home))).unwrap();
    let _hold = rig.hold(&abroad);
    block.record_stream(&abroad).unwrap();
    drop(block);
    assert_eq!(pool.report().device.by_stream[0].pending_bytes, Some(MIB));
}

fn pinned_memory_that_no_transfer_used_is_pointed_out<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let mut device = pool.device(&stream).zeros::<u8>(4096).unwrap();
    let sent = pool.pinned().tag("sent").zeros::<u8>(4096).unwrap();
    device.upload(&sent, &stream).unwrap();
    device.upload(&sent, &stream).unwrap();
    assert!(!pool.report().to_string().contains("no transfer"));

    drop(pool.pinned().zeros::<u8>(100).unwrap());
    let mut idle = pool.pinned().tag("idle").zeros::<u8>(2000).unwrap();
    idle.write().unwrap().fill(1);
    let report = pool.report();
    assert_eq!(live(&report.never_transferred), [("idle", 1, 2000)]);
    assert_eq!(report.never_transferred_total_bytes, 2100);
    assert!(report.to_string().contains("no transfer has used 2.1 KiB"));
}

fn running_out_names_the_biggest_holders<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.build(rig.builder().device_limit(16 * MIB)), rig.stream());
    let take = |tag, size| pool.device(&stream).tag(tag).zeros::<u8>(size);
    let _held = [("cache", 4 * MIB), ("weights", 6 * MIB), ("cache", 4 * MIB)]
        .map(|(tag, size)| take(tag, size).unwrap());
    let Err(Error::OutOfMemory(figures)) = take("more", 4 * MIB) else { panic!("it fitted") };
    let bytes: Vec<_> = figures.holders.iter().map(|holder| holder.live_bytes).collect();
    assert_eq!(bytes, [8 * MIB, 6 * MIB]);
    let text = figures.to_string();
    assert!(text.contains("biggest holders: cache on stream 0x"), "{text}");
    assert!(text.contains("(8.0 MiB in 2 blocks), weights"), "{text}");
}

fn waits_at_a_limit_show_while_they_last<R: Rig>(rig: &R) {
    let builder = rig.builder().pinned_limit(2 * MIB).wait_at_limit(Duration::from_secs(60));
    let pool = rig.build(builder);
    let all = pool.pinned().zeros::<u8>(2 * MIB).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| pool.pinned().zeros::<u8>(MIB).map(drop).unwrap());
        eventually("a wait", || pool.report().pinned.limit_wait_seconds > 0.002);
        drop(all);
    });
    let report = pool.report();
    assert_eq!((report.pinned.limit_waits, report.device.limit_waits), (1, 0));
    assert!(report.to_string().contains("pinned: 1 request waited for room"));
}

fn the_last_report_lists_the_leaks<R: Rig>(rig: &R) {
    let (send, reports) = mpsc::channel();
    let pool = rig.build(rig.builder().on_end(move |last| send.send(last.clone()).unwrap()));
    drop(pool.pinned().zeros::<u8>(10).unwrap());
    let kept = pool.device(&rig.stream()).tag("forgotten").zeros::<u8>(1000).unwrap();
    drop(pool.clone());
    assert!(reports.try_recv().is_err());
    drop(pool);
    let last = reports.try_recv().unwrap();
    assert_eq!(last.leaks, [kept.allocation()]);
    assert!(last.to_string().contains("leaked"));
}

fn each_heap_says_its_mode_and_why<R: Rig>(rig: &R) {
    for heap in rig.pool().heaps().unwrap() {
        assert_eq!(heap.mode, rig.mode());
        assert!(heap.reason.ends_with("were asked for"), "{heap}");
    }
    let heaps = rig.build(Pool::builder().pinned_limit(MIB)).heaps().unwrap();
    let [device, pinned] = &heaps[..] else { panic!("{heaps:?}") };
    assert_eq!(
        (device.residency, device.mode),
        (Residency::Device { ordinal: 0 }, HeapMode::Pages)
    );
    assert_eq!(pinned.to_string(), "pinned: segments (the limit is less than one page)");
}

crate::on_every_rig!(
    memory_is_listed_by_stream_worker_and_tag,
    memory_that_waits_for_another_stream_is_pending,
    pinned_memory_that_no_transfer_used_is_pointed_out,
    running_out_names_the_biggest_holders,
    waits_at_a_limit_show_while_they_last,
    the_last_report_lists_the_leaks,
    each_heap_says_its_mode_and_why,
);

#[test]
fn odd_and_many_tags_keep_the_text_short_and_plain() {
    let pool = HostPool::new();
    let tags = (0..100).map(|n| &*format!("\x1b[2J\n{n}").leak());
    let _held: Vec<_> = tags.map(|tag| pool.tag(tag).zeros::<u8>(1).unwrap()).collect();
    let report = pool.report();
    let text = report.to_string();
    assert_eq!(report.by_tag.len(), 100);
    assert!(text.lines().count() < 40 && text.contains("and 88 more") && !text.contains('\x1b'));
}

#[cfg(feature = "serde")]
#[test]
fn a_report_is_data_too() {
    let sim = Sim::new();
    let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim).unwrap());
    let _held = pool.device(&stream).tag("=1+1").zeros::<u8>(1000).unwrap();
    let json = serde_json::to_value(pool.report()).unwrap();
    assert_eq!(json["device"]["by_tag"][0]["name"], "=1+1");
    assert_eq!(json["device"]["usage"]["live_bytes"], 1000);
    let calls = json["calls"].as_array().unwrap();
    assert!(calls.iter().any(|row| row["call"] == "fill" && row["count"] == 1));
}
