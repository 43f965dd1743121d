"""One table from the names of NumPy, SciPy and PyTorch to what the graph has.

`@spelt` enters a function under its names. A function is written once, in those above it, and
serves as a method too. `np` names are NumPy's and SciPy's, and `torch` names are those of `torch`,
`torch.nn.functional`, `torch.special` and `torch.linalg`. Only NumPy is imported.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from . import ordering, softmaxes
from .mistakes import NO_IDS, NO_SCATTERS, OUTSIDE, as_typed, is_written_in_torch, refuse, unknown
from .nodes import FLOATS, Node, as_node, equal, node, where
from .ordering import Chosen
from .primitives import FUNCTIONS
from .tracing import (
    WHOLE,
    Value,
    cast,
    check_axis,
    on_elements,
    overwritten,
    plain,
    selected,
    trace_of,
    truncated,
)

Function = TypeVar("Function", bound=Callable[..., Any])
Operand = Any  # a `Value` or a Python number

TABLE: dict[str, dict[str, Callable[..., Any]]] = {"np": {}, "torch": {}, "Tensor": {}}
# These make a method PyTorch's.
_ONLY_TORCH = {"dim", "keepdim", "correction", "unbiased", "descending"}
_ABOUT_MEMORY = {"device", "memory_format", "non_blocking"}  # options that change no value
_TORCH_ALIASES = {"axis": "dim", "keepdims": "keepdim"}


def spelt(both: str = "", **names: str) -> Callable[[Function], Function]:
    """Enter a function under some names for `both` libraries, for `np`, or for `torch`.

    A `Tensor` name is a method that differs from PyTorch's function of that name.
    """

    def enter(function: Function) -> Function:
        for library, table in TABLE.items():
            shared = both if library != "Tensor" else ""
            table.update(dict.fromkeys(f"{shared} {names.get(library, '')}".split(), function))
        return function

    return enter


def find(library: str, name: str) -> Callable[..., Any] | None:
    if library == "np":
        return TABLE["np"].get(name)
    name = name.strip("_").removeprefix("special_").removeprefix("linalg_")
    return TABLE[library].get(name) or TABLE["torch"].get(name)


def call(library: str, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A function of a library, on arguments of which at least one is a formula's value."""
    if not (function := find(library, name)):
        unknown(as_typed(f"{library}.{name}"))
    trace, args = trace_of(*args, *options.values()), list(map(plain, args))
    options = {key: plain(each) for key, each in options.items()}
    options = {key: each for key, each in options.items() if key not in _ABOUT_MEMORY}
    target = options.pop("out", None)
    target = target[0] if isinstance(target, tuple) else target
    is_ufunc = isinstance(getattr(np, name, None), np.ufunc)
    chosen = options.pop("where", None) if is_ufunc and target is not None else None
    if library != "np":
        options = {_TORCH_ALIASES.get(key, key): each for key, each in options.items()}
        args = args or [options.pop(key) for key in ("condition", "input") if key in options]
        if options.pop("inplace", False) or (name.endswith("_") and not name.endswith("__")):
            target = args[0]
    if args and not isinstance(args[0], tuple) and function not in (_polyval, _einsum, _select):
        args[0] = trace.take(args[0])
    try:
        result = function(*args, **options)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # from inside the function
            raise
        _refuse_options(function, as_typed(f"{library}.{name}"), options)
    for each in result if isinstance(result, tuple) else [result]:
        if library != "np" and isinstance(each, Value) and not any(each is arg for arg in args):
            each.is_tensor, each.axes = True, each.axes or 0
    result = result if chosen is None else _where(chosen, result, target)
    return result if target is None else overwritten(target, result)


def _refuse_options(function: Callable[..., Any], shown: str, options: Mapping[str, Any]) -> None:
    odd = [f"{key}=" for key in options if key not in inspect.signature(function).parameters]
    if odd == ["where="]:
        refuse(f"a formula cannot use {shown} with where=", "np.where(condition, result, other)")
    if not odd:
        refuse(f"a formula cannot use {shown} in this way", f"options as keywords, or {OUTSIDE}")
    refuse(f"a formula cannot use {shown} with {' and '.join(odd)}", OUTSIDE)


def attribute(value: Value, name: str) -> Any:
    """A method that both libraries have is NumPy's, unless its keywords are PyTorch's."""
    if name in _PROPERTIES:
        return _PROPERTIES[name](value)
    if value.chosen and name in Chosen._fields:
        return getattr(value.chosen(), name)
    is_numpys = hasattr(np.ndarray, name) and name in TABLE["np"]
    if not (is_numpys or find("Tensor", name)):
        is_real = hasattr(np.ndarray, name) or hasattr(
            getattr(sys.modules.get("torch"), "Tensor", 0), name
        )
        unknown(f".{name}", () if is_real else [*TABLE["np"], *TABLE["torch"]])

    def method(*args: Any, **options: Any) -> Any:
        library = "np" if is_numpys and _ONLY_TORCH.isdisjoint(options) else "Tensor"
        if name == "sort" and (value.is_tensor or len(args) > 1 or is_written_in_torch()):
            library = "Tensor"  # NumPy's is refused anyway
        if library == "np" and name in ("sort", "partition"):
            problem = f"NumPy's .{name}() puts a whole row in order in place"
            refuse(problem, f"np.{name}(x, ...) and one end of it, or PyTorch's x.sort(dim=-1)")
        if name in ("max", "min") and args and (len(args) > 1 or isinstance(args[0], Value)):
            library = "Tensor"  # NumPy's takes neither keepdims there nor another array
        result = call(library, name, (value, *args), options)
        if library == "np" and name in ("max", "min") and args and not options:
            result.chosen = functools.partial(call, "Tensor", name, (value.copy(), *args), {})
        return result

    return method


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


@spelt(np="power", torch="pow")
def _power(x: Value, exponent: Operand) -> Value:
    def build(base: Value, power: Value) -> Node:
        if base.axes and power.node is as_node(0.5):
            return node("sqrt", base.number)  # as NumPy does for an array. It differs at -inf
        return node("power", base.number, power.number)

    return on_elements(build, x, exponent, keeps_integers=type(exponent) is int and exponent >= 0)


