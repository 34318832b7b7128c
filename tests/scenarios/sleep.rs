//! Partitions that give their memory back, and get it again at the same addresses.

use std::time::Duration;

use stratapool::prelude::*;
use stratapool::{Call, SimFault};

use crate::common::*;
use crate::on_every_rig;

on_every_rig!(pages only:
    all_its_memory_goes_back_and_its_graphs_run_afterwards,
    its_buffers_say_that_they_sleep_and_refuse_work,
    a_wake_that_does_not_fit_loses_nothing,
    a_copy_that_does_not_fit_leaves_it_awake,
    discarded_buffers_wake_as_zeros,
    what_is_freed_meanwhile_needs_no_room_to_wake,
    copies_that_race_with_it_are_whole_or_refused,
    segments_cannot_sleep,
);

const WORDS: usize = MIB;

fn stamped_in<R: Rig>(
    rig: &R,
    part: &stratapool::Partition<R::Backend>,
    stream: &Stream<R>,
    words: usize,
) -> DeviceBuffer<u32, R::Backend> {
    let buffer = part.device(stream).tag("weights").zeros(words).unwrap();
    rig.stamp(stream, buffer.address(), words, 1);
    buffer
}

fn all_its_memory_goes_back_and_its_graphs_run_afterwards<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let part = pool.partition("model");
    let (weights, result) =
        (stamped_in(rig, &part, &a, 10 * WORDS), stamped_in(rig, &part, &a, KIB));
    let mut cache = part.device(&a).growable::<u32>(WORDS).unwrap();
    cache.resize(2).unwrap();
    cache.copy_from_slice(&[8, 9], &a).unwrap();
    rig.begin_capture(&a);
    let scratch = part.device(&a).zeros::<u32>(4 * WORDS).unwrap();
    rig.blend(&a, scratch.address(), weights.address(), KIB, 1);
    rig.blend(&a, result.address(), scratch.address(), KIB, 1);
    drop(scratch);
    let graph = rig.end_capture(&a);
    rig.replay(&graph);

    let (free, held) = (rig.free_on_device(), part.usage().reserved_bytes);
    part.sleep().unwrap();
    part.sleep().unwrap();
    assert!(rig.free_on_device() + R::DRIVERS_OWN >= free + held);
    assert_eq!((pool.stats().device.reserved_bytes, part.usage().live_bytes), (0, 0));
    assert_eq!(pool.stats().pinned.live_bytes, held);
    rig.audit(&pool);
    stratapool::__validate(&pool);

    part.wake().unwrap();
    part.wake().unwrap();
    rig.replay(&graph);
    assert_eq!(result.to_vec().unwrap(), Vec::from_iter((1..=KIB as u32).map(|it| 3 * it)));
    assert!(weights.to_vec().unwrap() == stamped(10 * WORDS, 1));
    cache.resize(3).unwrap();
    assert_eq!((cache.to_vec().unwrap(), pool.stats().pinned.live_bytes), (vec![8, 9, 0], 0));
    rig.audit(&pool);
}

fn its_buffers_say_that_they_sleep_and_refuse_work<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let part = pool.partition("model");
    let (mut weights, mut awake) =
        (stamped_in(rig, &part, &a, 4), pool.device(&a).zeros(4).unwrap());
    let mut cache = part.device(&a).growable::<u32>(4).unwrap();
    drop(stamped_in(rig, &part, &a, 4));
    part.sleep().unwrap();

    let asleep = Residency::Asleep { ordinal: 0 };
    assert_eq!(
        [weights.residency(), pool.locate(weights.address()).unwrap().residency],
        [asleep; 2]
    );
    let report = pool.report();
    assert_eq!((report.asleep[0].live_bytes, report.device.usage.live_bytes), (16, 16));
    assert!(report.device.by_tag.iter().all(|it| it.name != "weights"), "{report}");
    assert!(report.to_string().contains("copy of model"), "{report}");
    let refusals = [
        weights.fill_zeros(&a),
        awake.copy_from(&weights, &a),
        weights.on(&a).address().map(drop),
        cache.resize(1),
        part.device(&a).zeros::<u32>(4).map(drop),
        (part.enter(&a), pool.device(&a).zeros::<u32>(4).map(drop)).1,
    ];
    assert_eq!(refusals, [const { Err(Error::Asleep) }; 6]);
    assert_eq!(awake.to_vec().unwrap(), [0; 4]);

    part.wake().unwrap();
    assert_eq!((weights.residency(), weights.to_vec()), (awake.residency(), Ok(stamped(4, 1))));
}

