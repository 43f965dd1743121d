"""Run a formula once on stand-ins for its arguments, and record what it computes."""

import inspect
import linecache
import math
import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from .nodes import Node, as_node, equal, node, where
from .primitives import CALL, FUNCTIONS

MOST_STEPS = 500
_BITWISE = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor")}
_BITWISE["invert"] = "logical_not"
_ON_CONDITIONS = dict.fromkeys(("add", "maximum"), "logical_or")
_ON_CONDITIONS |= dict.fromkeys(("multiply", "minimum"), "logical_and")
_NAMED = [name for name, each in FUNCTIONS.items() if each.binding == CALL]
_ALLOWED = (
    "arithmetic, comparisons, x[i], x.size, ns.softmax, log_softmax, logsumexp or expectation, or "
    f"np.{', '.join(_NAMED)}, square, isfinite, isnan, sum, max, min or mean"
)
_INSTEAD = {
    "var": "np.mean((x - np.mean(x)) ** 2)",
    "std": "np.sqrt(np.mean((x - np.mean(x)) ** 2))",
    "norm": "np.sqrt(np.sum(x * x))",
    "prod": "np.exp(np.sum(np.log(x)))",
    "any": "np.sum(condition) > 0",
    "all": "np.sum(~condition) == 0",
    "count_nonzero": "np.sum(x != 0)",
    "sign": "np.where(x > 0, 1, np.where(x < 0, -1, 0))",
    "isinf": "np.abs(x) == np.inf",
    "reciprocal": "1 / x",
    "log2": "np.log(x) / np.log(2)",
    "exp2": "2 ** x",
    **dict.fromkeys(("dot", "matmul", "inner", "vdot"), "np.sum(x * y)"),
    **dict.fromkeys(("shape", "len"), "x.size"),
    **dict.fromkeys(("zeros_like", "ones_like", "full_like"), "a plain number, which broadcasts"),
    **dict.fromkeys(("astype", "dtype"), "nothing: dtype= in the call sets the result's type"),
    **dict.fromkeys(
        ("sort", "argsort", "partition", "median"), "a threshold, as in np.where(x > t, x, 0)"
    ),
    **dict.fromkeys(("argmax", "argmin"), "np.where(x == np.max(x), ...)"),
}


class TooLarge(ValueError, TypeError):
    """A formula past a stated limit: too much of what is allowed."""


def _users_frames() -> Iterator[FrameType]:
    """Of the formula and its helpers, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Trace.run.__code__:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("numbasoftmax.graph", "numbasoftmax.ops", "numpy")):
            yield frame
        frame = frame.f_back


def refuse(problem: str, instead: str, kind: type[Exception] = TypeError) -> NoReturn:
    place = ""
    if frame := next(_users_frames(), None):
        file, number = frame.f_code.co_filename, frame.f_lineno
        line = linecache.getline(file, number, frame.f_globals).strip()
        place = f'\n  File "{file}", line {number}, in {frame.f_code.co_name}\n    {line}'.rstrip()
    raise kind(f"{problem}. Instead, write {instead}{place}")


def _unknown(name: str, shown: str) -> NoReturn:
    refuse(f"a formula cannot use {shown}", _INSTEAD.get(name) or f"it with {_ALLOWED}")


class Trace:
    """One run of a formula. It learns the names of the variables from the formula's frames."""

    def __init__(self) -> None:
        self.labels: dict[Node, str] = {}
        self.frames: set[FrameType] = set()
        self.temperature: Node | None = None
        self.steps = 0

    def run(self, function: Callable[..., Any], /, *rows: Any, **values: Any) -> Any:
        try:
            return function(*rows, **values)
        finally:
            self.learn_names()
            self.frames.clear()

    def learn_names(self) -> None:
        for frame in self.frames:
            for name, value in frame.f_locals.items():
                if isinstance(value, Value) and value.node.args and name.strip("_"):
                    self.labels.setdefault(value.node, name)

    def record(self, result: Node, is_row: bool, axes: int | None = None) -> "Value":
        self.steps += 1
        if self.steps > MOST_STEPS:
            problem = f"a formula may have up to {MOST_STEPS} steps, and this one has more"
            refuse(problem, "fewer turns of a loop, or two formulas", TooLarge)
        self.learn_names()
        self.frames = set(_users_frames())
        return Value(self, result, is_row, axes)

    def take(self, given: Any) -> "Value":
        if isinstance(given, Value):
            if given.trace is not self:
                refuse("this value was kept from another run of a formula", "it as an argument")
            return given
        number = given[()] if isinstance(given, np.ndarray) and not given.ndim else given
        if not isinstance(number, numbers.Real | np.bool_):
            problem = f"a formula cannot compute with this {type(given).__name__} from outside"
            refuse(problem, "it as an argument: positional for a row, keyword-only for a number")
        return Value(self, as_node(number), False)


def _in_place(ufunc: np.ufunc) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: ufunc(self, other, out=None if self.axes is None else self)


