"""An operation: a lowered graph, with its reductions grouped into rounds."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from .comparisons import EXACT
from .ledger import EXCHANGED, is_state
from .lowering import Lowering
from .moments import is_leading
from .nodes import Graph, Node, node, ordered, substituted, where
from .padding import Padding

MOST_SUMS = 64  # in a round, and as many maxima
MOST_OPERANDS = 32  # of a kernel, with its results and options
LISTED = "listed"  # marks the selection that lists a row's top keys, and gives no number
_ORDER = ("first", "sum", "pick", "row_max")
_ALONE = ("scan", "cut")  # in their rounds
_ROUNDED = ("perturbed", "capped", "log_of_total", "final")  # no compiler can fuse their last step


class Round(NamedTuple):
    """Reductions that share one exchange between the threads, or the pieces, of a row."""

    maxes: tuple[Node, ...]  # and before them the sums that lead as they do: see `moments.py`
    sums: tuple[Node, ...]
    rescaled: tuple[Node, ...]  # each sum once the maxima have risen from their `own_max`
    # A round with iterates has no maxima, and runs again with the `nexts` while `again` holds.
    iterates: tuple[Node, ...] = ()
    again: tuple[Node, ...] = ()
    nexts: tuple[Node, ...] = ()
    scan: Node | None = None  # which has a round to itself
    cut: Node | None = None  # as has a selection


@dataclass(frozen=True, eq=False)
class Operation:
    graph: Graph
    ragged: bool  # a row may have fewer elements than columns, so `x.size` is counted
    rounds: tuple[Round, ...]
    outputs: Mapping[str, Node]  # one an element
    results: Mapping[str, Node]  # one a row
    labels: Mapping[Node, str]
    purposes: Mapping[Node, str]  # of the reductions that the formula did not ask for by name
    fills: Mapping[str, float]  # what each input reads as, where it takes no part
    fuses: bool  # whether a compiler may fuse a product into a sum, which skips its rounding

    @property
    def name(self) -> str:
        return self.graph.name

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """All that a kernel computes."""
        rescaled = (value for each in self.rounds for value in (*each.rescaled, *each.nexts))
        return ordered([*self.outputs.values(), *self.results.values(), *rescaled], is_hook)

    @functools.cached_property
    def steps(self) -> int:
        """How many values it computes for each element."""
        return sum(not each.per_row for each in self.nodes)

    def uses(self, *ops: str) -> bool:
        return any(each.op in ops for each in self.nodes)

    @functools.cached_property
    def operands(self) -> tuple[str, ...]:
        """The inputs and row values that it reads."""
        leaves = ("input", "converted", "is_counted", "lookup", "value", "integer", "element")
        found = {each.data for each in self.nodes if each.op in leaves}
        found |= {each.args[0].data for each in self.nodes if each.op == "logits"}
        return tuple(name for name in (*self.graph.inputs, *self.graph.values) if name in found)

    @functools.cached_property
    def padding(self) -> Padding:
        return Padding(self.fills)

    def is_neutral(self, reduction: Node) -> bool:
        """Whether padding adds nothing to a reduction, with no test for it."""
        return self.padding.is_neutral(reduction)

    def is_blank(self, output: Node) -> bool:
        """Whether a masked element comes out right by arithmetic alone, or else as NaN."""
        return self.padding.is_blank(output, self.graph.masked)


def is_hook(value: Node) -> bool:
    """Whether a device makes it from the job's options, and not from its arguments."""
    return value.op in ("logits", "temperature")


def settled(values: Iterable[Node], maxes: Iterable[Node]) -> list[Node]:
    """The values as they are computed once these maxima are known for the whole row."""
    values, maxes = list(values), set(maxes)
    states = filter(is_state, ordered(values, is_state))
    swaps = {own: own.args[0] for own in states if own.op == "own_max" and own.args[0] in maxes}
    made = substituted(values, swaps, is_state)
    return [made[value] for value in values]


@functools.lru_cache(maxsize=512)
def schedule(
    graph: Graph, ragged: bool, sequenced: bool = False, online: bool = False
) -> Operation:
    lowering = Lowering(graph, ragged, sequenced, online)
    results, rescaled = lowering.results, lowering.rescaled
    roots = list(results.values())
    needed = set(ordered(roots))
    loops = {loop: _looping(loop) for loop in lowering.loops if loop.args[1] in needed}
    roots += loops
    roots += [rescaled[each] for each in ordered(roots) if each in rescaled]
    reductions = [each for each in ordered(roots) if each.op in EXCHANGED]
    if not reductions and (sequenced or results.keys() != graph.rows):
        reductions = [lowering.count()]  # only strategies that reduce write numbers or walk those
    looped = {each for now in loops.values() for each in now.sums}
    rounds = []
    for depth in sorted(set(map(lowering.depth, [*reductions, *loops]))):
        ready = [v for v in reductions if lowering.depth(v) == depth and v not in looped]
        for now in _shared_out([each for each in ready if each.op not in _ALONE], rescaled):
            now.sort(key=lambda each: _ORDER.index(each.op))
            maxes, sums = tuple(filter(is_leading, now)), tuple(v for v in now if not is_leading(v))
            rounds.append(Round(maxes, sums, tuple(rescaled.get(v, v) for v in sums)))
        rounds += [each for loop, each in loops.items() if lowering.depth(loop) == depth]
        rounds += [Round((), (), (), scan=each) for each in ready if each.op == "scan"]
        rounds += [Round((), (), (), cut=each) for each in ready if each.op == "cut"]
    outputs = {name: value for name, value in results.items() if name in graph.rows}
    numbers = {name: value for name, value in results.items() if name not in graph.rows}
    fills = _fills(graph, [each for each in reductions if each.op not in _ALONE], outputs.values())
    fuses = _may_fuse(lowering, ordered(roots))
    words = lowering.labels, lowering.purposes
    return Operation(graph, ragged, tuple(rounds), outputs, numbers, *words, fills, fuses)


