"""Rows that are not kept in registers: threads run along each, a chunk at a time.

An operation of one round that writes no row reads memory once this way, at any width. Each further
round, and the writing, is another pass, which L2 may serve.

The *parked* strategy is this kernel with the row first copied to shared memory, where 16-bit values
take half the room that they do in registers. Chunks that do not fit are read again in each pass.

Few elements count in a selection, or in the rounds after a filter. So an earlier round notes the
maximum of each chunk, and these skip the chunks that lie below their threshold.
"""

from typing import Any

import numpy as np

from ..hooks import highest, store_cut_off, store_result
from ..instructions import (
    address_of,
    arange,
    constant,
    fetched,
    fold_sum,
    get,
    join,
    lowest_bit,
    mailbox,
    narrow,
    parked_wait,
    put,
    scalar,
    where,
    with_state,
    word,
)
from ..reduce import iterate_again, join_cluster, merge, replay_earlier_rounds, row_reduce
from ..scan import save_carry
from ..settings import (
    BLOCK_SIZE,
    CHUNK,
    CHUNK_MAX_BYTES,
    CHUNK_MAXES,
    FLOAT,
    HAS_OUT,
    ITERATES,
    LIMITED,
    NOTES_MAXES,
    OP,
    PARKED,
    PARKED_BYTES,
    REVERSE,
    ROUND,
    ROW_EPILOGUE,
    SCANS,
    SELECTS,
    SKIPS_CHUNKS,
    STATE,
    TWO_INPUTS,
    VECTOR_BYTES,
)
from ..tile import chunks_in, locate_row, park, partition, row_and_thread, thread_index
from ..toolchain import cuda
from ..values import EachEarlierRound, Params, Row, Slice, State, Tile

LAP = 32  # chunks in a running sum, which drifts with each addition
CHUNK_MAX_BOX = 1000  # the number of a mailbox that is no round's
EVERY_CHUNK, NO_CHUNK = -1, 1 << 40  # the bits of all slots; a chunk past any row's end
Place = tuple[int, int]  # a thread's number in its row; where its chunks are parked, or 0


def streamed_kernel(params: Params) -> None:
    """Stream through rows of any width."""
    join_cluster()
    number, thread = row_and_thread()
    row = locate_row(params, number)
    stream_row(params, row, (thread, park_row(params, row, thread) if PARKED else 0))


