"""Scans. A round's pass puts the elements in the buffer, where they are scanned in place.

A scan's *state* is a pair of float64 vectors, so a long row of float32 does not drift. Where rows
are cut into pieces, the scan's round finds each piece's total, and its merge turns those into the
state at which each piece starts. A later stage scans its piece again from there.
"""

import math

from numba import float64

from ..compiling.compiler import inline
from ..compiling.frame import Frame, only_if
from ..compiling.memory import peek, poke
from ..compiling.vectors import (
    Vectors,
    absolute,
    cast,
    every,
    full_like,
    larger,
    where,
)
from ..elementary import exp_shifted, log1p, weighted
from ..spec import LINEAR, LOGSUMEXP, MAX, PROD, SUM, TERMS
from .passes import sweep
from .tiles import Tile, from_column, one_strip, vectors


@inline
def _identity(job: Frame, kind: int) -> Vectors:
    zero = cast(job.zero, float64)
    start = -math.inf if MAX <= kind <= LOGSUMEXP else 1.0 if kind == PROD else -0.0
    return full_like(zero, start), full_like(zero, 1 if kind == LINEAR else 0)


@inline
def _join(kind: int, earlier: Vectors, later: Vectors) -> Vectors:
    """The state after two runs of elements. Its first member is the value so far.

    In a linear scan the second is the factor by which the run scales what came before. In a
    logsumexp the first is the maximum, and the second the sum of all other exponentials under it.
    """
    (a, a_more), (b, b_more) = earlier, later
    if kind == SUM:
        return a + b, b_more
    if kind == PROD:
        return a * b, b_more
    if kind == LINEAR:
        return weighted(b_more, a) + b, weighted(b_more, a_more)
    greater = where(a != a, a, larger(b, a))
    if kind == MAX:
        return greater, b_more
    factor = exp_shifted(where(a == b, 0, -absolute(a - b)))  # equal infinities differ by 0
    return greater, where(a > b, a_more, b_more) + factor * (1 + where(a > b, b_more, a_more))


@inline
def _spread(job: Frame, kind: int, state: Vectors, distance: int, step: int) -> Vectors:
    """Join the state that lies `distance` columns before, where the vector has one."""
    if distance >= job.depth:
        return state
    moves = full_like(job.lane_column, -distance * step)
    has_one = (job.lane_column + moves >= 0) & (job.lane_column + moves < job.depth)
    if kind == LINEAR:  # an infinite factor would make NaN of the identity
        return where(has_one, _join(kind, from_column(job, state, moves), state), state)
    nothing = cast(_identity(job, kind), state[0])
    return _join(kind, where(has_one, from_column(job, state, moves), nothing), state)


@inline
def _scan_strip(tile: Tile, slot: int, count: int, carry: Vectors) -> Vectors:
    """Scan `count` vectors from a state on, and return the state after them."""
    job, now = tile.job, tile.round_index
    kind, step = job.scan_kind[now], -1 if job.scan_reverse[now] else 1
    entry, leaving = (0, job.depth - 1) if step > 0 else (job.depth - 1, 0)  # of a vector's columns
    slot += job.scan_plane[now] * job.plane + (0 if step > 0 else (count - 1) * job.size)
    for place in range(slot, slot + step * count * job.size, step * job.size):
        more = peek(place + job.plane, job.zero) if kind == LINEAR else job.zero
        state = cast((peek(place, job.zero), more), carry[0])
        if kind == MAX and every(state[0] < carry[0]):  # as in most of a long row
            poke(place, cast(carry[0], job.zero))
            continue
        state = _spread(job, kind, _spread(job, kind, state, 1, step), 2, step)
        state = _spread(job, kind, _spread(job, kind, state, 4, step), 8, step)
        result = state = _join(kind, carry, state)
        if job.scan_exclusive[now]:
            before = from_column(job, state, full_like(job.lane_column, -step))
            result = where(job.lane_column == entry, carry, before)
        value, rest = cast(result, job.zero)
        poke(place, value + log1p(rest) if kind == LOGSUMEXP else value)
        carry = from_column(job, state, leaving - job.lane_column)
    return carry


@inline
def _carry(tile: Tile, carries: int, strip: int) -> int:
    """Where a piece keeps the state of the present scan for one of its strips."""
    job = tile.job
    return carries + strip * job.carried + job.scan_plane[tile.round_index] * 4 * job.size


@only_if("scans")
def scan(tile: Tile, resumes: bool, summarises: bool) -> None:
    """A piece that `resumes` starts from the state that it keeps. One that `summarises` keeps its
    total there."""
    job, slot, count = tile.job, tile.buffer, sweep(tile, TERMS)
    kind = job.scan_kind[tile.round_index]
    for strip in range(tile.strips):
        if job.segmented:
            sequence = one_strip(tile, strip)
            count = vectors(job, sequence.stop - sequence.start)
        state, kept = _identity(job, kind), _carry(tile, tile.carries, strip)
        state = peek(kept, state) if resumes else state
        if kind == MAX:  # which is exact in any type
            state = cast(_scan_strip(tile, slot, count, cast(state, job.zero)), float64)
        else:
            state = _scan_strip(tile, slot, count, state)
        if summarises:
            poke(kept, state)
        slot += count * job.size if job.segmented else job.strip


@only_if("scans")
def merge_scan(tile: Tile, own: int, others: int, stride: int, count: int, now: int) -> None:
    """Replace the totals of a row's first piece and `count` more by the states before them."""
    job = tile.job
    for strip in range(tile.strips if job.scan_kind[now] and now == tile.round_index else 0):
        state = _identity(job, job.scan_kind[now])
        for number in range(count + 1):
            piece = count - number if job.scan_reverse[now] else number
            kept = _carry(tile, others + (piece - 1) * stride if piece else own, strip)
            total = peek(kept, state)
            poke(kept, state)
            state = _join(job.scan_kind[now], state, total)
