"""Spell a graph in what a kernel can do: arithmetic, peaks and sums.

Speed is the number of rounds, so the softmax family is not expanded into `max` and `sum`. A thread
takes its exponentials under its `own_peak`, without waiting for the row's `peak`. Its sums then
share the peak's round, and each has a rule that rebases it when the peak rises.
"""

import functools
import math
import operator
from typing import NamedTuple

from .nodes import WIDEST, Graph, Node, as_node, equal, node, ordered, substituted, weighted, where

EXCHANGED = ("sum", "pick", "peak", "first")  # the reductions that are left
_ZERO = as_node(0)


def is_summary(value: Node) -> bool:
    return value.op in EXCHANGED or value.op in ("own_peak", "guess")


class Linear(NamedTuple):
    """An expression as `terms + constant`. When the peaks rise, each term changes by `shift`."""

    terms: Node
    shift: Node = _ZERO
    constant: Node = _ZERO


class Lowering:
    """`results` are the graph's, lowered. With `ragged`, a row may have any number of elements.

    With `firsts`, a device can find a peak's place in the peak's own round.
    """

    def __init__(self, graph: Graph, ragged: bool, firsts: bool = False) -> None:
        self.ragged, self.firsts, self.labels = ragged, firsts, dict[Node, str]()
        self.rebased: dict[Node, Node] = {}  # each sum under a peak, in terms of its parts
        self.loops: list[Node] = []
        self.turns: dict[Node, int] = {}
        self.made: dict[Node, Node] = {}
        for each in ordered(graph.results.values()):
            self.made[each] = lowered = self.lower(each, *(self.made[arg] for arg in each.args))
            if each in graph.labels:
                self.labels.setdefault(lowered, graph.labels[each])
        self.results = {name: self.made[result] for name, result in graph.results.items()}

    def turn(self, value: Node) -> int:
        """How many rounds the value waits for."""
        for each in ordered([value], self.turns.__contains__):
            if each not in self.turns:
                step = (each.op in EXCHANGED) - (each.op == "own_peak")
                self.turns[each] = max((self.turns[arg] for arg in each.args), default=0) + step
        return self.turns[value]

    def named(self, name: str, value: Node) -> Node:
        self.labels.setdefault(value, name)
        return value

    def count(self, turn: int = 1) -> Node:
        """The elements that take part, as counted in some round."""
        count = self.named("size", node("sum", 1, data=turn))
        self.turns[count] = turn
        return count

    @property
    def size(self) -> Node:
        return self.count() if self.ragged else self.named("size", node("size"))

    def lower(self, original: Node, *args: Node) -> Node:
        match original.op:
            case "size":
                return self.size
            case "max":
                return self.maximum(*args)
            case "argmax":
                return self.argmax(*args)
            case "sum":
                return self.sum(*original.args)
            case "pick":
                return self.pick(original.args[0], args[1])
            case "loop":
                self.loops.append(node("loop", *args))
                return self.loops[-1]
            case "final":
                self.turns[final := node("final", args[1])] = self.turn(args[0])
                return final
            case "softmax":
                return Softmax(self, *args).weights
            case "log_softmax":
                softmax = Softmax(self, *args)
                return (
                    softmax.scaled(self.named("gap", softmax.base - softmax.peak))
                    - softmax.log_total
                )
            case "centred":
                return self.centred(
                    original.args[0], Softmax(self, args[1]), original.data == "plain"
                )
            case "log_total":
                return Softmax(self, *args).log_total
            case "logsumexp":
                return Softmax(self, *args).logsumexp
            case "expectation":
                return self.expectation(
                    original.args[0], Softmax(self, args[1]), original.data == "plain"
                )
        spelled = _spelled(original.op, *args) if original.data is None else None
        return spelled or node(original.op, *args, data=original.data)

    def maximum(self, values: Node) -> Node:
        """A peak skips NaN and is never -inf, so a sum beside it says which NumPy would give."""
        seen = where(equal(values, -math.inf), 0, node("absolute", values) + 1)
        seen = self.named("seen", node("sum", seen))
        return where(seen > 0, node("peak", values), seen - math.inf)

    def argmax(self, values: Node) -> Node:
        """The first column that holds the peak. It counts from the far end, so that 0 is none."""
        peak, place = node("peak", values), WIDEST - node("column")
        if not self.firsts:
            places = where(equal(values, peak), place, -math.inf)
            return WIDEST - self.named("place", node("peak", places))
        own = node("own_peak", peak)
        first = self.named("place", node("first", where(equal(values, own), place, 0)))
        self.rebased[first] = where(equal(own, peak), first, 0)
        return WIDEST - first

    def sum(self, values: Node) -> Node:
        if values.op in ("multiply", "weighted") and not values.args[0].per_row:
            weights, logs = values.args
            if self.is_linear(logs) and self.turn(self.made[weights]) <= self.earliest(logs):
                return self.weighted_sum(values.op, self.made[weights], logs)
        terms, shift, constant = self.linear(values, self.earliest(values))
        total = terms if terms is _ZERO else node("sum", terms)
        if shift is not _ZERO:
            self.rebased[total] = total + weighted(self.count(self.turn(total)), shift)
        return total if constant is _ZERO else total + weighted(self.size, constant)

    def weighted_sum(self, product: str, weights: Node, logs: Node) -> Node:
        """`sum(weights * logs)`, as soft targets need, in the round of the softmax."""
        terms, shift, constant = self.linear(logs, self.earliest(logs))
        total = node("sum", node(product, weights, terms))
        mass = self.named("mass", node("sum", weights, data=self.turn(total)))
        self.turns[mass] = self.turn(total)
        self.rebased[total] = total + weighted(mass, shift)
        return total + node(product, mass, constant)

    def expectation(self, values: Node, softmax: "Softmax", plain: bool) -> Node:
        turn = self.turn(softmax.base)
        if self.earliest(values) > turn:
            times = operator.mul if plain else weighted
            return node("sum", times(softmax.weights, self.made[values]))
        linear = self.linear(values, turn)
        mean = linear.constant * (softmax.total / softmax.total)  # NaN where the softmax is
        if linear.terms is not _ZERO:
            mean = self.moment(linear, softmax, plain) / softmax.total + linear.constant
        return where(equal(self.count(), 0), 0, mean) if self.ragged and not plain else mean

    def centred(self, values: Node, softmax: "Softmax", plain: bool) -> Node:
        """`values - expectation(values)`, in which the row's own numbers cancel."""
        turn = self.turn(softmax.base)
        if values.per_row or self.earliest(values) > turn:
            return self.made[values] - self.expectation(values, softmax, plain)
        linear = self.linear(values, turn)
        owns = [each for each in ordered([linear.terms], is_summary) if each.op == "own_peak"]
        swaps = {own: own.args[0] for own in owns if self.turn(own) == turn}
        terms = substituted([linear.terms], swaps, is_summary)[linear.terms]
        return terms - self.named("mean", self.moment(linear, softmax, plain) / softmax.total)

    def moment(self, linear: Linear, softmax: "Softmax", plain: bool) -> Node:
        """`sum(exps * terms)`."""
        times = operator.mul if plain else weighted
        product = times(softmax.exps, linear.terms)
        if linear.terms is softmax.gap:  # -inf only where its exponential is 0
            product = softmax.exps * node("floored", linear.terms)
        moment = self.named("moment", node("sum", product))
        shifted = linear.shift is not _ZERO
        moved = moment + weighted(softmax.total, linear.shift) if shifted else moment
        self.rebased[moment] = times(
            softmax.factor, self.named("shifted", moved) if shifted else moved
        )
        return moment

    def is_linear(self, values: Node) -> bool:
        """Whether it is a sum of multiples of log-probabilities, and of anything else."""
        args = values.args
        scales = values.op in ("multiply", "divide") and _is_finite(args[1]) and args[1].data != 0
        scales |= values.op == "multiply" and _is_finite(args[0]) and args[0].data != 0
        combines = scales or values.op in ("add", "subtract", "negative")
        return values.op == "log_softmax" or (combines and any(map(self.is_linear, args)))

    def earliest(self, values: Node) -> int:
        """The first round in which `linear` can make terms of it."""
        if values.op == "log_softmax":
            return self.turn(self.made[values.args[0]])
        if self.is_linear(values):
            return max(self.earliest(arg) for arg in values.args)
        return 0 if values.per_row else self.turn(self.made[values])

    def linear(self, values: Node, turn: int) -> Linear:
        """A sum is linear, so the row's own numbers move out of it, and need not be known yet."""
        if values.per_row:
            return Linear(_ZERO, constant=self.made[values])
        if values.op == "log_softmax" and self.earliest(values) == turn:
            softmax = Softmax(self, self.made[values.args[0]])
            return Linear(softmax.gap, softmax.fall, -softmax.log_total)
        if values.op == "log_softmax" or not self.is_linear(values):
            return Linear(self.made[values])
        if values.op in ("multiply", "divide"):
            scale, rest = sorted(values.args, key=lambda arg: not arg.is_constant)
            parts = self.linear(rest, turn)
            return Linear(*(p if p is _ZERO else node(values.op, p, scale) for p in parts))
        columns = zip(*(self.linear(arg, turn) for arg in values.args), strict=True)
        combine = _difference if values.op == "subtract" else functools.partial(node, values.op)
        return Linear(*(combine(*p) if set(p) != {_ZERO} else _ZERO for p in columns))

    def pick(self, values: Node, index: Node) -> Node:
        found = self.element(values, index)
        if self.ragged:
            found = where(self.named("unmasked", node("pick", 1, index)) > 0, found, 0)
        return where(node("is_inside", index), found, math.nan)

    def element(self, values: Node, index: Node) -> Node:
        """`values[index]`. It picks what waits for no round, and computes on that."""
        at: dict[Node, Node] = {}
        for each in ordered(
            [values], lambda v: v.op.endswith("softmax") or v.op == "centred" or self.is_ready(v)
        ):
            if each.per_row:
                at[each] = self.made[each]
            elif self.is_ready(each):
                at[each] = self.named("picked", node("pick", self.made[each], index))
            elif each.op == "spread":
                at[each] = at[each.args[0]]
            elif each.op == "centred":
                mean = self.expectation(each.args[0], Softmax(self, self.made[each.args[1]]), False)
                at[each] = self.element(each.args[0], index) - mean
            elif each.op.endswith("softmax"):
                softmax = Softmax(self, self.made[each.args[0]])
                base = self.element(untempered(each.args[0])[0], index)
                log = softmax.scaled(base - softmax.peak) - softmax.log_total
                at[each] = log if each.op == "log_softmax" else node("exp_gap", log)
            else:
                at[each] = self.lower(each, *(at[arg] for arg in each.args))
        return at[values]

    def is_ready(self, values: Node) -> bool:
        return values.per_row or (values.op != "spread" and not self.turn(self.made[values]))


