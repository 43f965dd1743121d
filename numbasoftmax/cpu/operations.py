"""What a strategy runs. A formula compiles to such a class, and one may be written by hand.

The strategies move the data, and call these on each vector. A round finds its peaks in one pass
over the row, and its sums in another:

    logits(at, row) -> x                the values under the first peak, which may wait in a buffer
    maxima(at, row, x) -> values        what each peak is the maximum of
    terms(at, row, x) -> kept, terms    what `write` gets in place of `x`, and what each sum adds
    rebase(at, row, own, sums, peaks)   a piece's sums, from under its `own` peaks to the row's
    conclude(at, row)                   once a row: store results, and `remember` what comes later
    start(at, row)                      for a round that repeats: `remember` the first guesses
    advance(at, row) -> again           and the next ones; it says which lanes need another turn
    floor(at, row) -> value             what is no larger under the first peak adds nothing
    write(at, row, x) -> value          the element of `out`
    peaks, sums                         how many the round has
    earlier                             the class of the round before, if any

The last round's class also says how many values are remembered (`state`), whether it `keeps`, what
a `masked` element is, and whether `write` only `scales` what was kept by the one value remembered.
All but `terms` and `sums`, or `write` where nothing is reduced, may be left out.
"""

from numba import types

from ..registry import Registry
from .compiling.frame import of_operation

OPERATIONS = Registry()  # those written by hand, under the names that a `Request` gives

# What the strategies call, with the round's number first.
logits = of_operation("logits", lambda job: job.vector)
maxima = of_operation("maxima", lambda job: job.bundle)
terms = of_operation("terms", lambda job: types.Tuple((job.vector, job.bundle)))
rebase = of_operation("rebase", lambda job: job.bundle)
conclude = of_operation("conclude", lambda job: types.none)
start = of_operation("start", lambda job: types.none)
advance = of_operation("advance", lambda job: job.vector.of(types.boolean))
floor = of_operation("floor", lambda job: job.vector)
write = of_operation("write", lambda job: job.vector)
