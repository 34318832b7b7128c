"""Finding or building the adapter for one build of PyTorch.

The wheel's build loads this file by its path, so it imports nothing of the package.
"""

import hashlib
import os
import runpy
import shlex
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

# PyTorch's libraries are loaded before the adapter is, and this one depends on all that it needs.
_LINKED = "libtorch_cuda.so"


class BuildError(Exception):
    """There is no compiler, a header is missing, or the adapter does not fit this PyTorch."""


def file_name(torch: Path) -> str:
    """Name the adapter for the PyTorch in a folder. Builds of one commit differ only in CUDA."""
    facts = runpy.run_path(str(torch / "version.py"))
    release = facts["__version__"].partition("+")[0]
    return f"libstratapool_torch-{release}-{facts['git_version'][:12]}.so"


def build(
    output: Path, sources: Path, torch: Path, includes: Iterable[Path], library: Path
) -> None:
    """Compile the adapter in `sources` against the headers in `torch`, and link it to `library`."""
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-shared", "-fPIC"]
    options = ["-std=c++20", "-O2", "-DNDEBUG", "-s", "-Wall", "-Wextra", "-fvisibility=hidden"]
    headers = [f"-isystem{folder}" for folder in (torch / "include", *includes)]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may build at once, so the file appears only when it is whole.
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            stub, built = Path(scratch, _LINKED), Path(scratch, output.name)
            _run(*compiler, "-xc++", os.devnull, f"-Wl,-soname,{_LINKED}", "-o", stub)
            inputs = (sources / "torch" / "adapter.cpp", "-Wl,--no-as-needed", stub, library)
            _run(*compiler, *options, *headers, *inputs, "-o", built)
            built.replace(output)
    except OSError as error:
        raise BuildError(error) from error


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise BuildError(errors[0] if errors else done.stderr.strip())


def _cuda_includes(torch: Path) -> list[Path]:
    """Return the folders of CUDA's headers. PyTorch's own lack `crt`, which Triton's have."""
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    installed = ("nvidia/cu[0-9]*", "nvidia/cuda_runtime", "triton/backends/nvidia")
    roots = [root for pattern in installed for root in sorted(torch.parent.glob(pattern))]
    return [root / "include" for root in (*roots, toolkit)]


def find_or_build(home: Path, torch: Path) -> Path:
    """Return the adapter that came in the package `home`, or one that is built once and cached."""
    name = file_name(torch)
    if (home / name).exists():
        return home / name
    sources = home / "native"
    inputs = sorted(path for path in sources.rglob("*") if path.is_file())
    # A build from changed sources of PyTorch has the same commit.
    inputs += sorted((torch / "include" / "c10" / "cuda").glob("*.h"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cached = cache / "stratapool" / "adapters" / f"{os.uname().machine}-{digest[:16]}" / name
    if not cached.exists():
        build(cached, sources, torch, [home, *_cuda_includes(torch)], home / "libstratapool_c.so")
    return cached
