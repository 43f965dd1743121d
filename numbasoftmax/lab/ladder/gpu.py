"""The GPU's rungs, in order."""

import math

from numpy import float32

from numbasoftmax import lab
from numbasoftmax.gpu.toolchain import cuda
from numbasoftmax.lab.ladder.pieces import (
    LOWEST,
    block_max,
    block_sum,
    load4,
    load_tile,
    row_max,
    store4,
    store_tile,
)
from numbasoftmax.lab.workbench.variant import Matrix


@lab.kernel
def thread_per_row(x: Matrix, y: Matrix, threads: int = 1, rows: int = 64) -> None:
    """The textbook's three passes. Neighbouring threads read a whole row apart."""
    row, columns = cuda.grid(1), x.shape[1]
    if row >= x.shape[0]:
        return
    peak = LOWEST
    for column in range(columns):
        peak = max(peak, x[row, column])
    total = float32(0)
    for column in range(columns):
        total += math.exp(x[row, column] - peak)
    for column in range(columns):
        y[row, column] = math.exp(x[row, column] - peak) / total


@lab.kernel
def shared_memory(x: Matrix, y: Matrix, threads: int = 256) -> None:
    """A block a row, so neighbours read neighbours. They combine their results in a tree."""
    row, thread, columns = cuda.blockIdx.x, cuda.threadIdx.x, x.shape[1]
    peaks = cuda.shared.array(threads, float32)
    totals = cuda.shared.array(threads, float32)

    peak = LOWEST
    for column in range(thread, columns, threads):
        peak = max(peak, x[row, column])
    peaks[thread], half = peak, threads // 2
    cuda.syncthreads()
    while half:
        if thread < half:
            peaks[thread] = max(peaks[thread], peaks[thread + half])
        cuda.syncthreads()
        half //= 2

    peak, total = peaks[0], float32(0)
    for column in range(thread, columns, threads):
        total += math.exp(x[row, column] - peak)
    totals[thread], half = total, threads // 2
    cuda.syncthreads()
    while half:
        if thread < half:
            totals[thread] += totals[thread + half]
        cuda.syncthreads()
        half //= 2

    scale = float32(1) / totals[0]
    for column in range(thread, columns, threads):
        y[row, column] = math.exp(x[row, column] - peak) * scale


@lab.kernel
def warp_shuffles(x: Matrix, y: Matrix, threads: int = 256) -> None:
    """Threads swap registers within their warp, so each reduction needs one barrier."""
    row, thread, columns = cuda.blockIdx.x, cuda.threadIdx.x, x.shape[1]
    peak = LOWEST
    for column in range(thread, columns, threads):
        peak = max(peak, x[row, column])
    peak = block_max(peak)
    total = float32(0)
    for column in range(thread, columns, threads):
        total += math.exp(x[row, column] - peak)
    scale = float32(1) / block_sum(total)
    for column in range(thread, columns, threads):
        y[row, column] = math.exp(x[row, column] - peak) * scale


@lab.kernel
def online(x: Matrix, y: Matrix, threads: int = 256) -> None:
    """One pass finds both the peak and the sum, which is rescaled whenever the peak rises."""
    row, thread, columns = cuda.blockIdx.x, cuda.threadIdx.x, x.shape[1]
    own_peak, total = LOWEST, float32(0)
    for column in range(thread, columns, threads):
        logit = x[row, column]
        higher = max(own_peak, logit)
        total = total * math.exp(own_peak - higher) + math.exp(logit - higher)
        own_peak = higher
    peak = block_max(own_peak)
    scale = float32(1) / block_sum(total * math.exp(own_peak - peak))
    for column in range(thread, columns, threads):
        y[row, column] = math.exp(x[row, column] - peak) * scale


