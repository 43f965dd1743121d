"""How far rounding may move a formula's results: a first-order error bound, as another graph.

The bound is a *scale* for `accuracy.mismatch`, which allows 1e-5 of it in float32. It grows where
terms cancel, and nowhere else, so a small probability is still held to its own size.
"""

import functools
import math
from dataclasses import replace

from numbasoftmax.graph.nodes import Graph, Node, as_node, equal, node, ordered, weighted, where
from numbasoftmax.graph.primitives import PRIMITIVES

STEP = 1 / 8  # one arithmetic step's share of the bound; a whole reduction gets all of it
_EXACT = ("input", "value", "integer", "position", "constant", "size", "width", "column")
_LOOP = ("iterate", "loop", "final", "epsilon")  # only the root that it finds counts


@functools.lru_cache(maxsize=32)
def scales(graph: Graph) -> Graph:
    """The graph whose results are the scales of this one's."""
    found: dict[Node, Node] = {}
    for each in ordered(graph.results.values()):
        if each.boolean or each.op in _EXACT + _LOOP:
            found[each] = as_node(0)
        else:
            found[each] = _finite(_scale(each, [found[arg] for arg in each.args]))
    return replace(graph, results={name: found[each] for name, each in graph.results.items()})


def _size(value: Node | float) -> Node:
    return node("absolute", value)


def _finite(scale: Node) -> Node:
    """An infinite value is exact."""
    return where(scale < math.inf, scale, 0)


def _scale(value: Node, given: list[Node]) -> Node:
    """Of one node, from those of its arguments."""
    args, own = value.args, _size(value)
    match value.op:
        case "where":
            return where(args[0], given[1], given[2])
        case "zero_rows":
            return where(args[0], 0, given[1])
        case "pick":
            return node("pick", given[0], args[1])
        case "floor" | "rint":  # a whole number, which is either right or wrong
            return as_node(0)
        case "cast":
            return given[0]
        case "root":
            return STEP * (1 + own)
        case "max" | "row_max":
            return node("max", where(equal(args[0], value), given[0], 0))
        case "sum":
            return node("sum", _size(args[0]) + given[0])
        case "tempered" | "chain_rule":
            return STEP * own + (given[0] + own * given[1]) / _size(args[1])
        case "logsumexp":
            return 1 + STEP * own + node("expectation", given[0], args[0])
        case "log_softmax":
            return _of_logarithms(args[0], given[0])
        case "softmax":
            return weighted(value, _of_logarithms(args[0], given[0]))
        case "expectation" | "centred":
            terms = given[0] + _size(args[0]) * _of_logarithms(args[1], given[1])
            mean = node("expectation", terms, args[1])
            return mean if value.op == "expectation" else mean + given[0] + STEP * own
    slopes = PRIMITIVES[value.op].partials(value, *args) or (1,) * len(args)
    carried = (weighted(scale, _size(slope)) for scale, slope in zip(given, slopes, strict=True))
    return sum(carried, STEP * own)


def _of_logarithms(logits: Node, scale: Node) -> Node:
    """The absolute error of a log-softmax, which is the relative error of a softmax."""
    gaps = STEP * _size(node("log_softmax", logits))
    return 1 + gaps + scale + node("expectation", scale, logits)
