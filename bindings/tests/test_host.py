"""What works with no driver: pageable memory, bad arguments, forks, and the package itself."""

import ctypes
import importlib.metadata
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import stratapool
from c_api import (
    FORKED,
    INVALID_ARGUMENT,
    NO_DRIVER,
    OK,
    OUT_OF_MEMORY,
    UNKNOWN_POINTER,
    allocate,
    call,
    last_error,
    library,
    refusal,
)
from isolation import MIB, build, isolated
from stratapool import _native


def has_driver() -> bool:
    probe = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    return subprocess.run(probe, capture_output=True).returncode == 0


@isolated()
def test_pageable_memory_is_counted_located_and_trimmed():
    pointer = allocate("pageable", 1000)
    ctypes.memset(pointer, 7, 1000)
    usage = stratapool.stats().pageable
    assert (usage.live_bytes, usage.padding_bytes, usage.limit_bytes) == (1000, 24, None)
    assert usage.cached_bytes == usage.reserved_bytes - 1024
    assert stratapool.locate(pointer + 999) == stratapool.Allocation(
        address=pointer,
        requested_bytes=1000,
        reserved_bytes=1024,
        residency="pageable",
        device=None,
    )
    call("record_stream", pointer, None)
    call("free_host", pointer)
    assert stratapool.locate(pointer) is None
    assert stratapool.trim() == usage.reserved_bytes
    assert stratapool.stats().pageable.peak_live_bytes == 1000
    assert "libcuda" not in open("/proc/self/maps").read()


@isolated()
def test_null_and_zero_are_harmless():
    assert (
        allocate("pageable", 0) is allocate("pinned", 0, 0) is allocate("device", 0, 0, 0) is None
    )
    call("free_host", None)
    call("free_device", None, None)
    call("record_stream", None, None)
    call("trim", None)
    call("report", None, 0, None)
    assert last_error() == ""
    for status in [
        library.stratapool_alloc_pageable(None, 1),
        library.stratapool_alloc_pinned(None, 1, 0),
        library.stratapool_alloc_device(None, 1, 0, None),
        library.stratapool_stats(0, None),
        library.stratapool_locate(None, None),
        library.stratapool_report(None, 1, None),
        library.stratapool_device_count(None),
    ]:
        assert status == INVALID_ARGUMENT
    assert last_error() == "the argument `count` is null"


@isolated()
def test_bad_frees_are_reported_and_change_nothing():
    pointer = allocate("pageable", 1000)
    assert library.stratapool_free_host(pointer + 256) == UNKNOWN_POINTER
    assert hex(pointer + 256) in last_error()
    assert library.stratapool_free_device(pointer, None) == INVALID_ARGUMENT
    assert "use stratapool_free_host" in last_error()
    assert stratapool.stats().pageable.live_bytes == 1000
    call("free_host", pointer)
    assert library.stratapool_free_host(pointer) == UNKNOWN_POINTER
    assert library.stratapool_record_stream(pointer, None) == UNKNOWN_POINTER


@isolated()
def test_absurd_sizes_are_refused():
    assert refusal("pageable", 2**64 - 1) == INVALID_ARGUMENT
    assert refusal("pageable", 2**62) == OUT_OF_MEMORY
    assert f"{2**62} B" in last_error()


@isolated()
def test_each_thread_has_its_own_last_error():
    library.stratapool_free_host(0x100)
    assert ThreadPoolExecutor().submit(last_error).result() == ""
    assert "0x100" in last_error()


@isolated()
def test_a_report_is_cut_to_its_buffer():
    text, length = ctypes.create_string_buffer(b"x" * 9), ctypes.c_size_t()
    call("report", text, 6, length)
    assert text.raw == stratapool.report().encode()[:5] + b"\0xxx\0"
    assert length.value == len(stratapool.report().encode())


@isolated()
def test_threads_get_blocks_of_their_own():
    def churn(mark: int) -> None:
        for size in range(1, 40_000, 40):
            pointer = allocate("pageable", size)
            ctypes.memset(pointer, mark, size)
            assert ctypes.string_at(pointer, size) == bytes([mark]) * size
            call("free_host", pointer)

    list(ThreadPoolExecutor(8).map(churn, range(8)))
    assert stratapool.stats().pageable.live_bytes == 0


