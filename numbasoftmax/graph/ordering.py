"""What depends on the order of a row: scans, selection, and the ends of a sort.

Every way to ask for the largest or the smallest elements becomes one node, "top_ids". Their values
are a "gather" by those ids.
"""

import math
import operator
from typing import Any, NamedTuple

from .mistakes import OUTSIDE, TooLarge, refuse, users_place
from .nodes import MOST_SELECTED, Node, Top, node, scan, where
from .tracing import Value


class Chosen(NamedTuple):
    """Elements with their ids, under the names that PyTorch gives them."""

    values: Value
    indices: Value


def scanned(x: Value, kind: str) -> Value:
    """A running total. That of a flipped row starts at the other end, and is flipped too."""
    _check_is_row(x, "a running total")
    total = scan(kind, x.unflipped().number, reverse=x.flipped)
    return x.trace.record(total, True).copy(flipped=x.flipped, is_tensor=x.is_tensor)


def best(
    x: Value, k: Any, largest: bool = True, last_first: bool = False, mask: Any = None
) -> Chosen:
    """The `k` largest or smallest, best first. NaN is the largest, in NumPy as in PyTorch."""
    _check_is_row(x, "a selection")
    row, sign = x.number, 1 if largest else -1
    top = Top(_count(k, x), last_first, nan_least=not largest)
    if mask is None:
        ids = node("top_ids", sign * row, data=top)
    else:
        ids = top_ids_where(x.trace.take(mask).condition, sign * row, top)
    values = where(ids < 0, -sign * math.inf, node("gather", row, ids))
    return Chosen(
        x.trace.record(values > 0 if x.is_boolean else values, True, kind=x.kind),
        x.trace.record(ids, True, kind="int64"),
    )


def top_ids_where(keep: Node, row: Node, top: Top) -> Node:
    """A selection under a mask that is not the kernel's own.

    What is masked must come after every -inf, which is where the least NaN goes. So the row's own
    NaNs are selected apart, and the two lists are joined.
    """
    ones, is_nan = node("spread", 1, data=row.width), node("not_equal", row, row)
    nans, others = where(keep & is_nan, ones, 0), where(keep & ~is_nan, ones, 0)
    lists = [
        (node("top_ids", nans, data=top), node("sum", nans)),
        (
            node("top_ids", where(keep, row, math.nan), data=top._replace(nan_least=True)),
            node("sum", others),
        ),
    ]
    (first, count), (second, more) = lists[::-1] if top.nan_least else lists
    later = node("column", data=top.k) - count
    return where(later < 0, first, where(later < more, node("gather", second, later), -1))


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
    if isinstance(k := x.trace.constant(k, "int"), Value):
        problem = "k sets the width of a row, so it must be known when the formula is recorded"
        refuse(problem, "k as a constant, or pass it as a Python int")
    if not 1 <= (k := operator.index(k)) <= MOST_SELECTED:
        refuse(f"a formula selects 1 to {MOST_SELECTED:,} elements, not {k}", OUTSIDE, TooLarge)
    if isinstance(x.width, int) and k > x.width:
        refuse(f"k is {k}, but the row has {x.width} elements", "a smaller k", ValueError)
    return int(k)
