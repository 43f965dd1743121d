"""The options that every softmax shares: temperature, mask, bias, lengths and causal."""

from math import prod
from typing import Any

import numpy as np

from ..arrays import HOST
from ..layout import resolve_axes
from . import arguments
from .arguments import Input, layout_of


def add_temperature(inputs: dict[str, Input], temperature: Any) -> float:
    """A number comes back checked. An array joins `inputs`, after the bias."""
    biased = "bias" in inputs
    if arguments.is_number(temperature):
        return arguments.valid_temperature(float(temperature), biased)
    array, signature = inputs["temperature"] = arguments.floats("temperature", temperature)
    layout = layout_of(signature)
    if layout.device == HOST and 0 not in layout.shape:
        with np.errstate(invalid="ignore"):
            for extreme in (array.min(), array.max()):
                arguments.valid_temperature(float(extreme), biased)
    return 1.0


def add_masks(inputs: dict[str, Input], axis: Any, mask: Any, bias: Any, lengths: Any) -> None:
    if mask is not None:
        inputs["mask"] = arguments.booleans("mask", mask)
    if bias is not None:
        inputs["bias"] = arguments.floats("bias", bias)
    if lengths is not None:
        taken, values = arguments.integers("lengths", lengths)
        if values is not None:
            shape = layout_of(inputs["x"][1]).shape
            width = prod(shape[a] for a in resolve_axes(axis, len(shape)))
            arguments.within("lengths", values, width, "the width of a row")
        inputs["lengths"] = arguments.beside(inputs["x"], taken)


def valid_causal(causal: Any) -> bool | str:
    if isinstance(causal, bool | np.bool_):
        return bool(causal)
    if isinstance(causal, str) and causal in ("top_left", "bottom_right"):
        return causal
    raise ValueError(f'causal is {causal!r}, but must be False, True, "top_left" or "bottom_right"')
