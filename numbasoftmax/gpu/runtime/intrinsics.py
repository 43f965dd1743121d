"""A kernel's own Numba intrinsics, for the simulator.

An intrinsic's code generator runs with a builder that writes Python in place of LLVM's code. So
what is checked is the kernel's own PTX. This knows what `lab/ladder/warp.py` and exported kernels
need, and little more: anything else is a `NotImplementedError`.
"""

import functools
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import ml_dtypes
import numpy as np
from numba import typeof, types

from . import machine

_REGISTERS = {"h": "np.uint16", "r": "int", "f": "np.float32", "d": "np.float64"}
_STATEMENT = re.compile(r"(?:@(!?)(\w+)\s+)?([\w.:]+)\s+(.*)", re.DOTALL)
_ACCESS = re.compile(r"(ld|st)\.global[\w.:]*?(?:\.v([24]))?\.b32")
_ARITHMETIC = {
    r"ex2\.approx(\.ftz)?\.f32": "machine.special(np.exp2, {})",
    r"lg2\.approx(\.ftz)?\.f32": "machine.special(np.log2, {})",
    r"rcp\.\w+(\.ftz)?\.f32": "1 / {}",
    r"div\.\w+(\.ftz)?\.f\d\d": "{} / {}",
    r"add(\.rn)?\.f\d\d": "{} + {}",
    r"mul(\.rn)?\.f\d\d": "{} * {}",
    r"setp\.ne\.\w+": "{} != {}",
    r"cvt\.rn\.bf16\.f32": "np.array({}, ml_dtypes.bfloat16).view(np.uint16)[()]",
    r"mov\.b32": "np.uint32(int({}) | int({}) << 16).view(np.float32)",  # from its two halves
}


def is_intrinsic(value: Any) -> bool:
    """Whether `extending.intrinsic` made it, outside Numba itself."""
    return type(value).__name__ == "_Intrinsic" and not value.__module__.startswith("numba.")


def simulated(intrinsic: Any) -> Callable[..., Any]:
    """A Python function that does what the intrinsic's code does."""

    def run(*arguments: Any) -> Any:
        kinds: list[Any] = [
            (a.dtype, a.ndim) if isinstance(a, np.ndarray) else type(a) for a in arguments
        ]
        return _translated(intrinsic.__wrapped__, *kinds)(arguments)

    return run


@functools.lru_cache(maxsize=256)
def _translated(definition: Any, *kinds: Any) -> Callable[..., Any]:
    signature, emit = definition(None, *map(_numba_type, kinds))
    arguments = [_Value(f"args[{n}]") for n in range(len(kinds))]
    if isinstance(signature.args[0], types.BaseTuple):  # it takes *args
        arguments = [_Value("args")]
    builder = _Builder()
    result = emit(builder, builder, signature, arguments)
    lines = ["def run(args):", *builder.lines, f"return {result.text if result else None}"]
    scope = {"np": np, "ml_dtypes": ml_dtypes, "machine": machine, "read": _read, "write": _write}
    exec("\n    ".join(lines), scope)
    return scope["run"]  # type: ignore[return-value]


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, type):
        return typeof(kind())
    dtype, dimensions = kind
    return types.Array(getattr(types, dtype.name, types.uint16), dimensions, "C")  # or bfloat16


def _unknown(what: str) -> NoReturn:
    raise NotImplementedError(f"the simulator cannot run {what} in an intrinsic")


class _Value(NamedTuple):
    """An expression. With an `array` it is an index there, and so stands for a pointer."""

    text: str
    array: str = ""
    type: Any = None  # LLVM's, of a pointer that was cast


