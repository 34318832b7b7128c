"""The wheel's adapters, between PyTorch's own allocator libraries and the simulated driver."""

import os
import runpy
import subprocess
from pathlib import Path

import pytest
import stratapool
from isolation import BINDINGS
from stratapool import _adapter

PARTS = runpy.run_path(str(BINDINGS / "python" / "wheel_parts.py"))
VERSIONS = PARTS["TORCH_VERSIONS"]
CASES = """late late_peer streams graphs checkpoints running_out segments fixed_segments pinned
sharing"""
HOME = stratapool.library_dir()


@pytest.fixture(scope="module", params=VERSIONS)
def caller(request, sim_driver_dir, tmp_path_factory) -> tuple[Path, str]:
    """The program, and where its libraries are."""
    torch, includes = PARTS["torch"](request.param), PARTS["cuda_includes"]()
    folder = tmp_path_factory.mktemp("adapter")
    # The adapter depends on this only to reach the others.
    (folder / "libtorch_cuda.so").symlink_to(torch / "lib" / "libc10_cuda.so")
    places = [sim_driver_dir, HOME, folder, torch / "lib", includes[0].with_name("lib")]
    options = ["-std=c++20", "-Wall", "-Werror", "-rdynamic", f"-I{HOME}", "-o", folder / "caller"]
    options += [f"-isystem{it}" for it in (torch / "include", *includes)]
    options += [f"-L{it}" for it in places]
    libraries = [
        f"-l:{_adapter.file_name(torch)}",
        "-lstratapool_c",
        "-lc10",
        "-lc10_cuda",
        "-lcuda",
    ]
    sources = Path(__file__).with_name("adapter").glob("*.cpp")
    path = ":".join(map(str, places))
    env = os.environ | {"LD_LIBRARY_PATH": path}
    subprocess.run(
        ["c++", *options, *sources, *libraries, "-l:libcudart.so.13"], check=True, env=env
    )
    return folder / "caller", path


@pytest.mark.parametrize("case", CASES.split())
def test_the_adapter(caller, case, sim_driver):
    program, path = caller
    env = os.environ | {"LD_LIBRARY_PATH": path}
    done = subprocess.run([program, case], env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("version", VERSIONS)
def test_the_wheel_needs_no_compiler(version, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    found = _adapter.find_or_build(HOME, PARTS["torch"](version))
    assert found.parent == HOME and version in found.name


def test_another_build_of_pytorch_gets_an_adapter_of_its_own(tmp_path, monkeypatch):
    torch = tmp_path / "torch"
    torch.mkdir()
    (torch / "include").symlink_to(PARTS["torch"](VERSIONS[0]) / "include")
    (torch / "version.py").write_text(f"__version__, git_version = '{VERSIONS[0]}', 'abc'")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(_adapter.BuildError, match="No such file"):
        _adapter.find_or_build(HOME, torch)

    (tmp_path / "nvidia").mkdir()
    for number, include in enumerate(PARTS["cuda_includes"]()):
        (tmp_path / "nvidia" / f"cu{number}").symlink_to(include.parent)
    built = _adapter.find_or_build(HOME, torch)
    assert built.is_relative_to(tmp_path / "cache") and built.name.endswith("-abc.so")
    monkeypatch.setenv("CXX", "false")
    assert _adapter.find_or_build(HOME, torch) == built
