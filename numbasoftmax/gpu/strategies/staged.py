"""Rows that hold too few whole vectors to load one at a time.

A block copies many rows into shared memory in vectors, works on them there, and copies them back.
Short rows lie end to end, in one stretch. Rows that lie side by side have a stretch for each
column, a *line*, and at an odd pitch each line starts at another place within a vector.
"""

import numpy as np

from ..grid import block_index, thread_index
from ..instructions import (
    address_of,
    arange,
    copy_vectors,
    divide,
    fetched,
    load,
    narrow,
    pitch,
    redirect,
    store,
)
from ..settings import (
    ACROSS,
    BLOCK_SIZE,
    COPIES,
    GROUPS,
    HALO,
    HAS_OUT,
    LINE,
    STAGE_BYTES,
    THREADS,
    TWO_INPUTS,
)
from ..tile import row_address
from ..toolchain import cuda
from ..values import Operand, Work
from .rows import whole_row

Lines = tuple[int, int]  # the address of the first, and the bytes from one to the next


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


def across_kernel(work: Work) -> None:
    outer, part = divide(block_index(), work.parts)
    first = outer * work.inner + part * (work.steps * GROUPS * ACROSS - HALO)
    end = min(first + work.steps * GROUPS * ACROSS, (outer + 1) * work.inner)
    x = fetched(work, 0)
    skipped, size = row_address(work, x, first) - x.address, (end - first) * x.batch[-1]
    stage = address_of(cuda.shared.array(0, np.uint8, alignment=16)) + (x.address + skipped & 15)
    second_stage = stage + work.stage_bytes
    copy_lines(work, (stage, work.stage_pitch), (x.address + skipped, pitch(x)), size)
    if TWO_INPUTS:
        source = fetched(work, 1).address + skipped, pitch(x)
        copy_lines(work, (second_stage, work.stage_pitch), source, size)
    cuda.syncthreads()
    staged = redirect(work, stage - skipped, second_stage - skipped, work.stage_pitch)
    own = thread_index() // (ACROSS * THREADS) * ACROSS + thread_index() % ACROSS
    while first < end:
        number = first + own if first + own < end else work.rows
        whole_row(staged, number, thread_index() // ACROSS % THREADS)
        first += GROUPS * ACROSS
    if HAS_OUT:
        cuda.syncthreads()
        target, low = work.out.address + skipped, 0
        if HALO:  # each line from one boundary between sectors to another
            ahead = -(target + thread_index() // LINE * pitch(x)) & 31
            low = ahead if part > 0 else 0
            size = size - 32 + ahead if part < work.parts.size - 1 else size
        copy_lines(work, (target + low, pitch(x)), (stage + low, work.stage_pitch), size - low)


def copy_lines(work: Work, target: Lines, source: Lines, size: int) -> None:
    """The block moves `size` bytes of each column: the whole vectors, and the ends one by one.

    A thread's lines are so far apart that all start at the same place within a vector.
    """
    like, line, lane = fetched(work, 0), thread_index() // LINE, thread_index() % LINE
    head = min(-(source[0] + line * source[1]) & 15, size)
    vector, single = head + lane * 16, lane * like.batch[-1]
    if single >= head:
        single += size - head & -16
    steps = arange(COPIES) * (BLOCK_SIZE // LINE)
    while line < work.columns:
        inside = steps < narrow(work.columns - line)
        targets = target[0] + line * target[1] + steps * target[1]
        sources = source[0] + line * source[1] + steps * source[1]
        ends = load(like, sources + single, inside & (single < size), 0.0)
        copy_vectors(targets + vector, sources + vector, inside & (vector + 16 <= size))
        store(like, targets + single, inside & (single < size), ends, 0)
        line += COPIES * (BLOCK_SIZE // LINE)
