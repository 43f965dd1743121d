"""Softmax, log-softmax, logsumexp and softmax over sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import numbasoftmax as ns

from ..formulas import softmax as formulas
from ..ops.arguments import filters, floats
from ..ops.softmax import rows
from ._autograd import differentiable, gradients
from ._operator import (
    Context,
    contiguous_first,
    contiguous_like,
    contiguous_out,
    is_direct,
    like_second,
    operator,
    recorder,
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
    row_value,
    unfrozen,
    unpack,
)
from ._replay import replayed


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
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """`numbasoftmax.softmax`, differentiable in `x`, `bias` and `temperature`."""
    options = pack(x, bias, mask, lengths, temperature, causal)
    return _softmax(x, options, filters(top_k, top_p, min_p), dim, False, dtype)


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
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """`numbasoftmax.log_softmax`, differentiable in `x`, `bias` and `temperature`."""
    options = pack(x, bias, mask, lengths, temperature, causal)
    return _softmax(x, options, filters(top_k, top_p, min_p), dim, True, dtype)


def _softmax(
    x: Tensor, options: Sequence[Any], chosen: dict[str, Any], dim: Dim, log: bool, dtype: Any
) -> Tensor:
    dtype = dtype or _autocast_type(x)
    bias, mask, lengths, temperatures, temperature, causal = options
    if not chosen:
        alone = bias is None and mask is None and lengths is None and temperatures is None
        if alone and is_direct((x,)) and type(dim) is int:
            numbers = temperature, causal, (dim,), log, dtype
            if x.requires_grad and torch.is_grad_enabled():
                return _record(x, numbers)
            return replayed(_forward, (_forward, numbers), (x,), x, *numbers)[0]
        return _contiguous_softmax(x, *options, as_dims(dim), log, dtype)
    operands = {"x": x, "bias": bias} | _operands(mask, lengths, temperatures, temperature)
    operands |= {name: row_value(unfrozen(value, x), x) for name, value in chosen.items()}
    program = " ".join(["kept_" * log + _program(log, bias), *chosen])
    return differentiable(program, operands, dim, False, dtype, causal)[0]


def logsumexp(
    x: Tensor,
    dim: Dim = -1,
    *,
    keepdims: bool = False,
    keepdim: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    """`numbasoftmax.logsumexp`, differentiable in `x`."""
    operands, dtype = {"x": x, "mask": as_tensor(mask)}, result_type(x, _autocast_type(x))
    return differentiable("logsumexp", operands, dim, bool(keepdims or keepdim), dtype)[0]


def sequence_softmax(x: Tensor, offsets: Any, *, temperature: float | Tensor = 1.0) -> Tensor:
    """`numbasoftmax.sequence_softmax`, differentiable in `x` and `temperature`."""
    if isinstance(temperature, float | int):
        return _contiguous_sequence_softmax(x, as_tensor(offsets), temperature)
    return _any_sequence_softmax(x, as_tensor(offsets), row_value(temperature, x))


def _autocast_type(x: Tensor) -> torch.dtype | None:
    """CUDA autocast makes PyTorch's own forms return float32. Ours do, with no copy of `x`."""
    widen = torch.is_autocast_enabled() and x.is_cuda and x.dtype != torch.float64
    return torch.float32 if widen else None


def _program(log: bool, bias: Tensor | None) -> str:
    return "log_" * log + ("softmax" if bias is None else "softmax bias")


def _operands(mask: Any, lengths: Any, temperatures: Any, temperature: float) -> dict[str, Any]:
    divisor = temperature if temperatures is None else temperatures
    return {"mask": mask, "lengths": lengths, "temperature": divisor}


