"""Wide rows that wait in shared memory: one read and one write.

A register holds one value, however narrow, so 16-bit rows leave too few bytes in flight to hide a
cluster's barrier. Shared memory holds them as they are, and fills with no register at all. Each
thread parks its own vectors there, reduces them chunk by chunk, and goes over them again to
write. Chunks that find no room are read from memory both times.
"""

import numpy as np

from ..hooks import store_cut_off, store_result
from ..instructions import address_of, fetched, get, parked_wait
from ..reduce import join_cluster, merge, row_reduce
from ..settings import (
    CHUNK,
    HAS_OUT,
    LIMITED,
    OP,
    PARKED_BYTES,
    ROUND,
    ROW_EPILOGUE,
    STATE,
    TWO_INPUTS,
    VECTOR_BYTES,
)
from ..tile import locate_row, park, partition, row_and_thread, thread_index
from ..toolchain import cuda
from ..values import Params, Row, Slice
from .streamed import stream_row


def parked_kernel(params: Params) -> None:
    """Copy a row to shared memory, and take it through its rounds from there."""
    join_cluster()
    number, thread = row_and_thread()
    row = locate_row(params, number)
    parked = (
        address_of(cuda.shared.array(0, np.uint8, alignment=16)) + thread_index() * VECTOR_BYTES
    )
    chunks = (row.length + CHUNK - 1) // CHUNK
    for chunk in range(min(chunks, params.steps)):
        slice = parked_slice(params, row, thread, chunk, parked)
        park(params, fetched(params, 0), slice)
        if TWO_INPUTS:
            park(params, fetched(params, 1), slice)
    if ROUND:  # each round is a pass over what is parked
        parked_wait()
        stream_row(params, row, (thread, parked))
    else:
        only_round(params, row, thread, parked)


def only_round(params: Params, row: Row, thread: int, parked: int) -> None:
    """Reduce and write a parked row, for an operation of one round."""
    chunks = (row.length + CHUNK - 1) // CHUNK
    if LIMITED:
        for chunk in range((params.columns - row.length + CHUNK - 1) // CHUNK):
            store_cut_off(params, row, thread, chunk)

    state = get(0, False, STATE)
    for chunk in range(chunks - 1, -1, -1):  # those that found no room first, while the rest arrive
        if chunk < params.steps:
            parked_wait()
        slice = parked_slice(params, row, thread, chunk, parked)
        state = merge(row, state, OP.reduce(params, slice)[1])
    state = row_reduce(row, state)
    if HAS_OUT:
        for chunk in range(chunks - 1, -1, -1):
            slice = parked_slice(params, row, thread, chunk, parked)
            store_result(
                params, slice, OP.epilogue(params, slice, OP.reduce(params, slice)[0], state)
            )
    if ROW_EPILOGUE and thread == 0:
        OP.row_epilogue(params, row, state)


def parked_slice(params: Params, row: Row, thread: int, chunk: int, parked: int) -> Slice:
    """This thread's slice of a chunk, which is parked if there was room."""
    place = parked + chunk * PARKED_BYTES if chunk < params.steps else 0
    return partition(params, row, 0, row.length, thread, chunk, place)
