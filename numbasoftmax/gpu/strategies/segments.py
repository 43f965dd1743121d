"""Packed sequences. Blocks get equal stretches of elements, so no sequence is too long or short.

Up to four launches, whatever the offsets:

1. `border_kernel` finds the sequence that lies over each border between stretches.
2. `segment_kernel` finishes every sequence that lies inside a stretch, and summarises the pieces of
   those that do not: the stretch's head and its tail.
3. `link_kernel` merges the pieces of each long sequence into the tail where it starts.
4. `mend_kernel` reads the pieces on both sides of each border again, and finishes them.

Whatever the offsets hold, everything that becomes an address is clamped first.
"""

import math

import numpy as np

from ..grid import block_index, thread_index
from ..instructions import (
    address_of,
    arange,
    divide,
    element,
    fetched,
    fold_sum,
    get,
    load,
    load_vectors,
    narrow,
    pitch,
    put,
    scalar,
    shuffle_up,
    store,
    store_vectors,
    where,
    word,
)
from ..reduce import across_row, gather, merge
from ..settings import (
    ACROSS,
    BLOCK_SIZE,
    GROUPS,
    LANES,
    NEAR,
    OP,
    PEAKED,
    RUN,
    SEGMENT_SLOTS,
    SLOT,
    SUMMARY,
    THREADS,
    TWO_INPUTS,
    VECTORS,
    WARP_SLOTS,
    WIDTH,
)
from ..tile import cover, locate, row_address
from ..tile import store as store_tile
from ..toolchain import cuda
from ..values import Operand, Row, Run, Summary, Tile, Work

PROBES = 8  # a search narrows this many times with each trip to memory
SEQUENCE, START, END = 0, 1, 2  # a border's first sequence at or after it, and the one across it


def border(work: Work, number: int, field: int) -> int:
    return scalar(load(work.borders, work.scratch + (number * 3 + field) * 8, True, 0))


def open_ends(work: Work, stretch: int) -> tuple[int, int, int, int]:
    """Where a stretch starts, its head ends, its tail starts, and it ends."""
    low = stretch * work.stretch.size
    high = min(low + work.stretch.size, work.columns)
    head_end = min(border(work, stretch, END), high)
    return low, head_end, max(border(work, stretch + 1, START), head_end), high


def piece_slot(work: Work, stretch: int, head: int, is_tail: int) -> int:
    borders = (work.parts + 1) * 24
    return work.scratch + borders + ((stretch * work.rows + head) * 2 + is_tail) * SLOT


def offsets_at(work: Work, places: Tile, inside: Tile) -> Tile:
    return load(work.offsets, work.offsets.address + places * pitch(work.offsets), inside, 0)


def first_from(work: Work, target: int) -> int:
    """The first of the offsets that is `target` or more."""
    low, high = 0, work.sequences + 1
    while low < high:
        step = (high - low + PROBES - 1) // PROBES
        places = low + (arange(PROBES) + 1) * step - 1
        below = (offsets_at(work, places, places < high) < target) & (places < high)
        low += scalar(fold_sum(below)) * step
        high = min(high, low + step - 1)
    return low


def border_kernel(work: Work) -> None:
    number = block_index() * BLOCK_SIZE + thread_index()
    if number > work.parts:
        return
    target = min(number * work.stretch.size, work.columns)
    low, start, end = first_from(work, target), 0, work.columns
    if low > 0:
        start = max(0, min(scalar(offsets_at(work, low - 1, True)), target))
    if low <= work.sequences:
        end = max(target, min(scalar(offsets_at(work, low, True)), end))
    if end == target or target == 0:
        start = end = target
    fields = where(arange(3) == SEQUENCE, low, where(arange(3) == START, start, end))
    store(work.borders, work.scratch + (number * 3 + arange(3)) * 8, True, fields, 0)


def segment_kernel(work: Work) -> None:
    (stretch, heads), thread = divide(block_index(), work.sets), thread_index() // ACROSS
    row = locate(work, heads * ACROSS + thread_index() % ACROSS)
    first = (stretch * THREADS + thread) * RUN
    x = second = load_run(work, fetched(work, 0), row, first)  # to arrive behind the offsets
    if TWO_INPUTS:
        second = load_run(work, fetched(work, 1), row, first)
    low, high = border(work, stretch, SEQUENCE), border(work, stretch + 1, SEQUENCE)
    _, head_end, tail_start, end = open_ends(work, stretch)
    if head_end == end:  # inside one long sequence
        before = after = across_row(row, OP.summarise(work, Run(row, (x, second), False))[1])
    else:
        marks = mark_starts(work, stretch, low, high, thread)
        run = Run(row, (x, second), (marks & word(1 << arange(RUN))) != 0)
        values, before, after = finish_run(work, run, marks, thread)
        store_run(work, row, first, head_end, min(tail_start, row.length), values)
    if row.live and thread == 0:
        put(piece_slot(work, stretch, row.number, 0), before, SUMMARY)
    if row.live and thread == THREADS - 1:
        put(piece_slot(work, stretch, row.number, 1), after, SUMMARY)


def finish_run(work: Work, run: Run, marks: Tile, thread: int) -> tuple[Tile, Summary, Summary]:
    """Of the pieces of sequences in a run, the first and the last go on in other threads."""
    held, pieces = OP.summarise(work, run)
    in_first = (marks & word((2 << arange(RUN)) - 1)) == 0
    in_last = marks <= word((2 << arange(RUN)) - 1)
    opening = where(element(in_first, 0), element(pieces, 0), get(0, False, SUMMARY))
    before, after = link_threads(run.row, opening, element(pieces, -1), scalar(marks != 0), thread)
    summaries = where(in_first, before, where(in_last, after, pieces))
    return OP.finish(work, run, held, summaries), before, after


