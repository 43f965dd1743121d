"""What the rules of lowering share: the nodes made so far, and the round that each waits for."""

from abc import ABC, abstractmethod

from .comparisons import compared
from .nodes import Graph, Node, node, ordered, where

EXCHANGED = ("sum", "pick", "row_max", "first", "scan", "cut")  # all that needs other threads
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


def is_state(value: Node) -> bool:
    """Whether a round's exchange gives it, and not arithmetic on its arguments."""
    return value.op in EXCHANGED or value.op in ("own_max", "iterate")


class Ledger(ABC):
    """With `ragged`, a row may have any number of elements, and with `sequenced` any width too.

    With `online`, the device merges partial states, as a GPU does. A maximum's place then shares
    the maximum's round, and a variance that of its mean.
    """

    def __init__(self, graph: Graph, ragged: bool, sequenced: bool, online: bool) -> None:
        self.graph, self.ragged, self.sequenced, self.online = graph, ragged, sequenced, online
        self.made: dict[Node, Node] = {}  # each of the graph's nodes, lowered
        self.rescaled: dict[Node, Node] = {}  # each sum under a maximum, in terms of its parts
        self.labels: dict[Node, str] = {}
        self.purposes: dict[Node, str] = {}
        self.depths: dict[Node, int] = {}
        self.compared = compared(graph.results.values())
        self.compares_weights = any(each.op == "softmax" for each in self.compared)

    @abstractmethod
    def lowered(self, value: Node) -> Node:
        """Add the value to `made`, with all that it needs."""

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
