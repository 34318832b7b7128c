"""Put PyTorch's device and pinned memory on the pool."""

import ctypes
import functools
import os
import threading
import warnings
from pathlib import Path
from typing import Any

from . import _adapter, _native, _torch_hook
from ._errors import NoGpuError
from ._probe import require_gpu

__all__ = ["install"]

_LOST = (
    "pinned memory, memory statistics, snapshots and history, the profiler's view of memory, the"
    " memory fraction, MemPool, scratch that graphs share, torch.compile's CUDA graphs,"
    " cudnn.benchmark, and sending CUDA tensors to other processes"
)
# With either, NCCL registers every segment, whose pages must then stay where they are.
_NCCL_SWITCHES = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)

_installed = False
# Any thread that receives a tensor installs.
_installing = threading.Lock()


def install() -> None:
    """Make PyTorch allocate its device and pinned memory from the pool. A second call does nothing.

    It does not start CUDA. Tensors that exist already stay where they are.

    Raises:
        NoGpuError: There is no driver or device, or this PyTorch was built without CUDA.
        TooLateError: There is no adapter for this PyTorch, and it has started CUDA already.
    """
    global _installed
    with _installing:
        if not _installed:
            _install()
            _installed = True


def _install() -> None:
    require_gpu()
    import torch

    if torch.version.cuda is None:
        raise NoGpuError(f"PyTorch {torch.__version__} has no CUDA support: install a CUDA build")
    if problem := _install_adapter(torch):
        warnings.warn(
            f"stratapool cannot replace the whole allocator of PyTorch {torch.__version__}"
            f" ({problem}). It falls back to the pluggable one, which lacks {_LOST}",
            stacklevel=3,
        )
        _torch_hook.install()


def _install_adapter(torch: Any) -> str | None:
    """Return what stood in the way, if anything did."""
    if not torch.compiled_with_cxx11_abi():
        return "it was built with the old C++ ABI"
    try:
        path = _adapter.find_or_build(_native.HOME, Path(torch.__file__).parent)
        adapter = ctypes.CDLL(str(path))
    except (_adapter.BuildError, OSError) as error:
        return f"building or loading the adapter failed: {error}"
    switches = (os.environ.get(name, "").lower() for name in _NCCL_SWITCHES)
    keeps_segments = any(value in ("1", "y", "yes", "t", "true") for value in switches)
    adapter.stratapool_torch_install.restype = ctypes.c_bool
    if not adapter.stratapool_torch_install(ctypes.c_bool(keeps_segments)):
        return f"its allocator is {torch.cuda.get_allocator_backend()}, and not the native one"
    _mark_shared_handles(torch.UntypedStorage)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()
    return None


class _Handle(bytes):
    """An IPC handle that installs the pool where it is unpickled, since only that can open it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (bytes(self),)


def _receive(handle: bytes) -> bytes:
    install()
    return handle


def _mark_shared_handles(storage_type: Any) -> None:
    share = storage_type._share_cuda_

    @functools.wraps(share)
    def share_cuda(*arguments: Any, **options: Any) -> tuple[Any, ...]:
        device, handle, *rest = share(*arguments, **options)
        return device, handle and _Handle(handle), *rest

    storage_type._share_cuda_ = share_cuda
