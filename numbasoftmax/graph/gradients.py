"""The gradient of a graph, as another graph: reverse-mode differentiation.

The softmax family has rules of its own, so nothing is differentiated through a peak.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from .names import result_names, unused
from .nodes import Graph, Node, as_node, equal, node, ordered, substituted, weighted, where
from .primitives import PRIMITIVES

SIZE, ONE = node("size"), as_node(1)


class Part(NamedTuple):
    """One term of the gradient that reaches a node."""

    value: Node
    sparse: bool = False  # its zeros mean "not used", and must stay 0 beside NaN or inf
    summed: bool = False  # over the row already

    def times(self, slope: Node | float) -> "Part":
        """What is one a row is multiplied together first, so that a sum need not wait for it."""
        slope = as_node(slope)
        if self.sparse:
            return Part(weighted(self.value, slope), True)
        core, factor = (ONE, self.value) if self.value.per_row else _scaled(self.value)
        value = core * (factor * slope) if slope.per_row else core * slope * factor
        return Part(value, slope.op == "where")


@functools.lru_cache(maxsize=256)
def gradient(graph: Graph, wanted: tuple[str, ...], given: tuple[str, ...] = ()) -> Graph:
    """The graph that takes a `dy` for each of the `given` results, by default for all, after its
    own operands. Its results are the gradients of the `wanted` operands, at the full shape."""
    inputs, values, public = list(graph.inputs), list(graph.values), dict(graph.public)
    seeds = []
    for name in given or graph.results:
        dy, is_row = unused("dy", [*inputs, *values]), name in graph.rows
        (inputs if is_row else values).append(dy)
        public[dy] = "dy"
        seeds.append((graph.results[name], node("input" if is_row else "value", data=dy), is_row))
    leaves = {leaf.data: leaf for leaf in graph.find("input", "value", "bias")}
    found = _backwards(seeds, {leaves[name] for name in wanted if name in leaves})
    per_element = [name not in graph.values for name in wanted]
    names = result_names(per_element)
    gradients = [found.get(leaves.get(name), as_node(0)) for name in wanted]  # type: ignore[arg-type]
    gradients = _settled(gradients, graph)
    if all(result.op == "guarded" for result, _, _ in seeds):
        unused_row = functools.reduce(operator.and_, (equal(dy, 0) for _, dy, _ in seeds))
        gradients = [_silenced(unused_row, each) for each in gradients]
    return replace(
        graph,
        name=f"{graph.name}_backward",
        inputs=tuple(inputs),
        values=tuple(values),
        results=dict(zip(names, gradients, strict=True)),
        rows=frozenset(name for name, is_row in zip(names, per_element, strict=True) if is_row),
        masked=0.0,
        tupled=len(wanted) > 1,
        public=public,
    )


def _settled(gradients: list[Node], graph: Graph) -> list[Node]:
    """With each guess as the root that it came to, and nothing hidden from a second derivative."""
    swaps = {root.args[0].args[1]: root for root in graph.find("root")}
    swaps |= {each: each.args[0] for each in graph.find("stationary")}
    made = substituted(gradients, swaps, lambda each: each.op in ("root", "final"))
    return [made[each] for each in gradients]


def _silenced(unused_row: Node, value: Node) -> Node:
    return where(unused_row, 0, value) if value.per_row else node("zero_rows", unused_row, value)


def _backwards(seeds: Sequence[tuple[Node, Node, bool]], leaves: set[Node]) -> dict[Node, Node]:
    everything = ordered(result for result, _, _ in seeds)
    varying = set(leaves)
    for each in everything:
        if not each.boolean and each.op not in _CONSTANT and varying.intersection(each.args):
            varying.add(each)
    reaching: dict[Node, list[Part]] = defaultdict(list)

    def send(part: Part, to: Node, from_elements: bool) -> None:
        if to in varying:
            spread = from_elements and to.per_row and not part.summed
            reaching[to].append(Part(_sum(part.value) if spread else part.value, part.sparse))

    for result, dy, is_row in seeds:
        send(Part(dy), result, is_row)
    for each in reversed(everything):
        if each.args and (parts := reaching.pop(each, None)):
            for arg, part in _rule(each, parts):
                send(part, arg, not each.per_row or each.op in _OF_ELEMENTS)
    return {leaf: _total(parts).value for leaf, parts in reaching.items()}


_CONSTANT = ("detach", "stationary", "guess", "final")
_OF_ELEMENTS = ("sum", "max", "pick", "logsumexp", "expectation")


def _total(parts: Sequence[Part]) -> Part:
    value = functools.reduce(operator.add, (part.value for part in _collected(parts)))
    return Part(value, all(part.sparse for part in parts))


def _collected(parts: Sequence[Part]) -> list[Part]:
    """Multiples of one row as one part, and likewise all that are one a row."""
    factors: dict[Node, list[Node]] = defaultdict(list)
    for part in parts:
        if not part.sparse:
            core, factor = (ONE, part.value) if part.value.per_row else _scaled(part.value)
            factors[core].append(factor)
    plain = [Part(core * functools.reduce(operator.add, each)) for core, each in factors.items()]
    return plain + [part for part in parts if part.sparse]


def _scaled(value: Node) -> tuple[Node, Node]:
    """`value` as a core, and a factor that is one a row."""
    if value.op == "negative":
        core, factor = _scaled(value.args[0])
        return core, -factor
    sides = [arg.per_row for arg in value.args]
    if (value.op, sides) == ("weighted", [True, False]) or (value.op, sum(sides)) == (
        "multiply",
        1,
    ):
        scale, rest = sorted(value.args, key=lambda arg: not arg.per_row)
        core, factor = _scaled(rest)
        return core, factor * scale
    return value, ONE


def _sum(value: Node) -> Node:
    """A row's sum. What is weighted by a softmax shares its round, and probabilities add to 1."""
    if value.per_row:
        return weighted(SIZE, value)
    core, factor = _scaled(value)
    if core.op == "softmax":
        return factor
    if core.op == "where" and core.args[0].op == "is_column" and core.args[1].per_row:
        present = node("pick", node("spread", 1), *core.args[0].args)  # 0 if masked, NaN if outside
        return (where(equal(present, 0), 0, core.args[1]) + core.args[2]) * factor
    orders = {"weighted": [core.args], "multiply": [core.args, core.args[::-1]]}.get(core.op, [])
    for weights, values in orders:
        probabilities, scale = _scaled(weights)
        if probabilities.op == "softmax":
            plain = "plain" if core.op == "multiply" else None
            mean = node("expectation", values, *probabilities.args, data=plain)
            return weighted(factor * scale, mean)
    return (
        weighted(factor, node("sum", core))
        if value.op == "weighted"
        else node("sum", core) * factor
    )


