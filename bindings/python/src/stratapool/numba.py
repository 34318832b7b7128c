"""Put Numba's device memory on the pool.

`NUMBA_CUDA_MEMORY_MANAGER=stratapool.numba` does the same as `install`.
"""

from typing import Any

from ._errors import TooLateError
from ._probe import require_gpu

__all__ = ["install"]

_installed = False


def install() -> None:
    """Make Numba allocate its device memory from the pool. A second call does nothing.

    Raises:
        NoGpuError: There is no driver or device.
        TooLateError: Numba has a context already, whose memory manager cannot change.
    """
    global _installed
    if _installed:
        return
    require_gpu()
    from numba import cuda

    from ._numba_plugin import MemoryManager

    contexts = [device.primary_context for device in cuda.cudadrv.driver.driver.devices.values()]
    if any(it and not isinstance(it.memory_manager, MemoryManager) for it in contexts):
        raise TooLateError("call stratapool.numba.install() before Numba uses the GPU")
    cuda.set_memory_manager(MemoryManager)
    _installed = True


def __getattr__(name: str) -> Any:
    if name != "_numba_memory_manager":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._numba_plugin import MemoryManager

    return MemoryManager
