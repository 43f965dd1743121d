"""Apply a graph to arrays: check its row values and the options that all calls share, and run it.

Values on the host are checked at every call. On a GPU that would mean waiting, so a bad one there
makes its row NaN.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import HOST, Array
from ..graph.nodes import (
    MOST_SELECTED,
    WIDEST,
    Graph,
    Node,
    Width,
    converting,
    is_computed,
    nan_if_rounded,
)
from ..job import FLOATS, INTEGERS, ONE, Scalars
from ..launcher import example, on_host
from ..layout import Shape, resolve_axes
from ..reference import valid_bias
from . import arguments
from .arguments import INT64, ArgumentTypeError, Input, first_outside, host_values
from .call import DEFAULTS, run
from .describe import HandWritten, Request, Widths, common_shape
from .staged import run_stages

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
    if graph.has_short_rows:
        assert isinstance(graph, Graph)
        inputs |= _checked_short_rows(graph, inputs, values, axis, offsets)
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
        scalars = scalars._replace(
            seed=arguments.random_word(first, inputs, "seed", "seed", seed),
            offset=arguments.random_word(first, inputs, "counter", "offset", offset),
        )
    if fields.get("broadcasts") if check_indices is None else check_indices:
        values = _checked_indices(graph, inputs, values, axis, starts)
    dtype, numbers = None if dtype is None else arguments.result_type(dtype), {}
    check_biases(graph, {name: values[name] for name in graph.reads})
    for name in graph.reads:
        value = _row_value(graph, name, values[name])
        if name in graph.exact and not _computes_in_float64(graph, inputs, dtype):
            _check_exact(graph.public.get(name, name), values[name])
        if type(value) is Input:
            inputs[name] = arguments.beside(first, value)
        else:
            numbers[name] = value

    unchecked = (name for name in graph.exact if name in inputs and inputs[name].device != HOST)
    integers = tuple(name for name in unchecked if inputs[name].dtype in INTEGERS)
    if integers and not _computes_in_float64(graph, inputs, dtype):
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


def shape_of(graph: Operation, inputs: Mapping[str, Input], axis: Any, like: Any = None) -> Shape:
    """What the inputs broadcast to. With short rows, those of the width that `like` names, or by
    default those that a mask applies to."""
    if isinstance(graph, Graph) and graph.has_short_rows:
        widths = Widths(graph, {name: inputs[name].shape for name in graph.inputs}, axis)
        return widths.shapes[graph.widths[like] if like else widths.masked]
    return common_shape([(graph.public.get(n, n), inputs[n].shape) for n in graph.inputs])


# What takes part in a row


def check_biases(graph: Operation, operands: Mapping[str, Any]) -> None:
    """Those of the operands that a formula passes on as a softmax's `bias`."""
    for name in graph.biases:
        if name in operands:
            valid_bias(arguments.take(graph.public[name], operands[name]).dtype)


def _lengths(lengths: Any, first: Input, shape: Shape, axis: Any) -> Input:
    taken, known = arguments.integers("lengths", lengths)
    if known is not None:
        width = math.prod(shape[a] for a in resolve_axes(axis, len(shape)))
        arguments.within("lengths", known, width, "the width of a row")
    return arguments.beside(first, taken)


def _offsets(offsets: Any, first: Input, shape: Shape) -> tuple[Input, np.ndarray | None]:
    """With their values, when they are on the host."""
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
    if name in graph.conditions:
        check_condition(public, arguments.take(public, value).dtype)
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


def check_condition(name: str, dtype: str) -> None:
    """For a row value in `Graph.conditions`."""
    if dtype != "bool":
        raise TypeError(
            f"{name} is {dtype}, but must be boolean beside &, |, ^ and ~. Write ({name} != 0), "
            "or do the bit arithmetic before the call"
        )


def check_row_conditions(graph: Operation, rows: Mapping[str, Any]) -> None:
    """For the rows in `Graph.conditions`."""
    for name in filter(rows.__contains__, graph.conditions):
        if (dtype := arguments.take(public := graph.public[name], rows[name]).dtype) != "bool":
            raise TypeError(
                f"{public} is {dtype}, but must be boolean beside &, |, ^ and ~, as where= and in "
                f"x[{public}]. A row of ids must hold integers"
            )


def _computes_in_float64(graph: Operation, inputs: Mapping[str, Input], dtype: str | None) -> bool:
    return graph.in_float64 or "float64" in (dtype, *(inputs[name].dtype for name in graph.inputs))


def _check_exact(name: str, value: Any) -> None:
    """For a row value in `Graph.exact`, beside float32 arithmetic."""
    if type(example(value)) is not float:
        taken = arguments.take(name, value)
        if taken.device == HOST and taken.dtype in INTEGERS:
            on_host(_check_small, name, host_values(taken))


def _check_small(name: str, values: np.ndarray) -> None:
    if (bad := first_outside(values, 1 - WIDEST, WIDEST - 1)) is not None:
        raise ValueError(
            f"{name} holds {bad}, but float32 arithmetic holds integers exactly only below "
            f"{WIDEST}: subtract or compare them before the call"
        )


def _check_bounds(name: str, value: Any, low: float, high: float, whole: bool) -> None:
    kind = type(example(value))
    if (kind is int or (kind is float and not whole)) and low <= value <= high:
        return
    taken = arguments.take(name, value)
    if whole and taken.dtype not in INTEGERS and 0 not in taken.shape:
        raise ArgumentTypeError(f"{name} is {taken.dtype}, but must be an integer")
    if taken.device == HOST and taken.dtype in FLOATS + INTEGERS:
        on_host(_check_between, name, host_values(taken), low, high)