fn a_wake_that_does_not_fit_loses_nothing<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(rig.builder().device_limit(64 * MIB)), rig.stream());
    let part = pool.partition("model");
    let weights = stamped_in(rig, &part, &a, 10 * WORDS);
    part.sleep().unwrap();
    let other = pool.device(&a).zeros::<u8>(26 * MIB).unwrap();

    let Err(Error::OutOfMemory(figures)) = part.wake() else { panic!() };
    assert_eq!((figures.requested_bytes, figures.at_limit), (40 * MIB, true));
    assert!(figures.to_string().ends_with("free some blocks, or raise the limit"), "{figures}");
    assert_eq!(pool.stats().device.reserved_bytes, 26 * MIB);
    drop(other);
    part.wake().unwrap();
    assert!(weights.to_vec().unwrap() == stamped(10 * WORDS, 1));
    assert_eq!(pool.stats().device.peak_live_bytes, 40 * MIB);
}

fn a_copy_that_does_not_fit_leaves_it_awake<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(rig.builder().pinned_limit(8 * MIB)), rig.stream());
    let part = pool.partition("model");
    let weights = stamped_in(rig, &part, &a, 4 * WORDS);
    let Err(Error::OutOfMemory(figures)) = part.sleep() else { panic!() };
    assert_eq!((figures.residency, figures.requested_bytes), (Residency::Pinned, 16 * MIB));
    assert_eq!(weights.slice(..2).to_vec().unwrap(), [1, 2]);
    assert_eq!((part.usage().live_bytes, pool.stats().pinned.live_bytes), (16 * MIB, 0));
    rig.audit(&pool);
}

fn discarded_buffers_wake_as_zeros<R: Rig>(rig: &R) {
    for (is_checked, sleeps_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let (pool, a) = (rig.build(rig.builder().checked(is_checked)), rig.stream());
        let part = pool.partition("cache");
        let cache = stamped_in(rig, &part, &a, WORDS + 1);
        drop(stamped_in(rig, &part, &a, 100));
        sleeps_first.then(|| part.sleep().unwrap());
        // SAFETY: zero is a valid `u32`.
        unsafe { part.discard() }.unwrap();
        assert_eq!(pool.stats().pinned.live_bytes > 0, is_checked);
        is_checked.then(|| pool.check().unwrap());
        part.wake().unwrap();
        assert!(cache.to_vec().unwrap() == vec![0; WORDS + 1]);
        is_checked.then(|| pool.check().unwrap());
    }
}

fn what_is_freed_meanwhile_needs_no_room_to_wake<R: Rig>(rig: &R) {
    let (pool, a) = (rig.build(rig.builder().device_limit(64 * MIB)), rig.stream());
    let part = pool.partition("model");
    let [kept, first, second] = [(); 3].map(|()| stamped_in(rig, &part, &a, 4 * WORDS));
    part.sleep().unwrap();
    drop(first);
    pool.trim().unwrap();
    assert_eq!(pool.stats().pinned.reserved_bytes, 32 * MIB);
    drop(second);
    let _other = pool.device(&a).zeros::<u8>(48 * MIB).unwrap();
    part.wake().unwrap();
    assert_eq!(kept.slice(..2).to_vec().unwrap(), [1, 2]);

    part.sleep().unwrap();
    drop((kept, _other, part, pool));
    let is_empty = |residency| rig.held(residency).is_none_or(|held| held == 0);
    eventually("all goes back", || is_empty(Residency::Pinned));
}

fn copies_that_race_with_it_are_whole_or_refused<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let part = pool.partition("model");
    let mut counter = part.device(&a).zeros::<u32>(1).unwrap();
    std::thread::scope(|scope| {
        let sleeper =
            scope.spawn(|| (0..30).try_for_each(|_| part.sleep().and_then(|()| part.wake())));
        let mut written = 0;
        while !sleeper.is_finished() {
            let outcome = counter.to_vec().and_then(|seen| {
                assert_eq!(seen, [written]);
                counter.copy_from_slice(&[written + 1], &a)
            });
            written += u32::from(outcome.is_ok());
            assert!(matches!(
                outcome.and(part.device(&a).zeros::<u8>(MIB)),
                Ok(_) | Err(Error::Asleep)
            ));
        }
        sleeper.join().unwrap().unwrap();
    });
    stratapool::__validate(&pool);
}

