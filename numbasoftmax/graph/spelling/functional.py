"""PyTorch's functions of whole rows: the softmaxes, norms and losses of `torch.nn.functional`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import softmaxes
from ..mistakes import refuse
from ..nodes import node
from ..tracing import Value, check_axis
from .arrays import cast_if_given, float_type_of
from .elements import clip, either, one_of, xlogy
from .reductions import dot, row_mean, row_norm, row_sum
from .table import Operand, spelt


def _torch_softmax(normalise: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
    def softmax(x: Value, axis: Any = None, dtype: Any = None, *, _stacklevel: int = 0) -> Any:
        check_axis(axis)
        x = cast_if_given(x, dtype)
        return normalise(x if sign > 0 else -x)

    return softmax


spelt(torch="softmax")(_torch_softmax(softmaxes.softmax))
spelt(torch="softmin")(_torch_softmax(softmaxes.softmax, -1))
spelt(torch="log_softmax")(_torch_softmax(softmaxes.log_softmax))


@spelt(torch="normalize")
def _normalize(x: Value, p: Any = 2, axis: Any = 1, eps: Operand = 1e-12) -> Any:
    check_axis(axis)
    return x / clip(row_norm(x, p), eps)


@spelt(torch="cosine_similarity")
def _cosine_similarity(x: Value, x2: Value, axis: Any = 1, eps: Operand = 1e-8) -> Any:
    check_axis(axis)
    return dot(x, x2) / clip(row_norm(x), eps) / clip(row_norm(x2), eps)


@spelt(torch="layer_norm")
def _layer_norm(
    x: Value,
    normalized_shape: Any,
    weight: Operand = None,
    bias: Operand = None,
    eps: Operand = 1e-5,
) -> Any:
    normed = _rms_norm(x - row_mean(x), normalized_shape, weight, eps)
    return normed if bias is None else normed + bias


@spelt(torch="rms_norm")
def _rms_norm(x: Value, normalized_shape: Any, weight: Operand = None, eps: Operand = None) -> Any:
    if len(normalized_shape) != 1:
        refuse("a formula sees one row, which has one axis", "x.shape[-1:] as the shape")
    if eps is None:
        eps = 2.0**-52 if float_type_of(x) == "float64" else 2.0**-23
    normed = x / np.sqrt(row_mean(x * x) + eps)
    return normed if weight is None else normed * weight


def _loss(terms: Value, reduction: str) -> Any:
    if one_of("reduction", reduction, "none", "sum", "mean") == "none":
        return terms
    return row_sum(terms) if reduction == "sum" else row_mean(terms)


def _only_defaults(**options: Any) -> None:
    for name, given in options.items():
        one_of(name, given, None)


@spelt(torch="kl_div")
def _kl_div(
    x: Value, target: Value, *, reduction: str = "mean", log_target: bool = False, **rest: Any
) -> Any:
    _only_defaults(**rest)
    if reduction == "batchmean":
        refuse("a formula sees no batch", "reduction='sum', and the mean after the call")
    terms = np.exp(target) * (target - x) if log_target else xlogy(target, target) - target * x
    return _loss(terms, reduction)


def _enter_loss(name: str, terms: Callable[..., Any]) -> None:
    """A loss on single elements. Its own options are the other parameters of `terms`."""
    own = inspect.signature(terms).parameters

    @spelt(torch=name)
    def loss(
        x: Value, target: Operand, weight: Operand = None, *, reduction: str = "mean", **rest: Any
    ) -> Any:
        _only_defaults(**{key: given for key, given in rest.items() if key not in own})
        if not name.startswith("binary"):  # the others' mean would be a weighted one
            _only_defaults(weight=weight)
        found = terms(x, target, **{key: given for key, given in rest.items() if key in own})
        return _loss(found if weight is None else weight * found, reduction)


def _huber(x: Value, target: Operand, delta: Operand = 1.0) -> Any:
    miss = abs(x - target)
    return either(miss < delta, 0.5 * miss * miss, delta * (miss - 0.5 * delta))


def _smooth_l1(x: Value, target: Operand, beta: Operand = 1.0) -> Any:
    miss = abs(x - target)
    return either(miss < beta, 0.5 * miss * miss / beta, miss - 0.5 * beta)


def _with_logits(x: Value, target: Operand, pos_weight: Operand = None) -> Any:
    scale = 1 if pos_weight is None else 1 + (pos_weight - 1) * target
    return (1 - target) * x + scale * np.logaddexp(0, -x)


_enter_loss("mse_loss", lambda x, target: np.square(x - target))
_enter_loss("l1_loss", lambda x, target: abs(x - target))
_enter_loss("huber_loss", _huber)
_enter_loss("smooth_l1_loss", _smooth_l1)
_enter_loss("binary_cross_entropy_with_logits", _with_logits)
_enter_loss(
    "binary_cross_entropy",
    lambda p, target: (target - 1) * clip(np.log1p(-p), -100) - target * clip(np.log(p), -100),
)


@spelt(torch="nll_loss")
def _nll_loss(
    log_p: Value,
    target: Operand,
    weight: Operand = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: Operand = 0.0,
    **rest: Any,
) -> Any:
    """The mean over no label, when the row's own is ignored, is NaN."""
    _only_defaults(**rest)
    one_of("reduction", reduction, "none", "sum", "mean")
    trace, target = log_p.trace, log_p.trace.take(target)
    if weight is not None:
        weight = trace.take(weight)
        log_p = weight * log_p
    loss = -row_sum(target * log_p) if target.is_row else -log_p[target]
    if isinstance(label_smoothing, Value) or label_smoothing:
        loss = (1 - label_smoothing) * loss - label_smoothing * row_mean(log_p)
    if target.is_row:
        return loss
    if weight is not None and reduction == "mean":
        loss = loss / weight[target]
    ignored = node("is_ignored", target.index, trace.take(ignore_index).index)
    return np.where(Value(trace, ignored, False), math.nan if reduction == "mean" else 0, loss)


spelt(torch="cross_entropy")(
    lambda x, *args, **options: _nll_loss(softmaxes.log_softmax(x), *args, **options)
)
