"""Compiled kernels on disk, and their keys. The cache only saves time: a bad entry is built again.

A key says what compiled code was made from. None means that nobody can say, and keeps the code off
the disk. Modules load at different times, so a file's text is known to be the running code only if
the file has not been touched since the package was imported. After an edit, the process leaves the
disk alone.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import time
import uuid
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import platformdirs

from .compile_thread import on_compile_thread, progress

_DIGEST = hashlib.sha256().digest_size
_NAME = "[0-9a-f]" * 2 * _DIGEST  # of an entry. Other files in the folder are left alone
MOST_BYTES = 1 << 27  # in all entries: some 10,000 kernels. Those that were used longest ago go
_ABANDONED = 60  # seconds after which a draft's writer must have been killed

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


# The folder


@on_compile_thread
def fetch(kind: str, key: Sequence[str | None], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk when it has run before for `key`.

    The key names all that the result depends on beyond `library_key(kind)`. A part
    that is None keeps the result off the disk. `NUMBASOFTMAX_CACHE_DIR` moves the folder.
    """
    library, build = library_key(kind), progress()(build)
    if library is None or None in key:
        return build()
    folder = os.environ.get("NUMBASOFTMAX_CACHE_DIR") or platformdirs.user_cache_dir("numbasoftmax")
    path = Path(folder, hashlib.sha256(repr((library, *key)).encode()).hexdigest())
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST:]).digest() == stored[:_DIGEST]:
            with contextlib.suppress(OSError):  # many file systems do not note a read by themselves
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            return stored[_DIGEST:]
    built = build()
    if library_key(kind) == library:  # building imports modules, and reloads settings
        with contextlib.suppress(OSError):  # a read-only home costs a compile in each process
            _store(path, hashlib.sha256(built).digest() + built)
    return built


def _store(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    draft.write_bytes(contents)
    draft.replace(path)
    for other in path.parent.glob(f"{_NAME}.{'[0-9a-f]' * 32}"):
        if other.stat().st_mtime < time.time() - _ABANDONED:
            other.unlink()
    _trim(path.parent)


def _trim(folder: Path) -> None:
    entries = [(path.stat(), path) for path in folder.glob(_NAME)]
    excess = sum(status.st_size for status, _ in entries) - MOST_BYTES
    for status, path in sorted(entries, key=lambda entry: entry[0].st_atime_ns):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size


# Keys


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


def library_key(kind: str) -> str | None:
    """The source behind a "cpu", "gpu" or "ladder" kernel, and Numba's version and settings."""
    digest, now = _digest(kind), _stamps()
    untouched = all(now.get(name) == _AT_IMPORT[name] for name in _files(kind))
    if digest and untouched and _numba_at_first() == _numba():
        return f"{digest} {_numba()}"
    return None


def function_key(function: Any, kind: str) -> str | None:
    """Where a function stands in that source. Anyone else's may call anything."""
    code = getattr(function, "__code__", None)
    if code is None or function.__closure__ or _relative(code.co_filename) not in _files(kind):
        return None
    return f"{_relative(code.co_filename)}:{code.co_firstlineno}:{code.co_name}"


def operation_key(operation: Any, kind: str) -> str | None:
    """The text that an operation was generated from, or else each of its members."""
    if isinstance(source := vars(operation).get("source"), str):
        return source
    members = {
        name: function_key(member, kind) if callable(member) else repr(member)
        for name, member in inspect.getmembers(operation)
        if not name.startswith("_")
    }
    return None if None in members.values() else repr(members)
