"""Each operation on single elements: its NumPy function, its source and its derivatives.

To add one, such as `np.cbrt`, give it a line in `FUNCTIONS`, and each device a function of that
name. One that can be written in others needs nothing on either device: it has an expansion here if
it needs a derivative of its own, as `np.logaddexp` does, and otherwise a line in `spelling/`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .nodes import Node, as_node, equal, is_moderate, is_unused, node, weighted, where

# Python's levels of precedence, loosest first.
COMPARE, OR, XOR, AND, ADD, MULTIPLY, UNARY, CALL = range(8)


def no_partials(*_: Node) -> tuple[()]:
    return ()


class Primitive(NamedTuple):
    """One line of the table.

    `partials(result, *arguments)` gives the derivative in each argument. One that is a `where` is
    that of a kink, and where it is 0 it stops even a NaN.

    `expansion(*arguments)` writes it in other primitives, or gives None to use its `text`. It must
    keep NumPy's NaN, infinities and signed zeros.
    """

    numpy: Callable[..., Any]
    text: str = ""  # its source, with {} for each argument
    binding: int = CALL
    partials: Callable[..., tuple[Node | float, ...]] = no_partials
    expansion: Callable[..., Node | None] = lambda *_: None
    costly: bool = False  # worth keeping in memory, where the others are computed again


def expanded(op: str, *args: Node, data: Any = None) -> Node:
    """The node for an operation, in primitives that each device has."""
    written = PRIMITIVES[op].expansion(*args) if op in PRIMITIVES else None
    return written or node(op, *args, data=data)


@np.errstate(all="ignore")
def rounded(value: Node, dtype: str) -> Node:
    """To the nearest number of a narrower float type."""
    op = f"as_{dtype}"
    return as_node(PRIMITIVES[op].numpy(value.data)) if value.is_constant else node(op, value)


# Derivatives


def _shares(loses: Node, ties: Node) -> Node:
    return where(loses, 0, where(ties, 0.5, 1))


def _maximum_partials(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return _shares(a < b, equal(a, b)), _shares(a > b, equal(a, b))


def _power_partials(y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """`a ** 0` does not change with `a`, nor `0 ** b` with a `b` that is not negative."""
    base = where(is_unused(a) & (b >= 0), 1, a)
    return weighted(b, node("power", a, b - 1)), weighted(y, node("log", base))


def _clip_partials(y: Node, a: Node, low: Node, high: Node) -> tuple[Node, ...]:
    """At a bound, the gradient goes to the value, as in PyTorch."""
    inside, above = (a >= low) & (a <= high), (a > high) | (high < low)
    return where(inside, 1, 0), where((a < low) & (low < high), 1, 0), where(above, 1, 0)


def _sigmoid(a: Node) -> Node:
    return node("sigmoid", a)


def _arcsin_slope(a: Node) -> Node:
    return 1 / node("sqrt", (1 - a) * (1 + a))  # 1 - a * a would cancel near the ends


def capped_slope(capped: Node, cap: Node) -> Node:
    """The slope of a soft cap, from its result, so a kernel need not keep the input. 0 at -inf."""
    squashed = capped * (1 / cap)
    return node("not_negative", 1 - squashed * squashed)


# Expansions


def _maximum(a: Node, b: Node) -> Node:
    """NumPy's maximum: NaN wins, and so does the second of two zeros. A constant is never NaN."""
    if b.is_constant and not math.isnan(b.data):
        return where(a <= b, b, a)
    return where((a > b) | node("not_equal", a, a), a, b)


def _minimum(a: Node, b: Node) -> Node:
    if b.is_constant and not math.isnan(b.data):
        return where(a >= b, b, a)
    return where((a < b) | node("not_equal", a, a), a, b)


def _clip(a: Node, low: Node, high: Node) -> Node:
    raised = _maximum(low, a) if low.is_constant else _maximum(a, low)
    return _minimum(high, raised) if high.is_constant else _minimum(raised, high)


def _logaddexp(a: Node, b: Node) -> Node:
    below = where(equal(a, b), 0, -node("absolute", a - b))  # equal infinities differ by 0
    return _maximum(a, b) + node("log1p", node("exp_shifted", below))


def _rint(a: Node) -> Node:
    """Halves go to the even side, and a zero keeps the sign of `a`."""
    size = node("absolute", a)
    below = node("floor", size)
    is_odd = node("floor", below * 0.5) < below * 0.5
    rounds_up = (size - below > 0.5) | (equal(size - below, 0.5) & is_odd)
    nearest = where(rounds_up, below + 1, below)
    return where(a > 0, nearest, where(a < 0, -nearest, a))


def _divide(a: Node, b: Node) -> Node | None:
    """The reciprocal of a power of two is exact."""
    return a * (1 / b.data) if is_moderate(b) and math.frexp(b.data)[0] == 0.5 else None


