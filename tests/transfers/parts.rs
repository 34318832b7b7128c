//! Parts of buffers: how long they live, and which work on them waits for which.

use std::pin::pin;
use std::sync::Arc;

use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;
use crate::waiting::{Wakes, warm_pool};

on_every_rig!(
    two_streams_work_on_two_halves_at_once,
    a_part_waits_for_the_parts_that_it_overlaps,
    a_buffer_is_not_reused_while_any_part_is_in_use,
    a_part_waits_for_the_blocks_last_owner_after_a_write_to_another,
    random_work_on_random_parts_gives_what_it_would_in_order,
    the_cpu_uses_one_part_of_staging_while_another_is_copied,
    a_pinned_result_is_polled_and_awaited,
    polling_sees_work_that_was_only_recorded,
    transfers_own_views_and_shared_buffers,
    a_view_of_a_view_lasts_as_long_as_the_buffer,
    the_parts_of_an_owner_keep_its_memory,
);

const HALF: usize = 1024;

fn two_streams_work_on_two_halves_at_once<R: Rig>(rig: &R) {
    let (a, b) = (rig.stream(), rig.stream());
    let pool = warm_pool(rig, &a);
    let mut cache = pool.device(&a).copy_of(&stamped(2 * HALF, 0)).unwrap();
    let mut host = pool.pinned().zeros::<u32>(HALF).unwrap();
    rig.sync(&a);

    let (mut hot, cold) = cache.split_at_mut(HALF);
    let hold = rig.hold(&a);
    for _ in 0..20 {
        hot.fill_zeros(&a).unwrap();
        rig.stamp(&a, hot.on(&a).address().unwrap(), HALF, 7);
        cold.download(&mut host, &b).unwrap();
        assert_eq!(*host.read().unwrap(), stamped(HALF, HALF as u32));
    }
    drop(hold);
    assert_eq!(cache.to_vec().unwrap(), [stamped(HALF, 7), stamped(HALF, HALF as u32)].concat());
}

fn a_part_waits_for_the_parts_that_it_overlaps<R: Rig>(rig: &R) {
    let (a, b) = (rig.stream(), rig.stream());
    let pool = warm_pool(rig, &a);
    let mut values = pool.device(&a).copy_of(&[1_u32; 6]).unwrap();
    let [mut beside, mut across] = [(); 2].map(|()| pool.pinned().zeros::<u32>(2).unwrap());

    let hold = rig.hold(&a);
    values.slice_mut(2..4).fill_zeros(&a).unwrap();
    values.slice(4..).download(&mut beside, &b).unwrap();
    assert_eq!(*beside.read().unwrap(), [1, 1]);
    values.slice(3..5).download(&mut across, &b).unwrap();
    assert_eq!(across.is_ready(), Ok(false));
    drop(hold);
    assert_eq!(*across.read().unwrap(), [0, 1]);
}

fn a_buffer_is_not_reused_while_any_part_is_in_use<R: Rig>(rig: &R) {
    let (a, b) = (rig.stream(), rig.stream());
    let pool = warm_pool(rig, &a);
    let mut values = pool.device(&a).zeros::<u32>(2 * HALF).unwrap();
    let hold = rig.hold(&b);
    values.slice_mut(..HALF).fill_zeros(&b).unwrap();
    values.slice_mut(HALF..).fill_zeros(&a).unwrap();
    drop(values);
    rig.sync(&a);
    assert_eq!(pool.stats().device.pending_bytes, 8 * HALF);
    drop(hold);
}

fn a_part_waits_for_the_blocks_last_owner_after_a_write_to_another<R: Rig>(rig: &R) {
    let (a, b) = (rig.stream(), rig.stream());
    let pool = warm_pool(rig, &a);
    // SAFETY: the test reads only what it has written.
    let uninit = || unsafe { pool.device(&a).uninit::<u32>(2 * HALF) }.unwrap();
    let (first, hold) = (uninit(), rig.hold(&a));
    let address = first.address();
    rig.stamp(&a, address, 2 * HALF, 1);
    drop(first);

    let mut second = uninit();
    assert_eq!(second.address(), address);
    second.slice_mut(..HALF).fill_zeros(&a).unwrap();
    second.slice_mut(HALF..).fill_zeros(&b).unwrap();
    let mut seen = pool.pinned().zeros::<u32>(HALF).unwrap();
    second.slice(HALF..).download(&mut seen, &b).unwrap();
    assert_eq!(seen.is_ready(), Ok(false));
    drop(hold);
    assert_eq!(second.to_vec().unwrap(), [0; 2 * HALF]);
}

