"""The random words of dropout and sampling, for any kernel to call.

Philox4x32-10 is from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
"""

import math

from ..job import WORD_STEP
from .instructions import (
    arange,
    as_float,
    every,
    fma,
    fold_max,
    fold_sum,
    interleave,
    join,
    log1p,
    multiply_wide,
    quick_log2,
    repeat,
    scalar,
    spread,
    where,
    word,
)
from .settings import (
    ALIGNED_INDEX,
    EDGES,
    EPSILON,
    FLOAT,
    HAS_COUNTER,
    HAS_SEED,
    RUN,
    SHARED_INDEX,
    WIDTH,
)
from .temperature import LOG2E, is_frozen
from .tile import edge_addresses, row_address, row_value, vector_addresses
from .values import Params, Slice, Tile

MULTIPLIER_A, MULTIPLIER_C = 0xD2511F53, 0xCD9E8D57
BUMP_LOW, BUMP_HIGH = 0x9E3779B9, 0xBB67AE85
SERIES_BELOW = 1 / 32  # where the hardware's logarithm of 1 - u has too few digits


Words = tuple[Tile, Tile, Tile, Tile, Tile, Tile]  # four words of counter and two of key


def one_round(words: Words) -> Words:
    """One of Philox's ten rounds."""
    a, b, c, d, low, high = words
    a_high, a_low = multiply_wide(a, MULTIPLIER_A)
    c_high, c_low = multiply_wide(c, MULTIPLIER_C)
    return c_high ^ b ^ low, c_low, a_high ^ d ^ high, a_low, low + BUMP_LOW, high + BUMP_HIGH


def five_rounds(words: Words) -> Words:
    """Written out: the compiler leaves a loop over a whole tile rolled, at half as much again."""
    return one_round(one_round(one_round(one_round(one_round(words)))))


def philox(counters: Tile, offset: int, seed: int) -> tuple[Tile, Tile, Tile, Tile]:
    """Four random words for each 64-bit counter."""
    a, b = word(counters), word(counters >> 32)
    c, d = (a & 0) | word(offset), (a & 0) | word(offset >> 32)
    return five_rounds(five_rounds((a, b, c, d, word(seed), word(seed >> 32))))[:4]


def word_at(indices: Tile, offset: int, seed: int) -> Tile:
    """The random word of each mask index, at four times the cost of aligned indices."""
    a, b, c, d = philox(indices >> 2, offset, seed)
    odd = (indices & 1) == 1
    return where((indices & 2) == 2, where(odd, d, c), where(odd, b, a))


def random_words(params: Params, slice: Slice) -> Tile:
    """One for each element of a thread's tile."""
    seed, offset, number = params.key, params.offset, slice.row.number
    if HAS_SEED:
        seed = scalar(row_value(params, params.seed, number))
    if HAS_COUNTER:
        offset = scalar(row_value(params, params.counter, number))
    starts = vector_addresses(params, params.mask_index, slice)
    if ALIGNED_INDEX:
        words = interleave(philox(every(spread(starts, WIDTH), 4) >> 2, offset, seed))
    elif SHARED_INDEX:
        index = arange(1) + row_address(params, params.mask_index, number)
        words = repeat(word_at(index, offset, seed), RUN)
    else:
        along = spread(starts * 0, WIDTH) * params.mask_index.row[-1]
        words = word_at(repeat(starts, WIDTH) + along, offset, seed)
    if EDGES:
        ends = word(slice.edges)
        if scalar(fold_sum(slice.edges_inside)):  # few warps hold any, and each costs as four do
            ends = word_at(edge_addresses(params, params.mask_index, slice), offset, seed)
        return join(words, ends)
    return words


def is_kept(params: Params, slice: Slice) -> Tile:
    """Whether dropout keeps each element. A threshold of 2**32 is no word, and keeps nothing."""
    return (random_words(params, slice) >= word(params.threshold)) & (params.threshold < 2**32)


def perturbed(params: Params, slice: Slice, logits: Tile) -> Tile:
    """With Gumbel noise, but at temperature 0. A thread with no token left draws none.

    Logarithms to base 2 are the hardware's, and move all the noise by one constant.
    """
    if scalar(fold_max(logits) > -math.inf) and not is_frozen(slice.row):
        u = fma(as_float(random_words(params, slice), FLOAT), WORD_STEP, WORD_STEP / 2)
        series = fma(fma(fma(u, LOG2E / 4, LOG2E / 3), u, LOG2E / 2), u, LOG2E)
        wait = where(u < SERIES_BELOW, u * series, -quick_log2(1 - u))
        if EPSILON < 2.0**-23:  # float64
            wait = log1p(-u) * -LOG2E
        logits = fma(quick_log2(wait), -1 / LOG2E, logits)
    return logits