@isolated()
def test_a_forked_child_can_free_but_not_allocate():
    pointer = allocate("pageable", MIB)
    if os.fork() == 0:
        os._exit((library.stratapool_free_host(pointer), refusal("pageable", 1)) != (OK, FORKED))
    assert os.wait()[1] == 0
    call("free_host", pointer)


@isolated()
def test_a_child_forked_before_any_use_starts_afresh():
    if os.fork() == 0:
        os._exit(library.stratapool_alloc_pageable(ctypes.c_void_p(), 1))
    assert os.wait()[1] == 0


@pytest.mark.skipif(has_driver(), reason="this machine has a driver")
@isolated()
def test_a_missing_driver_is_an_error():
    assert refusal("device", 1, 0, None) == refusal("pinned", 1, 0) == NO_DRIVER
    for framework in (stratapool.torch, stratapool.cupy, stratapool.numba):
        with pytest.raises(stratapool.NoGpuError, match="libcuda.so.1.*Install NVIDIA's driver"):
            framework.install()
    assert stratapool.stats(0).device.reserved_bytes == 0


@isolated()
def test_the_package_is_typed_and_needs_no_framework():
    assert not {"torch", "cupy", "numpy"} & set(sys.modules)
    assert (stratapool.library_dir() / "py.typed").exists()
    assert not importlib.metadata.requires("stratapool")
    assert stratapool.__version__ == importlib.metadata.version("stratapool")


def test_bad_python_arguments_are_refused():
    for function, argument, error in [
        (stratapool.stats, -1, ValueError),
        (stratapool.stats, 2**32, ValueError),
        (stratapool.stats, "cuda:0", TypeError),
        (stratapool.locate, -1, ValueError),
        (stratapool.locate, 1.5, TypeError),
    ]:
        with pytest.raises(error):
            function(argument)
    with pytest.raises(stratapool.Error, match="install"):
        stratapool.cupy.record_stream(None, None)


def test_python_and_the_header_agree_on_layouts(tmp_path):
    native = stratapool._native
    checks = ['#include "stratapool.h"']
    for ours, name in [
        (native.Usage, "stratapool_usage"),
        (native.Stats, "stratapool_statistics"),
        (native.Allocation, "stratapool_allocation"),
    ]:
        checks.append(f'_Static_assert(sizeof({name}) == {ctypes.sizeof(ours)}, "");')
        for field, _ in ours._fields_:
            offset = getattr(ours, field).offset
            checks.append(f'_Static_assert(offsetof({name}, {field}) == {offset}, "");')
    (tmp_path / "layout.c").write_text("\n".join(checks) + "\n")
    assert build("cc", tmp_path / "layout.c", tmp_path / "layout.o", "-c").exists()


def test_the_package_joins_a_copy_of_the_library_that_is_loaded_already(tmp_path):
    copy = shutil.copy(stratapool.library_dir() / "libstratapool_c.so", tmp_path)
    script = f"""
import ctypes
first = ctypes.CDLL({copy!r})
first.stratapool_alloc_pageable(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(77))
import stratapool
ctypes.CDLL(str(stratapool.library_dir() / "libstratapool_torch.so"))
copies = {{line.split()[-1] for line in open("/proc/self/maps") if "libstratapool_c" in line}}
print(stratapool.stats().pageable.live_bytes, len(copies))
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"77 1\n"


def test_the_packages_structs_are_as_large_as_the_headers(tmp_path):
    mirrors = {"allocation": _native.Allocation, "statistics": _native.Stats}
    checks = [
        f'_Static_assert(sizeof(stratapool_{name}) == {ctypes.sizeof(mirror)}, "{name}");'
        for name, mirror in mirrors.items()
    ]
    source = tmp_path / "sizes.c"
    source.write_text("\n".join(['#include "stratapool.h"', *checks, ""]))
    build("cc", source, tmp_path / "sizes.o", "-std=c11", "-c")
