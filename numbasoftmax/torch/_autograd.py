"""`evaluate`, which every function calls: one autograd function and one operator for any program.

    evaluate ──── plain tensors, in eager mode ────> Evaluate ──> the kernels
        └──> torch.ops.numbasoftmax.evaluate ──────> Evaluate ──> the operator again ──> the kernels

A call that needs no gradient skips `Evaluate`. A derivative is one more program, which goes the
same way, so there are derivatives of every order. It comes from the program's graph, unless
`_gradients.py` has one that is written by hand.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import __version__, torch_private
from ..ops import arguments
from ..ops.arguments import ONE, Axis, hashable_axis
from ._operators import (
    LIBRARY,
    PLAIN,
    Context,
    is_differentiated,
    is_eager,
    is_learned,
    is_transformed,
    operator,
)
from ._programs import (
    WHOLE,
    Call,
    Names,
    Operands,
    Shapes,
    call_of,
    empty_results,
    program_of,
    run,
    unsaved,
)

Dim = int | Sequence[int] | None
Runner = Callable[[Call, tuple[Any, ...]], Sequence[Tensor]]
Gradients = Mapping[str, Tensor]
_NUMBERS = float, int, bool, torch.SymInt, torch.SymFloat
_BOOLEANS = {"False": False, "True": True}
_SLOTS = 32  # as many tensors as a kernel takes


class Written(NamedTuple):
    """A gradient that is written by hand, of a program's first result."""

    # From the operands, the results and the names that need a gradient, what `backward` needs.
    # With None, this call takes the gradient of the graph after all.
    saves: Callable[[dict[str, Any], Sequence[Tensor], Names], dict[str, Any] | None]
    backward: Callable[[Call, dict[str, Any], Tensor, Names], Gradients]
    has_statistics: bool = False  # the program has a `saving` step
    is_linear: bool = False  # and its own transpose, so `backward` serves forward mode too
    # The same result from formulas, for `torch.func` and forward mode, if there is no graph.
    from_formulas: Callable[[Call, Operands], Tensor] | None = None


WRITTEN: dict[str, Written] = {}  # `_gradients.py` fills it


def evaluate(
    program: str,
    operands: Operands,
    dim: Dim = -1,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    causal: bool | str = False,
) -> Sequence[Tensor]:
    """A program's results. An operand that is None is left out.

    Every eager call runs these lines, so the tests of `is_direct` are spelt out in one loop.
    """
    if is_eager():
        names, values, learns = [], [], False
        for name, value in operands.items():
            if value is None or value is ONE:
                continue
            if type(value) in PLAIN:
                try:
                    if not value.data_ptr():  # the dispatcher fills it, or gives shapes alone
                        break
                except RuntimeError:  # it has no storage
                    break
                learns = learns or value.requires_grad
            elif type(value) not in _NUMBERS:
                if isinstance(value, Tensor):  # the dispatcher unwraps it
                    break
                value = as_operand(name, value)
            names.append(name)
            values.append(value)
        else:
            axis = dim if type(dim) is int else _axis(dim)
            call = call_of(program, tuple(names), axis, keepdim, dtype, causal)
            if learns and torch.is_grad_enabled():
                return _recorded(run, call, values)
            return run(call, tuple(values))
    return _evaluate(*_packed(program, operands, dim, keepdim, dtype, causal))


def as_operand(name: str, value: Any) -> Any:
    """A tensor or a Python number. Anything else is copied now, and keeps all its digits."""
    if value is None or isinstance(value, Tensor) or type(value) in _NUMBERS:
        return value
    if isinstance(value, list | tuple):  # `as_tensor` would fix symbolic sizes among its items
        tensor = torch.tensor(value)
        return torch.tensor(value, dtype=torch.float64) if tensor.is_floating_point() else tensor
    if torch.compiler.is_dynamo_compiling() or hasattr(value, "__cuda_array_interface__"):
        return torch.as_tensor(value).clone()
    array = np.array(arguments.host_values(arguments.take(name, value)), order="C")
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} is {value!r}, but must be a number, a tensor or an array")
    return torch.as_tensor(array) if array.ndim else array.item()


def as_tensor(name: str, value: Any) -> Tensor:
    """`as_operand`, for what must be a tensor even if it is one number."""
    operand = as_operand(name, value)
    if operand is None:
        raise TypeError(f"{name} is None, but must be a tensor or an array")
    return operand if isinstance(operand, Tensor) else torch.tensor(operand)


