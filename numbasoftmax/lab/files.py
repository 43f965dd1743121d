"""Writing into a folder that other runs write into too."""

import os
import shutil
from pathlib import Path

from filelock import BaseFileLock, FileLock

LOCK = ".numbasoftmax.lock"


def locked(folder: Path) -> BaseFileLock:
    """Hold this from reading what a file is made from until that file is written."""
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / LOCK)


def write_whole(path: Path, content: bytes) -> None:
    """A reader, or a run after an interrupt, finds the old file or the new one, never a part."""
    path = path.resolve()  # a link stays a link
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
