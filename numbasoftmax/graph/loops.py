"""A round that repeats until its row is done. Only the library's own formulas may have one.

The loop's state is a few numbers a row, its *guesses*. Each turn is one round: sums over the row,
which may depend on the guesses, and then the next guesses. Some reduction must come before it.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from .builtin import Number, Row
from .nodes import Node, node
from .tracing import Value


def until_done(row: Row, step: Callable[..., tuple[Any, ...]], *starts: Any) -> list[Number]:
    """Run `again, *guesses = step(*guesses)` until `again` is false.

    A row that is done takes further turns while its neighbours do, so `step` must then leave its
    guesses as they are. They are constants to a gradient.
    """
    trace = row.trace
    guesses: list[Value] = []
    for name, start in zip(inspect.signature(step).parameters, starts, strict=True):
        guess = node("guess", trace.take(start).number, data=trace.steps)
        trace.labels[guess] = name
        guesses.append(trace.record(guess, False))
    again, *nexts = (trace.take(each).node for each in step(*guesses))
    loop = node("loop", again, *(guess.node for guess in guesses), *nexts)
    return [trace.record(node("final", loop, guess.node), False) for guess in guesses]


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
        again = (left > 2 * epsilon) & (higher > threshold)
        return again, np.where(again, higher, threshold)

    [threshold] = until_done(row, step, start)
    return row.trace.record(node("root", threshold.node, *found), False)
