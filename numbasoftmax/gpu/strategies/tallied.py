"""Rows that fit in a block, with outputs that are added up over the rows, as a gain's gradient is.

The blocks are persistent: each group of threads takes one row after another. A thread has the same
columns in each, so it keeps column sums of its own in shared memory, and stores them at the end. A
later call adds up the groups' sums. So no array of the full size is made, and no atomics are used.
"""

import numpy as np

from ..hooks import store_result
from ..instructions import (
    add_to_totals,
    address_of,
    arange,
    constant,
    load_vectors,
    spread,
    store_column_sums,
    store_vectors,
)
from ..reduce import run_earlier_rounds, run_round
from ..settings import (
    COLUMN_SUM_BYTES,
    COLUMN_SUM_STEP,
    COLUMN_SUM_VECTORS,
    FLOAT,
    OP,
    ROUND,
    ROW_EPILOGUE,
    WARPS,
    WIDTH,
)
from ..tile import (
    fetch_ahead,
    locate_row,
    partition,
    row_and_thread,
    thread_index,
)
from ..toolchain import cuda
from ..values import Params


def tallied_kernel(params: Params) -> None:
    """Take row after row, keeping column sums in shared memory, and store those at the end."""
    group, thread = row_and_thread()
    own = (
        address_of(cuda.shared.array(0, np.uint8, alignment=16)) + thread_index() * COLUMN_SUM_BYTES
    )
    places = (
        own + arange(COLUMN_SUM_VECTORS) * COLUMN_SUM_STEP
    )  # next to those of neighbouring threads
    store_vectors(params.own_sums, places, True, constant(0.0, FLOAT))
    for step in range(params.steps):
        add_row(params, step * params.groups + group, thread, own)
        if WARPS > 1:
            cuda.syncthreads()  # before the warps post their states of the next row
    slice = partition(params, locate_row(params, 0), 0, params.columns, thread, chunk=0, parked=0)
    columns = spread(slice.steps + slice.first, WIDTH)
    totals = load_vectors(params.own_sums, places, True, 0.0)
    store_column_sums(
        params.column_sums, group * params.columns + columns, columns < params.columns, totals
    )


def add_row(params: Params, number: int, thread: int, own: int) -> None:
    """Reduce and write one row, and add its terms to this thread's column sums."""
    later = locate_row(
        params, number + params.groups
    )  # few rows fit on an SM, so memory would idle
    fetch_ahead(params, partition(params, later, 0, later.length, thread, chunk=0, parked=0))
    row = locate_row(params, number)
    carry = partition(params, row, 0, row.length, thread, chunk=0, parked=0), 0
    if ROUND:
        carry = run_earlier_rounds(params, carry)
    slice, (held, state) = carry[0], run_round(params, carry)
    if row.live:
        terms = OP.column_terms(params, slice, held, state)
        add_to_totals(params.own_sums, own, COLUMN_SUM_STEP, terms)
        store_result(params, slice, OP.epilogue(params, slice, held, state))
    if ROW_EPILOGUE and thread == 0:
        OP.row_epilogue(params, slice.row, state)
