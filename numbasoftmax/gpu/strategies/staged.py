"""Rows that hold too few whole vectors to load one at a time.

A block copies many rows into shared memory in vectors, works on them there, and copies them back.
Short rows lie end to end, in one stretch. Rows that lie side by side have a stretch for each
column, a *line*, and at an odd pitch each line starts at another place within a vector.
"""

import numpy as np

from ..instructions import (
    address_of,
    arange,
    copy_vectors,
    divide,
    fetched,
    load_elements,
    narrow,
    pitch,
    redirect,
    store_elements,
)
from ..settings import (
    ACROSS,
    BLOCK_SIZE,
    COPIES,
    HAS_OUT,
    LINE,
    ROWS_PER_BLOCK,
    STAGE_BYTES,
    THREADS_PER_ROW,
    TWO_INPUTS,
)
from ..tile import block_index, row_address, row_in_block, thread_in_row, thread_index
from ..toolchain import cuda
from ..values import Operand, Params
from .rows import whole_row

Lines = tuple[int, int]  # the address of the first, and the bytes from one to the next


def staged_kernel(params: Params) -> None:
    """Short rows that lie end to end: copy them in, work on them there, and copy them out."""
    first = block_index() * params.steps * ROWS_PER_BLOCK
    end = min(first + params.steps * ROWS_PER_BLOCK, params.rows)
    x = fetched(params, 0)
    skipped, size = first * x.batch[-1], (end - first) * x.batch[-1]
    stage = second_stage = address_of(cuda.shared.array(STAGE_BYTES, np.uint8, alignment=16))
    copy_stretch(x, stage, x.address + skipped, size)
    if TWO_INPUTS:
        second_stage = address_of(cuda.shared.array(STAGE_BYTES, np.uint8, alignment=16))
        copy_stretch(x, second_stage, fetched(params, 1).address + skipped, size)
    cuda.syncthreads()
    staged = redirect(params, stage - skipped, second_stage - skipped)
    while first < end:  # the bookkeeping of a `range` would show beside rows this short
        whole_row(
            staged, first + thread_index() // THREADS_PER_ROW, thread_index() % THREADS_PER_ROW
        )
        first += ROWS_PER_BLOCK
    if HAS_OUT:
        cuda.syncthreads()
        copy_stretch(x, params.out.address + skipped, stage, size)


def copy_stretch(like: Operand, target: int, source: int, size: int) -> None:
    """The block moves `size` bytes. Only the last has elements left after its vectors."""
    own, steps = thread_index() * 16, arange(COPIES) * (BLOCK_SIZE * 16)
    copy_vectors(target + own + steps, source + own + steps, steps < narrow(size - own - 15))
    left_over = (size & -16) + thread_index() * pitch(like)
    if left_over < size:
        store_elements(
            like, target + left_over, True, load_elements(like, source + left_over, True, 0.0), 0
        )


def across_kernel(params: Params) -> None:
    """The same for rows that lie side by side at an odd pitch."""
    outer, part = divide(block_index(), params.parts)
    first = outer * params.inner + part * (params.steps * ROWS_PER_BLOCK * ACROSS)
    end = min(first + params.steps * ROWS_PER_BLOCK * ACROSS, (outer + 1) * params.inner)
    x = fetched(params, 0)
    skipped, size = row_address(params, x, first) - x.address, (end - first) * x.batch[-1]
    stage = address_of(cuda.shared.array(0, np.uint8, alignment=16)) + (x.address + skipped & 15)
    second_stage = stage + params.stage_bytes
    copy_lines(params, (stage, params.stage_pitch), (x.address + skipped, pitch(x)), size)
    if TWO_INPUTS:
        source = fetched(params, 1).address + skipped, pitch(x)
        copy_lines(params, (second_stage, params.stage_pitch), source, size)
    cuda.syncthreads()
    staged = redirect(params, stage - skipped, second_stage - skipped, params.stage_pitch)
    own = row_in_block() * ACROSS + thread_index() % ACROSS
    while first < end:
        number = first + own if first + own < end else params.rows
        whole_row(staged, number, thread_in_row())
        first += ROWS_PER_BLOCK * ACROSS
    if HAS_OUT:
        cuda.syncthreads()
        target = params.out.address + skipped
        copy_lines(params, (target, pitch(x)), (stage, params.stage_pitch), size)


def copy_lines(params: Params, target: Lines, source: Lines, size: int) -> None:
    """The block moves `size` bytes of each column: the whole vectors, and the ends one by one.

    A thread's lines are so far apart that all start at the same place within a vector.
    """
    like, line, lane = fetched(params, 0), thread_index() // LINE, thread_index() % LINE
    head = min(-(source[0] + line * source[1]) & 15, size)
    vector, single = head + lane * 16, lane * like.batch[-1]
    if single >= head:
        single += size - head & -16
    steps = arange(COPIES) * (BLOCK_SIZE // LINE)
    while line < params.columns:
        inside = steps < narrow(params.columns - line)
        targets = target[0] + line * target[1] + steps * target[1]
        sources = source[0] + line * source[1] + steps * source[1]
        ends = load_elements(like, sources + single, inside & (single < size), 0.0)
        copy_vectors(targets + vector, sources + vector, inside & (vector + 16 <= size))
        store_elements(like, targets + single, inside & (single < size), ends, 0)
        line += COPIES * (BLOCK_SIZE // LINE)
