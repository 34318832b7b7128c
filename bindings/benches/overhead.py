#!/usr/bin/env python3
"""Time PyTorch and CuPy on their own pools and on stratapool.

The two take turns in one process, since processes differ by more than the allocators do.
"""

import argparse
import ctypes
import gc
import statistics
import time
from collections.abc import Callable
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


def model(name: str) -> Callable[[], int]:
    one_pass = workloads.start(name)
    return lambda: sum(1 for _ in one_pass())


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
        "gpt2-train": lambda: model("gpt2-train"),
        "llama-decode": lambda: model("llama-decode"),
    }


def microseconds(run: Callable[[], int]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    steps = run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / steps


def compare(run: Callable[[], int], switch: Callable[[bool], None], seconds: float) -> str:
    """Return the median times, and the median and the range of the ratios within a round."""
    times: dict[bool, list[float]] = {False: [], True: []}
    for pooled in times:
        switch(pooled)
        run()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for pooled in (False, True) if len(times[True]) % 2 else (True, False):
            switch(pooled)
            times[pooled].append(microseconds(run))
    ratios = sorted(ours / theirs for theirs, ours in zip(*times.values(), strict=True))
    theirs, ours, ratio = map(statistics.median, (*times.values(), ratios))
    middle = f"{ratios[len(ratios) // 4]:.3f} to {ratios[len(ratios) * 3 // 4]:.3f}"
    return f"{theirs:.2f} | {ours:.2f} | {ratio:.3f} | {middle} | {len(ratios)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the rows' names")
    parser.add_argument("--seconds", type=float, default=10, help="for each row")
    options = parser.parse_args()
    switch = install()
    gc.freeze()
    print("| step | own pool, µs | stratapool, µs | ratio | its quartiles | rounds |")
    print("| --- " * 6 + "|")
    for name, make in rows().items():
        if options.only in name:
            print(f"| `{name}` | {compare(make(), switch, options.seconds)} |", flush=True)


if __name__ == "__main__":
    main()
