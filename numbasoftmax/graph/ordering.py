"""What depends on the order of a row: scans, selection, and the ends of a sort.

Every way to ask for the largest or the smallest elements becomes one node, "top_ids". Their values
are a "gather" by those ids.
"""

import math
import operator
from typing import Any, NamedTuple

from .mistakes import OUTSIDE, TooLarge, refuse, users_place
from .nodes import MOST_SELECTED, Top, node, scan, where
from .tracing import Value, check_axis


class Chosen(NamedTuple):
    """Elements with their ids, under the names that PyTorch gives them."""

    values: Value
    indices: Value


def scanned(x: Value, kind: str) -> Value:
    """A running total. That of a flipped row starts at the other end, and is flipped too."""
    _check_is_row(x, "a running total")
    total = scan(kind, x.unflipped().number, reverse=x.flipped)
    return x.trace.record(total, True).copy(flipped=x.flipped, is_tensor=x.is_tensor)


def best(x: Value, k: Any, largest: bool = True, last_first: bool = False) -> Chosen:
    """The `k` largest or smallest, best first. NaN is the largest, in NumPy as in PyTorch."""
    _check_is_row(x, "a selection")
    k, row, sign = _count(k, x), x.number, 1 if largest else -1
    ids = node("top_ids", sign * row, data=Top(k, last_first, nan_least=not largest))
    values = where(ids < 0, -sign * math.inf, node("gather", row, ids))
    return Chosen(
        x.trace.record(values > 0 if x.is_boolean else values, True, kind=x.kind),
        x.trace.record(ids, True, kind="int64"),
    )


def top_k(x: Value, k: Any, axis: Any = -1, mask: Any = None) -> tuple[Value, Value]:
    """`ns.top_k`."""
    check_axis(axis)
    if mask is None:
        return best(x, k)
    # What is masked must come after every -inf that is not, which is where the least NaN goes.
    # So the row's own NaNs are selected apart, and put in front.
    k, row, kept = _count(k, x), x.number, x.trace.take(mask).condition
    places, ones = node("column", data=k), node("spread", 1, data=x.width)
    is_nan = where(kept & node("not_equal", row, row), ones, 0)
    nans = node("top_ids", is_nan, data=Top(k))
    others = node("top_ids", where(kept, row, math.nan), data=Top(k, nan_least=True))
    after_nans = places - node("sum", is_nan)
    ids = where(after_nans < 0, nans, node("gather", others, after_nans))
    ids = where(places < node("sum", where(kept, ones, 0)), ids, -1)
    values = where(ids < 0, -math.inf, node("gather", row, ids))
    return x.trace.record(values, True, kind=x.kind), x.trace.record(ids, True, kind="int64")


def sort(x: Value, descending: bool = False) -> Chosen:
    """A stable sort. Unless the row is a selection, only its ends can be taken."""
    _check_is_row(x, "a sort")
    x = x.copy()  # which a later change in place does not reach

    def ends(k: int, from_the_end: bool) -> Chosen:
        return best(x, k, largest=descending != from_the_end, last_first=from_the_end)

    if isinstance(x.width, int):
        return ends(x.width, False)
    whole, x.trace.reordered_at = Value(x.trace, x.number, True), users_place()
    return Chosen(
        whole.copy(ends=lambda *end: ends(*end).values, kind=x.kind),
        whole.copy(ends=lambda *end: ends(*end).indices, kind="int64"),
    )


def _check_is_row(x: Value, what: str) -> None:
    if not x.is_row:
        refuse(f"{what} takes a row, and this is one number", "the number itself")


def _count(k: Any, x: Value) -> int:
    if isinstance(k, Value):
        problem = "k sets the width of a row, so it must be known when the formula is recorded"
        refuse(problem, "k as a constant, or a closure that makes one formula for each k")
    if not 1 <= (k := operator.index(k)) <= MOST_SELECTED:
        refuse(f"a formula selects 1 to {MOST_SELECTED:,} elements, not {k}", OUTSIDE, TooLarge)
    if isinstance(x.width, int) and k > x.width:
        refuse(f"k is {k}, but the row has {x.width} elements", "a smaller k", ValueError)
    return int(k)
