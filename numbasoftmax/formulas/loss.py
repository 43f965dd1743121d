"""Cross-entropy, and the pieces from which autograd and a sharded vocabulary make it."""

import math

import numpy as np

from ..graph import softmaxes as ns
from ..graph.builtin import (
    Number,
    Row,
    builtin,
    is_column,
    is_counted,
    is_ignored,
    is_inside,
    log_total,
    peak,
    weighted,
    zero_rows,
)


@builtin(public={"x": "logits"})
def cross_entropy(
    x: Row,
    *,
    labels: Number,
    label_smoothing: Number = None,
    weight: Number = None,
    with_gradient: bool = False,
    with_summary: bool = False,
) -> dict[str, Row]:
    """`weight` multiplies the gradient, and is the row's share of a mean."""
    log_p = ns.log_softmax(x)
    loss = -log_p[labels]
    if label_smoothing is not None:
        loss = weighted(1 - label_smoothing, loss) - label_smoothing * np.mean(log_p)
        loss = np.where(is_inside(labels), loss, math.nan)
    results = {}
    if with_gradient:
        known = np.where(is_inside(labels), 1 if weight is None else weight, math.nan)
        results["out"] = _less_target(ns.softmax(x) * known, labels, known, label_smoothing, x.size)
    if with_summary:
        results |= {"peak": peak(x), "log_total": log_total(x)}
    return results | {"result": np.where(is_ignored(labels), 0, loss)}


def _less_target(
    gradient: Row, labels: Number, weight: Number, smoothing: Number, classes: Number
) -> Row:
    """From `weight * probabilities` to the gradient of the loss."""
    if smoothing is not None:
        gradient = gradient - weight * (smoothing / classes)
        weight = weight * (1 - smoothing)
    return zero_rows(is_ignored(labels), np.where(is_column(labels), gradient - weight, gradient))


@builtin()
def exp_gradient(
    x: Row,
    dy: Row = None,
    *,
    peak: Number,
    log_total: Number,
    weight: Number,
    labels: Number = None,
    label_smoothing: Number = None,
    classes: Number = None,
) -> Row:
    """`dy + weight * (softmax - target)`, from a row's `summary`. A label may match no column."""
    gradient = np.exp(x - peak - log_total) * weight
    if labels is not None:
        gradient = _less_target(gradient, labels, weight, label_smoothing, classes)
    return gradient if dy is None else gradient + dy


@builtin()
def summary(x: Row, *, with_gap: bool = False) -> dict[str, Number]:
    """A slice of a row, for merging with the others. The `gap` is `mean(peak - x)`."""
    logarithm = log_total(x)
    results = {"peak": np.where(logarithm == -math.inf, logarithm, peak(x)), "log_total": logarithm}
    if with_gap:
        results["gap"] = np.where(x.size > 0, -np.mean(ns.log_softmax(x)) - logarithm, 0)
    return results


@builtin()
def normalise(x: Row, *, peak: Number, log_total: Number) -> Row:
    return x - peak - log_total


@builtin(exact_sums=True)
def total(x: Row, *, weight: Number = None) -> Number:
    return np.sum(x) if weight is None else np.sum(x) * weight


@builtin(exact_sums=True)
def label_weight(labels: Row) -> Number:
    """Each row's share of a mean over the labels that are not ignored."""
    return 1 / np.sum(is_counted(labels))
