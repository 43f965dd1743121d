"""A kernel as a Numba function, for one row of any width.

A short row allocates nothing: the kernel's frame and its scratch memory lie on the caller's stack.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from ...job import RESULT, Job
from ..compiling.compiler import I8, I64, primitive
from ..compiling.machine import pinned
from ..planning.plan import plan
from ..spec import FRAME, LINE
from .launch import compiled

MOST_STACK = 1 << 16  # bytes of scratch memory
_KERNEL = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I8.as_pointer()])


def runner(job: Job) -> Callable[..., Any]:
    """`run(size, temperature, operands)`, with an array of one axis or a number for each operand.

    It returns those numbers that are results, in place of which it was given any of their type.
    """
    spec = plan(replace(job, invariant=True)).spec
    spec = replace(spec, alone=True, blocked=True, overlapped=False)
    call = _caller(pinned(compiled(spec)), [operand.role == RESULT for operand in job.operands])
    *_, fixed = spec.offsets
    planes, lanes, vector_bytes = spec.planes, spec.lanes, spec.vector_bytes

    @numba.njit(forceinline=True)
    def run(size: int, temperature: float, operands: Any) -> Any:
        plane = (size // lanes + 1) * vector_bytes
        needed = fixed + planes * plane + LINE
        if needed > MOST_STACK:
            return call(size, plane, temperature, operands, np.empty(needed, np.uint8))
        return call(size, plane, temperature, operands, None)

    return run


def _on_stack(module: Any) -> Any:
    """`f(kernel, frame)`, which gives a kernel its scratch memory. If it were inlined, a caller
    that recurses would hold that memory at each level."""
    signature = ir.FunctionType(ir.VoidType(), [_KERNEL.as_pointer(), I64.as_pointer()])
    function = ir.Function(module, signature, module.get_unique_name("on_stack"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.call(function.args[0], [function.args[1], builder.alloca(I8, MOST_STACK)])
    builder.ret_void()
    return function


@primitive
def borrowed(kind: Any) -> Any:
    """An argument's array with no owner. Counting references would cost more than a short row."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()

    return kind, emit


def _caller(address: int, are_results: list[bool]) -> Any:
    """An intrinsic that fills in what the kernel reads of a frame, and calls it.

    Its last argument is the scratch memory, or None for some on the stack.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size, plane, temperature, operands, scratch = values
        frame, results = cgutils.alloca_once(builder, I64, size=FRAME.itemsize // 8), []

        def fill(name: str, value: Any, slot: int = 0) -> None:
            field = builder.gep(frame, [I64(FRAME.fields[name][1] // 8 + slot)])  # type: ignore[index]
            builder.store(value, builder.bitcast(field, value.type.as_pointer()))

        for slot, kind in enumerate(signature.args[3]):
            value = builder.extract_value(operands, slot)
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, value)
                pointer = array.data
                fill("row_stride", builder.extract_value(array.strides, 0), slot)
            else:
                pointer = cgutils.alloca_once(builder, context.get_data_type(kind))
                context.pack_value(builder, kind, value, pointer)
                results += [(kind, pointer)] * are_results[slot]
            fill("origin", builder.ptrtoint(pointer, I64), slot)
        for name, value in {"width": size, "plane": plane, "temperature": temperature}.items():
            fill(name, value)
        kernel = context.add_dynamic_addr(builder, address, "a kernel")  # so it is never cached
        kernel = builder.bitcast(kernel, _KERNEL.as_pointer())
        if signature.args[4] == types.none:
            builder.call(_on_stack(builder.module), [kernel, frame])
        else:
            memory = context.make_array(signature.args[4])(context, builder, scratch).data
            builder.call(kernel, [frame, memory])
        found = [context.unpack_value(builder, *each) for each in results]
        return context.make_tuple(builder, signature.return_type, found)

    @intrinsic
    def call(_: Any, size: Any, plane: Any, temperature: Any, operands: Any, scratch: Any) -> Any:
        results = types.Tuple(list(itertools.compress(operands, are_results)))
        return results(types.int64, types.int64, types.float64, operands, scratch), emit

    return call


@register_jitable(forceinline=True)
def overlaps(row: Any, out: Any) -> bool:
    """Whether writing `out` would change the row before it is read."""
    start, end = _bounds(row)
    out_start, out_end = _bounds(out)
    is_out = row.ctypes.data == out.ctypes.data and row.strides == out.strides
    return start < out_end and out_start < end and not (is_out and row.itemsize == out.itemsize)


@register_jitable(forceinline=True)
def _bounds(row: Any) -> tuple[Any, Any]:
    first = np.int64(row.ctypes.data)
    last = first + (row.size - 1) * row.strides[0]
    return min(first, last), max(first, last) + row.itemsize


@register_jitable
def copy(row: Any, out: Any) -> None:
    """Numba takes a second to compile `out[:] = row`."""
    for place in range(row.size):
        out[place] = row[place]


_python_thread = types.ExternalFunction("PyGILState_GetThisThreadState", numba.intp())


@register_jitable
def refuse_shapes() -> None:
    """Raise, unless this is one of Numba's own threads, where the exception would be lost."""
    if _python_thread():
        raise ValueError(
            "the rows, mask and out must have the same size, along axis 0, "
            "and out must not overlap itself"
        )
