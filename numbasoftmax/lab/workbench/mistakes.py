"""An error in a user's code, in the user's terms: the name, the line, and what was meant."""

import builtins
import dis
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = ("numba", "numpy", "contextlib", "math", "scipy", "torch", "builtins")
# How Python and Numba each say that they do not know a name.
_UNKNOWN = re.compile(
    r"(?:global name|name(?= '\w+' is not defined)|[Vv]ariable|(?:Unknown|no) attribute) '(\w+)'"
)


def describe(error: Exception, parts: Iterable[Any]) -> str:
    """The error, and the last line of the user's that it passed through."""
    if found := misspelt(error, parts):
        return found
    text = "\n".join([f"{type(error).__name__}: {error}".strip(), *getattr(error, "__notes__", ())])
    text = re.sub(r"\x1b\[[\d;]*m", "", text)  # Numba colours its errors
    # The overloads that Numba tried fill a screen. The call before them and the line after say it.
    text = re.sub(
        r"(?s)There are \d+ candidate implementations:.*?(?=^File |\Z)", "", text, flags=re.M
    )
    if re.search(r"[gs]etitem\(array\([^)]*\), (\w*Tuple\([^)]*)?float", text):
        text = f"An index is a float. Divide with //, and not with /.\n{text}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
            return f"{text}\nin {frame.f_code.co_name}: {_line(frame.f_code, line)}"
    return text


def misspelt(error: Exception, parts: Iterable[Any]) -> str:
    """If the error is about a name that these functions or classes use, where they use it."""
    names = _UNKNOWN.findall(str(error))
    for function in _reached(parts, set()):
        for code in _codes(function.__code__):
            for before, step in pairwise(dis.get_instructions(code)):
                said = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                loads = step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST"
                for name in (name for name in names if loads and name in said):
                    owner = function.__globals__.get(str(before.argval))
                    if problem := _unknown(name, step.opname, owner, function, code):
                        line = (step.positions and step.positions.lineno) or code.co_firstlineno
                        return (
                            f"{problem}\nin {function.__name__}, line {line}: {_line(code, line)}"
                        )
    return ""


@contextmanager
def explained(parts: Iterable[Any]) -> Iterator[None]:
    """A misspelt name becomes a `NameError` that shows its line."""
    try:
        yield
    except Exception as error:
        if found := misspelt(error, parts):
            raise NameError(found) from None
        raise


def names_used(code: CodeType) -> set[str]:
    """The globals and attributes that it and its inner functions look up."""
    return {name for each in _codes(code) for name in each.co_names}


def _unknown(name: str, load: str, owner: Any, function: FunctionType, code: CodeType) -> str:
    """What is wrong with this use of a name, or "" if it is sound."""
    if load in ("LOAD_ATTR", "LOAD_METHOD"):
        if owner is not None and hasattr(owner, name):
            return ""
        whose = f"{owner.__name__} has" if isinstance(owner, ModuleType) else "There is"
        problem, known = f"{whose} no attribute {name!r}.", [] if owner is None else dir(owner)
    elif load == "LOAD_GLOBAL":
        if name in function.__globals__ or hasattr(builtins, name):
            return ""
        problem = f"The name {name!r} is not defined."
        known = [*code.co_varnames, *function.__globals__, *dir(builtins)]
    else:
        problem, known = f"The name {name!r} is read before it is set.", list(code.co_varnames)
    near = get_close_matches(name, [each for each in known if each != name], 1)
    return problem + "".join(f" Did you mean {each!r}?" for each in near)


def _reached(parts: Iterable[Any], seen: set[int]) -> Iterator[FunctionType]:
    for part in parts:
        part = getattr(part, "py_func", part) if callable(part) else part
        if id(part) in seen or not isinstance(part, type | FunctionType):
            continue
        seen.add(id(part))
        if str(part.__module__).partition(".")[0] in (*_LIBRARIES, "numbasoftmax"):
            continue
        if isinstance(part, type):
            yield from _reached(
                [getattr(part, name) for name in vars(part) if name[0] != "_"], seen
            )
        else:
            yield part
            names = sorted(names_used(part.__code__))
            yield from _reached([part.__globals__.get(name) for name in names], seen)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _line(code: CodeType, number: int) -> str:
    return linecache.getline(code.co_filename, number).strip()
