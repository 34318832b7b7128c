"""Whether there is a GPU, found out without starting the driver in this process.

A started driver has read CUDA_VISIBLE_DEVICES for good, and is of no use to a forked child.
"""

import ctypes
import os
import subprocess
import sys

from . import _native
from ._errors import NoGpuError

_NOT_INITIALIZED = 3
_COUNT_DEVICES = """
import ctypes, sys
library, count = ctypes.CDLL(sys.argv[1]), ctypes.c_int()
library.stratapool_last_error.restype = ctypes.c_char_p
library.stratapool_device_count(ctypes.byref(count))
print(count.value, library.stratapool_last_error().decode())
"""

_has_gpu = False


def driver_has_started() -> bool:
    """Whether anything in this process has called `cuInit`."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)


def require_gpu() -> None:
    """Raise unless a new process would see a device."""
    global _has_gpu
    # A frozen program's executable is no interpreter. Its first allocation reports the failure.
    if _has_gpu or getattr(sys, "frozen", False) or not sys.executable:
        return
    library = str(_native.HOME / _native.NAME)
    command = [sys.executable, "-I", "-S", "-c", _COUNT_DEVICES, library]
    answer = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    count, _, error = answer.stdout.strip().partition(" ")
    _has_gpu = count != "0"
    if _has_gpu:
        return
    if error:
        problem = f"{error}. Install NVIDIA's driver, or give this container a GPU"
    else:
        problem = "the CUDA driver sees no device. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    raise NoGpuError(f"{problem}. To run without a GPU, catch stratapool.NoGpuError")
