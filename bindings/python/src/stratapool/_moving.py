"""Memory that moves while its address stays: partitions, growable blocks and overflow."""

import ctypes
import sys
import threading
import weakref
from contextlib import ExitStack
from typing import Any

from . import _native
from ._native import check, library
from ._pool import Usage, _usage
from ._settings import _device, _size


def set_overflow_limit(size: int) -> None:
    """Let up to `size` bytes of host memory stand in for each GPU's, when that is full.

    Raises:
        Error: The pool has been used already.
    """
    check(library.stratapool_set_overflow_limit(_size(size)))


def _current_streams(device: int) -> set[int]:
    """Return the default stream, and the current one of each framework that is imported."""
    streams = {0}
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        streams.add(torch.cuda.current_stream(device).cuda_stream)
    if cupy := sys.modules.get("cupy"):
        streams.add(cupy.cuda.get_current_stream(device).ptr)
    return streams


class Partition:
    """A named part of a GPU's pool, with pages of its own. The same name means the same one.

    In a `with` block it serves the default stream, and the streams that were current in PyTorch
    and CuPy as the block began.
    """

    def __init__(self, name: str, device: int = 0) -> None:
        if "\0" in name:
            raise ValueError("a partition's name cannot have a zero character")
        self._place = name.encode(), _device(device)
        self._thread = threading.local()

    def __enter__(self) -> "Partition":
        with ExitStack() as exits:
            for stream in _current_streams(self._place[1]):
                check(library.stratapool_partition_enter(*self._place, stream))
                exits.callback(self._leave, stream)
            vars(self._thread).setdefault("exits", []).append(exits.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.exits.pop().close()

    def _leave(self, stream: int) -> None:
        check(library.stratapool_partition_leave(*self._place, stream))

    def sleep(self) -> None:
        """Wait for the GPU, copy the contents to pinned memory, and give the device memory back.

        Until `wake`, use none of its tensors or arrays: a kernel would fault on them.

        Raises:
            Error: The copy does not fit in pinned memory. The partition is then awake.
        """
        check(library.stratapool_partition_sleep(*self._place))

    def discard(self) -> None:
        """Sleep with no copy: its tensors and arrays wake as zeros."""
        check(library.stratapool_partition_discard(*self._place))

    def wake(self) -> None:
        """Get the memory again, at the same addresses and with its contents.

        Raises:
            Error: It does not fit. The partition still sleeps, and has lost nothing.
        """
        check(library.stratapool_partition_wake(*self._place))

    def usage(self) -> Usage:
        """Return what it holds of the device's memory, which is nothing while it sleeps."""
        raw = _native.Usage()
        check(library.stratapool_partition_usage(*self._place, raw))
        return _usage(raw)


class Growable:
    """Bytes on a GPU that grow and shrink in place, in the order of the default stream.

    `torch.as_tensor` and `cupy.asarray` give a view of its present bytes, which keeps it alive. A
    view stays valid as it grows. Do not use the part of one that a shrink has cut off.
    """

    def __init__(self, max_size: int, device: int = 0) -> None:
        pointer = ctypes.c_void_p()
        most = _size(max_size)
        check(library.stratapool_alloc_growable(pointer, most, _device(device), None))
        if pointer.value is None:
            raise ValueError("a growable block needs a maximum above 0")
        self._address, self._size = pointer.value, 0
        weakref.finalize(self, library.stratapool_free_device, pointer.value, None).atexit = False

    @property
    def address(self) -> int:
        """The first address, which never changes."""
        return self._address

    def __len__(self) -> int:
        return self._size

    def resize(self, size: int) -> None:
        """Change the number of bytes. New ones are zeros.

        Raises:
            Error: That exceeds the maximum, or does not fit. The block is then as it was.
        """
        size = _size(size)
        check(library.stratapool_resize(self._address, size))
        self._size = size

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self._address if self._size else 0, False)
        return {"version": 3, "shape": (self._size,), "typestr": "|u1", "data": data, "stream": 1}
