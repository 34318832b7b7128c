//! What the public types promise beyond their signatures. Most of it is checked by compiling.

use std::fmt::Debug;
use std::sync::Arc;

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use stratapool::*;

/// These come from private fields, so a new field could take them away unnoticed.
const _: () = {
    const fn sent<T: Send + Unpin + Debug>() {}
    const fn shared<T: Send + Sync + Unpin + Debug>() {}
    const fn handle<T: Send + Sync + Unpin + Debug + Clone>() {}
    const fn error<T: std::error::Error + Send + Sync + Clone + Eq + 'static>() {}

    #[expect(dead_code, reason = "it only has to compile")]
    const fn of_backend<B: Backend + Unpin>() {
        handle::<Pool<B>>();
        handle::<DeviceAllocator<B>>();
        handle::<PinnedAllocator<B>>();
        sent::<GpuWorker<B>>();
        shared::<(DeviceBuffer<f32, B>, DeviceView<f32, B>, OnStream<B>)>();
        shared::<(PitchedBuffer<f32, B>, PitchedView<f32, B>, PinnedBuffer<f32, B>)>();
        shared::<PinnedView<f32, B>>();
        shared::<Transfer<PinnedBuffer<f32, B>, DeviceBuffer<f32, B>>>();
    }
    handle::<(Cuda, Sim, HostPool, Builder, Request, Access, StreamToken)>();
    handle::<(Stats, Report, HeapInfo, Allocation, Calls, Timing)>();
    sent::<CpuWorker>();
    shared::<(Block, HostBuffer<f32>, PinnedRead<f32>, PinnedWrite<f32>, Timer)>();
    shared::<(SimStream, SimHold, SimGraph)>();
    error::<Error>();
    error::<OutOfMemory>();
};

#[test]
fn a_pointer_to_an_allocator_is_one() {
    fn owner<'a>(from: impl Allocator<'a>) -> Owner {
        from.allocate(Request::new(1, Access::Cpu)).unwrap().allocation().owner
    }
    let pool = HostPool::new();
    let boxed: Box<dyn Allocator> = Box::new(pool.clone());
    assert_eq!(
        [owner(&pool), owner(boxed), owner(Arc::new(pool.clone()))],
        [const { Owner::Host }; 3]
    );
    assert_eq!(pool.worker("cpu").scope(|scope| owner(scope)), Owner::Worker("cpu".into()));
}

#[test]
fn a_host_buffer_is_iterated_as_a_vector_is() {
    let mut buffer = HostPool::new().copy_of(&[1, 2]).unwrap();
    for value in &mut buffer {
        *value *= 10;
    }
    assert_eq!([3, 4].iter().zip(&buffer).map(|(a, b)| a + b).collect::<Vec<_>>(), [13, 24]);
}

/// A `DriverError` cannot be formatted without a driver, so its codes are compared.
#[test]
fn a_drivers_code_survives_both_conversions() {
    use CUresult::*;
    for code in [
        CUDA_ERROR_OUT_OF_MEMORY,
        CUDA_ERROR_INVALID_DEVICE,
        CUDA_ERROR_INVALID_PTX,
        CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
        CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
    ] {
        assert_eq!(DriverError::from(Error::from(DriverError(code))).0, code);
    }
}
