"""Apply a graph to arrays: check its row values and the options that all calls share, and run it.

Values on the host are checked at every call. On a GPU that would mean waiting, so a bad one there
makes its row NaN.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import HOST, Array
from ..graph.nodes import WIDEST, Graph, converting, nan_if_rounded
from ..job import FLOATS, INTEGERS, ONE, Scalars
from ..launcher import example, on_host
from ..layout import Shape, resolve_axes
from ..reference import valid_bias
from . import arguments, indices
from .arguments import INT64, ArgumentTypeError, Input, check_between, host_values
from .call import DEFAULTS, run
from .describe import HandWritten, Request, compute_type, shape_of
from .stages import run_stages

Operation = Graph | HandWritten


def apply(
    graph: Operation,
    inputs: Mapping[str, Input],
    values: Mapping[str, Any],
    axis: Any = -1,
    *,
    mask: Any = None,
    bias: Any = None,
    lengths: Any = None,
    causal: Any = False,
    offsets: Any = None,
    dtype: Any = None,
    keepdims: Any = False,
    accumulate: Any = False,
    out: Any = None,
    scalars: Scalars = DEFAULTS,
    random: bool = False,
    check_indices: bool | None = None,
    **fields: Any,
) -> list[Array]:
    """The graph's results. The `fields` are those of `Request`.

    `random` gives each element a random word from the `scalars`, for dropout. Indices are checked
    against the row's width by default where the inputs broadcast, as those of a user's formula do.
    """
    inputs, scaled, starts = dict(inputs), False, None
    first = next(iter(inputs.values()))
    if type(axis) is not int:
        axis = arguments.hashable_axis(axis)
    if isinstance(graph, Graph) and graph.has_short_rows:
        inputs |= indices.checked_short_rows(graph, inputs, values, axis, offsets)
    if mask is not None:
        inputs["mask"] = arguments.booleans("mask", mask)
    if bias is not None:
        valid_bias((given := arguments.take("bias", bias)).dtype)
        inputs["bias"] = arguments.floats("bias", given.array)
    if lengths is not None and offsets is not None:
        raise ValueError("lengths is given, but must not be beside offsets: use mask=")
    if lengths is not None:
        inputs["lengths"] = _lengths(lengths, first, shape_of(graph, inputs, axis), axis)
    if offsets is not None:
        inputs["offsets"], starts = _offsets(offsets, first, shape_of(graph, inputs, axis))

    if divisor := graph.temperature:
        temperature = divisor.data if divisor.is_constant else values[divisor.data]
        if scaled := temperature is not ONE or graph.selects:
            temperature = checked_temperature(temperature, first, biased=bias is not None)
            if type(temperature) is Input:
                inputs["temperature"] = temperature
            else:
                scalars = Scalars(temperature, *scalars[1:])
    if isinstance(graph, Graph) and graph.draw:
        ndim = len(shape_of(graph, inputs, axis))
        if offsets is not None or resolve_axes(axis, ndim) != (ndim - 1,):
            raise ValueError(f"{graph.name} samples, so its rows must lie along the last axis")
        seed, offset = (values[each] if isinstance(each, str) else each for each in graph.draw)
        scalars = arguments.random_words(first, inputs, scalars, seed, offset)
    checks = fields.get("broadcasts") if check_indices is None else check_indices
    if checks and isinstance(graph, Graph):
        values = indices.checked(graph, inputs, values, axis, starts)
    dtype, numbers = None if dtype is None else arguments.result_type(dtype), {}
    row_types = dtype, *(inputs[name].dtype for name in graph.inputs)
    exact = graph.exact if compute_type(row_types, graph) == "float32" else ()
    check_booleans(graph, {name: values[name] for name in graph.reads})
    for name in graph.reads:
        value = _row_value(graph, name, values[name])
        if name in exact:
            _check_exact(graph.public.get(name, name), values[name])
        if type(value) is Input:
            inputs[name] = arguments.beside(first, value)
        else:
            numbers[name] = value

    unchecked = (name for name in exact if name in inputs and inputs[name].device != HOST)
    if integers := tuple(name for name in unchecked if inputs[name].dtype in INTEGERS):
        assert isinstance(graph, Graph)
        graph = nan_if_rounded(graph, integers)

    if whole := tuple(name for name in graph.inputs if inputs[name].dtype not in FLOATS):
        graph = converting(graph, whole) if isinstance(graph, Graph) else graph

    if accumulate and out is None:
        raise ValueError("out is None, but must be an array when accumulate is True")
    causal = causal is not False and arguments.valid_causal(causal)
    options = scaled, causal, dtype, bool(accumulate), random, bool(keepdims)
    request = Request(graph, axis, *options, numbers=tuple(numbers), **fields)
    runner = run_stages if graph.has_short_rows else run
    return runner(request, inputs, scalars, out, list(numbers.values()))


# What takes part in a row


def _lengths(lengths: Any, first: Input, shape: Shape, axis: Any) -> Input:
    taken, known = arguments.integers("lengths", lengths)
    if known is not None:
        width = math.prod(shape[a] for a in resolve_axes(axis, len(shape)))
        arguments.within("lengths", known, width, "the width of a row")
    return arguments.beside(first, taken)


def _offsets(offsets: Any, first: Input, shape: Shape) -> tuple[Input, np.ndarray | None]:
    """The checked offsets, and their values if they are on the host."""
    if not shape:
        raise ValueError("x has shape (), but must be (total,) or (total, ...)")
    taken, known = arguments.integers("offsets", offsets)
    if len(taken.shape) != 1 or taken.shape == (0,):
        raise ValueError(f"offsets has shape {taken.shape}, but must be (sequences + 1,)")
    if known is not None:
        on_host(_check_offsets, known, shape[0])
    return arguments.beside(first, taken), known


def _check_offsets(offsets: np.ndarray, total: int) -> None:
    if offsets[0] != 0 or offsets[-1] != total:
        raise ValueError(
            f"offsets runs from {offsets[0]} to {offsets[-1]}, but must run from 0 to {total}"
        )
    step = 1 << 16  # compared in pieces, so that the check needs no array of its own size
    for start in range(0, len(offsets), step):
        piece = offsets[start : start + step + 1]
        if (falls := piece[1:] < piece[:-1]).any():
            i = int(falls.argmax())
            raise ValueError(
                f"offsets falls from {piece[i]} to {piece[i + 1]} at index {start + i + 1}, "
                "but must never fall"
            )


# Row values. Each comes back as a number, or as an `Input`.


def checked_temperature(temperature: Any, first: Input, biased: bool = False) -> Any:
    if arguments.is_number(temperature):
        return arguments.valid_temperature(arguments.real("temperature", temperature), biased)
    taken = arguments.floats("temperature", temperature)
    if taken.device == HOST:
        on_host(_check_temperatures, host_values(taken), biased)
    return arguments.beside(first, taken)


def _check_temperatures(values: np.ndarray, biased: bool) -> None:
    if values.size <= arguments.FEW:
        extremes = values.ravel().tolist()
    else:
        with np.errstate(invalid="ignore"):
            extremes = [values.min(), values.max()]
    for each in extremes:
        if not 0 < each < math.inf:
            arguments.valid_temperature(float(each), biased)


def _row_value(graph: Operation, name: str, value: Any) -> Any:
    public = graph.public.get(name, name)
    if name in graph.bounds:
        _check_bounds(public, value, *graph.bounds[name])
    if name in graph.indices:
        if type(example(value)) is int:
            return arguments.whole(public, value, *INT64)
        return arguments.as_integers(public, value)
    if arguments.is_number(value):
        return arguments.real(public, value)
    taken = arguments.take(public, value)
    if taken.dtype not in (*FLOATS, *INTEGERS, "bool"):
        raise TypeError(f"{public} is {taken.dtype}, but must be a number or an array of numbers")
    return taken


def check_booleans(graph: Operation, operands: Mapping[str, Any]) -> None:
    """Of these operands, a condition must be boolean, and a softmax's `bias` must not be."""
    for name in filter(operands.__contains__, (*graph.biases, *graph.conditions)):
        dtype = arguments.take(public := graph.public[name], operands[name]).dtype
        if name in graph.biases:
            valid_bias(dtype)
        if name in graph.conditions and dtype != "bool":
            raise TypeError(
                f"{public} is {dtype}, but must be boolean beside &, |, ^ and ~, as where= and in "
                f"x[{public}]. Write ({public} != 0), or do any bit arithmetic before the call. A "
                "row of ids must hold integers"
            )


def _check_exact(name: str, value: Any) -> None:
    """Refuse an integer on the host that float32 would round, for a value in `Graph.exact`."""
    if type(example(value)) is not float:
        taken = arguments.take(name, value)
        if taken.device == HOST and taken.dtype in INTEGERS:
            message = (
                f"{name} holds {{bad}}, but float32 arithmetic holds integers exactly only below "
                f"{WIDEST}: subtract or compare them before the call"
            )
            on_host(check_between, message, host_values(taken), 1 - WIDEST, WIDEST - 1)


def _check_bounds(name: str, value: Any, low: float, high: float, whole: bool) -> None:
    kind = type(example(value))
    if (kind is int or (kind is float and not whole)) and low <= value <= high:
        return
    taken = arguments.take(name, value)
    if whole and taken.dtype not in INTEGERS and 0 not in taken.shape:
        raise ArgumentTypeError(f"{name} is {taken.dtype}, but must be an integer")
    if taken.device == HOST and taken.dtype in FLOATS + INTEGERS:
        message = f"{name} is {{bad}}, but must lie in [{low:g}, {high:g}]"
        on_host(check_between, message, host_values(taken), low, high)
