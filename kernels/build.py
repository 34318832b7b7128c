#!/usr/bin/env python3
"""Regenerate each kernel's PTX from its source, or with --check say which are out of date.

It needs no toolkit: pip fetches NVRTC into target/. An old NVRTC is used on purpose, since a driver
loads only PTX that is no newer than itself.
"""

import ctypes
import subprocess
import sys
from pathlib import Path

NVRTC = "nvidia-cuda-nvrtc-cu11==11.8.89"
OPTIONS = [b"--gpu-architecture=compute_60", b"--std=c++17"]
HERE = Path(__file__).resolve().parent


def load_nvrtc() -> ctypes.CDLL:
    """Return NVRTC, installing it first if need be."""
    home = HERE.parent / "target" / "nvrtc"
    folder = home / "nvidia" / "cuda_nvrtc" / "lib"
    if not folder.is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", str(home), NVRTC], check=True)
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.11.8"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.11.2"))


def compile_to_ptx(nvrtc: ctypes.CDLL, source: Path) -> bytes:
    """Return the PTX of one source file, or exit with the compiler's messages."""
    program = ctypes.c_void_p()
    name = source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    failed = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options)
    getter = "nvrtcGetProgramLog" if failed else "nvrtcGetPTX"
    size = ctypes.c_size_t()
    getattr(nvrtc, getter + "Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, getter)(program, text)
    if failed:
        sys.exit(text.value.decode())
    return text.value


def main() -> None:
    """Write, or check, every PTX file."""
    if sys.argv[1:] not in ([], ["--check"]):
        sys.exit("usage: kernels/build.py [--check]")
    nvrtc = load_nvrtc()
    for source in sorted(HERE.glob("*.cu")):
        ptx, target = compile_to_ptx(nvrtc, source), source.with_suffix(".ptx")
        if not sys.argv[1:]:
            target.write_bytes(ptx)
        elif not target.exists() or target.read_bytes() != ptx:
            sys.exit(f"{target.name} is out of date: run kernels/build.py")


if __name__ == "__main__":
    main()
