"""Dropout, alone and fused into softmax. Both save a seed for the backward pass, never a mask."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import numbasoftmax as ns

from ..layout import resolve_axes
from ..ops.arguments import hashable_axis
from ._batching import Batched, one_by_one
from ._operator import (
    Context,
    contiguous_first,
    contiguous_out,
    is_differentiated,
    like_first,
    like_second,
    operator,
    result_like,
    result_type,
)
from ._options import Dim, as_dims, bias_gradient, bias_gradient_type, pack, unpack
from ._seed import fresh_seed, signed
from ._softmax import any_softmax, softmax_gradients

_TRAINING = True, "upscale_in_train", None  # the last arguments of `_dropout`


def dropout(
    x: Tensor,
    p: float = 0.5,
    *,
    seed: int | Tensor | None = None,
    offset: int = 0,
    training: bool = True,
    mode: str = "upscale_in_train",
    axis: Dim = None,
    return_mask: bool = False,
) -> Any:
    """`numbasoftmax.dropout`, differentiable in `x`. By default it follows `torch.manual_seed`."""
    if not training and mode == "upscale_in_train" and 0 <= p <= 1 and not return_mask:
        return x
    stream = _stream(x, seed if training else 0, offset)
    apply = _dropout_with_mask if return_mask else _dropout
    return apply(x, *stream, p, training, mode, as_dims(axis))


def softmax_dropout(
    x: Tensor,
    p: float,
    *,
    seed: int | Tensor | None = None,
    offset: int = 0,
    temperature: float | Tensor = 1.0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    lengths: Any = None,
    causal: bool | str = False,
) -> Tensor:
    """`numbasoftmax.softmax_dropout`, differentiable in `x`, `bias` and `temperature`."""
    options = pack(x, bias, mask, lengths, temperature, causal)
    return _contiguous_softmax_dropout(x, *options, *_stream(x, seed, offset), p)


def _stream(x: Tensor, seed: Any, offset: int) -> tuple[Tensor | None, int, int]:
    """`stored_seed, seed, offset`. A stored seed takes the place of the number."""
    if seed is None:
        seed = fresh_seed(x.device)
    if isinstance(seed, Tensor):
        return seed, 0, signed("offset", offset)
    return None, signed("seed", seed), signed("offset", offset)


def _unsigned(stored_seed: Tensor | None, seed: int, offset: int) -> dict[str, Any]:
    return {"seed": seed % 2**64 if stored_seed is None else stored_seed, "offset": offset % 2**64}


def _dropout_save(ctx: Context, inputs: Sequence[Any], output: Any) -> None:
    _, stored_seed, *ctx.options = inputs
    ctx.save_for_backward(stored_seed)


def _dropout_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    """Dropout is its own backward pass, so it has derivatives of every order."""
    return [_dropout(dy, *ctx.saved_tensors, *ctx.options)]


class Dropout(torch.autograd.Function):
    """For `torch.func` and forward mode. It takes the operator, then that operator's arguments."""

    @staticmethod
    def forward(name: str, *inputs: Any) -> Any:
        return getattr(torch.ops.numbasoftmax, name)(*inputs)

    @staticmethod
    def setup_context(ctx: Context, inputs: Sequence[Any], output: Any) -> None:
        _dropout_save(ctx, inputs[1:], output)
        ctx.save_for_forward(inputs[2])
        ctx.with_mask = isinstance(output, tuple)

    @staticmethod
    def backward(ctx: Context, dy: Tensor, *_: Any) -> Any:  # type: ignore[override]
        return None, *_dropout_gradients(ctx, dy), *[None] * 7

    @staticmethod
    def jvp(ctx: Context, _: None, tangent: Tensor, *rest: Any) -> Any:  # type: ignore[override]
        (dropped,) = _dropout_gradients(ctx, tangent)
        return (dropped, None) if ctx.with_mask else dropped

    @staticmethod
    def vmap(info: Any, places: Sequence[Any], name: str, *inputs: Any) -> Batched:
        """A mask goes by an element's place in its sample, so samples cannot share a call."""
        places = [*places[1:3], *[None] * 6]
        return one_by_one(partial(Dropout.apply, name), info.batch_size, places, inputs)


@operator(like_first, _dropout_save, _dropout_gradients, general=partial(Dropout.apply, "dropout"))
def _dropout(
    x: Tensor,
    stored_seed: Tensor | None,
    seed: int,
    offset: int,
    p: float,
    training: bool,
    mode: str,
    axis: Sequence[int] | None,
) -> Tensor:
    options: Any = {"training": training, "mode": mode, "axis": axis}
    return ns.dropout(x, p, **options, **_unsigned(stored_seed, seed, offset))


def _with_mask_fake(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    varies = resolve_axes(hashable_axis(rest[-1]), x.ndim)
    shape = [n if a in varies else 1 for a, n in enumerate(x.shape)]
    return result_like(x), result_like(x, torch.bool, shape)


@operator(
    _with_mask_fake,
    _dropout_save,
    _dropout_gradients,
    general=partial(Dropout.apply, "dropout_with_mask"),
)
def _dropout_with_mask(
    x: Tensor,
    stored_seed: Tensor | None,
    seed: int,
    offset: int,
    p: float,
    training: bool,
    mode: str,
    axis: Sequence[int] | None,
) -> tuple[Tensor, Tensor]:
    options: Any = {"training": training, "mode": mode, "axis": axis, "return_mask": True}
    return ns.dropout(x, p, **options, **_unsigned(stored_seed, seed, offset))


def _unfused(x: Tensor, *rest: Any) -> Tensor:
    """The same mask, in two steps. It rounds once, as the fused kernel does."""
    *options, stored_seed, seed, offset, p = rest
    dtype = result_type(x)
    weights = any_softmax(x, *options, -1, False, torch.promote_types(dtype, torch.float32))
    return _dropout(weights, stored_seed, seed, offset, p, *_TRAINING).to(dtype)


def _fused_save(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
    *tensors, ctx.temperature, ctx.causal, stored_seed = inputs[:-3]
    ctx.save_for_backward(*tensors, stored_seed)
    ctx.numbers = inputs[-3:]


def _fused_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor | None]:
    x, bias, mask, lengths, temperatures, stored_seed = ctx.saved_tensors
    options = bias, mask, lengths, temperatures, ctx.temperature, ctx.causal
    if ctx.needs_input_grad[4] or is_differentiated():
        wide = dy.to(torch.promote_types(dy.dtype, torch.float32))
        kept = _dropout(wide, stored_seed, *ctx.numbers, *_TRAINING)
        return softmax_gradients(ctx.needs_input_grad, kept, x, *options, [-1], False)
    if ctx.needs_input_grad[1]:
        x = x.to(bias_gradient_type(x.dtype, bias))
    dx = _softmax_dropout_backward(dy, x, *options, stored_seed, *ctx.numbers)
    if not ctx.needs_input_grad[1]:
        return [dx]
    return [dx, bias_gradient(dx, bias, temperatures, ctx.temperature)]


@operator(contiguous_first, _fused_save, _fused_gradients, general=_unfused)
def _contiguous_softmax_dropout(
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
    options = unpack(mask, lengths, temperatures, temperature, causal)
    options |= _unsigned(stored_seed, seed, offset)
    return ns.softmax_dropout(x, p, bias=bias, out=contiguous_out(x), **options)


@operator(like_second)
def _softmax_dropout_backward(
    dy: Tensor,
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
    options = unpack(mask, lengths, temperatures, temperature, causal)
    options |= _unsigned(stored_seed, seed, offset)
    return ns.softmax_dropout_backward(dy, x, p, bias=bias, **options)
