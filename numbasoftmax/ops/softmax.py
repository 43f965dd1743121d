"""Softmax, log-softmax, their gradients and logsumexp, along an axis or over packed sequences."""

import math
from typing import Any

import numpy as np

from ..arrays import Array
from ..formulas import logits
from ..formulas import softmax as formulas
from ..formulas.sampling import filtered
from ..graph import softmaxes as traced
from ..graph.mistakes import refuse
from ..graph.tracing import Value
from ..job import ONE
from .arguments import Axis, beside, filters, floats, is_plain_number, result_type, sequence_axis
from .describe import common_type
from .dispatch import launched
from .formula import built_in


def _normalised(name: str, x: Any, axis: Axis, bias: Any, **options: Any) -> Any:
    """`softmax` or `log_softmax`. Inside a formula, the filters turn what they drop to -inf."""
    if type(x) is not Value:
        axis = sequence_axis(axis, options["offsets"])
        return built_in(getattr(formulas, name)).apply(x, bias, axis=axis, **options)[0]
    normalise = getattr(traced, name)
    if "top_k" not in options:
        return normalise(x, axis, bias=bias, **options)
    settings = [x.trace.take(options.pop(name)) for name in ("top_k", "top_p", "min_p")]
    temperature, mask = x.trace.take(options.pop("temperature")), options.pop("mask")
    if bias is not None:
        x, mask = traced.tempered_logits(x, axis, temperature, mask, bias)
        temperature = x.trace.take(1)
    elif mask is not None:
        x = np.where(mask, x, -math.inf)
    kept = filtered(x, temperature, *settings)
    result = normalise(kept, axis, temperature=temperature, mask=mask, **options)
    return np.where(kept == -math.inf, result.detach(), result)  # a dropped token's is a constant


@launched("axis")
def softmax(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = ONE,
    mask: Array | None = None,
    bias: Array | None = None,
    lengths: Array | None = None,
    causal: bool | str = False,
    offsets: Array | None = None,
    dtype: Any = None,
    out: Array | None = None,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
) -> Array:
    """`exp(z) / sum(exp(z))` along `axis`, where `z = x / temperature + bias`.

    `mask` (True takes part), `lengths` (how many leading entries do) and `causal` intersect. A
    masked entry gives 0. `dtype` sets the type of the result, and `out` may be `x` itself. With
    `top_k`, `top_p` or `min_p`, it is the distribution that `sample` draws from.

    >>> softmax([0.0, 0.0, 9.0], mask=[True, True, False])
    array([0.5, 0.5, 0. ])
    """
    options = {"temperature": temperature, "mask": mask, "lengths": lengths, "causal": causal}
    options |= {"offsets": offsets, "dtype": dtype, "out": out, **filters(top_k, top_p, min_p)}
    return _normalised("softmax", x, axis, bias, **options)


@launched("axis")
def log_softmax(
    x: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = ONE,
    mask: Array | None = None,
    bias: Array | None = None,
    lengths: Array | None = None,
    causal: bool | str = False,
    offsets: Array | None = None,
    dtype: Any = None,
    out: Array | None = None,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
) -> Array:
    """`z - log(sum(exp(z)))`, with the options of `softmax`. A masked entry gives -inf.

    It stays accurate near 0:

    >>> f"{log_softmax([20.0, 0.0])[0]:.6e}"
    '-2.061154e-09'
    """
    options = {"temperature": temperature, "mask": mask, "lengths": lengths, "causal": causal}
    options |= {"offsets": offsets, "dtype": dtype, "out": out, **filters(top_k, top_p, min_p)}
    return _normalised("log_softmax", x, axis, bias, **options)


