"""Real models give the same losses and tokens as on PyTorch's own allocator."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import stratapool
from isolation import run


def print_results(name: str, pooled: bool) -> None:
    if pooled:
        stratapool.torch.install()
    import torch
    import workloads

    torch.use_deterministic_algorithms(True)
    results = [value for step in workloads.start(name)() for value in step.flatten().tolist()]
    assert (stratapool.stats().device.peak_live_bytes > 1 << 30) == pooled
    print(json.dumps(results))


@pytest.mark.parametrize("name", ["gpt2-train", "llama-decode", "resnet50-train"])
def test_results_are_identical(name):
    def results(pooled: bool) -> list[float]:
        done = run(print_results, name, pooled, CUBLAS_WORKSPACE_CONFIG=":4096:8")
        return json.loads(done.stdout.splitlines()[-1])

    theirs, ours = ThreadPoolExecutor().map(results, [False, True])
    assert ours == theirs
    assert all(map(math.isfinite, ours)) and len(set(ours)) >= 8