def any_softmax(x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """`_contiguous_softmax`, as a formula."""
    *options, causal, dim, log, dtype = rest
    operands = {"x": x, "bias": bias} | _operands(*options)
    dtype = result_type(x, dtype)
    return differentiable(_program(log, bias), operands, dim, False, dtype, causal)[0]


def softmax_gradients(
    needs: Sequence[bool], dy: Tensor, x: Tensor, bias: Tensor | None, *rest: Any
) -> Sequence[Tensor | None]:
    """Those of `any_softmax`, in the order of its arguments."""
    *options, causal, dim, log = rest
    operands = {"x": x, "bias": bias} | _operands(*options)
    wanted = dict(zip(operands, needs, strict=False))
    return gradients(_program(log, bias), operands, wanted, dy, dim, causal)


def _any_backward(dy: Tensor, y: Tensor, *rest: Any) -> Tensor:
    *options, causal, dim, log, dtype = rest
    program, operands = _program(log, None) + "_backward", {"y": y, "dy": dy} | _operands(*options)
    return differentiable(program, operands, dim, False, dtype, causal)[0]


def _softmax_save(ctx: Context, inputs: Sequence[Any], y: Tensor) -> None:
    """The result will not do for a learned temperature, nor for a learned bias with more digits."""
    x, bias, mask, lengths, temperatures, ctx.temperature, *ctx.options, _ = inputs
    learned = bias is not None and bias.requires_grad
    ctx.saves_x = (learned and torch.promote_types(y.dtype, bias.dtype) != y.dtype) or (
        temperatures is not None and temperatures.requires_grad
    )
    ctx.save_for_backward(x if ctx.saves_x else y, bias, mask, lengths, temperatures)
    ctx.dtype = x.dtype if x.is_floating_point() else y.dtype
    if learned:
        ctx.dtype = bias_gradient_type(ctx.dtype, bias)


def _softmax_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor | None]:
    saved, bias, mask, lengths, temperatures = ctx.saved_tensors
    needs, (causal, dim, log) = ctx.needs_input_grad, ctx.options
    if ctx.saves_x:
        masks = bias, mask, lengths, temperatures, ctx.temperature, causal
        return softmax_gradients(needs, dy, saved, *masks, dim, log)
    options = lengths, temperatures, ctx.temperature, causal, dim, log, ctx.dtype
    dx = _softmax_backward(dy, saved, masked_by(bias, mask), *options)
    if not needs[1]:
        return [dx]
    return [dx, bias_gradient(dx, bias, temperatures, ctx.temperature, dim)]  # autograd rounds both


@operator(
    lambda x, *rest: contiguous_like(x, rest[-1]),
    _softmax_save,
    _softmax_gradients,
    general=any_softmax,
    replays=True,
)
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
    options |= {"bias": bias, "dtype": dtype, "out": contiguous_out(x, dtype)}
    formula = formulas.log_softmax if log else formulas.softmax
    return rows(formula, {"x": floats("x", x)}, as_axis(dim), **options)


@operator(lambda dy, y, *rest: result_like(y, rest[-1]), general=_any_backward, replays=True)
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


def _forward(x: Tensor, *numbers: Any) -> list[Tensor]:
    return [_contiguous_softmax.kernel(x, None, None, None, None, *numbers)]  # type: ignore[attr-defined]


def _backward(dy: Tensor, y: Tensor, *numbers: Any) -> list[Tensor]:
    return [_softmax_backward.kernel(dy, y, None, None, None, *numbers)]  # type: ignore[attr-defined]


class Softmax(torch.autograd.Function):
    """An eager call whose only tensor is `x`, at half the cost of the operator's ten arguments."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, numbers: tuple[Any, ...]) -> Tensor:
        (y,) = replayed(_forward, (_forward, numbers), (x,), x, *numbers)
        ctx.save_for_backward(y)
        ctx.numbers = *numbers[:-1], x.dtype
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        tensors, numbers = (dy, *ctx.saved_tensors), ctx.numbers
        if torch.is_grad_enabled() or not is_direct(tensors):
            return _softmax_backward(*tensors, None, None, None, *numbers), None
        return replayed(_backward, (_backward, numbers), tensors, *tensors, *numbers)[0], None


_record = recorder(Softmax)


def _any_sequence_softmax(x: Tensor, offsets: Tensor, temperature: float | Tensor) -> Tensor:
    return differentiable("softmax", {"x": x, "offsets": offsets, "temperature": temperature}, 0)[0]


def _any_sequence_backward(dy: Tensor, y: Tensor, offsets: Tensor, temperature: float) -> Tensor:
    operands = {"y": y, "dy": dy, "offsets": offsets, "temperature": temperature}
    return differentiable("softmax_backward", operands, 0)[0]


def _sequence_save(ctx: Context, inputs: Sequence[Any], y: Tensor) -> None:
    _, offsets, ctx.temperature = inputs
    ctx.save_for_backward(y, offsets)


def _sequence_gradients(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    return [_sequence_softmax_backward(dy, *ctx.saved_tensors, ctx.temperature)]


@operator(contiguous_first, _sequence_save, _sequence_gradients, general=_any_sequence_softmax)
def _contiguous_sequence_softmax(x: Tensor, offsets: Tensor, temperature: float) -> Tensor:
    return ns.sequence_softmax(x, offsets, temperature=temperature, out=contiguous_out(x))


@operator(like_second, general=_any_sequence_backward)
def _sequence_softmax_backward(
    dy: Tensor, y: Tensor, offsets: Tensor, temperature: float
) -> Tensor:
    return ns.sequence_softmax_backward(dy, y, offsets, temperature=temperature)
