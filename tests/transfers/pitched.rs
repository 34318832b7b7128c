//! Pitched rows, their regions and their copies.

use cudarc::driver::{PushKernelArg, sys};
use stratapool::prelude::*;

use crate::common::*;
use crate::on_every_rig;

on_every_rig!(
    every_row_is_aligned_for_a_texture,
    copies_of_regions_agree_with_a_model,
    large_rows_are_staged_and_their_gaps_left_alone,
    rows_that_do_not_fit_are_refused,
    empty_images_and_regions_copy_nothing,
    reused_memory_shows_no_stale_values,
    a_region_used_abroad_protects_its_whole_block,
    copies_of_pinned_rows_can_be_captured,
);

fn every_row_is_aligned_for_a_texture<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    pool.gpu_worker("worker", &stream).scope(|scratch| {
        for (width, pitch) in [(1, 512), (256, 512), (257, 1024), (648, 1536)] {
            let _misalign = scratch.device().zeros::<u8>(1).unwrap();
            let pooled = pool.device(&stream).pitched_zeros::<u16>(width, 3).unwrap();
            let lent = scratch.device().tag("image").pitched_zeros::<u16>(width, 3).unwrap();
            for image in [&*pooled, &*lent, &lent.region(.., 1..)] {
                assert_eq!(
                    (image.width(), image.pitch(), image.address() % 512),
                    (width, pitch, 0)
                );
            }
            assert_eq!(lent.allocation().tag, Some("image"));
        }
    });
    assert_eq!(pool.stats().device.live_bytes, 0);
}

fn copies_of_regions_agree_with_a_model<R: Rig>(rig: &R) {
    const WIDTH: usize = 150;
    const HEIGHT: usize = 20;
    let (pool, streams) = (rig.pool(), [rig.stream(), rig.stream()]);
    let mut image = pool.device(&streams[0]).pitched_zeros::<u32>(WIDTH, HEIGHT).unwrap();
    let (mut model, mut random) = (vec![0; WIDTH * HEIGHT], fastrand::Rng::with_seed(2));
    for round in 0..300 {
        let (x, y) = (random.usize(..WIDTH), random.usize(..HEIGHT));
        let (width, height) = (random.usize(1..=WIDTH - x), random.usize(1..=HEIGHT - y));
        let (stride, stream) = (width + random.usize(..3), &streams[random.usize(..2)]);
        let mut host = stamped((height - 1) * stride + width, round << 16);
        let mut pinned = pool.pinned().copy_of(&host).unwrap();
        let places = (0..height).flat_map(|row| {
            (0..width).map(move |column| ((y + row) * WIDTH + x + column, row * stride + column))
        });
        let mut region = image.region_mut(x..x + width, y..y + height);
        match random.u8(..5) {
            0 => region.copy_from_slice(&host, stride, stream).unwrap(),
            1 => region.upload(&pinned, stride, stream).unwrap(),
            2 => {
                let mut other = pool.device(stream).pitched_zeros(width, height).unwrap();
                other.upload(&pinned, stride, stream).unwrap();
                region.copy_from(&other, stream).unwrap();
            }
            3 => {
                region.fill_zeros(stream).unwrap();
                host.fill(0);
            }
            _ => {
                let mut expected = host.clone();
                places.for_each(|(inside, outside)| expected[outside] = model[inside]);
                region.download(&mut pinned, stride, stream).unwrap();
                region.copy_to_slice(&mut host, stride, stream).unwrap();
                assert!(host == expected && *pinned.read().unwrap() == expected, "round {round}");
                continue;
            }
        }
        places.for_each(|(inside, outside)| model[inside] = host[outside]);
    }
    assert!(image.to_vec().unwrap() == model);
    assert_eq!(image.region(2.., 3..).region(1..2, 4..5).to_vec().unwrap(), [model[7 * WIDTH + 3]]);
}

fn large_rows_are_staged_and_their_gaps_left_alone<R: Rig>(rig: &R) {
    // Many rows to a piece, and many pieces to a row.
    for (width, height) in [(1001, 3001), (MIB + 5, 3)] {
        let (pool, stream, stride) = (rig.pool(), rig.stream(), width + 3);
        let mut image = pool.device(&stream).pitched_zeros(width, height).unwrap();
        let (mut from, mut to) = (stamped(stride * height, 1), vec![0; stride * height]);
        image.copy_from_slice(&from, stride, &stream).unwrap();
        image.copy_to_slice(&mut to, stride, &stream).unwrap();
        from.chunks_mut(stride).for_each(|row| row[width..].fill(0));
        assert!(to == from);
        assert_eq!(
            image.region(width - 1.., height - 1..).to_vec().unwrap(),
            [from[from.len() - 4]]
        );
        assert!(pool.stats().pinned.total_requested_bytes > 0);
    }
}

