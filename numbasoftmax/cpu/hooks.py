"""Masks, bias and temperature: what happens to an element before an operation sees it."""

import math
from typing import NamedTuple

from numba import float64, int64

from .compiling.compiler import inline
from .compiling.frame import Cursor, restrict
from .compiling.vectors import Mask, Vector, cast, first, fma, full_like, larger, smaller, where
from .elementary import exp, greatest
from .formats import load


class Row(NamedTuple):
    """What each lane needs to know of its row."""

    limit: Vector  # the columns from here on are masked
    label: Vector
    heat: Vector  # with a bias, the logits are (x * damping + bias * heat) / heat
    damping: Vector
    sharpen: Vector  # 1 / temperature may overflow, so it is the product of two factors
    sharpen_more: Vector
    frozen: Mask  # the temperature is 0
    words: int  # the address of the random word for column 0, where they are drawn ahead


@inline
def describe(at: Cursor, words: int) -> Row:
    job = at.job
    label = load(at.labels, at.inside) if job.labelled else cast(job.lane_row, int64)
    limit = full_like(label, job.width)
    if job.has_lengths:
        limit = load(at.lengths, at.inside)
    if job.has_causal:
        limit = smaller(limit, load(at.causal, at.inside))
    if job.labelled:
        limit = where(label == job.ignore_index, 0, limit)
    one = full_like(job.zero, 1)
    if not job.scaled:
        return Row(limit, label, one, one, one, one, one == 0, words)

    temperature = full_like(cast(one, float64), job.temperature)
    if job.has_temperature:
        temperature = load(at.temperature, at.inside)
    temperature = temperature + 0  # -0.0 is 0
    inverse = 1 / larger(temperature, 1)
    if job.has_bias:
        temperature = smaller(temperature, 1)
    sharpen = smaller(larger(1 / temperature, 2.0**-120), 2.0**120)
    more = larger(1 / (temperature * sharpen), 2.0**-120)
    heat, damping, factor, other = cast((temperature, inverse, sharpen, more), one)
    return Row(limit, label, heat, damping, factor, other, temperature == 0, words)


@inline
def _columns(at: Cursor) -> Vector:
    return cast(at.job.lane_column, int64) + at.column


@inline
def _lane(at: Cursor, column: Vector) -> int:
    """Along a row a column is one number, which saves comparing 64 bits in every lane."""
    return larger(smaller(first(column) - at.column, at.job.lanes), -1)


@inline
def is_before(at: Cursor, column: Vector) -> Mask:
    return at.job.lane_column < _lane(at, column) if at.job.along else _columns(at) < column


@inline
def is_at(at: Cursor, column: Vector) -> Mask:
    return at.job.lane_column == _lane(at, column) if at.job.along else _columns(at) == column


@inline
def unmasked(at: Cursor) -> Cursor:
    """The cursor without the lanes that `mask`, or a bias of -inf, leaves out."""
    if at.job.has_mask:
        at = restrict(at, load(at.mask, at.live))
    if at.job.has_bias:
        at = restrict(at, load(at.bias, at.live) != -math.inf)
    return at


@inline
def logits(at: Cursor, row: Row) -> Vector:
    """The logits before `sharpened`, and -inf in the lanes that take no part."""
    x = load(at.x, at.live)
    if at.job.has_bias:
        x = fma(x, row.damping, load(at.bias, at.live) * row.heat)
    return where(at.live, x, -math.inf)


@inline
def sharpened(at: Cursor, row: Row, difference: Vector) -> Vector:
    """A difference of logits over the temperature. 0 stays 0, even at temperature 0."""
    if not at.job.scaled:
        return difference
    return where(difference == 0, 0, difference * row.sharpen * row.sharpen_more)


@inline
def tempered_exp(at: Cursor, row: Row, difference: Vector) -> Vector:
    """`exp(sharpened(...))`, for which the greatest finite factor is as good as infinity."""
    if not at.job.scaled:
        return exp(difference)
    return exp(difference * row.sharpen * smaller(row.sharpen_more, greatest(difference)))


@inline
def input_gradient(at: Cursor, row: Row, gradient: Vector) -> Vector:
    """A gradient in the logits as a gradient in `x`."""
    if not at.job.scaled:
        return gradient
    if at.job.has_bias:
        gradient = gradient * row.damping
    return where(row.frozen, 0, sharpened(at, row, gradient))
