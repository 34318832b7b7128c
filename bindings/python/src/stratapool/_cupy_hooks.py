"""The allocators that CuPy calls. Importing this imports CuPy."""

import functools
import gc
from collections.abc import Callable
from ctypes import c_void_p
from typing import Any

import cupy
import numpy

from . import _native
from ._native import check, library
from ._pool import locate

# For each live block, the streams that its free will use, with the block's own first. CuPy destroys
# a stream with its last reference. These are not held by the block's owner, since the collector
# finalises the objects of a dead cycle in any order.
_streams: dict[int, list[Any]] = {}


class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """CuPy's own exception, with the pool's figures as its text."""

    def __init__(self, size: int, text: str) -> None:
        self._size, self._total, self._limit = size, 0, 0
        self.args = (text,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._size, *self.args)


class PinnedOutOfMemoryError(OutOfMemoryError, cupy.cuda.runtime.CUDARuntimeError):  # type: ignore[misc]
    """Also the runtime's error, on which CuPy copies without pinning."""

    status = 2  # cudaErrorMemoryAllocation


class _Block:
    """Frees its memory when it goes. To CuPy it is pinned memory, or device memory's owner."""

    __slots__ = ("_home", "ptr", "size")

    # The module's names may be gone by the time that the interpreter's exit frees a block.
    _table = _streams
    _library = library

    def __init__(self, ptr: int, size: int, home: Any) -> None:
        self.ptr, self.size = ptr, size
        self._home: int | None = None if home is None else home.ptr
        self._table[ptr] = [] if home is None else [home]

    def __del__(self) -> None:
        # The entry goes first, since another thread may get the same address right after the free.
        streams = self._table.pop(self.ptr)
        if self._home is None:
            status = self._library.stratapool_free_host(self.ptr)
        else:
            status = self._library.stratapool_free_device(self.ptr, self._home)
        del streams
        if status:
            check(status)


def _allocate(
    function: Callable[..., int], error: type[OutOfMemoryError], size: int, *place: int
) -> int:
    pointer = c_void_p()
    status = function(pointer, size, *place)
    if status == _native.OUT_OF_MEMORY:
        # As CuPy's own pool does: arrays in dead cycles may hold what is needed.
        gc.collect()
        status = function(pointer, size, *place)
    if status == _native.OUT_OF_MEMORY:
        raise error(size, f"stratapool: {_native.last_error()}")
    check(status)
    return pointer.value or 0


def allocate_device(size: int) -> Any:
    """Allocate on the current device, in the order of the current stream."""
    device = cupy.cuda.runtime.getDevice()
    stream = cupy.cuda.get_current_stream(device)
    ptr = _allocate(library.stratapool_framework_alloc, OutOfMemoryError, size, device, stream.ptr)
    owner = _Block(ptr, size, stream) if ptr else None
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(ptr, size, owner, device), 0)


def allocate_pinned(size: int) -> Any:
    """Allocate pinned memory, which counts towards the current device's pool."""
    device = cupy.cuda.runtime.getDevice()
    ptr = _allocate(library.stratapool_alloc_pinned, PinnedOutOfMemoryError, size, device)
    memory = _Block(ptr, size, None) if ptr else cupy.cuda.PinnedMemory(0)
    return cupy.cuda.PinnedMemoryPointer(memory, 0)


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
    if isinstance(array, cupy.ndarray):
        start = array.data.mem.ptr
    elif isinstance(array, numpy.ndarray):
        block = locate(array.ctypes.data)
        start = block.address if block else 0
    else:
        raise TypeError(f"expected a CuPy or NumPy array, not {type(array).__name__}")
    if array.size == 0:
        return
    if start not in _streams:
        raise ValueError("CuPy did not get this array's memory from stratapool")
    if not any(stream is known for known in _streams[start]):
        _streams[start].append(stream)
    check(library.stratapool_record_stream_until_free(start, stream.ptr))
