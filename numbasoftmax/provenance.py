"""What compiled code was made from, as text for its key on disk. None means that nobody can say.

Modules load at different times, so a file's text is known to be the running code only if the file
has not been touched since the package was imported. After an edit, the process leaves the disk
alone.
"""

import functools
import hashlib
import inspect
import os
from importlib import import_module
from typing import Any

_ROOT = os.path.dirname(__file__) + os.sep
# The folders that each kind of kernel does not depend on.
_IGNORED = {
    "cpu": ("gpu", "lab", "torch"),
    "gpu": ("cpu", "lab", "torch"),
    "ladder": ("cpu", "lab/bench", "torch"),
}
# Those of Numba's settings that change the code that it writes.
_SETTINGS = (
    "BOUNDSCHECK",
    "CUDA_DEBUGINFO_DEFAULT",
    "CUDA_ENABLE_NRT",
    "DEBUGINFO_DEFAULT",
    "DEBUG_JIT",
    "DEBUG_NRT",
    "EXTEND_VARIABLE_LIFETIMES",
    "FORCE_CUDA_CC",
    "OPT",
)


def _stamps() -> dict[str, tuple[int, int, int]]:
    """Of each source file. Even an edit that is undone changes them."""
    stamps = {}
    for folder, inner, names in os.walk(_ROOT):
        inner[:] = filter("__pycache__".__ne__, inner)
        for path in (os.path.join(folder, name) for name in names if name.endswith(".py")):
            try:
                status = os.stat(path)
            except OSError:  # an editor's lock file is a link to nothing
                continue
            stamps[_relative(path)] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


def _relative(path: str) -> str:
    return path.removeprefix(_ROOT).replace(os.sep, "/")


_AT_IMPORT = _stamps()


@functools.cache
def _files(kind: str) -> list[str]:
    ignored = tuple(f"{folder}/" for folder in _IGNORED[kind])
    return sorted(name for name in _AT_IMPORT if not name.startswith(ignored))


@functools.cache
def _digest(kind: str) -> str | None:
    digest = hashlib.sha256()
    try:
        for name in _files(kind):
            with open(_ROOT + name, "rb") as file:
                digest.update(repr((name, file.read())).encode())
    except OSError:
        return None
    return digest.hexdigest() if _files(kind) else None  # a frozen program has no source


def _numba() -> str:
    numba, llvmlite = import_module("numba"), import_module("llvmlite")
    settings = [getattr(numba.config, name, None) or 0 for name in _SETTINGS]
    return f"{numba.__version__} {llvmlite.__version__} {settings}"


_numba_at_first = functools.cache(_numba)  # functions that it has lowered since then are kept


def of_library(kind: str) -> str | None:
    """The source behind a "cpu", "gpu" or "ladder" kernel, and Numba's version and settings."""
    digest, now = _digest(kind), _stamps()
    untouched = all(now.get(name) == _AT_IMPORT[name] for name in _files(kind))
    if digest and untouched and _numba_at_first() == _numba():
        return f"{digest} {_numba()}"
    return None


def of_function(function: Any, kind: str) -> str | None:
    """Where a function stands in that source. Anyone else's may call anything."""
    code = getattr(function, "__code__", None)
    if code is None or function.__closure__ or _relative(code.co_filename) not in _files(kind):
        return None
    return f"{_relative(code.co_filename)}:{code.co_firstlineno}:{code.co_name}"


def of_operation(operation: Any, kind: str) -> str | None:
    """The text that an operation was generated from, or else each of its members."""
    if isinstance(source := vars(operation).get("source"), str):
        return source
    members = {
        name: of_function(member, kind) if callable(member) else repr(member)
        for name, member in inspect.getmembers(operation)
        if not name.startswith("_")
    }
    return None if None in members.values() else repr(members)
