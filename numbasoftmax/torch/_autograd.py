"""All of autograd for any formula. Each derivative is another program, run in the same way."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._batching import Batched, batched, serve_batched_gradients
from ._call import Call, empty_results, run
from ._operator import (
    LIBRARY,
    Context,
    are_plain,
    define,
    is_differentiated,
    is_transformed,
    is_watched,
    recorder,
)
from ._options import Dim, as_axis, as_dims
from ._program import gradient_of, program_of, saving_of, tangent_of, unsaved


def differentiable(
    program: str,
    operands: Mapping[str, Any],
    dim: Dim = -1,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    causal: str = "False",
) -> Sequence[Tensor]:
    """A program's results. An operand is a tensor, a number, or None for an option not given."""
    return _evaluate(*_split(program, operands, dim, keepdim, dtype, causal))


def gradients(
    program: str,
    operands: Mapping[str, Any],
    needs: Mapping[str, bool],
    dy: Tensor,
    dim: Dim = -1,
    causal: str = "False",
) -> list[Any]:
    """The gradient of each operand in `needs` that has True there, for a program of one result."""
    call, tensors = _split(program, operands, dim, False, None, causal)
    found = _gradients(call, tensors, [needs.get(name, False) for name in call.names], [dy])
    return [found[call.names.index(name)] if need else None for name, need in needs.items()]


def _split(program: str, operands: Mapping[str, Any], *options: Any) -> tuple[Call, list[Tensor]]:
    names, tensors, numbers = [], [], {}
    for name, operand in operands.items():
        if isinstance(operand, Tensor):
            names.append(name)
            tensors.append(operand)
        elif operand is not None:
            numbers[name] = operand
    return Call(program, tuple(names), numbers, *options), tensors


