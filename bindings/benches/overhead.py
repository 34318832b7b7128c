#!/usr/bin/env python3
"""Time PyTorch and CuPy on their own pools and on stratapool.

The two take turns in one process, since processes differ by more than the allocators do.
"""

import argparse
import ctypes
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import stratapool
import torch
import workloads

TORCH_ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"


def install() -> Callable[[bool], None]:
    """Install the pool, and return a switch between it and the frameworks' own."""
    pointer = ctypes.c_void_p.in_dll(ctypes.CDLL(torch._C.__file__), TORCH_ALLOCATOR)
    theirs = pointer.value, cupy.cuda.get_allocator()
    stratapool.torch.install()
    stratapool.cupy.install()
    ours = pointer.value, cupy.cuda.get_allocator()

    def switch(pooled: bool) -> None:
        pointer.value, allocator = ours if pooled else theirs
        cupy.cuda.set_allocator(allocator)

    return switch


def repeated(call: Callable[[], object]) -> Callable[[], int]:
    return lambda: sum(call() is not None for _ in range(200))


def model(start: Callable[[], workloads.Pass], steps: int) -> Callable[[], int]:
    torch.backends.cuda.enable_cudnn_sdp(False)
    one_pass = start()
    return lambda: sum(1 for _ in itertools.islice(one_pass(), steps))


def on(stream: Any, run: Callable[[], int]) -> Callable[[], int]:
    def run_there() -> int:
        with stream:
            return run()

    return run_there


def rows() -> dict[str, Callable[[], Callable[[], int]]]:
    """Each row makes a function that does some work, and says in how many steps."""
    gpu, array = torch.device("cuda"), cupy.ones(1000)
    torch_empty = repeated(lambda: torch.empty(1024, device=gpu))
    cupy_empty, cupy_add = repeated(lambda: cupy.empty(512)), repeated(lambda: array + 1)
    return {
        "torch.empty": lambda: torch_empty,
        "torch.empty, side stream": lambda: on(torch.cuda.Stream(), torch_empty),
        "cupy.empty": lambda: cupy_empty,
        "cupy x + 1": lambda: cupy_add,
        "cupy x + 1, side stream": lambda: on(cupy.cuda.Stream(), cupy_add),
        # Few layers and short batches, so that the time is mostly the host's.
        "training": lambda: model(lambda: workloads.gpt2_train([130, 480, 260, 70], layers=4), 4),
        "generate": lambda: model(workloads.llama_decode, 1),
    }


def microseconds(run: Callable[[], int]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    steps = run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / steps


def compare(
    run: Callable[[], int], switch: Callable[[bool], None]
) -> Iterator[tuple[float, float]]:
    """Yield the times of each round, on the own pool and on stratapool."""
    for pooled in (False, True):
        switch(pooled)
        run()
    for order in itertools.cycle([(False, True), (True, False)]):
        times = {}
        for pooled in order:
            switch(pooled)
            times[pooled] = microseconds(run)
        yield times[False], times[True]


def summary(rounds: list[tuple[float, float]]) -> str:
    """Return the median times, and the median and the quartiles of the rounds' ratios."""
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    low, ratio, high = statistics.quantiles([b / a for a, b in rounds], method="inclusive")
    return f"{theirs:.2f} | {ours:.2f} | {ratio:.3f} | {low:.3f} to {high:.3f} | {len(rounds)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the rows' names")
    parser.add_argument("--rounds", type=int, default=50, help="for each row")
    options = parser.parse_args()
    switch = install()
    gc.freeze()
    print("| step | own pool, µs | stratapool, µs | ratio | its quartiles | rounds |")
    print("| --- " * 6 + "|")
    for name, make in rows().items():
        if options.only in name:
            rounds = list(itertools.islice(compare(make(), switch), options.rounds))
            print(f"| `{name}` | {summary(rounds)} |", flush=True)


if __name__ == "__main__":
    main()
