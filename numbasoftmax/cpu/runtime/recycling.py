"""The memory of the last large NumPy result that was freed serves the next one of its size.

`malloc` gives such a block back to the system, and faulting in a new one costs as much as a
softmax. So these results come from a handler of our own, as in NumPy's NEP 49. They own their
memory like any array, and only NumPy decides when it is free.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba

from .. import RECYCLED_FROM, RECYCLED_UP_TO
from ..compiling import machine
from ..compiling.compiler import build, inline
from ..compiling.internals import numpy_api
from ..compiling.memory import atomic_swap, call_address, peek, poke

_SET_HANDLER, _DEFAULT_HANDLER = 304, 306  # in the table of NumPy's C API
# Our context: NumPy's own allocator, and then the spare block, whose first word is its size.
_CONTEXT, _MALLOC, _FREE, _SPARE = 0, 8, 32, 40


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`, and then our context."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("allocator", ctypes.c_int64 * 5),  # a context, malloc, calloc, realloc and free
        ("default", ctypes.c_int64 * 5),
        ("spare", ctypes.c_int64),
    )


@inline
def _give_back(context: int, block: int, size: int) -> None:
    call_address(peek(context + _FREE, size), peek(context + _CONTEXT, size), block, size)


@inline
def _malloc(context: int, size: int) -> int:
    block = atomic_swap(context + _SPARE, 0)
    if block and peek(block, size) == size:
        return block
    if block:
        _give_back(context, block, peek(block, size))
    return call_address(peek(context + _MALLOC, size), peek(context + _CONTEXT, size), size)


@inline
def _free(context: int, block: int, size: int) -> None:
    if block and RECYCLED_FROM <= size <= RECYCLED_UP_TO:  # it may have been resized
        poke(block, size)
        block = atomic_swap(context + _SPARE, block)
        size = peek(block, size) if block else 0
    if block:
        _give_back(context, block, size)


def _compiled(function: Any, count: int) -> int:
    host, arguments = machine.host(), (numba.int64,) * count
    code = machine.load(function.__name__, host, lambda: build(function, arguments, host))
    return machine.pinned(code)


@functools.cache
def _handlers() -> tuple[Callable[[Any], Any], Any, Any]:
    """The function that swaps this thread's handler, NumPy's own handler, and ours."""
    address, boxed = ctypes.c_void_p, ctypes.py_object

    def api(name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))

    name_of = api("PyCapsule_GetName", address, boxed)
    opened = api("PyCapsule_GetPointer", address, boxed, address)
    table = ctypes.cast(opened(numpy_api, None), ctypes.POINTER(address))
    default = boxed.from_address(table[_DEFAULT_HANDLER]).value
    theirs = _Handler.from_address(opened(default, name_of(default))).allocator
    # It is never freed, since an array may outlive this module.
    start = api("PyMem_RawCalloc", address, *[ctypes.c_size_t] * 2)(1, ctypes.sizeof(_Handler))
    ours = _Handler.from_address(start)
    ours.name, ours.version, ours.default = b"numbasoftmax", 1, theirs
    context = start + _Handler.default.offset  # NumPy's calloc and realloc ignore it
    ours.allocator[:] = context, _compiled(_malloc, 2), *theirs[2:4], _compiled(_free, 3)
    capsule = api("PyCapsule_New", boxed, address, address, address)(start, name_of(default), None)
    return ctypes.PYFUNCTYPE(boxed, boxed)(table[_SET_HANDLER]), default, capsule


def allocate(make: Callable[[Any], Any], argument: Any) -> Any:
    """The array `make(argument)`. Any other size than the spare block's releases that block."""
    swap, default, ours = _handlers()
    previous = swap(ours)
    try:
        if previous is not default:  # the program has chosen an allocator
            swap(previous)
        return make(argument)
    finally:
        swap(previous)
