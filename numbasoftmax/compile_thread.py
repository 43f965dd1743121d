"""The thread that compiles, out of the reach of Ctrl-C and `fork`, and what a waiting person sees.

An exception in the middle of llvmlite leaves a module with two owners, and a child that is forked
there inherits locks that nobody will release. Python raises a signal's exception only on the main
thread, so compiles and slow imports run on another while their caller and any `fork` wait.
"""

import contextlib
import contextvars
import ctypes
import functools
import gc
import importlib
import logging  # noqa: F401  (so that `fork` takes its lock after ours: the compilers log)
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from types import SimpleNamespace
from typing import Any, ParamSpec, TextIO, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE = 2.0  # seconds of compiling, after which a person is told. A pipe or a log never is
MESSAGE = "numbasoftmax is compiling a kernel..."

silenced = contextvars.ContextVar("silenced", default=False)  # by a progress bar, which says more
_lock = threading.RLock()
_thread = threading.local()
inner_locks: list[contextlib.AbstractContextManager[object]] = []  # `fork` takes these last


def on_compile_thread(function: Callable[P, T]) -> Callable[P, T]:
    """Run one such function at a time, each to its end even if its caller is interrupted."""

    @functools.wraps(function)
    def wait_for(*args: P.args, **kwargs: P.kwargs) -> T:
        work = functools.partial(function, *args, **kwargs)
        if _is_compiling() or sys.is_finalizing():
            return work()
        outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        arguments = _serve, work, outcome.put
        run = contextvars.copy_context().run
        try:  # not a daemon, which Python would leave inside LLVM while the process is torn down
            threading.Thread(None, run, "numbasoftmax compiler", arguments, daemon=False).start()
        except RuntimeError:  # from Python 3.12, no thread starts in an `atexit` function
            with _lock:
                return work()
        result, error = outcome.get()
        if error is not None:
            raise error
        return result

    return wait_for


@functools.cache
@on_compile_thread
def imported(name: str) -> Any:
    """A module that is too slow to import with the package."""
    return importlib.import_module(name)


def after_import(first: str, second: str) -> None:
    """Import the module `second` as soon as anyone has imported `first`."""

    def find_spec(name: str, path: Any = None, _: Any = None) -> Any:
        if name != first or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module
        loader.exec_module = lambda module: (execute(module), importlib.import_module(second))
        return spec

    if first in sys.modules:
        importlib.import_module(second)
    else:
        sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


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
def progress() -> Iterator[None]:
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


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """Pause the search for garbage cycles, around work that makes very many objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _serve(work: Callable[[], Any], report: Callable[[Any], None]) -> None:
    _thread.serves = True
    try:
        # A thread inherits its rounding mode, and the constants that it computes would too.
        if sys.platform == "linux" and hasattr(ctypes.pythonapi, "fesetenv"):
            ctypes.pythonapi.fesetenv(ctypes.c_void_p(-1))  # FE_DFL_ENV
        with _lock, without_gc():  # which would add up to a quarter to a compile
            result = work()
    except BaseException as error:
        report((None, error))
    else:
        report((result, None))


def _numba_lock() -> Any:
    """Numba's compiler lock, or None until Numba is imported."""
    return getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)


def _is_compiling() -> bool:
    """Whether this thread holds a lock that another would need, so that it must not wait."""
    return hasattr(_thread, "serves") or bool((lock := _numba_lock()) and lock.is_locked())


def _before_fork() -> None:
    _thread.held = held = contextlib.ExitStack()
    if not _is_compiling():
        held.enter_context(_lock)
    if lock := _numba_lock():  # the user's own functions may be compiling
        held.enter_context(lock)
    for lock in inner_locks:
        held.enter_context(lock)


def _in_child() -> None:
    global _lock
    _thread.held.close()
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _thread.held.close(), after_in_child=_in_child
    )
