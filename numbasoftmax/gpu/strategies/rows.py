"""Rows that fit in registers: one read and one write.

The same kernel runs with a slice of a warp, a warp, a block or a cluster to each row. For any axis
but the innermost, ACROSS puts neighbouring threads on neighbouring rows, so loads stay coalesced.
"""

from ..hooks import store_cut_off, store_result
from ..instructions import arange, fetched, first_half
from ..reduce import in_any_row, join_cluster, row_reduce, run_earlier_rounds, run_round
from ..settings import CHUNK, HALVES, HAS_OUT, LIMITED, LINES_AHEAD, OP, ROUND, ROW_EPILOGUE
from ..tile import locate_row, partition, prefetch_row, row_and_thread
from ..values import Params


def row_kernel(params: Params) -> None:
    """The main kernel: each row is held in the registers of a warp, a block or a cluster."""
    join_cluster()
    number, thread = row_and_thread()
    if LINES_AHEAD:  # memory stays busy while this block computes, and the later one waits less
        prefetch_row(params, fetched(params, 0), number + params.rows_ahead, thread)
    if HALVES and half_row(params, number, thread):
        return
    whole_row(params, number, thread)


def whole_row(params: Params, number: int, thread: int) -> None:
    """Load this thread's slice, reduce it with the rest of the row, and write the results."""
    row = locate_row(params, number)
    if LIMITED:
        store_cut_off(params, row, thread, 0)
    slice = partition(params, row, 0, row.length, thread, chunk=0, parked=0)
    if ROUND:
        slice, before = run_earlier_rounds(params, (slice, 0))
        held, state = run_round(params, (slice, before))
    else:
        held, state = OP.reduce(params, slice)
        state = row_reduce(row, state)
    if HAS_OUT:
        store_result(params, slice, OP.epilogue(params, slice, held, state))
    if ROW_EPILOGUE and thread == 0:
        OP.row_epilogue(params, slice.row, state)


def half_row(params: Params, number: int, thread: int) -> bool:
    """Handle a short causal row with half the registers. Return False if it is too long."""
    row = locate_row(params, number)
    if in_any_row(arange(1) + row.length > CHUNK // 2):
        return False
    store_cut_off(params, row, thread, 0)
    slice = first_half(partition(params, row, 0, row.length, thread, chunk=0, parked=0))
    held, state = OP.reduce(params, slice)
    store_result(params, slice, OP.epilogue(params, slice, held, row_reduce(row, state)))
    return True
