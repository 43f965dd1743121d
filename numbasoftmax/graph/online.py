"""Online softmax: its maximum, and every sum that depends on it, in one round.

The softmax family is not expanded into `max` and `sum`. A thread takes its exponentials under its
`own_max`, without waiting for the row's `row_max`. Its sums then share the maximum's round, and
each has a rule that rescales it when the maximum rises.
"""

import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from .ledger import Ledger, is_state
from .moments import factors_of, product_of
from .nodes import Node, as_node, equal, is_moderate, node, ordered, substituted, weighted, where

_ZERO = as_node(0)
_PRODUCTS = ("multiply", "weighted")


class Linear(NamedTuple):
    """An expression as `terms + constant`. When the maxima rise, each term changes by `shift`."""

    terms: Node
    shift: Node = _ZERO
    constant: Node = _ZERO


def untempered(logits: Node) -> tuple[Node, ...]:
    """The logits before their temperature, and the temperature if they have one.

    The maximum is subtracted before the temperature divides, so that nothing overflows.
    """
    return logits.args if logits.op == "tempered" else (logits,)


class Softmax:
    """The parts of the softmax of some lowered logits."""

    def __init__(self, lowering: Ledger, logits: Node) -> None:
        self.lowering, named = lowering, lowering.named
        self.base, *self.temperature = untempered(logits)
        self.max = node("row_max", self.base)
        self.own = node("own_max", self.max)
        self.shifted = self.scaled(named("shifted", self.base - self.own))
        self.fall = self.scaled(node("fall", self.own, self.max))
        self.factor = named("factor", node("exp_shifted", self.fall))
        self.exps = named("exps", node("exp_shifted", self.shifted))
        self.total = named("total", node("sum", self.exps))
        lowering.rescaled[self.total] = named("rescaled", self.total * self.factor)

    def scaled(self, shifted: Node) -> Node:
        return node("tempered", shifted, *self.temperature) if self.temperature else shifted

    def log_of(self, base: Node) -> Node:
        """The log-probability of the row, or of one element of it."""
        return self.scaled(base - self.max) - self.log_total

    def weight_of(self, base: Node) -> Node:
        """The row's probabilities, or one element's. Under the row's maximum all threads agree."""
        return node("exp_shifted", self.scaled(base - self.max)) * node("reciprocal", self.total)

    @property
    def weights(self) -> Node:
        """The probabilities from the exponentials that each thread has taken already."""
        share = self.lowering.named("share", self.factor * node("reciprocal", self.total))
        return node("multiply", self.exps, share, data="weights")

    @property
    def rest(self) -> Node:
        """The total without the maxima, which would round small terms away."""
        rest = node("sum", where(equal(self.base, self.own), 0, self.exps))
        lowered = self.lowering.rescaled[self.total]
        self.lowering.rescaled[rest] = where(equal(self.own, self.max), rest, lowered)
        return self.lowering.named("rest", rest)

    @property
    def log_total(self) -> Node:
        return self.lowering.named("logarithm", node("log_of_total", self.total, self.rest))

    @property
    def logsumexp(self) -> Node:
        """Under a maximum of +inf the total is NaN, but `rest` is NaN only if an element is."""
        return self.scaled(self.max) + where(equal(self.max, math.inf), self.rest, self.log_total)


