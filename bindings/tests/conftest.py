import subprocess

import pytest
from isolation import BINDINGS


@pytest.fixture(scope="session")
def sim_driver_dir() -> str:
    return subprocess.check_output([BINDINGS.parent / "scripts" / "sim-driver"], text=True).strip()


@pytest.fixture
def sim_driver(sim_driver_dir, monkeypatch) -> str:
    """Give the processes that a test starts the simulated driver."""
    monkeypatch.setenv("LD_LIBRARY_PATH", sim_driver_dir)
    monkeypatch.setenv("SIM_DRIVER", "1")
    return sim_driver_dir
