"""All that the author of a GPU kernel imports, as `triton.language` is for Triton's.

    from numbasoftmax.gpu import language as gl

It has the instructions, the settings (compile-time constants), and every helper and strategy of the
library. `docs/gpu.md` has an example. In a kernel, `params` is its one argument, `row` a `Row`, and
`slice` the `Slice` of that row which this thread holds in registers, as a tile.

An *operation* is a class that says what to compute; a formula compiles to one. Its partial *state*
is `(maximum, sums)`, as in online softmax. A strategy calls these members:

    reduce(params, slice) -> held, state          load and reduce a tile; `held` stays in registers
    rescale(row, state, maximum) -> sums          the sums, relative to a maximum that is no lower
    epilogue(params, slice, held, state) -> tile  what to store in `out`, given the row's state
    row_epilogue(params, row, state)              store the results that are one number a row
    maxes, sums                                   how many of each the state has. Several maxima
                                                  are a tuple; with none, `rescale` is never called
    masked                                        the result of a masked element

An operation that reduces nothing has only `compute(params, slice) -> tile`. Few need the rest:

    previous_round    the class of the round before. `reduce` then also takes what that one held,
                      and `row.states` has the whole row's state from each round so far
    tiles             how many tiles a thread holds at once, if not one for each input
    allows_fma        False rounds every product, so a value has the same bits wherever it is made
    totals            how many of the first maxima merge by addition. A variance's sums are relative
                      to the centre that a sum and a count give
    argmaxes          how many of the first sums merge by maximum, not by addition. None is below 0
    first_iterate(params, row) -> iterate         for a round that repeats until its row is done.
    next_iterate(params, row, state)              The iterate takes the maximum's place in the
        -> again, iterate                         state, and `reduce` finds it in `row.states`
    select(params, row, source) -> number         a round that selects: see `strategies/select.py`.
                                                  Its `reduce` gives the keys in place of a state
    chunk_max(params, slice, held) -> number      of the keys, in a round before that. In those
    threshold(params, row) -> number              after it, a tile with a lower one may be skipped
    reverse, exclusive                            of a round that is a scan: see `scan.py`
    column_terms(params, slice, held, state)      a tile to add up over the rows; several are joined
"""

# ruff: noqa: F403
import functools
from collections.abc import Sequence
from typing import Any

from ..ops.formula import hand_written
from .cooperative import *
from .hooks import *
from .indexing import *
from .instructions import *
from .philox import *
from .reduce import *
from .scan import *
from .settings import *
from .strategies.interleaved import *
from .strategies.offsets import *
from .strategies.pointwise import *
from .strategies.ragged import *
from .strategies.rows import *
from .strategies.segments import *
from .strategies.select import *
from .strategies.select_bins import *
from .strategies.select_top import *
from .strategies.split import *
from .strategies.staged import *
from .strategies.streamed import *
from .strategies.tallied import *
from .temperature import *
from .tile import *
from .values import *


def operation(cls: type | None = None, /, **names: Sequence[str]) -> Any:
    """Make a class into a function of GPU arrays, with the options of a formula's call.

    As a bare decorator, it takes the row `x` and an optional `temperature`. It returns the row
    `out` if the class has an `epilogue`, and the number `result` if it has a `row_epilogue`. Give
    `rows`, `values` or `results` for other names, under which the kernel finds them in `params`.
    Every result but `out` is one number a row.
    """
    if cls is None:
        return functools.partial(operation, **names)
    return hand_written(cls, device="gpu", **names)
