"""Build the libraries and the command that go into the wheel. It needs cargo and a C++ compiler."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
INCLUDE = ROOT / "bindings" / "c" / "include"
NATIVE = HERE / "native"

# Neither can be imported: this file is loaded by its path, and the package is not built yet.
adapter = runpy.run_path(str(HERE / "src" / "stratapool" / "_adapter.py"))
wheel_parts = runpy.run_path(str(HERE / "wheel_parts.py"))


def tool(command: str, advice: str) -> list[str]:
    """Split a command into words, after checking that its program is installed."""
    words = shlex.split(command)
    if shutil.which(words[0]) is None:
        raise RuntimeError(f"building stratapool needs `{words[0]}`: {advice}")
    return words


def build_with_cargo(cargo: list[str]) -> dict[str, Path]:
    """Build the C library and the commands, and return where cargo put each file, by its name."""
    packages = ["--package=stratapool-c", "--package=stratapool", "--features=stratapool/cli"]
    options = ["--release", "--locked", "--message-format=json-render-diagnostics"]
    command = [*cargo, "build", *packages, *options]
    # They load the driver at run time, so a toolkit on this machine must have no say.
    env = {"CUDARC_CUDA_VERSION": "12000", **os.environ}
    output = subprocess.run(command, cwd=ROOT, env=env, check=True, stdout=subprocess.PIPE).stdout
    files = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
    return {path.name: path for path in map(Path, files)}


def build_hook(compiler: list[str], framework: str, library: Path) -> Path:
    """Build the functions that a framework calls, beside the library."""
    hook = library.with_name(f"libstratapool_{framework}.so")
    options = ["-std=c++20", "-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-Wl,-rpath,$ORIGIN"]
    sources = [f"-I{INCLUDE}", str(NATIVE / f"{framework}_hook.cpp"), str(library)]
    subprocess.run([*compiler, *options, *sources, "-o", str(hook)], check=True)
    return hook


def build_adapters(library: Path) -> list[Path]:
    """Build the adapter for each version of PyTorch whose headers can be had."""
    wanted = os.environ.get("STRATAPOOL_TORCH_VERSIONS")
    versions = wheel_parts["TORCH_VERSIONS"] if wanted is None else wanted.replace(",", " ").split()
    folders = []
    for version in versions:
        try:
            includes = [INCLUDE, *wheel_parts["cuda_includes"]()]
            folders.append(wheel_parts["torch"](version))
        except wheel_parts["UNAVAILABLE"] as error:
            print(
                f"PyTorch {version} will build its adapter on first use: {error}", file=sys.stderr
            )

    def build(torch: Path) -> Path:
        output: Path = library.with_name(adapter["file_name"](torch))
        adapter["build"](output, NATIVE, torch, includes, library)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(build, folders))


class NativeLibraries(BuildHookInterface[Any]):
    """Adds the libraries, the command, the header and the licences."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise RuntimeError("stratapool's Python package is for Linux only")
        if version == "editable":
            raise RuntimeError("stratapool has compiled parts: install it without --editable")
        cargo = tool(os.environ.get("CARGO", "cargo"), "install Rust, as https://rustup.rs says")
        compiler = tool(os.environ.get("CXX", "c++"), "install g++, or name a compiler in CXX")
        built = build_with_cargo(cargo)
        library = built["libstratapool_c.so"]
        hooks = [build_hook(compiler, framework, library) for framework in ("torch", "cupy")]
        # For a PyTorch that must build its own adapter.
        for source in (NATIVE / "internal.h", NATIVE / "torch"):
            build_data["force_include"][str(source)] = f"stratapool/native/{source.name}"
        for file in (library, *hooks, *build_adapters(library), INCLUDE / "stratapool.h"):
            build_data["force_include"][str(file)] = f"stratapool/{file.name}"
        # `stratapool run` looks beside itself for the library that it preloads.
        for name in ("stratapool", "stratapool-preload"):
            build_data["shared_scripts"][str(built[name])] = name
        for licence in ROOT.glob("LICENSE-*"):
            build_data["extra_metadata"][str(licence)] = licence.name
        # ctypes loads the libraries, so one wheel serves every version of Python.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
        build_data["pure_python"] = False
