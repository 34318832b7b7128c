#!/usr/bin/env python3
"""Time a PyTorch job under `stratapool run`, when its tensors need 10% more than its limit.

The job trains GPT-2, and knows nothing of the pool. It must fail at that limit without an overflow,
and give the plain run's losses with one. It needs an idle GPU, torch and transformers.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any


def job() -> None:
    import torch
    import workloads

    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    losses, times, start = [], [], time.perf_counter()
    for loss in workloads.gpt2_train([512] * 16)():
        losses.append(loss.item())
        times.append((time.perf_counter() - start) * 1000)
        start = time.perf_counter()
    peak = torch.cuda.max_memory_allocated()
    print(json.dumps({"losses": losses, "ms": statistics.median(times), "peak": peak}))


def run(*flags: str) -> subprocess.CompletedProcess[str]:
    launcher = ["stratapool", "run", "--report", *flags, "--"] if flags else []
    env = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    command = [*launcher, sys.executable, __file__, "job"]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def results(name: str, *flags: str) -> Any:
    done = run(*flags)
    if done.returncode:
        sys.exit(f"{name}: the job failed\n{done.stderr}")
    figures = json.loads(done.stdout.splitlines()[-1])
    overflow = [line for line in done.stderr.splitlines() if "stratapool: overflow" in line]
    print(f"{name}: {figures['ms']:.1f} ms a step", *overflow, sep="; ", flush=True)
    return figures


def main() -> None:
    plain = results("plain")
    peak = plain["peak"]
    limit, overflow = f"--device-limit={int(peak / 1.1)}", f"--overflow-limit={peak}"
    print(f"the tensors peak at {peak >> 20} MiB")
    if "OutOfMemoryError" not in run(limit).stderr:
        sys.exit("the job did not run out of memory without an overflow")
    for figures in results("it fits", overflow), results("10% over", limit, overflow):
        if figures["losses"] != plain["losses"]:
            sys.exit("the losses differ from the plain run's")


if __name__ == "__main__":
    job() if sys.argv[1:] == ["job"] else main()
