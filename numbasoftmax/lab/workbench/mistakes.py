"""An error in a user's code, in the user's terms: the name, the line, and what was meant."""

import builtins
import dis
import linecache
import math
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ...gpu.runtime.races import Line
from ...tracebacks import is_library

_PACKAGE = str(Path(__file__).parents[2])
# How Python and Numba each say that they do not know a name.
_UNKNOWN = re.compile(
    r"(?:global name|name(?= '\w+' is not defined)|[Vv]ariable|(?:Unknown|no) attribute) '(\w+)'"
)
# What to write, by what the error says.
_ADVICE = {
    r"[gs]etitem\(array\([^)]*\), (\w*Tuple\([^)]*)?float|only integers, slices|'[\w.]*float\d*' "
    r"object cannot be interpreted as an int": "An index is a float. Divide with //, not with /.",
    r">>> i?(and_?|or_?|xor|[lr]shift)\([^)]*float": "A float has no bits to mask or shift. Look "
    "above this line for a / that should be //.",
    r"function (local|shared)\.array": "The size of a local or shared array must be a constant. "
    "Write a number, or one of the kernel's settings, such as tile, with no arithmetic on it.",
    r"shfl\w*_sync\(\) (missing|takes|got)": "A shuffle takes a mask, a value, and a lane or a "
    "distance, but no width. Write cuda.shfl_xor_sync(0xFFFFFFFF, value, distance).",
    r"(all|any|eq|ballot)_sync\(\) (missing|takes|got)": "A vote takes a mask and a condition. "
    "Write cuda.ballot_sync(0xFFFFFFFF, condition).",
}
_ON_A_TILE = re.compile(r">>> (\w+)\(.*(Tile\(|float\d+x\d+)")


class CompileError(TypeError):
    """What Numba refused, in the user's terms."""


def describe(error: Exception, parts: Iterable[Any]) -> str:
    """What to write instead, if that is known; the error; and the user's line that it is about."""
    if found := misspelt(error, parts):
        return found
    if isinstance(error, CompileError):
        return str(error)
    text = "\n".join([f"{type(error).__name__}: {error}".strip(), *getattr(error, "__notes__", ())])
    text = re.sub(r"\x1b\[[\d;]*m", "", text)  # Numba colours its errors
    advice = [words for sign, words in _ADVICE.items() if re.search(sign, text)]
    if call := _ON_A_TILE.search(text):
        instead = _instead(call[1], parts) or "The kernel language has no such function."
        advice.append(f"Functions of math and NumPy take no tiles or vectors. {instead}")
    place = _compiled_line(error, text) or _python_line(error)
    # The overloads that Numba tried, and the calls that it was in, fill a screen.
    text = re.split(r"There are \d+ candidate implementations|\nDuring: ", text)[0]
    lines = re.sub(r"Failed in .* pipeline \(step: .*\)\n", "", text).splitlines()
    return "\n".join(line for line in (*advice, *lines, place) if line.strip())


def cannot_compile(error: Exception) -> bool:
    return isinstance(error, CompileError) or bool(_compiled_line(error, str(error)))


def _compiled_line(error: Exception, text: str) -> str:
    """Numba names the lines of some errors. Of the rest, its frames hold them, innermost last."""
    places = [(name, int(n)) for name, n in re.findall(r"During: .* at (.+) \((\d+)\)", text)]
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if str(frame.f_globals.get("__name__")).endswith(".typeinfer"):
            locations = (getattr(value, "loc", None) for value in frame.f_locals.values())
            places += [(each.filename, each.line) for each in locations if each]
    places = [place for place in places if linecache.getline(*place)]
    users = [place for place in places if not place[0].startswith(_PACKAGE)]
    for file, number in users or places:
        return f"line {number}: {linecache.getline(file, number).strip()}"
    return ""


def _python_line(error: Exception) -> str:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_library(frame.f_globals.get("__name__")):
            return str(Line(frame.f_code, line))
    return ""


def _instead(name: str, parts: Iterable[Any]) -> str:
    """How to get a function such as `exp`, in the language that these parts are written in."""
    used = [f.__globals__.get(n) for f in _reached(parts, set()) for n in names_used(f.__code__)]
    homes = [str(getattr(each, "__module__", getattr(each, "__name__", ""))) for each in used]
    if (lanes := "numbasoftmax.lab.ladder.lanes") in homes and hasattr(import_module(lanes), name):
        return f"Write lanes.{name}."
    for device in ("numbasoftmax.cpu", "numbasoftmax.gpu"):
        if any(home.startswith(device) for home in homes):
            has = hasattr(import_module(f"{device}.language"), name)
            return f"Write {name}(...), after: from {device}.language import {name}" if has else ""
    return f"Write math.{name}, after: import math" if hasattr(math, name) else ""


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
                        return f"{problem}\n{Line(code, line)}"
    return ""


@contextmanager
def explained(parts: Iterable[Any]) -> Iterator[None]:
    """A misspelt name becomes a `NameError`, and Numba's error a `CompileError`, with its line."""
    try:
        yield
    except Exception as error:
        if found := misspelt(error, parts):
            raise NameError(found) from None
        if cannot_compile(error):
            raise CompileError(describe(error, parts)) from None
        raise


def names_used(code: CodeType) -> set[str]:
    """The globals and attributes that it and its inner functions look up."""
    return {name for each in _codes(code) for name in each.co_names}


def is_gpu_code(body: Any) -> bool:
    """Whether a function asks `cuda` which thread it is, as every kernel must."""
    names = names_used(body.__code__) if isinstance(body, FunctionType) else set()
    return "cuda" in names and not names.isdisjoint(("grid", "threadIdx", "blockIdx", "laneid"))


def uses_atomics(parts: Iterable[Any]) -> bool:
    return any("atomic" in names_used(each.__code__) for each in _reached(parts, set()))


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
        if instead := _instead(name, [function]):
            return f"{problem} {instead}"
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
        if is_library(part.__module__) or part.__module__ == "builtins":
            continue
        if isinstance(part, type):
            members = [getattr(part, name) for name in vars(part) if name[0] != "_"]
            yield from _reached(members, seen)
        else:
            yield part
            names = sorted(names_used(part.__code__))
            yield from _reached([part.__globals__.get(name) for name in names], seen)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)
