"""A formula's `reference`: its options, in NumPy on the host."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from ..graph.evaluate import Array, evaluate
from ..graph.nodes import Graph
from ..layout import resolve_axes
from ..reference import log_softmax
from .arguments import hashable_axis, host_values, take
from .describe import Widths


def reference(
    graph: Graph,
    rows: Sequence[Any],
    values: Mapping[str, Any],
    axis: Any,
    keepdims: bool,
    mask: Any,
    offsets: Any,
) -> list[Array]:
    """The graph's results. It checks nothing: an index outside the row gives NaN, as on a GPU."""
    arrays = [_array(row) for row in (*rows, True if mask is None else mask)]
    numbers = {name: _array(values[name]) for name in graph.values}
    if graph.has_short_rows:
        if offsets is not None:
            raise ValueError(f"offsets is given, but {graph.name} needs rows of one length")
        widths = _widths(graph, rows, axis)
        groups = [*(graph.widths[name] for name in graph.inputs), widths.masked]
        shapes = [widths.shapes[each] for each in groups]
        shapes[-1] = widths.kept if mask is None else shapes[-1]
        *rows, keep = map(np.broadcast_to, arrays, shapes)
    else:
        *rows, keep = np.broadcast_arrays(*arrays)
    if offsets is None:
        return _dense(graph, rows, numbers, keep, hashable_axis(axis), keepdims)
    starts = _array(offsets)
    shape = (len(starts) - 1, *keep.shape[1:])
    numbers = {name: np.broadcast_to(value, shape) for name, value in numbers.items()}
    own = {name: graph.types[name] for name in graph.integers}
    results = [
        np.empty(keep.shape if name in graph.rows else shape, own.get(name))
        for name in graph.results
    ]
    for k, (start, stop) in enumerate(pairwise(starts)):
        mine = {name: value[k] for name, value in numbers.items()}
        parts = _dense(graph, [row[start:stop] for row in rows], mine, keep[start:stop], 0, False)
        for name, result, part in zip(graph.results, results, parts, strict=True):
            result[slice(start, stop) if name in graph.rows else k] = part
    return results


def limited(
    graph: Graph, rows: Sequence[Any], axis: Any, mask: Any, offsets: Any, lengths: Any, causal: Any
) -> Array:
    """The mask, without what `lengths` and `causal` leave out."""
    if offsets is not None:
        raise ValueError("lengths or causal is given, but must not be beside offsets: use mask=")
    if graph.has_short_rows:
        shape = (widths := _widths(graph, rows, axis)).shapes[widths.masked]
    else:
        shape = np.broadcast_shapes(*(_array(row).shape for row in rows))
    given = {"mask": mask, "lengths": lengths}
    options = {name: _array(each) for name, each in given.items() if each is not None}
    return np.isfinite(log_softmax(np.zeros(shape), axis, causal=causal, **options))


def _widths(graph: Graph, rows: Sequence[Any], axis: Any) -> Widths:
    shapes = {name: _array(row).shape for name, row in zip(graph.inputs, rows, strict=True)}
    return Widths(graph, shapes, hashable_axis(axis))


def _array(given: Any) -> Array:
    return host_values(take("an argument", given))


def _dense(
    graph: Graph,
    rows: Sequence[Array],
    values: Mapping[str, Array],
    keep: Array,
    axis: Any,
    keepdims: bool,
) -> list[Array]:
    axes = resolve_axes(axis, keep.ndim)
    last = range(keep.ndim - len(axes), keep.ndim)
    dropped = tuple(n for a, n in enumerate(keep.shape) if a not in axes)
    kept = tuple(1 if a in axes else n for a, n in enumerate(keep.shape))
    inner = tuple(keep.shape[a] for a in axes)

    def flat(array: Array) -> Array:
        return np.moveaxis(array, axes, last).reshape(*dropped, prod(array.shape[a] for a in axes))

    operands = {name: flat(row) for name, row in zip(graph.inputs, rows, strict=True)}
    for name, value in values.items():
        whole = value if value.shape == dropped else np.broadcast_to(value, kept)
        operands[name] = whole.reshape(*dropped, 1)
    return [
        np.moveaxis(result.reshape(dropped + inner) if len(axes) != 1 else result, last, axes)
        if name in graph.rows
        else result.reshape(kept if keepdims else dropped).copy()
        for name, result in evaluate(graph, operands, flat(keep)).items()
    ]
