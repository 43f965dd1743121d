"""Softmax, log-softmax and logsumexp.

Their gradients are written out, because one that starts from the result saves keeping `x`.
"""

import math

import numpy as np

from ..graph import softmaxes as ns
from ..graph.builtin import (
    Number,
    Row,
    builtin,
    chain_rule,
    exp_shifted,
    guarded,
    logits,
    zero_rows,
)
from .sampling import filtered


def _logits(x: Row, bias: Row, temperature: Number, *filters: Number) -> Row:
    if bias is None:
        return logits(filtered(x, temperature, *filters), temperature)
    return filtered(logits(x, temperature, bias), 1, *filters)


@builtin()
def softmax(
    x: Row,
    bias: Row = None,
    *,
    temperature: Number,
    top_k: Number = None,
    top_p: Number = None,
    min_p: Number = None,
) -> Row:
    return ns.softmax(_logits(x, bias, temperature, top_k, top_p, min_p))


@builtin(masked=-math.inf)
def log_softmax(
    x: Row,
    bias: Row = None,
    *,
    temperature: Number,
    top_k: Number = None,
    top_p: Number = None,
    min_p: Number = None,
) -> Row:
    return ns.log_softmax(_logits(x, bias, temperature, top_k, top_p, min_p))


@builtin()
def logsumexp(x: Row) -> Number:
    return ns.logsumexp(x)


def _gradients(dz: Row, temperature: Number, with_bias: bool) -> Row:
    """Of `x`, and of a bias if it is wanted, from that of `z = x / temperature + bias`."""
    dx = chain_rule(dz, temperature)
    return (dx, dz) if with_bias else dx


@builtin()
def softmax_backward(y: Row, dy: Row, *, temperature: Number, with_bias: bool = False) -> Row:
    dot = np.sum(y * dy)
    return _gradients(y * (dy - dot), temperature, with_bias)


@builtin()
def log_softmax_backward(y: Row, dy: Row, *, temperature: Number, with_bias: bool = False) -> Row:
    return _gradients(dy - exp_shifted(y) * np.sum(dy), temperature, with_bias)


@builtin()
def logsumexp_backward(x: Row, *, weight: Number) -> Row:
    return zero_rows(weight == 0, ns.softmax(x) * weight)


@builtin()
def expectation(values: Row, logits: Row) -> Number:
    return guarded(ns.expectation(values, logits))


@builtin()
def masked_expectation(values: Row, logits: Row, keep: Row) -> Number:
    """For a mask inside a formula."""
    return ns.expectation(values, logits, mask=keep)