fn segments_cannot_sleep<R: Rig>(rig: &R) {
    let part = rig.build(rig.builder().heap_mode(HeapMode::Segments)).partition("model");
    assert!(part.sleep().unwrap_err().to_string().contains("segments"));
}

#[test]
fn a_sleep_that_the_driver_cut_short_can_be_finished() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (rig.pool(), rig.stream());
    let part = pool.partition("model");
    let weights = stamped_in(&rig, &part, &a, 8 * WORDS);
    rig.sim.intercept(|call| if call == Call::Copy { Err(SimFault::OutOfMemory) } else { Ok(()) });
    assert!(part.sleep().is_err());
    rig.sim.intercept(|_| Ok(()));
    assert_eq!((part.sleep(), pool.stats().device.reserved_bytes), (Ok(()), 0));
    part.wake().unwrap();
    assert_eq!(weights.slice(..2).to_vec().unwrap(), [1, 2]);
}

#[test]
fn a_request_that_waits_at_the_limit_does_not_keep_it_awake() {
    let rig = Simulated::start(HeapMode::Pages);
    let pool =
        rig.build(rig.builder().device_limit(4 * MIB).wait_at_limit(Duration::from_secs(600)));
    let (part, a) = (pool.partition("model"), rig.stream());
    let _weights = stamped_in(&rig, &part, &a, WORDS);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| part.device(&a).zeros::<u8>(MIB).map(drop));
        eventually("the wait", || pool.report().device.limit_waits == 1);
        part.sleep().unwrap();
        assert_eq!(waiter.join().unwrap(), Err(Error::Asleep));
    });
}

#[test]
fn nor_does_one_that_waits_behind_another() {
    let rig = Simulated::start(HeapMode::Pages);
    let pool =
        rig.build(rig.builder().device_limit(4 * MIB).wait_at_limit(Duration::from_secs(20)));
    let (part, a, b) = (pool.partition("model"), rig.stream(), rig.stream());
    let _weights = stamped_in(&rig, &part, &a, WORDS);
    std::thread::scope(|scope| {
        let first = scope.spawn(|| pool.device(&b).zeros::<u8>(MIB).map(drop));
        eventually("the first wait", || pool.report().device.limit_waits == 1);
        let second = scope.spawn(|| part.device(&a).zeros::<u8>(MIB).map(drop));
        eventually("the second wait", || pool.report().device.limit_waits == 2);
        part.sleep().unwrap();
        assert_eq!([first, second].map(|it| it.join().unwrap()), [Ok(()), Err(Error::Asleep)]);
    });
}

#[test]
fn the_copy_of_a_freed_buffer_goes_back_by_itself() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) =
        (rig.build(rig.builder().release_after(Duration::from_millis(5))), rig.stream());
    let part = pool.partition("model");
    let weights = stamped_in(&rig, &part, &a, 4 * WORDS);
    part.sleep().unwrap();
    drop(weights);
    eventually("its return", || {
        rig.sim.synchronize().is_ok() && pool.stats().pinned.reserved_bytes == 0
    });
}

#[test]
fn a_recording_follows_a_buffer_that_grows_sleeps_and_overflows() {
    let (sim, folder) = (Sim::new(), tempfile::tempdir().unwrap());
    let (a, file) = (sim.new_stream(), folder.path().join("trace.csv"));
    let pool = Pool::builder()
        .trace(&file)
        .device_limit(2 * MIB)
        .overflow_limit(2 * MIB)
        .build(sim)
        .unwrap();
    let part = pool.partition("model");
    let mut cache = part.device(&a).growable::<u8>(100).unwrap();
    cache.resize(10).and(cache.resize(20)).unwrap();
    drop(pool.device(&a).zeros::<u8>(5).unwrap());
    part.sleep().and(part.wake()).unwrap();
    drop((cache, part, pool));

    let text = std::fs::read_to_string(file).unwrap();
    let rows = text.lines().skip(1).map(|line| line.split(',').collect::<Vec<_>>());
    let rows = rows.filter(|row| row[6] != "pinned").map(|row| [row[2], row[4], row[6]].join(" "));
    let expected = "allocate 10 device, free 10 device, allocate 20 device, allocate 5 overflow, \
        free 5 overflow, free 20 device, allocate 20 asleep, free 20 asleep, allocate 20 device, free 20 device";
    assert_eq!(rows.collect::<Vec<_>>().join(", "), expected);
}
