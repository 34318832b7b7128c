"""IPC handles for the pool's device memory, whose mapped pages the driver has none for."""

import ctypes

from . import _native
from ._native import check, library

HANDLE_SIZE = 64


def share(address: int) -> tuple[bytes, int] | None:
    """Return a handle and the address's offset from where it opens, or None to ask the driver."""
    handle, offset = ctypes.create_string_buffer(HANDLE_SIZE), ctypes.c_size_t()
    status = library.stratapool_framework_share(address, handle, offset)
    if status in (_native.UNKNOWN_POINTER, _native.UNSUPPORTED):
        return None
    check(status)
    return handle.raw, offset.value


def open_handle(handle: bytes, device: int) -> int | None:
    """Map another process's block and return its address, or None for a handle of the driver's."""
    if len(handle) != HANDLE_SIZE:
        return None
    address = ctypes.c_size_t()
    status = library.stratapool_framework_open_shared(handle, device, address)
    if status == _native.UNSUPPORTED:
        return None
    check(status)
    return address.value


def close(address: int) -> bool:
    """Unmap a block once the device is idle. Return False if `open_handle` did not map it."""
    status = library.stratapool_framework_close_shared(address)
    if status == _native.UNKNOWN_POINTER:
        return False
    check(status)
    return True
