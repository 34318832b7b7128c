//! Buffers that grow and shrink where they are.

use stratapool::Call;
use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;

on_every_rig!(pages only:
    it_keeps_its_address_and_values_and_new_ones_are_zero,
    it_grows_to_the_limit_and_past_that_keeps_its_contents,
    growth_takes_idle_pages_and_waits_for_no_work,
    a_cut_tail_is_not_reused_before_the_work_on_it,
    pages_that_a_graph_has_used_stay_until_it_is_gone,
    a_tail_that_pressure_took_can_be_grown_again,
    one_after_another_they_reuse_their_pages,
    only_a_whole_growable_buffer_outside_a_capture_is_resized,
);

const PAGE: usize = MIB / 2;

fn limited<R: Rig>(rig: &R, bytes: usize) -> Pool<R::Backend> {
    rig.build(rig.builder().device_limit(bytes))
}

fn it_keeps_its_address_and_values_and_new_ones_are_zero<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let dirty = pool.device(&a).zeros::<u32>(32 * PAGE).unwrap();
    rig.stamp(&a, dirty.address(), dirty.len(), 1);
    drop(dirty);
    let mut values = pool.device(&a).tag("cache").growable::<u32>(GIB).unwrap();
    let (address, mut expected) = (values.address(), Vec::new());
    for (seed, len) in [3, 2, 5, PAGE, PAGE + 1, 20 * PAGE, 7, 0, 3 * PAGE].into_iter().enumerate()
    {
        values.resize(len).unwrap();
        expected.resize(len, 0);
        let mut seen = vec![1; len];
        values.copy_to_slice(&mut seen, &b).unwrap();
        assert!(seen == expected, "at {len}");
        rig.stamp(&b, values.on(&b).address().unwrap(), len, seed as u32 + 1);
        expected = stamped(len, seed as u32 + 1);

        assert_eq!((values.address(), pool.stats().device.live_bytes), (address, 4 * len));
        let found = pool.locate(address).map(|it| (it.requested_bytes, it.tag));
        assert_eq!(found, (len > 0).then_some((4 * len, Some("cache"))));
        rig.audit(&pool);
    }
}

fn it_grows_to_the_limit_and_past_that_keeps_its_contents<R: Rig>(rig: &R) {
    let (pool, a) = (limited(rig, 64 * MIB), rig.stream());
    drop(pool.device(&rig.stream()).zeros::<u8>(50 * MIB).unwrap());
    let mut values = pool.device(&a).growable::<u32>(40 * PAGE).unwrap();
    values.resize(20 * PAGE).unwrap();
    values.slice_mut(..2).copy_from_slice(&[5, 6], &a).unwrap();
    values.resize(32 * PAGE).unwrap();

    let Err(Error::OutOfMemory(figures)) = values.resize(32 * PAGE + 1) else { panic!() };
    assert_eq!((figures.at_limit, figures.requested_bytes), (true, 4));
    assert!(values.resize(40 * PAGE + 1).unwrap_err().to_string().contains("maximum is 80.0 MiB"));
    assert!(matches!(values.resize(usize::MAX), Err(Error::LengthOverflow { .. })));
    assert_eq!((values.len(), values.slice(..3).to_vec().unwrap()), (32 * PAGE, vec![5, 6, 0]));
}

fn growth_takes_idle_pages_and_waits_for_no_work<R: Rig>(rig: &R) {
    let (pool, a) = (limited(rig, GIB), rig.stream());
    pool.device(&a).reserve(128 * MIB).unwrap();
    pool.warm_up(&a).unwrap();
    let mut values = pool.device(&a).growable::<u32>(GIB).unwrap();
    let calls = |call| pool.backend().calls().count(call);
    let (before, hold) = ([Call::CreatePage, Call::WaitOnHost].map(calls), rig.hold(&a));
    for pages in [1, 2, 30, 4, 40] {
        values.resize(pages * PAGE).unwrap();
        // Nothing may take the tail's addresses from under it.
        drop(pool.device(&a).zeros::<u32>(PAGE).unwrap());
    }
    assert_eq!([Call::CreatePage, Call::WaitOnHost].map(calls), before);
    drop(hold);
}

fn a_cut_tail_is_not_reused_before_the_work_on_it<R: Rig>(rig: &R) {
    let (pool, [a, b, c]) = (limited(rig, 8 * MIB), [(); 3].map(|()| rig.stream()));
    let mut values = pool.device(&a).growable::<u32>(4 * PAGE).unwrap();
    let mut seen = pool.pinned().zeros(PAGE).unwrap();
    values.resize(4 * PAGE).unwrap();
    rig.stamp(&a, values.on(&a).address().unwrap(), 4 * PAGE, 0);

    let hold = rig.hold(&b);
    values.slice(3 * PAGE..).download(&mut seen, &b).unwrap();
    values.resize(PAGE).unwrap();
    let other = pool.device(&c).zeros::<u32>(3 * PAGE).unwrap();
    drop(hold);
    assert!(other.to_vec().unwrap() == vec![0; 3 * PAGE]);
    assert!(*seen.read().unwrap() == stamped(PAGE, 3 * PAGE as u32));
}

