"""Compiled kernels on disk. The cache only ever saves time: a bad entry is built again."""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs

_DIGEST = hashlib.sha256().digest_size


@functools.cache
def fingerprint(package: str) -> str:
    """A hash of the source of a subpackage ("cpu" or "gpu"), to put in its keys."""
    root = Path(__file__).parent
    files = [root / "job.py", *sorted((root / package).rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk when it has run before for `key`.

    The key must name all that the result depends on: `fingerprint`, compiler and target.
    `NUMBASOFTMAX_CACHE_DIR` moves the folder.
    """
    folder = os.environ.get("NUMBASOFTMAX_CACHE_DIR") or platformdirs.user_cache_dir("numbasoftmax")
    path = Path(folder, hashlib.sha256(key.encode()).hexdigest())
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST:]).digest() == stored[:_DIGEST]:
            return stored[_DIGEST:]
    built = build()
    with contextlib.suppress(OSError):  # a read-only home costs a compile in each process
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(hashlib.sha256(built).digest() + built)
        draft.replace(path)
    return built
