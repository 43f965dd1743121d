"""Cross-entropy. It saves the logits and two numbers a row, and no probabilities."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays import dtype_name
from ..ops import partial
from ..ops.arguments import beside, choice, floats, integers
from ..ops.loss import REDUCTIONS, prepare
from ._inplace import allow_overwriting, may_overwrite
from ._operator import Context, like_second, operator, result_type
from ._options import as_tensor


def cross_entropy(
    logits: Tensor,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    inplace_backward: bool = False,
) -> Tensor:
    """`numbasoftmax.cross_entropy`, differentiable in `logits`. Classes are on the last axis.

    With `inplace_backward`, the backward pass may write the gradient over `logits`.
    """
    loss = _cross_entropy(logits, as_tensor(labels), ignore_index, label_smoothing, reduction)[0]
    if inplace_backward:
        allow_overwriting(loss)
    return loss


def row_type(logits: Tensor) -> torch.dtype:
    return torch.promote_types(result_type(logits), torch.float32)


def loss_fake(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, then `peak`, `log_total` and the weight of a row."""
    peak = logits.new_empty(logits.shape[:-1], dtype=row_type(logits))
    loss = peak.new_empty(peak.shape if rest[-1] == "none" else ())
    return loss, peak, torch.empty_like(peak), peak.new_empty(())


def reduced(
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


def _save(ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    logits, labels, *ctx.options, _ = inputs
    ctx.save_for_backward(logits, *output[1:], labels, None)


def loss_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    logits, peak, log_total, weight, labels, widths = ctx.saved_tensors
    inputs = dy * weight, logits, peak, log_total, labels, widths, *ctx.options
    if may_overwrite(ctx, logits, dy):
        return [_gradient(*inputs, out=logits.detach())]
    return [_cross_entropy_backward(*inputs)]


@operator(loss_fake, _save, loss_gradients)
def _cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, reduction: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    choice("reduction", reduction, REDUCTIONS)
    losses, peak, log_total = prepare(
        logits, labels, -1, None, ignore_index, smoothing, None, 0, "none"
    ).run("with_summary")
    loss, weight = reduced(losses, labels, ignore_index, reduction)
    return loss, peak, log_total, weight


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