@launched("axis")
def softmax_backward(
    dy: Array,
    y: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = ONE,
    mask: Array | None = None,
    lengths: Array | None = None,
    causal: bool | str = False,
    offsets: Array | None = None,
    dtype: Any = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """`y * (dy - sum(dy * y)) / temperature`: the gradient of `x`, where `y = softmax(x)`.

    With `accumulate` it is added to `out`.

    >>> softmax_backward([1.0, 0.0], [0.5, 0.5])
    array([ 0.25, -0.25])
    """
    options = {"temperature": temperature, "mask": mask, "lengths": lengths, "causal": causal}
    options |= {"offsets": offsets, "dtype": dtype, "out": out, "accumulate": accumulate}
    axis = sequence_axis(axis, offsets)
    return built_in(formulas.softmax_backward).apply(y, dy, axis=axis, **options)[0]


@launched("axis")
def log_softmax_backward(
    dy: Array,
    y: Array,
    axis: Axis = -1,
    *,
    temperature: float | Array = ONE,
    mask: Array | None = None,
    lengths: Array | None = None,
    causal: bool | str = False,
    offsets: Array | None = None,
    dtype: Any = None,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """`(dy - exp(y) * sum(dy)) / temperature`: the gradient of `x`, where `y = log_softmax(x)`.

    >>> log_softmax_backward([1.0, 0.0], log_softmax([3.0, 3.0]))
    array([ 0.5, -0.5])
    """
    options = {"temperature": temperature, "mask": mask, "lengths": lengths, "causal": causal}
    options |= {"offsets": offsets, "dtype": dtype, "out": out, "accumulate": accumulate}
    axis = sequence_axis(axis, offsets)
    return built_in(formulas.log_softmax_backward).apply(y, dy, axis=axis, **options)[0]


@launched("axis")
def logsumexp(
    x: Array,
    axis: Axis = -1,
    *,
    keepdims: bool = False,
    mask: Array | None = None,
    b: Array | None = None,
    return_sign: bool = False,
    offsets: Array | None = None,
    dtype: Any = None,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """`log(sum(b * exp(x)))` along `axis`, in one read. A row with nothing in it gives -inf.

    With `return_sign` it gives the logarithm of the sum's size, and its sign. Without, a negative
    sum gives NaN.

    >>> logsumexp([[1000.0, 1000.0]]).round(4)
    array([1000.6931])
    >>> logsumexp([0.0, 0.0], b=[1, -2], return_sign=True)[1]
    array(-1.)
    """
    options: dict[str, Any] = {"keepdims": keepdims, "mask": mask, "offsets": offsets, "out": out}
    weighted = built_in(logits.signed_logsumexp if return_sign else logits.weighted_logsumexp)
    is_plain = b is None and not return_sign
    if type(x) is Value or type(b) is Value:
        if not (dtype is offsets is out is None):
            refuse("this option has no meaning inside a formula", "it in the formula's own call")
        if is_plain:
            return traced.logsumexp(x, axis, mask).keeping_dims(keepdims)
        return weighted(x, b, axis=axis, **options)

    taken = floats("x", x)
    types = [taken.dtype]
    if b is not None and not is_plain_number(b):
        b, layout = beside(taken, floats("b", b))
        types.append(layout.dtype)
    dtype = common_type(types) if dtype is None else result_type(dtype)
    if is_plain:
        options |= {"axis": sequence_axis(axis, offsets), "row_dtype": dtype}
        return built_in(formulas.logsumexp).apply(taken.array, **options)[0]
    return weighted(taken.array, b, axis=axis, dtype=dtype, **options)


@launched()
def sequence_softmax(
    x: Array, offsets: Array, *, temperature: float | Array = ONE, out: Array | None = None
) -> Array:
    """The softmax of each `x[offsets[i]:offsets[i + 1]]` along axis 0. Other axes are heads.

    >>> sequence_softmax([3.0, 7.0, 7.0], [0, 1, 1, 3])
    array([1. , 0.5, 0.5])
    """
    return softmax(x, offsets=_given(offsets), temperature=temperature, out=out)


@launched()
def sequence_softmax_backward(
    dy: Array,
    y: Array,
    offsets: Array,
    *,
    temperature: float | Array = ONE,
    out: Array | None = None,
) -> Array:
    """The gradient of `x`, where `y = sequence_softmax(x, offsets)`.

    >>> sequence_softmax_backward([5.0, 1.0, 0.0], [1.0, 0.5, 0.5], [0, 1, 3])
    array([ 0.  ,  0.25, -0.25])
    """
    return softmax_backward(dy, y, offsets=_given(offsets), temperature=temperature, out=out)


def _given(offsets: Array) -> Array:
    if offsets is None:
        raise ValueError("offsets is None, but must be integers")
    return offsets