class Sums:
    """Lowers sums, so that those of probabilities and log-probabilities need no further round."""

    def __init__(self, lowering: Ledger) -> None:
        self.lowering, self.made, self.rescaled = lowering, lowering.made, lowering.rescaled
        self.depth, self.named = lowering.depth, lowering.named
        # Sums of multiples of log-probabilities and of anything else, each with `earliest`.
        self.linears: dict[Node, int] = {}

    def sum(self, values: Node) -> Node:
        if total := self.sum_under_softmaxes(values):
            return total
        if values.op in _PRODUCTS and not values.args[0].per_row:
            weights, logs = values.args
            if logs in self.linears and self.depth(self.made[weights]) <= self.earliest(logs):
                return self.weighted_sum(values.op, self.made[weights], logs)
        terms, shift, constant = self.linear(values, self.earliest(values))
        total = terms if terms is _ZERO else node("sum", terms)
        if shift is not _ZERO:
            self.rescaled[total] = total + weighted(self.lowering.count(self.depth(total)), shift)
        return total if constant is _ZERO else total + weighted(self.lowering.size, constant)

    def sum_under_softmaxes(self, product: Node) -> Node | None:
        """`sum(softmax(x) * softmax(y) * values)`, or the like, in the softmaxes' own round."""
        factors = factors_of(product)
        parts = [
            Softmax(self.lowering, self.made[each.args[0]])
            for each in factors
            if each.op == "softmax"
        ]
        depths = {self.depth(each.base) for each in parts}
        if len(depths) != 1 or len(factors) == 1 or self.lowering.compares_weights:
            return None
        self.lowering.lowered(
            values := product_of(each for each in factors if each.op != "softmax")
        )
        if self.earliest(values) > (depth := depths.pop()):
            return None
        terms, shift, constant = self.linear(values, depth)
        exps, factor = product_of(each.exps for each in parts), product_of(p.factor for p in parts)
        total, mass = _ZERO, self.named("total", node("sum", exps))
        self.rescaled[mass] = mass * factor
        if terms is not _ZERO:
            total = self.named("moment", node("sum", exps * terms))
            # Far below the maximum, finite terms may overflow where their true weights are 0.
            spoilt = self.named("spoilt", self.lowering.sum_in_round(terms * 0, depth + 1))
            scaled = where(equal(spoilt, 0), weighted(factor, total), factor * total)
            moved = _ZERO if shift is _ZERO else weighted(mass * factor, shift)
            self.rescaled[total] = _combined("add", scaled, moved)
        if constant is not _ZERO or terms is _ZERO:
            total = _combined("add", total, mass * constant)
        total = total / product_of(each.total for each in parts)
        return where(equal(self.lowering.count(), 0), 0, total) if self.lowering.ragged else total

    def weighted_sum(self, product: str, weights: Node, logs: Node) -> Node:
        """`sum(weights * logs)`, as soft targets need, in the round of the softmax."""
        terms, shift, constant = self.linear(logs, self.earliest(logs))
        total = node("sum", node(product, weights, terms))
        mass = self.named("mass", self.lowering.sum_in_round(weights, self.depth(total)))
        self.rescaled[total] = total + weighted(mass, shift)
        # In a row with nothing in it the mass is 0, and the logarithm of the total is -inf.
        return total + node("weighted" if self.lowering.ragged else product, mass, constant)

    def expectation(self, values: Node, softmax: Softmax, plain: bool) -> Node:
        depth = self.depth(softmax.base)
        if self.earliest(values) > depth:
            times = operator.mul if plain else weighted
            return node("sum", times(softmax.weights, self.made[values]))
        linear = self.linear(values, depth)
        mean = linear.constant * (softmax.total / softmax.total)  # NaN where the softmax is
        if linear.terms is not _ZERO:
            mean = _combined(
                "add", self.moment(linear, softmax, plain) / softmax.total, linear.constant
            )
        return (
            where(equal(self.lowering.count(), 0), 0, mean)
            if self.lowering.ragged and not plain
            else mean
        )

    def centred(self, values: Node, softmax: Softmax, plain: bool) -> Node:
        """`values - expectation(values)`, in which the row's own numbers cancel."""
        depth = self.depth(softmax.base)
        if values.per_row or self.earliest(values) > depth:
            return self.made[values] - self.expectation(values, softmax, plain)
        linear = self.linear(values, depth)
        owns = [each for each in ordered([linear.terms], is_state) if each.op == "own_max"]
        swaps = {own: own.args[0] for own in owns if self.depth(own) == depth}
        terms = substituted([linear.terms], swaps, is_state)[linear.terms]
        return terms - self.named("mean", self.moment(linear, softmax, plain) / softmax.total)

    def moment(self, linear: Linear, softmax: Softmax, plain: bool) -> Node:
        """`sum(exps * terms)`."""
        times = operator.mul if plain else weighted
        product = times(softmax.exps, linear.terms)
        if linear.terms is softmax.shifted:  # -inf only where its exponential is 0
            product = softmax.exps * node("floored", linear.terms)
        moment = self.named("moment", node("sum", product))
        moves = linear.shift is not _ZERO
        moved = moment + weighted(softmax.total, linear.shift) if moves else moment
        self.rescaled[moment] = times(
            softmax.factor, self.named("moved", moved) if moves else moved
        )
        return moment

    def note_if_linear(self, values: Node) -> None:
        args = values.args
        scales = values.op in ("multiply", "divide") and is_moderate(args[1])
        scales |= values.op == "multiply" and is_moderate(args[0])
        combines = scales or values.op in ("add", "subtract", "negative")
        if values.op == "log_softmax":
            self.linears[values] = self.depth(self.made[args[0]])
        elif combines and any(arg in self.linears for arg in args):
            self.linears[values] = max(map(self.earliest, args))

    def earliest(self, values: Node) -> int:
        """The first round in which `linear` can make terms of it."""
        if values in self.linears:
            return self.linears[values]
        return 0 if values.per_row else self.depth(self.made[values])

    def linear_steps(self, roots: Iterable[Node]) -> list[Node]:
        return ordered(roots, lambda each: each.op == "log_softmax" or each not in self.linears)

    def has_compared_logs(self, values: Node) -> bool:
        steps = self.linear_steps(values.args if values.op in _PRODUCTS else [values])
        return any(each in self.linears and each in self.lowering.compared for each in steps)

    def linear(self, values: Node, depth: int) -> Linear:
        """A sum is linear, so the row's own numbers move out of it, and need not be known yet."""
        found: dict[Node, Linear] = {}
        for each in self.linear_steps([values]):
            if each.per_row:
                found[each] = Linear(_ZERO, constant=self.made[each])
            elif each.op == "log_softmax" and self.earliest(each) == depth:
                softmax = Softmax(self.lowering, self.made[each.args[0]])
                found[each] = Linear(softmax.shifted, softmax.fall, -softmax.log_total)
            elif each.op == "log_softmax" or each not in self.linears:
                found[each] = Linear(self.made[each])
            elif each.op in ("multiply", "divide"):
                scale, rest = sorted(each.args, key=lambda arg: not arg.is_constant)
                parts = (p if p is _ZERO else node(each.op, p, scale) for p in found[rest])
                found[each] = Linear(*parts)
            else:
                columns = zip(*(found[arg] for arg in each.args), strict=True)
                found[each] = Linear(*(_combined(each.op, *parts) for parts in columns))
        return found[values]