def _rule(result: Node, parts: list[Part]) -> Iterator[tuple[Node, Part]]:
    """What each argument of `result` gets of the gradient that reaches it."""
    args, whole = result.args, _total(parts)
    dy, last = whole.value, args[-1]
    match result.op:
        case "where":
            yield args[1], Part(where(args[0], dy, 0), True)
            yield args[2], Part(where(args[0], 0, dy), True)
        case "zero_rows":
            yield last, Part(where(args[0], 0, dy), True)
        case "sum":
            yield last, whole
        case "max":
            top = equal(last, result)
            yield last, Part(where(top, dy / node("sum", where(top, 1, 0)), 0), True)
        case "pick":
            harmless = node("is_inside", last) | (equal(dy, 0) if whole.sparse else False)
            spoilt = where(harmless, 0, math.nan)
            yield args[0], Part(where(node("is_column", last), dy, spoilt), True)
        case "root":  # it moves as far as keeps its function at 0
            yield args[1], whole.times(-1 / last)
        case "logsumexp":
            yield last, whole.times(node("softmax", last))._replace(sparse=True)
        case "softmax":
            core, factor = (dy, ONE) if whole.sparse or dy.per_row else _scaled(dy)
            change = weighted(result, node("centred", core, last)) * factor
            yield last, Part(_unless_unused(change, whole), True)
        case "log_softmax":
            probabilities = node("softmax", last)
            # A term that is a multiple of the probabilities cancels exactly.
            if parts := [part for part in parts if _scaled(part.value)[0] is not probabilities]:
                whole = _total(parts)
                total = functools.reduce(operator.add, (_sum(part.value) for part in parts))
                share = whole._replace(value=total).times(probabilities)
                yield last, whole._replace(value=whole.value - share.value)
        case "expectation":
            probabilities = node("softmax", last)
            yield args[0], whole.times(probabilities)._replace(sparse=True)
            change = weighted(probabilities, node("centred", *args, data=result.data))
            yield last, whole.times(change)._replace(sparse=True)
        case "centred":
            probabilities, total = node("softmax", last), _sum(dy)
            yield args[0], Part(dy - probabilities * total, whole.sparse)
            yield last, Part(-weighted(probabilities, result) * total, True)
        case "tempered" | "chain_rule":
            unscaled = node("chain_rule", dy, last)
            yield args[0], whole._replace(value=unscaled)
            yield last, Part(-weighted(unscaled, result), whole.sparse)
        case "logits":
            x, bias, temperature = args
            unscaled = node("chain_rule", dy, temperature)
            yield x, whole._replace(value=unscaled)
            yield bias, whole
            yield temperature, Part(-weighted(unscaled, node("tempered", x, temperature)), True)
        case "divide" if last.per_row and not (result.per_row or whole.sparse):
            yield from ((args[0], part.times(1 / last)) for part in _few(parts))
            yield last, Part(-_sum(whole.times(args[0]).value) / last / last, summed=True)
        case "divide":  # not by way of `1 / b`, which may overflow
            quotient = where(equal(dy, 0), 0, dy / last) if whole.sparse else dy / last
            yield args[0], whole._replace(value=quotient)
            yield last, whole._replace(value=quotient).times(-result)
        case op:
            for arg, slope in zip(args, PRIMITIVES[op].partials(result, *args), strict=False):
                apart = _few(parts) if as_node(slope).per_row else [whole]
                yield from ((arg, part.times(slope)) for part in apart)


def _few(parts: Sequence[Part]) -> list[Part]:
    """Parts that stay apart can each be summed as soon as it is known, but each takes a sum."""
    collected = _collected(parts)
    return collected if len(collected) <= 3 else [_total(parts)]


def _unless_unused(change: Node, reaching: Part) -> Node:
    """A softmax of NaN adds nothing when no element of it was used."""
    if not reaching.sparse:
        return change
    used = node("sum", where(equal(reaching.value, 0), 0, 1))
    return where(equal(used, 0), 0, change)
