"""Rows that no block or cluster can hold, or too few to fill the GPU: each is split into parts.

A block summarises one part, and the last block to finish a row merges the row's summaries. The same
block then finishes the part `lag` places back, whose row is complete by now and still in L2. So in
one launch, memory is read about once. A block only ever waits for blocks that started before it.

Scratch memory holds a zeroed counter for each set of rows, and for each row `parts + 1` summaries.
"""

from ..grid import block_index, thread_index
from ..hooks import store_cut_off, store_result
from ..instructions import count_up, divide, get, put, read_count
from ..reduce import across_row, gather, merge
from ..settings import ACROSS, HAS_OUT, LIMITED, OP, PACK, REPORTS, SLOT, SUMMARY
from ..tile import cover, locate
from ..toolchain import cuda
from ..values import Row, Summary, Work


def split_kernel(work: Work) -> None:
    piece = block_index()
    if piece < work.pieces:
        group, part = divide(piece, work.parts)
        summarise_part(work, group, part)
    if HAS_OUT and piece >= work.lag:
        group, part = divide(piece - work.lag, work.parts)
        finish_part(work, group, part)


def slot(work: Work, group: int, part: int) -> int:
    place = (group * (work.parts.size + 1) + part) * ACROSS + thread_index() % ACROSS
    return work.scratch + work.zeroed + place * SLOT


def summarise_part(work: Work, group: int, part: int) -> None:
    thread = thread_index() // ACROSS
    row = locate(work, (group * ACROSS + thread_index() % ACROSS) * PACK)
    summary = get(0, False, SUMMARY)
    for chunk in range(part * work.steps, (part + 1) * work.steps):
        span = cover(work, row, 0, row.length, thread, chunk, parked=0)
        summary = merge(row, summary, OP.summarise(work, span)[1])
    post_summary(work, row, group, part, summary)


def post_summary(work: Work, row: Row, group: int, part: int, summary: Summary) -> None:
    """Of a part, from its threads'. The last block to post also merges those of the whole row."""
    thread, counter = thread_index() // ACROSS, work.scratch + group * 4
    summary = across_row(row, summary)
    if thread == 0:
        put(slot(work, group, part), summary, SUMMARY)
    cuda.syncthreads()
    finished = count_up(counter) + 1 if thread_index() == 0 else 0
    if cuda.syncthreads_or(int(finished == work.parts.size)):
        summary = across_row(
            row, gather(row, slot(work, group, 0), ACROSS * SLOT, work.parts.size, thread)
        )
        if thread == 0:
            put(slot(work, group, work.parts.size), summary, SUMMARY)
            if REPORTS:
                OP.report(work, row, summary)
        cuda.syncthreads()
        if thread_index() == 0:
            count_up(counter)


def await_summary(work: Work, group: int) -> int:
    """Where that of the thread's whole row lies, once it does."""
    while thread_index() == 0 and read_count(work.scratch + group * 4) <= work.parts.size:
        pass
    cuda.syncthreads()
    return slot(work, group, work.parts.size)


def finish_part(work: Work, group: int, part: int) -> None:
    thread = thread_index() // ACROSS
    row = locate(work, (group * ACROSS + thread_index() % ACROSS) * PACK)
    summary = get(await_summary(work, group), True, SUMMARY)
    for chunk in range(part * work.steps, (part + 1) * work.steps):
        if LIMITED:
            store_cut_off(work, row, thread, chunk)
        span = cover(work, row, 0, row.length, thread, chunk, parked=0)
        store_result(work, span, OP.finish(work, span, OP.summarise(work, span)[0], summary))
