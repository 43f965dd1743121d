"""The three passes over a tile: find the maxima, add up the terms, write the result.

Each is the same code, with the pass as the argument `now`. So Numba compiles that code once, and
LLVM makes a copy for each constant.
"""

from numba import float64

from ..compiling.compiler import inline
from ..compiling.frame import Frame, each_round, only_if
from ..compiling.memory import peek, poke, reduce_each
from ..compiling.vectors import cast, full_like, lane_bits, larger, smaller, trailing_zeros
from ..elementary import greatest
from ..formats import address_of, load, past_line, to_line
from ..hooks import describe
from ..operations import threshold
from ..spec import CHUNK, LINE, MAXES, RESULT, STREAMED, SUMMARISE, TERMS, WHOLE, WRITE
from .statistics import add_partial, collect, finish, iterate_again, start_iterating
from .tiles import (
    Stretch,
    Tile,
    at_sequence,
    cursor_at,
    cut,
    in_round,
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


@inline
def write_out(tile: Tile, stretch: Stretch) -> None:
    """Only whole lines of memory can go past the caches."""
    job = tile.job
    if not job.streams:
        _write(tile, stretch, RESULT)
        return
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
def _sweep(tile: Tile, now: int) -> None:
    """Take a pass over each stretch. They lie in the buffer in the order of their visits."""
    job = tile.job
    by_block = now == TERMS or (now == RESULT and job.draws)  # for the sums, or dropout's words
    in_one_go = not job.blocked or (job.along and tile.strips == 1 and not by_block)
    block = tile.stop if in_one_go else tile.block
    slot, begin, number = tile.buffer, tile.start, 0
    while begin < tile.stop or (job.per_sequence and number == 0):  # an empty one has results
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
            here = at_sequence(tile, origin, strip)
            stretch = Stretch(here, strip, row, start, stop, slot, number, end == tile.stop)
            if now == RESULT:
                write_out(tile, stretch)
            else:
                reduce_stretch(tile, stretch, now)
            slot += vectors(job, stop - start) * job.size
        if not job.blocked:
            break
        begin, number = end, number + 1


@inline
def _reduce(tile: Tile, now: int) -> None:
    job = tile.job
    if job.skips_chunks and job.with_threshold >> tile.round_index & 1:
        skipping_pass(tile, now)
    elif job.skips_chunks and now == MAXES and tile.round_index == 0:
        note_maxima(tile)
    else:
        _sweep(tile, now)
    collect(tile, now)


@inline
def find_maxes(tile: Tile) -> None:
    if tile.job.with_maxes >> tile.round_index & 1:
        _reduce(tile, MAXES)


@inline
def _round(whole: Tile, stage: int, round_index: int) -> None:
    """To `WRITE` a piece of a sequence, its buffer is filled again."""
    job, tile = whole.job, in_round(whole, round_index)
    iterates, again = (
        job.iterates >> round_index & 1,
        stage == WHOLE or round_index == whole.round_index,
    )
    if iterates:  # such a row is never cut into pieces
        start_iterating(tile)
    while again:
        if stage != WRITE:
            find_maxes(tile)
            _reduce(tile, TERMS)
        elif job.keeps and job.segmented:
            _sweep(tile, TERMS)
        again = iterate_again(tile) if iterates else False
        if stage == WHOLE and not again:
            finish(tile)


@inline
def process(tile: Tile, stage: int) -> None:
    """Take a tile through a stage of its round, or through the `WHOLE` of every round."""
    each_round(_round, tile, stage)
    if tile.job.has_out and stage != SUMMARISE:
        _sweep(tile, RESULT)


# A filter keeps only a row's largest elements. So its first pass notes the maximum of each chunk in
# the buffer, and a later round visits only the chunks above its threshold. A tile is then one row.


@only_if("skips_chunks")
def note_maxima(tile: Tile) -> None:
    job, row, chunk = tile.job, whole_row(tile), CHUNK * tile.job.depth
    maxes, start, note = neutral(job, MAXES), 0, tile.buffer
    while start < row.stop:
        for lane in range(job.lanes):
            stop = smaller(start + chunk, row.stop)
            own, _ = walk(tile, cut(job, row, start, stop, 0), MAXES, neutral(job, MAXES))
            poke(tile.scratch + lane * job.size, own, 0, 1)
            maxes, start = larger(maxes, own), stop
        poke(note, reduce_each(tile.scratch, job.zeros, larger, 1), 0, 1)
        note += job.size
    add_partial(tile, row, MAXES, maxes)


@only_if("skips_chunks")
def skipping_pass(tile: Tile, now: int) -> None:
    """Visit each run of chunks above the threshold. One with a NaN was noted as infinite."""
    job, row, chunk = tile.job, whole_row(tile), CHUNK * tile.job.depth
    at = cursor_at(job, row, 0, job.everywhere)
    least = smaller(
        threshold(tile.round_index, at, describe(at, known(tile, 0), 0, 0)), greatest(job.zero)
    )
    total, begin, note = cast(neutral(job, now), float64), 0, tile.buffer
    while begin < row.stop:
        above = lane_bits(~(peek(note, least) <= least))
        while above:
            beyond = above + (above & -above)  # the carry runs through the lowest run of ones
            start = smaller(begin + trailing_zeros(above) * chunk, row.stop)
            stop = smaller(begin + trailing_zeros(beyond) * chunk, row.stop)
            part, _ = walk(tile, cut(job, row, start, stop, 0), now, neutral(job, now))
            total, above = combine(now, total, cast(part, float64)), above & beyond
        begin, note = begin + job.lanes * chunk, note + job.size
    add_partial(tile, row, now, cast(total, job.zero))
