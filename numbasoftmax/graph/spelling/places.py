"""Scans, selection, and elements by their ids."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import ordering
from ..mistakes import NO_IDS, NO_SCATTERS, NO_SORTS, OUTSIDE, as_typed, refuse, unknown
from ..nodes import as_node
from ..ordering import Chosen
from ..tracing import Value, check_axis, plain, promoted
from .arrays import cast_if_given, full_like, is_width, places_in
from .elements import either, masked_fill, one_of
from .reductions import positions, row_sum, total_kind
from .results import cast, overwritten
from .subscripts import selected
from .table import Operand, spelt

# Scans and selection


def _scan(kind: str, x: Value, axis: Any = None, dtype: Any = None) -> Value:
    check_axis(axis)
    x = cast_if_given(x, dtype)
    if sort_ends := x.ends:  # the start of a sort's running total needs only the sort's start
        flipped = x.flipped

        def ends(k: int, from_the_end: bool) -> Value:
            if from_the_end:
                refuse(*NO_SORTS)
            return _scan(kind, sort_ends(k, flipped), dtype=dtype)

        return x.copy(ends=ends, flipped=False, kind=ends(1, False).kind)
    if kind == "max":
        found = ordering.scanned(x, kind)
        return (found > 0 if x.is_boolean else found).copy(kind=x.kind)
    is_whole = x.is_integer and kind != "logsumexp"
    found = ordering.scanned(x, kind).copy(kind=total_kind(x) if is_whole else promoted([x.kind]))
    return cast_if_given(found, dtype)


spelt("cumsum", np="add.accumulate cumulative_sum")(functools.partial(_scan, "sum"))
spelt("cumprod", np="multiply.accumulate cumulative_prod")(functools.partial(_scan, "prod"))
spelt(np="logaddexp.accumulate", torch="logcumsumexp")(functools.partial(_scan, "logsumexp"))
_running_max = spelt(np="maximum.accumulate")(functools.partial(_scan, "max"))
spelt(np="logical_or.accumulate")(lambda x, axis=0: _running_max(x != 0, axis))
spelt(np="logical_and.accumulate")(lambda x, axis=0: ~_running_max(x == 0, axis))


@spelt(np="minimum.accumulate")
def _running_min(x: Value, axis: Any = None, dtype: Any = None) -> Any:
    x = cast_if_given(x, dtype)
    if x.is_boolean:
        return ~_running_max(~x, axis)
    return (-_running_max(-x.copy(kind=None), axis)).copy(kind=x.kind)


def _with_places(running: Callable[..., Any]) -> Callable[..., Chosen]:
    """PyTorch's `cummax` and `cummin` also say where each extreme was last seen."""

    def extremes(x: Value, axis: Any) -> Chosen:
        values = running(x, axis)
        places = either((x == values) | np.isnan(x), positions(x), -1)
        return Chosen(values, _running_max(places))

    return extremes


spelt(torch="cummax")(_with_places(_running_max))
spelt(torch="cummin")(_with_places(_running_min))


@spelt(np="flip")
def _flip(x: Value, axis: Any = None) -> Value:
    check_axis(axis)
    return x[::-1] if x.is_row else x


spelt(torch="flip")(lambda x, axis: _flip(x.copy(), axis))  # which is no view


@spelt(torch="topk")
def _topk(x: Value, k: int, axis: Any = -1, largest: bool = True, sorted: bool = True) -> Chosen:
    check_axis(axis)
    return ordering.best(x, k, largest)


@spelt(torch="sort")
def _sort(x: Value, axis: Any = -1, descending: bool = False, *, stable: Any = None) -> Chosen:
    check_axis(axis)
    return ordering.sort(x, descending)


spelt(np="sort")(lambda x, axis=-1, kind=None, *, stable=None: _sort(x, axis).values)
spelt(np="argsort")(lambda x, axis=-1, kind=None, *, stable=None: _sort(x, axis).indices)
spelt(torch="argsort")(lambda *args, **options: _sort(*args, **options).indices)
# A sort is a partition at every place.
spelt(np="partition")(lambda x, kth, axis=-1: _sort(x, axis).values)
spelt(np="argpartition")(lambda x, kth, axis=-1: _sort(x, axis).indices)


@spelt(torch="kthvalue")
def _kthvalue(x: Value, k: int, axis: Any = -1, keepdims: Any = False) -> Chosen:
    return Chosen(*(each[-1].keeping_dims(keepdims) for each in _topk(x, k, axis, largest=False)))


def _short(x: Value, name: str) -> int:
    """The width of a selection, for what a formula can do to nothing else."""
    if not isinstance(x.width, int) or x.among:
        unknown(as_typed(name))
    return x.width


@spelt("diff")
def _diff(x: Value, *, axis: Any = -1) -> Any:
    check_axis(axis)
    _short(x, "diff")
    return x[1:] - x[:-1]


