"""Pieces of operations over the last axis, for the loss, autograd and sharded vocabularies.

They are internal: `formulas/` defines each. What is one a row has the type of the arithmetic.
"""

from typing import Any

from ..arrays import HOST, Array
from ..formulas import loss
from ..gpu.runtime import memory
from .apply import apply
from .arguments import Input, floats, integers, layout_of, type_of


def compute_type(x: Input) -> str:
    return "float64" if type_of(x[1]) == "float64" else "float32"


def present(values: dict[str, Any]) -> list[str]:
    return [name for name, value in values.items() if value is not None]


def summary(x: Array, *, gap: bool = False) -> list[Array]:
    """Each row's `peak` and `log_total`, and its `gap` when asked."""
    taken, graph = floats("x", x), loss.summary.graph(*["with_gap"] * gap)
    return apply(graph, {"x": taken}, {}, row_dtype=compute_type(taken))


def normalise(x: Array, peak: Array, log_total: Array, *, out: Array | None = None) -> Array:
    values = {"peak": peak, "log_total": log_total}
    return apply(loss.normalise.graph(), {"x": floats("x", x)}, values, out=out)[0]


def exp_gradient(
    x: Array,
    peak: Array,
    log_total: Array,
    weight: Array,
    *,
    dy: Array | None = None,
    labels: Array | None = None,
    ignore_index: int = -100,
    smoothing: float = 0.0,
    classes: int | Array = 1,
    out: Array | None = None,
) -> Array:
    inputs = {"x": floats("x", x)} | ({} if dy is None else {"dy": floats("dy", dy)})
    values = {"peak": peak, "log_total": log_total, "weight": weight, "labels": labels}
    values["ignored"] = None if labels is None else ignore_index
    if smoothing:
        values |= {"label_smoothing": smoothing, "classes": classes}
    graph = loss.exp_gradient.graph(*inputs, *present(values))
    return apply(graph, inputs, values, out=out)[0]


def total(x: Array, axis: Any = -1, *, weight: Array | None = None, **options: Any) -> Array:
    taken, values = floats("x", x), {"weight": weight}
    graph = loss.total.graph(*present(values))
    return apply(graph, {"x": taken}, values, axis, row_dtype=compute_type(taken), **options)[0]


def label_weight(labels: Array, ignore_index: int, dtype: str) -> Array:
    """One over the number of labels that are not ignored, as a 0-d array."""
    inputs, values = {"labels": integers("labels", labels)[0]}, {"ignored": ignore_index}
    return apply(loss.label_weight.graph(), inputs, values, None, row_dtype=dtype)[0]


def class_weights(labels: Array, weight: Array, ignore_index: int, dtype: str) -> list[Array]:
    """The weight of each label, or 0 if it is ignored; one over their sum; and their mean."""
    table = floats("weight", weight)
    layout = layout_of(table[1])
    if layout.strides != (1,):
        table = floats("weight", apply(loss.copy.graph(), {"x": table}, {})[0])
    inputs = {"labels": integers("labels", labels)[0], "table": table}
    values = {"ignored": ignore_index, "classes": layout.shape[0]}
    made = apply(loss.class_weights.graph(), inputs, values, None, dtype=dtype, row_dtype=dtype)
    if layout.device != HOST:
        memory.keep_for_replay(table[0], layout, table[0], *made)
    return made
