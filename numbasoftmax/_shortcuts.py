"""Plan a new size without the planner, when it takes the same branches as an earlier size did.

Planning takes half a millisecond, and nearly all of that work is the same for neighbouring sizes.
So when a planning function meets a second size, it runs once more with a `Size` in place of each.
Arithmetic on one adds a line to a shortcut, and a comparison adds a guard that it comes out the
same way. For a width of 1001,

    lambda width: ("peeled", width // 4) if width % 4 else ("whole", width // 4)

becomes

    def shortcut(a0):
        if type(a0) is not int: return
        v1 = a0 % 4
        if v1 == 0: return
        v2 = a0 // 4
        return ("peeled", v2)

Where a guard fails, the next shortcut is tried, and then the function itself. A use that cannot be
written down, as in `range`, `math.gcd` or a cache's key, guards on the size's exact value. The
shortcut is then still right, but serves fewer sizes.

A planner need not know of this, as long as it never asks for `type(size)`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")
MOST_FAMILIES, MOST_SHORTCUTS = 512, 64  # that are kept; and in each family
PATIENCE = 8  # writing one costs about so many plans, so they thin out where none is taken

_is_writing = ContextVar("is_writing", default=False)


@dataclasses.dataclass
class _Family:
    shortcuts: list[Callable[..., Any]] = dataclasses.field(default_factory=list)  # last used first
    outlines: set[Hashable] = dataclasses.field(default_factory=set)  # of the arguments so far
    misses: int = 0  # since a shortcut was last taken


@functools.lru_cache(maxsize=MOST_FAMILIES)
def _family(key: Hashable) -> _Family:
    return _Family()


forget_shortcuts = _family.cache_clear


def shortened(
    key: Hashable,
    function: Callable[..., Result],
    *arguments: Any,
    is_general: Callable[[Result], bool] = lambda _: True,
) -> Result:
    """`function(*arguments)`, by a shortcut of earlier calls with this `key` if one serves.

    The key and the arguments must decide the result, which is not None. Sizes are the integers
    beyond -1, 0 and 1, at any depth in tuples and dataclasses. A result that `is_general` denies
    depends on more, and gets no shortcut.
    """
    if _is_writing.get():  # this work becomes part of the caller's shortcut
        return function(*arguments)
    family = _family(key)
    shortcuts = family.shortcuts  # replaced and never changed, since threads share it
    for shortcut in shortcuts:
        if (result := shortcut(*arguments)) is not None:
            family.misses = 0
            if shortcut is not shortcuts[0]:
                family.shortcuts = [shortcut, *(s for s in shortcuts if s is not shortcut)]
            return result
    result = function(*arguments)
    if not is_general(result):
        return result
    if (outline := _outline(arguments)) not in family.outlines:  # most calls have one size
        family.outlines.add(outline)
        return result
    family.misses += 1
    worthwhile = family.misses <= PATIENCE or family.misses.bit_count() == 1
    if worthwhile and (new := _written(function, arguments, result)):
        family.shortcuts = [new, *shortcuts[: MOST_SHORTCUTS - 1]]
    return result


def _outline(value: Any) -> Hashable:
    """Enough to tell most values apart that differ in more than their sizes."""
    if parts := _parts_of(value):
        return tuple(map(_outline, parts))
    return value if isinstance(value, str | bool) else None


def _written(function: Callable[..., Any], arguments: tuple[Any, ...], result: Any) -> Any:
    """The shortcut for these arguments, checked against their `result`. None if anything is amiss:
    the function may hide a size in a closure, or ask of one what a `Size` cannot do."""
    tape, names = _Tape(), [f"a{place}" for place in range(len(arguments))]
    token = _is_writing.set(True)
    try:
        made = tape.source(function(*map(tape.stand_in, names, arguments)), result)
        body = "\n ".join([*tape.lines, f"return {made or tape.constant(result)}"])
        exec(f"def shortcut({', '.join(names)}):\n {body}", tape.constants)
        shortcut = tape.constants.pop("shortcut")
        return shortcut if shortcut(*arguments) == result else None
    except Exception:
        return None
    finally:
        _is_writing.reset(token)
        for size in tape.sizes:  # a cache may have kept it
            size.tape = None


def _is_size(value: Any) -> bool:
    return type(value) is int and abs(value) > 1


def _parts_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return value
    return tuple([getattr(value, name) for name in _fields(type(value))])


def _fields(kind: Any) -> tuple[str, ...]:
    """Those of a dataclass that is compared by them."""
    compared = kind.__eq__ is not object.__eq__
    return tuple(getattr(kind, "__dataclass_fields__", ())) if compared else ()


def _has_sizes(value: Any) -> bool:
    return _is_size(value) or any(map(_has_sizes, _parts_of(value)))


class _Differs(Exception):
    """The run on stand-ins gave another result than the run on integers."""


class _Tape:
    """The source of a shortcut, while it is being written."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}  # in order, each once
        self.constants: dict[str, Any] = {"new": tuple.__new__}
        self.sizes: list[Size] = []
        self.computed: dict[str, Size] = {}  # by expression
        self.given: dict[int, tuple[str, Any]] = {}  # the arguments' parts, by their stand-in's id

    def guard(self, condition: str, holds: bool) -> bool:
        self.lines[f"if {'not ' * holds}{condition}: return"] = None
        return holds

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def size(self, name: str, value: Any) -> "Size":
        self.sizes.append(Size(self, name, value))
        return self.sizes[-1]

    def compute(self, expression: str, value: Any) -> "Size":
        if expression not in self.computed:
            self.computed[expression] = size = self.size(f"v{len(self.sizes)}", value)
            self.lines[f"{size.name} = {expression}"] = None
        return self.computed[expression]

    def stand_in(self, name: str, value: Any) -> Any:
        """An argument with a `Size` for each size, and a guard on everything else."""
        if not _has_sizes(value):
            self.guard(f"{name} != {self.constant(value)}", False)
            return value
        kind = type(value)
        self.guard(f"type({name}) is not {self.constant(kind)}", False)
        if kind is int:
            return self.size(name, value)
        parts, fields = _parts_of(value), _fields(kind)
        names = [f"{name}_{place}" for place in range(len(parts))]
        if not (named := bool(fields) or hasattr(kind, "_fields")):
            self.guard(f"len({name}) != {len(parts)}", False)
        whole = ", ".join(f"{name}.{field}" for field in fields) + "," if fields else name
        self.lines[f"{', '.join(names)}, = {whole}"] = None
        parts = tuple(map(self.stand_in, names, parts))
        made = kind(*parts) if named else parts  # a `torch.Size` would take only integers
        if type(made) is kind:
            self.given[id(made)] = name, made
        return made

    def source(self, traced: Any, plain: Any) -> str | None:
        """An expression for a result, or None if it is `plain` whenever the guards pass."""
        if traced is plain:
            return None
        if type(traced) is Size and traced.tape:
            if traced.value != plain:
                raise _Differs
            return traced.name
        if id(traced) in self.given:
            return self.given[id(traced)][0]
        kind, ours, theirs = type(plain), _parts_of(traced), _parts_of(plain)
        if not ours or type(traced) is not kind or len(ours) != len(theirs):
            if traced != plain:  # which guards on any size inside
                raise _Differs
            return None
        if not any(parts := list(map(self.source, ours, theirs))):
            return None
        listed = "".join(f"{a or self.constant(b)}, " for a, b in zip(parts, theirs, strict=True))
        if kind is tuple:
            return f"({listed})"
        if isinstance(plain, tuple):
            return f"new({self.constant(kind)}, ({listed}))"
        return f"{self.constant(kind)}({listed})"


