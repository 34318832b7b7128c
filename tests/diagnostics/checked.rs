//! Checked mode finds stray writes, finds nothing else, and keeps the pool's promises.

use stratapool::prelude::*;
use stratapool::{Call, Damage};

use crate::common::*;
use crate::{again, complaints};

fn checked<R: Rig>(rig: &R) -> Pool<R::Backend> {
    rig.build(rig.builder().checked(true))
}

fn summary(damage: &[Damage]) -> Vec<(&'static str, isize, usize)> {
    damage.iter().map(|d| (d.allocation.tag.unwrap_or(""), d.offset, d.bytes)).collect()
}

/// The tag, the offset and the number of bytes of each new finding.
fn found<B: Backend>(pool: &Pool<B>) -> Vec<(&'static str, isize, usize)> {
    match pool.check() {
        Ok(()) => Vec::new(),
        Err(Error::Damaged(damage)) => summary(&damage),
        Err(error) => panic!("{error}"),
    }
}

/// Changes the first byte of a word, and leaves the other three as a guard has them.
pub fn write_one_byte<R: Rig>(rig: &R, stream: &Stream<R>, address: u64) {
    rig.stamp(stream, address, 1, 0xFBFB_FB01);
}

fn one_byte_past_the_end_is_found_live_or_freed<R: Rig>(rig: &R) {
    let (pool, stream) = (checked(rig), rig.stream());
    let scores = pool.device(&stream).tag("scores").zeros::<u8>(1000).unwrap();
    rig.stamp(&stream, scores.address(), 250, 1);
    assert_eq!(found(&pool), []);

    write_one_byte(rig, &stream, scores.address() + 1000);
    let Err(Error::Damaged(damage)) = pool.check() else { panic!("it was missed") };
    assert_eq!((damage.len(), &damage[0].allocation), (1, &scores.allocation()));
    assert_eq!(pool.locate(scores.address() + 1000), Some(scores.allocation()));
    let said =
        "write past the end: 1 B changed, the first at offset 1000 of the 1000 B block \"scores\"";
    assert!(damage[0].to_string().starts_with(said), "{}", damage[0]);
    assert_eq!(found(&pool), []);

    rig.stamp(&stream, scores.address() - 8, 2, 0);
    drop(scores);
    rig.sync(&stream);
    let report = pool.report();
    assert_eq!(summary(&report.device.damage), [("scores", 1000, 1), ("scores", -8, 8)]);
    assert!(report.to_string().contains("write before the start"));
    rig.audit(&pool);
}

fn a_freed_block_is_poisoned_and_a_write_to_it_is_found<R: Rig>(rig: &R) {
    let (pool, stream) = (checked(rig), rig.stream());
    for len in [1001, 5 * MIB + 3] {
        let stale = pool.device(&stream).tag("stale").zeros::<u8>(len).unwrap().address();
        let copy = pool.device(&stream).zeros::<u32>(len / 4).unwrap();
        rig.blend(&stream, copy.address(), stale, len / 4, 0);
        assert!(copy.to_vec().unwrap().into_iter().all(|word| f32::from_bits(word).is_nan()));
        rig.stamp(&stream, stale + 400, 3, 0);
        assert_eq!(found(&pool), [("stale", 400, 12)]);
    }

    // With no call to `check`, it is found when newer blocks push this one out.
    let stale = pool.device(&stream).tag("late").zeros::<u8>(64).unwrap().address();
    rig.stamp(&stream, stale, 1, 0);
    for _ in 0..300 {
        drop(pool.device(&stream).zeros::<u8>(64).unwrap());
        rig.sync(&stream);
    }
    assert_eq!(summary(&pool.report().device.damage[2..]), [("late", 0, 4)]);
}

fn host_memory_and_scratch_are_checked_too<R: Rig>(rig: &R) {
    let pool = checked(rig);
    // SAFETY: the byte is in a guard, or in a block that is held back.
    let poke = |address: u64| unsafe { (address as *mut u8).write_volatile(1) };
    for (access, tag) in [(Access::Cpu, "pageable"), (Access::Transfer, "pinned")] {
        let block = pool.allocate(Request::new(1024, access).align(4096).tag(tag)).unwrap();
        let address = block.address();
        assert_eq!(address % 4096, 0);
        poke(address + 1024);
        drop(block);
        poke(address + 5);
        assert_eq!(found(&pool), [(tag, 1024, 1), (tag, 5, 1)]);
    }
    pool.host().tag("scratch").worker("cpu").scope(|scope| {
        poke(scope.zeros::<u8>(3).unwrap().as_ptr() as u64 + 3);
    });
    assert_eq!(found(&pool), [("scratch", 3, 1)]);
}

