"""Spell a graph in what a kernel can do: arithmetic, maxima and sums.

Speed is the number of rounds, so the softmax family is not expanded into `max` and `sum`. A thread
takes its exponentials under its `own_max`, without waiting for the row's `row_max`. Its sums then
share the maximum's round, and each has a rule that rescales it when the maximum rises.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .comparisons import compared, signed
from .moments import Moments, factors_of, product_of
from .nodes import (
    WIDEST,
    Graph,
    Node,
    as_node,
    equal,
    is_computed,
    is_moderate,
    node,
    ordered,
    substituted,
    weighted,
    where,
)
from .primitives import expanded

EXCHANGED = ("sum", "pick", "row_max", "first", "scan", "cut")  # all that needs other threads
_ZERO = as_node(0)
_PLACE = WIDEST - node("column")  # counted from the far end, so the first is largest and 0 is none
# For the comments in a kernel: the reductions that lowering adds, by their names there.
_PURPOSES = {
    "total": "the sum of the exponentials, rescaled whenever the maximum rises",
    "rest": "that sum without the maxima, beside which small terms would be rounded away",
    "moment": "a sum weighted by the exponentials, and rescaled as they are",
    "spoilt": "NaN if any of the values in that sum is infinite or NaN, and otherwise 0",
    "mass": "the sum of the weights, which says how far the weighted sum moves with the maximum",
    "size": "how many elements take part",
    "count": "how many elements there are, which with their sum gives a centre near the mean",
    "residual": "the sum of the deviations from the centre, which corrects the mean",
    "squares": "the sum of the squared deviations, or of their products with another row's",
    "comoment": "a weighted sum of the deviations from the centre",
    "width": "how many elements the sequence has, masked or not",
    "seen": "NaN if the row holds one and 0 if it is all -inf, which a maximum does not show",
    "place": "the first column that holds the maximum, counted from the far end",
    "nan_place": "the first column that holds a NaN, counted from the far end",
    "any_place": "the first column that takes part, counted from the far end",
    "unmasked": "1 if the indexed element takes part, and 0 if it is masked",
    "inverse": "the reciprocal of the indexed element, which keeps the sign of -0.0",
}
_PRODUCTS = ("multiply", "weighted")


def is_state(value: Node) -> bool:
    """Whether a round's exchange gives it, and not arithmetic on its arguments."""
    return value.op in EXCHANGED or value.op in ("own_max", "iterate")


class Linear(NamedTuple):
    """An expression as `terms + constant`. When the maxima rise, each term changes by `shift`."""

    terms: Node
    shift: Node = _ZERO
    constant: Node = _ZERO


