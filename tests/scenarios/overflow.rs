//! Host memory that stands in when the device is full.

use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;

on_every_rig!(pages only:
    a_block_that_does_not_fit_works_as_one_that_does,
    it_is_the_last_resort_and_has_a_limit_of_its_own,
    it_is_not_reused_before_the_work_on_it,
    a_graph_can_have_its_scratch_there,
);

const OVERFLOW: Residency = Residency::Overflow { ordinal: 0 };

fn full_pool<R: Rig>(
    rig: &R,
    stream: &Stream<R>,
) -> (Pool<R::Backend>, DeviceBuffer<u32, R::Backend>) {
    let pool = rig.build(rig.builder().device_limit(8 * MIB).overflow_limit(32 * MIB));
    let ballast = pool.device(stream).zeros(2 * MIB).unwrap();
    (pool, ballast)
}

fn a_block_that_does_not_fit_works_as_one_that_does<R: Rig>(rig: &R) {
    const WORDS: usize = 2 * MIB;
    let (a, b) = (rig.stream(), rig.stream());
    let (pool, mut on_device) = full_pool(rig, &a);
    let mut first = pool.device(&a).tag("spilled").copy_of(&stamped(WORDS, 1)).unwrap();
    let mut second = pool.device(&b).zeros::<u32>(WORDS).unwrap();
    assert_eq!(
        [first.residency(), pool.locate(second.address()).unwrap().residency],
        [OVERFLOW; 2]
    );
    assert!(second.to_vec().unwrap() == vec![0; WORDS]);

    let mut host = pool.pinned().zeros(WORDS).unwrap();
    second.copy_from(&first, &b).unwrap();
    rig.blend(&a, second.on(&a).address().unwrap(), first.read_on(&a).address().unwrap(), WORDS, 1);
    on_device.copy_from(&second, &b).unwrap();
    first.copy_from(&on_device, &a).unwrap();
    first.download(&mut host, &b).unwrap();
    second.upload(&host, &a).unwrap();
    assert!(second.to_vec().unwrap() == Vec::from_iter((1..=WORDS as u32).map(|it| 2 * it)));
    assert_eq!(pool.device(&a).copy_of(&[3, 4]).unwrap().to_vec().unwrap(), [3, 4]);
    assert_eq!(pool.device(&a).pitched_zeros::<u8>(3, 2).unwrap().to_vec().unwrap(), [0; 6]);

    let report = pool.report();
    assert_eq!(report.overflow.as_ref().unwrap().usage.live_bytes, 16 * MIB);
    assert!(report.to_string().contains("overflow of device 0 by tag"), "{report}");
    assert_eq!(Block::from(first).host_ptr(), None);
    rig.audit(&pool);
}

fn it_is_the_last_resort_and_has_a_limit_of_its_own<R: Rig>(rig: &R) {
    let (a, b) = (rig.stream(), rig.stream());
    let (pool, ballast) = full_pool(rig, &a);
    let zeros = |bytes| pool.device(&b).zeros::<u8>(bytes);
    let spilled = zeros(32 * MIB).unwrap();
    let Err(Error::OutOfMemory(figures)) = zeros(1) else { panic!() };
    assert_eq!(figures.residency, ballast.residency());

    drop((spilled, ballast));
    assert_eq!(zeros(8 * MIB).unwrap().residency(), Residency::Device { ordinal: 0 });
    assert_eq!(pool.stats().overflow.total_requested_bytes, 32 << 20);
    rig.sync_all();
    assert_eq!(pool.trim(), Ok(40 * MIB));
    rig.audit(&pool);
}

fn it_is_not_reused_before_the_work_on_it<R: Rig>(rig: &R) {
    let (a, b) = (rig.stream(), rig.stream());
    let (pool, _ballast) = full_pool(rig, &a);
    let (first, mut seen) =
        (pool.device(&a).copy_of(&[7_u32; KIB]).unwrap(), pool.pinned().zeros(KIB).unwrap());
    let hold = rig.hold(&b);
    first.download(&mut seen, &b).unwrap();
    drop(first);
    let _second = pool.device(&a).zeros::<u32>(KIB).unwrap();
    rig.sync(&a);
    drop(hold);
    assert_eq!(*seen.read().unwrap(), [7; KIB]);
}

fn a_graph_can_have_its_scratch_there<R: Rig>(rig: &R) {
    let a = rig.stream();
    let (pool, mut result) = full_pool(rig, &a);
    rig.begin_capture(&a);
    let scratch = pool.device(&a).zeros::<u32>(2 * MIB).unwrap();
    rig.stamp(&a, scratch.address(), 2, 5);
    result.copy_from(&scratch, &a).unwrap();
    drop(scratch);
    let graph = rig.end_capture(&a);
    pool.trim().unwrap();
    rig.replay(&graph);
    assert_eq!(result.slice(..3).to_vec().unwrap(), [5, 6, 0]);
}

#[test]
fn a_device_that_is_full_overflows_with_no_limit_set() {
    let sim = Sim::with_memory(16 * MIB);
    let (a, pool) = (sim.new_stream(), Pool::builder().overflow_limit(GIB).build(sim).unwrap());
    let blocks = [12, 12].map(|mib| pool.device(&a).zeros::<u8>(mib * MIB).unwrap());
    assert_eq!(blocks.map(|block| block.residency()), [Residency::Device { ordinal: 0 }, OVERFLOW]);
}

#[test]
fn segments_cannot_overflow() {
    let builder = Pool::builder().overflow_limit(MIB);
    for builder in [builder.clone().heap_mode(HeapMode::Segments), builder.pass_through(true)] {
        assert!(builder.build(Sim::new()).unwrap_err().to_string().contains("needs pages"));
    }
}

#[test]
fn an_aligned_block_fills_an_overflow_of_its_own_size_and_is_reused() {
    let sim = Sim::new();
    let builder = Pool::builder().device_limit(4 * MIB).overflow_limit(20 * MIB);
    let (a, pool) = (sim.new_stream(), builder.build(sim.clone()).unwrap());
    for align in [512, 4096, 2 * MIB] {
        let block = pool.device(&a).align(align).zeros::<u8>(20 * MIB).unwrap();
        assert_eq!(block.residency(), OVERFLOW);
        let text = pool.device(&a).zeros::<u8>(6 * MIB).unwrap_err().to_string();
        assert!(text.contains("no room for it either, with 20.0 MiB of 20.0 MiB live"), "{text}");
    }
}
