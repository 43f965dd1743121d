"""Compiled kernels on disk. The cache only ever saves time: a bad entry is built again."""

import contextlib
import hashlib
import os
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from . import notice, provenance
from .shield import shielded

_DIGEST = hashlib.sha256().digest_size
_NAME = "[0-9a-f]" * 2 * _DIGEST  # of an entry. Other files in the folder are left alone
MOST_BYTES = 1 << 27  # in all entries: some 10,000 kernels. Those that were used longest ago go
_ABANDONED = 60  # seconds after which a draft's writer must have been killed


@shielded
def fetch(kind: str, key: Sequence[str | None], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk when it has run before for `key`.

    The key names all that the result depends on beyond `provenance.of_library(kind)`. A part
    that is None keeps the result off the disk. `NUMBASOFTMAX_CACHE_DIR` moves the folder.
    """
    library, build = provenance.of_library(kind), notice.compiling()(build)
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
    if provenance.of_library(kind) == library:  # building imports modules, and reloads settings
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
