"""What the library's own formulas may use, beyond what users' may."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .nodes import node
from .primitives import capped_slope as _capped_slope
from .tracing import Value, tempered

# In a formula each is a `Value`, on which NumPy's functions work.
Row: TypeAlias = Any
Number: TypeAlias = Any

Function = TypeVar("Function", bound=Callable[..., Any])


def builtin(**traits: Any) -> Callable[[Function], Function]:
    """Mark one of the library's own formulas, whose arguments keep their names in a kernel.

    It may return a dict of its results by name. An argument that defaults to False is a switch, and
    a row called `bias` is that option of the call. The traits are fields of `Graph`.
    """

    def mark(function: Any) -> Any:
        function.formula_traits = traits
        return function

    return mark


def primitive(
    op: str, like: Value, *args: Any, is_row: bool | None = None, data: Any = None
) -> Any:
    """A node that NumPy has no name for. Arguments may be nodes."""
    nodes = (arg.node if isinstance(arg, Value) else arg for arg in args)
    result = node(op, *nodes, data=data)
    return like.trace.record(result, not result.per_row if is_row is None else is_row)


def logits(x: Row, temperature: Number, bias: Row = None) -> Row:
    """`x / temperature + bias`. At temperature 0, a softmax shares the mass among the maxima."""
    divisor = node("temperature", temperature.node)
    if bias is None:
        return primitive("tempered", x, x, divisor)
    return primitive("logits", x, x, bias, divisor)


def chain_rule(gradient: Row, temperature: Number) -> Row:
    """From the gradient of the logits to that of `x`. It is 0 at temperature 0."""
    return primitive("chain_rule", gradient, gradient, node("temperature", temperature.node))


def peak(x: Row) -> Number:
    """The maximum that a softmax of `x` subtracts. It is never below the lowest finite float."""
    return primitive("row_max", x, x)


def log_total(x: Row) -> Number:
    """`log(sum(exp(x - peak(x))))`, accurate near 0."""
    return primitive("log_total", x, x)


def plain_expectation(values: Row, logits: Row) -> Number:
    """`sum(softmax(logits) * values)`, with no care for a weight of 0 or a row of nothing."""
    return primitive("expectation", values, values, logits, data="plain")


def exp_shifted(gap: Row) -> Row:
    """`exp` of what is not above 0, which saves a test for overflow."""
    return primitive("exp_shifted", gap, gap)


def weighted(weight: Row, value: Row) -> Row:
    """`weight * value`, but 0 where the weight is 0, whatever the value."""
    return primitive("weighted", weight, weight, value)


def zero_rows(condition: Number, values: Row) -> Row:
    """`np.where(condition, 0, values)` for a condition that is rare, and so worth a branch."""
    return primitive("zero_rows", values, condition, values)


def guarded(result: Number) -> Number:
    """If all results are marked so, a row whose `dy` is 0 has gradient 0, whatever it holds."""
    return primitive("guarded", result, result)


def stationary(values: Row) -> Row:
    """Marks values whose changes cancel in the result. Only a second derivative looks inside."""
    return primitive("stationary", values, values)


def not_negative(value: Number) -> Number:
    """`max(value, 0)` with a slope of 1, for a value that only rounding can take below 0."""
    return primitive("not_negative", value, value)


def capped(x: Row, cap: Number) -> Row:
    """`cap * tanh(x / cap)`, but -inf stays. With no cap, `x`."""
    return x if cap is None else primitive("capped", x, x, cap)


def capped_slope(capped: Row, cap: Number) -> Row:
    return capped.trace.record(_capped_slope(capped.node, cap.node), capped.is_row)


def gaps(x: Row, temperature: Number) -> Row:
    """`(x - max(x)) / temperature`, for a function that no shift of `x` changes."""
    return tempered(x - primitive("detach", x, peak(x)), temperature)


def quick_log(values: Row) -> Row:
    """`log` of a normal number. Near 1, only its absolute error is small."""
    return primitive("quick_log", values, values)


def reciprocal(values: Row) -> Row:
    """`1 / values`, where both are normal numbers."""
    return primitive("reciprocal", values, values)


def element_or(values: Row, index: Number, masked: float) -> Number:
    """`values[index]`, or `masked` if that element is."""
    ones = node("spread", 1, data=values.width)
    found, present = (primitive("pick", values, each, index.index) for each in (values, ones))
    return np.where(present == 0, masked, found)


def everywhere(like: Row) -> Row:
    """A row of True."""
    return primitive("constant", like, is_row=True, data=True)


def argmax(values: Row) -> Number:
    """The first column that holds `peak(values)`, or `WIDEST` or more if none does."""
    return primitive("argmax", values, values)


def cut(x: Row, temperature: Number, top_k: Number, top_p: Number) -> Number:
    """A number that those elements are above which top-k, and then top-p, keep.

    `top_k` is whole and at least 1, or inf for none. `top_p` is not negative, and 1 for none. Each
    device selects in its own way, in a round that does nothing else.
    """
    z = tempered(x, temperature).node
    if z is not x.node and z.op == "tempered":
        scale = primitive("tempered", x, 1, z.args[1])
    else:
        scale = 1 / x.trace.take(temperature)
    finite = np.where(scale < 1e38, np.maximum(scale, 2e-38), 1e38)
    return primitive("cut", x, x, finite, top_k, top_p)


def columns(like: Row) -> Row:
    """Each element's place in its row."""
    return primitive("column", like, data=like.width)