@spelt("where")
def _where(condition: Operand, input: Operand, other: Operand) -> Any:
    def build(test: Value, yes: Value, no: Value) -> Node:
        chosen = where(test.truth, yes.number, no.number)
        return chosen > 0 if yes.is_boolean and no.is_boolean else chosen

    if isinstance(condition, Value) and not condition.is_boolean:  # its type is not the result's
        condition = condition.copy(kind=WHOLE)
    return on_elements(build, condition, input, other, keeps_integers=True, otherwise=0)


spelt(Tensor="where")(lambda x, condition, other: _where(condition, x, other))
_masked_fill = spelt(torch="masked_fill")(
    lambda x, mask, value: _where(mask, cast(x.trace.take(value), x.stored_type), x)
)


@spelt("clip", torch="clamp")
def _clip(
    x: Value, min: Operand = None, max: Operand = None, a_min: Operand = None, a_max: Operand = None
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
spelt("logit")(lambda x, eps=None: np.log((p := _clip(x, eps, eps and 1 - eps)) / (1 - p)))
spelt(np="log_expit", torch="log_sigmoid logsigmoid")(lambda x: -np.logaddexp(0, -x))
spelt(torch="rsqrt")(lambda x: 1 / np.sqrt(x))
spelt(torch="clamp_min")(lambda x, min: _clip(x, min=min))
spelt(torch="clamp_max")(lambda x, max: _clip(x, max=max))
spelt(torch="add")(lambda x, other, *, alpha=1: x + (other if _is_one(alpha) else alpha * other))
spelt(torch="sub subtract")(
    lambda x, other, *, alpha=1: x - (other if _is_one(alpha) else alpha * other)
)
spelt(torch="lerp")(lambda x, end, weight: x + weight * (end - x))
spelt(torch="relu")(lambda x: np.where(x <= 0, 0, x))  # whose slope at 0 is 0, and not a half
spelt(torch="leaky_relu")(lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x))
spelt(torch="elu")(lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)))
spelt(torch="hardtanh")(
    lambda x, min_val=-1.0, max_val=1.0: _where(
        x <= min_val, min_val, _where(x >= max_val, max_val, x)
    )
)
spelt(torch="silu")(lambda x: x * _sigmoid(x))
spelt(torch="celu")(lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x / alpha)))
spelt(torch="selu")(
    lambda x: np.where(x > 0, 1.0507009873554805 * x, 1.7580993408473766 * np.expm1(x))
)
spelt(torch="softsign")(lambda x: x / (1 + abs(x)))
spelt(torch="relu6")(lambda x: _where(x <= 0, 0, _where(x >= 6, 6, x)))
_hardsigmoid = spelt(torch="hardsigmoid")(
    lambda x: _where(x <= -3, 0, _where(x >= 3, 1, x / 6 + 0.5))
)
spelt(torch="hardswish")(lambda x: x * _hardsigmoid(x))
spelt(torch="softshrink")(lambda x, lambd=0.5: _where(abs(x) <= lambd, 0, x - np.sign(x) * lambd))
spelt(torch="threshold")(lambda x, threshold, value: _where(x <= threshold, value, x))
spelt(torch="hardshrink")(lambda x, lambd=0.5: _where(abs(x) <= lambd, 0, x))
spelt(torch="frac")(lambda x: x - np.trunc(x))
spelt(torch="addcmul")(lambda x, a, b, *, value=1: x + value * a * b)
spelt(torch="addcdiv")(lambda x, a, b, *, value=1: x + value * a / b)
spelt("fmax")(lambda x, other: _where((x >= other) | (other != other), x, other))
spelt("fmin")(lambda x, other: _where((x <= other) | (other != other), x, other))
spelt("heaviside")(lambda x, values: _where(x == 0, values, np.maximum(np.sign(x), 0)))
_signbit = spelt("signbit")(lambda x: (x < 0) | (1 / x < 0))
spelt("copysign")(lambda x, other: _where(_signbit(x.trace.take(other)), -abs(x), abs(x)))
spelt("float_power")(lambda x, exponent: cast(x, "float64") ** exponent)
spelt(np="softplus")(lambda x: np.logaddexp(0, x))


@spelt("arcsinh", torch="asinh")
def _arcsinh(x: Value) -> Any:
    size = _where(x < 0, -x, x)  # unlike `abs`, it has a slope at 0
    near = np.log1p(size + size * size / (1 + np.sqrt(1 + size * size)))
    found = _where(size > 2**28, np.log(size) + math.log(2), near)
    return _where(x < 0, -found, found)


@spelt("isclose")
def _isclose(x: Value, other: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8) -> Any:
    return (x == other) | ((abs(x - other) <= atol + rtol * abs(other)) & np.isfinite(other))


@spelt(np="select")
def _select(conditions: Sequence[Operand], choices: Sequence[Operand], default: Operand = 0) -> Any:
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        default = _where(condition, choice, default)
    return default


@spelt(torch="div divide")
def _divide(x: Value, other: Operand, *, rounding_mode: str | None = None) -> Any:
    if _chosen("rounding_mode", rounding_mode, None, "floor", "trunc") == "trunc":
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
    if _chosen("approximate", approximate, "none", "tanh") == "tanh":
        return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))


def _chosen(name: str, given: Any, *allowed: Any) -> Any:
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


@spelt("nan_to_num")
def _nan_to_num(
    x: Value, *, nan: Operand = 0.0, posinf: Operand = None, neginf: Operand = None
) -> Any:
    posinf = _LARGEST[_float_type(x)] if posinf is None else posinf
    neginf = -_LARGEST[_float_type(x)] if neginf is None else neginf
    finite = np.where(x == math.inf, posinf, np.where(x == -math.inf, neginf, x))
    return np.where(np.isnan(x), nan, finite)


@spelt("xlogy")
def _xlogy(x: Value, other: Operand) -> Any:
    """Where `x` is 0, a logarithm that is not finite is never taken, so no gradient meets it."""
    y = x.trace.take(other)
    return x * np.log(np.where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y)) + 0


@spelt("xlog1py")
def _xlog1py(x: Value, other: Operand) -> Any:
    y = x.trace.take(other)
    return x * np.log1p(np.where((x == 0) & ((y <= -1) | (y == math.inf)), 0, y)) + 0