fn every_kind_of_stream_is_checked<R: Rig>(rig: &R) {
    let (pool, own, abroad) = (checked(rig), rig.stream(), rig.stream());
    for stream in [rig.default_stream(), rig.per_thread_stream(), rig.borrow(&own)] {
        let take = |tag| pool.allocate(Request::new(1000, Access::gpu(&stream)).tag(tag)).unwrap();
        let [dropped, moved] = ["dropped", "moved"].map(take);
        write_one_byte(rig, &stream, dropped.address() + 1000);
        drop(dropped);
        rig.join(&abroad, &stream);
        write_one_byte(rig, &abroad, moved.address() + 1004);
        moved.free_on(&abroad).unwrap();
        assert_eq!(found(&pool), [("dropped", 1000, 1), ("moved", 1004, 1)]);
    }
}

fn drops_wait_for_nothing_and_return_nothing<R: Rig>(rig: &R) {
    let (pool, stream) = (checked(rig), rig.stream());
    let mut blocks: Vec<_> =
        (0..3000).map(|_| pool.device(&stream).tag("many").zeros::<u8>(1000).unwrap()).collect();
    let staged = pool.pinned().zeros::<u8>(1000).unwrap();
    blocks[0].upload(&staged, &stream).unwrap();
    write_one_byte(rig, &stream, blocks[2999].address() + 1000);
    rig.sync(&stream);

    let hold = rig.hold(&stream);
    blocks[0].upload(&staged, &stream).unwrap();
    let before = rig.backend().calls();
    drop((staged, blocks));
    let after = rig.backend().calls();
    assert_eq!(after.memory(), before.memory());
    assert_eq!(after.count(Call::WaitOnHost), before.count(Call::WaitOnHost));
    assert!(after.count(Call::Inspect) - before.count(Call::Inspect) <= 256);
    drop(hold);
    assert_eq!(found(&pool), [("many", 1000, 1)]);
    rig.audit(&pool);
}

fn poison_waits_for_other_streams_and_transfers<R: Rig>(rig: &R) {
    let (pool, home, abroad) = (checked(rig), rig.stream(), rig.stream());
    let source = pool.device(&home).copy_of(&stamped(500, 1)).unwrap();
    let staged = pool.pinned().copy_of(&stamped(500, 2)).unwrap();
    let [mut a, mut b] = [(); 2].map(|()| pool.device(&abroad).zeros::<u32>(500).unwrap());
    let hold = rig.hold(&abroad);
    a.copy_from(&source, &abroad).unwrap();
    b.upload(&staged, &abroad).unwrap();
    drop((source, staged));
    drop((pool.device(&home).zeros::<u32>(500), pool.pinned().zeros::<u32>(500)));
    rig.sync(&home);
    drop(hold);
    assert_eq!((a.to_vec().unwrap(), b.to_vec().unwrap()), (stamped(500, 1), stamped(500, 2)));
    assert_eq!(found(&pool), []);
}

fn blocks_that_are_held_back_make_way_at_a_limit<R: Rig>(rig: &R) {
    let builder = rig.builder().checked(true).device_limit(8 * MIB).pinned_limit(8 * MIB);
    let (pool, stream) = (rig.build(builder), rig.stream());
    let hold = rig.hold(&stream);
    for _ in 0..10 {
        drop(pool.device(&stream).zeros::<u8>(7 * MIB).unwrap());
        drop(pool.pinned().zeros::<u8>(7 * MIB).unwrap());
        rig.audit(&pool);
    }
    drop(hold);
    assert_eq!(found(&pool), []);
    pool.trim().unwrap();
    assert_eq!((pool.stats().device.reserved_bytes, pool.stats().pinned.reserved_bytes), (0, 0));
}

fn a_graph_gets_no_poison<R: Rig>(rig: &R) {
    let (pool, stream) = (checked(rig), rig.stream());
    let input = pool.device(&stream).copy_of(&stamped(100, 1)).unwrap();
    let mut output = pool.device(&stream).zeros::<u32>(100).unwrap();
    let bystander = pool.device(&stream).zeros::<u32>(100).unwrap();
    rig.sync(&stream);
    let before = rig.backend().calls().count(Call::Inspect);
    rig.begin_capture(&stream);
    let mut middle = pool.device(&stream).zeros::<u32>(100).unwrap();
    middle.copy_from(&input, &stream).unwrap();
    output.copy_from(&middle, &stream).unwrap();
    drop((input, middle, bystander));
    let graph = rig.end_capture(&stream);
    assert_eq!(rig.backend().calls().count(Call::Inspect), before);
    for _ in 0..2 {
        assert_eq!(found(&pool), []);
        rig.replay(&graph);
        assert_eq!(output.to_vec().unwrap(), stamped(100, 1));
    }
}

