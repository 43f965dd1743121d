"""Top-k, top-p and min-p, and a draw from what they keep.

Each filter is a threshold on the logit, so nothing is sorted.
"""

import math

import numpy as np

from ..graph import softmaxes as ns
from ..graph.builtin import (
    Number,
    Row,
    argmax,
    builtin,
    columns,
    cut,
    gaps,
    is_within,
    peak,
    perturbed,
)
from ..graph.tracing import tempered

NO_SCORE = -100.0  # a maximum has a gap of 0, and no noise is below -4


def dropped_by(x: Row, temperature: Number, top_k: Number, top_p: Number, min_p: Number) -> Row:
    """The tokens that the filters drop: all, if a setting is not allowed, but never a NaN."""
    takes_k = (top_k > 0) & (top_k < x.size)
    bound = cut(x, temperature, np.where(takes_k, top_k, math.inf), top_p)
    allowed = is_within(top_k, -1, math.inf, True) & is_within(top_p, 0, 1) & is_within(min_p, 0, 1)
    return (x <= np.where(allowed, bound, math.inf)) | (gaps(x, temperature) < np.log(min_p))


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
    z = gaps(logits, temperature)
    if top_k is not None:
        z = np.where(dropped_by(logits, temperature, top_k, top_p, min_p), -math.inf, z)
    scores = perturbed(z)
    best, winner = peak(scores), argmax(scores)
    drawn = (best > NO_SCORE) & (np.sum(np.isnan(z)) == 0)
    results = {"result": np.where(drawn, winner, -1)}
    if with_log_prob:
        kept = filtered(logits, temperature, top_k, top_p, min_p)
        log_probs = ns.log_softmax(tempered(kept, temperature))
        log_prob = np.sum(np.where((columns(z) == winner) & (kept > -math.inf), log_probs, 0))
        results["result2"] = np.where(drawn, log_prob, math.nan)
    return results
