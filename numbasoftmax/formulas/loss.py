"""Cross-entropy, and the pieces from which autograd and a sharded vocabulary make it."""

import math
from typing import Any

import numpy as np

from ..graph import softmaxes as ns
from ..graph.builtin import (
    Number,
    Row,
    builtin,
    capped,
    capped_slope,
    is_column,
    is_counted,
    is_ignored,
    is_inside,
    log_total,
    lookup,
    peak,
    weighted,
    zero_rows,
)


@builtin(public={"x": "logits", "class_weight": "weight", "targets": "labels"})
def cross_entropy(
    x: Row,
    targets: Row = None,
    class_weight: Row = None,
    *,
    labels: Number = None,
    ignored: Number = None,
    label_smoothing: Number = None,
    label_weight: Number = None,
    softcap: Number = None,
    z_loss: Number = None,
    z_share: Number = None,
    weight: Number = None,
    grad_scale: Number = None,
    with_gradient: bool = False,
    with_summary: bool = False,
) -> dict[str, Row]:
    """Of `labels`, or of soft `targets`. `label_weight` is the class weight of the row's label.

    `weight`, the row's share of a mean, and `grad_scale` multiply the gradient. `z_share` is the
    z-loss's share of that mean, over `weight`.
    """
    z = capped(x, softcap)
    log_p, scale = ns.log_softmax(z), _product(weight, grad_scale)
    if labels is None:
        if label_smoothing is not None:
            targets = (1 - label_smoothing) * targets + label_smoothing / x.size
        targets = _product(targets, class_weight)
        loss, mass = -np.sum(weighted(targets, log_p)), np.sum(targets)
    else:
        loss, mass = _product(-log_p[labels], label_weight), _product(label_weight)
        scale = np.where(is_inside(labels), scale, math.nan)
    if labels is not None and label_smoothing is not None:
        spread = log_p if class_weight is None else weighted(class_weight, log_p)
        loss = weighted(1 - label_smoothing, loss) - label_smoothing * np.mean(spread)
        loss = np.where(is_inside(labels), loss, math.nan)
        if class_weight is not None:
            mass = (1 - label_smoothing) * mass + label_smoothing * np.mean(class_weight)
    if z_loss is not None:
        normaliser, z_loss = ns.logsumexp(z), _product(z_loss, z_share)
        loss, mass = loss + z_loss * normaliser**2, mass + 2 * z_loss * normaliser

    results = {}
    if with_gradient:
        gradient = ns.softmax(z) * (scale * mass)
        if labels is None:
            gradient = gradient - scale * targets
        else:
            gradient, on_label = _less_floor(gradient, scale, label_smoothing, x.size, class_weight)
        if softcap is not None:  # before the label's branch, so that `z` need not outlive it
            gradient = gradient * capped_slope(z, softcap)
        if labels is not None:
            slope = None if softcap is None else capped_slope(z[labels], softcap)
            gradient = _less_label(gradient, labels, _product(on_label, label_weight, slope))
            gradient = zero_rows(is_ignored(labels, ignored), gradient)
        results["out"] = gradient
    if with_summary:
        results |= {"peak": peak(z), "log_total": log_total(z)}
    return results | {
        "result": loss if labels is None else np.where(is_ignored(labels, ignored), 0, loss)
    }


def _product(*factors: Any) -> Any:
    """Of those that are there."""
    return math.prod(factor for factor in factors if factor is not None)


def _less_floor(
    gradient: Row, scale: Number, smoothing: Number, classes: Number, class_weight: Row = None
) -> tuple[Row, Number]:
    """The gradient less the part of `scale` that smoothing spreads, and the part that is left."""
    if smoothing is None:
        return gradient, scale
    return gradient - _product(scale * (smoothing / classes), class_weight), scale * (1 - smoothing)


def _less_label(gradient: Row, labels: Number, amount: Number) -> Row:
    return np.where(is_column(labels), gradient - amount, gradient)


@builtin()
def exp_gradient(
    x: Row,
    dy: Row = None,
    *,
    peak: Number,
    log_total: Number,
    weight: Number,
    labels: Number = None,
    ignored: Number = None,
    label_smoothing: Number = None,
    classes: Number = None,
) -> Row:
    """`dy + weight * (softmax - target)`, from a row's `summary`. A label may match no column."""
    gradient = np.exp(x - peak - log_total) * weight
    if labels is not None:
        gradient, on_label = _less_floor(gradient, weight, label_smoothing, classes)
        gradient = zero_rows(is_ignored(labels, ignored), _less_label(gradient, labels, on_label))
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
def label_weight(labels: Row, *, ignored: Number) -> Number:
    """Each row's share of a mean over the labels that are not ignored."""
    return 1 / np.sum(is_counted(labels, ignored))


@builtin(exact_sums=True)
def class_weights(labels: Row, *, ignored: Number, classes: Number) -> dict[str, Row]:
    """Each label's weight in the table; one over their sum; and their mean."""
    counted = is_counted(labels, ignored)
    weights = np.where(counted, lookup(labels, classes), 0)
    known = np.sum(np.where(np.isnan(weights), 0, weights))  # a bad label spoils its own row only
    return {"out": weights, "result": 1 / known, "result2": known / np.sum(counted)}


@builtin()
def copy(x: Row) -> Row:
    return x
