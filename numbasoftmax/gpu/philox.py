"""Dropout's generator and keep rule, for any kernel to call.

Philox4x32-10 is from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
"""

from .instructions import (
    arange,
    every,
    interleave,
    join,
    load,
    multiply_wide,
    repeat,
    scalar,
    spread,
    where,
    word,
)
from .settings import ALIGNED_INDEX, EDGES, HAS_SEED, RUN, SHARED_INDEX, WIDTH
from .tile import edge_addresses, row_address, vector_addresses
from .values import Span, Tile, Work

MULTIPLIER_A, MULTIPLIER_C = 0xD2511F53, 0xCD9E8D57
BUMP_LOW, BUMP_HIGH = 0x9E3779B9, 0xBB67AE85


State = tuple[Tile, Tile, Tile, Tile, Tile, Tile]  # four words of counter and two of key


def one_round(state: State) -> State:
    a, b, c, d, low, high = state
    a_high, a_low = multiply_wide(a, MULTIPLIER_A)
    c_high, c_low = multiply_wide(c, MULTIPLIER_C)
    return c_high ^ b ^ low, c_low, a_high ^ d ^ high, a_low, low + BUMP_LOW, high + BUMP_HIGH


def five_rounds(state: State) -> State:
    """Written out: the compiler leaves a loop over a whole tile rolled, at half as much again."""
    return one_round(one_round(one_round(one_round(one_round(state)))))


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


def is_kept(work: Work, span: Span) -> Tile:
    """Whether dropout keeps each element of a thread's tile."""
    seed = work.key
    if HAS_SEED:
        seed = scalar(load(work.seed, work.seed.address, True, 0))
    starts = vector_addresses(work, work.mask_index, span)
    if ALIGNED_INDEX:
        words = interleave(philox(every(spread(starts, WIDTH), 4) >> 2, work.offset, seed))
    elif SHARED_INDEX:
        words = repeat(
            word_at(
                arange(1) + row_address(work, work.mask_index, span.row.number), work.offset, seed
            ),
            RUN,
        )
    else:
        along = spread(starts * 0, WIDTH) * work.mask_index.row[-1]
        words = word_at(repeat(starts, WIDTH) + along, work.offset, seed)
    if EDGES:
        words = join(words, word_at(edge_addresses(work, work.mask_index, span), work.offset, seed))
    # A threshold of 2**32 is no word, and keeps nothing.
    return (words >= word(work.threshold)) & (work.threshold < 2**32)
