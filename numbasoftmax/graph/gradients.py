"""The gradient of a graph, as another graph: reverse-mode differentiation.

The softmax family has rules of its own, so nothing is differentiated through its maximum.
`smoothed` makes a gradient fit to differentiate again, and `tangent` is forward mode.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .nodes import (
    REDUCTIONS,
    Graph,
    Node,
    Width,
    as_node,
    equal,
    is_unused,
    node,
    ordered,
    result_names,
    scan,
    substituted,
    unused,
    weighted,
    where,
)
from .primitives import PRIMITIVES, no_partials

ONE, ALWAYS = as_node(1), as_node(True)
IS_EMPTY = equal(node("size", data="anew"), 0)  # counted beside a gradient's sums, and never saved
MOST_APART = 3  # parts that stay apart can each be summed as soon as known, but each takes a sum
MOST_FACTORS = 8  # how deep to look for factors, which keeps a long chain's time in step with it
Seed = tuple[Node, Node, bool]  # a result, its gradient from above, and whether it is a row
Widths = Mapping[Any, Width]  # `Graph.widths`, which gives None for all in a graph of one width


class Part(NamedTuple):
    """One term of the gradient that reaches a node."""

    value: Node
    sparse: bool = False  # its zeros mean "not used", and must stay 0 beside NaN or inf
    summed: bool = False  # over the row already
    gate: Node = ALWAYS  # in a row where this is false, the part is 0 whatever its value

    def times(self, slope: Node | float) -> "Part":
        """What is one a row is multiplied together first, so that a sum need not wait for it."""
        slope = as_node(slope)
        if self.sparse:
            return Part(weighted(self.value, slope), True)
        core, factor = _scaled(self.value)
        value = core * (factor * slope) if slope.per_row else core * slope * factor
        return Part(value, slope.op == "where")  # such as a condition, used as 0 or 1

    def over(self, divisor: Node) -> "Part":
        """The part divided, and not multiplied by `1 / divisor`, which may overflow."""
        if self.sparse:
            return Part(where(is_unused(self.value), 0, self.value / divisor), True)
        return Part(self.value / divisor)

    def ungated(self) -> "Part":
        return self if self.gate is ALWAYS else Part(where(self.gate, self.value, 0), True)


@functools.lru_cache(maxsize=256)
def gradient(graph: Graph, wanted: tuple[str, ...], given: tuple[str, ...] = ()) -> Graph:
    """The graph that takes a `dy` for each of the `given` results, by default for all, after its
    own operands. Its results are the gradients of the `wanted` operands, at the full shape."""
    inputs, values, public = list(graph.inputs), list(graph.values), dict(graph.public)
    seeds, widths = [], dict(graph.widths)
    for name in given or graph.results:
        dy, is_row = unused("dy", [*inputs, *values]), name in graph.rows
        (inputs if is_row else values).append(dy)
        public[dy] = "dy"
        widths |= {dy: widths[name]} if name in widths else {}
        seeds.append((graph.results[name], node("input" if is_row else "value", data=dy), is_row))
    leaves = {leaf.data: leaf for leaf in graph.find("input", "value", "bias")}
    is_empty = IS_EMPTY
    if graph.has_short_rows:
        is_empty = equal(node("size", data=min(graph.masked_widths, key=str)), 0)
    found = _gradients(seeds, {leaves[name] for name in wanted if name in leaves}, widths, is_empty)
    per_element = [name not in graph.values for name in wanted]
    names = result_names(per_element)
    gradients = [found.get(leaves.get(name), as_node(0)) for name in wanted]  # type: ignore[arg-type]
    gradients = _settled(gradients, graph)
    if all(result.op == "guarded" for result, _, _ in seeds):
        unused_row = functools.reduce(operator.and_, (is_unused(dy) for _, dy, _ in seeds))
        gradients = [_silenced(unused_row, each) for each in gradients]
    widths = {name: width for name, width in widths.items() if name not in graph.results}
    widths |= {name: widths[of] for name, of in zip(names, wanted, strict=True) if of in widths}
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
        widths=widths,
    )


def _settled(gradients: list[Node], graph: Graph) -> list[Node]:
    """The gradients with each iterate as its root, and nothing hidden from a later derivative."""
    swaps = {root.args[0].args[1]: root for root in graph.find("root")}
    swaps |= {each: each.args[0] for each in graph.find("stationary")}
    made = substituted(gradients, swaps, lambda each: each.op in ("root", "final"))
    return [made[each] for each in gradients]


def _silenced(unused_row: Node, value: Node) -> Node:
    return where(unused_row, 0, value) if value.per_row else node("zero_rows", unused_row, value)


def _gradients(
    seeds: Sequence[Seed], leaves: set[Node], widths: Widths, is_empty: Node
) -> dict[Node, Node]:
    """In a row with nothing in it, every reduction is a constant, and many are NaN. A row value
    then gets only what reaches it through none of them."""
    everything = ordered(result for result, _, _ in seeds)
    parts = [(result, Part(dy), is_row) for result, dy, is_row in seeds]
    found = _backwards(everything, parts, leaves, widths)

    numbers = [each for each in everything if each.per_row and each.op not in REDUCTIONS]
    parts = [(result, Part(dy, True), False) for result, dy, is_row in seeds if not is_row]
    if_empty = _backwards(numbers, parts, {leaf for leaf in leaves if leaf.per_row}, widths)
    return {
        leaf: where(is_empty, if_empty.get(leaf, 0), full) if leaf.per_row else full
        for leaf, full in found.items()
    }


def _backwards(
    steps: Sequence[Node],
    seeds: Sequence[tuple[Node, Part, bool]],
    leaves: set[Node],
    widths: Widths,
) -> dict[Node, Node]:
    """The gradient of each leaf, by way of the `steps` alone."""
    varying = set(leaves)
    for each in steps:
        if not each.boolean and each.op not in _CONSTANT and varying.intersection(each.args):
            varying.add(each)
    reaching: dict[Node, list[Part]] = defaultdict(list)
    # What a number gets from each element, of the rows of each width.
    to_sum: dict[Node, dict[Width | None, list[Part]]] = defaultdict(lambda: defaultdict(list))

    def send(to: Node, part: Part, from_elements: bool, width: Width | None) -> None:
        if to in varying:
            needs_sum = from_elements and to.per_row and not part.summed
            (to_sum[to][width] if needs_sum else reaching[to]).append(part._replace(summed=False))

    for result, dy, is_row in seeds:
        send(result, dy, is_row, widths.get(dy.value.width))
    found = {}
    for each in reversed(steps):
        parts = reaching.pop(each, [])
        for width, terms in to_sum.pop(each, {}).items():
            if len(terms) > MOST_APART:
                terms = _few([part.ungated() for part in terms])
            parts += [part._replace(value=_sum(part.value, width)) for part in terms]
        if not parts:
            continue
        gate, parts = _under_one_gate(parts)
        if each in leaves:
            found[each] = where(gate, _total(parts).value, 0)
            continue
        width = widths.get(next((row.width for row in (*each.args, each) if row.width), None))
        for arg, part in _rule(each, parts, width):
            from_elements = not each.per_row or each.op in _OF_ELEMENTS
            send(arg, part._replace(gate=gate & part.gate), from_elements, width)
    return found


# What passes on no gradient. Nor does a primitive that has no partials.
_CONSTANT = {"stationary", "iterate", "cut", "top_ids", "argmax"}
_CONSTANT |= {name for name, each in PRIMITIVES.items() if each.partials is no_partials} - {"where"}
_OF_ELEMENTS = ("sum", "max", "pick", "logsumexp", "expectation")


def _under_one_gate(parts: Sequence[Part]) -> tuple[Node, list[Part]]:
    """A gate that all the parts share can wait, so that no sum has to wait for it."""
    if len({part.gate for part in parts}) == 1:
        return parts[0].gate, [part._replace(gate=ALWAYS) for part in parts]
    return ALWAYS, [part.ungated() for part in parts]


def _total(parts: Sequence[Part]) -> Part:
    value = functools.reduce(operator.add, (part.value for part in _collected(parts)))
    return Part(value, all(part.sparse for part in parts))


def _collected(parts: Sequence[Part]) -> list[Part]:
    """Multiples of one row as one part, and likewise all that are one a row."""
    factors: dict[Node, list[Node]] = defaultdict(list)
    for part in parts:
        if not part.sparse:
            core, factor = _scaled(part.value)
            factors[core].append(factor)
    plain = [Part(core * functools.reduce(operator.add, each)) for core, each in factors.items()]
    return plain + [part for part in parts if part.sparse]


def _few(parts: Sequence[Part]) -> list[Part]:
    collected = _collected(parts)
    return collected if len(collected) <= MOST_APART else [_total(parts)]


def _scaled(value: Node, weights: bool = False) -> tuple[Node, Node]:
    """`value` as a core times a factor that is one a row.

    With `weights` the factor takes in those of `weighted` too, and so must be applied as one.
    """
    if value.per_row:
        return ONE, value
    scales: list[tuple[str, Node]] = []
    while len(scales) < MOST_FACTORS:
        sides = [arg.per_row for arg in value.args]
        if value.op == "negative":
            scales.append(("multiply", -ONE))
            value = value.args[0]
        elif (value.op, sum(sides)) == ("multiply", 1) or (
            weights and (value.op, sides) == ("weighted", [True, False])
        ):
            scales.append((value.op, value.args[sides.index(True)]))
            value = value.args[sides.index(False)]
        else:
            break
    factor = ONE
    for op, scale in reversed(scales):
        factor = weighted(scale, factor) if op == "weighted" else factor * scale
    return value, factor


def _sum(value: Node, width: Width | None) -> Node:
    """A row's sum. What is weighted by a softmax shares its round, and probabilities add to 1."""
    if value.per_row:
        return weighted(node("size", data=width), value)
    core, factor = _scaled(value, weights=True)
    if core.op == "softmax":
        return factor
    times = operator.mul if core is _scaled(value)[0] else weighted
    if core.op == "where" and core.args[2].data == "spoilt" and core.args[1].per_row:
        column, picked, spoilt = core.args
        present = _presence("pick", column.args[0], width)
        return times(factor, where(equal(present, 0), 0, picked) + spoilt)
    if core.op == "scatter":
        terms, ids = core.args
        return times(factor, node("sum", where(_presence("gather", ids, width) > 0, terms, 0)))
    orders = {"weighted": [core.args], "multiply": [core.args, core.args[::-1]]}.get(core.op, [])
    for weights, values in orders:
        probabilities, scale = _scaled(weights, weights=True)
        if probabilities.op == "softmax":
            plain = "plain" if core.op == "multiply" else None
            mean = node("expectation", values, *probabilities.args, data=plain)
            return weighted(times(factor, scale), mean)
    return times(factor, node("sum", core))