spelt("entr")(lambda x: np.where(x < 0, -math.inf, 0 - _xlogy(x, x)))


@spelt(np="rel_entr")
def _relative_entropy(x: Value, other: Operand) -> Any:
    y = x.trace.take(other)
    edge = np.where(np.isnan(x) | np.isnan(y), math.nan, np.where((x == 0) & (y >= 0), 0, math.inf))
    return np.where((x > 0) & (y > 0), x * np.log(x / y), edge)


@spelt(np="kl_div")
def _scipy_kl_div(x: Value, y: Operand) -> Any:
    return _relative_entropy(x, y) - x + y


@spelt(np="polyval")
def _polyval(p: Any, x: Operand) -> Any:
    total: Any = np.zeros_like(x)
    for coefficient in p:
        total = total * x + coefficient
    return total


# Types, copies and shapes


class RowType:
    """`x.dtype`, which equals NumPy's type of that name and PyTorch's too."""

    def __init__(self, of: Value) -> None:
        self.of = of.copy()

    def __repr__(self) -> str:
        return f"<a formula's {_kind_of(self) or 'float type'}>"

    def __eq__(self, other: object) -> bool:
        return self.name == _kind_of(other)

    __hash__ = object.__hash__

    @property
    def name(self) -> str:
        return _kind_of(self) or _float_type(self.of)

    @property
    def dtype(self) -> np.dtype[Any]:
        """What NumPy asks of anything that it is given as a type."""
        return np.dtype(self.name)


_KINDS = ("bool", "uint8", "int8", "uint16", "int16", "int32", "int64", *FLOATS)
_LARGEST = {name: float(np.finfo(name).max) for name in ("float16", "float32", "float64")}
_LARGEST["bfloat16"] = 255 * 2.0**120


def _dtype(x: Value) -> Any:
    """`torch.finfo` and `torch.tensor` take nothing but PyTorch's own types."""
    name = _kind_of(x)
    return getattr(sys.modules["torch"], name) if name and is_written_in_torch() else RowType(x)


def _float_type(x: Value) -> str:
    if not (name := x.float_type or x.trace.float_type):
        problem = "this depends on the float type of the rows, which is not known here"
        refuse(problem, "the number or the choice itself, or give it as a keyword-only argument")
    return name


def _kind_of(dtype: Any) -> str | None:
    """The name of a type, or of a value's. It is None for floats whose type is not known."""
    if isinstance(of := dtype.of if isinstance(dtype, RowType) else dtype, Value):
        return of.stored_type or of.float_type or of.trace.float_type
    is_named = type(dtype).__module__ == "torch" or dtype == "bfloat16"
    name = str(dtype).removeprefix("torch.") if is_named else np.dtype(dtype).name
    if name not in _KINDS:
        refuse(f"a formula cannot round to {name}", OUTSIDE)
    return name


def _cast_if_given(x: Value, dtype: Any) -> Value:
    return x if dtype is None else cast(x, _kind_of(dtype))


@spelt(np="astype")
def _astype(x: Value, dtype: Any, *, copy: bool = True) -> Value:
    made = cast(x, _kind_of(dtype))
    may_be_itself = not copy and _kind_of(made) == _kind_of(x)
    return x.viewed_as(made) if may_be_itself else made


@spelt(torch="to type type_as")
def _to(x: Value, *given: Any, dtype: Any = None, copy: bool = False) -> Value:
    types = [each for each in (*given, dtype) if type(each).__name__ not in ("NoneType", "device")]
    return _astype(x, types[0] if types else x, copy=copy)


_CASTS = {
    "half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64",
    "long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8",
    "bool": "bool",
}  # fmt: skip
for _name, _kind in _CASTS.items():
    spelt(Tensor=_name)(functools.partial(_to, dtype=_kind))
spelt(torch="is_floating_point")(lambda x: not x.is_integer)
spelt(np="copy")(lambda x: x.copy(axes=x.axes or 0))
spelt(torch="clone")(lambda x: x.copy())
spelt(torch="contiguous")(lambda x: x.viewed_as(x.copy()))


@spelt(torch="detach")
def stop_gradient(x: Value) -> Value:
    def build(each: Value) -> Node:
        return each.node if each.is_integer else node("detach", each.node)

    return x.viewed_as(on_elements(build, x).copy(kind=x.kind, axes=x.axes))


@spelt(np="size", torch="numel")
def _size(x: Value) -> Value:
    """How many elements take part."""
    if x.among:
        return _sum(Value(x.trace, x.among, True))
    size = node("size", data=x.width) if x.is_row else as_node(1)
    return x.trace.record(size, False, kind=WHOLE)


class _RowShape(tuple[Value]):
    def __getitem__(self, axis: Any) -> Any:
        if not isinstance(axis, slice) and axis not in (0, -1):
            refuse(f"a formula sees one row, which has no axis {axis}", "x.shape[-1] for its width")
        return super().__getitem__(axis)


def _is_width(count: Operand) -> bool:
    return isinstance(count, Value) and count.node.op == "width"


@spelt(np="shape")
def _shape(x: Value) -> tuple[Any, ...]:
    if not x.is_row:
        return (1,) * (x.axes or 0)
    return _RowShape([_size(x) if x.among else x.trace.columns(x.width)])


@spelt("full_like")
def _full_like(x: Value, fill_value: Operand, dtype: Any = None) -> Value:
    fill = cast(x.trace.take(fill_value), x.stored_type if dtype is None else _kind_of(dtype))
    full = on_elements(lambda _, each: each.node, x, fill, otherwise=0)
    return full.copy(kind=fill.kind if dtype is not None else x.kind)


spelt("zeros_like empty_like")(lambda x, dtype=None: _full_like(x, 0, dtype))
spelt("ones_like")(lambda x, dtype=None: _full_like(x, 1, dtype))
spelt(torch="fill")(lambda x, value: _full_like(x, value))
spelt(torch="copy")(lambda x, src: _full_like(x, src))
spelt(torch="zero")(lambda x: _full_like(x, 0))
spelt(torch="new_tensor")(lambda x, data: cast(x.trace.take(data), x.stored_type))


