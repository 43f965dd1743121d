"""A model's last layer fused with its loss or log-probabilities. It never holds all logits."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..formulas import slices
from ..ops.arguments import floats
from . import _products
from ._logits import log_probs
from ._loss import cross_entropy, run
from ._operator import (
    Context,
    are_plain,
    composite,
    flattened,
    gradients_of,
    is_differentiated,
    is_transformed,
    is_watched,
    operator,
    row_type,
)
from ._options import as_tensor, row_value
from ._products import Head
from ._ranks import gather, name_of, sum_over_ranks

FEWEST_TOKENS = 1024  # for three products. With fewer, reading the weight for each chunk costs more
_FIELDS, _TENSORS = len(Head._fields), 7


def linear_cross_entropy(
    hidden: Tensor,
    linear_weight: Tensor,
    labels: Any,
    *,
    linear_bias: Tensor | None = None,
    weight: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: str = "mean",
    group: Any = None,
) -> Tensor:
    """`cross_entropy` of `F.linear(hidden, linear_weight, linear_bias)`, made in pieces.

    With `group`, each rank holds some rows of the layer, in rank order. All else is the same on
    every rank, and so are the loss and the gradient of `hidden`.
    """
    tensors = *_cast(hidden, linear_weight, linear_bias), None, as_tensor(weight), as_tensor(labels)
    options = ignore_index, label_smoothing, softcap, z_loss, reduction, "loss"
    return _evaluate(Head(*tensors, None, 1.0, *options), group)


def linear_log_probs(
    hidden: Tensor,
    linear_weight: Tensor,
    ids: Any,
    *,
    linear_bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    group: Any = None,
) -> Any:
    """`log_probs` of `F.linear(hidden, linear_weight, linear_bias)`, as `linear_cross_entropy`."""
    value = row_value(temperature, hidden)
    temperatures, number = (value, 1.0) if isinstance(value, Tensor) else (None, value)
    tensors = *_cast(hidden, linear_weight, linear_bias), temperatures, None, as_tensor(ids)
    gives = "log_probs and entropy" if return_entropy else "log_probs"
    options = ignore_index, 0.0, softcap, 0.0, "none", gives
    result = _evaluate(Head(*tensors, None, number, *options), group)
    return (result[0], result[1]) if return_entropy else result


def _cast(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, Any, Any]:
    """As autocast does for `F.linear`."""
    device = hidden.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return hidden, weight, bias

    def cast(x: Tensor | None) -> Tensor | None:
        if x is None or x.dtype == torch.float64 or not x.is_floating_point():
            return x
        return x.to(torch.get_autocast_dtype(device))

    return cast(hidden), cast(weight), cast(bias)


def _evaluate(head: Head, group: Any) -> Tensor:
    name = None if group is None else name_of(group)
    return (_unfused if is_transformed() else _linear_head)(*head, name)


@flattened
def _unfused(head: Head, group: str | None) -> Tensor:
    """It has all of autograd, and holds the logits."""
    if group is not None:
        raise RuntimeError(
            "with a group, the head has no second derivatives, torch.func or learned class weights"
        )
    with torch.autocast(head.hidden.device.type, enabled=False):
        logits = torch.nn.functional.linear(*head[:3])
    options: Any = {"ignore_index": head.ignore_index, "softcap": head.softcap}
    if head.gives == "loss":
        options |= {"weight": head.weight, "label_smoothing": head.smoothing, "z_loss": head.z_loss}
        return cross_entropy(logits, head.labels, reduction=head.reduction, **options)
    options["temperature"] = head.temperature if head.temperatures is None else head.temperatures
    if head.gives == "log_probs":
        return log_probs(logits, head.labels, **options)
    return torch.stack(log_probs(logits, head.labels, return_entropy=True, **options))


@composite
@flattened
def _linear_head(head: Head, group: str | None) -> Tensor:
    """Every collective is here or in `_merged_gradients`, where the compiler can see it."""
    needs = [x is not None and x.requires_grad and torch.is_grad_enabled() for x in head[:4]]
    # In float16, a gradient that is made before its loss scale is known would underflow.
    early = head.reduction in ("mean", "sum") and head.hidden.dtype != torch.float16
    if group is None and early and any(needs) and head.tokens >= FEWEST_TOKENS:
        return _head_with_gradients(*head, needs)[0]
    fixed = Head._make(x.detach() if isinstance(x, Tensor) else x for x in head)
    if group is None:
        return _head_merged(*head, _head_summaries(*fixed), None)[0]
    everyone = gather(_head_description(*fixed, needs), group)
    place = _head_place(*fixed, everyone, torch_private.group_named(group).rank())
    summaries = gather(_head_summaries(*fixed._replace(place=place)), group)
    return _head_merged(*head._replace(place=place), summaries.movedim(0, 1).flatten(1, 2), group)[
        0
    ]


@operator(lambda hidden, *_: hidden.new_empty(3, dtype=torch.int64))
@flattened
def _head_description(head: Head, needs: Sequence[bool]) -> Tensor:
    """This rank's width, or -1 if its arguments are bad; and two checksums of what ranks share."""
    try:
        _products.check(head)
    except (TypeError, ValueError):
        return torch.tensor([-1, 0, 0], device=head.hidden.device)
    shared = [None if x is None else (x.shape, x.dtype) for x in (head.hidden, *head[3:5])]
    digest = zlib.crc32(repr((shared, head[_TENSORS:], needs[0], needs[3], any(needs))).encode())
    mine = torch.tensor([len(head.linear_weight), digest, 0], device=head.hidden.device)
    labels = head.labels.to(mine).flatten()
    mine[2] = (labels * torch.arange(1, 1 + len(labels), device=mine.device)).sum()
    return mine


