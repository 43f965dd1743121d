"""Softmax, log-softmax, their gradients, and logsumexp."""

import functools
from collections.abc import Callable
from typing import Any

from ..arrays import Array
from ..formulas import logits
from ..formulas import softmax as formulas
from ..graph import softmaxes as traced
from ..graph.builtin import Builtin
from ..graph.tracing import Value, refuse
from ..job import Scalars
from .apply import apply
from .arguments import (
    Axis,
    Input,
    beside,
    filters,
    floats,
    is_plain_number,
    layout_of,
    result_type,
    valid_temperature,
)
from .call import run
from .describe import Request, common_type
from .formula import Formula
from .plain import plain, plain_pair

# The filters' defaults. A plain call knows them by identity, which is the quickest test.
_K, _P, _M, _OFF = 0, 1.0, 0.0, dict[str, Any]()


def softmax(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    bias: Array | None = None,
    lengths: Array | None = None,
    causal: bool | str = False,
    dtype: Any = None,
    out: Array | None = None,
    top_k: int | Array = _K,
    top_p: float | Array = _P,
    min_p: float | Array = _M,
) -> Array:
    """`exp(z) / sum(exp(z))` along `axis`, where `z = x / temperature + bias`.

    `mask` (True takes part), `lengths` (how many leading entries do) and `causal` intersect. A
    masked entry gives 0. `dtype` sets the type of the result, and `out` may be `x` itself. With
    `top_k`, `top_p` or `min_p`, it is the distribution that `sample` draws from.

    >>> softmax([0.0, 0.0, 9.0], mask=[True, True, False])
    array([0.5, 0.5, 0. ])
    """
    bare = mask is bias is lengths is dtype is None and causal is False and type(x) is not Value
    unfiltered = top_k is _K and top_p is _P and min_p is _M
    if bare and unfiltered and type(axis) is int and type(temperature) is float:
        return _plain("softmax", axis, temperature)(x, out)
    options = {"mask": mask, "bias": bias, "lengths": lengths, "causal": causal, "dtype": dtype}
    return _with_options("softmax", x, axis, temperature, (top_k, top_p, min_p), out, options)


def log_softmax(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    bias: Array | None = None,
    lengths: Array | None = None,
    causal: bool | str = False,
    dtype: Any = None,
    out: Array | None = None,
    top_k: int | Array = _K,
    top_p: float | Array = _P,
    min_p: float | Array = _M,
) -> Array:
    """`z - log(sum(exp(z)))`, with the options of `softmax`. A masked entry gives -inf.

    It stays accurate near 0:

    >>> f"{log_softmax([20.0, 0.0])[0]:.6e}"
    '-2.061154e-09'
    """
    bare = mask is bias is lengths is dtype is None and causal is False and type(x) is not Value
    unfiltered = top_k is _K and top_p is _P and min_p is _M
    if bare and unfiltered and type(axis) is int and type(temperature) is float:
        return _plain("log_softmax", axis, temperature)(x, out)
    options = {"mask": mask, "bias": bias, "lengths": lengths, "causal": causal, "dtype": dtype}
    return _with_options("log_softmax", x, axis, temperature, (top_k, top_p, min_p), out, options)


@functools.lru_cache(maxsize=64)
def _bare(name: str, axis: int, temperature: float) -> tuple[Request, Scalars]:
    """A call with no other option. Checking it again would take as long as all the rest."""
    request = Request(getattr(formulas, name).graph(), axis, scaled=temperature != 1)
    return request, Scalars(valid_temperature(temperature))


@functools.lru_cache(maxsize=64)
def _plain(name: str, axis: int, temperature: float) -> Callable[..., Array]:
    return (plain_pair if name.endswith("backward") else plain)(*_bare(name, axis, temperature))


def _with_options(
    name: str, x: Any, axis: Any, temperature: Any, limits: Any, out: Any, options: dict[str, Any]
) -> Array:
    chosen = filters(*limits)
    if type(x) is Value:
        return getattr(traced, name)(x, axis, temperature=temperature, out=out, **options, **chosen)
    inputs = {"x": floats("x", x)}
    return rows(getattr(formulas, name), inputs, axis, temperature, chosen, out=out, **options)