/// There are more parts than a block tells apart, so some are merged.
fn random_work_on_random_parts_gives_what_it_would_in_order<R: Rig>(rig: &R) {
    const WORDS: usize = 96;
    let lender = rig.stream();
    let streams = [rig.stream(), rig.stream(), rig.borrow(&lender)];
    let pool = rig.pool();
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut on_device, mut on_host) = (stamped(WORDS, 0), stamped(WORDS, 500));
        let mut device = pool.device(&streams[0]).copy_of(&on_device).unwrap();
        let mut host = pool.pinned().copy_of(&on_host).unwrap();
        for step in 0..300 {
            let len = [random.usize(..4), random.usize(..=WORDS), 4, 4][random.usize(..4)];
            let [here, there] =
                [(); 2].map(|()| random.usize(..=WORDS - len)).map(|at| at..at + len);
            let stream = &streams[random.usize(..streams.len())];
            let (mut part, mut staging) =
                (device.slice_mut(here.clone()), host.slice_mut(there.clone()));
            match random.u8(..32) {
                0..10 => {
                    part.upload(&staging, stream).unwrap();
                    on_device[here].copy_from_slice(&on_host[there]);
                }
                10..20 => {
                    part.download(&mut staging, stream).unwrap();
                    on_host[there].copy_from_slice(&on_device[here]);
                }
                20..29 => {
                    rig.stamp(stream, part.on(stream).address().unwrap(), len, 1000 * step);
                    on_device[here].copy_from_slice(&stamped(len, 1000 * step));
                }
                29 => {
                    staging.write().unwrap().fill(step);
                    on_host[there].fill(step);
                }
                30 => assert_eq!(*staging.read().unwrap(), on_host[there], "{seed}, {step}"),
                _ => {
                    device.upload(&host, stream).unwrap();
                    on_device.clone_from(&on_host);
                }
            }
        }
        assert_eq!(*host.read().unwrap(), on_host, "{seed}");
        assert_eq!(device.to_vec().unwrap(), on_device, "{seed}");
    }
}

fn the_cpu_uses_one_part_of_staging_while_another_is_copied<R: Rig>(rig: &R) {
    let stream = rig.stream();
    let pool = warm_pool(rig, &stream);
    let mut staging = pool.pinned().zeros::<u32>(2 * HALF).unwrap();
    let result = pool.device(&stream).copy_of(&stamped(HALF, 3)).unwrap();

    let hold = rig.hold(&stream);
    let (mut front, mut back) = staging.split_at_mut(HALF);
    result.download(&mut front, &stream).unwrap();
    back.write().unwrap().fill(9);
    assert_eq!((front.is_ready(), back.is_ready()), (Ok(false), Ok(true)));
    assert_eq!(staging.is_ready(), Ok(false));
    assert_eq!(*staging.slice(HALF - 1..).slice(1..3).read().unwrap(), [9, 9]);
    drop(hold);
    assert_eq!(*staging.read().unwrap(), [stamped(HALF, 3), vec![9; HALF]].concat());
}

fn a_pinned_result_is_polled_and_awaited<R: Rig>(rig: &R) {
    fn sent<F: Send>(future: F) -> F {
        future
    }
    let stream = rig.stream();
    let pool = warm_pool(rig, &stream);
    let result = pool.device(&stream).copy_of(&[4_u32, 5]).unwrap();
    let mut host = pool.pinned().zeros(2).unwrap();
    assert_eq!(*host.try_read().unwrap().unwrap(), [0, 0]);

    let (hold, wakes) = (rig.hold(&stream), Arc::<Wakes>::default());
    result.download(&mut host, &stream).unwrap();
    assert!(host.try_read().unwrap().is_none());
    let mut future = pin!(sent(host.read_async()));
    assert!(wakes.poll(&mut future).is_pending());
    drop(hold);
    assert_eq!(*wakes.finish(&mut future).unwrap(), [4, 5]);
    assert_eq!(*host.try_read().unwrap().unwrap(), [4, 5]);
}

