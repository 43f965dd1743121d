"""Each operation on single elements: its NumPy function, its source and its derivatives.

To add one, such as `np.sin`, give it a line here, and give each device a function of that name:
`docs/contributing.md` has the steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .nodes import Node, equal, is_unused, node, weighted, where

# Python's levels of precedence, loosest first.
COMPARE, OR, XOR, AND, ADD, MULTIPLY, UNARY, CALL = range(8)
NEAR, FAR = 2.0**-12, 64.0  # the distances at which `between` halves by value, and not by bits


class Primitive(NamedTuple):
    """`partials(result, *arguments)` gives the derivative in each argument, or None for 0.

    A derivative that is a `where` is that of a kink, and where it is 0 it stops even a NaN.
    With no `text`, lowering spells it in other primitives.
    """

    numpy: Callable[..., Any]
    text: str = ""
    binding: int = CALL
    partials: Callable[..., tuple[Any, ...]] = lambda *_: ()
    costly: bool = False  # worth keeping in memory, where the others are computed again


def _shares(loses: Node, ties: Node) -> Node:
    return where(loses, 0, where(ties, 0.5, 1))


def _maximum(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return _shares(a < b, equal(a, b)), _shares(a > b, equal(a, b))


def _power(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """`a ** 0` does not change with `a`, nor `0 ** b` with a `b` that is not negative."""
    base = where(is_unused(a) & (b >= 0), 1, a)
    return weighted(b, node("power", a, b - 1)), weighted(y, node("log", base))


def _clip(y: Node, a: Node, low: Node, high: Node) -> tuple[Node, ...]:
    """At a bound, the gradient goes to the value, as in PyTorch."""
    inside, above = (a >= low) & (a <= high), (a > high) | (high < low)
    return where(inside, 1, 0), where((a < low) & (low < high), 1, 0), where(above, 1, 0)


def _sigmoid(a: Node) -> Node:
    return node("sigmoid", a)


def _weighted(weight: Any, value: Any) -> Any:
    return np.where(weight == 0, 0.0, weight * value)


def _capped(x: Any, cap: Any) -> Any:
    return np.where(x == -np.inf, x, cap * np.tanh(x / cap))


def halfway(a: Any, b: Any) -> Any:
    """The float that has as many floats between it and `a` as between it and `b`."""
    a, b = np.broadcast_arrays(a, b)
    whole = f"int{8 * a.itemsize}"
    u, v = (np.where(np.signbit(x), -1, 1).astype(whole) * np.abs(x).view(whole) for x in (a, b))
    rank = np.asarray((u >> 1) + (v >> 1) + (u & v & 1))
    return np.copysign(np.asarray(np.abs(rank)).view(a.dtype), rank.astype(a.dtype))


def _between(a: Any, b: Any) -> Any:
    return np.where((b - a > NEAR) & (b - a < FAR), (a + b) / 2, halfway(a, b))


def capped_slope(capped: Node, cap: Node) -> Node:
    """From the result, so that a kernel need not keep the input too. It is 0 at -inf."""
    squashed = capped * (1 / cap)
    return node("not_negative", 1 - squashed * squashed)


def _costly(numpy: np.ufunc, partials: Callable[..., tuple[Any, ...]]) -> Primitive:
    text = f"{numpy.__name__}({', '.join(['{}'] * numpy.nin)})"
    return Primitive(numpy, text, CALL, partials, costly=True)


# What a formula may call, by NumPy's names.
FUNCTIONS = {
    "add": Primitive(np.add, "{} + {}", ADD, lambda y, a, b: (1, 1)),
    "subtract": Primitive(np.subtract, "{} - {}", ADD, lambda y, a, b: (1, -1)),
    "multiply": Primitive(np.multiply, "{} * {}", MULTIPLY, lambda y, a, b: (b, a)),
    "divide": Primitive(np.divide, "{} / {}", MULTIPLY, lambda y, a, b: (1 / b, -(y / b))),
    "negative": Primitive(np.negative, "-{}", UNARY, lambda y, a: (-1,)),
    "absolute": Primitive(
        np.absolute, "absolute({})", CALL, lambda y, a: (where(a > 0, 1, where(a < 0, -1, 0)),)
    ),
    "sqrt": _costly(np.sqrt, lambda y, a: (0.5 / y,)),
    "exp": _costly(np.exp, lambda y, a: (y,)),
    "expm1": _costly(np.expm1, lambda y, a: (node("exp", a),)),
    "log": _costly(np.log, lambda y, a: (1 / a,)),
    "log1p": _costly(np.log1p, lambda y, a: (1 / (1 + a),)),
    "tanh": _costly(np.tanh, lambda y, a: (1 - y * y,)),
    "power": _costly(np.power, _power),
    "logaddexp": Primitive(
        np.logaddexp, partials=lambda y, a, b: (_sigmoid(a - b), _sigmoid(b - a))
    ),
    "maximum": Primitive(np.maximum, partials=_maximum),
    "minimum": Primitive(np.minimum, partials=lambda y, a, b: _maximum(y, b, a)),
    "clip": Primitive(np.clip, partials=_clip),
    "less": Primitive(np.less, "{} < {}", COMPARE),
    "less_equal": Primitive(np.less_equal, "{} <= {}", COMPARE),
    "greater": Primitive(np.greater, "{} > {}", COMPARE),
    "greater_equal": Primitive(np.greater_equal, "{} >= {}", COMPARE),
    "equal": Primitive(np.equal, "{} == {}", COMPARE),
    "not_equal": Primitive(np.not_equal, "{} != {}", COMPARE),
    "logical_and": Primitive(np.logical_and, "{} & {}", AND),
    "logical_or": Primitive(np.logical_or, "{} | {}", OR),
    "logical_xor": Primitive(np.logical_xor, "{} ^ {}", XOR),
    "logical_not": Primitive(np.logical_not, "~{}", UNARY),
    "where": Primitive(np.where, "where({}, {}, {})"),  # `gradients` routes its gradient
}
# The others come only from the softmax family, from gradients and from the library's own formulas.
PRIMITIVES = FUNCTIONS | {
    "weighted": Primitive(_weighted, "weighted({}, {})", CALL, lambda y, a, b: (b, a)),
    "sigmoid": Primitive(lambda a: 1 / (1 + np.exp(-a)), partials=lambda y, a: (y * _sigmoid(-a),)),
    "spread": Primitive(np.positive, "({})", CALL, lambda y, a: (1,)),  # a number, as a row
    "temperature": Primitive(np.positive, partials=lambda y, a: (1,)),  # `Graph.temperature`
    "detach": Primitive(np.positive),
    "stationary": Primitive(np.positive, partials=lambda y, a: (1,)),  # see `builtin`
    "guarded": Primitive(np.positive, partials=lambda y, a: (1,)),
    "not_negative": Primitive(lambda a: np.maximum(a, 0), partials=lambda y, a: (1,)),
    "capped": Primitive(
        _capped, "capped({}, {})", CALL, lambda y, a, cap: (capped_slope(y, cap),), costly=True
    ),
    "final": Primitive(np.positive, "{}"),  # a guess, once its loop has ended
    "between": Primitive(_between, "between({}, {})"),
    "as_stored": Primitive(np.positive),  # rounded towards 0, to the type of the input it names
    "is_within": Primitive(lambda a, low, high, _: (a >= low) & (a <= high)),
    "is_ignored": Primitive(np.equal, "{} == {}", COMPARE),
    "quick_log": Primitive(np.log, "quick_log({})", CALL, lambda y, a: (1 / a,), costly=True),
    "fall": Primitive(np.subtract, "{} - {}", ADD),  # from a thread's own peak to the row's
    "exp_gap": Primitive(np.exp, "exp_gap({})", CALL, lambda y, a: (y,), costly=True),
    "floored": Primitive(lambda a: max(a, -(2.0**127)), "floored({})"),  # -inf becomes finite
    "log_of_total": Primitive(lambda total, rest: np.log(total), "log_total({}, {})"),
    "reciprocal": Primitive(np.reciprocal, "reciprocal({})", CALL, lambda y, a: (-(y * y),)),
}
