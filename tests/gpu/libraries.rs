//! Pooled buffers, their parts and scratch in cuBLAS, cuRAND and NCCL.

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::curand::CudaRng;
use cudarc::nccl::{Comm, Id, ReduceOp};
use stratapool::prelude::*;

use crate::common::*;

#[test]
#[ignore = "needs a GPU"]
fn cublas_multiplies_across_streams() {
    let rig = Gpu::without_tracking();
    let (pool, home, compute) = (rig.pool(), rig.stream(), rig.stream());
    let blas = CudaBlas::new(compute.clone()).unwrap();
    let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
    let config = GemmConfig {
        transa,
        transb,
        m: 2,
        n: 2,
        k: 2,
        alpha: 1.0,
        lda: 2,
        ldb: 2,
        beta: 0.0,
        ldc: 2,
    };
    let mut product = pool.device(&home).zeros::<f32>(8).unwrap();
    for round in [1.0, 2.0] {
        pool.gpu_worker("gpu", &home).scope(|scratch| {
            let mut factors = scratch.device().zeros(8).unwrap();
            rig.spin(&home, std::time::Duration::from_millis(20));
            let values = [round, 0.0, 0.0, round, 5.0, 6.0, 7.0, 8.0];
            factors.upload(&scratch.staging().copy_of(&values).unwrap(), &home).unwrap();
            let (left, right) = factors.split_at(4);
            // SAFETY: the matrices are 2 by 2.
            unsafe { blas.gemm(config, &left, &right, &mut product.slice_mut(4..)) }.unwrap();
        });
        assert_eq!(
            product.to_vec().unwrap(),
            [0.0, 0.0, 0.0, 0.0, 5.0, 6.0, 7.0, 8.0].map(|x| x * round)
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn curand_fills_as_it_does_a_cuda_slice() {
    let rig = Gpu::new();
    let stream = rig.stream();
    let generator = || CudaRng::new(42, stream.clone()).unwrap();
    let mut theirs = stream.alloc_zeros::<f32>(1000).unwrap();
    generator().fill_with_uniform(&mut theirs).unwrap();
    let expected = stream.clone_dtoh(&theirs).unwrap();
    assert!(expected.iter().all(|&value| value > 0.0));

    let mut ours = stream.pooled_zeros::<f32>(1024).unwrap();
    generator().fill_with_uniform(&mut ours.slice_mut(24..)).unwrap();
    assert_eq!(ours.to_vec().unwrap(), [&[0.0; 24], &expected[..]].concat());
    rig.pool().gpu_worker("gpu", &stream).scope(|scratch| {
        let mut piece = scratch.device().zeros::<f32>(1000).unwrap();
        generator().fill_with_uniform(&mut piece).unwrap();
        assert_eq!(piece.to_vec().unwrap(), expected);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn nccl_reduces_with_one_rank_alone_and_in_a_group() {
    let rig = Gpu::new();
    let (pool, home, stream) = (rig.pool(), rig.stream(), rig.stream());
    let comm = Comm::from_rank(stream.clone(), 0, 1, Id::new().unwrap()).unwrap();
    let source = pool.device(&home).copy_of(&[1.0_f32, 2.0, 3.0, 4.0]).unwrap();
    let mut result = pool.device(&home).zeros::<f32>(4).unwrap();
    comm.all_reduce(&source, &mut result, &ReduceOp::Sum).unwrap();
    assert_eq!(result.to_vec().unwrap(), [1.0, 2.0, 3.0, 4.0]);

    pool.gpu_worker("gpu", &home).scope(|scratch| {
        let piece = scratch.device().copy_of(&[8.0_f32, 9.0]).unwrap();
        let (mut front, mut back) = result.split_at_mut(2);
        comm.all_gather(&source.slice(2..), &mut front).unwrap();
        let mut group = comm.group();
        let (from, to) = (piece.cuda_view(&stream).unwrap(), back.cuda_view_mut(&stream).unwrap());
        group.all_reduce(from, to, &ReduceOp::Sum).unwrap();
    });
    assert_eq!(result.to_vec().unwrap(), [3.0, 4.0, 8.0, 9.0]);
}
