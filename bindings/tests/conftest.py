from pathlib import Path

import pytest
from isolation import build


@pytest.fixture(scope="session")
def fake_driver_dir(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("driver")
    options = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    build("c++", Path(__file__).with_name("fake_driver.cpp"), folder / "libcuda.so.1", *options)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


@pytest.fixture
def fake_driver(fake_driver_dir, monkeypatch) -> Path:
    """Give the processes that a test starts the stand-in for a driver."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_driver_dir))
    return fake_driver_dir
