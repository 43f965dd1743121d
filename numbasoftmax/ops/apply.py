"""Apply a graph to arrays: check its row values and options, and run it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..arrays import HOST, Array
from ..graph.nodes import Graph
from ..job import FLOATS, INTEGERS, Scalars
from ..layout import Shape, resolve_axes
from . import arguments
from .arguments import Input, layout_of
from .call import DEFAULTS, run
from .describe import ArgumentTypeError, Request, common_shape
from .masks import add_masks, add_offsets, valid_causal


def apply(
    graph: Graph,
    inputs: dict[str, Input],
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
    dropout: Scalars | None = None,
    runner: Callable[..., list[Array]] = run,
    **fields: Any,
) -> list[Array]:
    """The graph's results. The `fields` are those of `Request`.

    Each test here lets a plain call skip an option's checks.
    """
    scalars, scaled, starts = dropout or scalars, False, None
    if type(axis) is not int:
        axis = arguments.hashable_axis(axis)
    if mask is not None or bias is not None or lengths is not None:
        add_masks(inputs, axis, mask, bias, lengths)
    if offsets is not None:
        starts = add_offsets(inputs, shape_of(graph, inputs), offsets)
    if divisor := graph.temperature:
        temperature = divisor.data if divisor.is_constant else values[divisor.data]
        if type(temperature) is not float or temperature != 1 or graph.selects:
            scalars = Scalars(_add_temperature(inputs, temperature), *scalars[1:])
            scaled = scalars.temperature != 1 or "temperature" in inputs or graph.selects
    numbers = {}
    for name in graph.reads:
        number = _add_value(graph, inputs, name, values[name])
        if number is not None:
            numbers[name] = number
    if fields.get("broadcasts") and (graph.picks or graph.positions):
        _check_indices(graph, inputs, values, axis, starts)
    if accumulate and out is None:
        raise ValueError("out is None, but must be an array when accumulate is True")
    request = Request(
        graph,
        axis,
        (),
        scaled,
        causal is not False and valid_causal(causal),
        None if dtype is None else arguments.result_type(dtype),
        bool(accumulate),
        dropout is not None,
        keepdims=bool(keepdims),
        numbers=tuple(numbers),
        **fields,
    )
    return runner(request, inputs, scalars, out, list(numbers.values()))


def shape_of(graph: Graph, inputs: dict[str, Input]) -> Shape:
    """What the inputs broadcast to."""
    return common_shape(
        [(graph.public.get(n, n), layout_of(inputs[n][1]).shape) for n in graph.inputs]
    )


def _add_temperature(inputs: dict[str, Input], temperature: Any) -> float:
    """A number comes back checked. An array joins `inputs`, after the bias."""
    biased = "bias" in inputs
    if arguments.is_number(temperature):
        return arguments.valid_temperature(float(temperature), biased)
    array, signature = taken = arguments.floats("temperature", temperature)
    layout = layout_of(signature)
    if layout.device == HOST and 0 not in layout.shape:
        with np.errstate(invalid="ignore"):
            for extreme in (array.min(), array.max()):
                arguments.valid_temperature(float(extreme), biased)
    inputs["temperature"] = arguments.beside(next(iter(inputs.values())), taken)
    return 1.0


def _add_value(graph: Graph, inputs: dict[str, Input], name: str, value: Any) -> float | None:
    """A number comes back as it is. An array joins `inputs`."""
    public = graph.public.get(name, name)
    if name in graph.bounds:
        _check_bounds(public, value, *graph.bounds[name])
    if name in graph.indices:
        if type(value) is int:
            return arguments.whole(public, value, -(2**63), 2**63)
        taken = arguments.integers(public, value)[0]
    elif type(value) is float or arguments.is_number(value):
        return float(value)
    else:
        taken = arguments.take(public, value)
        if (dtype := layout_of(taken[1]).dtype) not in (*FLOATS, *INTEGERS, "bool"):
            raise TypeError(f"{public} is {dtype}, but must be a number or an array of numbers")
    inputs[name] = arguments.beside(next(iter(inputs.values())), taken)
    return None


def _check_bounds(name: str, value: Any, low: float, high: float, whole: bool) -> None:
    """Those on the host. On a GPU, a value outside them spoils its row."""
    if (type(value) is int or (type(value) is float and not whole)) and low <= value <= high:
        return
    taken = arguments.take(name, value)
    layout = layout_of(taken[1])
    if whole and layout.dtype not in INTEGERS and 0 not in layout.shape:
        raise ArgumentTypeError(f"{name} is {layout.dtype}, but must be an integer")
    if layout.device == HOST and layout.dtype in FLOATS + INTEGERS:
        known = arguments.on_host(taken)
        if (outside := ~((known >= low) & (known <= high))).any():
            raise ValueError(f"{name} is {known[outside][0]}, but must lie in [{low:g}, {high:g}]")


def _check_indices(
    graph: Graph,
    inputs: dict[str, Input],
    values: Mapping[str, Any],
    axis: Any,
    starts: np.ndarray | None,
) -> None:
    """Those on the host. On a GPU, an index outside its row gives NaN."""
    shape = shape_of(graph, inputs)
    axes = resolve_axes(axis, len(shape))
    if len(axes) > 1:
        raise ValueError(f"axis is {axes}, but must be a single axis for a formula that indexes")
    widths: Any = shape[axes[0]] if axes else 1
    if starts is not None:
        widths = np.diff(starts).reshape(-1, *[1] * (len(shape) - 1))
    indices = {f"the index in [{place}]": (np.asarray(place), None) for place in graph.positions}
    for name, ignored in graph.picks.items():
        public = graph.public.get(name, name)
        if (known := arguments.integers(public, values[name])[1]) is not None:
            indices[public] = known, ignored and values.get(ignored.data, ignored.data)  # type: ignore[assignment]
    for name, (index, ignored_index) in indices.items():
        if starts is not None:
            common_shape([(name, index.shape), ("the sequences", widths.shape)])
        outside = ((index < 0) | (index >= widths)) & (index != ignored_index)
        if outside.any():
            bad, width = (np.broadcast_to(a, outside.shape)[outside][0] for a in (index, widths))
            raise ValueError(f"{name} holds {bad}, but must lie in [0, {width}), within its row")
