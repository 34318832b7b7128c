//! Typed buffers with an alignment and a tag, and as untyped blocks.

use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;

on_every_rig!(
    typed_buffers_take_an_alignment_and_a_tag_made_at_run_time,
    a_bad_alignment_is_refused,
    a_buffer_keeps_its_queued_work_as_a_block,
    a_part_is_a_block_of_its_own_bytes,
    a_block_of_the_wrong_kind_or_shape_is_refused,
);

fn typed_buffers_take_an_alignment_and_a_tag_made_at_run_time<R: Rig>(rig: &R) {
    let pool = rig.pool();
    let stream = pool.backend().new_stream().unwrap();
    let (device, pinned, host) =
        (pool.device(&stream).align(8192), pool.pinned().align(8192), pool.host().align(8192));
    let layers = (0..3).map(|layer| {
        let tag = format!("layer {layer}");
        (
            device.clone().tag(&tag).zeros::<u8>(1).unwrap(),
            pinned.clone().tag(&tag).zeros::<u8>(1).unwrap(),
            host.tag(&tag).zeros::<u8>(1).unwrap(),
        )
    });
    for (layer, (a, b, c)) in layers.collect::<Vec<_>>().iter().enumerate() {
        for found in [a.allocation(), b.allocation(), c.allocation()] {
            assert_eq!((found.address % 8192, found.tag), (0, Some(&*format!("layer {layer}"))));
        }
    }
    stream.synchronize().unwrap();
}

fn a_bad_alignment_is_refused<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    for align in [0, 3, 4 * MIB] {
        let refusal = Err(Error::BadAlignment(align));
        assert_eq!(pool.device(&stream).align(align).zeros::<u64>(1).map(drop), refusal);
        assert_eq!(pool.pinned().align(align).zeros::<u64>(1).map(drop), refusal);
        assert_eq!(pool.host().align(align).zeros::<u64>(1).map(drop), refusal);
        let request = Request::new(1, Access::Transfer).align(align);
        assert_eq!(pool.pinned().align(4096).allocate(request).map(drop), refusal);
    }
}

fn a_buffer_keeps_its_queued_work_as_a_block<R: Rig>(rig: &R) {
    let (pool, a, b) = (rig.pool(), rig.stream(), rig.stream());
    let mut words = pool.device(&a).zeros::<u32>(2).unwrap();
    words.upload(&pool.pinned().copy_of(&[1, 2]).unwrap(), &b).unwrap();
    // SAFETY: in each case, the bytes have been written and any are valid.
    unsafe {
        let bytes = DeviceBuffer::<u8, R::Backend>::from_block(words.into()).unwrap();
        let mut host = pool.pinned().zeros::<u8>(8).unwrap();
        bytes.download(&mut host, &a).unwrap();
        let long = PinnedBuffer::<u64, R::Backend>::from_block(host.into()).unwrap();
        assert_eq!(*long.read().unwrap(), [2 << 32 | 1]);

        let pageable = pool.host().copy_of(&[1_u8, 1]).unwrap();
        assert_eq!(*HostBuffer::<u16>::from_block(pageable.into()).unwrap(), [257]);
        let empty = pool.pinned().zeros::<u8>(0).unwrap();
        assert!(
            PinnedBuffer::<u64, R::Backend>::from_block(empty.into())
                .unwrap()
                .read()
                .unwrap()
                .is_empty()
        );
    }
}

fn a_part_is_a_block_of_its_own_bytes<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let mut words = pool.device(&stream).copy_of(&[1_u32, 2, 3]).unwrap();
    let (start, block) = (words.address(), Block::from(words.slice_mut(1..2)));
    assert_eq!(
        (block.address(), block.len(), block.allocation().requested_bytes),
        (start + 4, 4, 12)
    );
    // SAFETY: zero bytes are a valid `u32`.
    let mut bytes = unsafe { DeviceArray::<u8, R::Backend>::from_block(block) }.unwrap();
    bytes.fill_zeros(&stream).unwrap();
    assert_eq!(words.to_vec().unwrap(), [1, 0, 3]);
}

fn a_block_of_the_wrong_kind_or_shape_is_refused<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let block = |size, access| pool.allocate(Request::new(size, access)).unwrap();
    let mut bytes = pool.pinned().zeros::<u8>(8).unwrap();
    let sim = Sim::new();
    let elsewhere =
        Pool::builder().build(sim.clone()).unwrap().device(&sim.new_stream()).zeros::<u8>(1);
    // SAFETY: nothing is read.
    let refusals = unsafe {
        [
            DeviceBuffer::<u8, R::Backend>::from_block(block(4, Access::Transfer)).unwrap_err(),
            PinnedBuffer::<u8, R::Backend>::from_block(block(4, Access::gpu(&stream))).unwrap_err(),
            HostBuffer::<u8>::from_block(block(4, Access::Transfer)).unwrap_err(),
            HostBuffer::<u32>::from_block(block(6, Access::Cpu)).unwrap_err(),
            PinnedArray::<u32, R::Backend>::from_block(bytes.slice_mut(1..5).into()).unwrap_err(),
            DeviceBuffer::<u8, Cuda>::from_block(elsewhere.unwrap().into()).unwrap_err(),
        ]
    };
    use Error::*;
    let are_right = matches!(
        refusals,
        [Unsupported(_), Unsupported(_), Unsupported(_), Shape(_), Shape(_), WrongContext]
    );
    assert!(are_right, "{refusals:?}");
}
