"""Pieces of operations over the last axis, for the loss, autograd and sharded vocabularies.

They are internal: `job.py` defines each. Values that are one a row have the type of the arithmetic.
"""

from typing import Any

from ..arrays import Array
from ..job import Scalars
from . import arguments
from .arguments import Input, floats, hashable_axis, layout_of
from .call import run
from .describe import Request
from .masks import add_masks


def compute_type(x: Input) -> str:
    return "float64" if layout_of(x[1]).dtype == "float64" else "float32"


def summary(x: Array, *, gap: bool = False) -> list[Array]:
    """Each row's `peak` and `log_total`, and its `gap` when asked."""
    taken, outputs = floats("x", x), ("peak", "log_total", "gap")[: 2 + gap]
    return run(Request("summary", -1, outputs, row_dtype=compute_type(taken)), {"x": taken})


def normalise(x: Array, peak: Array, log_total: Array, *, out: Array | None = None) -> Array:
    return run(Request("normalise"), _floats(x=x, peak=peak, log_total=log_total), out=out)[0]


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
    classes: int = 1,
    out: Array | None = None,
) -> Array:
    inputs = _floats(x=x, peak=peak, log_total=log_total, weight=weight, dy=dy)
    if labels is not None:
        inputs["labels"] = arguments.integers("labels", labels)[0]
    scalars = Scalars(ignore_index=ignore_index, smoothing=smoothing, classes=classes)
    return run(Request("exp_gradient", smoothed=smoothing > 0), inputs, scalars, out)[0]


def total(x: Array, axis: Any = -1, *, weight: Array | None = None) -> Array:
    inputs = _floats(x=x, weight=weight)
    request = Request(
        "total", hashable_axis(axis), ("result",), row_dtype=compute_type(inputs["x"])
    )
    return run(request, inputs)[0]


def label_weight(labels: Array, ignore_index: int, dtype: str) -> Array:
    """One over the number of labels that are not ignored, as a 0-d array."""
    inputs = {"labels": arguments.integers("labels", labels)[0]}
    request = Request("label_weight", None, ("result",), row_dtype=dtype)
    return run(request, inputs, Scalars(ignore_index=ignore_index))[0]


def weighted_softmax(
    x: Array, weight: Array, axis: Any = -1, *, mask: Array | None = None, out: Array | None = None
) -> Array:
    """`softmax(x) * weight`, where `weight` lacks `axis`: the gradient of `logsumexp`."""
    inputs, axis = _floats(x=x, weight=weight), hashable_axis(axis)
    add_masks(inputs, axis, mask, None, None)
    return run(Request("softmax", axis), inputs, out=out)[0]


def _floats(**arrays: Array | None) -> dict[str, Input]:
    return {name: floats(name, array) for name, array in arrays.items() if array is not None}
