"""Rows that are not held: a team of threads runs along each, a chunk at a time.

An operation of one round that writes no row reads memory once this way, at any width. Each further
round, and the writing, is another pass, which L2 may serve.
"""

from typing import Any

from ..grid import row_and_thread
from ..hooks import store_cut_off, store_result
from ..instructions import get, informed
from ..reduce import across_row, join_cluster, merge
from ..rounds import replay_earlier
from ..settings import CHUNK, HAS_OUT, LIMITED, OP, REPORTS, ROUND, SUMMARY
from ..tile import cover, locate
from ..values import EachEarlierRound, Row, Span, Summary, Work

LAP = 32  # chunks in a running sum, which drifts with each addition


def streamed_kernel(work: Work) -> None:
    join_cluster()
    number, thread = row_and_thread()
    stream_row(work, locate(work, number), thread)


def stream_row(work: Work, row: Row, thread: int) -> None:
    if ROUND:
        row = stream_earlier(work, (row, thread))[0]
    summary = stream_summary(work, row, thread)
    if HAS_OUT:
        for chunk in range((row.length + CHUNK - 1) // CHUNK - 1, -1, -1):  # L2 has the last
            span = cover(work, row, 0, row.length, thread, chunk, parked=0)
            store_result(work, span, OP.finish(work, span, summarise_chunk(work, span)[0], summary))
    if LIMITED:
        for chunk in range((work.columns - row.length + CHUNK - 1) // CHUNK):
            store_cut_off(work, row, thread, chunk)
    if REPORTS and thread == 0:
        OP.report(work, row, summary)


def stream_summary(work: Work, row: Row, thread: int) -> Summary:
    chunks, chunk, summary = (row.length + CHUNK - 1) // CHUNK, 0, get(0, False, SUMMARY)
    while chunk < chunks:
        lap, end = get(0, False, SUMMARY), min(chunk + LAP, chunks)
        while chunk < end:
            span = cover(work, row, 0, row.length, thread, chunk, parked=0)
            lap = merge(row, lap, summarise_chunk(work, span)[1])
            chunk += 1
        summary = merge(row, summary, lap)
    return across_row(row, summary)


def summarise_chunk(work: Work, span: Span) -> tuple[Any, Summary]:
    if ROUND:
        return OP.summarise(work, span, replay_earlier(work, (span, 0))[1])
    return OP.summarise(work, span)


def stream_round(work: Work, state: tuple[Row, int]) -> tuple[Row, int]:
    row, thread = state
    return informed(row, stream_summary(work, row, thread)), thread


stream_earlier: Any = EachEarlierRound(stream_round)
