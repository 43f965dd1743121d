"""What people compute from logits: log-probabilities, entropy, divergences and sparse maps."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ..graph import ordering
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
    log_total,
    not_negative,
    plain_expectation,
    primitive,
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


def _at(row: Row, ids: Row) -> Row:
    """`row[ids]`. The library's formulas are recorded with no types, so they cannot write that."""
    return primitive("gather", row, row.number, ids.number)


@builtin(lists_numbers=True)
def log_probs_of_ids(
    logits: Row,
    ids: Row,
    *,
    temperature: Number = ONE,
    softcap: Number = None,
    ignore_index: Number = -100,
    top_k: Number = None,
    top_p: Number = None,
    min_p: Number = None,
    with_entropy: bool = False,
) -> Row | tuple[Row, Number]:
    kept = filtered(capped(logits, softcap), temperature, top_k, top_p, min_p)
    log_p = _at(ns.log_softmax(tempered(kept, temperature)), ids)
    # An id that is masked, or that a filter drops, sends no gradient.
    is_left_out = _at(np.ones_like(logits), ids) == 0
    if top_k is not None:
        is_left_out |= log_p == -math.inf
    ignored = primitive("is_ignored", ids, ids.number, ignore_index.number)
    log_p = np.where(ignored, 0, np.where(is_left_out, -math.inf, log_p))
    if not with_entropy:
        return log_p
    return log_p, np.where(np.all(ignored), 0, entropy(kept, temperature=temperature))


@functools.cache
def top_k_of(k: int) -> Callable[..., tuple[Row, Row]]:
    """The formula for one `k`. All of them share their kernels."""

    @builtin()
    def top_k(x: Row) -> tuple[Row, Row]:
        values, ids = ordering.best(x, k)
        return values, ids

    return top_k


@functools.cache
def top_log_probs_of(k: int) -> Callable[..., tuple[Row, Row]]:
    @builtin(lists_numbers=True)
    def top_log_probs(logits: Row, *, temperature: Number = ONE) -> tuple[Row, Row]:
        """The logits give the order, since rounding could make their log-probabilities tie."""
        z, (best, ids) = tempered(logits, temperature), ordering.best(logits, k)
        log_p = np.where(best == -math.inf, -math.inf, _at(ns.log_softmax(z), ids))
        log_p = np.where(np.isnan(log_total(z)), math.nan, log_p)
        return log_p, np.where(log_p > -math.inf, ids, -1)

    return top_log_probs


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
