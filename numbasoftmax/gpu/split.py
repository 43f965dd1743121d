"""Rows that no block or cluster can hold, or too few to fill the GPU: each is split into parts.

A block summarises one part, and the last block to finish a row merges the row's summaries. The same
block then finishes the part `lag` places back, whose row is complete by now and still in L2. So in
one launch, memory is read about once. A block only ever waits for blocks that started before it.

Scratch memory holds a zeroed counter for each set of rows, and for each row `parts + 1` summaries.
"""

from .hooks import store_cut_off, store_result
from .instructions import count_up, get, put, read_count
from .reduce import across_row, gather, merge
from .settings import ACROSS, HAS_OUT, LIMITED, OP, PACK, REPORTS, SLOT, SUMMARY
from .tile import cover, locate
from .toolchain import cuda
from .values import Work


def split_kernel(work: Work) -> None:
    piece = cuda.blockIdx.x
    if piece < work.pieces:
        summarise_part(work, piece // work.parts, piece % work.parts)
    if HAS_OUT and piece >= work.lag:
        piece -= work.lag
        finish_part(work, piece // work.parts, piece % work.parts)


def slot(work: Work, group: int, part: int) -> int:
    place = (group * (work.parts + 1) + part) * ACROSS + cuda.threadIdx.x % ACROSS
    return work.scratch + work.zeroed + place * SLOT


def summarise_part(work: Work, group: int, part: int) -> None:
    thread, counter = cuda.threadIdx.x // ACROSS, work.scratch + group * 4
    row = locate(work, (group * ACROSS + cuda.threadIdx.x % ACROSS) * PACK)
    summary = get(0, False, SUMMARY)
    for chunk in range(part * work.steps, (part + 1) * work.steps):
        span = cover(work, row, 0, row.length, thread, chunk)
        summary = merge(row, summary, OP.summarise(work, span)[1])
    summary = across_row(row, summary)
    if thread == 0:
        put(slot(work, group, part), summary, SUMMARY)
    cuda.syncthreads()
    if cuda.syncthreads_or(cuda.threadIdx.x == 0 and count_up(counter) == work.parts - 1):
        summary = across_row(
            row, gather(row, slot(work, group, 0), ACROSS * SLOT, work.parts, thread)
        )
        if thread == 0:
            put(slot(work, group, work.parts), summary, SUMMARY)
            if REPORTS:
                OP.report(work, row, summary)
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            count_up(counter)


def finish_part(work: Work, group: int, part: int) -> None:
    thread, counter = cuda.threadIdx.x // ACROSS, work.scratch + group * 4
    row = locate(work, (group * ACROSS + cuda.threadIdx.x % ACROSS) * PACK)
    while cuda.threadIdx.x == 0 and read_count(counter) <= work.parts:
        pass
    cuda.syncthreads()
    summary = get(slot(work, group, work.parts), True, SUMMARY)
    for chunk in range(part * work.steps, (part + 1) * work.steps):
        if LIMITED:
            store_cut_off(work, row, thread, chunk)
        span = cover(work, row, 0, row.length, thread, chunk)
        store_result(work, span, OP.finish(work, span, OP.summarise(work, span)[0], summary))
