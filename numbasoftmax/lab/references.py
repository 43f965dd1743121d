"""The right values for some rows of a problem, in float64, and the scale of their error bound.

A scale is the size of the terms that cancel in a value: see `accuracy.mismatch`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

import numbasoftmax as ns
from numbasoftmax import accuracy, reference
from numbasoftmax.graph.evaluate import evaluate
from numbasoftmax.graph.gradients import gradient
from numbasoftmax.graph.nodes import Graph, Node, as_node, equal, node, ordered, weighted, where
from numbasoftmax.graph.primitives import PRIMITIVES
from numbasoftmax.lab.devices import Host, arithmetic, several
from numbasoftmax.lab.problems import BACKWARD, DIVERGENCES, FORWARD, LOSS, SPARSE, Problem, one_row


class Rows(NamedTuple):
    """Some rows of a case. Each array has two dimensions, and a number has size 1 on the last."""

    arrays: Sequence[Host]  # one for each operand
    dtype: str
    indices: Host  # which rows these are
    total: int  # the rows of the whole case
    repeats: Host | int = 1  # how often each occurs in a sum over all rows


class Expected(NamedTuple):
    values: Host
    scale: Host | float = 0.0


def expected_of(problem: Problem, rows: Rows) -> list[Expected]:
    """One for each result."""
    if problem.built_in:
        return BUILT_IN[problem.name](problem, rows)
    return (formula if problem.is_formula else numpy_function)(problem, rows)


def softmax(problem: Problem, rows: Rows) -> list[Expected]:
    """Also of a log-softmax, of one sequence, and before any dropout."""
    _, (x, *_), options = problem.split(rows.arrays)
    options.setdefault("temperature", problem.numbers.get("temperature", 1.0))
    if problem.numbers.get("causal"):
        options["lengths"] = rows.indices % x.shape[1] + 1
    function = reference.log_softmax if problem.name == "log_softmax" else reference.softmax
    return [Expected(function(x, **options))]


def backward(problem: Problem, rows: Rows) -> list[Expected]:
    (dy, y, *_), log = rows.arrays, problem.name.startswith("log")
    function = reference.log_softmax_backward if log else reference.softmax_backward
    return [Expected(function(dy, y), accuracy.gradient_scale(dy, y, log=log))]


def logsumexp(problem: Problem, rows: Rows) -> list[Expected]:
    x = rows.arrays[0].astype(np.float64)
    return [Expected(reference.logsumexp(x, keepdims=True), np.abs(x.max(1, keepdims=True)))]


def unchanged(problem: Problem, rows: Rows) -> list[Expected]:
    return [Expected(rows.arrays[0].astype(np.float64))]


def loss_gradient(problem: Problem, rows: Rows) -> list[Expected]:
    """Of the mean. Class weights average 1 over the labels, so a row needs no other row."""
    _, (x, labels), arrays = problem.split(rows.arrays)
    options, classes = problem.numbers, x.shape[1]
    weight = arrays["weight"][0] if arrays else np.ones(classes)
    _, values = reference.cross_entropy_with_grad(
        x, labels[:, 0], weight=weight, reduction="sum", **options
    )
    target = weight * ((np.arange(classes) == labels) + options.get("label_smoothing", 0) / classes)
    slope = np.cosh(x.astype(np.float64) / options.get("softcap", np.inf)) ** -2
    return [Expected(values / rows.total, slope * target / rows.total)]


def documented(problem: Problem, rows: Rows) -> list[Expected]:
    """A function of logits, with the bound that `docs/logits.md` gives it."""
    pairs = zip(rows.arrays, problem.operands, strict=True)
    arrays = [array[:, 0] if each.per_row else array.astype(np.float64) for array, each in pairs]
    found = getattr(ns, problem.name).reference(*arrays, **problem.numbers)
    scale = 0.2 if problem.results[0].per_row else 0.1
    return [Expected(each.reshape(len(arrays[0]), -1), scale) for each in several(found)]


def _bound(problem: Problem, rows: Rows) -> tuple[Graph, dict[str, Host], Host]:
    """The graph of a formula or of its gradient, its operands, and a mask that keeps all."""
    dys, arguments, keywords = problem.split(rows.arrays)
    graph = forward = problem.graph
    values = problem.numbers | keywords
    operands = dict(zip(graph.inputs, arguments, strict=True))
    operands |= {name: np.asarray(values[graph.public[name]]) for name in graph.values}
    if problem.backward:
        graph = gradient(forward, forward.inputs)
        for name, dy in zip(forward.results, dys, strict=True):
            group = graph.inputs if name in forward.rows else graph.values
            operands[next(each for each in group if each not in operands)] = dy
    return graph, operands, np.ones(np.broadcast_shapes(*(row.shape for row in arguments)), bool)


def out_of_range(problem: Problem, rows: Rows) -> str:
    """Whether a step of a formula "overflows" or "underflows" the type of its arithmetic; or ""."""
    graph, operands, keep = _bound(problem, rows)
    limits = np.finfo(arithmetic(rows.dtype))
    steps = graph.find("exp", "expm1", "power", "multiply", "sum")
    nodes = {str(id(each)): each for step in steps for each in (step, *step.args)}
    probe = replace(graph, results={**graph.results, **nodes}, rows=graph.rows | nodes.keys())
    sizes = {name: np.abs(values) for name, values in evaluate(probe, operands, keep).items()}
    found = ""
    for step in steps:
        size, given = sizes[str(id(step))], [sizes[str(id(arg))] for arg in step.args]
        finite = np.all(np.less_equal(given, limits.max), axis=0)
        if (finite & (size > limits.max)).any():
            return "overflows"
        if step.op == "exp" and (finite & (size < limits.tiny)).any():
            found = "underflows"
    return found


def formula(problem: Problem, rows: Rows) -> list[Expected]:
    """A formula or its derived gradient, with the error that its own steps can add up to."""
    graph, operands, keep = _bound(problem, rows)
    found = (evaluate(each, operands, keep).values() for each in (graph, scales(graph)))
    expected = []
    for result, right, scale in zip(problem.results, *found, strict=True):
        if result.kind == "shared":  # its gradient is a sum over the rows
            terms = right, scale + np.abs(right)
            with np.errstate(invalid="ignore"):
                right, scale = (np.sum(rows.repeats * each, 0, keepdims=True) for each in terms)
        scale = np.where(np.isfinite(scale), scale, 0)
        expected.append(Expected(right, in_units(scale, result.dtype(rows.dtype))))
    return expected


@np.errstate(all="ignore")
def numpy_function(problem: Problem, rows: Rows) -> list[Expected]:
    """A function's steps cannot be seen. So its scale is its largest result in the row, at least
    1 for a number, and more if the last bits of its inputs would move it further."""
    _, arguments, keywords = problem.split(rows.arrays)
    arguments = list(np.broadcast_arrays(*(each.astype(np.float64) for each in arguments)))

    def results(factors: Host | float) -> list[Host]:
        moved, lines = [each * factors for each in arguments], []
        for k in range(len(moved[0])):
            numbers = problem.numbers | {name: float(each[k, 0]) for name, each in keywords.items()}
            lines.append(one_row(problem.function, [each[k] for each in moved], numbers))
        return [np.stack(each).reshape(len(lines), -1) for each in zip(*lines, strict=True)]

    right, nudge = results(1.0), 2.0**-22
    sizes = [np.abs(each) for each in right]
    for signs in (1, *np.random.default_rng(0).choice([-1, 1], (2, *arguments[0].shape))):
        pairs = zip(results(1 + nudge * signs), right, strict=True)
        sizes = list(map(np.fmax, sizes, (np.abs(a - b) / nudge / 8 for a, b in pairs)))
    expected = []
    for result, values, size in zip(problem.results, right, sizes, strict=True):
        scale = np.max(size, -1, keepdims=True, initial=result.per_row, where=np.isfinite(size))
        expected.append(Expected(values, in_units(scale, result.dtype(rows.dtype))))
    return expected


def in_units(scale: Host | float, dtype: str) -> Host | float:
    """For a 16-bit result, the scale whose last place is twice the error of float32 arithmetic."""
    if dtype in accuracy.RELATIVE_BOUND:
        return scale
    return scale * accuracy.RELATIVE_BOUND["float32"] * 2.0 ** int(ml_dtypes.finfo(dtype).nmant + 2)


BUILT_IN = {
    **dict.fromkeys((*FORWARD, "softmax_dropout", "sequence_softmax"), softmax),
    **dict.fromkeys((*BACKWARD, "sequence_softmax_backward"), backward),
    **dict.fromkeys(("log_probs", *DIVERGENCES, *SPARSE), documented),
    "logsumexp": logsumexp,
    "dropout": unchanged,
    LOSS: loss_gradient,
}


# How far rounding may move a formula's results

STEP = 1 / 8  # one arithmetic step's share of the bound; a whole reduction gets all of it
_EXACT = ("input", "value", "integer", "position", "constant", "size", "width", "column")
_LOOP = ("iterate", "loop", "final", "epsilon")  # only the root that it finds counts


@functools.lru_cache(maxsize=32)
def scales(graph: Graph) -> Graph:
    """The graph whose results are the scales of this one's."""
    found: dict[Node, Node] = {}
    for each in ordered(graph.results.values()):
        if each.boolean or each.op in _EXACT + _LOOP:
            found[each] = as_node(0)
        else:
            found[each] = _finite(_scale(each, [found[arg] for arg in each.args]))
    return replace(graph, results={name: found[each] for name, each in graph.results.items()})


