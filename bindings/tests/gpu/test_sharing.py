"""Device memory that goes to another process, which has not installed the pool itself."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import stratapool
from isolation import MIB, isolated, run
from test_torch import pooled_torch


def elsewhere(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def double_tensors(tensors) -> list[int]:
    import torch

    for tensor in tensors:
        tensor.copy_(tensor.cpu() * 2)
        tensor.record_stream(torch.cuda.Stream())
    torch.cuda.synchronize()
    return [tensor.storage_offset() for tensor in tensors]


def share_tensors() -> None:
    import torch

    older = torch.full((9,), 1).cuda()
    pooled_torch()
    neighbour, small, large = (torch.full((size,), 1).cuda() for size in (9, 9, 5 * MIB))
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        private = [torch.full((9,), 1).cuda() for _ in range(2)]
    sent = [older, small, large[5:], private[1], small[:0].clone()]
    assert elsewhere(double_tensors, sent) == [0, 0, 5, 0, 0]
    assert [tensor.cpu().unique().tolist() for tensor in sent] == [[2]] * 4 + [[]]
    assert [it.cpu().unique().tolist() for it in (neighbour, large[:5], private[0])] == [[1]] * 3
    del older, neighbour, small, large, private, sent, pool
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == 0


@pytest.mark.parametrize("mode", ["auto", "segments"])
def test_tensors_are_shared_and_not_copied(mode):
    run(share_tensors, STRATAPOOL_HEAP_MODE=mode)


def read_later(message: bytes) -> list[int]:
    return pickle.loads(message).cpu().unique().tolist()


@isolated()
def test_a_sent_tensor_outlives_its_last_reference_here():
    torch = pooled_torch()
    message = bytes(ForkingPickler.dumps(torch.full((MIB,), 7).cuda()))
    torch.cuda.empty_cache()
    successor = torch.full((MIB,), 8).cuda()
    assert elsewhere(read_later, message) == [7]
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == successor.nbytes


def fill_cupy_handle(handle: bytes, size: int) -> None:
    stratapool.cupy.install()
    from cupy.cuda import runtime

    address = runtime.ipcOpenMemHandle(handle)
    runtime.memset(address, 5, size)
    runtime.ipcCloseMemHandle(address)


@isolated()
def test_cupys_ipc_handles():
    stratapool.cupy.install()
    import cupy

    neighbour, array = cupy.zeros(20 * MIB + 512, "u1"), cupy.zeros(20 * MIB, "u1")
    cupy.cuda.Device().synchronize()
    elsewhere(fill_cupy_handle, cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr), array.size)
    assert (array.get() == 5).all() and not neighbour.get().any()


def read_numba_handle(handle) -> list[float]:
    with handle as array:
        return array.copy_to_host().tolist()


@isolated()
def test_numbas_ipc_handles():
    stratapool.numba.install()
    import numpy
    from numba import cuda

    array = cuda.to_device(numpy.arange(5.0))
    assert elsewhere(read_numba_handle, array[2:].get_ipc_handle()) == [2, 3, 4]
