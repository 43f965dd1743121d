"""The three passes over a tile: find the maxima, add up the terms, write the result.

Each is the same code, with the pass as the argument `now`. So Numba compiles that code once, and
LLVM makes a copy for each constant.
"""

import math

from numba import float64

from ..compiling.compiler import inline
from ..compiling.frame import Frame, only_if, threshold
from ..compiling.memory import peek, poke, reduce_each
from ..compiling.vectors import (
    Vector,
    cast,
    full_like,
    lane_bits,
    larger,
    smaller,
    trailing_zeros,
    where,
)
from ..formats import address_of, load, past_line, to_line
from ..hooks import describe
from ..keys import ordered
from ..spec import CHUNK, LINE, MAXES, RESULT, STREAMED, TERMS
from .statistics import add_partial, collect
from .tiles import (
    Stretch,
    Tile,
    at_sequence,
    cursor_at,
    cut,
    known,
    offset,
    unravel,
    vectors,
    whole_row,
    within,
)
from .walk import combine, neutral, put, walk


@inline
def reduce_stretch(tile: Tile, stretch: Stretch, now: int) -> None:
    result, _ = walk(tile, stretch, now, neutral(tile.job, now))
    add_partial(tile, stretch, now, result)


@inline
def _write(tile: Tile, stretch: Stretch, now: int) -> None:
    """The results, and then blanks from the row's limit on."""
    job, (_, column) = tile.job, walk(tile, stretch, now, tile.job.zeros)
    while job.long and job.limited and column < stretch.stop:
        inside = within(job, stretch.stop - column)
        at, value = cursor_at(job, stretch, column, inside), full_like(job.zero, job.blank)
        put(now, 0, at, 0, value + load(at.out, inside) if job.accumulate else value)
        column += job.depth


@inline
def can_stream(job: Frame, stretch: Stretch, column: int) -> bool:
    """Whether `out` can go past the caches from this column on. In place, it is in them already.
    A tensor may start at any byte, and then no element starts a line."""
    at = cursor_at(job, stretch, column, job.everywhere)
    return address_of(at.out) % LINE == 0 and address_of(at.out) != address_of(at.first_source)


@only_if("streams")
def _stream(tile: Tile, stretch: Stretch) -> None:
    """Only whole lines of memory can go past the caches."""
    job = tile.job
    start, stop = stretch.start, stretch.stop
    at = cursor_at(job, stretch, start, job.everywhere)
    head = smaller(start + to_line(at.out), stop)
    tail = larger(stop - past_line(cursor_at(job, stretch, stop, job.everywhere).out), head)
    if not can_stream(job, stretch, head):
        tail = head
    bounds = start, head, tail, stop
    for part in range(3):
        this = cut(job, stretch, bounds[part], bounds[part + 1], 0)
        if this.start < this.stop and part == 1:
            _write(tile, this, STREAMED)
        elif this.start < this.stop:
            _write(tile, this, RESULT)


@inline
def write_out(tile: Tile, stretch: Stretch) -> None:
    if tile.job.streams:
        _stream(tile, stretch)
    else:
        _write(tile, stretch, RESULT)