def _check_between(name: str, values: np.ndarray, low: float, high: float) -> None:
    if (bad := first_outside(values, low, high)) is not None:
        raise ValueError(f"{name} is {bad}, but must lie in [{low:g}, {high:g}]")


def _checked_indices(
    graph: Operation,
    inputs: Mapping[str, Input],
    values: Mapping[str, Any],
    axis: Any,
    starts: np.ndarray | None,
) -> Mapping[str, Any]:
    """The values, with those that index a row converted once. `starts` are those of sequences."""
    if not (graph.picks or graph.positions or graph.has_places):
        return values
    shape, values = shape_of(graph, inputs, axis), dict(values)
    axes = resolve_axes(axis, len(shape))
    if len(axes) > 1:
        raise ValueError(f"axis is {axes}, but must be a single axis for a formula that indexes")
    known: dict[str, Any] = {}  # the indices that are on the host
    for name in graph.picks:
        known[name] = values[name]
        if type(example(known[name])) is not int:
            taken, known[name] = arguments.integers(graph.public.get(name, name), values[name])
            values[name] = taken.array
    assert isinstance(graph, Graph)
    for index, width in _given_indices(graph):
        if index.op == "position":
            name, found, ignored = f"the index in [{index.data}]", index.data, None
        else:
            name, found = graph.public.get(index.data, index.data), known[index.data]
            ignored = (other := graph.picks[index.data]) and values.get(other.data, other.data)
        if found is not None and starts is not None:
            on_host(_check_index_in_sequences, name, found, starts, len(shape), ignored)
        elif found is not None:
            size = shape_of(graph, inputs, axis, width)[axes[0]] if axes else 1
            on_host(_check_index, name, found, size, ignored)
    return values


@functools.lru_cache(maxsize=256)
def _given_indices(graph: Graph) -> list[tuple[Node, Width | None]]:
    """Each constant or row value that indexes a row, with the row's width if there are several."""
    found = [
        (each.args[-1], each.data or each.args[0].width) for each in graph.find("pick", "is_column")
    ]
    given = ((index, graph.widths.get(width)) for index, width in found if not is_computed(index))
    return list(dict.fromkeys(given))


def ids_of(graph: Graph) -> set[str]:
    """The inputs that index a row as they are."""
    gathers = graph.find("gather") if graph.has_short_rows else ()
    return {each.args[1].data for each in gathers if each.args[1].op == "input"}


def _checked_short_rows(
    graph: Graph, inputs: Mapping[str, Input], values: Mapping[str, Any], axis: Any, offsets: Any
) -> dict[str, Input]:
    """Check each selection and gather. It gives the rows of ids, on the first row's device."""
    if offsets is not None:
        raise ValueError(
            f"offsets is given, but {graph.name} needs rows of one length: use lengths="
        )
    widths = Widths(graph, {name: inputs[name].shape for name in graph.inputs}, axis)
    ignored = {each.args[0]: each.args[1].data for each in graph.find("is_ignored")}
    moved = {}
    for each in graph.find("top_ids", "gather"):
        shapes = (widths.shapes[graph.widths[x.width or ""]] for x in (each, each.args[0]))
        count, width = (shape[widths.axis] for shape in shapes)
        if width > WIDEST:
            raise ValueError(
                f"a row has {width} tokens, but may have up to {WIDEST} to choose from"
            )
        if each.op == "top_ids" and count > width and not graph.lists_numbers:
            raise ValueError(f"k is {count}, but must be at most {width}, the width of a row")
        if count > MOST_SELECTED:
            raise ValueError(f"a row has {count} ids, but may have up to {MOST_SELECTED}")
        if each.op == "gather" and (ids := each.args[1]).op == "input" and ids.data not in moved:
            name, taken = graph.public[ids.data], inputs[ids.data]
            if taken.dtype not in INTEGERS and 0 not in taken.shape:
                raise ArgumentTypeError(f"{name} is {taken.dtype}, but must be integers")
            if taken.device == HOST:
                skipped = values.get(ignored.get(ids), ignored.get(ids))  # type: ignore[arg-type]
                on_host(_check_index, name, host_values(taken), width, skipped)
            moved[ids.data] = arguments.beside(next(iter(inputs.values())), taken)
    return moved


def _check_index(name: str, index: Any, width: int, ignored: Any) -> None:
    if type(index) is int and 0 <= index < width:
        return
    if type(ignored) not in (int, type(None)) and np.ndim(ignored):  # one for each row
        index, ignored = np.where(np.equal(index, np.asarray(ignored)), 0, index), None
    if (bad := first_outside(np.asarray(index), 0, width - 1, ignored)) is not None:
        raise ValueError(f"{name} holds {bad}, but must lie in [0, {width}), within its row")


def _check_index_in_sequences(
    name: str, index: Any, starts: np.ndarray, axes: int, ignored: Any
) -> None:
    index, widths = np.asarray(index), np.diff(starts).reshape(-1, *[1] * (axes - 1))
    common_shape([(name, index.shape), ("the sequences", widths.shape)])
    if (outside := ((index < 0) | (index >= widths)) & (index != ignored)).any():
        bad, width = (np.broadcast_to(a, outside.shape)[outside][0] for a in (index, widths))
        _check_index(name, int(bad), int(width), None)