@spelt(torch="new_full")
def _new_full(x: Value, size: Any, fill_value: Operand, dtype: Any = None) -> Value:
    fill = cast(x.trace.take(fill_value), x.stored_type if dtype is None else _kind_of(dtype))
    return _broadcast_to(fill, size).copy()


def _one_size(*shape: Any) -> Any:
    """The size of a shape's one axis, or None if it has no axis."""
    while len(shape) == 1 and isinstance(shape[0], tuple | list):
        shape = tuple(shape[0])
    if len(shape) > 1:
        refuse("a formula sees one row, which has one axis", OUTSIDE)
    return shape[0] if shape else None


@spelt("broadcast_to", torch="expand")
def _broadcast_to(x: Value, *shape: Any) -> Value:
    size = _one_size(*shape)
    if not isinstance(size, Value) and size in (None, 1, -1):
        return x.viewed_as(x.copy(axes=x.axes or int(size is not None)))
    if not (_is_width(size) or (isinstance(size, int) and size in x.trace.short_widths)):
        refuse("a formula's call says how wide its rows are", "x.shape as the shape")
    row = Value(x.trace, as_node(0), True, width=size if isinstance(size, int) else size.node.data)
    return x.viewed_as(on_elements(lambda _, each: each.node, row, x).copy(kind=x.kind))


spelt(torch="expand_as")(lambda x, other: _broadcast_to(x, _shape(other)))
spelt(torch="new_zeros new_empty")(lambda x, *size, **options: _new_full(x, size, 0, **options))
spelt(torch="new_ones")(lambda x, *size, **options: _new_full(x, size, 1, **options))


@spelt(torch="full")
def _full(size: Any, fill_value: Operand, *, dtype: Any = None) -> Value:
    """Unlike NumPy, PyTorch hands over a call that has a formula's value as a size."""
    fill = trace_of(size, fill_value).take(fill_value)
    return _new_full(fill, size, fill, dtype or (fill if fill.is_integer else "float32"))


spelt(torch="zeros empty")(lambda *size, dtype=None: _full(_one_size(size), 0.0, dtype=dtype))
spelt(torch="ones")(lambda *size, dtype=None: _full(_one_size(size), 1.0, dtype=dtype))


@spelt(torch="arange")
def _arange(start: Value, end: Operand = None, *, dtype: Any = None) -> Value:
    trace = start.trace
    start, end = (trace.take(0), start) if end is None else (start, trace.take(end))
    count = (
        end.node.args[0] if end.node.args[1:] == (start.node,) and end.node.op == "add" else None
    )
    if not (count := end.node if start.node is as_node(0) else count) or count.op != "width":
        trace.constant(end, "int")
        unknown(as_typed("torch.arange"))
    return _cast_if_given(
        trace.record(node("column", data=count.data), True, kind="int64") + start, dtype
    )


@spelt("reshape", torch="view")
def _reshape(x: Value, *shape: Any) -> Value:
    """Only to the shape that it has, or between a number and an array of one."""
    size = _one_size(*shape)
    if not x.is_row and not isinstance(size, Value) and size in (None, 1, -1):
        return x.viewed_as(x.copy(axes=int(size is not None)))
    if not (x.is_row and (_is_width(size) or (isinstance(size, int) and size in (-1, x.width)))):
        refuse("a formula cannot reshape a row, since it keeps each element in its place", OUTSIDE)
    return x.viewed_as(x.copy())


spelt("ravel", torch="flatten")(lambda x: _reshape(x, -1))
spelt(np="flatten")(lambda x: _reshape(x.copy(), -1))
spelt(torch="view_as reshape_as")(lambda x, other: _reshape(x, _shape(other)))


_ndim = spelt(np="ndim", torch="dim ndimension")(lambda x: x.axes or 0)
_PROPERTIES: dict[str, Callable[[Value], Any]] = {
    "size": _size,
    "shape": _shape,
    "ndim": _ndim,
    "dtype": _dtype,
    "data": stop_gradient,
    # That of the constants that a formula makes beside its rows.
    "device": lambda x: torch.device("cpu") if (torch := sys.modules.get("torch")) else "cpu",
}


@spelt(np="expand_dims", torch="unsqueeze")
def _unsqueeze(x: Value, axis: Any = None, *, dim: Any = None) -> Value:
    check_axis(axis if dim is None else dim)
    return x[..., None]


@spelt("squeeze")
def _squeeze(x: Value, axis: Any = None, *, dim: Any = None) -> Value:
    check_axis(axis if dim is None else dim)
    return x.viewed_as(x.copy(axes=1 if x.is_row else 0))


# Reductions. Each is a function of a row, or of `x[condition]`, and of its own options.


def _filled(x: Value, nothing: float) -> Node:
    """The row, with what a reduction ignores wherever it is not chosen."""
    values = x.unselected().unflipped().number
    return Value(x.trace, where(x.among, values, nothing), True).number if x.among else values


def _total_kind(x: Value) -> str | None:
    if x.is_boolean:
        return "int64" if x.kind else WHOLE
    return "int64" if x.is_integer and x.kind != WHOLE else x.kind


def _sum(x: Value) -> Value:
    total = node("sum", _filled(x, 0)) if x.is_row else x.number + 0  # which is never -0.0
    return x.trace.record(total, False, kind=_total_kind(x))


def _mean(x: Value) -> Any:
    return _sum(x) / _size(x)


def _extreme(x: Value, sign: int, ties: str | None = None) -> Value:
    """The maximum, or with a sign of -1 the minimum. With `ties`, only the first has a gradient."""
    found = _filled(x, -sign * math.inf)
    if x.is_row:
        found = sign * node("max", sign * found, data=ties)
    if x.is_boolean:
        found = found > 0
    return x.trace.record(found, False, kind=x.kind)


def _max(x: Value, *, initial: Operand = None) -> Any:
    return _extreme(x, 1) if initial is None else np.maximum(_extreme(x, 1), initial)


def _min(x: Value, *, initial: Operand = None) -> Any:
    return _extreme(x, -1) if initial is None else np.minimum(_extreme(x, -1), initial)


