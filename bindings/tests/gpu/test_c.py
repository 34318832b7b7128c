"""The C library on the real driver."""

import subprocess
import threading
from ctypes import CFUNCTYPE, c_void_p

import stratapool
from c_api import allocate, call, cuda, new_stream
from isolation import BINDINGS, MIB, build, isolated


def test_the_example(tmp_path):
    source = BINDINGS / "c" / "examples" / "round_trip.c"
    libraries = ["-lstratapool_c", "-L/usr/local/cuda/lib64/stubs", "-lcuda"]
    output = subprocess.check_output([build("cc", source, tmp_path / "example", *libraries)])
    assert output.startswith(b"1048576 of 1048576 numbers came back\n")


@isolated()
def test_streams_are_destroyed_with_work_queued_and_blocks_live():
    size, go = 2 * MIB, threading.Event()
    hold = CFUNCTYPE(None, c_void_p)(lambda _: go.wait(60))
    old, other = new_stream(), new_stream()
    busy, lasting = allocate("device", size, 0, old), allocate("device", size, 0, old)
    # The first event makes a stream, which should not happen while a callback is blocked.
    call("record_stream", lasting, other)
    cuda("cuLaunchHostFunc", old, hold, None)
    call("free_device", busy, old)
    threading.Timer(5, go.set).start()
    cuda("cuStreamDestroy_v2", old)
    new = new_stream()
    fresh = allocate("device", size, 0, new)
    assert abs(fresh - busy) >= size or go.is_set()
    go.set()
    cuda("cuCtxSynchronize")

    call("free_device", fresh, new)
    cuda("cuStreamDestroy_v2", new)
    call("free_device", lasting, other)
    cuda("cuCtxSynchronize")
    stratapool.trim()
    assert stratapool.stats().device.reserved_bytes == 0