fn correct_threads_are_never_accused<R: Rig>(rig: &R) {
    let pool = rig.build(rig.builder().checked(true).device_limit(GIB));
    let churn = |seed: u64| {
        let (streams, mut random) = ([rig.stream(), rig.stream()], fastrand::Rng::with_seed(seed));
        let mut held = Vec::new();
        for round in 0..600 {
            let (words, stream) = (random.usize(1..5000), &streams[random.usize(..2)]);
            let mut block = pool.device(&streams[0]).zeros::<u32>(words).unwrap();
            block.upload(&pool.pinned().copy_of(&stamped(words, round)).unwrap(), stream).unwrap();
            held.push((block, round));
            if held.len() > 8 {
                let (block, round) = held.swap_remove(random.usize(..8));
                assert!(random.bool() || block.to_vec().unwrap() == stamped(block.len(), round));
            }
        }
    };
    std::thread::scope(|scope| {
        let threads = [1, 2, 3].map(|seed| scope.spawn(move || churn(seed)));
        while !threads.iter().all(|thread| thread.is_finished()) {
            assert_eq!(found(&pool), []);
            pool.trim().unwrap();
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    });
    assert_eq!(found(&pool), []);
    rig.audit(&pool);
    drop(pool);
    let device = Residency::Device { ordinal: 0 };
    eventually("the pool's end", || rig.held(device).unwrap_or(0) == 0);
}

fn the_variable_has_damage_and_leaks_printed<R: Rig>(rig: &R) {
    let Some(mut child) = again(&[]) else {
        let (pool, stream) = (rig.pool(), rig.stream());
        let scores = pool.device(&stream).tag("scores").zeros::<u8>(1000).unwrap();
        write_one_byte(rig, &stream, scores.address() + 1000);
        drop(scores);
        rig.sync(&stream);
        let lost = rig.pool().pinned().tag("lost").zeros::<u8>(1).unwrap();
        std::mem::forget(lost);
        std::process::exit(0);
    };
    let said = complaints(child.env("STRATAPOOL_CHECKED", "1"));
    assert!(said.contains("at offset 1000 of the 1000 B block \"scores\""), "{said}");
    assert!(said.contains("leaked: live in pinned memory at the pool's end: lost"), "{said}");
}

crate::on_every_rig!(
    one_byte_past_the_end_is_found_live_or_freed,
    a_freed_block_is_poisoned_and_a_write_to_it_is_found,
    host_memory_and_scratch_are_checked_too,
    every_kind_of_stream_is_checked,
    drops_wait_for_nothing_and_return_nothing,
    poison_waits_for_other_streams_and_transfers,
    blocks_that_are_held_back_make_way_at_a_limit,
    a_graph_gets_no_poison,
    correct_threads_are_never_accused,
    the_variable_has_damage_and_leaks_printed,
);

#[test]
#[ignore = "needs a GPU"]
fn the_last_free_of_a_global_pool_is_reported_at_exit() {
    let Some(mut child) = again(&[]) else {
        let rig = Gpu::new();
        let stream = rig.stream();
        let block = stream.pooled_zeros::<u8>(1000).unwrap();
        rig.spin(&stream, std::time::Duration::from_millis(5));
        return write_one_byte(&rig, &stream, block.address() + 1000);
    };
    let said = complaints(child.env("STRATAPOOL_CHECKED", "1"));
    assert!(said.contains("write past the end: 1 B changed, the first at offset 1000"), "{said}");
}

#[test]
fn a_bad_switch_is_refused_by_name_and_the_code_overrides_it() {
    let Some(mut child) = again(&[]) else {
        let error = Pool::builder().build(Sim::new()).unwrap_err();
        assert_eq!(error.to_string(), "STRATAPOOL_CHECKED: \"maybe\" is not 1 or 0");
        let unchecked = Pool::builder().checked(false).build(Sim::new()).unwrap();
        assert!(matches!(unchecked.check(), Err(Error::Unsupported(_))));
        return drop([HostPool::new(), HostPool::new()]);
    };
    assert_eq!(complaints(child.env("STRATAPOOL_CHECKED", "maybe")).lines().count(), 1);
}

#[test]
fn a_write_that_the_pool_cannot_see_is_found_under_a_read_guard() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, stream) = (checked(&rig), rig.stream());
    let mut result = pool.pinned().tag("result").zeros::<u32>(4).unwrap();
    let sevens = pool.device(&stream).copy_of(&[7; 4]).unwrap();
    rig.begin_capture(&stream);
    sevens.download(&mut result, &stream).unwrap();
    let graph = rig.end_capture(&stream);
    drop(result.read().unwrap());
    assert_eq!(found(&pool), []);

    let guard = result.read().unwrap();
    rig.replay(&graph);
    rig.sync(&stream);
    drop(guard);
    assert_eq!(found(&pool), [("result", 0, 4)]);
}

#[test]
fn a_drop_waits_for_nothing_however_many_checks_are_queued() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, stream) = (checked(&rig), rig.stream());
    let _hold = rig.hold(&stream);
    for _ in 0..20_000 {
        drop(pool.allocate(Request::new(100, Access::gpu(&stream))).unwrap());
    }
    assert_eq!(rig.sim.calls().count(Call::WaitOnHost), 0);
}
