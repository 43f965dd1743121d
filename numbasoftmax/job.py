"""What the public functions hand to a device: the work, as sizes and strides.

A `Job` holds no addresses and no numbers, so a device plans it once and runs it many times. The
work is a batch of rows. Every operand has a stride on each axis of the batch and of the row, 0
where it is broadcast, so no layout needs a copy.

An operation's own operands go by its own names, and the engine knows them only by their roles.
The first output is `out`, and may be an input itself. The options have fixed names:

    mask              booleans, one an element
    bias              floats, one an element, which mask where they are -inf
    lengths           integers, one a row
    temperature       floats, one a row, in place of `Scalars.temperature`
    offsets           int32 or int64; `Job.sequences` + 1 of them. The row is then axis 0 and the
                      batch is the heads; what is one a row steps along `row` once a sequence
    table             floats, contiguous, that `lookup` reads. Its strides are 0
    seed, counter     integers, one a row, in place of `Scalars.seed` and `Scalars.offset`
    causal, index     positions, not memory: the value is `start + strides . coordinates`.
                      `causal` is the length to keep, to be clamped to the row. `index` is the
                      element's place among the random words

A row value that is one Python number is no memory either: its bits stand where an address would.

A job with a `top` *selects*. Its operation's one row, `out`, is the key, and is never stored: the
job has no such operand. In its place are two of `top` entries a row, which step along `row[-1]`:

    top_values        floats: the largest keys that take part, largest first, and then -inf
    top_ids           int64: their columns, and then -1

-inf is a key like any other, and -0.0 ties with 0.0. Results that are one a row come as usual.
"""

import functools
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from .graph.rounds import Operation

FLOATS = ("float16", "bfloat16", "float32", "float64")
FRACTION_BITS = dict(zip(FLOATS, (10, 7, 23, 52), strict=True))
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
POSITION = "position"  # the type of an operand that is a number worked out from the coordinates
BITS = {"float32": "float32 bits", "float64": "float64 bits"}  # and of a float passed as a number
IMMEDIATE = (POSITION, *BITS.values())
ITEMSIZE = {name: int(name.lstrip("bfloatuin")) // 8 for name in FLOATS + INTEGERS}
ITEMSIZE |= dict.fromkeys(("bool", *IMMEDIATE), 1)
WORD_STEP = 2.0**-32 - 2.0**-55  # from one random word's uniform number to the next. None is 1

# The default temperature, known by its identity. Only a call that gives none gets the kernel that
# does not divide, so that no value which is given, 1.0 included, needs a kernel of its own.
ONE = float("1")

# The roles: read or written, one an element or one a row. A tally is an output that is added up
# over the rows, into `Job.teams` partial totals.
INPUT, OUTPUT, VALUE, RESULT, TALLY = "input", "output", "value", "result", "tally"
OPTION, UNUSED = "option", "unused"
TOP = "top"  # the two outputs of a job that selects


class Operand(NamedTuple):
    """One array of a job. Strides count elements, and may be negative or 0."""

    name: str
    dtype: str
    batch: tuple[int, ...]
    row: tuple[int, ...]
    role: str = OPTION

    @property
    def per_row(self) -> bool:
        return self.role in (VALUE, RESULT)


class Scalars(NamedTuple):
    """The numbers of the options, which may change from call to call of one job."""

    temperature: float = 1.0  # read when `Job.scaled` and there is no temperature operand
    threshold: int = 0  # an element is kept when its random word is at least this; up to 2**32
    scale: float = 1.0  # multiplies the elements that dropout keeps; at 0 it keeps none
    seed: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Job:
    """An operation over `batch` rows. Both shapes have an axis or more, and no size is 0.

    Axes are merged wherever every operand allows it, and sorted so that the first input moves
    fastest along the last. `row` has several axes only for a tuple of axes that do not merge.
    Where nothing depends on the rows, the row is the axis along which that input moves fastest.
    A row of one column is contiguous: inputs and outputs have the stride 1 along it.
    """

    operation: Any  # an `Operation`, or the class of one that is written by hand
    batch: tuple[int, ...]
    row: tuple[int, ...]
    operands: tuple[Operand, ...]
    compute: str = "float32"  # the type of the arithmetic
    scaled: bool = False  # a temperature applies, as a number or as an operand
    accumulate: bool = False  # add to `out`
    fresh: bool = False  # `out` was allocated for this call: it is untouched, and is no input
    sequences: int = 0
    teams: int = 0
    entries: int = 0  # in the table
    numbers: int = 0  # the last operands, which are Python numbers
    invariant: bool = False  # a row's bits may not depend on the other rows, or on its address
    top: int = 0  # how many keys to select: up to 1,024, which may be more than a row has
    last_first: bool = False  # among equal keys the higher column comes first, and not the lower
    nan_least: bool = False  # NaN ranks below -inf, and not above +inf

    @property
    def by_hand(self) -> bool:
        return not isinstance(self.operation, Operation)

    @property
    def rows(self) -> int:
        return prod(self.batch)

    @property
    def columns(self) -> int:
        return prod(self.row)

    def get(self, name: str) -> Operand | None:
        for operand in self.operands:
            if operand.name == name:
                return operand
        return None

    def having(self, *roles: str) -> list[Operand]:
        return [operand for operand in self.operands if operand.role in roles]

    @functools.cached_property
    def sources(self) -> list[Operand]:
        """The inputs that carry the traffic: not those that are broadcast, unless all are."""
        inputs = self.having(INPUT)
        if self.invariant:  # beside a single row, nothing looks broadcast
            return inputs
        whole = (o for o in inputs if any(o.batch) or self.rows == 1)
        return [o for o in whole if any(o.row)] or inputs[:1]


def rounds_of(operation: Any) -> list[Any]:
    """The classes of a device's operation, one for each round, first to last."""
    earlier = getattr(operation, "previous_round", None)
    return [*(rounds_of(earlier) if earlier else ()), operation]
