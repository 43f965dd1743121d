"""Packed sequences. Blocks get equal stretches of elements, so no sequence is too long or short.

Up to four launches, whatever the offsets:

1. `border_kernel` finds the sequence that lies over each border between stretches. It also checks
   the offsets, which takes less time than that search.
2. `segment_kernel` writes every sequence that lies inside a stretch, and reduces the pieces of
   those that do not: the stretch's head and its tail.
3. `link_kernel` merges the pieces of each long sequence into the tail where it starts. It also
   writes NaN over what any bad offsets put in doubt.
4. `mend_kernel` reads the pieces on both sides of each border again, and writes them.

Whatever the offsets hold, everything that becomes an address is clamped first: see `offsets.py`.
"""

import math

import numpy as np

from ..instructions import (
    address_of,
    arange,
    divide,
    element,
    fetched,
    get,
    load_elements,
    load_vectors,
    narrow,
    pitch,
    put,
    scalar,
    shuffle_up,
    store_elements,
    store_vectors,
    where,
    word,
)
from ..reduce import merge, merge_stored, row_reduce
from ..settings import (
    ACROSS,
    BLOCK_SIZE,
    LANES,
    LINK_EVERY,
    OP,
    RESCALES,
    ROWS_PER_BLOCK,
    RUN,
    SEGMENT_SLOTS,
    STATE,
    STATE_BYTES,
    THREADS_PER_ROW,
    TWO_INPUTS,
    VECTORS,
    WARP_SLOTS,
    WIDTH,
)
from ..tile import (
    block_index,
    locate_row,
    partition,
    row_address,
    row_in_block,
    store,
    thread_in_row,
    thread_index,
)
from ..toolchain import cuda
from ..values import Operand, Params, Row, Run, State, Tile
from .offsets import finds_bad_step, first_from, offsets_at, spoil_doubtful

SEQUENCE, START, END = 0, 1, 2  # a border's first sequence at or after it, and the one across it
IS_BAD = 0  # after the last border, each block that checks the offsets has a note of the same size


def border(params: Params, number: int, field: int) -> int:
    """One field of what `border_kernel` noted at a border."""
    return scalar(load_elements(params.borders, params.scratch + (number * 3 + field) * 8, True, 0))


def open_ends(params: Params, stretch: int) -> tuple[int, int, int, int]:
    """Where a stretch starts, its head ends, its tail starts, and it ends."""
    low = stretch * params.stretch.size
    high = min(low + params.stretch.size, params.columns)
    head_end = min(border(params, stretch, END), high)
    return low, head_end, max(border(params, stretch + 1, START), head_end), high


def piece_slot(params: Params, stretch: int, head: int, is_tail: int) -> int:
    """The address of the state of a stretch's head or tail, in scratch memory."""
    borders = (params.parts + 1 + params.checkers) * 24
    return params.scratch + borders + ((stretch * params.rows + head) * 2 + is_tail) * STATE_BYTES


def border_kernel(params: Params) -> None:
    """The first blocks check the offsets. The others have a thread to each border, which searches
    the offsets for the sequence that lies over it."""
    if block_index() < params.checkers:
        is_bad = int(finds_bad_step(params) != 0)
        if thread_index() == 0:
            note_border(params, params.parts + 1 + block_index(), is_bad, 0, 0)
        return
    number = (block_index() - params.checkers) * BLOCK_SIZE + thread_index()
    if number > params.parts:
        return
    target = min(number * params.stretch.size, params.columns)
    low, start, end = first_from(params, target), 0, params.columns
    if low > 0:
        start = max(0, min(scalar(offsets_at(params, low - 1, True)), target))
    if low <= params.sequences:
        end = max(target, min(scalar(offsets_at(params, low, True)), end))
    if end == target or target == 0:
        start = end = target
    note_border(params, number, low, start, end)


def note_border(params: Params, number: int, sequence: int, start: int, end: int) -> None:
    """Store the fields that `border` reads."""
    fields = where(arange(3) == SEQUENCE, sequence, where(arange(3) == START, start, end))
    store_elements(params.borders, params.scratch + (number * 3 + arange(3)) * 8, True, fields, 0)


