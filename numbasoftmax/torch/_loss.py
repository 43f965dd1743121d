"""Cross-entropy. It saves the logits and two numbers a row, and no probabilities."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formulas import slices
from ..graph.builtin import Builtin
from ..layout import resolve_axes
from ..ops import arguments, partial
from ..ops.apply import apply
from ..ops.arguments import Input
from ..ops.loss import Loss, prepare, valid_options
from ._autograd import differentiable
from ._inplace import allow_overwriting, may_overwrite
from ._operator import (
    Context,
    flattened,
    gradients_of,
    is_differentiated,
    is_direct,
    like_first,
    operator,
    recorder,
    row_type,
)
from ._options import as_tensor
from ._replay import replayed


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
    options = dim, ignore_index, label_smoothing, softcap, z_loss, reduction
    labels = as_tensor(labels)
    usual = weight is None and reduction == "mean" and not inplace_backward
    if usual and is_direct((logits, labels)) and not labels.is_floating_point():
        return _record(logits, labels, options)
    loss = _loss(logits, labels, as_tensor(weight), *options)[0]
    if inplace_backward:
        allow_overwriting(loss)
    return loss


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
        shift_labels = torch.nn.functional.pad(as_tensor(labels), (0, 1), value=ignore_index)[
            ..., 1:
        ]
    if vocab_size is not None and vocab_size != logits.shape[-1]:
        raise ValueError(f"vocab_size is {vocab_size}, but the logits have {logits.shape[-1]}")
    if shift_labels.numel() == math.prod(logits.shape[:-1]):
        shift_labels = shift_labels.reshape(logits.shape[:-1])
    if not shift_labels.is_cpu:
        shift_labels = shift_labels.to(logits.device)
    if num_items_in_batch is None:
        return cross_entropy(logits, shift_labels, ignore_index=ignore_index)
    loss = cross_entropy(logits, shift_labels, ignore_index=ignore_index, reduction="sum")
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device, non_blocking=not loss.is_cpu)
    return loss / num_items_in_batch


class Arguments(NamedTuple):
    logits: Tensor
    labels: Tensor
    weight: Tensor | None
    dim: int
    ignore_index: int
    smoothing: float
    softcap: float | None
    z_loss: float
    reduction: str

    @property
    def rows(self) -> list[int]:
        axes = resolve_axes(self.dim, self.logits.ndim)
        return [size for axis, size in enumerate(self.logits.shape) if axis not in axes]

    def prepared(self) -> Loss:
        return prepare(self.logits, self.labels, self.dim, self.weight, *self[4:])


@flattened
def _fake(call: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    peak = call.logits.new_empty(call.rows, dtype=row_type(call.logits))
    loss = peak.new_empty(peak.shape if call.reduction == "none" else ())
    return loss, peak, torch.empty_like(peak)


def _check(call: Arguments) -> None:
    """What `prepare` would, which cannot read the tensors of `torch.func`."""
    valid_options(*call[5:])
    labels = call.logits.shape if call.labels.is_floating_point() else call.rows
    classes = [call.logits.shape[call.dim]]
    for name, x, shape in ("labels", call.labels, labels), ("weight", call.weight, classes):
        if x is not None and tuple(x.shape) != tuple(shape):
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have {tuple(shape)}")


def _general(*inputs: Any) -> tuple[Tensor]:
    """The losses as a formula, and their mean in PyTorch: both have all of autograd."""
    logits, labels, weight, dim, ignored, smoothing, softcap, z_loss, reduction = inputs
    _check(Arguments(*inputs))
    labels, soft = labels.to(logits.device), labels.is_floating_point()
    operands = {"x": logits, "label_smoothing": smoothing or None, "softcap": softcap}
    operands["z_loss"] = z_loss or None
    counted: Any = None if soft else labels != ignored
    shares = counted
    if weight is not None:
        weight = weight.to(logits.device)
        if soft or smoothing:
            operands["class_weight"] = weight.view(-1, *[1] * (logits.ndim - 1 - dim % logits.ndim))
        if not soft:
            places = labels.long().clamp(0, len(weight) - 1)
            own = weight.gather(0, places.flatten()).view_as(places).to(row_type(logits))
            operands["label_weight"] = shares = own.where(counted, 0)
            if z_loss and reduction == "mean":
                operands["z_share"] = shares.sum() / counted.sum()
    operands |= {"targets": labels} if soft else {"labels": labels, "ignored": ignored}
    program = " ".join(["cross_entropy", *(k for k, v in operands.items() if v is not None)])
    (losses,) = differentiable(program, operands, dim, False, row_type(logits))
    if reduction == "none":
        return (losses,)
    return (losses.sum() / (1 if reduction == "sum" else losses.numel() if soft else shares.sum()),)


def _save(ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.options = inputs[3:]


def _gradients(ctx: Context, dy: Tensor, *saved: Any) -> Sequence[Tensor | None]:
    *tensors, peak, log_total = saved or ctx.saved_tensors
    inputs, needs = (*tensors, *ctx.options), ctx.needs_input_grad
    if needs[1] or needs[2] or is_differentiated():
        return gradients_of(lambda *each: _general(*each)[0], inputs, needs, dy)
    if may_overwrite(ctx, inputs[0], dy):
        return [_gradient(Arguments(*inputs).prepared(), dy, peak, log_total, inputs[0].detach())]
    return [_loss_backward(*inputs, dy, peak, log_total)]


@operator(_fake, _save, _gradients, general=_general, replays=True)
@flattened
def _loss(call: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, `peak` and `log_total`."""
    return tuple(call.prepared().run("with_summary"))


