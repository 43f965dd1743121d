"""The formulas of `docs/formulas.md`, as a user would write them. The benchmark times these."""

from typing import Any

import numpy as np

import numbasoftmax as ns

Row = Any
Number = Any


@ns.rowwise
def entropy(x: Row) -> Number:
    return -ns.expectation(ns.log_softmax(x), x)


@ns.rowwise
def kl_divergence(p: Row, q: Row) -> Number:
    return ns.expectation(ns.log_softmax(p) - ns.log_softmax(q), p)


@ns.rowwise
def plain_softmax(x: Row) -> Row:
    exps = np.exp(x - np.max(x))
    return exps / np.sum(exps)


@ns.rowwise
def rms_norm(x: Row, gain: Row, *, eps: Number = 1e-6) -> Row:
    return gain * x / np.sqrt(np.mean(x * x) + eps)


@ns.rowwise
def layer_norm(x: Row, gain: Row, shift: Row, *, eps: Number = 1e-5) -> Row:
    centred = x - np.mean(x)
    return centred / np.sqrt(np.mean(centred**2) + eps) * gain + shift


@ns.rowwise
def focal_loss(x: Row, *, label: Number, gamma: Number = 2.0) -> Number:
    log_p = ns.log_softmax(x)[label]
    # The weight is (1 - p) ** gamma. The clip keeps its gradient finite where p is 1 or 0.
    log_miss = np.log(-np.expm1(np.clip(log_p, -100, -1e-37)))
    return -np.exp(gamma * log_miss) * log_p


@ns.rowwise
def gumbel_softmax(x: Row, noise: Row, *, temperature: Number = 1.0) -> Row:
    return ns.softmax(x + noise, temperature=temperature)


@ns.rowwise
def sink_softmax(x: Row, *, sink: Number) -> Row:
    total = ns.logsumexp(x)
    share = 1 / (1 + np.exp(sink - total))
    return np.where(total == -np.inf, 0, ns.softmax(x) * share)  # all -inf: the sink takes it all
