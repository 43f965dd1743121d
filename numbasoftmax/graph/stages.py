"""Cut a graph in two, so that a sum across rows needs no array of the full size.

The first stage writes each row's statistics. Given those, the second is arithmetic on single
elements, and can be added up along any axes.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

from .names import result_names, unused
from .nodes import Graph, Node, equal, node, ordered, where
from .primitives import PRIMITIVES
from .saving import opened


def with_results(graph: Graph, rows: list[Node], numbers: list[Node]) -> Graph:
    names = result_names([True] * len(rows) + [False] * len(numbers))
    results = dict(zip(names, rows + numbers, strict=True))
    return replace(graph, results=results, rows=frozenset(names[: len(rows)]))


@functools.lru_cache(maxsize=256)
def across_rows(graph: Graph, names: tuple[str, ...]) -> tuple[list[Node], Graph] | None:
    """The statistics that some results need, and the graph that sums those results.

    Its inputs are the graph's own, then the statistics. None if an element's place matters.
    """
    opened = _opened([graph.results[name] for name in names])
    needed = ordered(opened.values(), lambda each: each.per_row)
    if not all(each.per_row or each.op == "input" or each.op in PRIMITIVES for each in needed):
        return None
    inputs, statistics, made = list(graph.inputs), [], dict[Node, Node]()
    for each in needed:
        if each.per_row and not each.is_constant:
            inputs.append(unused("statistic", inputs))
            statistics.append(where(each, 1, 0) if each.boolean else each)
            leaf = node("input", data=inputs[-1])
            made[each] = leaf > 0 if each.boolean else leaf
        else:
            made[each] = node(each.op, *(made[arg] for arg in each.args), data=each.data)
    sums = [node("sum", made[opened[graph.results[name]]]) for name in names]
    second = replace(graph, name=f"{graph.name}_across_rows", inputs=tuple(inputs), values=())
    return statistics, with_results(second, [], sums)


def _opened(roots: list[Node]) -> Mapping[Node, Node]:
    """The temperature is a row value too, since the second stage has other rows."""
    first, made = opened(roots, lambda value: value.per_row), dict[Node, Node]()
    for each in ordered(first.values(), lambda value: value.per_row):
        args = [] if each.per_row else [made[arg] for arg in each.args]
        if each.per_row:
            made[each] = each
        elif each.op == "tempered":
            made[each] = where(equal(args[0], 0), 0, args[0] * node("tempered", 1, args[1]))
        elif each.op == "chain_rule":
            made[each] = args[0] * node("chain_rule", 1, args[1])
        elif each.op == "zero_rows":
            made[each] = where(args[0], 0, args[1])
        else:
            made[each] = node(each.op, *args, data=each.data)
    return {root: made[first[root]] for root in roots}
