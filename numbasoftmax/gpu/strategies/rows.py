"""Rows that fit in registers: one read and one write.

The same kernel runs with a slice of a warp, a warp, a block or a cluster to each row. For any axis
but the innermost, ACROSS puts neighbouring threads on neighbouring rows, so loads stay coalesced.
"""

from ..grid import row_and_thread
from ..hooks import store_cut_off, store_result
from ..instructions import arange, first_half
from ..reduce import across_row, in_any_row, join_cluster
from ..rounds import exchange, exchange_earlier
from ..settings import CHUNK, HALVES, HAS_OUT, LIMITED, OP, REPORTS, ROUND
from ..tile import cover, locate
from ..values import Work


def row_kernel(work: Work) -> None:
    join_cluster()
    number, thread = row_and_thread()
    if HALVES and half_row(work, number, thread):
        return
    whole_row(work, number, thread)


def whole_row(work: Work, number: int, thread: int) -> None:
    row = locate(work, number)
    if LIMITED:
        store_cut_off(work, row, thread, 0)
    span = cover(work, row, 0, row.length, thread, chunk=0, parked=0)
    if ROUND:
        span, before = exchange_earlier(work, (span, 0))
        held, summary = exchange(work, (span, before))
    else:
        held, summary = OP.summarise(work, span)
        summary = across_row(row, summary)
    if HAS_OUT:
        store_result(work, span, OP.finish(work, span, held, summary))
    if REPORTS and thread == 0:
        OP.report(work, span.row, summary)


def half_row(work: Work, number: int, thread: int) -> bool:
    """Whether half a tile was enough, as it is for half of all causal rows."""
    row = locate(work, number)
    if in_any_row(arange(1) + row.length > CHUNK // 2):
        return False
    store_cut_off(work, row, thread, 0)
    span = first_half(cover(work, row, 0, row.length, thread, chunk=0, parked=0))
    held, summary = OP.summarise(work, span)
    store_result(work, span, OP.finish(work, span, held, across_row(row, summary)))
    return True
