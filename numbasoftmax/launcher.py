"""A launcher: the few lines of Python that repeat a call, on other arrays and numbers.

The first call of its kind runs on stand-ins for its arguments. Whatever depends on types, shapes
and strides is worked out then, once. Whatever depends on values or addresses becomes a line. For
`softmax(x, temperature=t)` on a GPU, the result is, in short:

    def softmax(x, axis, temperature, ...):
        if not (temperature >= 0): return otherwise(x, axis, temperature, ...)
        address_1 = address_of(x)
        if not (address_1 & 15 == 0): return otherwise(x, axis, temperature, ...)
        out_2 = allocate(x)
        queue([stream(x), 0, address_1, address_of(out_2), *numbers(temperature)])
        return out_2

Its checks come first, and write nothing. Where one fails, `otherwise` tries an earlier launcher,
or writes a new one, which is also how a bad value gets its error.

Sizes are constants of a launcher and no part of its source, so all shapes share one `exec`. The
constants are plain data, so a shortcut can work them out for a new shape: see `_shortcuts.py`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from ._shortcuts import Size
from .arrays import Layout, kind_of
from .layout import Shape

MOST_SOURCES = 1024  # whose code is kept
MOST_ITEMS = 32  # in a tuple whose items have stand-ins of their own. A longer one is data
_NUMBERS = int, float, bool, Size


class Later(NamedTuple):
    """The call that makes a constant which is not plain data, such as a closure over sizes."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Draft(NamedTuple):
    """A launcher's source and constants."""

    source: str
    constants: tuple[Any, ...]
    is_general: bool  # every size came from the layouts of the arguments

    def launcher(self, otherwise: Callable[..., Any]) -> Any:
        """The function. Its `source` is there to be read."""
        constants = [
            each.function(*each.arguments) if type(each) is Later else each
            for each in self.constants
        ]
        function = _compiled(self.source)(otherwise, *constants)
        function.source = self.source
        return function


