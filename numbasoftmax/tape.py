"""Write down what a function does with its integers, as a shortcut: see `shortcuts.py`.

The function runs with a `_Size` in place of each size. Arithmetic on one adds a line to the tape,
and a comparison adds a guard that it comes out the same way. So for a width of 1001,

    lambda width: ("peeled", width // 4) if width % 4 else ("whole", width // 4)

becomes

    def shortcut(a0):
        if type(a0) is not int: return
        v1 = a0 % 4
        if v1 == 0: return
        v2 = a0 // 4
        return ("peeled", v2)

A use that cannot be written down, as in `range`, `math.gcd` or a cache's key, guards on the size's
exact value. The shortcut is then still right, but serves fewer sizes.
"""

import operator
from collections.abc import Callable
from typing import Any


def written(function: Callable[..., Any], arguments: tuple[Any, ...], result: Any) -> Any:
    """The shortcut for these arguments, checked against their `result`. None if anything is amiss:
    the function may hide a size in a closure, or ask of one what a `_Size` cannot do."""
    tape, names = _Tape(), [f"a{place}" for place in range(len(arguments))]
    try:
        made = tape.source(function(*map(tape.stand_in, names, arguments)), result)
        body = "\n ".join([*tape.lines, f"return {made or tape.constant(result)}"])
        exec(f"def shortcut({', '.join(names)}):\n {body}", tape.constants)
        shortcut = tape.constants.pop("shortcut")
        return shortcut if shortcut(*arguments) == result else None
    except Exception:
        return None
    finally:
        for size in tape.sizes:  # a cache may have kept it
            size.tape = None


def _is_size(value: Any) -> bool:
    return type(value) is int and abs(value) > 1


def parts_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return value
    return tuple([getattr(value, name) for name in _fields(type(value))])


def _fields(kind: Any) -> tuple[str, ...]:
    """Those of a dataclass that is compared by them."""
    compared = kind.__eq__ is not object.__eq__
    return tuple(getattr(kind, "__dataclass_fields__", ())) if compared else ()


def _has_sizes(value: Any) -> bool:
    return _is_size(value) or any(map(_has_sizes, parts_of(value)))


class _Differs(Exception):
    """The run on stand-ins gave another result than the run on integers."""


class _Tape:
    """The source of a shortcut, while it is being written."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}  # in order, each once
        self.constants: dict[str, Any] = {"new": tuple.__new__}
        self.sizes: list[_Size] = []
        self.computed: dict[str, _Size] = {}  # by expression
        self.given: dict[int, tuple[str, Any]] = {}  # the arguments' parts, by their stand-in's id

    def guard(self, condition: str, holds: bool) -> bool:
        self.lines[f"if {'not ' * holds}{condition}: return"] = None
        return holds

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def size(self, name: str, value: Any) -> "_Size":
        self.sizes.append(_Size(self, name, value))
        return self.sizes[-1]

    def compute(self, expression: str, value: Any) -> "_Size":
        if expression not in self.computed:
            self.computed[expression] = size = self.size(f"v{len(self.sizes)}", value)
            self.lines[f"{size.name} = {expression}"] = None
        return self.computed[expression]

    def stand_in(self, name: str, value: Any) -> Any:
        """An argument with a `_Size` for each size, and a guard on everything else."""
        if not _has_sizes(value):
            self.guard(f"{name} != {self.constant(value)}", False)
            return value
        kind = type(value)
        self.guard(f"type({name}) is not {self.constant(kind)}", False)
        if kind is int:
            return self.size(name, value)
        parts, fields = parts_of(value), _fields(kind)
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
        if type(traced) is _Size and traced.tape:
            if traced.value != plain:
                raise _Differs
            return traced.name
        if id(traced) in self.given:
            return self.given[id(traced)][0]
        kind, ours, theirs = type(plain), parts_of(traced), parts_of(plain)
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
    """An operator of `_Size`, written as `form`. A `neutral` operand changes nothing."""

    def method(self: "_Size", *others: Any) -> Any:
        if others and type(others[0]) is int and others[0] == neutral:
            return self
        operands = (*others, self) if reflected else (self, *others)
        tape, numbers, texts = None, [], []
        for each in operands:
            live, number = (each.tape, each.value) if type(each) is _Size else (None, each)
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


class _Size:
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
    setattr(_Size, f"__{_name}__", _method(*_how))
    setattr(_Size, f"__r{_name}__", _method(*_how, reflected=True))
