"""Top-k, top-p and min-p, a draw from what they keep, and the most likely tokens.

Each filter is a threshold on the logit, so nothing is sorted.
"""

import math
from typing import Any

import numpy as np

from ..graph import softmaxes as ns
from ..graph.builtin import (
    Number,
    Row,
    argmax,
    between,
    builtin,
    columns,
    exp_shifted,
    gaps,
    is_within,
    log_total,
    peak,
    perturbed,
    until_done,
)
from ..graph.builtin import logits as scaled
from ..graph.nodes import WIDEST
from ..graph.primitives import FAR
from ..graph.tracing import tempered

NO_SCORE = -100.0  # a maximum has a gap of 0, and no noise is below -4
REACH = 8.0  # below the peak, where a search looks first


def search(x: Row, weights: Row, enough: Number, least: Number) -> Number:
    """A cut from `least` up: a token is above it if the larger ones weigh less than `enough`.

    Each turn weighs what lies above three probes, and keeps a quarter of the bracket. The probes
    work down from the peak, since a turn takes longer the more tokens lie above them.
    """

    def quarters(low: Number, high: Number) -> tuple[Number, Number, Number]:
        middle = between(low, high, x)
        lower, upper = between(low, middle, x), between(middle, high, x)
        return lower, middle, upper

    def step(low: Number, high: Number, lower: Number, middle: Number, upper: Number) -> Any:
        for probe in (lower, middle, upper):
            above = np.sum((x > probe) * weights)
            low = np.where((above >= enough) & (probe > low), probe, low)
            high = np.where(~(above > enough) & (probe < high), probe, high)
        near = high - np.maximum(top - high, REACH)
        descends = (low < near) & (near < high - np.abs(high) / 32) & (top - high < FAR)
        lower, middle, upper = quarters(np.where(descends, near, low), high)
        return (low < middle) & (middle < high), low, high, lower, middle, upper

    top = peak(x)
    most = np.where(enough < math.inf, top, -math.inf)
    bottom = np.where(enough < math.inf, np.maximum(least, top - REACH), top)
    return until_done(x, step, least, most, *quarters(bottom, top))[0]


def dropped_by(x: Row, temperature: Number, top_k: Number, top_p: Number, min_p: Number) -> Row:
    """The tokens that the filters drop: all, if a setting is not allowed, but never a NaN."""
    takes_k = (top_k > 0) & (top_k < x.size)
    count = np.where(takes_k, top_k, math.inf)
    k_cut = search(x, 1, count, -math.inf)

    z = gaps(x, temperature)
    weights = exp_shifted(z)  # a maximum's is 1, so it stays however small top_p is
    mass = np.sum((x > k_cut) * weights)
    enough = np.where(top_p < 1, np.maximum(top_p * mass, 0.5), math.inf)
    p_cut = search(x, weights, enough, k_cut)

    allowed = is_within(top_k, -1, math.inf, True) & is_within(top_p, 0, 1) & is_within(min_p, 0, 1)
    return (x <= np.where(allowed, p_cut, math.inf)) | (z < np.log(min_p))


def filtered(x: Row, temperature: Number, top_k: Number, top_p: Number, min_p: Number) -> Row:
    """`x`, and -inf for the tokens that are dropped. With no filters, `x`."""
    if top_k is None:
        return x
    dropped = dropped_by(x, temperature, top_k, top_p, min_p)
    return np.where(dropped, -math.inf, x)


@builtin(public={"counter": "offset"})
def sample(
    logits: Row,
    *,
    temperature: Number,
    top_k: Number = None,
    top_p: Number = None,
    min_p: Number = None,
    with_log_prob: bool = False,
) -> dict[str, Number]:
    """With Gumbel noise on each logit, a token is the highest with just its probability."""
    kept = filtered(logits, temperature, top_k, top_p, min_p)
    z = tempered(kept - peak(logits), temperature)
    scores = perturbed(z)
    best, winner = peak(scores), argmax(scores)
    drawn = (best > NO_SCORE) & (np.sum(np.isnan(z)) == 0)
    results = {"result": np.where(drawn, winner, -1)}
    if with_log_prob:
        log_probs = ns.log_softmax(tempered(kept, temperature))
        log_prob = np.sum(np.where((columns(z) == winner) & (kept > -math.inf), log_probs, 0))
        results["result2"] = np.where(drawn, log_prob, math.nan)
    return results


@builtin()
def next_best(
    logits: Row, *, temperature: Number, place: Number, last: Number, last_id: Number
) -> dict[str, Number]:
    """The log-probability, the id and the logit of the token that comes after the last one."""
    later = (logits < last) | ((logits == last) & (columns(logits) > last_id))
    left = np.where(later | (place == 0), logits, -math.inf)
    best, token = peak(left), argmax(left)
    log_prob = scaled(best - peak(logits), temperature) - log_total(tempered(logits, temperature))
    log_prob = np.where((token < WIDEST) | np.isnan(log_prob), log_prob, -math.inf)
    found = log_prob > -math.inf
    token, logit = np.where(found, token, -1), np.where(found, best, -math.inf)
    return {"result": log_prob, "result2": token, "result3": logit}