def segment_kernel(params: Params) -> None:
    """A block to each stretch: write the sequences inside it, and reduce its two open ends."""
    (stretch, heads), thread = divide(block_index(), params.sets), thread_index() // ACROSS
    row = locate_row(params, heads * ACROSS + thread_index() % ACROSS)
    first = (stretch * THREADS_PER_ROW + thread) * RUN
    x = second = load_run(params, fetched(params, 0), row, first)  # to arrive behind the offsets
    if TWO_INPUTS:
        second = load_run(params, fetched(params, 1), row, first)
    low, high = border(params, stretch, SEQUENCE), border(params, stretch + 1, SEQUENCE)
    _, head_end, tail_start, end = open_ends(params, stretch)
    if head_end == end:  # inside one long sequence
        before = after = row_reduce(row, OP.reduce(params, Run(row, (x, second), False))[1])
    else:
        marks = mark_starts(params, stretch, low, high, thread)
        run = Run(row, (x, second), (marks & word(1 << arange(RUN))) != 0)
        values, before, after = reduce_run(params, run, marks, thread)
        store_run(params, row, first, head_end, min(tail_start, row.length), values)
    if row.live and thread == 0:
        put(piece_slot(params, stretch, row.number, 0), before, STATE)
    if row.live and thread == THREADS_PER_ROW - 1:
        put(piece_slot(params, stretch, row.number, 1), after, STATE)


def reduce_run(params: Params, run: Run, marks: Tile, thread: int) -> tuple[Tile, State, State]:
    """Of the pieces of sequences in a run, the first and the last go on in other threads."""
    held, pieces = OP.reduce(params, run)
    in_first = (marks & word((2 << arange(RUN)) - 1)) == 0
    in_last = marks <= word((2 << arange(RUN)) - 1)
    opening = where(element(in_first, 0), element(pieces, 0), get(0, False, STATE))
    before, after = link_threads(run.row, opening, element(pieces, -1), scalar(marks != 0), thread)
    states = where(in_first, before, where(in_last, after, pieces))
    return OP.epilogue(params, run, held, states), before, after


def load_run(params: Params, operand: Operand, row: Row, first: int) -> Tile:
    """The RUN consecutive elements from `first` on, in vectors unless the array ends there."""
    start = row_address(params, operand, row.number) + first * pitch(operand)
    fill = -math.inf if RESCALES else 0.0
    if first + RUN <= row.length:
        return load_vectors(operand, start + arange(VECTORS) * WIDTH * pitch(operand), True, fill)
    inside = arange(RUN) < narrow(row.length - first)
    return load_elements(operand, start + arange(RUN) * pitch(operand), inside, fill)


def store_run(params: Params, row: Row, first: int, low: int, high: int, values: Tile) -> None:
    """Store the elements of the run that lie from `low` to `high`."""
    start = row_address(params, params.out, row.number) + first * pitch(params.out)
    if low <= first and first + RUN <= high:
        store_vectors(params.out, start + arange(VECTORS) * WIDTH * pitch(params.out), True, values)
    elif max(low, first) < min(high, first + RUN):
        inside = (arange(RUN) >= narrow(low - first)) & (arange(RUN) < narrow(high - first))
        store_elements(params.out, start + arange(RUN) * pitch(params.out), inside, values, 0)


