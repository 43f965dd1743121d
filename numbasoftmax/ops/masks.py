"""The options that say what takes part in a row: mask, bias, lengths, causal and offsets."""

from math import prod
from typing import Any

import numpy as np

from ..layout import Shape, resolve_axes
from . import arguments
from .arguments import Input, layout_of


def add_masks(inputs: dict[str, Input], axis: Any, mask: Any, bias: Any, lengths: Any) -> None:
    if mask is not None:
        inputs["mask"] = arguments.booleans("mask", mask)
    if bias is not None:
        inputs["bias"] = arguments.floats("bias", bias)
    if lengths is not None:
        first = next(iter(inputs.values()))
        taken, values = arguments.integers("lengths", lengths)
        if values is not None:
            shape = layout_of(first[1]).shape
            width = prod(shape[a] for a in resolve_axes(axis, len(shape)))
            arguments.within("lengths", values, width, "the width of a row")
        inputs["lengths"] = arguments.beside(first, taken)


def valid_causal(causal: Any) -> bool | str:
    if isinstance(causal, bool | np.bool_):
        return bool(causal)
    if isinstance(causal, str) and causal in ("top_left", "bottom_right"):
        return causal
    raise ValueError(f'causal is {causal!r}, but must be False, True, "top_left" or "bottom_right"')


def add_offsets(inputs: dict[str, Input], shape: Shape, offsets: Any) -> np.ndarray | None:
    """Returns their values, when they are on the host."""
    if not shape:
        raise ValueError("x has shape (), but must be (total,) or (total, ...)")
    taken, values = arguments.integers("offsets", offsets)
    layout = layout_of(taken[1])
    if len(layout.shape) != 1 or layout.shape == (0,):
        raise ValueError(f"offsets has shape {layout.shape}, but must be (sequences + 1,)")
    if values is not None:
        _check_offsets(values, shape[0])
    inputs["offsets"] = arguments.beside(next(iter(inputs.values())), taken)
    return values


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