class Value(np.lib.mixins.NDArrayOperatorsMixin):
    """What a formula sees in place of a row or a number.

    `axes` is the `ndim` of the array that NumPy would have here, or None for a scalar. It decides
    what `+=` does: an array changes under all its names, and a scalar is replaced.
    """

    __slots__ = ("axes", "is_row", "node", "trace")

    def __init__(self, trace: Trace, value: Node, is_row: bool, axes: int | None = None) -> None:
        self.trace, self.is_row, self.axes = trace, is_row, 1 if is_row else axes
        spreads = is_row and value.per_row and not value.boolean
        self.node = node("spread", value) if spreads else value

    def __repr__(self) -> str:
        return f"<a formula's {'row' if self.is_row else 'number'}>"

    @property
    def number(self) -> Node:
        """As a float: True is 1."""
        value = self.node
        if value.boolean:  # an element of a row of conditions is NaN for an index outside it
            value = value.args[0] if value.op == "greater" and value.data else where(value, 1, 0)
        return node("spread", value) if self.is_row and value.per_row else value

    @property
    def truth(self) -> Node:
        return self.node if self.node.boolean else node("not_equal", self.node, 0)

    @property
    def index(self) -> Node:
        """A row value or a constant, as an integer."""
        if self.node.is_constant and self.node.data == int(self.node.data):
            return node("position", data=int(self.node.data))
        if self.node.op != "value":
            refuse(
                "an index is an integer or a keyword-only argument", "`*, i` among the arguments"
            )
        return node("integer", data=self.node.data)

    def copy(self) -> "Value":
        """The same value, which a change in place to this one does not reach."""
        return Value(self.trace, self.node, self.is_row, self.axes)

    def keeping_dims(self, keepdims: Any) -> "Value":
        """A reduction's result, which `keepdims` makes an array of one element."""
        return Value(self.trace, self.node, self.is_row, 1) if keepdims else self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **options: Any) -> Any:
        name, (target, *_) = ufunc.__name__, options.pop("out", [None])
        if method != "__call__" or options:
            _unknown("", f"np.{name}.{method}" if method != "__call__" else f"options of np.{name}")
        args = [self.trace.take(each) for each in given]
        result = _broadcast(_elementwise(name, args), args)
        return result if target is None else _overwritten(target, result)

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__, __ipow__ = _in_place(np.bitwise_xor), _in_place(np.power)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = {"amax": "max", "amin": "min"}.get(function.__name__, function.__name__)
        if name in ("sum", "max", "min", "mean") and args[:1] and args[0] is self:
            return self._reduced(name, *args[1:], **options)
        if name == "where" and len(args) == 3:
            condition, yes, no = values = [self.trace.take(each) for each in args]
            chosen = where(condition.truth, yes.number, no.number)
            if yes.node.boolean and no.node.boolean:
                chosen = chosen > 0
            return _broadcast(chosen, values, otherwise=0)
        if name == "clip":
            return _clipped(self.trace, *args, **options)
        if name == "size" and len(args) == 1 and not options:
            return self.size
        if name == "copy" and len(args) == 1:
            return Value(self.trace, self.node, self.is_row, self.axes or 0)
        _unknown(name, f"np.{name}{' in this way' * (name == 'where')}")

    def _reduced(
        self, name: str, axis: Any = None, *more: Any, keepdims: Any = 0, **rest: Any
    ) -> "Value":
        check_axis(axis)
        if more or rest:
            _unknown("", f"options of {name}, other than axis and keepdims")
        if not self.is_row:
            result = self.number if name in ("max", "min") else self.number + 0  # never -0.0
        elif name in ("max", "min"):
            result = node("max", self.number) if name == "max" else -node("max", -self.number)
        else:
            result = node("sum", self.number) / (node("size") if name == "mean" else 1)
        if self.node.boolean and name in ("max", "min"):
            result = result > 0
        return self.trace.record(result, False).keeping_dims(keepdims and self.axes)

    def sum(self, *args: Any, **options: Any) -> "Value":
        return self._reduced("sum", *args, **options)

    def max(self, *args: Any, **options: Any) -> "Value":
        return self._reduced("max", *args, **options)

    def min(self, *args: Any, **options: Any) -> "Value":
        return self._reduced("min", *args, **options)

    def mean(self, *args: Any, **options: Any) -> "Value":
        return self._reduced("mean", *args, **options)

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> "Value":
        return _clipped(self.trace, self, min, max, **options)

    @property
    def size(self) -> "Value":
        return self.trace.record(node("size") if self.is_row else as_node(1), False)

    def __getitem__(self, index: Any) -> "Value":
        fixed = isinstance(index, numbers.Integral) and not isinstance(index, bool)
        if not self.is_row or not (
            fixed or (isinstance(index, Value) and index.node.op == "value")
        ):
            refuse(
                "a formula can index only a row, and only by an integer or a keyword-only argument",
                "x[i] with `*, i` among the arguments, or np.where to choose several elements",
            )
        place = node("position", data=int(index)) if fixed else self.trace.take(index).index
        element = node("pick", self.number, place)
        if self.node.boolean:
            element = node("greater", element, 0, data="element")
        return self.trace.record(element, False)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        refuse("a formula cannot assign to elements", "x = np.where(condition, new, x)")

    def __bool__(self) -> NoReturn:
        problem = "a formula cannot branch on its values, with if, while, and, or, min or max"
        refuse(problem, "np.where(condition, a, b), & and |, np.minimum or np.maximum")

    def __float__(self) -> NoReturn:
        problem = "a formula's values are not Python numbers, as math, range, int and float need"
        refuse(problem, "NumPy's function, such as np.exp, and loops of a fixed length")

    __int__ = __index__ = __round__ = __float__

    def __iter__(self) -> NoReturn:
        refuse("a formula cannot loop over a row", "np.sum, np.max or arithmetic on the whole row")

    def __len__(self) -> NoReturn:
        _unknown("len", "len")

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        _unknown("", "a function that needs a real array")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _unknown(name, f".{name}")


