"""A mean and the squares about it, in one round.

The squares are taken about a *centre*, which only has to be near the mean: a thread uses the mean
of its own tile. When two partial states merge, their sums move to the centre of both, as in Chan's
formula. So a plain sum and a count *lead* the round, just as a softmax's maximum does.

The deviations from the centre are summed too. That corrects the mean for rounding, so a constant
row equals its mean and has a variance of 0. A device that merges no states takes the same sums in
two rounds.
"""

import functools
import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from .nodes import ARGUMENT, Graph, Node, as_node, is_moderate, node, where

if TYPE_CHECKING:
    from .lowering import Lowering

MOST_FACTORS = 8  # that a product is taken apart into
NOISE = 2.0**-20  # of a sum of squares. Less than that is all that is left of a constant row


def is_gradient(graph: Graph) -> bool:
    """Whether it is the gradient of a formula, in which no user wrote a step."""
    return any(
        name == "dy" and not each.startswith(ARGUMENT) for each, name in graph.public.items()
    )


def is_leading(reduction: Node) -> bool:
    """Whether it is merged first in its round, so that the other sums can be rescaled to it."""
    return reduction.op == "row_max" or (reduction.op == "sum" and type(reduction.data) is tuple)


class Deviation(NamedTuple):
    """`values - mean`, where the mean is any multiple of the sum of the values."""

    values: Node
    mean: Node


class Term(NamedTuple):
    """A product, as `scale * weights * deviations`."""

    scale: float
    weights: tuple[Node, ...]
    deviations: tuple[Deviation, ...]


def product_of(factors: Iterable[Node]) -> Node:
    return functools.reduce(operator.mul, factors, as_node(1))


def _is_mean_of(values: Node, mean: Node) -> bool:
    if values.per_row or not mean.per_row or mean.op not in ("multiply", "divide"):
        return False
    return node("sum", values) in mean.args[: 1 if mean.op == "divide" else 2]


def factors_of(product: Node) -> list[Node]:
    """A product taken apart, squares included."""
    found, pending = list[Node](), [product]
    while pending:
        each = pending.pop()
        factors = each.args if each.op == "multiply" else ()
        if each.op == "power" and each.args[1] is as_node(1):  # the slope of a square
            factors = each.args[:1]
        elif each.op == "power" and each.args[1] is as_node(2):
            base = each.args[0]
            factors = (base.args[0] if base.op == "absolute" else base,) * 2
        if factors and len(pending + found) < MOST_FACTORS:
            pending += factors[::-1]
        else:
            found.append(each)
    return found


def _term_of(product: Node) -> Term:
    scale, weights, deviations = 1.0, list[Node](), list[Deviation]()
    for each in factors_of(product):
        if is_moderate(each):
            scale *= each.data
        elif each.op == "subtract" and _is_mean_of(*each.args):
            deviations.append(Deviation(*each.args))
        elif each.op == "subtract" and _is_mean_of(*each.args[::-1]):
            deviations.append(Deviation(*each.args[::-1]))
            scale = -scale
        else:
            weights.append(each)
    return Term(scale, tuple(weights), tuple(deviations))