def _power(a: Node, b: Node) -> Node | None:
    """Products and roots, for the exponents that people write most."""
    exponent = b.data if b.is_constant else math.nan
    if abs(exponent) == 0.5:  # unlike `sqrt`, a power drops the sign of -inf and of -0.0
        root = node("sqrt", where(equal(a, -math.inf), math.inf, a + 0))
        return root if exponent > 0 else 1 / root
    if exponent == -1:
        return 1 / a
    if exponent == 0:
        return as_node(1) if a.per_row else node("spread", 1)
    if exponent in range(2, 17):
        half = _power(a, as_node(exponent // 2)) or a
        return half * half * a if exponent % 2 else half * half
    return a if exponent == 1 else None


# NumPy's twins of what it lacks


def _is_within(value: Any, low: Any, high: Any, is_whole: Any) -> Any:
    return (value >= low) & (value <= high)


def _weighted(weight: Any, value: Any) -> Any:
    return np.where(weight == 0, 0.0, weight * value)


def _capped(x: Any, cap: Any) -> Any:
    return np.where(x == -np.inf, x, cap * np.tanh(x / cap))


def _rounding(name: str, digits: int, lowest: int, highest: int) -> Primitive:
    """To the nearest float with so many binary digits, and an exponent within these bounds."""

    def nearest(a: Any) -> Any:
        unit = np.ldexp(np.ones_like(a), np.maximum(np.frexp(a)[1] - 1, lowest) - (digits - 1))
        found = np.rint(a / unit) * unit
        return np.where(np.abs(found) / 2 >= 2.0**highest, np.copysign(np.inf, a), found)

    return Primitive(nearest, f"as_{name}({{}})", CALL, lambda y, a: (1,))


def erf(a: Any) -> Any:
    return np.vectorize(math.erf, [np.result_type(a, np.float32)])(a)


def _costly(numpy: np.ufunc, partials: Callable[..., Any]) -> Primitive:
    """A function that each device has under NumPy's name."""
    text = f"{numpy.__name__}({', '.join(['{}'] * numpy.nin)})"
    return Primitive(numpy, text, CALL, partials, costly=True)


_MARK = Primitive(np.positive, partials=lambda y, a: (1,), expansion=lambda a: a)


# What a formula may call, by NumPy's names.
FUNCTIONS = {
    "add": Primitive(np.add, "{} + {}", ADD, lambda y, a, b: (1, 1)),
    "subtract": Primitive(np.subtract, "{} - {}", ADD, lambda y, a, b: (1, -1)),
    "multiply": Primitive(np.multiply, "{} * {}", MULTIPLY, lambda y, a, b: (b, a)),
    "divide": Primitive(np.divide, "{} / {}", MULTIPLY, lambda y, a, b: (1 / b, -(y / b)), _divide),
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
    "log2": _costly(np.log2, lambda y, a: (1 / (a * math.log(2)),)),
    "log10": _costly(np.log10, lambda y, a: (1 / (a * math.log(10)),)),
    "sin": _costly(np.sin, lambda y, a: (node("cos", a),)),
    "cos": _costly(np.cos, lambda y, a: (-node("sin", a),)),
    "arcsin": _costly(np.arcsin, lambda y, a: (_arcsin_slope(a),)),
    "arccos": _costly(np.arccos, lambda y, a: (-_arcsin_slope(a),)),
    "arctan": _costly(np.arctan, lambda y, a: (1 / (1 + a * a),)),
    "erf": Primitive(
        erf,
        "erf({})",
        partials=lambda y, a: (2 / math.sqrt(math.pi) * node("exp", -(a * a)),),
        costly=True,
    ),
    "floor": Primitive(np.floor, "floor({})"),
    "rint": Primitive(np.rint, expansion=_rint),
    "power": _costly(np.power, _power_partials)._replace(expansion=_power),
    "logaddexp": Primitive(
        np.logaddexp,
        partials=lambda y, a, b: (_sigmoid(a - b), _sigmoid(b - a)),
        expansion=_logaddexp,
    ),
    "maximum": Primitive(np.maximum, partials=_maximum_partials, expansion=_maximum),
    "minimum": Primitive(
        np.minimum, partials=lambda y, a, b: _maximum_partials(y, b, a), expansion=_minimum
    ),
    "clip": Primitive(np.clip, partials=_clip_partials, expansion=_clip),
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
    "sigmoid": Primitive(
        lambda a: 1 / (1 + np.exp(-a)),
        partials=lambda y, a: (y * _sigmoid(-a),),
        expansion=lambda a: 1 / (1 + node("exp", -a)),
    ),
    "spread": Primitive(np.positive, "({})", CALL, lambda y, a: (1,)),  # a number, as a row
    "temperature": Primitive(np.positive, partials=lambda y, a: (1,)),  # `Graph.temperature`
    "detach": Primitive(np.positive, expansion=lambda a: a),  # a constant to a gradient
    "cast": _MARK,  # around a result, to name its type
    "as_float16": _rounding("float16", 11, -14, 15),
    "as_bfloat16": _rounding("bfloat16", 8, -126, 127),
    "as_float32": _rounding("float32", 24, -126, 127),
    "ranked": _MARK,  # around a value that is compared outside its kernel, as a selection's key is
    "stationary": _MARK,  # `builtin` explains these two
    "guarded": _MARK,
    "not_negative": Primitive(
        lambda a: np.maximum(a, 0),
        partials=lambda y, a: (1,),
        expansion=lambda a: where(a <= 0, 0, a),
    ),
    "capped": Primitive(
        _capped, "capped({}, {})", CALL, lambda y, a, cap: (capped_slope(y, cap),), costly=True
    ),
    "final": Primitive(np.positive, "{}"),  # an iterate, once its loop has ended
    "is_within": Primitive(_is_within, expansion=_is_within),
    "is_ignored": Primitive(np.equal, "{} == {}", COMPARE),
    "quick_log": Primitive(np.log, "quick_log({})", CALL, lambda y, a: (1 / a,), costly=True),
    "fall": Primitive(np.subtract, "{} - {}", ADD),  # from a thread's own maximum to the row's
    "exp_shifted": Primitive(np.exp, "exp_shifted({})", CALL, lambda y, a: (y,), costly=True),
    "floored": Primitive(lambda a: max(a, -(2.0**127)), "floored({})"),  # -inf becomes finite
    "log_of_total": Primitive(lambda total, rest: np.log(total), "log_total({}, {})"),
    "reciprocal": Primitive(np.reciprocal, "reciprocal({})", CALL, lambda y, a: (-(y * y),)),
}