def load_run(work: Work, operand: Operand, row: Row, first: int) -> Tile:
    start = row_address(work, operand, row.number) + first * pitch(operand)
    fill = -math.inf if PEAKED else 0.0
    if first + RUN <= row.length:
        return load_vectors(operand, start + arange(VECTORS) * WIDTH * pitch(operand), True, fill)
    inside = arange(RUN) < narrow(row.length - first)
    return load(operand, start + arange(RUN) * pitch(operand), inside, fill)


def store_run(work: Work, row: Row, first: int, low: int, high: int, values: Tile) -> None:
    """Store the elements of the run that lie from `low` to `high`."""
    start = row_address(work, work.out, row.number) + first * pitch(work.out)
    if low <= first and first + RUN <= high:
        store_vectors(work.out, start + arange(VECTORS) * WIDTH * pitch(work.out), True, values)
    elif max(low, first) < min(high, first + RUN):
        inside = (arange(RUN) >= narrow(low - first)) & (arange(RUN) < narrow(high - first))
        store(work.out, start + arange(RUN) * pitch(work.out), inside, values, 0)


def mark_starts(work: Work, stretch: int, low: int, high: int, thread: int) -> Tile:
    """A word with a bit for each element of the thread's run that starts a sequence."""
    marks = cuda.shared.array(THREADS, np.uint32)
    if thread_index() < THREADS:
        marks[thread_index()] = 0
    cuda.syncthreads()
    for sequence in range(low + thread_index(), high, BLOCK_SIZE):
        place = scalar(offsets_at(work, sequence, True)) - stretch * THREADS * RUN
        if 0 <= place < THREADS * RUN:
            cuda.atomic.or_(marks, place // RUN, np.uint32(1 << place % RUN))
    cuda.syncthreads()
    return word(marks[thread])


def link_threads(
    row: Row, opening: Summary, closing: Summary, marked: bool, thread: int
) -> tuple[Summary, Summary]:
    """The block's summaries of the sequences that run into this thread, and out of it.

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

    ends = address_of(cuda.shared.array(WARP_SLOTS, np.uint8, alignment=16)) + head * SLOT
    origins = cuda.shared.array(BLOCK_SIZE, np.uint32)
    if lane == LANES - 1:
        put(ends + warp * ACROSS * SLOT, carried, SUMMARY)
        origins[warp * ACROSS + head] = scalar(origin)
    cuda.syncthreads()
    entering, entering_origin = get(0, False, SUMMARY), word(0)
    while warp > 0 and scalar(entering_origin) == 0:
        warp -= 1
        entering = merge(row, get(ends + warp * ACROSS * SLOT, True, SUMMARY), entering)
        entering_origin = word(origins[warp * ACROSS + head])
    carried = where(origin == 0, merge(row, entering, carried), carried)
    origin = where(origin == 0, entering_origin, origin)
    previous = shuffle_up((carried, origin), ACROSS)
    entering, entering_origin = where(lane == 0, (entering, entering_origin), previous)

    totals = address_of(cuda.shared.array(SEGMENT_SLOTS, np.uint8, alignment=16)) + head * SLOT
    before = totals + scalar(entering_origin) * (ACROSS * SLOT)
    after = totals + scalar(origin) * (ACROSS * SLOT)
    if marked:
        put(before, merge(row, entering, opening), SUMMARY)
    if thread == THREADS - 1:
        put(after, carried, SUMMARY)
    cuda.syncthreads()
    return get(before, True, SUMMARY), get(after, True, SUMMARY)


def stretches_over(work: Work, number: int) -> tuple[int, int]:
    """The stretch where the sequence over a border starts, and how many more it runs into."""
    first = divide(border(work, number, START), work.stretch)[0]
    return first, divide(max(border(work, number, END) - 1, 0), work.stretch)[0] - first


def merge_pieces(work: Work, row: Row, first: int, more: int, thread: int) -> Summary:
    tail = get(piece_slot(work, first, row.number, 1), True, SUMMARY)
    heads = gather(
        row, piece_slot(work, first + 1, row.number, 0), work.rows * 2 * SLOT, more, thread
    )
    return merge(row, tail, across_row(row, heads))


def link_kernel(work: Work) -> None:
    """A block to each head at every NEAR-th border. The first inside a sequence does the work."""
    place, head = divide(block_index(), work.heads)
    row, number = locate(work, head), (place + 1) * NEAR
    first, more = stretches_over(work, number)
    if more > NEAR and first < number <= first + NEAR:
        summary = merge_pieces(work, row, first, more, thread_index())
        if thread_index() == 0:
            put(piece_slot(work, first, row.number, 1), summary, SUMMARY)


def mend_kernel(work: Work) -> None:
    """A warp or less to each border: the pieces there are mostly short."""
    team, thread = thread_index() // (THREADS * ACROSS), thread_index() // ACROSS % THREADS
    place, heads = divide(block_index() * GROUPS + team, work.sets)
    number = max(work.parts - 1 - place, 0)  # backwards, since L2 still holds the end
    row = locate(work, heads * ACROSS + thread_index() % ACROSS)
    first, more = stretches_over(work, number)
    low, high, _, _ = open_ends(work, number)
    if first == number - 1:
        low = border(work, number, START)
    summary = merge_pieces(work, row, first, more if more <= NEAR else 0, thread)
    for chunk in range((high - low + THREADS * RUN - 1) // (THREADS * RUN) if row.live else 0):
        span = cover(work, row, low, high, thread, chunk, parked=0)
        values = OP.finish(work, span, OP.summarise(work, span)[0], summary)
        store_tile(work, work.out, span, values)
