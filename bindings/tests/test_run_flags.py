"""What the flags of `stratapool run` change."""

import sys

import pytest
from launching import (
    DEFAULT,
    NO_WAIT,
    PIN_ON_USE,
    PLAIN,
    Served,
    check,
    command,
    every_mode,
    execute,
    launcher,
    modes,
    program,
)


def idle_seconds(flags) -> float:
    return int(check(flags, "amounts", "idle").stdout) / 10


def test_the_driver_keeps_no_idle_memory():
    assert idle_seconds(PLAIN) == 0


@modes(DEFAULT, NO_WAIT)
def test_idle_memory_goes_back_after_a_few_seconds(flags):
    assert 2 <= idle_seconds(flags) <= 10


def test_release_after_sets_the_time():
    assert idle_seconds(("--release-after", "200ms")) < 2


@modes(PLAIN, ("--release-after", "50ms"))
def test_giving_back_makes_no_blocking_stream_wait_for_another(flags):
    check(flags, "amounts", "release_beside_a_held_stream", served=Served(1, 0, 1))


@modes(PLAIN, ("--release-after", "100s"))
def test_idle_memory_goes_back_after_a_capture_that_allocated(flags):
    check(flags, "amounts", "room_for_a_graph", served=Served(0, 0, 2))


@pytest.mark.alone
@every_mode
@pytest.mark.parametrize("case", ["refused_page", "refused_pool", "refused_to_another_context"])
def test_idle_memory_goes_back_when_the_driver_refuses(flags, case):
    check(flags, "amounts", case)


@pytest.mark.parametrize(
    ("flags", "blocks"),
    [
        (PLAIN, "4 device, 4 pinned"),
        (("--device-limit", "128MiB"), "2 device, 4 pinned"),
        (("--pinned-limit", "192MiB", "--slack", "0"), "4 device, 3 pinned"),
        (("--device-limit", "64MiB", "--pinned-limit", "64MiB", *NO_WAIT), "1 device, 1 pinned"),
    ],
)
def test_a_request_beyond_a_limit_is_out_of_memory(flags, blocks):
    assert check(flags, "amounts", "limits").stdout.splitlines() == [blocks] * 2


@modes(PLAIN, ("--device-limit", "64MiB", "--wait-at-limit", "5s", *NO_WAIT))
def test_a_request_at_the_limit_waits_for_a_freed_block(flags):
    check(flags, "amounts", "waits_at_limit", served=Served(2, 0, 0))


@modes(PLAIN, DEFAULT, PIN_ON_USE, PIN_ON_USE + NO_WAIT)
@pytest.mark.parametrize(
    "case",
    [
        "scratch",
        "pinned_from_the_start",
        "mapped_on_request",
        "copies",
        "copies_stay_asynchronous",
        "first_use_in_capture",
        "queries",
        "free_after_use",
        "after_a_reset",
    ],
)
def test_memory_is_pinned_when_it_is_used(flags, case):
    assert check(flags, "pinning", case).served.pinned or flags is PLAIN


@modes(DEFAULT, NO_WAIT)
def test_the_report_has_the_leaks(flags):
    report = check(flags, "amounts", "leaks", served=Served(2, 2, 1)).stderr
    assert "never freed: 3.0 MiB in 1 device and 5.0 MiB in 1 pinned allocations" in report
    report = check(flags, "amounts", "each_kind").stderr
    assert "never freed: 0 B in 0 device and 0 B in 0 pinned allocations" in report


def test_nothing_is_printed_without_the_report():
    outcome = execute(command(), "run", "--", program("amounts"), "leaks")
    assert (outcome.status, outcome.stdout, outcome.stderr) == (0, "", "")


@modes(DEFAULT, NO_WAIT)
def test_a_trace_can_be_replayed(flags, tmp_path):
    trace = tmp_path / "a trace.csv"
    check((*flags, "--trace", str(trace)), "amounts", "leaks", served=Served(2, 2, 1))
    assert trace.read_text().count(",allocate,") == 5
    assert execute(command(), "replay", trace).status == 0


@modes(("--checked",), ("--checked", *NO_WAIT))
def test_checked_mode_passes_a_correct_program(flags):
    check(flags, "lookup", "runtime", served=Served(2, 2, 1))
    check(flags, "queries", "pointers")


@modes(("--checked",), ("--checked", *NO_WAIT))
def test_checked_mode_finds_an_overrun(flags):
    outcome = execute(*launcher(flags), program("amounts"), "overrun")
    assert "past the end" in outcome.stderr and outcome.served == Served(2, 1, 1)


@modes(PLAIN, ("--device-limit", "64MiB", "--overflow-limit", "16MiB"))
def test_a_program_that_needs_more_than_its_limit_overflows(flags):
    outcome = check(flags, "amounts", "too_much")
    assert ("overflow of device 0: at most 12.0 MiB live" in outcome.stderr) == bool(flags)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ((), "--overflow-limit would let"),
        (("--overflow-limit", "2MiB"), "a larger --overflow-limit"),
    ],
)
def test_the_report_names_the_flag_for_a_request_that_failed(flags, advice):
    script = """from ctypes import *
cuda, out = CDLL("libcuda.so.1"), c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(byref(out), 0), cuda.cuCtxSetCurrent(out)
exit(cuda.cuMemAlloc_v2(byref(out), c_size_t(80 << 20)))"""
    outcome = execute(*launcher(("--device-limit", "64MiB", *flags)), sys.executable, "-c", script)
    assert outcome.status == 2
    assert f"stratapool: {advice}" in outcome.stderr


def test_overflow_is_refused_in_segment_mode():
    flags = ("--overflow-limit", "1GiB", "--heap-mode", "segments")
    outcome = execute(*launcher(flags), "true")
    assert (outcome.status, "needs pages" in outcome.stderr) == (2, True)
