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
from typing import NamedTuple

from .ledger import Ledger
from .nodes import ARGUMENT, Graph, Node, as_node, is_moderate, node, where

MOST_FACTORS = 8  # that a product is taken apart into
NOISE = 2.0**-20  # of a sum of squares. Less than that is all that is left of a constant row
_ALL = as_node(True)


def is_gradient(graph: Graph) -> bool:
    """Whether it is the gradient of a formula, in which no user wrote a step."""
    return "_backward" in graph.name and any(
        name == "dy" and not each.startswith(ARGUMENT) for each, name in graph.public.items()
    )


def is_leading(reduction: Node) -> bool:
    """Whether it is merged first in its round, so that the other sums can be rescaled to it."""
    return reduction.op == "row_max" or (reduction.op == "sum" and type(reduction.data) is tuple)


def product_of(factors: Iterable[Node]) -> Node:
    return functools.reduce(operator.mul, factors, as_node(1))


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


class Sample(NamedTuple):
    """The elements of a row that a condition chooses, as in `np.var(x, where=chosen)`."""

    row: Node
    chosen: Node

    @property
    def terms(self) -> Node:
        return where(self.chosen, self.row, 0)


class Deviation(NamedTuple):
    """`sample - mean`, where the mean is any multiple of the sample's sum."""

    sample: Sample
    mean: Node


class Term(NamedTuple):
    """A product, as `scale * weights * deviations`."""

    scale: float
    weights: tuple[Node, ...]
    deviations: tuple[Deviation, ...]


def _deviation(row: Node, mean: Node, chosen: Node) -> Deviation | None:
    if row.per_row or not mean.per_row or mean.op not in ("multiply", "divide"):
        return None
    sample, factors = Sample(row, chosen), mean.args[: 1 if mean.op == "divide" else 2]
    return Deviation(sample, mean) if node("sum", sample.terms) in factors else None


def _term_of(product: Node) -> Term:
    scale, weights, deviations, chosen = 1.0, list[Node](), list[Deviation](), _ALL
    if product.op == "where" and product.args[2] is as_node(0):
        chosen, product, _ = product.args
    for each in factors_of(product):
        sides = each.args if each.op == "subtract" else None
        if is_moderate(each):
            scale *= each.data
        elif sides and (deviation := _deviation(sides[0], sides[1], chosen)):
            deviations.append(deviation)
        elif sides and (deviation := _deviation(sides[1], sides[0], chosen)):
            deviations.append(deviation)
            scale = -scale
        else:
            weights.append(each)
    return Term(scale, tuple(weights), tuple(deviations))


