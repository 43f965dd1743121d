"""The loss over classes that are split over ranks. `_sharded.py` says who may communicate."""

from collections.abc import Sequence
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..arrays import dtype_name
from ..ops import arguments, partial
from ..ops.arguments import beside, floats, integers
from ..ops.loss import REDUCTIONS
from ._inplace import allow_overwriting, may_overwrite
from ._operator import (
    Context,
    composite,
    like_second,
    operator,
    row_type,
)
from ._options import as_tensor
from ._ranks import gather
from ._sharded import group_name, merged, per_row

# What becomes of a label that is not a column of this rank's slice.
ELSEWHERE, IGNORED = -1, -2


def sharded_cross_entropy(
    logits: Tensor,
    labels: Any,
    *,
    group: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    inplace_backward: bool = False,
) -> Tensor:
    """`cross_entropy` over every rank's slice of the classes, in rank order and of any width.

    `labels` count over the whole axis and are the same on every rank, and so is the loss.
    """
    name, options = group_name(group, "logits", logits), (ignore_index, label_smoothing, reduction)
    loss = _sharded_cross_entropy(logits, as_tensor(labels), name, *options)[0]
    if inplace_backward:
        allow_overwriting(loss)
    return loss


def _loss_fake(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, then `peak`, `log_total` and the weight of a row."""
    peak = logits.new_empty(logits.shape[:-1], dtype=row_type(logits))
    loss = peak.new_empty(peak.shape if rest[-1] == "none" else ())
    return loss, peak, torch.empty_like(peak), peak.new_empty(())


def _reduced(
    losses: Tensor, labels: Tensor, ignore_index: int, reduction: str
) -> tuple[Tensor, Tensor]:
    """The loss, and the weight of each row in it."""
    if reduction != "mean":
        return losses if reduction == "none" else partial.total(losses, None), losses.new_ones(())
    weight = partial.label_weight(_beside(losses, labels), ignore_index, dtype_name(losses.dtype))
    weight = torch.as_tensor(weight)  # labels on the host give a NumPy weight
    return partial.total(losses, None, weight=weight), weight


def _beside(x: Tensor, labels: Tensor) -> Any:
    if labels.is_cuda or not x.is_cuda:
        return labels
    return beside(floats("logits", x), integers("labels", labels)[0])[0]


def _loss_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    logits, peak, log_total, weight, labels, widths = ctx.saved_tensors
    inputs = dy * weight, logits, peak, log_total, labels, widths, *ctx.options
    if may_overwrite(ctx, logits, dy):
        return [_gradient(*inputs, out=logits.detach())]
    return [_cross_entropy_backward(*inputs)]


@operator(like_second)
def _cross_entropy_backward(
    dy: Tensor,
    logits: Tensor,
    peak: Tensor,
    log_total: Tensor,
    labels: Tensor,
    widths: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    return _gradient(dy, logits, peak, log_total, labels, widths, ignore_index, smoothing)


def _gradient(*inputs: Any, out: Tensor | None = None) -> Tensor:
    """`widths` are those of every rank's slice, when the logits are one of several."""
    dy, logits, peak, log_total, labels, widths, ignore_index, smoothing = inputs
    classes = 1
    if smoothing:
        classes = logits.shape[-1:].numel() if widths is None else int(widths.sum())
    options: Any = {"ignore_index": ignore_index, "smoothing": smoothing, "classes": classes}
    labels = _beside(logits, labels)
    return partial.exp_gradient(logits, peak, log_total, dy, labels=labels, out=out, **options)


@composite
def _sharded_cross_entropy(
    logits: Tensor, labels: Tensor, group: str, ignore_index: int, smoothing: float, reduction: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """What `_loss_fake` names; the labels as columns of this slice; every rank's width."""
    if labels.shape != logits.shape[:-1]:
        given, wanted = tuple(labels.shape), tuple(logits.shape[:-1])
        raise ValueError(f"labels has shape {given}, but must have shape {wanted}")
    # A rank cannot tell which of its columns a label names until it knows the widths before it.
    values, rank = logits.detach(), torch_private.group_named(group).rank()
    widths = gather(_slice_width(values), group)
    mine, columns = _slice_loss_summary(values, labels, widths, rank, ignore_index, smoothing)
    summaries, options = gather(mine, group), (ignore_index, smoothing, reduction)
    loss, peak, log_total, weight = _slice_loss(
        logits, summaries, labels, columns, widths, *options
    )
    return loss, peak, log_total, weight, columns, widths


@operator(lambda x: x.new_empty((), dtype=torch.int64))
def _slice_width(x: Tensor) -> Tensor:
    """As constants, two equal widths would share one collective, on that rank alone."""
    return x.new_full((), x.shape[-1], dtype=torch.int64)


def _loss_summary_fake(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    columns = logits.new_empty(logits.shape[:-1], dtype=torch.int64)
    return per_row(logits, 4 if rest[-1] > 0 else 3), columns


@operator(_loss_summary_fake)
def _slice_loss_summary(
    logits: Tensor, labels: Tensor, widths: Tensor, rank: int, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The label's logit or 0, stacked on `partial.summary`; and the labels as columns."""
    arguments.whole("ignore_index", ignore_index, -(2**63), 2**63)
    arguments.fraction("label_smoothing", smoothing)
    on_host = arguments.integers("labels", labels)[1]
    if on_host is not None:
        arguments.within_classes("labels", on_host, int(widths.sum()), ignore_index)
    labels, width = labels.to(logits.device, torch.int64).contiguous(), logits.shape[-1]
    columns = labels - widths[:rank].sum()
    columns = columns.where((columns >= 0) & (columns < width), ELSEWHERE)

    summary = partial.summary(logits, gap=smoothing > 0)
    chosen = torch.zeros_like(summary[0])
    if width:
        values = logits.gather(-1, columns.clamp(min=0)[..., None])[..., 0]
        chosen = chosen.copy_(values).where(columns >= 0, 0)
    return torch.stack([chosen, *summary]), columns.masked_fill(labels == ignore_index, IGNORED)


def _loss_save(ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    logits, _, _, columns, widths, _, smoothing, _ = inputs
    ctx.save_for_backward(logits, *output[1:], columns, widths)
    ctx.options = IGNORED, smoothing


@operator(_loss_fake, _loss_save, _loss_gradients)
def _slice_loss(
    logits: Tensor,
    summaries: Tensor,
    labels: Tensor,
    columns: Tensor,
    widths: Tensor,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, from every rank's summary. Only its backward pass reads the logits."""
    arguments.choice("reduction", reduction, REDUCTIONS)
    labels = labels.to(logits.device, torch.int64).contiguous()
    chosen, peaks, log_totals, *gaps = summaries.unbind(1)
    peak, log_total = merged(peaks, log_totals)
    below = (peak - chosen.sum(0)) * (1 - smoothing)
    if gaps:
        below += smoothing * _mean_gap(gaps[0] + (peak - peaks), peaks, widths)
    known = (labels >= 0) & (labels < widths.sum())
    loss = (below + log_total).where(known, nan).masked_fill(columns == IGNORED, 0)
    loss, weight = _reduced(loss, labels, ignore_index, reduction)
    return loss, peak, log_total, weight


def _mean_gap(gaps: Tensor, peaks: Tensor, widths: Tensor) -> Tensor:
    """The mean of `peak - x` over the whole row, from its means over the slices."""
    widths = widths.view(-1, *[1] * (gaps.ndim - 1))
    sums = gaps.masked_fill(peaks == -inf, inf) * widths
    return sums.where(widths > 0, 0).sum(0) / widths.sum()
