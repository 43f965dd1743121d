"""Variants that run a test's own function, formulas that order a row, and brief timing."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import numbasoftmax as ns
from numbasoftmax.lab import timing
from numbasoftmax.lab.bench import formulas
from numbasoftmax.lab.implementations import Ours
from numbasoftmax.lab.peers import Peer


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AsOurs(Ours):
    function: object

    def bind(self, inputs):
        return partial(self.function, inputs)


def entry(name, function, strict=False, **options):
    """`function(inputs)` as a peer's softmax; or with `strict`, as the library's."""
    if strict:
        return AsOurs(name, function=function)
    return Peer(
        name, prepare=lambda inputs: partial(function, inputs), runs=("softmax",), **options
    )


@pytest.fixture
def short_timing(monkeypatch):
    monkeypatch.setattr(timing, "WALL_BUDGET", 1e-3)
    monkeypatch.setattr(timing, "_let_threads_sleep", lambda: None)


@ns.rowwise
def distilled(x, ids, weights):
    return -np.sum(ns.softmax(weights) * ns.log_softmax(x)[ids])


@ns.rowwise
def biased_router(x, bias, *, k=3):
    ids = np.argsort(-(x + bias))[:k]
    return ids, np.cumsum(ns.softmax(x)[ids])


@ns.rowwise
def list_mle(x):
    return np.sum(np.logaddexp.accumulate(x[::-1])[::-1] - x), np.maximum.accumulate(x)


@ns.rowwise
def survival(x, kept):
    return np.cumprod(np.where(kept & (x > -3), x.sigmoid(), 1))


@ns.rowwise
def nucleus(x, *, label):
    log_p = ns.log_softmax(x)[np.maximum(label, 0)]
    return ns.softmax(x, top_k=9, top_p=0.8), ns.top_log_probs(x, 2)[0] * log_p


@ns.rowwise
def drawn(x, *, step):
    token = ns.sample(x, seed=3, offset=step)
    return x[token], token


ORDERING = [formulas.route, formulas.label_rank, distilled, biased_router, list_mle, survival]
