"""Correct CUDA programs stay correct under `stratapool run`."""

import functools

import pytest
from launching import (
    DEFAULT,
    NO_WAIT,
    ON_GPU,
    PIN_ON_USE,
    PLAIN,
    Served,
    check,
    every_mode,
    execute,
    launcher,
    modes,
    program,
    two_devices,
)

SEGMENTS = ("--heap-mode", "segments")
HOST_ONLY = ("--host-only",)
# A real context takes a large part of a second to make.
CONTEXTS = 10 if ON_GPU else 200


@every_mode
@pytest.mark.parametrize("stream", ["legacy", "per_thread"])
@pytest.mark.parametrize(
    "way", ["direct", "handle", "rtld_default", "proc_address", "proc_address_v2", "runtime"]
)
def test_the_calls_are_served_however_they_are_found(flags, way, stream):
    check(flags, "lookup", way, stream, served=Served(2, 2, 1))


@every_mode
def test_other_names_and_other_libraries_get_no_hook(flags):
    check(flags, "lookup", "other_names", served=Served(2, 2, 1))


@modes(PLAIN, DEFAULT)
def test_there_is_no_hook_where_there_is_no_driver(flags):
    outcome = execute(*launcher(flags), program("no_driver"))
    assert (outcome.status, outcome.stdout) == (0, "cos is in libm\n")


@every_mode
def test_another_preloaded_library_passes_its_calls_on(flags):
    other = program("other_preload", "-shared", "-fPIC")
    outcome = check(flags, "frees", "device_in_use", LD_PRELOAD=other)
    assert "the other library saw 4194304 bytes" in outcome.stdout


@every_mode
@pytest.mark.parametrize("case", ["device_in_use", "host_in_use"])
def test_a_freed_block_outlasts_its_queued_work(flags, case):
    check(flags, "frees", case)


@modes(PLAIN, DEFAULT)
def test_a_free_waits_for_the_whole_device(flags):
    check(flags, "frees", "as_a_barrier", served=Served(2, 1, 0))


@modes(DEFAULT, NO_WAIT)
def test_a_free_that_waits_holds_up_no_other_thread(flags):
    check(flags, "frees", "beside_another_thread", served=Served(2, 1, 0))


@every_mode
def test_a_wrong_free_is_refused_and_harms_nothing(flags):
    check(flags, "frees", "mistakes", served=Served(4, 2, 2), misuse=True)


@every_mode
def test_a_free_with_no_context_fails_and_loses_nothing(flags):
    report = check(flags, "frees", "without_a_context", served=Served(1, 0, 2)).stderr
    assert flags is PLAIN or "never freed: 0 B in 0 device" in report


@modes(PLAIN, DEFAULT, NO_WAIT, SEGMENTS, PIN_ON_USE, ("--pass-through",))
def test_threads_allocate_and_free_together(flags):
    check(flags, "frees", "on_many_threads", served=Served(200, 200, 200))


@every_mode
@pytest.mark.parametrize(
    "case", ["one_stream", "across_streams", "destroyed_stream", "per_thread", "mixed_frees"]
)
def test_blocks_are_reused_in_stream_order(flags, case):
    if ON_GPU and flags is PLAIN and case == "per_thread":
        pytest.skip("driver 580's own pool hangs once a thread has ended with a free still queued")
    assert check(flags, "streams", case).served.ordered or flags is PLAIN


@every_mode
def test_allocations_in_a_capture_go_to_the_driver(flags):
    check(flags, "streams", "allocation_in_capture", served=Served(1, 0, 0))


@every_mode
@pytest.mark.parametrize("case", ["free_during_capture", "busy_free_during_capture"])
def test_a_free_in_relaxed_mode_breaks_no_capture(flags, case):
    check(flags, "streams", case)


@every_mode
@pytest.mark.parametrize("case", ["capture_ends_with_its_stream", "capture_ends_with_a_reset"])
def test_an_abandoned_capture_breaks_no_later_call(flags, case):
    check(flags, "streams", case)


@every_mode
def test_explicit_pools_stay_the_drivers(flags):
    check(flags, "streams", "explicit_pool", served=Served(1, 0, 1))


@every_mode
@pytest.mark.parametrize(
    "case",
    [
        "pointers",
        "host_flags",
        "pitch",
        "pool_figures",
        "managed",
        pytest.param("free_memory", marks=pytest.mark.alone),
    ],
)
def test_queries_are_answered_as_for_the_drivers_memory(flags, case):
    check(flags, "queries", case)


@modes(PLAIN, DEFAULT, SEGMENTS, PIN_ON_USE)
@pytest.mark.parametrize(
    "case",
    ["device_pointers", "range_with_no_results", "failed_allocations", "registering_pinned_memory"],
)
def test_odd_calls_get_the_drivers_answer(flags, case):
    check(flags, "queries", case)


