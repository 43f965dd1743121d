"""Wide rows that wait in shared memory: one read and one write.

A register holds one value, however narrow, so 16-bit rows leave too few bytes in flight to hide a
cluster's barrier. Shared memory holds them as they are, and fills with no register at all. Each
thread parks its own vectors there, summarises them chunk by chunk, and goes over them again to
finish. Chunks that find no room are read from memory both times.
"""

import numpy as np

from ..grid import row_and_thread, thread_index
from ..hooks import store_cut_off, store_result
from ..instructions import address_of, fetched, get, parked_wait
from ..reduce import across_row, join_cluster, merge
from ..settings import (
    CHUNK,
    HAS_OUT,
    LIMITED,
    LOT,
    OP,
    REPORTS,
    ROUND,
    SUMMARY,
    TWO_INPUTS,
    VECTOR_BYTES,
)
from ..tile import cover, locate, park
from ..toolchain import cuda
from ..values import Row, Span, Work
from .streamed import stream_row


def parked_kernel(work: Work) -> None:
    join_cluster()
    number, thread = row_and_thread()
    row = locate(work, number)
    lot = address_of(cuda.shared.array(0, np.uint8, alignment=16)) + thread_index() * VECTOR_BYTES
    chunks = (row.length + CHUNK - 1) // CHUNK
    for chunk in range(min(chunks, work.steps)):
        span = chunk_span(work, row, thread, chunk, lot)
        park(work, fetched(work, 0), span)
        if TWO_INPUTS:
            park(work, fetched(work, 1), span)
    if ROUND:  # each round is a pass over what is parked
        parked_wait()
        stream_row(work, row, (thread, lot))
    else:
        only_round(work, row, thread, lot)


def only_round(work: Work, row: Row, thread: int, lot: int) -> None:
    chunks = (row.length + CHUNK - 1) // CHUNK
    if LIMITED:
        for chunk in range((work.columns - row.length + CHUNK - 1) // CHUNK):
            store_cut_off(work, row, thread, chunk)

    summary = get(0, False, SUMMARY)
    for chunk in range(chunks - 1, -1, -1):  # those that found no room first, while the rest arrive
        if chunk < work.steps:
            parked_wait()
        span = chunk_span(work, row, thread, chunk, lot)
        summary = merge(row, summary, OP.summarise(work, span)[1])
    summary = across_row(row, summary)
    if HAS_OUT:
        for chunk in range(chunks - 1, -1, -1):
            span = chunk_span(work, row, thread, chunk, lot)
            store_result(work, span, OP.finish(work, span, OP.summarise(work, span)[0], summary))
    if REPORTS and thread == 0:
        OP.report(work, row, summary)


def chunk_span(work: Work, row: Row, thread: int, chunk: int, lot: int) -> Span:
    place = lot + chunk * LOT if chunk < work.steps else 0
    return cover(work, row, 0, row.length, thread, chunk, place)
