"""A framework's frees beside the captures of other threads, on the simulated driver."""

import faulthandler
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import CFUNCTYPE, byref, c_size_t, c_void_p

import pytest
import stratapool
from c_api import OUT_OF_MEMORY, allocate, call, cuda, library, new_stream
from isolation import MIB, isolated

pytestmark = pytest.mark.usefixtures("sim_driver")
SIZE = 2 * MIB
LEGACY, PER_THREAD = None, 2
BLOCKING, THREAD_LOCAL = 0, 1
announce_begin = library.stratapool_framework_capture_begins
announce_end = library.stratapool_framework_capture_ended


def on_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()


def tensor(size, stream):
    block = c_void_p()
    call("framework_alloc", block, size, 0, stream)
    return block.value


def records():
    return sum(map(int, re.findall(r"RecordEvent +(\d+)", stratapool.report())))


@contextmanager
def capture(stream):
    announce_begin()
    cuda("cuStreamBeginCapture_v2", stream, THREAD_LOCAL)
    graph = c_void_p()
    yield graph
    cuda("cuStreamEndCapture", stream, byref(graph))
    announce_end()


def defer(size, side):
    """Free a block that `side` has used."""
    block = tensor(size, LEGACY)
    call("record_stream_until_free", block, side)
    call("free_device", block, LEGACY)


def amid(step, rounds, body):
    """Run `body` so many times, while another thread repeats `step`."""
    is_done = threading.Event()

    def repeat():
        while not is_done.is_set():
            step()

    faulthandler.dump_traceback_later(60, exit=True)
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(repeat)
        try:
            for _ in range(rounds):
                body()
        finally:
            is_done.set()
        other.result()


@isolated()
def test_a_free_beside_another_threads_capture_leaves_that_stream_alone():
    home, side = new_stream(), new_stream()
    block, pinned = tensor(SIZE, home), allocate("pinned", SIZE, 0)
    for it in (block, pinned):
        call("record_stream_until_free", it, side)
    cuda("simHold", side)
    announce_begin()
    before = records()
    on_another_thread(lambda: (call("free_device", block, home), call("free_host", pinned)))
    assert 0 < before == records()
    announce_end()
    assert (
        stratapool.stats().device.pending_bytes == stratapool.stats().pinned.pending_bytes == SIZE
    )
    cuda("simRelease")
    stratapool.trim()
    assert stratapool.stats().device.reserved_bytes + stratapool.stats().pinned.reserved_bytes == 0


@isolated()
def test_frees_beside_a_capture_that_never_ends_do_not_pile_up():
    side = new_stream()
    announce_begin()

    def churn():
        for _ in range(5000):
            block = allocate("pinned", 256, 0)
            call("record_stream_until_free", block, side)
            call("free_host", block)

    on_another_thread(churn)
    assert stratapool.stats().pinned.live_bytes == (5000 - 4097) * 256


@isolated()
def test_the_default_stream_does_not_get_such_a_block_back_before_its_user_is_done():
    side = new_stream()
    block = tensor(SIZE, LEGACY)
    call("record_stream_until_free", block, side)
    cuda("simHold", side)
    with capture(new_stream()):
        on_another_thread(lambda: call("free_device", block, LEGACY))
    assert tensor(SIZE, LEGACY) != block
    cuda("simRelease")
    assert stratapool.stats().device.pending_bytes == 0


@isolated()
def test_a_block_of_an_earlier_capture_takes_no_part_in_the_next():
    home = new_stream()
    with capture(home):
        block = tensor(SIZE, home)
    with capture(home):
        before = records()
        on_another_thread(lambda: call("free_device", block, home))
        assert records() == before


@isolated()
def test_a_thread_whose_capture_another_has_ended_takes_no_part_in_the_next():
    side, block = new_stream(), allocate("pinned", SIZE, 0)
    call("record_stream_until_free", block, side)
    announce_begin()
    on_another_thread(lambda: (announce_end(), announce_begin()))
    before = records()
    call("free_host", block)
    assert records() == before


@isolated(STRATAPOOL_DEVICE_LIMIT="64MiB")
def test_whatever_needs_such_blocks_gets_them_back():
    side, growable = new_stream(), c_void_p()
    on_another_thread(announce_begin)
    for _ in range(5):
        defer(48 * MIB, side)
    call("framework_empty_cache", 0)
    assert stratapool.stats().device.reserved_bytes == 0
    defer(48 * MIB, side)
    call("framework_release_deferred")
    assert stratapool.stats().device.live_bytes == 0

    call("alloc_growable", byref(growable), c_size_t(64 * MIB), 0, LEGACY)
    defer(48 * MIB, side)
    call("resize", growable, c_size_t(48 * MIB))
    call("free_device", growable, LEGACY)

    call("partition_enter", b"weights", 0, LEGACY)
    tensor(48 * MIB, LEGACY)
    call("partition_leave", b"weights", 0, LEGACY)
    call("partition_discard", b"weights", 0)
    defer(48 * MIB, side)
    call("partition_wake", b"weights", 0)
    assert stratapool.stats().device.live_bytes == 48 * MIB


