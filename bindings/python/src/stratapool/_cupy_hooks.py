"""CuPy's pinned memory, captures, streams and IPC handles. Importing this imports CuPy."""

import functools
import gc
from ctypes import c_void_p
from typing import Any

import cupy
import numpy

from . import _native, _sharing
from ._cupy_memory import OutOfMemoryError, keep_stream
from ._native import check, library
from ._pool import locate, stats
from ._settings import trim_to

# For each live pinned block, the streams that its free will use. CuPy destroys a stream with its
# last reference. These are not held by the block's owner, since the collector finalises the objects
# of a dead cycle in any order.
_streams: dict[int, list[Any]] = {}


class PinnedOutOfMemoryError(OutOfMemoryError, cupy.cuda.runtime.CUDARuntimeError):  # type: ignore[misc]
    """Also the runtime's error, on which CuPy copies without pinning."""

    status = 2  # cudaErrorMemoryAllocation


class _Block:
    """Pinned memory, which is freed when this goes."""

    __slots__ = ("ptr", "size")

    # The module's names may be gone by the time that the interpreter's exit frees a block.
    _table = _streams
    _library = library

    def __init__(self, ptr: int, size: int) -> None:
        self.ptr, self.size = ptr, size
        self._table[ptr] = []

    def __del__(self) -> None:
        # The entry goes first, since another thread may get the same address right after the free.
        streams = self._table.pop(self.ptr)
        status = self._library.stratapool_free_host(self.ptr)
        del streams
        if status:
            check(status)


class PinnedMemoryPool(cupy.cuda.PinnedMemoryPool):  # type: ignore[misc]
    """What `cupy.get_default_pinned_memory_pool()` gives."""

    def malloc(self, size: int) -> Any:
        """Allocate pinned memory, which counts towards the current device's pool."""
        pointer, device = c_void_p(), cupy.cuda.runtime.getDevice()
        status = library.stratapool_alloc_pinned(pointer, size, device)
        if status == _native.OUT_OF_MEMORY:
            # Arrays in dead cycles may hold what is needed.
            gc.collect()
            status = library.stratapool_alloc_pinned(pointer, size, device)
        if status == _native.OUT_OF_MEMORY:
            raise PinnedOutOfMemoryError(size, f"stratapool: {_native.last_error()}")
        check(status)
        memory = _Block(pointer.value, size) if pointer.value else cupy.cuda.PinnedMemory(0)
        return cupy.cuda.PinnedMemoryPointer(memory, 0)

    def n_free_blocks(self) -> int:
        """Idle pages can move, so together they count as one block."""
        return int(stats().pinned.cached_bytes > 0)

    def free_all_blocks(self) -> None:
        for device in range(cupy.cuda.runtime.getDeviceCount()):
            trim_to(0, device, pinned=True)


def route_ipc() -> None:
    """Have CuPy's calls for IPC handles take the pool's memory too."""
    runtime = cupy.cuda.runtime
    get, open_, close = runtime.ipcGetMemHandle, runtime.ipcOpenMemHandle, runtime.ipcCloseMemHandle

    @functools.wraps(get)
    def get_handle(devPtr: int) -> Any:
        shared = _sharing.share(devPtr)
        return shared[0] if shared else get(devPtr)

    @functools.wraps(open_)
    def open_handle(handle: bytes, *flags: int, **options: int) -> Any:
        return _sharing.open_handle(handle, runtime.getDevice()) or open_(handle, *flags, **options)

    @functools.wraps(close)
    def close_handle(devPtr: int) -> None:
        if not _sharing.close(devPtr):
            close(devPtr)

    runtime.ipcGetMemHandle, runtime.ipcOpenMemHandle = get_handle, open_handle
    runtime.ipcCloseMemHandle = close_handle


def announce_captures() -> None:
    """Have CuPy's streams tell the pool of their captures, which a context's fence would break."""
    streams = cupy.cuda.stream._BaseStream
    begin, end = streams.begin_capture, streams.end_capture

    @functools.wraps(begin)
    def begin_capture(self: Any, *arguments: Any, **options: Any) -> Any:
        library.stratapool_framework_capture_begins()
        try:
            return begin(self, *arguments, **options)
        except BaseException:
            library.stratapool_framework_capture_ended()
            raise

    @functools.wraps(end)
    def end_capture(self: Any) -> Any:
        try:
            return end(self)
        finally:
            library.stratapool_framework_capture_ended()

    streams.begin_capture, streams.end_capture = begin_capture, end_capture


def record_stream(array: Any, stream: Any) -> None:
    """See `stratapool.cupy.record_stream`."""
    if not isinstance(getattr(stream, "ptr", None), int):
        raise TypeError(f"expected a CuPy stream, not {type(stream).__name__}")
    if not isinstance(array, cupy.ndarray | numpy.ndarray):
        raise TypeError(f"expected a CuPy or NumPy array, not {type(array).__name__}")
    if array.size == 0:
        return
    if isinstance(array, cupy.ndarray):
        start, is_known = array.data.mem.ptr, keep_stream(array.data.mem, stream)
    else:
        block = locate(array.ctypes.data)
        start = block.address if block else 0
        is_known = start in _streams
        if is_known and not any(stream is known for known in _streams[start]):
            _streams[start].append(stream)
    if not is_known:
        raise ValueError("CuPy did not get this array's memory from stratapool")
    check(library.stratapool_record_stream_until_free(start, stream.ptr))