class Launcher:
    """One that is being written. It holds no stand-in, so the first call's arrays die with it."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        self.name, self.parameters = name, ", ".join(parameters)
        self.otherwise = f"return otherwise({self.parameters})"
        self.checks: list[str] = []
        self.work: list[str] = []  # allocations and launches, and what needs their results
        self.constants: dict[str, Any] = {}
        self.computed: dict[str, str] = {}  # the variable that `once` gave each expression
        self.made: dict[str, tuple[str, Layout]] = {}  # each new array's origin and layout
        self.count, self.is_general = 0, True

    def variable(self, hint: str) -> str:
        self.count += 1
        return f"{hint}_{self.count}"

    def constant(self, value: object, hint: str = "constant") -> str:
        self.constants[name := self.variable(hint)] = value
        return name

    def later(self, hint: str, function: Callable[..., Any], *arguments: Any) -> str:
        """A constant that is `function(*arguments)`."""
        return self.constant(Later(function, arguments), hint)

    def text(self, value: Any) -> str:
        """An expression for a stand-in, a constant, or a tuple or list of those."""
        kind = type(value)
        if kind in STAND_INS:
            return value.name
        if kind is tuple or kind is list:
            items = "".join([f"{self.text(each)}, " for each in value])
            return f"({items})" if kind is tuple else f"[{items}]"
        if value is None or kind is str or (kind in _NUMBERS and value in (0, 1, -1)):
            return repr(value)
        return self.constant(value)

    def call(self, function: Callable[..., Any], *arguments: Any) -> str:
        """An expression that calls the function."""
        hint = getattr(function, "__name__", "").strip("_")
        name = self.constant(function, hint if hint.isidentifier() else "function")
        return f"{name}({', '.join(map(self.text, arguments))})"

    def add(self, line: str, late: bool = True) -> None:
        """A line of the work, or else of the checks."""
        (self.work if late else self.checks).append(line)

    def assign(self, hint: str, expression: str, late: bool) -> str:
        self.add(f"{(name := self.variable(hint))} = {expression}", late)
        return name

    def once(self, hint: str, function: Callable[[Any], Any], array: "Array") -> str:
        """A variable for `function(array)`, such as its address."""
        if (key := f"{hint} {array.name}") not in self.computed:
            expression = f"{self.constant(function, f'{hint}_of')}({array.name})"
            self.computed[key] = self.assign(hint, expression, array.late)
        return self.computed[key]

    def require(self, condition: str) -> None:
        """Serve only the calls for which this holds."""
        if (line := f"if not ({condition}): {self.otherwise}") not in self.checks:
            self.checks.append(line)

    def require_same(self, setting: ContextVar[Any]) -> None:
        """Serve only the calls that are made under the present value of a setting."""
        if setting.name not in self.computed:
            self.computed[setting.name] = read = self.constant(setting.get, setting.name)
            value = self.constant(setting.get())
            self.require(f"{read}() is {value} or {read}() == {value}")

    def stand_in(
        self, name: str, example: Any, late: bool = False, layout: Layout | None = None
    ) -> "Variable":
        """For the variable of this name, which holds `example` in the first call."""
        if type(example) in _NUMBERS or isinstance(example, np.number | np.bool_):
            return Number(self, name, example, late)
        if not layout and (kind := kind_of(example)):
            layout = kind.layout(kind.signature(example))
            self.is_general = self.is_general and not layout.shape
        return (
            Array(self, name, example, late, layout)
            if layout
            else Variable(self, name, example, late)
        )

    def array(self, given: Any) -> "Array":
        """A stand-in as it is, and a real array as a constant."""
        return given if type(given) is Array else self.stand_in(self.constant(given), given)  # type: ignore[return-value]

    def new_array(self, hint: str, expression: str, like: "Array", layout: Layout) -> "Array":
        made = Array(self, self.assign(hint, expression, True), None, True, layout)
        made.origin = like.origin or like
        self.made[made.name] = made.origin.name, made.origin.layout
        return made

    def draft(self, results: Any) -> Draft:
        body = "\n        ".join([*self.checks, *self.work, f"return {self.text(results)}"])
        source = (
            f"def make(otherwise, {', '.join(self.constants)}):\n"
            f"    def {self.name}({self.parameters}):\n        {body}\n"
            f"    return {self.name}\n"
        )
        return Draft(source, tuple(self.constants.values()), self.is_general)


@functools.lru_cache(maxsize=MOST_SOURCES)
def _compiled(source: str) -> Callable[..., Any]:
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<numbasoftmax launcher>", "exec"), scope)
    return scope.pop("make")


class Variable:
    """A stand-in for anything, of which only the type is the same in every call.

    It is `late` if it exists only once the launcher's work has begun.
    """

    __slots__ = ("example", "late", "launcher", "name")

    def __init__(self, launcher: Launcher, name: str, example: Any, late: bool) -> None:
        self.launcher, self.name, self.example, self.late = launcher, name, example, late

    def __repr__(self) -> str:
        return repr(self.example)

    def __format__(self, form: str) -> str:
        return format(self.example, form)


class Array(Variable):
    """A stand-in for an array. One that the launcher makes has no example, and has an `origin`:
    the argument on whose device and stream it lies."""

    __slots__ = ("layout", "origin", "whole")

    def __init__(
        self, launcher: Launcher, name: str, example: Any, late: bool, layout: Layout
    ) -> None:
        self.launcher, self.name, self.example, self.late = launcher, name, example, late
        self.layout = self.whole = layout  # they differ for a `view`
        self.origin: Array | None = None

    shape = property(lambda self: self.layout.shape)
    strides = property(lambda self: self.layout.strides)
    dtype = property(lambda self: self.layout.dtype)
    device = property(lambda self: self.layout.device)
    ndim = property(lambda self: len(self.layout.shape))

    @property
    def address(self) -> str:
        """An expression for that of its first element."""
        return self.launcher.once("address", self.layout.kind.address, self)

    def remainder(self, modulus: int) -> int:
        """That of its address, which the launcher then requires. New arrays are aligned."""
        if self.late:
            return 0
        found = self.layout.kind.address(self.example) % modulus
        self.launcher.require(f"{self.address} % {modulus} == {found}")
        return found


def _operator(function: Callable[..., Any], form: str) -> Callable[..., Any]:
    """A method of `Number`. Arithmetic adds a line, and a comparison requires the same outcome."""

    def method(self: "Number", *others: Any) -> Any:
        launcher, result = self.launcher, function(self.example, *map(_plain, others))
        text = form.format(self.name, *map(launcher.text, others))
        late = self.late or _any_late(others)
        if function not in _TESTS:
            return Number(launcher, launcher.assign("number", text, late), result, late)
        assert not late, "a launcher cannot turn back once its work has begun"
        launcher.require(text if result else f"not {text}")
        return bool(result)

    return method


_TESTS = {bool, operator.eq, operator.lt, operator.le, operator.gt, operator.ge}


class Number(Variable):
    """A stand-in for a number, which computes and compares as one."""

    __slots__ = ()
    __class__ = property(lambda self: type(self.example))  # for `isinstance`

    def exact(self) -> Any:
        """Its value. The launcher then serves no other."""
        self.launcher.require(f"repr({self.name}) == {self.launcher.constant(repr(self))}")
        return self.example

    def __float__(self) -> float:
        return float(self.exact())

    def __index__(self) -> int:
        return operator.index(self.exact())

    def __hash__(self) -> int:
        return hash(self.exact())

    __bool__, __eq__ = _operator(bool, "{}"), _operator(operator.eq, "{} == {}")
    __lt__, __le__ = _operator(operator.lt, "{} < {}"), _operator(operator.le, "{} <= {}")
    __gt__, __ge__ = _operator(operator.gt, "{} > {}"), _operator(operator.ge, "{} >= {}")
    __neg__, __abs__ = _operator(operator.neg, "-{}"), _operator(abs, "abs({})")
    __round__ = _operator(round, "round({})")
    __add__ = __radd__ = _operator(operator.add, "{} + {}")
    __mul__ = __rmul__ = _operator(operator.mul, "{} * {}")
    __sub__ = _operator(operator.sub, "{} - {}")
    __rsub__ = _operator(lambda own, other: other - own, "{1} - {0}")
    __truediv__ = _operator(operator.truediv, "{} / {}")
    __rtruediv__ = _operator(lambda own, other: other / own, "{1} / {0}")


STAND_INS = frozenset([Variable, Array, Number])


def example(value: Any) -> Any:
    """What a stand-in holds in the first call; anything else as it is. Rely only on its type."""
    if type(value) in STAND_INS:
        return value.example
    return tuple(map(example, value)) if type(value) is tuple and launcher_of(value) else value


def _plain(value: Any) -> Any:
    """An argument of a line that the launcher runs at each call, so no shortcut need guard it."""
    return value.value if type(value) is Size else example(value)


def launcher_of(values: Sequence[Any]) -> Launcher | None:
    """The one that is being written, if there is a stand-in among the values."""
    for each in values:
        if type(each) in STAND_INS:
            return each.launcher
        if type(each) is tuple and len(each) <= MOST_ITEMS and (found := launcher_of(each)):
            return found
    return None


def _any_late(values: Sequence[Any]) -> bool:
    return any(type(each) in STAND_INS and each.late for each in values)


def on_host(function: Callable[..., Any], *arguments: Any, layout: Layout | None = None) -> Any:
    """`function(*arguments)`, at every call: a check of values, or something computed from them.

    It must write nothing. It runs before any launch, unless it needs the result of one. If it
    returns an array, a `layout` that is known beforehand makes a new shape quicker to plan.
    """
    if not (launcher := launcher_of(arguments)):
        return function(*arguments)
    call, late = launcher.call(function, *arguments), _any_late(arguments)
    if any(type(each) in STAND_INS and each.late and each.example is None for each in arguments):
        return launcher.stand_in(launcher.assign("result", call, late), None, late, layout)
    if (result := function(*map(_plain, arguments))) is None:
        return launcher.add(call, late)
    return launcher.stand_in(launcher.assign("result", call, late), result, late, layout)


def in_turn(function: Callable[..., Any], *arguments: Any) -> None:
    """`function(*arguments)`, at every call, after the launches so far."""
    if launcher := launcher_of(arguments):
        launcher.add(launcher.call(function, *arguments))
    else:
        function(*arguments)


def view(array: Array, shape: Shape, strides: Shape) -> Array:
    """A stand-in's memory in another shape, as an operand. Strides count elements."""
    part = Array(array.launcher, array.name, array.example, array.late, array.whole)
    part.layout, part.origin = array.layout._replace(shape=shape, strides=strides), array.origin
    return part
