"""The loss and log-probabilities of a row that comes in slices.

A slice is one rank's part of a split vocabulary.
Each slice has a `summary`. A row's summaries are then a short row of their own, which merges into
the result and the row's statistics. From those, each slice gets its gradient with no reduction:
that of the loss is `loss.loss_gradient`.
"""

import math

import numpy as np

from ..graph import softmaxes as ns
from ..graph.builtin import (
    Number,
    Row,
    builtin,
    capped,
    capped_slope,
    chain_rule,
    is_column,
    is_ignored,
    log_total,
    logits,
    not_negative,
    peak,
    weighted,
    zero_rows,
)
from .loss import product

# The summary of a slice with no columns.
EMPTY = {"peaks": -math.inf, "log_totals": -math.inf, "picks": math.nan}


def _tempered(x: Row, temperature: Number) -> Row:
    return x if temperature is None else logits(x, temperature)


@builtin()
def summary(
    x: Row,
    class_weight: Row = None,
    *,
    label_column: Number = None,
    temperature: Number = None,
    softcap: Number = None,
    with_spread: bool = False,
    with_entropy: bool = False,
) -> dict[str, Number]:
    """The pick is the label's logit, or NaN if the label is in another slice."""
    x = capped(x, softcap)
    z = _tempered(x, temperature)
    results = {"peaks": peak(x), "log_totals": log_total(z)}
    if label_column is not None:
        results["picks"] = x[label_column]
    if with_spread and class_weight is None:
        results |= {"spreads": np.sum(x - peak(x)), "masses": x.size}
    elif with_spread:
        results["spreads"] = np.sum(weighted(class_weight, x - peak(x)))
        results["masses"] = np.sum(class_weight)
    if with_entropy:
        results["entropies"] = -ns.expectation(ns.log_softmax(z), z)
    return results


def _merged(
    peaks: Row, log_totals: Row, picks: Row, temperature: Number = None
) -> tuple[Row, Number, dict[str, Number]]:
    """The logit of each slice as a whole; the label's log-probability; and the statistics."""
    top, found = peak(peaks), ~np.isnan(picks)
    shares = _tempered(peaks - top, temperature) + log_totals
    logarithm = np.where(np.sum(found) > 0, ns.logsumexp(shares), math.nan)
    log_p = _tempered(np.sum(np.where(found, picks, 0)) - top, temperature) - logarithm
    return shares, log_p, {"peak": top, "log_total": logarithm}


@builtin()
def log_probs(
    peaks: Row,
    log_totals: Row,
    picks: Row,
    entropies: Row = None,
    *,
    labels: Number,
    ignored: Number,
    temperature: Number,
) -> dict[str, Number]:
    shares, log_p, statistics = _merged(peaks, log_totals, picks, temperature)
    results = {"result": np.where(is_ignored(labels, ignored), 0, log_p)}
    if entropies is not None:
        nats = not_negative(ns.expectation(entropies - ns.log_softmax(shares), shares))
        nats = np.where(is_ignored(labels, ignored), 0, nats)
        results |= {"entropy": nats, "saved_entropy": nats}  # the caller may overwrite the first
    return results | statistics


@builtin()
def log_probs_gradient(
    x: Row,
    *,
    label_column: Number,
    labels: Number,
    ignored: Number,
    temperature: Number,
    softcap: Number = None,
    peak: Number,
    log_total: Number,
    dy: Number,
    entropy: Number = None,
    entropy_dy: Number = None,
    with_temperature: bool = False,
) -> dict[str, Row]:
    """That of the slice, and the slice's part in that of the temperature."""
    x = capped(x, softcap)
    log_p = logits(x - peak, temperature) - log_total
    unused, slope = dy == 0, -dy
    if entropy is not None:
        unused, slope = unused & (entropy_dy == 0), slope - entropy_dy * (log_p + entropy)
    gradient = slope * np.exp(log_p) if entropy is None else weighted(np.exp(log_p), slope)
    gradient = chain_rule(np.where(is_column(label_column), gradient + dy, gradient), temperature)
    unused = unused | is_ignored(labels, ignored)
    out = gradient if softcap is None else gradient * capped_slope(x, softcap)
    results = {"out": zero_rows(unused, out)}
    if with_temperature:
        results["result"] = np.where(unused, 0, -np.sum(weighted(gradient, log_p)))
    return results


@builtin()
def loss(
    peaks: Row,
    log_totals: Row,
    picks: Row,
    spreads: Row = None,
    masses: Row = None,
    *,
    labels: Number,
    ignored: Number,
    classes: Number,
    label_smoothing: Number = None,
    label_weight: Number = None,
    z_loss: Number = None,
    z_share: Number = None,
) -> dict[str, Number]:
    """The row values are those of `cross_entropy`."""
    _, log_p, statistics = _merged(peaks, log_totals, picks)
    top, logarithm = statistics.values()
    nats = product(-log_p, label_weight)
    if label_smoothing is not None:
        spread = np.sum(spreads + weighted(masses, peaks - top)) - np.sum(masses) * logarithm
        nats = weighted(1 - label_smoothing, nats) - label_smoothing * spread / classes
    if z_loss is not None:
        nats = nats + product(z_loss, z_share) * (top + logarithm) ** 2
    return {"result": np.where(is_ignored(labels, ignored), 0, nats)} | statistics


@builtin()
def statistics(peaks: Row, log_totals: Row) -> dict[str, Number]:
    top = peak(peaks)
    return {"peak": top, "log_total": ns.logsumexp(peaks - top + log_totals)}


@builtin()
def log_softmax(x: Row, *, peak: Number, log_total: Number) -> Row:
    """A slice of the row's log-softmax."""
    return x - peak - log_total


@builtin()
def log_softmax_gradient(y: Row, dy: Row, *, total: Number) -> Row:
    """`total` is the sum of `dy` over every slice."""
    return dy - np.exp(y) * total