def _evaluate(call: Call, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if torch.compiler.is_dynamo_compiling():
        if not is_transformed():
            return _FORMULA(*_packed(call, tensors))
        from ._compiling import allow_in_graph

        allow_in_graph(__name__, "_transformed")
        return _transformed(*_packed(call, tensors))
    if is_transformed():
        return Transformable.apply(call, *tensors)
    if is_watched() or not are_plain(tensors):
        return _FORMULA(*_packed(call, tensors))
    if wanted := _wanted(call, tensors):
        return _saving(_record, call, tensors, wanted)
    return run(call, tensors)


def _wanted(call: Call, tensors: Sequence[Tensor]) -> tuple[str, ...]:
    if not torch.is_grad_enabled():
        return ()
    return tuple([name for name, x in zip(call.names, tensors, strict=True) if x.requires_grad])


def _saving(
    record: Callable[..., Any], call: Call, tensors: Sequence[Tensor], wanted: tuple[str, ...]
) -> Sequence[Tensor]:
    """The call's results, from a kernel that saves statistics too. `dtype` would round those."""
    if not wanted or call.dtype is not None:
        return record(call, *tensors)
    program = saving_of(call.program, wanted)
    return record(Call(program, *call[1:]), *tensors)[: -program_of(program).saved or None]


def _save(ctx: Context, call: Call, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    statistics = results[len(results) - program_of(call.program).saved :]
    ctx.set_materialize_grads(False)
    ctx.call = call
    ctx.mark_non_differentiable(*statistics)
    ctx.save_for_backward(*tensors, *statistics)


def _gradients(
    call: Call, saved: Sequence[Tensor], needs: Sequence[bool], dys: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """What is `saved` is the call's tensors, and then any statistics."""
    program, tensors, statistics = call.program, saved[: len(needs)], saved[len(needs) :]
    dys = dys[: len(dys) - len(statistics)]
    if not (given := [dy for dy in dys if dy is not None]):
        return [None] * len(needs)
    if statistics and is_differentiated():  # they would be constants
        program = unsaved(program)
    wanted = tuple([name for name, need in zip(call.names, needs, strict=True) if need])
    program = gradient_of(program, wanted, tuple([dy is not None for dy in dys]))
    given += [statistics[place] for place in program_of(program).reads]
    found = iter(_derivative(call, program, *tensors, *given))
    return [next(found) if need else None for need in needs]


def _derivative(call: Call, program: str, *tensors: Tensor) -> Sequence[Tensor]:
    """The call's own tensors are followed by the seeds."""
    return _evaluate(Call(program, call.names + program_of(program).seeds, *call[2:]), tensors)


class Formula(torch.autograd.Function):
    """For plain tensors in eager mode, where the dispatcher would cost more than a small kernel."""

    @staticmethod
    def forward(ctx: Context, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = tuple(run(call, tensors))
        _save(ctx, call, tensors, results)
        return results

    @staticmethod
    def backward(ctx: Context, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:], dys)


_record = recorder(Formula)


class Transformable(Formula):
    """For `torch.func` and forward mode."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(_dispatched(call, *tensors))

    @staticmethod
    def setup_context(ctx: Context, inputs: Sequence[Any], output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:], output)
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def jvp(ctx: Context, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        moved = {n: t for n, t in zip(ctx.call.names, tangents, strict=True) if t is not None}
        program = tangent_of(ctx.call.program, tuple(moved))
        return tuple(_derivative(ctx.call, program, *ctx.saved_tensors, *moved.values()))

    @staticmethod
    def vmap(info: Any, places: Sequence[int | None], call: Call, *tensors: Tensor) -> Batched:
        return batched(_evaluate, info.batch_size, places[1:], call, tensors)


def _transformed(*arguments: Any) -> Sequence[Tensor]:
    """`torch.func` cannot differentiate an operator, and Dynamo cannot follow a `jvp` rule."""
    return Transformable.apply(*_unpacked(*arguments))


def _packed(call: Call, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The arguments of `_run_formula`."""
    integers = {
        name: int(n) for name, n in call.numbers.items() if isinstance(n, int | torch.SymInt)
    }
    reals = {name: number for name, number in call.numbers.items() if name not in integers}
    names = " ".join([*call.names, *reals, *integers])
    operands = list(tensors), list(reals.values()), list(integers.values())
    return call.program, names, *operands, as_dims(call.dim), call.keepdim, call.dtype, call.causal


def _unpacked(program: str, names: str, tensors: Sequence[Tensor], *rest: Any) -> tuple[Any, ...]:
    """The call, then its tensors."""
    (reals, integers, dim, *options), words, count = rest, names.split(), len(tensors)
    numbers = dict(zip(words[count:], [*reals, *integers], strict=True))
    return Call(program, tuple(words[:count]), numbers, as_axis(dim), *options), *tensors


def _run_formula(
    program: str,
    names: str,
    tensors: Sequence[Tensor],
    reals: Sequence[float],
    integers: Sequence[int],
    dim: Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
    causal: str,
) -> list[Tensor]:
    """`names` are those of the tensors, the reals and the integers, so any operand fits."""
    call = _unpacked(program, names, tensors, reals, integers, dim, keepdim, dtype, causal)[0]
    results = run(call, tensors)
    if not program_of(program).likes:
        return list(results)
    promised = empty_results(call, [tensor.to("meta") for tensor in tensors])
    return [
        got
        if got.stride() == like.stride()
        else torch.empty_like(like, device=got.device).copy_(got)
        for got, like in zip(results, promised, strict=True)
    ]


def _fake(*arguments: Any) -> list[Tensor]:
    call, *tensors = _unpacked(*arguments)
    return empty_results(call, tensors)


def _setup(ctx: Context, inputs: Sequence[Any], output: Any) -> None:
    call, *tensors = _unpacked(*inputs)
    _save(ctx, call, tensors, output)


def _backward(ctx: Context, dys: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """PyTorch takes any empty list for one of tensors, and wants a list back for it."""
    nothing: list[Any] = [[] if need == [] else None for need in ctx.needs_input_grad]
    found = _gradients(ctx.call, ctx.saved_tensors, ctx.needs_input_grad[2], dys)
    return *nothing[:2], found, *nothing[3:]


def _dispatched(call: Call, *tensors: Tensor) -> Sequence[Tensor]:
    return _RUN(*_packed(call, tensors))


def _formula(*arguments: Any) -> Sequence[Tensor]:
    """What a stored graph holds, so that the choice of statistics is no part of it."""
    call, *tensors = _unpacked(*arguments)
    return _saving(_dispatched, call, tensors, _wanted(call, tensors))


_formula.__signature__ = inspect.signature(_run_formula)  # type: ignore[attr-defined]
_FORMULA = define(_formula, "CompositeImplicitAutograd")
_RUN = define(_run_formula, "CompositeExplicitAutograd", torch.Tag.needs_exact_strides)
torch.library.register_fake(_RUN, _fake, lib=LIBRARY)
torch.library.register_autograd(_RUN, _backward, setup_context=_setup, lib=LIBRARY)
serve_batched_gradients("formula")
serve_batched_gradients("run_formula")