@lab.kernel(dtype="float32")
def vector_loads(x: Matrix, y: Matrix, threads: int = 256) -> None:
    """Each load and store moves 16 bytes, so four times the data is in flight."""
    row, first, columns = cuda.blockIdx.x, 4 * cuda.threadIdx.x, x.shape[1]
    own_peak, total = LOWEST, float32(0)
    for column in range(first, columns, 4 * threads):
        for logit in load4(x, row, column):
            higher = max(own_peak, logit)
            total = total * math.exp(own_peak - higher) + math.exp(logit - higher)
            own_peak = higher
    peak = block_max(own_peak)
    scale = float32(1) / block_sum(total * math.exp(own_peak - peak))
    for column in range(first, columns, 4 * threads):
        a, b, c, d = load4(x, row, column)
        a, b, c, d = math.exp(a - peak), math.exp(b - peak), math.exp(c - peak), math.exp(d - peak)
        store4(y, row, column, (a * scale, b * scale, c * scale, d * scale))


@lab.kernel(dtype="float32", widest=lambda threads, tile: threads * tile)
def register_tile(x: Matrix, y: Matrix, threads: int = 256, tile: int = 16) -> None:
    """The row stays in registers: one read, and one exponential an element."""
    values = cuda.local.array(tile, float32)
    load_tile(values, x, cuda.blockIdx.x)
    peak, total = row_max(values), float32(0)
    for k in range(tile):
        values[k] = math.exp(values[k] - peak)
        total += values[k]
    scale = float32(1) / block_sum(total)
    for k in range(tile):
        values[k] *= scale
    store_tile(y, cuda.blockIdx.x, values)


@lab.kernel(operation="log_softmax", dtype="float32", widest=lambda threads, tile: threads * tile)
def log_recomputed(x: Matrix, y: Matrix, threads: int = 256, tile: int = 16) -> None:
    """Log-softmax as the logarithm of each probability, which it forms again."""
    values = cuda.local.array(tile, float32)
    load_tile(values, x, cuda.blockIdx.x)
    peak, total = row_max(values), float32(0)
    for k in range(tile):
        total += math.exp(values[k] - peak)
    total = block_sum(total)
    for k in range(tile):
        values[k] = math.log(math.exp(values[k] - peak) / total)
    store_tile(y, cuda.blockIdx.x, values)


@lab.kernel(operation="log_softmax", dtype="float32", widest=lambda threads, tile: threads * tile)
def log_direct(x: Matrix, y: Matrix, threads: int = 256, tile: int = 16) -> None:
    """Log-softmax straight from the logits: one logarithm a row, and no probabilities."""
    values = cuda.local.array(tile, float32)
    load_tile(values, x, cuda.blockIdx.x)
    peak, total = row_max(values), float32(0)
    for k in range(tile):
        total += math.exp(values[k] - peak)
    log_total = math.log(block_sum(total))
    for k in range(tile):
        values[k] = values[k] - peak - log_total
    store_tile(y, cuda.blockIdx.x, values)


@lab.kernel(dtype="float32", then=register_tile)
def temperature_pass(x: Matrix, y: Matrix, threads: int = 256, temperature: float = 0.5) -> None:
    """Temperature as a pass of its own, as in `softmax(x / t)`: twice the memory traffic."""
    row, heat = cuda.blockIdx.x, float32(1 / temperature)
    for column in range(4 * cuda.threadIdx.x, x.shape[1], 4 * threads):
        a, b, c, d = load4(x, row, column)
        store4(y, row, column, (a * heat, b * heat, c * heat, d * heat))


@lab.kernel(dtype="float32", widest=lambda threads, tile: threads * tile)
def temperature_fused(
    x: Matrix, y: Matrix, threads: int = 256, tile: int = 16, temperature: float = 0.5
) -> None:
    """Temperature as one multiplication, on values that are in registers already."""
    values = cuda.local.array(tile, float32)
    load_tile(values, x, cuda.blockIdx.x)
    peak, total, heat = row_max(values), float32(0), float32(1 / temperature)
    for k in range(tile):
        values[k] = math.exp((values[k] - peak) * heat)
        total += values[k]
    scale = float32(1) / block_sum(total)
    for k in range(tile):
        values[k] *= scale
    store_tile(y, cuda.blockIdx.x, values)