def _method(function: Any, form: str, neutral: int | None = None, reflected: bool = False) -> Any:
    """An operator of `Size`, written as `form`. A `neutral` operand changes nothing."""

    def method(self: "Size", *others: Any) -> Any:
        if others and type(others[0]) is int and others[0] == neutral:
            return self
        operands = (*others, self) if reflected else (self, *others)
        tape, numbers, texts = None, [], []
        for each in operands:
            live, number = (each.tape, each.value) if type(each) is Size else (None, each)
            if type(number) not in (int, bool, float):
                return function(*(x.exact() if x is self else x for x in operands))
            tape = tape or live
            numbers.append(number)
            texts.append(each.name if live else number)
        result = function(*numbers)
        if not tape:
            return result
        text = form.format(*(tape.constant(x) if type(x) is float else x for x in texts))
        return tape.guard(text, result) if type(result) is bool else tape.compute(text, result)

    return method


class Size:
    """A number on a tape. Once a guard holds it to one value, it leaves the tape."""

    __slots__ = ("name", "tape", "value")

    def __init__(self, tape: _Tape | None, name: str, value: Any) -> None:
        self.tape, self.name, self.value = tape, name, value

    def exact(self) -> Any:
        if self.tape:
            self.tape.guard(f"{self.name} != {self.value!r}", False)
            self.tape = None
        return self.value

    def __eq__(self, other: Any) -> bool:
        if type(other) is int and other == self.value:
            self.exact()
        return self is other or (other is not None and self._equals(other))

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.exact())

    def __index__(self) -> int:
        return operator.index(self.exact())

    def __float__(self) -> float:
        return float(self.exact())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return divmod(self.exact(), other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return divmod(other, self.exact())

    def __repr__(self) -> str:
        return repr(self.exact())

    __class__ = property(lambda self: type(self.value))  # for `isinstance`
    _equals = _method(operator.eq, "{} == {}")
    __lt__, __le__ = _method(operator.lt, "{} < {}"), _method(operator.le, "{} <= {}")
    __gt__, __ge__ = _method(operator.gt, "{} > {}"), _method(operator.ge, "{} >= {}")
    __neg__, __abs__ = _method(operator.neg, "-{}"), _method(abs, "abs({})")
    bit_length = _method(int.bit_length, "{}.bit_length()")


_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%"}
_SYMBOLS |= {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|"}
for _name, _symbol in _SYMBOLS.items():
    _how = (
        getattr(operator, f"__{_name}__"),
        f"{{}} {_symbol} {{}}",
        {"add": 0, "mul": 1}.get(_name),
    )
    setattr(Size, f"__{_name}__", _method(*_how))
    setattr(Size, f"__r{_name}__", _method(*_how, reflected=True))
