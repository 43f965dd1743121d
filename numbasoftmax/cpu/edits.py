"""Classes that stand in for generated ones of the same name, for the length of a `with`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from ..registry import PLAN_CACHES

current: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("edits", default=())
ever_used = False  # until then, no call spends time on looking for edits


@contextlib.contextmanager
def edited(*classes: Any) -> Iterator[None]:
    """Kernels are kept by class, so neither a class nor what it refers to may change afterwards."""
    global ever_used
    if not ever_used:
        ever_used = True
        for clear in PLAN_CACHES:
            clear()
    token = current.set(classes)
    try:
        yield
    finally:
        current.reset(token)


def in_place_of(original: Any) -> Any:
    return next((edit for edit in current.get() if edit.__name__ == original.__name__), original)