@operator(like_first, replays=True)
@flattened
def _loss_backward(call: Arguments, dy: Tensor, peak: Tensor, log_total: Tensor) -> Tensor:
    return _gradient(call.prepared(), dy, peak, log_total)


def _mean(logits: Tensor, labels: Tensor, *options: Any) -> list[Tensor]:
    """The loss, each row's share of it, `peak` and `log_total`."""
    loss = Arguments(logits, labels, None, *options)._replace(reduction="none").prepared()
    losses, *statistics = loss.run("with_summary")
    inputs = {
        "x": arguments.floats("x", losses),
        "labels": arguments.take("labels", loss.values["labels"]),
    }
    return run(slices.mean, inputs, loss.values, None) + statistics


def _mean_gradient(
    logits: Tensor,
    labels: Tensor,
    share: Tensor,
    peak: Tensor,
    log_total: Tensor,
    dy: Tensor,
    *options: Any,
) -> list[Tensor]:
    loss = Arguments(logits, labels, None, *options)._replace(reduction="none").prepared()
    return [_gradient(loss._replace(share=share), dy, peak, log_total)]


class MeanLoss(torch.autograd.Function):
    """The usual eager call. Both passes take three launches, where the operators take five."""

    @staticmethod
    def forward(ctx: Context, logits: Tensor, labels: Tensor, options: tuple[Any, ...]) -> Tensor:
        ctx.options, ctx.key, tensors = options, repr(options), (logits, labels)
        loss, *statistics = replayed(_mean, (_mean, ctx.key), tensors, *tensors, *options)
        ctx.save_for_backward(*tensors, *statistics)
        return loss

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, None, None]:  # type: ignore[override]
        tensors = (*ctx.saved_tensors, dy)
        if torch.is_grad_enabled() or not is_direct(tensors):
            logits, labels, _, peak, log_total, _ = tensors
            return _gradients(ctx, dy, logits, labels, None, peak, log_total)[0], None, None
        key = _mean_gradient, ctx.key
        return replayed(_mean_gradient, key, tensors, *tensors, *ctx.options)[0], None, None


_record = recorder(MeanLoss)


def _gradient(loss: Loss, dy: Tensor, peak: Tensor, log_total: Tensor, out: Any = None) -> Any:
    if "targets" in loss.inputs:  # their sum takes a round anyway
        return loss._replace(reduction="none").run("with_gradient", dy, out)[1]
    values = gradient_values(loss) | {"peak": peak, "log_total": log_total, "dy": dy}
    return run(slices.loss_gradient, loss.inputs, values, loss.axis, out=out)[0]


def gradient_values(loss: Loss) -> dict[str, Any]:
    """What `slices.loss_gradient` takes from a call."""
    values = loss.values | {"classes": loss.classes, "share": loss.share}
    if table := loss.inputs.get("class_weight"):
        values["total_weight"] = partial.total(table[0])
    return values


def run(
    formula: Builtin,
    inputs: dict[str, Input],
    values: dict[str, Any],
    axis: int | None = -1,
    switches: Sequence[str] = (),
    out: Any = None,
) -> list[Any]:
    """A formula, on those of the `values` that it has and that are not None."""
    graph = formula.graph(*switches, *inputs, *partial.present(values))
    wide = partial.compute_type(next(iter(inputs.values())))
    return apply(
        graph, dict(inputs), values, axis, row_dtype=wide, along=("class_weight",), out=out
    )
