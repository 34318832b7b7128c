#!/usr/bin/env python3
"""Time making and dropping a 4 KiB array from Python, on its framework's pool and on stratapool."""

import multiprocessing
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import stratapool

CALLS = 5000


def microseconds(make: Callable[[], object]) -> float:
    """The best of seven runs."""
    return min(timeit.repeat(make, number=CALLS, repeat=7)) * 1e6 / CALLS


def measure(pooled: bool) -> dict[str, float]:
    if pooled:
        stratapool.torch.install()
        stratapool.cupy.install()
    import cupy
    import torch

    gpu, times = torch.device("cuda"), {}

    def on_current_streams(name: str) -> None:
        times[f"`torch.empty`, {name}"] = microseconds(lambda: torch.empty(1024, device=gpu))
        times[f"`cupy.empty`, {name}"] = microseconds(lambda: cupy.empty(512))

    on_current_streams("default stream")
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream():
        on_current_streams("another stream")
    return times


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    results = []
    for pooled in (False, True):
        with ProcessPoolExecutor(1, spawn) as process:
            results.append(process.submit(measure, pooled).result())
    theirs, ours = results
    print("| call | own pool, µs | stratapool, µs |\n| --- | --- | --- |")
    for name in sorted(theirs):
        print(f"| {name} | {theirs[name]:.2f} | {ours[name]:.2f} |")


if __name__ == "__main__":
    main()