@modes(PLAIN, DEFAULT, SEGMENTS, PIN_ON_USE)
@pytest.mark.parametrize("case", ["blocking_fills", "queued_fills", "captured_fills"])
def test_a_memset_spans_pinned_pages(flags, case):
    check(flags, "host_side", case)


@functools.cache
def other_uses(flags) -> list[str]:
    return check(flags, "host_side", "other_uses").stdout.splitlines()


@modes(DEFAULT, SEGMENTS, PIN_ON_USE)
def test_other_uses_span_pinned_pages(flags):
    assert "copy, pinned to device: status 0" in other_uses(PLAIN)
    assert other_uses(flags) == other_uses(PLAIN)


@every_mode
def test_every_question_gets_an_answer(flags):
    assert "no context: cuMemFreeHost" in check(flags, "answers", "all", misuse=True).stdout


@modes(PLAIN, DEFAULT, NO_WAIT, SEGMENTS)
@pytest.mark.parametrize("case", ["reset", "primary_release", "side_by_side"])
def test_memory_ends_with_its_context(flags, case):
    check(flags, "contexts", case)


@every_mode
def test_stream_ordered_memory_outlasts_its_context(flags):
    """A segment cannot, so that heap mode gives this up."""
    check(flags, "contexts", "ordered_outlasts_context")


@every_mode
def test_contexts_come_and_go(flags):
    check(flags, "contexts", "own", str(CONTEXTS), served=Served(*[2 * CONTEXTS] * 3))


@every_mode
def test_contexts_end_beside_a_thread_that_frees_pinned_memory(flags):
    check(flags, "contexts", "ending_beside_frees", str(CONTEXTS))


@two_devices
@modes(PLAIN, DEFAULT, NO_WAIT, SEGMENTS)
@pytest.mark.parametrize("case", ["peers", "peer_before_any_allocation", "copies_between_devices"])
def test_devices_reach_each_others_memory(flags, case):
    check(flags, "contexts", case)


@pytest.mark.skipif(ON_GPU, reason="it needs two devices that cannot be peers")
def test_device_memory_is_left_to_the_driver_where_devices_cannot_be_peers():
    case = ("contexts", "copies_between_devices")
    report = check(DEFAULT, *case, served=Served(0, 1, 0), SIM_DRIVER_NO_PEERS="1").stderr
    assert "device memory was left to the driver, since some devices cannot be peers" in report


@every_mode
def test_a_forked_child_leaves_its_parent_alone(flags):
    check(flags, "processes", "fork_after_use", served=Served(3, 3, 2))


@every_mode
def test_a_child_that_is_forked_early_has_a_pool_of_its_own(flags):
    check(flags, "processes", "fork_before_use", served=Served(2, 2, 2))


@every_mode
def test_an_exit_handler_can_free(flags):
    assert check(flags, "processes", "exit_handler").stdout == "freed\n"


@every_mode
def test_a_free_after_the_drivers_end_does_not_crash(flags):
    assert check(flags, "processes", "late_exit_handler", misuse=True).stdout == "freed\n"


def importer(*before: str) -> list[str]:
    return [*before, program("processes"), "import_buffers"]


@modes(PLAIN, DEFAULT, SEGMENTS)
def test_a_block_within_a_segment_is_refused_a_handle(flags):
    statuses = check(flags, "processes", "handles_of_neighbours").stdout
    assert statuses == ("0 801\n" if flags == SEGMENTS else "0 0\n")


@every_mode
def test_processes_share_buffers(flags):
    outcome = check(flags, "processes", "export_buffers", *importer(), served=Served(5, 1, 0))
    assert outcome.stdout == "shared\n"


@modes(DEFAULT, NO_WAIT)
def test_a_process_outside_is_refused_a_buffer(flags):
    outside = importer("env", "-u", "LD_PRELOAD")
    assert check(flags, "processes", "export_buffers", *outside).stdout == "refused\n"


def test_a_process_outside_can_offer_a_buffer():
    inside = importer(*launcher(DEFAULT))
    outcome = check(PLAIN, "processes", "export_buffers", *inside)
    assert (outcome.stdout, outcome.served) == ("shared\n", Served(0, 1, 0))


def test_host_only_leaves_device_memory_to_the_driver():
    check(HOST_ONLY, "lookup", "runtime", served=Served(0, 2, 0))
    outside = importer("env", "-u", "LD_PRELOAD")
    outcome = check(HOST_ONLY, "processes", "export_buffers", *outside, served=Served(0, 0, 0))
    assert outcome.stdout == "shared\n"
