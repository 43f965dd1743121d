"""A user's device code, as the notebook defines it at this moment.

A later cell may change a constant or a helper, and compiled code would not notice. So compiled code
is kept under the state of all that its source reaches.
"""

import inspect
import pickle
from collections.abc import Hashable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...compile_thread import imported
from ...gpu.compiling.specialise import specialise
from ..problems import Problem
from .mistakes import names_used

_CONSTANTS = (int, float, str, tuple, np.generic, np.ndarray)
# `source` would put an edit on the disk as its original, and `scales` lets wide rows skip `write`.
_LEFT_OUT = ("source", "scales")
_EDITS = "_numbasoftmax_edits"  # in a notebook's globals, where no import can overwrite them
_copies: dict[Any, Any] = {}
_compiled_from: WeakKeyDictionary[Any, tuple[Any, ...]] = WeakKeyDictionary()


def replaces_helper(function: FunctionType) -> FunctionType:
    """Make this notebook's kernels call it in place of the ladder's helper of the same name."""
    function.__globals__.setdefault(_EDITS, {})[function.__name__] = function
    return function


def helper_edits(kernel: FunctionType) -> dict[str, FunctionType]:
    """Those that it calls, at any depth. A later plain definition counts as the edit."""
    scope, called = kernel.__globals__, set()
    edits = {
        name: getattr(scope[name], "py_func", scope[name]) if _is_users(scope.get(name)) else edit
        for name, edit in scope.get(_EDITS, {}).items()
    }
    if edits:
        specialise(kernel, edits, lambda function: called.add(function.__name__))
    return {name: edit for name, edit in edits.items() if name in called}


def recompile(value: Any, seen: set[int] | None = None) -> None:
    """Numba freezes the globals of an `njit` function. Compile again those that are out of date."""
    function, seen = getattr(value, "py_func", value), set() if seen is None else seen
    if id(value) in seen or not isinstance(function, FunctionType) or not _is_users(function):
        return
    seen.add(id(value))
    for inner in _reached(function).values():
        if callable(inner):
            recompile(inner, seen)
    is_compiled = type(value).__name__ == "CPUDispatcher"
    if is_compiled and _compiled_from.get(value) != (state := state_of(function)):
        value.recompile()
        _compiled_from[value] = state


def redefined(problem: Problem | None) -> str:
    """The name of its reference, if the notebook now has other code under that name; or ""."""
    old = problem and getattr(problem.function, "function", problem.function)
    if not isinstance(old, FunctionType) or old.__qualname__ != old.__name__:
        return ""
    new = old.__globals__.get(old.__name__)
    new = getattr(new, "function", new)
    return old.__name__ if isinstance(new, FunctionType) and _text(new) != _text(old) else ""


def _text(function: FunctionType) -> tuple[Any, ...]:
    """What it says, wherever it stands."""
    code, defaults = function.__code__, (function.__defaults__, function.__kwdefaults__)
    return code.co_code, code.co_consts, code.co_names, repr(defaults)


def state_of(*parts: Any) -> tuple[Any, ...]:
    """The code and constants that these functions or classes reach now."""
    seen: set[int] = set()
    return tuple(each for part in parts for each in _state(part, set(), seen))


def snapshot(edit: Any) -> Any:
    """A copy of a CPU operation that nothing changes, since the CPU keeps kernels by class."""
    state = state_of(edit)
    if state not in _copies:
        _copies[state] = _copy(edit, {})
    return _copies[state]


def _state(value: Any, names: set[str], seen: set[int]) -> Iterator[Any]:
    """`names` are those that the code which reached the value may look up in it."""
    value = getattr(value, "py_func", value) if callable(value) else value
    if isinstance(value, _CONSTANTS):
        yield _bytes(value)
    elif id(value) in seen:
        yield getattr(value, "__code__", None)
    elif not _is_users(value):
        yield value if isinstance(value, Hashable) else id(value)
    elif isinstance(value, ModuleType):
        for name in sorted(names & vars(value).keys()):
            yield from _state(vars(value)[name], names - {name}, seen)
    else:
        seen.add(id(value))
        if isinstance(value, FunctionType):
            names = names_used(value.__code__)
            yield value.__code__, _bytes(value.__defaults__)
        for name, inner in _reached(value).items():
            yield value.__name__, name
            yield from _state(inner, names, seen)


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Helpers need no decorator: each is inlined."""
    if id(value) in copies or isinstance(value, ModuleType) or not _is_users(value):
        return copies.get(id(value), value)
    if inspect.isclass(value):
        copies[id(value)] = made = type(value.__name__, (), {})
        for name, member in _reached(value).items():
            setattr(made, name, _copy(member, copies))
        return made
    code, scope = value.__code__, dict(value.__globals__)
    cells = tuple(CellType() for _ in code.co_freevars)
    copies[id(value)] = clone = FunctionType(code, scope, value.__name__, value.__defaults__, cells)
    scope |= {name: _copy(inner, copies) for name, inner in _reached(value).items()}
    for name, cell in zip(code.co_freevars, cells, strict=True):
        cell.cell_contents = scope[name]
    return imported("numbasoftmax.cpu.compiling.compiler").inline(clone)


def _reached(value: Any) -> dict[str, Any]:
    """A class's members, or what a function takes from around it."""
    if inspect.isclass(value):
        members = inspect.getmembers(value)
        return {name: m for name, m in members if name[0] != "_" and name not in _LEFT_OUT}
    code, scope = value.__code__, value.__globals__
    cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
    outer = {name: scope[name] for name in sorted(names_used(code) & scope.keys())}
    return outer | {name: cell.cell_contents for name, cell in cells}


def _is_users(value: Any) -> bool:
    if not isinstance(value, type | FunctionType | ModuleType):
        return False
    home = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(home).partition(".")[0] not in ("numbasoftmax", "numba", "numpy", "math", "builtins")


def _bytes(constant: Any) -> bytes:
    """Unlike `==`, they tell 1 from 1.0, and take arrays and NaN."""
    return pickle.dumps(constant)
