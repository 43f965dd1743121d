"""Run a graph's gradient. An operand that was broadcast gets the sum over its copies.

No way of summing uses atomics, so the same call gives the same bits. Each gradient takes the first
of these ways that suits it:

    direct          nothing was broadcast, so the first kernel writes the gradient itself
    by row          the operand is constant along a row, so the first kernel sums each row
    column sums     all rows share it, and a GPU adds up its columns as it writes another gradient
    second kernel   it sums along the other axes, from statistics that the first kernel saves
    full size       the first kernel writes every term, and `partial.total` sums them
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

from ..arrays import HOST, HOST_PHANTOM, Array
from ..gpu.planning.shapes import Tallies, tallied_shape
from ..gpu.runtime import memory
from ..graph.gradients import gradient, seeds_of
from ..graph.mistakes import TooLarge
from ..graph.nodes import Graph, Node, node, result_names
from ..graph.rounds import schedule
from ..graph.saving import MOST_STATISTICS, across_rows, fits, with_results
from ..job import FLOATS, ITEMSIZE
from ..layout import Shape, resolve_axes
from . import partial
from .apply import apply
from .arguments import Input, as_row, floats, hashable_axis, is_plain_number, take
from .describe import common_type, compute_type, shape_of
from .dispatch import is_batch_invariant

Like = tuple[str, Shape]  # an operand's type and shape
Written = tuple[str, Shape | None]  # the same for a kernel's result; None is its usual shape


class _Work(NamedTuple):
    """What a plan depends on, of a call."""

    shape: Shape
    axes: Shape  # of a row
    compute: str  # the type of the arithmetic
    sequenced: bool
    is_limited: bool  # by offsets, lengths or causal, which hold only along the row's own axis
    device: str  # where column sums could run, or `HOST` if they cannot
    column_bytes: int  # of the inputs that are not broadcast


class _Source(NamedTuple):
    """Where a gradient is found, once the kernels have run."""

    kernel: int  # 0 is the first
    result: str  # of its graph
    axes: Shape = ()  # along which it must still be summed


class _SecondKernel(NamedTuple):
    graph: Graph
    axes: Shape
    statistics: list[_Source]
    likes: tuple[Like, ...]


class _Plan(NamedTuple):
    first: Graph
    fields: dict[str, Any]  # of its `Request`
    seconds: list[_SecondKernel]
    sources: list[_Source]


@dataclass
class _FirstKernel:
    """Its results, as a plan gathers them."""

    rows: list[tuple[Node, Written]] = field(default_factory=list)
    numbers: list[tuple[Node, Written]] = field(default_factory=list)

    def add_row(self, value: Node, like: Written, axes: Shape = ()) -> _Source:
        self.rows.append((value, like))
        return _Source(0, result_names([True] * len(self.rows))[-1], axes)

    def add_number(self, value: Node, like: Written, axes: Shape = ()) -> _Source:
        self.numbers.append((value, like))
        return _Source(0, result_names([False] * len(self.numbers))[-1], axes)


def gradients(
    graph: Graph,
    wanted: tuple[str, ...],
    dys: Mapping[str, Any],
    inputs: dict[str, Input],
    values: Mapping[str, Any],
    axis: Any,
    **options: Any,
) -> list[Array]:
    """The gradients of the `wanted` inputs, given that of some of the results.

    That of an integer or boolean row has the type of the float rows.
    """
    derived, axis = gradient(graph, wanted, tuple(dys)), hashable_axis(axis)
    inputs, values, first = dict(inputs), dict(values), next(iter(inputs.values()))
    seeds = seeds_of(derived, graph, (name in graph.rows for name in dys))
    for seed, (name, dy) in zip(seeds, dys.items(), strict=True):
        if name not in graph.rows:
            values[seed] = dy
            continue
        inputs[seed] = taken = as_row(dy, first) if is_plain_number(dy) else floats("dy", dy)
        if (own := taken.shape) not in (shape := shape_of(graph, inputs, axis, name), ()):
            raise ValueError(f"dy has shape {own}, but must have shape {shape}")
    common = common_type([inputs[name].dtype for name in graph.inputs])
    rows = (inputs[name] for name in wanted)
    likes = tuple((row.dtype if row.dtype in FLOATS else common, row.shape) for row in rows)
    return summed(derived, likes, inputs, values, axis, **options)


def summed(
    graph: Graph,
    likes: tuple[Like, ...],
    inputs: dict[str, Input],
    values: Mapping[str, Any],
    axis: Any,
    out: Array | None = None,
    **options: Any,
) -> list[Array]:
    """The graph's rows, each summed down to a type and a shape that broadcasts to the work's.

    Its numbers come as they are: one a row, with size 1 on the axes, in the type of the arithmetic.
    `out` is room for the first row, and may be an input. It is used only where that saves memory.
    """
    if graph.has_short_rows:
        plan = _plan_in_stages(graph, likes, inputs, hashable_axis(axis))
    # Under batch invariance, what several gradients share would follow the shapes.
    elif len(likes) > 1 and (is_batch_invariant() or not fits(graph)):
        half = len(likes) // 2
        found = []
        for part in (slice(half), slice(half, None)):
            some = _only(graph, tuple(graph.results)[part])
            found += summed(some, likes[part], inputs, values, axis, **options)
        return found
    elif fits(graph):
        plan = _plan(graph, likes, _work(graph, inputs, axis, options))
    else:
        raise TooLarge(f"{graph.name} has more operands than a kernel takes: use two formulas")
    out = out if plan.sources[0] == _Source(0, "out") and not plan.seconds else None
    fields: dict[str, Any] = plan.fields | {"keepdims": True, "broadcasts": True, "out": out}
    arrays = apply(plan.first, dict(inputs), values, axis, **fields, **options)
    made = [dict(zip(plan.first.results, arrays, strict=True))]

    def find(source: _Source) -> Array:
        return made[source.kernel][source.result]

    for second in plan.seconds:
        names = second.graph.inputs[len(graph.inputs) :]
        statistics = {n: take(n, find(s)) for n, s in zip(names, second.statistics, strict=True)}
        fields = {"like": second.likes, "broadcasts": True}
        arrays = apply(second.graph, inputs | statistics, {}, second.axes, **fields, **options)
        made.append(dict(zip(second.graph.results, arrays, strict=True)))
    return [
        partial.total(find(source), source.axes, like=(like,)) if source.axes else find(source)
        for source, like in zip(plan.sources, likes, strict=True)
    ]


def _plan_in_stages(
    graph: Graph, likes: tuple[Like, ...], inputs: dict[str, Input], axis: Any
) -> _Plan:
    """With short rows, each gradient is direct or else of full size."""
    wide = compute_type([each.dtype for each in inputs.values()], graph), None
    sources, written = [], list[Written]()
    for name, like in zip(graph.results, likes, strict=True):
        is_row = name in graph.rows
        axes = _summed_axes(like[1], shape_of(graph, inputs, axis, name)) if is_row else ()
        sources.append(_Source(0, name, axes))
        written.append(like if is_row and not axes else wide)
    return _Plan(graph, {"like": tuple(written)}, [], sources)


def _work(graph: Graph, inputs: dict[str, Input], axis: Any, options: Mapping[str, Any]) -> _Work:
    shape, layouts = shape_of(graph, inputs, axis), [each.layout for each in inputs.values()]
    axes = resolve_axes(hashable_axis(axis), len(shape))
    compute = compute_type([layout.dtype for layout in layouts], graph)
    sequenced = options.get("offsets") is not None
    is_limited = sequenced or options.get("lengths") is not None or bool(options.get("causal"))
    whole = [layout for layout in layouts if layout.shape == shape]
    is_contiguous = len(axes) == 1 and all(layout.strides[axes[0]] == 1 for layout in whole)
    column_bytes = sum(ITEMSIZE[layout.dtype] for layout in whole)
    can_tally = is_contiguous and not sequenced and 0 not in shape
    # With 16-bit rows that have no whole vectors, a mask makes column sums take twice as long.
    is_masked = options.get("mask") is not None or options.get("bias") is not None
    if can_tally and is_masked and column_bytes <= 4 and shape[axes[0]] % 8:
        can_tally = False
    device = layouts[0].device if can_tally else HOST
    return _Work(shape, axes, compute, sequenced, is_limited, device, column_bytes)


def _plan(graph: Graph, likes: tuple[Like, ...], work: _Work) -> _Plan:
    """Choose a way for each result, which goes by its place among the graph's."""
    names, results = list(graph.results), list(graph.results.values())
    first, wide = _FirstKernel(), (work.compute, None)
    sources: dict[int, _Source] = {}
    across: dict[Shape, list[int]] = {}  # the others, by the axes to sum them along
    for place, (result, like) in enumerate(zip(results, likes, strict=True)):
        if names[place] not in graph.rows:
            sources[place] = first.add_number(result, wide)
        elif not (axes := _summed_axes(like[1], work.shape)):
            sources[place] = first.add_row(result, like)
        elif all(axis in axes or work.shape[axis] == 1 for axis in work.axes):
            # Each sequence has a sum, so their axis is still there.
            rest = tuple({0, *axes}) if work.sequenced else tuple(sorted({*axes} - {*work.axes}))
            sources[place] = first.add_number(node("sum", result), wide if rest else like, rest)
        else:
            across.setdefault(axes, []).append(place)

    batch = tuple(a for a, size in enumerate(work.shape) if a not in work.axes and size != 1)
    teams = _partial_totals(graph, work, len(across.get(batch, ()))) if first.rows else 0
    column_sums = across.pop(batch) if teams else []

    seconds: list[_SecondKernel] = []
    for axes, places in across.items():
        cut = None if work.is_limited else across_rows(graph, tuple(names[k] for k in places))
        saved = sum(len(second.statistics) for second in seconds) + len(cut[0] if cut else ())
        if not cut or saved > MOST_STATISTICS or not fits(graph, saved):
            sources |= {place: first.add_row(results[place], wide, axes) for place in places}
            continue
        statistics = [first.add_number(each, wide) for each in cut[0]]
        seconds.append(_SecondKernel(cut[1], axes, statistics, tuple(likes[k] for k in places)))
        sums = zip(places, cut[1].results, strict=True)
        sources |= {place: _Source(len(seconds), name) for place, name in sums}

    sources |= {place: first.add_row(results[place], wide, (0,)) for place in column_sums}
    if not first.rows and not first.numbers:  # it still checks the call
        first.add_number(node("size"), wide)
    rows, numbers = (tuple(value for value, _ in each) for each in (first.rows, first.numbers))
    kernel = _with_results(graph, rows, numbers)
    fields = {
        "like": tuple(like for _, like in first.rows + first.numbers),
        "teams": teams,
        "tallies": tuple(kernel.results)[len(rows) - len(column_sums) : len(rows)],
    }
    return _Plan(kernel, fields, seconds, [sources[place] for place in range(len(results))])


def _partial_totals(graph: Graph, work: _Work, count: int) -> int:
    """Into how many a GPU would add up `count` column sums, or 0 if it would not."""
    if not count or work.device in (HOST, HOST_PHANTOM) or not schedule(graph, False).rounds:
        return 0
    card, columns = memory.device(work.device).card, work.shape[work.axes[0]]
    tallies = Tallies(prod(work.shape) // columns, columns, count, work.compute, work.column_bytes)
    return tallied_shape(card, tallies).groups


# The same results must give the same graph, since its kernels are cached by identity.
_with_results = functools.lru_cache(maxsize=256)(with_results)


@functools.lru_cache(maxsize=256)
def _only(graph: Graph, names: tuple[str, ...]) -> Graph:
    results = {name: graph.results[name] for name in names}
    return replace(graph, results=results, rows=graph.rows.intersection(names))


def _summed_axes(own: Shape, shape: Shape) -> Shape:
    padded = (1,) * (len(shape) - len(own)) + own
    return tuple(a for a, size in enumerate(shape) if padded[a] != size)
