"""Run a graph as it was traced, with NumPy in float64. It shares nothing with the kernels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import reference
from .nodes import Graph, Node, ordered
from .primitives import PRIMITIVES

Array = NDArray[Any]
_LIMITS = np.finfo(np.float64)


@np.errstate(all="ignore")
def evaluate(graph: Graph, operands: Mapping[str, Array], keep: Array) -> dict[str, Array]:
    """Rows lie along the last axis, where numbers have size 1. `keep` says what takes part."""
    columns, number = np.arange(keep.shape[-1]), (*keep.shape[:-1], 1)

    def row(values: Any, fill: float) -> Array:
        return np.where(keep, values, fill)

    def total(values: Any) -> Array:
        return np.asarray(row(values, 0).sum(-1, np.longdouble, keepdims=True), np.float64)

    def logits(of: Node) -> dict[str, Any]:
        tempered = of.op == "tempered"
        x, temperature = (made[arg] for arg in of.args) if tempered else (made[of], 1.0)
        return {"x": row(x, 0), "temperature": temperature, "mask": keep}

    def step(value: Node, *args: Any) -> Any:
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
            case "row_max":
                return np.fmax.reduce(row(args[0], -np.inf), -1, keepdims=True, initial=_LIMITS.min)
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
        name: row(made[result], graph.masked)
        if name in graph.rows
        else np.broadcast_to(made[result], number)
        for name, result in graph.results.items()
    }
    return results | {name: results[name].astype(dtype) for name, dtype in graph.types.items()}
