"""The C library and the driver, called as a C program would."""

import ctypes
import functools
from ctypes import byref, c_void_p

from stratapool._native import last_error, library

OK, OUT_OF_MEMORY, INVALID_ARGUMENT, UNKNOWN_POINTER, NO_DRIVER, NO_DEVICE = range(6)
CONFIG, FORKED = 7, 9


def allocate(kind: str, size: int, *place) -> int:
    pointer = c_void_p()
    assert getattr(library, f"stratapool_alloc_{kind}")(pointer, size, *place) == OK, last_error()
    return pointer.value


def refusal(kind: str, size: int, *place) -> int:
    pointer = c_void_p(1)
    status = getattr(library, f"stratapool_alloc_{kind}")(pointer, size, *place)
    assert pointer.value is None
    return status


def call(name: str, *arguments) -> None:
    assert getattr(library, f"stratapool_{name}")(*arguments) == OK, last_error()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def cuda(name: str, *arguments) -> None:
    assert _driver()[name](*arguments) == 0, name


def new_stream(device: int = 0) -> c_void_p:
    context, stream = c_void_p(), c_void_p()
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)
    cuda("cuStreamCreate", byref(stream), 1)
    return stream