class Moments:
    """Lowers each mean that has squares about it, and the sums that would wait for that mean."""

    def __init__(self, lowering: "Lowering") -> None:
        self.lowering, graph = lowering, lowering.graph
        # An infinite weight would give NaN here and not inf, which only a gradient can afford.
        self.takes_weights = is_gradient(graph)
        terms = (_term_of(total.args[0]) for total in graph.find("sum"))
        pairs = (term.deviations for term in terms if not term.weights)
        self.centred = {each.values for pair in pairs if len(pair) == 2 for each in pair}

    def is_mean(self, value: Node) -> bool:
        """Whether it is the very mean of a row that is centred."""
        if value.op != "divide" or value.args[0].op != "sum":
            return False
        total, count = value.args
        counts = count.op == "size" or (count.op == "width" and not self.lowering.ragged)
        return counts and total.args[0] in self.centred

    def mean(self, values: Node) -> Node:
        """Far from 0 the deviations are exact, so they can correct it. Near 0 they cannot."""
        (total, count), centre = self.leading(values), self.centre(values)
        is_far = self.moment((), (values, values)) <= total * centre
        size = count if self.lowering.ragged else self.lowering.size
        plain = node("divide", total, size, data="exact") if self.lowering.online else centre
        return self.lowering.named("mean", where(is_far, centre - self.error(values), plain))

    def sum(self, product: Node) -> Node | None:
        """The sum of a product, if it is one that need not wait for a mean."""
        if product in self.centred:
            return self.leading(product)[0]
        scale, weights, deviations = _term_of(product)
        rows = tuple(each.values for each in deviations)
        if not rows or not self.centred.issuperset(rows):
            return None
        if len(rows) > (int(self.takes_weights) if weights else 2):
            return None
        depth = self.depth(rows[0])
        if self.depth(rows[-1]) != depth or any(self.depth(each) > depth for each in weights):
            return None
        distances, moment = list(map(self.distance, deviations)), self.moment(weights, rows)
        if not weights and self.is_mean(deviations[-1].mean):  # about which that row adds up to 0
            first = self.moment((), rows[:1])
            total = moment + distances[1] * first if rows[1:] else first - first
        else:
            total = self.moved(weights, rows, distances, self.leading(rows[0])[1])
        if len(rows) == 2 and deviations[0] == deviations[1]:
            overflowed = math.inf if self.lowering.online else moment  # merging makes NaN of inf
            total = where(moment < math.inf, where(total < moment * NOISE, 0, total), overflowed)
        if self.lowering.online:  # whose centre is finite: an infinite element must give NaN
            total = sum((0 * each for each in dict.fromkeys(distances)), total)
        return total * scale

    def depth(self, value: Node) -> int:
        return self.lowering.depth(self.lowering.made[value])

    def leading(self, values: Node) -> tuple[Node, Node]:
        """The row's sum and its count."""
        lowering, depth = self.lowering, self.depth(values) + 1
        if not lowering.online:
            return node("sum", lowering.made[values]), lowering.size
        count = lowering.named("count", node("sum", 1, data=("leading", depth)))
        lowering.depths[count] = depth
        return node("sum", lowering.made[values], data=("leading",)), count

    def centre(self, values: Node, own: bool = False) -> Node:
        """That of the row, or of a partial state. Where states merge it must be finite, or else an
        infinite element or an empty tile would make every sum NaN."""
        total, count = self.leading(values)
        if not self.lowering.online:
            return self.lowering.named("centre", total / count)
        total, count = (node("own_max", each) if own else each for each in (total, count))
        named, prefix = self.lowering.named, "own_" if own else ""
        rough = named(f"{prefix}rough", total * node("reciprocal", count))
        return named(f"{prefix}centre", where(node("absolute", rough) < math.inf, rough, 0))

    def error(self, values: Node) -> Node:
        """How far the centre lies above the true mean."""
        excess, count = -self.moment((), (values,)), self.leading(values)[1]
        error = excess * node("reciprocal", count) if self.lowering.online else excess / count
        return self.lowering.named("error", error)

    def distance(self, deviation: Deviation) -> Node:
        """From the formula's mean to the centre. In a row with nothing in it, 0."""
        values, mean = deviation
        if self.is_mean(mean):  # without the mean's own rounding
            distance = self.error(values)
        else:
            distance = self.centre(values) - self.lowering.made[mean]
        return where(self.leading(values)[1] > 0, distance, 0) if self.lowering.ragged else distance

    def moment(self, weights: tuple[Node, ...], rows: tuple[Node, ...]) -> Node:
        """The sum of the weights times each row's deviation from its centre."""
        lowering = self.lowering
        weight = product_of(lowering.made[each] for each in weights)
        deviations = (lowering.made[row] - self.centre(row, own=True) for row in rows)
        total = node("sum", weight * product_of(lowering.named("deviation", d) for d in deviations))
        name = "comoment" if weights else ("residual", "squares")[len(rows) - 1]
        lowering.labels.setdefault(total, name)
        if lowering.online and total not in lowering.rescaled:
            lowering.named(name, total)
            lowering.rescaled[total] = total  # until `moved`, which asks for it again, returns
            steps = [self.centre(row, own=True) - self.centre(row) for row in rows]
            steps = [lowering.named("step", each) for each in steps]
            count = node("own_max", self.leading(rows[0])[1])
            lowering.rescaled[total] = self.moved(weights, rows, steps, count)
        return total

    def moved(
        self, weights: tuple[Node, ...], rows: tuple[Node, ...], steps: list[Node], count: Node
    ) -> Node:
        """A moment, after a step is added to each row's deviations."""
        total = self.moment(weights, rows)
        if weights:  # their sum takes the count's place
            weight = product_of(self.lowering.made[each] for each in weights)
            depth = self.lowering.depth(total if self.lowering.online else node("sum", weight))
            count = self.lowering.sum_in_round(weight, depth)
        if len(rows) == 1:
            return total + count * steps[0]
        first, second = (self.moment((), (row,)) for row in rows)
        return total + steps[0] * (second + count * steps[1]) + steps[1] * first
