"""Top-k, top-p and min-p, a draw from what they keep, and the most likely tokens.

Each filter is a threshold on the logit, so nothing is sorted.
"""

import math

import numpy as np

from ..graph import softmaxes as ns
from ..graph.builtin import (
    Number,
    Row,
    builtin,
    columns,
    exp_gap,
    gaps,
    is_within,
    log_total,
    peak,
    perturbed,
)
from ..graph.builtin import logits as scaled
from ..graph.loops import crossing
from ..graph.nodes import WIDEST
from ..graph.tracing import tempered

NO_SCORE = -100.0  # a maximum has a gap of 0, and no noise is below -3


def dropped_by(x: Row, temperature: Number, top_k: Number, top_p: Number, min_p: Number) -> Row:
    """The tokens that the filters drop: all, if a setting is not allowed, but never a NaN."""
    top, z = peak(x), gaps(x, temperature)

    takes_k = (top_k > 0) & (top_k < x.size)
    k_cut = crossing(x, 1, np.where(takes_k, top_k, math.inf), -math.inf, top)

    weights = exp_gap(z)  # a maximum's is 1, so it stays however small top_p is
    mass = np.sum(np.where(x > k_cut, weights, 0))
    enough = np.where(top_p < 1, np.maximum(top_p * mass, 0.5), math.inf)
    p_cut = crossing(x, weights, enough, k_cut, top)

    allowed = is_within(top_k, -1, math.inf, True) & is_within(top_p, 0, 1) & is_within(min_p, 0, 1)
    return (x <= np.where(allowed, p_cut, math.inf)) | (z < np.log(min_p))


def filtered(x: Row, temperature: Number, top_k: Number, top_p: Number, min_p: Number) -> Row:
    """`x`, and -inf for the tokens that are dropped. With no filters, `x`."""
    if top_k is None:
        return x
    return np.where(dropped_by(x, temperature, top_k, top_p, min_p), -math.inf, x)


def first_maximum(values: Row) -> tuple[Number, Number]:
    """The greatest value that is not NaN, and the first column that has it."""
    best = peak(values)
    return best, -peak(np.where(values == best, -columns(values), -math.inf))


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
    best, winner = first_maximum(perturbed(z))
    drawn = (best > NO_SCORE) & ~np.isnan(np.sum(z))
    results = {"result": np.where(drawn, winner, -1)}
    if with_log_prob:
        log_probs = ns.log_softmax(tempered(kept, temperature))
        log_prob = np.sum(np.where(columns(z) == winner, log_probs, 0))
        results["result2"] = np.where(drawn, log_prob, math.nan)
    return results


@builtin()
def next_best(
    logits: Row, *, temperature: Number, place: Number, last: Number, last_id: Number
) -> dict[str, Number]:
    """The log-probability, the id and the logit of the token that comes after the last one."""
    later = (logits < last) | ((logits == last) & (columns(logits) > last_id))
    best, token = first_maximum(np.where(later | (place == 0), logits, -math.inf))
    log_prob = scaled(best - peak(logits), temperature) - log_total(tempered(logits, temperature))
    log_prob = np.where((token < WIDEST) | np.isnan(log_prob), log_prob, -math.inf)
    found = log_prob > -math.inf
    token, logit = np.where(found, token, -1), np.where(found, best, -math.inf)
    return {"result": log_prob, "result2": token, "result3": logit}