fn rows_that_do_not_fit_are_refused<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let device = pool.device(&stream);
    let mut image = device.pitched_zeros::<u32>(4, 3).unwrap();
    let mut refusal = |len, stride| {
        let error = image.copy_from_slice(&vec![0; len], stride, &stream).unwrap_err();
        let mut pinned = pool.pinned().zeros(len).unwrap();
        assert_eq!(image.upload(&pinned, stride, &stream), Err(error.clone()));
        assert_eq!(image.download(&mut pinned, stride, &stream), Err(error.clone()));
        assert_eq!(image.copy_to_slice(&mut vec![0; len], stride, &stream), Err(error.clone()));
        error.to_string()
    };
    assert_eq!(refusal(12, 3), "shape mismatch: rows of 4 values cannot start 3 apart");
    assert_eq!(refusal(13, 5), "shape mismatch: 3 rows of 4 values, 5 apart, do not fit in 13");
    assert!(refusal(12, 1 << 63).contains("do not fit"));
    let turned = image.copy_from(&device.pitched_zeros(3, 4).unwrap(), &stream).unwrap_err();
    assert_eq!(turned.to_string(), "shape mismatch: the source is 3x4 and the destination 4x3");

    assert!(image.try_region(..5, ..).is_none() && image.try_region_mut(.., ..=3).is_none());
    assert!(image.try_region(..=usize::MAX, ..).is_none());
    for (width, height) in [(usize::MAX, 1), (1, usize::MAX), (1 << 31, 1 << 31)] {
        let huge = device.pitched_zeros::<u32>(width, height);
        assert!(matches!(huge, Err(Error::LengthOverflow { .. })), "{width}x{height}");
    }
    // One row's stride is never used.
    image.region_mut(.., 1..2).copy_from_slice(&[1; 4], usize::MAX, &stream).unwrap();
    assert_eq!(image.to_vec().unwrap(), [0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0]);
}

fn empty_images_and_regions_copy_nothing<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    for (width, height) in [(0, 0), (0, 5), (5, 0)] {
        let mut image = pool.device(&stream).pitched_zeros::<u8>(width, height).unwrap();
        image.copy_from_slice(&[], 5, &stream).unwrap();
        assert_eq!(image.region(width.., height..).to_vec().unwrap(), [0; 0]);
    }
    assert_eq!(pool.stats().device.reserved_bytes, 0);
}

fn reused_memory_shows_no_stale_values<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    drop(pool.device(&stream).copy_of(&vec![u8::MAX; 2 * MIB]).unwrap());
    let image = pool.device(&stream).pitched_zeros::<u8>(648, 2048).unwrap();
    assert!(image.to_vec().unwrap().iter().all(|&value| value == 0));
}

fn a_region_used_abroad_protects_its_whole_block<R: Rig>(rig: &R) {
    let (pool, home, abroad) = (rig.pool(), rig.stream(), rig.stream());
    let mut image = pool.device(&home).pitched_zeros::<u32>(8, 8).unwrap();
    image.copy_from_slice(&stamped(64, 0), 8, &home).unwrap();
    let mut corner = pool.pinned().zeros(4).unwrap();
    let hold = rig.hold(&abroad);
    image.region(6.., 6..).download(&mut corner, 2, &abroad).unwrap();
    drop(image);
    let _next = pool.device(&home).pitched_zeros::<u32>(8, 8).unwrap();
    rig.sync(&home);
    drop(hold);
    assert_eq!(*corner.read().unwrap(), [54, 55, 62, 63]);
}

fn copies_of_pinned_rows_can_be_captured<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let mut image = pool.device(&stream).pitched_zeros::<u8>(2, 2).unwrap();
    let rows = pool.pinned().copy_of(&[1, 2, 0, 3, 4]).unwrap();
    rig.begin_capture(&stream);
    image.upload(&rows, 3, &stream).unwrap();
    assert!(matches!(image.copy_from_slice(&[9; 4], 2, &stream), Err(Error::Unsupported(_))));
    let graph = rig.end_capture(&stream);
    rig.replay(&graph);
    assert_eq!(image.to_vec().unwrap(), [1, 2, 3, 4]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_region_is_a_kernels_argument() {
    let rig = Gpu::new();
    let (pool, home, abroad) = (rig.pool(), rig.stream(), rig.stream());
    let mut image = pool.device(&home).pitched_zeros::<u32>(3, 2).unwrap();
    let mut region = image.region_mut(1.., 1..);
    rig.spin(&abroad, std::time::Duration::from_millis(20));
    let mut launch = abroad.launch_builder(&rig.kernels.stamp);
    // SAFETY: the arguments are the kernel's, and the region's row has two words.
    unsafe { launch.arg(&mut region).arg(&2_usize).arg(&7_u32).launch(Gpu::GRID) }.unwrap();
    drop(region);
    assert_eq!(image.to_vec().unwrap(), [0, 0, 0, 0, 7, 8]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_driver_takes_any_run_of_rows_as_a_texture() {
    let rig = Gpu::new();
    let (pool, stream) = (rig.pool(), rig.stream());
    let _misalign = pool.device(&stream).zeros::<u8>(1).unwrap();
    let image = pool.device(&stream).pitched_zeros::<u8>(648, 488).unwrap();
    rig.context.bind_to_thread().unwrap();
    for rows in [image.region(.., ..), image.region(..100, 3..)] {
        // SAFETY: zero is valid for every field, and the description is of live memory.
        unsafe {
            let mut resource: sys::CUDA_RESOURCE_DESC = std::mem::zeroed();
            resource.resType = sys::CUresourcetype::CU_RESOURCE_TYPE_PITCH2D;
            let plane = &mut resource.res.pitch2D;
            (plane.devPtr, plane.pitchInBytes) = (rows.address(), rows.pitch());
            (plane.width, plane.height, plane.numChannels) = (rows.width(), rows.height(), 1);
            plane.format = sys::CUarray_format::CU_AD_FORMAT_UNSIGNED_INT8;
            let (mut texture, sampling) = (0, std::mem::zeroed());
            sys::cuTexObjectCreate(&mut texture, &resource, &sampling, std::ptr::null())
                .result()
                .unwrap();
            sys::cuTexObjectDestroy(texture).result().unwrap();
        }
    }
}
