"""Run a graph's gradient. An operand that was broadcast gets the sum over its copies.

No way of summing uses atomics, so the same call gives the same bits.
"""

import functools
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ..arrays import HOST, Array
from ..gpu.planning.tallies import teams_for
from ..gpu.runtime import memory
from ..graph.gradients import gradient
from ..graph.nodes import Graph, Node, node
from ..graph.rounds import schedule
from ..graph.saving import across_rows, with_results
from ..layout import Shape, resolve_axes
from . import invariance, partial
from .apply import apply, shape_of
from .arguments import Input, as_row, floats, hashable_axis, is_plain_number, layout_of, take
from .describe import common_type

MOST_STATISTICS = 8  # past that, reading them costs more than an array of the full size
Like = tuple[str, Shape | None]


class _Finish(NamedTuple):
    """How to get one gradient from the results of the first stage."""

    place: int  # among those results, or among the sums of `second`
    axes: Shape | None = None  # to sum that result along
    second: int | None = None


class _Plan(NamedTuple):
    first: Graph
    fields: dict[str, Any]  # of its `Request`
    seconds: list[tuple[Graph, Shape, slice, tuple[Like, ...]]]  # with its axes and statistics
    finishes: list[_Finish]


def gradients(
    graph: Graph,
    wanted: tuple[str, ...],
    dys: Mapping[str, Any],
    inputs: dict[str, Input],
    values: Mapping[str, Any],
    axis: Any,
    mask: Any,
    offsets: Any,
) -> list[Array]:
    """The gradients of the `wanted` inputs, given that of some of the results."""
    derived, shape = gradient(graph, wanted, tuple(dys)), shape_of(graph, inputs)
    inputs, values, first = dict(inputs), dict(values), next(iter(inputs.values()))
    rows, numbers = (
        iter(derived.inputs[len(graph.inputs) :]),
        iter(derived.values[len(graph.values) :]),
    )
    for name, dy in dys.items():
        if name not in graph.rows:
            values[next(numbers)] = dy
            continue
        inputs[next(rows)] = taken = as_row(dy, first) if is_plain_number(dy) else floats("dy", dy)
        if (own := layout_of(taken[1]).shape) not in (shape, ()):
            raise ValueError(f"dy has shape {own}, but must have shape {shape}")
    likes = tuple(layout_of(inputs[name][1])[1:3] for name in wanted)
    return summed(derived, likes, inputs, values, axis, mask=mask, offsets=offsets)


def summed(
    graph: Graph,
    likes: tuple[tuple[str, Shape], ...],
    inputs: dict[str, Input],
    values: Mapping[str, Any],
    axis: Any,
    **options: Any,
) -> list[Array]:
    """The graph's rows, each summed down to a type and a shape that broadcasts to the work's.

    Its numbers come as they are: one a row, with size 1 on the axes, in the type of the arithmetic.
    """
    if invariance.enabled and len(graph.results) > 1:  # what they share would follow the shapes
        return [
            summed(_alone(graph, name), likes[k : k + 1], inputs, values, axis, **options)[0]
            for k, name in enumerate(graph.results)
        ]
    shape, layouts = shape_of(graph, inputs), [layout_of(each[1]) for each in inputs.values()]
    axes, like = resolve_axes(hashable_axis(axis), len(shape)), layouts[0]
    compute = common_type(["float32", *(layout.dtype for layout in layouts)])
    contiguous = len(axes) == 1 and all(
        a.shape != shape or a.strides[axes[0]] == 1 for a in layouts
    )
    device = like.device if contiguous and 0 not in shape else HOST
    plan = _plan(graph, likes, shape, axes, compute, options.get("offsets") is not None, device)
    made = apply(plan.first, dict(inputs), values, axis, **plan.fields, **options)
    if like.device != HOST and any(finish.axes or plan.seconds for finish in plan.finishes):
        memory.keep_for_replay(next(iter(inputs.values()))[0], like, *made)
    sums = []
    for second, across, statistics, theirs in plan.seconds:
        more = zip(second.inputs[len(graph.inputs) :], made[statistics], strict=True)
        operands = inputs | {name: take(name, array) for name, array in more}
        sums.append(apply(second, operands, {}, across, like=theirs, broadcasts=True, **options))
    found = []
    for finish, own in zip(plan.finishes, likes, strict=True):
        result = (made if finish.second is None else sums[finish.second])[finish.place]
        found.append(partial.total(result, finish.axes, like=(own,)) if finish.axes else result)
    return found


