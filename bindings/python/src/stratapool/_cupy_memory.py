"""CuPy's pool of device memory: all that `cupy_hook.cpp` leaves to Python. This imports CuPy."""

import ctypes
import functools
import gc
import sys
import threading
from typing import Any

import cupy

from . import _native
from ._native import NO_LIMIT, check, library
from ._pool import stats

# The hook looks these up here, and `allocate_slowly` and `tell_of_free` too.
get_device = cupy.cuda.runtime.getDevice
get_current_stream = cupy.cuda.get_current_stream
UnownedMemory = cupy.cuda.UnownedMemory
MemoryPointer = cupy.cuda.MemoryPointer

get_memory_hooks = cupy.cuda.memory_hook.get_memory_hooks
_UNIT = 512
# Beside the C library's statuses.
_OVER_LIMIT = -1


class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """CuPy's own exception, with the pool's figures as its text."""

    def __init__(self, size: int, text: str) -> None:
        self._size, self._total, self._limit = size, 0, 0
        self.args = (text,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._size, *self.args)


class Account(ctypes.Structure):
    """What CuPy has of one device, and may have."""

    _fields_ = (("used_bytes", ctypes.c_size_t), ("most_bytes", ctypes.c_size_t))


_hook = ctypes.PyDLL(str(_native.HOME / "libstratapool_cupy.so"))
_hook.stratapool_cupy_start.argtypes = [ctypes.py_object, ctypes.py_object]
_hook.stratapool_cupy_start.restype = ctypes.py_object
_hook.stratapool_cupy_attempt.argtypes = [ctypes.c_size_t]
_hook.stratapool_cupy_attempt.restype = ctypes.py_object
_hook.stratapool_cupy_account.argtypes = [ctypes.c_size_t]
_hook.stratapool_cupy_account.restype = ctypes.POINTER(Account)
_hook.stratapool_cupy_keep.argtypes = [ctypes.py_object, ctypes.py_object]

# CuPy's own pool. It keeps the arrays that it has, and checks and remembers the limit.
_former = cupy.get_default_memory_pool()


def _account() -> Account:
    account: Account = _hook.stratapool_cupy_account(get_device()).contents
    return account


class MemoryPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """What `cupy.get_default_memory_pool()` gives. Each method is for the current device."""

    def __init__(self) -> None:
        super().__init__()
        self.malloc = _hook.stratapool_cupy_start(sys.modules[__name__], self)

    def used_bytes(self) -> int:
        return int(_account().used_bytes + _former.used_bytes())

    def free_bytes(self) -> int:
        usage = stats(get_device()).device
        return int(usage.cached_bytes + usage.pending_bytes + _former.free_bytes())

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def n_free_blocks(self) -> int:
        """Idle pages can move, so together they count as one block."""
        return int(self.free_bytes() > 0)

    def free_all_blocks(self, stream: Any = None) -> None:
        """Return all idle memory, since none of it is tied to a stream."""
        _former.free_all_blocks(stream)
        check(library.stratapool_framework_empty_cache(get_device()))

    def get_limit(self) -> int:
        return int(_former.get_limit())

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        _former.set_limit(size, fraction)
        _apply_limit()


def _apply_limit() -> None:
    limit = _former.get_limit()
    _account().most_bytes = max(limit - _former.used_bytes(), 1) if limit else NO_LIMIT


def _attempt(size: int) -> Any:
    _apply_limit()
    return _hook.stratapool_cupy_attempt(size)


def _allocate(size: int) -> Any:
    if size == 0:
        return MemoryPointer(cupy.cuda.Memory(0), 0)
    if size > sys.maxsize:
        raise OutOfMemoryError(size, f"stratapool: no device has {size} bytes")
    outcome = _attempt(size)
    if outcome in (_native.OUT_OF_MEMORY, _OVER_LIMIT):
        # As CuPy's own pool does: arrays in dead cycles may hold what is needed.
        gc.collect()
        _former.free_all_blocks()
        outcome = _attempt(size)
    if outcome == _OVER_LIMIT:
        used = _account().used_bytes + _former.used_bytes()
        raise cupy.cuda.memory.OutOfMemoryError(size, used, _former.get_limit())
    if outcome == _native.OUT_OF_MEMORY:
        raise OutOfMemoryError(size, f"stratapool: {_native.last_error()}")
    if isinstance(outcome, int):
        check(outcome)
    return outcome


def _tell(event: str, **facts: int) -> None:
    for hook in get_memory_hooks().values():
        getattr(hook, event)(**facts)


def allocate_slowly(size: int) -> Any:
    """Allocate where the hook's own attempt has failed, or memory hooks may be watching."""
    if not get_memory_hooks():
        return _allocate(size)
    device = get_device()
    facts = {"device_id": device, "mem_size": -(-size // _UNIT) * _UNIT}
    reserved, address, identity = stats(device).device.reserved_bytes, 0, 0
    _tell("malloc_preprocess", size=size, **facts)
    try:
        pointer = _allocate(size)
        address, identity = pointer.ptr, id(pointer.mem)
        # Only now is it known whether the driver was asked for memory.
        if stats(device).device.reserved_bytes > reserved:
            _tell("alloc_preprocess", **facts)
            _tell("alloc_postprocess", mem_ptr=address, **facts)
        return pointer
    finally:
        _tell("malloc_postprocess", size=size, mem_ptr=address, pmem_id=identity, **facts)


def tell_of_free(is_done: int, device: int, size: int, address: int, identity: int) -> None:
    """Call this thread's memory hooks before or after a free."""
    event = "free_postprocess" if is_done else "free_preprocess"
    _tell(event, device_id=device, mem_size=size, mem_ptr=address, pmem_id=identity)


def watch_memory_hooks() -> None:
    """Tell the hook whether any thread has a memory hook, so that requests need not ask."""
    watched: set[int] = set()

    def update() -> None:
        (watched.add if get_memory_hooks() else watched.discard)(threading.get_ident())
        _hook.stratapool_cupy_set_watchers(len(watched))

    def then_update(method: Any) -> Any:
        @functools.wraps(method)
        def wrapper(*arguments: Any) -> Any:
            try:
                return method(*arguments)
            finally:
                update()

        return wrapper

    hooks = cupy.cuda.MemoryHook
    hooks.__enter__, hooks.__exit__ = then_update(hooks.__enter__), then_update(hooks.__exit__)
    update()


def keep_stream(memory: Any, stream: Any) -> bool:
    """Keep a stream alive for as long as some memory. Return False if that is not the hook's."""
    owner = getattr(memory, "_owner", None)
    return bool(_hook.stratapool_cupy_keep(owner, stream))