class Moments:
    """Lowers each mean that has squares about it, and the sums that would wait for that mean."""

    def __init__(self, lowering: Ledger) -> None:
        self.lowering, self.online, graph = lowering, lowering.online, lowering.graph
        # An infinite weight would give NaN here and not inf, which only a gradient can afford.
        self.takes_weights = is_gradient(graph)
        terms = (_term_of(total.args[0]) for total in graph.find("sum"))
        pairs = (term.deviations for term in terms if not term.weights)
        samples = (each.sample for pair in pairs if len(pair) == 2 for each in pair)
        self.samples = {sample.terms: sample for sample in samples}

    def averaged_by(self, value: Node) -> Sample | None:
        """The sample whose very mean it is."""
        if value.op != "divide" or value.args[0].op != "sum":
            return None
        (total, count), ragged = value.args, self.lowering.ragged
        if not (sample := self.samples.get(total.args[0])):
            return None
        if sample.chosen is _ALL:
            return sample if count.op == "size" or (count.op == "width" and not ragged) else None
        ones = (as_node(1), node("spread", 1))
        return sample if count in (node("sum", where(sample.chosen, k, 0)) for k in ones) else None

    def mean(self, sample: Sample) -> Node:
        """Far from 0 the deviations are exact, so they can correct it. Near 0 they cannot."""
        (total, count), centre = self.leading(sample), self.centre(sample)
        is_far = self.moment((), (sample, sample)) <= total * centre
        size = count if self.may_be_few(sample) else self.lowering.size
        plain = node("divide", total, size, data="exact") if self.online else centre
        return self.lowering.named("mean", where(is_far, centre - self.error(sample), plain))

    def sum(self, product: Node) -> Node | None:
        """The sum of a product, if it is one that need not wait for a mean."""
        if product in self.samples:
            return self.leading(self.samples[product])[0]
        scale, weights, deviations = _term_of(product)
        samples = tuple(each.sample for each in deviations)
        if not samples or any(self.samples.get(each.terms) != each for each in samples):
            return None
        if len(samples) > (int(self.takes_weights) if weights else 2):
            return None
        depth, *others = (self.depth(each.terms) for each in samples)
        if others not in ([], [depth]) or any(self.depth(each) > depth for each in weights):
            return None

        distances, moment = list(map(self.distance, deviations)), self.moment(weights, samples)
        if not weights and self.averaged_by(deviations[-1].mean):  # so its deviations add up to 0
            first = self.moment((), samples[:1])
            total = moment + distances[1] * first if others else first - first
        else:
            total = self.moved(weights, samples, distances, self.leading(samples[0])[1])
        if others and deviations[0] == deviations[1]:
            overflowed = math.inf if self.online else moment  # merging makes NaN of inf
            total = where(moment < math.inf, where(total < moment * NOISE, 0, total), overflowed)
        if self.online:  # the centre is finite, but an infinite element must give NaN
            total = sum((0 * each for each in dict.fromkeys(distances)), total)
        return total * scale

    def depth(self, value: Node) -> int:
        return self.lowering.depth(self.lowering.made[value])

    def may_be_few(self, sample: Sample) -> bool:
        return self.lowering.ragged or sample.chosen is not _ALL

    def terms(self, sample: Sample, values: Node | float) -> Node:
        """Lowered values, with 0 for the elements that the sample leaves out."""
        return where(self.lowering.lowered(sample.chosen), values, 0)

    def leading(self, sample: Sample) -> tuple[Node, Node]:
        """The sample's sum and its count."""
        lowering, ones = self.lowering, self.terms(sample, 1)
        terms, depth = lowering.made[sample.terms], self.depth(sample.terms) + 1
        if not self.online:
            return node("sum", terms), lowering.size if ones.is_constant else node("sum", ones)
        count = lowering.named("count", node("sum", ones, data=("leading", depth)))
        lowering.depths[count] = depth
        return node("sum", terms, data=("leading",)), count

    def centre(self, sample: Sample, own: bool = False) -> Node:
        """The centre of the row, or of a partial state. Where states merge it is finite, or else an
        infinite element or an empty tile would make every sum NaN."""
        (total, count), named = self.leading(sample), self.lowering.named
        if not self.online:
            return named("centre", total / count)
        if prefix := "own_" * own:
            total, count = node("own_max", total), node("own_max", count)
        rough = named(f"{prefix}rough", total * node("reciprocal", count))
        return named(f"{prefix}centre", where(node("absolute", rough) < math.inf, rough, 0))

    def error(self, sample: Sample) -> Node:
        """How far the centre lies above the true mean."""
        excess, count = -self.moment((), (sample,)), self.leading(sample)[1]
        error = excess * node("reciprocal", count) if self.online else excess / count
        return self.lowering.named("error", error)

    def distance(self, deviation: Deviation) -> Node:
        """The distance from the formula's mean to the centre, or 0 if there is no element."""
        sample, mean = deviation
        if self.averaged_by(mean):  # without the mean's own rounding
            distance = self.error(sample)
        else:
            distance = self.centre(sample) - self.lowering.made[mean]
        has_elements = self.leading(sample)[1] > 0
        return where(has_elements, distance, 0) if self.may_be_few(sample) else distance

    def moment(self, weights: tuple[Node, ...], samples: tuple[Sample, ...]) -> Node:
        """The sum of the weights times each sample's deviations from its centre."""
        lowering, factors = self.lowering, [self.weight(weights)]
        for each in samples:
            deviations = lowering.made[each.row] - self.centre(each, own=True)
            factors.append(lowering.named("deviation", deviations))
        product = factors[0] * product_of(factors[1:])
        total = node("sum", self.terms(samples[0], product))
        name = "comoment" if weights else ("residual", "squares")[len(samples) - 1]
        lowering.labels.setdefault(total, name)
        if self.online and total not in lowering.rescaled:
            lowering.rescaled[total] = lowering.named(name, total)  # `moved` will ask for it again
            steps = [self.centre(each, own=True) - self.centre(each) for each in samples]
            steps = [lowering.named("step", each) for each in steps]
            count = node("own_max", self.leading(samples[0])[1])
            lowering.rescaled[total] = self.moved(weights, samples, steps, count)
        return total

    def weight(self, weights: tuple[Node, ...]) -> Node:
        return product_of(self.lowering.made[each] for each in weights)

    def moved(
        self, weights: tuple[Node, ...], samples: tuple[Sample, ...], steps: list[Node], count: Node
    ) -> Node:
        """A moment, after a step is added to each sample's deviations."""
        total = self.moment(weights, samples)
        if weights:  # their sum takes the count's place
            weight = self.terms(samples[0], self.weight(weights))
            depth = self.lowering.depth(total if self.online else node("sum", weight))
            count = self.lowering.sum_in_round(weight, depth)
        if len(samples) == 1:
            return total + count * steps[0]
        first, second = (self.moment((), (each,)) for each in samples)
        return total + steps[0] * (second + count * steps[1]) + steps[1] * first
