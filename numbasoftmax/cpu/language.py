"""All that the author of a CPU operation imports.

    from numbasoftmax.cpu import language as cl

An *operation* is a class that says what to compute; a formula compiles to one. The strategies move
the data, and call its members on each vector. `at` is that vector's place, with each operand as an
attribute, and `row` is a `Row`. A round finds its maxima in one pass and its sums in another:

    logits(at, row) -> x                 the values under the first maximum; a buffer may keep them
    maxima(at, row, x) -> values         what each maximum is taken of
    terms(at, row, x) -> kept, terms     what `epilogue` gets in place of `x`; what each sum adds
    rescale(at, row, own, sums, maxes)   a piece's sums, from under its `own` maxima to the row's
    row_epilogue(at, row)                once a row: store results, and `remember` what comes later
    epilogue(at, row, x) -> value        the element of `out`
    maxes, sums                          how many of each the round has

All but `terms` and `sums`, or `epilogue` where nothing is reduced, may be left out. Few need:

    previous_round                       the class of the round before
    first_iterate(at, row)               for a round that repeats: `remember` the first iterate,
    next_iterate(at, row) -> again       and the next; it says which lanes need another iteration
    threshold(at, row) -> value          logits that are no higher add nothing, and may be skipped
    notes                                whether thresholds apply to this round's first maximum
    scan, reverse, exclusive, plane      a round whose `terms` call `to_scan`, for `scanned` to read
    selects                              a round whose `terms` `offer` the keys of a selection
    settings(at, row) -> values          top-k and top-p, where it finds a cut as its maximum

The last round's class also says how many values are remembered (`state`), whether it `keeps`, what
a `masked` element is, and whether `epilogue` only `scales` what was kept by the one remembered.
"""

# ruff: noqa: F401, F403
import functools
from collections.abc import Sequence
from typing import Any

from ..ops.formula import hand_written
from .compiling.frame import Cursor, bundled
from .compiling.vectors import absolute, sqrt
from .elementary import *
from .formats import (
    as_bfloat16,
    as_float16,
    as_float32,
    load,
    load_integers,
    lookup,
    store,
)
from .hooks import *
from .indexing import gather, put_at
from .keys import offer, scanned, to_scan
from .matching import sum_by_id
from .philox import is_kept, perturbed


def operation(cls: type | None = None, /, **names: Sequence[str]) -> Any:
    """Make a class into a function of CPU arrays, as `gpu.language.operation` does for a GPU.

    By default it returns the row `out` if the class has an `epilogue`, or else the number `result`.
    """
    if cls is None:
        return functools.partial(operation, **names)
    return hand_written(cls, device="cpu", **names)
