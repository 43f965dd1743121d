"""Plan a new size without the planner, when it takes the same branches as an earlier size did.

Planning takes half a millisecond, and nearly all of that work is the same for neighbouring sizes.
So when a planning function meets a second size, `tape.py` writes a shortcut: a function with only
the arithmetic on sizes, and a guard for each branch that they decided. Where a guard fails, the
next shortcut is tried, and then the function itself.

A planner need not know of this, as long as it never asks for `type(size)`.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from .registry import PLAN_CACHES
from .tape import parts_of, written

Result = TypeVar("Result")
MOST_FAMILIES, MOST_SHORTCUTS = 256, 64  # that are kept; and in each family
PATIENCE = 8  # writing one costs about so many plans, so where none is taken, few are written


@dataclasses.dataclass
class _Family:
    shortcuts: list[Callable[..., Any]] = dataclasses.field(default_factory=list)  # last used first
    outlines: set[Hashable] = dataclasses.field(default_factory=set)  # of the arguments so far
    misses: int = 0  # since a shortcut was last taken


class Shortcuts(Generic[Result]):
    """A pure function, with its shortcuts. Equal arguments must give equal results, and not None.

    Sizes are the integers beyond -1, 0 and 1, at any depth in tuples and dataclasses.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function = function
        self._family = functools.lru_cache(MOST_FAMILIES)(lambda _: _Family())
        PLAN_CACHES.append(self._family.cache_clear)

    def __call__(self, key: Hashable, *arguments: Any) -> Result:
        """`function(*arguments)`. Only the shortcuts of earlier calls with this `key` are tried."""
        family = self._family(key)
        shortcuts = family.shortcuts  # replaced and never changed, since threads share it
        for shortcut in shortcuts:
            if (result := shortcut(*arguments)) is not None:
                family.misses = 0
                if shortcut is not shortcuts[0]:
                    family.shortcuts = [shortcut, *(s for s in shortcuts if s is not shortcut)]
                return result
        result = self.function(*arguments)
        if (outline := _outline(arguments)) not in family.outlines:  # most calls have one size
            family.outlines.add(outline)
            return result
        family.misses += 1
        worthwhile = family.misses <= PATIENCE or family.misses % PATIENCE == 0
        if worthwhile and (new := written(self.function, arguments, result)):
            family.shortcuts = [new, *shortcuts[: MOST_SHORTCUTS - 1]]
        return result


def _outline(value: Any) -> Hashable:
    """Enough to tell most values apart that differ in more than their sizes."""
    if parts := parts_of(value):
        return tuple(map(_outline, parts))
    return value if isinstance(value, str | bool) else None
