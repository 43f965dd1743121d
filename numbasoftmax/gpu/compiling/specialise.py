"""Copy a kernel and the functions that it calls, with some of their global names rebound."""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from .. import instructions
from ..values import EachEarlierRound, Unrolled

_LIBRARIES = ("numpy", "numba", "math", instructions.__name__)


def specialise(
    kernel: Any,
    names: Mapping[str, Any],
    wrap: Callable[[FunctionType], Any] = lambda f: f,
    twin: Callable[[Any], Any] = lambda value: value,
) -> FunctionType:
    """`names` holds settings, and replacements for functions or operations, by name.

    Each function that the kernel calls goes through `wrap`. An operation's class becomes a module
    of such functions, since Numba resolves a module's attributes when it compiles. `twin` may
    replace any other value, whatever its name.
    """
    earlier: list[_Copier] = []
    for settings in names.get("EARLIER", ()):
        earlier.append(_Copier({**names, **dict(settings)}, wrap, twin, list(earlier)))
    return _Copier(names, wrap, twin, earlier).copy(getattr(kernel, "py_func", kernel), lambda f: f)


class _Copier:
    """Makes the functions of one round."""

    def __init__(
        self, names: Mapping[str, Any], wrap: Any, twin: Any, earlier: list["_Copier"]
    ) -> None:
        self.names, self.wrap, self.twin, self.earlier = names, wrap, twin, earlier
        self.copies: dict[int, Any] = {}

    def convert(self, value: Any) -> Any:
        if isinstance(value, EachEarlierRound):
            step = self.names.get(value.step.__name__, value.step)
            return self.in_turn([copier.convert(step) for copier in self.earlier])
        if isinstance(value, Unrolled):
            times = self.copy(value.times, lambda f: f)()
            return self.in_turn([self.convert(value.step)] * times) or self.convert(_unchanged)
        value = getattr(value, "py_func", value)  # a `cuda.jit` function
        is_function = isinstance(value, FunctionType) and not _is_library(value.__module__)
        is_operation = isinstance(value, type) and {"reduce", "compute"} & set(dir(value))
        if not (is_function or is_operation):
            return self.twin(value)
        if id(value) not in self.copies:
            if is_function:
                self.copy(value, self.wrap)
            else:
                module = self.copies[id(value)] = ModuleType(value.__name__)
                members = (m for m in inspect.getmembers(value) if not m[0].startswith("_"))
                vars(module).update((name, self.convert(member)) for name, member in members)
        return self.copies[id(value)]

    def copy(self, function: FunctionType, finish: Callable[[FunctionType], Any]) -> Any:
        scope, code = dict(function.__globals__), function.__code__
        cells = tuple(CellType(self.convert(c.cell_contents)) for c in function.__closure__ or ())
        clone = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
        self.copies[id(function)] = finish(clone)
        for name in _names_in(code) & (scope.keys() | self.names.keys()):
            scope[name] = self.bound(name, scope.get(name), _names_in(code))
        return clone

    def bound(self, name: str, value: Any, used: set[str]) -> Any:
        """What a global name stands for. In `gl.LOWEST`, the module's member is rebound too."""
        if isinstance(value, ModuleType) and value.__name__.startswith("numbasoftmax."):
            module, members = ModuleType(value.__name__), vars(value)
            for each in used & members.keys():
                vars(module)[each] = self.convert(self.names.get(each, members[each]))
            return module
        return self.convert(self.names.get(name, value))

    def in_turn(self, steps: list[Any]) -> Any:
        """One function that runs them all. It is a tree, since Numba recurses along a chain."""
        if len(steps) < 2:
            return steps[0] if steps else None
        earlier, later = steps[: len(steps) // 2], steps[len(steps) // 2 :]
        first = self.in_turn(earlier)
        second = first if later == earlier else self.in_turn(later)

        def both(params: Any, carry: Any) -> Any:
            return second(params, first(params, carry))

        return self.wrap(both)


def _unchanged(params: Any, carry: Any) -> Any:
    return carry


def _is_library(module: str | None) -> bool:
    return any(module == name or str(module).startswith(f"{name}.") for name in _LIBRARIES)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
