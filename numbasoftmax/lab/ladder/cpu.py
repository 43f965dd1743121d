"""The CPU's rungs, in order."""

import math

from numba import njit, prange
from numpy import float32

from numbasoftmax import lab
from numbasoftmax.lab.ladder import lanes
from numbasoftmax.lab.workbench.variant import Matrix


@lab.function(dtype="float32", only_rows=True)
@njit
def plain_loop(x: Matrix, y: Matrix) -> None:
    """The textbook's three passes, one element at a time, on one core."""
    for row in range(x.shape[0]):
        peak, total = x[row, 0], 0.0
        for column in range(x.shape[1]):
            peak = max(peak, x[row, column])
        for column in range(x.shape[1]):
            y[row, column] = math.exp(x[row, column] - peak)
            total += y[row, column]
        for column in range(x.shape[1]):
            y[row, column] *= float32(1 / total)


@lab.function(dtype="float32", only_rows=True)
@njit(parallel=True)
def parallel_loop(x: Matrix, y: Matrix) -> None:
    """`prange` shares the rows out among the cores."""
    for row in prange(x.shape[0]):
        peak, total = x[row, 0], 0.0
        for column in range(x.shape[1]):
            peak = max(peak, x[row, column])
        for column in range(x.shape[1]):
            y[row, column] = math.exp(x[row, column] - peak)
            total += y[row, column]
        for column in range(x.shape[1]):
            y[row, column] *= float32(1 / total)


@lab.function(dtype="float32", only_rows=True)
@njit(parallel=True)
def explicit_vectors(x: Matrix, y: Matrix) -> None:
    """Sixteen elements at a time, with a polynomial in place of the call to `exp`."""
    for row in prange(x.shape[0]):
        peaks, totals = lanes.full(-math.inf), lanes.full(0.0)
        for column in range(0, x.shape[1], lanes.COUNT):
            peaks = lanes.larger(peaks, lanes.load(x[row], column))
        peak = lanes.highest(peaks)
        for column in range(0, x.shape[1], lanes.COUNT):
            exps = lanes.exp(lanes.load(x[row], column) - peak)
            lanes.store(y[row], column, exps)
            totals = totals + exps
        scale = float32(1) / lanes.total(totals)
        for column in range(0, x.shape[1], lanes.COUNT):
            lanes.store(y[row], column, lanes.load(y[row], column) * scale)
