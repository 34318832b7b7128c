"""The C library, as `stratapool.h` declares it."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

from ._errors import Error, NoGpuError

HOME = Path(__file__).resolve().parent
NAME = "libstratapool_c.so"

OK = 0
OUT_OF_MEMORY = 1
UNKNOWN_POINTER = 3
NO_DRIVER = 4
NO_DEVICE = 5
UNSUPPORTED = 8
ALL_DEVICES = -1
NO_LIMIT = 2**64 - 1

FIGURES = (
    "live_bytes",
    "padding_bytes",
    "pending_bytes",
    "cached_bytes",
    "reserved_bytes",
    "peak_live_bytes",
    "peak_reserved_bytes",
    "total_requested_bytes",
)


class Usage(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in FIGURES),
        ("limit_bytes", c_uint64),
        ("unused", c_uint64 * 7),
    )


class Stats(ctypes.Structure):
    _fields_ = (
        ("pageable", Usage),
        ("pinned", Usage),
        ("device", Usage),
        ("unused", c_uint64 * 16),
    )


class Allocation(ctypes.Structure):
    _fields_ = (
        ("address", c_size_t),
        ("requested_bytes", c_size_t),
        ("reserved_bytes", c_size_t),
        ("residency", c_int),
        ("device", c_int),
        ("unused", c_uint64 * 4),
    )


def _load() -> ctypes.CDLL:
    # Each copy of the library has its own pools, so one that C code has loaded already comes first.
    try:
        loaded = ctypes.CDLL(NAME, mode=os.RTLD_NOLOAD)
    except OSError:
        loaded = ctypes.CDLL(str(HOME / NAME))
    loaded.stratapool_alloc_device.argtypes = [POINTER(c_void_p), c_size_t, c_int, c_void_p]
    loaded.stratapool_framework_alloc.argtypes = loaded.stratapool_alloc_device.argtypes
    loaded.stratapool_alloc_pinned.argtypes = [POINTER(c_void_p), c_size_t, c_int]
    loaded.stratapool_framework_alloc_idle.argtypes = loaded.stratapool_alloc_pinned.argtypes
    loaded.stratapool_framework_free_when_idle.argtypes = [c_void_p]
    loaded.stratapool_framework_share.argtypes = [c_void_p, c_char_p, POINTER(c_size_t)]
    loaded.stratapool_framework_open_shared.argtypes = [c_char_p, c_int, POINTER(c_size_t)]
    loaded.stratapool_framework_close_shared.argtypes = [c_void_p]
    loaded.stratapool_alloc_pageable.argtypes = [POINTER(c_void_p), c_size_t]
    loaded.stratapool_free_device.argtypes = [c_void_p, c_void_p]
    loaded.stratapool_free_host.argtypes = [c_void_p]
    loaded.stratapool_record_stream.argtypes = [c_void_p, c_void_p]
    loaded.stratapool_record_stream_until_free.argtypes = [c_void_p, c_void_p]
    loaded.stratapool_locate.argtypes = [c_void_p, POINTER(Allocation)]
    loaded.stratapool_stats.argtypes = [c_int, POINTER(Stats)]
    loaded.stratapool_report.argtypes = [c_char_p, c_size_t, POINTER(c_size_t)]
    loaded.stratapool_trim.argtypes = [POINTER(c_size_t)]
    loaded.stratapool_trim_device_to.argtypes = [c_int, c_size_t, POINTER(c_size_t)]
    loaded.stratapool_trim_pinned_to.argtypes = [c_int, c_size_t, POINTER(c_size_t)]
    loaded.stratapool_set_device_limit.argtypes = [c_int, c_size_t]
    loaded.stratapool_set_pinned_limit.argtypes = [c_int, c_size_t]
    loaded.stratapool_set_slack.argtypes = [c_double]
    loaded.stratapool_set_release_after.argtypes = [c_double]
    loaded.stratapool_set_overflow_limit.argtypes = [c_size_t]
    loaded.stratapool_overflow_usage.argtypes = [c_int, POINTER(Usage)]
    loaded.stratapool_alloc_growable.argtypes = loaded.stratapool_alloc_device.argtypes
    loaded.stratapool_resize.argtypes = [c_void_p, c_size_t]
    loaded.stratapool_partition_enter.argtypes = [c_char_p, c_int, c_void_p]
    loaded.stratapool_partition_leave.argtypes = [c_char_p, c_int, c_void_p]
    loaded.stratapool_partition_usage.argtypes = [c_char_p, c_int, POINTER(Usage)]
    loaded.stratapool_device_count.argtypes = [POINTER(c_int)]
    loaded.stratapool_last_error.restype = c_char_p
    loaded.stratapool_version.restype = c_char_p
    return loaded


library = _load()


def last_error() -> str:
    """Say why this thread's latest failed call failed."""
    text: bytes = library.stratapool_last_error()
    return text.decode(errors="replace")


def check(status: int) -> None:
    """Raise the exception that stands for a status."""
    if status != OK:
        raise (NoGpuError if status in (NO_DRIVER, NO_DEVICE) else Error)(last_error())
