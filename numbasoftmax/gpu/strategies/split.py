"""Rows that no block or cluster can hold, or too few to fill the GPU: each is split into parts.

A block reduces one part, and the last block to finish a row merges the row's states. The same
block then writes the part `lag` places back, whose row is complete by now and still in L2. So in
one launch, memory is read about once. A block only ever waits for blocks that started before it.

Scratch memory holds a zeroed counter for each set of rows, and for each row `parts + 1` states.
"""

from ..hooks import store_cut_off, store_result
from ..instructions import count_up, divide, get, put, read_count
from ..reduce import merge, merge_stored, row_reduce
from ..settings import ACROSS, HAS_OUT, LIMITED, OP, ROW_EPILOGUE, STATE, STATE_BYTES
from ..tile import block_index, locate_row, partition, row_of, thread_index
from ..toolchain import cuda
from ..values import Params, Row, State


def split_kernel(params: Params) -> None:
    """Reduce one part of a row, and then write the part that lies `lag` places back."""
    piece = block_index()
    if piece < params.pieces:
        group, part = locate_piece(params, piece)
        reduce_part(params, group, part)
    if HAS_OUT and piece >= params.lag:
        group, part = locate_piece(params, piece - params.lag)
        write_part(params, group, part)


def locate_piece(params: Params, piece: int) -> tuple[int, int]:
    """A piece's set of rows, and its part of them. Neighbours in memory run at the same time."""
    if ACROSS > 2:
        part, group = divide(piece, params.sets)
        return group, part
    return divide(piece, params.parts)


def part_slot(params: Params, group: int, part: int) -> int:
    """The address of a part's state in scratch memory. After the last comes the whole row's."""
    place = (group * (params.parts.size + 1) + part) * ACROSS + thread_index() % ACROSS
    return params.scratch + params.zeroed + place * STATE_BYTES


def reduce_part(params: Params, group: int, part: int) -> None:
    """Read one part of a row, and post its state."""
    thread = thread_index() // ACROSS
    row = locate_row(params, row_of(group))
    state = get(0, False, STATE)
    for chunk in range(part * params.steps, (part + 1) * params.steps):
        slice = partition(params, row, 0, row.length, thread, chunk, parked=0)
        state = merge(row, state, OP.reduce(params, slice)[1])
    post_state(params, row, group, part, state)


def post_state(params: Params, row: Row, group: int, part: int, state: State) -> None:
    """Merge the threads' states and store the part's. The last block to do so merges the row's."""
    thread, counter = thread_index() // ACROSS, params.scratch + group * 4
    state = row_reduce(row, state)
    if thread == 0:
        put(part_slot(params, group, part), state, STATE)
    cuda.syncthreads()
    finished = count_up(counter) + 1 if thread_index() == 0 else 0
    if cuda.syncthreads_or(int(finished == params.parts.size)):
        state = row_reduce(
            row,
            merge_stored(
                row, part_slot(params, group, 0), ACROSS * STATE_BYTES, params.parts.size, thread
            ),
        )
        if thread == 0:
            put(part_slot(params, group, params.parts.size), state, STATE)
            if ROW_EPILOGUE:
                OP.row_epilogue(params, row, state)
        cuda.syncthreads()
        if thread_index() == 0:
            count_up(counter)


def await_state(params: Params, group: int) -> int:
    """Wait until the whole row's state is stored, and return its address."""
    while thread_index() == 0 and read_count(params.scratch + group * 4) <= params.parts.size:
        pass
    cuda.syncthreads()
    return part_slot(params, group, params.parts.size)


def write_part(params: Params, group: int, part: int) -> None:
    """Read one part of a row again, and write its results."""
    thread = thread_index() // ACROSS
    row = locate_row(params, row_of(group))
    state = get(await_state(params, group), True, STATE)
    for chunk in range(part * params.steps, (part + 1) * params.steps):
        if LIMITED:
            store_cut_off(params, row, thread, chunk)
        slice = partition(params, row, 0, row.length, thread, chunk, parked=0)
        store_result(params, slice, OP.epilogue(params, slice, OP.reduce(params, slice)[0], state))
