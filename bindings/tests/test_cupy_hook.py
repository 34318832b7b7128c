"""CuPy's hook on the simulated driver, where CuPy cannot run: these classes stand in for it."""

import collections
import sys
import types
import weakref

import pytest
import stratapool
from c_api import new_stream
from isolation import MIB, isolated

pytestmark = pytest.mark.usefixtures("sim_driver")


class Stream:
    def __init__(self) -> None:
        self.ptr = new_stream().value


class UnownedMemory:
    def __init__(self, ptr, size, owner, device) -> None:
        self.ptr, self.size, self._owner = ptr, size, owner


class MemoryPointer:
    def __init__(self, mem, offset) -> None:
        self.mem, self.ptr = mem, mem.ptr + offset


class MemoryPool:
    limit = 0

    def set_limit(self, size, fraction) -> None:
        self.limit = size

    def get_limit(self) -> int:
        return self.limit

    def used_bytes(self, stream=None) -> int:
        return 0

    free_bytes = free_all_blocks = used_bytes


class MemoryHook:
    active = {}

    def __init__(self) -> None:
        self.heard = collections.defaultdict(list)

    def __enter__(self):
        return self.active.setdefault("name", self)

    def __exit__(self, *_) -> None:
        self.active.clear()

    def __getattr__(self, event):
        return lambda **facts: self.heard[event].append(facts)


def start():
    """Return the hook's module, its pool, and a list whose last item is the current stream."""
    space, streams = types.SimpleNamespace, [Stream()]
    cuda = space(
        runtime=space(getDevice=lambda: 0),
        get_current_stream=lambda device: streams[-1],
        memory=space(OutOfMemoryError=MemoryError),
        memory_hook=space(get_memory_hooks=lambda: MemoryHook.active),
        **{it.__name__: it for it in (UnownedMemory, MemoryPointer, MemoryPool, MemoryHook)},
    )
    sys.modules["cupy"] = space(cuda=cuda, get_default_memory_pool=MemoryPool)
    from stratapool import _cupy_memory

    _cupy_memory.watch_memory_hooks()
    return _cupy_memory, _cupy_memory.MemoryPool(), streams


@isolated(STRATAPOOL_DEVICE_LIMIT="64MiB")
def test_counts_limits_and_failures():
    _, pool, _ = start()
    block = pool.malloc(1000)
    assert stratapool.locate(block.ptr).requested_bytes == 1000
    assert pool.used_bytes() == block.mem.size == 1024
    with pytest.raises(MemoryError, match="stratapool: out of memory"):
        pool.malloc(65 * MIB)
    for size, error in ((-1, OverflowError), (1.5, TypeError), (2**64 - 1, MemoryError)):
        with pytest.raises(error):
            pool.malloc(size)
    pool.set_limit(2048)
    with pytest.raises(MemoryError):
        pool.malloc(1025)
    assert pool.malloc(1024).ptr != block.ptr
    del block
    assert pool.used_bytes() == 0 < pool.free_bytes()
    pool.free_all_blocks()
    assert pool.total_bytes() == 0


@isolated()
def test_a_block_keeps_its_streams():
    module, pool, streams = start()
    block, user = pool.malloc(1), Stream()
    assert module.keep_stream(block.mem, user) and not module.keep_stream(object(), user)
    kept = weakref.WeakSet([streams.pop(), user])
    del user
    assert len(kept) == 2
    del block
    assert len(kept) == 0


@isolated()
def test_memory_hooks_hear_of_a_free_during_an_exception():
    _, pool, _ = start()
    with MemoryHook() as hook, pytest.raises(ZeroDivisionError):
        print(pool.malloc(1), 1 / 0)
    pool.malloc(1)
    (made,), (freed,) = hook.heard["malloc_postprocess"], hook.heard["free_postprocess"]
    assert made == freed | {"size": 1} and len(hook.heard) == 6
