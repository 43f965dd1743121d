"""A fresh seed from PyTorch's generator, which the backward pass of a compiled graph sees too."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..ops.arguments import whole
from ._operator import operator


def fresh_seed(device: torch.device) -> Tensor:
    """PyTorch draws it on the device, so `manual_seed`, checkpoints and CUDA graphs know of it."""
    if torch.compiler.is_dynamo_compiling():
        from ._compiling import has_memory_budget

        # To meet a budget, the compiler may draw again in the backward pass. Only inside a
        # checkpoint does it first put the generator back.
        if has_memory_budget():
            return checkpoint(_draw_apart, device, use_reentrant=False)
    return _draw(device)


def signed(name: str, number: Any) -> int:
    """The same 64 bits as an integer that a schema can carry."""
    if not isinstance(number, int):
        number = whole(name, number, 0, 2**64)
    if not 0 <= number < 2**64:
        raise ValueError(f"{name} is {number}, but must lie in [0, {2**64})")
    return number if number < 2**63 else number - 2**64


def _draw(device: torch.device) -> Tensor:
    return torch.randint(2**62, (1,), device=device)


def _draw_apart(device: torch.device) -> Tensor:
    """The compiler merges equal calls of an operator, but never two of `empty`."""
    return _draw_seed(torch.empty(1, dtype=torch.int64, device=device))


@operator(torch.empty_like, tags=[torch.Tag.nondeterministic_seeded])
def _draw_seed(like: Tensor) -> Tensor:
    """Inductor would swap a bare `randint` for a draw of its own, outside the checkpoint."""
    return _draw(like.device)
