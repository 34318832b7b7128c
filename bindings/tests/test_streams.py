"""Device and pinned memory through the C library, on the simulated driver."""

import os
import subprocess
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import pytest
import stratapool
from c_api import (
    CONFIG,
    FORKED,
    INVALID_ARGUMENT,
    NO_DEVICE,
    OK,
    OUT_OF_MEMORY,
    allocate,
    call,
    cuda,
    last_error,
    library,
    new_stream,
    refusal,
)
from isolation import BINDINGS, MIB, build, isolated

pytestmark = pytest.mark.usefixtures("sim_driver")
SIZE = 2 * MIB


def pending() -> int:
    stats = stratapool.stats()
    return stats.device.pending_bytes + stats.pinned.pending_bytes


def assert_pending_until_release() -> None:
    assert pending() == SIZE
    cuda("simRelease")
    assert pending() == 0


@isolated()
def test_a_stream_gets_its_own_block_back_at_once():
    for stream in (new_stream(), c_void_p(0), c_void_p(2)):
        cuda("simHold", stream)
        first = allocate("device", SIZE, 0, stream)
        call("free_device", first, stream)
        assert allocate("device", SIZE, 0, stream) == first


@isolated()
def test_device_blocks_are_aligned_for_textures():
    assert {allocate("device", size, 0, None) % 512 for size in range(1, 3000, 100)} == {0}


@isolated()
def test_a_new_stream_with_an_old_handle_does_not_get_busy_blocks():
    old = new_stream()
    cuda("simHold", old)
    busy = allocate("device", SIZE, 0, old)
    call("free_device", busy, old)
    cuda("cuStreamDestroy_v2", old)
    new = new_stream()
    assert new.value == old.value
    fresh = allocate("device", SIZE, 0, new)
    assert abs(fresh - busy) >= SIZE
    call("free_device", fresh, new)
    cuda("simRelease")
    stratapool.trim()
    assert stratapool.stats().device.reserved_bytes == 0


@isolated()
def test_a_block_outlives_the_stream_that_allocated_it():
    home, other = new_stream(), new_stream()
    block = allocate("device", SIZE, 0, home)
    cuda("cuStreamDestroy_v2", home)
    cuda("simHold", other)
    call("free_device", block, other)
    assert_pending_until_release()


@isolated()
def test_a_free_on_a_new_stream_with_the_homes_handle_still_waits_for_the_home():
    home = new_stream()
    block = allocate("device", SIZE, 0, home)
    cuda("simHold", home)
    call("record_stream", block, home)
    cuda("cuStreamDestroy_v2", home)
    new = new_stream()
    assert new.value == home.value
    call("free_device", block, new)
    assert_pending_until_release()


@isolated()
def test_a_recorded_stream_holds_a_block_and_may_then_be_destroyed():
    for kind, place, free in [("device", (0, None), "device"), ("pinned", (0,), "host")]:
        block, user = allocate(kind, SIZE, *place), new_stream()
        cuda("simHold", user)
        call("record_stream", block, user)
        cuda("cuStreamDestroy_v2", user)
        call(f"free_{free}", block, *place[1:])
        assert_pending_until_release()


@isolated()
def test_only_the_lasting_record_covers_later_work():
    user = new_stream()
    for record, expected in [("record_stream", 0), ("record_stream_until_free", SIZE)]:
        block = allocate("device", SIZE, 0, None)
        cuda("simRelease")
        call(record, block, user)
        cuda("simHold", user)
        call("free_device", block, None)
        assert pending() == expected


