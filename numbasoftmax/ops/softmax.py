"""Softmax, log-softmax, their gradients, and logsumexp."""

from typing import Any

from ..arrays import Array, dtype_name
from ..job import FLOATS, Scalars
from .arguments import Input, floats, hashable_axis
from .call import DEFAULTS, run, run_plain
from .describe import Request
from .masks import add_masks, add_temperature, valid_causal

Axis = int | tuple[int, ...] | None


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
) -> Array:
    """`exp(z) / sum(exp(z))` along `axis`, where `z = x / temperature + bias`.

    `mask` (True takes part), `lengths` (how many leading entries do) and `causal` intersect. A
    masked entry gives 0. `dtype` sets the type of the result, and `out` may be `x` itself.

    >>> softmax([0.0, 0.0, 9.0], mask=[True, True, False])
    array([0.5, 0.5, 0. ])
    """
    plain = mask is bias is lengths is dtype is None and causal is False
    if plain and type(axis) is int and type(temperature) is float and temperature == 1:
        return run_plain("softmax", x, axis, out)
    options = temperature, mask, bias, lengths, causal, out, dtype
    return rows("softmax", {"x": floats("x", x)}, axis, *options)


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
) -> Array:
    """`z - log(sum(exp(z)))`, with the options of `softmax`. A masked entry gives -inf.

    It stays accurate near 0:

    >>> f"{log_softmax([20.0, 0.0])[0]:.6e}"
    '-2.061154e-09'
    """
    plain = mask is bias is lengths is dtype is None and causal is False
    if plain and type(axis) is int and type(temperature) is float and temperature == 1:
        return run_plain("log_softmax", x, axis, out)
    options = temperature, mask, bias, lengths, causal, out, dtype
    return rows("log_softmax", {"x": floats("x", x)}, axis, *options)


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
    inputs = {"x": floats("y", y), "dy": floats("dy", dy)}
    options = temperature, mask, None, lengths, causal, out, None, accumulate
    return rows("softmax_backward", inputs, axis, *options)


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
    inputs = {"x": floats("y", y), "dy": floats("dy", dy)}
    options = temperature, mask, None, lengths, causal, out, None, accumulate
    return rows("log_softmax_backward", inputs, axis, *options)


def logsumexp(
    x: Array, axis: Axis = -1, *, keepdims: bool = False, mask: Array | None = None
) -> Array:
    """`log(sum(exp(x)))` along `axis`, in one read. A row with nothing in it gives -inf.

    >>> logsumexp([[1000.0, 1000.0]]).round(4)
    array([1000.6931])
    """
    inputs, axis = {"x": floats("x", x)}, hashable_axis(axis)
    add_masks(inputs, axis, mask, None, None)
    return run(Request("logsumexp", axis, ("result",), keepdims=bool(keepdims)), inputs)[0]


def rows(
    operation: str,
    inputs: dict[str, Input],
    axis: Any,
    temperature: Any,
    mask: Any,
    bias: Any,
    lengths: Any,
    causal: Any,
    out: Any,
    dtype: Any = None,
    accumulate: bool = False,
    dropout: Scalars | None = None,
) -> Array:
    """Any softmax over rows. Each test here lets a plain call skip an option's checks."""
    scalars, scaled = dropout or DEFAULTS, False
    if type(axis) is not int:
        axis = hashable_axis(axis)
    if mask is not None or bias is not None or lengths is not None:
        add_masks(inputs, axis, mask, bias, lengths)
    if type(temperature) is not float or temperature != 1:
        scalars = Scalars(add_temperature(inputs, temperature), *scalars[1:])
        scaled = scalars.temperature != 1 or "temperature" in inputs
    if causal is not False:
        causal = valid_causal(causal)
    if dtype is not None:
        dtype = _result_type(dtype)
    if accumulate and out is None:
        raise ValueError("out is None, but must be an array when accumulate is True")
    random = dropout is not None
    request = Request(operation, axis, ("out",), scaled, causal, dtype, bool(accumulate), random)
    return run(request, inputs, scalars, out)[0]


def _result_type(dtype: Any) -> str:
    try:
        if (name := dtype_name(dtype)) in FLOATS:
            return name
    except TypeError:
        pass
    raise TypeError(f"dtype is {dtype!r}, but must be one of {', '.join(FLOATS)}")
