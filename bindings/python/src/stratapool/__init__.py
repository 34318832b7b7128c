"""One GPU memory pool for PyTorch, CuPy and Numba.

Call `stratapool.torch.install()`, `stratapool.cupy.install()` or `stratapool.numba.install()`.
Importing this package imports no framework, and does not start the driver.
"""

from . import cupy as cupy
from . import numba as numba
from . import torch as torch
from ._errors import Error, NoGpuError, TooLateError
from ._moving import Growable, Partition, set_overflow_limit
from ._native import library as _library
from ._pool import Allocation, Stats, Usage, library_dir, locate, report, stats, trim
from ._settings import (
    reset_peaks,
    set_device_limit,
    set_pinned_limit,
    set_release_after,
    set_slack,
    trim_to,
)

__version__: str = _library.stratapool_version().decode()

# Without `torch`, `cupy` and `numba`, which a star import would put in place of the frameworks.
__all__ = [
    "Allocation",
    "Error",
    "Growable",
    "NoGpuError",
    "Partition",
    "Stats",
    "TooLateError",
    "Usage",
    "library_dir",
    "locate",
    "report",
    "reset_peaks",
    "set_device_limit",
    "set_overflow_limit",
    "set_pinned_limit",
    "set_release_after",
    "set_slack",
    "stats",
    "trim",
    "trim_to",
]
