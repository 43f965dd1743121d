"""The offsets of packed sequences: reading them, searching them, and what to do if they are bad.

The host cannot check offsets that are on a GPU without waiting. So the kernels clamp whatever
becomes an address, and afterwards a check writes NaN over every result that bad offsets put in
doubt. Think of the offsets as a walk from 0 to the last element. A step backwards covers elements
twice, and a walk that starts or ends in the wrong place leaves some out. Any sequence that touches
those elements is in doubt. The others are right.
"""

import math

import numpy as np

from ..instructions import (
    arange,
    constant,
    fold_sum,
    load_elements,
    pitch,
    scalar,
    store_to_each,
    where,
)
from ..settings import BLOCK_SIZE, FLOAT
from ..tile import block_index, thread_index
from ..toolchain import cuda
from ..values import Operand, Params, Tile

PROBES = 8  # offsets that a thread has in flight. A search narrows this many times with each trip


def offsets_at(params: Params, places: Tile, inside: Tile) -> Tile:
    """Some of the offsets."""
    addresses = params.offsets.address + places * pitch(params.offsets)
    return load_elements(params.offsets, addresses, inside, 0)


def first_from(params: Params, target: int) -> int:
    """The place of the first offset that is `target` or more."""
    low, high = 0, params.sequences + 1
    while low < high:
        step = (high - low + PROBES - 1) // PROBES
        places = low + (arange(PROBES) + 1) * step - 1
        below = (offsets_at(params, places, places < high) < target) & (places < high)
        low += scalar(fold_sum(below)) * step
        high = min(high, low + step - 1)
    return low


def walk_steps(params: Params, steps: Tile) -> tuple[Tile, Tile, Tile]:
    """Where some steps start and end, and whether each is bad.

    Step `i` is sequence `i - 1`. The first goes from 0 to the first offset, and the last from the
    last offset to the end of the array: those two must stand still.
    """
    last = params.sequences + 1
    start = offsets_at(params, steps - 1, (steps > 0) & (steps <= last))
    end = where(steps == last, params.columns, offsets_at(params, steps, steps < last))
    return start, end, (end < start) | (((steps == 0) | (steps == last)) & (end != start))


def covered(params: Params, step: int) -> tuple[int, int, bool]:
    """The lowest and the highest place in the array that a step touches, and whether it is bad."""
    start, end, bad = walk_steps(params, arange(1) + step)
    low, high = min(scalar(start), scalar(end)), max(scalar(start), scalar(end))
    return max(0, min(low, params.columns)), max(0, min(high, params.columns)), scalar(bad)


def block_range(low: int, high: int) -> tuple[int, int]:
    """The lowest `low` and the highest `high` of the block's threads."""
    bounds = cuda.shared.array(2, np.int64)
    if thread_index() == 0:
        bounds[0], bounds[1] = low, high
    cuda.syncthreads()
    cuda.atomic.min(bounds, 0, low)
    cuda.atomic.max(bounds, 1, high)
    cuda.syncthreads()
    low, high = bounds[0], bounds[1]
    cuda.syncthreads()
    return low, high


def finds_bad_step(params: Params) -> int:
    """Whether this block's share of the steps has one. The first `params.checkers` share them."""
    steps, stride, bad = params.sequences + 2, params.checkers * BLOCK_SIZE, 0
    for first in range(block_index() * BLOCK_SIZE + thread_index(), steps, stride * PROBES):
        bad += scalar(fold_sum(walk_steps(params, arange(PROBES) * stride + first)[2]))
    return cuda.syncthreads_or(int(bad > 0))


def spoil_doubtful(params: Params) -> tuple[int, int]:
    """Write NaN over what this block's bad steps put in doubt, and return that range of elements.

    Only a faulty call comes here, so it is simple and slow.
    """
    steps, low, high = params.sequences + 2, params.columns, 0
    for step in range(
        block_index() * BLOCK_SIZE + thread_index(), steps, params.checkers * BLOCK_SIZE
    ):
        start, end, is_bad = covered(params, step)
        if is_bad:
            low, high = min(low, start), max(high, end)
    bad_from, bad_to = low, high = block_range(low, high)
    for step in range(thread_index(), steps, BLOCK_SIZE):
        start, end, _ = covered(params, step)
        if start <= bad_to and end >= bad_from:
            low, high = min(low, start), max(high, end)
            if 0 < step < steps - 1:
                spoil(params, params.per_sequence, step - 1)
    low, high = block_range(low, high)
    for place in range(low + thread_index(), high, BLOCK_SIZE):
        spoil(params, params.per_element, place)
    return low, high


def spoil(params: Params, results: tuple[Operand, ...], place: int) -> None:
    """Write NaN to one element, or one sequence, of some results, in every head."""
    for head in range(params.rows):
        store_to_each(results, params.sizes, head, place, constant(math.nan, FLOAT))


def offsets_kernel(params: Params) -> None:
    """The check, as a launch of its own after those that wrote the results."""
    if finds_bad_step(params):
        spoil_doubtful(params)