def _count(x: Value) -> Value:
    return _sum(x != 0)


def _product(x: Value) -> Any:
    """By a sum of logarithms. One or two zeros stay out of it, so that they keep their slopes."""
    is_negative, is_zero = _signbit(x), x == 0  # -0.0 counts
    sizes = _where(is_negative, -x, x)
    logs, lost = _sum(np.log(_where(is_zero, 1, sizes))), _where(is_zero, sizes, 0)
    zeros, one = _sum(is_zero), _sum(lost)
    two = (one * one - _sum(lost * lost)) / 2
    of_zeros, rest = _where(zeros == 1, one, _where(zeros == 2, two, 0)), np.exp(logs)
    overflowed = (rest == math.inf) & (logs < math.inf)
    size = _where(zeros == 0, rest, _where(overflowed, 0, rest * of_zeros))
    half = _sum(is_negative) / 2
    product = _where(np.floor(half) == half, size, -size)
    return (np.rint(product) if x.is_integer else product).copy(kind=_total_kind(x), axes=None)


def _variance(x: Value, ddof: Operand = 0) -> Any:
    squares = np.square(x - _mean(x))
    if not isinstance(ddof, Value) and ddof == 0:
        return _mean(squares)
    return _sum(squares) / np.maximum(_size(x) - ddof, 0)


def _root(squares: Any) -> Any:
    """With a slope of 0 at 0, as PyTorch gives a norm and a deviation."""
    return _where(squares == 0, 0, np.sqrt(squares)).copy(axes=None)


def _norm(x: Value, order: Any = None) -> Any:
    x = cast(x, None) if x.is_integer else x
    if isinstance(order, Value):
        refuse("the order of a norm is a constant", "np.sum(np.abs(x) ** p) ** (1 / p)")
    if order in (None, 2, "fro"):
        return _root(_sum(x * x))
    if order in (math.inf, -math.inf):
        return _max(abs(x), initial=0) if order > 0 else _min(abs(x))
    if order == 0:
        return cast(_count(x), None)
    total = _sum(abs(x) ** order)
    return (
        total
        if order == 1
        else np.where(total == 0, 0.0 if order > 0 else math.inf, total ** (1 / order))
    )


def _log_sum_exp(x: Value) -> Any:
    if not x.is_row:
        return x + 0
    return softmaxes.logsumexp(x.unflipped())


def positions(x: Value) -> Value:
    if not x.is_row or x.among:
        refuse("only the elements of a whole row have places", OUTSIDE)
    places = x.trace.record(node("column", data=x.width), True, kind="int64")
    if x.flipped and not isinstance(x.width, int):
        return (x.trace.columns(x.width) - 1 - places).copy(flipped=True)  # type: ignore[no-any-return]
    return places


def _argmax(x: Value, sign: int = 1) -> Value:
    """The first among ties, or the first NaN. A row with nothing in it gives -1."""
    ids = positions(x)
    places, values = ids.unflipped().node, sign * (x.unflipped() if ids.flipped else x).number
    is_best = equal(values, node("max", values)) | node("not_equal", values, values)
    first = -node("max", where(is_best, -places, -math.inf))
    return x.trace.record(where(first < math.inf, first + 0, -1), False, kind="int64")


def _without_nan(x: Value) -> Value:
    whole = x.unselected().unflipped()
    is_number = equal(whole.number, whole.number)
    return selected(whole, is_number & x.among if x.among else is_number)


def _extreme_without_nan(x: Value, sign: int) -> Any:
    return _where(_size(x := _without_nan(x)) > 0, _extreme(x, sign), math.nan)


def _reduced(
    reduce: Callable[..., Any],
    x: Value,
    axis: Any = None,
    keepdims: Any = False,
    dtype: Any = None,
    chosen: Any = True,
    axis_name: str = "axis",
    **own: Any,
) -> Any:
    check_axis(axis, axis_name)
    if chosen is not True:
        x = selected(x, x.trace.take(chosen).condition)
    result = reduce(_cast_if_given(x, dtype), **own)
    if dtype is not None:
        result = cast(result, _kind_of(dtype))
    axes = 1 if keepdims and x.axes else 0 if x.is_tensor else None
    return result.copy(axes=axes, is_tensor=x.is_tensor)


