"""A few files out of a large wheel, read from pip's index by HTTP range requests."""

import http.client
import io
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stratapool" / "wheels"

# What the adapter for PyTorch includes, and the two small libraries that its tests link to.
TORCH_PARTS = (
    "torch/version.py",
    "torch/include/c10/",
    "torch/include/torch/headeronly/",
    "torch/include/ATen/core/",
    "torch/lib/libc10",
)
# The versions that a wheel serves with no compiler.
TORCH_VERSIONS = ("2.11.0", "2.15.0", "2.16.0")
CUDA_HEADERS = ("nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88")

# An index that is out of reach, lacks the wheel, or serves only whole files.
UNAVAILABLE = (OSError, http.client.HTTPException, subprocess.SubprocessError, zipfile.BadZipFile)


class RemoteFile(io.RawIOBase):
    """A file on a web server, of which only what is read is downloaded."""

    def __init__(self, url: str) -> None:
        self._url, self._position = url, 0
        self._size = int(self._get(0, 1).headers["Content-Range"].rpartition("/")[2])

    def _get(self, start: int, end: int) -> Any:
        request = urllib.request.Request(self._url, headers={"Range": f"bytes={start}-{end - 1}"})
        response = urllib.request.urlopen(request, timeout=60)
        if response.status != 206:
            raise OSError("the package index does not serve parts of files")
        return response

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._get(self._position, end).read() if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _url_of(requirement: str) -> str:
    # Any Python's wheel has the same headers, and this Python may be one that has none.
    which = ["--no-deps", "--only-binary=:all:", "--python-version=3.12", "--ignore-installed"]
    report = ["--dry-run", "--use-feature=fast-deps", "--quiet", "--report=-", "--retries=1"]
    with tempfile.TemporaryDirectory() as target:
        command = [sys.executable, "-m", "pip", "install", *which, *report, f"--target={target}"]
        done = subprocess.run([*command, requirement], check=True, capture_output=True)
    return str(json.loads(done.stdout)["install"][0]["download_info"]["url"])


def fetch(requirement: str, prefixes: tuple[str, ...]) -> Path:
    """Return a cached folder with those of a wheel's files whose paths start with a prefix."""
    folder = CACHE / f"{requirement}-{os.uname().machine}"
    if folder.exists():
        return folder
    url = _url_of(requirement)
    CACHE.mkdir(parents=True, exist_ok=True)
    with (
        urllib.request.urlopen(url) if url.startswith("file:") else RemoteFile(url) as file,
        zipfile.ZipFile(io.BufferedReader(file, 1 << 20)) as wheel,
        tempfile.TemporaryDirectory(dir=CACHE) as scratch,
    ):
        partial = Path(scratch, "files")
        wheel.extractall(partial, [name for name in wheel.namelist() if name.startswith(prefixes)])
        partial.rename(folder)
    return folder


def torch(version: str) -> Path:
    """Return a folder that is like an installed `torch`, as far as the adapter needs."""
    return fetch(f"torch=={version}", TORCH_PARTS) / "torch"


def cuda_includes() -> list[Path]:
    """Return the folders of the CUDA runtime's headers."""
    return [fetch(it, ("nvidia/",)) / "nvidia" / "cu13" / "include" for it in CUDA_HEADERS]