class Lowering:
    """`results` are the graph's, lowered. With `ragged`, a row may have any number of elements.

    With `sequenced`, it may have any width too. With `online`, the device merges partial states, as
    a GPU does. A maximum's place then shares the maximum's round, and a variance that of its mean.
    """

    def __init__(
        self, graph: Graph, ragged: bool, sequenced: bool = False, online: bool = False
    ) -> None:
        self.sequenced = sequenced
        self.ragged, self.online, self.labels = ragged, online, dict[Node, str]()
        self.rescaled: dict[Node, Node] = {}  # each sum under a maximum, in terms of its parts
        self.purposes: dict[Node, str] = {}
        self.loops: list[Node] = []
        self.depths: dict[Node, int] = {}
        self.made: dict[Node, Node] = {}
        # Sums of multiples of log-probabilities and of anything else, each with `earliest`.
        self.linears: dict[Node, int] = {}
        self.graph = graph
        self.compared = compared(graph.results.values())
        self.signed = signed(graph.results.values())
        self.compares_weights = any(each.op == "softmax" for each in self.compared)
        self.moments = Moments(self)
        # An input's element needs no round, unless a row result may have been written over it.
        self.fetches = online and not ragged and not graph.rows
        self.results = {name: self.lowered(result) for name, result in graph.results.items()}

    def lowered(self, value: Node) -> Node:
        for each in ordered([value], self.made.__contains__):
            if each not in self.made:
                self.made[each] = lowered = self.lower(each, *(self.made[a] for a in each.args))
                self.note_if_linear(each)
                if each in self.graph.labels:
                    self.labels.setdefault(lowered, self.graph.labels[each])
        return self.made[value]

    def depth(self, value: Node) -> int:
        """How many rounds the value waits for."""
        for each in ordered([value], self.depths.__contains__):
            if each not in self.depths:
                step = (each.op in EXCHANGED) - (each.op == "own_max")
                self.depths[each] = max((self.depths[arg] for arg in each.args), default=0) + step
        return self.depths[value]

    def named(self, name: str, value: Node) -> Node:
        self.labels.setdefault(value, name)
        if name in _PURPOSES and value.op in EXCHANGED:
            self.purposes[value] = _PURPOSES[name]
        return value

    def count(self, depth: int = 1) -> Node:
        """The elements that take part, as counted in some round."""
        count = self.named("size", node("sum", 1, data=depth))
        self.depths[count] = depth
        return count

    def sum_in_round(self, values: Node, depth: int) -> Node:
        """A sum for a later round than it needs, so that others there can be rescaled by it."""
        if self.depth(values) + 1 == depth:
            return node("sum", values)
        self.depths[total := node("sum", values, data=depth)] = depth
        return total

    @property
    def size(self) -> Node:
        return self.count() if self.ragged else self.named("size", node("size"))

    @property
    def width(self) -> Node:
        """The row's elements, masked or not. To a device, "size" is that."""
        if self.sequenced:
            return self.named("width", node("sum", where(node("exists"), 1, 0)))
        return self.named("width" if self.ragged else "size", node("size"))

    def lower(self, original: Node, *args: Node) -> Node:
        match original.op:
            case "size":
                return self.size
            case "width":
                return self.width
            case "is_inside":
                return self.is_inside(*args)
            case "is_column" if is_computed(*args):
                return equal(node("column"), *args)
            case "is_ignored" if any(map(is_computed, args)):
                return equal(*map(index_as_float, args))
            case "max" if self.online and (values := _under_argmax(original)):
                return self.first_best(self.made[values])
            case "max":
                return self.maximum(*args)
            case "cut":
                return node("cut", *args, node("row_max", args[0]), data=original.data)
            case "argmax":
                return self.argmax(*args)
            case "sum":
                if original in self.compared and self.has_compared_logs(*original.args):
                    total = node("sum", *args)  # which may be one element, picked by a mask
                else:
                    total = self.moments.sum(*original.args) or self.sum(*original.args)
                return total + 0 if original in self.signed else total  # NumPy's is never -0.0
            case "divide" if sample := self.moments.averaged_by(original):
                return self.moments.mean(sample)
            case "divide" if self.needs_exact(original):
                return expanded("divide", *args, data="exact")
            case "divide" if self.online and not original.per_row and _is_root(args[1]):
                return args[0] * self.named("inverse_root", node("reciprocal", args[1]))
            case "pick":
                return self.pick(original.args[0], args[1])
            case "where" if args[2].data == "weights" and self.guards_empty_softmax(original):
                exps, share = args[2].args  # there the exponentials are 0, and the share is inf
                return node("multiply", exps, where(args[0], 0, share), data="weights")
            case "loop":
                self.loops.append(node("loop", *args))
                return self.loops[-1]
            case "final":
                self.depths[final := node("final", args[1])] = self.depth(args[0])
                return final
            case "softmax":
                softmax = Softmax(self, *args)
                return softmax.weight_of(softmax.base) if self.compares_weights else softmax.weights
            case "log_softmax":
                softmax = Softmax(self, *args)
                self.named("shifted", softmax.base - softmax.max)
                return softmax.log_of(softmax.base)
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
            case "root":  # NaN where its function is NaN or flat
                return where((args[2] < 0) & equal(args[1], args[1]), args[0], math.nan)
        lowered = expanded(original.op, *args, data=original.data)
        return _scaled_weights(lowered) or lowered

    def needs_exact(self, quotient: Node) -> bool:
        """A GPU's quick division may be off by 2 in the last place, even for `x / np.max(x)`."""
        divisor = quotient.args[1]
        divisor = divisor.args[0] if divisor.op == "negative" else divisor
        return quotient in self.compared or divisor.op in ("max", "pick")

    def guards_empty_softmax(self, choice: Node) -> bool:
        """Whether it is `where(logsumexp(x) == -inf, 0, softmax(x) * number)`."""
        test, blank, weights = choice.args
        if test.op != "equal" or test.args[0].op != "logsumexp" or blank is not _ZERO:
            return False
        weights, softmax = self.made[weights], Softmax(self, self.made[test.args[0].args[0]])
        return weights.args[0] is softmax.exps and test.args[1] is as_node(-math.inf)

    def maximum(self, values: Node) -> Node:
        """`row_max` skips NaN and is never -inf, so a sum beside it says what NumPy would give."""
        seen = where(equal(values, -math.inf), 0, node("absolute", values) + 1)
        seen = self.named("seen", node("sum", seen))
        return where(seen > 0, node("row_max", values), seen - math.inf)

    def argmax(self, values: Node) -> Node:
        """The first column that holds `row_max`, or `WIDEST` or more if none does."""
        return WIDEST - self.place_of_maximum(values)

    def place_of_maximum(self, values: Node) -> Node:
        row_max = node("row_max", values)
        if not self.online:
            places = where(equal(values, row_max), _PLACE, -math.inf)
            return self.named("place", node("row_max", places))
        own = node("own_max", row_max)
        first = self.named("place", _first(equal(values, own)))
        self.rescaled[first] = where(equal(own, row_max), first, 0)
        return first

    def first_best(self, values: Node) -> Node:
        """Minus the column of the first NaN, or else of the first maximum, even if that is -inf."""
        best = self.place_of_maximum(values)
        nan = self.named("nan_place", _first(node("not_equal", values, values), "nan"))
        start = self.named("any_place", _first(node("exists"))) if self.ragged else WIDEST
        place = where(nan > 0, nan, where(best > 0, best, start))
        return where(place > 0, -(WIDEST - place), -math.inf)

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
            self.rescaled[total] = total + weighted(self.count(self.depth(total)), shift)
        return total if constant is _ZERO else total + weighted(self.size, constant)

    def sum_under_softmaxes(self, product: Node) -> Node | None:
        """`sum(softmax(x) * softmax(y) * values)`, or the like, in the softmaxes' own round."""
        factors = factors_of(product)
        parts = [Softmax(self, self.made[each.args[0]]) for each in factors if each.op == "softmax"]
        depths = {self.depth(each.base) for each in parts}
        if len(depths) != 1 or len(factors) == 1 or self.compares_weights:
            return None
        self.lowered(values := product_of(each for each in factors if each.op != "softmax"))
        if self.earliest(values) > (depth := depths.pop()):
            return None
        terms, shift, constant = self.linear(values, depth)
        exps, factor = product_of(each.exps for each in parts), product_of(p.factor for p in parts)
        total, mass = _ZERO, self.named("total", node("sum", exps))
        self.rescaled[mass] = mass * factor
        if terms is not _ZERO:
            total = self.named("moment", node("sum", exps * terms))
            # Far below the maximum, finite terms may overflow where their true weights are 0.
            spoilt = self.named("spoilt", self.sum_in_round(terms * 0, depth + 1))
            scaled = where(equal(spoilt, 0), weighted(factor, total), factor * total)
            moved = _ZERO if shift is _ZERO else weighted(mass * factor, shift)
            self.rescaled[total] = _combined("add", scaled, moved)
        if constant is not _ZERO or terms is _ZERO:
            total = _combined("add", total, mass * constant)
        total = total / product_of(each.total for each in parts)
        return where(equal(self.count(), 0), 0, total) if self.ragged else total

    def weighted_sum(self, product: str, weights: Node, logs: Node) -> Node:
        """`sum(weights * logs)`, as soft targets need, in the round of the softmax."""
        terms, shift, constant = self.linear(logs, self.earliest(logs))
        total = node("sum", node(product, weights, terms))
        mass = self.named("mass", self.sum_in_round(weights, self.depth(total)))
        self.rescaled[total] = total + weighted(mass, shift)
        # In a row with nothing in it the mass is 0, and the logarithm of the total is -inf.
        return total + node("weighted" if self.ragged else product, mass, constant)

    def expectation(self, values: Node, softmax: "Softmax", plain: bool) -> Node:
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
        return where(equal(self.count(), 0), 0, mean) if self.ragged and not plain else mean

    def centred(self, values: Node, softmax: "Softmax", plain: bool) -> Node:
        """`values - expectation(values)`, in which the row's own numbers cancel."""
        depth = self.depth(softmax.base)
        if values.per_row or self.earliest(values) > depth:
            return self.made[values] - self.expectation(values, softmax, plain)
        linear = self.linear(values, depth)
        owns = [each for each in ordered([linear.terms], is_state) if each.op == "own_max"]
        swaps = {own: own.args[0] for own in owns if self.depth(own) == depth}
        terms = substituted([linear.terms], swaps, is_state)[linear.terms]
        return terms - self.named("mean", self.moment(linear, softmax, plain) / softmax.total)

    def moment(self, linear: Linear, softmax: "Softmax", plain: bool) -> Node:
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
        return any(each in self.linears and each in self.compared for each in steps)

    def linear(self, values: Node, depth: int) -> Linear:
        """A sum is linear, so the row's own numbers move out of it, and need not be known yet."""
        found: dict[Node, Linear] = {}
        for each in self.linear_steps([values]):
            if each.per_row:
                found[each] = Linear(_ZERO, constant=self.made[each])
            elif each.op == "log_softmax" and self.earliest(each) == depth:
                softmax = Softmax(self, self.made[each.args[0]])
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

    def pick(self, values: Node, index: Node) -> Node:
        found = self.element(values, index)
        if self.ragged:
            found = where(self.named("unmasked", _pick(as_node(1), index)) > 0, found, 0)
        return where(self.is_inside(index), found, math.nan)

    def is_inside(self, index: Node) -> Node:
        if is_computed(index):
            return (index >= 0) & (index < self.width)
        return node("is_inside", index)

    def element(self, values: Node, index: Node) -> Node:
        """`values[index]`. It picks what waits for no round, and repeats the later steps on it."""

        def arguments(each: Node) -> Sequence[Node]:
            if each.op.endswith("softmax"):
                return untempered(each.args[0])[:1]
            return each.args[:1] if each.op == "centred" else each.args

        at: dict[Node, Node] = {}
        for each in ordered([values], self.is_ready, arguments):
            if each.per_row:
                at[each] = self.made[each]
            elif self.is_ready(each):
                at[each] = self.picked(each, index)
            elif each.op == "spread":
                at[each] = at[each.args[0]]
            elif each.op == "is_column":
                at[each] = equal(index_as_float(index), at[each.args[0]])
            elif each.op == "centred":
                mean = self.expectation(each.args[0], Softmax(self, self.made[each.args[1]]), False)
                at[each] = at[each.args[0]] - mean
            elif each.op.endswith("softmax"):
                softmax = Softmax(self, self.made[each.args[0]])
                spell = softmax.log_of if each.op == "log_softmax" else softmax.weight_of
                at[each] = spell(at[arguments(each)[0]])
            else:
                at[each] = self.lower(each, *(at[arg] for arg in each.args))
        return at[values]

    def picked(self, values: Node, index: Node) -> Node:
        """A pick is a sum, which loses the sign of -0.0. The element's reciprocal keeps it."""
        if self.fetches and values.op == "input" and not is_computed(index):
            return self.named("picked", node("element", index, data=values.data))
        if values.boolean:
            return self.named("picked", _pick(where(self.made[values], 1, 0), index)) > 0
        found = self.named("picked", _pick(self.made[values], index))
        if values not in self.signed:
            return found
        inverse = self.named("inverse", _pick(1 / self.made[values], index))
        return where(equal(found, 0), 1 / inverse, found)

    def is_ready(self, values: Node) -> bool:
        if values.per_row or values.op == "scan":
            return True
        return values.op != "spread" and not self.depth(self.made[values])


