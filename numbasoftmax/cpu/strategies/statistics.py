"""A tile's statistics: each row's maxima and sums, and what the operation remembers of them.

They are handled a group at a time: a vector with a row in each lane. So a division or a logarithm
serves many rows at once, even where each row has whole vectors to itself.
"""

from numba import float64

from ..compiling.compiler import inline
from ..compiling.frame import (
    Cursor,
    Frame,
    cursor_across,
    first_iterate,
    next_iterate,
    rescale,
    row_epilogue,
)
from ..compiling.memory import peek, poke, reduce_each
from ..compiling.vectors import (
    Vectors,
    across,
    cast,
    every,
    full_like,
    larger,
    plus,
    where,
)
from ..hooks import Row, describe, exp_tempered
from ..spec import MAXES
from .tiles import Stretch, Tile, at_sequence, from_column, known, rows_inside, within
from .walk import combine

_CARRY_EVERY = 16


@inline
def _groups(tile: Tile) -> int:
    return (tile.strips + tile.job.lanes - 1) // tile.job.lanes if tile.job.along else tile.strips


@inline
def _across(tile: Tile, group: int) -> tuple[Cursor, Row]:
    job = tile.job
    strip = group * job.lanes if job.along else group
    row = tile.row if job.segmented else tile.row + strip * job.span
    inside = job.lane_column < tile.strips - strip if job.along else rows_inside(job, row)
    at = cursor_across(job, at_sequence(tile, tile.origin, strip), row, 0, inside, inside)
    return at, describe(at, known(tile, group * job.size), 0, 0)


@inline
def _with_partner(job: Frame, now: int, values: Vectors, distance: int) -> Vectors:
    partners = from_column(job, values, full_like(job.lane_column, distance))
    return where(within(job, job.depth - distance), combine(now, values, partners), values)


@inline
def _fold(job: Frame, now: int, values: Vectors) -> Vectors:
    """Reduce the lanes of each row in three halvings, then give the result back to them all."""
    values = _with_partner(job, now, _with_partner(job, now, values, 4), 2)
    return from_column(job, _with_partner(job, now, values, 1), 0 - job.lane_column)


@inline
def add_partial(tile: Tile, stretch: Stretch, now: int, result: Vectors) -> None:
    """Join the result of a stretch to its strip's. Many would drift, so float64 takes them over."""
    job, size, number = tile.job, tile.job.size, stretch.number
    count = job.maxes if now == MAXES else job.sums
    place = stretch.strip * size * count
    if number % _CARRY_EVERY:
        result = combine(now, peek(tile.scratch + place, result, size), result)
    if number % _CARRY_EVERY == _CARRY_EVERY - 1 or (number >= _CARRY_EVERY and stretch.last):
        carry, total = tile.scratch + job.carries_at + 2 * place, cast(result, float64)
        if number >= _CARRY_EVERY:
            total = combine(now, peek(carry, total, 2 * size), total)
        poke(carry, total, 2 * size, count)
        result = cast(total, job.zero)
    poke(tile.scratch + place, result, size, count)


@inline
def collect(tile: Tile, now: int) -> None:
    """Reduce the partial results of a pass into the maxima or the sums of the statistics."""
    job = tile.job
    field, count = (0, job.maxes) if now == MAXES else (job.maxes, job.sums)
    for group in range(_groups(tile)):
        start = tile.scratch + group * job.size * count * (job.lanes if job.along else 1)
        values = peek(start, job.zeros, job.size)
        if job.along and (job.alone or job.overlapped):  # a tile is one row
            values = across(values, larger) if now == MAXES else across(values, plus)
        elif job.along and now == MAXES:
            values = reduce_each(start, values, larger, count)
        elif job.along:
            values = reduce_each(start, values, plus, count)
        elif job.folded:
            values = _fold(job, now, values)
        poke(tile.statistics + field * tile.pitch + group * job.size, values, tile.pitch, count)


@inline
def finish(tile: Tile) -> None:
    for group in range(_groups(tile)):
        row_epilogue(tile.round_index, *_across(tile, group))


@inline
def start_iterating(tile: Tile) -> None:
    for group in range(_groups(tile)):
        first_iterate(tile.round_index, *_across(tile, group))


@inline
def iterate_again(tile: Tile) -> bool:
    """Whether any row of the tile needs another turn."""
    done = True
    for group in range(_groups(tile)):
        at, row = _across(tile, group)
        done &= every(~(next_iterate(tile.round_index, at, row) & at.inside))
    return not done


@inline
def merge_sums(tile: Tile, own: int, others: int, stride: int, count: int) -> None:
    """Merge the statistics of a row's first piece and `count` more: in order, and in float64."""
    job, pitch = tile.job, tile.pitch
    for group in range(_groups(tile)):
        (at, row), skip = _across(tile, group), group * job.size
        maxes = peek(own + skip, job.zeros, pitch)
        for piece in range(count):
            maxes = larger(maxes, peek(others + skip + piece * stride, maxes, pitch))
        total = full_like(cast(job.zeros, float64), 0)
        for piece in range(-1, count):
            source = skip + (own if piece < 0 else others + piece * stride)
            sums = peek(source + job.maxes * pitch, job.zeros, pitch)
            if job.has_maxes[tile.round_index]:
                sums = rescale(tile.round_index, at, row, peek(source, maxes, pitch), sums, maxes)
            total = plus(total, cast(sums, float64))
        poke(tile.statistics + skip, maxes, pitch, job.maxes)
        poke(tile.statistics + skip + job.maxes * pitch, cast(total, job.zero), pitch, job.sums)


@inline
def share_out(tile: Tile, merged: int) -> None:
    """Give a parked piece the state of its rows, scaled for exponentials under its own maxima."""
    job = tile.job
    for group in range(_groups(tile)):
        (at, row), skip = _across(tile, group), group * job.size
        fall = peek(tile.statistics + skip, job.zero) - peek(merged + skip, job.zero)
        state = merged + skip + tile.state - tile.statistics
        poke(tile.state + skip, peek(state, job.zero) * exp_tempered(at, row, fall))
