"""The library's CPU vectors, for ordinary `njit` functions on rows of float32."""

import math
from typing import Any

from llvmlite import ir
from numba import njit, types

from numbasoftmax.cpu import elementary
from numbasoftmax.cpu.compiling.compiler import I32, I64, POINTER, Resolved, call, primitive
from numbasoftmax.cpu.compiling.vectors import VectorType, broadcast, coerce
from numbasoftmax.cpu.compiling.vectors import larger as larger

COUNT = 16  # LLVM splits a vector over as many registers as the processor needs
_VECTOR = VectorType(types.float32, COUNT)
_FLOAT = ir.FloatType()

exp = njit(forceinline=True)(elementary.exp_shifted(_VECTOR))


@primitive
def full(number: Any) -> Resolved:
    return _VECTOR, lambda context, b, value: coerce(context, b, value, number, _VECTOR)


@njit(forceinline=True)
def load(row: Any, column: int) -> Any:
    """The vector at a column, with -inf past the end of the row."""
    if column + COUNT <= row.size:  # a constant count needs no mask, and AVX2's are slow
        return _load(row, column, COUNT)
    return _load(row, column, row.size - column)


@njit(forceinline=True)
def store(row: Any, column: int, vector: Any) -> None:
    if column + COUNT <= row.size:
        _store(row, column, COUNT, vector)
    else:
        _store(row, column, row.size - column, vector)


@primitive
def _load(row: Any, column: Any, count: Any) -> Resolved:
    def emit(context: Any, b: Any, *place: Any) -> Any:
        pointer, inside = _locate(context, b, row, *place)
        name, fill = f"llvm.masked.load.{_VECTOR.suffix}.p0", _VECTOR.ir([-math.inf] * COUNT)
        return call(b, name, _VECTOR.ir, pointer, I32(4), inside, fill)

    return _VECTOR, emit


@primitive
def _store(row: Any, column: Any, count: Any, vector: Any) -> Resolved:
    def emit(context: Any, b: Any, array: Any, start: Any, lanes: Any, values: Any) -> None:
        pointer, inside = _locate(context, b, row, array, start, lanes)
        name = f"llvm.masked.store.{_VECTOR.suffix}.p0"
        call(b, name, ir.VoidType(), values, pointer, I32(4), inside)

    return types.none, emit


@primitive
def highest(vector: Any) -> Resolved:
    name = f"llvm.vector.reduce.fmax.{_VECTOR.suffix}"
    return types.float32, lambda _, b, values: call(b, name, _FLOAT, values)


@primitive
def total(vector: Any) -> Resolved:
    name = f"llvm.vector.reduce.fadd.{_VECTOR.suffix}"
    return types.float32, lambda _, b, values: call(b, name, _FLOAT, _FLOAT(0), values)


def _locate(context: Any, b: Any, kind: Any, row: Any, column: Any, count: Any) -> tuple[Any, Any]:
    """The address of a column, and a mask of `count` lanes."""
    array = context.make_array(kind)(context, b, row)
    left = broadcast(b, count, COUNT)
    inside = b.icmp_signed("<", ir.VectorType(I64, COUNT)(list(range(COUNT))), left)
    return b.bitcast(b.gep(array.data, [column]), POINTER), inside
