"""Whether a function still computes what it did when it was recorded.

A later cell may change a constant, a helper or an attribute. Watching each of them takes far less
than recording again. So this follows every name in the function's bytecode, and accepts only what
it knows to be constant or pure. A function that reaches anything else, such as a list, the clock or
a random generator, cannot be watched, and is recorded at every call.
"""

import builtins
import dis
import functools
import inspect
import sys
from collections import namedtuple
from collections.abc import Callable
from fractions import Fraction
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from . import spelling

_CONSTANT = {int, float, complex, bool, str, bytes, range, Fraction, type(None), type(...)}
_PURE_BUILTINS = """abs all any bool dict divmod enumerate filter float frozenset int isinstance len
    list map max min pow print range reversed round set slice sorted str sum tuple zip
    AssertionError NotImplementedError RuntimeError TypeError ValueError"""
_PURE_NUMPY = "arange array asarray dtype errstate finfo full iinfo isscalar ones zeros"
_PURE = {id(getattr(builtins, name)) for name in _PURE_BUILTINS.split()}
_PURE |= {id(getattr(np, name)) for name in _PURE_NUMPY.split()}
_PURE_PYTORCH = ("arange", "finfo", "full", "iinfo", "no_grad", "ones", "tensor", "zeros")
_PURE_MODULES = ("math", "cmath", "_operator", "_functools")
_FIELDS = MemberDescriptorType, type(namedtuple("Named", "field").field)  # type: ignore[attr-defined]
_PLAIN_LOOKUPS = [
    each.__getattribute__ for each in (object, type, tuple, ModuleType, SimpleNamespace)
]
_MISSING = object()


class _Read(NamedTuple):
    """A variable from outside, and the attributes that follow it, as in `config.model.scale`."""

    name: str
    is_global: bool  # or else in a closure
    attributes: tuple[str, ...] = ()


def watcher(function: Any, formula_type: type) -> Callable[[], bool]:
    """A quick test of whether all that the function reaches is as it is now.

    It is never true if something may change unseen. An instance of `formula_type` stands for its
    `function`.
    """
    tests: dict[str, None] = {}  # in order, each once
    objects: dict[str, Any] = {"missing": _MISSING}  # that the tests name
    visited: set[int] = set()

    def named(value: Any) -> str:
        known = (name for name, each in objects.items() if each is value)
        objects[name := next(known, f"object{len(objects)}")] = value
        return name

    def watch_attribute(owner: Any, name: str) -> Any:
        tests[f"{named(owner)}.{name} is {named(value := getattr(owner, name))}"] = None
        return value

    def watch_entry(table: dict[str, Any], name: str) -> Any:
        value = table.get(name, _MISSING)
        tests[f"{named(table)}.get({name!r}, missing) is {named(value)}"] = None
        return value

    def is_watched(value: Any) -> bool:
        if type(value) in (tuple, frozenset):
            return all(map(is_watched, value))
        if isinstance(value, formula_type):
            value = value.function  # type: ignore[attr-defined]
        if _is_fixed(value) or id(value) in visited:
            return True
        if type(value) is not FunctionType or package_of(value) in ("numpy", "numbasoftmax"):
            return False
        visited.add(id(value))
        reads = reads_of(watch_attribute(value, "__code__"))
        if reads is None or not is_watched(watch_attribute(value, "__defaults__")):
            return False
        tables = watch_attribute(value, "__kwdefaults__") or {}, vars(value)
        entries = [watch_entry(table, name) for table in tables for name in table]
        return all(map(is_watched, entries)) and all(follow(value, read) for read in reads)

    def follow(reader: FunctionType, read: _Read) -> bool:
        if read.is_global:
            value = watch_entry(reader.__globals__, read.name)
            value = getattr(builtins, read.name, None) if value is _MISSING else value
        elif read.name in (shared := reader.__code__.co_freevars):
            cell = (reader.__closure__ or ())[shared.index(read.name)]
            try:
                value = watch_attribute(cell, "cell_contents")
            except ValueError:  # it is not assigned yet
                return False
        else:  # a local variable that an inner function shares
            return True
        for name in read.attributes:
            if _is_fixed(value):
                break
            if not _is_plain_attribute(value, name):
                return False
            value = watch_attribute(value, name)
        return is_watched(value) or _is_seeded(value, reader)

    if not is_watched(function):
        return lambda: False
    exec(_compiled(" and ".join(tests) or "True"), objects)
    return objects.pop("is_unchanged")


