#!/usr/bin/env python3
"""Times stratapool and its peers one after another, and writes results.jsonl, .md and .svg.

Run the copy that scripts/gpu-bundle puts beside the built harnesses. Exits with 1 if one of our
rows failed or a harness broke. A missed target, or an error that a peer returns, is only a result.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

HERE = Path(__file__).resolve().parent
ALLOCATORS = HERE / "allocators"
PEERS_DIR = HERE / "peers"

EVERY_MEMORY = ("device/", "pinned/", "replay/")
# The prefixes of the rows that each peer takes.
PEERS = {
    "stratapool-c": ("device/pair/", "device/churn/", "device/per-thread-pair/", "pinned/pair/"),
    "driver": (*EVERY_MEMORY, "cold/"),
    "rmm-pool": EVERY_MEMORY,
    "rmm-arena": ("device/", "replay/"),
    "rmm-binning": ("device/", "replay/"),
    "pytorch": EVERY_MEMORY,
    "pytorch-expandable": ("replay/", "cold/"),
    "use-alone": ("device/kernel/", "pinned/upload/"),
}

Command = Sequence[str | Path]


def execute(command: Command, timeout_s: float) -> tuple[str, str | None]:
    """Returns what the command printed, and what went wrong with it, if anything."""
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=timeout_s, check=False)
    except subprocess.TimeoutExpired as expired:
        return (expired.stdout or b"").decode(), f"timed out after {timeout_s:.0f} s"
    except OSError as error:
        return "", str(error)
    return done.stdout.decode(), f"exit status {done.returncode}" if done.returncode else None


def compile_pytorch(library: Path) -> str | None:
    """Returns what went wrong, if anything."""
    spec, nvcc = importlib.util.find_spec("torch"), shutil.which("nvcc")
    if spec is None or spec.origin is None or nvcc is None:
        return "PyTorch's harness needs PyTorch, and nvcc on the PATH for the toolkit's headers"
    torch, toolkit = Path(spec.origin).parent, Path(nvcc).resolve().parents[1]
    command: Command = [
        *("g++", "-O3", "-DNDEBUG", "-std=c++17", "-shared", "-fPIC", "-pthread"),
        *("-isystem", torch / "include", "-isystem", toolkit / "include"),
        *(PEERS_DIR / "pytorch.cpp", "-o", library, PEERS_DIR / "libcudart.so.13"),
        *(f"-L{torch}/lib", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ldl"),
    ]
    with ThreadPoolExecutor() as background:
        # A first import reads gigabytes from disk, which may as well overlap with the compiler.
        background.submit(execute, [sys.executable, "-c", "import torch"], 120)
        problem = execute(command, 120)[1]
    return problem and f"compiling the harness: {problem}"


class Recorder:
    """Collects each harness's lines, with a failure in place of every row it did not finish."""

    def __init__(self, results: TextIO, backend: str) -> None:
        self.results = results
        self.backend = backend
        self.broken = False

    def record(self, name: str, rows: Sequence[str], output: str, problem: str | None) -> None:
        # RMM logs to standard output too.
        lines = [line for line in output.splitlines() if line.startswith('{"') and line[-1] == "}"]
        finished = {json.loads(line)["row"] for line in lines}
        for row in rows:
            if row not in finished:
                backend = "none" if row.startswith("scratch/") else self.backend
                reason = f"the harness ended first: {problem}"
                fields = {"row": row, "allocator": name, "backend": backend, "failed": reason}
                lines.append(json.dumps(fields))
        self.results.writelines(f"{line}\n" for line in lines)
        self.results.flush()
        if problem:
            print(f"{name}: {problem}", file=sys.stderr)
            self.broken = True


def comma_separated_peers(text: str) -> list[str]:
    names = [] if text == "none" else list(dict.fromkeys(text.split(",")))
    for name in names:
        if name not in PEERS:
            raise argparse.ArgumentTypeError(f"no peer is called {name!r}")
    return names


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", help="whole parts of a row's name: `churn`, `device/pair/1`")
    add("--out", type=Path, default=Path(), help="the folder for the results")
    add("--traces", type=Path, default=HERE.parent / "traces", help="the folder of traces")
    add("--round-ms", type=positive, default=25, help="the time bound of one round (default: 25)")
    add("--runs", type=positive, default=3, help="how often each harness runs (default: 3)")
    add("--sim", action="store_true", help="time the simulated backend, with no peers")
    peers_help = f"`none` for only our side, or some of {','.join(PEERS)}"
    add("--peers", type=comma_separated_peers, default=list(PEERS), help=peers_help)
    options = parser.parse_intermixed_args()
    if not ALLOCATORS.is_file():
        parser.error("no harness is built here: run scripts/gpu-bundle and use its copy of this")
    return options


@contextmanager
def timed(what: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    print(f"{what}: {time.monotonic() - start:.1f} s", file=sys.stderr)


def measure(options: argparse.Namespace, inputs: Path, recorder: Recorder) -> str | None:
    """Returns what kept the run from starting, if anything."""
    round_ms = str(options.round_ms)
    ours: Command = [ALLOCATORS, "--traces", options.traces, "--round-ms", round_ms]
    listing, problem = execute([*ours, "--list", "--export", inputs, *options.filters], 60)
    if problem:
        return problem
    rows = listing.splitlines()

    harnesses: list[tuple[str, Command, Sequence[str]]] = [
        ("stratapool", [*ours, "--backend", recorder.backend, *options.filters], rows)
    ]
    for peer in [] if options.sim else options.peers:
        its_rows = [row for row in rows if row.startswith(PEERS[peer])]
        if not its_rows:
            continue
        harness: Command = [PEERS_DIR / "native"]
        if peer.startswith("pytorch"):
            harness = [sys.executable, PEERS_DIR / "load_pytorch.py", inputs / "pytorch.so"]
            with timed("compiling PyTorch's harness"):
                is_built = (inputs / "pytorch.so").exists()
                problem = None if is_built else compile_pytorch(inputs / "pytorch.so")
            if problem:
                recorder.record(peer, its_rows, "", problem)
                continue
        harnesses.append((peer, [*harness, peer, inputs, round_ms, *its_rows], its_rows))

    # They take turns, so that a slow spell of the machine does not fall on one of them alone.
    for name, command, their_rows in harnesses * options.runs:
        # About four times what the rows should take, beside the start-up.
        timeout_s = 30 + len(their_rows) * (1 + options.round_ms / 25)
        with timed(name):
            recorder.record(name, their_rows, *execute(command, timeout_s))
    return None


def hardware() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"]
    gpu, problem = execute(query, 20)
    gpu = "no GPU found" if problem else gpu.strip().replace(", ", ", driver ")
    cpu_info = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in cpu_info if line.startswith("model name"))
    return f"{gpu}; {len(os.sched_getaffinity(0))} cores of {next(models, 'an unnamed CPU')}"


def main() -> int:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    results = options.out / "results.jsonl"
    with tempfile.TemporaryDirectory() as inputs, results.open("w") as file:
        recorder = Recorder(file, "sim" if options.sim else "cuda")
        if problem := measure(options, Path(inputs), recorder):
            print(f"error: listing the rows: {problem}", file=sys.stderr)
            return 2
    svg = options.out / "results.svg"
    tables, problem = execute([sys.executable, HERE / "compare.py", results, "--svg", svg], 60)
    report = f"Hardware: {hardware()}.\n\n{tables}"
    (options.out / "results.md").write_text(report)
    print(report, end="")
    return 1 if problem or recorder.broken else 0


if __name__ == "__main__":
    sys.exit(main())