def _presence(op: str, index: Node, width: Width | None) -> Node:
    """1 where a pick or a gather finds an element, 0 if that is masked, and NaN outside the row."""
    return node(op, node("spread", 1, data=width), index)


def _as_row(value: Node, width: Width | None) -> Node:
    return node("spread", value, data=width) if value.per_row else value


def _rule(result: Node, parts: list[Part], width: Width | None) -> Iterator[tuple[Node, Part]]:
    """What each argument of `result` gets of the gradient that reaches it.

    `width` is that of its first row.
    """
    args, whole = result.args, _total(parts)
    dy, last = whole.value, args[-1]
    match result.op:
        case "where" if args[0].per_row and not result.per_row:
            for part in _few(parts):
                yield args[1], part._replace(gate=args[0])
                yield args[2], part._replace(gate=~args[0])
        case "where":
            yield args[1], Part(where(args[0], dy, 0), True)
            yield args[2], Part(where(args[0], 0, dy), True)
        case "zero_rows":
            yield last, Part(where(args[0], 0, dy), True)
        case "sum":
            yield last, whole
        case "max" if result.data == "first":  # PyTorch's along a dim, which shares nothing
            earliness = -node("column", data=width)
            places = where(equal(last, result), earliness, -math.inf)
            is_first = equal(earliness, node("max", places))
            yield last, Part(where(is_first, dy, 0), True)
        case "max":
            top = equal(last, result)
            yield last, Part(where(top, dy / node("sum", where(top, 1, 0)), 0), True)
        case "pick":
            is_inside = node("is_inside", last, data=width)
            harmless = is_inside | (is_unused(dy) if whole.sparse else False)
            spoilt = node("where", harmless, 0, math.nan, data="spoilt")
            yield args[0], Part(where(node("is_column", last, data=width), dy, spoilt), True)
        case "gather":  # "scatter" gives each element the sum of the terms that have its id
            yield args[0], Part(node("scatter", _as_row(dy, last.width), last, data=width), True)
            if last.op != "top_ids":
                is_inside = _presence("gather", last, width) >= 0
                harmless = is_inside | (is_unused(dy) if whole.sparse else False)
                yield args[0], Part(node("sum", where(harmless, 0, math.nan)), True)
        case "scatter":
            found = node("gather", _as_row(dy, result.data), last)
            yield args[0], Part(where(_presence("gather", last, result.data) > 0, found, 0), True)
        case "scan":
            yield from _scan_rule(result, whole._replace(value=_as_row(dy, width)))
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
            if parts := [
                part for part in parts if _scaled(part.value, True)[0] is not probabilities
            ]:
                whole = _total(parts)
                total = functools.reduce(operator.add, (_sum(part.value, width) for part in parts))
                share = whole._replace(value=total).times(probabilities)
                yield last, whole._replace(value=whole.value - share.value)
        case "expectation":
            probabilities = node("softmax", last)
            yield args[0], whole.times(probabilities)._replace(sparse=True)
            change = weighted(probabilities, node("centred", *args, data=result.data))
            yield last, whole.times(change)._replace(sparse=True)
        case "centred":
            probabilities, total = node("softmax", last), _sum(dy, width)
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
        case "weighted":
            yield args[0], whole.times(last)
            yield last, Part(weighted(args[0], dy), True)
        case "divide" if exponent := _logistic(last):  # whose exponential may overflow
            yield args[0], whole.times(node("sigmoid", -exponent))
            yield exponent, whole.times(-result * node("sigmoid", exponent))
        case "divide" if last.per_row and not (result.per_row or whole.sparse):
            yield from ((args[0], part.times(1 / last)) for part in _few(parts))
            yield last, Part(-_sum(whole.times(args[0]).value, width) / last / last, summed=True)
        case "divide":
            yield args[0], whole.over(last)
            yield last, whole.over(last).times(-result)
        case op:
            for arg, slope in zip(args, PRIMITIVES[op].partials(result, *args), strict=False):
                slope = as_node(slope)
                apart = _few(parts) if slope.per_row else [whole]
                through = Part.times if op == "multiply" else _through
                yield from ((arg, through(part, slope)) for part in apart)


