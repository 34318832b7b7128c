"""Numba on the pool."""

import numpy
import pytest
import stratapool
from isolation import MIB, isolated


@isolated(NUMBA_CUDA_MEMORY_MANAGER="stratapool.numba")
def test_a_view_keeps_its_block():
    from numba import cuda

    stream = cuda.stream()
    view = cuda.to_device(numpy.arange(1024.0), stream)[512:]
    assert stratapool.locate(view.__cuda_array_interface__["data"][0]).requested_bytes == 8192
    view[:256].copy_to_device(view[256:], stream)
    stream.synchronize()
    assert view.copy_to_host().tolist() == list(range(768, 1024)) * 2


@isolated(STRATAPOOL_DEVICE_LIMIT="64MiB")
def test_frees_are_put_off_until_memory_runs_out():
    stratapool.numba.install()
    from numba import cuda

    first = cuda.device_array(40 * MIB, "u1")
    with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="OUT_OF_MEMORY.*limit"):
        cuda.device_array(40 * MIB, "u1")
    del first
    assert stratapool.stats().device.live_bytes == 40 * MIB
    second = cuda.device_array(50 * MIB, "u1")
    assert stratapool.stats().device.live_bytes == second.size
    cuda.current_context().reset()
    assert stratapool.stats().device.live_bytes == 0


@isolated()
def test_installing_too_late():
    from numba import cuda

    cuda.device_array(1)
    with pytest.raises(stratapool.TooLateError):
        stratapool.numba.install()


@pytest.mark.skipif(not hasattr(numpy, "row_stack"), reason="numba-cuda 0.30 needs NumPy 2.4")
@isolated()
def test_a_kernel_runs_on_the_pools_arrays():
    stratapool.numba.install()
    from numba import cuda

    @cuda.jit
    def double(into, values):
        into[cuda.grid(1)] = 2 * values[cuda.grid(1)]

    expected, stream = numpy.arange(MIB, dtype="f8"), cuda.stream()
    values = cuda.to_device(expected, stream)
    for _ in range(30):
        doubled = cuda.device_array_like(values, stream)
        double[MIB // 256, 256, stream](doubled, values)
        values = doubled
    assert stratapool.locate(values.__cuda_array_interface__["data"][0])
    assert (values.copy_to_host() == expected * 2**30).all()
