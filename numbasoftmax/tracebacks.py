"""Shows a user's mistake at the user's own line, without the library's frames around it."""

import dis
import functools
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_LIBRARIES = ("numbasoftmax", "numba", "numpy", "scipy", "torch", "contextlib", "threading")


def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def shorten(error: BaseException) -> None:
    """Keep only the user's frames, unless the error may be the library's own fault.

    It is not if it passed through the user's code, if we raised it on purpose, or if it is a Stop.
    """
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    users = [each for each in entries if not is_library(each.tb_frame.f_globals.get("__name__"))]
    if users or isinstance(error, KeyboardInterrupt) or not entries or _is_refusal(entries[-1]):
        for each in reversed(users):
            each.tb_next, entry = entry, each
        error.__traceback__ = entry


def _is_refusal(entry: TracebackType) -> bool:
    frame = entry.tb_frame
    ours = frame.f_globals.get("__name__", "").startswith(f"{__package__}.")
    return ours and dis.opname[frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


def with_short_tracebacks(function: Callable[P, T]) -> Callable[P, T]:
    """The same function, whose errors go through `shorten`."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except BaseException as error:
            shorten(error)
            raise  # which adds no frame of its own

    return call
