"""CuPy on the pool, alone and beside PyTorch."""

import gc
import pickle
import sys

import pytest
import stratapool
from isolation import MIB, isolated

SPIN = """
extern "C" __global__ void spin() {
    for (long long start = clock64(); clock64() - start < 500000000;) {}
}
"""


def pooled_cupy():
    """CuPy, and a function that keeps the current stream busy for about a quarter of a second."""
    stratapool.cupy.install()
    import cupy

    kernel = cupy.RawKernel(SPIN, "spin")
    return cupy, lambda: kernel((1,), (1,), ())


@isolated()
def test_pinned_transfers_on_several_streams():
    cupy, _ = pooled_cupy()
    import cupyx

    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(4)]
    results = []
    for step in range(64):
        with streams[step % 4] as stream:
            sent = cupyx.empty_pinned(MIB + step * 1000, "int32")
            sent[:] = step
            on_device = cupy.empty(sent.shape, sent.dtype)
            on_device.set(sent)
            stratapool.cupy.record_stream(sent[1:], stream)
            received = cupyx.empty_like_pinned(sent)
            results.append((on_device * 3 + 1).get(out=received, blocking=False))
    cupy.cuda.Device().synchronize()
    assert all((result == step * 3 + 1).all() for step, result in enumerate(results))
    assert stratapool.locate(results[0].ctypes.data).residency == "pinned"
    assert cupy.asarray(results[5].copy()).sum().item() == 16 * results[5].size
    assert cupy.empty(0).size == cupyx.empty_pinned(0).size == 0


@isolated()
def test_record_stream_protects_device_and_pinned_arrays():
    cupy, spin = pooled_cupy()
    import cupyx

    home, side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)

    def filled(empty, value: int):
        array = empty(MIB, "int32")
        array.fill(value)
        return array

    def copy_survives(empty, record: bool) -> bool:
        with home:
            source, copy = filled(empty, 1), filled(cupy.empty, 0)
            home.synchronize()
            if record:
                stratapool.cupy.record_stream(source, side)
            address = source.data.ptr if empty is cupy.empty else source.ctypes.data
            with side:
                spin()
                cupy.cuda.runtime.memcpyAsync(copy.data.ptr, address, copy.nbytes, 4, side.ptr)
            del source
            successors = [filled(empty, 2) for _ in range(4)]
            cupy.cuda.Device().synchronize()
            return bool((copy == 1).all()) and bool((successors[0] == 2).all())

    for empty in (cupy.empty, cupyx.empty_pinned):
        # The first round loads the kernels, which can wait for the GPU.
        copy_survives(empty, record=True)
        assert copy_survives(empty, record=True)
        assert not copy_survives(empty, record=False), "the test cannot see early reuse"

    import numpy

    with pytest.raises(ValueError, match="did not get"):
        stratapool.cupy.record_stream(numpy.ones(3), side)
    with pytest.raises(TypeError, match="CuPy stream"):
        stratapool.cupy.record_stream(cupy.ones(3), side.ptr)


@isolated()
def test_streams_come_and_go_while_their_work_and_arrays_last():
    cupy, spin = pooled_cupy()
    sums = cupy.zeros(12, "int64")
    cupy.cuda.Device().synchronize()
    for step in range(12):
        with cupy.cuda.Stream(non_blocking=True):
            scratch = cupy.full(MIB, step, "int64")
            if step % 2:
                spin()
            scratch.sum(out=sums[step])
            del scratch
    cupy.cuda.Device().synchronize()
    assert sums.tolist() == [step * MIB for step in range(12)]

    with cupy.cuda.Stream() as stream:
        cycle = [stream, cupy.ones(MIB)]
    cycle.append(cycle)
    del stream, cycle, sums
    gc.collect()
    cupy.cuda.Device().synchronize()
    stratapool.trim()
    assert stratapool.stats().device.reserved_bytes == 0


@isolated()
def test_capture_and_the_per_thread_stream():
    cupy, _ = pooled_cupy()
    given = cupy.ones(MIB)
    with cupy.cuda.Stream.ptds:
        assert ((given + 1) * 2).sum().item() == 4 * MIB
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result = (given + 1) * 2
        graph = stream.end_capture()
        bystander = cupy.zeros(MIB)
        given.fill(4)
        graph.launch()
        assert (result == 10).all() and (bystander == 0).all()


