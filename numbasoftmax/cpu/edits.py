"""Classes that stand in for generated ones, for the length of a `with`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

current: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("edits", default=())


@contextlib.contextmanager
def edited(*pairs: tuple[Any, Any]) -> Iterator[None]:
    """Each pair is a generated class and its edit. Kernels are kept by class, so neither an edit
    nor what it refers to may change afterwards."""
    token = current.set(pairs)
    try:
        yield
    finally:
        current.reset(token)


def in_place_of(generated: Any) -> Any:
    for original, edit in current.get():
        if original is generated:
            return edit
        if original.__name__ == generated.__name__:
            raise ValueError(
                f"this call needs another {edit.__name__} than the one that was edited, which is "
                "for whole rows, with no mask and no option left out"
            )
    return generated
