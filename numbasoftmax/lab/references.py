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

from .. import accuracy, reference
from ..graph.evaluate import evaluate
from ..graph.gradients import seeds_of
from ..graph.nodes import Graph, Node, as_node, equal, node, ordered, weighted, where
from ..graph.primitives import PRIMITIVES
from .arrays import Host, arithmetic, several
from .problems import (
    BACKWARD,
    DIVERGENCES,
    FORWARD,
    IN_NJIT,
    LOSS,
    SELECTING,
    SPARSE,
    Problem,
    one_row,
)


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
    unsure: Host | bool = False  # the rows whose right values rounding may change altogether


def expected_of(problem: Problem, rows: Rows) -> list[Expected]:
    """One for each result."""
    if problem.built_in:
        return BUILT_IN[problem.name](problem, rows)
    return (formula if problem.is_formula else numpy_function)(problem, rows)


def softmax(problem: Problem, rows: Rows) -> list[Expected]:
    """Also of a log-softmax, of one sequence, and before any dropout."""
    _, (x, *_), options = problem.split(rows.arrays)
    options.setdefault("temperature", problem.numbers.get("temperature", 1.0))
    options["top_p"] = problem.numbers.get("top_p", 1.0)
    if problem.numbers.get("causal"):
        options["lengths"] = rows.indices % x.shape[1] + 1
    function = reference.log_softmax if problem.name == "log_softmax" else reference.softmax
    return [Expected(function(x, **options))]


def backward(problem: Problem, rows: Rows) -> list[Expected]:
    (dy, y, *_), log = rows.arrays, problem.name.startswith("log")
    function = reference.log_softmax_backward if log else reference.softmax_backward
    return [Expected(function(dy, y), accuracy.gradient_scale(dy, y, log=log))]


def backward_through_dropout(problem: Problem, rows: Rows) -> list[Expected]:
    (dy, x), (p, seed) = rows.arrays, (problem.numbers[each] for each in ("p", "seed"))
    places = rows.indices[:, None] * x.shape[1] + np.arange(x.shape[1])
    dy = reference.dropout_backward(dy, p, mask=reference.is_kept(places, p, seed))
    return backward(problem, rows._replace(arrays=[dy, reference.softmax(x)]))


def logsumexp(problem: Problem, rows: Rows) -> list[Expected]:
    x = rows.arrays[0].astype(np.float64)
    return [Expected(reference.logsumexp(x, keepdims=True), np.abs(x.max(1, keepdims=True)))]


def top(problem: Problem, rows: Rows) -> list[Expected]:
    x = rows.arrays[0].astype(np.float64)
    ids = np.argsort(-x, stable=True)[:, : problem.numbers["k"]]
    if problem.name == "top_k":
        return [Expected(np.take_along_axis(x, ids, 1)), Expected(ids)]
    log_p = np.take_along_axis(reference.log_softmax(x), ids, 1)
    return [Expected(log_p, 0.2), Expected(np.where(log_p == -np.inf, -1, ids))]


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
    graph, forward = problem.computed, problem.graph
    values = problem.numbers | keywords
    operands = dict(zip(forward.inputs, arguments, strict=True))
    operands |= {name: np.asarray(values[forward.public[name]]) for name in forward.values}
    if problem.backward:
        floats = [name for name in forward.results if name not in forward.integers]
        seeds = seeds_of(graph, forward, (name in forward.rows for name in floats))
        operands |= dict(zip(seeds, dys, strict=True))
    width = 1 if graph.has_short_rows else arguments[0].shape[-1]
    return graph, operands, np.ones((len(rows.indices), width), bool)


def _probed(
    graph: Graph, nodes: Sequence[Node], operands: dict[str, Host], keep: Host
) -> dict[Node, Host]:
    """The values of some of a graph's inner nodes."""
    named = {str(id(each)): each for each in nodes}
    rows = frozenset(name for name, each in named.items() if not each.per_row)
    widths = dict(graph.widths)
    widths |= {n: widths[each.width] for n, each in named.items() if each.width and widths}
    probe = replace(graph, results=named, rows=rows, widths=widths)
    return {named[name]: values for name, values in evaluate(probe, operands, keep).items()}


@np.errstate(invalid="ignore")
def _near_ties(graph: Graph, operands: dict[str, Host], keep: Host) -> Host:
    """The rows in which rounding may change what a formula selects, or where a filter cuts."""
    unsure, bound = np.zeros(len(keep), bool), accuracy.RELATIVE_BOUND["float32"]
    for choice in graph.find("top_ids", "argmax", "cut"):
        key, scale = choice.args[0], _scales_of_nodes(graph)[choice.args[0]]
        found = _probed(graph, [key, scale], operands, keep)
        keys, scales = np.broadcast_arrays(found[key], found[scale])
        order = np.argsort(-keys)
        keys, scales = (np.take_along_axis(each, order, 1) for each in (keys, scales))
        gaps, slack = -np.diff(keys), bound * np.fmax(scales[:, 1:], scales[:, :-1])
        is_close = (gaps > 0) & (gaps <= slack + np.finfo(np.float32).tiny)
        if choice.op == "cut":  # which is the largest key that goes. Its last argument is top_p
            *others, p = choice.args
            moved = [node("cut", *others, where(p < 1, p + step, p)) for step in (-bound, bound)]
            cuts = _probed(graph, moved, operands, keep)
            is_close &= keys[:, 1:] == cuts[moved[0]]
            unsure |= (cuts[moved[0]] != cuts[moved[1]])[:, 0]
        else:
            is_close = is_close[:, : choice.data.k if choice.op == "top_ids" else 1]
        unsure |= is_close.any(1)
    return unsure


