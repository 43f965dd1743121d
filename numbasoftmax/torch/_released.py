"""Operators that only exported models still call.

Their rows keep the order of the axes of `x` in memory, and a stored graph may view them so.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._autograd import differentiable, gradients
from ._dropout import _contiguous_softmax_dropout
from ._loss import _loss
from ._operator import composite, result_like, result_type
from ._sharded import _contiguous_sharded_log_softmax
from ._softmax import _contiguous_sequence_softmax, _contiguous_softmax


def _laid_out_as(x: Tensor, y: Tensor) -> Tensor:
    return y if x.is_contiguous() else result_like(x, y.dtype).copy_(y)


@composite
def _softmax(
    x: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    lengths: Tensor | None,
    temperatures: Tensor | None,
    temperature: float,
    causal: str,
    dim: Sequence[int] | None,
    log: bool,
    dtype: torch.dtype | None,
) -> Tensor:
    options = bias, mask, lengths, temperatures, temperature, causal
    return _laid_out_as(x, _contiguous_softmax(x, *options, dim, log, dtype))


@composite
def _softmax_dropout(
    x: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    lengths: Tensor | None,
    temperatures: Tensor | None,
    temperature: float,
    causal: str,
    stored_seed: Tensor | None,
    seed: int,
    offset: int,
    p: float,
) -> Tensor:
    options = bias, mask, lengths, temperatures, temperature, causal
    return _laid_out_as(x, _contiguous_softmax_dropout(x, *options, stored_seed, seed, offset, p))


@composite
def _sequence_softmax(x: Tensor, offsets: Tensor, temperature: float) -> Tensor:
    return _laid_out_as(x, _contiguous_sequence_softmax(x, offsets, temperature))


@composite
def _sharded_log_softmax(x: Tensor, group: str) -> Tensor:
    return _laid_out_as(x, _contiguous_sharded_log_softmax(x, group))


@composite
def _cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, reduction: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, then `peak`, `log_total` and the weight of a row."""
    loss, *summary = _loss(logits, labels, None, -1, ignore_index, smoothing, None, 0.0, reduction)
    count = (labels != ignore_index).sum() if reduction == "mean" else 1
    return loss, *summary, loss.new_ones(()) / count


@composite
def _logsumexp(
    x: Tensor,
    mask: Tensor | None,
    dim: Sequence[int] | None,
    keepdims: bool,
    dtype: torch.dtype | None,
) -> Tensor:
    operands = {"x": x, "mask": mask}
    return differentiable("logsumexp", operands, dim, keepdims, result_type(x, dtype))[0]


@composite
def _logsumexp_backward(
    dy: Tensor, x: Tensor, mask: Tensor | None, dim: Sequence[int] | None, keepdims: bool
) -> Tensor:
    (dx,) = gradients("logsumexp", {"x": x, "mask": mask}, {"x": True}, dy, dim)
    return dx