@isolated(STRATAPOOL_DEVICE_LIMIT="64MiB")
def test_a_request_waits_for_such_blocks_while_another_thread_releases_them():
    side = new_stream()
    on_another_thread(announce_begin)
    faulthandler.dump_traceback_later(60, exit=True)
    is_done = threading.Event()
    work = CFUNCTYPE(None, c_void_p)(lambda _: is_done.wait())
    defer(48 * MIB, side)
    cuda("cuLaunchHostFunc", side, work, None)
    with ThreadPoolExecutor(2) as threads:
        release = threads.submit(call, "framework_empty_cache", 0)
        time.sleep(0.2)
        request = threads.submit(tensor, 48 * MIB, LEGACY)
        time.sleep(0.2)
        announce_end()  # which does not wait
        assert not release.done()
        is_done.set()
    assert request.result()


@isolated()
def test_a_capture_reuses_its_scratch_that_another_thread_has_freed():
    home = new_stream()
    with capture(home):
        for _ in range(20):
            block = tensor(32 * MIB, home)
            on_another_thread(lambda block=block: call("free_device", block, home))
    assert stratapool.stats().device.peak_reserved_bytes <= 64 * MIB


@isolated(STRATAPOOL_DEVICE_LIMIT="64MiB")
def test_a_capture_does_not_get_back_a_block_that_its_other_streams_may_use():
    home, side, pointer = new_stream(), new_stream(), c_void_p()
    with capture(home):
        block = tensor(48 * MIB, home)
        call("record_stream_until_free", block, side)
        on_another_thread(lambda: call("free_device", block, home))
        for _ in range(2):
            assert library.stratapool_framework_alloc(pointer, 48 * MIB, 0, home) == OUT_OF_MEMORY


@isolated()
def test_a_graph_holds_an_older_block_after_another_threads_capture_has_come_and_gone():
    home = new_stream()
    block = tensor(SIZE, home)
    with capture(home) as graph:
        on_another_thread(lambda: (announce_begin(), announce_end()))
        call("free_device", block, home)
    call("framework_empty_cache", 0)
    assert stratapool.stats().device.pending_bytes == SIZE
    cuda("cuGraphDestroy", graph)
    call("framework_empty_cache", 0)
    assert stratapool.stats().device.reserved_bytes == 0


@isolated()
def test_a_free_of_a_block_that_the_default_stream_used_breaks_no_capture():
    blocking = c_void_p()
    new_stream()
    cuda("cuStreamCreate", byref(blocking), BLOCKING)
    gate = threading.Lock()

    def capture_nothing():
        with gate, capture(blocking):
            pass

    def free_some():
        with gate:
            blocks = [allocate("pinned", 256, 0) for _ in range(100)]
            for block in blocks:
                call("record_stream_until_free", block, LEGACY)
        for block in blocks:
            call("free_host", block)

    amid(capture_nothing, 100, free_some)


@isolated()
def test_a_free_that_lets_go_of_many_streams_does_not_hang_with_an_announcement():
    threads = 8
    new_stream()

    def free_after_threads():
        block, all_there = allocate("pinned", 256, 0), threading.Barrier(threads)

        def use(_):
            call("record_stream_until_free", block, PER_THREAD)
            all_there.wait()

        with ThreadPoolExecutor(threads) as users:
            list(users.map(use, range(threads)))
        call("free_host", block)

    amid(lambda: (announce_begin(), announce_end()), 100, free_after_threads)
    stratapool.trim()
    assert stratapool.stats().pinned.live_bytes == 0


@isolated()
def test_a_private_pool_gives_up_a_pending_block_beside_another_threads_capture():
    home, pool, block, chunk = new_stream(), c_void_p(), c_size_t(), c_size_t()
    call("private_new", byref(pool), 0)
    call("private_alloc", pool, c_size_t(SIZE), home, byref(block), byref(chunk))
    on_another_thread(announce_begin)
    call("private_free_later", pool, block)
    call("private_claim", pool, block, c_size_t(SIZE))
    call("private_free_later", pool, block)
    call("private_detach_chunk", pool, byref(chunk))
    assert chunk.value == block.value
