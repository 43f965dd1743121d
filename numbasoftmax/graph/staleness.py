"""Whether a function still computes what it did when it was traced.

A later cell may change a constant, a helper or a closure. Each name that the function can reach is
watched, which takes far less than tracing again. What can change in place is not watched: a
function that reaches a list or an object is traced at every call.
"""

import numbers
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

Watch = tuple[Callable[[], Any], Any]  # how to look at something, and what it was
_LIBRARIES = ("numpy", "math", "builtins", "numbasoftmax")
_FIXED = (numbers.Number, str, bytes, np.generic, np.ufunc, range, type(None))


def watches(function: Any) -> list[Watch] | None:
    """None when the function reaches something that may change unseen."""
    found: list[Watch] = []
    seen: set[int] = set()

    def watch(look: Callable[[], Any], names: set[str]) -> bool:
        found.append((look, value := look()))
        return visit(value, names)

    def visit(value: Any, names: set[str]) -> bool:
        if isinstance(value, tuple | frozenset):
            return all(visit(item, names) for item in value)
        if isinstance(value, ModuleType):
            if _is_library(value.__name__):
                return True
            scope, names = vars(value), set(names)
            mine = names & scope.keys()
            return all(watch(partial(scope.get, name), names - mine) for name in mine)
        if hasattr(type(value), "definition"):  # another formula
            value = value.definition.function
        if isinstance(value, BuiltinFunctionType):  # not a method of something that changes
            return isinstance(value.__self__, ModuleType) and _is_library(value.__self__.__name__)
        if isinstance(value, _FIXED) or id(value) in seen:
            return True
        if not isinstance(value, FunctionType):
            return callable(value) and _is_library(
                vars(value).get("__module__") if hasattr(value, "__dict__") else None
            )
        if _is_library(value.__globals__.get("__name__")):
            return True
        seen.add(id(value))
        names = _names_in(value.__code__)
        found.append((partial(getattr, value, "__code__"), value.__code__))
        looks = [partial(value.__globals__.get, name) for name in names & value.__globals__.keys()]
        looks += [partial(_contents, cell) for cell in value.__closure__ or ()]
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        fixed = visit(defaults, names) and not names & {"globals", "getattr", "eval", *vars(value)}
        return fixed and all(watch(look, names) for look in looks)

    return found if visit(function, set()) else None


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES and "random" not in str(module)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
