"""Functions of single elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..mistakes import OUTSIDE, refuse
from ..nodes import Node, as_node, equal, node, where
from ..primitives import FUNCTIONS
from ..tracing import WHOLE, Value
from .results import cast, on_elements, truncated
from .table import Operand, spelt

# The graph's own functions of elements

_TORCH_NAMES = {
    "subtract": "sub subtract", "multiply": "mul multiply", "divide": "true_divide",
    "negative": "neg negative", "absolute": "abs absolute", "power": "pow", "rint": "",
    "less": "lt less", "less_equal": "le less_equal", "greater": "gt greater",
    "greater_equal": "ge greater_equal", "equal": "eq", "not_equal": "ne not_equal",
    "arcsin": "asin arcsin", "arccos": "acos arccos", "arctan": "atan arctan",
}  # fmt: skip
_ON_CONDITIONS = dict.fromkeys(("add", "maximum"), "logical_or")
_ON_CONDITIONS |= dict.fromkeys(("multiply", "minimum"), "logical_and")
_KEEP_INTEGERS = "add subtract multiply negative absolute maximum minimum floor rint"


def _primitive(op: str) -> Callable[..., Value]:
    def build(*args: Value) -> Node:
        name = op
        if all(arg.is_boolean for arg in args):
            if op == "absolute":
                return args[0].node
            name = _ON_CONDITIONS.get(op, op)
        return node(
            name, *(arg.truth if name.startswith("logical") else arg.number for arg in args)
        )

    keeps_integers = op in _KEEP_INTEGERS.split()
    if getattr(FUNCTIONS[op].numpy, "nin", 1) == 1:
        return lambda x: on_elements(build, x, keeps_integers=keeps_integers)
    return lambda x, other: on_elements(build, x, other, keeps_integers=keeps_integers)


for _op in FUNCTIONS.keys() - {"where", "clip", "power"}:
    spelt(np=_op, torch=_TORCH_NAMES.get(_op, _op))(_primitive(_op))
spelt(np="fabs")(_primitive("absolute"))


def _bitwise(op: str) -> Callable[..., Value]:
    return lambda *given: on_elements(lambda *args: node(op, *(a.condition for a in args)), *given)


for _op in ("and", "or", "xor"):
    spelt(f"bitwise_{_op}", torch=_op)(_bitwise(f"logical_{_op}"))
spelt(np="invert", torch="bitwise_not")(_bitwise("logical_not"))


@spelt("pow", np="power")
def _power(x: Value, exponent: Operand) -> Value:
    def build(base: Value, power: Value) -> Node:
        if base.axes and power.node is as_node(0.5):
            return node("sqrt", base.number)  # as NumPy does for an array. It differs at -inf
        return node("power", base.number, power.number)

    return on_elements(build, x, exponent, keeps_integers=type(exponent) is int and exponent >= 0)


@spelt("where")
def either(condition: Operand, input: Operand, other: Operand) -> Any:
    def build(test: Value, yes: Value, no: Value) -> Node:
        chosen = where(test.truth, yes.number, no.number)
        return chosen > 0 if yes.is_boolean and no.is_boolean else chosen

    if isinstance(condition, Value) and not condition.is_boolean:  # its type is not the result's
        condition = condition.copy(kind=WHOLE)
    return on_elements(build, condition, input, other, keeps_integers=True, otherwise=0)


spelt(Tensor="where")(lambda x, condition, other: either(condition, x, other))
masked_fill = spelt(torch="masked_fill")(
    lambda x, mask, value: either(mask, cast(x.trace.take(value), x.stored_type), x)
)


@spelt("clip", torch="clamp")
def clip(
    x: Value,
    min: Operand = None,
    max: Operand = None,
    *,
    a_min: Operand = None,
    a_max: Operand = None,
) -> Any:
    def bound(given: Operand, otherwise: float) -> Operand:
        return x.trace.take(otherwise).copy(kind=WHOLE) if given is None else given

    low = bound(a_min if min is None else min, -math.inf)
    high = bound(a_max if max is None else max, math.inf)
    return on_elements(
        lambda *args: node("clip", *(arg.number for arg in args)), x, low, high, keeps_integers=True
    )


def _of_number(build: Callable[[Node], Node], keeps_integers: bool = False) -> Any:
    return lambda x: on_elements(lambda each: build(each.number), x, keeps_integers=keeps_integers)


def _sign(a: Node, otherwise: Node | float) -> Node:
    return where(a > 0, 1, where(a < 0, -1, otherwise))


spelt("square")(_of_number(lambda a: a * a, True))
spelt("positive")(_of_number(lambda a: a, True))
spelt("isnan")(_of_number(lambda a: node("not_equal", a, a)))
spelt("isfinite")(_of_number(lambda a: node("absolute", a) < math.inf))
spelt("ceil")(_of_number(lambda a: -node("floor", -a), True))
spelt("trunc fix")(_of_number(truncated, True))
spelt(np="sign")(_of_number(lambda a: _sign(a, where(equal(a, 0), 0, math.nan)), True))
spelt(torch="sign sgn")(_of_number(lambda a: _sign(a, 0), True))  # which is 0 for NaN
_sigmoid = spelt("expit", torch="sigmoid")(_of_number(lambda a: node("sigmoid", a)))
_erf = _primitive("erf")


# Functions of elements that are written in those

spelt("isinf")(lambda x: abs(x) == math.inf)
spelt("isneginf")(lambda x: x == -math.inf)
spelt("isposinf")(lambda x: x == math.inf)
spelt("reciprocal")(lambda x: 1 / x)
spelt("exp2")(lambda x: 2.0**x)
spelt("tan")(lambda x: np.sin(x) / np.cos(x))
spelt("sinh")(lambda x: (np.expm1(x) - np.expm1(-x)) / 2)
spelt("cosh")(lambda x: (np.exp(x) + np.exp(-x)) / 2)
spelt("arctanh", torch="atanh")(lambda x: (np.log1p(x) - np.log1p(-x)) / 2)
spelt("logit")(lambda x, eps=None: np.log((p := clip(x, eps, eps and 1 - eps)) / (1 - p)))
spelt(np="log_expit", torch="log_sigmoid logsigmoid")(lambda x: -np.logaddexp(0, -x))
spelt(torch="rsqrt")(lambda x: 1 / np.sqrt(x))
spelt(torch="clamp_min")(lambda x, min: clip(x, min=min))
spelt(torch="clamp_max")(lambda x, max: clip(x, max=max))
spelt(torch="add")(lambda x, other, *, alpha=1: x + (other if _is_one(alpha) else alpha * other))
spelt(torch="sub subtract")(
    lambda x, other, *, alpha=1: x - (other if _is_one(alpha) else alpha * other)
)
spelt(torch="lerp")(lambda x, end, weight: x + weight * (end - x))
spelt(torch="relu")(lambda x: np.where(x <= 0, 0, x))  # whose slope at 0 is 0, and not a half
spelt(torch="leaky_relu")(lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x))
spelt(torch="elu")(lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)))
spelt(torch="hardtanh")(
    lambda x, min_val=-1.0, max_val=1.0: either(
        x <= min_val, min_val, either(x >= max_val, max_val, x)
    )
)
spelt(torch="silu")(lambda x: x * _sigmoid(x))
spelt(torch="celu")(lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x / alpha)))
spelt(torch="selu")(
    lambda x: np.where(x > 0, 1.0507009873554805 * x, 1.7580993408473766 * np.expm1(x))
)
spelt(torch="softsign")(lambda x: x / (1 + abs(x)))
spelt(torch="relu6")(lambda x: either(x <= 0, 0, either(x >= 6, 6, x)))
_hardsigmoid = spelt(torch="hardsigmoid")(
    lambda x: either(x <= -3, 0, either(x >= 3, 1, x / 6 + 0.5))
)
spelt(torch="hardswish")(lambda x: x * _hardsigmoid(x))
spelt(torch="softshrink")(lambda x, lambd=0.5: either(abs(x) <= lambd, 0, x - np.sign(x) * lambd))
spelt(torch="threshold")(lambda x, threshold, value: either(x <= threshold, value, x))
spelt(torch="hardshrink")(lambda x, lambd=0.5: either(abs(x) <= lambd, 0, x))
spelt(torch="frac")(lambda x: x - np.trunc(x))
spelt(torch="addcmul")(lambda x, a, b, *, value=1: x + value * a * b)
spelt(torch="addcdiv")(lambda x, a, b, *, value=1: x + value * a / b)
spelt("fmax")(lambda x, other: either((x >= other) | (other != other), x, other))
spelt("fmin")(lambda x, other: either((x <= other) | (other != other), x, other))
spelt("heaviside")(lambda x, values: either(x == 0, values, np.maximum(np.sign(x), 0)))
signbit = spelt("signbit")(lambda x: (x < 0) | (1 / x < 0))
spelt("copysign")(lambda x, other: either(signbit(x.trace.take(other)), -abs(x), abs(x)))
spelt("float_power")(lambda x, exponent: cast(x, "float64") ** exponent)
spelt(np="softplus")(lambda x: np.logaddexp(0, x))


@spelt("arcsinh", torch="asinh")
def _arcsinh(x: Value) -> Any:
    size = either(x < 0, -x, x)  # unlike `abs`, it has a slope at 0
    near = np.log1p(size + size * size / (1 + np.sqrt(1 + size * size)))
    found = either(size > 2**28, np.log(size) + math.log(2), near)
    return either(x < 0, -found, found)


spelt("arccosh", torch="acosh")(
    lambda x: either(x < 1, math.nan, _arcsinh(np.sqrt(x - 1) * np.sqrt(x + 1)))
)


@spelt("isclose")
def _isclose(x: Value, other: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8) -> Any:
    return (x == other) | ((abs(x - other) <= atol + rtol * abs(other)) & np.isfinite(other))


@spelt(np="select")
def _select(conditions: Sequence[Operand], choices: Sequence[Operand], default: Operand = 0) -> Any:
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        default = either(condition, choice, default)
    return default


@spelt(torch="div divide")
def _divide(x: Value, other: Operand, *, rounding_mode: str | None = None) -> Any:
    if one_of("rounding_mode", rounding_mode, None, "floor", "trunc") == "trunc":
        return np.trunc(x / other).copy(kind=(x * other).kind)
    return x // other if rounding_mode else x / other


def _is_one(number: Operand) -> bool:
    return not isinstance(number, Value) and number == 1


@spelt(torch="softplus")
def _softplus(x: Value, beta: Operand = 1.0, threshold: Operand = 20.0) -> Any:
    return np.where(x * beta > threshold, x, np.logaddexp(0, x * beta) / beta)


spelt(torch="mish")(lambda x: x * np.tanh(_softplus(x)))


@spelt(torch="gelu")
def _gelu(x: Value, approximate: str = "none") -> Any:
    if one_of("approximate", approximate, "none", "tanh") == "tanh":
        return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))


def one_of(name: str, given: Any, *allowed: Any) -> Any:
    if isinstance(given, Value) or given not in allowed:
        listed = ", ".join(map(repr, allowed))
        refuse(f"in a formula, {name} is one of {listed}, and not {given!r}", OUTSIDE)
    return given


@spelt("round", np="around")
def _round(x: Value, decimals: int = 0) -> Any:
    if not decimals:
        return np.rint(x)
    scale = 10.0 ** abs(decimals)
    return np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale


@spelt("floor_divide")
def _floor_divide(x: Value, other: Operand) -> Value:
    if not (x.is_integer and x.trace.take(other).is_integer):
        problem = "in a formula, // and % take only what is known to be an integer"
        refuse(problem, f"i.astype(int) for a value that is one, or else {OUTSIDE}")
    return on_elements(
        lambda a, b: where(equal(b.number, 0), 0, node("floor", a.number / b.number) + 0),
        x,
        other,
        keeps_integers=True,
    )


spelt("remainder")(lambda x, other: np.where(other == 0, 0, x - other * _floor_divide(x, other)))


@spelt("xlogy")
def xlogy(x: Value, other: Operand) -> Any:
    """Where `x` is 0, a logarithm that is not finite is never taken, so no gradient meets it."""
    y = x.trace.take(other)
    return x * np.log(np.where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y)) + 0


@spelt("xlog1py")
def _xlog1py(x: Value, other: Operand) -> Any:
    y = x.trace.take(other)
    return x * np.log1p(np.where((x == 0) & ((y <= -1) | (y == math.inf)), 0, y)) + 0


spelt("entr")(lambda x: np.where(x < 0, -math.inf, 0 - xlogy(x, x)))


@spelt(np="rel_entr")
def _relative_entropy(x: Value, other: Operand) -> Any:
    y = x.trace.take(other)
    edge = np.where(np.isnan(x) | np.isnan(y), math.nan, np.where((x == 0) & (y >= 0), 0, math.inf))
    return np.where((x > 0) & (y > 0), x * np.log(x / y), edge)


spelt(np="kl_div")(lambda x, y: _relative_entropy(x, y) - x + y)


@spelt(np="polyval")
def _polyval(p: Any, x: Operand) -> Any:
    total: Any = np.zeros_like(x)
    for coefficient in p:
        total = total * x + coefficient
    return total
