"""Limits that change, trims to a size, peaks and idle memory, on the simulated driver."""

import time

import pytest
import stratapool
from c_api import OUT_OF_MEMORY, allocate, call, cuda, new_stream, refusal
from isolation import MIB, isolated

pytestmark = pytest.mark.usefixtures("sim_driver")


@isolated(STRATAPOOL_DEVICE_LIMIT="1GiB")
def test_a_limit_can_be_set_before_the_first_use_and_changed_after():
    stratapool.set_device_limit(16 * MIB)
    stratapool.set_pinned_limit(2 * MIB)
    assert refusal("device", 17 * MIB, 0, None) == refusal("pinned", 3 * MIB, 0) == OUT_OF_MEMORY
    allocate("device", 16 * MIB, 0, None)
    with pytest.raises(stratapool.Error, match=r"16\.0 MiB is live"):
        stratapool.set_device_limit(8 * MIB)
    stratapool.set_device_limit(None)
    allocate("device", 2048 * MIB, 0, None)
    assert stratapool.stats(0).device.limit_bytes is None


@isolated()
def test_a_trim_stops_at_its_size_and_peaks_start_again():
    call("free_device", allocate("device", 64 * MIB, 0, None), None)
    call("free_host", allocate("pinned", 8 * MIB, 0))
    assert stratapool.trim_to(16 * MIB) == 48 * MIB
    assert stratapool.trim_to(2 * MIB, pinned=True) == 6 * MIB
    assert stratapool.trim_to(0, device=1) == 0
    stratapool.reset_peaks()
    usage = stratapool.stats().device
    assert (usage.peak_live_bytes, usage.peak_reserved_bytes) == (0, 16 * MIB)


@isolated()
def test_idle_memory_goes_back_by_itself():
    stratapool.set_release_after(0.02)
    call("free_device", allocate("device", 64 * MIB, 0, None), None)
    deadline = time.monotonic() + 30
    while stratapool.stats().device.reserved_bytes:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@isolated()
def test_slack_has_a_stream_take_what_a_busy_one_freed_and_must_come_first():
    stratapool.set_slack(0.1)
    busy, other = new_stream(), new_stream()
    cuda("simHold", busy)
    call("free_device", allocate("device", 64 * MIB, 0, busy), busy)
    allocate("device", 64 * MIB, 0, other)
    assert stratapool.stats().device.reserved_bytes == 64 * MIB
    with pytest.raises(stratapool.Error, match="before the first allocation"):
        stratapool.set_slack(0.2)


def test_bad_values_are_refused():
    for setter in (stratapool.set_slack, stratapool.set_release_after, stratapool.trim_to):
        with pytest.raises(ValueError, match="-1 is not"):
            setter(-1)
