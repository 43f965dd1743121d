"""What kernels pass around."""

from dataclasses import dataclass
from typing import Any, NamedTuple

# A block of registers, shaped (columns, rows), that computes and broadcasts like a NumPy array.
# A number beside a tile takes the tile's type, so float32 never widens by accident.
Tile = Any
Sums = tuple[Tile, ...]
State = tuple[Any, Sums]  # a maximum, or a tuple of several; and sums relative to them

# A kernel's one argument: a named tuple of the job's operands by name, `rows`, `columns`, `sizes`
# and `row_sizes` (of all axes but the first), and what else the strategy and the operation need.
Params = Any


@dataclass(frozen=True)
class Format:
    """How an operand lies in memory. It is part of the operand's type, so it costs no register."""

    dtype: str
    compute: str = "float32"  # what floats become in a register
    width: int = 1
    pack: int = 1
    access: str = "strided"  # or "aligned", or "shifted": contiguous, but off the 16-byte grid
    space: str = "global"  # or "streaming", to leave L2 first, or "generic", for shared memory too
    early: int = -1  # its place among the operands that a strategy fetches ahead
    sums: int = 0  # of a stored state
    ampere: bool = True  # has instructions for bfloat16
    maxes: int = 1  # of a stored state
    totals: int = 0  # how many of those are sums that lead
    per_row: bool = False
    by_words: bool = False  # a shifted vector is cut out of aligned words, not read by elements


class Operand(NamedTuple):
    """An array, as a kernel sees it. Strides count bytes."""

    address: int
    batch: tuple[int, ...]
    row: tuple[int, ...]
    format: Format


class Divisor(NamedTuple):
    """A size, and the multiplier and shift that divide by it: a GPU has no integer divider."""

    size: int
    multiplier: int
    shift: int


def divisor(size: int) -> Divisor:
    """Exact for dividends below 2**63 (Granlund and Montgomery). The multiplier is kept signed."""
    shift = (size - 1).bit_length()
    return Divisor(size, -(-(1 << (63 + shift)) // size) - 2**64, shift)


class ShortDivisor(NamedTuple):
    """For dividends below 2**31, in a fifth of the instructions."""

    size: int
    multiplier: int
    shift: int


def short_divisor(size: int) -> ShortDivisor:
    """Exact for dividends below 2**31."""
    shift = (size - 1).bit_length()
    return ShortDivisor(size, -(-(1 << (31 + shift)) // size), shift)


class Temperature(NamedTuple):
    """1 / temperature as `coarse * fine`: the two factors span what one float cannot."""

    coarse: Tile  # a power of two, so it adds no rounding
    fine: Tile
    exponent: Tile  # fine * log2(e), rounded once
    slope: Tile  # fine, but 0 at temperature 0, where the gradient is 0


class Row(NamedTuple):
    """The row that a thread works on."""

    number: int
    live: bool  # False for the spare threads past the last row
    length: int  # the columns that lengths and causal leave
    temperature: Any  # a Temperature, or 0 when no temperature applies


class LaterRow(NamedTuple):
    """A `Row` in a later round, which also knows the results of the rounds before."""

    number: int
    live: bool
    length: int
    temperature: Any
    states: tuple[State, ...]  # of the whole row, from each round so far


class EachEarlierRound(NamedTuple):
    """In a kernel, a function `f(params, state)` that runs `step` for each round before this one.

    Each `step(params, state)` has the settings of its own round, and gives the next one's state.
    """

    step: Any


class Unrolled(NamedTuple):
    """In a kernel, a function `f(params, state)` that runs `step` so many `times()`, with no loop.

    The compiler leaves a loop with a large body rolled up, and may then move its tiles to memory.
    """

    step: Any
    times: Any  # a function of the settings


class Slice(NamedTuple):
    """The columns of a row that one thread holds."""

    row: Row
    first: int  # the column of its first vector
    steps: Tile  # of each vector from there
    inside: Tile  # whether each vector is in the row
    edges: Tile  # the columns of its single elements
    edges_inside: Tile
    parked: int  # where its vectors wait in shared memory, or 0
    starts: bool  # False: all of it is one row, unlike a `Run`


class Fragments(NamedTuple):
    """As a `Slice`, of several rows that take turns in memory. Its one edge is of its own row."""

    row: Row
    first: int
    steps: Tile
    inside: Tile
    edges: Tile
    edges_inside: Tile
    parked: int
    head: int  # elements before the first whole vector


class Run(NamedTuple):
    """The consecutive elements of packed sequences that one thread holds."""

    row: Row  # the head
    loaded: tuple[Tile, Tile]  # of the first two inputs
    starts: Tile  # whether a sequence starts at each; False where none does in the whole block
