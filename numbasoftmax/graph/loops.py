"""A round that repeats until its row is done. Only the library's own formulas may have one.

The loop's state is a few numbers a row, its *iterates*. Each iteration is one round: sums over the
row, which may depend on the iterates, and then the next ones. Some reduction must come before it.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from .builtin import Number, Row
from .nodes import Node, node
from .tracing import Value


def until_done(row: Row, step: Callable[..., tuple[Any, ...]], *starts: Any) -> list[Number]:
    """Run `again, *iterates = step(*iterates)` until `again` is false.

    A row that is done takes further iterations with its neighbours, so `step` must then leave its
    iterates as they are. They are constants to a gradient.
    """
    trace = row.trace
    iterates: list[Value] = []
    for name, start in zip(inspect.signature(step).parameters, starts, strict=True):
        iterate = node("iterate", trace.take(start).number, data=trace.steps)
        trace.labels[iterate] = name
        iterates.append(trace.record(iterate, False))
    again, *nexts = (trace.take(each).node for each in step(*iterates))
    loop = node("loop", again, *(iterate.node for iterate in iterates), *nexts)
    return [trace.record(node("final", loop, iterate.node), False) for iterate in iterates]


def root(row: Row, excess: Callable[[Number], tuple[Number, Number]], start: float) -> Number:
    """Where a convex function that falls meets 0, by Newton's method from the left.

    `excess` gives the function and its slope. Each step is a little short, so rounding never takes
    it past the root, and the iterate only rises. Where the function is NaN or flat, it gives NaN.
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