def park_row(params: Params, row: Row, thread: int) -> int:
    """Copy as many of this thread's chunks to shared memory as fit, and return their address."""
    shared = address_of(cuda.shared.array(0, np.uint8, alignment=16))
    place = thread, shared + thread_index() * VECTOR_BYTES
    for chunk in range(min((row.length + CHUNK - 1) // CHUNK, params.steps)):
        slice = chunk_of(params, row, place, chunk)
        park(params, fetched(params, 0), slice)
        if TWO_INPUTS:
            park(params, fetched(params, 1), slice)
    parked_wait()
    return place[1]


def stream_row(params: Params, row: Row, place: Place) -> None:
    """Take one row through every round, and then write its results."""
    if ROUND:
        row = stream_earlier_rounds(params, (row, place))[0]
    state = stream_state(params, row, place)
    if ITERATES:
        row = with_state(row, state)
    if HAS_OUT:
        for chunk in range(chunks_in(row) - 1, -1, -1):  # L2 has the last
            slice = chunk_of(params, row, place, chunk)
            store_result(
                params, slice, OP.epilogue(params, slice, reduce_chunk(params, slice)[0], state)
            )
    if LIMITED:
        for chunk in range((params.columns - row.length + CHUNK - 1) // CHUNK):
            store_cut_off(params, row, place[0], chunk)
    if ROW_EPILOGUE and place[0] == 0:
        OP.row_epilogue(params, row, state)


def stream_state(params: Params, row: Row, place: Place) -> State:
    """The whole row's state in this round, after as many passes as the round needs."""
    if ITERATES:
        iterate, iteration = OP.first_iterate(params, row), 0
        while True:
            sums = one_pass(params, with_state(row, (iterate, iteration)), place)[1]
            again, iterate = iterate_again(params, row, (iterate, sums))
            if not again:
                return iterate, sums
            iteration += 1
    elif SELECTS:
        return OP.select(params, row, place), ()
    else:
        return one_pass(params, row, place)


def one_pass(params: Params, row: Row, place: Place) -> State:
    """Read the row once, a chunk at a time, and merge the chunks' states."""
    if SCANS:
        return scanning_pass(params, row, place)
    wanted = chunks_reaching(row, OP.threshold(params, row)) if SKIPS_CHUNKS else EVERY_CHUNK
    chunks, state = chunks_in(row), get(0, False, STATE)
    chunk = next_chunk(wanted, 0) if SKIPS_CHUNKS else 0
    while chunk < chunks:
        lap, end = get(0, False, STATE), min(chunk + LAP, chunks)
        while chunk < end:
            slice = chunk_of(params, row, place, chunk)
            held, own = reduce_chunk(params, slice)
            if NOTES_MAXES:
                note_chunk_max(chunk, OP.chunk_max(params, slice, held))
            lap = merge(row, lap, own)
            chunk = next_chunk(wanted, chunk + 1) if SKIPS_CHUNKS else chunk + 1
        state = merge(row, state, lap)
    return row_reduce(row, state)


def scanning_pass(params: Params, row: Row, place: Place) -> State:
    """A pass in a scan's direction, which saves the state before each chunk."""
    chunks, state = chunks_in(row), (constant(0.0, FLOAT), OP.identity())
    for step in range(chunks):
        slice = chunk_of(params, row, place, chunks - 1 - step if REVERSE else step)
        save_carry(params, slice, state)
        state = state[0], OP.combine(state[1], reduce_chunk(params, slice)[1][1])
    cuda.syncwarp()  # before other lanes read what the first has saved
    return row_reduce(row, state)


# A thread has CHUNK_MAXES slots in shared memory. Its chunks are dealt out to them in turn.


def note_chunk_max(chunk: int, maximum: Tile) -> None:
    """Keep a chunk's maximum in its slot."""
    slot = chunk_max_slots(chunk & (CHUNK_MAXES - 1))
    if chunk >= CHUNK_MAXES:
        maximum = highest(join(maximum, get(slot, True, FLOAT)[0]))
    put(slot, (maximum, ()), FLOAT)


def stored_chunk_maxes(row: Row) -> Tile:
    """What this thread's slots hold, or LOWEST past the row's end."""
    slots = arange(CHUNK_MAXES)
    return get(chunk_max_slots(slots), slots * CHUNK < narrow(row.length), FLOAT)[0]


def chunks_reaching(row: Row, threshold: Tile) -> int:
    """A bit for each slot whose maximum is the threshold or more, or NaN. They come twice."""
    bits = where(stored_chunk_maxes(row) < threshold, 0, word(1 << arange(CHUNK_MAXES)))
    return scalar(fold_sum(bits)) * ((1 << CHUNK_MAXES) + 1)


def next_chunk(wanted: int, chunk: int) -> int:
    """The first from `chunk` on whose slot is wanted. Each lane takes the next of its own chunks,
    so a warp loops only as often as its busiest lane."""
    if not CHUNK_MAXES:
        return chunk
    return chunk + lowest_bit(wanted >> (chunk & (CHUNK_MAXES - 1))) if wanted else NO_CHUNK


def chunk_max_slots(slots: Any) -> Any:
    """Their addresses: next to those of neighbouring threads."""
    size = CHUNK_MAX_BYTES // (CHUNK_MAXES * BLOCK_SIZE)
    return mailbox(CHUNK_MAX_BYTES, CHUNK_MAX_BOX) + (slots * BLOCK_SIZE + thread_index()) * size


def chunk_of(params: Params, row: Row, place: Place, chunk: int) -> Slice:
    """This thread's slice of a chunk."""
    thread, parked = place[0], 0
    if PARKED:
        parked = place[1] + chunk * PARKED_BYTES if chunk < params.steps else 0
    return partition(params, row, 0, row.length, thread, chunk, parked)


def reduce_chunk(params: Params, slice: Slice) -> tuple[Any, State]:
    """This round's `reduce` on a chunk, after working out what the earlier rounds held."""
    if ROUND:
        return OP.reduce(params, slice, replay_earlier_rounds(params, (slice, 0))[1])
    return OP.reduce(params, slice)


def stream_round(params: Params, carry: tuple[Row, Place]) -> tuple[Row, Place]:
    """Run a round that is not the last, and hand its state on to the next."""
    row, place = carry
    return with_state(row, stream_state(params, row, place)), place


stream_earlier_rounds: Any = EachEarlierRound(stream_round)