@isolated()
def test_a_graph_keeps_what_was_allocated_or_freed_in_its_capture():
    stream, graph = new_stream(), c_void_p()
    older = allocate("device", SIZE, 0, stream)
    cuda("cuStreamBeginCapture_v2", stream, 0)
    inner = allocate("device", SIZE, 0, stream)
    call("free_device", inner, stream)
    assert allocate("device", SIZE, 0, stream) == inner
    call("free_device", inner, stream)
    call("free_device", older, stream)
    cuda("cuStreamEndCapture", stream, byref(graph))
    assert pending() == 2 * SIZE
    cuda("cuGraphDestroy", graph)
    # The older block's earlier work can be fenced only now.
    call("free_device", allocate("device", 1, 0, stream), stream)
    stratapool.trim()
    assert stratapool.stats().device.reserved_bytes == 0


@isolated()
def test_a_graph_keeps_an_older_block_freed_in_a_capture_on_the_per_thread_stream():
    new_stream()  # A default stream is that of the current context.
    stream, graph = c_void_p(2), c_void_p()
    older = allocate("device", SIZE, 0, stream)
    cuda("cuStreamBeginCapture_v2", stream, 0)
    call("free_device", older, stream)
    cuda("cuStreamEndCapture", stream, byref(graph))
    later = allocate("device", SIZE, 0, stream)
    assert abs(later - older) >= SIZE
    call("free_device", later, stream)
    assert pending() == SIZE
    cuda("cuGraphDestroy", graph)
    stratapool.trim()
    assert stratapool.stats().device.reserved_bytes == 0


@isolated()
def test_a_block_passed_from_one_graph_to_the_next_is_kept_for_both():
    stream, first, second = new_stream(), c_void_p(), c_void_p()
    cuda("cuStreamBeginCapture_v2", stream, 0)
    block = allocate("device", SIZE, 0, stream)
    cuda("cuStreamEndCapture", stream, byref(first))
    cuda("cuStreamBeginCapture_v2", stream, 0)
    call("free_device", block, stream)
    cuda("cuStreamEndCapture", stream, byref(second))
    for graph in (first, second):
        assert stratapool.trim() == 0
        cuda("cuGraphDestroy", graph)
    assert stratapool.trim() >= SIZE


@isolated()
def test_each_device_has_a_pool_and_its_streams_can_be_recorded():
    block, abroad = allocate("device", SIZE, 0, None), new_stream(1)
    cuda("simHold", abroad)
    call("record_stream", block, abroad)
    call("free_device", block, None)
    assert_pending_until_release()

    assert stratapool.locate(allocate("device", 100, 1, abroad)).device == 1
    assert stratapool.locate(allocate("pinned", 20, 1)).residency == "pinned"
    allocate("device", 3, 0, None)
    live = [stratapool.stats(device).device.live_bytes for device in (0, 1, None)]
    assert live == [3, 100, 103]
    assert "device 1" in stratapool.report()


@isolated()
def test_wrong_devices_streams_and_frees_are_reported():
    assert refusal("device", 1, -1, None) == INVALID_ARGUMENT
    assert refusal("pinned", 1, 2) == NO_DEVICE
    with pytest.raises(stratapool.NoGpuError, match="no CUDA device 2: the driver sees 2"):
        stratapool.stats(2)
    assert refusal("device", 1, 0, new_stream(1)) == INVALID_ARGUMENT
    assert last_error() == "the stream is on device 1, not 0"

    context, stream = c_void_p(), c_void_p()
    cuda("cuCtxCreate_v2", byref(context), 0, 0)
    cuda("cuStreamCreate", byref(stream), 1)
    assert refusal("device", 1, 0, stream) == INVALID_ARGUMENT
    assert "primary context" in last_error()

    block = allocate("device", 1, 0, None)
    assert library.stratapool_free_host(block) == INVALID_ARGUMENT
    call("free_device", block, None)
    after = c_void_p()
    cuda("cuCtxGetCurrent", byref(after))
    assert after.value == context.value


