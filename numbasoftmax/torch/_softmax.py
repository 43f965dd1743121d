"""Softmax, log-softmax, logsumexp and softmax over sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import numbasoftmax as ns

from ..arrays import dtype_name
from ..formulas import softmax as formulas
from ..layout import resolve_axes
from ..ops import partial
from ..ops.apply import apply
from ..ops.arguments import floats, hashable_axis
from ..ops.softmax import rows
from ._operator import (
    Context,
    contiguous_first,
    contiguous_like,
    contiguous_out,
    like_second,
    operator,
    result_like,
    result_type,
)
from ._options import (
    Dim,
    as_axis,
    as_dims,
    as_tensor,
    bias_gradient,
    bias_gradient_type,
    masked_by,
    pack,
    unpack,
)


def softmax(
    x: Tensor,
    dim: Dim = -1,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    lengths: Any = None,
    causal: bool | str = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`numbasoftmax.softmax`, differentiable in `x` and `bias`. It saves its result."""
    options = pack(bias, mask, lengths, temperature, causal)
    return _contiguous_softmax(x, *options, as_dims(dim), False, dtype or _autocast_type(x))


def log_softmax(
    x: Tensor,
    dim: Dim = -1,
    *,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    lengths: Any = None,
    causal: bool | str = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`numbasoftmax.log_softmax`, differentiable in `x` and `bias`. It saves its result."""
    options = pack(bias, mask, lengths, temperature, causal)
    return _contiguous_softmax(x, *options, as_dims(dim), True, dtype or _autocast_type(x))


def logsumexp(
    x: Tensor, dim: Dim = -1, *, keepdims: bool = False, mask: Tensor | None = None
) -> Tensor:
    """`numbasoftmax.logsumexp`, differentiable in `x`, which it saves."""
    return _logsumexp(x, as_tensor(mask), as_dims(dim), keepdims, _autocast_type(x))


def sequence_softmax(x: Tensor, offsets: Any, *, temperature: float = 1.0) -> Tensor:
    """`numbasoftmax.sequence_softmax`, differentiable in `x`. It saves its result."""
    return _contiguous_sequence_softmax(x, as_tensor(offsets), temperature)


def _autocast_type(x: Tensor) -> torch.dtype | None:
    """CUDA autocast makes PyTorch's own forms return float32. Ours do, with no copy of `x`."""
    widen = torch.is_autocast_enabled() and x.is_cuda and x.dtype != torch.float64
    return torch.float32 if widen else None


def _softmax_save(ctx: Context, inputs: Sequence[Any], y: Tensor) -> None:
    """A learned bias with more digits than `y` needs `y` again in its own type, and so `x`."""
    x, bias, mask, lengths, temperatures, ctx.temperature, *ctx.options, _ = inputs
    learned = bias is not None and bias.requires_grad
    ctx.recomputes = learned and torch.promote_types(y.dtype, bias.dtype) != y.dtype
    ctx.save_for_backward(x if ctx.recomputes else y, bias, mask, lengths, temperatures)
    ctx.dtype = x.dtype if x.is_floating_point() else y.dtype
    if learned:
        ctx.dtype = bias_gradient_type(ctx.dtype, bias)


def _softmax_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    saved, bias, mask, lengths, temperatures = ctx.saved_tensors
    options = lengths, temperatures, ctx.temperature, *ctx.options, ctx.dtype
    y = _contiguous_softmax(saved, bias, mask, *options) if ctx.recomputes else saved
    dx = _softmax_backward(dy, y, masked_by(bias, mask), *options)
    if not ctx.needs_input_grad[1]:
        return [dx]
    return [dx, bias_gradient(dx, bias, temperatures, ctx.temperature)]  # autograd rounds both


@operator(lambda x, *rest: contiguous_like(x, rest[-1]), _softmax_save, _softmax_gradients)
def _contiguous_softmax(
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
    options = unpack(mask, lengths, temperatures, temperature, causal)
    forward: Any = ns.log_softmax if log else ns.softmax
    return forward(x, as_axis(dim), bias=bias, dtype=dtype, out=contiguous_out(x, dtype), **options)


@operator(lambda dy, y, *rest: result_like(y, rest[-1]))
def _softmax_backward(
    dy: Tensor,
    y: Tensor,
    mask: Tensor | None,
    lengths: Tensor | None,
    temperatures: Tensor | None,
    temperature: float,
    causal: str,
    dim: Sequence[int] | None,
    log: bool,
    dtype: torch.dtype,
) -> Tensor:
    """The public backward pass, but written straight in `dtype`."""
    formula = formulas.log_softmax_backward if log else formulas.softmax_backward
    inputs = {"y": floats("y", y), "dy": floats("dy", dy)}
    options = unpack(mask, lengths, temperatures, temperature, causal)
    options["dtype"] = None if dtype == y.dtype else dtype
    return rows(formula, inputs, as_axis(dim), **options)


def _logsumexp_fake(x: Tensor, mask: Any, dim: Any, keepdims: bool, dtype: Any) -> Tensor:
    axes = resolve_axes(hashable_axis(dim), x.ndim)
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes]
    return x.new_empty(shape, dtype=result_type(x, dtype))


def _logsumexp_save(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
    x, mask, ctx.dim, ctx.keepdims, _ = inputs
    ctx.save_for_backward(x, mask)


def _logsumexp_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    return [_logsumexp_backward(dy, *ctx.saved_tensors, ctx.dim, ctx.keepdims)]


@operator(_logsumexp_fake, _logsumexp_save, _logsumexp_gradients)
def _logsumexp(
    x: Tensor,
    mask: Tensor | None,
    dim: Sequence[int] | None,
    keepdims: bool,
    dtype: torch.dtype | None,
) -> Tensor:
    options = {"mask": mask, "keepdims": keepdims, "row_dtype": dtype_name(result_type(x, dtype))}
    return apply(formulas.logsumexp.graph(), {"x": floats("x", x)}, {}, dim, **options)[0]


@operator(like_second)
def _logsumexp_backward(
    dy: Tensor, x: Tensor, mask: Tensor | None, dim: Sequence[int] | None, keepdims: bool
) -> Tensor:
    return partial.weighted_softmax(x, dy, dim, mask=mask)


def _sequence_save(ctx: Context, inputs: Sequence[Any], y: Tensor) -> None:
    _, offsets, ctx.temperature = inputs
    ctx.save_for_backward(y, offsets)


def _sequence_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    return [_sequence_softmax_backward(dy, *ctx.saved_tensors, ctx.temperature)]


@operator(contiguous_first, _sequence_save, _sequence_gradients)
def _contiguous_sequence_softmax(x: Tensor, offsets: Tensor, temperature: float) -> Tensor:
    return ns.sequence_softmax(x, offsets, temperature=temperature, out=contiguous_out(x))


@operator(like_second)
def _sequence_softmax_backward(
    dy: Tensor, y: Tensor, offsets: Tensor, temperature: float
) -> Tensor:
    return ns.sequence_softmax_backward(dy, y, offsets, temperature=temperature)
