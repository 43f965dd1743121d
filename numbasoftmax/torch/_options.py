"""The public options in the forms that an operator's schema can carry, and back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..layout import resolve_axes
from ..ops.arguments import hashable_axis

Dim = int | Sequence[int] | None

BOOLEANS = {"False": False, "True": True}


def as_dims(dim: Any) -> Sequence[int] | None:
    return dim if dim is None or isinstance(dim, (tuple, list)) else (dim,)


def as_axis(dims: Sequence[int] | None) -> Dim:
    """One axis as a number, for which the library has a quicker path."""
    return dims[0] if dims and len(dims) == 1 else dims


def as_tensor(values: Any) -> Any:
    """`torch.as_tensor` would fix a list's symbolic sizes, and so recompile for each."""
    return values if values is None or isinstance(values, Tensor) else torch.tensor(values)


def row_value(value: Any, x: Tensor) -> Any:
    """A number or a tensor. One that is learned goes to the device of `x`, as its gradient does."""
    if value is None or isinstance(value, float | int | torch.SymInt):
        return value
    value = value if isinstance(value, Tensor) else torch.as_tensor(value)
    return value.to(x.device) if value.requires_grad else value


def unfrozen(value: Any, like: Tensor) -> Any:
    """A float that the compiler has seen change, as a tensor. An operator would freeze it."""
    if torch.compiler.is_dynamo_compiling() and isinstance(value, float):
        from torch.fx.experimental.symbolic_shapes import has_static_value

        if not has_static_value(value):
            return like.new_ones((), dtype=torch.float64) * value
    return value


def pack(
    x: Tensor, bias: Any, mask: Any, lengths: Any, temperature: Any, causal: Any
) -> tuple[Any, ...]:
    """`bias, mask, lengths, temperatures, temperature, causal`: four tensors, a float, a string."""
    temperatures = None
    if not isinstance(temperature, (float, int)):
        temperature, temperatures = 1.0, row_value(temperature, x)
    return (
        as_tensor(bias),
        as_tensor(mask),
        as_tensor(lengths),
        temperatures,
        temperature,
        str(causal),
    )


def unpack(
    mask: Tensor | None,
    lengths: Tensor | None,
    temperatures: Tensor | None,
    temperature: float,
    causal: str,
) -> dict[str, Any]:
    """The keywords that `pack` took, less the bias."""
    return {
        "mask": mask,
        "lengths": lengths,
        "temperature": temperature if temperatures is None else temperatures,
        "causal": BOOLEANS.get(causal, causal),
    }


def masked_by(bias: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """`mask`, less what a bias of -inf masks, for a backward pass that is given no bias."""
    if bias is None:
        return mask
    return bias != -math.inf if mask is None else mask & (bias != -math.inf)


def bias_gradient_type(x: torch.dtype, bias: Tensor) -> torch.dtype:
    """The type of a `dx` that has the range and the digits to give the bias's gradient."""
    return torch.promote_types(torch.promote_types(x, bias.dtype), torch.float32)


def bias_gradient(
    dx: Tensor, bias: Tensor, temperatures: Tensor | None, temperature: float, dim: Dim = -1
) -> Tensor:
    """The logits are `x / temperature + bias`, so this is `dx * temperature`, unbroadcast."""
    if temperatures is not None:
        axes = resolve_axes(hashable_axis(dim), dx.ndim)
        if list(temperatures.shape) == [n for a, n in enumerate(dx.shape) if a not in axes]:
            temperatures = temperatures.reshape(
                [1 if a in axes else n for a, n in enumerate(dx.shape)]
            )
        dx = dx * temperatures.to(dx.device)
    total = dx.sum_to_size(bias.shape)
    return total if temperature == 1 else total * temperature
