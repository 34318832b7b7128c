#!/usr/bin/env python3
"""Compare step time and peak memory on stratapool with those on PyTorch's own allocators.

Each allocator has a process, and they take turns, so that only one uses the GPU at a time. A second
process on PyTorch's default shows the noise. It needs an otherwise idle GPU of 80 GB, and torch,
torchvision, transformers and nvidia-ml-py.
"""

import argparse
import gc
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import pynvml

ALLOCATORS = ["default", "expandable segments", "stratapool", "default again"]
GIB = 1 << 30

# The workload that this process has loaded.
_state: dict[str, Any] = {}


def device_used() -> int:
    """The memory that the driver says is in use on the GPU, by all processes."""
    used: int = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used
    return used


def set_up(allocator: str) -> str:
    """Choose the allocator and do the slow imports, without making a context."""
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    expandable = allocator == "expandable segments"
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{expandable}"
    if allocator == "stratapool":
        import stratapool

        stratapool.torch.install()
    import torch
    import torchvision  # noqa: F401
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    pynvml.nvmlInit()
    gc.freeze()
    return str(torch.__version__)


def first_pass(workload: str) -> int:
    """Build the model and run it once. Return the most that the GPU had in use after any step."""
    import workloads

    _state["pass"] = workloads.start(workload)
    return max(device_used() for _ in _state["pass"]())


def timed_pass() -> float:
    """Return the milliseconds that a step takes."""
    import torch

    gc.collect()
    torch.cuda.synchronize()
    start = time.perf_counter()
    steps = sum(1 for _ in _state["pass"]())
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / steps


def unload() -> None:
    """Give the workload's memory back."""
    import torch

    if torch.cuda.get_allocator_backend() == "native":
        # A retry empties the cache, and so would lower the peak.
        assert torch.cuda.memory_stats()["num_alloc_retries"] == 0, "the GPU is too small for this"
    _state.clear()
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


class Worker:
    """One allocator's process, and the books on what it holds."""

    def __init__(self, allocator: str) -> None:
        self.allocator = allocator
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.ready = self.process.submit(set_up, allocator)
        # Every change in the GPU's use during this worker's turns, its context included.
        self.held = 0
        self.first_peak = self.peak = 0
        self.times: list[float] = []

    def turn(self, function: Any, *arguments: str) -> Any:
        before = device_used()
        result = self.process.submit(function, *arguments).result()
        self.held += device_used() - before
        self.peak = max(self.peak, self.held)
        return result

    def load(self, workload: str) -> None:
        others = device_used() - self.held
        self.times, self.peak = [], 0
        self.first_peak = self.peak = self.turn(first_pass, workload) - others


def compare(workers: list[Worker], workload: str, rounds: int) -> None:
    """Print one row for each allocator."""
    for worker in workers:
        worker.load(workload)
    for index in range(rounds):
        first = index % len(workers)
        for worker in workers[first:] + workers[:first]:
            worker.times.append(worker.turn(timed_pass))
    for worker in workers:
        worker.turn(unload)
        times = worker.times
        print(
            f"| `{workload}` | {worker.allocator} | {statistics.median(times):.2f}"
            f" | {min(times):.2f} to {max(times):.2f} | {worker.first_peak / GIB:.2f}"
            f" | {worker.peak / GIB:.2f} | {worker.peak / workers[0].peak - 1:+.1%} |",
            flush=True,
        )


def main() -> None:
    names = ["gpt2-train", "gpt2-longest-first", "llama-decode", "resnet50-train"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="timed passes for each allocator")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    pynvml.nvmlInit()
    workers = [Worker(allocator) for allocator in ALLOCATORS]
    (version,) = {worker.ready.result() for worker in workers}
    gpu = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
    print(f"{gpu}, driver {pynvml.nvmlSystemGetDriverVersion()}, PyTorch {version}\n")
    titles = [
        "workload",
        "allocator",
        "step, ms",
        "range",
        "first pass, GiB",
        "peak, GiB",
        "change",
    ]
    print(f"| {' | '.join(titles)} |\n{'| --- ' * len(titles)}|")
    for workload in options.workloads:
        compare(workers, workload, options.rounds)


if __name__ == "__main__":
    main()