@inline
def sweep(tile: Tile, now: int) -> int:
    """Take a pass over each stretch, and return the number of vectors in a strip.

    Stretches lie in the buffer in the order of their visits, but a scan needs each strip whole.
    """
    job = tile.job
    by_block = now == TERMS or (now == RESULT and job.draws)  # for the sums, or dropout's words
    in_one_go = not job.blocked or (job.along and tile.strips == 1 and not by_block)
    block = tile.stop if in_one_go else tile.block
    slot, begin, number, done = tile.buffer, tile.start, 0, 0
    # An empty sequence, or an empty row alone, has results too.
    while begin < tile.stop or ((job.per_sequence or job.alone) and number == 0):
        origin, skipped, end = tile.origin, 0, smaller(begin + block, tile.stop)
        if job.nested:
            origin = unravel(origin, job.row_axes, begin // job.run)
            skipped = begin - begin % job.run
            end = smaller(end, skipped + job.run)
        for strip in range(tile.strips):
            row, start, stop = tile.row + strip * job.span, begin - skipped, end - skipped
            if job.segmented:
                row = tile.row
                start = larger(start, offset(job, tile.sequence + strip))
                stop = smaller(stop, offset(job, tile.sequence + strip + 1))
            elif job.scans:
                slot = tile.buffer + strip * job.strip + done * job.size
            here = at_sequence(tile, origin, strip)
            stretch = Stretch(here, strip, row, start, stop, slot, number, end == tile.stop)
            if now == RESULT:
                write_out(tile, stretch)
            else:
                reduce_stretch(tile, stretch, now)
            slot += vectors(job, stop - start) * job.size
        done += vectors(job, end - begin)
        if not job.blocked:
            break
        begin, number = end, number + 1
    return done


@inline
def reduce(tile: Tile, now: int) -> None:
    job = tile.job
    if job.skips_chunks and job.has_threshold[tile.round_index]:
        _skipping_pass(tile, now)
    elif job.skips_chunks and now == MAXES and job.notes[tile.round_index]:
        note_maxima(tile)
    else:
        sweep(tile, now)
    collect(tile, now)


@inline
def find_maxes(tile: Tile) -> None:
    if tile.job.has_maxes[tile.round_index]:
        reduce(tile, MAXES)


# Only a row's largest elements matter to a selection, and to the rounds that use its cut. So one
# pass notes the maximum of each chunk, and later ones visit only the chunks that reach high enough.
# A tile is then one row.


@only_if("skips_chunks")
def note_maxima(tile: Tile) -> None:
    job, row, chunk = tile.job, whole_row(tile), CHUNK * tile.job.depth
    maxes, start = neutral(job, MAXES), row.start
    while start < row.stop:
        note = tile.notes + start // chunk * job.itemsize
        for lane in range(job.lanes):
            stop = smaller(start + chunk, row.stop)
            own, _ = walk(tile, cut(job, row, start, stop, 0), MAXES, neutral(job, MAXES))
            poke(tile.scratch + lane * job.size, own, 0, 1)
            maxes, start = larger(maxes, own), stop
        poke(note, ordered(job, reduce_each(tile.scratch, job.zeros, larger, 1)[0]))
    add_partial(tile, row, MAXES, maxes)


@inline
def next_run(tile: Tile, start: int, least: Vector) -> tuple[int, int]:
    """The first columns from `start` on whose chunks all reach a key. NaN was noted as infinite."""
    job, chunk = tile.job, CHUNK * tile.job.depth
    least = smaller(least, ordered(job, full_like(job.zero, math.inf)))
    while start < tile.stop:
        reach = lane_bits(peek(tile.notes + start // chunk * job.itemsize, least) >= least)
        if reach:
            beyond = reach + (reach & -reach)  # the carry runs through the lowest run of ones
            stop = smaller(start + trailing_zeros(beyond) * chunk, tile.stop)
            return smaller(start + trailing_zeros(reach) * chunk, stop), stop
        start += job.lanes * chunk
    return tile.stop, tile.stop


@only_if("skips_chunks")
def _skipping_pass(tile: Tile, now: int) -> None:
    """Visit the chunks that are above the round's threshold, or all if that is NaN."""
    job, row = tile.job, whole_row(tile)
    at = cursor_at(job, row, 0, job.everywhere)
    bar = threshold(tile.round_index, at, describe(at, known(tile, 0), 0, 0))
    least = where(bar == bar, ordered(job, bar) + 1, -job.most)
    total, stop = cast(neutral(job, now), float64), row.start
    while stop < row.stop:
        start, stop = next_run(tile, stop, least)
        part, _ = walk(tile, cut(job, row, start, stop, 0), now, neutral(job, now))
        total = combine(now, total, cast(part, float64))
    add_partial(tile, row, now, cast(total, job.zero))
