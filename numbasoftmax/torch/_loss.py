"""Cross-entropy. It saves the logits and two numbers a row, and no probabilities."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays import dtype_name
from ..ops import partial
from ..ops.arguments import beside, floats, integers
from ..ops.loss import _loss
from ._operator import Context, is_spent, like_second, operator, result_like
from ._options import as_tensor


def cross_entropy(
    logits: Tensor,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`numbasoftmax.cross_entropy`, differentiable in `logits`. Classes are on the last axis."""
    return _cross_entropy(logits, as_tensor(labels), ignore_index, label_smoothing, reduction)[0]


def loss_fake(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, then `peak` and `log_total`."""
    dtype = torch.promote_types(result_like(logits).dtype, torch.float32)
    peak = logits.new_empty(logits.shape[:-1], dtype=dtype)
    return peak.new_empty(peak.shape if rest[-1] == "none" else ()), peak, torch.empty_like(peak)


def _save(ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    logits, labels, *ctx.options = inputs
    ctx.save_for_backward(logits, *output[1:], labels, None)


def loss_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    saved = ctx.saved_tensors
    if is_spent(ctx, saved[0], dy):
        return [_gradient(saved[0], dy, *saved, *ctx.options)]
    return [_cross_entropy_backward(dy, *saved, *ctx.options)]


@operator(loss_fake, _save, loss_gradients, recycles=True)
def _cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, reduction: str
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = "peak", "log_total", "result"
    loss, peak, log_total = _loss(outputs, logits, labels, ignore_index, smoothing, reduction, None)
    return loss, peak, log_total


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
    reduction: str,
) -> Tensor:
    options = widths, ignore_index, smoothing, reduction
    return _gradient(None, dy, logits, peak, log_total, labels, *options)


def _gradient(
    out: Tensor | None,
    dy: Tensor,
    logits: Tensor,
    peak: Tensor,
    log_total: Tensor,
    labels: Tensor,
    widths: Tensor | None,
    ignore_index: int,
    smoothing: float,
    reduction: str,
) -> Tensor:
    """`widths` are those of every rank's slice, when the logits are one of several."""
    labels = beside(floats("logits", logits), integers("labels", labels)[0])[0]
    if reduction == "mean":
        weight = partial.label_weight(labels, ignore_index, dtype_name(peak.dtype))
        dy = dy * torch.as_tensor(weight)  # labels on the host give a NumPy weight
    classes = 1
    if smoothing:
        classes = logits.shape[-1:].numel() if widths is None else int(widths.sum())
    options: Any = {"ignore_index": ignore_index, "smoothing": smoothing, "classes": classes}
    return partial.exp_gradient(logits, peak, log_total, dy, labels=labels, out=out, **options)