@functools.lru_cache(maxsize=1024)
def _plan(
    graph: Graph,
    likes: tuple[tuple[str, Shape], ...],
    shape: Shape,
    axes: Shape,
    compute: str,
    sequenced: bool,
    device: str,
) -> _Plan:
    """What is constant along a row is summed in the first stage. Across rows, a GPU tallies what
    they all share; otherwise a second stage sums along the other axes."""
    names = list(graph.results)
    over = {k: _summed_axes(likes[k][1], shape) for k, n in enumerate(names) if n in graph.rows}
    direct = [k for k, each in over.items() if not each]
    by_row = [
        k for k, each in over.items() if each and {a for a in axes if shape[a] != 1} <= set(each)
    ]
    others = [k for k in over if k not in direct + by_row]
    shared = tuple(a for a, size in enumerate(shape) if a not in axes and size != 1)
    tallied = [k for k in others if over[k] == shared and not sequenced and device != HOST]
    teams = 0
    if tallied and direct and schedule(graph, False).rounds:
        rows_, columns = prod(shape) // shape[axes[0]], shape[axes[0]]
        teams = teams_for(memory.device(device).card, rows_, columns, len(tallied), compute)
    tallied = tallied if teams else []

    groups: dict[Shape, list[int]] = {}
    for k in others:
        if k not in tallied:
            groups.setdefault(over[k], []).append(k)
    whole, cuts = list[int](), dict[Shape, tuple[list[Node], Graph]]()
    for across, group in groups.items():
        cut = None if sequenced else across_rows(graph, tuple(names[k] for k in group))
        if cut and len(cut[0]) + sum(len(each[0]) for each in cuts.values()) <= MOST_STATISTICS:
            cuts[across] = cut
        else:
            whole += group

    finishes: dict[int, _Finish] = {}
    rows, like = [graph.results[names[k]] for k in direct + whole + tallied], list[Like]()
    for k in direct + whole + tallied:
        finishes[k] = _Finish(len(like), (0,) if k in tallied else over[k] or None)
        like.append(likes[k] if k in direct else (compute, None))
    numbers: list[Node] = []
    for k in by_row:
        rest = over[k] if sequenced else tuple(a for a in over[k] if a not in axes)
        finishes[k] = _Finish(len(like), tuple({*rest, 0} if sequenced else rest) or None)
        numbers.append(node("sum", graph.results[names[k]]))
        like.append((compute, None) if finishes[k].axes else likes[k])
    for k in (k for k in range(len(names)) if k not in over):
        finishes[k] = _Finish(len(like))
        numbers.append(graph.results[names[k]])
        like.append((compute, None))
    seconds: list[tuple[Graph, Shape, slice, tuple[Like, ...]]] = []
    for across, (statistics, second) in cuts.items():
        finishes |= {k: _Finish(n, None, len(seconds)) for n, k in enumerate(groups[across])}
        places = slice(len(like), len(like) + len(statistics))
        seconds.append((second, across, places, tuple(likes[k] for k in groups[across])))
        numbers += statistics
        like += [(compute, None)] * len(statistics)
    first = _first_stage(graph, tuple(rows), tuple(numbers or ([] if rows else [node("size")])))
    fields = {
        "like": (*like, (compute, None))[: len(first.results)],
        "keepdims": True,
        "broadcasts": True,
    }
    fields |= {
        "teams": teams,
        "tallies": tuple(first.results)[len(rows) - len(tallied) : len(rows)],
    }
    return _Plan(first, fields, seconds, [finishes[k] for k in range(len(names))])


@functools.lru_cache(maxsize=256)
def _first_stage(graph: Graph, rows: Sequence[Node], numbers: Sequence[Node]) -> Graph:
    return with_results(graph, list(rows), list(numbers))


def _alone(graph: Graph, name: str) -> Graph:
    result = (graph.results[name],)
    return _first_stage(graph, *((result, ()) if name in graph.rows else ((), result)))


def _summed_axes(own: Shape, shape: Shape) -> Shape:
    padded = (1,) * (len(shape) - len(own)) + own
    return tuple(a for a, size in enumerate(shape) if padded[a] != size)
