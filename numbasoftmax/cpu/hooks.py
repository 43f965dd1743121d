"""What an operation sees of a row: its masks, its temperature and its statistics."""

import math
from typing import NamedTuple

from numba import float64, int64

from .compiling.compiler import inline
from .compiling.frame import Cursor, restrict
from .compiling.memory import peek, peek_lane, poke
from .compiling.vectors import Mask, Vector, cast, first, full_like, larger, smaller, where
from .elementary import exp_shifted, greatest
from .formats import load


class Known(NamedTuple):
    """Where the statistics of some rows lie."""

    reductions: int  # the address of the present round's maxima, and then its sums
    state: int  # and of what the rounds so far have remembered
    pitch: int  # the bytes from one of those fields to the next
    round_index: int  # the present round
    scratch: int  # the address of this thread's memory


class Row(NamedTuple):
    """What each lane needs to know of its row."""

    limit: Vector  # the columns from here on are masked
    sharpen: Vector  # 1 / temperature may overflow, so it is the product of two factors
    sharpen_more: Vector
    frozen: Mask  # the temperature is 0
    words: int  # the address of the random word for column 0, where they are drawn ahead
    start: int  # the column where a sequence does
    known: Known
    slot: int  # the address of the present vector in the buffer


@inline
def describe(at: Cursor, known: Known, words: int, start: int) -> Row:
    """The `Row` at a cursor: its length, its temperature and where its statistics lie."""
    job, one = at.job, full_like(at.job.zero, 1)
    limit = full_like(cast(job.lane_row, int64), job.width)
    if job.has_lengths:
        limit = load(at.lengths, at.inside)
    if job.has_causal:
        limit = smaller(limit, load(at.causal, at.inside))
    if not job.scaled:
        return Row(limit, one, one, one == 0, words, start, known, 0)

    temperature = full_like(cast(one, float64), job.temperature)
    if job.has_temperature:
        temperature = load(at.temperature, at.inside)
    temperature = temperature + 0  # -0.0 is 0
    sharpen = smaller(larger(1 / temperature, 2.0**-120), 2.0**120)
    factor, other = cast((sharpen, larger(1 / (temperature * sharpen), 2.0**-120)), one)
    return Row(limit, factor, other, temperature == 0, words, start, known, 0)


# Statistics


@inline
def _field(at: Cursor, address: int) -> Vector:
    job = at.job
    return peek_lane(address, job.zero) if job.along and not at.across else peek(address, job.zero)


@inline
def max_of(at: Cursor, row: Row, number: int) -> Vector:
    """One of the present round's maxima."""
    return _field(at, row.known.reductions + number * row.known.pitch)


@inline
def sum_of(at: Cursor, row: Row, number: int) -> Vector:
    """One of the present round's sums."""
    return max_of(at, row, at.job.maxes + number)


@inline
def recall(at: Cursor, row: Row, number: int) -> Vector:
    """A value that `remember` stored under this number."""
    return _field(at, row.known.state + number * row.known.pitch)


@inline
def remember(row: Row, number: int, value: Vector) -> None:
    """Store a value for later rounds and for the epilogue."""
    poke(row.known.state + number * row.known.pitch, value)


# Masks


@inline
def _columns(at: Cursor) -> Vector:
    return cast(at.job.lane_column, int64) + at.column


@inline
def columns(at: Cursor, row: Row) -> Vector:
    """Each lane's column, as a float."""
    return cast(at.job.lane_column, at.job.zero) + (at.column - row.start)


@inline
def _lane(at: Cursor, column: Vector) -> int:
    """Along a row a column is one number, which saves comparing 64 bits in every lane."""
    return larger(smaller(first(column) - at.column, at.job.lanes), -1)


@inline
def is_before(at: Cursor, column: Vector) -> Mask:
    """Whether each lane lies before a column."""
    return at.job.lane_column < _lane(at, column) if at.job.along else _columns(at) < column


@inline
def is_column(at: Cursor, row: Row, index: Vector) -> Mask:
    """Whether each lane holds the element at an index of its row."""
    column = index + row.start
    return at.job.lane_column == _lane(at, column) if at.job.along else _columns(at) == column


@inline
def is_inside(at: Cursor, index: Vector) -> Mask:
    """Whether an index lies within the row."""
    return (index >= 0) & (index < at.job.width)


@inline
def position(at: Cursor, index: int) -> Vector:
    """A constant index, in every lane."""
    return full_like(cast(at.job.lane_row, int64), index)


@inline
def unmasked(at: Cursor) -> Cursor:
    """The cursor without the lanes that `mask`, or a bias of -inf, leaves out."""
    if at.job.has_mask:
        at = restrict(at, load(at.mask, at.live))
    if at.job.has_bias:
        at = restrict(at, load(at.bias, at.live) != -math.inf)
    return at


# Temperature


@inline
def load_logits(at: Cursor, row: Row) -> Vector:
    """`x / temperature + bias`, and -inf in the lanes that take no part."""
    logits = tempered(at, row, load(at.x, at.live)) + load(at.bias, at.live)
    return where(at.live, logits, -math.inf)


@inline
def tempered(at: Cursor, row: Row, values: Vector) -> Vector:
    """`values / temperature`. 0 stays 0, even at temperature 0."""
    if not at.job.scaled:
        return values
    return where(values == 0, 0, values * row.sharpen * row.sharpen_more)


@inline
def exp_tempered(at: Cursor, row: Row, shifted: Vector) -> Vector:
    """`exp(tempered(...))`, for which the greatest finite factor is as good as infinity."""
    if not at.job.scaled:
        return exp_shifted(shifted)
    return exp_shifted(shifted * row.sharpen * smaller(row.sharpen_more, greatest(shifted)))


@inline
def chain_rule(at: Cursor, row: Row, gradient: Vector) -> Vector:
    """From the gradient of the logits to that of `x`."""
    return where(row.frozen, 0, tempered(at, row, gradient)) if at.job.scaled else gradient
