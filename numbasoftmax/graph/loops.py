"""A round that repeats until its row is done. Only the library's own formulas may have one.

The loop's state is a few numbers a row, its *guesses*. Each turn is one round: sums over the row,
which may depend on the guesses, and then the next guesses. Some reduction must come before it.
"""

from collections.abc import Callable
from typing import Any

from .builtin import Number, Row
from .nodes import Node, node
from .tracing import Value


def until_done(row: Row, step: Callable[..., tuple[Any, ...]], *starts: Any) -> list[Number]:
    """Run `again, *guesses = step(*guesses)`, and give the guesses for which `again` is false.

    They are constants to a gradient.
    """
    trace = row.trace
    guesses: list[Value] = []
    for start in starts:
        guesses.append(
            trace.record(node("guess", trace.take(start).number, data=trace.steps), False)
        )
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
        return (left > 2 * epsilon) & (higher > threshold), higher

    [threshold] = until_done(row, step, start)
    return row.trace.record(node("root", threshold.node, *found), False)
