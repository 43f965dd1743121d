"""What the public functions hand to a device: the work, as sizes and strides.

A `Job` holds no addresses and no numbers, so a device plans it once and runs it many times. The
work is a batch of rows. Every operand has a stride on each axis of the batch and of the row, 0
where it is broadcast, so no layout needs a copy.

Operations, with their operands ([optional]; "masks" are mask, lengths and causal):

    softmax                   x, out, [masks, bias, temperature, weight]
    log_softmax               x, out, [masks, bias, temperature]
    softmax_backward          x (the forward result), dy, out, [masks, temperature]
    log_softmax_backward      the same
    logsumexp                 x, result, [mask]
    softmax_dropout           x, out, index, [masks, bias, temperature, seed]
    softmax_dropout_backward  x, dy, out, index, [masks, bias, temperature, seed]
    cross_entropy             x, labels, result, [out (the gradient), weight, peak, log_total]
    label_weight              labels, result: 1 / (the labels in the row that are not ignored)
    total                     x, result, [weight]: the row's sum, times weight
    summary                   x, peak, log_total, [gap]
    normalise                 x, peak, log_total, out: (x - peak) - log_total
    exp_gradient              x, peak, log_total, weight, out, [dy, labels]: see below
    dropout                   x, out, [index or mask, kept, seed]: with neither, all is kept
    sequence_softmax          x, out, offsets: the row is axis 0, the batch is the heads
    sequence_softmax_backward x, dy, out, offsets

`summary` gives a row's maximum, `log(sum(exp(x - peak)))` accurate near 0, and `mean(peak - x)`.
For a row of only -inf, peak and log_total are -inf; with NaN or +inf, log_total is NaN.

`exp_gradient` is `dy + weight * (exp((x - peak) - log_total) - target)`. With no labels the target
is 0. With labels it is `smoothing / classes`, plus `1 - smoothing` in the label's column; a label
outside the row matches no column, and a row whose label is `ignore_index` is all zeros.

Operands:

    x, dy, bias, out          floats, one an element. `out` may be `x` or `dy` itself.
    mask, kept                booleans, one an element; `kept` is written
    temperature, weight       floats, one a row. `weight` multiplies what is written to `out`.
    result, peak, log_total, gap     floats, one a row
    lengths, labels           integers, one a row; int64 on the host
    offsets                   int32 or int64, contiguous; `Job.sequences` + 1 of them
    seed                      one int64 in the device's memory, in place of `Scalars.seed`
    causal, index             positions, not memory: the value is `start + strides . coordinates`.
                              `causal` is the length to keep, to be clamped to the row. `index` is
                              the element's place in the dropout mask.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
POSITION = "position"  # the type of an operand that is a number worked out from the coordinates
ITEMSIZE = {name: int(name.lstrip("bfloatuin")) // 8 for name in FLOATS + INTEGERS}
ITEMSIZE |= {"bool": 1, POSITION: 1}


class Operand(NamedTuple):
    """One array of a job. Strides count elements, and may be negative or 0."""

    name: str
    dtype: str
    batch: tuple[int, ...]
    row: tuple[int, ...]


class Scalars(NamedTuple):
    """The numbers that may change from call to call of one job."""

    temperature: float = 1.0  # read when `Job.scaled` and there is no temperature operand
    threshold: int = 0  # an element is kept when its random word is at least this; up to 2**32
    scale: float = 1.0  # multiplies the elements that dropout keeps; at 0 it keeps none
    seed: int = 0
    offset: int = 0
    ignore_index: int = -100
    smoothing: float = 0.0
    classes: int = 1  # over all ranks


@dataclass(frozen=True)
class Job:
    """An operation over `batch` rows. Both shapes have an axis or more, and no size is 0.

    Axes are merged wherever every operand allows it, and sorted so that `x` moves fastest along
    the last. `row` has several axes only for a tuple of axes that do not merge. Dropout reduces
    nothing, so its row is the axis along which `x` moves fastest.
    """

    operation: str
    batch: tuple[int, ...]
    row: tuple[int, ...]
    operands: tuple[Operand, ...]
    scaled: bool = False  # a temperature applies, as a number or as an operand
    smoothed: bool = False  # label smoothing is above 0
    accumulate: bool = False  # add to `out`
    fresh: bool = False  # `out` was allocated for this call, so its pages are untouched
    sequences: int = 0

    @property
    def rows(self) -> int:
        return prod(self.batch)

    @property
    def columns(self) -> int:
        return prod(self.row)

    @property
    def compute(self) -> str:
        """The type of the arithmetic."""
        wide = any(o.dtype == "float64" for o in self.operands if o.name in _DECIDE_COMPUTE)
        return "float64" if wide else "float32"

    def get(self, name: str) -> Operand | None:
        return next((operand for operand in self.operands if operand.name == name), None)


_DECIDE_COMPUTE = ("x", "dy", "out", "result")

# A planned job. It takes the address of each operand's first element (a position's start), in the
# order of `Job.operands`; the scalars; and the first input, whose stream and allocator a GPU uses.
Runner = Callable[[Sequence[int], Scalars, Any], None]