def check_axis(axis: Any) -> None:
    if isinstance(axis, Value) or axis not in (None, 0, -1, (0,), (-1,)):
        refuse(f"a formula sees one row, which has no axis {axis}", "axis= in the formula's call")


def _broadcast(result: Node, args: Sequence[Value], otherwise: int | None = None) -> Value:
    """A function's result on elements. With no axis among the arguments, it has `otherwise`."""
    axes = 1 if any(arg.axes for arg in args) else otherwise
    return args[0].trace.record(result, any(arg.is_row for arg in args), axes)


def _overwritten(target: Any, result: Value) -> Value:
    """`out=target`, which is also what `+=` does to an array. It fails where NumPy's would."""
    instead = "it with a plain =, as in total = total + x"
    if not isinstance(target, Value):
        refuse("a formula cannot write to an array from outside", instead)
    if result.trace.take(target).axes is None:
        refuse("out= takes an array, and this is one number", instead)
    if result.is_row > target.is_row or (result.axes and not target.axes):
        refuse("a number cannot grow into a row in place", instead)
    if target.node.boolean and not result.node.boolean:
        refuse("a condition cannot become a number in place", instead)
    kept = result.node if target.node.boolean else result.number
    target.node = Value(result.trace, kept, target.is_row).node
    return target


def _elementwise(name: str, args: Sequence[Value]) -> Node:
    first = args[0].number
    if name == "square":
        return first * first
    if name == "positive":
        return first
    if name == "isnan":
        return node("not_equal", first, first)
    if name == "isfinite":
        return node("absolute", first) < math.inf
    if name in _BITWISE:
        return node(_BITWISE[name], *map(_as_condition, args))
    if all(arg.node.boolean for arg in args):
        if name == "absolute":
            return args[0].node
        name = _ON_CONDITIONS.get(name, name)
    if name == "power" and args[0].axes and args[1].node is as_node(0.5):
        return node("sqrt", first)  # as NumPy does for an array. It differs at -inf and -0.0
    op = "absolute" if name == "fabs" else name
    if op not in FUNCTIONS:
        _unknown(name, f"np.{name}")
    return node(op, *(arg.truth if op.startswith("logical") else arg.number for arg in args))


def _as_condition(value: Value) -> Node:
    """An argument of &, |, ^ or ~. A call checks that such a row value is boolean."""
    if value.node.op == "value":
        return node("not_equal", value.node, 0, data="bits")
    if not value.node.boolean:
        refuse("&, | and ~ combine conditions, not numbers", "(a > 0) & (b > 0), in brackets")
    return value.node


def _clipped(trace: Trace, *args: Any, **options: Any) -> Value:
    given = inspect.signature(np.clip).bind(*args, **options).arguments
    bounds = [given.pop(f"a_{name}", given.pop(name, None)) for name in ("min", "max")]
    if given.keys() != {"a"}:
        _unknown("", "options of np.clip")
    ends = (
        end if bound is None else bound
        for bound, end in zip(bounds, (-math.inf, math.inf), strict=True)
    )
    values = [trace.take(each) for each in (given["a"], *ends)]
    return _broadcast(node("clip", *(value.number for value in values)), values)


def tempered(x: Value, temperature: Any) -> Value:
    """`x / temperature` for a softmax, in which the maxima share the mass at 0."""
    trace, divisor = x.trace, x.trace.take(temperature)
    t = divisor.number
    if divisor.is_row:
        refuse("a temperature is one number a row", "x / t for a row of them")
    if t.is_constant and not 0 <= t.data < math.inf:
        raise ValueError(f"temperature is {t.data}, but must be finite and not negative")
    if t.is_constant and t.data == 1:
        return x
    if t.op in ("value", "constant") and trace.temperature in (None, t):
        trace.temperature = t
        return trace.record(node("tempered", x.number, node("temperature", t)), True)
    # A kernel has a hook for one temperature. Any other costs a round.
    gap = x.number - node("detach", node("max", x.number))
    frozen = where(equal(t, 0), where(equal(gap, 0), 0, -math.inf), math.nan)
    return trace.record(where(t > 0, gap / t, frozen), True)