@isolated(STRATAPOOL_DEVICE_LIMIT="64MiB")
def test_the_pool_goes_on_after_running_out():
    block = allocate("device", 48 * MIB, 0, None)
    assert refusal("device", 32 * MIB, 0, None) == OUT_OF_MEMORY
    assert all(f"({size * MIB} B)" in last_error() for size in (32, 48, 64))
    call("free_device", block, None)
    allocate("device", 32 * MIB, 0, None)
    assert stratapool.stats().device.limit_bytes == 64 * MIB


@isolated(STRATAPOOL_DEVICE_LIMIT="plenty")
def test_a_bad_setting_is_named():
    assert refusal("device", 1, 0, None) == CONFIG
    assert "STRATAPOOL_DEVICE_LIMIT" in last_error()


@isolated()
def test_looking_at_the_pool_makes_no_context():
    count, made = c_int(), c_int()
    call("device_count", count)
    stratapool.stats(1), stratapool.report(), stratapool.trim(), stratapool.locate(1)
    cuda("simContextsStarted", byref(made))
    assert (count.value, made.value) == (2, 0)


@isolated(CUDA_VISIBLE_DEVICES="")
def test_installing_with_no_device_says_what_to_check():
    for framework in (stratapool.torch, stratapool.cupy):
        with pytest.raises(stratapool.NoGpuError, match="CUDA_VISIBLE_DEVICES"):
            framework.install()


@isolated(SIM_DRIVER_INIT_RESULT="803")
def test_installing_with_a_broken_driver_says_why():
    with pytest.raises(stratapool.NoGpuError, match="do not match"):
        stratapool.torch.install()


@isolated()
def test_a_forked_child_leaves_the_driver_alone():
    stream = new_stream()
    block = allocate("device", 1, 0, stream)
    if os.fork() == 0:
        # Any call to the driver would now abort.
        statuses = library.stratapool_free_device(block, stream), refusal("device", 1, 0, stream)
        os._exit(statuses != (OK, FORKED))
    assert os.wait()[1] == 0


def test_the_c_example_runs(sim_driver, tmp_path):
    source = BINDINGS / "c" / "examples" / "round_trip.c"
    libraries = ["-std=c99", "-lstratapool_c", f"-L{sim_driver}", "-lcuda"]
    output = subprocess.check_output([build("cc", source, tmp_path / "example", *libraries)])
    assert output.startswith(b"1048576 of 1048576 numbers came back\n")


def test_the_torch_hook_throws_and_frees_at_exit(sim_driver, tmp_path):
    source = Path(__file__).with_name("torch_caller.cpp")
    libraries = ["-std=c++17", "-lstratapool_torch", "-lstratapool_c", f"-L{sim_driver}", "-lcuda"]
    done = subprocess.run(
        [build("c++", source, tmp_path / "caller", *libraries)], capture_output=True
    )
    assert (done.returncode, done.stderr, done.stdout) == (0, b"", b"freed at exit\n")


@isolated()
def test_a_reset_device_gets_a_fresh_pool():
    new_stream()
    allocate("device", SIZE, 0, None), allocate("pinned", SIZE, 0)
    cuda("cuDevicePrimaryCtxReset_v2", 0)
    stream = new_stream()
    block = allocate("device", 100, 0, stream)
    cuda("cuMemsetD8Async", c_void_p(block), 1, c_size_t(100), stream)
    call("free_device", block, stream)
    stratapool.trim()
    assert stratapool.stats().device.reserved_bytes == 0


@isolated()
def test_a_frameworks_block_stays_with_its_stream_until_the_whole_context_has_run():
    home, other, third = new_stream(), new_stream(), new_stream()

    def framework_block(stream) -> int:
        pointer = c_void_p()
        call("framework_alloc", pointer, 8 * SIZE, 0, stream)
        return pointer.value

    block = framework_block(home)
    cuda("simHold", other)
    call("free_device", block, home)
    assert stratapool.trim() == 0
    assert framework_block(third) != block
    assert framework_block(home) == block
    call("free_device", block, home)
    cuda("simRelease")
    assert stratapool.trim() == 8 * SIZE