@functools.lru_cache(maxsize=256)
def _compiled(test: str) -> CodeType:
    """One expression takes a fifth of the time of a loop over its parts."""
    source = f"""
def is_unchanged():
    try:
        return {test}
    except (AttributeError, ValueError):  # something was deleted
        return False
"""
    return compile(source, "<numbasoftmax watcher>", "exec")


def _is_fixed(value: Any) -> bool:
    """Whether it is a constant, or a library's function whose result its arguments decide."""
    if type(value) in _CONSTANT or id(value) in _PURE or type(value) is type(np.sum):
        return True
    if isinstance(value, np.number | np.bool_ | np.dtype):
        return True
    if _is_from_pytorch(value):
        return True
    if isinstance(value, type):
        return issubclass(value, np.number | np.bool_) and value.__module__ == "numpy"
    if isinstance(value, np.ufunc):  # one of objects alone calls a Python function
        return not all("O" in loop for loop in value.types)
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType) and value.__self__.__name__ in _PURE_MODULES
    is_ours = type(value) is FunctionType and package_of(value) == "numbasoftmax"
    return is_ours and "seed" not in value.__code__.co_varnames


def _is_seeded(value: Any, caller: FunctionType) -> bool:
    """Whether it is the library's `sample`, in a function that passes a seed by that keyword."""
    is_ours = type(value) is FunctionType and package_of(value) == "numbasoftmax"
    keywords = (each for each in caller.__code__.co_consts if type(each) is tuple)
    return is_ours and value.__name__ == "sample" and any("seed" in each for each in keywords)


def _is_from_pytorch(value: Any) -> bool:
    """Whether it is one of PyTorch's types, or one of its functions that a formula may use."""
    if type(value).__module__ == "torch":
        return type(value).__name__ == "dtype"
    if any(value is getattr(sys.modules.get("torch"), name, _MISSING) for name in _PURE_PYTORCH):
        return value is not _MISSING
    if not isinstance(value, FunctionType | BuiltinFunctionType):
        return False
    module = package_of(value) if isinstance(value, FunctionType) else str(value.__module__)
    return (
        module.partition(".")[0] == "torch" and spelling.find("torch", value.__name__) is not None
    )


def package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__", function.__module__)).partition(".")[0]


def _is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether reading it runs no code, as a property or `__getattr__` would."""
    stored = inspect.getattr_static(owner, name, _MISSING)
    if stored is _MISSING or type(owner).__getattribute__ not in _PLAIN_LOOKUPS:
        return False
    is_own = isinstance(owner, ModuleType | FunctionType) and vars(owner).get(name) is stored
    return is_own or isinstance(stored, _FIELDS) or not hasattr(type(stored), "__get__")


@functools.lru_cache(maxsize=1024)
def reads_of(code: CodeType) -> frozenset[_Read] | None:
    """What the code and its inner functions read from outside. None if it imports or has state."""
    reads: list[_Read] = []
    follows_read = False
    for step in dis.get_instructions(code):
        op, name = step.opname, step.argval
        is_attribute = op in ("LOAD_ATTR", "LOAD_METHOD")
        if op in ("IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "LOAD_BUILD_CLASS"):
            return None
        if op == "STORE_DEREF" and name in code.co_freevars:
            return None
        if is_attribute and name.startswith("__"):  # such as `__globals__`, which leads anywhere
            return None
        if is_attribute and follows_read:
            reads[-1] = reads[-1]._replace(attributes=(*reads[-1].attributes, name))
        elif op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            reads.append(_Read(name, op != "LOAD_DEREF"))
            follows_read = True
        elif op != "EXTENDED_ARG":
            follows_read = False
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if (theirs := reads_of(inner)) is None:
                return None
            reads += theirs
    return frozenset(reads)
