"""Cut a gradient in two kernels: one saves each row's statistics, and the other reads them.

    with_statistics   the forward pass saves them, so that the backward pass has fewer rounds
    across_rows       the second kernel is arithmetic on single elements, which can be added up
                      along any axes. So a sum across rows needs no array of the full size

Neither cuts a graph that compares a row which the two kernels might round differently.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from .comparisons import compared, is_decision, needs_one_kernel
from .gradients import IS_EMPTY, gradient
from .lowering import Lowering
from .nodes import (
    COMPARISONS,
    REDUCTIONS,
    Graph,
    Node,
    equal,
    node,
    ordered,
    result_names,
    substituted,
    unused,
    where,
    with_swaps,
)
from .online import untempered
from .primitives import PRIMITIVES
from .rounds import MOST_OPERANDS, schedule

MOST_STATISTICS = 10  # past that, reading them costs more than they save
MOST_OPTIONS = 4  # of a call, such as its mask, each of which takes an operand


def with_results(graph: Graph, rows: Sequence[Node], numbers: Sequence[Node]) -> Graph:
    names = result_names([True] * len(rows) + [False] * len(numbers))
    results = dict(zip(names, [*rows, *numbers], strict=True))
    return replace(graph, results=results, rows=frozenset(names[: len(rows)]))


def fits(graph: Graph, more: int = 0) -> bool:
    """Whether a kernel has room for its operands, and for some more."""
    count = len(graph.inputs) + len(graph.values) + len(graph.results)
    return count + more + MOST_OPTIONS <= MOST_OPERANDS


@functools.lru_cache(maxsize=256)
def with_statistics(
    graph: Graph, wanted: tuple[str, ...], given: tuple[str, ...] = ()
) -> tuple[Graph, Graph]:
    """The forward graph with more results, and its `gradient` with those as its last operands.

    They are the ids of each selection, and then numbers. They are constants to a second derivative,
    which must start from the plain gradient. Where saving would gain no round, both graphs are the
    plain ones.
    """
    backward = gradient(graph, wanted, given)
    saving, using = _with_ids(graph, backward)
    # Statistics have the type that the rows give a number, which may be too narrow after a cast.
    if graph.in_float64 or needs_one_kernel(using.results.values()):
        return graph, backward
    return _with_numbers(saving, using)


def _with_ids(graph: Graph, backward: Graph) -> tuple[Graph, Graph]:
    """A selection takes longer than all the rest of its gradient, so it runs only once."""
    found = ordered(backward.results.values(), lambda each: each.op == "top_ids")
    swaps = dict[Node, Node]()
    for ids in (each for each in found if each.op == "top_ids"):
        result, name = unused("out", graph.results), unused("selected", backward.inputs)
        graph = replace(
            graph,
            results={**graph.results, result: node("cast", ids, data="int32")},
            rows=graph.rows | {result},
            widths={**graph.widths, result: ids.data.k},
            tupled=True,
        )
        inputs, widths = (*backward.inputs, name), {**backward.widths, name: ids.data.k}
        backward = replace(backward, inputs=inputs, widths=widths)
        swaps[ids] = node("selected", node("converted", data=name), data=ids.args[0].width)
    return graph, with_swaps(backward, swaps)


def _with_numbers(graph: Graph, backward: Graph) -> tuple[Graph, Graph]:
    seeds = {*backward.inputs, *backward.values} - {*graph.inputs, *graph.values}
    is_seeded = _reaches(lambda each: each.data in seeds or each is IS_EMPTY.args[0])
    is_reduced = _reaches(lambda each: each.op in REDUCTIONS or each.op == "size")
    is_free = _free_in_stages(graph) if graph.has_short_rows else _free_in_rounds(graph)

    def is_known(value: Node) -> bool:
        return value.per_row and not is_seeded(value) and (not is_reduced(value) or is_free(value))

    results = spelt_out(list(backward.results.values()), is_known)
    statistics = [v for v in ordered(results.values(), is_known) if is_known(v) and is_reduced(v)]
    if len(statistics) > MOST_STATISTICS:
        return graph, backward
    more, values, swaps = dict(graph.results), list(backward.values), dict[Node, Node]()
    for each in statistics:
        values.append(unused("statistic", [*backward.inputs, *values]))
        more[unused("result", more)], swaps[each] = saved(each, node("value", data=values[-1]))
    made = substituted(results.values(), swaps)
    saving = replace(graph, results=more, tupled=True)
    using = replace(
        backward,
        values=tuple(values),
        results={name: made[results[each]] for name, each in backward.results.items()},
    )
    if graph.has_short_rows:
        return (saving, using) if statistics else (graph, backward)
    gains = _rounds(using) < _rounds(backward) and _rounds(saving) == _rounds(graph)
    return (saving, using) if gains and fits(saving) and fits(using) else (graph, backward)


def _free_in_rounds(graph: Graph) -> Callable[[Node], bool]:
    """A test of whether the forward pass could give a number with no further round."""
    lowering = Lowering(graph, ragged=True)
    last = max(map(lowering.depth, lowering.results.values()))
    return lambda value: lowering.depth(lowering.lowered(value)) <= last


def _free_in_stages(graph: Graph) -> Callable[[Node], bool]:
    """With short rows, the only free numbers are those that a softmax's stage finds anyway."""
    found: set[Node] = set()
    for (logits,) in (each.args for each in graph.find("softmax", "log_softmax")):
        found |= {node("row_max", untempered(logits)[0]), node("log_total", logits)}
        found.add(node("size", data=logits.width))
    return found.__contains__


