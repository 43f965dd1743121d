"""The public options in the forms that an operator's schema can carry, and back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Dim = int | Sequence[int] | None

_BOOLEANS = {"False": False, "True": True}


def as_dims(dim: Any) -> Sequence[int] | None:
    return dim if dim is None or isinstance(dim, (tuple, list)) else (dim,)


def as_axis(dims: Sequence[int] | None) -> Dim:
    """One axis as a number, for which the library has a quicker path."""
    return dims[0] if dims and len(dims) == 1 else dims


def as_tensor(values: Any) -> Tensor | None:
    """`torch.as_tensor` would fix a list's symbolic sizes, and so recompile for each."""
    return values if values is None or isinstance(values, Tensor) else torch.tensor(values)


def pack(bias: Any, mask: Any, lengths: Any, temperature: Any, causal: Any) -> tuple[Any, ...]:
    """`bias, mask, lengths, temperatures, temperature, causal`: four tensors, a float, a string."""
    temperatures = None
    if not isinstance(temperature, (float, int)):
        temperature, temperatures = 1.0, torch.as_tensor(temperature)
        if temperatures.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "temperature requires a gradient, but must not: divide x by it to learn it"
            )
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
        "causal": _BOOLEANS.get(causal, causal),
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
    dx: Tensor, bias: Tensor, temperatures: Tensor | None, temperature: float
) -> Tensor:
    """The logits are `x / temperature + bias`, so this is `dx * temperature`, unbroadcast."""
    if temperatures is not None:
        dx = dx * temperatures
    total = dx.sum_to_size(bias.shape)
    return total if temperature == 1 else total * temperature