def _combined(op: str, *parts: Node) -> Node:
    """The sum, difference or negative of like parts of `Linear`s, in which `_ZERO` is no part."""
    first, last = parts[0], parts[-1]
    if last is _ZERO:
        return first
    if op == "negative" or first is _ZERO:
        return last if op == "add" else -last
    return first + last if op == "add" else _difference(first, last)


def _difference(first: Node, second: Node) -> Node:
    """`first - second` for parts of two log-softmaxes: 0 if they are equal, accurate if close."""
    if first.op == second.op == "tempered" and first.args[1] is second.args[1]:
        return node("tempered", first.args[0] - second.args[0], first.args[1])
    logs = [each.args[0] for each in (first, second) if each.op == "negative"]
    if [each.op for each in logs] == ["log_of_total"] * 2:
        return node("log", logs[1].args[0] / logs[0].args[0])
    return first - second


def scaled_weights(product: Node) -> Node | None:
    """A number times a softmax's weights joins their share: one product an element, and not two."""
    if (
        product.op != "multiply"
        or product.data
        or product.args[0].per_row == product.args[1].per_row
    ):
        return None
    scale, values = sorted(product.args, key=lambda arg: not arg.per_row)
    is_weighted = values.op == "weighted"
    if (weights := values.args[0] if is_weighted else values).data != "weights":
        return None
    scaled = node("multiply", weights.args[0], weights.args[1] * scale, data="weights")
    return weighted(scaled, values.args[1]) if is_weighted else scaled
