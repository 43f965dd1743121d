"""Run a graph as it was traced, with NumPy in float64. It shares nothing with the kernels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import reference
from .nodes import SIZED, WIDEST, Graph, Node, Scan, Top, Width, ordered
from .primitives import PRIMITIVES

Array = NDArray[Any]
_LIMITS = np.finfo(np.float64)
_STEPS: dict[str, tuple[np.ufunc, float]] = {
    "sum": (np.add, 0.0),
    "prod": (np.multiply, 1.0),
    "max": (np.maximum, -np.inf),
    "logsumexp": (np.logaddexp, -np.inf),
}


@np.errstate(all="ignore")
def evaluate(graph: Graph, operands: Mapping[str, Array], mask: Array) -> dict[str, Array]:
    """Rows lie along the last axis, where numbers have size 1. `mask` says what takes part.

    With short rows, each operand has its own width, and the mask may have a width of 1.
    """
    number, masks = (*mask.shape[:-1], 1), _masks(graph, operands, mask)

    def step(value: Node, *args: Any) -> Any:
        width = next((arg.width for arg in value.args if arg.width), None)
        keep = masks.get(value.data if value.op in SIZED else width, mask)
        columns = np.arange(keep.shape[-1])

        def row(values: Any, fill: float) -> Array:
            return np.where(keep, values, fill)

        def total(values: Any) -> Array:
            return np.asarray(row(values, 0).sum(-1, np.longdouble, keepdims=True), np.float64)

        def logits(of: Node) -> dict[str, Any]:
            tempered = of.op == "tempered"
            x, temperature = (made[arg] for arg in of.args) if tempered else (made[of], 1.0)
            return {"x": row(x, 0), "temperature": temperature, "mask": keep}

        match value.op:
            case "constant":
                return np.asarray(value.data)
            case "position":
                return value.data
            case "input" | "value":
                return operands[value.data].astype(np.float64)
            case "integer":
                return operands[value.data]
            case "size":
                return total(1)
            case "width":
                return np.asarray(float(len(columns)))
            case "column":
                return columns.astype(np.float64)
            case "sum":
                return total(*args)
            case "max":
                return row(args[0], -np.inf).max(-1, keepdims=True, initial=-np.inf)
            case "is_column":
                return columns == args[0]
            case "is_inside":
                return np.asarray((args[0] >= 0) & (args[0] < len(columns)))
            case "pick":
                terms = np.where(columns == args[1], row(args[0], 0), -0.0)  # which changes no sum
                picked = terms.sum(-1, keepdims=True, initial=-0.0)
                return np.where((args[1] >= 0) & (args[1] < len(columns)), picked, np.nan)
            case "gather":
                is_inside = (args[1] >= 0) & (args[1] < len(columns))
                padded = np.concatenate([row(args[0], 0), np.full(number, np.nan)], -1)
                ids = np.where(is_inside, args[1], -1).astype(np.int64) + np.zeros(number, np.int64)
                return np.take_along_axis(padded, ids, -1)
            case "scatter":
                terms, ids = row(args[0], 0), row(args[1], -1)
                places = np.arange(masks[value.data].shape[-1])
                return np.where(ids[..., None] == places, terms[..., None], 0).sum(-2)
            case "top_ids":
                return _top_ids(value.data, row(args[0], 0), keep)
            case "cut":
                return _cut(row(args[0], -np.inf), *args[1:])
            case "scan":
                return _scan(value.data, keep, *(row(arg, 0) for arg in args))
            case "row_max":
                return np.fmax.reduce(row(args[0], -np.inf), -1, keepdims=True, initial=_LIMITS.min)
            case "argmax":
                top = np.fmax.reduce(row(args[0], -np.inf), -1, keepdims=True, initial=_LIMITS.min)
                places = np.where(row(args[0], np.nan) == top, columns, WIDEST)
                return places.min(-1, keepdims=True, initial=WIDEST).astype(np.float64)
            case "perturbed":
                words = (_as_given(operands[x]) if x in operands else x for x in value.data)
                noise = reference.gumbel_noise((*number[:-1], len(columns)), *words)
                return args[0] + noise * (made[graph.temperature] > 0 if graph.temperature else 1)
            case "epsilon":
                return np.asarray(_LIMITS.eps)
            case "iterate":
                return np.broadcast_to(args[0], number)
            case "loop":
                return repeat(value)
            case "final":
                return args[1]
            case "root":
                return np.where((args[2] < 0) & ~np.isnan(args[1]), args[0], np.nan)
            case "tempered":
                return np.where(args[0] == 0, 0, args[0] / args[1])
            case "chain_rule":
                return np.where(args[1] == 0, 0, args[0] / args[1])
            case "zero_rows":
                return np.where(args[0], 0, args[1])
            case "softmax" | "log_softmax":
                return getattr(reference, value.op)(**logits(value.args[0]))
            case "log_total":  # the largest logit's log-probability is minus that
                given = logits(value.args[0])
                largest = reference.log_softmax(**given).max(-1, keepdims=True, initial=-np.inf)
                return np.where(total(given["x"] != -np.inf) > 0, -largest, -np.inf)
            case "logsumexp":
                return reference.logsumexp(row(args[0], 0), keepdims=True, mask=keep)
            case "expectation" | "centred":
                weights = reference.softmax(**logits(value.args[1]))
                mean = total(np.where(weights == 0, 0, weights * args[0]))
                return mean if value.op == "expectation" else args[0] - mean
        return PRIMITIVES[value.op].numpy(*args)

    def repeat(loop: Node) -> None:
        again, *state = loop.args
        iterates, nexts = state[: len(state) // 2], state[len(state) // 2 :]
        going = True
        while going:
            going = made[again].any()
            changed = {old: made[new] for old, new in zip(iterates, nexts, strict=True)}
            made.update(changed)
            for each in list(made):
                if changed.keys() & set(each.args):
                    made[each] = changed[each] = step(each, *(made[arg] for arg in each.args))

    made: dict[Node, Any] = {}
    for each in ordered(graph.results.values()):
        made[each] = step(each, *(made[arg] for arg in each.args))
    results = {
        name: np.where(masks.get(name, mask), made[result], graph.masked)
        if name in graph.rows
        else np.broadcast_to(made[result], number)
        for name, result in graph.results.items()
    }
    return results | {name: results[name].astype(graph.types[name]) for name in graph.integers}


def _masks(graph: Graph, operands: Mapping[str, Array], mask: Array) -> dict[Width | None, Array]:
    """What takes part in the rows of each width, if there are several."""
    masks: dict[Width | None, Array] = {}
    for name, width in graph.widths.items():
        keep = mask if width in graph.masked_widths else np.ones((*mask.shape[:-1], 1), bool)
        shapes = [operands[each].shape for each in graph.inputs if graph.widths[each] == width]
        shapes += [(width,)] if isinstance(width, int) else []
        masks[name] = np.broadcast_to(keep, np.broadcast_shapes(keep.shape, *shapes))
    return masks


def _as_given(value: Array) -> Array:
    """The array before it was broadcast. Rows that share a seed each get their own stream."""
    return value[tuple(slice(None if stride else 1) for stride in value.strides)]


def _top_ids(top: Top, x: Array, keep: Array) -> Array:
    if top.k > x.shape[-1]:
        raise ValueError(f"k is {top.k}, but the row has {x.shape[-1]} elements")
    places = np.broadcast_to(np.arange(x.shape[-1]), x.shape)
    nan_rank = np.isnan(x) if top.nan_least else ~np.isnan(x)
    keys = -places if top.last_first else places, -x, nan_rank, ~keep  # the last counts most
    ids = np.lexsort(keys, -1)[..., : top.k]
    return np.where(np.take_along_axis(keep, ids, -1), ids, -1).astype(np.float64)


def _cut(x: Array, scale: Array, top_k: Array, top_p: Array) -> Array:
    """The largest element that the filters drop, or -inf."""
    x = -np.sort(-np.where(np.isnan(x), -np.inf, x))
    weights = np.where(x > -np.inf, np.exp((x - x[..., :1]) * scale), 0)
    is_first = np.insert(x[..., 1:] < x[..., :-1], 0, True, -1)  # of its value
    counted = np.maximum.accumulate(np.where(is_first, np.arange(x.shape[-1]), 0), -1) < top_k
    masses = np.cumsum(np.where(counted, weights, 0), -1)
    is_past = (masses - weights >= top_p * masses[..., -1:]) & (top_p < 1) & (x < x[..., :1])
    dropped = ~counted | (is_first & is_past)
    return np.where(dropped, x, -np.inf).max(-1, keepdims=True, initial=-np.inf)


def _scan(scan: Scan, keep: Array, *rows: Array) -> Array:
    if scan.reverse:
        flipped = (each[..., ::-1] for each in (keep, *rows))
        return _scan(scan._replace(reverse=False), *flipped)[..., ::-1]
    if scan.kind == "linear":
        states = np.zeros((*keep.shape[:-1], keep.shape[-1] + 1))
        for i in range(keep.shape[-1]):
            state, (a, b) = states[..., i], (row[..., i] for row in rows)
            states[..., i + 1] = np.where(keep[..., i], np.where(a == 0, 0, a * state) + b, state)
    else:
        combine, start = _STEPS[scan.kind]
        states = combine.accumulate(np.insert(np.where(keep, rows[0], start), 0, start, -1), -1)
    return states[..., :-1] if scan.exclusive else states[..., 1:]
