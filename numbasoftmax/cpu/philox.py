"""Philox4x32-10 on vectors, and what dropout and sampling make of its words."""

import math

from numba import float32, int32, int64, uint32, uint64

from ..job import WORD_STEP
from .compiling.compiler import inline
from .compiling.frame import Cursor, only_if
from .compiling.memory import peek, poke
from .compiling.vectors import (
    Mask,
    Vector,
    Vectors,
    cast,
    every,
    fma,
    full_like,
    lane_numbers,
    larger,
    shuffle,
    smaller,
    view,
    where,
)
from .elementary import logarithm
from .formats import address_of, load, load_one
from .hooks import Row
from .spec import LINE

_LOW, _LN2 = 0xFFFFFFFF, math.log(2)
_BEST = 8 * LINE  # past the words that are drawn on demand
_interleave = shuffle(lambda n: [k // 2 + k % 2 * n for k in range(2 * n)])
_low_halves = shuffle(lambda n: [k - k % 2 + k % 2 * n for k in range(n)])


@inline
def _round(words: Vectors, seed: int, number: int) -> Vectors:
    a, b, c, d = words
    left, right = (a & _LOW) * 0xD2511F53, (c & _LOW) * 0xCD9E8D57
    key, other_key = seed + number * 0x9E3779B9, (seed >> 32) + number * 0xBB67AE85
    return (right >> 32) ^ (b ^ key), right, (left >> 32) ^ (d ^ other_key), left


@inline
def _five_rounds(words: Vectors, seed: int, done: int) -> Vectors:
    """Written out, so that the keys are worked out once, outside the kernel's loop."""
    words = _round(_round(_round(words, seed, done), seed, done + 1), seed, done + 2)
    return _round(_round(words, seed, done + 3), seed, done + 4)


@inline
def _philox(at: Cursor, counters: Vector) -> Vectors:
    """The four words of each counter. Each is the low half of a 64-bit lane, as products need."""
    job = at.job
    seed = load_one(at.seed) if job.has_seed else int64(job.seed)
    offset = full_like(counters, load_one(at.counter) if job.has_counter else int64(job.offset))
    words = counters, counters >> 32, offset, offset >> 32
    return _five_rounds(_five_rounds(words, seed, 0), seed, 5)


@inline
def _join(low: Vector, high: Vector) -> Vector:
    return view(_low_halves(view(low, uint32), view(high, uint32)), uint64)


@inline
def first_word(at: Cursor, memory: int) -> int:
    """Where `draw` from this cursor would put the word of column 0."""
    return memory + 4 * ((address_of(at.index) & 3) - at.column)


@only_if("draws")
def draw(at: Cursor, count: int, memory: int) -> None:
    """Store the words of the next `count` elements. So no word is wasted, wherever a row starts."""
    index, lanes = address_of(at.index), at.job.lanes
    numbers = lane_numbers(cast(at.job.lane_row, uint64))
    for counter in range(index >> 2, (index + count + 3) >> 2, lanes):
        a, b, c, d = _philox(at, numbers + counter)
        poke(memory, _interleave(_join(a, b), _join(c, d)))
        memory += 16 * lanes


@inline
def _word(at: Cursor, words: int) -> Vector:
    if at.job.draws:
        return peek(words + 4 * at.column, cast(at.job.lane_row, uint32))
    index = load(at.index, at.inside)
    a, b, c, d = _philox(at, cast(index, uint64) >> 2)
    even = (index & 1) == 0
    return cast(where((index & 2) == 0, where(even, a, b), where(even, c, d)), uint32)


@only_if("draws")
def forget(at: Cursor, memory: int) -> None:
    """Before the first `perturbed` in a stretch."""
    poke(memory, int64(-1 << 32))
    poke(memory + _BEST, full_like(at.job.zero, -math.inf))


@inline
def _word_on_demand(at: Cursor, memory: int) -> Vector:
    """Where most are never needed. `memory` has an index, and a line later the words from it on."""
    if not at.job.draws:
        return _word(at, memory)
    index = address_of(at.index)
    skipped = index - peek(memory, index)
    if skipped < 0 or skipped > 3 * at.job.lanes:
        skipped = index & 3
        draw(at, 1, memory + LINE)
        poke(memory, index - skipped)
    return peek(memory + LINE + 4 * skipped, cast(at.job.lane_row, uint32))


@inline
def is_kept(at: Cursor, words: int) -> Mask:
    """The lanes whose random word reaches the threshold."""
    threshold = at.job.threshold
    return _word(at, words) & (_LOW if threshold <= _LOW else 0) >= smaller(threshold, _LOW)


@inline
def perturbed(at: Cursor, row: Row, logits: Vector) -> Vector:
    """With Gumbel noise, but at temperature 0. Only their maximum is wanted, so a vector that
    cannot beat its lanes' best so far gives -inf, and one with no token left takes no word."""
    if every((logits == -math.inf) | row.frozen):
        return logits
    u = fma(cast(_word_on_demand(at, row.words), logits), WORD_STEP, WORD_STEP / 2)
    # The noise is below -log(u), and a float's bits are a straight line just under its logarithm.
    most = fma(cast(view(cast(u, float32), int32), u), -_LN2 / 2**23, 127 * _LN2 + 0.01)
    best = peek(row.words + _BEST, u) if at.job.draws else full_like(u, -math.inf)
    if every(logits + most < best):
        return full_like(u, -math.inf)
    waiting = -logarithm(1 - u, -u)
    scores = logits - logarithm(waiting, waiting - 1)
    if at.job.draws:
        poke(row.words + _BEST, larger(best, scores))
    return scores
