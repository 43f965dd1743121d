"""Spell a graph in what a kernel can do: arithmetic, maxima, sums and scans.

Speed is the number of rounds. So reductions that wait for each other as a formula writes them are
spelt to share one: the softmax family by `online.py`, a variance by `moments.py`, and here a
maximum's place and `x[i]`.
"""

import math
from collections.abc import Sequence

from .comparisons import signed
from .ledger import Ledger
from .moments import Moments
from .nodes import WIDEST, Graph, Node, as_node, equal, is_computed, node, ordered, where
from .online import Softmax, Sums, scaled_weights, untempered
from .primitives import expanded

_ZERO = as_node(0)
_PLACE = WIDEST - node("column")  # counted from the far end, so the first is largest and 0 is none


class Lowering(Ledger):
    """`results` are the graph's, lowered."""

    def __init__(
        self, graph: Graph, ragged: bool, sequenced: bool = False, online: bool = False
    ) -> None:
        super().__init__(graph, ragged, sequenced, online)
        self.loops: list[Node] = []
        self.signed = signed(graph.results.values())
        self.sums, self.moments = Sums(self), Moments(self)
        # An input's element needs no round, unless a row result may have been written over it.
        self.fetches = online and not ragged and not graph.rows
        self.results = {name: self.lowered(result) for name, result in graph.results.items()}

    def lowered(self, value: Node) -> Node:
        for each in ordered([value], self.made.__contains__):
            if each not in self.made:
                self.made[each] = lowered = self.lower(each, *(self.made[a] for a in each.args))
                self.sums.note_if_linear(each)
                if each in self.graph.labels:
                    self.labels.setdefault(lowered, self.graph.labels[each])
        return self.made[value]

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
            case "argmax":  # the first column that holds `row_max`, or `WIDEST` or more
                return WIDEST - self.place_of_maximum(*args)
            case "sum":
                if original in self.compared and self.sums.has_compared_logs(*original.args):
                    total = node("sum", *args)  # which may be one element, picked by a mask
                else:
                    total = self.moments.sum(*original.args) or self.sums.sum(*original.args)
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
                return self.sums.centred(
                    original.args[0], Softmax(self, args[1]), original.data == "plain"
                )
            case "log_total":
                return Softmax(self, *args).log_total
            case "logsumexp":
                return Softmax(self, *args).logsumexp
            case "expectation":
                return self.sums.expectation(
                    original.args[0], Softmax(self, args[1]), original.data == "plain"
                )
            case "root":  # NaN where its function is NaN or flat
                return where((args[2] < 0) & equal(args[1], args[1]), args[0], math.nan)
        lowered = expanded(original.op, *args, data=original.data)
        return scaled_weights(lowered) or lowered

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
                mean = self.sums.expectation(
                    each.args[0], Softmax(self, self.made[each.args[1]]), False
                )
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