fn polling_sees_work_that_was_only_recorded<R: Rig>(rig: &R) {
    let stream = rig.stream();
    let pool = warm_pool(rig, &stream);
    let host = pool.pinned().zeros::<u32>(4).unwrap();
    host.record_stream(&stream).unwrap();
    eventually("an idle stream", || host.is_ready().unwrap());

    let hold = rig.hold(&stream);
    rig.stamp(&stream, host.address(), 4, 1);
    assert_eq!(host.is_ready(), Ok(false));
    drop(hold);
    eventually("the kernel", || host.try_read().unwrap().is_some_and(|it| *it == [1, 2, 3, 4]));
}

fn transfers_own_views_and_shared_buffers<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let batch = pool.pinned().copy_of(&[1_u32, 2, 3, 4]).unwrap();
    let input = pool.device(&stream).zeros(3).unwrap();
    let (_, input) = Transfer::upload(batch.slice(1..), input, &stream).unwrap().wait().unwrap();

    let mut host = pool.pinned().zeros(5).unwrap();
    drop(Transfer::download(input.slice(1..), host.slice_mut(..2), &stream).unwrap());
    drop(Transfer::download(Arc::new(input), host.slice_mut(2..), &stream).unwrap());
    assert_eq!(*host.read().unwrap(), [3, 4, 2, 3, 4]);

    let again = Transfer::upload(Arc::new(host), pool.device(&stream).zeros(5).unwrap(), &stream);
    assert_eq!(Vec::try_from(again.unwrap().wait().unwrap().1).unwrap(), [3, 4, 2, 3, 4]);
}

fn a_view_of_a_view_lasts_as_long_as_the_buffer<R: Rig>(rig: &R) {
    fn words<B: Backend>(bytes: &DeviceBuffer<u8, B>) -> DeviceView<'_, u32, B> {
        // SAFETY: any bytes are valid `u32`s.
        unsafe { bytes.slice(4..).transmute(1) }.unwrap()
    }
    let (pool, stream) = (rig.pool(), rig.stream());
    let mut bytes = pool.device(&stream).copy_of(&[0_u8, 1, 2, 3, 9, 0, 0, 0]).unwrap();
    assert_eq!(words(&bytes).to_vec().unwrap(), [9]);

    let mut rest = bytes.as_view();
    while let Some((_, tail)) = rest.try_split_at(3) {
        rest = tail;
    }
    assert_eq!(rest.address() - bytes.address(), 6);
    let pairs: Vec<_> = bytes.slice(..4).chunks_exact(2).map(|it| it.to_vec().unwrap()).collect();
    assert_eq!(pairs, [[0, 1], [2, 3]]);
    assert!(bytes.try_split_at_mut(9).is_none());
    let (_, mut back) = bytes.try_split_at_mut(2).unwrap();
    back.fill_zeros(&stream).unwrap();
    assert_eq!(back.into_view().slice(..2).to_vec().unwrap(), [0, 0]);

    // The views above are still in scope, and hold nothing.
    drop(bytes);
    assert_eq!(pool.stats().device.live_bytes, 0);
}

fn the_parts_of_an_owner_keep_its_memory<R: Rig>(rig: &R) {
    fn tail<'a, B: Backend>(view: &DeviceView<'a, u32, B>) -> DeviceView<'a, u32, B> {
        view.slice(2..)
    }
    let (a, b) = (rig.stream(), rig.stream());
    let pool = warm_pool(rig, &a);
    let live = || pool.stats().device.live_bytes;

    let mut values = pool.device(&a).copy_of(&[1, 2, 3, 4]).unwrap();
    let view = tail(&values);
    values.slice_mut(3..).fill_zeros(&b).unwrap();
    let overlapping = values.slice_mut(1..3).copy_from(&view, &a);
    assert!(matches!(overlapping, Err(Error::Unsupported(_))));
    drop(values);
    assert_eq!((view.to_vec().unwrap(), live()), (vec![3, 0], 16));
    drop(view);
    assert_eq!(live(), 0);

    let chunks: Vec<_> =
        pool.device(&a).copy_of(&[1_u32; 8]).unwrap().chunks_exact_mut(2).collect();
    std::thread::scope(|scope| {
        for (mut chunk, stream) in chunks.into_iter().zip([&a, &b, &a, &b]) {
            scope.spawn(move || {
                chunk.slice_mut(1..).fill_zeros(stream).unwrap();
                assert_eq!(chunk.to_vec().unwrap(), [1, 0]);
            });
        }
    });
    assert_eq!(live(), 0);
    rig.sync_all();
    rig.audit(&pool);
}