class _Builder:
    """It stands for Numba's context too."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.loaded: dict[_Value, _Value] = {}  # since the last store

    def __getattr__(self, name: str) -> NoReturn:
        _unknown(f"{name}()")

    def variable(self, text: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def make_array(self, kind: Any) -> Callable[..., Any]:
        return lambda _, __, array: SimpleNamespace(data=_Value("0", f"{array.text}.reshape(-1)"))

    def get_value_type(self, kind: Any) -> Any:
        return kind

    def gep(self, pointer: _Value, indices: Sequence[_Value]) -> _Value:
        return pointer._replace(text=f"{pointer.text} + int({indices[0].text})")

    def bitcast(self, pointer: _Value, kind: Any) -> _Value:
        return pointer._replace(type=kind) if pointer.array else _unknown("a bitcast of a number")

    def load(self, pointer: _Value) -> _Value:
        if pointer not in self.loaded:
            words = len(pointer.type.pointee.elements)
            text = f"read({pointer.array}, {pointer.text}, {words})"
            self.loaded[pointer] = _Value(self.variable(text))
        return self.loaded[pointer]

    def store(self, words: _Value, pointer: _Value) -> None:
        self.lines.append(f"write({pointer.array}, {pointer.text}, {words.text})")
        self.loaded.clear()

    def extract_value(self, values: _Value, place: int) -> _Value:
        return _Value(f"{values.text}[{place}]")

    def asm(
        self, kind: Any, text: str, constraints: str, values: Sequence[_Value], side_effect: bool
    ) -> _Value:
        letters, pointers = constraints.split(","), {}
        outputs = len(letters) - len(values)
        for number, value in enumerate(values, outputs):
            if letters[number].isdigit():  # the value with which that output starts
                number = int(letters[number])
            if value.array:
                pointers[f"r{number}"] = f"{value.array}, {value.text}"
            else:
                convert = _REGISTERS.get(letters[number][-1]) or _unknown(repr(letters[number]))
                self.lines.append(f"r{number} = {convert}({value.text})")
        for each in filter(None, (each.lstrip("{} \n") for each in text.split(";"))):
            negated, flag, name, rest = (
                _STATEMENT.fullmatch(each) or _unknown(repr(each))
            ).groups()
            if name != ".reg":
                line = _python(name, re.findall(r"\w+", rest.replace("$", "r")), pointers)
                self.lines.append(f"if {'not ' * bool(negated)}{flag}: {line}" if flag else line)
        self.loaded.clear()
        return _Value(self.variable(", ".join(f"r{n}" for n in range(outputs)) or "None"))


def _python(name: str, operands: list[str], pointers: dict[str, str]) -> str:
    """One PTX instruction."""
    if (access := _ACCESS.fullmatch(name)) and len(operands) == (words := int(access[2] or 1)) + 1:
        if access[1] == "ld":
            return f"{', '.join(operands[:-1])}, = read({pointers[operands[-1]]}, {words}, True)"
        return f"write({pointers[operands[0]]}, [{', '.join(operands[1:])}], True)"
    for form, text in _ARITHMETIC.items():
        if re.fullmatch(form, name) and text.count("{}") == len(operands) - 1:
            return f"{operands[0]} = {text.format(*operands[1:])}"
    _unknown(f"the PTX instruction {name}")


def _read(array: np.ndarray, first: int, words: int, in_memory: bool = False) -> list[int]:
    return array[_span(array, first, words, in_memory)].copy().view(np.uint32).tolist()


def _write(array: np.ndarray, first: int, words: Sequence[int], in_memory: bool = False) -> None:
    array[_span(array, first, len(words), in_memory)] = np.array(words, np.uint32).view(array.dtype)


def _span(array: np.ndarray, first: int, words: int, in_memory: bool) -> slice:
    """Registers have no address, but a vector in memory lies at a multiple of its size."""
    last = first + 4 * words // array.itemsize - 1
    if first < 0 or last >= array.size:
        raise IndexError(f"elements {first} to {last} do not all lie within {array.size}")
    if in_memory and (array.ctypes.data + first * array.itemsize) % (4 * words):
        raise ValueError(f"misaligned address: element {first} starts no {4 * words}-byte vector")
    return slice(first, last + 1)
