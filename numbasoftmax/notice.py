"""Tells a person who is waiting that a kernel is compiling. A pipe or a log is told nothing."""

import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

PATIENCE = 2.0  # seconds
MESSAGE = "numbasoftmax is compiling a kernel..."

silenced = contextvars.ContextVar("silenced", default=False)  # by a progress bar, which says more


def screen() -> TextIO | None:
    """The stream that a person is watching, if there is one."""
    if silenced.get() or os.environ.get("NUMBASOFTMAX_QUIET", "0") not in ("", "0"):
        return None
    if type(sys.stdout).__module__.startswith("ipykernel"):  # its stderr looks like an error
        return sys.stdout
    with contextlib.suppress(AttributeError, ValueError):  # it may be missing, or closed
        if sys.stderr.isatty():
            return sys.stderr
    return None


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Show the message once the work has taken `PATIENCE`, and rub it out at the end."""
    stream, done = screen(), threading.Event()

    def watch() -> None:
        if not done.wait(PATIENCE):
            with contextlib.suppress(OSError, ValueError):  # the terminal has gone
                print(MESSAGE, end="", file=stream, flush=True)
                done.wait()
                print(f"\r{' ' * len(MESSAGE)}\r", end="", file=stream, flush=True)

    watcher = threading.Thread(target=contextvars.copy_context().run, args=(watch,), daemon=True)
    if stream:
        with contextlib.suppress(RuntimeError):  # no thread starts in an `atexit` function
            watcher.start()
    try:
        yield
    finally:
        done.set()
        if watcher.is_alive():
            watcher.join()