@functools.lru_cache(maxsize=256)
def across_rows(graph: Graph, names: tuple[str, ...]) -> tuple[list[Node], Graph] | None:
    """The statistics that some results need, and the graph that sums those results.

    Its inputs are the graph's own, then the statistics. None if an element's place matters.
    """
    roots = [graph.results[name] for name in names]
    if needs_one_kernel(roots):
        return None
    opened, deciding = spelt_out(roots, lambda each: each.per_row), compared(roots)
    inputs, statistics, made = list(graph.inputs), list[Node](), dict[Node, Node]()

    def read(number: Node) -> Node:
        if number not in made and not number.is_constant:
            inputs.append(unused("statistic", inputs))
            statistic, made[number] = saved(number, node("input", data=inputs[-1]))
            is_compared = number in deciding and number.op in PRIMITIVES
            statistics.append(node("ranked", statistic) if is_compared else statistic)
        return made.get(number, number)

    for each in ordered(opened.values(), lambda each: each.per_row):
        if each.per_row:
            continue
        if each.op in ("tempered", "chain_rule"):  # the second kernel has no hook for a temperature
            values = read(each.args[0]) if each.args[0].per_row else made[each.args[0]]
            scaled = values * read(node(each.op, 1, each.args[1]))
            made[each] = where(equal(values, 0), 0, scaled) if each.op == "tempered" else scaled
            continue
        args = [read(arg) if arg.per_row else made[arg] for arg in each.args]
        if each.op == "zero_rows":
            made[each] = where(args[0], 0, args[1])
        elif each.op == "input" or each.op in PRIMITIVES:
            made[each] = node(each.op, *args, data=each.data)
        else:
            return None
    terms = [read(each) if each.per_row else made[each] for each in map(opened.__getitem__, roots)]
    second = replace(graph, name=f"{graph.name}_across_rows", inputs=tuple(inputs), values=())
    return statistics, with_results(second, [], [node("sum", each) for each in terms])


def saved(statistic: Node, operand: Node) -> tuple[Node, Node]:
    """What the first kernel stores for a statistic, and what the second has in its place."""
    return (where(statistic, 1, 0), operand > 0) if statistic.boolean else (statistic, operand)


def _rounds(graph: Graph) -> int:
    return len(schedule.__wrapped__(graph, True).rounds)


def _reaches(test: Callable[[Node], bool]) -> Callable[[Node], bool]:
    """A function that says whether a value, or any that it is computed from, passes the test."""
    found: dict[Node, bool] = {}

    def reaches(value: Node) -> bool:
        for each in ordered([value], found.__contains__):
            if each not in found:
                found[each] = test(each) or any(found[arg] for arg in each.args)
        return found[value]

    return reaches


def spelt_out(roots: list[Node], stop: Callable[[Node], bool]) -> Mapping[Node, Node]:
    """Each root, with the softmax family spelt in arithmetic on numbers that are one a row."""
    made: dict[Node, Node] = {}
    for each in ordered(roots, stop):
        if stop(each):
            made[each] = each
        elif each.op in ("softmax", "log_softmax"):
            base, *temperature = untempered(each.args[0])
            shifted = node("subtract", made[base], node("row_max", base), data="shifted")
            shifted = node("tempered", shifted, *temperature) if temperature else shifted
            log = shifted - node("log_total", *each.args)
            made[each] = log if each.op == "log_softmax" else node("exp_shifted", log)
        elif each.op == "centred":
            made[each] = made[each.args[0]] - node("expectation", *each.args, data=each.data)
        else:
            is_loose = each.op in COMPARISONS and not is_decision(each)
            data = "loose" if is_loose else each.data
            made[each] = node(each.op, *(made[arg] for arg in each.args), data=data)
    return {root: made[root] for root in roots}
