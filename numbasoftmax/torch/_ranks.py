"""Collectives that the compiler can see, and so keeps in one order on every rank."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .. import torch_private


def name_of(group: Any) -> str:
    """A schema cannot carry a process group, so an operator finds it by name."""
    if not dist.is_initialized():
        raise RuntimeError("there is no process group: call torch.distributed.init_process_group")
    return (dist.group.WORLD if group is None else group).group_name  # type: ignore[union-attr]


def sum_over_ranks(mine: Tensor, group: str) -> Tensor:
    return torch_private.wait(torch_private.all_reduce(mine, "sum", group))


def gather(mine: Tensor, group: str) -> Tensor:
    """Every rank's copy, along a new first axis.

    It is a sum with zeros, which is exact, since gloo's traceable gather takes no GPU tensors.
    """
    ranks = torch_private.group_named(group)
    everyone = mine.new_zeros((ranks.size(), *mine.shape))
    everyone[ranks.rank()] = mine
    return sum_over_ranks(everyone, group)
