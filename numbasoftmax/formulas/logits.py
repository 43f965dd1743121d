"""What people compute from logits: log-probabilities, entropy, divergences and sparse maps."""

import math

import numpy as np

from ..graph import softmaxes as ns
from ..graph.builtin import (
    Number,
    Row,
    builtin,
    capped,
    element_or,
    gaps,
    guarded,
    is_ignored,
    not_negative,
    plain_expectation,
    quick_log,
    reciprocal,
    root,
    stationary,
)
from ..graph.tracing import tempered
from ..job import ONE
from .sampling import filtered

TINY = 1e-37  # a normal float32, which keeps 0 / 0 and log(0) out of terms that are 0 anyway


@builtin()
def entropy(logits: Row, *, temperature: Number = ONE) -> Number:
    z = tempered(logits, temperature)
    return guarded(not_negative(-ns.expectation(ns.log_softmax(z), z)))


def _log_prob(kept: Row, filters: bool, ids: Number, temperature: Number) -> Number:
    log_p = element_or(ns.log_softmax(tempered(kept, temperature)), ids, -math.inf)
    if filters:  # as a masked id does, one that is dropped sends no gradient
        return np.where(log_p == -math.inf, -math.inf, log_p)
    return log_p


@builtin()
def log_probs(
    logits: Row,
    *,
    ids: Number,
    temperature: Number = ONE,
    softcap: Number = None,
    ignore_index: Number = -100,
    top_k: Number = None,
    top_p: Number = None,
    min_p: Number = None,
) -> Number:
    kept = filtered(capped(logits, softcap), temperature, top_k, top_p, min_p)
    log_p = _log_prob(kept, top_k is not None, ids, temperature)
    return guarded(np.where(is_ignored(ids, ignore_index), 0, log_p))


@builtin()
def log_probs_and_entropy(
    logits: Row,
    *,
    ids: Number,
    temperature: Number = ONE,
    softcap: Number = None,
    ignore_index: Number = -100,
    top_k: Number = None,
    top_p: Number = None,
    min_p: Number = None,
) -> tuple[Number, Number]:
    kept = filtered(capped(logits, softcap), temperature, top_k, top_p, min_p)
    log_p = _log_prob(kept, top_k is not None, ids, temperature)
    nats, ignored = entropy(kept, temperature=temperature), is_ignored(ids, ignore_index)
    return guarded(np.where(ignored, 0, log_p)), guarded(np.where(ignored, 0, nats))


@builtin()
def kl_divergence(p: Row, q: Row, *, temperature: Number = ONE) -> Number:
    z_p, z_q = tempered(p, temperature), tempered(q, temperature)
    nats = ns.expectation(ns.log_softmax(z_p) - ns.log_softmax(z_q), z_p)
    impossible = np.sum((q == -math.inf) & (p != -math.inf))  # its weight may have underflowed
    return guarded(not_negative(nats) + np.where(impossible > 0, math.inf, 0))


@builtin()
def js_divergence(p: Row, q: Row, *, beta: Number = 0.5, temperature: Number = ONE) -> Number:
    """Logarithms of ratios lose nothing where the rows are close."""
    z_p, z_q = tempered(p, temperature), tempered(q, temperature)
    first, second = ns.softmax(z_p), ns.softmax(z_q)
    per_mixture = reciprocal(beta * first + ((1 - beta) * second + TINY))

    def from_mixture(probabilities: Row, logits: Row) -> Number:
        log_ratio = np.where(first == second, 0, quick_log(probabilities * per_mixture + TINY))
        return plain_expectation(stationary(log_ratio), logits)

    nats = beta * from_mixture(first, z_p) + (1 - beta) * from_mixture(second, z_q)
    return guarded(not_negative(nats))


def _above(z: Row, threshold: Number) -> Row:
    return np.where(z <= threshold, 0, z - threshold)


@builtin()
def sparsemax(x: Row, *, temperature: Number = ONE) -> Row:
    z = gaps(x, temperature)

    def excess(t: Number) -> tuple[Number, Number]:
        return np.sum(_above(z, t)) - 1, -np.sum(~(z <= t))

    threshold = root(z, excess, start=-1)
    return _above(z, threshold)


@builtin()
def entmax15(x: Row, *, temperature: Number = ONE) -> Row:
    """Newton's method is quicker on the norm, which is nearly straight, than on its square."""
    z = gaps(x, temperature) / 2

    def excess(t: Number) -> tuple[Number, Number]:
        above = _above(z, t)
        norm = np.sqrt(np.sum(above * above))
        return norm - 1, -np.sum(above) / norm

    threshold = root(z, excess, start=-1)
    return _above(z, threshold) ** 2


@builtin()
def signed_logsumexp(x: Row, b: Row = None) -> tuple[Number, Number]:
    """The logarithm of the size of `sum(b * exp(x))`, and its sign."""
    if b is None:
        size = ns.logsumexp(x)
        return size, np.where(size > -math.inf, 1, np.where(size == -math.inf, 0, size))
    x = np.where(b == 0, -math.inf, x)
    endless = np.sum(np.where(x < math.inf, 0, b * x))  # 0, infinite or NaN
    unweighted = ns.logsumexp(x)
    mean = np.where(unweighted == -math.inf, 0, plain_expectation(b, x))
    mean = np.where(endless == 0, mean, endless)
    sign = np.where(mean > 0, 1, np.where(mean < 0, -1, mean * 0))
    return guarded(unweighted + np.log(np.abs(mean))), sign


@builtin()
def weighted_logsumexp(x: Row, b: Row) -> Number:
    size, sign = signed_logsumexp(x, b)
    return guarded(np.where(sign < 0, math.nan, size))
