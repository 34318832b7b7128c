"""PyTorch on the pool."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import stratapool
from isolation import MIB, isolated, run

# About a quarter of a second, for `torch.cuda._sleep`.
LONG = 500_000_000


def pooled_torch():
    stratapool.torch.install()
    import torch

    return torch


def empty(size: int):
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cuda")


def device() -> stratapool.Usage:
    return stratapool.stats().device


@isolated()
def test_tensors_statistics_and_empty_cache():
    torch = pooled_torch()
    stratapool.torch.install()
    assert not torch.cuda.is_initialized()
    assert not torch._C._cuda_hasPrimaryContext(0)
    assert torch.empty(0, device="cuda").sum().item() == 0
    for empty_cache in (torch.cuda.empty_cache, torch.accelerator.empty_cache):
        tensor = torch.ones(25 * MIB, device="cuda")
        assert device().live_bytes == 100 * MIB
        assert stratapool.locate(tensor[5:].data_ptr()).address == tensor.data_ptr()
        assert "100.0 MiB" in stratapool.report()
        del tensor
        torch.cuda.synchronize()
        free = device().reserved_bytes
        empty_cache()
        assert free >= 100 * MIB and device().reserved_bytes == 0


@isolated()
def test_record_stream_protects_a_side_stream_copy():
    torch = pooled_torch()
    side = torch.cuda.Stream()

    def copy_survives(record: bool) -> bool:
        source, copy = torch.ones(MIB, device="cuda"), torch.zeros(MIB, device="cuda")
        torch.cuda.synchronize()
        if record:
            # Before the work is queued, which PyTorch allows.
            source.record_stream(side)
        with torch.cuda.stream(side):
            torch.cuda._sleep(LONG)
            copy.copy_(source)
        del source
        successors = [torch.full((MIB,), 2.0, device="cuda") for _ in range(4)]
        torch.cuda.synchronize()
        return bool((copy == 1).all()) and bool((successors[0] == 2).all())

    # The first round loads the kernels, which can wait for the GPU.
    copy_survives(record=True)
    assert copy_survives(record=True)
    assert not copy_survives(record=False), "the test cannot see early reuse"


@isolated()
def test_threads_with_streams_of_their_own():
    torch = pooled_torch()

    def work(seed: int) -> int:
        with torch.cuda.stream(torch.cuda.Stream()):
            total = torch.zeros((), dtype=torch.int64, device="cuda")
            for step in range(1, 300):
                total += torch.full((step * 997,), seed, device="cuda").sum()
            return total.item()

    expected = [seed * 997 * sum(range(300)) for seed in range(8)]
    assert list(ThreadPoolExecutor(8).map(work, range(8))) == expected
    assert device().live_bytes == 0


@isolated()
def test_a_data_loader_with_forked_workers():
    torch = pooled_torch()
    with torch.cuda.stream(torch.cuda.Stream()):
        inherited = [torch.ones(MIB, device="cuda")]
    kept = torch.ones(MIB, device="cuda")
    torch.cuda.synchronize()
    loader = torch.utils.data.DataLoader(
        torch.arange(4096),
        batch_size=64,
        num_workers=4,
        pin_memory=True,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: inherited.clear(),
    )
    for _ in range(2):
        total = sum(batch.to("cuda", non_blocking=True).sum() for batch in loader)
        assert total.item() == sum(range(4096))
    assert (kept + inherited[0]).sum().item() == 2 * MIB


@isolated()
def test_forked_workers_read_a_pinned_data_set():
    torch = pooled_torch()
    data = torch.arange(MIB).pin_memory().view(16, -1)
    loader = torch.utils.data.DataLoader(data, num_workers=2, multiprocessing_context="fork")
    assert sum(batch.sum().item() for batch in loader) == sum(range(MIB))


@isolated()
def test_a_graph_keeps_its_memory_and_gives_it_back():
    torch = pooled_torch()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    given = torch.zeros(MIB, device="cuda")
    with torch.cuda.graph(graph):
        doubled = given * 2
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            branch = (doubled + 1) * 3
            doubled.record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
        result = branch + (given + 1) * 5
        del doubled, branch
    torch.cuda.empty_cache()

    for value in range(5):
        bystanders = []
        for stream in (torch.cuda.current_stream(), side, torch.cuda.graph.default_capture_stream):
            with torch.cuda.stream(stream):
                bystanders += [torch.full((MIB,), -1.0, device="cuda") for _ in range(4)]
        given.fill_(value)
        torch.cuda.synchronize()
        graph.replay()
        assert (result == 11 * value + 8).all()
        assert all((tensor == -1).all() for tensor in bystanders)

    del graph, result, given, bystanders
    torch.cuda.empty_cache()
    assert device().reserved_bytes <= 8 * MIB


@isolated()
def test_graphed_training_matches_eager_training():
    torch = pooled_torch()

    def losses(graphed: bool) -> list[float]:
        torch.manual_seed(0)
        layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 8)
        model = torch.nn.Sequential(*layers).cuda()
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        batches = torch.randn(10, 64, 256, device="cuda")
        if graphed:
            # Two graphs, forward and backward, that share a pool.
            model = torch.cuda.make_graphed_callables(model, (batches[0].clone(),))
        seen = []
        for batch in batches:
            optimiser.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimiser.step()
            seen.append(loss.item())
        return seen

    assert losses(graphed=True) == pytest.approx(losses(graphed=False), rel=1e-5)


@isolated()
def test_other_threads_allocate_during_a_capture():
    torch = pooled_torch()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    given = torch.ones(MIB, device="cuda")

    def allocate() -> None:
        with torch.cuda.stream(side):
            torch.empty(64 * MIB, device="cuda")

    with torch.cuda.graph(graph):
        ThreadPoolExecutor().submit(allocate).result()
        result = given + 1
    graph.replay()
    assert (result == 2).all()


@isolated(STRATAPOOL_DEVICE_LIMIT="256MiB")
def test_running_out_raises_pytorchs_error_and_the_program_goes_on():
    torch = pooled_torch()
    first = torch.ones(50 * MIB, device="cuda")
    figures = f"CUDA out of memory.*requested.*{200 * MIB} B.*live.*limit.*{256 * MIB} B"
    with pytest.raises(torch.OutOfMemoryError, match=figures):
        torch.ones(50 * MIB, device="cuda")
    del first
    # Now from autograd's thread.
    weights = torch.ones(40 * MIB, device="cuda", requires_grad=True)
    with pytest.raises(torch.OutOfMemoryError):
        weights[:10].sum().backward()
    del weights
    gc.collect()
    assert torch.ones(50 * MIB, device="cuda")[-1].item() == 1


@isolated()
def test_installing_after_cuda_has_started():
    import torch

    early, pinned, graph = empty(MIB).fill_(1), torch.ones(9).pin_memory(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = early + 1
    empty(100 * MIB)
    before = torch.cuda.memory_allocated()
    stratapool.torch.install()
    assert torch.cuda.memory_reserved() < 100 * MIB

    late = empty(MIB)
    assert stratapool.locate(late.data_ptr()) and not stratapool.locate(early.data_ptr())
    assert torch.cuda.memory_allocated() == before + MIB
    early.record_stream(torch.cuda.Stream())
    with torch.cuda.graph(second := torch.cuda.CUDAGraph(), pool=graph.pool()):
        output = output + 1
    graph.replay()
    second.replay()
    assert (output == 3).all() and pinned.cuda(non_blocking=True).sum().item() == 9
    del early, late, output, graph, second
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 2 * MIB


@isolated()
def test_cudnn_tries_its_algorithms():
    torch = pooled_torch()
    torch.backends.cudnn.benchmark = True
    tensor = torch.ones(1, 1, 8, 8, device="cuda")
    assert torch.nn.functional.conv2d(tensor, tensor).item() == 64


def another_version(cache: str) -> None:
    """Have PyTorch pass for a build that the wheel has no adapter for."""
    os.environ["XDG_CACHE_HOME"] = cache
    stratapool._adapter.file_name = lambda _: "libstratapool_torch-other.so"


def build_on_first_use(cache: str) -> None:
    another_version(cache)
    torch = pooled_torch()
    tensor = empty(MIB)
    assert torch.cuda.memory_allocated() == stratapool.locate(tensor.data_ptr()).requested_bytes


def test_another_version_builds_its_adapter_once(tmp_path):
    run(build_on_first_use, str(tmp_path))
    run(build_on_first_use, str(tmp_path), CXX="false")


def fall_back(cache: str) -> None:
    another_version(cache)
    with pytest.warns(UserWarning, match="no-compiler.*lacks.*statistics"):
        torch = pooled_torch()
    tensor = empty(MIB)
    assert stratapool.locate(tensor.data_ptr())
    with pytest.raises(RuntimeError, match="support"):
        torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError):
        empty(1 << 40)


def fall_back_too_late(cache: str) -> None:
    another_version(cache)
    empty(1)
    with pytest.warns(UserWarning), pytest.raises(stratapool.TooLateError):
        stratapool.torch.install()


@pytest.mark.parametrize("body", [fall_back, fall_back_too_late])
def test_with_no_compiler_it_falls_back_to_the_pluggable_allocator(body, tmp_path):
    run(body, str(tmp_path), CXX="no-compiler")
