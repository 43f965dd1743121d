"""The CPU kernels. docs/cpu.md says how the parts fit."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..compile_thread import imported

# The bytes of a result whose memory is kept when it is freed. `malloc` keeps a smaller one's.
RECYCLED_FROM, RECYCLED_UP_TO = 1 << 24, 1 << 28


def recycled(make: Callable[[Any], Any], size: int) -> Callable[[Any], Any]:
    """`make`, which returns a new NumPy array of `size` bytes, with a large one's memory reused."""
    if not RECYCLED_FROM <= size <= RECYCLED_UP_TO:
        return make
    return functools.partial(imported(f"{__name__}.runtime.recycling").allocate, make)


def release_memory() -> None:
    """Give back the block that is kept for the next large result."""
    if recycling := sys.modules.get(f"{__name__}.runtime.recycling"):
        recycling.allocate(np.empty, 1)
