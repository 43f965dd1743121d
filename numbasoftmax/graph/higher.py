"""Beyond the gradient: a gradient made fit to differentiate again, and forward mode.

Both are made of `gradients.gradient`, so each primitive still has one rule.
"""

from collections.abc import Iterable
from dataclasses import replace

from .gradients import gradient
from .nodes import Graph, Node, as_node, is_unused, node, ordered, substituted, where


def seeds_of(derived: Graph, graph: Graph, per_element: Iterable[bool]) -> tuple[str, ...]:
    """The operands that a derivative has beyond its graph's, given which of them are rows."""
    rows = iter(derived.inputs[len(graph.inputs) :])
    numbers = iter(derived.values[len(graph.values) :])
    return tuple(next(rows if is_row else numbers) for is_row in per_element)


def smoothed(derived: Graph, seeds: tuple[str, ...]) -> Graph:
    """The same values, with the right slope where one of the `seeds` is 0.

    A gradient is linear in its seeds, so a branch on them can only be there to keep a 0 from
    becoming NaN. Taken at every 0, it would hide the slope. Here it is taken only beside a NaN.
    """
    seeded, made = set[Node](), dict[Node, Node]()
    for each in ordered(derived.results.values()):
        args = [made[arg] for arg in each.args]
        if seeded.intersection(each.args) or (each.op in ("input", "value") and each.data in seeds):
            seeded.add(each)
        if each.op in ("where", "zero_rows") and each.args[0] in seeded and _is_guard(each):
            made[each] = _mended(args[0], args[-1])
        elif each.op == "weighted" and each.args[0] in seeded:
            made[each] = _mended(is_unused(args[0]), args[0] * args[1])
        else:
            made[each] = node(each.op, *args, data=each.data)
    return replace(derived, results={name: made[each] for name, each in derived.results.items()})


def _is_guard(branch: Node) -> bool:
    """The others count the seeds that are not 0."""
    return not branch.args[-1].is_constant


def _mended(unused: Node, value: Node) -> Node:
    return where(unused & node("not_equal", value, value), 0, value)


def tangent(graph: Graph, moved: tuple[str, ...]) -> Graph:
    """The graph that takes a change of each `moved` operand, and gives that of each result.

    The gradient is linear in its seeds, and this is its transpose: its own gradient in them.
    """
    backward = gradient(graph, moved)
    seeds = seeds_of(backward, graph, (name in graph.rows for name in graph.results))
    forward = gradient(smoothed(backward, seeds), seeds)
    ones = {leaf: as_node(1) for leaf in forward.find("input", "value") if leaf.data in seeds}
    made = substituted(forward.results.values(), ones)
    return replace(
        forward,
        name=f"{graph.name}_tangent",
        inputs=tuple(name for name in forward.inputs if name not in seeds),
        values=tuple(name for name in forward.values if name not in seeds),
        results={name: made[each] for name, each in forward.results.items()},
    )