@spelt(np="median")
def _median(x: Value, axis: Any = None, *, keepdims: Any = False) -> Any:
    k, ranked = _short(x, "median"), _sort(x, axis).values
    middle = (ranked[k // 2] + ranked[(k - 1) // 2]) / 2
    return either(np.isnan(ranked[-1]), math.nan, middle).keeping_dims(keepdims)


spelt(torch="unbind")(lambda x, axis=0: tuple(x[i] for i in range(_short(x, ".unbind"))))


@spelt("searchsorted")
def _searchsorted(x: Value, value: Operand, side: str = "left", *, right: bool = False) -> Any:
    """In a sorted row, the place is the count of what comes before it. NaN comes last."""
    if (value := x.trace.take(value)).is_row:
        refuse("a formula can search a row for one number only", OUTSIDE)
    if right or one_of("side", side, "left", "right") == "right":
        before = (x <= value) | np.isnan(value)
    else:
        before = (x < value) | (np.isnan(value) & ~np.isnan(x))
    return row_sum(before).copy(kind="int64", axes=value.axes)


@spelt(np="digitize")
def _digitize(x: Value, bins: Sequence[float], right: bool = False) -> Any:
    """Among a few constant edges. NaN lies beyond them all."""
    if isinstance(bins, Value) or list(bins) != sorted(bins):
        refuse("in a formula, the edges of bins are constants that rise", "np.searchsorted")
    passed = (cast(~(x <= edge if right else x < edge), "int64") for edge in map(plain, bins))
    return sum(passed)


spelt(torch="bucketize")(lambda x, boundaries, *, right=False: _digitize(x, boundaries, not right))


@spelt("isin")
def _isin(x: Value, test_elements: Operand) -> Any:
    if not isinstance(test_elements, Value) or (x.is_row and isinstance(test_elements.width, int)):
        return functools.reduce(np.logical_or, (x == each for each in test_elements))
    if x.is_row and x.trace.take(test_elements).is_row:
        refuse("a formula cannot compare each element of a row with each of another", OUTSIDE)
    return x == test_elements if x.is_row else np.any(x == test_elements)


# Elements by their ids


@spelt(np="take_along_axis take", torch="take_along_dim")
def _take(x: Value, indices: Operand, axis: Any = None) -> Value:
    check_axis(axis)
    if (ids := x.trace.take(indices)).is_row and (ids.is_boolean or not ids.is_integer):
        refuse(*NO_IDS)
    return x.copy()[indices]


spelt(torch="gather")(lambda x, axis, index, *, sparse_grad=False: _take(x, index, axis=axis))
spelt(torch="masked_select")(lambda x, mask: selected(x, x.trace.take(mask).condition))
spelt(np="putmask")(lambda x, mask, values: overwritten(x, masked_fill(x, mask, values)))
spelt(np="copyto")(lambda x, src, *, where=True: overwritten(x, masked_fill(x, where, src)))
spelt(torch="index_select")(lambda x, axis, index: _take(x, index, axis=axis))


@spelt(torch="scatter index_fill")
def _scatter(x: Value, axis: Any, index: Any, src: Operand = None, *, value: Operand = None) -> Any:
    """To one place, as for a label."""
    check_axis(axis)
    changed, new = x.copy(), x.trace.take(src if value is None else value)
    if isinstance(index, Value) and index.is_row:
        if index.width != 1:
            refuse(*NO_SCATTERS)
        index = index[0]
    changed[index] = new[0] if new.is_row else new
    return changed


spelt(torch="scatter_add")(
    lambda x, axis, index, src: x + _scatter(full_like(x, 0), axis, index, src)
)
spelt(np="put_along_axis")(
    lambda x, ids, values, axis: overwritten(x, _scatter(x, axis, ids, values))
)
spelt(np="delete")(lambda x, obj, axis=None: x[_scatter(full_like(x, 1, bool), axis, obj, False)])


@spelt(torch="one_hot")
def _one_hot(label: Value, num_classes: Operand = -1) -> Value:
    if not is_width(num_classes):
        refuse("a formula's call says how wide its rows are", "num_classes=x.shape[-1]")
    row = Value(label.trace, as_node(0), True, kind="int64", width=num_classes.node.data)
    row[label] = 1
    return row


@spelt(np="eye")
class IdentityMatrix(np.lib.mixins.NDArrayOperatorsMixin):
    """`np.eye(n)`, of which a formula can only take one row."""

    def __init__(self, width: Value, *, dtype: Any = None) -> None:
        self.zeros = full_like(places_in(width).copy(kind=None), 0, dtype)

    def __getitem__(self, label: Operand) -> Value:
        return _scatter(self.zeros, -1, label, 1)

    def __array_ufunc__(self, *given: Any, **options: Any) -> Any:
        unknown("all of np.eye")
