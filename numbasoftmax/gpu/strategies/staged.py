"""Short rows of odd widths, which hold too few whole vectors to load one at a time.

A block copies many rows into shared memory as one stretch of vectors, works on them there, and
copies them back.
"""

import numpy as np

from ..grid import block_index, thread_index
from ..instructions import (
    address_of,
    arange,
    copy_vectors,
    fetched,
    load,
    narrow,
    pitch,
    redirect,
    store,
)
from ..settings import BLOCK_SIZE, COPIES, GROUPS, HAS_OUT, STAGE_BYTES, THREADS, TWO_INPUTS
from ..toolchain import cuda
from ..values import Operand, Work
from .rows import whole_row


def staged_kernel(work: Work) -> None:
    first = block_index() * work.steps * GROUPS
    end = min(first + work.steps * GROUPS, work.rows)
    x = fetched(work, 0)
    skipped, size = first * x.batch[-1], (end - first) * x.batch[-1]
    stage = second_stage = address_of(cuda.shared.array(STAGE_BYTES, np.uint8, alignment=16))
    copy(x, stage, x.address + skipped, size)
    if TWO_INPUTS:
        second_stage = address_of(cuda.shared.array(STAGE_BYTES, np.uint8, alignment=16))
        copy(x, second_stage, fetched(work, 1).address + skipped, size)
    cuda.syncthreads()
    staged = redirect(work, stage - skipped, second_stage - skipped)
    while first < end:  # the bookkeeping of a `range` would show beside rows this short
        whole_row(staged, first + thread_index() // THREADS, thread_index() % THREADS)
        first += GROUPS
    if HAS_OUT:
        cuda.syncthreads()
        copy(x, work.out.address + skipped, stage, size)


def copy(like: Operand, target: int, source: int, size: int) -> None:
    """The block moves `size` bytes. Only the last has elements left after its vectors."""
    own, steps = thread_index() * 16, arange(COPIES) * (BLOCK_SIZE * 16)
    copy_vectors(target + own + steps, source + own + steps, steps < narrow(size - own - 15))
    left_over = (size & -16) + thread_index() * pitch(like)
    if left_over < size:
        store(like, target + left_over, True, load(like, source + left_over, True, 0.0), 0)
