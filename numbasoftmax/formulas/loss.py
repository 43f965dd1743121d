"""Cross-entropy, its gradient, and the small sums that weigh and average its rows."""

import math
from typing import NamedTuple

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
    log_p = ns.log_softmax(z)
    if labels is None:
        if label_smoothing is not None:
            targets = (1 - label_smoothing) * targets + label_smoothing / x.size
        targets = product(targets, class_weight)
        loss = -np.sum(weighted(targets, log_p))
    else:
        loss = product(-log_p[labels], label_weight)
    if labels is not None and label_smoothing is not None:
        spread = log_p if class_weight is None else weighted(class_weight, log_p)
        loss = weighted(1 - label_smoothing, loss) - label_smoothing * np.mean(spread)
        loss = np.where(is_inside(labels), loss, math.nan)
    z_slope = None
    if z_loss is not None:
        normaliser, z_loss = ns.logsumexp(z), product(z_loss, z_share)
        loss, z_slope = loss + z_loss * normaliser**2, 2 * z_loss * normaliser

    results = {}
    if with_gradient:
        scale = product(weight, grad_scale)
        if labels is None:
            target = Target(np.sum(targets), targets)
        else:
            scale = np.where(is_inside(labels), scale, math.nan)
            mean_weight = None if class_weight is None else np.mean(class_weight)
            target = _hard_target(
                labels, z[labels], label_smoothing, x.size, label_weight, class_weight, mean_weight
            )
        out = _gradient(ns.softmax(z), target, scale, z_slope, z, softcap)
        results["out"] = out if labels is None else zero_rows(is_ignored(labels, ignored), out)
    if with_summary:
        results |= {"peak": peak(z), "log_total": log_total(z)}
    return results | {
        "result": loss if labels is None else np.where(is_ignored(labels, ignored), 0, loss)
    }


@builtin(public={"x": "logits", "class_weight": "weight"})
def loss_gradient(
    x: Row,
    class_weight: Row = None,
    *,
    label_column: Number = None,
    labels: Number,
    ignored: Number,
    classes: Number,
    label_smoothing: Number = None,
    label_weight: Number = None,
    total_weight: Number = None,
    softcap: Number = None,
    z_loss: Number = None,
    z_share: Number = None,
    peak: Number,
    log_total: Number,
    dy: Number,
    share: Number = None,
) -> Row:
    """The gradient from the `peak` and `log_total` that the forward pass saved, with no reduction.

    With `label_column`, `x` is one slice of the row, and the label may lie in another.
    `total_weight` is that of all classes.
    """
    z, scale = capped(x, softcap), product(dy, share)
    if label_column is None:
        label_column, scale = labels, np.where(is_inside(labels), scale, math.nan)
    mean_weight = None if class_weight is None else total_weight / classes
    target = _hard_target(
        label_column, None, label_smoothing, classes, label_weight, class_weight, mean_weight
    )
    z_slope = None if z_loss is None else 2 * product(z_loss, z_share) * (peak + log_total)
    out = _gradient(np.exp(z - peak - log_total), target, scale, z_slope, z, softcap)
    return zero_rows(is_ignored(labels, ignored), out)


class Target(NamedTuple):
    """What a row's softmax is pulled towards: `floor * spread`, and more in the label's column."""

    mass: Number  # its sum over the row
    spread: Row = None
    floor: Number = None
    column: Number = None
    on_label: Number = None
    label_logit: Number = None  # if the kernel has it anyway


def _hard_target(
    column: Number,
    logit: Number,
    smoothing: Number,
    classes: Number,
    label_weight: Number,
    class_weight: Row,
    mean_weight: Number,
) -> Target:
    """Smoothing takes a part from the label, and spreads it over the classes by their weights."""
    mass = product(label_weight)
    if smoothing is None:
        return Target(mass, None, None, column, mass, logit)
    on_label = (1 - smoothing) * mass
    if class_weight is not None:
        mass = on_label + smoothing * mean_weight
    return Target(mass, class_weight, smoothing / classes, column, on_label, logit)


def _gradient(
    probabilities: Row, target: Target, scale: Number, z_slope: Number, z: Row, softcap: Number
) -> Row:
    """`scale * (mass * probabilities - target)`. The z-loss adds its slope to the mass.

    Numbers are multiplied together first, so that each element takes one multiplication.
    """
    mass = target.mass if z_slope is None else target.mass + z_slope
    gradient = probabilities * (scale * mass)
    if target.floor is not None or target.spread is not None:
        gradient = gradient - product(scale, target.floor, target.spread)
    slope = None if softcap is None else capped_slope(z, softcap)
    if target.column is None:
        return product(gradient, slope)
    on_label = product(scale, target.on_label)
    if slope is not None and target.label_logit is not None:  # so `z` need not outlive the branch
        on_label = on_label * capped_slope(target.label_logit, softcap)
        gradient, slope = slope * gradient, None  # in the other order, a GPU spills registers
    return product(np.where(is_column(target.column), gradient - on_label, gradient), slope)


def product(*factors: Number) -> Number:
    """Of the factors that are not None."""
    return math.prod(factor for factor in factors if factor is not None)


@builtin(exact_sums=True)
def total(x: Row, *, weight: Number = None) -> Number:
    return np.sum(x) if weight is None else np.sum(x) * weight


@builtin(exact_sums=True)
def label_weight(labels: Row, *, ignored: Number) -> Number:
    """Each row's share of a mean over the labels that are not ignored."""
    return 1 / np.sum(is_counted(labels, ignored))


@builtin(exact_sums=True)
def mean(x: Row, labels: Row, *, ignored: Number) -> dict[str, Number]:
    """The mean of the losses whose labels are not ignored, and each row's share of it."""
    share = 1 / np.sum(is_counted(labels, ignored))
    return {"result": np.sum(x) * share, "share": share}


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
