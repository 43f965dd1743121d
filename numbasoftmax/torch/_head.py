"""A model's last layer fused with its loss or log-probabilities. It never holds all logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..ops import arguments
from ..ops.logits import valid_softcap
from ..ops.loss import valid_options
from . import _products
from ._autograd import as_operand, evaluate
from ._functions import log_probs
from ._gradients import gradients_of
from ._loss import cross_entropy
from ._operators import (
    LIBRARY,
    Context,
    composite,
    flattened,
    is_differentiated,
    is_direct,
    is_transformed,
    operator,
    row_type,
)
from ._products import Head
from ._sharding import WAITS, agree, checked_labels, gather, name_of, sum_over_ranks, withdraw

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

    def make() -> Head:
        numbers = valid_options(label_smoothing, softcap, z_loss, reduction)
        return Head(
            *_cast(hidden, linear_weight, linear_bias),
            temperatures=None,
            weight=as_operand("weight", weight),
            labels=checked_labels("labels", labels, hidden),
            place=None,
            temperature=1.0,
            ignore_index=arguments.whole("ignore_index", ignore_index, *arguments.INT64),
            smoothing=numbers["label_smoothing"] or 0.0,
            softcap=numbers["softcap"],
            z_loss=numbers["z_loss"] or 0.0,
            reduction=reduction,
            gives="loss",
        )

    return _result_of(make, hidden, group)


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

    def make() -> Head:
        given, each = as_operand("temperature", temperature), None
        if isinstance(given, Tensor):  # one that is learned goes where its gradient is made
            each = given.to(hidden.device) if given.requires_grad else given
        return Head(
            *_cast(hidden, linear_weight, linear_bias),
            temperatures=each,
            weight=None,
            labels=checked_labels("ids", ids, hidden),
            place=None,
            temperature=arguments.real("temperature", given) if each is None else 1.0,
            ignore_index=arguments.whole("ignore_index", ignore_index, *arguments.INT64),
            smoothing=0.0,
            softcap=valid_softcap(softcap),
            z_loss=0.0,
            reduction="none",
            gives="log_probs and entropy" if return_entropy else "log_probs",
        )

    result = _result_of(make, hidden, group)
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


def _result_of(make: Callable[[], Head], hidden: Tensor, group: Any) -> Tensor:
    """Whatever is wrong with this rank's arguments, the others hear of it."""
    name = None if group is None else name_of(group)
    try:
        _products.check(head := make())
    except Exception:
        if name is not None:
            withdraw(hidden, name)
        raise
    return _linear_head(*head, name)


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
    if is_transformed():
        return _unfused(*head, group)
    needs = [x is not None and x.requires_grad and torch.is_grad_enabled() for x in head[:4]]
    # In float16, a gradient that is made before its loss scale is known would underflow.
    early = head.reduction in ("mean", "sum") and head.hidden.dtype != torch.float16
    if group is None and early and any(needs) and _has_many_tokens(head):
        return _head_with_gradients(*head, needs)[0]
    fixed = Head._make(x.detach() if isinstance(x, Tensor) else x for x in head)
    if group is None:
        return _head_merged(*head, _head_summaries(*fixed), None)[0]
    place = agree(*shared_by_ranks(head, needs), group)[:2].cpu()
    summaries = gather(_head_summaries(*fixed._replace(place=place)), group)
    slices = summaries.movedim(0, 1).flatten(1, 2)  # a rank's slices follow those of the one before
    return _head_merged(*head._replace(place=place), slices, group)[0]


def _has_many_tokens(head: Head) -> bool:
    """Both answers give the right result, so an export may not be tied to either."""
    if torch.compiler.is_exporting():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(head.tokens >= FEWEST_TOKENS)
    return head.tokens >= FEWEST_TOKENS