def _size(value: Node | float) -> Node:
    return node("absolute", value)


def _finite(scale: Node) -> Node:
    """An infinite value is exact."""
    return where(scale < math.inf, scale, 0)


def _scale(value: Node, given: list[Node]) -> Node:
    """Of one node, from those of its arguments."""
    args, own = value.args, _size(value)
    match value.op:
        case "where":
            return where(args[0], given[1], given[2])
        case "zero_rows":
            return where(args[0], 0, given[1])
        case "pick":
            return node("pick", given[0], args[1])
        case "floor" | "rint":  # a whole number, which is either right or wrong
            return as_node(0)
        case "cast":
            return given[0]
        case "root":
            return STEP * (1 + own)
        case "max" | "row_max":
            return node("max", where(equal(args[0], value), given[0], 0))
        case "sum":
            return node("sum", _size(args[0]) + given[0])
        case "tempered" | "chain_rule":
            return STEP * own + (given[0] + own * given[1]) / _size(args[1])
        case "logsumexp":
            return 1 + STEP * own + node("expectation", given[0], args[0])
        case "log_softmax":
            return _of_logarithms(args[0], given[0])
        case "softmax":
            return weighted(value, _of_logarithms(args[0], given[0]))
        case "expectation" | "centred":
            terms = given[0] + _size(args[0]) * _of_logarithms(args[1], given[1])
            mean = node("expectation", terms, args[1])
            return mean if value.op == "expectation" else mean + given[0] + STEP * own
    slopes = PRIMITIVES[value.op].partials(value, *args) or (1,) * len(args)
    carried = (weighted(scale, _size(slope)) for scale, slope in zip(given, slopes, strict=True))
    return sum(carried, STEP * own)


def _of_logarithms(logits: Node, scale: Node) -> Node:
    """The absolute error of a log-softmax, which is the relative error of a softmax."""
    gaps = STEP * _size(node("log_softmax", logits))
    return 1 + gaps + scale + node("expectation", scale, logits)
