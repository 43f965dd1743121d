"""Philox4x32-10 on vectors, and dropout's rule for what is kept."""

from collections.abc import Callable
from typing import Any

from numba import boolean, int64, uint32, uint64

from .formats import load_one
from .simd.compiler import by_type, inline
from .simd.frame import Cursor, on_operand
from .simd.memory import Place, PlaceType, read
from .simd.vectors import (
    Mask,
    Vector,
    cast,
    first,
    full_like,
    lane_numbers,
    permute,
    shuffle,
    smaller,
    view,
    where,
)
from .spec import DENSE, UNIFORM

_interleave = shuffle(lambda n: [k // 2 + k % 2 * n for k in range(2 * n)])
_reverse_fours = shuffle(lambda n: [k ^ 3 for k in range(n)])
_first_quarter = shuffle(lambda n: range(n // 4))
_evens = shuffle(lambda n: range(0, n, 2))
_odds = shuffle(lambda n: range(1, n, 2))


@inline
def _pairs(like: Vector, u: int, v: int) -> Vector:
    return _interleave(full_like(like, u), full_like(like, v))


@inline
def _round(state: Vector, key: Vector, factors: Vector) -> Vector:
    products = view((state & 0xFFFFFFFF) * factors, uint32)
    return view(_reverse_fours(products, products), uint64) ^ (state >> 32) ^ (key & 0xFFFFFFFF)


@inline
def philox(counters: Vector, offset: int, seed: int) -> Vector:
    """The four words of each uint64 counter, in order.

    A counter's words are neighbours in the vector, so one multiplication makes both products of a
    round, and the result needs no transposition.
    """
    state = _interleave(counters, full_like(counters, offset))
    key = _pairs(counters, seed, uint64(seed) >> uint64(32))
    factors = _pairs(counters, 0xD2511F53, 0xCD9E8D57)
    bump = _pairs(counters, 0x9E3779B9, 0xBB67AE85)
    state = _five_rounds(state, key, bump, factors)
    return view(_five_rounds(state, key + bump * 5, bump, factors), uint32)


@inline
def _five_rounds(state: Vector, key: Vector, bump: Vector, factors: Vector) -> Vector:
    """Written out, so that the keys are worked out once, outside the kernel's loop."""
    state = _round(_round(state, key, factors), key + bump, factors)
    state = _round(_round(state, key + bump * 2, factors), key + bump * 3, factors)
    return _round(state, key + bump * 4, factors)


@inline
def _consecutive(index: Vector, offset: int, seed: int) -> Vector:
    counters = lane_numbers(_first_quarter(index, index)) + (first(index) >> uint64(2))
    words = philox(counters, offset, seed)
    skipped = int64(first(index)) & 3
    if skipped == 0:
        return words
    lane = lane_numbers(words)  # each group of four lanes takes words from two counters
    words = where((lane & 3) >= skipped, words, philox(counters + 1, offset, seed))
    return permute(words, (lane & ~3) | ((lane + skipped) & 3))


@inline
def _scattered(index: Vector, offset: int, seed: int) -> Vector:
    pairs = view(philox(index >> 2, offset, seed), uint64)
    pair = where((index & 2) == 0, _evens(pairs, pairs), _odds(pairs, pairs))
    return cast(pair >> ((index & 1) << 5), uint32)


@inline
def _shared(index: Vector, offset: int, seed: int) -> Vector:
    words = philox(_first_quarter(index, index) >> 2, offset, seed)
    return permute(words, cast(index & 3, uint32))


@by_type
def _words(index: PlaceType, *_: Any) -> Callable[..., Vector]:
    draw = {DENSE: _consecutive, UNIFORM: _shared}.get(index.access, _scattered)
    return lambda index, mask, offset, seed: draw(cast(read(index, mask), uint64), offset, seed)


@inline
def _reaches(index: Place, mask: Mask, offset: int, seed: int, threshold: int) -> Mask:
    words = _words(index, mask, offset, seed)
    return (words >= smaller(threshold, 0xFFFFFFFF)) & (threshold <= 0xFFFFFFFF)


_word_reaches = on_operand(_reaches, lambda lanes: lanes.of(boolean))


@inline
def is_kept(at: Cursor) -> Mask:
    """The lanes whose random word reaches the threshold."""
    job = at.job
    seed = uint64(load_one(at.seed)) if job.has_seed else job.seed
    return _word_reaches(at.index, at.inside, job.offset, seed, job.threshold)
