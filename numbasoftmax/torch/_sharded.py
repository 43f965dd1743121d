"""A last axis that is split over ranks. They exchange a few numbers a row, and never logits."""

from collections.abc import Sequence
from math import inf, nan
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops import arguments, partial
from ..ops.loss import REDUCTIONS
from ._loss import loss_fake, loss_gradients, reduced
from ._operator import Context, like_first, like_second, operator
from ._options import as_tensor

# What becomes of a label that is not a column of this rank's slice.
ELSEWHERE, IGNORED = -1, -2


def sharded_log_softmax(x: Tensor, *, group: Any = None) -> Tensor:
    """This rank's slice of the log-softmax over every rank's slice of the last axis."""
    return _sharded_log_softmax(x, _name_of(group, "x", x))


def sharded_cross_entropy(
    logits: Tensor,
    labels: Any,
    *,
    group: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy` over every rank's slice of the classes, in rank order and of any width.

    `labels` count over the whole axis and are the same on every rank, and so is the loss.
    """
    name, options = _name_of(group, "logits", logits), (ignore_index, label_smoothing, reduction)
    return _sharded_cross_entropy(logits, as_tensor(labels), name, *options)[0]


def _name_of(group: Any, name: str, x: Tensor) -> str:
    """A schema cannot carry a process group, so an operator finds it by name."""
    if not x.ndim:
        raise ValueError(f"{name} has shape (), but must have a last axis to split")
    if not dist.is_initialized():
        raise RuntimeError("there is no process group: call torch.distributed.init_process_group")
    return (dist.group.WORLD if group is None else group).group_name  # type: ignore[union-attr]


def _group(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)


def _gather(group: str, *values: Tensor) -> Sequence[Tensor]:
    """Every rank's copy of each value, along a new first axis, in one collective."""
    mine = torch.stack(values)
    everyone = mine.new_empty((_group(group).size(), *mine.shape))
    dist.all_gather(list(everyone), mine, _group(group))
    return everyone.unbind(1)


def _merge(peaks: Tensor, log_totals: Tensor) -> tuple[Tensor, Tensor]:
    """The whole row's summary from those of its slices. `logcumsumexp` is accurate near 0."""
    peak = peaks.amax(0)
    return peak, (log_totals + (peaks - peak)).logcumsumexp(0)[-1].clone()


def _log_softmax_save(ctx: Context, inputs: Sequence[Any], y: Tensor) -> None:
    ctx.save_for_backward(y)
    ctx.group = inputs[1]


def _log_softmax_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    return [_sharded_log_softmax_backward(dy, *ctx.saved_tensors, ctx.group)]


@operator(like_first, _log_softmax_save, _log_softmax_gradients)
def _sharded_log_softmax(x: Tensor, group: str) -> Tensor:
    return partial.normalise(x, *_merge(*_gather(group, *partial.summary(x))))


@operator(like_second)
def _sharded_log_softmax_backward(dy: Tensor, y: Tensor, group: str) -> Tensor:
    total = partial.total(dy)
    dist.all_reduce(total, group=_group(group))
    zero = torch.zeros_like(total)
    return partial.exp_gradient(y, zero, zero, -total, dy=dy)


def _loss_fake(logits: Tensor, labels: Tensor, group: str, *options: Any) -> tuple[Tensor, ...]:
    shapes = logits.shape[:-1], _group(group).size()
    return *loss_fake(logits, *options), *(logits.new_empty(s, dtype=torch.int64) for s in shapes)


def _loss_save(ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output[1:])
    ctx.options = IGNORED, inputs[-2]


@operator(_loss_fake, _loss_save, loss_gradients, recycles=True)
def _sharded_cross_entropy(
    logits: Tensor, labels: Tensor, group: str, ignore_index: int, smoothing: float, reduction: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """What `loss_fake` names; the labels as columns of this slice; every rank's width."""
    arguments.whole("ignore_index", ignore_index, -(2**63), 2**63)
    arguments.fraction("label_smoothing", smoothing)
    arguments.choice("reduction", reduction, REDUCTIONS)
    if labels.shape != logits.shape[:-1]:
        given, wanted = tuple(labels.shape), tuple(logits.shape[:-1])
        raise ValueError(f"labels has shape {given}, but must have shape {wanted}")
    on_host = arguments.integers("labels", labels)[1]
    labels = labels.to(logits.device, torch.int64).contiguous()

    # A rank cannot tell which of its columns a label names until it knows the widths before it.
    width, rank = logits.shape[-1], _group(group).rank()
    widths = _gather(group, labels.new_full((), width))[0].clone()
    if on_host is not None:
        counted, top = on_host[on_host != ignore_index], int(widths.sum()) - 1
        arguments.within("labels", counted, top, f"a class, or else {ignore_index}")
    columns, ignored = labels - widths[:rank].sum(), labels == ignore_index
    columns = columns.where((columns >= 0) & (columns < width), ELSEWHERE)

    peak, log_total, *gap = partial.summary(logits, gap=smoothing > 0)
    chosen = torch.zeros_like(peak)
    if width:
        values = logits.gather(-1, columns.clamp(min=0)[..., None])[..., 0]
        chosen = chosen.copy_(values).where(columns >= 0, 0)
    chosen, peaks, log_totals, *gaps = _gather(group, chosen, peak, log_total, *gap)
    peak, log_total = _merge(peaks, log_totals)

    below = (peak - chosen.sum(0)) * (1 - smoothing)
    if gaps:
        below += smoothing * _mean_gap(gaps[0] + (peak - peaks), peaks, widths)
    known = (labels >= 0) & (labels < widths.sum())
    loss = (below + log_total).where(known, nan).masked_fill(ignored, 0)
    loss, weight = reduced(loss, labels, ignore_index, reduction)
    return loss, peak, log_total, weight, columns.masked_fill(ignored, IGNORED), widths


def _mean_gap(gaps: Tensor, peaks: Tensor, widths: Tensor) -> Tensor:
    """The mean of `peak - x` over the whole row, from its means over the slices."""
    widths = widths.view(-1, *[1] * (gaps.ndim - 1))
    sums = gaps.masked_fill(peaks == -inf, inf) * widths
    return sums.where(widths > 0, 0).sum(0) / widths.sum()