@isolated(STRATAPOOL_DEVICE_LIMIT="256MiB", STRATAPOOL_PINNED_LIMIT="16MiB")
def test_running_out_raises_cupys_error_and_the_program_goes_on():
    cupy, _ = pooled_cupy()
    import cupyx

    gc.disable()
    cycle = [cupy.ones(200 * MIB, "uint8")]
    cycle.append(cycle)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=f"limit.*{256 * MIB} B") as caught:
        cupy.ones(200 * MIB, "uint8")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(MemoryError, match="pinned"):
        cupyx.empty_pinned(32 * MIB, "uint8")
    del cycle
    assert cupy.ones(200 * MIB, "uint8")[-1].item() == 1


@isolated()
def test_installing_late_and_the_default_pools_figures():
    import cupy
    import cupyx

    early = cupy.empty(10)
    stratapool.cupy.install()
    pool, late = cupy.get_default_memory_pool(), cupy.empty(10)
    assert stratapool.locate(late.data.ptr).requested_bytes == 80
    assert cupy.cuda.get_allocator() == pool.malloc and pool.used_bytes() == 1024
    cupy.empty(100 * MIB, "uint8")
    assert pool.free_bytes() == pool.total_bytes() - 1024 >= 100 * MIB
    del early, late
    pool.free_all_blocks()
    assert pool.total_bytes() == pool.n_free_blocks() == 0
    cupyx.empty_pinned(MIB)
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    assert stratapool.stats().pinned.reserved_bytes == 0
    with pytest.raises(OverflowError):
        cupy.cuda.alloc(-1)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.cuda.alloc(1 << 40)


@isolated(CUPY_GPU_MEMORY_LIMIT=str(64 * MIB))
def test_cupys_limit_counts_its_own_arrays():
    cupy, _ = pooled_cupy()
    pool, first = cupy.get_default_memory_pool(), cupy.empty(40 * MIB, "uint8")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to: 67,108,864"):
        cupy.empty(40 * MIB, "uint8")
    pool.set_limit(size=80 * MIB)
    assert pool.get_limit() == first.size + cupy.empty(40 * MIB, "uint8").size
    pool.set_limit(size=MIB)
    with pytest.raises(MemoryError):
        cupy.empty(1)
    pool.set_limit(size=0)
    assert cupy.empty(100 * MIB, "uint8").data.ptr and stratapool.stats().device.limit_bytes is None


@isolated()
def test_memory_hooks_hear_of_each_block():
    cupy, _ = pooled_cupy()
    hook, heard = cupy.cuda.MemoryHook(), []
    events = [
        f"{it}_{when}process" for it in ("malloc", "alloc", "free") for when in ("pre", "post")
    ]
    for event in events:
        setattr(hook, event, lambda event=event, **facts: heard.append((event, facts)))
    with hook:
        array = cupy.empty(1000, "uint8")
        facts = {"device_id": 0, "mem_size": 1024, "mem_ptr": array.data.ptr}
        facts["pmem_id"] = id(array.data.mem)
        del array
    cupy.empty(1)
    assert [event for event, _ in heard] == [events[it] for it in (0, 2, 3, 1, 4, 5)]
    assert heard[3][1] == facts | {"size": 1000} and heard[5][1] == facts


@isolated()
def test_the_frameworks_reuse_each_others_memory_and_exit_cleanly():
    cupy, _ = pooled_cupy()
    stratapool.torch.install()
    import cupyx
    import torch

    size = 512 * MIB
    tensor = torch.ones(size, dtype=torch.uint8, device="cuda")
    address, reserved = tensor.data_ptr(), stratapool.stats().device.reserved_bytes
    del tensor
    array = cupy.full(size, 2, "uint8")
    assert array.data.ptr == address
    del array
    assert torch.empty(size, dtype=torch.uint8, device="cuda").data_ptr() == address
    assert stratapool.stats().device.peak_reserved_bytes == reserved

    # Across streams too, once the work is over.
    for _ in range(3):
        with cupy.cuda.Stream():
            cupy.full(size, 2, "uint8")
        cupy.cuda.Device().synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.ones(size, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
    assert stratapool.stats().device.peak_reserved_bytes <= 2 * reserved

    borrowed = torch.from_dlpack(cupy.arange(100)[10:])
    borrowed.record_stream(torch.cuda.Stream())
    assert borrowed.sum().item() == cupy.from_dlpack(borrowed).sum().item() == sum(range(10, 100))

    with cupy.cuda.Stream(), torch.cuda.stream(torch.cuda.Stream()):
        sys.freed_at_exit = cupy.ones(9), cupyx.zeros_pinned(9), torch.ones(9, device="cuda")