def _scan_rule(result: Node, reaching: Part) -> Iterator[tuple[Node, Part]]:
    """Each element is one step, from the state before it to the state after it.

    The gradient of those states is a linear scan from the other end, whose factors are the slopes
    of the steps. Nothing is divided, so zeros and infinities need no special case.
    """
    (kind, reverse, exclusive), dy, x = result.data, reaching.value, result.args[0]
    if kind == "sum":
        yield x, Part(scan(kind, dy, reverse=not reverse, exclusive=exclusive), reaching.sparse)
        return
    before = scan(kind, *result.args, reverse=reverse, exclusive=True)
    carried, *slopes = _step_slopes(kind, before, x)

    def times(slope: Node, gradient: Node) -> Node:
        """An element with no share in a maximum gets nothing, even of NaN."""
        is_share = kind in ("max", "logsumexp")
        return weighted(slope, gradient) if is_share else weighted(gradient, slope)

    own = dy if exclusive else times(carried, dy)
    later = scan("linear", carried, own, reverse=not reverse, exclusive=True)
    after = later if exclusive else later + dy
    for arg, slope in zip(result.args, slopes, strict=True):
        yield arg, Part(times(slope, after), True)


def _step_slopes(kind: str, before: Node, x: Node) -> tuple[Node, ...]:
    """The slopes of one step of a scan: in the state before it, and then in each of its rows."""
    if kind == "linear":
        return x, before, ONE
    if kind == "prod":
        return x, before
    if kind == "max":  # the last among ties takes all, as in PyTorch
        takes_over = (x >= before) | node("not_equal", x, x)
        return where(takes_over, 0, 1), where(takes_over, 1, 0)
    lead = where(equal(x, -math.inf), -math.inf, x - before)  # -inf has no weight, even when first
    return node("sigmoid", -lead), node("sigmoid", lead)


