"""A tile's notes: each row's peak, then its sums, which the operation turns into its state.

They are handled a group at a time: a vector with a row in each lane. So a division or a logarithm
serves many rows at once, even where each row has whole vectors to itself.
"""

from typing import Any

from numba import float64

from ..compiling.compiler import inline
from ..compiling.frame import Cursor, Frame, cursor_across
from ..compiling.memory import peek, poke, reduce_each
from ..compiling.vectors import Vector, Vectors, cast, full_like, larger, permute, plus, where
from ..hooks import Row, describe, tempered_exp
from ..operations import conclude, rebase
from ..spec import CARRIES
from .tiles import Stretch, Tile, rows_inside

_CARRY_EVERY = 16


@inline
def _groups(tile: Tile) -> int:
    return (tile.strips + tile.job.lanes - 1) // tile.job.lanes if tile.job.along else tile.strips


@inline
def _across(tile: Tile, group: int) -> Cursor:
    job = tile.job
    if job.along:
        row, inside = group * job.lanes, job.lane_column < tile.strips - group * job.lanes
    else:
        row = group * job.span
        inside = rows_inside(job, tile.row + row)
    return cursor_across(job, tile.origin, tile.row + row, 0, inside, inside)


@inline
def _with_partner(values: Vectors, partner: Any, combine: Any) -> Vectors:
    return where(partner >= 0, combine(values, permute(values, partner)), values)


@inline
def fold(job: Frame, values: Vectors, combine: Any) -> Vectors:
    """Reduce the lanes of each row in three halvings, then give the result back to them all."""
    values = _with_partner(values, job.lane_4_on, combine)
    values = _with_partner(values, job.lane_2_on, combine)
    values = _with_partner(values, job.lane_1_on, combine)
    return permute(values, larger(job.lane_first, 0))


@inline
def add_partial(tile: Tile, stretch: Stretch, result: Vectors, combine: Any) -> None:
    """Join the result of a stretch to its strip's. Many would drift, so float64 takes them over."""
    size, number = tile.job.size, stretch.number
    place = stretch.strip * size * len(result)
    if number % _CARRY_EVERY:
        result = combine(peek(tile.scratch + place, result, size), result)
    if number % _CARRY_EVERY == _CARRY_EVERY - 1 or (number >= _CARRY_EVERY and stretch.last):
        carry, total = tile.scratch + CARRIES + 2 * place, cast(result, float64)
        if number >= _CARRY_EVERY:
            total = combine(peek(carry, total, 2 * size), total)
        poke(carry, total, 2 * size)
        result = cast(total, tile.job.zero)
    poke(tile.scratch + place, result, size)


@inline
def collect(tile: Tile, like: Vectors, combine: Any, field: int) -> None:
    """Reduce the partial results of a sweep into the notes."""
    job = tile.job
    size = job.size * len(like)
    for group in range(_groups(tile)):
        if job.along:
            values = reduce_each(tile.scratch + group * job.lanes * size, like, combine)
        else:
            values = peek(tile.scratch + group * size, like, job.size)
        if job.folded:
            values = fold(job, values, combine)
        poke(tile.notes + field * tile.pitch + group * job.size, values, tile.pitch)


@inline
def finish(tile: Tile) -> None:
    job = tile.job
    for group in range(_groups(tile)):
        at, note = _across(tile, group), tile.notes + group * job.size
        sums = peek(note + tile.pitch, job.zeros, tile.pitch)
        poke(
            note + tile.pitch, conclude(at, describe(at, 0), peek(note, job.zero), sums), tile.pitch
        )


@inline
def _rise(at: Cursor, row: Row, own: Vector, peak: Vector) -> tuple[Vector, Vector]:
    """How far a row's peak is above a piece's, and the factor for the piece's exponentials."""
    fall = where(own == peak, 0, own - peak)
    return 0 - fall, tempered_exp(at, row, fall)


@inline
def merge(tile: Tile, own: int, others: int, stride: int, count: int) -> None:
    """Merge the notes of a row's first piece and `count` more. Always in order, and in float64."""
    job = tile.job
    for group in range(_groups(tile)):
        at, skip = _across(tile, group), group * job.size
        row, peak = describe(at, 0), peek(own + skip, job.zero)
        for piece in range(count):
            peak = larger(peak, peek(others + skip + piece * stride, peak))
        total = full_like(cast(job.zeros, float64), 0)
        for piece in range(-1, count):
            source = skip + (own if piece < 0 else others + piece * stride)
            rise, factor = _rise(at, row, peek(source, peak), peak)
            sums = peek(source + tile.pitch, job.zeros, tile.pitch)
            total = plus(total, cast(rebase(at, sums, rise, factor), float64))
        poke(tile.notes + skip, peak)
        poke(tile.notes + skip + tile.pitch, cast(total, peak), tile.pitch)


@inline
def share_out(tile: Tile, merged: int) -> None:
    """Give a parked piece the state of its rows, scaled for exponentials under its own peaks."""
    job = tile.job
    for group in range(_groups(tile)):
        note, whole = tile.notes + group * job.size, merged + group * job.size
        at = _across(tile, group)
        _, factor = _rise(at, describe(at, 0), peek(note, job.zero), peek(whole, job.zero))
        poke(note + tile.pitch, peek(whole + tile.pitch, job.zero) * factor)