def is_column(index: Number) -> Row:
    return primitive("is_column", index, index.index, data=index.width)


def is_inside(index: Number) -> Number:
    return primitive("is_inside", index, index.index, data=index.width)


def is_within(value: Number, low: float, high: float, whole: bool = False) -> Number:
    """A value on the host is refused if it is not, or if it should be `whole` and is a float."""
    return primitive("is_within", value, value, low, high, whole)


def is_ignored(label: Number, ignored: Number) -> Number:
    """Whether the two are equal, as integers."""
    return primitive("is_ignored", label, label.index, ignored.index)


def is_counted(labels: Row, ignored: Number) -> Row:
    """Whether each of a row of integers differs from one."""
    return primitive("is_counted", labels, ignored.index, data=labels.node.data)


def lookup(labels: Row, classes: Number) -> Row:
    """The entry of the job's `table` for each of a row of integers, or NaN if there is none."""
    return primitive("lookup", labels, classes.index, data=labels.node.data)


def is_kept(like: Row) -> Row:
    """Whether dropout keeps each element."""
    return primitive("is_kept", like)


def perturbed(logits: Row) -> Row:
    """The logits plus Gumbel noise from the job's seed. A row at temperature 0 gets none."""
    return primitive("perturbed", logits, logits, data=logits.trace.draw)


def keep_scale(like: Row) -> Number:
    """What dropout multiplies those by."""
    return primitive("keep_scale", like)


def root(row: Row, excess: Callable[[Number], tuple[Number, Number]], start: float) -> Number:
    """Where a convex function that falls meets 0, by Newton's method from the left.

    `excess` gives the function and its slope. Each step is a little short, so rounding never takes
    it past the root, and the iterate only rises. Where the function is NaN or flat, it gives NaN.

    Each step is one round, which repeats until the row is done. Some reduction must come before
    it. A row that is done takes further steps with its neighbours, and those leave it as it is.
    """
    trace = row.trace
    iterate = node("iterate", start, data=trace.steps)
    trace.labels[iterate] = "threshold"
    threshold: Number = trace.record(iterate, False)
    (left, slope), epsilon = excess(threshold), trace.record(node("epsilon"), False)
    higher = threshold - left / slope * (1 - 16 * epsilon)
    again = (left > 2 * epsilon) & (higher > threshold)
    following: Number = np.where(again, higher, threshold)
    loop = node("loop", again.node, iterate, following.node)
    return trace.record(node("root", node("final", loop, iterate), left.node, slope.node), False)
