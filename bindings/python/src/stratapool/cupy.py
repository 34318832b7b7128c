"""Put CuPy's device and pinned memory on the pool."""

from typing import Any

from ._errors import Error
from ._probe import driver_has_started, require_gpu

__all__ = ["install", "record_stream"]

_installed = False


def install() -> None:
    """Make CuPy allocate its device and pinned memory from the pool. A second call does nothing.

    It does not start CUDA. Arrays that exist already stay where they are.

    Raises:
        NoGpuError: There is no driver or device.
    """
    global _installed
    if _installed:
        return
    require_gpu()
    import cupy

    from . import _cupy_hooks, _cupy_memory

    # To ask CuPy's pools anything would start the driver. Until that has started, they are empty.
    if driver_has_started():
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
    _cupy_hooks.announce_captures()
    _cupy_hooks.route_ipc()
    _cupy_memory.watch_memory_hooks()
    cupy._default_memory_pool = device = _cupy_memory.MemoryPool()
    cupy._default_pinned_memory_pool = pinned = _cupy_hooks.PinnedMemoryPool()
    cupy.cuda.set_allocator(device.malloc)
    cupy.cuda.set_pinned_memory_allocator(pinned.malloc)
    _installed = True


def record_stream(array: Any, stream: Any) -> None:
    """Keep an array's memory from reuse until all that `stream` has queued by its free has run.

    Use it where an array may be dropped while work on another stream than the one that it was made
    on, or any transfer of a pinned array, is still queued. It orders nothing.

    Args:
        array: A CuPy array, or a NumPy array in pinned memory from CuPy. A view will do.
        stream: A CuPy stream.

    Raises:
        ValueError: CuPy did not get the array's memory from the pool.
    """
    if not _installed:
        raise Error("call stratapool.cupy.install() first")
    from . import _cupy_hooks

    _cupy_hooks.record_stream(array, stream)