def out_of_range(problem: Problem, rows: Rows) -> str:
    """Whether a step of a formula "overflows" or "underflows" the type of its arithmetic; or ""."""
    graph, operands, keep = _bound(problem, rows)
    limits = np.finfo(arithmetic(rows.dtype))
    steps = graph.find("exp", "expm1", "power", "multiply", "sum", "scan")
    values = _probed(graph, [each for step in steps for each in (step, *step.args)], operands, keep)
    found = ""
    for step in steps:
        size, *given = np.broadcast_arrays(*(np.abs(values[each]) for each in (step, *step.args)))
        finite = np.all(np.less_equal(given, limits.max), axis=0)
        if (finite & (size > limits.max)).any():
            return "overflows"
        if step.op == "exp" and (finite & (size < limits.tiny)).any():
            found = "underflows"
    return found


def formula(problem: Problem, rows: Rows) -> list[Expected]:
    """A formula or its derived gradient, with the error that its own steps can add up to."""
    graph, operands, keep = _bound(problem, rows)
    scales = [_scales_of_nodes(graph)[each] for each in graph.results.values()]
    probed, unsure = _probed(graph, scales, operands, keep), _near_ties(graph, operands, keep)
    found, expected = evaluate(graph, operands, keep).values(), []
    for result, right, scale in zip(
        problem.results, found, map(probed.__getitem__, scales), strict=True
    ):
        scale = np.broadcast_to(scale, right.shape)
        if result.kind == "shared":  # its gradient is a sum over the rows
            terms = right, scale + np.abs(right)
            with np.errstate(invalid="ignore"):
                right, scale = (np.sum(rows.repeats * each, 0, keepdims=True) for each in terms)
        scale = np.where(np.isfinite(scale), scale, 0)
        expected.append(Expected(right, in_units(scale, result.dtype(rows.dtype)), unsure))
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
    if dtype not in ("float16", "bfloat16"):
        return scale
    return scale * accuracy.RELATIVE_BOUND["float32"] * 2.0 ** int(ml_dtypes.finfo(dtype).nmant + 2)


BUILT_IN = {
    **dict.fromkeys((*FORWARD, "softmax_dropout", "sequence_softmax"), softmax),
    **dict.fromkeys((*BACKWARD, "sequence_softmax_backward"), backward),
    **dict.fromkeys(("log_probs", *DIVERGENCES, *SPARSE), documented),
    **dict.fromkeys(("logsumexp", IN_NJIT), logsumexp),
    **dict.fromkeys(SELECTING, top),
    "dropout": unchanged,
    "softmax_dropout_backward": backward_through_dropout,
    LOSS: loss_gradient,
}


# How far rounding may move a formula's results: a first-order bound, built as more nodes of its
# graph. It grows only where terms cancel, so a small probability is still held to its own size.

STEP = 1 / 8  # one arithmetic step's share of the bound; a whole reduction gets all of it
_EXACT = ("input", "value", "integer", "position", "constant", "size", "width", "column")
_LOOP = ("iterate", "loop", "final", "epsilon")  # only the root that it finds counts


@functools.lru_cache(maxsize=32)
def _scales_of_nodes(graph: Graph) -> dict[Node, Node]:
    found: dict[Node, Node] = {}
    for each in ordered(graph.results.values()):
        if each.boolean or each.op in _EXACT + _LOOP:
            found[each] = as_node(0)
        else:
            found[each] = _finite(_scale(each, [found[arg] for arg in each.args]))
    return found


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
        case "gather" | "scatter":
            return node(value.op, given[0] + STEP * _size(args[0]), args[1], data=value.data)
        case "scan":
            return _of_scan(value, given)
        case (
            "floor" | "rint" | "top_ids" | "argmax"
        ):  # a whole number, which is either right or wrong
            return as_node(0)
        case "cast":
            return given[0]
        case "root":
            return STEP * (1 + own)
        case "max" | "row_max" | "cut":
            return node("max", where(equal(args[0], value), given[0], 0))
        case "sum":
            return node("sum", _size(args[0]) + given[0])
        case "tempered" | "chain_rule":
            return STEP * own + (given[0] + own * given[1]) / _size(args[1])
        case "perturbed":
            return given[0] + STEP * (1 + own)
        case "logsumexp" | "log_total":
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


def _of_scan(value: Node, given: list[Node]) -> Node:
    """A state carries the errors of all the elements before it."""
    x, own = value.args[0], _size(value)

    def running(kind: str, *rows: Node) -> Node:
        return node("scan", *rows, data=value.data._replace(kind=kind))

    match value.data.kind:
        case "sum":
            return running("sum", _size(x) + given[0])
        case "prod":  # each product rounds by a hundredth of the bound
            return own * (1 + running("sum", _finite(given[0] / _size(x)) + 0.01))
        case "linear":
            before = _size(node("scan", *value.args, data=value.data._replace(exclusive=True)))
            added = _size(value.args[1]) + given[1] + weighted(given[0], before)
            return running("linear", _size(x), added)
    worst = running("max", where(_size(x) < math.inf, given[0], 0))
    return worst + STEP * own + float(value.data.kind == "logsumexp")


def _of_logarithms(logits: Node, scale: Node) -> Node:
    """The absolute error of a log-softmax, which is the relative error of a softmax."""
    gaps = STEP * _size(node("log_softmax", logits))
    return 1 + gaps + scale + node("expectation", scale, logits)
