"""Softmax over sequences that are packed end to end."""

from typing import Any

import numpy as np

from ..arrays import Array
from ..job import Scalars
from . import arguments
from .arguments import Input, floats, layout_of
from .call import run
from .describe import Request


def sequence_softmax(
    x: Array, offsets: Array, *, temperature: float = 1.0, out: Array | None = None
) -> Array:
    """The softmax of each `x[offsets[i]:offsets[i + 1]]` along axis 0. Other axes are heads.

    >>> sequence_softmax([3.0, 7.0, 7.0], [0, 1, 1, 3])
    array([1. , 0.5, 0.5])
    """
    return _sequences("sequence_softmax", {"x": floats("x", x)}, offsets, temperature, out)


def sequence_softmax_backward(
    dy: Array, y: Array, offsets: Array, *, temperature: float = 1.0, out: Array | None = None
) -> Array:
    """The gradient of `x`, where `y = sequence_softmax(x, offsets)`.

    >>> sequence_softmax_backward([5.0, 1.0, 0.0], [1.0, 0.5, 0.5], [0, 1, 3])
    array([ 0.  ,  0.25, -0.25])
    """
    inputs = {"x": floats("y", y), "dy": floats("dy", dy)}
    return _sequences("sequence_softmax_backward", inputs, offsets, temperature, out)


def _sequences(
    operation: str, inputs: dict[str, Input], offsets: Any, temperature: Any, out: Any
) -> Array:
    temperature = arguments.valid_temperature(arguments.real("temperature", temperature))
    shape = layout_of(inputs["x"][1]).shape
    if not shape:
        raise ValueError("x has shape (), but must be (total,) or (total, ...)")
    taken, values = arguments.integers("offsets", offsets)
    layout = layout_of(taken[1])
    if len(layout.shape) != 1 or layout.shape == (0,):
        raise ValueError(f"offsets has shape {layout.shape}, but must be (sequences + 1,)")
    if values is not None:
        _check_offsets(values, shape[0])
    inputs["offsets"] = arguments.beside(inputs["x"], taken)
    request = Request(operation, 0, scaled=temperature != 1)
    return run(request, inputs, Scalars(temperature), out)[0]


def _check_offsets(offsets: np.ndarray, total: int) -> None:
    if offsets[0] != 0 or offsets[-1] != total:
        raise ValueError(
            f"offsets runs from {offsets[0]} to {offsets[-1]}, but must run from 0 to {total}"
        )
    step = 1 << 16  # compared in pieces, so that the check needs no array of its own size
    for start in range(0, len(offsets), step):
        piece = offsets[start : start + step + 1]
        if (falls := piece[1:] < piece[:-1]).any():
            i = int(falls.argmax())
            raise ValueError(
                f"offsets falls from {piece[i]} to {piece[i + 1]} at index {start + i + 1}, "
                "but must never fall"
            )
