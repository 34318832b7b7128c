"""Builds the C programs of `programs/`, and runs them plain or under `stratapool run`.

They run on the simulated driver, or on the machine's own if ON_GPU=1 is set.
"""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parents[1]
ON_GPU = os.environ.get("ON_GPU") == "1"
SERVED = re.compile(
    r"^stratapool: served (\d+) device, (\d+) pinned and (\d+) stream-ordered allocations$", re.M
)

# The flags of `stratapool run`, or None for a run without it.
Flags = tuple[str, ...] | None
PLAIN: Flags = None
DEFAULT: Flags = ()
NO_WAIT: Flags = ("--no-wait",)
PIN_ON_USE: Flags = ("--pin-on-use",)


def modes(*chosen: Flags) -> pytest.MarkDecorator:
    """Run a test once for each of these values of its `flags`."""
    names = ["plain" if flags is None else " ".join(flags) or "default" for flags in chosen]
    return pytest.mark.parametrize("flags", chosen, ids=names)


every_mode = modes(PLAIN, DEFAULT, NO_WAIT)
two_devices = pytest.mark.skipif(ON_GPU, reason="it needs two devices that can be peers")


class Served(NamedTuple):
    device: int = 0
    pinned: int = 0
    ordered: int = 0


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def served(self) -> Served:
        """The sum over every process that reported."""
        reports = [map(int, counts) for counts in SERVED.findall(self.stderr)]
        return Served(*map(sum, zip(*reports, strict=True)))


@functools.cache
def command() -> str:
    """The `stratapool` that was installed with this Python's packages, or else any."""
    found = shutil.which("stratapool", path=sysconfig.get_path("scripts"))
    found = found or shutil.which("stratapool")
    assert found, "`stratapool` is not installed"
    return found


@functools.cache
def driver_dir() -> str:
    if ON_GPU:
        return "/usr/local/cuda/lib64/stubs"
    return subprocess.check_output([ROOT / "scripts" / "sim-driver"], text=True).strip()


@functools.cache
def _output_dir() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="programs-")


@functools.cache
def program(name: str, *options: str) -> str:
    """Compile a program. It is linked to the driver only if it calls that."""
    output = f"{_output_dir().name}/{name}"
    cuda = os.environ.get("CUDA_INCLUDE", "/usr/local/cuda/include")
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-isystem", cuda]
    source = [f'-DKERNELS="{ROOT}/kernels/basic.ptx"', TESTS / "programs" / f"{name}.c"]
    libraries = ["-pthread", "-Wl,--as-needed", f"-L{driver_dir()}", "-lcuda", "-ldl"]
    subprocess.run(["cc", *strict, *options, *source, *libraries, "-o", output], check=True)
    return output


def environment(**extra: str) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if not name.startswith("STRATAPOOL_")}
    if ON_GPU:
        # Loading a kernel, or sharing a hardware queue, would wait for a held stream.
        return own | {"CUDA_MODULE_LOADING": "EAGER", "CUDA_DEVICE_MAX_CONNECTIONS": "32"} | extra
    simulated = {
        "LD_LIBRARY_PATH": driver_dir(),
        "SIM_DRIVER": "1",
        "SIM_DRIVER_DEVICE_MIB": "2048",
    }
    return own | simulated | extra


def execute(*words: str | bytes | Path, **env: str) -> Outcome:
    done = subprocess.run(
        words, env=environment(**env), capture_output=True, errors="surrogateescape", timeout=100
    )
    # pytest shows these if the test fails.
    print(done.stdout, done.stderr, sep="")
    return Outcome(done.returncode, done.stdout, done.stderr)


def launcher(flags: Flags) -> list[str]:
    return [] if flags is None else [command(), "run", "--report", *flags, "--"]


def check(
    flags: Flags, name: str, *arguments: str, served: Served | None = None, misuse=False, **env: str
) -> Outcome:
    """Run a case, which must pass. The pool must serve exactly `served`, or else something."""
    outcome = execute(*launcher(flags), program(name), *arguments, **env)
    assert outcome.status == 0, outcome.stderr
    assert misuse or "sim-driver:" not in outcome.stderr
    if flags is not None:
        assert outcome.served == served if served else any(outcome.served)
    return outcome