def untempered(logits: Node) -> tuple[Node, ...]:
    """The logits before their temperature, and the temperature if they have one.

    The peak is subtracted before the temperature divides, so that nothing overflows.
    """
    return logits.args if logits.op == "tempered" else (logits,)


class Softmax:
    """The parts of the softmax of some lowered logits."""

    def __init__(self, lowering: Lowering, logits: Node) -> None:
        self.lowering, named = lowering, lowering.named
        self.base, *self.temperature = untempered(logits)
        self.peak = node("peak", self.base)
        self.own = node("own_peak", self.peak)
        self.gap = self.scaled(named("gap", self.base - self.own))
        self.fall = self.scaled(node("fall", self.own, self.peak))
        self.factor = named("factor", node("exp_gap", self.fall))
        self.exps = named("exps", node("exp_gap", self.gap))
        self.total = named("total", node("sum", self.exps))
        lowering.rebased[self.total] = named("rebased", self.total * self.factor)

    def scaled(self, gap: Node) -> Node:
        return node("tempered", gap, *self.temperature) if self.temperature else gap

    @property
    def weights(self) -> Node:
        share = self.lowering.named("share", self.factor * node("reciprocal", self.total))
        return node("multiply", self.exps, share, data="weights")

    @property
    def rest(self) -> Node:
        """The total without the maxima, which would round small terms away."""
        rest = node("sum", where(equal(self.base, self.own), 0, self.exps))
        lowered = self.lowering.rebased[self.total]
        self.lowering.rebased[rest] = where(equal(self.own, self.peak), rest, lowered)
        return self.lowering.named("rest", rest)

    @property
    def log_total(self) -> Node:
        return self.lowering.named("logarithm", node("log_of_total", self.total, self.rest))

    @property
    def logsumexp(self) -> Node:
        """Under a peak of +inf the total is NaN, but `rest` is NaN only if an element is."""
        return self.scaled(self.peak) + where(equal(self.peak, math.inf), self.rest, self.log_total)