def _is_root(value: Node) -> bool:
    """Whether it is one number's square root. That is far from both ends of the floats, so a
    product with its reciprocal is as good as a GPU's quick division."""
    if value.op == "where" and value.args[1] is _ZERO:  # as a norm's is written
        value = value.args[2]
    return value.per_row and value.op == "sqrt"


def _under_argmax(maximum: Node) -> Node | None:
    """The row `x`, if the maximum is the one that `np.argmax(x)` is spelt with."""
    places = maximum.args[0]
    if places.op != "where" or places.args[0].op != "logical_or" or not places.args[0].args[0].args:
        return None
    x = places.args[0].args[0].args[0]
    is_best = equal(x, node("max", x)) | node("not_equal", x, x)
    return x if places is where(is_best, -node("column"), -math.inf) and not x.per_row else None


def _first(condition: Node, data: str | None = None) -> Node:
    return node("first", where(condition, _PLACE, 0), data=data)


def _pick(values: Node, index: Node) -> Node:
    if is_computed(index):
        return node("sum", where(equal(node("column"), index), values, 0))
    return node("pick", values, index)


def index_as_float(index: Node) -> Node:
    if is_computed(index):
        return index
    return node("value", data=index.data) if index.op == "integer" else as_node(index.data)


def untempered(logits: Node) -> tuple[Node, ...]:
    """The logits before their temperature, and the temperature if they have one.

    The maximum is subtracted before the temperature divides, so that nothing overflows.
    """
    return logits.args if logits.op == "tempered" else (logits,)


class Softmax:
    """The parts of the softmax of some lowered logits."""

    def __init__(self, lowering: Lowering, logits: Node) -> None:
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
        """Likewise the probability. It is under the row's maximum, so all threads agree on it."""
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


def _combined(op: str, *parts: Node) -> Node:
    """The sum, difference or negative of like parts of `Linear`s, in which `_ZERO` is no part."""
    first, last = parts[0], parts[-1]
    if last is _ZERO:
        return first
    if op == "negative" or first is _ZERO:
        return last if op == "add" else -last
    return first + last if op == "add" else _difference(first, last)


def _difference(first: Node, second: Node) -> Node:
    """Of like parts of two log-softmaxes: exactly 0 if they are equal, and accurate if close."""
    if first.op == second.op == "tempered" and first.args[1] is second.args[1]:
        return node("tempered", first.args[0] - second.args[0], first.args[1])
    logs = [each.args[0] for each in (first, second) if each.op == "negative"]
    if [each.op for each in logs] == ["log_of_total"] * 2:
        return node("log", logs[1].args[0] / logs[0].args[0])
    return first - second


def _scaled_weights(product: Node) -> Node | None:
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