fn pages_that_a_graph_has_used_stay_until_it_is_gone<R: Rig>(rig: &R) {
    let (pool, a) = (limited(rig, 64 * MIB), rig.stream());
    let mut values = pool.device(&a).growable::<u32>(4 * PAGE).unwrap();
    values.resize(4 * PAGE).unwrap();
    rig.begin_capture(&a);
    rig.stamp(&a, values.on(&a).address().unwrap(), 4 * PAGE, 1);
    let graph = rig.end_capture(&a);

    values.resize(2).unwrap();
    pool.trim().unwrap();
    rig.replay(&graph);
    assert_eq!(
        (values.to_vec().unwrap(), pool.stats().device.reserved_bytes),
        (vec![1, 2], 8 * MIB)
    );
    drop(graph);
    eventually("the tail goes back", || {
        values.resize(2).and(pool.trim()).is_ok() && pool.stats().device.reserved_bytes == 2 * MIB
    });
}

fn a_tail_that_pressure_took_can_be_grown_again<R: Rig>(rig: &R) {
    let (pool, a) = (limited(rig, 8 * MIB), rig.stream());
    let mut values = pool.device(&a).growable::<u32>(4 * PAGE).unwrap();
    for round in 1..4 {
        values.resize(4 * PAGE).unwrap();
        assert!(values.slice(1..).to_vec().unwrap() == vec![0; 4 * PAGE - 1]);
        rig.stamp(&a, values.on(&a).address().unwrap(), 4 * PAGE, round);
        values.resize(1).unwrap();
        let other = pool.device(&a).zeros::<u32>(3 * PAGE).unwrap();
        rig.stamp(&a, other.address(), 3 * PAGE, 9);
    }
    assert_eq!(values.to_vec().unwrap(), [3]);
}

fn one_after_another_they_reuse_their_pages<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    for _ in 0..300 {
        pool.device(&a).growable::<u8>(16 * GIB).unwrap().resize(16 * MIB).unwrap();
        rig.sync(&a);
    }
    assert!(pool.stats().device.peak_reserved_bytes <= 64 * MIB, "{}", pool.stats());
    pool.trim().unwrap();
    let calls = pool.backend().calls();
    assert_eq!(calls.count(Call::FreeAddresses), calls.count(Call::ReserveAddresses));
}

fn only_a_whole_growable_buffer_outside_a_capture_is_resized<R: Rig>(rig: &R) {
    let (pool, a) = (rig.pool(), rig.stream());
    let is_refused = |outcome| matches!(outcome, Err(Error::Unsupported(_)));
    let mut values = pool.device(&a).growable::<u8>(10).unwrap();
    values.resize(5).unwrap();
    assert!(is_refused(values.as_view_mut().resize(6)));
    assert!(is_refused(pool.device(&a).zeros::<u8>(5).unwrap().resize(4)));

    rig.begin_capture(&a);
    assert!(is_refused(values.resize(6)));
    assert!(is_refused(pool.device(&a).growable::<u8>(1).map(drop)));
    rig.stamp(&a, 0, 0, 0);
    drop(rig.end_capture(&a));

    let segments = rig.build(rig.builder().heap_mode(HeapMode::Segments));
    assert!(is_refused(segments.device(&a).growable::<u8>(1).map(drop)));
}

#[test]
fn a_growth_that_has_to_wait_holds_up_no_other_request() {
    let rig = Simulated::start(HeapMode::Pages);
    let (pool, a) = (limited(&rig, 16 * MIB), rig.stream());
    let mut values = pool.device(&a).growable::<u32>(8 * PAGE).unwrap();
    values.resize(8 * PAGE).unwrap();
    let hold = rig.hold(&a);
    values.resize(PAGE).unwrap();
    drop(pool.device(&a).zeros::<u32>(7 * PAGE).unwrap());

    let (began, begun) = std::sync::mpsc::channel();
    rig.sim.intercept(move |call| {
        (call == Call::WaitOnHost).then(|| began.send(()));
        Ok(())
    });
    std::thread::scope(|scope| {
        let growth = scope.spawn(|| values.resize(4 * PAGE));
        begun.recv().unwrap();
        pool.trim().unwrap();
        drop(hold);
        growth.join().unwrap().unwrap();
    });
}