def _difference(first: Node, second: Node) -> Node:
    """Of like parts of two log-softmaxes: exactly 0 if they are equal, and accurate if close."""
    if first.op == second.op == "tempered" and first.args[1] is second.args[1]:
        return node("tempered", first.args[0] - second.args[0], first.args[1])
    logs = [each.args[0] for each in (first, second) if each.op == "negative"]
    if [each.op for each in logs] == ["log_of_total"] * 2:
        return node("log", logs[1].args[0] / logs[0].args[0])
    return first - second


def _is_finite(value: Node) -> bool:
    return value.is_constant and math.isfinite(value.data)


def _spelled(op: str, *args: Node) -> Node | None:
    """An operation on elements that is better written in others; or None."""
    first, last = (args[0], args[-1]) if args else (_ZERO, _ZERO)
    match op:
        case "detach" | "stationary" | "guarded":
            return first
        case "not_negative":
            return where(first <= 0, 0, first)
        case "is_within":
            return (first >= args[1]) & (first <= args[2])
        case "root":
            return where((last < 0) & equal(args[1], args[1]), first, math.nan)
        case "maximum" | "minimum":
            first, last = sorted(args, key=lambda arg: arg.is_constant)
            loses = first < last if op == "maximum" else first > last
            return where(loses | node("not_equal", last, last), last, first)
        case "clip":
            return _spelled("minimum", _spelled("maximum", *args[:2]) or first, last)
        case "logaddexp":
            gap = where(equal(first, last), 0, -node("absolute", first - last))
            return (_spelled("maximum", *args) or first) + node("log1p", node("exp_gap", gap))
        case "divide" if (
            last.is_constant and math.frexp(last.data)[0] == 0.5 and 1e-30 < last.data < 1e30
        ):
            return first * (1 / last.data)  # which is exact
        case "power" if last.is_constant:
            return _power(first, last.data)
        case "multiply" if first.per_row != last.per_row:  # one product an element, and not two
            scale, values = sorted(args, key=lambda arg: not arg.per_row)
            if values.data == "weights":
                return node(op, values.args[0], values.args[1] * scale, data="weights")
            if values.op == "weighted" and values.args[0].data == "weights":
                return weighted(_spelled(op, values.args[0], scale) or scale, values.args[1])
    return None


def _power(base: Node, exponent: float) -> Node | None:
    if exponent == 0.5:
        return node("sqrt", base)
    if exponent in (-0.5, -1):
        return 1 / (node("sqrt", base) if exponent == -0.5 else base)
    if exponent in (0, 1):
        return base if exponent else node("spread", 1)
    if exponent in range(2, 17):
        half = _power(base, exponent // 2) or base
        return half * half * base if exponent % 2 else half * half
    return None
