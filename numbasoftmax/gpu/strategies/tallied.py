"""Rows that fit in a block, with outputs that are added up over the rows, as a gain's gradient is.

Each team of threads stays, and takes one row after another. A thread has the same columns in each,
so it adds to totals of its own in shared memory, and stores them at the end. A later call adds up
the teams' totals. So no array of the full size is made, and no atomics are used.
"""

import numpy as np

from ..grid import row_and_thread, thread_index
from ..hooks import store_result
from ..instructions import (
    add_to_totals,
    address_of,
    arange,
    constant,
    fetched,
    load_vectors,
    prefetch,
    spread,
    store_tallies,
    store_vectors,
)
from ..rounds import exchange, exchange_earlier
from ..settings import (
    FLOAT,
    OP,
    REPORTS,
    ROUND,
    TALLY_BYTES,
    TALLY_STEP,
    TALLY_VECTORS,
    TWO_INPUTS,
    WARPS,
    WIDTH,
)
from ..tile import cover, locate, vector_addresses
from ..toolchain import cuda
from ..values import Work


def tallied_kernel(work: Work) -> None:
    team, thread = row_and_thread()
    own = address_of(cuda.shared.array(0, np.uint8, alignment=16)) + thread_index() * TALLY_BYTES
    places = own + arange(TALLY_VECTORS) * TALLY_STEP  # next to those of neighbouring threads
    store_vectors(work.totals, places, True, constant(0.0, FLOAT))
    for turn in range(work.steps):
        tally_row(work, turn * work.teams + team, thread, own)
        if WARPS > 1:
            cuda.syncthreads()  # before the warps post their summaries of the next row
    span = cover(work, locate(work, 0), 0, work.columns, thread, chunk=0, parked=0)
    columns = spread(span.steps + span.first, WIDTH)
    totals = load_vectors(work.totals, places, True, 0.0)
    store_tallies(work.tallies, team * work.columns + columns, columns < work.columns, totals)


def tally_row(work: Work, number: int, thread: int, own: int) -> None:
    fetch_ahead(work, number + work.teams, thread)
    row = locate(work, number)
    state = cover(work, row, 0, row.length, thread, chunk=0, parked=0), 0
    if ROUND:
        state = exchange_earlier(work, state)
    span, (held, summary) = state[0], exchange(work, state)
    add_to_totals(work.totals, own, TALLY_STEP, OP.tally(work, span, held, summary))
    store_result(work, span, OP.finish(work, span, held, summary))
    if REPORTS and thread == 0:
        OP.report(work, span.row, summary)


def fetch_ahead(work: Work, number: int, thread: int) -> None:
    """Few teams fit on an SM, so memory would idle while they compute."""
    row = locate(work, number)
    span = cover(work, row, 0, row.length, thread, chunk=0, parked=0)
    prefetch(vector_addresses(work, fetched(work, 0), span), span.inside)
    if TWO_INPUTS:
        prefetch(vector_addresses(work, fetched(work, 1), span), span.inside)
