"""PyTorch's pluggable allocator on the pool, for a PyTorch that has no adapter."""

import ctypes
import warnings

from . import _native
from ._errors import Error, TooLateError

_HOOK = str(_native.HOME / "libstratapool_torch.so")
_SETTERS = {
    "set_record_stream_fn": "stratapool_torch_record_stream",
    "set_begin_allocate_to_pool": "stratapool_framework_capture_begins",
    "set_end_allocate_to_pool_fn": "stratapool_framework_capture_ended",
    "set_reset_fn": "stratapool_torch_empty_cache",
    "set_memory_fraction_fn": "stratapool_torch_set_memory_fraction",
}
_TOO_LATE = (
    "PyTorch already has an allocator in use, and cannot change it. Call stratapool.torch.install()"
    " at the top of the program, before anything uses CUDA; in a notebook, restart the kernel first"
)

# Names in libc10 and libc10_cuda. A mangled name changes with the signature that it stands for.
_ERROR_CONSTRUCTOR = (
    "_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
)
_OUT_OF_MEMORY_TYPE = "_ZTIN3c1016OutOfMemoryErrorE"
_GET_ALLOCATOR = "_ZN3c1012GetAllocatorERKNS_10DeviceTypeE"
_SET_ALLOCATOR = "_ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh"
_CUDA_ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_CUDA = ctypes.c_int8(1)


def install() -> None:
    """Switch PyTorch's device memory over, unless PyTorch has started CUDA."""
    import torch

    if torch.cuda.is_initialized():
        raise TooLateError(_TOO_LATE)

    hook = ctypes.CDLL(_HOOK)
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        _HOOK, "stratapool_torch_alloc", "stratapool_torch_free"
    )
    for setter, function in _SETTERS.items():
        if not hasattr(allocator.allocator(), setter):
            raise Error(f"PyTorch {torch.__version__} lacks {setter}: PyTorch 2.11 has it")
        getattr(allocator.allocator(), setter)(_address(hook, function))

    # A look-up in a library also searches those that it depends on, and so finds libc10's names.
    internals = ctypes.CDLL(torch._C.__file__)
    _teach_error_type(hook, internals)
    generic_is_cuda = _generic_allocator_is_cudas(internals)
    try:
        torch.cuda.memory.change_current_allocator(allocator)
    except RuntimeError as error:
        raise TooLateError(_TOO_LATE) from error
    if generic_is_cuda:
        current = ctypes.c_void_p.in_dll(internals, _CUDA_ALLOCATOR)
        internals[_SET_ALLOCATOR](_CUDA, current, ctypes.c_uint8(255))


def _address(library: ctypes.CDLL, name: str) -> int | None:
    if not hasattr(library, name):
        return None
    return ctypes.cast(library[name], ctypes.c_void_p).value


def _teach_error_type(hook: ctypes.CDLL, internals: ctypes.CDLL) -> None:
    """Let the hook throw what Python sees as `torch.OutOfMemoryError`."""
    parts = [_address(internals, name) for name in (_ERROR_CONSTRUCTOR, _OUT_OF_MEMORY_TYPE)]
    if not all(parts):
        warnings.warn(
            "with this build of PyTorch, running out of memory raises RuntimeError"
            " and not torch.OutOfMemoryError",
            stacklevel=4,
        )
    hook.stratapool_torch_set_error_type(*map(ctypes.c_void_p, parts))


def _generic_allocator_is_cudas(internals: ctypes.CDLL) -> bool:
    """Whether PyTorch's device-neutral code has the very allocator that `torch.cuda` has.

    `change_current_allocator` leaves it behind. Then `torch.accelerator.empty_cache()` would do
    nothing, and `torch.accelerator.memory_allocated()` would say 0.
    """
    names = (_GET_ALLOCATOR, _SET_ALLOCATOR, _CUDA_ALLOCATOR)
    if not all(hasattr(internals, name) for name in names):
        return False
    get = internals[_GET_ALLOCATOR]
    get.restype = ctypes.c_void_p
    generic: int | None = get(ctypes.byref(_CUDA))
    return generic == ctypes.c_void_p.in_dll(internals, _CUDA_ALLOCATOR).value
