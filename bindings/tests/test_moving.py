"""Partitions that sleep, growable blocks and overflow, on the simulated driver."""

import ctypes
import subprocess
import sys
from ctypes import c_size_t, c_void_p

import pytest
import stratapool
from c_api import INVALID_ARGUMENT, OUT_OF_MEMORY, allocate, call, cuda, new_stream, refusal
from isolation import MIB, isolated
from stratapool._native import last_error, library

pytestmark = pytest.mark.usefixtures("sim_driver")

UNSUPPORTED, ASLEEP = 8, 12


def fill(address, value, size):
    cuda("cuMemsetD8Async", c_void_p(address), value, c_size_t(size), None)


def read(address, size):
    host = ctypes.create_string_buffer(size)
    cuda("cuMemcpyAsync", host, c_void_p(address), c_size_t(size), None)
    cuda("cuCtxSynchronize")
    return host.raw


@isolated(STRATAPOOL_DEVICE_LIMIT="64MiB")
def test_two_models_that_do_not_fit_together_take_turns():
    new_stream()
    models = []
    for value in (1, 2):
        with stratapool.Partition(f"model {value}") as model:
            weights = allocate("device", 40 * MIB, 0, None)
        fill(weights, value, 40 * MIB)
        model.sleep()
        models.append((model, weights, value))
    for model, weights, value in models * 2:
        assert stratapool.locate(weights).residency == "asleep"
        model.wake()
        assert read(weights + 40 * MIB - 4, 4) == bytes([value] * 4)
        assert model.usage().live_bytes == stratapool.stats().device.reserved_bytes == 40 * MIB
        with pytest.raises(stratapool.Error, match="out of memory"):
            models[2 - value][0].wake()
        model.sleep()
    with models[0][0]:
        assert refusal("device", 1, 0, None) == ASLEEP
    models[0][0].discard()
    models[0][0].wake()
    assert read(models[0][1], 4) == bytes(4)


@isolated()
def test_a_stream_is_in_the_partition_that_it_entered_last_until_it_leaves():
    stream, other = new_stream(), new_stream()
    for name in (b"outer", b"inner"):
        call("partition_enter", name, 0, stream)
    allocate("device", 100, 0, stream)
    allocate("device", 1, 0, other)
    call("partition_leave", b"inner", 0, stream)
    allocate("device", 200, 0, stream)
    live = [stratapool.Partition(name).usage().live_bytes for name in ("inner", "outer")]
    assert live == [100, 200]
    assert library.stratapool_partition_leave(b"inner", 0, stream) != 0
    assert "has not entered" in last_error()
    assert library.stratapool_partition_wake(None, 0) == INVALID_ARGUMENT
    assert library.stratapool_partition_wake(b"\xff", 0) == INVALID_ARGUMENT


@isolated()
def test_a_block_grows_in_place_and_is_freed_with_its_object():
    new_stream()
    block = stratapool.Growable(8 * MIB)
    block.resize(4)
    fill(block.address, 7, 4)
    block.resize(2)
    block.resize(5 * MIB)
    assert read(block.address, 4) == bytes([7, 7, 0, 0])
    with pytest.raises(stratapool.Error, match="maximum"):
        block.resize(9 * MIB)
    assert len(block) == stratapool.locate(block.address + MIB).requested_bytes == 5 * MIB
    assert library.stratapool_resize(allocate("device", 1, 0, None), 2) == UNSUPPORTED
    del block
    assert stratapool.stats().device.live_bytes == 1


@isolated(STRATAPOOL_HEAP_MODE="segments")
def test_segment_mode_says_what_it_cannot_do():
    for attempt in (stratapool.Partition("p").sleep, lambda: stratapool.Growable(1)):
        with pytest.raises(stratapool.Error, match="segments"):
            attempt()


def test_overflow_is_announced_once_and_counted():
    script = f"""
import sys; sys.path[:0] = {sys.path!r}
import test_moving; test_moving.overflow()"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("stands in for the device's") == 1


def overflow():
    stratapool.set_device_limit(4 * MIB)
    stratapool.set_overflow_limit(8 * MIB)
    blocks = [allocate("device", 4 * MIB, 0, None) for _ in range(3)]
    assert refusal("device", MIB, 0, None) == OUT_OF_MEMORY
    assert [stratapool.locate(it).residency for it in blocks] == ["device", "overflow", "overflow"]
    assert stratapool.stats().overflow.live_bytes == 8 * MIB
