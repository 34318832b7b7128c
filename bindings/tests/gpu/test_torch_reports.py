"""What PyTorch says of its memory: statistics, snapshots, history, the profiler and running out."""

import pickle

import pytest
import stratapool
from isolation import MIB, isolated
from test_torch import empty, pooled_torch


@isolated()
def test_statistics_follow_blocks_and_reset():
    torch = pooled_torch()
    cuda = torch.cuda
    assert cuda.memory_allocated() == 0 and not cuda.is_initialized()
    small, large = empty(1000), empty(100 * MIB)
    del large
    stats = cuda.memory_stats()
    assert stats["requested_bytes.all.current"] == 1000
    assert stats["allocated_bytes.small_pool.current"] == cuda.memory_allocated() == 1024
    assert stats["allocated_bytes.large_pool.freed"] == 100 * MIB
    assert (stats["allocation.all.allocated"], stats["active.all.current"]) == (2, 1)
    assert (
        cuda.max_memory_allocated() == torch.accelerator.max_memory_allocated() == 100 * MIB + 1024
    )
    assert cuda.memory_reserved() == stratapool.stats().device.reserved_bytes > 100 * MIB
    assert "Allocated memory" in cuda.memory_summary()

    held = cuda.memory_reserved()
    cuda.empty_cache()
    assert cuda.memory_reserved() <= 8 * MIB and cuda.max_memory_reserved() == held
    cuda.reset_peak_memory_stats()
    assert (cuda.max_memory_allocated(), cuda.max_memory_reserved()) == (
        1024,
        cuda.memory_reserved(),
    )
    cuda.reset_accumulated_memory_stats()
    assert cuda.memory_stats()["allocation.all.allocated"] == 0

    address = cuda.caching_allocator_alloc(4096)
    assert cuda.memory_allocated() == 5120 and stratapool.locate(address)
    cuda.caching_allocator_delete(address)
    del small
    assert cuda.memory_allocated() == 0


@isolated()
def test_a_snapshot_adds_up_to_the_statistics():
    torch = pooled_torch()
    tensors = [empty(size) for size in (1, 700, MIB, 3 * MIB + 1, 40 * MIB, 5000)]
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()),
    ):
        tensors.append(empty(3 * MIB))
    del tensors[2], tensors[3]
    segments, stats = torch.cuda.memory_snapshot(), torch.cuda.memory_stats()
    assert len(segments) == stats["segment.all.current"]
    for size, total in {"total": "reserved", "allocated": "allocated", "active": "active"}.items():
        assert sum(it[f"{size}_size"] for it in segments) == stats[f"{total}_bytes.all.current"]
    assert all(sum(block["size"] for block in it["blocks"]) == it["total_size"] for it in segments)
    blocks = [block for it in segments for block in it["blocks"] if block["state"] != "inactive"]
    assert {(block["address"], block["requested_size"]) for block in blocks} == {
        (tensor.data_ptr(), tensor.numel()) for tensor in tensors
    }
    assert [it["allocated_size"] for it in pool.snapshot()] == [3 * MIB]


@isolated()
def test_history_replays_to_the_snapshot_and_opens_in_the_visualiser():
    torch = pooled_torch()
    from torch.cuda import _memory_viz

    memory = torch.cuda.memory
    memory._record_memory_history(stacks="python")
    kept = [empty(size * MIB) for size in (30, 1, 50, 7)]
    del kept[::2]
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        empty(5 * MIB)
    del pool
    torch.cuda.empty_cache()
    memory._set_memory_metadata("the last")
    kept.append(empty(90 * MIB))
    snapshot = pickle.loads(pickle.dumps(memory._snapshot()))

    pages, live, events = set(), set(), snapshot["device_traces"][0]
    for event in events:
        start, action = event["addr"], event["action"]
        span = set(range(start // MIB, (start + event["size"] - 1) // MIB + 1))
        if action in ("segment_map", "segment_alloc"):
            assert not span & pages
            pages |= span
        elif action in ("segment_unmap", "segment_free"):
            assert span <= pages
            pages -= span
        elif action == "alloc":
            assert span <= pages and "empty" in [frame["name"] for frame in event["frames"]]
            live.add(start)
        elif action == "free_completed":
            live.remove(start)
    assert live == {tensor.data_ptr() for tensor in kept}
    assert len(pages) * MIB == sum(it["total_size"] for it in snapshot["segments"])
    assert {"segment_alloc", "segment_free", "segment_unmap"} <= {it["action"] for it in events}
    assert events[-1]["user_metadata"] == "the last"
    assert "<html" in _memory_viz.trace_plot(snapshot) and "<html" in _memory_viz.segment_plot(
        snapshot
    )
    assert "total_allocated: 98.0MiB" in _memory_viz.segsum(snapshot)

    memory._record_memory_history(
        max_entries=3, skip_actions=["free_requested"], clear_history=True
    )
    for _ in range(5):
        empty(1)
    actions = [event["action"] for event in memory._snapshot()["device_traces"][0]]
    assert actions == ["free_completed", "alloc", "free_completed"]
    memory._record_memory_history(None)
    empty(1)
    assert memory._snapshot()["device_traces"][0] == []


@isolated()
def test_the_profiler_sees_memory():
    torch = pooled_torch()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        tensor = empty(64 * MIB)
    usage = [event.self_device_memory_usage for event in profile.key_averages()]
    assert max(usage) == tensor.numel()


@isolated()
def test_the_memory_fraction_binds_pytorch_alone_and_tells_observers():
    torch = pooled_torch()
    total, seen = torch.cuda.mem_get_info()[1], []
    torch._C._cuda_attach_out_of_memory_observer(lambda *facts: seen.append(facts))
    torch.cuda.set_per_process_memory_fraction(256 * MIB / total)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(256 * MIB / total)
    first = empty(200 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 100.00 MiB.*fraction"):
        empty(100 * MIB)
    assert [facts[:2] for facts in seen] == [(0, 100 * MIB)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    assert stratapool.stats().device.limit_bytes is None
    del first
    with torch.cuda.stream(torch.cuda.Stream()):
        second = empty(240 * MIB)
    assert torch.cuda.memory_reserved() <= 256 * MIB
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert empty(300 * MIB).data_ptr() != second.data_ptr()
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 1024.00 GiB"):
        empty(1 << 40)


@isolated()
def test_pinned_memory_has_its_true_size_and_waits_for_its_copies():
    torch = pooled_torch()
    torch.cuda.init()
    tensors = [torch.empty(66 * MIB, dtype=torch.uint8, pin_memory=True) for _ in range(3)]
    assert tensors[0].is_pinned() and stratapool.locate(tensors[0].data_ptr()).residency == "pinned"
    stats = torch.cuda.host_memory_stats()
    assert stats["allocated_bytes.current"] == stats["active_bytes.current"] == 198 * MIB
    del tensors
    torch._C._host_emptyCache()
    stats = torch.cuda.host_memory_stats()
    assert (stats["allocated_bytes.current"], stats["allocated_bytes.peak"]) == (0, 198 * MIB)

    torch.cuda._sleep(200_000_000)
    sources = (torch.full((MIB,), value).pin_memory()[1:] for value in range(20))
    copies = [source.cuda(non_blocking=True) for source in sources]
    assert [copy.cpu().unique().tolist() for copy in copies] == [[value] for value in range(20)]