@operator(lambda *_: torch.empty(2, dtype=torch.int64, device="cpu"))
@flattened
def _head_place(head: Head, everyone: Tensor, rank: int) -> Tensor:
    """If any rank has bad arguments, every rank raises here, and none waits for another."""
    widths, digests, labels = everyone.T.tolist()
    if widths[rank] < 0:
        _products.check(head)
    if -1 in widths:
        raise ValueError(f"rank {widths.index(-1)} was given bad arguments: see its error")
    if len(set(digests)) > 1:
        raise ValueError(
            "the ranks differ in their options, in the shape or type of hidden, or in what needs a "
            "gradient, but must differ only in linear_weight and linear_bias"
        )
    if len(set(labels)) > 1:
        raise ValueError("the ranks differ in their labels or ids, but must all have the same")
    return torch.tensor([sum(widths[:rank]), sum(widths)], device="cpu")


@flattened
def _summaries_fake(head: Head) -> Tensor:
    shape = len(head.statistics), _products.SLICES, head.tokens
    return head.hidden.new_empty(shape, dtype=row_type(head.hidden))


@operator(_summaries_fake)
@flattened
def _head_summaries(head: Head) -> Tensor:
    return _products.summaries(head)


def _save(ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS], *output[1:])
    ctx.options, ctx.last = inputs[_TENSORS:_FIELDS], inputs[-1]


def _saved(ctx: Context) -> tuple[Head, Sequence[Tensor]]:
    saved = ctx.saved_tensors
    return Head(*saved[:_TENSORS], *ctx.options), saved[_TENSORS:]


@flattened
def _merged_fake(head: Head, *_: Any) -> tuple[Tensor, Tensor]:
    entropy, shape = head.gives.endswith("entropy"), tuple(head.hidden.shape[:-1])
    statistics = head.hidden.new_empty((2 + entropy, head.tokens), dtype=row_type(head.hidden))
    shape = () if head.reduction != "none" else (2, *shape) if entropy else shape
    return statistics.new_empty(shape), statistics


def _merged_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor | None]:
    (head, (statistics,)), group, needs = _saved(ctx), ctx.last, ctx.needs_input_grad
    if needs[4] or is_differentiated():
        return gradients_of(_unfused, (*head, group), needs, dy)
    found = list(_head_gradients(*head, dy, statistics, needs[:4]))
    for shared in (0, 3):
        if needs[shared] and group is not None:
            found[shared] = sum_over_ranks(found[shared], group)
    if head.temperatures is not None and needs[3] and head.temperatures.shape != found[3].shape:
        found[3] = found[3][..., None].sum_to_size(head.temperatures.shape)
    return [each if need else None for each, need in zip(found, needs, strict=False)]


@operator(_merged_fake, _save, _merged_gradients)
@flattened
def _head_merged(head: Head, summaries: Tensor, group: str | None) -> tuple[Tensor, Tensor]:
    """Only its backward pass reads the layer, or needs the `group`."""
    return _products.merged(head, summaries)


@flattened
def _gradients_fake(head: Head, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(_products.empty_gradients(head, rest[-1], row_type(head.hidden)))


@operator(_gradients_fake)
@flattened
def _head_gradients(
    head: Head, dy: Tensor, statistics: Tensor, needs: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_hidden, d_weight, d_bias, d_temperature = _products.gradients(head, dy, statistics, needs)
    return d_hidden, d_weight, d_bias, d_temperature


@flattened
def _early_fake(head: Head, needs: Sequence[bool]) -> tuple[Tensor, ...]:
    loss = head.hidden.new_empty((), dtype=row_type(head.hidden))
    return loss, *_products.empty_gradients(head, needs, head.hidden.dtype)[:3]


def _early_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor | None]:
    (head, found), needs = _saved(ctx), ctx.needs_input_grad
    if needs[4] or is_differentiated():
        return gradients_of(_unfused, (*head, None), needs, dy)
    return [_scaled(each, dy) if need else None for each, need in zip(found, needs, strict=False)]


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """In place, where nothing reads it again. The factor is not rounded to 16 bits."""
    if is_watched() or not are_plain((gradient, factor)):
        return gradient * factor.view(1)
    out = None if torch_private.keeps_graph() else gradient
    return run(slices.scaled, {"x": floats("x", gradient)}, {"factor": factor}, None, out=out)[0]


@operator(_early_fake, _save, _early_gradients)
@flattened
def _head_with_gradients(
    head: Head, needs: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    loss, d_hidden, d_weight, d_bias = _products.with_gradients(head, needs)
    return loss, d_hidden, d_weight, d_bias
