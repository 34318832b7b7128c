"""The pool's other modes, chosen from the environment, under both frameworks."""

import pytest
import stratapool
from isolation import run


def train_and_churn() -> None:
    stratapool.torch.install()
    stratapool.cupy.install()
    import cupy
    import torch

    weights = torch.zeros(1000, device="cuda", requires_grad=True)
    for _ in range(20):
        (weights - 3).square().sum().backward()
        weights.data -= 0.25 * weights.grad
        weights.grad = None
    assert weights.mean().item() == pytest.approx(3, abs=1e-4)
    for step in range(20):
        with cupy.cuda.Stream(non_blocking=True):
            assert cupy.full(12345, step).sum().item() == 12345 * step
    stratapool.trim()


@pytest.mark.parametrize("setting", ["HEAP_MODE=segments", "CHECKED=1", "PASS_THROUGH=1"])
def test_a_mode_gives_right_results(setting):
    name, value = setting.split("=")
    run(train_and_churn, **{f"STRATAPOOL_{name}": value})


def test_a_trace_has_both_frameworks_allocations(tmp_path):
    run(train_and_churn, STRATAPOOL_TRACE=str(tmp_path / "trace.csv"))
    rows = [line.split(",") for line in (tmp_path / "trace.csv").read_text().splitlines()]
    sizes = [int(row[4]) for row in rows if row[2] == "allocate"]
    assert sizes.count(4000) >= 40 and sizes.count(12345 * 8) == 20
