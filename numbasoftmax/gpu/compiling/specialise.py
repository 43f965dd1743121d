"""Copy a kernel and the functions that it calls, with some of their global names rebound."""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from .. import instructions

_LIBRARIES = ("numpy", "numba", "math", instructions.__name__)


def specialise(
    kernel: Any, names: Mapping[str, Any], wrap: Callable[[FunctionType], Any] = lambda f: f
) -> FunctionType:
    """`names` holds settings, and replacements for functions or operations, by name.

    Each function that the kernel calls goes through `wrap`. An operation's class becomes a module
    of such functions, since Numba resolves a module's attributes when it compiles.
    """
    copies: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        value = getattr(value, "py_func", value)  # a `cuda.jit` function
        is_function = isinstance(value, FunctionType) and not _is_library(value.__module__)
        is_operation = isinstance(value, type) and {"summarise", "compute"} & set(dir(value))
        if not (is_function or is_operation):
            return value
        if id(value) not in copies:
            if is_function:
                copy(value, wrap)
            else:
                module = copies[id(value)] = ModuleType(value.__name__)
                members = (m for m in inspect.getmembers(value) if not m[0].startswith("_"))
                vars(module).update((name, convert(member)) for name, member in members)
        return copies[id(value)]

    def copy(function: FunctionType, finish: Callable[[FunctionType], Any]) -> Any:
        scope, code = dict(function.__globals__), function.__code__
        cells = tuple(CellType(convert(cell.cell_contents)) for cell in function.__closure__ or ())
        clone = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
        copies[id(function)] = finish(clone)
        for name in _names_in(code) & (scope.keys() | names.keys()):
            scope[name] = convert(names.get(name, scope.get(name)))
        return clone

    return copy(getattr(kernel, "py_func", kernel), lambda f: f)


def _is_library(module: str | None) -> bool:
    return any(module == name or str(module).startswith(f"{name}.") for name in _LIBRARIES)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
