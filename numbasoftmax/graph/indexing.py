"""Rewrite a graph of several widths as tasks of one width each, which fill named arrays.

Rows of different widths meet in three nodes. Each becomes a trip through memory:

    top_ids   a task that selects. Its values and ids are inputs to later ones
    gather    `f(x)[ids]` becomes `f(x[ids])`: the short row loads the few elements that it needs
              ("indexed"), and repeats the steps on them. What cannot be repeated on one element,
              such as a scan, is written out first
    scatter   a gather's gradient, which is 0 nearly everywhere. A row that holds one is written as
              if it were 0, and then the short row computes the elements at its ids again and
              stores them ("put"). So `p - 1` is rounded once, and needs no float32 copy of the row

The terms of equal ids are added in the order of their row ("matching"), so no atomics are needed.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from .comparisons import SUMS, is_decision, needs_one_kernel
from .lowering import index_as_float
from .nodes import (
    COMPARISONS,
    Graph,
    Node,
    Top,
    Width,
    as_node,
    equal,
    node,
    ordered,
    substituted,
    weighted,
    where,
)
from .primitives import PRIMITIVES
from .saving import spelt_out

_ARRAYS = ("input", "converted")
_SOFTMAXES = ("softmax", "log_softmax", "centred")
_ON_ELEMENTS = {*PRIMITIVES, "tempered", "chain_rule", "zero_rows", "indexed", "matching"}
# What may come out with other last bits in another kernel, since a sum's order is the kernel's own.
_FROM_SUMS = (*SUMS, *_SOFTMAXES, "scan", "root")


class Task(NamedTuple):
    """A value that a stage must compute."""

    makes: tuple[str, ...]  # the array that it fills. A selection has two: the values and the ids
    value: Node
    width: Width | None  # None for one number a row
    top: Top | None = None  # it selects from the value
    amends: bool = False  # it is a "put", and stores into an array that another task has filled


class Indexed(NamedTuple):
    """An operand that stands for a whole row, of which a stage reads or writes a few elements."""

    array: str
    width: Width


class Tasks:
    """A graph's `results` by the names of their arrays, and the `tasks` that may make those.

    `limits` are those of the call's options "mask", "lengths" and "causal" that it has. Without
    `repeats`, no short row repeats a long one's steps, which takes more memory and fewer operands.
    """

    def __init__(self, graph: Graph, limits: tuple[str, ...], repeats: bool) -> None:
        self.graph, self.limits, self.repeats = graph, limits, repeats
        self.widths = dict(graph.widths)  # with that of each new array
        self.tasks: list[Task] = []
        self.indexed: dict[str, Indexed] = {}  # by operand. Each has another, its "step"
        self.sizes: dict[Width, str] = {}  # the operand that says how wide each is
        self.written: dict[Node, Node] = {}  # the input that stands for each row
        self.selected: dict[Node, dict[Node, Node]] = {}  # for a selection's ids, rows known there
        self.sources: dict[Node, Width] = {}  # and the width of the row that they were taken from
        self.made: dict[Node, Node] = {}  # what each of the graph's nodes has become
        self.compared, self.kept = _compared_gathers(graph)
        for each in ordered(graph.results.values()):
            self.made[each] = self.rewritten(each, *(self.made[arg] for arg in each.args))
            if each in self.kept:
                self.made[each] = self.write(node("ranked", self.made[each]), self.width_of(each))
        self.results: dict[str, str] = {}
        for name, each in graph.results.items():
            value, width = self.made[each], graph.widths.get(name)
            if name not in graph.integers and width not in graph.masked_widths:
                value = where(self.has_good_length(), value, math.nan)
            self.results[name] = self.result(value, width)

    def width_of(self, row: Node) -> Width:
        return self.widths[row.width or self.graph.inputs[0]]

    def new_array(self, hint: str, width: Width | None) -> str:
        name = f"{hint}{len(self.widths)}"
        self.widths[name] = width or self.widths[self.graph.inputs[0]]
        return name

    def must_be_whole(self, row: Node) -> bool:
        """Whether its steps may not be repeated on a few of its elements, in another kernel."""
        return not self.repeats or needs_one_kernel([row])

    def rewritten(self, original: Node, *args: Node) -> Node:
        """One node, given its rewritten arguments. A scatter stays until its row is used."""
        match original.op:
            case "top_ids":
                return self.selection(original, *args)
            case "selected":  # by the forward pass, which saved the ids
                self.selected[args[0]] = {}
                self.sources[args[0]] = self.widths[original.data or self.graph.inputs[0]]
                return args[0]
            case "gather":
                return where(*self.gathered(original), math.nan)
            case "where" if _is_padded_selection(original):
                (_, found), known = self.gathered(original.args[2]), self.selected[args[0].args[0]]
                is_key = found is next(iter(known.values())) and args[1] is as_node(-math.inf)
                return found if is_key else where(args[0], args[1], found)
            case "scatter":
                width = self.width_of(original.args[1])
                terms, ids = (self.write(arg, width) for arg in args)
                return node("scatter", terms, ids, data=self.widths[original.data])
            case "centred" if _scatters_in(args[0]):
                return args[0] - self.sparse_sum("expectation", *args, data=original.data)
            case "sum" | "expectation" if _scatters_in(args[0]):
                return self.sparse_sum(original.op, *args, data=original.data)
            case op if op not in _ON_ELEMENTS:
                args = tuple(map(self.dense, args))
        return node(original.op, *args, data=original.data)

    # Selection

    def selection(self, original: Node, key: Node) -> Node:
        """The ids. A gather of the key by them needs no load, since the task writes its values."""
        width = self.width_of(original)
        names = self.new_array("values", width), self.new_array("ids", width)
        ranked = self.dense(key)
        ranked = ranked if ranked.op in _ARRAYS else node("ranked", ranked)
        values, ids = node("input", data=names[0]), node("converted", data=names[1])
        self.sources[ids] = self.width_of(original.args[0])
        self.tasks.append(Task(names, ranked, self.sources[ids], original.data))
        self.selected[ids] = {key: values} | ({-key: -values} if key.op == "negative" else {})
        return ids

    # Gathers

    def gathered(self, gather: Node) -> tuple[Node, Node]:
        """Whether each id lies in the row, and the element there, which is 0 if it is masked."""
        row, ids = self.made[gather.args[0]], self.dense(self.made[gather.args[1]])
        width = self.width_of(gather.args[0])
        if self.must_be_whole(row) and row not in self.selected.get(ids, ()):
            row = self.write(row, width)
        found = self.at(row, ids, width)
        found = node("ranked", found) if gather in self.compared and found.args else found
        is_inside, takes_part = self.presence(ids, width)
        return is_inside, where(takes_part, found, 0)

    def presence(self, ids: Node, width: Width) -> tuple[Node, Node]:
        """Whether each id lies in a row, and whether the call's options leave its element."""
        if self.sources.get(ids) == width:
            return ids >= 0, as_node(True)  # they were selected from a row like this one
        takes_part = as_node(True)
        for name in self.limits if width in self.graph.masked_widths else ():
            if name == "mask":
                takes_part &= self.load(name, ids, width) > 0
            else:
                takes_part &= (ids < node("value", data=f"row_{name}")) & self.has_good_length()
        return (ids >= 0) & (ids < index_as_float(self.size(width))), takes_part

    def has_good_length(self) -> Node:
        """A GPU's `lengths` cannot be checked by the call, so a bad one makes its results NaN."""
        if "lengths" not in self.limits:
            return as_node(True)
        width = min(self.graph.masked_widths, key=str)
        length = node("value", data="row_lengths")
        return (length >= 0) & (length <= index_as_float(self.size(width)))

    def at(self, row: Node, ids: Node, width: Width, early: bool = False) -> Node:
        """`row[ids]`, wherever the id is that of an element which takes part.

        With `early`, an earlier stage loads the graph's inputs, so that they may be overwritten.
        """
        found = dict(self.selected.get(ids, {}))

        def is_leaf(each: Node) -> bool:
            return each.per_row or each in found or each.op not in {*_ON_ELEMENTS, *_SOFTMAXES}

        row = spelt_out([row], is_leaf)[row]
        for each in ordered([row], is_leaf):
            if each in found or each.per_row:
                found.setdefault(each, each)
            elif each.op == "spread":
                found[each] = each.args[0]
            elif each.op == "column":
                found[each] = ids
            elif each.op == "is_column":
                found[each] = equal(ids, index_as_float(*each.args))
            elif each.op == "scatter":
                found[each] = self.matching(each.args[0], each.args[1], ids)
            elif is_leaf(each):
                array = each if each.op in _ARRAYS else self.write(each, width)
                found[each] = self.load(array.data, ids, width)
                if early and array.data in self.graph.inputs:
                    found[each] = self.write(found[each], self.width_of(ids))
            else:
                found[each] = node(each.op, *(found[arg] for arg in each.args), data=each.data)
        return found[row]

    def load(self, array: str, ids: Node, width: Width) -> Node:
        step = self.operand(name := f"whole_{array}", array, width)
        return node("indexed", ids, step, self.size(width), data=name)

    def operand(self, name: str, array: str, width: Width) -> Node:
        """Declare an `Indexed` operand, and give its step."""
        self.indexed[name] = Indexed(array, width)
        return node("integer", data=f"step_{name}")

    def size(self, width: Width) -> Node:
        """The operand that holds a width. A selection's `k` is one, so any `k` has one kernel."""
        return node("integer", data=self.sizes.setdefault(width, f"width{len(self.sizes)}"))

    # Scatters

    def matching(self, terms: Node, their_ids: Node, ids: Node) -> Node:
        """For each of `ids`, the sum of the terms that have it."""
        if ids is their_ids and ids in self.selected:  # none repeats
            return terms
        name, width = f"{terms.data}_by_{their_ids.data}", self.width_of(their_ids)
        step = self.operand(name, terms.data, width)
        ids_step = self.operand(f"{name}_ids", their_ids.data, width)
        return node("matching", ids, step, ids_step, self.size(width), data=name)

    def sparse_sum(self, op: str, row: Node, *logits: Node, data: str | None) -> Node:
        """A sum or an expectation of a row with scatters: that without them, and what they add.

        Each entry of a repeated id sees the whole change at its element, so it counts for a share.
        """
        total, scatters = as_node(-0.0), _scatters_in(row)
        width, logits = scatters[0].data, tuple(map(self.dense, logits))
        if self.must_be_whole(row):
            return node(op, self.dense(row), *logits, data=data)
        for ids in dict.fromkeys(each.args[1] for each in scatters):
            rest = _without(row, (each for each in scatters if each.args[1] is ids))
            gain = self.at(row, ids, width) - self.at(rest, ids, width)
            if logits:
                gain = weighted(self.at(node("softmax", *logits), ids, width), gain)
            if ids in self.selected:  # so the stage that writes the terms can add them up too
                arrays = {each.args[0] for each in scatters}
                pairs = self.written.items()
                terms = {x: value for value, x in pairs if x in arrays and not _scatters_in(value)}
                gain = substituted([gain], terms, lambda each: each.per_row)[gain]
            else:
                ones = self.write(node("spread", 1, data=ids.width), self.width_of(ids))
                gain = gain / self.matching(ones, ids, ids)
            is_inside, takes_part = self.presence(ids, width)
            total, row = total + node("sum", where(is_inside & takes_part, gain, 0)), rest
        if row.per_row:
            return total + (row if logits else weighted(node("size", data=width), row))
        return total + node(op, row, *logits, data=data)

    def dense(self, row: Node) -> Node:
        """The row with its scatters written out, for a step that needs all its elements at once."""
        swaps = {each: self.write(each, each.data) for each in _scatters_in(row)}
        return substituted([row], swaps, lambda each: each.per_row)[row] if swaps else row

    # Arrays

    def write(self, row: Node, width: Width) -> Node:
        """An input that holds the row, with 0 where it is masked."""
        is_masked = self.limits and width in self.graph.masked_widths
        if row.op in _ARRAYS and not (is_masked and row.data in self.graph.inputs):
            return row
        row = node("spread", row, data=width) if row.per_row else row
        if row not in self.written:
            array = node("input", data=self.fill(where(row, 1, 0) if row.boolean else row, width))
            self.written[row] = array > 0 if row.boolean else array
        return self.written[row]

    def fill(self, row: Node, width: Width) -> str:
        """The name of a new array, after adding the tasks that fill it with the row."""
        if row.op != "scatter" and _scatters_in(row) and self.must_be_whole(row):
            row = self.dense(row)
        name, scatters = self.new_array("row", width), _scatters_in(row)
        self.tasks.append(Task((name,), _without(row, scatters), width))
        for ids in dict.fromkeys(each.args[1] for each in scatters):
            step = self.operand(target := f"whole_{name}", name, width)
            places = where(self.presence(ids, width)[1], ids, -1)
            values = self.at(row, ids, width, early=True)
            values = node("spread", values, data=ids.width) if values.per_row else values
            put = node("put", places, values, step, self.size(width), data=target)
            self.tasks.append(Task((name,), put, self.width_of(ids), amends=True))
        return name

    def result(self, value: Node, width: Width | None) -> str:
        """The name of a result's array. A selection's own arrays serve where they can."""
        if width is None:
            self.tasks.append(Task((name := self.new_array("number", None),), value, None))
            return name
        if value.op == "cast" and value.data == "int64" and value.args[0].op == "where":
            test, ids, _ = value.args[0].args  # which says whether it fits the type
            is_plain = ids in self.selected and test.args[0] is (ids >= -(2**63))
            if is_plain and ids.data not in self.results.values():
                return str(ids.data)
        return self.fill(value, width)


