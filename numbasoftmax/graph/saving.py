"""Let a forward pass save its row statistics, so that the backward pass has fewer rounds."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from .gradients import gradient
from .lowering import untempered
from .names import unused
from .nodes import REDUCTIONS, Graph, Node, node, ordered, substituted, where
from .rounds import schedule

MOST_SAVED = 8


@functools.lru_cache(maxsize=256)
def with_statistics(
    graph: Graph, wanted: tuple[str, ...], given: tuple[str, ...] = ()
) -> tuple[Graph, Graph]:
    """The forward graph with more results, and its `gradient` with those as its last row values.

    They are constants to a second derivative, which must start from the plain gradient. Where
    saving would gain no round, both graphs are the plain ones.
    """
    backward = gradient(graph, wanted, given)
    seeds = {*backward.inputs, *backward.values} - {*graph.inputs, *graph.values}
    seeded, reduced = _reaches(lambda v: v.data in seeds), _reaches(_reduces)

    @functools.cache
    def is_known(value: Node) -> bool:
        """Whether the forward pass could give it with no further round."""
        if not value.per_row or seeded(value):
            return False
        with_it = replace(graph, results={**graph.results, unused("result", graph.results): value})
        return not reduced(value) or _rounds(with_it) == _rounds(graph)

    results = opened(list(backward.results.values()), is_known)
    statistics = [v for v in ordered(results.values(), is_known) if is_known(v) and reduced(v)]
    more, values, swaps = dict(graph.results), list(backward.values), dict[Node, Node]()
    for each in statistics:
        more[unused("result", more)] = where(each, 1, 0) if each.boolean else each
        values.append(unused("statistic", [*backward.inputs, *values]))
        leaf = node("value", data=values[-1])
        swaps[each] = leaf > 0 if each.boolean else leaf
    made = substituted(results.values(), swaps)
    results_ = {name: made[results[each]] for name, each in backward.results.items()}
    saving = replace(graph, results=more, tupled=True)
    using = replace(backward, values=tuple(values), results=results_)
    gains = _rounds(using) < _rounds(backward) and len(statistics) <= MOST_SAVED
    return (saving, using) if gains else (graph, backward)


def _rounds(graph: Graph) -> int:
    return len(schedule.__wrapped__(graph, True).rounds)


def _reduces(value: Node) -> bool:
    return value.op in REDUCTIONS or value.op == "size"


def _reaches(test: Callable[[Node], bool]) -> Callable[[Node], bool]:
    return functools.cache(lambda value: any(map(test, ordered([value]))))


def opened(roots: list[Node], stop: Callable[[Node], bool]) -> Mapping[Node, Node]:
    """Each root, with the softmax family spelt in arithmetic on numbers that are one a row."""
    made: dict[Node, Node] = {}
    for each in ordered(roots, stop):
        if stop(each):
            made[each] = each
        elif each.op in ("softmax", "log_softmax"):
            base, *temperature = untempered(each.args[0])
            gap = made[base] - node("peak", base)
            gap = node("tempered", gap, *temperature) if temperature else gap
            log = gap - node("log_total", *each.args)
            made[each] = log if each.op == "log_softmax" else node("exp_gap", log)
        elif each.op == "centred":
            made[each] = made[each.args[0]] - node("expectation", *each.args, data=each.data)
        else:
            made[each] = node(each.op, *(made[arg] for arg in each.args), data=each.data)
    return {root: made[root] for root in roots}
