"""Cross-entropy, and its drop-in forms. It saves the logits and two numbers a row."""

import math
from typing import Any

import torch
from torch import Tensor

from ..ops.arguments import choice
from ..ops.loss import REDUCTIONS
from ._autograd import evaluate
from ._operands import as_operand, as_tensor
from ._operators import eager, needs_real


@eager("dim")
def cross_entropy(
    logits: Tensor,
    labels: Any,
    *,
    dim: int = -1,
    weight: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: str = "mean",
    inplace_backward: bool = False,
) -> Tensor:
    """`numbasoftmax.cross_entropy`, differentiable in `logits`, soft `labels` and `weight`.

    With `inplace_backward`, the backward pass may write the gradient over `logits`.
    """
    operands = {
        "logits": logits,
        "labels": as_tensor("labels", labels),
        "weight": weight,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "softcap": softcap,
        "z_loss": z_loss,
    }
    if inplace_backward:
        needs_real(logits)
        operands["overwrite"] = may_overwrite()
    return evaluate("loss " + choice("reduction", reduction, REDUCTIONS), operands, dim)[0]


def may_overwrite() -> bool | None:
    """The operand that lets a backward pass overwrite the logits, where autograd would notice.

    It checks no version of what a saved-tensor hook or a checkpoint hands back, and a compiled
    graph plans its own memory.
    """
    if torch.compiler.is_compiling():
        return None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return None


def reduced(losses: Tensor, counts: Tensor | None, reduction: str) -> Tensor:
    """The rows' losses, their sum, or their sum over that of `counts`, which are 1 by default."""
    if reduction == "mean":
        return evaluate("average", {"x": losses, "counts": counts}, None)[0]
    return losses if reduction == "none" else evaluate("total", {"x": losses}, None)[0]


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """PyTorch's module, with the classes on dimension 1. The loss is float32 or wider."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if input.ndim == 1 and target.shape == (1,) and not target.is_floating_point():
            target = target[0]
        return cross_entropy(
            input,
            target,
            dim=int(input.ndim > 1),
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )


def causal_lm_loss(
    logits: Tensor,
    labels: Any,
    vocab_size: int | None = None,
    num_items_in_batch: int | Tensor | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The loss of each next token, for a Transformers model's `loss_function`.

    It is a mean, or else a sum over `num_items_in_batch`. The model's other keywords are ignored.
    """
    if shift_labels is None:
        padded = torch.nn.functional.pad(as_tensor("labels", labels), (0, 1), value=ignore_index)
        shift_labels = padded[..., 1:]
    shift_labels = as_tensor("shift_labels", shift_labels)
    if vocab_size is not None and vocab_size != logits.shape[-1]:
        raise ValueError(f"vocab_size is {vocab_size}, but the logits have {logits.shape[-1]}")
    if shift_labels.numel() == math.prod(logits.shape[:-1]):
        shift_labels = shift_labels.reshape(logits.shape[:-1])
    if not shift_labels.is_cpu:
        shift_labels = shift_labels.to(logits.device)
    if num_items_in_batch is None:
        return cross_entropy(logits, shift_labels, ignore_index=ignore_index)
    loss = cross_entropy(logits, shift_labels, ignore_index=ignore_index, reduction="sum")
    count = as_operand("num_items_in_batch", num_items_in_batch)
    if isinstance(count, Tensor):
        count = count.to(loss.device, non_blocking=not loss.is_cpu)
    return loss / count