def _is_padded_selection(choice: Node) -> bool:
    """Whether it is `where(ids < 0, padding, row[ids])`, for a selection's ids."""
    test, _, gather = choice.args
    return gather.op == "gather" and gather.args[1].op == "top_ids" and test is (gather.args[1] < 0)


def _scatters_in(row: Node) -> list[Node]:
    steps = ordered([row], lambda each: each.per_row or each.op not in _ON_ELEMENTS)
    return [each for each in steps if each.op == "scatter"]


def _without(row: Node, scatters: Iterable[Node]) -> Node:
    swaps = dict.fromkeys(scatters, as_node(0))
    return substituted([row], swaps, lambda each: each.per_row)[row]


def _compared_gathers(graph: Graph) -> tuple[set[Node], set[Node]]:
    """The gathers whose last bits decide something, and the rows that must be computed only once.

    In `p >= top_k(p, 8)[0][-1]`, two kernels need `p`. If each worked out a softmax's total, they
    might disagree about the eighth element. So such a row is written out, and both read it.
    """
    tests = (each for each in graph.find(*COMPARISONS) if is_decision(each))
    sides = [
        arg for each in tests if not any(a.is_constant for a in each.args) for arg in each.args
    ]

    def is_settled(each: Node) -> bool:
        return each.boolean or each.op in (*SUMS, "top_ids")

    gathers = [each for each in ordered(sides, is_settled) if each.op == "gather"]
    whole = set(ordered(sides, lambda each: is_settled(each) or each.op == "gather"))
    rows = [each.args[0] for each in gathers]
    kept = set()
    for row in rows:
        sums = [each for each in ordered([row], is_settled) if each.op in _FROM_SUMS]
        if sums and (rows.count(row) > 1 or whole.intersection(sums)):
            kept.add(row)
    return set(gathers), kept