def _through(part: Part, slope: Node) -> Part:
    """A part times a derivative from the table, with care for a kink and for a reciprocal."""
    if slope.op == "where":
        return Part(weighted(slope, part.value), True)
    if slope.op == "divide" and slope.args[0] is ONE:
        divisor = slope.args[1]
        core, factor = (part.value, ONE) if part.sparse or divisor.per_row else _scaled(part.value)
        return Part(core, part.sparse).over(divisor).times(factor)
    return part.times(slope)


def _logistic(divisor: Node) -> Node | None:
    """The `u` of `1 + exp(u)`, if it is that."""
    if divisor.op == "add" and ONE in divisor.args:
        return next((arg.args[0] for arg in divisor.args if arg.op == "exp"), None)
    return None


def _unless_unused(change: Node, reaching: Part) -> Node:
    """A softmax of NaN adds nothing when no element of it was used."""
    if not reaching.sparse:
        return change
    used = node("sum", where(is_unused(reaching.value), 0, 1))
    return where(is_unused(used), 0, change)


# Beyond the gradient. Both of these are made of `gradient`, so each primitive still has one rule.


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
    ones = {leaf: ONE for leaf in forward.find("input", "value") if leaf.data in seeds}
    if graph.has_short_rows or graph.find("scan"):  # which take nothing but rows
        ones |= {x: _as_row(ONE, forward.widths.get(x.width)) for x in ones if x.width}
    made = substituted(forward.results.values(), ones)
    types = [None if name in graph.integers else graph.types.get(name) for name in graph.results]
    return replace(
        forward,
        name=f"{graph.name}_tangent",
        inputs=tuple(name for name in forward.inputs if name not in seeds),
        values=tuple(name for name in forward.values if name not in seeds),
        results={
            name: node("cast", made[each], data=dtype) if dtype else made[each]
            for (name, each), dtype in zip(forward.results.items(), types, strict=True)
        },
    )
