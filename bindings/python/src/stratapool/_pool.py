"""What the pool holds, whichever framework asked for it."""

import ctypes
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from . import _native
from ._native import check, library

Residency = Literal["pageable", "pinned", "device", "overflow", "asleep"]
_RESIDENCIES: dict[int, Residency] = dict(enumerate(get_args(Residency), 1))


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What is held of one kind of memory: live + padding + pending + cached = reserved."""

    live_bytes: int
    """Allocated now, counted as requested."""
    padding_bytes: int
    """What rounding adds to the live bytes."""
    pending_bytes: int
    """Freed, but queued work or a graph can still touch it."""
    cached_bytes: int
    """Ready for reuse."""
    reserved_bytes: int
    """What the pool really holds of the driver's or the system's memory."""
    peak_live_bytes: int
    """The most that was live at once."""
    peak_reserved_bytes: int
    """The most that was reserved at once."""
    total_requested_bytes: int
    """The sum of all requests ever served."""
    limit_bytes: int | None
    """The limit on reserved bytes, if one is set and the pool has been used."""


_NO_USAGE = Usage(**dict.fromkeys(_native.FIGURES, 0), limit_bytes=None)


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What is held of each kind of memory."""

    device: Usage
    pinned: Usage
    pageable: Usage
    overflow: Usage = _NO_USAGE
    """Host memory that stands in for the device's."""


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """One live block."""

    address: int
    requested_bytes: int
    reserved_bytes: int
    residency: Residency
    device: int | None
    """None for host memory."""


def _usage(raw: _native.Usage) -> Usage:
    limit = None if raw.limit_bytes == _native.NO_LIMIT else raw.limit_bytes
    return Usage(**{name: getattr(raw, name) for name in _native.FIGURES}, limit_bytes=limit)


def stats(device: int | None = None) -> Stats:
    """Return the figures of one device's pool, or by default their sums over all devices."""
    if device is not None and not 0 <= operator.index(device) < 2**31:
        raise ValueError(f"bad device {device}: give a device's number, or None for all")
    raw, overflow = _native.Stats(), _native.Usage()
    which = _native.ALL_DEVICES if device is None else device
    check(library.stratapool_stats(which, raw))
    check(library.stratapool_overflow_usage(which, overflow))
    return Stats(
        device=_usage(raw.device),
        pinned=_usage(raw.pinned),
        pageable=_usage(raw.pageable),
        overflow=_usage(overflow),
    )


def report() -> str:
    """Return a report for people of what is where."""
    capacity, length = 1 << 14, ctypes.c_size_t()
    while True:
        text = ctypes.create_string_buffer(capacity)
        check(library.stratapool_report(text, capacity, length))
        if length.value < capacity:
            return text.value.decode()
        capacity = 2 * length.value


def locate(address: int) -> Allocation | None:
    """Return the live block that holds an address, such as a tensor's `data_ptr()`, if one does."""
    address = operator.index(address)
    if not 0 <= address < 2**64:
        raise ValueError(f"{address} is not an address")
    raw = _native.Allocation()
    status = library.stratapool_locate(address, raw)
    if status == _native.UNKNOWN_POINTER:
        return None
    check(status)
    return Allocation(
        address=raw.address,
        requested_bytes=raw.requested_bytes,
        reserved_bytes=raw.reserved_bytes,
        residency=_RESIDENCIES[raw.residency],
        device=None if raw.device < 0 else raw.device,
    )


def trim() -> int:
    """Return idle memory to the driver, and say how many bytes that was.

    Queued work gets 50 ms to finish, so to get everything back, synchronise first.
    """
    released = ctypes.c_size_t()
    check(library.stratapool_trim(released))
    return released.value


def library_dir() -> Path:
    """Return the folder of `stratapool.h` and `libstratapool_c.so`, for building extensions."""
    return _native.HOME
