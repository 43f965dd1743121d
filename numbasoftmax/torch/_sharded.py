"""A last axis that is split over ranks. They exchange a few numbers a row, and never logits.

Every rank must run its collectives in one order, and the compiler keeps the order only of those
that it can see. So no `operator` here communicates: each `composite` does, between its operators.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import partial
from ._operator import (
    Context,
    composite,
    contiguous_first,
    contiguous_out,
    like_second,
    operator,
    row_type,
)
from ._ranks import gather, name_of, sum_over_ranks


def sharded_log_softmax(x: Tensor, *, group: Any = None) -> Tensor:
    """This rank's slice of the log-softmax over every rank's slice of the last axis."""
    return _contiguous_sharded_log_softmax(x, group_name(group, "x", x))


def group_name(group: Any, name: str, x: Tensor) -> str:
    if not x.ndim:
        raise ValueError(f"{name} has shape (), but must have a last axis to split")
    return name_of(group)


def merged(peaks: Tensor, log_totals: Tensor) -> tuple[Tensor, Tensor]:
    """The whole row's summary from those of its slices. `logcumsumexp` is accurate near 0."""
    peak = peaks.amax(0)
    return peak, (log_totals + (peaks - peak)).logcumsumexp(0)[-1].clone()


def per_row(x: Tensor, *leading: int) -> Tensor:
    return x.new_empty((*leading, *x.shape[:-1]), dtype=row_type(x))


@composite
def _contiguous_sharded_log_softmax(x: Tensor, group: str) -> Tensor:
    return _slice_log_softmax(x, gather(_slice_summary(x.detach()), group), group)


@operator(lambda x: per_row(x, 2))
def _slice_summary(x: Tensor) -> Tensor:
    return torch.stack(partial.summary(x))


def _log_softmax_save(ctx: Context, inputs: Sequence[Any], y: Tensor) -> None:
    ctx.save_for_backward(y)
    ctx.group = inputs[-1]


def _log_softmax_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    return [_sharded_log_softmax_backward(dy, *ctx.saved_tensors, ctx.group)]


@operator(contiguous_first, _log_softmax_save, _log_softmax_gradients)
def _slice_log_softmax(x: Tensor, summaries: Tensor, group: str) -> Tensor:
    """`group` is for the backward pass."""
    return partial.normalise(x, *merged(*summaries.unbind(1)), out=contiguous_out(x))


@composite
def _sharded_log_softmax_backward(dy: Tensor, y: Tensor, group: str) -> Tensor:
    return _slice_log_softmax_backward(dy, y, sum_over_ranks(_slice_total(dy.detach()), group))


@operator(per_row)
def _slice_total(x: Tensor) -> Tensor:
    return partial.total(x)


@operator(like_second)
def _slice_log_softmax_backward(dy: Tensor, y: Tensor, total: Tensor) -> Tensor:
    zero = torch.zeros_like(total)
    return partial.exp_gradient(y, zero, zero, -total, dy=dy)
