"""Numba's external memory manager. Importing this imports Numba."""

import ctypes
import weakref
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from . import _native, _sharing
from ._native import check, library

_DRIVER_OUT_OF_MEMORY = 2


def _free(address: int) -> None:
    check(library.stratapool_framework_free_when_idle(address))


class MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Numba names no stream. So a free waits for the device, and is put off, as Numba's own is."""

    interface_version = 1

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._live: set[int] = set()

    def initialize(self) -> None:
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = self.get_memory_info().total

    def get_memory_info(self) -> Any:
        return cuda.MemoryInfo(*driver.driver.cuMemGetInfo())

    def memalloc(self, size: int) -> Any:
        pointer = ctypes.c_void_p()
        request = pointer, max(size, 1), int(self.context.device.id)
        status = library.stratapool_framework_alloc_idle(*request)
        if status == _native.OUT_OF_MEMORY:
            self.deallocations.clear()
            status = library.stratapool_framework_alloc_idle(*request)
        if status == _native.OUT_OF_MEMORY:
            text = f"CUDA_ERROR_OUT_OF_MEMORY: stratapool: {_native.last_error()}"
            raise driver.CudaAPIError(_DRIVER_OUT_OF_MEMORY, text)
        check(status)
        address, live, deallocations = pointer.value or 0, self._live, self.deallocations
        live.add(address)

        def finalize() -> None:
            if address in live:
                live.remove(address)
                deallocations.add_item(_free, address, size)

        return cuda.MemoryPointer(weakref.proxy(self.context), pointer, size, finalizer=finalize)

    def reset(self) -> None:
        super().reset()
        # The finalizers that are still to run keep the old set, so they leave new blocks alone.
        live, self._live = self._live, set()
        while live:
            _free(live.pop())

    def get_ipc_handle(self, memory: Any) -> Any:
        shared = _sharing.share(memory.device_pointer_value)
        if shared is None:
            return super().get_ipc_handle(memory)
        source = self.context.device.get_device_identity()
        return IpcHandle(memory, shared[0], memory.size, source, shared[1])


class IpcHandle(cuda.IpcHandle):  # type: ignore[misc]
    """Opens through the pool, also in a process that has not installed it."""

    _address: int | None = None

    def open(self, context: Any) -> Any:
        if self.base is not None:
            raise ValueError("the process that made an IpcHandle cannot open it")
        if self._address is not None:
            raise ValueError("the IpcHandle is open already")
        self._address = _sharing.open_handle(self.handle, int(context.device.id)) or 0
        pointer = ctypes.c_void_p(self._address + self.offset)
        return cuda.MemoryPointer(weakref.proxy(context), pointer, self.size)

    open_direct = open_staged = open

    def close(self) -> None:
        if self._address is None:
            raise ValueError("the IpcHandle is not open")
        _sharing.close(self._address)
        self._address = None

    def __reduce__(self) -> tuple[Any, ...]:
        return IpcHandle, (None, self.handle, self.size, self.source_info, self.offset)
