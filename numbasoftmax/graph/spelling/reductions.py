"""Reductions. Each is a function of a row, or of `x[condition]`, and of its own options."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import softmaxes
from ..mistakes import OUTSIDE, refuse
from ..nodes import Node, equal, node, where
from ..ordering import Chosen
from ..tracing import WHOLE, Value, check_axis
from .arrays import cast_if_given, kind_of, size_of
from .elements import either, signbit
from .results import cast
from .subscripts import selected
from .table import Operand, spelt


def _filled(x: Value, nothing: float) -> Node:
    """The row, with what a reduction ignores wherever it is not chosen."""
    values = x.unselected().unflipped().number
    return Value(x.trace, where(x.among, values, nothing), True).number if x.among else values


def total_kind(x: Value) -> str | None:
    if x.is_boolean:
        return "int64" if x.kind else WHOLE
    return "int64" if x.is_integer and x.kind != WHOLE else x.kind


def row_sum(x: Value) -> Value:
    total = node("sum", _filled(x, 0)) if x.is_row else x.number + 0  # which is never -0.0
    return x.trace.record(total, False, kind=total_kind(x))


def row_mean(x: Value) -> Any:
    return row_sum(x) / size_of(x)


def _extreme(x: Value, sign: int, ties: str | None = None) -> Value:
    """The maximum, or with a sign of -1 the minimum. With `ties`, only the first has a gradient."""
    found = _filled(x, -sign * math.inf)
    if x.is_row:
        found = sign * node("max", sign * found, data=ties)
    if x.is_boolean:
        found = found > 0
    return x.trace.record(found, False, kind=x.kind)


def _max(x: Value, *, initial: Operand = None) -> Any:
    return _extreme(x, 1) if initial is None else np.maximum(_extreme(x, 1), initial)


def _min(x: Value, *, initial: Operand = None) -> Any:
    return _extreme(x, -1) if initial is None else np.minimum(_extreme(x, -1), initial)


def _count(x: Value) -> Value:
    return row_sum(x != 0)


def _product(x: Value) -> Any:
    """A product as a sum of logarithms. Zeros stay out of it, so one or two keep their slopes."""
    is_negative, is_zero = signbit(x), x == 0  # -0.0 counts
    sizes = either(is_negative, -x, x)
    logs, lost = row_sum(np.log(either(is_zero, 1, sizes))), either(is_zero, sizes, 0)
    zeros, one = row_sum(is_zero), row_sum(lost)
    two = (one * one - row_sum(lost * lost)) / 2
    of_zeros, rest = either(zeros == 1, one, either(zeros == 2, two, 0)), np.exp(logs)
    overflowed = (rest == math.inf) & (logs < math.inf)
    size = either(zeros == 0, rest, either(overflowed, 0, rest * of_zeros))
    half = row_sum(is_negative) / 2
    product = either(np.floor(half) == half, size, -size)
    return (np.rint(product) if x.is_integer else product).copy(kind=total_kind(x), axes=None)


def _variance(x: Value, ddof: Operand = 0) -> Any:
    squares = np.square(x - row_mean(x))
    if not isinstance(ddof, Value) and ddof == 0:
        return row_mean(squares)
    return row_sum(squares) / np.maximum(size_of(x) - ddof, 0)


def _root(squares: Any) -> Any:
    """A square root with a slope of 0 at 0, as PyTorch gives a norm and a deviation."""
    return either(squares == 0, 0, np.sqrt(squares)).copy(axes=None)


def row_norm(x: Value, order: Any = None) -> Any:
    x = cast(x, None) if x.is_integer else x
    if isinstance(order, Value):
        refuse("the order of a norm is a constant", "np.sum(np.abs(x) ** p) ** (1 / p)")
    if order in (None, 2, "fro"):
        return _root(row_sum(x * x))
    if order in (math.inf, -math.inf):
        return _max(abs(x), initial=0) if order > 0 else _min(abs(x))
    if order == 0:
        return cast(_count(x), None)
    total = row_sum(abs(x) ** order)
    return (
        total
        if order == 1
        else np.where(total == 0, 0.0 if order > 0 else math.inf, total ** (1 / order))
    )


def _log_sum_exp(x: Value) -> Any:
    if not x.is_row:
        return x + 0
    return softmaxes.logsumexp(x.unflipped())


def positions(x: Value) -> Value:
    if not x.is_row or x.among:
        refuse("only the elements of a whole row have places", OUTSIDE)
    places = x.trace.record(node("column", data=x.width), True, kind="int64")
    if x.flipped and not isinstance(x.width, int):
        return (x.trace.columns(x.width) - 1 - places).copy(flipped=True)  # type: ignore[no-any-return]
    return places


def _argmax(x: Value, sign: int = 1) -> Value:
    """The first among ties, or the first NaN. A row with nothing in it gives -1."""
    ids = positions(x)
    places, values = ids.unflipped().node, sign * (x.unflipped() if ids.flipped else x).number
    is_best = equal(values, node("max", values)) | node("not_equal", values, values)
    first = -node("max", where(is_best, -places, -math.inf))
    return x.trace.record(where(first < math.inf, first + 0, -1), False, kind="int64")


def _without_nan(x: Value) -> Value:
    whole = x.unselected().unflipped()
    is_number = equal(whole.number, whole.number)
    return selected(whole, is_number & x.among if x.among else is_number)


def _extreme_without_nan(x: Value, sign: int) -> Any:
    return either(size_of(x := _without_nan(x)) > 0, _extreme(x, sign), math.nan)


def _reduced(
    reduce: Callable[..., Any],
    x: Value,
    axis: Any = None,
    keepdims: Any = False,
    dtype: Any = None,
    chosen: Any = True,
    **own: Any,
) -> Any:
    check_axis(axis)
    if chosen is not True:
        x = selected(x, x.trace.take(chosen).condition)
    result = reduce(cast_if_given(x, dtype), **own)
    if dtype is not None:
        result = cast(result, kind_of(dtype))
    axes = 1 if keepdims and x.axes else 0 if x.is_tensor else None
    return result.copy(axes=axes, is_tensor=x.is_tensor)


def _enter_reduction(reduce: Callable[..., Any], in_numpy: str, in_torch: str) -> None:
    """Each library has its own words for the options that all reductions share."""

    @spelt(np=in_numpy)
    def numpys(
        x: Value,
        axis: Any = None,
        *,
        dtype: Any = None,
        keepdims: Any = False,
        where: Any = True,
        initial: Operand = None,
    ) -> Any:
        if initial is None:
            return _reduced(reduce, x, axis, keepdims, dtype, where)
        if reduce not in (_max, _min):
            refuse("only a maximum and a minimum take initial=", "it beside the result")
        return _reduced(reduce, x, axis, keepdims, dtype, where, initial=initial)

    @spelt(torch=in_torch)
    def torchs(x: Value, axis: Any = None, keepdims: Any = False, *, dtype: Any = None) -> Any:
        return _reduced(reduce, x, axis, keepdims, dtype)


_enter_reduction(row_sum, "sum add.reduce", "sum")
_enter_reduction(row_mean, "mean", "mean")
_enter_reduction(_max, "max amax maximum.reduce", "amax")
_enter_reduction(_min, "min amin minimum.reduce", "amin")
_enter_reduction(_product, "prod multiply.reduce", "prod")
_enter_reduction(_count, "count_nonzero", "count_nonzero")
_enter_reduction(lambda x: _count(x) > 0, "any logical_or.reduce", "any")
_enter_reduction(lambda x: row_sum(x == 0) == 0, "all logical_and.reduce", "all")
_enter_reduction(lambda x: _max(x) - _min(x), "ptp", "")
_enter_reduction(lambda x: row_sum(_without_nan(x)), "nansum", "nansum")
_enter_reduction(lambda x: row_mean(_without_nan(x)), "nanmean", "nanmean")
_enter_reduction(lambda x: _extreme_without_nan(x, 1), "nanmax fmax.reduce", "")
_enter_reduction(lambda x: _extreme_without_nan(x, -1), "nanmin fmin.reduce", "")
_enter_reduction(_log_sum_exp, "logaddexp.reduce", "logsumexp")
_enter_reduction(_argmax, "argmax", "argmax")
_enter_reduction(lambda x: _argmax(x, -1), "argmin", "argmin")


def _enter_spread(name: str, reduce: Callable[..., Any]) -> None:
    """NumPy divides by `n` unless told otherwise, and PyTorch by `n - 1`."""

    @spelt(np=name)
    def numpys(
        x: Value,
        axis: Any = None,
        *,
        dtype: Any = None,
        ddof: Operand = 0,
        keepdims: Any = False,
        where: Any = True,
        correction: Operand = None,
    ) -> Any:
        ddof = ddof if correction is None else correction
        return _reduced(reduce, x, axis, keepdims, dtype, where, ddof=ddof)

    @spelt(torch=name)
    def torchs(
        x: Value,
        axis: Any = None,
        unbiased: bool = True,
        keepdims: Any = False,
        *,
        correction: Operand = None,
    ) -> Any:
        axis, unbiased = (None, axis) if isinstance(axis, bool) else (axis, unbiased)
        ddof = int(unbiased) if correction is None else correction
        return _reduced(reduce, x, axis, keepdims, ddof=ddof)

    @spelt(torch=f"{name}_mean")
    def with_mean(x: Value, axis: Any = None, *, keepdims: Any = False, **options: Any) -> Any:
        return torchs(x, axis, keepdims=keepdims, **options), _reduced(row_mean, x, None, keepdims)


_enter_spread("var", _variance)
_enter_spread("std", lambda x, ddof: _root(_variance(x, ddof)))


def _torch_extreme(sign: int) -> Callable[..., Any]:
    def extreme(x: Value, axis: Any = None, keepdims: Any = False, *, other: Operand = None) -> Any:
        if (other := other if axis is None or type(axis) is int else axis) is not None:
            return np.maximum(x, other) if sign > 0 else np.minimum(x, other)
        if axis is None:
            return _extreme(x, sign)
        values = _reduced(_extreme, x, axis, keepdims, sign=sign, ties="first")
        return Chosen(values, _reduced(_argmax, x, axis, keepdims, sign=sign))

    return extreme


spelt(torch="max")(_torch_extreme(1))
spelt(torch="min")(_torch_extreme(-1))
spelt(torch="aminmax")(
    lambda x, *, axis=None, keepdims=False: tuple(
        _reduced(f, x, axis, keepdims) for f in (_min, _max)
    )
)


@spelt(np="norm")
def _numpy_norm(x: Value, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    return _reduced(row_norm, x, axis, keepdims, order=ord)


@spelt("vector_norm", torch="norm")
def _vector_norm(
    x: Value,
    p: Any = None,
    axis: Any = None,
    keepdims: Any = False,
    *,
    ord: Any = None,
    dtype: Any = None,
) -> Any:
    return _reduced(row_norm, x, axis, keepdims, dtype, order=ord if p is None else p)


@spelt("dot vdot inner matmul vecdot")
def dot(x: Value, other: Operand, *, axis: Any = None) -> Any:
    check_axis(axis)
    if not (x.is_row and x.trace.take(other).is_row):
        refuse("a dot product takes two rows", "* for a product with one number")
    total = row_sum(products := x * other)
    return total > 0 if products.is_boolean else total


@spelt("einsum")
def _einsum(subscripts: str, *operands: Operand) -> Any:
    """A product of rows and numbers, and perhaps its sum."""
    terms, _, kept = subscripts.replace("...", "").replace(" ", "").partition("->")
    letters = terms.replace(",", "")
    if len(set(letters)) > 1 or max(map(len, terms.split(","))) > 1:
        refuse("a formula sees one row, which has one axis", "one letter, as in '...i,...i->...'")
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    product: Any = math.prod(operands[1:], start=operands[0])
    is_summed = not kept and ("->" in subscripts or len(letters) > 1)
    return row_sum(product) if letters and is_summed else product


spelt(torch="dist")(lambda x, other, p=2: row_norm(x - other, p))
spelt(torch="pairwise_distance")(
    lambda x, x2, p=2, eps=1e-6, keepdims=False: row_norm(x - x2 + eps, p).keeping_dims(keepdims)
)


@spelt(np="average")
def _average(x: Value, axis: Any = None, weights: Operand = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return _reduced(row_mean, x, axis, keepdims)
    return _reduced(lambda row: dot(row, weights) / row_sum(weights), x, axis, keepdims)