def softmax_backward(
    dy: Array,
    y: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    lengths: Array | None = None,
    causal: bool | str = False,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """`y * (dy - sum(dy * y)) / temperature`: the gradient of `x`, where `y = softmax(x)`.

    With `accumulate` it is added to `out`.

    >>> softmax_backward([1.0, 0.0], [0.5, 0.5])
    array([ 0.25, -0.25])
    """
    return _backward(
        "softmax_backward", dy, y, axis, temperature, mask, lengths, causal, out, accumulate
    )


def log_softmax_backward(
    dy: Array,
    y: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = 1.0,
    mask: Array | None = None,
    lengths: Array | None = None,
    causal: bool | str = False,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """`(dy - exp(y) * sum(dy)) / temperature`: the gradient of `x`, where `y = log_softmax(x)`.

    >>> log_softmax_backward([1.0, 0.0], log_softmax([3.0, 3.0]))
    array([ 0.5, -0.5])
    """
    return _backward(
        "log_softmax_backward", dy, y, axis, temperature, mask, lengths, causal, out, accumulate
    )


def _backward(name: str, dy: Any, y: Any, axis: Any, temperature: Any, *rest: Any) -> Array:
    mask, lengths, causal, out, accumulate = rest
    bare = mask is lengths is None and causal is accumulate is False
    bare = bare and type(axis) is int and type(temperature) is float
    if bare and out is None:
        return _plain(name, axis, temperature)(y, dy)
    inputs = {"y": floats("y", y), "dy": floats("dy", dy)}
    if bare:
        request, scalars = _bare(name, axis, temperature)
        return run(request, inputs, scalars, out)[0]
    options = {"mask": mask, "lengths": lengths, "causal": causal, "accumulate": accumulate}
    return rows(getattr(formulas, name), inputs, axis, temperature, out=out, **options)


SIGNED, WEIGHTED = Formula(logits.signed_logsumexp), Formula(logits.weighted_logsumexp)


def logsumexp(
    x: Array,
    axis: Axis = -1,
    *,
    keepdims: bool = False,
    mask: Array | None = None,
    b: Array | None = None,
    return_sign: bool = False,
    dtype: Any = None,
) -> Any:
    """`log(sum(b * exp(x)))` along `axis`, in one read. A row with nothing in it gives -inf.

    With `return_sign` it gives the logarithm of the sum's size, and its sign. Without, a negative
    sum gives NaN.

    >>> logsumexp([[1000.0, 1000.0]]).round(4)
    array([1000.6931])
    >>> logsumexp([0.0, 0.0], b=[1, -2], return_sign=True)[1]
    array(-1.)
    """
    traces, bare = type(x) is Value or type(b) is Value, b is None and not return_sign
    if traces and dtype is not None:
        refuse("dtype= has no meaning inside a formula", "it in the formula's own call")
    if traces and bare:
        return traced.logsumexp(x, axis, mask)
    formula = SIGNED if return_sign else WEIGHTED
    if traces:
        return formula(x, b, axis=axis, mask=mask)
    if bare and mask is dtype is None and keepdims is False and type(axis) is int:
        return _plain("logsumexp", axis, 1.0)(x, None)
    taken = floats("x", x)
    own = layout_of(taken[1]).dtype if dtype is None else result_type(dtype)
    if bare:
        graph = formulas.logsumexp.graph()
        return apply(graph, {"x": taken}, {}, axis, mask=mask, keepdims=keepdims, row_dtype=own)[0]
    if b is not None and not is_plain_number(b):
        b, signature = beside(taken, floats("b", b))
        own = own if dtype is not None else common_type([own, layout_of(signature).dtype])
    return formula(taken[0], b, axis=axis, mask=mask, keepdims=keepdims, dtype=own)


def rows(
    formula: Builtin,
    inputs: dict[str, Input],
    axis: Any,
    temperature: Any,
    chosen: dict[str, Any] = _OFF,
    **options: Any,
) -> Array:
    """Any formula with a temperature, and perhaps a bias and filters, that gives one row."""
    graph = (
        formula.graph(*chosen) if options.get("bias") is None else formula.graph("bias", *chosen)
    )
    return apply(graph, inputs, {"temperature": temperature, **chosen}, axis, **options)[0]
