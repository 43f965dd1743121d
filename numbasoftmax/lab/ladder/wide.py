"""Sixteen bytes of a float32 array in one instruction, which Numba lacks.

The simulator runs these definitions, and a GPU their twins in `wide_ptx.py`.
"""

from typing import Any

import numpy as np


def load(array: Any, index: int, inside: bool) -> Any:
    """Four values from a flat index; -inf, and no read, if it is not inside."""
    return tuple(_vector(array, index)) if inside else (np.float32("-inf"),) * 4


def store(array: Any, index: int, inside: bool, four: Any) -> None:
    if inside:
        _vector(array, index)[:] = four


def _vector(array: Any, index: int) -> Any:
    if array.dtype != np.float32:
        raise TypeError(f"this moves four float32 values, and the array holds {array.dtype}")
    if index % 4 or not 0 <= index <= array.size - 4:
        raise IndexError(f"element {index} starts no aligned vector within {array.size} elements")
    return array.reshape(-1)[index : index + 4]
