"""Device functions that the GPU's rungs share. They suit a block of whole warps on one row."""

from typing import Any

import numpy as np
from numpy import float32

from numbasoftmax.gpu.toolchain import cuda
from numbasoftmax.lab.ladder import wide
from numbasoftmax.lab.workbench.variant import Matrix

LOWEST: Any = np.finfo(float32).min  # a first peak of -inf would give -inf - -inf, which is NaN
NOTHING = float32("-inf")
WHOLE_WARP = 0xFFFFFFFF


def warp_max(value: Any) -> Any:
    for distance in (16, 8, 4, 2, 1):
        value = max(value, cuda.shfl_xor_sync(WHOLE_WARP, value, distance))
    return value


def warp_sum(value: Any) -> Any:
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_xor_sync(WHOLE_WARP, value, distance)
    return value


def block_max(value: Any) -> Any:
    """The maximum over the block, in every thread. Call it once a kernel."""
    warps, value = cuda.shared.array(32, float32), warp_max(value)
    if cuda.laneid == 0:
        warps[cuda.threadIdx.x >> 5] = value
    cuda.syncthreads()
    return warp_max(warps[cuda.laneid] if cuda.laneid < cuda.blockDim.x >> 5 else value)


def block_sum(value: Any) -> Any:
    """The sum over the block, in every thread. Call it once a kernel."""
    warps, value = cuda.shared.array(32, float32), warp_sum(value)
    if cuda.laneid == 0:
        warps[cuda.threadIdx.x >> 5] = value
    cuda.syncthreads()
    return warp_sum(warps[cuda.laneid] if cuda.laneid < cuda.blockDim.x >> 5 else float32(0))


def row_max(values: Any) -> Any:
    """The maximum of all the block's tiles."""
    peak = LOWEST
    for k in range(len(values)):
        peak = max(peak, values[k])
    return block_max(peak)


def load4(x: Matrix, row: int, column: int) -> Any:
    """Four columns from a multiple of 4, and -inf past the end of the row.

    At other widths rows start off the 16-byte grid, and this takes four loads. `warp.py` peels
    their ends instead.
    """
    columns = x.shape[1]
    if columns % 4 == 0:
        return wide.load(x, row * columns + column, column < columns)
    return (
        x[row, column] if column < columns else NOTHING,
        x[row, column + 1] if column + 1 < columns else NOTHING,
        x[row, column + 2] if column + 2 < columns else NOTHING,
        x[row, column + 3] if column + 3 < columns else NOTHING,
    )


def store4(y: Matrix, row: int, column: int, four: Any) -> None:
    """The reverse of `load4`."""
    columns = y.shape[1]
    if columns % 4 == 0:
        wide.store(y, row * columns + column, column < columns, four)
        return
    for k in range(4):
        if column + k < columns:
            y[row, column + k] = four[k]


def load_tile(values: Any, x: Matrix, row: int) -> None:
    """This thread's share of a row, a multiple of 4. Neighbours get neighbouring vectors."""
    for k in range(0, len(values), 4):
        column = k * cuda.blockDim.x + 4 * cuda.threadIdx.x
        values[k], values[k + 1], values[k + 2], values[k + 3] = load4(x, row, column)


def store_tile(y: Matrix, row: int, values: Any) -> None:
    """The reverse of `load_tile`."""
    for k in range(0, len(values), 4):
        column = k * cuda.blockDim.x + 4 * cuda.threadIdx.x
        store4(y, row, column, (values[k], values[k + 1], values[k + 2], values[k + 3]))