def _axis(dim: Dim) -> Axis:
    axes = hashable_axis(dim)
    return axes[0] if axes and len(axes) == 1 else axes


# The autograd function.


def _recorded(runner: Runner, call: Call, operands: Sequence[Any]) -> Sequence[Tensor]:
    """The call's results, with a backward pass. The kernel saves statistics too, if that helps."""
    wanted, on_host = [], False
    for name, x in zip(call.names, operands):  # noqa: B905
        if isinstance(x, Tensor) and x.requires_grad:
            wanted.append(name)
            on_host = on_host or x.is_cpu
    if on_host and (first := next(x for x in operands if isinstance(x, Tensor))).is_cuda:
        # The kernels take a row value from the host, but its gradient is made on the GPU.
        operands = [x.to(first.device) if is_learned(x) else x for x in operands]
    saving, count = _saving(call, tuple(wanted))
    return _apply(runner, saving, *operands)[:count]


@functools.lru_cache(maxsize=4096)
def _saving(call: Call, wanted: Names) -> tuple[Call, int | None]:
    """The call that saves statistics for these gradients, and how many results come before them."""
    if "|" in call.text:
        return call, None
    text = f"{call.text}|saving {','.join(wanted)}"
    if call.name in WRITTEN:
        has_statistics = WRITTEN[call.name].has_statistics
        return (call_of(text, call.names, *call.options), 1) if has_statistics else (call, None)
    # `dtype` would round the statistics.
    if call.name in WHOLE or call.dtype is not None or not (count := program_of(text).saved):
        return call, None
    saving = call_of(f"{text} {count},{__version__}", call.names, *call.options)
    return saving, len(program_of(call.text).graph.results)


