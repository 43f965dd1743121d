"""Formulas that only autograd needs."""

import math

import numpy as np

from ..graph.builtin import Number, Row, builtin, is_ignored
from .softmax import log_softmax


@builtin(masked=-math.inf)
def filtered_log_softmax(
    x: Row, bias: Row = None, *, temperature: Number, top_k: Number, top_p: Number, min_p: Number
) -> Row:
    """As a masked token does, one that is dropped takes no gradient from above."""
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    y = log_softmax(x, bias, temperature=temperature, **filters)
    return np.where(y == -math.inf, -math.inf, y)


@builtin()
def unless_undrawn(x: Row, *, ids: Number) -> Row:
    """A sampled token's log-probability, or NaN where there was nothing to draw."""
    return np.where(ids < 0, math.nan, x)


@builtin(public={"x": "logits", "class_weight": "weight"})
def label_weights(
    x: Row, class_weight: Row = None, *, labels: Number, ignored: Number
) -> dict[str, Number]:
    """The weight of each row's label, and 1; but both are 0 if it is ignored.

    `x` only gives the rows their shape. Unlike `loss.class_weights`, this has a gradient.
    """
    skipped = is_ignored(labels, ignored)
    weight = 1 if class_weight is None else class_weight[labels]
    return {"result": np.where(skipped, 0, weight), "result2": np.where(skipped, 0, 1)}


@builtin(exact_sums=True)
def average(x: Row, counts: Row = None) -> Number:
    return np.sum(x) / (x.size if counts is None else np.sum(counts))


@builtin()
def scaled(x: Row, *, factor: Number) -> Row:
    return x * factor
