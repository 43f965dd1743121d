"""Four float32 values in one load or store, as a tuple."""

from typing import Any

from numpy import float32

from numbasoftmax.gpu.toolchain import cuda
from numbasoftmax.lab.ladder.warp import load16, store16

NOTHING = float32("-inf")


def load(array: Any, index: int, inside: bool) -> Any:
    """Four values from a flat index; -inf, and no read, if it is not inside."""
    four = cuda.local.array(4, array.dtype)
    four[0], four[1], four[2], four[3] = NOTHING, NOTHING, NOTHING, NOTHING
    load16(four, 0, array, index, inside)
    return four[0], four[1], four[2], four[3]


def store(array: Any, index: int, inside: bool, four: Any) -> None:
    """The reverse of `load`."""
    words = cuda.local.array(4, array.dtype)
    words[0], words[1], words[2], words[3] = four
    store16(words, 0, array, index, inside)
