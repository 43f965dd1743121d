"""A tile's notes: each row's peak, then its sums, which the operation turns into its state.

They are handled a group at a time: a vector with a row in each lane. So a division or a logarithm
serves many rows at once, even where each row has whole vectors to itself.
"""

from typing import Any

from numba import float64

from .elementary import exp
from .hooks import describe, sharpened
from .operations import conclude, rebase
from .simd.compiler import inline
from .simd.frame import Cursor, Frame, cursor_across
from .simd.memory import peek, poke, reduce_each
from .simd.vectors import Vectors, cast, full_like, larger, permute, plus, where
from .tiles import Tile, rows_inside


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
    values = _with_partner(values, job.partners[0], combine)
    values = _with_partner(values, job.partners[1], combine)
    values = _with_partner(values, job.partners[2], combine)
    return permute(values, job.partners[3])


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
        poke(note + tile.pitch, conclude(at, describe(at), peek(note, job.zero), sums), tile.pitch)


@inline
def merge(tile: Tile, others: int, stride: int, count: int) -> None:
    """Merge the notes of `count` more pieces into the tile's. Always in order, and in float64."""
    job = tile.job
    for group in range(_groups(tile)):
        at, note = _across(tile, group), tile.notes + group * job.size
        row, peak, rest = describe(at), peek(note, job.zero), others + group * job.size
        for piece in range(count):
            peak = larger(peak, peek(rest + piece * stride, peak))
        total = full_like(cast(job.zeros, float64), 0)
        for piece in range(-1, count):
            source = note if piece < 0 else rest + piece * stride
            own = peek(source, peak)
            fall = where(own == peak, 0, own - peak)
            sums = peek(source + tile.pitch, job.zeros, tile.pitch)
            rebased = rebase(at, sums, 0 - fall, exp(sharpened(at, row, fall)))
            total = plus(total, cast(rebased, float64))
        poke(note, peak)
        poke(note + tile.pitch, cast(total, peak), tile.pitch)