def mark_starts(params: Params, stretch: int, low: int, high: int, thread: int) -> Tile:
    """A word with a bit for each element of the thread's run that starts a sequence."""
    marks = cuda.shared.array(THREADS_PER_ROW, np.uint32)
    if thread_index() < THREADS_PER_ROW:
        marks[thread_index()] = 0
    cuda.syncthreads()
    for sequence in range(low + thread_index(), high, BLOCK_SIZE):
        place = scalar(offsets_at(params, sequence, True)) - stretch * THREADS_PER_ROW * RUN
        if 0 <= place < THREADS_PER_ROW * RUN:
            cuda.atomic.or_(marks, place // RUN, np.uint32(1 << place % RUN))
    cuda.syncthreads()
    return word(marks[thread])


def link_threads(
    row: Row, opening: State, closing: State, marked: bool, thread: int
) -> tuple[State, State]:
    """The block's states of the sequences that run into this thread, and out of it.

    A scan carries each sequence forward with its origin: 1 + the thread where it starts, or 0 for
    the stretch's head. The thread where it ends then posts the total under that origin.
    """
    lane, warp, head = thread % LANES, thread // LANES, thread_index() % ACROSS
    carried, origin = closing, word(thread + 1 if marked else 0)
    for step in range(5):
        if 1 << step < LANES:
            earlier, earlier_origin = shuffle_up((carried, origin), ACROSS << step)
            extends = (origin == 0) & (lane >= 1 << step)
            carried = where(extends, merge(row, earlier, carried), carried)
            origin = where(extends, earlier_origin, origin)

    ends = address_of(cuda.shared.array(WARP_SLOTS, np.uint8, alignment=16)) + head * STATE_BYTES
    origins = cuda.shared.array(BLOCK_SIZE, np.uint32)
    if lane == LANES - 1:
        put(ends + warp * ACROSS * STATE_BYTES, carried, STATE)
        origins[warp * ACROSS + head] = scalar(origin)
    cuda.syncthreads()
    entering, entering_origin = get(0, False, STATE), word(0)
    while warp > 0 and scalar(entering_origin) == 0:
        warp -= 1
        entering = merge(row, get(ends + warp * ACROSS * STATE_BYTES, True, STATE), entering)
        entering_origin = word(origins[warp * ACROSS + head])
    carried = where(origin == 0, merge(row, entering, carried), carried)
    origin = where(origin == 0, entering_origin, origin)
    previous = shuffle_up((carried, origin), ACROSS)
    entering, entering_origin = where(lane == 0, (entering, entering_origin), previous)

    totals = (
        address_of(cuda.shared.array(SEGMENT_SLOTS, np.uint8, alignment=16)) + head * STATE_BYTES
    )
    before = totals + scalar(entering_origin) * (ACROSS * STATE_BYTES)
    after = totals + scalar(origin) * (ACROSS * STATE_BYTES)
    if marked:
        put(before, merge(row, entering, opening), STATE)
    if thread == THREADS_PER_ROW - 1:
        put(after, carried, STATE)
    cuda.syncthreads()
    return get(before, True, STATE), get(after, True, STATE)


def stretches_over(params: Params, number: int) -> tuple[int, int]:
    """The stretch where the sequence over a border starts, and how many more it runs into."""
    first = divide(border(params, number, START), params.stretch)[0]
    return first, divide(max(border(params, number, END) - 1, 0), params.stretch)[0] - first


def merge_pieces(params: Params, row: Row, first: int, more: int, thread: int) -> State:
    """The state of a sequence, from its start in stretch `first` and `more` stretches after it."""
    tail = get(piece_slot(params, first, row.number, 1), True, STATE)
    heads = merge_stored(
        row,
        piece_slot(params, first + 1, row.number, 0),
        params.rows * 2 * STATE_BYTES,
        more,
        thread,
    )
    return merge(row, tail, row_reduce(row, heads))


def link_kernel(params: Params) -> None:
    """The first blocks act on the check. Each of the others takes one head at every LINK_EVERY-th
    border, and merges the pieces of a long sequence if this is the first such border in it."""
    if block_index() < params.checkers:
        if border(params, params.parts + 1 + block_index(), IS_BAD):
            give_up_doubtful(params)
        return
    place, head = divide(block_index() - params.checkers, params.heads)
    row, number = locate_row(params, head), (place + 1) * LINK_EVERY
    first, more = stretches_over(params, number)
    if more > LINK_EVERY and first < number <= first + LINK_EVERY:
        state = merge_pieces(params, row, first, more, thread_index())
        if thread_index() == 0:
            put(piece_slot(params, first, row.number, 1), state, STATE)


def give_up_doubtful(params: Params) -> None:
    """Spoil what bad offsets put in doubt. `mend_kernel` must not write over that NaN, so the
    borders there are noted as having no sequence over them."""
    low, high = spoil_doubtful(params)
    for number in range(thread_index(), params.parts, BLOCK_SIZE):
        target = number * params.stretch.size
        if low < target < high:
            note_border(params, number, 0, target, target)


def mend_kernel(params: Params) -> None:
    """A warp or less to each border: the pieces there are mostly short."""
    thread = thread_in_row()
    place, heads = divide(block_index() * ROWS_PER_BLOCK + row_in_block(), params.sets)
    number = max(params.parts - 1 - place, 0)  # backwards, since L2 still holds the end
    row = locate_row(params, heads * ACROSS + thread_index() % ACROSS)
    first, more = stretches_over(params, number)
    low, high, _, _ = open_ends(params, number)
    if first == number - 1:
        low = border(params, number, START)
    state = merge_pieces(params, row, first, more if more <= LINK_EVERY else 0, thread)
    for chunk in range(
        (high - low + THREADS_PER_ROW * RUN - 1) // (THREADS_PER_ROW * RUN) if row.live else 0
    ):
        slice = partition(params, row, low, high, thread, chunk, parked=0)
        values = OP.epilogue(params, slice, OP.reduce(params, slice)[0], state)
        store(params, params.out, slice, values)
