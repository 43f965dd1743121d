"""Check what indexes a row: a constant, a row value, a row of ids, or a selection's `k`.

Indices on the host are checked at every call. On a GPU, a bad one gives NaN.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import HOST
from ..graph.nodes import MOST_SELECTED, WIDEST, Graph, Node, is_computed
from ..job import INTEGERS
from ..launcher import example, on_host
from ..layout import resolve_axes
from . import arguments
from .arguments import ArgumentTypeError, Input, check_between, host_values
from .describe import common_shape, shape_of


def checked(
    graph: Graph,
    inputs: Mapping[str, Input],
    values: Mapping[str, Any],
    axis: Any,
    starts: np.ndarray | None,
) -> Mapping[str, Any]:
    """The values, with those that index a row converted once. `starts` are those of sequences."""
    if not (_given_indices(graph) or graph.has_places):
        return values
    shape, values = shape_of(graph, inputs, axis), dict(values)
    axes = resolve_axes(axis, len(shape))
    if len(axes) > 1:
        raise ValueError(f"axis is {axes}, but must be a single axis for a formula that indexes")
    for index, like in _given_indices(graph):
        if index.op == "position":
            name, found = f"the index in [{index.data}]", index.data
        else:
            name, found = graph.public.get(index.data, index.data), values[index.data]
        if type(example(found)) is not int:
            taken, found = arguments.integers(name, found)  # None for those on a GPU
            values[index.data] = taken.array
        ignored = _ignored(graph, index, values) if index.op == "integer" else None
        if found is not None and starts is not None:
            on_host(_check_index_in_sequences, name, found, starts, len(shape), ignored)
        elif found is not None:
            width = shape_of(graph, inputs, axis, like)[axes[0]] if axes else 1
            on_host(_check_index, name, found, width, ignored)
    return values


@functools.lru_cache(maxsize=256)
def _given_indices(graph: Graph) -> list[tuple[Node, Any]]:
    """Each constant or row value that indexes a row, with the row's width if there are several."""
    found = {
        (each.args[-1], graph.widths.get(each.width or each.args[0].width or "")): None
        for each in graph.find("pick", "is_column")
    }
    return [pair for pair in found if not is_computed(pair[0])]


def _ignored(graph: Graph, index: Node, values: Mapping[str, Any]) -> Any:
    """The value of an index that the graph ignores, such as -100, or None."""
    leaf = {each.args[0]: each.args[1] for each in graph.find("is_ignored")}.get(index)
    return leaf and values.get(leaf.data, leaf.data)


def ids_of(graph: Graph) -> dict[Node, Node]:
    """The gathers whose ids are an input as it is, each with that input."""
    gathers = graph.find("gather") if graph.has_short_rows else ()
    return {each: each.args[1] for each in gathers if each.args[1].op == "input"}


def checked_short_rows(
    graph: Graph, inputs: Mapping[str, Input], values: Mapping[str, Any], axis: Any, offsets: Any
) -> dict[str, Input]:
    """Check each selection and gather. It gives the rows of ids, on the first row's device."""
    if offsets is not None:
        raise ValueError(f"offsets is given, but {graph.name} has short rows: use lengths=")

    def width_of(row: Node) -> int:
        shape = shape_of(graph, inputs, axis, row.width)
        return shape[resolve_axes(axis, len(shape))[0]]

    for each in graph.find("top_ids", "gather"):
        count, width = width_of(each), width_of(each.args[0])
        if width > WIDEST:
            raise ValueError(f"a row has {width} entries, but may have up to {WIDEST} to index")
        if each.op == "top_ids" and count > width and not graph.lists_numbers:
            raise ValueError(f"k is {count}, but must be at most {width}, the width of a row")
        if count > MOST_SELECTED:
            raise ValueError(f"a row has {count} ids, but may have up to {MOST_SELECTED}")

    widths: dict[Node, list[int]] = {}  # of the rows that each indexes
    for gather, ids in ids_of(graph).items():
        widths.setdefault(ids, []).append(width_of(gather.args[0]))
    for ids, each_width in widths.items():
        name, taken = graph.public[ids.data], inputs[ids.data]
        if taken.dtype not in INTEGERS and 0 not in taken.shape:
            raise ArgumentTypeError(f"{name} is {taken.dtype}, but must be integers")
        if taken.device == HOST:
            skipped = _ignored(graph, ids, values)
            on_host(_check_index, name, host_values(taken), min(each_width), skipped)
    first = next(iter(inputs.values()))
    return {ids.data: arguments.beside(first, inputs[ids.data]) for ids in widths}


def _check_index(name: str, index: Any, width: int, ignored: Any) -> None:
    if type(index) is int and 0 <= index < width:
        return
    if type(ignored) not in (int, type(None)) and np.ndim(ignored):  # one for each row
        index, ignored = np.where(np.equal(index, np.asarray(ignored)), 0, index), None
    message = name + " holds {bad}, but must lie in [0, {width}), within its row"
    check_between(message, np.asarray(index), 0, width - 1, ignored)


def _check_index_in_sequences(
    name: str, index: Any, starts: np.ndarray, axes: int, ignored: Any
) -> None:
    index, widths = np.asarray(index), np.diff(starts).reshape(-1, *[1] * (axes - 1))
    common_shape([(name, index.shape), ("the sequences", widths.shape)])
    if (outside := ((index < 0) | (index >= widths)) & (index != ignored)).any():
        bad, width = (np.broadcast_to(a, outside.shape)[outside][0] for a in (index, widths))
        _check_index(name, int(bad), int(width), None)
