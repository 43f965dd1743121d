"""Rows that are not held: a team of threads runs along each, a chunk at a time.

An operation of one round that writes no row reads memory once this way, at any width. Each further
round, and the writing, is another pass, which L2 may serve.

A filter such as top-k has many rounds, but few elements count in them. Its first round notes each
chunk's largest element, its *ceiling*, and the others skip the chunks that lie below their floor.
"""

from typing import Any

from ..grid import row_and_thread, thread_index
from ..hooks import store_cut_off, store_result
from ..instructions import (
    arange,
    fold_sum,
    get,
    informed,
    lowest_bit,
    mailbox,
    narrow,
    put,
    scalar,
    where,
    word,
)
from ..reduce import across_row, join_cluster, merge
from ..rounds import next_guesses, replay_earlier
from ..settings import (
    BLOCK_SIZE,
    CEILING_BYTES,
    CEILINGS,
    CHUNK,
    FLOAT,
    HAS_OUT,
    LIMITED,
    LOT,
    OP,
    PARKED,
    REPEATS,
    REPORTS,
    ROUND,
    SIFTS,
    SUMMARY,
)
from ..tile import cover, locate
from ..values import EachEarlierRound, Row, Span, Summary, Work

LAP = 32  # chunks in a running sum, which drifts with each addition
CEILING_BOX = 1000  # the number of a mailbox that is no round's
Place = tuple[int, int]  # a thread's number in its team, and where its chunks are parked, or 0


def streamed_kernel(work: Work) -> None:
    join_cluster()
    number, thread = row_and_thread()
    stream_row(work, locate(work, number), (thread, 0))


def stream_row(work: Work, row: Row, place: Place) -> None:
    if ROUND:
        row = stream_earlier(work, (row, place))[0]
    summary = stream_summary(work, row, place)
    if REPEATS:
        row = informed(row, summary)
    if HAS_OUT:
        for chunk in range((row.length + CHUNK - 1) // CHUNK - 1, -1, -1):  # L2 has the last
            span = chunk_of(work, row, place, chunk)
            store_result(work, span, OP.finish(work, span, summarise_chunk(work, span)[0], summary))
    if LIMITED:
        for chunk in range((work.columns - row.length + CHUNK - 1) // CHUNK):
            store_cut_off(work, row, place[0], chunk)
    if REPORTS and place[0] == 0:
        OP.report(work, row, summary)


def stream_summary(work: Work, row: Row, place: Place) -> Summary:
    if REPEATS:
        guesses, turn = OP.start(work, row), 0
        while True:
            sums = one_pass(work, informed(row, (guesses, turn)), place)[1]
            again, guesses = next_guesses(work, row, (guesses, sums))
            if not again:
                return guesses, sums
            turn += 1
    else:
        return one_pass(work, row, place)


def one_pass(work: Work, row: Row, place: Place) -> Summary:
    if SIFTS:
        return sifting_pass(work, row, place)
    chunks, chunk, summary = (row.length + CHUNK - 1) // CHUNK, 0, get(0, False, SUMMARY)
    while chunk < chunks:
        lap, end = get(0, False, SUMMARY), min(chunk + LAP, chunks)
        while chunk < end:
            held, own = summarise_chunk(work, chunk_of(work, row, place, chunk))
            if CEILINGS and ROUND == 0:
                put(ceiling_slots(chunk), (OP.ceiling(held), ()), FLOAT)
            lap = merge(row, lap, own)
            chunk += 1
        summary = merge(row, summary, lap)
    return across_row(row, summary)


def sifting_pass(work: Work, row: Row, place: Place) -> Summary:
    """The threads of a warp each take the next of their own chunks, so few turns serve them all."""
    chunks, summary = arange(CEILINGS), get(0, False, SUMMARY)
    ceilings = get(ceiling_slots(chunks), chunks * CHUNK < narrow(row.length), FLOAT)[0]
    wanted = scalar(fold_sum(where(ceilings <= OP.floor(work, row), 0, word(1 << chunks))))
    while wanted:
        span = chunk_of(work, row, place, lowest_bit(wanted))
        summary = merge(row, summary, summarise_chunk(work, span)[1])
        wanted &= wanted - 1
    return across_row(row, summary)


def ceiling_slots(chunks: Any) -> Any:
    size = CEILING_BYTES // (CEILINGS * BLOCK_SIZE)
    return mailbox(CEILING_BYTES, CEILING_BOX) + (chunks * BLOCK_SIZE + thread_index()) * size


def chunk_of(work: Work, row: Row, place: Place, chunk: int) -> Span:
    thread, parked = place[0], 0
    if PARKED:
        parked = place[1] + chunk * LOT if chunk < work.steps else 0
    return cover(work, row, 0, row.length, thread, chunk, parked)


def summarise_chunk(work: Work, span: Span) -> tuple[Any, Summary]:
    if ROUND:
        return OP.summarise(work, span, replay_earlier(work, (span, 0))[1])
    return OP.summarise(work, span)


def stream_round(work: Work, state: tuple[Row, Place]) -> tuple[Row, Place]:
    row, place = state
    return informed(row, stream_summary(work, row, place)), place


stream_earlier: Any = EachEarlierRound(stream_round)
