"""A round that repeats until its row is done. Only the library's own formulas may have one.

The loop's state is a few numbers a row, its *guesses*. Each turn is one round: sums over the row,
which may depend on the guesses, and then the next guesses. Some reduction must come before it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .builtin import Number, Row, primitive
from .nodes import Node, node
from .tracing import Value

REACH = 16.0  # below the peak, where a search looks first
NEAR, FAR = 2.0**-12, 64.0  # between these widths, a search halves by value and not by bits


def until_done(row: Row, step: Callable[..., tuple[Any, ...]], *starts: Any) -> list[Number]:
    """Run `again, *guesses = step(*guesses)` until `again` is false.

    It gives the guesses that the last turn took, and then those that it made. They are constants
    to a gradient.
    """
    trace = row.trace
    guesses: list[Value] = []
    for start in starts:
        guesses.append(
            trace.record(node("guess", trace.take(start).number, data=trace.steps), False)
        )
    again, *nexts = (trace.take(each).node for each in step(*guesses))
    loop = node("loop", again, *(guess.node for guess in guesses), *nexts)
    return [trace.record(node("final", loop, each), False) for each in loop.args[1:]]


def root(row: Row, excess: Callable[[Number], tuple[Number, Number]], start: float) -> Number:
    """Where a convex function that falls meets 0, by Newton's method from the left.

    `excess` gives the function and its slope. Each step is a little short, so rounding never takes
    it past the root, and the guess only rises. The result is NaN where the function is NaN or flat.
    """
    found: list[Node] = []

    def step(threshold: Number) -> tuple[Number, Number]:
        (left, slope), epsilon = excess(threshold), row.trace.record(node("epsilon"), False)
        found.extend((left.node, slope.node))
        higher = threshold - left / slope * (1 - 16 * epsilon)
        return (left > 2 * epsilon) & (higher > threshold), higher

    threshold, _ = until_done(row, step, start)
    return row.trace.record(node("root", threshold.node, *found), False)


def crossing(x: Row, weights: Row, enough: Number, low: Number, top: Number) -> Number:
    """A cut from `low` up, such that `x > cut` if those larger than `x` weigh less than `enough`.

    Each turn weighs what lies above three probes, and keeps a quarter of the bracket. It ends when
    the type of `x` has no number inside. Halving by bits bounds the turns, whatever the row holds.
    """
    stored = x.node.data if x.node.op == "input" else None

    def between(a: Number, b: Number) -> Number:
        middle = np.where(
            (b - a > NEAR) & (b - a < FAR), (a + b) / 2, primitive("halfway", a, a, b)
        )
        return primitive("as_stored", a, middle, data=stored) if stored else middle

    def quarters(a: Number, b: Number) -> tuple[Number, Number, Number]:
        middle = between(a, b)
        return between(a, middle), middle, between(middle, b)

    def step(low: Number, high: Number, *probes: Number) -> tuple[Number, ...]:
        for probe in probes:
            above = np.sum(np.where(x > probe, weights, 0))
            low = np.where((above >= enough) & (probe > low), probe, low)
            high = np.where(~(above > enough) & (probe < high), probe, high)
        probes = quarters(low, high)
        return (low < probes[1]) & (probes[1] < high), low, high, *probes

    high = np.where(enough < math.inf, top, -math.inf)
    return until_done(x, step, low, high, *quarters(np.maximum(top - REACH, low), top))[5]