def shared_by_ranks(
    head: Head, needs: Sequence[bool]
) -> tuple[Tensor, int, str, list[int], list[Tensor], int]:
    """The arguments of `agree`. The head always waits for the GPU, to learn its place."""
    shared = [x for x in (head.labels, head.temperatures, head.weight) if x is not None]
    types = [None if x is None else x.dtype for x in (head.hidden, head.temperatures, head.weight)]
    options = (
        head.temperature,
        head.smoothing,
        head.softcap,
        head.z_loss,
        head.reduction,
        head.gives,
    )
    learns_weights = head.weight is not None and head.weight.requires_grad
    facts = repr((types, options, needs[0], needs[3], any(needs), learns_weights))
    sizes = [head.ignore_index, *(n for x in (head.hidden, *shared) for n in (x.ndim, *x.shape))]
    return head.hidden, head.linear_weight.shape[0], facts, sizes, shared, WAITS


@flattened
def _summaries_fake(head: Head) -> Tensor:
    shape = len(head.statistics), _products.SLICES, head.tokens
    return head.hidden.new_empty(shape, dtype=row_type(head.hidden))


@operator(_summaries_fake)
@flattened
def _head_summaries(head: Head) -> Tensor:
    return _products.summaries(head)


def _with_gradient(made: Any, gradients: Callable[..., Sequence[Tensor | None]]) -> None:
    """Give an operator of a `Head` the gradient of its first result. The others are saved."""

    def save(ctx: Context, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*inputs[:_TENSORS], *output[1:])
        ctx.options, ctx.last = inputs[_TENSORS:_FIELDS], inputs[-1]

    def backward(ctx: Context, dy: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        head = Head(*saved[:_TENSORS], *ctx.options)
        found = [] if dy is None else gradients(head, dy, saved[_TENSORS:], needs, ctx.last)
        return *found, *[None] * (len(needs) - len(found))

    torch.library.register_autograd(made, backward, setup_context=save, lib=LIBRARY)


def _unfused_gradients(
    head: Head, dy: Tensor, needs: Sequence[bool], group: str | None
) -> list[Tensor | None]:
    wanted = tuple(name for name, need in zip(Head._fields, needs, strict=False) if need)
    found = gradients_of(
        lambda learned: _unfused(*head._replace(**learned), group), head._asdict(), dy, wanted
    )
    return [found.get(name) for name in Head._fields]


@flattened
def _merged_fake(head: Head, *_: Any) -> tuple[Tensor, Tensor]:
    entropy, shape = head.gives.endswith("entropy"), tuple(head.hidden.shape[:-1])
    statistics = head.hidden.new_empty((2 + entropy, head.tokens), dtype=row_type(head.hidden))
    shape = () if head.reduction != "none" else (2, *shape) if entropy else shape
    return statistics.new_empty(shape), statistics


def _merged_gradients(
    head: Head, dy: Tensor, saved: Sequence[Tensor], needs: Sequence[bool], group: str | None
) -> Sequence[Tensor | None]:
    if needs[4] or is_differentiated():
        return _unfused_gradients(head, dy, needs, group)
    found = list(_head_gradients(*head, dy, *saved, needs[:4]))
    for shared in (0, 3):
        if needs[shared] and group is not None:
            found[shared] = sum_over_ranks(found[shared], group)
    if head.temperatures is not None and needs[3] and head.temperatures.shape != found[3].shape:
        found[3] = found[3][..., None].sum_to_size(head.temperatures.shape)
    return [each if need else None for each, need in zip(found, needs, strict=False)]


@operator(_merged_fake)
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


def _early_gradients(
    head: Head, dy: Tensor, made: Sequence[Tensor], needs: Sequence[bool], _: Any
) -> Sequence[Tensor | None]:
    if needs[4] or is_differentiated():
        return _unfused_gradients(head, dy, needs, None)
    return [_scaled(each, dy) if need else None for each, need in zip(made, needs, strict=False)]


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """In place, where nothing reads it again. The factor is not rounded to 16 bits."""
    in_place = is_direct((gradient, factor)) and not torch_private.keeps_graph()
    operands = {"x": gradient, "factor": factor, "out": gradient if in_place else None}
    return evaluate("scaled", operands, None)[0]


@operator(_early_fake)
@flattened
def _head_with_gradients(
    head: Head, needs: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    loss, d_hidden, d_weight, d_bias = _products.with_gradients(head, needs)
    return loss, d_hidden, d_weight, d_bias


_with_gradient(_head_merged, _merged_gradients)
_with_gradient(_head_with_gradients, _early_gradients)