def _shared_out(reductions: list[Node], rescaled: Mapping[Node, Node]) -> list[list[Node]]:
    """Reductions that could share a round, in as many as they need. Sums stay with their maxima."""
    if len(reductions) <= MOST_SUMS:
        return [reductions] if reductions else []
    groups: list[set[Node]] = []
    for each in reductions:
        steps = ordered([rescaled.get(each, each)], is_state)
        group = {v.args[0] if v.op == "own_max" else v for v in steps}.intersection(reductions)
        # A plain count may be taken in two rounds, so it ties no groups together.
        ties = {v for v in group if is_leading(v) or v in rescaled}
        joined = [other for other in groups if other & ties]
        groups = [other for other in groups if not other & ties] + [group.union({each}, *joined)]
    rounds: list[set[Node]] = [set()]
    for group in groups:
        if rounds[-1] and len(rounds[-1] | group) > MOST_SUMS:
            rounds.append(set())
        rounds[-1] |= group
    return [[each for each in reductions if each in now] for now in rounds]


def _may_fuse(lowering: Lowering, nodes: list[Node]) -> bool:
    """A compiler may fuse a product into a sum in one place and not in another. Then the value has
    two spellings, so it must not if a maximum is taken of a product, or if such a sum is compared.
    """
    products: set[Node] = set()  # the values that may end in one
    for each in nodes:
        is_given = not each.args or each.boolean or is_hook(each) or is_state(each)
        passes_one_on = each.op in EXACT and not products.isdisjoint(each.args)
        if passes_one_on or not (is_given or each.op in EXACT or each.op in _ROUNDED):
            products.add(each)
    # A row from which a saved maximum is subtracted must have the bits that that was taken of.
    shifted = [each.args[0] for each in nodes if each.op == "row_max" or each.data == "shifted"]
    shifted += [each.args[0] for each in nodes if each.op == "scan" and each.data.kind == "max"]
    compared = (lowering.made[each] for each in lowering.compared if each in lowering.made)
    steps = ordered(compared, lambda v: is_state(v) or v.boolean or v.op == "final")
    sums = (each for each in steps if each.op in ("add", "subtract"))
    return not lowering.compares_weights and products.isdisjoint([*shifted, *sums])


def _looping(loop: Node) -> Round:
    """A loop's round. It has the sums that depend on the iterates, and any others come before."""
    again, *state = loop.args
    iterates, nexts = tuple(state[: len(state) // 2]), tuple(state[len(state) // 2 :])
    reached = (each for each in ordered([again, *nexts], is_state) if each.op in EXCHANGED)
    sums = tuple(each for each in reached if set(iterates) & set(ordered(each.args, is_state)))
    return Round((), sums, sums, iterates, (again,), nexts)


def _fills(graph: Graph, reductions: list[Node], outputs: Iterable[Node]) -> dict[str, float]:
    """0 or -inf for each input, whichever leaves the fewest tests for padding."""

    def score(fills: dict[str, float]) -> tuple[int, int]:
        padding = Padding(fills)
        blank = sum(padding.is_blank(each, graph.masked) for each in outputs)
        return sum(map(padding.is_neutral, reductions)), blank

    fills = dict.fromkeys(graph.inputs, 0.0)
    for name in graph.inputs:
        fills = max(fills, fills | {name: -math.inf}, key=score)
    return fills


# An operation that keeps only a row's largest elements asks in each round whether an element is
# above some cuts. One that is below them all adds nothing, so a kernel can skip it.


@functools.lru_cache(maxsize=512)
def listing(operation: Operation) -> Operation:
    """For a job that selects: the row `out` as the key of a last round, which lists its top."""
    graph = operation.graph
    results = {name: each for name, each in graph.results.items() if name != "out"}
    results[LISTED] = node("cut", graph.results["out"], data=LISTED)
    keyed = replace(graph, results=results, rows=frozenset())
    return schedule(keyed, operation.ragged, online=True)


def ranked(operation: Operation) -> Node | None:
    """The row that the thresholds apply to: that of the first selection."""
    cuts = (now.cut for now in operation.rounds if now.cut and not operation.uses("scan"))
    return next((cut.args[0] for cut in cuts), None)


def ranking_phase(operation: Operation) -> int | None:
    """The round that takes the maximum of that row, and so can note those of its chunks."""
    row = ranked(operation)
    phases = enumerate(operation.rounds)
    return next((k for k, now in phases if row and node("row_max", row) in now.maxes), None)


def threshold_of(operation: Operation, phase: int) -> Node | None:
    """Each row's lowest cut: what is no larger adds nothing to this round. NaN always counts."""
    now, row, first = operation.rounds[phase], ranked(operation), ranking_phase(operation)
    if first is None or phase <= first:
        return None
    reductions = (*now.maxes, *now.sums)
    steps = ordered((each.args[0] for each in reductions), lambda v: is_state(v) or is_hook(v))
    below = {
        each: each.op == "less_equal"
        for each in steps
        if each.op in ("greater", "less_equal") and each.args[0] is row and each.args[1].per_row
    }
    if not below or not all(map(Padding({}, below).vanishes, reductions)):
        return None
    return functools.reduce(lambda a, b: where(a < b, a, b), (each.args[1] for each in below))
