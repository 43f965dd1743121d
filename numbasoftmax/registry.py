"""A table of operations by name. Plans are cached by that name, so a new definition drops them."""

from collections import UserDict
from collections.abc import Callable
from typing import Any

PLAN_CACHES: list[Callable[[], None]] = []  # how to clear each


def forget_plans() -> None:
    for clear in PLAN_CACHES:
        clear()


class Registry(UserDict[str, Any]):
    def __setitem__(self, name: str, operation: Any) -> None:
        super().__setitem__(name, operation)
        forget_plans()
