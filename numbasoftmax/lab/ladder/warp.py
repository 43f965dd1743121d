"""Softmax and log-softmax with a warp, or part of one, to each row. It needs only Numba.

A softmax does so little arithmetic that its time is that of moving memory. So this kernel reads
each row once, 16 bytes at a time, keeps it in registers, and writes it once.
"""

import functools
import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda, types
from numpy import float32, uint32

inline = cuda.jit(device=True, forceinline=True, fastmath=True)


def wide_access(line: str) -> Any:
    """f(tile, k, array, i, inside): if inside, PTX moves 16 bytes between tile[k] and array[i]."""
    text = "{ .reg .pred p; setp.ne.u32 p, $5, 0; @p " + line + "; }"  # no branch is needed
    words, i4, i8 = ir.LiteralStructType([ir.IntType(32)] * 4), types.int32, types.int64

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        arrays = [context.make_array(signature.args[n])(context, builder, args[n]) for n in (0, 2)]
        tile = builder.bitcast(builder.gep(arrays[0].data, [args[1]]), words.as_pointer())
        values = [builder.gep(arrays[1].data, [args[3]]), args[4]]
        values += [builder.extract_value(builder.load(tile), n) for n in range(4)]
        kind = ir.FunctionType(words, [value.type for value in values])
        builder.store(builder.asm(kind, text, "=r,=r,=r,=r,l,r,0,1,2,3", values, True), tile)

    return cuda.extending.intrinsic(lambda _, t, k, a, i, p: (types.void(t, i8, a, i8, i4), emit))


# Numba moves one element at a time. These move four registers, at a multiple of 16 bytes.
load16 = wide_access("ld.global.v4.b32 {$0, $1, $2, $3}, [$4]")
store16 = wide_access("st.global.v4.b32 [$4], {$0, $1, $2, $3}")


@inline
def warp_reduce(value: float32, combine: Any, threads: int) -> float32:
    """Combine a value over `threads` lanes, which swap registers. Each of them gets the result."""
    for distance in (16, 8, 4, 2, 1):
        if distance < threads:
            value = combine(value, cuda.shfl_xor_sync(0xFFFFFFFF, value, distance))
    return value


def launch_shape(columns: int, itemsize: int) -> dict[str, int]:
    """Threads a row, rows a block, and a thread's columns. Short rows share a warp."""
    vectors = max(columns * itemsize // 16, 1)
    threads = 8 if vectors <= 16 else 16 if vectors <= 32 else 32  # two loads each keep memory busy
    tile = math.ceil(vectors / threads) * 16 // itemsize
    return {"threads": threads, "rows": 128 // threads, "tile": tile}


@inline
def warp_softmax(
    x: Any, y: Any, threads: int = 32, rows: int = 4, tile: int = 32, log: bool = False
) -> None:
    """All the ideas on one page: a warp or less to each row, 16-byte loads, a register tile."""
    block, thread = uint32(cuda.blockIdx.x), uint32(cuda.threadIdx.x)  # unsigned is quicker
    row, lane = block * rows + thread // threads, thread % threads
    # Threads past the last row get an empty one. They stay, since the shuffles' mask names them.
    columns = uint32(x.shape[1] if row < x.shape[0] else 0)

    # A local array lives in registers if every index is a constant once the loops are unrolled.
    # Places that are never used cost nothing.
    stored, values = cuda.local.array(128, x.dtype), cuda.local.array(128, float32)
    width = 16 // stored.itemsize  # elements in a 16-byte vector

    # At an odd width, rows lie off the 16-byte grid:   head | vector | ... | vector | tail
    head = min(uint32(-(row * x.shape[1]) & (width - 1)), columns)
    body = uint32(columns - head) // width * width
    first = row * x.shape[1] + head + lane * width  # this thread's first vector
    places = tile + (2 * width - 3) // threads + 1  # one or two more, for the head and the tail

    # Neighbours load neighbouring vectors. No load waits for another, so all are in flight at once.
    stored[:] = float32(-math.inf)  # where the row has nothing: exp(-inf) is 0
    for k in range(0, tile, width):
        load16(stored, k, x, first + k * threads, k * threads + lane * width < body)
    for k in range(tile, places):
        end = (k - tile) * threads + lane
        column = uint32(end if end < head else end + body)
        if column < columns:
            stored[k] = x[row, column]

    # Once the row's maximum is subtracted, no exponential can overflow.
    row_max = float32(-math.inf)
    for k in range(places):
        values[k] = float32(stored[k])
        row_max = max(row_max, values[k])
    row_max = warp_reduce(row_max, max, threads)

    # One exponential an element. Softmax keeps it, and log-softmax keeps its argument instead.
    total = float32(0)
    for k in range(places):
        shifted = values[k] - row_max
        weight = math.exp(shifted)
        total += weight
        values[k] = shifted if log else weight
    total = warp_reduce(total, operator.add, threads)

    # One division or one logarithm a row, and nothing is computed again.
    scale, log_total = float32(1) / total, math.log(total)
    for k in range(places):
        stored[k] = values[k] - log_total if log else values[k] * scale
    for k in range(0, tile, width):
        store16(stored, k, y, first + k * threads, k * threads + lane * width < body)
    for k in range(tile, places):
        end = (k - tile) * threads + lane
        column = uint32(end if end < head else end + body)
        if column < columns:
            y[row, column] = stored[k]


@functools.cache
def compiled(threads: int, rows: int, tile: int, log: bool) -> Any:
    """The kernel, with its settings as constants."""
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it; NumPy 2.5 has none
    return cuda.jit(fastmath=True)(lambda x, y: warp_softmax(x, y, threads, rows, tile, log))


def softmax(x: Any, y: Any, log: bool = False) -> None:
    """Launch it on two of Numba's device arrays."""
    if (x.shape, x.dtype) != (y.shape, y.dtype) or x.dtype.char not in "fe" or x.shape[1] > 1024:
        raise ValueError("x and y must be alike: float32 or float16, with up to 1,024 columns")
    if any(a.device_ctypes_pointer.value % 16 or not a.is_c_contiguous() for a in (x, y)):
        raise ValueError("x and y must be contiguous, and start at a multiple of 16 bytes")
    shape = launch_shape(x.shape[1], x.dtype.itemsize)
    compiled(**shape, log=log)[math.ceil(len(x) / shape["rows"]), 128](x, y)