class Evaluate(torch.autograd.Function):
    """Its arguments are what runs the call, the call, and the call's operands."""

    @staticmethod
    def forward(runner: Runner, call: Call, *operands: Any) -> tuple[Tensor, ...]:
        return tuple(runner(call, operands))

    @staticmethod
    def setup_context(ctx: Context, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
        runner, call, *values = inputs
        operands = dict(zip(call.names, values))  # noqa: B905
        wanted = tuple(compress(call.names, ctx.needs_input_grad[2:]))
        if runner is not run:  # forward mode may follow
            ctx.save_for_forward(*[x for x in values if isinstance(x, Tensor)])
            ctx.results = len(results)
            ctx.numbers = {name: x for name, x in operands.items() if not isinstance(x, Tensor)}
        written = WRITTEN.get(call.name)
        if written and (saved := written.saves(operands, results, wanted)) is not None:
            constants = results[1:]
        else:
            count = 0 if call.name in WHOLE else program_of(call.text).saved
            written, constants = None, results[len(results) - count :]
            saved = operands | {f"statistic {k}": each for k, each in enumerate(constants)}
        if len(results) > 1:
            ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        names = [name for name, x in saved.items() if isinstance(x, Tensor)]
        ctx.save_for_backward(*map(saved.pop, names))
        ctx.state = call, written, wanted, names, saved

    @staticmethod
    def backward(ctx: Context, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        call, written, wanted, names, numbers = ctx.state
        saved = dict(zip(names, ctx.saved_tensors), **numbers)  # noqa: B905
        if not written:
            found = gradients(call, saved, dys, wanted)
        else:
            found = {} if dys[0] is None else written.backward(call, saved, dys[0], wanted)
        return None, None, *map(found.get, call.names)

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, written = ctx.state[:2]
        tensors = iter(ctx.saved_tensors)
        operands = {n: ctx.numbers[n] if n in ctx.numbers else next(tensors) for n in call.names}
        moved = {n: t for n, t in zip(call.names, tangents[2:], strict=True) if t is not None}
        if written and written.is_linear:
            (change,) = written.backward(call, operands, moved["x"], ("x",)).values()
            return change, *[None] * (ctx.results - 1)
        text = f"{_with_graph(call)}|tangent {','.join(moved)}"
        operands |= zip(program_of(text).seeds, moved.values(), strict=True)
        return tuple(evaluate(text, operands, *call.options))

    @staticmethod
    def vmap(
        info: Any, places: Sequence[int | None], _: Runner, call: Call, *operands: Any
    ) -> tuple[tuple[Tensor, ...], int]:
        given = dict(zip(call.names, operands, strict=True))
        batched = {
            n: place for n, place in zip(call.names, places[2:], strict=True) if place is not None
        }
        # Random numbers go by an element's place in its sample, so samples cannot share a call.
        apart = call.name in WHOLE or "offsets" in batched
        return (_one_by_one if apart else _as_more_rows)(call, given, batched, info.batch_size)


# `Evaluate.apply`, less its first microseconds, which only `torch.func` needs.
_apply = torch_private.FunctionBase.__dict__["apply"].__get__(None, Evaluate)


def gradients(
    call: Call, saved: Operands, dys: Sequence[Tensor | None], wanted: Names
) -> Gradients:
    """The gradients of a call, from its graph. `saved` has its operands, and any statistics."""
    text = _with_graph(call)
    if not (seeds := [dy for dy in dys if dy is not None]):
        return {}
    if call.saves and is_differentiated():  # the statistics would be constants
        text = unsaved(text)
    given = (
        name
        for name, dy in zip(program_of(text).graph.results, dys, strict=False)
        if dy is not None
    )
    text = f"{text}|gradient {','.join(wanted)} {','.join(given)}"
    program = program_of(text)
    seeds += [saved[f"statistic {place}"] for place in program.reads]
    operands = {name: saved[name] for name in call.names}
    operands |= zip(program.seeds, seeds, strict=True)
    return dict(zip(wanted, evaluate(text, operands, *call.options), strict=True))


def _with_graph(call: Call) -> str:
    """The text of a call that is to be differentiated by its graph."""
    if call.name in WHOLE or call.name.startswith("slice_"):  # a slice's statistics are constants
        raise RuntimeError(
            "this function has no second derivatives or forward mode: use PyTorch's own here"
        )
    return call.text


def _one_by_one(
    call: Call, operands: Operands, batched: Mapping[str, int], size: int
) -> tuple[tuple[Tensor, ...], int]:
    """`vmap` as a loop. It gives the results, and the axis of their batch."""
    samples = []
    for k in range(size):
        own = {name: operands[name].select(axis, k) for name, axis in batched.items()}
        samples.append(evaluate(call.text, {**operands, **own}, *call.options))
    return tuple(map(torch.stack, zip(*samples, strict=True))), 0


def _as_more_rows(
    call: Call, operands: Operands, batched: Mapping[str, int], size: int
) -> tuple[tuple[Tensor, ...], int]:
    """`vmap` as one call, in which the batch is one more axis of rows."""
    graph, _, likes, *_ = program_of(call.text)
    tensors = {
        name: x.movedim(batched[name], 0) if name in batched else x[None]
        for name, x in operands.items()
        if isinstance(x, Tensor)
    }
    own = {name: tensor.shape[1:] for name, tensor in tensors.items()}
    shapes, first = Shapes(graph, own, call.dim), next(n for n in graph.inputs if n in tensors)
    at = 1 if "offsets" in tensors else 0  # sequences lie along axis 0

    def lifted(name: str, tensor: Tensor) -> Tensor:
        if name == "offsets":
            return tensor[0]
        shape = shapes.aligned(own[name]) if name in graph.values else shapes.padded(own[name])
        if name == "lengths" and shapes.axes:  # it has no axis for the row
            shape = shape[1:]
        tensor = tensor.reshape(len(tensor), *shape)
        if name == first or name in likes:  # each sample has a gradient of its own
            tensor = tensor.expand(size, *shape)
        return tensor.movedim(0, at)

    dim = 0 if at else tuple(axis + 1 for axis in shapes.axes)
    operands = {**operands, **{name: lifted(name, tensor) for name, tensor in tensors.items()}}
    results = evaluate(call.text, operands, dim, *call.options[1:])
    if not likes:
        return tuple(results), at
    pairs = zip(results, likes, strict=True)
    return tuple(result.movedim(at, 0).reshape(size, *own[name]) for result, name in pairs), 0


# The operator.


def _packed(
    program: str, operands: Operands, dim: Dim, keepdim: bool, dtype: Any, causal: Any
) -> tuple[Any, ...]:
    """The operator's arguments. The names are those of the tensors, the reals and the integers.

    What is no int64 goes as one, with a mark after its name.
    """
    tensors: dict[str, Tensor] = {}
    reals: dict[str, float] = {}
    integers: dict[str, int | torch.SymInt] = {}
    for name, given in operands.items():
        value = as_operand(name, given)
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, bool):
            integers[name + ":bool"] = int(value)
        elif isinstance(value, torch.SymInt) or (
            isinstance(value, int) and -(2**63) <= value < 2**63
        ):
            integers[name] = value
        elif isinstance(value, int) and 0 <= value < 2**64:
            integers[name + ":unsigned"] = value - 2**64
        elif isinstance(value, int) and name in ("seed", "offset"):
            raise ValueError(f"{name} is {value}, but must lie in [0, {2**64})")
        elif value is not None and not (name == "temperature" and value == 1):
            reals[name] = value
    names = " ".join([*tensors, *reals, *integers])
    values = list(tensors.values()), list(reals.values()), list(integers.values())
    dims = dim if dim is None or isinstance(dim, tuple | list) else (dim,)
    return program, names, *values, dims, keepdim, dtype, str(causal)


def unpacked(
    program: str,
    names: str,
    tensors: Sequence[Tensor],
    reals: Sequence[float],
    integers: Sequence[int],
    dim: Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
    causal: str,
) -> tuple[Call, list[Any]]:
    """The call and its operands, from the operator's arguments."""
    plain, operands = [], []
    for word, value in zip(names.split(), [*tensors, *reals, *integers], strict=True):
        name, _, mark = word.partition(":")
        plain.append(name)
        operands.append(bool(value) if mark == "bool" else value + 2**64 if mark else value)  # type: ignore[operator]
    options = _axis(dim), keepdim, dtype, _BOOLEANS.get(causal, causal)
    return call_of(program, tuple(plain), *options), operands


@operator(lambda *arguments: empty_results(*unpacked(*arguments)))
def _evaluate(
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
    call, operands = unpacked(program, names, tensors, reals, integers, dim, keepdim, dtype, causal)
    results = list(run(call, tuple(operands)))
    if call.name in WHOLE or not program_of(call.text).likes:
        return results
    # A compiled graph relies on the strides that it was promised, and a sum may have others.
    metas = [x.to("meta") if isinstance(x, Tensor) else x for x in operands]
    return [
        got
        if got.stride() == like.stride()
        else torch.empty_like(like, device=got.device).copy_(got)
        for got, like in zip(results, empty_results(call, metas), strict=True)
    ]


def _dispatched(call: Call, operands: Sequence[Any]) -> Sequence[Tensor]:
    """The runner that tracers and tensor subclasses see: the operator, from below autograd."""
    arguments = _packed(call.text, dict(zip(call.names, operands, strict=True)), *call.options)
    with torch_private.below_autograd():
        return _evaluate(*arguments)


def _differentiated(*arguments: Any) -> list[Tensor]:
    """The operator, as autograd and `torch.func` meet it."""
    call, operands = unpacked(*arguments)
    if is_transformed():
        if call.name in WRITTEN and (from_formulas := WRITTEN[call.name].from_formulas):
            return [from_formulas(call, dict(zip(call.names, operands, strict=True)))]
        return list(Evaluate.apply(_dispatched, call, *operands))
    if not (torch.is_grad_enabled() and any(map(is_learned, operands))):
        return list(_dispatched(call, operands))
    return list(_recorded(_dispatched, call, operands))


def _evaluate_one(place: int, program: str, names: str, *rest: Any) -> Tensor:
    options, slots = rest[:6], rest[6:]
    return _evaluate(program, names, [x for x in slots if x is not None], *options)[place]


def _looped(program: str, names: str, tensors: Sequence[Tensor], *options: Any) -> list[Tensor]:
    """The operator under `is_grads_batched=True` and `vectorize=True`.

    They use an older vmap, which loops over an operator only if it has no lists of tensors.
    """
    call = unpacked(program, names, tensors, *options)[0]
    count = 1 if call.name in WHOLE else len(program_of(call.text).graph.results)
    one = torch.ops.numbasoftmax.evaluate_one
    return [one(place, program, names, *options, *tensors) for place in range(count)]


ONE_RESULT = (
    "(int place, str program, str names, float[] reals, int[] integers, int[]? dim, bool keepdim, "
    "ScalarType? dtype, str causal, "
    + ", ".join(f"Tensor? tensor{k}=None" for k in range(_SLOTS))
    + ") -> Tensor"
)
LIBRARY.define("evaluate_one" + ONE_RESULT)
LIBRARY.impl("evaluate_one", _evaluate_one, "CompositeImplicitAutograd")
LIBRARY.impl("evaluate", _looped, "Batched")
LIBRARY.impl("evaluate", _differentiated, "Autograd")
LIBRARY.impl("evaluate", _differentiated, "FuncTorchDynamicLayerFrontMode")
