"""Holding less, and giving back. None of these starts the driver."""

import ctypes
import operator
from collections.abc import Callable

from ._native import NO_LIMIT, check, library


def _size(size: int) -> int:
    if not 0 <= operator.index(size) <= NO_LIMIT:
        raise ValueError(f"{size} is not a number of bytes")
    return operator.index(size)


def _device(device: int) -> int:
    if not 0 <= operator.index(device) < 2**31:
        raise ValueError(f"bad device {device}: give a device's number")
    return operator.index(device)


def _amount(value: float, what: str) -> float:
    if not 0 <= value < 2**63:
        raise ValueError(f"{value} is not {what}")
    return float(value)


def _set_limit(function: Callable[[int, int], int], size: int | None, device: int) -> None:
    check(function(_device(device), NO_LIMIT if size is None else _size(size)))


def set_device_limit(size: int | None, device: int = 0) -> None:
    """Set the most bytes to reserve on a GPU, or None for no limit, and give back the excess.

    Raises:
        Error: Live blocks rule it out. The old limit stays.
    """
    _set_limit(library.stratapool_set_device_limit, size, device)


def set_pinned_limit(size: int | None, device: int = 0) -> None:
    """Do as `set_device_limit` does, for the memory that is pinned for a GPU."""
    _set_limit(library.stratapool_set_pinned_limit, size, device)


def set_slack(share: float) -> None:
    """Past `1 + share` times the live peak, move pages and make streams wait rather than grow.

    Raises:
        Error: The pool has been used already.
    """
    check(library.stratapool_set_slack(_amount(share, "a share, such as 0.05")))


def set_release_after(seconds: float) -> None:
    """Have a background thread return the memory that nothing has needed for this long.

    Raises:
        Error: The pool has been used already.
    """
    check(library.stratapool_set_release_after(_amount(seconds, "a number of seconds")))


def trim_to(size: int, device: int = 0, *, pinned: bool = False) -> int:
    """Return a GPU's idle memory until at most `size` bytes are reserved, and say how many."""
    trim = library.stratapool_trim_pinned_to if pinned else library.stratapool_trim_device_to
    released = ctypes.c_size_t()
    check(trim(_device(device), _size(size), released))
    return released.value


def reset_peaks() -> None:
    """Set the peaks of live and reserved bytes to what they are now."""
    check(library.stratapool_reset_peaks())