def _enter_reduction(reduce: Callable[..., Any], in_numpy: str, in_torch: str) -> None:
    """Each library has its own words for the options that all reductions share."""

    @spelt(np=in_numpy)
    def numpys(
        x: Value,
        axis: Any = None,
        *,
        dtype: Any = None,
        keepdims: Any = False,
        where: Any = True,
        initial: Operand = None,
    ) -> Any:
        if initial is None:
            return _reduced(reduce, x, axis, keepdims, dtype, where)
        if reduce not in (_max, _min):
            refuse("only a maximum and a minimum take initial=", "it beside the result")
        return _reduced(reduce, x, axis, keepdims, dtype, where, initial=initial)

    @spelt(torch=in_torch)
    def torchs(x: Value, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Any:
        return _reduced(reduce, x, dim, keepdim, dtype, axis_name="dim")


_enter_reduction(_sum, "sum add.reduce", "sum")
_enter_reduction(_mean, "mean", "mean")
_enter_reduction(_max, "max amax maximum.reduce", "amax")
_enter_reduction(_min, "min amin minimum.reduce", "amin")
_enter_reduction(_product, "prod multiply.reduce", "prod")
_enter_reduction(_count, "count_nonzero", "count_nonzero")
_enter_reduction(lambda x: _count(x) > 0, "any logical_or.reduce", "any")
_enter_reduction(lambda x: _sum(x == 0) == 0, "all logical_and.reduce", "all")
_enter_reduction(lambda x: _max(x) - _min(x), "ptp", "")
_enter_reduction(lambda x: _sum(_without_nan(x)), "nansum", "nansum")
_enter_reduction(lambda x: _mean(_without_nan(x)), "nanmean", "nanmean")
_enter_reduction(lambda x: _extreme_without_nan(x, 1), "nanmax fmax.reduce", "")
_enter_reduction(lambda x: _extreme_without_nan(x, -1), "nanmin fmin.reduce", "")
_enter_reduction(_log_sum_exp, "logaddexp.reduce", "logsumexp")
_enter_reduction(_argmax, "argmax", "argmax")
_enter_reduction(lambda x: _argmax(x, -1), "argmin", "argmin")


def _enter_spread(name: str, reduce: Callable[..., Any]) -> None:
    """NumPy divides by `n` unless told otherwise, and PyTorch by `n - 1`."""

    @spelt(np=name)
    def numpys(
        x: Value,
        axis: Any = None,
        *,
        dtype: Any = None,
        ddof: Operand = 0,
        keepdims: Any = False,
        where: Any = True,
        correction: Operand = None,
    ) -> Any:
        ddof = ddof if correction is None else correction
        return _reduced(reduce, x, axis, keepdims, dtype, where, ddof=ddof)

    @spelt(torch=name)
    def torchs(
        x: Value,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: Any = False,
        *,
        correction: Operand = None,
    ) -> Any:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        ddof = int(unbiased) if correction is None else correction
        return _reduced(reduce, x, dim, keepdim, axis_name="dim", ddof=ddof)

    @spelt(torch=f"{name}_mean")
    def with_mean(x: Value, dim: Any = None, *, keepdim: Any = False, **options: Any) -> Any:
        return torchs(x, dim, keepdim=keepdim, **options), _reduced(_mean, x, None, keepdim)


_enter_spread("var", _variance)
_enter_spread("std", lambda x, ddof: _root(_variance(x, ddof)))


def _torch_extreme(sign: int) -> Callable[..., Any]:
    def extreme(x: Value, dim: Any = None, keepdim: Any = False, *, other: Operand = None) -> Any:
        if (other := other if dim is None or type(dim) is int else dim) is not None:
            return np.maximum(x, other) if sign > 0 else np.minimum(x, other)
        if dim is None:
            return _extreme(x, sign)
        values = _reduced(_extreme, x, dim, keepdim, axis_name="dim", sign=sign, ties="first")
        return Chosen(values, _reduced(_argmax, x, dim, keepdim, sign=sign))

    return extreme


spelt(torch="max")(_torch_extreme(1))
spelt(torch="min")(_torch_extreme(-1))
spelt(torch="aminmax")(
    lambda x, *, dim=None, keepdim=False: tuple(_reduced(f, x, dim, keepdim) for f in (_min, _max))
)


@spelt(np="norm")
def _numpy_norm(x: Value, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    return _reduced(_norm, x, axis, keepdims, order=ord)


@spelt(np="vector_norm")
def _numpy_vector_norm(x: Value, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    return _reduced(_norm, x, axis, keepdims, order=ord)


@spelt(torch="norm vector_norm")
def _torch_norm(
    x: Value,
    p: Any = None,
    dim: Any = None,
    keepdim: Any = False,
    *,
    ord: Any = None,
    dtype: Any = None,
) -> Any:
    return _reduced(_norm, x, dim, keepdim, dtype, axis_name="dim", order=ord if p is None else p)


@spelt("dot vdot inner matmul vecdot")
def _dot(x: Value, other: Operand, *, axis: Any = None, dim: Any = None) -> Any:
    check_axis(axis if dim is None else dim)
    if not (x.is_row and x.trace.take(other).is_row):
        refuse("a dot product takes two rows", "* for a product with one number")
    total = _sum(products := x * other)
    return total > 0 if products.is_boolean else total


@spelt("einsum")
def _einsum(subscripts: str, *operands: Operand) -> Any:
    """A product of rows and numbers, and perhaps its sum."""
    terms, _, kept = subscripts.replace("...", "").replace(" ", "").partition("->")
    letters = terms.replace(",", "")
    if len(set(letters)) > 1 or max(map(len, terms.split(","))) > 1:
        refuse("a formula sees one row, which has one axis", "one letter, as in '...i,...i->...'")
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    product: Any = math.prod(operands[1:], start=operands[0])
    is_summed = not kept and ("->" in subscripts or len(letters) > 1)
    return _sum(product) if letters and is_summed else product


spelt(torch="dist")(lambda x, other, p=2: _norm(x - other, p))
spelt(torch="pairwise_distance")(
    lambda x, x2, p=2, eps=1e-6, keepdim=False: _norm(x - x2 + eps, p).keeping_dims(keepdim)
)


@spelt(np="average")
def _average(x: Value, axis: Any = None, weights: Operand = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return _reduced(_mean, x, axis, keepdims)
    return _reduced(lambda row: _dot(row, weights) / _sum(weights), x, axis, keepdims)


# Scans and selection


def _scan(kind: str, x: Value, axis: Any = None, dtype: Any = None, *, dim: Any = None) -> Value:
    check_axis(axis if dim is None else dim)
    x = _cast_if_given(x, dtype)
    if kind == "max":
        found = ordering.scanned(x, kind)
        return (found > 0 if x.is_boolean else found).copy(kind=x.kind)
    is_whole = x.is_integer and kind != "logsumexp"
    found = ordering.scanned(x, kind).copy(kind=_total_kind(x) if is_whole else _float_kind(x))
    return _cast_if_given(found, dtype)


def _float_kind(x: Value) -> str | None:
    return None if x.is_integer else x.kind


spelt("cumsum", np="add.accumulate cumulative_sum")(functools.partial(_scan, "sum"))
spelt("cumprod", np="multiply.accumulate cumulative_prod")(functools.partial(_scan, "prod"))
spelt(np="logaddexp.accumulate", torch="logcumsumexp")(functools.partial(_scan, "logsumexp"))
_running_max = spelt(np="maximum.accumulate")(functools.partial(_scan, "max"))
spelt(np="logical_or.accumulate")(lambda x, axis=0: _running_max(x != 0, axis))
spelt(np="logical_and.accumulate")(lambda x, axis=0: ~_running_max(x == 0, axis))


@spelt(np="minimum.accumulate")
def _running_min(x: Value, axis: Any = None, dtype: Any = None) -> Any:
    x = _cast_if_given(x, dtype)
    if x.is_boolean:
        return ~_running_max(~x, axis)
    return (-_running_max(-x.copy(kind=None), axis)).copy(kind=x.kind)


def _with_places(running: Callable[..., Any]) -> Callable[..., Chosen]:
    """PyTorch's `cummax` and `cummin` also say where each extreme was last seen."""

    def extremes(x: Value, dim: Any) -> Chosen:
        values = running(x, dim)
        places = _where((x == values) | np.isnan(x), positions(x), -1)
        return Chosen(values, _running_max(places))

    return extremes


spelt(torch="cummax")(_with_places(_running_max))
spelt(torch="cummin")(_with_places(_running_min))


@spelt("flip")
def _flip(x: Value, axis: Any = None, *, dims: Any = None) -> Value:
    check_axis(axis if dims is None else dims)
    return x[::-1] if x.is_row else x


spelt(torch="flip")(lambda x, dims: _flip(x.copy(), dims))  # which is no view


@spelt(torch="topk")
def _topk(x: Value, k: int, dim: Any = -1, largest: bool = True, sorted: bool = True) -> Chosen:
    check_axis(dim, "dim")
    return ordering.best(x, k, largest)


@spelt(torch="sort")
def _sort(x: Value, dim: Any = -1, descending: bool = False, *, stable: Any = None) -> Chosen:
    check_axis(dim, "dim")
    return ordering.sort(x, descending)


@spelt(np="sort")
def _numpy_sort(x: Value, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    return _sort(x, axis).values


@spelt(np="argsort")
def _numpy_argsort(x: Value, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    return _sort(x, axis).indices


spelt(torch="argsort")(lambda *args, **options: _sort(*args, **options).indices)
# A sort is a partition at every place.
spelt(np="partition")(lambda x, kth, axis=-1: _sort(x, axis).values)
spelt(np="argpartition")(lambda x, kth, axis=-1: _sort(x, axis).indices)


@spelt(torch="kthvalue")
def _kthvalue(x: Value, k: int, dim: Any = -1, keepdim: Any = False) -> Chosen:
    return Chosen(*(each[-1].keeping_dims(keepdim) for each in _topk(x, k, dim, largest=False)))


def _short(x: Value, name: str) -> int:
    """The width of a selection, for what a formula can do to nothing else."""
    if not isinstance(x.width, int) or x.among:
        unknown(as_typed(name))
    return x.width


@spelt("diff")
def _diff(x: Value, *, axis: Any = -1, dim: Any = -1) -> Any:
    check_axis(axis if dim == -1 else dim)
    _short(x, "diff")
    return x[1:] - x[:-1]


@spelt(np="median")
def _median(x: Value, axis: Any = None, *, keepdims: Any = False) -> Any:
    k, ranked = _short(x, "median"), _sort(x, axis).values
    middle = (ranked[k // 2] + ranked[(k - 1) // 2]) / 2
    return _where(np.isnan(ranked[-1]), math.nan, middle).keeping_dims(keepdims)


spelt(torch="unbind")(lambda x, dim=0: tuple(x[i] for i in range(_short(x, ".unbind"))))


@spelt("searchsorted")
def _searchsorted(x: Value, value: Operand, side: str = "left", *, right: bool = False) -> Any:
    """In a sorted row, the place is the count of what comes before it. NaN comes last."""
    if (value := x.trace.take(value)).is_row:
        refuse("a formula can search a row for one number only", OUTSIDE)
    if right or _chosen("side", side, "left", "right") == "right":
        before = (x <= value) | np.isnan(value)
    else:
        before = (x < value) | (np.isnan(value) & ~np.isnan(x))
    return _sum(before).copy(kind="int64", axes=value.axes)


@spelt(np="digitize")
def _digitize(x: Value, bins: Sequence[float], right: bool = False) -> Any:
    """Among a few constant edges. NaN lies beyond them all."""
    if isinstance(bins, Value) or list(bins) != sorted(bins):
        refuse("in a formula, the edges of bins are constants that rise", "np.searchsorted")
    passed = (cast(~(x <= edge if right else x < edge), "int64") for edge in map(plain, bins))
    return sum(passed)


spelt(torch="bucketize")(lambda x, boundaries, *, right=False: _digitize(x, boundaries, not right))


@spelt("isin")
def _isin(x: Value, test_elements: Operand) -> Any:
    if not isinstance(test_elements, Value) or (x.is_row and isinstance(test_elements.width, int)):
        return functools.reduce(np.logical_or, (x == each for each in test_elements))
    if x.is_row and x.trace.take(test_elements).is_row:
        refuse("a formula cannot compare each element of a row with each of another", OUTSIDE)
    return x == test_elements if x.is_row else np.any(x == test_elements)


# Elements by their ids


@spelt(np="take_along_axis take", torch="take_along_dim")
def _take(x: Value, indices: Operand, axis: Any = None, *, dim: Any = None) -> Value:
    check_axis(axis if dim is None else dim)
    if (ids := x.trace.take(indices)).is_row and (ids.is_boolean or not ids.is_integer):
        refuse(*NO_IDS)
    return x.copy()[indices]


spelt(torch="gather")(lambda x, dim, index, *, sparse_grad=False: _take(x, index, dim=dim))
spelt(torch="masked_select")(lambda x, mask: selected(x, x.trace.take(mask).condition))
spelt(np="putmask")(lambda x, mask, values: overwritten(x, _masked_fill(x, mask, values)))
spelt(np="copyto")(lambda x, src, *, where=True: overwritten(x, _masked_fill(x, where, src)))
spelt(torch="index_select")(lambda x, dim, index: _take(x, index, dim=dim))


@spelt(torch="scatter index_fill")
def _scatter(x: Value, dim: Any, index: Any, src: Operand = None, *, value: Operand = None) -> Any:
    """To one place, as for a label."""
    check_axis(dim, "dim")
    changed, new = x.copy(), x.trace.take(src if value is None else value)
    if isinstance(index, Value) and index.is_row:
        if index.width != 1:
            refuse(*NO_SCATTERS)
        index = index[0]
    changed[index] = new[0] if new.is_row else new
    return changed


spelt(torch="scatter_add")(
    lambda x, dim, index, src: x + _scatter(_full_like(x, 0), dim, index, src)
)
spelt(np="put_along_axis")(
    lambda x, ids, values, axis: overwritten(x, _scatter(x, axis, ids, values))
)
spelt(np="delete")(lambda x, obj, axis=None: x[_scatter(_full_like(x, 1, bool), axis, obj, False)])


@spelt(torch="one_hot")
def _one_hot(label: Value, num_classes: Operand = -1) -> Value:
    if not _is_width(num_classes):
        refuse("a formula's call says how wide its rows are", "num_classes=x.shape[-1]")
    row = Value(label.trace, as_node(0), True, kind="int64", width=num_classes.node.data)
    row[label] = 1
    return row


# PyTorch's functions of whole rows


def _torch_softmax(normalise: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
    def softmax(x: Value, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0) -> Any:
        check_axis(dim, "dim")
        x = _cast_if_given(x, dtype)
        return normalise(x if sign > 0 else -x)

    return softmax


spelt(torch="softmax")(_torch_softmax(softmaxes.softmax))
spelt(torch="softmin")(_torch_softmax(softmaxes.softmax, -1))
spelt(torch="log_softmax")(_torch_softmax(softmaxes.log_softmax))


@spelt(torch="normalize")
def _normalize(x: Value, p: Any = 2, dim: Any = 1, eps: Operand = 1e-12) -> Any:
    check_axis(dim, "dim")
    return x / _clip(_norm(x, p), eps)


@spelt(torch="cosine_similarity")
def _cosine_similarity(x: Value, x2: Value, dim: Any = 1, eps: Operand = 1e-8) -> Any:
    check_axis(dim, "dim")
    return _dot(x, x2) / _clip(_norm(x), eps) / _clip(_norm(x2), eps)


@spelt(torch="layer_norm")
def _layer_norm(
    x: Value,
    normalized_shape: Any,
    weight: Operand = None,
    bias: Operand = None,
    eps: Operand = 1e-5,
) -> Any:
    normed = _rms_norm(x - _mean(x), normalized_shape, weight, eps)
    return normed if bias is None else normed + bias


@spelt(torch="rms_norm")
def _rms_norm(x: Value, normalized_shape: Any, weight: Operand = None, eps: Operand = None) -> Any:
    if len(normalized_shape) != 1:
        refuse("a formula sees one row, which has one axis", "x.shape[-1:] as the shape")
    if eps is None:
        eps = 2.0**-52 if _float_type(x) == "float64" else 2.0**-23
    normed = x / np.sqrt(_mean(x * x) + eps)
    return normed if weight is None else normed * weight


def _loss(terms: Value, reduction: str) -> Any:
    if _chosen("reduction", reduction, "none", "sum", "mean") == "none":
        return terms
    return _sum(terms) if reduction == "sum" else _mean(terms)


def _only_defaults(**options: Any) -> None:
    for name, given in options.items():
        _chosen(name, given, None)


@spelt(torch="kl_div")
def _kl_div(
    x: Value, target: Value, *, reduction: str = "mean", log_target: bool = False, **rest: Any
) -> Any:
    _only_defaults(**rest)
    if reduction == "batchmean":
        refuse("a formula sees no batch", "reduction='sum', and the mean after the call")
    terms = np.exp(target) * (target - x) if log_target else _xlogy(target, target) - target * x
    return _loss(terms, reduction)


def _enter_loss(name: str, terms: Callable[..., Any]) -> None:
    """A loss on single elements. Its own options are the other parameters of `terms`."""
    own = inspect.signature(terms).parameters

    @spelt(torch=name)
    def loss(
        x: Value, target: Operand, weight: Operand = None, *, reduction: str = "mean", **rest: Any
    ) -> Any:
        _only_defaults(**{key: given for key, given in rest.items() if key not in own})
        if not name.startswith("binary"):  # the others' mean would be a weighted one
            _only_defaults(weight=weight)
        found = terms(x, target, **{key: given for key, given in rest.items() if key in own})
        return _loss(found if weight is None else weight * found, reduction)


def _huber(x: Value, target: Operand, delta: Operand = 1.0) -> Any:
    miss = abs(x - target)
    return _where(miss < delta, 0.5 * miss * miss, delta * (miss - 0.5 * delta))


def _smooth_l1(x: Value, target: Operand, beta: Operand = 1.0) -> Any:
    miss = abs(x - target)
    return _where(miss < beta, 0.5 * miss * miss / beta, miss - 0.5 * beta)


def _with_logits(x: Value, target: Operand, pos_weight: Operand = None) -> Any:
    scale = 1 if pos_weight is None else 1 + (pos_weight - 1) * target
    return (1 - target) * x + scale * np.logaddexp(0, -x)


_enter_loss("mse_loss", lambda x, target: np.square(x - target))
_enter_loss("l1_loss", lambda x, target: abs(x - target))
_enter_loss("huber_loss", _huber)
_enter_loss("smooth_l1_loss", _smooth_l1)
_enter_loss("binary_cross_entropy_with_logits", _with_logits)
_enter_loss(
    "binary_cross_entropy",
    lambda p, target: (target - 1) * _clip(np.log1p(-p), -100) - target * _clip(np.log(p), -100),
)


@spelt(torch="nll_loss")
def _nll_loss(
    log_p: Value,
    target: Operand,
    weight: Operand = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: Operand = 0.0,
    **rest: Any,
) -> Any:
    """The mean over no label, when the row's own is ignored, is NaN."""
    _only_defaults(**rest)
    _chosen("reduction", reduction, "none", "sum", "mean")
    trace, target = log_p.trace, log_p.trace.take(target)
    if weight is not None:
        weight = trace.take(weight)
        log_p = weight * log_p
    loss = -_sum(target * log_p) if target.is_row else -log_p[target]
    if isinstance(label_smoothing, Value) or label_smoothing:
        loss = (1 - label_smoothing) * loss - label_smoothing * _mean(log_p)
    if target.is_row:
        return loss
    if weight is not None and reduction == "mean":
        loss = loss / weight[target]
    ignored = node("is_ignored", target.index, trace.take(ignore_index).index)
    return np.where(Value(trace, ignored, False), math.nan if reduction == "mean" else 0, loss)


spelt(torch="cross_entropy")(
    lambda x, *args, **options: _nll_loss(softmaxes.log_softmax(x), *args, **options)
)
