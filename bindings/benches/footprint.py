#!/usr/bin/env python3
"""Compare the memory that small jobs hold on stratapool and on PyTorch's own allocators.

The figures are the allocators' own, so other programs may use the GPU meanwhile.
"""

import argparse
import functools
import multiprocessing
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import stratapool
import torch

ALLOCATORS = ["default", "expandable segments", "stratapool"]
MIB, GIB = 1 << 20, 1 << 30


def filled(size: int) -> Any:
    return torch.ones(size, dtype=torch.uint8, device="cuda")


def gpt2(seed: int, pooled: bool) -> int:
    """Three passes of training over twelve random lengths."""
    import workloads

    torch.backends.cuda.enable_cudnn_sdp(False)
    lengths = random.Random(seed)
    one_pass = workloads.gpt2_train([lengths.randrange(64, 512) for _ in range(12)], layers=4)
    for _ in range(3):
        list(one_pass())
    return int(torch.cuda.max_memory_reserved())


def graphs(pooled: bool) -> int:
    """What is added by a graph for each of 32 batch sizes, largest first, as in a model server."""
    layers = torch.nn.Linear(2048, 16384), torch.nn.GELU(), torch.nn.Linear(16384, 2048)
    model = torch.nn.Sequential(*layers).to("cuda", torch.half).requires_grad_(False)
    batch = torch.zeros(4096, 2048, device="cuda", dtype=torch.half)
    result = model(batch)
    torch.cuda.empty_cache()
    before, pool, kept = torch.cuda.memory_reserved(), torch.cuda.graph_pool_handle(), []
    for rows in range(4096, 0, -128):
        kept.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(kept[-1], pool=pool):
            result[:rows] = model(batch[:rows])
    return int(torch.cuda.memory_reserved() - before)


def streams(pooled: bool) -> int:
    """Four streams need 1 GiB each, one after the other."""
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            [filled(256 * MIB) for _ in range(4)]
        torch.cuda.synchronize()
    return int(torch.cuda.max_memory_reserved())


def frameworks(pooled: bool) -> int:
    """PyTorch needs 2 GiB, and then CuPy does."""
    import cupy

    if pooled:
        stratapool.cupy.install()
    [filled(512 * MIB) for _ in range(4)]
    [cupy.ones(512 * MIB, "uint8") for _ in range(4)]
    apart = 0 if pooled else cupy.get_default_memory_pool().total_bytes()
    return int(torch.cuda.memory_reserved() + apart)


def pinned(pooled: bool) -> int:
    """Three pinned tensors of 260 MiB."""
    torch.cuda.init()
    [torch.empty(260 * MIB, dtype=torch.uint8, pin_memory=True) for _ in range(3)]
    return int(torch.cuda.host_memory_stats()["allocated_bytes.peak"])


def tight(pooled: bool) -> int:
    """Within 4 GiB: read a large input, keep a summary of each piece, and make an output."""
    if pooled:
        stratapool.set_device_limit(4 * GIB)
    else:
        torch.cuda.set_per_process_memory_fraction(4 * GIB / torch.cuda.mem_get_info()[1])
    filled(3800 * MIB)
    pieces, summaries = [], []
    for _ in range(190):
        pieces.append(filled(18 * MIB))
        summaries.append(pieces[-1][: 2 * MIB].clone())
    del pieces
    assert filled(2 * GIB).min().item() == min(it.min().item() for it in summaries) == 1
    return int(torch.cuda.max_memory_reserved())


JOBS: dict[str, Callable[[bool], int]] = {
    **{f"gpt2-{seed}": functools.partial(gpt2, seed) for seed in (1, 2, 3)},
    **{job.__name__: job for job in (graphs, streams, frameworks, pinned, tight)},
}


def measure(job: str, allocator: str) -> str:
    """Run a job in a process that has not started CUDA, and return its MiB."""
    expandable = allocator == "expandable segments"
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    if allocator == "stratapool":
        stratapool.torch.install()
    try:
        return f"{JOBS[job](allocator == 'stratapool') // MIB:,}"
    except torch.OutOfMemoryError:
        return "out of memory"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the jobs' names")
    only = parser.parse_args().only
    print(f"| job | {' | '.join(ALLOCATORS)} |\n{'| --- ' * 4}|")
    for job in (job for job in JOBS if only in job):
        figures = []
        for allocator in ALLOCATORS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                figures.append(process.submit(measure, job, allocator).result())
        print(f"| `{job}` | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
