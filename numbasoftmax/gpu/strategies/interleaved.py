"""A few rows that take turns in one stretch of memory, as on axis 1 of (64, 5000, 9).

A team of threads reads such a *set* in whole vectors, as if it were one row. Only LOADERS of them
do, a multiple of the number of rows, so a place in a thread's vectors belongs to the same row in
all of them. The thread summarises each such *strand* by itself. A table in shared memory then sorts
the strands by row, and from there on neighbouring threads have neighbouring rows, as on any axis.

A set that no cluster holds is split into parts, as in `split.py`.
"""

from ..grid import block_index, thread_index
from ..hooks import store_result
from ..instructions import (
    arange,
    divide,
    element,
    get,
    join,
    mailbox,
    narrow,
    offset,
    per_element,
    per_strand,
    put,
)
from ..reduce import across_lanes, across_row, join_cluster, merge
from ..settings import (
    ACROSS,
    BLOCKS,
    GROUPS,
    HAS_OUT,
    INTERLEAVED,
    LOADERS,
    OP,
    REPORTS,
    SLOT,
    SUMMARY,
    TABLE_BYTES,
    TABLE_READS,
    THREADS,
    VECTORS,
    WIDTH,
)
from ..tile import locate
from ..toolchain import cuda
from ..values import Row, Strands, Summary, Work
from .split import await_summary, post_summary

TABLE_BOX = 1001  # the number of a mailbox that is no round's


def interleaved_kernel(work: Work) -> None:
    join_cluster()
    row = own_row(work, block_index() // BLOCKS * GROUPS + thread_index() // (THREADS * ACROSS))
    span = cover_set(work, row, block_index() % BLOCKS)
    held, pieces = OP.summarise(work, span)
    summary = across_row(row, sorted_by_row(span, per_strand(pieces, WIDTH)))
    if HAS_OUT:
        store_result(work, span, OP.finish(work, span, held, dealt_out(span, summary)))
    if REPORTS and place_in_team() < ACROSS and block_index() % BLOCKS == 0:
        OP.report(work, row, summary)


def interleaved_split_kernel(work: Work) -> None:
    piece = block_index()
    if piece < work.pieces:
        group, part = divide(piece, work.parts)
        row, pieces = own_row(work, group), per_strand(get(0, False, SUMMARY), WIDTH)
        for chunk in range(part * work.steps, (part + 1) * work.steps):
            own = OP.summarise(work, cover_set(work, row, chunk))[1]
            pieces = merge(row, pieces, per_strand(own, WIDTH))
        post_summary(work, row, group, part, sorted_by_row(cover_set(work, row, 0), pieces))
    if HAS_OUT and piece >= work.lag:
        group, part = divide(piece - work.lag, work.parts)
        row, summary = own_row(work, group), get(await_summary(work, group), True, SUMMARY)
        summaries = dealt_out(cover_set(work, row, 0), summary)
        for chunk in range(part * work.steps, (part + 1) * work.steps):
            span = cover_set(work, row, chunk)
            store_result(work, span, OP.finish(work, span, OP.summarise(work, span)[0], summaries))


def place_in_team() -> int:
    return thread_index() % (THREADS * ACROSS)


def place_in_set() -> int:
    """Of the row that this thread helps to merge. Spare lanes only follow the last."""
    return min(thread_index() % ACROSS, INTERLEAVED - 1)


def own_row(work: Work, number: int) -> Row:
    row = locate(work, number * INTERLEAVED + place_in_set())
    live = row.live and thread_index() % ACROSS < INTERLEAVED
    return Row(row.number, live, row.length, row.temperature)


def cover_set(work: Work, row: Row, chunk: int) -> Strands:
    """Places count elements from the start of the thread's own row.

    Of what lies before the set's first vector and after its last, a thread takes one element.
    """
    thread, own, size = place_in_team(), place_in_set(), row.length * INTERLEAVED
    head = (own - work.phase - offset(row.number, work.sizes, work.phases)) & (WIDTH - 1)
    end = head + ((size - head) & -WIDTH)
    first = head + (chunk * VECTORS * LOADERS + thread) * WIDTH
    steps = arange(VECTORS) * (LOADERS * WIDTH)
    inside = steps < narrow(end - first if thread < LOADERS else 0)
    edge = thread // (2 * ACROSS) * INTERLEAVED
    is_edge = edge + own < head
    if thread & ACROSS:
        edge = size - INTERLEAVED - edge
        is_edge = edge + own >= end
    edges_inside = (arange(1) == 0) & (is_edge & row.live & (chunk == 0))
    return Strands(row, first - own, steps, inside, arange(1) + edge, edges_inside, 0, head)


def table_of_team() -> int:
    team = thread_index() // (THREADS * ACROSS)
    return mailbox(TABLE_BYTES, TABLE_BOX) + team * (TABLE_BYTES // GROUPS)


def sorted_by_row(span: Strands, pieces: Summary) -> Summary:
    """From the summaries of a thread's strands to that of its share of its own row.

    They lie in the table as in memory, with a gap after each thread's against bank conflicts.
    """
    thread, table = place_in_team(), table_of_team()
    if thread < LOADERS:
        put(table + thread * (WIDTH + 1) * SLOT + arange(WIDTH) * SLOT, pieces, SUMMARY)
    cuda.syncthreads()
    first = (place_in_set() + WIDTH * INTERLEAVED - span.head) % INTERLEAVED
    first += thread // ACROSS * INTERLEAVED
    steps = arange(TABLE_READS) * (THREADS * INTERLEAVED // WIDTH)  # in threads
    places = table + (first + first // WIDTH) * SLOT + steps * ((WIDTH + 1) * SLOT)
    share = get(places, steps < narrow(LOADERS - first // WIDTH), SUMMARY)
    return merge(span.row, across_lanes(span.row, share, 1), element(pieces, -1))


def dealt_out(span: Strands, summary: Summary) -> Summary:
    """From the summary of the thread's own row to that of each element's, through a list of the
    rows that runs on past the last, so that a thread's strands are neighbours in it."""
    thread, rows = place_in_team(), table_of_team() + LOADERS * (WIDTH + 1) * SLOT
    place = thread % ACROSS + thread // ACROSS * INTERLEAVED
    if thread % ACROSS < INTERLEAVED and place < INTERLEAVED + WIDTH:
        put(rows + place * SLOT, summary, SUMMARY)
    cuda.syncthreads()
    strands = rows + (span.head + thread * WIDTH) % INTERLEAVED * SLOT + arange(WIDTH) * SLOT
    places = join(strands, arange(1) + (rows + place_in_set() * SLOT))
    return per_element(get(places, True, SUMMARY), VECTORS)
