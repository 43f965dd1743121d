"""Which elements a round can skip, in an operation that keeps only a row's largest ones.

Such a round asks whether each element is above some cuts, and adds nothing for one that is below
them all. The lowest cut is its *floor*.
"""

import functools

from .nodes import Node, ordered, where
from .padding import Padding
from .rounds import Operation, is_hook, is_summary


def ranked(operation: Operation) -> Node | None:
    """The row that the floors apply to: that of the first peak."""
    peaks = operation.rounds[0].peaks if operation.graph.find("between") else ()
    return peaks[0].args[0] if peaks else None


def floor_of(operation: Operation, turn: int) -> Node | None:
    """A number for each row: what is no larger adds nothing to this round. A NaN always counts."""
    now, row = operation.rounds[turn], ranked(operation)
    reductions = (*now.peaks, *now.sums)
    steps = ordered((each.args[0] for each in reductions), lambda v: is_summary(v) or is_hook(v))
    below = {
        each: each.op == "less_equal"
        for each in steps
        if each.op in ("greater", "less_equal") and each.args[0] is row and each.args[1].per_row
    }
    if not below or not all(map(Padding({}, below).vanishes, reductions)):
        return None
    return functools.reduce(lambda a, b: where(a < b, a, b), (each.args[1] for each in below))
