"""The formulas that the benchmark times beside those of `examples.py`: some named, some random."""

from collections.abc import Callable
from random import Random
from typing import Any

import numpy as np

import numbasoftmax as ns

from ..examples import Number, Row


@ns.rowwise
def route(x: Row) -> tuple[Row, Row]:
    weights, experts = x.softmax(-1).topk(8)
    return weights / weights.sum(), experts


@ns.rowwise
def label_rank(x: Row, *, label: Number) -> tuple[Number, Number, Number]:
    return ns.log_softmax(x)[label], np.argmax(x), np.sum(x > x[label])


@ns.rowwise
def cumulative_softmax(x: Row) -> Row:
    return np.cumsum(ns.softmax(x))


@ns.rowwise
def running_logsumexp(x: Row) -> Row:
    return np.logaddexp.accumulate(x)


@ns.rowwise
def overlap(p: Row, q: Row) -> Number:
    return np.sum(np.minimum(ns.softmax(p), ns.softmax(q)))


@ns.rowwise
def standardise(x: Row) -> Row:
    return (x - np.mean(x)) / np.sqrt(np.var(x) + 1e-5)


@ns.rowwise
def normalise(x: Row) -> Row:
    return x / np.linalg.norm(x)


@ns.rowwise
def total(x: Row) -> Number:
    return np.sum(x)


@ns.rowwise
def largest(x: Row) -> Number:
    return np.max(x)


@ns.rowwise
def squared_error(x: Row, target: Row) -> Number:
    return np.mean((x - target) ** 2)


_STEPS: tuple[Callable[..., Any], ...] = (
    lambda x, y: x + y / 2,
    lambda x, y: np.tanh(x) * y,
    lambda x, y: np.where(y > 0, x, x / 4),
    lambda x, y: np.sqrt(x * x + 1),
    lambda x, y: x - np.mean(x),
    lambda x, y: x / np.sqrt(np.mean(y * y) + 1),
    lambda x, y: x - ns.logsumexp(y),
)
_ENDINGS: tuple[Callable[..., Any], ...] = (
    lambda x, y: ns.softmax(x) * y,
    lambda x, y: ns.log_softmax(x + y),
    lambda x, y: ns.expectation(y, x),
    lambda x, y: np.mean(np.square(x - y)),
)


def __getattr__(name: str) -> Any:
    """`random_7` is the formula of seed 7. Worker processes import it by that name."""
    if not name.startswith("random_"):
        raise AttributeError(name)
    random = Random(name)
    steps = (*random.sample(_STEPS, random.randint(1, 3)), random.choice(_ENDINGS))

    def function(x: Any, y: Any) -> Any:
        for step in steps:
            x = step(x, y)
        return x

    function.__name__ = function.__qualname__ = name
    return globals().setdefault(name, ns.rowwise(function))
